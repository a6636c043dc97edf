"""What several test files share."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import stream

EOS = 256
COMMAND = [sys.executable, "-P", "-m", "stream"]


def needs(*names):
    """Skips without these modules or programs. Under scripts/test, only those that it leaves out may be missing."""
    may_lack = os.environ.get("STREAMPACK_MAY_LACK")
    for name in names:
        if not (importlib.util.find_spec(name) or shutil.which(name)):
            if may_lack is not None and name not in may_lack.split():
                pytest.fail(f"{name} is not installed", pytrace=False)
            pytest.skip(f"{name} is not installed", allow_module_level=True)


def imported(name):
    needs(name.partition(".")[0])
    return importlib.import_module(name)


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


def files_in(folder, pattern="**/*"):
    """The bytes of each, by its name within the folder."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).glob(pattern) if path.is_file()}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_alive(process):
    """A process shows as a zombie once its first thread has ended, while the others still hold its locks."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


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
