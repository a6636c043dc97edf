"""Which inputs an append adds. Each shard works it out alone, from the manifests of all."""

import logging
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from stream.errors import DataError, ResumeError, SettingsError, printable
from stream.model.positions import InputPosition
from stream.reading.checksums import OPENING_RECORDS, Head, columns_agree, opening_checksums
from stream.reading.frame_source import FrameSource
from stream.reading.raw_records import Frames, Raw
from stream.reading.shards import listing_of
from stream.reading.tracking import Tracker
from stream.settings import Settings
from stream.storage.inputs import Input, uncompressed_name
from stream.stored.manifest import Manifest, is_complete
from stream.stored.state import Ledger

log = logging.getLogger("stream")


class _Match(NamedTuple):
    """A file, its head, and the packed ones that have just its records, had its real path, or begin as it does."""

    file: Input
    head: Head
    twin: InputPosition | None
    namesake: InputPosition | None
    overlapped: InputPosition | None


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
    is_first = is_complete(saved) and not is_ahead and all(other.appends < number for other in siblings)
    new = _unpacked(listed, packed, source, refuses_copies=is_first)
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
    found, strangers = {}, [each for each in listed if each.label not in followed]
    for each, _, twin, changed, _ in _matched(strangers, astray, source):
        if twin:
            found[twin] = replace(twin, name=each.label, size=each.size, stamp=each.stamp, gone=False)
        elif changed:
            found[changed] = replace(changed, gone=False)
    return [found.get(was, was) for was in inputs] if found else inputs


def _unpacked(
    listed: list[Input], packed: list[InputPosition], source: FrameSource, *, refuses_copies: bool
) -> list[Input]:
    """Two new files that begin alike can be refused only before the append begins: later, neither may be left out."""
    names = {was.name for was in packed}
    unnamed = [each for each in listed if each.is_stream or each.label not in names]
    new, known, by_head = [], [], dict[int | None, Input]()
    for each, head, twin, changed, overlapped in _matched(unnamed, packed, source):
        if twin:
            known.append((each, twin))
        elif changed:
            raise ResumeError(f"the input changed: {each.label} was packed as {changed.name}, with other records")
        elif overlapped:
            advice = "append a file that has only its new records, or leave it out with --exclude"
            raise ResumeError(f"{each.label} begins with records that were packed from {overlapped.name}; {advice}")
        elif refuses_copies and head.telling and (other := by_head.setdefault(head.crc, each)).name != each.name:
            raise ResumeError(f"{each.label} begins with the same records as {other.label}; leave one of them out")
        else:
            new.append(each)
    if known:
        (each, twin), more = known[0], f", and so were {len(known) - 1:,} more under other names" * (len(known) > 1)
        log.warning("%s", printable(f"{each.label} was packed as {twin.name}{more}; nothing is packed twice"))
    return new


def _matched(files: list[Input], packed: list[InputPosition], source: FrameSource) -> Iterator[_Match]:
    """A packed file may have been moved, copied or compressed since, or its path may be spelled in another way."""
    by_trait = defaultdict[Hashable, list[InputPosition]](list)
    for was in (was for was in packed if files and was.line):
        # Earlier releases kept no head, nor does a file of one record have one. The first kept no first record.
        opening = [("head", was.head_crc)] if was.head_crc is not None else [("first", was.first_crc), was.size]
        for trait in (*_traits(was), *opening):
            by_trait[trait].append(was)
    for each in files:
        first_crc, head = _opening_of(each, source) if by_trait and not each.is_stream else (None, Head())
        alike = [was for crc in head.telling for was in by_trait.get(("head", crc), ())]
        traits = _traits(each) + [("first", first_crc), each.size] * (first_crc is not None)
        kin = [was for trait in traits for was in by_trait.get(trait, ())] + alike
        read = _positions_in(each, sorted({was.line for was in kin}), source) if kin else {}
        held = [was for was in kin if _is_same(was, read.get(was.line))]
        twins = (was for was in held if was.line == max(read))
        namesakes = (was for was in kin if os.path.realpath(was.name) == os.path.realpath(each.name))
        overlapped = alike + [was for was in held if was.line > 1 and was.crc != was.first_crc]
        yield _Match(each, head, next(twins, None), next(namesakes, None), next(iter(overlapped), None))


def _is_same(was: InputPosition, now: InputPosition | None) -> bool:
    return now is not None and was.crc == now.crc and columns_agree(was.column_crcs, now.column_crcs)


def _traits(file: Input | InputPosition) -> list[Hashable]:
    """What makes two files worth comparing by their records."""
    if file.size is None:
        return []
    stem = uncompressed_name(os.path.realpath(file.name))
    return [stem, (file.size, file.stamp), (os.path.basename(file.name), file.size)]


def _opening_of(each: Input, source: FrameSource) -> tuple[int | None, Head]:
    """The run itself reports any fault."""
    records: list[Raw] = []
    with suppress(DataError), closing(source.frames(each)) as stream:
        records.extend(islice((record for frames in stream for record in frames.records), OPENING_RECORDS))
    return opening_checksums(records)


def _positions_in(each: Input, lines: list[int], source: FrameSource) -> dict[int, InputPosition]:
    """By their lines: those after each of `lines` that the file reaches, and after its last record."""
    tracker, positions = Tracker(0, InputPosition(each.label, each.size)), {}
    for numbers, records, unit in source.frames(each):
        wanted = lines[bisect_left(lines, numbers[0]) : bisect_right(lines, numbers[-1])] if numbers else []
        for start, end in pairwise([0, *(bisect_right(numbers, line) for line in wanted), len(numbers)]):
            tracker.batch(Frames(numbers[start:end], records[start:end], unit))
            positions[tracker.position.line] = tracker.position
    return positions
