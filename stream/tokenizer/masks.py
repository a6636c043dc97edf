"""From stretches of characters to a mask of tokens, with no offsets from the tokenizer.

Each token spells some bytes. Where those add up to the text, a running sum of their lengths places every token.
"""

import os.path
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from stream.errors import BadRecord, mask_unclear
from stream.model.records import ID_BYTES
from stream.tokenizer.definition import METASPACE
from stream.tokenizer.token_bytes import TokenBytes
from stream.tokenizer.tokenizer import Tokenizer

# A text, the starts and ends of its trained stretches in order, and its ids.
Stretches = tuple[str, list[int], bytes]

_WHITESPACE = b" \t\n\r\v\f"
_IS_INK = bytes(byte not in _WHITESPACE for byte in range(256))


class TokenMasker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        normalizers = tokenizer.definition.normalizer_steps()
        pre_tokenizers = tokenizer.definition.pre_tokenizer_steps()
        byte_level = any(step.get("type") == "ByteLevel" for step in normalizers + pre_tokenizers)
        self._space = " " if byte_level else METASPACE
        self._bytes = TokenBytes(tokenizer, byte_level)
        self._composes = bool(normalizers)
        # Such a tokenizer may drop bytes of an NFC text but never adds any, so equal lengths mean equal texts.
        self._adds_nothing = (
            byte_level
            and all(step.get("type") == "NFC" for step in normalizers)
            and not any(step.get("add_prefix_space") or step.get("type") == "Metaspace" for step in pre_tokenizers)
            and tokenizer.definition.model_option("unk_token") is None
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

    def spell(self, ids: bytes) -> bytes:
        return self._bytes.spell(ids)

    def masks(self, texts: list[Stretches], parse_special: bool) -> list[bytes | BadRecord]:
        """The mask of each text, or why it has none. NumPy is called a few times for all, and not for each."""
        lengths = self._bytes.lengths(b"".join([ids for _, _, ids in texts]))
        ends = np.add.accumulate(lengths, out=lengths)
        byte_ends = ends.data
        results: list[slice | BadRecord] = []
        edges: list[int] = []  # The first and last byte of each stretch, with all texts end to end.
        first = offset = 0
        for text, bounds, ids in texts:
            stop = first + len(ids) // ID_BYTES
            size = byte_ends[stop - 1] - offset if ids else 0
            try:
                places = iter(self._byte_places(text, bounds, ids, size, parse_special) if ids else ())
                for start in places:
                    if start < (end := next(places)):
                        edges += offset + start, offset + end - 1
                results.append(slice(first, stop))
            except BadRecord as error:
                results.append(error.with_traceback(None))
            first, offset = stop, offset + size
        mask, tokens = bytearray(len(ends)), iter(ends.searchsorted(edges, "right").tolist())
        for first in tokens:
            stop = next(tokens) + 1
            mask[first:stop] = b"\1" * (stop - first)
        whole = bytes(mask)
        return [whole[each] if isinstance(each, slice) else each for each in results]

    def _overlapping(self, text: str, bounds: list[int], ids: bytes, parse_special: bool) -> bytes:
        [mask] = self.masks([(text, bounds, ids)], parse_special)
        if isinstance(mask, BadRecord):
            raise mask
        return mask

    def _byte_places(self, text: str, bounds: list[int], ids: bytes, size: int, parse_special: bool) -> list[int]:
        """Where the `bounds` of `text` lie among the `size` bytes that its `ids` spell."""
        places, text_size = bounds, len(text)
        if not text.isascii():
            *places, text_size = accumulate(map(len, map(str.encode, _pieces(text, bounds))))
        if self._adds_nothing and size == text_size and (not self._composes or unicodedata.is_normalized("NFC", text)):
            return places
        spelled = self._bytes.spell(ids)
        return places if spelled == text.encode() else self._align(_pieces(text, bounds), spelled, parse_special)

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
            spellings = [self._bytes.spell(ids) for ids in alone if not isinstance(ids, BadRecord)]
            inks = [spelling.translate(None, _WHITESPACE) for spelling in spellings]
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
    return np.frombuffer((b"." + text + b".").translate(_IS_INK), bool).nonzero()[0] - 1
