"""Our own engine, for the SentencePiece-style BPE of Llama 2, Mistral, Phi-3 and Gemma. It needs a compiled wheel."""

import importlib.util
import mmap
from bisect import bisect_left
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise

from stream.parsing.token_finder import TokenFinder
from stream.threads import Job, allowed_cores
from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.builtin_tables import added_tables, lead_of, model_tables
from stream.tokenizer.engines.interface import NO_ENDS, Ends, FlatIds, thread_limit

_NATIVE = "stream.tokenizer.engines.native_bpe"
# Each thread has a cache to fill, and with more than these the other stages are the slower ones.
_MOST_THREADS = 8
_FEWEST_CHARS_A_THREAD = 100_000


def suits_builtin(definition: Definition) -> bool:
    """As far as can be seen without reading the vocabulary."""
    try:
        lead_of(definition)
    except ValueError:
        return False
    return importlib.util.find_spec(_NATIVE) is not None


class BuiltinEngine:
    """Raises ValueError for a definition that it cannot run. It keeps no threads, so a fork does it no harm."""

    name = "builtin"

    def __init__(self, definition: Definition) -> None:
        lead = lead_of(definition)
        try:
            self._native = importlib.import_module(_NATIVE)
        except ModuleNotFoundError:  # No ValueError, since that would be remembered for the definition.
            raise ImportError("streampack was installed without its compiled modules") from None
        added, self._ids = definition.added_tokens(), definition.model_ids()
        trie, unmatched = added_tables(added)
        self._tables = self._native.tables(*model_tables(definition, self._ids), trie, lead)
        self._unmatched = TokenFinder(unmatched) if unmatched else None
        self._ids |= {token.content: token.id for token in added}
        self._threads = min(thread_limit() or _MOST_THREADS, allowed_cores(), _MOST_THREADS)
        self._idle_caches: list[mmap.mmap] = []

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def token_name(self, token_id: int) -> str:
        return self._names.get(token_id, "")

    @cached_property
    def _names(self) -> dict[int, str]:
        return {token_id: name for name, token_id in self._ids.items()}

    def token_ids(self) -> dict[str, int]:
        return dict(self._ids)

    def doubts(self, texts: list[str], parse_special: bool) -> list[int]:
        return self._unmatched.holders(texts) if self._unmatched else []

    def encode(self, texts: list[str], parse_special: bool, ends: Ends = NO_ENDS) -> FlatIds:
        chars = list(accumulate(map(len, texts), initial=0))
        threads = max(1, min(self._threads, chars[-1] // _FEWEST_CHARS_A_THREAD))
        edges = [*(bisect_left(chars, chars[-1] * share // threads) for share in range(threads)), len(texts)]
        own, *others = (partial(self._encode, texts[a:b], parse_special, ends) for a, b in pairwise(edges))
        jobs = [Job("encode", work) for work in others]
        try:
            first = own()
        finally:
            for job in jobs:
                job.join()
        ids, counts = zip(first, *(job.result() for job in jobs), strict=True)
        return FlatIds.counted(b"".join(ids), chain.from_iterable(counts))

    def _encode(self, texts: list[str], parse_special: bool, ends: Ends) -> tuple[bytes, memoryview]:
        try:
            cache = self._idle_caches.pop()
        except IndexError:
            cache = mmap.mmap(-1, self._native.CACHE_BYTES, mmap.MAP_PRIVATE)
        ids, counts = self._native.encode(self._tables, cache, tuple(texts), parse_special, *ends)
        self._idle_caches.append(cache)
        return ids, memoryview(counts).cast("q")

    def version(self) -> str:
        """It has no tables of Unicode that could age, so this need never change."""
        return "1"
