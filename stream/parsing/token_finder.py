"""Finds added tokens in text, at a cost that does not grow with their number."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

_PREFIX_CHARS = 3
_MOST_PREFIXES = 200


class TokenFinder:
    """Matches leftmost first and then longest, as `tokenizers` does."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if token}
        self._lengths = sorted({len(token) for token in self._tokens}, reverse=True)
        prefixes = {token[:_PREFIX_CHARS] for token in self._tokens}
        if len(prefixes) <= _MOST_PREFIXES:
            self._start = re.compile("|".join(map(re.escape, prefixes)) or "(?!)")
        else:
            self._start = re.compile("[" + "".join({re.escape(prefix[0]) for prefix in prefixes}) + "]")
        # Looking for one character is many times faster than any regex, and clears most texts.
        shared = [char for char in "|｜<[" if all(char in token for token in self._tokens)]
        self.telltale = shared[0] if shared else ""

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """The start and end of each token in `text`."""
        position = 0
        while match := self._start.search(text, position):
            start = match.start()
            position = start + 1
            for length in self._lengths:
                if start + length <= len(text) and text[start : start + length] in self._tokens:
                    position = start + length
                    yield start, position
                    break

    def removed_from(self, text: str) -> str:
        """`text` with a space in place of each token."""
        edges = [0, *chain.from_iterable(self.spans(text)), len(text)]
        return " ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))

    def holders(self, texts: Iterable[str]) -> list[int]:
        """The indices of the texts that hold a token."""
        telltale, search = self.telltale, self._start.search
        return [i for i, text in enumerate(texts) if telltale in text and search(text) and any(self.spans(text))]
