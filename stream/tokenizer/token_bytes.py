"""The bytes of text that each token stands for."""

import re

import numpy as np
from numpy.typing import NDArray

from stream.tokenizer.definition import METASPACE
from stream.tokenizer.model_files import byte_alphabet
from stream.tokenizer.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_NOT_MET = -1


class TokenBytes:
    """A token is spelled out when it is first met, since a whole vocabulary would take half a second."""

    def __init__(self, tokenizer: Tokenizer, byte_level: bool) -> None:
        self._byte_level = byte_level
        self._prefix: str = tokenizer.definition.model_option("continuing_subword_prefix") or ""
        self._suffix: str = tokenizer.definition.model_option("end_of_word_suffix") or ""
        self._byte_fallback = tokenizer.definition.model_option("byte_fallback")
        self._to_bytes = {ord(char): byte for byte, char in enumerate(byte_alphabet())}
        size, token_ids = tokenizer.vocabulary.size, tokenizer.token_ids()
        self._names = np.full(size, "", object)
        self._names[np.fromiter(token_ids.values(), np.intp)] = np.fromiter(token_ids, object)
        self._spellings = np.empty(size, object)
        self._lengths = np.full(size, _NOT_MET, np.int64)
        for added in tokenizer.added_tokens:
            if (token_id := tokenizer.token_id(added.content)) is not None:
                self._keep(token_id, (added.content if byte_level else added.content.replace(METASPACE, " ")).encode())

    def lengths(self, ids: bytes) -> NDArray[np.int64]:
        """A new array with the number of bytes of each token."""
        tokens = np.frombuffer(ids, np.int32)
        lengths = self._lengths.take(tokens)
        if len(tokens) and lengths[lengths.argmin()] == _NOT_MET:
            places = np.flatnonzero(lengths == _NOT_MET)
            for token_id in set(tokens[places].tolist()):
                self._keep(token_id, self._spelling(self._names[token_id]))
            lengths[places] = self._lengths.take(tokens[places])
        return lengths

    def spell(self, ids: bytes) -> bytes:
        """The tokens' bytes, end to end."""
        try:
            return b"".join(self._spellings.take(np.frombuffer(ids, np.int32)).tolist())
        except TypeError:  # A token that has not been met is None.
            self.lengths(ids)
            return self.spell(ids)

    def _keep(self, token_id: int, spelling: bytes) -> None:
        self._spellings[token_id], self._lengths[token_id] = spelling, len(spelling)

    def _spelling(self, name: str) -> bytes:
        bare = name.removeprefix(self._prefix).removesuffix(self._suffix) or name
        if self._byte_level:
            return bare.translate(self._to_bytes).encode("latin-1", "replace")
        if self._byte_fallback and _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(name[3:5])
        return bare.replace(METASPACE, " ").encode()
