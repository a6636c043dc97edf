"""Reading NeMo's pickled `.npy` row by row, from us, from NumPy, and from an enemy."""

import os
import pickle
import random
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
from support import rows

import stream


def some_rows(count, length=5):
    draw = random.Random(0)
    return [
        {
            "input_ids": [draw.randrange(2 ** draw.choice([8, 16, 31])) for _ in range(length)],
            "loss_mask": [draw.random() < 0.5 for _ in range(length)],
            "seq_start_id": [0],
            "sources": [{"file": "é.jsonl", "line": number, "first_token": 0}],
        }
        for number in range(count)
    ]


def assert_reads_as(expected, path, body):
    bins = list(stream.BinReader(save(path, body, len(expected))))
    assert [each.input_ids.tolist() for each in bins] == [row["input_ids"] for row in expected]
    assert [(each.labels[1:] >= 0).tolist() for each in bins] == [row["loss_mask"][:-1] for row in expected]
    assert [each.to_dict()["sources"] for each in bins] == [row["sources"] for row in expected]


def save(path, body, count=1):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": (count,)})
        file.write(body)
    return path


@pytest.mark.parametrize("protocol", [3, 4])
@pytest.mark.parametrize(("count", "length"), [(0, 1), (1, 1), (1001, 3), (2, 1001), (3, 30_000)])
def test_rows_are_those_that_pickle_gives(tmp_path, protocol, count, length):
    expected = some_rows(count, length)
    assert_reads_as(expected, tmp_path / "a.npy", pickle.dumps(np.array(expected, object), protocol))


def test_rows_may_hold_arrays_and_share_their_parts(tmp_path):
    expected = some_rows(6)
    expected[3]["seq_start_id"] = expected[1]["seq_start_id"]
    expected[5] = expected[0]
    stored = [*expected]
    for place, dtype in ((2, ">i4"), (4, "<i8")):
        stored[place] = expected[place] | {"input_ids": np.array(expected[place]["input_ids"], dtype)}
    assert_reads_as(expected, tmp_path / "a.npy", pickle.dumps(np.array(stored, object), 4))


@pytest.mark.parametrize("by_numpy", [False, True])
def test_the_first_rows_come_before_the_rest_is_read(tmp_path, by_numpy):
    path = tmp_path / "a.npy"
    stream.pack_to_file_sync([{"input_ids": [number] * 3000} for number in range(40)], path, pack_size=3000)
    whole = rows(stream.BinReader(path))
    if by_numpy:
        np.save(path, np.load(path, allow_pickle=True))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    assert rows(islice(stream.BinReader(path), 10)) == whole[:10]
    with pytest.raises(stream.DataError, match="row 14"):
        list(stream.BinReader(path))


def test_the_npy_reader_takes_what_numpy_saves_but_runs_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, row = tmp_path / "a.npy", {"input_ids": [1, 2], "loss_mask": [True, False], "seq_start_id": [0]}
    np.save(path, np.array([row]))
    assert [each.labels.tolist() for each in stream.BinReader(path)] == [[-100, 2]]
    np.save(path, np.array([row, MakesAFolder()]))
    with pytest.raises(stream.DataError, match="mkdir"):
        list(stream.BinReader(path))
    assert not (tmp_path / "ran").exists()
    np.load(path, allow_pickle=True)
    assert (tmp_path / "ran").exists()


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def unfolding(depth):
    nested = [1]
    for _ in range(depth):
        nested = [nested, nested]
    return nested


RECONSTRUCT = np.empty(0).__reduce__()[:2]
HOSTILE = {
    "pointers from bytes": Calls(np.ndarray, ((1,), np.dtype(object), b"AAAAAAAA")),
    "pointers as content": Calls(*RECONSTRUCT, (1, (1,), np.dtype(object), False, b"AAAAAAAA")),
    "fewer items than the shape": Calls(*RECONSTRUCT, (1, (10**9,), np.dtype(object), False, [])),
    "lists that unfold": np.array([{"input_ids": unfolding(12), "seq_lengths": [1]}]),
    "not a row": np.array([7], object),
    "not an array": some_rows(1),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_pickle_is_an_error(tmp_path, name):
    with pytest.raises(stream.DataError, match="not a packed nemo row"):
        list(stream.BinReader(save(tmp_path / "a.npy", pickle.dumps(HOSTILE[name], 4))))


def test_damage_anywhere_is_an_error_or_leaves_the_count_of_rows(tmp_path):
    body, draw, survived = pickle.dumps(np.array(some_rows(3)), 4), random.Random(0), []
    for place in range(len(body)):
        damaged = body[:place] + draw.randbytes(1) + body[place + 1 :]
        with suppress(stream.DataError):
            survived.append(sum(1 for _ in stream.BinReader(save(tmp_path / "a.npy", damaged, 3))))
    assert set(survived) == {3} and len(survived) < len(body)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 5000])
def test_our_file_names_only_modules_that_numpy_1_has(tmp_path, count):
    stream.pack_to_file_sync([{"input_ids": [1] * 9}] * count, path := tmp_path / "a.npy", pack_size=8)
    assert b"numpy._core" not in path.read_bytes()
    assert len(np.load(path, allow_pickle=True)) == len(rows(stream.BinReader(path))) == count
