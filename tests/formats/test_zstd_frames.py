"""Lines as zstd frames."""

import io

import zstandard

from stream.formats import zstd_frames
from stream.storage.compression import decompressed


def lines(count):
    return b"".join(b"%d\n" % number * 50 for number in range(count))


def framed(text):
    writer = zstd_frames.FrameWriter(file := io.BytesIO(), None)
    writer.write(text)
    writer.finish()
    return file.getvalue()


def test_frames_decompress_from_pieces_of_any_size():
    stored = framed(text := lines(1000))
    for size in range(1, 40):
        pieces = (stored[start : start + size] for start in range(0, len(stored), size))
        assert b"".join(decompressed(pieces, "a")) == text


def test_any_number_of_threads_compress_to_the_same_bytes(monkeypatch):
    text, stored = lines(4000), set()
    assert len(text) > 12 * zstd_frames.FRAME_BYTES
    for cores in (1, 4, 64):
        monkeypatch.setattr(zstd_frames, "allowed_cores", lambda cores=cores: cores)
        stored.add(framed(text))
    assert [zstandard.open(io.BytesIO(each)).read() for each in stored] == [text]
