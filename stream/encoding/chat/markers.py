"""Finds markers, such as `<|im_end|>` or `[INST]`, in what a template prints."""

import re
from itertools import takewhile

MARKER = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"
LEADING_MARKER = re.compile(rf"\s*{MARKER}")
_LEADING_MARKERS = re.compile(rf"(\s*)((?:{MARKER})*)")
LAST_MARKER = re.compile(rf"{MARKER}\Z")
# A marker, a word, or any other character.
UNIT = re.compile(rf"{MARKER}|\w+|.", re.DOTALL)


def shared_start(one: str, other: str) -> str:
    """The common start of two texts: all of `one`, or else whole markers and words."""
    if other.startswith(one):
        return one
    pairs = zip(UNIT.findall(one), UNIT.findall(other), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def markers_at(text: str) -> list[str]:
    """Those that begin `text` with nothing between them. The first has any whitespace before it, and may be empty."""
    space, markers = _LEADING_MARKERS.match(text).groups()  # type: ignore[union-attr]
    first, *others = re.findall(MARKER, markers) or [""]
    return [space + first, *others]
