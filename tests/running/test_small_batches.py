"""Small files and the small batches of many sources travel together, which must change nothing."""

import gzip
import json
import random
from itertools import islice
from pathlib import Path

import pytest
import zstandard
from inside_kit import FolderRun, Stopped, hand_on_singly, read_in_batches_of
from support import files_in, jsonl, texts_of

import stream
from stream import Recipe, RecipeSource
from stream.model.joined import Joined
from stream.reading.formats.plain_text import raw_of
from stream.reading.frame_source import FrameSource

SMALL = {"tokenizer": "bytes", "pack_size": 64, "open_bins": 3}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def joins(monkeypatch):
    """How many batches each join had."""
    sizes, join = [], Joined.of
    monkeypatch.setattr(Joined, "of", lambda parts: sizes.append(len(parts)) or join(parts))
    return sizes


def written(count, most_records=4, odd=()):
    """Files of texts, of which some are too long for a bin. Each of the `odd` texts ends one of the later files."""
    rng, names = random.Random(count), []
    Path("in").mkdir()
    for number in range(count):
        texts = [
            f"{number}:{line} " + "x" * rng.choice([1, 9, 30, 150]) for line in range(rng.randint(1, most_records))
        ]
        texts += odd[number - count // 2 :][:1] if number >= count // 2 else []
        names.append(f"in/{number:03}.jsonl")
        Path(names[-1]).write_bytes(b"\n" * (number % 3) + jsonl({"text": text, "id": number} for text in texts))
    return names


def outcome(source, **options):
    """The bins with their sources, then the error or else the stats and the state, and the list of rejects."""
    bins, run = [], stream.pack(source, rejects="rejects.jsonl", **SMALL | options)
    try:
        bins.extend((packed.to_dict(), packed.sources) for packed in run)
        end = run.stats, run.state_dict()
    except stream.DataError as error:
        end = str(error), error.file, error.line
    return bins, end, files_in(".", "rejects.jsonl")


async def seeing_places(batches):
    async for batch in batches:
        assert [(each.file, each.line) for each in batch.records] == [(batch.file, line) for line in batch.lines]
        yield batch


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"overlong": "drop"},
        {"overlong": "truncate", "by_file": True},
        {"keep": ["id"]},
        {"loss_weights": "record"},
        {"max_tokens": 3000, "take": "start"},
        {"max_tokens": 3000},
        {"shard": "1/2", "shuffle": 5},
        {"after": {"tokenize": seeing_places, "fit": seeing_places}},
    ],
    ids="-".join,
)
def test_small_files_give_what_they_would_one_by_one(options, joins, monkeypatch):
    names = written(80, odd=["", "a <|endoftext|> within"])
    together = outcome(names, **options)
    assert len(together[0]) > 20
    assert joins or "keep" in options
    hand_on_singly(monkeypatch)
    joins.clear()
    assert outcome(names, **options) == together
    assert not joins


def test_a_fault_among_small_files_has_its_own_place_and_comes_after_all_before_it(joins, monkeypatch):
    names = written(80, odd=["x" * 500])
    options = {"pack_size": 200, "overlong": "error"}
    together = outcome(names, **options)
    assert joins
    assert together[1][1:] == (names[40], len(Path(names[40]).read_bytes().splitlines()))
    hand_on_singly(monkeypatch)
    assert outcome(names, **options) == together


def test_a_small_file_that_begins_rendered_is_refused_wherever_it_stands():
    names = written(80)
    Path(names[50]).write_bytes(jsonl([{"text": "rendered<|endoftext|>"}]))
    message, *place = outcome(names)[1]
    assert "rendered already" in message
    assert place == [names[50], 1]


def many_sources():
    names = written(24, 60)
    return [RecipeSource(name, name, weight=1 + place % 3, epochs=200) for place, name in enumerate(names)]


@pytest.mark.parametrize("take", ["start", "sample"])
def test_many_sources_resume_from_a_stop_within_their_batches(take, monkeypatch):
    read_in_batches_of(9, monkeypatch)
    recipe, options = Recipe(many_sources()), SMALL | {"max_tokens": 60_000, "take": take, "part_bins": 100}
    # Under max_wait every record is counted as it is taken.
    unbroken = stream.pack_to_folder_sync(recipe, "whole", max_wait=10_000, **options)
    for bins in (50, 300, 600):
        with pytest.raises(Stopped):
            FolderRun(recipe, "out", lambda stats, bins=bins: stats.bins > bins, **options).result()
    assert stream.pack_to_folder_sync(recipe, "out", **options) == unbroken
    assert files_in("out", "part-*") == files_in("whole", "part-*")


def test_the_counts_of_many_sources_are_never_behind_their_bins():
    for number in range(20):
        Path(f"{number}.jsonl").write_bytes(jsonl([{"text": "hello there"}] * 4000))
    mix = [RecipeSource(str(number), f"{number}.jsonl", weight=1 + number / 7, epochs=50) for number in range(20)]
    tokens = 0
    with stream.pack(Recipe(mix), take="start", **SMALL | {"pack_size": 4096}) as run:
        for packed in islice(run, 600):
            tokens, stats = tokens + len(packed.input_ids), run.stats
            assert stats.tokens_in >= tokens
    assert stats.tokens_in >= stats.tokens_out >= tokens


def test_a_packed_split_stays_held_out_when_a_stage_makes_texts_of_it(joins):
    async def as_texts(batches):
        async for batch in batches:
            yield batch.map(lambda tokens: bytes(tokens.ids[::4]).decode(errors="ignore"))

    records = [{"text": f"text {number}"} for number in range(300)]
    first = stream.pack_to_folder_sync(records, "first", validation=0.2, part_bins=2, **SMALL)
    again = stream.pack_to_folder_sync("first", "again", after={"parse": as_texts}, **SMALL)
    assert joins
    assert again.records_held_out == first.records_held_out > 0


def test_a_later_file_of_one_of_many_sources_is_checked_before_it_is_packed():
    mix = many_sources()
    Path("late.jsonl").write_bytes(jsonl([{"text": "rendered<|endoftext|>"}, *[{"text": "more"}] * 5000]))
    mix[3].inputs = [mix[3].inputs, "late.jsonl"]
    bins, (message, *place), _ = outcome(Recipe(mix), max_tokens=300_000, take="start")
    assert "rendered already" in message
    assert place == ["late.jsonl", 1]
    assert bins
    assert "late.jsonl" not in {source.file for _, sources in bins for source in sources}


LINES = b'{"text": "a"}\r\n\n{"text": "b"}'


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("", LINES),
        ("", LINES + b"\n \n"),
        ("", LINES + b"\n{broken\n"),
        ("", LINES + b'\n{"text": "' + b"c" * 2000 + b'"}\n'),
        ("", b'{\n  "text": "indented"\n}\n'),
        ("", b'[{"text": "listed"}]'),
        ("", jsonl([{"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}])),
        ("", zstandard.compress(LINES)),
        (".zst", zstandard.compress(LINES)),
        (".zst", zstandard.compress(LINES)[:-2]),
        (".zst", zstandard.compress(b'{"text": "a"}\n' * 1000)),
        (".gz", gzip.compress(LINES)),
        (".gz", gzip.compress(LINES) + b"junk"),
    ],
    ids=lambda value: str(len(value)),
)
def test_a_file_that_is_read_at_once_gives_what_it_would_if_streamed(suffix, content, monkeypatch):
    Path(name := f"in.jsonl{suffix}").write_bytes(content)
    at_once = outcome(name, max_record_bytes=1024, on_error="skip")
    monkeypatch.setattr(FrameSource, "_small_jsonl", lambda self, each: None)
    assert outcome(name, max_record_bytes=1024, on_error="skip") == at_once


@pytest.mark.parametrize("change", [b"", b'{"text": "b"}\n{"text": "c"}\n'])
def test_a_small_file_that_changes_after_it_was_listed(change, monkeypatch):
    Path("in.jsonl").write_bytes(b'{"text": "a"}\n{"text": "b"}\n')
    frames = FrameSource.frames

    def changed(self, each):
        Path("in.jsonl").write_bytes(b'{"text": "a"}\n' + change)
        return frames(self, each)

    monkeypatch.setattr(FrameSource, "frames", changed)
    if change:
        assert texts_of("in.jsonl") == ["a", "b", "c"]
    else:
        with pytest.raises(stream.DataError, match="it has shrunk from 28 bytes to 14"):
            texts_of("in.jsonl")


def test_a_text_becomes_the_json_that_stored_checksums_were_made_of():
    text = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    stored = json.dumps({"text": text}, ensure_ascii=False, separators=(",", ":")).encode()
    assert raw_of({"text": text}, 1 << 30, [text], 1) == stored


def test_small_text_files_are_joined_too(joins):
    for number in range(50):
        Path(f"{number:02}.txt").write_text(f"Text {number}.\n")
    assert texts_of("*.txt") == [f"Text {number}." for number in range(50)]
    assert joins
