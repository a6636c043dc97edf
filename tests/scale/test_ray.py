"""--ray, on a real Ray on loopback."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from inside_kit import FolderRun, Stopped, command_with_megabytes_of
from scale_kit import (
    COMMAND,
    FLAGS,
    OPTIONS,
    command,
    free_port,
    lines,
    prepared,
    rows,
    texts,
    texts_in,
    wait_for,
    write_recipe,
)
from support import files_in, imported, needs

import stream
from stream import Stats
from stream.running.progress import Progress
from stream.running.shards.board import combined

needs("ray")  # Importing it would replace this process's exception hook.
psutil = imported("psutil")

TEXTS = texts(6000)
CLUSTER = """
import sys
from stream.running.shards.ray_connection import connected

with connected("local") as (ray, _):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    """Any web request, such as a usage report or a question to a cloud, would land on this socket."""
    with socket.create_server(("127.0.0.1", 0)) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        yield
        assert not select.select([proxy], [], [], 0)[0], "Ray made a web request"


@pytest.fixture(scope="module")
def cluster():
    """The flags and the environment with which to join a Ray that is already running."""
    env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "dummy", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield ["--ray", address], env


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/a.jsonl").write_bytes(lines(TEXTS))


@contextmanager
def packing(*arguments, **options):
    arguments = [*COMMAND, "pack", "in", *FLAGS, "--out-dir", "out", *arguments]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def by_hand(folder, shard, shards, **options):
    return stream.pack_to_folder_sync("in", folder, shard=(shard, shards), **OPTIONS | options)


def manifest(shard, shards):
    with suppress(FileNotFoundError):
        return json.loads(Path(f"out/manifest-{shard:05d}-of-{shards:05d}.json").read_text())


def holder(process, name):
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if any(file.path == os.path.abspath(name) for file in child.open_files()):
                return child


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_killed_worker_resumes_and_the_rows_are_those_of_shards_run_by_hand():
    Path("in/notes.txt").write_text("words")
    Path("in/a.jsonl").write_bytes(lines(TEXTS[:10]) + b"{bad\n{bad\n" + lines(TEXTS[10:]) * 5)
    flags = ["--part-bins", "20", "--on-error", "skip", "--rejects", "bad.jsonl", "--stats", "stats.json"]
    with packing(*flags, "--exclude", "*.txt", "--ray", "--ray-shards", "2") as process:
        worker = wait_for(lambda: process.poll() is not None or holder(process, "bad-00000-of-00002.jsonl"))
        assert process.poll() is None, process.stderr.read()
        family = psutil.Process(process.pid).children(recursive=True)
        wait_for(lambda: (manifest(0, 2) or {}).get("parts"))
        worker.kill()
        assert not manifest(0, 2)["complete"]
        first_part = os.stat("out/part-00000-of-00002-00000.jsonl.zst")
        for member in family:
            with suppress(psutil.Error):
                listening = [each.laddr.ip for each in member.net_connections() if each.status == psutil.CONN_LISTEN]
                assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stdout) == (0, ""), stderr
    assert not list(filter(is_alive, family))
    assert os.stat("out/part-00000-of-00002-00000.jsonl.zst").st_mtime_ns == first_part.st_mtime_ns
    shown = [line for line in stderr.splitlines() if line and "tokens/s" not in line]
    assert [line.split()[0] for line in shown[1:6]] == ["records", "tokens", "ends", "bins", "time"], stderr
    assert "shard 0 lost its worker" in shown[0]
    options = {"part_bins": 20, "on_error": "skip", "exclude": "*.txt"}
    total = Stats.total([by_hand("hand", shard, 2, rejects=f"hand{shard}", **options) for shard in (0, 1)], 256)
    assert json.loads(Path("stats.json").read_text()) == total.to_dict()
    assert rows("out") == rows("hand")
    pieces = [Path(f"hand{shard}").read_text() for shard in (0, 1)]
    assert all(pieces) and Path("bad.jsonl").read_text() == "".join(pieces) and not list(Path().glob("bad-*"))


def test_a_quiet_run_only_warns_of_a_killed_worker_and_its_ray_dies_with_it():
    flags = ["--follow", "--rejects", "bad", "-q", "--ray", "--ray-shards", "1"]
    with packing(*flags, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
        first = wait_for(lambda: holder(process, "bad"))
        first.kill()
        wait_for(lambda: holder(process, "bad") not in (None, first))
        wait_for(lambda: select.select([process.stderr], [], [], 0)[0])
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        # Left to themselves, Ray's agents go on for a minute.
        deadline = time.monotonic() + 15
        wait_for(lambda: not any(map(is_alive, family)) or time.monotonic() > deadline)
        assert not list(filter(is_alive, family))
        warning = "streampack: shard 0 lost its worker, and goes on from its last checkpoint\n"
        assert process.communicate(timeout=60) == ("", warning)


@pytest.mark.skipif(os.cpu_count() < 2, reason="two shards must run at once")
def test_a_signal_checkpoints_every_shard_and_shards_by_hand_go_on(cluster):
    flags, env = cluster
    # Under --follow the run cannot end first. A shard's rejects show when it has read all there is.
    Path("in/a.jsonl").write_bytes(lines(TEXTS) + b"{bad\n" * 2)
    more = ["--follow", "--on-error", "skip", "--rejects", "bad", "--ray-shards", "2"]
    with packing(*more, *flags, env=env) as process:
        wait_for(lambda: sum(path.stat().st_size > 0 for path in Path().glob("bad-*")) == 2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 128 + signal.SIGTERM
    for shard in (0, 1):
        assert manifest(shard, 2)["stats"]["records_packed"] == len(TEXTS) // 2
        by_hand("out", shard, 2, on_error="skip", rejects=f"bad-0000{shard}-of-00002")
    assert sorted(texts_in(stream.BinReader("out"))) == sorted(TEXTS)


def test_ray_goes_on_from_shards_begun_by_hand_with_their_count_and_date(cluster):
    flags, env = cluster
    Path("in/a.jsonl").write_bytes(lines(TEXTS) * 3)
    with pytest.raises(Stopped):
        FolderRun("in", "out", lambda stats: stats.bins, shard=(1, 5), template_date="2020-02-02", **OPTIONS).result()
    done = command("pack", "in", *FLAGS, "--out-dir", "out", "-q", *flags, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert {manifest(shard, 5)["settings"]["template_date"] for shard in range(5)} == {"2020-02-02"}
    for shard in range(5):
        by_hand("hand", shard, 5)
    assert rows("out") == rows("hand")


def test_a_large_job_has_the_same_bytes_as_on_one_machine_and_either_resumes_the_other(cluster):
    flags, env = cluster
    for file in range(3):
        Path(f"in/b{file}.jsonl").write_bytes(lines(texts(6000, f"b{file}")))

    def pack(folder, *more):
        arguments = [*command_with_megabytes_of(1000), "pack", "in", *FLAGS, "--out-dir", folder, "-q", *more]
        return subprocess.run(arguments, env=env, capture_output=True, timeout=300).returncode

    assert pack("whole") == 0 and len(list(Path("whole").glob("manifest-*"))) == 4
    whole = Path("in/b2.jsonl").read_bytes()
    for folder, first, second in (("one", flags, []), ("two", [], flags)):
        Path("in/b2.jsonl").write_bytes(whole[:-3] + b"??\n")
        assert pack(folder, *first) == 1
        Path("in/b2.jsonl").write_bytes(whole)
        assert pack(folder, *second) == 0
        assert files_in(folder, "part-*") == files_in("whole", "part-*")


def test_a_recipe_divides_its_budget_and_gives_the_rows_of_shards_run_by_hand(cluster):
    flags, env = cluster
    others, budget = texts(600, "b"), 200_000
    Path("in/b.jsonl").write_bytes(lines(others))
    recipe = ["--recipe", write_recipe(".", "in", budget), *FLAGS, "-q"]
    done = command("pack", *recipe, "--out-dir", "out", "--stats", "stats.json", "--ray-shards", "3", *flags, env=env)
    assert done.returncode == 0, done.stderr
    shards = [manifest(shard, 3)["stats"] for shard in range(3)]
    for shard, stats in enumerate(shards):
        assert -256 < stats["tokens_out"] - stats["tokens_held_out"] - budget / 3 < 1
        assert command("pack", *recipe, "--out-dir", "hand", "--shard", f"{shard}/3").returncode == 0
    for split in ("train", "validation"):
        assert rows("out", split) == rows("hand", split)

    train, held = (texts_in(stream.BinReader("out", split=split)) for split in ("train", "validation"))
    assert budget - 3 * 256 < sum(len(text) + 1 for text in train) <= budget
    assert len(set(held)) == len(held) and not set(held) & set(train)
    by_source = json.loads(Path("stats.json").read_text())["by_source"]
    for name, allowed, share in (("plain", set(TEXTS), 0.75), ("adapted", set(prepared(others)), 0.25)):
        counts, own = by_source[name], [text for text in train + held if text in allowed]
        assert counts["records_packed"] == len(own)
        assert counts["tokens_out"] == sum(len(text) + 1 for text in own)
        assert counts["records_held_out"] == len(allowed.intersection(held)) > 0
        assert counts["records_read"] == sum(stats["by_source"][name]["records_read"] for stats in shards)
        assert counts["share"] == pytest.approx(share, abs=3 * 256 / budget)
    assert set(train + held) <= {*TEXTS, *prepared(others)}
    assert 1 < by_source["adapted"]["epochs"] < 2


@pytest.mark.parametrize(
    ("content", "more", "status", "cause"),
    [
        (lines(TEXTS[:10]) + b"{bad\n", [], 1, "in/a.jsonl: line 11: "),
        (lines(["x" * 300] * 4), ["--overlong", "drop"], 1, "read 4 records and packed none"),
        (b"", ["--follow", "--ray-shards", "9999"], 2, "all 9999 shards must run at once"),
    ],
    ids=["bad record", "nothing packed", "too few CPUs"],
)
def test_a_failure_is_one_line(cluster, content, more, status, cause):
    flags, env = cluster
    Path("in/a.jsonl").write_bytes(content)
    done = command("pack", "in", *FLAGS, "--out-dir", "out", "-q", "--ray-shards", "2", *more, *flags, env=env)
    assert done.returncode == status and cause in done.stderr and done.stderr.count("\n") == 1, done.stderr


def test_an_address_where_nothing_listens_is_one_line():
    done = command("pack", "in", *FLAGS, "--out-dir", "out", "--ray", f"127.0.0.1:{free_port()}")
    assert done.returncode == 2 and "refused" in done.stderr and done.stderr.count("\n") == 1, done.stderr


def test_progress_counts_a_file_that_shards_share_once():
    readings = [Progress(Stats(bins=1), 900, 300, 900), Progress(Stats(bins=2), 450, 0, 900)]
    stats, *counts = combined(readings, 3, 900, 256)
    assert (stats.bins, counts) == (3, [450, 100, 900])
