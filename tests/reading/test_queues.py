"""A source that is a function of a cursor: each message is packed once, and acknowledged only when it is safe."""

import itertools
import json
import shutil
import subprocess
import sys
import threading
from collections import namedtuple
from functools import partial
from pathlib import Path

import anyio
import pytest
from support import jsonl, own_threads, sequences, wait_until

import stream
from stream import DataError, ResumeError, SettingsError

OPTIONS = {"tokenizer": "bytes", "pack_size": 32, "open_bins": 3, "part_bins": 2, "shuffle": 2}
TEXTS = [f"{number} " + "x" * (number * 7 % 19) for number in range(60)]
BACKENDS = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    """Five messages fill a batch, so that commits fall within the queue."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stream.reading.objects.CHUNK_BYTES", 400)


class Broker:
    """Numbers its messages from 0, and forgets those that are acknowledged."""

    def __init__(self, texts=TEXTS):
        self.messages = {number: {"text": text} for number, text in enumerate(texts)}
        self.asked, self.acknowledged = [], []

    def __call__(self, cursor):
        self.asked.append(cursor)
        return [pair for pair in list(self.messages.items()) if cursor is None or pair[0] > cursor]

    def acknowledge(self, cursor):
        self.acknowledged.append(cursor)
        self.messages = {number: message for number, message in self.messages.items() if number > cursor}


class Crash(Exception):
    pass


def crash(cursor):
    raise Crash(cursor)


def pack(source, out="out", **options):
    return stream.pack_to_folder_sync(source, out, **OPTIONS | options)


def texts_in(bins):
    return sorted(bytes(ids[:-1]).decode() for ids in sequences(bins))


def packed(out="out", **options):
    return texts_in(stream.BinReader(out, **options))


def parts(out="out"):
    return {path.name: path.read_bytes() for path in Path(out).glob("part-*")}


def crashed_after(count):
    """Leaves an unfinished folder with some of the first `count` messages, and returns the last that it committed."""
    release = threading.Event()

    def source(cursor):
        yield from Broker(TEXTS[:count])(cursor)
        release.wait(60)

    def on_commit(cursor):
        if cursor >= count // 2:
            crash(cursor)

    with pytest.raises(Crash) as caught:
        pack(source, on_commit=on_commit)
    release.set()
    return caught.value.args[0]


def test_a_queue_packs_as_its_records_would_and_is_acknowledged_to_its_end():
    broker = Broker()
    stats = pack(broker, on_commit=broker.acknowledge)
    pack([{"text": text} for text in TEXTS], "plain")
    assert parts() == parts("plain")
    assert (stats.records_read, broker.asked, broker.messages) == (60, [None], {})
    assert broker.acknowledged == sorted(set(broker.acknowledged))


@pytest.mark.parametrize("spell", [json.dumps, lambda record: json.dumps(record, indent=1).encode() + b"\r\n"])
def test_a_message_may_be_json(spell):
    pack(lambda cursor: ((number, spell({"text": text})) for number, text in enumerate(["é", *TEXTS])))
    assert packed() == sorted(["é", *TEXTS])


@pytest.mark.parametrize("format", ["jsonl", "megatron"])
def test_the_folder_holds_all_that_is_acknowledged_at_that_moment(format):
    """Each copy is what a kill would leave, and must be completed without the acknowledged messages."""
    cursors, told = [], threading.Event()

    def source(cursor):
        for number, message in Broker()(cursor):
            yield number, message
            if number == 30:
                told.wait(60)

    def on_commit(cursor):
        cursors.append(cursor)
        shutil.copytree("out", f"copy-{cursor}")
        told.set()

    pack(source, on_commit=on_commit, format=format)
    assert cursors[0] <= 30 and cursors[-1] == 59
    for cursor in cursors:
        broker = Broker()
        broker.acknowledge(cursor)
        pack(broker, f"copy-{cursor}", format=format)
        assert broker.asked == [cursor]
        assert parts(f"copy-{cursor}") == parts()


def test_a_commit_that_was_never_acknowledged_is_told_by_the_next_run_though_no_message_comes():
    committed, asked = crashed_after(40), []
    release = threading.Event()

    def silent(cursor):
        asked.append(cursor)
        release.wait(60)
        yield from ()

    with pytest.raises(Crash) as caught:
        pack(silent, on_commit=crash)
    release.set()
    assert caught.value.args == (committed,) and set(asked) <= {committed}
    pack(Broker())
    assert packed() == sorted(TEXTS)


def test_an_on_commit_that_raises_again_and_again_loses_nothing():
    broker = Broker()

    def acknowledge(cursor):
        is_new = cursor not in broker.acknowledged
        broker.acknowledge(cursor)
        if is_new:
            raise ConnectionError("the reply was lost")

    for failures in itertools.count():  # noqa: B007
        try:
            pack(broker, on_commit=acknowledge)
            break
        except ConnectionError:
            wait_until(lambda: not own_threads())
    assert failures == len(set(broker.acknowledged)) > 0
    assert packed() == sorted(TEXTS)


def test_a_source_that_raises_is_resumed():
    broker = Broker()

    def failing(cursor):
        yield from broker(cursor)[:40]
        raise ConnectionError("the broker has gone")

    with pytest.raises(ConnectionError, match="the broker has gone"):
        pack(failing, on_commit=broker.acknowledge)
    pack(broker, on_commit=broker.acknowledge)
    assert packed() == sorted(TEXTS)


@BACKENDS
@pytest.mark.parametrize("part_bins", [2, 1000])
def test_cancelling_acknowledges_and_a_restart_goes_on(backend, part_bins):
    broker, seen, closed = Broker(), [], []

    async def note(batches):
        async for bins in batches:
            seen.append(bins)
            yield bins

    options = OPTIONS | {"part_bins": part_bins, "after": {"pack": note}}

    async def until(last):
        async def source(cursor):
            try:
                for number, message in broker(cursor):
                    if number > last:
                        await anyio.sleep_forever()
                    yield number, message
            finally:
                closed.append(last)

        async def acknowledge(cursor):
            await anyio.sleep(0.001)
            broker.acknowledge(cursor)

        async def job():
            await stream.pack_to_folder(source, "out", on_commit=acknowledge, **options)

        seen.clear()
        async with anyio.create_task_group() as group:
            group.start_soon(job)
            await anyio.to_thread.run_sync(wait_until, lambda: any(map(len, seen)))
            group.cancel_scope.cancel()

    for last in (19, 45):
        anyio.run(until, last, backend=backend)
        assert 0 < broker.acknowledged[-1] <= last
        assert closed[-1] == last
    told = broker.acknowledged[-1]
    for source, out in [(broker, "out"), (Broker(), "unbroken")]:
        anyio.run(partial(stream.pack_to_folder, source, out, **options), backend=backend)
    assert broker.asked[-1] == told
    assert parts() == parts("unbroken")


@BACKENDS
def test_max_wait_commits_and_acknowledges_a_queue_that_has_gone_quiet(backend):
    broker = Broker(["one", "two"])

    async def source(cursor):
        for count, (number, message) in enumerate(broker(cursor), 1):
            yield number, message
            await anyio.to_thread.run_sync(wait_until, partial(has_arrived, count))

    def has_arrived(count):
        return len(broker.acknowledged) == count == len(packed(allow_unfinished=True))

    job = partial(stream.pack_to_folder, source, "out", on_commit=broker.acknowledge, max_wait=0.05, **OPTIONS)
    anyio.run(job, backend=backend)
    assert broker.acknowledged == [0, 1] and len(parts()) == 2


def test_acknowledged_messages_that_are_in_no_part_yet_are_not_given_up_for_other_settings():
    broker = Broker(TEXTS[:3])

    async def main():
        async def source(cursor):
            for pair in broker(cursor):
                yield pair
            await anyio.sleep_forever()

        while not broker.acknowledged:
            with anyio.move_on_after(0.3):
                await stream.pack_to_folder(source, "out", on_commit=broker.acknowledge, **OPTIONS)

    anyio.run(main)
    with pytest.raises(DataError):
        pack(lambda cursor: [(99, b"{")])
    assert not parts()
    with pytest.raises(ResumeError, match="pack_size"):
        pack(broker, pack_size=64)
    pack(broker)
    assert packed() == sorted(TEXTS[:3])


@pytest.mark.parametrize(
    "cursor", [0, "", b"17-0\xff", "é\ud800'\n", 1.5, 2**70, ("topic", 3), {0: [b"a"], ("t", 1): -1}]
)
def test_a_cursor_comes_back_as_it_was_given(cursor):
    told, asked = [], []
    pack(lambda _: [(cursor, {"text": "a"})], on_commit=told.append)
    pack(lambda given: asked.append(given) or [])
    assert told == asked == [cursor]
    assert type(asked[0]) is type(cursor)


def test_offsets_by_partition_may_be_changed_in_place():
    partitions = {0: TEXTS[:25], 1: TEXTS[25:50], 7: TEXTS[50:]}

    def consume(offsets):
        offsets = offsets or dict.fromkeys(partitions, 0)
        while waiting := [number for number, texts in partitions.items() if offsets[number] < len(texts)]:
            number = min(waiting, key=offsets.get)
            offsets[number] += 1
            yield offsets, {"text": partitions[number][offsets[number] - 1]}

    def failing(offsets):
        yield from itertools.islice(consume(offsets), 40)
        reached.wait(60)
        raise Crash

    def on_commit(offsets):
        told.append(dict(offsets))
        offsets.clear()
        reached.set()

    told, reached = [], threading.Event()
    with pytest.raises(Crash):
        pack(failing, on_commit=on_commit)
    assert 0 < sum(told[-1].values()) <= 40
    pack(consume, on_commit=on_commit)
    assert told[-1] == {0: 25, 1: 25, 7: 10}
    assert packed() == sorted(TEXTS)


@pytest.mark.parametrize(
    "start",
    [lambda cursor: 0, lambda cursor: cursor, lambda cursor: cursor - 2, lambda cursor: 1],
    ids=["from the first", "from the cursor itself", "from an older acknowledgement", "from a much older one"],
)
def test_a_source_that_delivers_again_is_refused(start):
    crashed_after(40)
    with pytest.raises(DataError, match=r"must go on after the (cursor|one)"):
        pack(lambda cursor: Broker()(None)[start(cursor) :])
    pack(Broker())
    assert packed() == sorted(TEXTS)


def test_cursors_without_an_order_are_refused_when_the_committed_one_comes_again():
    def source(texts):
        return lambda cursor: [(text, {"text": text}) for text in texts]

    pack(source("abc"))
    with pytest.raises(DataError, match="the cursor 'c' came twice"):
        pack(source("bcd"), append=True)


def test_messages_that_share_a_cursor_are_refused():
    with pytest.raises(DataError, match="record 3: the cursor 2 came twice"):
        pack(lambda cursor: [(number, {"text": "a"}) for number in (1, 2, 2)])


BAD = [b"{", b"", b" \n", b'{"text":"a"}\n{"text":"b"}', b'{"text":"\xff"}', '{"text":"\ud800"}', None, 5, {"other": 1}]


@pytest.mark.parametrize("bad", [*BAD, b'{"text":"' + b"x" * 300 + b'"}'], ids=lambda bad: ascii(bad)[:20])
def test_a_bad_message_is_never_acknowledged_until_it_is_skipped(bad):
    broker, options = Broker(), {"rejects": "rejects.jsonl", "max_record_bytes": 200}
    broker.messages[40] = bad
    for _ in range(2):
        with pytest.raises(DataError, match=r"<queue>.*record 41\b"):
            pack(broker, on_commit=broker.acknowledge, **options)
    assert 40 in broker.messages
    stats = pack(broker, on_commit=broker.acknowledge, on_error="skip", **options)
    assert packed() == sorted(TEXTS[:40] + TEXTS[41:])
    assert [json.loads(line)["line"] for line in Path("rejects.jsonl").read_text().splitlines()] == [41]
    assert (stats.records_read, broker.messages) == (60, {})


def test_halves_of_a_record_in_two_messages_are_not_joined():
    messages = [b'{"text":"a"}', b'{"text":', b'"b"}', b'{"text":"c"}{"text":"d"}', b'{"text":"e"}']
    stats = pack(lambda cursor: enumerate(messages), on_error="skip")
    assert (packed(), sum(stats.records_dropped.values())) == (["a", "e"], 3)


@pytest.mark.parametrize("follow", [False, True])
def test_a_finished_queue_takes_more_only_with_append(follow):
    pack(Broker(TEXTS[:20]))
    before, broker = parts(), Broker()
    with pytest.raises(ResumeError, match="append adds"):
        pack(broker, on_commit=broker.acknowledge)
    assert packed() == sorted(TEXTS[:20]) and 20 in broker.messages
    for _ in range(2):
        pack(broker, on_commit=broker.acknowledge, append=True, follow=follow)
        assert packed() == sorted(TEXTS)
    assert parts().items() > before.items() and not broker.messages


@pytest.mark.parametrize("flag", [True, False])
def test_an_append_from_a_queue_resumes(flag):
    pack(Broker(TEXTS[:10]))

    def on_commit(cursor):
        if cursor > 9:
            crash(cursor)

    def source(cursor):
        yield from Broker(TEXTS[:40])(cursor)
        release.wait(60)

    release = threading.Event()
    with pytest.raises(Crash):
        pack(source, on_commit=on_commit, append=True)
    release.set()
    pack(Broker(), append=flag)
    assert packed() == sorted(TEXTS)


def test_a_queue_keeps_its_cursor_while_files_are_appended():
    Path("a.jsonl").write_bytes(jsonl([{"text": "a"}]))
    Path("b.jsonl").write_bytes(jsonl([{"text": "b"}]))
    told = []
    pack("a.jsonl")
    pack(Broker(TEXTS[:20]), append=True, on_commit=told.append)
    pack("b.jsonl", append=True)
    pack(broker := Broker(), append=True, on_commit=told.append)
    assert (broker.asked, told[-1]) == ([19], 59)
    assert packed() == sorted(["a", "b", *TEXTS])


def test_a_queue_that_was_empty_can_be_appended_to():
    told = []
    assert pack(Broker([]), on_commit=told.append, append=True).records_read == 0
    assert not told
    pack(Broker(), append=True)
    assert packed() == sorted(TEXTS)


def test_the_iterator_names_the_cursor_that_a_state_covers():
    broker, bins, state = Broker(), [], {}
    assert stream.PackRun.cursor_in(state) is None
    options = {name: value for name, value in OPTIONS.items() if name != "part_bins"}
    while True:
        with stream.pack(broker, **options) as run:
            run.load_state_dict(state)
            bins += (taken := list(itertools.islice(run, 4)))
            state = json.loads(json.dumps(run.state_dict()))
        broker.acknowledge(stream.PackRun.cursor_in(state))
        if not taken:
            break
    assert texts_in(bins) == sorted(TEXTS) and not broker.messages


def test_the_ingestion_script_restarts_its_queue_without_loss():
    script = Path(__file__).parents[2] / "scripts/ingest.py"
    done = subprocess.run([sys.executable, script], capture_output=True, timeout=120)
    for source in (b"files", b"queue"):
        assert source + b": 600 read, {'spam': 60} dropped, 540 sequences" in done.stdout, done.stderr


async def coroutine(cursor):
    return []


async def generator(cursor):
    yield 0, {"text": "a"}


def without_cursor():
    yield {"text": "a"}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda cursor: None, {}, "pairs, not return a NoneType"),
        (coroutine, {}, "pairs, not return a coroutine"),
        (without_cursor, {}, "must take the cursor.*call it"),
        (lambda cursor: [{"text": "a", "id": 1}], {}, r"must yield \(cursor, record\) pairs"),
        (lambda cursor: [(None, {"text": "a"})], {}, r"must yield \(cursor, record\) pairs"),
        (lambda cursor: [(namedtuple("At", "offset")(1), {"text": "a"})], {}, "cursor .*At.* cannot be stored"),
        (lambda cursor: [(object(), {"text": "a"})], {}, "cannot be stored"),
        (generator, {}, "an async source needs"),
        (Broker(), {"on_commit": coroutine}, "an async on_commit needs"),
        (Broker(), {"on_commit": 5}, "on_commit must be a function"),
        ([{"text": "a"}], {"on_commit": print}, "needs a source that is a function"),
        (Broker(), {"shard": (0, 2)}, "shard cannot divide a queue"),
    ],
)
def test_a_mistake_is_named(source, options, message):
    with pytest.raises(SettingsError, match=message):
        pack(source, **options)
