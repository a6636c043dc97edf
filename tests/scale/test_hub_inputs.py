"""hf:// through the real huggingface_hub, against a few answers of the hub's API on loopback."""

import hashlib
import re
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest
from huggingface_hub import constants
from scale_kit import OPTIONS, lines, read, rows, texts
from server_kit import serving
from support import own_threads, wait_until

import stream
from stream.storage import clients, retry

REPOSITORY = "hf://datasets/org/set"
NAMES = [f"data/{year}/{name}.jsonl" for year in (2023, 2024) for name in "abc"]
PAGE_ENTRIES = 2


def tag(content):
    return hashlib.sha1(content).hexdigest()


def tree(files, folder, is_recursive):
    below = [name for name in files if name.startswith(folder)]
    folders = {name[: slash.start()] for name in below for slash in re.finditer("/", name)}
    entries = [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders) if name.startswith(folder)]
    entries += [{"type": "file", "path": name, "size": len(files[name]), "oid": tag(files[name])} for name in below]
    return [entry for entry in entries if is_recursive or "/" not in entry["path"][len(folder) :]]


def answer(request):
    hub, url = request.server, urlsplit(request.path)
    path, query = unquote(url.path), {name: value for name, [value] in parse_qs(url.query).items()}
    listed = re.fullmatch(r"/api/datasets/org/set/tree/main/?(.*)", path)
    name = path.removeprefix("/datasets/org/set/resolve/main/")
    if hub.meddle(request):
        return
    if not hub.files:
        request.reply(404, headers={"X-Error-Code": "RepoNotFound"})
    elif path.removesuffix("/revision/main") == "/api/datasets/org/set":
        request.reply(200, {"id": "org/set"})
    elif listed and (entries := tree(hub.files, f"{listed[1]}/".lstrip("/"), query["recursive"].lower() == "true")):
        end = int(query.get("cursor", 0)) + PAGE_ENTRIES
        link = f'<{hub.url}{url.path}?recursive={query["recursive"]}&cursor={end}>; rel="next"'
        request.reply(200, entries[end - PAGE_ENTRIES : end], {"Link": link} if end < len(entries) else {})
    elif name in hub.files:
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-")).groups()
        content = hub.files[name][int(first) : int(last) + 1 if last else None]
        request.reply(200, content, {"X-Repo-Commit": "a" * 40, "ETag": f'"{tag(hub.files[name])}"'})
    else:
        request.reply(404, headers={"X-Error-Code": "EntryNotFound"})


@pytest.fixture
def hub(monkeypatch):
    """`meddle` sees each request first, and says whether it has dealt with it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The client read its variables when it was imported. With telemetry it would ask the real hub for a list.
    for name, value in {"DISABLE_TELEMETRY": True, "DISABLE_IMPLICIT_TOKEN": True, "OFFLINE": False}.items():
        monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
    monkeypatch.setattr(retry, "_PAUSES", (0.01,) * 3)
    with serving(answer) as server:
        server.files, server.meddle = {name: lines([name]) for name in NAMES}, lambda request: False
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url})
        yield server
    fsspec.get_filesystem_class("hf").clear_instance_cache()


@pytest.mark.parametrize("pattern", ["data/*/*.jsonl", "data/*", "**/*.jsonl", "data", ""])
def test_a_listing_is_whole_whichever_page_fails(hub, pattern):
    failed = set()

    def meddle(request):
        # Newer clients try again by themselves after a 500. Every one leaves a 507 to us.
        if "cursor=" in request.path and request.path not in failed and len(failed) < 3:
            failed.add(request.path)
            return not request.reply(507)

    hub.meddle = meddle
    assert read(f"{REPOSITORY}/{pattern}") == NAMES and failed


def test_a_listing_fails_with_a_page_that_never_comes(hub):
    hub.meddle = lambda request: "cursor=" in request.path and not request.reply(507)
    with pytest.raises(stream.DataError, match=r"cannot list it: .*507.* 4 times in a row"):
        read(f"{REPOSITORY}/data/2023/*.jsonl")


def test_a_listing_begins_again_when_the_hub_is_silent(hub, monkeypatch, caplog):
    def meddle(request):
        if "cursor=" in request.path and not was_silent.is_set():
            was_silent.set()
            has_ended.wait(60)

    caplog.set_level("INFO", "stream")
    monkeypatch.setattr(clients, "_SILENT_SECONDS", 2)
    was_silent, has_ended, hub.meddle = threading.Event(), threading.Event(), meddle
    try:
        assert read(f"{REPOSITORY}/data/*/*.jsonl") == NAMES
    finally:
        has_ended.set()
        wait_until(lambda: "streampack-ask" not in own_threads())
    assert "the hub gave no answer" in caplog.text


def test_a_later_run_sees_the_repository_as_it_is_then(hub):
    files, hub.files = hub.files, {}
    with pytest.raises(stream.DataError, match="not found"):
        read(f"{REPOSITORY}/data")
    hub.files = files
    assert read(f"{REPOSITORY}/data") == NAMES
    hub.files |= {NAMES[0]: lines([NAMES[0], "grown"]), "data/2024/d.jsonl": lines(["new"])}
    assert read(f"{REPOSITORY}/data") == [NAMES[0], "grown", *NAMES[1:], "new"]


def test_packed_data_is_read_as_it_is_now_with_no_listing_for_each_file(hub, tmp_path):
    for count in (20, 200):
        folder = tmp_path / str(count)
        stream.pack_to_folder_sync([{"text": text} for text in texts(count)], folder, part_bins=30, **OPTIONS)
        hub.files = {f"packed/{path.name}": path.read_bytes() for path in folder.iterdir() if path.is_file()}
        expected, data = rows(folder), stream.BinDataset(f"{REPOSITORY}/packed")
        assert rows(f"{REPOSITORY}/packed") == expected
        hub.requests.clear()
        assert [(each.input_ids.tolist(), each.seq_lengths.tolist()) for each in data] == expected
        assert not any("/tree/" in request for request in hub.requests)


@pytest.mark.parametrize(
    ("status", "quotas", "seconds"),
    [
        (429, '"resolvers";r=0;t=1', 1),
        (429, '"api";r=7;t=200, "resolvers"; t=1; r=0', 1),
        (503, '"api";r=7;t=200', 0.01),
    ],
)
def test_a_quota_that_is_used_up_is_waited_for(hub, caplog, status, quotas, seconds):
    caplog.set_level("INFO", "stream")
    statuses = [status]
    hub.meddle = lambda request: statuses and not request.reply(statuses.pop(), headers={"RateLimit": quotas})
    assert read(f"{REPOSITORY}/{NAMES[0]}") == NAMES[:1]
    assert f"trying again in {seconds} s" in caplog.text


def test_a_token_in_the_configuration_of_fsspec_goes_with_every_request(hub):
    fsspec.config.conf["hf"]["token"] = "dummy"
    hub.meddle = lambda request: request.headers["Authorization"] != "Bearer dummy" and not request.reply(401)
    assert read(f"{REPOSITORY}/data") == NAMES
