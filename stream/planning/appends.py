"""Which inputs an append adds. Each shard works it out alone, from the manifests of all."""

import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from msgspec.structs import replace

from stream.errors import ResumeError, SettingsError, printable
from stream.model.positions import InputPosition
from stream.reading.frame_source import FrameSource
from stream.reading.shards import listing_of
from stream.reading.tracking import Tracker
from stream.settings import Settings
from stream.storage.inputs import Input, uncompressed_name
from stream.stored.manifest import Manifest, is_complete
from stream.stored.state import Ledger

log = logging.getLogger("stream")


def new_inputs(
    listed: list[Input], settings: Settings, saved: Ledger, siblings: Sequence[Manifest], source: FrameSource
) -> list[Input]:
    """Those of the append that is under way, or if the shard is finished, those that no shard has had."""
    shards = settings.share[1]
    if shards > 1 and saved.appends + is_complete(saved) and any(each.is_stream for each in listed):
        raise SettingsError("shards can --append only files and URLs")
    # Shards that begin at once cannot see each other. After another append, `verify` could not see it either.
    if any(other.appends == saved.appends and other.plan != saved.plan for other in siblings):
        raise ResumeError("the shards of this folder were given different inputs, so records are missing; start anew")
    level = [other for other in siblings if (other.appends, other.complete) >= (saved.appends, True)]
    is_ahead = is_complete(saved) and len(level) < shards - 1
    number = saved.appends + (is_complete(saved) and not is_ahead)
    packed = [was for ledger in (saved, *siblings) for was in ledger.inputs if was.append < number and not was.gone]
    new = _unpacked(listed, packed, source)
    if not is_ahead:
        return new
    # Other shards have yet to record their shares, so this can only be the last command again.
    if listing_of(new) != saved.plan.listing:
        raise ResumeError("other shards of this folder are unfinished; finish them all before you --append more")
    return []


def recalled(inputs: list[InputPosition], listed: list[Input], source: FrameSource) -> list[InputPosition]:
    """A feed knows too little of a file that was packed before following began, so find any that has strayed."""
    names, followed = {each.label for each in listed}, {was.name for was in inputs if not was.gone}
    astray = [was for was in inputs if was.done and was.inode is None and (was.gone or was.name not in names)]
    found = {}
    for each, twin, changed in _matched([each for each in listed if each.label not in followed], astray, source):
        if twin:
            found[twin] = replace(twin, name=each.label, size=each.size, stamp=each.stamp, gone=False)
        elif changed:
            found[changed] = replace(changed, gone=False)
    return [found.get(was, was) for was in inputs] if found else inputs


def _unpacked(listed: list[Input], packed: list[InputPosition], source: FrameSource) -> list[Input]:
    names = {was.name for was in packed}
    unnamed = [each for each in listed if each.is_stream or each.label not in names]
    new, known = [], []
    for each, twin, changed in _matched(unnamed, packed, source):
        if twin:
            known.append((each, twin))
        elif changed:
            raise ResumeError(f"the input changed: {each.label} was packed as {changed.name}, with other records")
        else:
            new.append(each)
    if known:
        (each, twin), more = known[0], f", and so were {len(known) - 1:,} more under other names" * (len(known) > 1)
        log.warning("%s", printable(f"{each.label} was packed as {twin.name}{more}; nothing is packed twice"))
    return new


def _matched(
    files: list[Input], packed: list[InputPosition], source: FrameSource
) -> Iterator[tuple[Input, InputPosition | None, InputPosition | None]]:
    """Each file, with the packed one that has its records and the one that had its real path, if there are such.

    A file that was packed may have been moved, copied or compressed since, or its path may be spelled in another way.
    """
    by_trait = defaultdict(list)
    for was in packed if files else ():
        for trait in _traits(was) if was.line else ():
            by_trait[trait].append(was)
    for each in files:
        kin = [was for trait in (_traits(each) if by_trait else ()) for was in by_trait.get(trait, ())]
        records = _records_of(each, source) if kin else None
        twins = (was for was in kin if (was.line, was.crc) == records)
        namesakes = (was for was in kin if os.path.realpath(was.name) == os.path.realpath(each.name))
        yield each, next(twins, None), next(namesakes, None)


def _traits(file: Input | InputPosition) -> list[Hashable]:
    """What makes two files worth comparing by their records."""
    if file.size is None:
        return []
    stem = uncompressed_name(os.path.realpath(file.name))
    return [stem, (file.size, file.stamp), (os.path.basename(file.name), file.size)]


def _records_of(each: Input, source: FrameSource) -> tuple[int, int]:
    tracker = Tracker(0, InputPosition(each.label, each.size))
    for frames in source.frames(each):
        tracker.batch(frames)
    return tracker.position.line, tracker.position.crc
