"""Every way in is the same chain of stages, and a user's own stage is a full member of it."""

import asyncio
import dataclasses
import json
import shutil
import signal
import threading
import time
from collections import deque
from contextlib import aclosing, suppress
from itertools import islice

import anyio
import pytest
from chat_kit import CHATML, definition, dialogue
from inside_kit import hand_on_singly
from support import is_open, jsonl, own_threads, wait_until

import stream
from stream import stages

PLACES = ["read", "parse", "normalize", "tokenize", "fit", "pack"]
SMALL = {"tokenizer": "bytes", "pack_size": 32, "open_bins": 2}
PATIENCE = 20

at_each_place = pytest.mark.parametrize("place", PLACES)
holding_at_each_place = pytest.mark.parametrize(("place", "hold"), [*((place, 3) for place in PLACES), ("pack", 0)])


def dicts(bins):
    return [packed.to_dict() for packed in bins]


def by_hand(source, settings, stats):
    async def collect():
        batches = source
        for place in PLACES[:-1]:
            batches = getattr(stages, place)(batches, settings)
        return [packed async for bins in stages.pack(batches, settings, stats) for packed in bins]

    return anyio.run(collect)


async def shouting(batches):
    async for batch in batches:
        yield batch.map(str.upper)


TEXTS = [{"text": "Ab " * (1 + number * 7 % 11), "other": f"o{number}"} for number in range(40)]
PAIRS = [{"prompt": "p", "completion": "c", "q": "question", "a": "answer", "text": "pc"}]
CHATS = [{"messages": dialogue("a", "b", "c", "d"), "other": dialogue("e", "f")}]
MODEL = {"tokenizer": "model", "pack_size": 256}
CHAT = MODEL | {"chat_template": "plain.jinja"}
DATED = MODEL | {"chat_template": "dated.jinja"}

# For each option: a value that changes the rows, the records, and the other options.
AFFECT_ROWS = {
    "pack_size": (50, TEXTS, {}),
    "tokenizer": ("model", TEXTS, {}),
    "exclude": ("first.*", TEXTS, {}),
    "txt_record": ("line", TEXTS, {}),
    "shape": ("text", PAIRS, {}),
    "text_field": ("other", TEXTS, {}),
    "prompt_field": ("q", PAIRS, {}),
    "completion_field": ("a", PAIRS, {}),
    "reasoning_field": ("q", PAIRS, MODEL | {"chat_template": "thinking.jinja"}),
    "messages_field": ("other", CHATS, CHAT),
    "ignore_fields": ("images", [CHATS[0] | {"images": ["x.png"]}, *CHATS], CHAT | {"on_error": "skip"}),
    "as_chat": (False, PAIRS, CHAT),
    "on_error": ("skip", [*TEXTS, {"text": 1}], {}),
    "max_record_bytes": (50, TEXTS, {"on_error": "skip"}),
    "transform": (lambda batch: batch.filter(lambda text: len(text) > 9), TEXTS, {}),
    "after": ({"parse": shouting}, TEXTS, {}),
    "normalize": ("lowercase", TEXTS, {}),
    "keep": ("other", TEXTS, {}),
    "bos": (False, TEXTS, MODEL),
    "no_bos": (True, TEXTS, MODEL),
    "eos": ("<|im_end|>", TEXTS, MODEL),
    "no_eos": (True, TEXTS, {}),
    "parse_special": (True, [{"text": "A<|endoftext|>B"}], {"normalize": str.upper}),
    "add_tokens": (False, [{"text": "a<extra>b"}], MODEL | {"parse_special": True}),
    "split_turns": (False, CHATS, MODEL | {"chat_template": "changing.jinja"}),
    "chat_template": ("dated.jinja", CHATS, CHAT),
    "train_on": ("last", CHATS, CHAT),
    "template_vars": ({"greeting": "hello"}, CHATS, DATED),
    "template_date": ("2001-02-03", CHATS, DATED),
    "overlong": ("truncate", TEXTS, {}),
    "strategy": ("sequential", TEXTS, {}),
    "open_bins": (0, TEXTS, {}),
    "max_sequences": (1, TEXTS, {}),
    "align": (8, TEXTS, {}),
    "pad": (True, TEXTS, {}),
    "pad_id": (7, TEXTS, {"pad": True}),
    "shuffle": (8, TEXTS, {}),
    "seed": (1, TEXTS, {"shuffle": 8}),
    "format": ("nemo", TEXTS, {}),
    "shard": ("1/3", TEXTS, {}),
    "max_tokens": (100, TEXTS, {}),
    "loss_weights": ("record", TEXTS, {}),
    "take": ("start", TEXTS, {"max_tokens": 100}),
    "prepare": (lambda record: {"text": record["text"][::-1]}, TEXTS, {}),
}
# A Bin always has its sources and labels. `follow` and `max_wait` decide only when the input, or a bin, is taken to
# have ended. `validation` is only for folders.
LEAVE_ROWS = {"by_file", "validation", "engine", "rejects", "sources", "part_bins", "append", "follow", "max_wait"}
LEAVE_ROWS |= {"allow_short"}
LEAVE_ROWS |= {"workers", "labels", "validation_by", "validation_seed"}


def test_every_option_is_covered_or_known_to_leave_rows_alone():
    assert sorted([*AFFECT_ROWS, *LEAVE_ROWS]) == sorted(each.name for each in dataclasses.fields(stream.Settings))


@pytest.fixture
def model_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer.json").write_text(definition("byte-level"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": ["<extra>"]}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(config))
    marked = "{{ m.content }}{{ '!' if loop.last and m.role == 'assistant' }}"
    (tmp_path / "changing.jinja").write_text(CHATML.replace("{{ m.content }}", marked))
    (tmp_path / "plain.jinja").write_text(CHATML)
    (tmp_path / "thinking.jinja").write_text(CHATML.replace("{{ m.content }}", "{{ m.thinking }}{{ m.content }}"))
    (tmp_path / "dated.jinja").write_text("{{ greeting }} {{ strftime_now('%Y') }}" + CHATML)


@pytest.mark.usefixtures("model_here")
@pytest.mark.parametrize("option", AFFECT_ROWS)
def test_a_chain_made_by_hand_gives_the_rows_of_pack(tmp_path, option):
    value, records, others = AFFECT_ROWS[option]
    (source := tmp_path / ("in.txt" if option == "txt_record" else "in.jsonl")).write_bytes(jsonl(records))
    if option == "exclude":
        source = [shutil.copy(source, tmp_path / "first.jsonl"), source]
    settings, stats = stream.Settings(**SMALL | others | {option: value}), stream.Stats()
    expected = dicts(run := stream.pack(source, settings))
    assert dicts(by_hand(source, settings, stats)) == expected
    assert stats == run.stats
    with suppress(stream.DataError):
        assert dicts(stream.pack(source, **SMALL | others)) != expected, "the option had no effect"


@pytest.fixture(params=["asyncio", "trio", "for"])
def way(request):
    return request.param


@pytest.fixture
def anyio_backend(way):
    return "asyncio" if way == "for" else way


@pytest.fixture
def take(way):
    """Takes a run's next bins, or all of them, as dicts."""

    async def take(run, count=None):
        with anyio.fail_after(PATIENCE):
            if way == "for":
                return await anyio.to_thread.run_sync(dicts, islice(run, count), abandon_on_cancel=True)
            return dicts(
                [packed async for packed in run] if count is None else [await anext(run) for _ in range(count)]
            )

    return take


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each file is a batch at least, so a stage gets many items."""
    folder = tmp_path_factory.mktemp("inputs")
    for number in range(8):
        texts = [f"{number}{line}" + "x" * (line * 5 % 23) for line in range(10)]
        (folder / f"{number}.jsonl").write_bytes(jsonl({"text": text} for text in texts))
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def unbroken(files):
    return dicts(run := stream.pack(files, **SMALL)), run.stats


@pytest.fixture
def singly(monkeypatch):
    hand_on_singly(monkeypatch)


def passing(hold=0, stall=None):
    """A stage that stays `hold` items behind. Given an event, it sets it at the last file, and waits for ever."""

    async def stage(items):
        held = deque()
        async for item in items:
            names = [item.file] if isinstance(item, stream.Batch) else [each.file for each in item.sources]
            if stall and any(name.endswith("7.jsonl") for name in names):
                stall.set()
                await anyio.sleep_forever()
            held.append(item)
            if len(held) > hold:
                yield held.popleft()
        for item in held:
            yield item

    return stage


async def happens(event):
    assert await anyio.to_thread.run_sync(event.wait, PATIENCE), "it never happened"


@pytest.mark.anyio
@pytest.mark.parametrize("place", PLACES[:-1])
async def test_what_a_stage_filters_out_is_counted_and_listed(take, files, tmp_path, place):
    def is_kept(record):
        text = record.ids[::4] if isinstance(record, stream.Sequence) else record
        return "x" in (text if isinstance(text, str) else text.decode().replace("text", ""))

    async def stage(batches):
        async for batch in batches:
            yield batch.filter(is_kept, "short")

    run = stream.pack(files, after={place: stage}, rejects=tmp_path / "rejects.jsonl", **SMALL)
    lines = [source["line"] for row in await take(run) for source in row["sources"]]
    assert sorted(lines) == sorted([*range(2, 11)] * 8)
    stats = run.stats
    assert (stats.records_read, stats.records_packed, stats.records_dropped) == (80, 72, {"short": 8})
    assert stats.tokens_dropped == stats.tokens_in - stats.tokens_out == (24 if place in ("tokenize", "fit") else 0)
    listed = map(json.loads, (tmp_path / "rejects.jsonl").read_text().splitlines())
    assert [(each["file"], each["line"]) for each in listed] == [(str(file), 1) for file in files]


@pytest.mark.anyio
@at_each_place
async def test_a_stage_overlaps_with_the_others_and_with_the_caller(take, files, unbroken, place):
    """Of the stage and the parser, the later one waits until the earlier one has been through all files."""
    parsed, staged = threading.Event(), threading.Event()

    def transform(batch):
        assert place != "read" or staged.wait(PATIENCE)
        if batch.file == str(files[-1]):
            parsed.set()
        return batch

    async def stage(items):
        async for item in items:
            if place != "read":
                await happens(parsed)
            yield item
        staged.set()

    async with stream.pack(files, after={place: stage}, transform=transform, **SMALL) as run:
        first = await take(run, 1)
        await happens(staged)
        assert (first + await take(run), run.stats) == unbroken


@pytest.mark.anyio
@at_each_place
@pytest.mark.parametrize("way", ["asyncio", "trio"])
async def test_a_stage_may_use_the_objects_of_the_callers_loop(take, files, unbroken, place):
    send, receive = anyio.create_memory_object_stream()
    threads = set()

    async def stage(items):
        with send:
            async for item in items:
                await send.send(threading.current_thread())
                yield item

    async def listen():
        with receive:
            threads.update([each async for each in receive])

    async with anyio.create_task_group() as group:
        group.start_soon(listen)
        assert await take(stream.pack(files, after={place: stage}, **SMALL)) == unbroken[0]
    assert threads == {threading.current_thread()}


@pytest.mark.anyio
@holding_at_each_place
@pytest.mark.usefixtures("singly")
async def test_a_run_that_is_stopped_with_its_stage_stalled_resumes(take, files, unbroken, place, hold):
    stalled = threading.Event()
    async with stream.pack(files, after={place: passing(hold, stalled)}, **SMALL) as run:
        first = await take(run, 3)
        await happens(stalled)
        state = json.loads(json.dumps(run.state_dict()))
    assert own_threads() == []
    run = stream.pack(files, after={place: passing(hold)}, **SMALL)
    run.load_state_dict(state)
    assert (first + await take(run), run.stats) == unbroken


def parts_of(folder):
    return {part.name: part.read_bytes() for part in folder.glob("part-*")}


@pytest.fixture(scope="module")
def unbroken_folder(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return stream.pack_to_folder_sync(files, folder, part_bins=8, **SMALL), parts_of(folder)


@holding_at_each_place
@pytest.mark.usefixtures("singly")
def test_a_folder_that_is_stopped_with_its_stage_stalled_resumes(way, files, unbroken_folder, tmp_path, place, hold):
    stalled, settings = threading.Event(), stream.Settings(part_bins=8, **SMALL)
    stalling, whole = ({"after": {place: passing(hold, stall)}} for stall in (stalled, None))

    def wait_for_stall():
        wait_until(lambda: stalled.is_set() and parts_of(tmp_path))

    def interrupt():
        wait_for_stall()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def cancel():
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: stream.pack_to_folder(files, tmp_path, settings, **stalling))
            await anyio.to_thread.run_sync(wait_for_stall)
            group.cancel_scope.cancel()

    if way == "for":
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=interrupt).start()
                stream.pack_to_folder_sync(files, tmp_path, settings, **stalling)
        finally:
            signal.signal(signal.SIGINT, handler)
    else:
        anyio.run(cancel, backend=way)
    assert not is_open(tmp_path / ".streampack/run/lock")
    assert own_threads() == []
    assert not json.loads((tmp_path / "manifest.json").read_text())["complete"]
    assert (stream.pack_to_folder_sync(files, tmp_path, settings, **whole), parts_of(tmp_path)) == unbroken_folder


async def dropping(items):
    for item in [item async for item in items][:-1]:
        yield item


async def reordering(items):
    for item in reversed([item async for item in items]):
        yield item


async def repeating(items):
    async for item in items:
        yield item
        yield item


async def ending_early(items):
    yield await anext(items)


@pytest.mark.anyio
@at_each_place
async def test_a_stage_that_breaks_the_rules_is_named(take, files, place):
    for stage in [dropping, reordering, repeating, ending_early]:
        with pytest.raises(stream.SettingsError, match=f"a stage after '{place}' must yield each item"):
            await take(stream.pack(files, after={place: stage}, **SMALL))
        assert own_threads() == []


@pytest.mark.anyio
@at_each_place
async def test_the_exception_of_a_stage_arrives_as_itself(take, files, place):
    error = OSError("mine")

    async def stage(items):
        yield await anext(items)
        raise error

    with pytest.raises(OSError, match="mine") as caught:
        await take(stream.pack(files, after={place: stage}, **SMALL))
    assert caught.value is error
    assert own_threads() == []


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["asyncio", "for"])
async def test_a_stage_that_is_cancelled_is_an_error(take, files):
    async def stage(items):
        yield await anext(items)
        (reply := asyncio.get_running_loop().create_future()).cancel()
        await reply

    async with stream.pack(files, after={"parse": stage}, **SMALL) as run:
        with pytest.raises(stream.DataError, match="cancelled"):
            await take(run)


@pytest.fixture(scope="module")
def big_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("big") / "big.jsonl"
    path.write_bytes(jsonl([{"text": "x" * 31, "unused": "y" * 10_000}]) * 2000)
    return path


@pytest.mark.anyio
@at_each_place
async def test_leaving_early_closes_the_stage_the_threads_and_the_file(take, big_file, place):
    closed = []

    async def stage(items):
        try:
            async with aclosing(items):
                async for item in items:
                    yield item
        finally:
            closed.append(place)

    async with stream.pack(big_file, after={place: stage}, **SMALL) as run:
        await take(run, 1)
    assert (closed, own_threads(), is_open(big_file)) == ([place], [], False)


def test_a_function_of_the_users_is_always_called_in_one_thread(files):
    """It may keep something that is bound to its thread, such as a SQLite connection."""
    threads = set()

    def prepare(record):
        threads.add(threading.current_thread())
        time.sleep(0.001)
        return record

    assert list(stream.pack(files * 3, prepare=prepare, **SMALL)) and len(threads) == 1
