"""What the names in `--ignore-fields` stand for."""

from collections.abc import Iterable
from typing import Any

from stream.parsing import spellings

_EVERY_SPELLING = {
    spellings.REASONING: (*spellings.REASONING_KEYS, spellings.DETAILS_KEY),
    spellings.TOOLS: spellings.TOOL_KEYS,
}


class Ignored:
    """`keys` are taken to be absent everywhere, and `in_prompts` from turns that are no answers."""

    def __init__(self, names: Iterable[str]) -> None:
        self.keys = frozenset(key for name in names for key in _EVERY_SPELLING.get(name, (name,)))
        self.in_prompts = self.keys | {key.removeprefix(spellings.PROMPT_PREFIX) for key in self.keys}


def present(holder: dict[str, Any], ignored: frozenset[str]) -> dict[str, Any]:
    """The fields that are neither null nor ignored."""
    return {key: value for key, value in holder.items() if value is not None and key not in ignored}


def either_of(first: str, second: str) -> str:
    """Which to ignore of two keys that disagree: never one that stands for every spelling, if there is a choice."""
    return first if second in _EVERY_SPELLING else second
