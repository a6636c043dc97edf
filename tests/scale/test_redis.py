"""A real Redis stream, whose consumer deletes what is acknowledged and is killed at random."""

import ast
import asyncio
import random
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from scale_kit import command, free_port, lines, texts_in, wait_for
from support import imported, needs

import stream

redis = imported("redis")
needs("redis-server")

KILLS = 12
CONSUMER = """
import os, signal, sys
import redis
import stream

port, folder, fatal_step, fatal_count = sys.argv[1:]
client, commits = redis.Redis("127.0.0.1", int(port)), 0


def messages(cursor):
    while True:
        has_ended = client.exists("ended")
        found = client.xread({"feed": cursor or b"0"}, count=50, block=20)
        for cursor, fields in found[0][1] if found else ():
            yield cursor, fields[b"json"]
        if has_ended and not found:
            return


def die_at(step):
    if (step, commits) == (fatal_step, int(fatal_count)):
        os.kill(os.getpid(), signal.SIGKILL)


def acknowledge(cursor):
    global commits
    commits += 1
    die_at("committed")
    client.xtrim("feed", minid=cursor, approximate=False)
    client.xdel("feed", cursor)
    client.incr("acknowledgements")
    die_at("acknowledged")


options = {"tokenizer": "bytes", "pack_size": 256, "open_bins": 8, "shuffle": 4, "part_bins": 16, "max_wait": 0.2}
stream.pack_to_folder_sync(messages, folder, on_commit=acknowledge, **options)
"""


@pytest.fixture
def port(tmp_path):
    port = free_port()
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]

    def answers():
        assert server.poll() is None, "redis-server has ended"
        with suppress(redis.ConnectionError), redis.Redis("127.0.0.1", port) as client:
            return client.ping()

    with subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(answers)
            yield port
        finally:
            server.kill()


@pytest.mark.parametrize("protocol", [2, 3])
def test_the_example_in_the_docs_packs_and_acknowledges(port, tmp_path, monkeypatch, protocol):
    page = (Path(__file__).parents[2] / "docs/feeds.md").read_text()
    [example] = [block for block in re.findall(r"(?s)```python\n(.*?)```", page) if "redis" in block]
    example = example.replace('"./model"', '"bytes"').replace("max_wait=60", "max_wait=0")
    code = compile(example, "feeds.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    monkeypatch.chdir(tmp_path)

    async def until_acknowledged(*texts):
        async with imported("redis.asyncio").Redis(host="127.0.0.1", port=port, protocol=protocol) as client:
            for text in texts:
                await client.xadd("texts", {"json": lines([text])})
            job = asyncio.create_task(eval(code, {"redis": client, "stream": stream}))
            # Trimming leaves the message at the cursor.
            while not job.done() and await client.xlen("texts") > 1:
                await asyncio.wait([job], timeout=0.01)
            job.cancel()
            with suppress(asyncio.CancelledError):
                await job

    asyncio.run(asyncio.wait_for(until_acknowledged("a", "b"), 60))
    asyncio.run(asyncio.wait_for(until_acknowledged("c"), 60))
    assert sorted(texts_in(stream.BinReader("packed", allow_unfinished=True))) == ["a", "b", "c"]


def produce(client, stop):
    draw, sent = random.Random(1), []
    while not stop.wait(0.01):
        with client.pipeline() as pipeline:
            for _ in range(draw.randrange(20)):
                sent.append(f"{len(sent)} {draw.randbytes(draw.randrange(60)).hex()}")
                pipeline.xadd("feed", {"json": lines(sent[-1:])})
            pipeline.execute()
    client.set("ended", 1)
    return sent


def test_every_message_is_packed_once_though_the_consumer_is_killed_again_and_again(port, tmp_path):
    draw, folder, stop = random.Random(0), tmp_path / "packed", threading.Event()

    def consumer(fatal_step):
        return [sys.executable, "-P", "-c", CONSUMER, str(port), folder, fatal_step, str(draw.randint(2, 4))]

    def kill_once(fatal_step):
        """The consumer kills itself on either side of an acknowledgement, where a timer would seldom fall."""
        before = client.get("acknowledgements")
        with subprocess.Popen(consumer(fatal_step)) as process, ExitStack() as stack:
            stack.callback(process.kill)
            with suppress(subprocess.TimeoutExpired):
                wait_for(lambda: client.get("acknowledgements") != before or process.poll() is not None)
                process.wait(draw.uniform(0, 0.4) if fatal_step == "any" else 90)
        assert process.returncode == -signal.SIGKILL

    with redis.Redis("127.0.0.1", port) as client, ThreadPoolExecutor(1) as pool:
        producer = pool.submit(produce, client, stop)
        try:
            for fatal_step in draw.sample(["any", "any", "committed", "acknowledged"] * (KILLS // 4), KILLS):
                kill_once(fatal_step)
        finally:
            stop.set()
        sent = producer.result()
        assert client.xlen("feed") < len(sent), "a replay from the first message must be impossible"
        subprocess.run(consumer("never"), check=True, timeout=120)
        assert client.xlen("feed") == 0
    assert Counter(texts_in(stream.BinReader(folder))) == Counter(sent)
    assert command("verify", folder).returncode == 0
    print(f"{len(sent)} messages, {KILLS} kills")
