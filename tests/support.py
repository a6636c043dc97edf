"""What several test files share."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import stream

EOS = 256
COMMAND = [sys.executable, "-P", "-m", "stream"]


def run(*arguments, input=b"", **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], input=input, capture_output=True, timeout=120, **options)


@contextmanager
def started(*arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | options) as process:
        # A test that would hang fails instead.
        watchdog = threading.Timer(90, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def of_lengths(*lengths):
    """Records whose tokens all equal the record's number, counting from 1."""
    return [{"input_ids": [number] * length} for number, length in enumerate(lengths, 1)]


def sequences(bins):
    """Every sequence without its padding, in output order."""
    return [
        packed.input_ids[start : start + length].tolist()
        for packed in bins
        for start, length in zip(packed.cu_seqlens, packed.real_lengths, strict=False)
    ]


def rows(bins):
    return [(packed.input_ids.tolist(), packed.seq_lengths.tolist(), packed.labels.tolist()) for packed in bins]


def texts_of(source, **options):
    """The texts that `source` holds, in order, by way of the whole pipeline."""
    bins = stream.pack(source, **{"tokenizer": "bytes", "pack_size": 1 << 22, "strategy": "sequential"} | options)
    return [bytes(ids[:-1]).decode() for ids in sequences(bins)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def own_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("streampack")]


def is_open(path):
    target = os.stat(path)
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            if os.path.samestat(os.fstat(descriptor), target):
                return True
        except OSError:
            pass
    return False
