"""The engine that the others are held to. Its library is imported on first use, and never asked for offsets."""

import os
from array import array
from typing import Any

from stream.threads import forked_engines
from stream.tokenizer.engines.interface import NO_ENDS, Ends, FlatIds, thread_limit


class TokenizersEngine:
    """Hugging Face `tokenizers`, of either line. Its ids are by definition the right ones."""

    name = "tokenizers"

    def __init__(self, definition: str) -> None:
        if "tokenizers" in forked_engines:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        import tokenizers

        self._version = str(tokenizers.__version__)
        # 1.x compiles a tokenizer before use; 0.23 encodes with it directly.
        self._compiles = hasattr(tokenizers.Tokenizer, "compile")
        # 0.23 obeys this variable by itself.
        if self._compiles and (threads := thread_limit()):
            tokenizers.set_max_threads(min(threads, tokenizers.get_max_threads()))
        loaded = tokenizers.Tokenizer.from_str(definition)
        self.native: Any = loaded.compile() if self._compiles else loaded
        # The library's own look-ups know an added token that the normalizer changes only by its changed text.
        added = self.native.added_tokens if self._compiles else self.native.get_added_tokens_decoder()
        self._added_names: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self._added_ids = {name: token_id for token_id, name in self._added_names.items()}

    def token_id(self, token: str) -> int | None:
        return self._added_ids[token] if token in self._added_ids else self.native.token_to_id(token)

    def token_name(self, token_id: int) -> str:
        return self._added_names.get(token_id) or self.native.id_to_token(token_id) or ""

    def token_ids(self) -> dict[str, int]:
        return dict(self.native.get_vocab())

    def encode(self, texts: list[str], parse_special: bool, ends: Ends = NO_ENDS) -> FlatIds:
        """One thread at a time."""
        if not self._compiles:
            self.native.encode_special_tokens = not parse_special
            encodings = self.native.encode_batch_fast(texts, add_special_tokens=False)
            return FlatIds.of([array("i", encoding.ids).tobytes().join(ends) for encoding in encodings])
        import numpy as np  # Late, so that the import overlaps the loading of the tokenizer.

        encodings = self.native.encode_batch(texts, add_special_tokens=False, encode_special_tokens=not parse_special)
        # Narrowed all at once: each NumPy operation gives up the GIL, and then waits for the other stages.
        opening, ending = (array("q", array("i", each)) for each in ends)
        pieces: list[Any] = [opening, None, ending] * len(encodings)
        pieces[1::3] = [np.from_dlpack(encoding.ids_dlpack).data for encoding in encodings]
        ids, extra = np.frombuffer(b"".join(pieces), np.int64).astype(np.int32), len(opening) + len(ending)
        return FlatIds.counted(ids.tobytes(), [len(encoding) + extra for encoding in encodings])

    def doubts(self, texts: list[str], parse_special: bool) -> list[int]:
        return []

    def own_tokens(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after any text."""
        encode = self.native.encode_batch if self._compiles else self.native.encode_batch_fast
        # A text with no ids would not show on which side of it the added ones go.
        for text in ("a", self.native.id_to_token(self.native.get_vocab_size(False) - 1) or ""):
            try:
                bare, whole = (encode([text], add_special_tokens=adds)[0].ids for adds in (False, True))
            except Exception:
                continue
            starts = [start for start in range(len(whole) + 1) if whole[start : start + len(bare)] == bare]
            if len(starts) == 1:
                return whole[: starts[0]], whole[starts[0] + len(bare) :]
        raise ValueError("cannot tell which tokens its post-processor adds")

    def version(self) -> str:
        return self._version
