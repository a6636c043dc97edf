"""The folders of a mix. Opening one reads only its totals, and its list of parts waits until a bin is wanted."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

from stream.dataset.folder import Folder
from stream.dataset.indexed import BinDataset, lasting_name
from stream.dataset.outputs import is_folder
from stream.dataset.permutation import Permutation
from stream.errors import DataError, SettingsError
from stream.settings import PathLike
from stream.storage.paths import is_url

_REQUESTS_AT_ONCE = 16
# So much of the order is computed at a time.
_BLOCK = 1024


class MixSource:
    """The training split of a folder, in one seeded order for each epoch. `open_split` gives a `BinDataset`."""

    def __init__(self, name: str, seed: int, open_split: Callable[..., BinDataset], location: PathLike) -> None:
        self.name, self.location = name, lasting_name(location)
        self._seed = f"{seed}/{name}"
        self._open = partial(open_split, self.location)
        self._block: tuple[range, list[int]] = range(0), []
        if not is_folder(self.location):
            raise SettingsError(f"source {name!r}: {location} is no folder; pack each source with --out-dir")
        folder = Folder.open(self.location, brief=True)
        if folder.problems:
            raise DataError(f"source {name!r}: {'; '.join(folder.problems[:8])}", self.location)
        counts = [each.stats for each in folder.manifests]
        self.bins = sum(each.bins - each.bins_held_out for each in counts)
        self.tokens = sum(each.tokens_out - each.tokens_held_out for each in counts)
        self.has_validation = any(each.bins_held_out for each in counts)
        if not self.bins:
            raise DataError(f"source {name!r} has no bins to train on", self.location)
        first = next(each for each in folder.manifests if each.stats.bins)
        self.layout, self.tokenizer = first.layout, first.tokenizer
        self.split_rule = tuple(first.settings.get(f"validation{each}") or None for each in ("", "_by", "_seed"))
        # Its part of the memory that the mix has for the indexes of parts.
        self.memory_share = 1.0

    @cached_property
    def data(self) -> BinDataset:
        data = self._open()
        if len(data) != self.bins:
            raise DataError(
                f"it had {self.bins:,} bins when the mix was made, and now has {len(data):,}", self.location
            )
        data._memory_share = self.memory_share
        return data

    @cached_property
    def validation(self) -> BinDataset:
        data = self._open(split="validation")
        data._memory_share = self.memory_share
        return data

    @cached_property
    def fingerprint(self) -> str:
        """The same for a copy of the folder."""
        return f"{self._seed} {self.data.fingerprint}"

    def number_at(self, cursor: int) -> int:
        """The bin that comes after `cursor` others, through all epochs."""
        cursors, numbers = self._block
        if cursor not in cursors:
            epoch, place = divmod(cursor, self.bins)
            numbers = Permutation(self.bins, self._seed, epoch).at(range(place, min(place + _BLOCK, self.bins)))
            cursors = range(cursor, cursor + len(numbers))
            self._block = cursors, numbers
        return numbers[cursor - cursors.start]


def open_sources(
    locations: Mapping[str, PathLike], seed: int, open_split: Callable[..., BinDataset]
) -> dict[str, MixSource]:
    """They must have one tokenizer and one pack size."""
    is_remote = any(is_url(str(each)) for each in locations.values())
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE if is_remote else 1) as pool:
        sources = list(pool.map(lambda name: MixSource(name, seed, open_split, locations[name]), locations))
    by_folder: dict[str, str] = {}
    for each in sources:
        if (other := by_folder.setdefault(os.path.normpath(each.location), each.name)) != each.name:
            raise SettingsError(f"{other!r} and {each.name!r} are one folder, whose bins would repeat; use one name")
    traits: dict[str, Callable[[MixSource], object]] = {
        "tokenizers": lambda each: each.tokenizer and each.tokenizer.fingerprint,
        "vocabularies": lambda each: each.layout.vocab_size,
        "pack sizes": lambda each: each.layout.pack_size,
    }
    for what, trait in traits.items():
        kinds = {trait(each): each for each in sources if trait(each)}
        if len(kinds) > 1:
            found = " and ".join(f"{each.name!r} has {_shown(each, value)}" for value, each in list(kinds.items())[:2])
            raise SettingsError(f"the sources' {what} differ: {found}; pack them alike")
    bins = sum(each.bins for each in sources)
    for each in sources:
        each.memory_share = each.bins / bins
    return {each.name: each for each in sources}


def _shown(source: MixSource, value: object) -> str:
    return f"{source.tokenizer.name} ({value[:12]})" if source.tokenizer and isinstance(value, str) else f"{value:,}"
