"""What `tables.h` needs of a definition. Each function raises ValueError for one on which it might not be exact.

SentencePiece-style BPE merges a whole text as one word, so a cache of words would never help it. But a merge joins a
symbol that ends in one character to a symbol that begins with another. Between two characters that no merge joins in
this way no token can ever form, and each side merges as it would alone. So a text can be cut there, into pieces that
recur. That holds if every symbol is either named by its characters or never merges, as is checked here.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from stream.tokenizer.definition import METASPACE, AddedToken, Definition
from stream.tokenizer.engines.builtin.forms import Cut, Form
from stream.tokenizer.model_files import byte_alphabet

# As in tables.h.
_RAW_TOKENS, _NORMALIZED_TOKENS, _UNMERGED_TOKENS, _ROOTS = range(4)
_NONE, _TOKEN_END = -1, 256
_LARGEST_ID, _MOST_MERGES = 2**21 - 2, 2**22 - 1


class Model(NamedTuple):
    """The ids of characters, those of bytes, the merges, and the pairs of characters that they join."""

    chars: bytes
    byte_ids: bytes
    merges: bytes
    joins: bytes


def model_of(definition: Definition, ids: dict[str, int], form: Form) -> Model:
    if len(set(ids.values())) < len(ids):
        raise ValueError("its tokens share ids")
    if not 0 <= min(ids.values(), default=0) <= max(ids.values(), default=0) <= _LARGEST_ID:
        raise ValueError("an id is negative or too large")
    merges = array("i")
    try:
        for left, right in _merges(definition):
            merges.extend((ids[left], ids[right], ids[left + right]))
    except KeyError as error:
        raise ValueError("a merge has a token that is not in its vocabulary") from error
    if len(merges) // 3 > _MOST_MERGES:
        raise ValueError("it has too many merges")
    if form.cut == Cut.UNJOINED:
        return _model_of_characters(definition, ids, merges.tobytes())
    byte_ids = array("i", [ids.get(name, _NONE) for name in byte_alphabet()])
    if _NONE in byte_ids and any(map(definition.model_option, ("unk_token", "byte_fallback"))):
        raise ValueError("it has no token for some byte")
    return Model(b"", byte_ids.tobytes(), merges.tobytes(), b"")


def _model_of_characters(definition: Definition, ids: dict[str, int], merges: bytes) -> Model:
    if METASPACE not in ids:
        raise ValueError("of its tokens, none is the space")
    # The C code takes a space for the metaspace, and a token that is a real space is never reached.
    chars = {ord(name): token_id for name, token_id in ids.items() if len(name) == 1} | {ord(" "): ids[METASPACE]}
    byte_names = [f"<0x{byte:02X}>" for byte in range(256)]
    # Unknown characters would be fused across a cut.
    if not all(name in ids or (byte < 128 and byte in chars) for byte, name in enumerate(byte_names)):
        raise ValueError("it has no token for some byte")
    joins, unjoinable = set(), {"", *byte_names}
    for left, right in _merges(definition):
        if left in unjoinable or right in unjoinable:
            raise ValueError("it merges the tokens of bytes, or an empty one")
        joins.add(left[-1] + right[0])
    return Model(
        _rows((code, 0, token_id, 0) for code, token_id in chars.items()),
        array("i", [ids.get(name, 0) for name in byte_names]).tobytes(),
        merges,
        array("i", map(ord, "".join(joins).replace(METASPACE, " "))).tobytes(),
    )


def _merges(definition: Definition) -> Iterator[Any]:
    # As strings they take less than half the memory.
    for merge in msgspec.json.decode(definition.with_merges_as_strings().model["merges"]):
        yield merge.split(" ") if isinstance(merge, str) else merge


def whole_texts(ids: dict[str, int]) -> dict[str, int]:
    """The ids of the tokens of bytes that could be a whole piece, by their text."""
    to_bytes = dict.fromkeys(range(256), 0x100) | {ord(char): byte for byte, char in enumerate(byte_alphabet())}
    texts = {}
    for name, token_id in ids.items():
        try:
            texts[name.translate(to_bytes).encode("latin-1").decode()] = token_id
        except UnicodeError:
            continue
    return texts


def trie_of(definition: Definition, form: Form, unmerged: dict[str, int], order: bytes) -> tuple[bytes, list[str]]:
    """The tokens that the C code matches, and the added ones that it does not, which a text must not spell.

    `unmerged` has the pieces that are one token under `ignore_merges`, although their merges would not make it.
    `order` is the `combining_order` under NFC, and otherwise empty.
    """
    tokens = [token for token in definition.added_tokens() if token.content]
    if len({token.content for token in tokens}) < len(tokens):
        raise ValueError("it lists an added token twice")
    # tokenizers finds such a token even within the whitespace that the one before it has taken in.
    may_overlap = any(token.content[0].isspace() for token in tokens)
    entries, others = [(_UNMERGED_TOKENS, text, token_id, 0) for text, token_id in unmerged.items()], []
    for token in tokens:
        is_hard = token.single_word or (token.rstrip and may_overlap) or (token.normalized and form.cut == Cut.UNJOINED)
        if token.normalized:
            _check_normalized(token, form, order, is_hard)
        if is_hard:
            others.append(token.content)
            continue
        flags = token.special + 2 * token.lstrip + 4 * token.rstrip
        entries.append((_NORMALIZED_TOKENS if token.normalized else _RAW_TOKENS, token.content, token.id, flags))
    edges: dict[tuple[int, int], int] = {}
    ends = []
    for node, text, token_id, flags in entries:
        for byte in text.encode():
            node = edges.setdefault((node, byte), _ROOTS + len(edges))
        ends.append((node, _TOKEN_END, token_id, flags))
    return _rows(chain(ends, ((*edge, node, 0) for edge, node in edges.items()))), others


def _check_normalized(token: AddedToken, form: Form, order: bytes, is_hard: bool) -> None:
    """A text could hold such a token once it is normalized, and not spell it before."""
    if form.cut == Cut.UNJOINED and {" ", METASPACE} & set(token.content):
        raise ValueError("an added token matches spaces after they are replaced")
    if order and (is_hard or any(order[ord(char)] for char in token.content)):
        raise ValueError(f"{token.content!r} is matched after NFC")


def _rows(rows: Iterable[tuple[int, int, int, int]]) -> bytes:
    return array("i", chain.from_iterable(rows)).tobytes()
