"""A Parquet or Arrow file that is past a limit, and cells that Python has no plain value for."""

import tracemalloc

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support import sequences, texts_of

import stream

BYTES = {"tokenizer": "bytes", "engine": "tokenizers", "pack_size": 64, "strategy": "sequential"}
HUGE = 64 << 20


@pytest.fixture(params=[pq.write_table, pyarrow.feather.write_feather], ids=["parquet", "arrow"])
def table(request, tmp_path):
    def write(**columns):
        request.param(pa.table(columns), tmp_path / "in", compression="zstd")
        return tmp_path / "in"

    return write


@pytest.mark.parametrize(
    "columns",
    [
        lambda: {"text": ["a", "x" * HUGE, "b"]},
        lambda: {"text": [b"a", b"x" * HUGE, b"b"]},
        lambda: {"text": pa.array(["a", "x" * HUGE, "b"]).dictionary_encode()},
        lambda: {"text": list("axb"), "meta": [[{"note": ""}], [{"note": "x" * HUGE}], None]},
    ],
)
def test_a_huge_cell_is_one_bad_record_and_is_not_copied(table, columns):
    run = stream.pack(table(**columns()), max_record_bytes=1000, on_error="skip", keep="meta", **BYTES)
    tracemalloc.start()
    try:
        assert sequences(run) == [[97, 256], [98, 256]]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert run.stats.records_dropped == {"too-large": 1} and peak < HUGE


@pytest.mark.parametrize("cell", ["", None])
def test_empty_rows_on_end_count_as_blank_space(table, monkeypatch, cell):
    monkeypatch.setattr("stream.reading.formats._MOST_BLANK_BYTES", 1 << 16)
    assert texts_of(table(text=([cell] * 900 + ["a"]) * 3), on_error="skip").count("a") == 3
    with pytest.raises(stream.DataError, match="empty rows"):
        texts_of(table(text=["a"] + [cell] * 1500), on_error="skip")


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary()])
def test_a_binary_column_is_text_where_it_is_utf8(table, kind):
    assert texts_of(table(text=pa.array(["é".encode(), b"b"], kind))) == ["é", "b"]
    assert texts_of(table(doc=[{"pages": [b"a"]}]), text_field="doc.pages.0") == ["a"]
    with pytest.raises(stream.DataError, match=r"record 2: .*bytes"):
        texts_of(table(text=pa.array([b"a", b"caf\xe9"], kind)))


def test_bad_utf8_in_a_string_is_refused_with_its_place(tmp_path):
    pq.write_table(pa.table({"text": pa.array([b"a", b"caf\xe9"]).view(pa.string())}), tmp_path / "in")
    with pytest.raises(stream.DataError, match="record 2: bad UTF-8: byte 0xE9 at offset 3 of a cell"):
        texts_of(tmp_path / "in")


def test_a_date_after_9999_is_kept(table):
    days = pa.array([0, 2_932_897], pa.int32()).cast(pa.date32())
    [packed] = stream.pack(table(text=["a", "b"], day=days), keep="day", **BYTES)
    assert [each.kept["day"] for each in packed.sources] == ["1970-01-01", "10000-01-01"]
