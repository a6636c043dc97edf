"""From stretches of characters to a mask of tokens, with no offsets from the tokenizer.

Each token spells some bytes. Where those add up to the text, a running sum of their lengths places every token.
"""

import os.path
import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream.errors import BadRecord, mask_unclear
from stream.tokenizer.model_files import byte_alphabet
from stream.tokenizer.tokenizer import Tokenizer

_WHITESPACE = b" \t\n\r\v\f"
_IS_INK = np.array([byte not in _WHITESPACE for byte in range(256)])
_METASPACE = "▁"  # How SentencePiece vocabularies write a space.
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class TokenMasker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        normalizers = _steps(tokenizer.definition.part("normalizer"), "normalizers")
        pre_tokenizers = _steps(tokenizer.definition.part("pre_tokenizer"), "pretokenizers")
        byte_level = any(step.get("type") == "ByteLevel" for step in normalizers + pre_tokenizers)
        self._space = " " if byte_level else _METASPACE
        self._spellings = _spellings(tokenizer, byte_level)
        self._lengths = np.fromiter(map(len, self._spellings), np.int64, len(self._spellings))
        self._composes = bool(normalizers)
        # Such a tokenizer may drop bytes of an NFC text but never adds any, so equal lengths mean equal texts.
        self._adds_nothing = (
            byte_level
            and all(step.get("type") == "NFC" for step in normalizers)
            and not any(step.get("add_prefix_space") or step.get("type") == "Metaspace" for step in pre_tokenizers)
            and model_option(tokenizer, "unk_token") is None
        )

    def mask(self, text: str, bounds: list[int], ids: bytes, parse_special: bool, holes: Sequence[int] = ()) -> bytes:
        """One byte a token: 1 where it overlaps a stretch of `text`. `bounds` has their starts and ends, in order.

        `holes` are stretches that are taken out again. A token that has more than whitespace in one gets 0.
        """
        if not holes:
            return self._overlapping(text, bounds, ids, parse_special)
        wanted, inked = np.zeros((2, len(text) + 1), bool)
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            wanted[start:end] = True
        for start, end in zip(holes[::2], holes[1::2], strict=True):
            hole = text[start:end]
            wanted[start:end] = False
            inked[end - len(hole.lstrip()) : start + len(hole.rstrip())] = True
        edges = (np.flatnonzero(np.diff(each, prepend=False)).tolist() for each in (wanted, inked))
        trained, barred = (np.frombuffer(self._overlapping(text, each, ids, parse_special), bool) for each in edges)
        return bytes((trained & ~barred).data)

    def _overlapping(self, text: str, bounds: list[int], ids: bytes, parse_special: bool) -> bytes:
        tokens = np.frombuffer(ids, np.int32)
        if not len(tokens):
            return b""
        ends = self._lengths.take(tokens).cumsum()
        places, size = bounds, len(text)
        if not text.isascii():
            *places, size = accumulate(len(piece.encode()) for piece in _pieces(text, bounds))
        proven = self._adds_nothing and (not self._composes or unicodedata.is_normalized("NFC", text))
        if not (proven and ends[-1] == size):
            spelled = self._spell(ids)
            if spelled != text.encode():
                places = self._align(_pieces(text, bounds), spelled, parse_special)
        spans = zip(places[::2], places[1::2], strict=True)
        edges = ends.searchsorted(
            [edge for start, end in spans if start < end for edge in (start, end - 1)], "right"
        ).tolist()
        mask = bytearray(len(tokens))
        for first, last in zip(edges[::2], edges[1::2], strict=True):
            mask[first : last + 1] = b"\1" * (last + 1 - first)
        return bytes(mask)

    def _spell(self, ids: bytes) -> bytes:
        spellings = self._spellings
        return b"".join([spellings[token] for token in np.frombuffer(ids, np.int32).tolist()])

    def _align(self, pieces: list[str], spelled: bytes, parse_special: bool) -> list[int]:
        """Where the pieces meet in `spelled`, which is their text as the tokenizer changed it.

        Tokenizers add and strip whitespace according to context, so pieces are matched by their other bytes (ink).
        """
        encoded = [piece.replace(self._space, " ").encode() for piece in pieces]
        inks = [piece.translate(None, _WHITESPACE) for piece in encoded]
        ink = spelled.translate(None, _WHITESPACE)
        counts = [0, *accumulate(map(len, inks))]
        spelled_counts = counts
        if b"".join(inks) != ink:
            # It changed more than whitespace. What it makes of each piece alone must then add up to the whole.
            alone = self._tokenizer.encode(pieces, parse_special)
            inks = [self._spell(ids).translate(None, _WHITESPACE) for ids in alone if not isinstance(ids, BadRecord)]
            if len(inks) != len(pieces) or b"".join(inks) != ink:
                raise mask_unclear("the tokenizer rewrites the text across the edge of a trained part")
            spelled_counts = [0, *accumulate(map(len, inks))]
        text = b"".join(encoded)
        text_ink, spelled_ink = _ink_places(text), _ink_places(spelled)
        places = []
        for i, place in enumerate(accumulate(map(len, encoded[:-1])), 1):
            gap_start, gap_end = spelled_ink[spelled_counts[i] : spelled_counts[i] + 2].tolist()
            text_start, text_end = text_ink[counts[i] : counts[i] + 2].tolist()
            gap, before = spelled[gap_start + 1 : gap_end], text[text_start + 1 : place]
            if place == len(text):
                places.append(len(spelled))
            elif before and gap == b" " + text[text_start + 1 : text_end]:
                places.append(gap_start + 2 + len(before))  # An added space goes with the character after it.
            else:
                places.append(gap_start + 1 + len(os.path.commonprefix([gap, before])))  # noqa: RUF071
        return places


def _pieces(text: str, bounds: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *bounds, len(text)])]


def _ink_places(text: bytes) -> NDArray[np.intp]:
    """The place of each byte that is not whitespace, with one more just outside either end."""
    return np.flatnonzero(_IS_INK[np.frombuffer(b"." + text + b".", np.uint8)]) - 1


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if not component:
        return []
    return [step for inner in component[key] for step in _steps(inner, key)] if key in component else [component]


def _spellings(tokenizer: Tokenizer, byte_level: bool) -> list[bytes]:
    """The bytes of text that each id stands for."""
    prefix, suffix = (
        model_option(tokenizer, name) or "" for name in ("continuing_subword_prefix", "end_of_word_suffix")
    )
    byte_fallback = model_option(tokenizer, "byte_fallback")
    to_bytes = {ord(char): byte for byte, char in enumerate(byte_alphabet())}
    spellings = [b""] * tokenizer.vocabulary.size
    for token, token_id in tokenizer.token_ids().items():
        bare = token.removeprefix(prefix).removesuffix(suffix) or token
        if byte_level:
            spellings[token_id] = bare.translate(to_bytes).encode("latin-1", "replace")
        elif byte_fallback and _BYTE_TOKEN.fullmatch(token):
            spellings[token_id] = bytes.fromhex(token[3:5])
        else:
            spellings[token_id] = bare.replace(_METASPACE, " ").encode()
    for added in tokenizer.added_tokens:
        if (added_id := tokenizer.token_id(added.content)) is not None:
            spellings[added_id] = (added.content if byte_level else added.content.replace(_METASPACE, " ")).encode()
    return spellings


def model_option(tokenizer: Tokenizer, name: str) -> Any:
    return msgspec.json.decode(tokenizer.definition.model.get(name, b"null"))
