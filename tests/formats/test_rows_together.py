"""Rows are read many at once where they can be. That must give the bins, and the errors, of reading them one by one."""

import json
import random

import numpy as np
import pyarrow.parquet
import pytest

import stream
from stream.dataset.verify import check_file
from stream.formats import json_ints, open_writer
from stream.formats.zstd_frames import FrameWriter

PLAIN = '{"input_ids":[1,2,3],"seq_lengths":[2,1]}'
MASKED = '{"input_ids":[1,2,3],"seq_lengths":[2,1],"labels":[-100,2,-100],"real_lengths":[2,1]}'
SOURCED = PLAIN[:-1] + ',"sources":[{"file":"a","line":1,"first_token":0},{"file":"a","line":2,"first_token":0}]}'
# The faults of each two rows would cancel out in one long row.
OFFSETTING = [
    ({"seq_lengths": [2, 2]}, {"seq_lengths": [2]}, "do not add up"),
    ({"input_ids": [], "seq_lengths": []}, {}, "it is empty"),
    ({"labels": [1, 2]}, {"labels": [3, 1, 2, 3]}, "its labels"),
    ({"real_lengths": [2]}, {"real_lengths": [1, 2, 1]}, "its real lengths"),
]


def outcome(bins):
    """The bins that come before any error, and its message."""
    found = []
    try:
        found.extend({name: repr(value) for name, value in vars(each).items()} for each in bins)
    except stream.DataError as error:
        return found, str(error)
    return found, None


def write_lines(path, lines):
    text = "".join(f"{line}\n" for line in lines).encode()
    with path.open("wb") as file:
        if path.suffix == ".zst":
            (frames := FrameWriter(file, None)).write(text)
            frames.finish()
        else:
            file.write(text)
    return path


def edited(line, draw):
    place = draw.randrange(1, len(line))
    added = draw.choice(
        ["", " ", "0", "1", "-", ",", "]", "}", '"', ".5", "e1", "-100", "9" * 10, ',"input_ids":[4,5,6]']
    )
    return line[:place] + added + line[place + draw.randrange(3) :]


def repacked(path):
    with stream.pack(path, pack_size=8, on_error="skip") as run:
        return outcome(run), run.stats.records_dropped


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst"])
@pytest.mark.parametrize("sound", [PLAIN, MASKED, SOURCED], ids=["plain", "masked", "sourced"])
def test_an_edited_row_is_read_alike_without_the_compiled_decoder(tmp_path, monkeypatch, name, sound):
    draw, refused = random.Random(0), 0
    for turn in range(300):
        lines = [sound] * 3
        lines[turn % 3] = edited(sound, draw)
        path = write_lines(tmp_path / name, lines)
        found = outcome(iter(stream.BinReader(path))), turn < 20 and repacked(path)
        with monkeypatch.context() as patch:
            patch.setattr(json_ints, "_native", None)
            assert found == (outcome(iter(stream.BinReader(path))), turn < 20 and repacked(path)), lines
        refused += found[0][1] is not None
    assert 150 < refused < 300


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet"])
@pytest.mark.parametrize(("one", "other", "complaint"), OFFSETTING)
def test_faults_of_two_rows_do_not_cancel_out(tmp_path, name, one, other, complaint):
    sound = json.loads(PLAIN) | {
        key: each for key, each in (("labels", [1, 2, 3]), ("real_lengths", [2, 1])) if key in one
    }
    rows, path = [sound, sound | one, sound | other], tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        write_lines(path, [json.dumps(row, separators=(",", ":")) for row in rows])
    found, error = outcome(iter(stream.BinReader(path)))
    assert (len(found), "row 2" in error, complaint in error) == (1, True, True)


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.parquet", "a.bin"])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.7])
def test_damage_is_met_at_the_same_row_in_order_as_by_number(tmp_path, name, share):
    draw, path = random.Random(0), tmp_path / name
    records = [{"input_ids": draw.choices(range(50_000), k=100)} for _ in range(2000)]
    stream.pack_to_file_sync(records, path, pack_size=200)
    stored = bytearray(path.read_bytes())
    stored[int(len(stored) * share)] ^= 1
    path.write_bytes(stored)
    found, error = outcome(iter(stream.BinReader(path)))
    assert (found, error) == outcome(iter(stream.BinDataset(path)))
    assert 100 < len(found) < 800


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet", "a.bin"])
def test_bins_that_were_read_together_have_memory_of_their_own(tmp_path, name):
    stream.pack_to_file_sync([{"input_ids": [1, 2, 3]}] * 9, tmp_path / name, pack_size=3)
    for packed in stream.BinReader(tmp_path / name):
        for values, expected in ((packed.input_ids, [1, 2, 3]), (packed.seq_lengths, [3]), (packed.real_lengths, [3])):
            assert (values.tolist(), values.dtype.name) == (expected, "int32")
            assert values.base is None or memoryview(values.base).nbytes == values.nbytes
            values[:] = 0


def padded_bin(lengths, real=None, token=1, trains_padding=False):
    lengths, real = np.array(lengths, np.int32), np.array(real or lengths, np.int32)
    mask = np.concatenate([np.arange(length) < own for length, own in zip(lengths, real, strict=True)]) | trains_padding
    return stream.Bin(np.full(len(mask), token, np.int32), lengths, real, mask, None)


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (padded_bin([4, 6]), "it takes 10 slots"),
        (padded_bin([4, 4]), "it takes 8 slots"),
        (padded_bin([3, 6]), "a sequence is not aligned to 2"),
        (padded_bin([4, 5], token=50), "id 50 is outside the vocabulary"),
        (padded_bin([4, 5], [4, 4], trains_padding=True), "padding is trained"),
    ],
)
def test_verify_names_the_first_row_that_breaks_the_layout(tmp_path, format, wrong, complaint):
    path, sound = tmp_path / f"a.{format}{'.zst' * (format == 'jsonl')}", padded_bin([4, 5], [3, 2])
    writer = open_writer(format, path, stream.RowLayout(9, align=2, pad=True, masked=True, vocab_size=50))
    writer.write(stream.Bins.join([sound] * 700 + [wrong, sound, wrong]))
    writer.finish()
    with pytest.raises(stream.DataError, match=f"row 701: {complaint}"):
        check_file(str(path))
