"""A chain by hand is held to what a run is."""

import logging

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
def test_an_unused_option_and_a_short_budget_are_reported(caplog, packed):
    with caplog.at_level(logging.WARNING, "stream"):
        packed(of_lengths(3), pack_size=4, seed=1, max_tokens=10)
    assert caplog.messages == [
        "seed has no effect without shuffle",
        "7 tokens short of max_tokens, since the input ended",
    ]


def test_a_recipe_gives_the_rows_of_a_run():
    mix = [
        RecipeSource("loud", [{"text": f"A{number}"} for number in range(50)], weight=1, normalize="lowercase"),
        RecipeSource("plain", [{"body": f"B{number}"} for number in range(90)], weight=2, text_field="body"),
    ]
    recipe = Recipe(mix, max_tokens=300, **BYTES)
    assert rows(by_hand(recipe)) == rows(in_a_run(recipe)) != []


def test_records_that_a_stage_loses_stop_the_chain_and_empty_batches_need_not_pass(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl([{"text": name}] * 2))

    def passing(keep):
        async def stage(batches):
            async for batch in batches:
                if keep(batch):
                    yield batch

        return stage

    with pytest.raises(stream.SettingsError, match="2 records were read, and neither packed nor counted"):
        by_hand(tmp_path, passing(lambda batch: "b" not in batch.records), **BYTES)
    assert rows(by_hand(tmp_path, passing(lambda batch: batch.records), **BYTES)) == rows(in_a_run(tmp_path, **BYTES))
