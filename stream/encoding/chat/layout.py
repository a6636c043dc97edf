"""Where the trained text lies among the pieces into which a template's marks cut a rendering.

A layout is worked out on a stand-in and checked against its labels. It then serves each conversation of that outline.
"""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile

from msgspec import Struct

from stream.encoding.chat.stand_ins import LABEL, Label, StandIn, omitted
from stream.encoding.chat.template import INNER, PASS, Template
from stream.errors import mask_unclear
from stream.model.records import Chat, content_text

MARKER = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"
_LEADING_MARKER = re.compile(rf"\s*{MARKER}")
_UNIT = re.compile(rf"{MARKER}|\w+|.", re.DOTALL)
_BLANK = re.compile(r"\s*")


class Header(Struct, frozen=True, gc=False):
    """What precedes an answer and is not trained.

    `prompt` is the whole generation prompt, such as "<assistant><think>". `kept` is the part of it that earlier answers
    have too, such as "<assistant>".
    """

    prompt: str
    kept: str


@dataclass(frozen=True)
class Framing:
    """How a template wraps an assistant's turn."""

    headers: Mapping[str, Header]  # By the role of the turn before. Generation tags need none.
    terminator: str  # Where there is none, the marker that follows the turn is what ends it.
    trailer: str  # What comes after the terminator.
    preamble: str  # What comes before the text of a conversation's first turn.


class Span(Struct, gc=False):
    """Where one stretch of trained text lies, shown here in brackets:

    |<user>Hi|<assistant>[Hello|<user>]More?|
             ^first            ^stop
              <assistant> is the header, which is cut off. <user> is the ender, for a turn with no terminator.
    """

    turn: int
    first: int
    stop: int
    header: Header
    ender: str
    # The stretch with the turn's text and all whitespace removed. If that is all there is, the text was lost.
    hollow: str | None


class _Run(Struct, gc=False):
    """Pieces in a row that belong to an assistant's turn."""

    turn: int
    first: int
    stop: int
    has_header: bool = False
    before_result: bool = False


class _Setting(Struct, frozen=True, gc=False):
    """All that decides how a run is framed. Most answers of a long conversation are alike in it."""

    # The text of the run, around its labels.
    frame: tuple[str, ...]
    has_labels: bool
    is_all_content: bool
    has_header: bool
    before_result: bool
    # The roles of the turns on either side, or None at an end of the conversation.
    role_before: str | None
    role_after: str | None
    # What the template has printed already, if this is the first turn.
    preceding: str
    # The marker that follows the run, and whether the rendering ends with that.
    marker: str
    is_last_marker: bool


_NO_HEADER = Header("", "")


class TurnLayout:
    """The layout of `stand_in`, whose rendering is `marked`, when all answers but the `untrained` are trained."""

    def __init__(
        self, stand_in: StandIn, marked: str, template: Template, framing: Framing, untrained: Set[int]
    ) -> None:
        self._tagged = tagged = template.tagged
        self._framing = framing
        text, starts = template.cut(marked)
        self._start_count = len(starts)
        runs = _tagged_runs(stand_in, text, starts) if tagged else _loop_runs(stand_in, marked)
        spans = list(self._spans_of(stand_in, text, starts, runs))
        _check(stand_in, text, [self._bounds(span, text, starts) for span in spans], untrained)
        self._spans = [span for span in spans if span.turn not in untrained]
        self.turns = [span.turn for span in self._spans]
        self._every_block = tagged and self._spans == spans and not any(span.ender for span in spans)

    def apply(self, chat: Chat, text: str, starts: list[int]) -> list[int]:
        """The start and end of each trained stretch of a rendering, in order. Its pieces begin at `starts`."""
        if len(starts) != self._start_count:
            if self._every_block:
                return starts[1:-1]
            raise mask_unclear("the chat template arranges its turns according to their text")
        bounds: list[int] = []
        position = 0
        for span in self._spans:
            start, end = self._bounds(span, text, starts)
            is_hollow = span.hollow is not None and end - start < len(span.hollow) + 32
            if is_hollow and _ink(text[start:end]) == span.hollow and content_text(chat.messages[span.turn]).strip():
                raise omitted(span.turn, "content")
            # The marker that ends one turn may be the first thing in the next.
            start = start if start > position else position
            position = end if end > start else start
            bounds += start, position
        return bounds

    def _spans_of(self, stand_in: StandIn, text: str, starts: list[int], runs: Iterator[_Run]) -> Iterator[Span]:
        roles = [message["role"] for message in stand_in.chat.messages]
        framed: dict[_Setting, Span] = {}
        for run in runs:
            turn, start, end = run.turn, starts[run.first], starts[run.stop]
            parts = LABEL.split(text[start:end])
            labels, following = stand_in.numbered(parts[1::2]), _LEADING_MARKER.match(text, end)
            setting = _Setting(
                tuple(parts[::2]),
                bool(labels),
                _is_all_content(labels),
                run.has_header,
                run.before_result,
                roles[turn - 1] if 0 < turn <= len(roles) else None,
                roles[turn + 1] if turn + 1 < len(roles) else None,
                "" if turn else text[:start],
                following[0] if following else "",
                bool(following and _BLANK.fullmatch(text, following.end())),
            )
            if (like := framed.get(setting)) is None:
                like = framed[setting] = self._span(setting, run, text, starts)
            yield Span(turn, run.first, run.stop, like.header, like.ender, like.hollow)

    def _span(self, setting: _Setting, run: _Run, text: str, starts: list[int]) -> Span:
        body = text[starts[run.first] : starts[run.stop]]
        header = self._header(setting, run.turn, body) if setting.has_header else _NO_HEADER
        span = Span(run.turn, run.first, run.stop, header, self._ender(setting), None)
        if setting.is_all_content:
            start, end = self._bounds(span, text, starts)
            span.hollow = _ink(LABEL.sub("", text[start:end]))
        return span

    def _ender(self, setting: _Setting) -> str:
        """For an answer with no terminator, the marker that follows it. Writing that is how the model stops."""
        terminator, marker, tail = self._framing.terminator, setting.marker, setting.frame[-1]
        # Without a terminator, the marker of a second answer or a system turn would teach the model not to stop.
        may_end = setting.has_labels and (terminator or setting.role_after in (None, "user", "tool"))
        if not may_end or LABEL.search(marker):
            return ""
        if self._tagged or not terminator:
            is_needed = not terminator
        elif setting.before_result:
            is_needed = terminator not in tail
        else:
            is_needed = not tail.strip() and (marker.strip() == terminator or setting.is_last_marker)
        return marker if is_needed else ""

    def _header(self, setting: _Setting, turn: int, body: str) -> Header:
        """All that precedes the trained text in `body`, the pass that prints an answer.

        In an odd place, a template prints more there: its default system turn, or the end of the tool results.
        """
        headers, opening, before = self._framing.headers, setting.frame[0], setting.preceding
        usual = headers.get(setting.role_before or "user", headers["user"])
        for header in (usual, *headers.values()):
            if header.kept.strip() and header.kept in opening:
                lead, kept, prompt = opening[: opening.index(header.kept)], header.kept, header.prompt
                break
        else:
            lead = "" if turn else shared_start(self._framing.preamble, before + opening)[len(before) :]
            kept, prompt = shared_start(usual.kept, body[len(lead) :]), usual.prompt
            if usual.kept.strip() and not kept.strip():
                raise mask_unclear(f"the chat template opens turn {turn + 1} in an unknown way")
        # Only what the template printed here may count as a header, never a content that looks like one.
        return Header(lead + (prompt if body.startswith(lead + prompt) else kept), lead + kept)

    def _bounds(self, span: Span, text: str, starts: list[int]) -> tuple[int, int]:
        start, end = starts[span.first], starts[span.stop]
        if text.startswith(span.header.prompt, start, end):
            start += len(span.header.prompt)
        elif text.startswith(span.header.kept, start, end):
            start += len(span.header.kept)
        else:
            raise mask_unclear(f"the chat template opens turn {span.turn + 1} according to its text")
        if span.ender:
            if not text.startswith(span.ender, end):
                raise mask_unclear(f"the chat template ends turn {span.turn + 1} according to the text")
            return start, end + len(span.ender)
        if self._tagged or not self._framing.terminator:
            return start, end
        if text.endswith(self._framing.trailer, start, end):
            end -= len(self._framing.trailer)
        while end > start and text[end - 1].isspace():
            end -= 1
        return start, end


def shared_start(one: str, other: str) -> str:
    """The common start of two texts, in whole markers and words."""
    pairs = zip(_UNIT.findall(one), _UNIT.findall(other), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _loop_runs(stand_in: StandIn, marked: str) -> Iterator[_Run]:
    first = 0
    for one_pass in marked.split(PASS):
        turn = stand_in.first_own_turn(one_pass)
        if INNER not in one_pass:
            if turn is not None:
                yield _Run(turn, first, first + 1, True)
            first += 1
            continue
        pieces = one_pass.split(INNER)
        if turn is not None:
            # Odd pieces are whole inner loops, from which some templates print tool results.
            foreign = [i % 2 == 1 and stand_in.has_other(piece) for i, piece in enumerate(pieces)]
            for is_foreign, group in groupby(range(len(pieces)), foreign.__getitem__):
                run = list(group)
                if not is_foreign:
                    stop = run[-1] + 1
                    yield _Run(turn, first + run[0], first + stop, run[0] == 0, stop < len(pieces))
        first += len(pieces)


def _tagged_runs(stand_in: StandIn, text: str, starts: list[int]) -> Iterator[_Run]:
    turn = 0
    for index, (start, end) in enumerate(pairwise(starts)):
        labels = stand_in.found_in(text[start:end])
        if index % 2:
            # A block with no text of its own ends the assistant's turn before it, or opens the one to come.
            turn = labels[0].turn if labels else turn
            yield _Run(turn, index, index + 1)
        elif labels and stand_in.chat.messages[labels[-1].turn]["role"] != "tool":
            turn = max(turn, labels[-1].turn + 1)


def _check(stand_in: StandIn, text: str, bounds: list[tuple[int, int]], untrained: Set[int]) -> None:
    """Raise unless all of the assistant's labels, and no others, lie within the bounds."""
    find, labels = LABEL.findall, stand_in.labels
    position = 0
    for start, end in [*bounds, (len(text), len(text))]:
        for number in find(text, position, start):
            if (label := labels.get(number)) and label.assistant:
                raise mask_unclear(f"cannot tell where the {label.what} of turn {label.turn + 1} starts and ends")
        was_off = None
        for number in find(text, start, end):
            if label := labels.get(number):
                is_off = label.turn in untrained
                if not label.assistant or was_off not in (None, is_off):
                    raise mask_unclear("the chat template does not set the trained turns apart from the others")
                was_off = is_off
        position = end


def _is_all_content(labels: list[Label]) -> bool:
    for label in labels:
        if label.what != "content":
            return False
    return bool(labels)


def _ink(text: str) -> str:
    return "".join(text.split())
