"""The engine of the `fastokens` library."""

import msgspec

from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.long_s import LongS
from stream.tokenizer.engines.reference import cut, installed_version


class FastokensEngine:
    """BPE only, and the fastest for bytes. The probe checks that added tokens have the ids that are stored."""

    name = "fastokens"

    def __init__(self, definition: Definition) -> None:
        import fastokens

        if definition.model_option("byte_fallback") and b"<0x" in bytes(definition.model["merges"]):
            raise ValueError("it does not merge the tokens of bytes")
        self._native = fastokens.Tokenizer.from_json_str(definition.with_merges_as_strings().to_json())
        self._long_s = LongS(definition)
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

    def encode(self, texts: list[str], parse_special: bool) -> list[memoryview]:
        flat, offsets = self._native.encode_batch_flat(texts, split_special_tokens=not parse_special)
        return cut(memoryview(flat), memoryview(offsets).cast("Q"))

    def doubts(self, texts: list[str], parse_special: bool) -> list[int]:
        return self._long_s.places(texts, parse_special)

    def version(self) -> str:
        return installed_version("fastokens")
