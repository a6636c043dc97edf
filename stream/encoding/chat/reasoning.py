"""How reasoning is marked: in an answer's content, in a generation prompt, and by a template's variables."""

import re

from stream.errors import BadRecord
from stream.model.records import REASONING_FIELDS, Message
from stream.parsing.chat.turn import INLINE_REASONING

# A variable that switches thinking, with its values for on and for off.
SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("thinking", "chat"),
    "reasoning_effort": ("high", "none"),
}

_CLOSERS = {"[THINK]": "[/THINK]", "<|channel>thought": "<channel|>", "<|START_THINKING|>": "<|END_THINKING|>"}
_NAME = r"[\w:]*(?i:think|thought|reason)\w*"
_OPENED = re.compile(rf"(<{_NAME}>|{'|'.join(map(re.escape, _CLOSERS))})(\s*)\Z")
_CLOSED = re.compile(rf"(</{_NAME}>|{'|'.join(map(re.escape, _CLOSERS.values()))})\s*\Z")


def leaves_thought_open(prompt: str) -> bool:
    return bool(_OPENED.search(prompt))


def closes_thought(prompt: str) -> bool:
    return bool(_CLOSED.search(prompt))


def closer_between(prompt: str, printed: str) -> str | None:
    """What must close the think block of `prompt` before the answer that was `printed`. None if none is open."""
    if (opened := _OPENED.search(prompt)) is None:
        return None
    closer = _CLOSERS.get(opened[1]) or f"</{opened[1][1:]}"
    return "" if printed.lstrip().startswith(closer) else f"\n{closer}\n\n" if opened[2] else closer


def reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content", message.get("thinking")) or "")


def with_reasoning_apart(message: Message, *, needs_opener: bool) -> Message:
    """An answer with the `<think>` block that begins its content as a field, where templates look for it.

    Servers whose prompt opens the block give an answer that only closes it.
    """
    content = message.get("content")
    first = content[0] if type(content) is list and content else None
    text = first["text"] if first else content
    if type(text) is not str or "<" not in text or message["role"] != "assistant" or reasoning_of(message):
        return message
    thought, closer, rest = text.partition("</think>")
    before, opener, inner = thought.partition("<think>")
    if opener and not (closer or before.strip() or message.get("weight") == 0):
        advice = "pass --on-error skip to leave such records out"
        raise BadRecord(
            "unclosed-reasoning", f"an answer opens <think> and never closes it, so it was cut off; {advice}"
        )
    if not closer:
        return message
    if (needs_opener and not opener) or not INLINE_REASONING.match(text):
        # It only speaks of the tag. An empty field keeps templates from taking the text before that for reasoning.
        return message | dict.fromkeys(REASONING_FIELDS, "")
    changes: Message = dict.fromkeys(REASONING_FIELDS, (inner if opener else thought).strip())
    changes["content"] = [first | {"text": rest.lstrip()}, *message["content"][1:]] if first else rest.lstrip()
    return message | changes | ({"reasoning_weight": first["weight"]} if first and "weight" in first else {})
