"""The small files by which `datasets.load_from_disk` takes the parts of a folder as one dataset."""

import hashlib
import json
import posixpath
from collections.abc import Iterable
from typing import NamedTuple


class SavedDataset(NamedTuple):
    """The folder that describes each split. With the training split in one of its own, the whole is a `DatasetDict`."""

    train: str
    validation: str = "validation/"

    @property
    def names(self) -> list[str]:
        """All that there can be. Without the first, the folder does not load."""
        splits = [folder + name for folder in self for name in ("state.json", "dataset_info.json")]
        return ["dataset_dict.json"] * bool(self.train) + splits

    def files(self, parts: Iterable[tuple[str, str, str]]) -> dict[str, bytes]:
        """For parts in order, each as its split, its name and its checksum. They are to be written in this order."""
        by_split: dict[str, dict[str, str]] = {"train": {}}
        for split, name, checksum in parts:
            by_split.setdefault(split, {})[name] = checksum
        files: dict[str, object] = {"dataset_dict.json": {"splits": list(by_split)}}
        for split, checksums in by_split.items():
            folder = getattr(self, split)
            files[f"{folder}dataset_info.json"] = {}
            files[f"{folder}state.json"] = {
                "_data_files": [{"filename": posixpath.relpath(f"/{name}", f"/{folder}")} for name in checksums],
                # `datasets` keeps what it derives from the rows under this, so it must change when they do.
                "_fingerprint": hashlib.sha256("".join(checksums.values()).encode()).hexdigest()[:16],
                "_format_columns": None,
                "_format_kwargs": {},
                "_format_type": None,
                "_output_all_columns": False,
                "_split": None,
            }
        return {name: json.dumps(files[name], indent=1).encode() for name in reversed(self.names) if name in files}
