"""Which inputs an append adds. Each shard works it out alone, from the manifests of all."""

import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence

from stream.errors import ResumeError, SettingsError, printable
from stream.model.positions import InputPosition
from stream.reading.frames import FrameSource
from stream.reading.shards import share_of
from stream.reading.tracking import Tracker
from stream.settings import Settings
from stream.storage.inputs import Input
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
    level = [other for other in siblings if (other.appends, other.complete) >= (saved.appends, True)]
    is_ahead = is_complete(saved) and len(level) < shards - 1
    number = saved.appends + (is_complete(saved) and not is_ahead)
    packed = [was for ledger in (saved, *siblings) for was in ledger.inputs if was.append < number and not was.gone]
    new = _unpacked(listed, packed, source)
    if not is_ahead:
        return new
    # Other shards have yet to record their shares, so this can only be the last command again.
    if share_of(new, 0, 1)[1].listing != saved.plan.listing:
        raise ResumeError("other shards of this folder are unfinished; finish them all before you --append more")
    return []


def _unpacked(listed: list[Input], packed: list[InputPosition], source: FrameSource) -> list[Input]:
    """A file that was packed may have been moved since, or its path may be spelled in another way."""
    names = {was.name for was in packed}
    unnamed = [each for each in listed if each.is_stream or each.label not in names]
    by_trait = defaultdict(list)
    for was in packed if unnamed else ():
        for trait in _traits(was) if was.line else ():
            by_trait[trait].append(was)
    new, known = [], []
    for each in unnamed:
        kin = [was for trait in _traits(each) for was in by_trait.get(trait, ())]
        records = _records_of(each, source) if kin else None
        if twin := next((was for was in kin if (was.line, was.crc) == records), None):
            known.append((each, twin))
        elif changed := next((was for was in kin if _traits(was)[0] == _traits(each)[0]), None):
            raise ResumeError(f"the input changed: {each.label} was packed as {changed.name}, with other records")
        else:
            new.append(each)
    if known:
        (each, twin), more = known[0], f", and so were {len(known) - 1:,} more under other names" * (len(known) > 1)
        log.warning("%s", printable(f"{each.label} was packed as {twin.name}{more}; nothing is packed twice"))
    return new


def _traits(file: Input | InputPosition) -> list[Hashable]:
    return [] if file.size is None else [os.path.realpath(file.name), (file.size, file.stamp)]


def _records_of(each: Input, source: FrameSource) -> tuple[int, int]:
    tracker = Tracker(0, InputPosition(each.label, each.size))
    for frames in source.frames(each):
        tracker.batch(frames)
    return tracker.position.line, tracker.position.crc
