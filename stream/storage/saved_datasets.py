"""Tells the rows in a folder of `datasets`' `save_to_disk` from its other files."""

import json
import logging
from collections.abc import Callable
from functools import cache

from stream.errors import DataError, printable

log = logging.getLogger("stream")

# Gives up to so many first bytes of a file, and none if there is no such file.
ReadStart = Callable[[str, int], bytes]

_STATE = "state.json"
_DESCRIPTIONS = (_STATE, "dataset_info.json")


class SavedDatasets:
    """For one listing, which found `names` by a folder or a wildcard."""

    def __init__(self, names: set[str], read: ReadStart) -> None:
        self._names = names
        self._read = read
        self._data_files = cache(self._listed_in)

    def holds_rows(self, name: str) -> bool | None:
        """None for a file that `datasets` did not write. It leaves caches of `map` and older saves beside the rows."""
        folder, slash, base = name.rpartition("/")
        if base == "dataset_dict.json":
            return False
        if (
            not (base in _DESCRIPTIONS or base.endswith(".arrow"))
            or (listed := self._data_files(folder + slash)) is None
        ):
            return None
        if base not in (*listed, *_DESCRIPTIONS):
            log.warning("%s", printable(f"{name}: its dataset's {_STATE} does not list it, so not read"))
        return base in listed

    def warn_if_unlisted(self, name: str) -> None:
        """For a file that is read because it was named, perhaps by a shell's wildcard."""
        folder, slash, base = name.rpartition("/")
        if base.endswith(".arrow") and base not in (self._data_files(folder + slash) or [base]):
            advice = "it may be a cache or an older save, so name the folder instead"
            log.warning("%s", printable(f"{name} is read, though its dataset's {_STATE} does not list it; {advice}"))

    def _listed_in(self, folder: str) -> list[str] | None:
        try:
            listed = [each["filename"] for each in json.loads(self._read(folder + _STATE, 16 << 20))["_data_files"]]
        except (ValueError, KeyError, TypeError):
            return None
        # A dataset that we wrote may list parts in the folder above, and there a manifest answers for them.
        lost = [name for name in listed if folder + name not in self._names and not name.startswith("../")]
        if folder + _STATE in self._names and lost:
            raise DataError(f"it lists {lost[0]}, which is missing", folder + _STATE)
        return listed
