"""The engine of the `fastokens` library."""

import threading
from array import array

import msgspec

from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.characters import digits
from stream.tokenizer.engines.interface import NO_ENDS, Ends, FlatIds, installed_version
from stream.tokenizer.engines.long_s import LongS

# Spelled out, since fastokens' own \s may differ from that of tokenizers.
_SPACE = r"\t-\r\x{85}\p{Z}"


def for_fastokens(definition: Definition) -> Definition:
    """The same ids in the form that fastokens runs best. It needs no post-processor, and refuses some."""
    adapted = definition.with_part("post_processor", None)
    if definition.pre_tokenizers() != ["Digits", "ByteLevel"]:
        return adapted
    first, rest = definition.pre_tokenizer_steps()
    if not first.get("individual_digits") or not rest.get("use_regex", True) or rest.get("add_prefix_space", True):
        return adapted
    # One regex that makes the same splits as these two steps is four times faster.
    digit = digits()
    regex = (
        rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+|[{digit}]| ?[^{_SPACE}\p{{L}}{digit}]+"
        rf"|[{_SPACE}]+(?![^{_SPACE}{digit}])|[{_SPACE}]+"
    )
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    fused = {"type": "Sequence", "pretokenizers": [split, rest | {"use_regex": False}]}
    return adapted.with_part("pre_tokenizer", fused)


class FastokensEngine:
    """BPE only. The probe checks that added tokens have the ids that are stored."""

    name = "fastokens"

    def __init__(self, definition: Definition) -> None:
        import fastokens

        if definition.model_option("byte_fallback") and b"<0x" in bytes(definition.model["merges"]):
            raise ValueError("it does not merge the tokens of bytes")
        self._native = fastokens.Tokenizer.from_json_str(definition.with_merges_as_strings().to_json())
        self._long_s = LongS(definition)
        self._ends, self._lock = NO_ENDS, threading.Lock()
        self._vocab = definition.model["vocab"]
        self._added_ids = {token.content: token.id for token in definition.added_tokens()}
        self._added_names = {token_id: name for name, token_id in self._added_ids.items()}

    def token_id(self, token: str) -> int | None:
        return self._added_ids[token] if token in self._added_ids else self._native.token_to_id(token)

    def token_name(self, token_id: int) -> str:
        return self._added_names.get(token_id) or self._native.id_to_token(token_id) or ""

    def token_ids(self) -> dict[str, int]:
        token_ids = msgspec.json.decode(self._vocab, type=dict[str, int])
        token_ids.update(self._added_ids)
        return token_ids

    def encode(self, texts: list[str], parse_special: bool, ends: Ends = NO_ENDS) -> FlatIds:
        with self._lock:
            if any(ends) and ends != self._ends:
                self._native.post_processor, self._ends = _post_processor(ends), ends
            options = {"add_special_tokens": any(ends), "split_special_tokens": not parse_special}
            ids, bounds = self._native.encode_batch_flat(texts, **options)
        return FlatIds(ids, memoryview(bounds).cast("q"))

    def doubts(self, texts: list[str], parse_special: bool) -> list[int]:
        return self._long_s.places(texts, parse_special)

    def version(self) -> str:
        return installed_version("fastokens")


def _post_processor(ends: Ends) -> str:
    """It puts the ends in as the ids are written, which saves cutting and joining them again."""
    named = {name: array("i", ids).tolist() for name, ids in ends._asdict().items()}
    tokens = {name: {"id": name, "ids": ids, "tokens": [name] * len(ids)} for name, ids in named.items()}
    opening, ending = ({"SpecialToken": {"id": name, "type_id": 0}} for name in named)
    single = [opening, {"Sequence": {"id": "A", "type_id": 0}}, ending]
    template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens}
    return msgspec.json.encode(template).decode()
