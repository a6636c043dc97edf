"""Says what a template left out of a conversation that is packed all the same."""

import re
from collections.abc import Iterator, Mapping, Set

from stream.encoding.chat.layout import MARKER
from stream.encoding.chat.stand_ins import omitted
from stream.model.notices import Remark
from stream.model.records import Chat, content_text

# The turn, or -1 for the list of tools, and what of it is missing, in the words of `stand_ins.Label`.
Loss = tuple[int, str]

_KEYS_OF_SOME_TEMPLATES = ("function_calls", "functions", "tools", "reasoning_details")
_MARKER = re.compile(MARKER)
_CLOSING_TAG = re.compile(r"<(?:/[\w:]*(?i:think|thought|reason)\w*>|channel\|>|\|END_THINKING\|>)")
_CLOSING_BRACKET = "[/THINK]"
_EMPTY_THOUGHT = re.compile(rf"\s*(?:{MARKER}\s*)?(?:{_CLOSING_TAG.pattern}|{re.escape(_CLOSING_BRACKET)})")


def turns_with_inline_reasoning(chat: Chat) -> list[int]:
    turns = []
    for turn, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            content = content if type(content := message.get("content")) is str else content_text(message)
            # Looking for one character is many times faster than any search for more, and clears most texts.
            if ("<" in content and _CLOSING_TAG.search(content)) or ("]" in content and _CLOSING_BRACKET in content):
                turns.append(turn)
    return turns


def unread_keys(chat: Chat, template_keys: Set[str]) -> Iterator[Loss]:
    """The texts that turns hold under keys which only some templates know, and this one does not."""
    for turn, message in enumerate(chat.messages):
        for key in _KEYS_OF_SOME_TEMPLATES if len(message) > 2 else ():
            if message.get(key) and key not in template_keys:
                if key == "function_calls":
                    raise omitted(turn, "tool call")
                yield turn, repr(key)


def is_printed(content: str, text: str) -> bool:
    """Whether `text` has all of `content`, markers and whitespace apart. No stand-in can show this."""
    position = 0
    for stretch in map(str.strip, _MARKER.split(content)):
        if (position := text.find(stretch, position)) < 0:
            return False
        position += len(stretch)
    return True


def remarks_on(losses: list[Loss], chat: Chat, trained: Mapping[int, str] | None) -> Iterator[Remark]:
    """`trained` has the trained text of each trained turn, or is None where every token is trained."""
    last = max((turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"), default=-1)
    for turn, what in losses:
        place = f"turn {turn + 1}"
        if what == "tools":
            yield "tools-lost", ""
        elif what != "reasoning" or chat.messages[turn]["role"] != "assistant":
            yield "text-lost", f"the {what} of {place}"
        elif trained is not None and turn not in trained:
            yield "context-reasoning-lost", place
        elif turn == last and chat.messages[-1]["role"] == "user":
            yield "earlier-reasoning-lost", f"{place}; or remove the user's turn that ends the conversation"
        elif turn == last:
            yield "last-reasoning-lost", place
        elif trained is not None and _EMPTY_THOUGHT.match(trained[turn]):
            yield "empty-reasoning-trained", place
        else:
            yield "earlier-reasoning-lost", place
