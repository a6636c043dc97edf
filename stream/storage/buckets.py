"""Objects at s3://, gs:// and hf:// URLs. Each function here is one attempt, and gives no mix of two versions."""

from typing import Any

from stream.storage.failures import REPLACED, Refused, os_errors
from stream.storage.inputs import Input
from stream.storage.local import CHUNK_BYTES, Chunks, cut

BLOCK_BYTES = 16 << 20
# The keys under which stores give an object's version, the best first.
_STAMPS = ("ETag", "generation", "sha256", "blob_id", "xet_hash")


def stamp_of(info: Any) -> str | None:
    facts = {**info, **(info.get("lfs") or {})}
    return next((str(facts[key]).strip('"') for key in _STAMPS if facts.get(key)), None)


def bucket_input(store: Any, url: str) -> Input:
    if url.startswith("hf://"):  # Its `info` comes from a cache.
        from huggingface_hub import get_hf_file_metadata
        from huggingface_hub.errors import EntryNotFoundError

        try:
            now = get_hf_file_metadata(store.url(url), token=store.token)
        except EntryNotFoundError:
            raise FileNotFoundError(url) from None
        return Input(url, now.size, now.etag)
    info = store.info(url)
    return Input(url, info["size"], stamp_of(info))


def one_range(ranges: Any, url: str, start: int, end: int) -> bytes:
    """Of whatever version is there."""
    # Given no size, the hub's client would take one from a cached listing.
    uncached = {"cache_type": "none", "size": end} if url.startswith("hf://") else {}
    return bytes(ranges.cat_file(url, start=start, end=end, **uncached))


def bucket_range(store: Any, ranges: Any, each: Input, start: int, end: int | None) -> Chunks:
    """Stores share no conditional read, so the version is looked up after each block and before its use."""
    assert end is not None
    while start < end:
        # The first block of a file is small: it may only show that this is Parquet.
        stop = min(end, start + (BLOCK_BYTES if start else BLOCK_BYTES // 4))
        try:
            with os_errors():
                block = one_range(ranges, each.name, start, stop)
        except Refused as error:
            # A replacement would explain it. If the look-up fails too, the first error says more.
            try:
                with os_errors():
                    is_same = _is_same(store, each)
            except OSError:
                is_same = True
            raise (error if is_same else Refused(REPLACED)) from None
        if not _is_same(store, each):
            raise Refused(REPLACED)
        if len(block) != stop - start:
            raise OSError(f"got {len(block):,} bytes in place of {stop - start:,}")
        yield from cut(iter([block]), CHUNK_BYTES)
        start = stop


def _is_same(store: Any, listed: Input) -> bool:
    now = bucket_input(store, listed.name)
    return (listed.size, listed.stamp) == (now.size, now.stamp)
