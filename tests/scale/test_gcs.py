"""gs:// through the real gcsfs, against a few answers of Google's JSON API on loopback."""

import gzip
import re
import threading
from datetime import datetime
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest
from scale_kit import FLAGS, OPTIONS, command, lines, read, texts, texts_in
from server_kit import serving
from support import needs

import stream
from stream.storage import buckets, clients, retry

TEXTS = texts(400)


def described(name, content):
    return {"bucket": "b", "name": name, "size": str(len(content)), "generation": str(hash(content))}


def answer(request):
    store, url, body = request.server, urlsplit(request.path), request.body()
    query = {name: value for name, [value] in parse_qs(url.query).items()}
    name = unquote(url.path.partition("/b/b/o/")[2])
    if status := store.fault(request):
        request.reply(status, {"error": {"code": status, "message": "It says no."}}, {"Retry-After": "0.3"})
    elif query.get("uploadType") == "resumable":
        request.reply(200, {}, {"Location": f"{store.url}/session"})
    elif url.path == "/session":
        request.reply(499)
    elif request.command == "POST":
        parts = re.fullmatch(rb'--\S+\n.*?"name": "(.*?)".*?\n--\S+\n.*?\n\n(.*)\n--\S+--', body, re.DOTALL)
        store.objects[name := parts[1].decode()] = parts[2]
        request.reply(200, described(name, parts[2]))
    elif not name:
        prefix = query.get("prefix", "")
        below = [key for key in store.objects if key.startswith(prefix)]
        deeper = [key for key in below if "delimiter" in query and "/" in key[len(prefix) :]]
        items = [described(key, store.objects[key]) for key in below if key not in deeper]
        request.reply(200, {"items": items, "prefixes": [*{key[: key.index("/", len(prefix)) + 1] for key in deeper}]})
    elif name not in store.objects:
        request.reply(404)
    elif request.command == "DELETE":
        del store.objects[name]
        request.reply(204)
    elif query.get("alt") != "media":
        request.reply(200, described(name, store.objects[name]))
    elif name in store.encoded and "gzip" not in request.headers.get("Accept-Encoding", ""):
        request.reply(200, gzip.decompress(store.objects[name]))  # Google decompresses it, and ignores any range.
    else:
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-")).groups()
        content = store.objects[name][int(first) : int(last) + 1 if last else None]
        request.reply(206, content, {"Content-Encoding": "gzip"} if name in store.encoded else {})


@pytest.fixture
def gcs(monkeypatch):
    """`fault` may give a request a status."""
    # Otherwise gcsfs asks the metadata address where it runs, and asks Google what kind of bucket this is.
    for name, value in {"GCSFS_NO_TELEMETRY": "1", "NO_GCE_CHECK": "true", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    needs("gcsfs")
    monkeypatch.setattr(retry, "_PAUSES", (0.05,) * 3)
    with serving(answer) as server:
        server.objects, server.encoded, server.fault = {"in/a.jsonl": lines(TEXTS)}, set(), lambda request: None
        for name, value in (options := {"token": "anon", "endpoint_url": server.url}).items():
            monkeypatch.setenv(f"FSSPEC_GS_{name.upper()}", value)
        monkeypatch.setitem(fsspec.config.conf, "gs", options)
        yield server


def test_an_object_stored_with_gzip_encoding_is_read_in_ranges(gcs, monkeypatch):
    monkeypatch.setattr(buckets, "BLOCK_BYTES", 4000)
    gcs.objects["in/b"], gcs.encoded = gzip.compress(lines(texts(400, "b"))), {"in/b"}
    assert read("gs://b/in") == TEXTS + texts(400, "b")


@pytest.mark.parametrize(("status", "cause"), [(401, "401"), (403, "Forbidden"), (400, "It says no")])
def test_a_refused_download_is_one_line_at_once(gcs, status, cause):
    gcs.fault = lambda request: "alt=media" in request.path and status
    done = command("pack", "gs://b/in/a.jsonl", *FLAGS)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1, done.stderr
    assert sum("alt=media" in request for request in gcs.requests) == 1


@pytest.mark.parametrize("pattern", ["crawl/*/*.jsonl", "crawl/*", "crawl"])
def test_a_listing_is_whole_or_fails(gcs, pattern):
    names = [f"crawl/{year}/{name}.jsonl" for year in (2023, 2024) for name in "ab"]
    gcs.objects = {name: lines([name]) for name in names}

    def lists_all(request):
        return "prefix=crawl" in request.path and "delimiter=/" not in unquote(request.path)

    statuses = [503]
    gcs.fault = lambda request: lists_all(request) and statuses and statuses.pop()
    assert read(f"gs://b/{pattern}") == names and not statuses
    gcs.fault = lambda request: lists_all(request) and 403
    with pytest.raises(stream.DataError, match="cannot list it: Forbidden"):
        read(f"gs://b/{pattern}")


@pytest.mark.parametrize("is_configured", [False, True])
def test_a_read_that_stalls_is_sent_again(gcs, monkeypatch, is_configured):
    monkeypatch.setattr(clients, "_SILENT_SECONDS", 3600 if is_configured else 0.5)
    if is_configured:
        fsspec.config.conf["gs"]["requests_timeout"] = 0.5
    was_given_up = threading.Event()

    def stall(request):
        if "alt=media" in request.path and not gcs.has_stalled.is_set():
            gcs.has_stalled.set()
            request.connection.settimeout(30)
            request.rfile.read()  # It ends when the client hangs up.
            was_given_up.set()

    gcs.fault = stall
    assert read("gs://b/in") == TEXTS and was_given_up.wait(30)


def test_a_token_that_expires_is_renewed_and_one_that_is_never_taken_is_an_error(gcs):
    from google.auth.credentials import Credentials

    class Renewable(Credentials):
        def refresh(self, request):
            self.token, self.expiry = "second" if self.token else "first", None

    def expire(request):
        if "alt=media" in request.path and request.headers["Authorization"] == "Bearer first":
            credentials.expiry = datetime(2001, 1, 1)
            return 401

    credentials = fsspec.config.conf["gs"]["token"] = Renewable()
    gcs.fault = expire
    assert read("gs://b/in") == TEXTS and credentials.token == "second"
    gcs.fault = lambda request: 401
    with pytest.raises(stream.DataError, match=r"401.* 4 times in a row"):
        read("gs://b/in")


def test_a_folder_is_written_to_a_busy_store_that_names_its_pause(gcs, caplog):
    caplog.set_level("INFO", "stream")
    statuses = [503, None, None, 429]
    gcs.fault = lambda request: request.command == "POST" and statuses and statuses.pop()
    stream.pack_to_folder_sync("gs://b/in", "gs://b/out", **OPTIONS)
    assert caplog.text.count("trying again in 0.3 s") == 2
    assert sorted(texts_in(stream.BinReader("gs://b/out"))) == sorted(TEXTS)


def test_one_file_is_checked_first_and_then_uploaded(gcs, tmp_path):
    (tmp_path / "bad.jsonl").write_text("{bad\n")
    stream.pack_to_file_sync("gs://b/in", "gs://b/bins.jsonl", **OPTIONS)
    assert sorted(texts_in(stream.BinReader("gs://b/bins.jsonl"))) == sorted(TEXTS)
    assert sorted(gcs.objects) == ["bins.jsonl", "in/a.jsonl"]
    gcs.fault = lambda request: 403
    with pytest.raises(stream.DataError, match="cannot write it: Forbidden"):
        stream.pack_to_file_sync(tmp_path / "bad.jsonl", "gs://b/bins.jsonl", **OPTIONS)
