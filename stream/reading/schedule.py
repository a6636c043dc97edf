"""Which inputs a run reads, in which order, and where it starts in each."""

import logging
from collections import defaultdict, deque
from dataclasses import dataclass

from msgspec.structs import replace

from stream.errors import ResumeError, printable
from stream.model.positions import InputPosition
from stream.reading.shards import BY_RECORD, Division, share_of
from stream.settings import Settings
from stream.storage.inputs import QUEUE, Input

log = logging.getLogger("stream")

_APPEND_ADVICE = "--append adds new inputs to a folder"


@dataclass(frozen=True)
class Schedule:
    """`listed` are the inputs of all shards, and `starts` this shard's positions in all that it has ever had."""

    listed: list[Input]
    starts: list[InputPosition]
    # What is to be read, by its place in `starts`. Followed files are not here: they are found as the run goes.
    unread: dict[int, Input]
    division: Division
    # The inputs are followed, or were: they may come, go and grow.
    growing: bool = False
    # The inputs that were finished before, and are read again only to see that they are the same.
    sealed: frozenset[int] = frozenset()
    # The number of the append that this run is part of, or 0.
    appends: int = 0
    # All was finished before, and the run has nothing to add.
    is_finished: bool = False

    def inputs_before(self, index: int) -> list[InputPosition]:
        """What earlier runs read, if the stream at `index` is being appended.

        A file may come again through a pipe, whose name may differ from run to run. The first release kept no
        first record, so there the name must do.
        """
        own = self.starts[index]
        earlier = (was for was in self.starts[:index] if was.line and was.append < own.append and was.name != QUEUE)
        return [was for was in earlier if was.name == own.name or was.first_crc is not None]


def start_of(each: Input, append: int = 0) -> InputPosition:
    return InputPosition(each.label, each.size, each.stamp, stride=each.stride, residues=each.residues, append=append)


def following(
    listed: list[Input], settings: Settings, saved: list[InputPosition], division: Division, *, sealed: bool = False
) -> Schedule:
    """Only what is no local file has its place in advance. A `sealed` feed was finished, and may have nothing new."""
    if settings.share[1] > 1 and division.division != BY_RECORD:
        raise ResumeError("the settings changed: these shards were divided without --follow")
    pipes = _by_name([each for each in listed if each.inode is None], settings)
    starts, unread = list(saved), {}
    for index, was in enumerate(saved):
        if pipes[was.name]:
            unread[index] = pipes[was.name].popleft()
            starts[index] = replace(was, done=False)
    for each in (each for rest in pipes.values() for each in rest):
        unread[len(starts)] = each
        starts.append(start_of(each))
    seals = frozenset(unread if sealed else ())
    return Schedule(listed, starts, unread, division, growing=True, sealed=seals, is_finished=sealed)


@dataclass(frozen=True)
class Past:
    """What the run before has left. The `repaired` input failed, and may have changed past its position."""

    inputs: list[InputPosition]
    division: Division
    appends: int
    is_complete: bool
    repaired: str | None


def resumed(listed: list[Input], new: list[Input], settings: Settings, past: Past) -> Schedule:
    """Go on from `past`. Of the `listed` inputs, the `new` ones were not packed before the append that is under way.

    The saved shares hold, since a repair could otherwise move files between shards.
    """
    is_alone, appends = settings.share[1] == 1, past.appends + (past.is_complete and settings.append)
    waiting = _by_name(listed, settings)
    # Whoever takes back the input that failed may take back the rest of that append too.
    is_retreat = past.repaired is not None and not waiting[past.repaired]
    can_append = not (settings.max_tokens or any(was.source for was in past.inputs[:1]))
    advice = f"; {_APPEND_ADVICE}" * (can_append and past.is_complete and not settings.append)
    starts, unread, sealed = [], {}, set[int]()
    for index, was in enumerate(past.inputs):
        # What an earlier append packed need not be named again, and a stream of its name is another stream.
        is_history = was.append < appends or (past.is_complete and appends > 0)
        each = next(iter(waiting[was.name]), None)
        if each and not was.gone and not (was.append < appends and each.is_stream and each.name != QUEUE):
            _require_same_size(was, waiting[was.name].popleft(), past.repaired)
            is_done = was.done and not (each.name == QUEUE and (settings.append or not past.is_complete))
            starts.append(was if is_done else replace(was, size=each.size, stamp=each.stamp, done=False))
            if past.is_complete and not was.done:  # The run ended before its input did.
                continue
            if not is_done or each.stamp is None or (each.size, each.stamp) != (was.size, was.stamp):
                unread[index] = each
                sealed |= {index} if is_done else set()
        elif was.gone or (is_history and was.done):
            starts.append(was)
        elif appends and is_alone and not was.line and (is_retreat or was.size is None):
            log.warning("%s is no longer named, so it is withdrawn; nothing of it was packed", printable(was.name))
            starts.append(replace(was, done=True, gone=True))
        else:
            if was.line and was.name == past.repaired:
                advice = f"; it is committed up to line {was.line}, so repair the rest, or use --on-error skip"
            raise ResumeError(f"the input changed: {was.name} is no longer part of it{advice}")
    left = {each.label for rest in waiting.values() for each in rest}
    share, division = share_of(new, *settings.share, by_record=not new)
    if appends > past.appends or (settings.append and is_alone):
        for each in (each for each in share if each.label in left):
            unread[len(starts)] = each
            starts.append(start_of(each, appends))
    elif appends and (is_alone or past.is_complete):
        _refuse_new([each for each in new if each.label in left], can_append)
    elif division.listing != past.division.listing:
        _refuse_new([each for each in new if each.label in left] * is_alone, can_append)
        raise ResumeError(f"the input changed: its files differ{advice}")
    is_idle = past.is_complete and not (settings.append and new)
    if is_idle or not (is_alone or past.is_complete):
        appends, division = past.appends, past.division
    return Schedule(listed, starts, unread, division, sealed=frozenset(sealed), appends=appends, is_finished=is_idle)


def _by_name(inputs: list[Input], settings: Settings) -> dict[str, deque[Input]]:
    named = defaultdict[str, deque[Input]](deque)
    for each in share_of(inputs, *settings.share, by_record=True)[0]:
        named[each.label].append(each)
    return named


def _require_same_size(was: InputPosition, each: Input, repaired: str | None) -> None:
    # Shards that interleave a file's records would lose and double some if one saw it repaired. So would a sample
    # that has been through the file before.
    is_resampled = was.sample is not None and (was.sample[0] > 0 or was.done)
    if each.size != was.size and (each.label != repaired or was.stride > 1 or is_resampled):
        advice = "; shards or a sample share its records, so restore it and pass --on-error skip, or start anew"
        change = f"{each.label} had {was.size} bytes, and now has {each.size}"
        raise ResumeError(f"the input changed: {change}{advice * (each.label == repaired)}")


def _refuse_new(new: list[Input], can_append: bool) -> None:
    if new:
        raise ResumeError(f"the input changed: {new[0].label} is new" + f"; {_APPEND_ADVICE}" * can_append)
