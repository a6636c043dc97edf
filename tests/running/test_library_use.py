"""What a program that embeds a run relies on."""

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
