"""Files on HTTP servers. Each function here is one attempt, and what they give is never a mix of two versions.

Mirrors behind one URL may give the same file different ETags. So after such a change the file is read from its start
again, and the run goes on only if its size and all bytes already read are the same.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from fsspec.asyn import sync

from stream.storage.clients import filesystem_of, public_name, silence_limit
from stream.storage.failures import REPLACED, Refused, failure_of
from stream.storage.inputs import Input
from stream.storage.local import CHUNK_BYTES, IDLE, Chunks


@dataclass(frozen=True)
class WebInput(Input):
    """The name leaves out the query and the password, which only `url` holds."""

    url: str = field(default="", repr=False)
    has_ranges: bool = False

    @property
    def can_seek(self) -> bool:
        """Without an ETag or a date, nothing would show that two ranges are of the same version."""
        return self.has_ranges and self.stamp is not None


class UnsureRange(Refused):
    """The answer has another ETag or date, or is not the range. It may yet be the same file, on another mirror."""


def web_input(url: str) -> WebInput:
    # Not HEAD, for which a signed URL is not valid.
    with _response(url, 0, None) as response:
        return _described(url, response)


def web_range(each: WebInput, start: int, end: int | None) -> Chunks:
    """Bytes of the very version that `each` names."""
    with _response(each.url, start, end) as response:
        if _of_same_size(each, response).stamp != each.stamp or _first_byte(response) != start:
            raise UnsureRange(REPLACED)
        yield from _pieces(each.url, response, None if end is None else end - start)


class WebDownload:
    """One file from its start, over any number of attempts.

    Where no ETag or date vouches for the rest, the file is fetched from its start again. If that begins with the bytes
    that were already given, then all that is given is this one answer's file, whichever mirror the start came from.
    """

    def __init__(self, listed: WebInput) -> None:
        self._version = listed
        self._given = hashlib.sha256()

    def rest(self, start: int, end: int | None) -> Chunks:
        """`start` is the number of bytes that were given so far."""
        with closing(self._rest(start, end)) as pieces:
            for piece in pieces:
                self._given.update(piece)
                yield piece

    def _rest(self, start: int, end: int | None) -> Chunks:
        if start and self._version.can_seek:
            try:
                return (yield from web_range(self._version, start, end))
            except UnsureRange:
                pass
        url = self._version.url
        with _response(url, 0, None) as response:
            now, again, left = _of_same_size(self._version, response), hashlib.sha256(), start
            if _first_byte(response) != 0:
                raise Refused("the server did not send the range that was asked for")
            for piece in _pieces(url, response, start):
                again.update(piece)
                left -= len(piece)
                yield IDLE
            if left:
                raise OSError("the connection ended early")
            if again.digest() != self._given.digest():
                raise Refused(REPLACED)
            self._version = now
            yield from _pieces(url, response, None if end is None else end - start)


@contextmanager
def _response(url: str, start: int, end: int | None) -> Iterator[Any]:
    """A GET through fsspec's session. Its own files cannot go on after a drop, and never compare versions."""
    web = filesystem_of(url)
    headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{'' if end is None else end - 1}"}
    # What is already escaped stays as it is, or a signature would no longer match.
    address = web.encode_url(quote(url, safe="%/:?#[]@!$&'()*+,;="))

    async def get() -> Any:
        session = await web.set_session()
        return await session.get(address, headers=web.kwargs.get("headers", {}) | headers, timeout=silence_limit())

    response = sync(web.loop, get)
    try:
        if (status := response.status) not in (200, 206, 416):
            raise failure_of(status, response.headers, f"the server answered {status} {response.reason}")
        yield response
    finally:
        web.loop.call_soon_threadsafe(response.close)


def _described(url: str, response: Any) -> WebInput:
    headers, has_ranges = response.headers, response.status != 200
    length = headers.get("Content-Range", "").rpartition("/")[2] if has_ranges else headers.get("Content-Length", "")
    size = int(length) if length.isdigit() else None
    if size is None and (has_ranges or "chunked" not in headers.get("Transfer-Encoding", "").lower()):
        raise Refused("the server gives no length, so a dropped connection would look like the end of the file")
    stamp = headers.get("ETag") or headers.get("Last-Modified")
    return WebInput(public_name(url), size, stamp, url=url, has_ranges=has_ranges)


def _of_same_size(listed: WebInput, response: Any) -> WebInput:
    if (now := _described(listed.url, response)).size != listed.size:
        raise Refused(REPLACED)
    return now


def _first_byte(response: Any) -> int | None:
    if response.status == 200:
        return 0
    sent_from = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    return int(sent_from[1]) if sent_from else None


def _pieces(url: str, response: Any, count: int | None) -> Chunks:
    """The next `count` bytes of the body, or all that are left."""
    loop, taken = filesystem_of(url).loop, 0
    while taken != count:
        most = CHUNK_BYTES if count is None else min(CHUNK_BYTES, count - taken)
        if not (piece := sync(loop, _next_piece, response, 1 if taken else min(4, most), most)):
            return
        taken += len(piece)
        yield piece


async def _next_piece(response: Any, least: int, most: int) -> bytes:
    """The first piece must be long enough to tell the format by."""
    piece = b""
    while len(piece) < least and (more := await response.content.read(most - len(piece))):
        piece += more
    return piece
