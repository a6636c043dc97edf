"""Gets a model's small files from the Hugging Face hub into its cache.

A cached model starts without the network, and cannot change under a job that resumes. But the cache does not say
whether a file is absent from the model or only from the cache, and a missing one can change the ids without an error.
So the names that the hub lists are noted in the cache. `tokenizer.json` comes last, so that a download which
was killed, or is still going on in another process, does not look like a model even to a run that cannot ask the hub.
"""

import json
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from stream.errors import SettingsError
from stream.storage.failures import Refused, os_errors
from stream.storage.retry import Patience, Retries, in_thread, retried
from stream.tokenizer.other_formats import conversion_for

_DEFINITION = "tokenizer.json"
# transformers does not fetch these for a tokenizer, so a cache that it filled is as whole as it ever was without them.
_EXTRAS = {"generation_config.json", "chat_template.json"}
_WANTED = [
    _DEFINITION,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *_EXTRAS,
]
_LISTING_SECONDS = 10


class _Silent(tqdm):
    monitor_interval = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]


def hub_folder(name: str) -> Path:
    """The folder of `org/model` or `org/model@revision`."""
    repository, is_pinned, revision = name.partition("@")
    if is_pinned and not revision:
        raise SettingsError(f"--tokenizer {name}: a branch, tag or commit must follow the @")
    model = _Model(repository, revision or "main")
    try:
        with os_errors():
            folder = model.cached()
        if folder is None:
            return retried(partial(in_thread, model.download), Retries(name, first_contact=True), Patience())
        return model.completed(folder)
    except OSError as error:
        raise SettingsError(f"--tokenizer {name}: not a file or folder, and the hub says: {error}") from error


class _Model:
    def __init__(self, repository: str, revision: str) -> None:
        self._repository = repository
        self._revision = revision

    def cached(self) -> Path | None:
        """The folder in the cache, which is named after its commit."""
        found = huggingface_hub.try_to_load_from_cache(self._repository, _DEFINITION, revision=self._revision)
        return Path(found).parent if isinstance(found, str) else None

    def download(self) -> Path:
        commit, listed = self._listing(self._revision)
        if _DEFINITION not in (names := _wanted(listed)):
            conversion = conversion_for(listed, "model")
            advice = f"; download it into ./model, where {conversion}" if conversion else ""
            raise Refused(f"this model has no {_DEFINITION}{advice}")
        if others := [name for name in names if name != _DEFINITION]:
            self._fetch(commit, others)
        # By the revision's name, so that the cache learns which commit that is. It may have moved on meanwhile.
        folder = self._fetch(self._revision, [_DEFINITION])
        if folder.name == commit:
            _note(folder, names)
        return self.completed(folder)

    def completed(self, folder: Path) -> Path:
        """A cached `folder`, with whatever it lacks of the same commit. If nobody can say, it is taken as it is."""
        names = self._known_names(folder)
        try:
            with os_errors():
                if names is None:
                    names = _wanted(self._listing(folder.name)[1])
                    _note(folder, names)
                if missing := _missing(folder, names):
                    self._fetch(folder.name, missing)
        except OSError as error:
            if needed := [name for name in _missing(folder, names or []) if name not in _EXTRAS]:
                raise Refused(f"{error}; the cached copy lacks {', '.join(needed)}") from error
        return folder

    def _known_names(self, folder: Path) -> list[str] | None:
        with suppress(OSError, ValueError):
            return list(json.loads(_note_path(folder).read_bytes()))
        with suppress(Exception):  # Later versions of the hub's client keep a listing too, and raise if they have none.
            files = huggingface_hub.get_cached_repo_tree(self._repository, revision=folder.name)
            return _wanted([file.path for file in files])
        return None

    def _listing(self, revision: str) -> tuple[str, list[str]]:
        info = huggingface_hub.model_info(self._repository, revision=revision, timeout=_LISTING_SECONDS)
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    def _fetch(self, revision: str, names: list[str]) -> Path:
        options: dict[str, Any] = {"revision": revision, "allow_patterns": names, "tqdm_class": _Silent}
        try:
            folder = Path(huggingface_hub.snapshot_download(self._repository, **options))
        except LocalEntryNotFoundError as error:  # It speaks of the connection, whatever the hub's answer was.
            raise error.__cause__ or error from None
        if missing := _missing(folder, names):  # When the hub fails, its client may give what the cache has.
            raise OSError(f"{missing[0]} could not be downloaded")
        return folder


def _wanted(names: list[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in _WANTED)]


def _missing(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def _note_path(folder: Path) -> Path:
    """Beside the model's `snapshots`, so that it is copied and deleted with them."""
    return folder.parents[1] / "streampack" / f"{folder.name}.json"


def _note(folder: Path, names: list[str]) -> None:
    with suppress(OSError):  # A shared cache may be read-only. Half a note is not JSON, and counts as none.
        _note_path(folder).parent.mkdir(exist_ok=True)
        _note_path(folder).write_text(json.dumps(names))
