"""What the installed `tokenizers` makes of each character. Its steps each know another version of Unicode than Python.

It is asked once, through a tokenizer whose ids are the bytes that a step has left, and the answers are kept.
"""

import os
import threading
import unicodedata
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

from stream.tokenizer.engines.interface import installed_version
from stream.tokenizer.engines.kept import Kept
from stream.tokenizer.engines.reference import TokenizersEngine
from stream.tokenizer.model_files import byte_alphabet

# Raise it when a table is made in another way.
_REVISION = 1
# As in builtin/tables.h. A later kind overrides an earlier one.
_NUMBER, _OTHER = 16, 128
_KINDS = {1: r"\p{Lu}\p{Lt}", 2: r"\p{Ll}", 4: r"\p{Lm}\p{Lo}", 8: r"\p{M}", _NUMBER: r"\p{N}", 32: r"\s", 64: r"\r\n"}
_MAY_CHANGE, _DISPUTED = 254, 255
_CODE_POINTS = 0x110000
# Nothing but private use is assigned or planned in the other planes.
_PLANES = (range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000))
_LAST_MARK = "\u0345"  # Any other combining mark is put before it.
_TEXTS_AT_ONCE = 8192


def character_kinds(*, are_digits_apart: bool) -> bytes:
    """The kind of each code point in a regex. The step that sets digits apart may know more of them."""
    kinds = bytearray(_table("kinds", _kinds))
    for char in digits() if are_digits_apart else ():
        kinds[ord(char)] = _NUMBER
    return bytes(kinds)


def digits() -> str:
    """Those of the Digits step."""
    steps = [{"type": "Digits", "individual_digits": True}, _removing(r"[\s\S]{2,}")]
    return _table("digits", lambda: _left_of((f"xx{char}xx" for char in _chars()), _applying(steps)).encode()).decode()


def combining_order() -> bytes:
    """For each code point, its combining class, or that NFC may change it, or that Python is no judge of that."""
    return _table("order", _order)


def nfc(text: str, is_disputed: bool) -> str:
    if is_disputed:
        return _left_of([text], _own_nfc(os.getpid(), threading.get_ident()))
    return unicodedata.normalize("NFC", text)


@lru_cache(maxsize=8)
def _own_nfc(process: int, thread: int) -> TokenizersEngine:
    """An engine serves one thread, and does not survive a fork."""
    return _applying([], "NFC")


def _table(name: str, make: Callable[[], bytes]) -> bytes:
    key = _REVISION, name, installed_version("tokenizers"), unicodedata.unidata_version
    return zlib.decompress(Kept[bytes]("characters", key, bytes).read_or_make(lambda: zlib.compress(make())))


def _kinds() -> bytes:
    kinds, chars = bytearray([_OTHER]) * _CODE_POINTS, _chars()
    for kind, regex in _KINDS.items():
        for char in _left_of(chars, _applying([_removing(f"[^{regex}]+")])):
            kinds[ord(char)] = kind
    return bytes(kinds)


def _order() -> bytes:
    order, parts = bytearray(_CODE_POINTS), {char: unicodedata.normalize("NFD", char) for char in _chars()}
    asked = [c for c in parts if parts[c] != c or unicodedata.combining(c) or unicodedata.category(c) == "Cn"]
    composed = [char for char in asked if unicodedata.is_normalized("NFC", char)]
    joiners = {part for char in composed for part in parts[char][1:]}
    for char in asked:
        order[ord(char)] = unicodedata.combining(char)
    for char in chain(set(asked).difference(composed), joiners, (c for c in composed if parts[c][0] in joiners)):
        order[ord(char)] = _MAY_CHANGE
    answers = _left_of((f"{_LAST_MARK}{char}\n" for char in asked), _applying([], "NFD")).split("\n")
    for char, answer in zip(asked, answers, strict=False):
        if answer != unicodedata.normalize("NFD", _LAST_MARK + char):
            # Its first part could compose with what follows it.
            for each in (char, parts[char][0], answer.replace(_LAST_MARK, "")[0]):
                order[ord(each)] = _DISPUTED
    return bytes(order)


def _chars() -> str:
    return "".join(map(chr, chain(*_PLANES)))


def _removing(regex: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Removed", "invert": False}


def _applying(steps: list[dict[str, Any]], normalizer: str | None = None) -> TokenizersEngine:
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    definition = {
        "version": "1.0",
        "normalizer": normalizer and {"type": normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, as_bytes]},
        "model": {"type": "BPE", "vocab": {char: byte for byte, char in enumerate(byte_alphabet())}, "merges": []},
    }
    return TokenizersEngine(msgspec.json.encode(definition).decode())


def _left_of(texts: Iterable[str], engine: TokenizersEngine) -> str:
    """The texts end to end, after its steps. A few go at a time, since tokenizers takes 100 bytes for each id."""
    given = list(texts)
    groups = ("".join(given[start : start + _TEXTS_AT_ONCE]) for start in range(0, len(given), _TEXTS_AT_ONCE))
    return b"".join(bytes(iter(memoryview(engine.encode([group], False).ids).cast("i"))) for group in groups).decode()
