"""Lines as small independent zstd frames, between a mark and an index that any zstd decoder skips."""

import struct
from array import array
from contextlib import suppress
from functools import partial
from typing import IO

import zstandard

from stream.formats.index import Index, decode_index, encode_index, seal_of, words
from stream.model.layout import RowLayout
from stream.storage.compression import OWN_SKIPPABLE, PROMISE
from stream.storage.local import bytes_at
from stream.storage.ranges import Ranges
from stream.threads import Job, allowed_cores

# A frame ends with the line that takes it to this size. Smaller ones would compress over 3% worse than a single frame.
FRAME_BYTES = 1 << 16

_SKIPPABLE = struct.Struct("<4sI")
_CLOSING = b"\xffstreampack>"
# Tools know zstd by its first bytes, so an ordinary frame comes first. It is empty.
_START = b"\x28\xb5\x2f\xfd\0\0\1\0\0" + PROMISE
# The length of the index, and the closing mark.
_END = struct.Struct(f"<I{len(_CLOSING)}s")

START_BYTES = len(_START)
# So many compress as fast as one thread can read the input.
_MOST_THREADS = 4

Text = bytes | bytearray | memoryview


class FrameWriter:
    def __init__(self, file: IO[bytes], layout: RowLayout | None) -> None:
        # Token ids compress little better at higher levels, and worse with the short matches that small inputs get.
        # With no content size, `zstandard.decompress` refuses a frame where it would take it for the whole file.
        parameters = zstandard.ZstdCompressionParameters.from_level(
            1, min_match=7, hash_log=13, write_checksum=1, write_content_size=0
        )
        threads = min(_MOST_THREADS, allowed_cores())
        self._compressors = [zstandard.ZstdCompressor(compression_params=parameters) for _ in range(threads)]
        self._file = file
        self._layout = layout
        self._held = bytearray()
        self._held_lines = 0
        self._checksums, self._bins, self._sizes = array("I"), array("I"), array("I")
        file.write(_START)

    def write(self, lines: bytes) -> None:
        """Whole lines only."""
        view, start, end = memoryview(lines), 0, 0
        texts: list[Text] = []
        while end < len(lines):
            end = lines.index(b"\n", end) + 1
            self._held_lines += 1
            if len(self._held) + end - start >= FRAME_BYTES:
                texts.append(self._end_frame(view[start:end]))
                start = end
        self._held += view[start:]
        self._write_frames(texts)

    def _end_frame(self, rest: Text) -> Text:
        text = self._held + rest if self._held else rest
        self._bins.append(self._held_lines)
        self._held, self._held_lines = bytearray(), 0
        return text

    def _write_frames(self, texts: list[Text]) -> None:
        """Compressing releases the GIL, so a few threads share it. Each frame is the same whichever of them made it."""

        def compressed(thread: int) -> list[bytes]:
            return list(map(self._compressors[thread].compress, texts[thread::threads]))

        threads = max(1, min(len(self._compressors), len(texts) // 2))
        jobs = [Job("compress", partial(compressed, thread)) for thread in range(1, threads)]
        frames = [b""] * len(texts)
        for thread, share in enumerate([compressed(0), *(job.result() for job in jobs)]):
            frames[thread::threads] = share
        self._checksums.extend(map(checksum_in, frames))
        self._sizes.extend(map(len, frames))
        self._file.write(b"".join(frames))

    def finish(self) -> int:
        """Gives the seal of the index."""
        if self._held:
            self._write_frames([self._end_frame(b"")])
        stored = encode_index(Index(self._layout, words(self._checksums), words(self._bins), words(self._sizes)))
        self._file.write(_SKIPPABLE.pack(OWN_SKIPPABLE, len(stored) + _END.size))
        self._file.write(stored + _END.pack(len(stored), _CLOSING))
        return seal_of(stored)


def may_have_index(path: str, size: int) -> bool:
    """The quickest look at a local file, for a listing of very many. False too if it cannot be read."""
    with suppress(OSError):
        return bytes_at(path, size - len(_CLOSING), len(_CLOSING)) == _CLOSING
    return False


def frames_index(file: Ranges) -> Index | None:
    """None unless the file ends in an index of all of it, which files that were joined do not."""
    if (end := file.size - _END.size) < START_BYTES:
        return None
    length, mark = _END.unpack(file.read(end, file.size))
    if mark != _CLOSING:
        return None
    index = decode_index(file.read(end - length, end))
    frames = sum(struct.unpack(f"<{len(index.sizes) // 4}I", index.sizes))
    return index if START_BYTES + frames + _SKIPPABLE.size == end - length else None


def checksum_in(frame: bytes) -> int:
    """That of its text, to which `text_of` holds it."""
    return int.from_bytes(frame[-4:], "little")


def text_of(frame: bytes, decompressor: zstandard.ZstdDecompressor) -> bytes:
    decoder = decompressor.decompressobj()
    text = decoder.decompress(frame)
    if not decoder.eof or decoder.unused_data:  # Then the checksum was not looked at.
        raise ValueError("its frame is damaged")
    return text
