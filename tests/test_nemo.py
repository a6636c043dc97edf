"""`stream.nemo` on its own. tests/trainers compares it with NeMo's functions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream import SettingsError, nemo

FITS = [nemo.first_fit, nemo.first_fit_decreasing, nemo.first_fit_shuffle]


@given(st.lists(st.integers(0, 40), max_size=300), st.integers(-1, 50))
def test_the_tree_packs_as_the_scan_does(lengths, size):
    assert nemo.first_fit(lengths, size) == nemo.first_fit(lengths, size, backend="naive")


def test_the_tree_packs_as_the_scan_does_while_it_grows():
    lengths = np.random.default_rng(0).integers(1, 501, 2500).tolist()
    bins = nemo.first_fit(lengths, 1024)
    assert len(bins) > 512
    assert bins == nemo.first_fit(lengths, 1024, backend="naive")


@pytest.mark.parametrize("backend", ["segment_tree", "naive"])
@pytest.mark.parametrize(
    ("lengths", "size", "bins"),
    [
        ([], 10, []),
        ([6, 5, 4, 5, 1], 10, [[6, 4], [5, 5], [1]]),
        ([11, 0, 10, 0], 10, [[11], [0, 10, 0]]),
        ([10, 3, 0], 10, [[10, 0], [3]]),
        ([0, 0, 1], 0, [[0, 0], [1]]),
        ([12, 15, -2, -1], 10, [[12, -2, -1], [15]]),
        ([1.5, 1.0, 0.5], 2, [[1.5, 0.5], [1.0]]),
        ([3, 4], float("inf"), [[3, 4]]),
        (np.array([6, 5, 4]), np.int32(10), [[6, 4], [5]]),
    ],
)
def test_first_fit_at_the_edges(lengths, size, bins, backend):
    assert nemo.first_fit(iter(lengths), size, backend) == bins


def test_the_default_backend_never_scans(monkeypatch):
    monkeypatch.delattr(nemo, "find_first_bin_that_fits")
    assert nemo.first_fit(np.array([6, 5, 4, 0]), np.int64(10)) == [[6, 4, 0], [5]]


@pytest.mark.parametrize("fit", FITS)
def test_an_unknown_backend_is_refused(fit):
    with pytest.raises(SettingsError, match="'segment_tree' or 'naive', not 'tree'") as caught:
        fit([], 10, backend="tree")
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("kind", [list, np.array])
def test_the_callers_lengths_are_left_alone(fit, kind):
    lengths = kind(range(30))
    fit(lengths, 40)
    assert list(lengths) == list(range(30))


def test_the_orders_of_the_variants():
    assert nemo.first_fit_decreasing([1, 5, 6, 4], 10) == [[6, 4], [5, 1]]
    np.random.seed(3)
    assert nemo.first_fit_shuffle(range(20), 1000) == [np.random.RandomState(3).permutation(20).tolist()]


def test_records_become_rows_with_shifted_masks():
    records = [
        {"input_ids": [10, 11, 12, 13], "loss_mask": [0, 0, 1, 1]},
        {"input_ids": [20, 21, 22], "answer_start_idx": 2},
        {"input_ids": []},
    ]
    sequences, histogram = nemo.create_hist(records, 4)
    assert histogram == [0, 0, 1, 1, 0]
    bins, metadata = nemo.create_packing_strategy(histogram, 6)
    assert (bins, metadata["packing_efficiency"], metadata["min_packed_seqlen"]) == ([[2, 3]], 83.33, 5)
    assert nemo.fill_packing_strategy(bins, sequences, 6, pad_id=0) == [
        {"input_ids": [20, 21, 22, 10, 11, 12, 13], "loss_mask": [0, 1, 1, 0, 1, 1, 0], "seq_start_id": [0, 3]}
    ]


def test_errors_have_nemos_types():
    masked, _ = nemo.create_hist([{"input_ids": [1, 2, 3], "loss_mask": [1, 1, 1]}], 2)
    bare, _ = nemo.create_hist([{"input_ids": [1, 2, 3]}], 2)
    with pytest.raises(IndexError, match="3 tokens"):
        nemo.create_hist(bare[2], 1)
    with pytest.raises(ZeroDivisionError):
        nemo.create_packing_strategy([0, 0], 4)
    with pytest.raises(KeyError, match="first_fit_decreasing"):
        nemo.create_packing_strategy([0, 1], 4, "best_fit")
    with pytest.raises(ValueError, match="answer_start_idx"):
        nemo.fill_packing_strategy([[2]], bare, 2, 0)
    with pytest.raises(AssertionError, match="no place for 1"):
        nemo.fill_packing_strategy([], masked, 2, 0)
