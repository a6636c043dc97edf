"""Integers as JSON text, by NumPy and by the compiled encoder."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.formats.json_ints import IntLists, int_lists

_BOUNDARIES = sorted({max(0, edge + step) for edge in [10**n for n in range(10)] for step in (-1, 0, 1)})
_TABLE_EDGES = [2**n + step for n in (10, 11, 16, 20) for step in (-101, -100, -1, 0, 1)]
_NUMBERS = st.sampled_from([-100, *_BOUNDARIES, *_TABLE_EDGES, 2**31 - 1]) | st.integers(0, 3000)


def check_text(encoder, rows):
    values = np.array([number for row in rows for number in row], np.int32)
    texts = encoder(values, np.cumsum([0, *map(len, rows)]))
    assert [bytes(text).decode() for text in texts] == [",".join(map(str, row)) for row in rows]


@pytest.mark.parametrize("encoder", [IntLists().encode, int_lists()], ids=["numpy", "as built"])
def test_integer_text_at_each_boundary_as_the_table_grows(encoder):
    for number in sorted([-100, *_BOUNDARIES, *_TABLE_EDGES, 2**31 - 1]):
        check_text(encoder, [[number], [-100, number, 0]])
    check_text(encoder, [range(2**20)])


@given(st.lists(st.lists(_NUMBERS, min_size=1, max_size=5), min_size=1, max_size=3))
def test_integer_text(rows):
    check_text(IntLists().encode, rows)
    check_text(int_lists(), rows)


@pytest.mark.skipif(os.environ.get("STREAMPACK_EXPECT_BUILD") != "compiled", reason="this build may have no C")
@pytest.mark.parametrize(("bounds", "room"), [([0, 3], 24), ([2, 1], 24), ([-1], 24), ([0, 2], 23)])
def test_the_compiled_encoder_keeps_within_its_buffers(bounds, room):
    from stream.formats import native_ints

    with pytest.raises(ValueError, match="do not fit"):
        native_ints.encode(np.ones(2, np.int32), np.array(bounds, np.int64), bytearray(room))
