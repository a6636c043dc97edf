"""Each walk-through of the manual, from its raw files to its training step."""

import re

from docs_kit import follow


def test_fine_tuning(tmp_path):
    printed = follow("docs/fine-tuning.md", tmp_path)
    assert 0 < float(re.search(r"validation loss (\S+)", printed)[1]) < 5
    assert "step 1 held [{" in printed


def test_preferences(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    printed = follow("docs/preferences.md", tmp_path)
    # A model that still equals its reference has a loss of log 2.
    assert 0 < float(re.search(r"validation loss (\S+)", printed)[1]) < 0.69


def test_pre_training(tmp_path):
    printed = follow("docs/pre-training.md", tmp_path)
    losses = [float(each) for each in re.findall(r"loss (\S+) on bins", printed)]
    assert "going on at step 3 of" in printed
    assert len(losses) == 3 and losses[2] < losses[0] < 11.5
