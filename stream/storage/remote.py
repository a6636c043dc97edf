"""Downloads from any URL, through failures. All bytes come from one version, and a short read is an error."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from stream.errors import io_errors
from stream.storage.buckets import BLOCK_BYTES, bucket_input, bucket_range
from stream.storage.clients import filesystem_of, is_web, public_name
from stream.storage.failures import os_errors
from stream.storage.inputs import Input
from stream.storage.local import IDLE, Chunks
from stream.storage.retry import Patience, Retries, ask
from stream.storage.web import WebDownload, WebInput, web_input, web_range
from stream.threads import Handoff, Job

# One try at the bytes from a start to an end.
Attempt = Callable[[int, int | None], Chunks]


def remote_input(url: str, patience: Patience) -> Input:
    """The one object at `url`, as it is now."""
    look = partial(web_input, url) if is_web(url) else partial(bucket_input, filesystem_of(url, "versions"), url)
    return ask(public_name(url), look, patience, first_contact=is_web(url))


def remote_chunks(each: Input) -> Chunks:
    """The whole object. No call here blocks for longer than a tick."""
    with io_errors(each.name, "read it"):
        yield from download(each, Patience())


def download(each: Input, patience: Patience) -> Chunks:
    """The same, with errors as OSErrors."""
    attempt = WebDownload(each).rest if isinstance(each, WebInput) else _ranges_of(each)
    return _read_ahead(_persistently(each.name, attempt, 0, each.size), patience)


def read_range(each: Input, start: int, end: int) -> bytes:
    chunks = _persistently(each.name, _ranges_of(each), start, min(end, each.size or 0))
    return b"".join(_read_ahead(chunks, Patience()))


def _ranges_of(each: Input) -> Attempt:
    if isinstance(each, WebInput):
        return partial(web_range, each)
    with os_errors():  # In this thread, since fsspec would make new clients for each thread that reads ahead.
        return partial(bucket_range, filesystem_of(each.name, "versions"), filesystem_of(each.name, "ranges"), each)


def _persistently(name: str, attempt: Attempt, start: int, end: int | None) -> Chunks:
    """The bytes from `start` to `end`, or an OSError. After a failure it idles, then goes on from where it was."""
    position, retries = start, Retries(name)
    while end is None or position < end:
        try:
            with os_errors(), closing(attempt(position, end)) as pieces:
                for piece in pieces:
                    if piece:
                        position, retries.failures = position + len(piece), 0
                    yield piece
            if end not in (None, position):
                raise OSError("the connection ended early")
            return
        except OSError as error:
            yield from retries.pause(error, f", at byte {position:,}")


def _read_ahead(chunks: Chunks, patience: Patience) -> Chunks:
    """Another thread waits for the server, up to one block ahead, which leaves this one free to stop."""
    with closing(fetched := Handoff[bytes](BLOCK_BYTES, len)):
        Job("fetch", partial(fetched.fill, chunks), holds_exit=False)
        for pieces in fetched.in_groups():
            patience.check()
            yield from pieces or [IDLE]
    patience.answered()
