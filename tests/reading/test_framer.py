"""The framer gives the same records however the bytes come, and holds no more of them than the limit."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from input_samples import JSON_FILES, LIST_FILES, PROSE, SHEETS
from reading_kit import RECORDS, TEXTS, chunked, records_of

import stream
from stream.errors import BadRecord
from stream.reading.formats import plain_text, spreadsheets
from stream.reading.framing import Framer, framed


@pytest.mark.parametrize("name", JSON_FILES)
@given(st.randoms(use_true_random=True))
def test_any_chunking_gives_the_same_records(name, rng):
    whole = records_of([JSON_FILES[name]])
    assert len(whole) == len(TEXTS)
    assert records_of(chunked(JSON_FILES[name], rng)) == whole


@given(st.lists(st.text("x \r", max_size=14)), st.integers(1, 12), st.randoms(use_true_random=True))
def test_the_size_limit_is_the_same_under_any_chunking(lines, limit, rng):
    expected = [
        (number, "too-large" if len(line.removesuffix("\r")) > limit else f"{line}\n".encode())
        for number, line in enumerate(lines, 1)
        if line.strip() or len(line.removesuffix("\r")) > limit
    ]
    assert records_of(chunked("".join(f"{line}\n" for line in lines).encode(), rng), limit) == expected


def test_a_cut_anywhere_in_an_array_is_caught():
    data = json.dumps(RECORDS, indent=1).encode()
    for cut in range(4, len(data)):
        with pytest.raises(stream.DataError, match="truncated"):
            records_of([data[:cut]])


def test_an_endless_record_is_refused_at_the_limit():
    for start in (b'{"text": "', b'[{"text": "'):
        chunks = iter([start, *[b"a" * 100] * 1000])
        with pytest.raises((stream.DataError, BadRecord), match=r"max[-_]record[-_]bytes"):
            for frames in framed(chunks, "x", 1000):
                for record in frames.records:
                    raise record
        assert len(list(chunks)) > 980


def kind_of(item):
    if "role" in item:
        return "turn"
    if "prompt" in item:
        return "pair with more" if "id" in item else "pair"
    return "record"


def framed_in_pieces(framer, content, size, *, idle):
    """The numbered records, and any fault that ends them. An empty chunk says that the source is `idle`."""
    chunks = [content[start : start + size] for start in range(0, len(content), size)]
    if idle:
        chunks = [each for chunk in chunks for each in (chunk, b"")]
    found = []
    try:
        for numbers, records, _ in framer.all_frames(iter(chunks)):
            found += [(number, getattr(raw, "detail", raw)) for number, raw in zip(numbers, records, strict=True)]
    except stream.DataError as error:
        found.append(str(error))
    return found


@pytest.mark.parametrize("name", LIST_FILES)
def test_what_a_list_holds_does_not_depend_on_the_chunks(name):
    content, conversations = LIST_FILES[name]
    whole, *others = (
        framed_in_pieces(Framer("in", 1 << 20, kind_of=kind_of), content, size, idle=True)
        for size in (len(content), 1, 7, 64)
    )
    assert len(whole) == len(conversations)
    assert others == [whole] * 3


@pytest.mark.parametrize("name", [*(name for name in SHEETS if not name.endswith(".gz")), "a.txt"])
def test_the_records_of_a_sheet_or_a_text_do_not_depend_on_the_chunks(name):
    format, settings = spreadsheets if name in SHEETS else plain_text, stream.Settings(txt_record="paragraph")
    content = SHEETS.get(name, PROSE.replace("\n", "\r\n").encode()) * 5

    def records(size):
        cutter = format.cutter(name, settings, lambda columns: ({"text"}, set()))
        return framed_in_pieces(Framer(name, 1 << 20, cutter), content, size, idle=False)

    assert len(whole := records(len(content))) >= 6
    for size in range(1, 41):
        assert records(size) == whole
