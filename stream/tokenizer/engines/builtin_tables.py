"""What `native_bpe.c` needs of a definition. Each function raises ValueError for one on which it might not be exact.

SentencePiece-style BPE merges a whole text as one word, so a library's cache of words never helps it. But a merge
joins a symbol that ends in one character to a symbol that begins with another. Between two characters that no merge
joins in this way no token can ever form, and each side merges as it would alone. So a text can be cut there, into
pieces that recur. That holds if every symbol is either named by its characters or never merges, as is checked here.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

from stream.tokenizer.definition import METASPACE, AddedToken, Definition

# As in the C file.
_LEAD_NONE, _LEAD_EVERY, _LEAD_MISSING, _LEAD_FIRST = range(4)
_TOKEN_END = 256

_PREPEND = {"type": "Prepend", "prepend": METASPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
# Gemma's, which finds nothing once the spaces are replaced.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_UNSPLIT = {"type": "Metaspace", "replacement": METASPACE, "split": False}
# The same in a file that tokenizers 1.x has saved.
_OF_PIECES = {"type": "Metaspace", "replacement": METASPACE, "whitespace_match": "only_space"}
_SCHEMES = {"never": _LEAD_NONE, "always": _LEAD_MISSING, "first": _LEAD_FIRST}
# Normalizers, pre-tokenizers and a piece normalizer, and which stretches between added tokens they begin with a space.
_FORMS: list[tuple[Any, int]] = [
    (([_PREPEND, _REPLACE], [], None), _LEAD_EVERY),
    (([_REPLACE], [], None), _LEAD_NONE),
    (([_REPLACE], [_IDLE_SPLIT], None), _LEAD_NONE),
    *((([], [_UNSPLIT | {"prepend_scheme": scheme}], None), lead) for scheme, lead in _SCHEMES.items()),
    *((([], [], _OF_PIECES | {"prepend": scheme}), lead) for scheme, lead in _SCHEMES.items()),
]
_OTHER_RULES = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges", "byte_level")


def lead_of(definition: Definition) -> int:
    """Which stretches get a space before them, in a definition that does nothing else but replace spaces and merge."""
    if "merges" not in definition.model or not definition.model_option("byte_fallback"):
        raise ValueError("it is no BPE with byte fallback")
    if other := next(filter(definition.model_option, _OTHER_RULES), None):
        raise ValueError(f"its model has {other}")
    if any(token.get("control") for token in definition.part("added_tokens") or ()):
        raise ValueError("it has control tokens")
    steps = definition.normalizer_steps(), definition.pre_tokenizer_steps(), definition.part("piece_normalizer")
    for form, lead in _FORMS:
        if steps == form:
            return lead
    raise ValueError("it changes or splits a text otherwise than Llama 2, Mistral and Gemma do")


def model_tables(definition: Definition, ids: dict[str, int]) -> list["array[int]"]:
    """The ids of characters, those of bytes, the merges, and the pairs of characters that they join."""
    if len(set(ids.values())) < len(ids) or METASPACE not in ids:
        raise ValueError("its tokens share ids, or none is the space")
    # The C code takes a space for the metaspace, and a token that is a real space is never reached.
    chars = {ord(name): token_id for name, token_id in ids.items() if len(name) == 1} | {ord(" "): ids[METASPACE]}
    byte_names = [f"<0x{byte:02X}>" for byte in range(256)]
    # Unknown characters would be fused across a cut.
    if not all(name in ids or (byte < 128 and byte in chars) for byte, name in enumerate(byte_names)):
        raise ValueError("it has no token for some byte")
    merges, joins, are_bytes = array("i"), set(), set(byte_names)
    try:
        for rank, (left, right) in enumerate(_merges(definition)):
            if left in are_bytes or right in are_bytes:
                raise ValueError("it merges the tokens of bytes")
            merges.extend((ids[left], ids[right], ids[left + right], rank))
            joins.add(left[-1] + right[0])
    except LookupError as error:
        raise ValueError("a merge has a token that is empty, or not in its vocabulary") from error
    return [
        _rows((code, 0, token_id, 0) for code, token_id in chars.items()),
        array("i", [ids.get(name, 0) for name in byte_names]),
        merges,
        array("i", map(ord, "".join(joins).replace(METASPACE, " "))),
    ]


def _merges(definition: Definition) -> Iterator[Any]:
    # As strings they take less than half the memory.
    for merge in msgspec.json.decode(definition.with_merges_as_strings().model["merges"]):
        yield merge.split(" ") if isinstance(merge, str) else merge


def added_tables(tokens: list[AddedToken]) -> tuple["array[int]", list[str]]:
    """A trie of the added tokens that the C code matches, and the others. A text that spells none of those is safe."""
    tokens = [token for token in tokens if token.content]
    if len({token.content for token in tokens}) < len(tokens):
        raise ValueError("it lists an added token twice")
    if any(token.normalized and {" ", METASPACE} & set(token.content) for token in tokens):
        raise ValueError("an added token matches spaces after they are replaced")
    # tokenizers finds such a token even within the whitespace that the one before it has taken in.
    may_overlap = any(token.content[0].isspace() for token in tokens)
    edges: dict[tuple[int, int], int] = {}
    ends, others = [], []
    for token in tokens:
        if token.normalized or token.single_word or (token.rstrip and may_overlap):
            others.append(token.content)
            continue
        node = 0
        for byte in token.content.encode():
            node = edges.setdefault((node, byte), len(edges) + 1)
        ends.append((node, _TOKEN_END, token.id, token.special + 2 * token.lstrip + 4 * token.rstrip))
    return _rows(chain(ends, ((*edge, node, 0) for edge, node in edges.items()))), others


def _rows(rows: Iterable[tuple[int, int, int, int]]) -> "array[int]":
    return array("i", chain.from_iterable(rows))
