"""A chain by hand is held to what a run is."""

import logging
import subprocess
import sys
from contextlib import aclosing

import anyio
import pytest
from support import jsonl, of_lengths, own_threads, rows

import stream
from stream import Recipe, RecipeSource, stages

BYTES = {"tokenizer": "bytes", "pack_size": 16}


def by_hand(source, between=lambda batches: batches, **options):
    async def collect():
        settings = stream.Settings(**options)
        records = between(stages.normalize(stages.parse(stages.read(source, settings), settings), settings))
        runs = stages.pack(stages.fit(stages.tokenize(records, settings), settings), settings)
        return [packed async for bins in runs for packed in bins]

    return anyio.run(collect)


def in_a_run(source, **options):
    return list(stream.pack(source, **options))


either_way = pytest.mark.parametrize("packed", [by_hand, in_a_run])


@either_way
def test_packed_inputs_of_another_tokenizer_are_refused(tmp_path, packed):
    for name, tokenizer in [("a", "bytes"), ("b", "openai-community/gpt2")]:
        stream.pack_to_folder_sync([{"text": "some words"}], tmp_path / name, **BYTES | {"tokenizer": tokenizer})
    with pytest.raises(stream.DataError, match="has the tokenizer"):
        packed([tmp_path / "a", tmp_path / "b"], pack_size=16)
    with pytest.raises(stream.DataError, match="this run has bytes"):
        packed(tmp_path / "b", **BYTES)
    assert own_threads() == []


@either_way
def test_an_unused_option_is_reported_and_a_short_budget_fails(caplog, packed):
    with caplog.at_level(logging.WARNING, "stream"):
        packed(of_lengths(3), pack_size=4, seed=1)
    assert caplog.messages == ["seed has no effect without shuffle"]
    with pytest.raises(stream.DataError, match="7 tokens short of max_tokens"):
        packed(of_lengths(3), pack_size=4, max_tokens=10)


def test_a_recipe_is_refused():
    with pytest.raises(stream.SettingsError, match="cannot take a recipe"):
        by_hand(Recipe([RecipeSource("a", [{"text": "a"}])]), **BYTES)


@pytest.fixture
def files(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl([{"text": name}] * 2))
    return sorted(tmp_path.iterdir())


def yielding(times, until=None):
    async def stage(batches):
        async with aclosing(batches):
            async for batch in batches:
                for _ in range(times(batch)):
                    yield batch
                if until in batch.records:
                    return

    return stage


@pytest.mark.parametrize(
    "stage",
    [yielding(lambda batch: "b" not in batch.records), yielding(lambda _: 2), yielding(lambda _: 1, until="a")],
    ids=["loses a batch", "repeats", "ends early"],
)
def test_records_that_are_lost_or_repeated_stop_the_chain(files, stage):
    with pytest.raises(stream.SettingsError, match="records were lost or repeated"):
        by_hand(files, stage, **BYTES)


def test_empty_batches_need_not_pass_and_a_budget_may_end_the_chain(files):
    for options in (BYTES, BYTES | {"max_tokens": 4, "take": "start"}):
        found = by_hand(files, yielding(lambda batch: bool(batch.records)), **options)
        assert rows(found) == rows(in_a_run(files, **options))


def test_a_sample_that_never_hears_from_pack_fails(files, monkeypatch):
    async def all_at_the_end(batches):
        for batch in [batch async for batch in batches]:
            yield batch

    options = BYTES | {"max_tokens": 4}
    assert rows(by_hand(files, **options)) == rows(in_a_run(files, **options))
    monkeypatch.setattr("stream.running.user_stages._MOST_IDLE_BATCHES", 3)
    with pytest.raises(stream.SettingsError, match="take='start'"):
        by_hand(files, yielding(lambda batch: bool(batch.records)), **options)
    with pytest.raises(stream.SettingsError, match="take='start'"):
        list(stream.pack(files, after={"parse": all_at_the_end}, **options))


def test_one_reading_may_follow_another(files):
    async def and_more(batches):
        settings = stream.Settings(**BYTES)
        for each in (batches, stages.parse(stages.read(files[1:], settings), settings)):
            async for batch in each:
                yield batch

    assert rows(by_hand(files[0], and_more, **BYTES)) == rows(in_a_run(files, **BYTES))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_script_that_breaks_out_of_a_chain_exits(backend):
    script = f"""
import anyio, itertools, stream
from stream import stages
async def main():
    settings = stream.Settings(pack_size=2)
    batches = stages.read(({{"input_ids": [1, 2]}} for _ in itertools.count()), settings)
    for stage in (stages.parse, stages.tokenize, stages.fit, stages.pack):
        batches = stage(batches, settings)
    async for _ in batches:
        break
anyio.run(main, backend={backend!r})
"""
    assert subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=60).returncode == 0
