"""The bytes of a local file or pipe. In a stream of chunks, an empty one says that the source is idle for now."""

import fcntl
import os
import select
from collections.abc import Generator, Iterator
from contextlib import suppress

from stream.errors import DataError
from stream.storage.paths import STDIN
from stream.threads import TICK

CHUNK_BYTES = 3 << 19
# The most that Linux grants an ordinary user.
_PIPE_BYTES = 1 << 20
IDLE = b""

Chunks = Generator[bytes, None, None]


def local_chunks(name: str, size: int = CHUNK_BYTES, listed_bytes: int = 0) -> Chunks:
    """Read to the end. No call blocks for longer than a tick, so a reader of a silent pipe can still be stopped.

    An end before `listed_bytes` is an error: a file that is cut at a line has no other sign of it.
    """
    # Opening a FIFO would otherwise wait for its writer.
    descriptor = os.dup(0) if name == STDIN else os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield from _file_chunks(descriptor, size, listed_bytes) if listed_bytes else _polled_chunks(descriptor, size)
    finally:
        os.close(descriptor)


def _file_chunks(descriptor: int, size: int, listed_bytes: int) -> Chunks:
    """Each system call gives up the GIL, so a small file gets only one: a byte more than it had would show growth."""
    left = listed_bytes
    while chunk := os.read(descriptor, wanted := min(size, left + 1) if left >= 0 else size):
        left -= len(chunk)
        has_ended = not left and len(chunk) < wanted
        yield chunk
        if has_ended:
            return
    if left > 0:
        raise OSError(f"it has shrunk from {listed_bytes:,} bytes to {listed_bytes - left:,}; restore it and run again")


def _polled_chunks(descriptor: int, size: int) -> Chunks:
    with suppress(OSError, AttributeError):  # Only pipes on Linux can grow.
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    wait = 0.0
    while True:
        if not poller.poll(wait * 1000):
            wait = TICK
            yield IDLE
        elif chunk := os.read(descriptor, size):
            wait = 0
            yield chunk
        else:
            return


def bytes_at(name: str, start: int, size: int) -> bytes:
    """With the fewest system calls, for a look at each of very many files."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, size, start)
    finally:
        os.close(descriptor)


def gathered(chunks: Iterator[bytes], batch_bytes: int = CHUNK_BYTES) -> Chunks:
    """Join small chunks into ones worth a batch, but never hold any back from an idle or failing source."""
    held: list[bytes] = []
    size = 0
    try:
        for chunk in chunks:
            if chunk:
                held.append(chunk)
                size += len(chunk)
            if held and (size > batch_bytes * 0.75 or not chunk):
                whole, held, size = b"".join(held), [], 0
                yield whole
            if not chunk:
                yield IDLE
    except (DataError, OSError):
        if held:
            yield b"".join(held)
        raise
    if held:
        yield b"".join(held)


def cut(chunks: Iterator[bytes], size: int) -> Chunks:
    for chunk in chunks:
        yield from (chunk[start : start + size] for start in range(0, max(len(chunk), 1), size))
