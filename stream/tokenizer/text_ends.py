"""The BOS and EOS around a text that no chat template wraps."""

import re
from array import array

from stream.errors import SettingsError
from stream.model.records import ID_BYTES
from stream.settings import Settings
from stream.tokenizer.tokenizer import Tokenizer

_CHAT_TERMINATOR = re.compile(r"im_end|\beot|end_of_turn|turn\||<\|(end|return)\|>", re.IGNORECASE)
_TEXT_TERMINATORS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS_TOKEN>", "</s>")
# How many tokens of whitespace may follow an EOS that the text has already.
_MOST_TRAILING = 4


class TextEnds:
    """`opening` and `ending` are the ids that go before and after a text.

    One that `is_document` ends as those of pre-training did. A completion ends in the token at which generation stops.
    """

    def __init__(self, tokenizer: Tokenizer, settings: Settings, *, is_document: bool) -> None:
        opening = tokenizer.prefix
        # Many a model was trained with a BOS that only its tokenizer_config.json asks for.
        if not opening and tokenizer.files.config.get("add_bos_token") is True and tokenizer.bos_id is not None:
            opening = _packed(tokenizer.bos_id)
        self.opening = with_bos_as_asked(opening, tokenizer, settings)
        self.ending = tokenizer.suffix
        if not settings.no_eos:
            if (eos_id := tokenizer.vocabulary.eos_id) is None:
                name = tokenizer.files.name
                raise SettingsError(f"{name} names no EOS token; pass --no-eos, or {tokenizer.eos_advice()}")
            # Megatron finds the end of a document by the tokenizer's own EOS.
            is_free = is_document and settings.eos is None and settings.format != "megatron"
            eos = _packed(_end_of_text(tokenizer, eos_id) if is_free else eos_id)
            self.ending += b"" if self.ending.endswith(eos) else eos
        self.names = tokenizer.spell(self.opening), tokenizer.spell(self.ending)

    def missing_from(self, text: str, ids: bytes) -> tuple[bytes, bytes]:
        """The opening and ending, less what `text`, encoded as `ids`, has already."""
        opening, ending = self.opening, self.ending
        for size in range(len(opening), 0, -ID_BYTES):
            if ids.startswith(opening[:size]):
                opening = opening[size:]
                break
        for size in range(len(ending), 0, -ID_BYTES):
            if ids.endswith(ending[:size]):
                return opening, ending[size:]
        # A rendered conversation ends in its terminator and a newline.
        is_spelled = ending and text.rstrip().endswith(self.names[1])
        last = array("i", ids[-(_MOST_TRAILING + 1) * ID_BYTES :])
        return opening, b"" if is_spelled and array("i", ending)[-1] in last else ending


def _end_of_text(tokenizer: Tokenizer, eos_id: int) -> int:
    """A chat model's EOS ends a turn. The token that ended its documents is still among the special ones."""
    if _CHAT_TERMINATOR.search(tokenizer.token_name(eos_id)):
        special = {token.content for token in tokenizer.added_tokens if token.special}
        for name in _TEXT_TERMINATORS:
            if name in special and (token_id := tokenizer.token_id(name)) is not None:
                return token_id
    return eos_id


def with_bos_as_asked(ids: bytes, tokenizer: Tokenizer, settings: Settings) -> bytes:
    """`ids` with a BOS under `bos`, without one under `no_bos`, and otherwise as they are."""
    if settings.wants_bos is None:
        return ids
    if tokenizer.bos_id is None:
        if settings.wants_bos:
            raise SettingsError(f"--bos: {tokenizer.files.name} names no BOS token")
        return ids
    bos = _packed(tokenizer.bos_id)
    return (bos if settings.wants_bos else b"") + ids.removeprefix(bos)


def _packed(token_id: int) -> bytes:
    return array("i", [token_id]).tobytes()
