"""What a program that embeds a run relies on."""

import gc
import itertools
import logging

import pytest
from folder_kit import OPTIONS

import stream
from stream.running import progress

pytestmark = pytest.mark.usefixtures("folder_inputs")


def test_the_library_logs_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with caplog.at_level(logging.INFO, "stream"):
        list(stream.pack("in", **OPTIONS))
    assert "24 records" in caplog.messages[-1] and "tokens/s, 100% read, 0:00:00 left" in caplog.messages[-1]


def test_the_tokenizer_is_freed_without_a_collection():
    """A script may make thousands of runs, and Python collects long-lived cycles only rarely."""

    def engines():
        return sum(type(each).__name__.endswith("Engine") and bool(vars(each)) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = engines()
        with stream.pack(({"text": "a"} for _ in itertools.count()), tokenizer="bytes", pack_size=2) as run:
            next(run)
            assert engines() > before
        stream.pack_to_folder_sync("in", "out", **OPTIONS)
        assert engines() == before
    finally:
        gc.enable()
