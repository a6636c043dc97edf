"""JSON in any layout and compression gives the same records, or is refused."""

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from input_samples import JSON_FILES, SKIPPABLE
from reading_kit import CLEAN, COMPRESSORS, TEXTS
from support import jsonl, texts_of

import stream


@pytest.mark.parametrize("name", JSON_FILES)
def test_an_ordinary_file_reads_as_a_clean_one(file, name):
    assert texts_of(file(JSON_FILES[name])) == TEXTS


def flipped(data):
    return data[:10] + bytes([data[10] ^ 0x55]) + data[11:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *[(compress(CLEAN)[:-1], "truncated") for compress in COMPRESSORS.values()],
        *[(compress(CLEAN) + junk, "junk") for compress in COMPRESSORS.values() for junk in (b"\n", b"some more text")],
        *[(flipped(COMPRESSORS[name](CLEAN)), "corrupt") for name in ("zstd-checksum", "gzip", "bz2", "xz")],
        (SKIPPABLE[:-1], "truncated"),
        *[(CLEAN.decode().encode(name), name[:6]) for name in ("UTF-16", "UTF-16-LE", "UTF-16-BE", "UTF-32")],
        (b'[{"text": "a"},\n{"text": oops},\n' + b'{"text": "b"},' * 9, "line 2: bad JSON"),
        (b'[{"text": "a"} {"text": "b"}]', "expected ','"),
        (b'[{"text": "a"}] x', "junk follows the array"),
        (b'[{"text": ' + b"[" * 100_000, "nested too deeply"),
        (b'[{"text": "a"},]', "a comma with no record"),
        (zstandard.compress(b'[{"text": "a"},' + b" " * (68 << 20)), "blank space"),
        (b"PK\x03\x04....", "zip archive"),
        (b"PAR1\x15 and no more", "Parquet file is truncated"),
        (zstandard.compress(b"\n" * (65 << 20)), "blank space"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_fatal_even_when_skipping(file, content, message):
    path = file(content)
    with pytest.raises(stream.DataError, match=message) as caught:
        texts_of(path, on_error="skip")
    assert str(caught.value).startswith(str(path))


def test_a_bad_element_of_an_array_is_skipped_alone(file):
    assert texts_of(file(b'[{"text": "a"}, 12345, {"text": "\xfc"}, {"text": "b"}]'), on_error="skip") == ["a", "b"]


def test_a_source_may_reuse_its_dict():
    def source(record={}):  # noqa: B006
        for record["text"] in "abc":
            yield record

    assert texts_of(source()) == ["a", "b", "c"]


def test_parquet_is_read_by_content(tmp_path):
    table = pyarrow.table({"doc": [{"body": text} for text in TEXTS], "text": TEXTS, "blob": [b"\xff"] * len(TEXTS)})
    pyarrow.parquet.write_table(table, tmp_path / "data", row_group_size=2)
    assert texts_of(tmp_path / "data") == texts_of(tmp_path / "data", text_field="doc.body") == TEXTS
    with pytest.raises(stream.DataError, match=r"record 1: .*keys found: 'text', 'doc', 'blob'"):
        texts_of(tmp_path / "data", text_field="other")


def test_a_table_that_does_not_fit_in_memory_is_not_called_corrupt(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise pyarrow.ArrowMemoryError("malloc of size 838860800 failed")

    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "data")
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", fail)
    with pytest.raises(stream.DataError, match="data: its next rows do not fit in memory"):
        texts_of(tmp_path / "data")


def test_a_zstd_frame_that_needs_a_dictionary_is_not_called_corrupt(file):
    samples = [jsonl([{"text": f"sample {number} of {number**2}"}]) for number in range(300)]
    frame = zstandard.ZstdCompressor(dict_data=zstandard.train_dictionary(1024, samples)).compress(samples[0])
    with pytest.raises(stream.DataError, match="a zstd dictionary; pipe it through zstd -dc -D"):
        texts_of(file(frame))
