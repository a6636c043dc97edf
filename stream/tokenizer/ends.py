"""The BOS and EOS around a text that no chat template wraps."""

import re
from array import array
from collections.abc import Iterator

from stream.errors import SettingsError
from stream.model.notices import Remark
from stream.model.records import ID_BYTES
from stream.settings import Settings
from stream.tokenizer.tokenizer import Tokenizer

_CHAT_TERMINATOR = re.compile(r"im_end|\beot|end_of_turn|turn\||<\|(end|return)\|>", re.IGNORECASE)
_TEXT_TERMINATORS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
# How many tokens of whitespace may follow an EOS that the text has already.
_MOST_TRAILING = 4


class TextEnds:
    """`opening` and `ending` are the ids that go before and after a text."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self.opening = with_bos_as_asked(tokenizer.prefix, tokenizer, settings)
        self.ending = tokenizer.suffix
        if not settings.no_eos:
            if tokenizer.vocabulary.eos_id is None:
                name = tokenizer.files.name
                raise SettingsError(f"{name} names no EOS token; pass --no-eos, or {tokenizer.eos_advice()}")
            eos = _packed(tokenizer.vocabulary.eos_id)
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

    def remarks(self, *, is_plain_text: bool) -> Iterator[Remark]:
        tokenizer, settings = self._tokenizer, self._settings
        yield from config_remarks(self.opening, tokenizer, settings)
        if is_plain_text and settings.eos is None and _CHAT_TERMINATOR.search(eos := self.names[1]):
            better = [f"; try --eos '{name}'" for name in _TEXT_TERMINATORS if tokenizer.token_id(name) is not None]
            yield "eos-is-chat-terminator", f"EOS is {eos}" + "".join(better[:1])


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


def config_remarks(ids: bytes, tokenizer: Tokenizer, settings: Settings) -> Iterator[Remark]:
    """Where tokenizer_config.json disagrees with the encoding of a record that starts with `ids`."""
    asked = tokenizer.files.config.get("add_bos_token")
    if settings.wants_bos is None and isinstance(asked, bool) and tokenizer.bos_id is not None:
        has_bos = ids.startswith(_packed(tokenizer.bos_id))
        if asked and not has_bos:
            yield "config-disagrees", "it sets add_bos_token, and no BOS is added; pass --bos or --no-bos"
        elif not asked and has_bos and tokenizer.prefix:
            yield "config-disagrees", "it turns add_bos_token off, and a BOS is added; pass --bos or --no-bos"


def _packed(token_id: int) -> bytes:
    return array("i", [token_id]).tobytes()
