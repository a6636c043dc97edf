"""The bytes of an input, wherever it is. A run on local files never imports what URLs need."""

from typing import IO

from stream.storage.inputs import Input
from stream.storage.local import Chunks, local_chunks
from stream.storage.paths import is_url


def chunks_of(each: Input, size: int) -> Chunks:
    if is_url(each.name):
        from stream.storage.remote import remote_chunks

        return remote_chunks(each)
    return local_chunks(each.name, size, each.size or 0)


def open_seekable(each: Input) -> IO[bytes]:
    if is_url(each.name):
        from stream.storage.remote_ranges import open_remote

        return open_remote(each)
    return open(each.name, "rb")
