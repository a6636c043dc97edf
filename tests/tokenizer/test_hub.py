"""Tokenizers from the hub, against a small one on loopback."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from server_kit import serving
from support import jsonl, run, started

from stream.tokenizer.model_files import find_model_files

OLD, NEW = "a" * 40, "b" * 40
CHAT = jsonl([{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}])
ADVICE = "Access to model org/model is restricted. Please log in."


def model(mark):
    """The template puts `mark` before each turn, so the output shows which commit was used."""
    return {
        "tokenizer.json": find_model_files("bytes").definition,
        "tokenizer_config.json": b'{"eos_token": "<|endoftext|>"}',
        "config.json": b"{}",
        "generation_config.json": b'{"temperature": 1}',
        "chat_template.jinja": b"{%% for m in messages %%}%b{{ m.content }}<|endoftext|>{%% endfor %%}" % mark,
        "model.safetensors": b"weights",
    }


COMMITS = {OLD: model(b"O"), NEW: model(b"N")}


def answer(request):
    hub, path = request.server, unquote(urlsplit(request.path).path)
    if hub.meddle(request):
        return
    file = re.fullmatch(r"/(?:datasets/)?org/model/resolve/([^/]+)/(.+)", path)
    api = re.fullmatch(r"/api/(?:models|datasets)/org/model(?:/(revision|tree)/(.+))?", path)
    if not (file or api):
        return request.reply(404, headers={"X-Error-Code": "RepoNotFound"})
    revision = file[1] if file else api[2] or "main"
    if (commit := hub.refs.get(revision, revision)) not in COMMITS:
        return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
    files = COMMITS[commit]
    tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    if file:
        request.reply(200, files[file[2]], {"X-Repo-Commit": commit, "ETag": f'"{tags[file[2]]}"'})
    elif api[1] == "tree":
        request.reply(200, [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files])
    else:
        request.reply(200, {"id": "org/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`meddle` sees each request first, and says whether it has dealt with it."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    with serving(answer) as server:
        server.refs, server.meddle = {"main": OLD, "v2": NEW, "refs/pr/1": NEW}, lambda request: False
        server.cache = tmp_path / "home/hub/models--org--model"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def arguments(name="org/model"):
    return "pack", "-q", "--pack-size", 64, "--tokenizer", name


def mark(name="org/model"):
    done = run(*arguments(name), input=CHAT)
    assert done.returncode == 0, done.stderr
    return chr(json.loads(done.stdout)["input_ids"][0])


def error(*arguments):
    done = run(*arguments, input=CHAT)
    assert done.returncode and done.stderr.count(b"\n") == 1, done.stderr
    return done.stderr.decode()


def cache_by_other_means(*names):
    """As transformers does, or any client that keeps no listing."""
    code = f"from huggingface_hub import hf_hub_download as get\nfor name in {names}: get('org/model', name)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def go_down(hub):
    hub.meddle = lambda request: True


def refuse_files(status):
    headers = {"X-Error-Message": ADVICE} | ({"X-Error-Code": "GatedRepo"} if status == 401 else {})
    return lambda request: "/resolve/" in request.path and not request.reply(status, headers=headers)


def test_a_cached_model_stays_as_it_is_and_asks_nothing(hub):
    assert mark() == "O"
    assert not any("safetensors" in request for request in hub.requests)
    hub.refs["main"] = NEW
    hub.requests.clear()
    assert mark() == "O"
    shutil.rmtree(hub.cache / "trees", ignore_errors=True)  # Older clients keep none.
    assert mark() == "O" and not hub.requests


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1", NEW])
def test_a_revision_is_pinned(hub, revision):
    assert (mark(f"org/model@{revision}"), mark()) == ("N", "O")
    hub.requests.clear()
    assert mark(f"org/model@{revision}") == "N" and not hub.requests


def test_a_wrong_revision_is_named(hub):
    assert "Revision Not Found" in error(*arguments("org/model@v3"))
    assert "must follow the @" in error(*arguments("org/model@"))


def test_a_killed_download_is_not_used_and_heals(hub, monkeypatch):
    hub.meddle = lambda request: request.path.endswith("generation_config.json") and not request.stall()
    with started(*arguments()):
        assert hub.has_stalled.wait(60)
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert "offline" in error(*arguments()).lower()
    hub.meddle = lambda request: False
    assert mark() == "O" and (hub.cache / "snapshots" / OLD / "generation_config.json").exists()


def test_a_second_run_does_not_take_a_download_under_way_for_whole(hub):
    def stall_once(request):
        return request.path.endswith(".jinja") and not hub.has_stalled.is_set() and not request.stall()

    hub.meddle = stall_once
    with started(*arguments()) as first:
        assert hub.has_stalled.wait(60)
        assert mark() == "O"
        first.send_signal(signal.SIGTERM)
        assert first.wait(30) == 128 + signal.SIGTERM


def test_a_partial_cache_of_another_program_is_completed_from_its_own_commit(hub):
    cache_by_other_means("tokenizer.json", "tokenizer_config.json", "config.json")
    hub.refs["main"], hub.meddle = NEW, refuse_files(401)
    assert "the cached copy lacks chat_template.jinja" in error(*arguments())
    hub.meddle = lambda request: False
    assert mark() == "O"


def test_a_whole_cache_of_another_program_works_without_the_hub(hub, monkeypatch):
    cache_by_other_means("tokenizer.json", "tokenizer_config.json", "config.json", "chat_template.jinja")
    go_down(hub)
    assert mark() == "O"
    hub.meddle = refuse_files(401)
    assert mark() == "O"
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert mark() == "O" and not hub.requests


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_keeps_the_advice_of_the_hub(hub, status):
    hub.meddle = refuse_files(status)
    assert ADVICE in error(*arguments())
    assert sum("/resolve/" in request and "chat_template" in request for request in hub.requests) <= 1


def test_a_gated_data_set_is_refused_at_once(hub):
    hub.meddle = refuse_files(401)
    # Without --quiet, a retry would add a line.
    message = error("pack", "hf://datasets/org/model/config.json", "--tokenizer", "bytes", "--pack-size", 8)
    assert "gated" in message and ADVICE in message


def test_a_busy_hub_is_asked_again(hub):
    statuses = [429]
    hub.meddle = lambda request: "/api/models" in request.path and statuses and not request.reply(statuses.pop())
    assert mark() == "O" and not statuses
