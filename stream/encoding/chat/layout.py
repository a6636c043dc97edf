"""Where the answers lie in a rendering, as distances from the marks of the template's loop.

A layout is worked out on a stand-in, and then serves each conversation of that outline.
"""

from bisect import bisect_left
from collections.abc import Mapping

from msgspec import Struct

from stream.encoding.chat.jinja.template import Template, Variables
from stream.encoding.chat.markers import LEADING_MARKER, shared_start
from stream.encoding.chat.server import Serving
from stream.encoding.chat.stand_ins import StandIn
from stream.model.records import Chat

# A place: the number of a mark, and the distance from it. Then the template's own text between the two, and how far
# from the mark that begins.
_Anchor = tuple[int, int, str, int]


class Layout(Struct, frozen=True):
    """`variables` make the template print `mark_count` marks."""

    variables: Variables
    mark_count: int
    anchors: list[_Anchor]

    def bounds(self, text: str, marks: list[int]) -> list[int] | None:
        """The start and end of each answer. None if the template has not printed what it did for the stand-in."""
        if len(marks) != self.mark_count:
            return None
        bounds = []
        for number, distance, between, begins in self.anchors:
            mark = marks[number]
            if not text.startswith(between, mark + begins):
                return None
            bounds.append(mark + distance)
        return bounds


def layout_of(
    template: Template, stand_in: StandIn, chat: Chat, variables: Variables, answers: Mapping[int, Serving]
) -> Layout | None:
    """For the `answers` of `chat`, which has turns of `stand_in`, by turn. None if marks do not set them apart."""
    text, marks = template.render_pieces(chat, variables)
    found = list(stand_in.found_in(text))
    places: dict[int, list[int]] = {}
    for place, (label, _, _) in enumerate(found):
        places.setdefault(label.turn, []).append(place)
    # The template's own text before each label, and after the last.
    gaps = list(zip([0, *(end for _, _, end in found)], [*(start for _, start, _ in found), len(text)], strict=True))
    anchors = []
    for turn, serving in answers.items():
        if not (own := places.get(turn)) or own[-1] - own[0] >= len(own):
            return None
        before, after = gaps[own[0]], gaps[own[-1] + 1]
        start = before[0] + len(shared_start(serving.prompt_end, text[slice(*before)]))
        end = after[0] + _written(text[slice(*after)], serving)
        stop = serving.stop if text.endswith(serving.stop, 0, end) else ""
        for anchor in (_anchor(text, marks, before, start, ""), _anchor(text, marks, after, end, stop)):
            if anchor is None:
                return None
            anchors.append(anchor)
    return Layout(variables, len(marks), anchors)


def _written(ending: str, serving: Serving) -> int:
    """How much of the `ending` after an answer's last text is trained. An earlier answer may end in another marker."""
    shared = shared_start(serving.closing, ending)
    other_stop = shared != serving.closing and not serving.added_stop and LEADING_MARKER.match(ending, len(shared))
    return other_stop.end() if other_stop else len(shared)


def _anchor(text: str, marks: list[int], gap: tuple[int, int], place: int, before: str) -> _Anchor | None:
    """By the nearest mark in the `gap` between two labels. `before` is text that must precede the place."""
    after = bisect_left(marks, place)
    near = [number for number in (after - 1, after) if number >= 0 and gap[0] <= marks[number] <= gap[1]]
    if not near:
        return None
    number = min(near, key=lambda each: abs(marks[each] - place))
    mark = marks[number]
    first = min(mark, place - len(before))
    return number, place - mark, text[first : max(mark, place)], first - mark
