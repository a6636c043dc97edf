"""Which file of a followed feed is which.

A file is its inode together with the time of its creation, so it stays itself when it is renamed. Where that finds no
earlier file, the records decide: a file can take the place of an earlier one only if it begins with all that was
packed from that one, and then only what follows is packed. On a file system that keeps no time of creation, a file that
was both renamed and changed is unclear too. A file's head is its first 16 records, or all if it has at least two.

    What is met                                                    Is
    an earlier file, under any name                                that file
    another file under the name of one that was there just now     that file; reading it stops the run if it is not
    an earlier file's records or head, beside that file            a copy, so the run stops
    an earlier file's records, once that has gone                  that file
    an earlier file's head, without the rest of its records        unclear, so the run stops
    an earlier file's first record, under the name that it had     unclear, so the run stops
    anything else                                                  a new file

A file of one record may hold only a header, so more must speak for a copy: its size and time, or its compression.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stream.errors import FeedError
from stream.model.positions import InputPosition
from stream.reading.checksums import Head
from stream.reading.following.birth import birth_of
from stream.reading.following.probing import Moved, Probe
from stream.reading.schedule import start_of
from stream.storage.inputs import Input, uncompressed_name

# How long a copy may stand unchanged beside its original, which a compressor or `mv` removes once the copy is whole.
_BESIDE_SECONDS = 2.0


@dataclass(slots=True, eq=False)
class Known:
    """Input number `index`. Unless it `is_current`, it must be looked at even if its size and time are the same."""

    index: int
    position: InputPosition
    is_current: bool = False


class _TooEarly(Exception):
    """What a file is cannot be told yet."""


class _TooShort(_TooEarly):
    """Nor can it be until the file changes."""


class Roster:
    """The files that a feed has had. New ones are numbered from `count`. Once the feed `has_ended`, none can wait."""

    def __init__(self, files: list[Known], count: int, probe: Probe, *, has_ended: bool) -> None:
        self._count = count
        self._probe = probe
        self._has_ended = has_ended
        self._present = {file.index: file for file in files if not file.position.gone}
        self._by_trait: dict[Hashable, Known] = {}
        # For each file that cannot be told yet: how it looked, since when, and whether it is too short.
        self._waiting: dict[str, tuple[Hashable, float, bool]] = {}
        # A listing can miss a file that is being moved, so these are given until the next one to turn up.
        # With each, whether another file had its name.
        self.missed: dict[Known, bool] = {}
        self.has_stale_listing = False
        for file in files:
            self.remember(file)

    def changes(self, listed: list[Input], check: Callable[[Input], None]) -> Iterator[tuple[Known, Input | None]]:
        """Each file that is new or not as it was, with the input that it now is, or with None if it has gone."""
        changed, self.has_stale_listing = {each.label: each for each in listed}, False
        self._waiting = {name: wait for name, wait in self._waiting.items() if name in changed}
        astray = []
        for file in self._present.values():
            each = changed.get(file.position.name)
            if file.is_current and each and _looks(each) == _looks(file.position):
                del changed[file.position.name]
            else:
                astray.append(file)
        for file in astray:
            del self._present[file.index]
        for each in changed.values():
            check(each)
        sighted = {name: _sighted(each) for name, each in changed.items()}
        by_mark = {mark: name for name, now in sighted.items() for mark in _marks(now)}
        for file in astray:
            name, mark = file.position.name, _marks(file.position)[0]
            name = name if name in sighted and mark in _marks(sighted[name]) else by_mark.get(mark, "")
            if name in changed:
                yield self._place(file, sighted[name]), changed.pop(name)
        yield from self._match_rest([file for file in astray if file.index not in self._present], changed, sighted)

    def _match_rest(
        self, missing: list[Known], changed: dict[str, Input], sighted: dict[str, InputPosition]
    ) -> Iterator[tuple[Known, Input | None]]:
        """For the files that were not found by their marks, and the names that were not claimed."""
        by_name = {file.position.name: file for file in reversed(missing) if self.missed.get(file, True)}
        by_trait = defaultdict(list)
        for file in missing:
            self.remember(file)
            for trait in _passing_traits(file.position, flipped=False):
                by_trait[trait].append(file)
        # Vacated names come last, since the file that had one may turn up compressed under another.
        for name in sorted(changed, key=by_name.__contains__):
            found, now = by_name.get(name), sighted[name]
            if found is None or found.index in self._present:
                if found := self._admit(changed[name], now, by_trait):
                    yield found, changed[name]
            elif found in self.missed or (found.position.inode, found.position.birth) == (now.inode, None):
                yield self._place(found, now), changed[name]
        missing = [file for file in missing if file.index not in self._present]
        # A newcomer that moved on before it could be looked into may be any of them.
        gone = {file: None for file in missing if file in self.missed and not self.has_stale_listing}
        yield from gone.items()
        self.missed = {
            file: self.missed.get(file, file.position.name in changed) for file in missing if file not in gone
        }
        for file in self.missed:
            self._present[file.index], file.is_current = file, False

    def _admit(self, each: Input, now: InputPosition, missing: dict[Hashable, list[Known]]) -> Known | None:
        looks, since, is_too_short = self._waiting.get(now.name, (None, 0.0, False))
        if looks != _looks(now):
            since = time.monotonic()
        elif is_too_short:
            return None
        try:
            first_crc, head = self._probe.opening(each.name, now)
            now = replace(now, first_crc=first_crc, head_crc=head.crc)
            if now.first_crc is None and not self._has_ended:
                raise _TooShort
            kin = [
                self._by_trait.get(trait) for trait in _lasting_traits(now) + _lasting_traits(replace(now, birth=None))
            ]
            kin += [file for trait in _passing_traits(now, flipped=True) for file in missing.get(trait, ())]
            kin += [self._by_trait.get(trait) for trait in _copied_traits(now.first_crc, head.telling)]
            ranked = sorted(filter(None, dict.fromkeys(kin)), key=lambda file: _doubt(file.position, head))
            file = next((file for file in ranked if self._is_same(file, each, now, head, since)), None)
        except Moved:
            self.has_stale_listing = True
            return None
        except _TooEarly as cause:
            self._waiting[now.name] = _looks(now), since, isinstance(cause, _TooShort)
            return None
        self._waiting.pop(now.name, None)
        if file is None:
            file = Known(self._count, replace(now, behind=now.first_crc is not None))
            self._count += 1
        return self._place(file, now)

    def _is_same(self, file: Known, each: Input, now: InputPosition, head: Head, since: float) -> bool:
        was = file.position
        has_mark, has_head = _marks(was)[0] in _marks(now), was.head_crc in head.telling
        # Earlier releases kept no head.
        is_alike = has_head or (was.head_crc is None and _is_telling(was))
        is_packed_anew = _is_compressed(was) != _is_compressed(now) and _is_akin(was, now)
        if file.index in self._present:
            if has_mark or has_head or is_packed_anew or _is_telling(was):
                self._refuse_copy(was, each, now, has_head, since)
            return False
        if has_mark:
            return True
        if not (is_alike or _is_akin(was, now) or was.inode is None or (was.inode, now.birth) == (now.inode, None)):
            return False
        holds_all, is_untouched = self._begins_with(each, now, was), (was.size, was.stamp) == (now.size, now.stamp)
        if holds_all and (is_alike or is_packed_anew or is_untouched or was.inode is None):
            return True
        if has_head:
            advice = "take the records that they share out of it, and give it another name"
            raise FeedError(f"this begins as {was.name} did, which has been read; {advice}", now.name)
        if holds_all or was.name == now.name:
            advice = "if it is new, move it out of the feed, run again, and bring it back under another name"
            if was.name != now.name and not was.gone:
                advice = f"if so, give it its old name; {advice}"
            raise FeedError(f"this may be {was.name} again, which has been read; {advice}", now.name)
        return False

    def _refuse_copy(self, was: InputPosition, each: Input, now: InputPosition, has_head: bool, since: float) -> None:
        # A log that only shares its header must not wait, since it may never stand still.
        is_unlike = not has_head and self._probe.opens_unlike(each.name, now, was)
        if is_unlike and not self._probe.begins_with(each.name, now, was):
            return
        if not self._has_ended and time.monotonic() < since + _BESIDE_SECONDS:
            raise _TooEarly
        if has_head or self._begins_with(each, now, was):
            raise FeedError(f"this seems to be {was.name} again, which is being read; remove one of them", now.name)

    def _begins_with(self, each: Input, now: InputPosition, packed: InputPosition) -> bool:
        verdict = self._probe.begins_with(each.name, now, packed)
        if verdict is None and not self._has_ended:
            raise _TooShort
        return bool(verdict)

    def _place(self, file: Known, now: InputPosition) -> Known:
        file.position, file.is_current = as_seen(file.position, now), True
        self._present[file.index] = file
        self.remember(file)
        return file

    def remember(self, file: Known) -> None:
        """Its traits as they are now. Its head grows as it is read."""
        was = file.position
        traits = _lasting_traits(was) + _copied_traits(was.first_crc if _is_telling(was) else None, [was.head_crc])
        self._by_trait.update(dict.fromkeys(traits, file))


def as_seen(was: InputPosition, now: InputPosition) -> InputPosition:
    """The position in a file that now has the name, identity, size and time of `now`."""
    is_unchanged = _looks(was) == _looks(now) and was.birth in (None, now.birth)
    facts: dict[str, Any] = {key: getattr(now, key) for key in ("name", "size", "stamp", "inode", "birth")}
    return replace(was, **facts, done=was.done and is_unchanged, behind=was.behind or was.size != now.size, gone=False)


def _sighted(each: Input) -> InputPosition:
    return replace(start_of(each), inode=each.inode, birth=birth_of(each.name))


def _looks(file: Input | InputPosition) -> Hashable:
    return file.size, file.stamp, file.inode


def _is_compressed(file: InputPosition) -> bool:
    return uncompressed_name(file.name) != file.name


def _is_akin(was: InputPosition, now: InputPosition) -> bool:
    """More than their records speaks for the two being one."""
    is_renamed = not was.gone and not {*_passing_traits(was, flipped=False)}.isdisjoint(
        _passing_traits(now, flipped=True)
    )
    return is_renamed or uncompressed_name(was.name) == uncompressed_name(now.name)


def _doubt(file: InputPosition, head: Head) -> tuple[bool, int]:
    """Least for the file that a newcomer with this head is most likely to be."""
    return not _is_telling(file), -head.crcs.index(file.head_crc) if file.head_crc in head.crcs else 0


def _is_telling(file: InputPosition) -> bool:
    """One record alone may be a header that all files begin with."""
    return file.line > 1


def _marks(file: InputPosition) -> list[Hashable]:
    """What no other file has, the best first. With no time of creation, only an unchanged file is surely itself."""
    return [(file.inode, file.birth), _looks(file)][file.birth is None :]


def _lasting_traits(file: InputPosition) -> list[Hashable]:
    """What makes a newcomer worth comparing with this file, however long ago that left."""
    stem = [] if file.first_crc is None else [(uncompressed_name(file.name), file.first_crc)]
    return [("inode", file.inode, file.first_crc) if file.birth is None else (file.inode, file.birth), *stem]


def _copied_traits(first_crc: int | None, head_crcs: Sequence[int | None]) -> list[Hashable]:
    """The same for a file of which the newcomer may be a copy, or the start of one that is being made."""
    traits = [("first", first_crc), *(("head", crc) for crc in head_crcs)]
    return [trait for trait in traits if trait[1] is not None]


def _passing_traits(file: InputPosition, *, flipped: bool) -> list[Hashable]:
    """The same for a file that left as the newcomer came. A newcomer's are `flipped`, to find the other compression."""
    first = file.first_crc
    traits: list[Hashable] = [("time", file.size, file.stamp)]
    if file.inode is None or flipped:  # A run that was not following kept no inode.
        traits.append(("path", os.path.realpath(file.name)))
    if first is not None:
        traits += [("name", os.path.basename(file.name), first), ("form", _is_compressed(file) != flipped, first)]
    return traits
