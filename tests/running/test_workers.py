"""Worker processes change how fast a run is, and nothing else."""

import itertools
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import aclosing, suppress
from itertools import islice
from pathlib import Path

import anyio
import folder_kit
import psutil
import pytest
from inside_kit import Stopped
from public_kit import TEMPLATE, assistant, user
from support import is_alive, jsonl, needs, own_threads, rows, run, sequences, started, wait_until

import stream
from stream.running import sizing
from stream.running.workers import stage

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES = {"tokenizer": "bytes", "pack_size": 64}
FLAGS = ["--tokenizer=bytes", "--pack-size=64"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not workers_of(os.getpid())


def workers_of(pid):
    children = psutil.Process(pid).children()
    return [each for each in children if is_alive(each) and "stream.running.workers.worker" in each.cmdline()]


def texts(count, start=0):
    return [{"id": n, "text": f"É{n} " * (1 + n % 23)} for n in range(start, start + count)]


def write_files(count=6, records=50):
    """Each file is a batch of its own, and the first is several."""
    Path("in").mkdir()
    Path("in/0.jsonl").write_bytes(jsonl(each | {"unused": "x" * 9000} for each in texts(400)))
    for number in range(1, count):
        Path(f"in/{number}.jsonl").write_bytes(jsonl([*texts(records, 1000 * number), {"text": None}]))


def stored(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_folder_is_the_same_bytes_for_any_number():
    write_files()
    options = BYTES | {"on_error": "skip", "rejects": "rejects.jsonl", "normalize": "nfd,lowercase", "keep": "id"}
    options |= {"validation": 0.1, "shuffle": 9, "part_bins": 200, "by_file": True}
    results = []
    for workers in (0, 1, 3):
        stream.pack_to_folder_sync("in", f"out{workers}", workers=workers, **options)
        results.append((stored(f"out{workers}"), Path("rejects.jsonl").read_bytes()))
    assert results[0] == results[1] == results[2]
    assert len(results[0][0]) > 4 and results[0][1].count(b"\n") == 5


def test_a_recipe_of_chats_text_and_packed_rows_is_the_same_bytes():
    write_files()
    turns = [[{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "A " * n}] for n in range(1, 90)]
    Path("chats.jsonl").write_bytes(jsonl({"messages": each} for each in turns))
    stream.pack_to_folder_sync(texts(90), "packed", tokenizer=SMOL, pack_size=128)
    Path("shout.py").write_text("def shout(record):\n    print('seen')\n    return {'text': record['text'].upper()}\n")
    Path("mix.yaml").write_text(
        f"tokenizer: {SMOL}\npack_size: 128\nmax_tokens: 12000\nmix:\n"
        "  - {name: web, inputs: in, weight: 2, prepare: 'shout.py:shout', on_error: skip}\n"
        "  - {name: chats, inputs: chats.jsonl, weight: 1, epochs: 3}\n"
        "  - {name: old, inputs: packed, weight: 1}\n"
    )
    alone, spread = (run("pack", "--recipe=mix.yaml", f"--workers={n}", f"--stats={n}.json") for n in (0, 2))
    assert (alone.returncode, spread.returncode) == (0, 0), spread.stderr
    assert alone.stdout == spread.stdout and b'"labels"' in spread.stdout
    assert Path("0.json").read_text() == Path("2.json").read_text()


@pytest.mark.parametrize("counts", [(2, 0), (0, 2)])
def test_the_number_may_change_on_resuming(counts):
    folder_kit.write_inputs()
    folder_kit.pack("whole")
    with pytest.raises(Stopped):
        folder_kit.pack(stop_after=8, workers=counts[0])
    folder_kit.pack(workers=counts[1])
    assert stored("out") == stored("whole")


def test_a_bad_record_is_named_and_the_position_before_it_is_kept():
    good, options = texts(60), BYTES | {"open_bins": 2}
    Path("in.jsonl").write_bytes(jsonl([*good[:40], {"text": 7}, *good[40:]]))
    bins, failing = [], stream.pack("in.jsonl", workers=2, **options)
    with pytest.raises(stream.DataError, match=r"^in\.jsonl: line 41: .*on_error='skip'") as caught:
        bins.extend(failing)
    assert (caught.value.file, caught.value.line) == ("in.jsonl", 41)
    resumed = stream.pack("in.jsonl", on_error="skip", **options)
    resumed.load_state_dict(failing.state_dict())
    assert bins and rows(bins + list(resumed)) == rows(stream.pack(good, **options))
    assert b"line 41" in (done := run("pack", "in.jsonl", *FLAGS, "--workers=1")).stderr
    assert (done.returncode, b"--on-error skip" in done.stderr) == (1, True)


def test_a_users_exception_arrives_as_itself():
    class Picky(OSError):
        def __init__(self, *, about):
            super().__init__(5, f"not {about}")
            self.about, self.lock = about, threading.Lock()

    def refuse(text):
        raise Picky(about=text)

    with pytest.raises(Picky, match="not x") as caught:
        list(stream.pack([{"text": "x"}], normalize=refuse, workers=1, **BYTES))
    assert (caught.value.about, caught.value.errno) == ("x", 5)
    assert "in refuse" in caught.value.__notes__[-1]


def test_what_cannot_work_says_why():
    lock, seen = threading.Lock(), set()
    with pytest.raises(stream.SettingsError, match="cannot be sent"):
        list(stream.pack(texts(3), prepare=lambda record: lock and record, workers=1, **BYTES))
    with pytest.raises(stream.SettingsError, match="would depend on workers"):
        list(
            stream.pack(
                texts(3), prepare=lambda r: None if r["id"] in seen else seen.add(r["id"]) or r, workers=2, **BYTES
            )
        )
    with pytest.raises(stream.SettingsError, match="'<no>' is not a token"):
        list(stream.pack([], eos="<no>", workers=1, **BYTES))
    for wrong in (-1, 1.5, True, "many", 999):
        with pytest.raises(stream.SettingsError, match="expected auto or a number"):
            stream.Settings(workers=wrong)


REMEMBERING = """
first, seen = {}, set()
def late(record):
    if record["id"] >= 1000 and record["text"] not in seen:
        return seen.add(record["text"]) or record
def same_again(record):
    return record if first.setdefault(record["text"][-3:], record["id"]) == record["id"] else None
"""


@pytest.mark.parametrize("name", ["late", "same_again"])
def test_a_filter_of_duplicates_is_refused_though_its_first_sample_shows_nothing(name):
    Path("own.py").write_text(REMEMBERING)
    write_files(records=900)
    done = run("pack", "in", *FLAGS, "--on-error=skip", f"--prepare=own.py:{name}", "--workers=2")
    assert done.returncode and b"may remember records" in done.stderr


def test_a_module_that_was_changed_after_its_import_is_refused(monkeypatch):
    Path("shortest.py").write_text("LENGTH = 0\ndef keep(r):\n    return r if len(r['text']) >= LENGTH else None\n")
    monkeypatch.syspath_prepend(Path.cwd())
    shortest = __import__("shortest")
    assert rows(stream.pack(texts(9), prepare=shortest.keep, workers=1, **BYTES)) == rows(
        stream.pack(texts(9), **BYTES)
    )
    shortest.LENGTH = 9
    with pytest.raises(stream.SettingsError, match="changed after its import"):
        list(stream.pack(texts(9), prepare=shortest.keep, workers=1, **BYTES))


def test_a_workers_warning_is_given_once():
    Path("in.jsonl").write_bytes(
        jsonl([{"messages": [{"role": role, "content": "x"} for role in ("user", "assistant")]}])
    )
    flags = [f"--tokenizer={SMOL}", "--pack-size=99", '--template-vars={"unread": 1}', "--workers=2"]
    assert run("pack", *["in.jsonl"] * 9, *flags).stderr.count(b"streampack: --template-vars 'unread' has no") == 1


@pytest.mark.parametrize("after", ["read", "parse", "normalize", "tokenize", "fit"])
def test_a_users_stage_keeps_its_place_and_its_process(after):
    counted = itertools.count()

    async def every_other_line(batches):
        async for batch in batches:
            kept = {id(record) for line, record in zip(batch.lines, batch.records, strict=True) if line % 2}
            yield batch.filter(lambda record, kept=kept: next(counted) >= 0 and id(record) in kept)

    options = BYTES | {"after": {after: every_other_line}, "normalize": "lowercase", "parse_special": True}
    spread = rows(stream.pack(texts(40), workers=1, **options))
    assert next(counted) >= 40
    assert spread == rows(stream.pack(texts(40), **options)) != rows(stream.pack(texts(40), **BYTES))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_for_is_bounded_and_a_break_ends_the_workers(backend):
    drawn = itertools.count()

    async def main():
        endless = ({"text": "x" * 50_000, "n": n} for n in drawn)
        async with aclosing(stream.pack(endless, tokenizer="bytes", pack_size=60_000, open_bins=1, workers=2)) as bins:
            async for _ in bins:
                await anyio.sleep(1)
                assert len(workers_of(os.getpid())) == 2
                break

    descriptors = None
    for _ in range(2):  # The first run opens what libraries keep for the process.
        descriptors = psutil.Process().num_fds()
        anyio.run(main, backend=backend)
    assert next(drawn) < 2 * 400
    assert not own_threads()
    wait_until(lambda: psutil.Process().num_fds() <= descriptors)


def test_a_script_needs_no_main_guard_and_its_folder_shadows_nothing():
    Path("tokenize.py").write_text("raise SystemExit('shadowed')")
    Path("own").mkdir()
    Path("own/script.py").write_text(
        "import stream\nprint('began')\n"
        "options = dict(tokenizer='bytes', pack_size=9, workers=2, prepare=lambda r: {'text': r['a']})\n"
        "bins = stream.pack([{'a': 'x'}], **options)\n"
        "print([each.input_ids.tolist() for each in bins])\n"
    )
    done = subprocess.run([sys.executable, "own/script.py"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "began\n[[120, 256]]\n", "")


def feed(process):
    """Gives once a bin has come out of the open pipe, so the run is online and its workers are up."""
    process.stdin.write(jsonl([{"text": "x" * 63}]))
    assert json.loads(process.stdout.readline())["seq_lengths"] == [64]
    return psutil.Process(process.pid).children()


def test_nothing_outlives_a_run_that_is_killed():
    with started("pack", *FLAGS, "--workers=2", "--max-wait=0") as process:
        children = feed(process)
        assert len(workers_of(process.pid)) == 2
        process.kill()
        wait_until(lambda: not any(map(is_alive, children)))
        assert process.stderr.read() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="needs F_SETSIG")
def test_nor_does_a_worker_that_is_stuck_holding_the_gil():
    Path("own.py").write_text(
        "import re\ndef stick(record):\n    if record['id'] == 40:\n        open('stuck', 'w').close()\n"
        "        re.match('(a+)+$', 'a' * 99 + '!')\n    return record\n"
    )
    Path("in.jsonl").write_bytes(jsonl(texts(41)))
    with started("pack", "in.jsonl", *FLAGS, "--workers=1", "--prepare=own.py:stick") as process:
        wait_until(Path("stuck").exists)
        [stuck] = workers_of(process.pid)
        process.kill()
        try:
            wait_until(lambda: not is_alive(stuck))
        finally:
            with suppress(psutil.NoSuchProcess):
                stuck.kill()


def test_a_killed_worker_is_reported():
    with started("pack", *FLAGS, "--workers=2", "--max-wait=0") as process:
        children = feed(process)
        first, second = workers_of(process.pid)
        first.kill()
        wait_until(lambda: not is_alive(second))
        process.stdin.write(jsonl([{"text": "more"}]))
        assert process.wait() == 1
        assert process.stderr.read().startswith(b"streampack: error: a worker process was killed")
        wait_until(lambda: not any(map(is_alive, children)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_all_its_processes_checkpoints(number):
    write_files(1)
    command = ["pack", "in", *FLAGS, "--out-dir=out", "--part-bins=9", "--workers=2", "-q"]
    with started(*command, "--follow", start_new_session=True) as process:
        wait_until(lambda: list(Path().glob("out/part-*")))
        os.killpg(process.pid, number)
        assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    assert run(*command).returncode == 0
    assert rows(stream.BinReader("out")) == rows(stream.pack("in", **BYTES))


@pytest.fixture
def big_machine(monkeypatch):
    monkeypatch.setattr(stage, "usable_cores", lambda: 4)
    monkeypatch.setattr(stage, "free_memory", lambda: 1 << 40)
    monkeypatch.setattr(sizing.Pace, "has_long_to_go", lambda *_: True)


def until_workers_have_had(turns):
    """Counts turns of a source, which ends so many after workers have taken over."""
    deadline = time.monotonic() + 60
    for count in itertools.count():
        assert time.monotonic() < deadline, "no workers took over"
        yield count
        if not (turns := turns - ("streampack-receive" in own_threads())):
            return


@pytest.mark.usefixtures("big_machine")
def test_auto_changes_to_workers_halfway_and_prepare_still_sees_every_record(caplog):
    def first_of_each():
        seen = set()
        return lambda record: None if record["id"] % 5000 in seen else seen.add(record["id"] % 5000) or record

    def until_workers_have_packed():
        for count in until_workers_have_had(120):
            given.extend(batch := texts(50, 50 * count))
            yield from batch

    given = []
    with caplog.at_level(logging.INFO, "stream"):
        spread = rows(stream.pack(until_workers_have_packed(), prepare=first_of_each(), workers="auto", **BYTES))
    assert "starting 4 workers" in caplog.text
    assert spread == rows(stream.pack(given, prepare=first_of_each(), **BYTES))


@pytest.mark.usefixtures("big_machine")
def test_workers_that_start_late_use_the_template_that_the_run_began_with(monkeypatch):
    def until_workers_have_packed():
        for _ in until_workers_have_had(20):
            yield from [{"messages": [user("q"), assistant("a")]}] * 20

    def edited_first(*_):
        template.write_text("edited" + TEMPLATE)
        return True

    (template := Path("t.jinja")).write_text(TEMPLATE)
    monkeypatch.setattr(sizing.Pace, "has_long_to_go", edited_first)
    monkeypatch.setattr(stage, "usable_cores", lambda: 3)
    packed = stream.pack(until_workers_have_packed(), chat_template=template, workers="auto", **BYTES)
    assert len(set(map(tuple, sequences(packed)))) == 1


@pytest.mark.usefixtures("big_machine")
def test_auto_chooses_by_the_shape_of_records_that_come_late(monkeypatch):
    def late():
        wait_until(lambda: fed)
        for _ in range(2000):
            yield from [] if asked else texts(1)
            time.sleep(0 if asked else 0.01)

    def slowly_paired(record):
        time.sleep(0.005 if paired else 0.2)
        paired.append(record)
        return {"prompt": "q", "completion": record["text"]}

    async def noting(batches):
        async for batch in batches:
            fed.append(batch)
            yield batch

    fed, asked, paired = [], [], []
    monkeypatch.setattr(stage, "affordable", lambda *_, is_text: asked.append(is_text) or 0)
    list(stream.pack(late(), prepare=slowly_paired, after={"fit": noting}, workers="auto", **BYTES))
    assert asked == [False]


def test_a_template_may_come_through_a_pipe():
    Path("a.jsonl").write_bytes(jsonl([{"messages": [user("q"), assistant("a")]}]))
    flags = "pack", "a.jsonl", *FLAGS, "--chat-template=/dev/stdin"
    alone, spread = (run(*flags, f"--workers={count}", input=TEMPLATE.encode()).stdout for count in (0, 1))
    assert alone == spread != b""


@pytest.mark.usefixtures("big_machine")
@pytest.mark.parametrize("options", [{"shard": "0/1"}, {"transform": lambda batch: batch}, {"normalize": str.lower}])
def test_auto_is_none_for_a_shard_or_code_that_may_keep_state(caplog, options):
    write_files(40, 1)
    with caplog.at_level(logging.INFO, "stream"):
        assert sequences(stream.pack("in", workers="auto", on_error="skip", **BYTES | options))
    assert "workers" not in caplog.text


@pytest.mark.usefixtures("big_machine")
def test_auto_is_none_in_a_daemon_process(caplog, monkeypatch):
    write_files(40, 1)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with caplog.at_level(logging.INFO, "stream"):
        assert sequences(stream.pack("in", workers="auto", on_error="skip", **BYTES))
    assert "workers" not in caplog.text


@pytest.mark.usefixtures("big_machine")
def test_auto_starts_none_for_many_small_texts(caplog):
    Path("in").mkdir()
    for number in range(2000):
        Path(f"in/{number}.jsonl").write_bytes(jsonl(each | {"unused": "x" * 4000} for each in texts(1, number)))
    with caplog.at_level(logging.INFO, "stream"):
        assert sequences(stream.pack("in", workers="auto", **BYTES))
    assert "workers" not in caplog.text


def test_auto_starts_none_for_a_small_input():
    write_files()
    assert b"workers" not in run("pack", "in", *FLAGS, "--on-error=skip").stderr


@pytest.mark.parametrize(
    ("cores", "gigabytes", "is_text", "count"),
    [
        (1, 64, False, 0),
        (2, 64, False, 2),
        (2, 64, True, 0),
        (8, 64, True, 7),
        (64, 256, True, 16),
        (64, 4, False, 4),
        (64, 1, False, 0),
    ],
)
def test_auto_keeps_within_cores_and_memory(cores, gigabytes, is_text, count):
    assert sizing.affordable(cores, gigabytes << 30, 11 << 20, is_text=is_text) == count


def test_auto_counts_only_the_cores_that_it_may_use():
    program = "import os, stream.running.sizing as s; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert subprocess.check_output([sys.executable, "-c", f"{program}; print(s.usable_cores())"]) == b"1\n"


@pytest.mark.parametrize(
    ("listed", "folder", "names"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "7:cpu:/x\n4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_free_memory_is_within_the_limit_of_any_cgroup_above(tmp_path, listed, folder, names):
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text(listed + "\n")
    for group, limit in (("job", "9000"), ("job/step", "max")):
        (path := Path("sys/fs/cgroup", folder, group)).mkdir(parents=True)
        (path / names[0]).write_text(limit + "\n")
        (path / names[1]).write_text("5000\n")
        (path / "memory.stat").write_text(f"anon 1\n{names[2]} 100\n{names[2].replace('inactive', 'active')} 200\n")
    assert sizing.free_memory(tmp_path) == 4300


@pytest.mark.parametrize(
    ("listed", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/job",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}
            | {"cpu/job/cpu.cfs_quota_us": "300", "cpu/job/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_the_cores_are_within_the_quota_of_any_cgroup_above(tmp_path, monkeypatch, listed, files):
    monkeypatch.setattr("stream.running.sizing.allowed_cores", lambda: 64)
    for name, text in {"proc/self/cgroup": listed, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert sizing.usable_cores(tmp_path) == 3


@pytest.mark.usefixtures("big_machine")
def test_where_no_process_can_start_auto_goes_on_alone_and_a_number_says_why(monkeypatch):
    def no_process(*_, **__):
        tried.set()
        raise BlockingIOError(11, "Resource temporarily unavailable")

    def until_workers_have_failed():
        while not tried.is_set() or "streampack-load" in own_threads() or len(given) < 5000:
            given.extend(batch := texts(50, len(given)))
            yield from batch

    tried, given = threading.Event(), []
    monkeypatch.setattr("subprocess.Popen", no_process)
    assert rows(stream.pack(until_workers_have_failed(), workers="auto", **BYTES)) == rows(stream.pack(given, **BYTES))
    with pytest.raises(stream.DataError, match="cannot run the worker processes: Resource"):
        list(stream.pack(given, workers=2, **BYTES))


@pytest.mark.parametrize(("busy", "total", "second"), [(1, 1000, 1), (1, 30, None), (1, None, 3), (0.1, None, None)])
def test_workers_pay_only_for_a_busy_run_with_long_to_go(busy, total, second):
    pace, seconds = sizing.Pace(0), islice(itertools.count(), 4 if total else 99)
    assert next((now for now in seconds if pace.has_long_to_go(10 * now, total, now, busy * now)), None) == second


def test_a_resumed_run_keeps_the_engine_that_it_began_with():
    needs("fastokens")
    Path("in.jsonl").write_bytes(jsonl(texts(200)))
    options = {"tokenizer": "openai-community/gpt2", "pack_size": 64, "open_bins": 2}
    for engine, workers in itertools.product(("tokenizers", "fastokens"), (0, 1)):
        with stream.pack("in.jsonl", engine=engine, **options) as first:
            next(first)
            state = first.state_dict()
        second = stream.pack("in.jsonl", workers=workers, **options)
        second.load_state_dict(state)
        assert list(second) and second.stats.engine == engine
