"""The decompressor notices every cut, and bounds what it gives at once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading_kit import CLEAN, COMPRESSORS, chunked, records_of

import stream
from stream.storage.compression import decompressed


@pytest.mark.parametrize("name", COMPRESSORS)
@given(st.randoms(use_true_random=True))
def test_a_cut_inside_any_frame_is_caught(name, rng):
    first, second = COMPRESSORS[name](CLEAN), COMPRESSORS[name](CLEAN * 2)
    cut = rng.choice([rng.randrange(1, len(first)), len(first) + rng.randrange(1, len(second))])
    with pytest.raises(stream.DataError, match="truncated"):
        records_of(chunked((first + second)[:cut], rng))


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_bomb_expands_a_little_at_a_time(name):
    sizes = [len(chunk) for chunk in decompressed(iter([COMPRESSORS[name](b"a" * 12_000_000)]), "x")]
    assert sum(sizes) == 12_000_000
    assert max(sizes) <= 2 << 20
