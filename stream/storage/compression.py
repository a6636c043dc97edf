"""Recognises compression by content and undoes it in bounded steps. A stream that does not end properly is an error."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import zstandard

from stream.errors import DataError
from stream.storage.input_formats import table_format
from stream.storage.local import CHUNK_BYTES, IDLE, Chunks

_MAGIC_BYTES = 6
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
# A text may begin with "BZh" too. In bz2 there follow a block size, and the mark of a block or of the end.
_BZ2_START = re.compile(rb"BZh[1-9](1A|\x17r)")
# A file that is cut between two frames is still valid zstd. So ours have this skippable frame near their start, which
# promises a last one with the same magic.
OWN_SKIPPABLE = b"\x5b\x2a\x4d\x18"
PROMISE = OWN_SKIPPABLE + b"\x0c\0\0\0\xffstreampack<"
# A zstd block gives at most 128 KiB, so this many bound what one call can produce.
_ZSTD_BLOCKS_A_CALL = 16
_ZSTD_DICTIONARY_BITS = 3
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive; unpack it first, or if it is a spreadsheet, save it as CSV",
    b"\x04\x22\x4d\x18": "lz4, which is not supported; pipe it through lz4 -dc",
}


class _NeedsDictionary(Exception):
    pass


class Decoder(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]: ...

    def at_frame_boundary(self) -> bool:
        """Whether the data so far is whole. If so, free what memory is held."""


class Plain:
    def feed(self, data: bytes) -> Iterator[bytes]:
        yield data

    def at_frame_boundary(self) -> bool:
        return True


class Zstd:
    """The library neither limits its output nor reports a cut, so this walks the block headers to do both."""

    def __init__(self) -> None:
        self._decoder: Any = None
        self._held = b""  # An incomplete header.
        self._skip = 0  # Bytes before the next header.
        self._in_frame = False
        self._checksum_bytes = 0
        self._is_promised_more = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._decoder is None:
            context = zstandard.ZstdDecompressor(max_window_size=1 << 31)
            self._decoder = context.decompressobj(write_size=CHUNK_BYTES, read_across_frames=True)
        view = memoryview(self._held + data if self._held else data)
        start, position, blocks = 0, self._skip, 0
        try:
            while position < len(view) and (step := self._step(bytes(view[position : position + len(PROMISE)]))):
                position += step
                blocks += 1
                if blocks == _ZSTD_BLOCKS_A_CALL:
                    piece, start, blocks = view[start:position], position, 0
                    yield self._decoder.decompress(piece)
        finally:
            # What precedes junk is still good.
            last = self._decoder.decompress(view[start:position]) if start < min(position, len(view)) else b""
        self._held, self._skip = bytes(view[position:]), max(0, position - len(view))
        yield last

    def _step(self, header: bytes) -> int:
        """The distance to the header after this one, or 0 if this one is incomplete."""
        if self._in_frame:
            if len(header) < 3:
                return 0
            bits = int.from_bytes(header[:3], "little")
            is_last, is_run = bits & 1, bits >> 1 & 3 == 1
            self._in_frame = not is_last
            return 3 + (1 if is_run else bits >> 3) + is_last * self._checksum_bytes
        if len(header) < 8:
            return 0
        if header.startswith(OWN_SKIPPABLE):
            if header != PROMISE and PROMISE.startswith(header):
                return 0
            if header == PROMISE and self._is_promised_more:
                raise ValueError("a file in it is truncated")
            self._is_promised_more = header == PROMISE
        if _ZSTD_SKIPPABLE.match(header):
            return 8 + int.from_bytes(header[4:8], "little")
        if not header.startswith(_ZSTD_MAGIC):
            raise ValueError("junk follows the last frame")
        if header[4] & _ZSTD_DICTIONARY_BITS:
            raise _NeedsDictionary
        self._in_frame, self._checksum_bytes = True, header[4] & 4
        return zstandard.frame_header_size(header)

    def at_frame_boundary(self) -> bool:
        whole = not (self._in_frame or self._skip or self._held or self._is_promised_more)
        if whole:
            self._decoder = None
        return whole


class Members:
    """gzip, bz2 and xz: any number of members, which zero bytes may follow."""

    def __init__(self, start: Callable[[], Any], magic: bytes) -> None:
        self._start = start
        self._magic = magic
        self._member: Any = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        # What follows a member is copied when the member ends, so many small ones call for small pieces.
        for at in range(0, len(data), 1 << 16):
            yield from self._feed_piece(data[at : at + (1 << 16)])

    def _feed_piece(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._member is None:
                if not (data := data.lstrip(b"\0")):
                    return
                if not self._magic.startswith(data[: len(self._magic)]):
                    raise ValueError("junk follows the last member")
                self._member = self._start()
            output = self._member.decompress(data, CHUNK_BYTES)
            yield output
            if self._member.eof:
                data, self._member = self._member.unused_data, None
            else:
                data = getattr(self._member, "unconsumed_tail", b"")
                if not data and len(output) < CHUNK_BYTES:
                    return

    def at_frame_boundary(self) -> bool:
        return self._member is None


class Compression(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic: bytes
    # Is given the magic.
    decoder: Callable[[bytes], Decoder]

    def begins(self, start: bytes) -> bool:
        """`pzstd` puts a skippable frame first."""
        if self.name == "bz2" and len(start) >= _MAGIC_BYTES:
            return bool(_BZ2_START.match(start))
        return start.startswith(self.magic) or (self.magic == _ZSTD_MAGIC and bool(_ZSTD_SKIPPABLE.match(start)))


COMPRESSIONS = (
    Compression("zstd", (".zst", ".zstd"), _ZSTD_MAGIC, lambda _: Zstd()),
    Compression("gzip", (".gz",), b"\x1f\x8b", partial(Members, partial(zlib.decompressobj, wbits=31))),
    Compression("bz2", (".bz2",), b"BZh", partial(Members, bz2.BZ2Decompressor)),
    Compression("xz", (".xz",), b"\xfd7zXZ\0", partial(Members, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ))),
)


def _decoder_for(start: bytes, name: str) -> tuple[str, Decoder]:
    if start.startswith(b"{"):
        return "plain", Plain()
    for each in COMPRESSIONS:
        if each.begins(start):
            return each.name, each.decoder(each.magic)
        if each.magic.startswith(start):
            raise DataError("the compressed stream is truncated; fetch or write the file again", name)
    if table := table_format(start):
        raise DataError(
            f"this is {table.name}, which can only be read from an uncompressed file, not from a pipe", name
        )
    for magic, description in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise DataError(f"this is {description}", name)
    return "plain", Plain()


class Decompressor:
    """Undoes whatever compression the first bytes show."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start = b""
        self._kind = ""
        self._decoder: Decoder | None = None

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if self._decoder is not None:
            return self._decoded(self._decoder, chunk)
        self._start += chunk
        return self._begin() if len(self._start) >= _MAGIC_BYTES or self._start.startswith(b"{") else iter(())

    def at_frame_boundary(self) -> bool:
        return not self._start if self._decoder is None else self._decoder.at_frame_boundary()

    def finish(self) -> Iterator[bytes]:
        if self._start:
            yield from self._begin()
        if not self.at_frame_boundary():
            raise self._fault("truncated or ends in junk")

    def _begin(self) -> Iterator[bytes]:
        start, self._start = self._start, b""
        self._kind, self._decoder = _decoder_for(start, self._name)
        return self._decoded(self._decoder, start)

    def _decoded(self, decoder: Decoder, data: bytes) -> Iterator[bytes]:
        try:
            yield from filter(None, decoder.feed(data))
        except _NeedsDictionary:
            advice = "pipe it through zstd -dc -D DICTIONARY"
            raise DataError(f"it was compressed with a zstd dictionary; {advice}", self._name) from None
        except (ValueError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise self._fault(f"corrupt ({error})") from error

    def _fault(self, what: str) -> DataError:
        return DataError(f"the {self._kind} stream is {what}; fetch or write the file again", self._name)


def decompressed(chunks: Iterator[bytes], name: str) -> Chunks:
    """The plain bytes of `chunks`, with each idle signal passed on."""
    decompressor = Decompressor(name)
    for chunk in chunks:
        yield from decompressor.feed(chunk) if chunk else [IDLE]
    yield from decompressor.finish()
