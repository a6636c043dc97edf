"""`stream.pack` and the stages on asyncio and trio: online, bounded, and leaving nothing behind."""

import asyncio
import gc
import itertools
import json
import os
import subprocess
import sys
import threading
from contextlib import aclosing

import anyio
import pytest
from inside_kit import FolderRun, Stopped
from support import EOS, is_open, jsonl, of_lengths, own_threads, rows, sequences, wait_until

import stream
from stream import stages


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def big_file(tmp_path):
    path = tmp_path / "big.jsonl"
    path.write_bytes(jsonl([{"text": "x" * 999}]) * 20_000)
    return path


async def settled():
    gc.collect()
    with anyio.fail_after(30):
        while own_threads():  # noqa: ASYNC110
            await anyio.sleep(0.01)


@pytest.mark.asyncio
async def test_the_plain_case_under_asyncio():
    run = stream.pack([{"text": "abc"}, {"text": "def"}], tokenizer="bytes", pack_size=8)
    assert sequences([packed async for packed in run]) == [[*b"abc", EOS], [*b"def", EOS]]
    assert (run.stats.bins, run.stats.fill, own_threads()) == (1, 1.0, [])


@pytest.mark.asyncio
async def test_native_cancellation_loses_nothing():
    queue = asyncio.Queue()

    async def source():
        while (record := await queue.get()) is not None:
            yield record

    run = stream.pack(source(), pack_size=2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(run), 0.05)
    for record in [*of_lengths(2), None]:
        queue.put_nowait(record)
    assert sequences([packed async for packed in run]) == [[1, 1]]


@pytest.mark.asyncio
async def test_a_source_that_is_cancelled_is_an_error_not_an_end():
    async def source():
        yield of_lengths(1)[0]
        raise asyncio.CancelledError

    with pytest.raises(stream.DataError, match="cancelled"):
        await asyncio.wait_for(anext(stream.pack(source(), pack_size=2)), 30)


@pytest.mark.anyio
async def test_a_bin_comes_while_an_async_source_is_idle_and_the_source_is_closed():
    closed = []

    async def source():
        try:
            for record in of_lengths(5, 3):
                yield record
            await anyio.sleep_forever()
        finally:
            closed.append(True)

    async with stream.pack(source(), pack_size=8) as run:
        with anyio.fail_after(30):
            assert (await anext(run)).seq_lengths.tolist() == [5, 3]
    assert (closed, own_threads()) == ([True], [])


@pytest.mark.anyio
async def test_a_bin_comes_while_a_sync_source_blocks():
    release = threading.Event()

    def source():
        yield from of_lengths(5, 3)
        release.wait(60)

    async with stream.pack(source(), pack_size=8) as run:
        with anyio.fail_after(30):
            assert (await anext(run)).seq_lengths.tolist() == [5, 3]
        release.set()


@pytest.mark.anyio
async def test_timeouts_around_every_wait_lose_nothing():
    async def source():
        for record in of_lengths(*[2] * 30):
            await anyio.sleep(0.003)
            yield record

    run, bins, timeouts = stream.pack(source(), pack_size=2), [], 0
    while len(bins) < 30:
        with anyio.move_on_after(0.001) as scope:
            bins.append(await anext(run))
        timeouts += scope.cancelled_caught
    assert timeouts and sequences(bins) == [[number] * 2 for number in range(1, 31)]
    assert await anext(run, None) is None


@pytest.mark.anyio
@pytest.mark.parametrize("ending", ["break", "cancel", "error"])
async def test_nothing_is_left_behind(big_file, ending):
    async def consume(scope):
        async for _ in stream.pack(big_file, tokenizer="bytes", pack_size=1000):
            assert is_open(big_file)
            if ending == "break":
                break
            if ending == "error":
                raise KeyError
            scope.cancel()

    try:
        with anyio.CancelScope() as scope:
            await consume(scope)
    except KeyError:
        pass
    await settled()
    assert not is_open(big_file)


@pytest.mark.anyio
async def test_closing_ends_a_read_of_a_silent_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    async with stream.pack(tmp_path / "pipe", pack_size=8) as run:
        with anyio.move_on_after(0.2) as scope:
            await anext(run)
    assert scope.cancelled_caught and not own_threads() and not is_open(tmp_path / "pipe")


@pytest.mark.anyio
async def test_a_source_error_comes_after_its_records_and_again_if_asked():
    async def source():
        yield of_lengths(2)[0]
        raise KeyError("mine")

    run = stream.pack(source(), pack_size=2)
    assert (await anext(run)).input_ids.tolist() == [1, 1]
    for _ in range(2):
        with pytest.raises(KeyError, match="mine"):
            await anext(run)
    assert not own_threads()


@pytest.mark.anyio
async def test_the_loop_runs_while_a_stage_works():
    working, ticked = threading.Event(), threading.Event()

    def slow(text):
        working.set()
        assert ticked.wait(30)
        return text

    async def tick():
        await anyio.to_thread.run_sync(working.wait, 30)
        ticked.set()

    async with anyio.create_task_group() as group:
        group.start_soon(tick)
        assert len([_ async for _ in stream.pack([{"text": "a"}], tokenizer="bytes", pack_size=2, normalize=slow)]) == 1


def test_an_endless_source_waits_for_a_slow_consumer():
    drawn = itertools.count()
    with stream.pack(({"text": "x" * 9999} for _ in drawn), tokenizer="bytes", pack_size=10_000) as run:
        next(run)
        seen = []

        def has_stopped():
            seen.append(repr(drawn))
            return seen[-50:] == seen[-1:] * 50

        wait_until(has_stopped)
    assert next(drawn) < 3000
    assert not own_threads()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_script_that_abandons_a_run_exits_cleanly(backend):
    script = f"""
import anyio, itertools, stream
async def source():
    while True:
        yield {{"text": "abc" * 99}}
async def main():
    global kept
    kept = stream.pack(source(), tokenizer="bytes", pack_size=64)
    async for _ in kept:
        break
anyio.run(main, backend={backend!r})
"""
    done = subprocess.run([sys.executable, "-P", "-W", "error", "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def chain(source, settings, between=lambda batches: batches, stats=None):
    records = between(stages.normalize(stages.parse(stages.read(source, settings), settings), settings))
    return stages.pack(stages.fit(stages.tokenize(records, settings), settings), settings, stats)


@pytest.mark.anyio
async def test_the_stages_chain_with_a_filter_between_them(tmp_path):
    records = [{"text": "AB" * length} for length in range(40)]
    options = {"tokenizer": "bytes", "pack_size": 32, "normalize": "lowercase"}
    settings, stats = stream.Settings(**options), stream.Stats()

    async def long_only(batches):
        async with aclosing(batches):
            async for batch in batches:
                yield batch.filter(lambda text: len(text) >= 10, "short")

    written = stages.write(chain(records, settings, long_only, stats), tmp_path / "out.jsonl.zst", settings)
    found = rows([packed async for bins in written for packed in bins])
    assert found == rows(stream.pack(records[5:], **options)) == rows(stream.BinReader(tmp_path / "out.jsonl.zst"))
    assert (stats.records_read, stats.records_dropped) == (40, {"short": 5})


@pytest.mark.anyio
async def test_closing_the_last_stage_closes_them_all(big_file, tmp_path):
    settings = stream.Settings(tokenizer="bytes", pack_size=1000)
    async with aclosing(stages.write(chain(big_file, settings), tmp_path / "out.jsonl", settings)) as written:
        await anext(written)
        assert is_open(big_file)
    assert not is_open(big_file)
    assert os.listdir(tmp_path) == ["big.jsonl"]


def test_a_transform_is_accounted_for_or_refused():
    records = [{"text": "a"}, {"text": "b"}]
    options = {"tokenizer": "bytes", "pack_size": 2}
    run = stream.pack(records, transform=lambda batch: batch.filter(lambda text: text != "a").map(str.upper), **options)
    assert (sequences(run), run.stats.records_dropped) == ([[66, EOS]], {"filtered": 1})
    with pytest.raises(stream.SettingsError, match="transform must return"):
        list(stream.pack(records, transform=lambda batch: batch.holding([]), **options))


@pytest.mark.parametrize("options", [{}, {"shuffle": 3}, {"align": 2, "pad": True}])
@pytest.mark.parametrize("from_file", [False, True])
def test_a_state_saved_after_any_bin_resumes_exactly(tmp_path, options, from_file):
    source = of_lengths(5, 6, 3, 7, 2, 20, 1, 0, 4)
    if from_file:
        (tmp_path / "in").write_bytes(jsonl(source))
        source = tmp_path / "in"
    options = {"pack_size": 8, "open_bins": 2, "rejects": tmp_path / "rejects", **options}
    whole = stream.pack(source, **options)
    expected, rejects = rows(whole), (tmp_path / "rejects").read_text()
    found, state = [], {}
    while True:
        with stream.pack(source, **options) as run:
            run.load_state_dict(json.loads(json.dumps(state)))
            if (packed := next(run, None)) is None:
                break
            found.append(packed)
            state = run.state_dict()
    assert (rows(found), run.stats, (tmp_path / "rejects").read_text()) == (expected, whole.stats, rejects)


def test_a_state_saved_just_before_a_bad_record_does_not_skip_it():
    records = [*of_lengths(2, 2), {"input_ids": "bad"}, *of_lengths(2)]
    with stream.pack(records, pack_size=2) as run:
        next(run)
        wait_until(lambda: not own_threads())
        state = run.state_dict()
    run = stream.pack(records, pack_size=2)
    run.load_state_dict(state)
    assert next(run).input_ids.tolist() == [2, 2]
    with pytest.raises(stream.DataError, match="record 3"):
        next(run)


def test_a_state_of_another_run_is_refused():
    with stream.pack(of_lengths(2, 2), pack_size=2) as run:
        next(run)
        state = run.state_dict()
        with pytest.raises(stream.ResumeError, match="before the first bin"):
            run.load_state_dict(state)
    for source, size, message in [
        (of_lengths(2, 2), 4, "pack_size was 2 and is now 4"),
        (of_lengths(1, 2), 2, "input"),
    ]:
        run = stream.pack(source, pack_size=size)
        run.load_state_dict(state)
        with pytest.raises(stream.ResumeError, match=message):
            list(run)
    for wrong, message in [({"ledger": 1}, "damaged"), (state | {"format_version": 99}, "upgrade")]:
        with pytest.raises(stream.ResumeError, match=message):
            stream.pack([], pack_size=2).load_state_dict(wrong)


@pytest.mark.anyio
async def test_cancelling_a_folder_checkpoints_and_calling_again_resumes(tmp_path):
    records = of_lengths(*[3, 5, 6, 7, 8] * 9)
    options = {"pack_size": 8, "open_bins": 2, "part_bins": 4}

    async def stalls():
        for record in records[:30]:
            yield record
        await anyio.sleep_forever()

    async with anyio.create_task_group() as group:
        group.start_soon(lambda: stream.pack_to_folder(stalls(), tmp_path / "out", **options))
        await anyio.to_thread.run_sync(wait_until, (tmp_path / "out/part-00002.jsonl.zst").exists)
        group.cancel_scope.cancel()
    assert not own_threads()
    stats = await stream.pack_to_folder(records, tmp_path / "out", **options)
    assert stats.records_read == 45
    assert rows(stream.BinReader(tmp_path / "out")) == rows(stream.pack(records, **options))


@pytest.mark.parametrize("shuffle", [0, 1000], ids=["one batch", "the last flush"])
def test_a_stop_does_not_wait_for_all_the_bins_of(tmp_path, monkeypatch, shuffle):
    """Padding makes each bin larger than all that may wait to be written."""
    (tmp_path / "in.jsonl").write_bytes(jsonl(of_lengths(*[1] * 300)))
    options = {"pack_size": 1 << 18, "pad": True, "max_sequences": 1, "shuffle": shuffle, "part_bins": 1}

    def stop_at_the_first_part(descriptor):
        if (tmp_path / "out/part-00000.jsonl.zst").exists():
            wait_until(lambda: runs)
            runs[0].signal()

    runs = []
    monkeypatch.setattr(os, "fsync", stop_at_the_first_part)
    runs.append(FolderRun(tmp_path / "in.jsonl", tmp_path / "out", **options))
    with pytest.raises(Stopped):
        runs[0].result()
    assert len(list(tmp_path.glob("out/part-*"))) < 20
