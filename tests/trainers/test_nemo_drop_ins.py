"""`stream.nemo` against NeMo's own functions: the same result or exception type, and the same draws."""

import copy
import inspect

import numpy as np
import pytest
import released
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stream import nemo

ALGORITHMS = ["first_fit", "first_fit_decreasing", "first_fit_shuffle"]


def outcome(module, name, arguments):
    np.random.seed(5)
    try:
        result = getattr(module, name)(*copy.deepcopy(arguments))
    except Exception as error:
        return type(error), None
    return result, np.random.random()


def agreed(name, *arguments):
    """What both return, or the type of what both raise."""
    ours, theirs = (outcome(module, name, arguments) for module in (nemo, released.nemo_packing_utils()))
    if name == "create_hist":  # The order of its keys means nothing, and its records hold arrays.
        assert type(ours[0]) is type(theirs[0])
        np.testing.assert_equal(ours, theirs)
    else:
        assert repr(ours) == repr(theirs)  # This tells 1 from True, and from NumPy's 1.
    return ours[0]


@pytest.mark.parametrize("name", nemo.__all__)
def test_signatures(name):
    ours, theirs = (
        [(each.name, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (nemo, released.nemo_packing_utils())
    )
    assert ours == theirs + [("backend", "segment_tree")] * (name in ALGORITHMS)


@pytest.mark.parametrize("name", ALGORITHMS)
@given(st.lists(st.integers(0, 40), max_size=200) | st.lists(st.integers(-5, 40)), st.integers(-1, 50))
@example([], 10)
@example([11, 0, 10, 0], 10)
@example([1.5, 1.0, 0.5], 2)
@example(np.random.default_rng(0).integers(1, 501, 2000).tolist(), 1024)
def test_fits(name, lengths, size):
    assert isinstance(agreed(name, lengths, size), list)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_fits_of_an_array(name):
    arguments = (np.random.default_rng(0).integers(0, 40, 200), np.int64(32))
    assert outcome(nemo, name, arguments) == outcome(released.nemo_packing_utils(), name, arguments)


@given(st.lists(st.lists(st.integers(0, 9), max_size=4)), st.integers(0, 12), st.integers(0, 20))
def test_find_first_bin_that_fits(bins, length, size):
    assert isinstance(agreed("find_first_bin_that_fits", bins, length, size), int)


@st.composite
def record_lists(draw):
    keys = st.sampled_from([["loss_mask"], ["answer_start_idx"], ["loss_mask", "answer_start_idx"], []])
    shared = draw(st.just(None) | keys.filter(bool))
    kind, flags = draw(st.sampled_from([list, np.array])), draw(st.sampled_from([st.booleans(), st.integers(0, 1)]))
    records = []
    for ids in draw(st.lists(st.lists(st.integers(0, 999), max_size=9), max_size=25)):
        mask = draw(st.lists(flags, min_size=len(ids), max_size=len(ids)))
        masks = {"loss_mask": kind(mask), "answer_start_idx": draw(st.integers(0, 10))}
        records.append({"input_ids": kind(ids)} | {key: masks[key] for key in shared or draw(keys)})
    return records


@settings(max_examples=250)
@given(record_lists(), st.sampled_from([8, 12, 5]), st.sampled_from([16, 8, 4, 0]), st.sampled_from(ALGORITHMS))
def test_from_records_to_rows(records, longest, size, algorithm):
    if isinstance(hist := agreed("create_hist", records, longest), tuple):
        sequences, histogram = hist
        if isinstance(strategy := agreed("create_packing_strategy", histogram, size, algorithm), tuple):
            agreed("fill_packing_strategy", strategy[0], sequences, size, 0)


def test_mistakes_raise_what_nemo_raises():
    sequences, _ = nemo.create_hist([{"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}], 2)
    assert agreed("create_packing_strategy", [0, 1], 4, "best_fit") is KeyError
    assert agreed("create_packing_strategy", [0, 0], 4) is ZeroDivisionError
    assert agreed("fill_packing_strategy", [], sequences, 4, 0) is AssertionError
    assert agreed("fill_packing_strategy", [[2], [2]], sequences, 4, 0) is IndexError
    assert agreed("fill_packing_strategy", [[2]], sequences, 1, 0) is KeyError
    assert agreed("fill_packing_strategy", [[2]], dict(sequences), 4, 0) is KeyError
