"""A text or table that is past a limit is refused when it passes it, and takes little memory until then."""

import tracemalloc

import pytest
import zstandard
from support import started, texts_of

import stream

LIMIT = 8 << 20


@pytest.mark.parametrize(
    ("name", "unit", "cause"),
    [
        ("a.csv", None, "line 2: .*stray quote"),
        ("a.txt", "file", "line 1: .*larger than"),
        ("a.txt", "paragraph", "line 1: .*larger than"),
    ],
)
def test_short_lines_are_held_in_a_small_multiple_of_the_limit(file, name, unit, cause):
    """The lines of the first read are split in any case, which is slow to trace, so it gets a long one."""
    path = file(b'text\n"' + b"a" * (LIMIT // 4) + b"a\n" * (LIMIT // 2), name)
    tracemalloc.start()
    try:
        with pytest.raises(stream.DataError, match=cause):
            texts_of(path, txt_record=unit, max_record_bytes=LIMIT, pack_size=64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * LIMIT


@pytest.mark.parametrize("unit", ["file", "paragraph"])
def test_an_oversize_text_is_refused_before_its_end_has_come(unit):
    flags = "--tokenizer=bytes", "--pack-size=64", "--max-record-bytes=100", f"--txt-record={unit}"
    with started("pack", *flags) as process:
        process.stdin.write(b"\n" + b"words\n" * 99)
        assert process.wait() == 1
        assert b"line 2: the record is larger than" in process.stderr.read()


def test_an_oversize_paragraph_is_skipped_once_and_alone(file):
    path = file(b"a\n\n" + b"words\n" * 600_000 + b" \nb\n", "a.txt")
    options = {"txt_record": "paragraph", "max_record_bytes": 100, "on_error": "skip", "sources": True}
    packing = stream.pack(path, tokenizer="bytes", pack_size=64, **options)
    assert [source.line for packed in packing for source in packed.sources] == [1, 600_004]
    assert packing.stats.records_dropped == {"too-large": 1}


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.csv", "id,text\n1,a\n", ","),
        ("a.csv", "id;text\n1;a\n", '"";' + " " * 20),
        ("a.txt", "a\n", "\u3000"),
    ],
)
def test_empty_rows_count_as_blank_space(file, name, start, row):
    stretch = f"{row}\n".encode()
    frame = zstandard.compress(stretch * ((1 << 20) // len(stretch)))
    path = file(zstandard.compress(start.encode()) + frame * 70, f"{name}.zst")
    with pytest.raises(stream.DataError, match="blank space"):
        texts_of(path, txt_record="line", on_error="skip")
