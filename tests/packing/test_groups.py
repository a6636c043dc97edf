"""Sequences that are tied share a bin, and are shuffled, saved and left out as one."""

import json
import random

import anyio
import pytest
from support import rows, sequences, wait_until

import stream

RANDOM = random.Random(0)
# Record n has the token n on one side, and 1000 + n on the other.
RECORDS = [{"input_ids": [n] * RANDOM.randint(2, 9) + [1000 + n] * RANDOM.randint(2, 9)} for n in range(1, 61)]


async def in_two(batches):
    async for batch in batches:
        lines, halves = [], []
        for line, whole in zip(batch.lines, batch.records, strict=True):
            cut = whole.ids.index((1000 + line).to_bytes(4, "little"))
            lines += line, line
            halves += [
                stream.Sequence(whole.ids[:cut], None, whole.file, line),
                stream.Sequence(whole.ids[cut:], None, whole.file, line, cut // 4, tied=True),
            ]
        yield batch.holding(halves, lines=lines)


async def paired(batches, options, between=None, stats=None):
    settings, stages = stream.Settings(**options), stream.stages
    tied = in_two(stages.tokenize(stages.parse(stages.read(batches, settings), settings), settings))
    fitted = stages.fit(between(tied) if between else tied, settings)
    return [packed async for bins in stages.pack(fitted, settings, stats) for packed in bins]


def pairs_in(bins):
    firsts = [[ids[0] for ids in sequences([packed])] for packed in bins]
    assert all(own[1::2] == [1000 + n for n in own[::2]] for own in firsts)
    return sorted(n for own in firsts for n in own[::2])


@pytest.mark.asyncio
@pytest.mark.parametrize("options", [{}, {"shuffle": 7}, {"align": 4, "pad": True}, {"format": "nemo"}], ids=str)
async def test_a_group_lies_side_by_side_in_one_bin(options):
    bins = await paired(RECORDS, {"pack_size": 40, "open_bins": 3} | options)
    assert pairs_in(bins) == list(range(1, 61))
    shift = "format" in options
    assert max(len(each.input_ids) - shift * len(each.seq_lengths) for each in bins) == 40


@pytest.mark.asyncio
async def test_a_group_that_is_too_long_is_a_bad_record_and_is_never_cut():
    fitting = [n for n, each in enumerate(RECORDS, 1) if len(each["input_ids"]) <= 12]
    with pytest.raises(stream.DataError, match="a bin holds 12"):
        await paired(RECORDS, {"pack_size": 12})
    stats = stream.Stats()
    assert pairs_in(await paired(RECORDS, {"pack_size": 12, "overlong": "drop"}, stats=stats)) == fitting
    assert stats.records_dropped == {"overlong": 60 - len(fitting)}
    assert stats.tokens_in == sum(len(each["input_ids"]) for each in RECORDS)


@pytest.mark.asyncio
async def test_a_filter_that_drops_one_side_drops_the_other():
    async def without_some(batches):
        async for batch in batches:
            yield batch.filter(lambda each: each.line > 9 or each.tied == each.line % 2)

    assert pairs_in(await paired(RECORDS, {"pack_size": 40}, without_some)) == list(range(10, 61))


@pytest.mark.asyncio
async def test_a_budget_does_not_end_within_a_group():
    for budget in range(20, 60):
        assert pairs_in(await paired(RECORDS, {"pack_size": 40, "max_tokens": budget}))


@pytest.mark.asyncio
async def test_a_limit_on_sequences_is_refused():
    with pytest.raises(stream.SettingsError, match="must share a bin"):
        await paired(RECORDS, {"pack_size": 40, "max_sequences": 2})


def test_groups_survive_a_saved_state_and_a_checkpoint(tmp_path):
    """A run's stage may not add sequences, so these are the pieces of records that were packed before."""
    lengths = [[each["input_ids"].count(n), each["input_ids"].count(1000 + n)] for n, each in enumerate(RECORDS, 1)]
    files = [tmp_path / f"{number:02}.jsonl" for number in range(60)]
    for file, record, own in zip(files, RECORDS, lengths, strict=True):
        file.write_text(json.dumps(record | {"seq_lengths": own}))
    stalls = True

    async def tie(batches):
        async for batch in batches:
            if stalls and batch.file == str(files[30]):
                await anyio.sleep_forever()
            for each in batch.records:
                each.tied = each.line == 2
            yield batch

    async def cancel_a_folder():
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: stream.pack_to_folder(files, tmp_path / "out", part_bins=1, **options))
            await anyio.to_thread.run_sync(wait_until, (tmp_path / "out/part-00001.jsonl.zst").exists)
            group.cancel_scope.cancel()

    options = {"pack_size": 40, "open_bins": 3, "shuffle": 5, "after": {"tokenize": tie}}
    anyio.run(cancel_a_folder)
    with stream.pack(files, **options) as run:
        first, state = next(run), json.loads(json.dumps(run.state_dict()))
    assert len(state["buffers"]["shuffle"]["held"]) == 10 and state["buffers"]["open"]["bins"]
    stalls = False
    whole = list(stream.pack(files, **options))
    assert pairs_in(whole) == list(range(1, 61))
    run = stream.pack(files, **options)
    run.load_state_dict(state)
    stream.pack_to_folder_sync(files, tmp_path / "out", part_bins=1, **options)
    assert rows([first, *run]) == rows(whole) == rows(stream.BinReader(tmp_path / "out"))
