"""Integers as JSON text, by NumPy and by the compiled encoder, and back by the compiled decoder."""

import json
import os
import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.formats.json_ints import IntLists, int_lists, leading_columns

_BOUNDARIES = sorted({max(0, edge + step) for edge in [10**n for n in range(10)] for step in (-1, 0, 1)})
_TABLE_EDGES = [2**n + step for n in (10, 11, 16, 20) for step in (-101, -100, -1, 0, 1)]
_NUMBERS = st.sampled_from([-100, *_BOUNDARIES, *_TABLE_EDGES, 2**31 - 1]) | st.integers(0, 3000)
compiled = pytest.mark.skipif(
    os.environ.get("STREAMPACK_EXPECT_BUILD") != "compiled", reason="this build may have no C"
)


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


@compiled
@pytest.mark.parametrize(("bounds", "room"), [([0, 3], 24), ([2, 1], 24), ([-1], 24), ([0, 2], 23)])
def test_the_compiled_encoder_keeps_within_its_buffers(bounds, room):
    from stream.formats import native_ints

    with pytest.raises(ValueError, match="do not fit"):
        native_ints.encode(np.ones(2, np.int32), np.array(bounds, np.int64), bytearray(room))


@compiled
def test_the_compiled_decoder_reads_numbers_of_each_length_up_to_the_end_of_the_text():
    rows = [[number] for number in (-100, *_BOUNDARIES) if number < 10**7] + [list(range(2**20)), [7]]
    lines = [json.dumps({"input_ids": row}, separators=(",", ":")).encode()[:-1] for row in rows]
    edges = np.cumsum([0, *map(len, lines)]).tolist()
    columns, rests = leading_columns(b"".join(lines), edges[:-1])
    ids = columns["input_ids"]
    assert ([ids.values[start:end].tolist() for start, end in pairwise(ids.bounds)], rests) == (rows, edges[1:])


@compiled
def test_the_compiled_decoder_takes_a_list_only_as_it_is_written():
    """Each byte takes the place of each of a list's, and is put before each. The list is also cut short at each."""
    sound, opening = b"0,7,-100,1234567,50256]", b'{"input_ids":['
    lists = [sound[:place] for place in range(len(sound))]
    for place in range(len(sound)):
        lists += [sound[:place] + bytes([byte]) + sound[place + step :] for byte in range(256) for step in (0, 1)]
    for text in lists:
        match = re.match(rb"((0|[1-9][0-9]{0,6}|-100),)*(0|[1-9][0-9]{0,6}|-100)]", text)
        expected = ([json.loads(b"[" + match[0])], [len(opening) + match.end()]) if match else ([], [0])
        columns, rests = leading_columns(opening + text, [0])
        assert ([each.values.tolist() for each in columns.values()], rests) == expected, text


@compiled
def test_the_compiled_decoder_keeps_within_its_buffers():
    from stream.formats import native_ints

    def decode(places, values=16, counts=16):
        return native_ints.decode(b"[1,2,3]", b"[", np.array(places, np.int64), bytearray(values), bytearray(counts))

    assert decode([0])
    assert not any(map(decode, ([0, 0], [-1], [7], [2**63 - 1], [-(2**63)])))
    for room in ({"values": 15}, {"counts": 7}):
        with pytest.raises(ValueError, match="do not fit"):
            decode([0], **room)
