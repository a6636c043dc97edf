"""Into how many shards a job divides itself. That follows from its inputs and options alone, never from the machine.

The folder keeps the number, so these rules may change from release to release.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stream.formats import FORMATS
from stream.planning.source import Earlier, list_source, share_of_source
from stream.recipes import Recipe, RecipeSource, sources_of
from stream.settings import Settings
from stream.storage.inputs import Input
from stream.storage.listing import patterns_of

# The inputs of each source, by its name.
Listings = Mapping[str, list[Input]]

_MEGABYTE = 10**6
_LEAST_MEGABYTES = 256
_MOST_SHARDS = 1024
# Each shard meets the weights from its own share of a source, so that must be large enough to be an even one.
_WEIGHTED_SHARE_MEGABYTES = 4
_UNCUT_SHARES = 1.49
# A shard reads the whole of a file that is cut. Reading is about a twelfth of the work, so a little more costs little.
_MOST_READING = 2.5


def has_only_paths(source: Any) -> bool:
    return all(patterns_of(each.inputs) is not None for each in sources_of(source))


def listings_of(source: Any, settings: Settings, earlier: Earlier) -> Listings:
    return {each.name: list_source(each, each.settings(settings), earlier) for each in sources_of(source)}


def may_divide(source: Any, settings: Settings) -> bool:
    """Not where the order of the records matters, as it may to a user's code that remembers them."""
    has_code = settings.after or any(each.settings(settings).functions for each in sources_of(source))
    is_live = settings.follow or settings.max_wait is not None
    is_ordered = settings.strategy == "sequential" or settings.take == "start"
    is_one_file = FORMATS[settings.format or "jsonl"].reads_one_file
    return has_only_paths(source) and not (has_code or is_live or is_ordered or is_one_file)


def shard_count(source: Any, settings: Settings, listings: Listings) -> int:
    """About the square root of the megabytes, since each shard looks at what all the others have written.

    It is a power of two, as the number of cores mostly is, so that the last shards leave none of them idle.
    """
    inputs = [each for listed in listings.values() for each in listed]
    if any(each.size is None for each in inputs):
        return 1
    sources = sources_of(source)
    stored = {each.name: _bytes(listings[each.name]) for each in sources}
    # A token is about one stored byte.
    work = min(sum(stored[each.name] * each.epochs for each in sources), int(settings.max_tokens or 0) or math.inf)
    if work < _LEAST_MEGABYTES * _MEGABYTE:
        return 1
    limits = [stored[each.name] / _MEGABYTE / _WEIGHTED_SHARE_MEGABYTES for each in sources if each.weight]
    if not (isinstance(source, Recipe) or settings.max_tokens):  # A file that is cut could not be repaired.
        limits.append(_UNCUT_SHARES * _bytes(inputs) / max(each.size or 0 for each in inputs))
    count = 1 << int(math.log2(max(min(math.sqrt(work / _MEGABYTE), len(inputs), _MOST_SHARDS, *limits), 1)))
    while count > 1 and _read_by_first(count, sources, settings, listings) > _MOST_READING * _bytes(inputs) / count:
        count //= 2
    return count


def _read_by_first(count: int, sources: tuple[RecipeSource, ...], settings: Settings, listings: Listings) -> int:
    """The first shard is dealt the largest piece of each source."""
    first = replace(settings, shard=(0, count))
    return sum(_bytes(share_of_source(each, listings[each.name], each.settings(first))[0]) for each in sources)


def _bytes(inputs: list[Input]) -> int:
    return sum(each.size or 0 for each in inputs)
