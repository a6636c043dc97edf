"""What a record is at each point of its way: parsed (str, Completion, Chat, Tokens), then a Sequence."""

from typing import Any

from msgspec import Struct

ID_BYTES = 4
IGNORED_LABEL = -100


class Completion(Struct):
    """A prompt and the text to learn from it."""

    prompt: str
    completion: str


class Chat(Struct):
    """A conversation in the `messages` form that chat templates take."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    # Set for a conversational prompt + completion: the number of leading messages that are never trained.
    prompt_turns: int = 0


class Tokens(Struct, gc=False):
    """Token ids as int32 bytes, and one byte a token that is 1 where it is trained. No mask trains every token."""

    ids: bytes
    mask: bytes | None = None

    def __len__(self) -> int:
        return len(self.ids) // ID_BYTES


class Sequence(Tokens, gc=False):
    """Tokens bound for one bin, with their origin. It owns its bytes, so an open bin pins no batch."""

    file: str = ""
    line: int = 0
    first_token: int = 0
