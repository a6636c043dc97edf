"""HTTP inputs, against a server on loopback that drops connections."""

import gzip
import re
import signal
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, repeat

import pytest
from scale_kit import FLAGS, OPTIONS, command, free_port, lines, parquet, read, texts, texts_in
from support import needs, own_threads, started, wait_until

import stream
from stream.storage import buckets, retry

needs("aiohttp")

TEXTS = texts(3000)
BODY = lines(TEXTS)
# Cut here, the body is still good JSONL, so only its length can show the loss.
LINE_END = len(lines(TEXTS[:1000]))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        site, body = self.server, self.server.body
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        is_listing = not site.is_listed
        site.requests.append((self.path, int(first)))
        fault = next(site.listing_faults if is_listing else site.faults, None)
        self.close_connection = True
        if isinstance(fault, str) or site.status:
            status, _, wait = (fault or str(site.status)).partition(" ")
            self.send_response_only(int(status))
            self.send_header("Date", "Mon, 01 Jan 2001 00:00:00 GMT")
            self.send_header("Retry-After", wait)
            self.send_header("Connection", "close")
            self.end_headers()
            return
        site.is_listed = True
        if isinstance(fault, bytes):
            site.body, body, fault = fault, fault, None
        mirror = len(site.requests) % site.mirrors
        headers = {"ETag": f'"{mirror}-{zlib.crc32(body)}"'} if site.has_etag else {}
        status = 200
        if site.has_ranges:
            size, body = len(body), body[int(first) : int(last) + 1 if last else None]
            status, span = (206, f"{first}-{int(first) + len(body) - 1}") if body else (416, "*")
            headers["Content-Range"] = f"bytes {span}/{size}"
        headers |= {"length": {"Content-Length": len(body)}, "chunked": {"Transfer-Encoding": "chunked"}, None: {}}[
            site.framing
        ]
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if isinstance(fault, threading.Event):
            fault.wait(60)
            fault = None
        sent = body[:fault]
        if site.framing == "chunked":
            sent = b"%x\r\n%b\r\n" % (len(sent), sent) + (b"0\r\n\r\n" if fault is None else b"")
        with suppress(ConnectionError):
            self.wfile.write(sent)
            if fault:  # A client may discard what it has not yet taken from a connection that has failed.
                time.sleep(0.2)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    """Each request after the first meets the next of `faults`: a cut, a status, a new body, or an event to await."""
    monkeypatch.setattr(retry, "_PAUSES", (0.05,) * 3)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/data"
        server.body, server.faults, server.requests, server.status = BODY, iter(()), [], None
        server.has_ranges, server.has_etag, server.framing = True, True, "length"
        server.mirrors, server.is_listed, server.listing_faults = 1, False, iter(())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("framing", ["length", None])
def test_a_drop_is_resumed_from_its_offset(site, framing):
    site.framing, site.faults = framing, iter([LINE_END, "503", 7])
    assert read(site.url) == TEXTS
    offsets = [offset for _, offset in site.requests]
    assert offsets == sorted(offsets) and len(offsets) == 5 and offsets[-1] > 0


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_without_ranges_what_was_read_is_passed_over(site, framing):
    site.has_ranges, site.framing, site.faults = False, framing, iter([LINE_END, 100, LINE_END + 50])
    assert read(site.url) == TEXTS
    assert len(site.requests) == 5


def test_drops_between_which_there_is_progress_are_not_counted_together(site):
    site.body = gzip.compress(BODY)
    site.faults = iter([len(site.body) // 8] * 6)
    assert read(site.url) == TEXTS


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_endless_drops_are_an_error(site, framing):
    site.has_ranges, site.framing, site.faults = False, framing, iter([LINE_END] * 20)
    with pytest.raises(stream.DataError, match="4 times in a row"):
        read(site.url)


@pytest.mark.parametrize("has_etag", [True, False])
@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("new", [BODY.replace(b"a2", b"b2"), BODY + BODY], ids=["same size", "longer"])
def test_a_file_replaced_between_attempts_is_an_error(site, has_etag, has_ranges, new):
    site.has_etag, site.has_ranges, site.faults = has_etag, has_ranges, iter([LINE_END, new])
    with pytest.raises(stream.DataError, match="replaced while being read"):
        read(site.url)


def test_a_file_that_changes_only_beyond_what_was_read_gives_the_new_version_whole(site):
    new = [*TEXTS[:2000], *(text.upper() for text in TEXTS[2000:])]
    site.faults = iter([LINE_END, lines(new)])
    assert read(site.url) == new


@pytest.mark.parametrize(("mirrors", "has_etag"), [(2, True), (1000, True), (1, False)])
def test_a_drop_is_resumed_where_no_etag_vouches_for_the_rest(site, mirrors, has_etag):
    site.mirrors, site.has_etag, site.faults = mirrors, has_etag, iter([LINE_END, 100, 100, 2 * LINE_END])
    assert read(site.url) == TEXTS


@pytest.mark.parametrize("is_replaced", [False, True])
def test_ranges_from_several_mirrors_are_checked_against_one_copy(site, monkeypatch, is_replaced):
    def after_the_footer():
        yield from [None] * 7
        site.mirrors = 1000
        if is_replaced:
            site.body = site.body.replace(b"parquet-cpp", b"PARQUET-CPP")

    needs("pyarrow")
    monkeypatch.setattr(buckets, "BLOCK_BYTES", 80_000)
    site.body, site.faults = parquet(TEXTS), after_the_footer()
    if is_replaced:
        with pytest.raises(stream.DataError, match="replaced while being read"):
            read(site.url)
    else:
        assert read(site.url) == TEXTS
    # The first range from another mirror was followed by the whole file, and by nothing more.
    assert len(site.requests) == 10 and site.requests[-1] == ("/data", 0)


def test_parquet_is_read_from_mirrors(site):
    needs("pyarrow")
    site.body, site.mirrors = parquet(TEXTS), 1000
    assert read(site.url) == TEXTS


@pytest.mark.parametrize(
    ("retry_after", "pause"),
    [
        ("0.4", "0.4"),
        ("Mon, 01 Jan 2001 00:00:01 GMT", "1"),
        ("86400", "1.1"),
        ("Sun, 31 Dec 2000 00:00:00 GMT", "0.05"),
        ("soon", "0.05"),
    ],
)
def test_retry_after_is_obeyed_up_to_a_limit(site, monkeypatch, caplog, retry_after, pause):
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 1.1)
    caplog.set_level("INFO", "stream")
    site.faults, began = iter([f"429 {retry_after}"]), time.monotonic()
    assert read(site.url) == TEXTS
    assert f"trying again in {pause} s" in caplog.text and time.monotonic() - began >= float(pause)


def test_a_busy_server_gets_every_retry_when_it_is_listed(site):
    site.listing_faults = iter(["429"] * 3)
    assert read(site.url) == TEXTS


def test_a_signal_cuts_a_pause_short(site, tmp_path):
    inputs = [site.url, site.url + "2"]
    site.faults = chain([None], repeat("429 200"))  # The second input is listed too.
    with started("pack", *inputs, *FLAGS, "--out-dir", tmp_path) as process:
        assert b"trying again in 200 s" in process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM


def test_a_body_that_only_a_close_would_end_is_refused(site):
    site.has_ranges, site.framing = False, None
    with pytest.raises(stream.DataError, match="gives no length"):
        read(site.url)


def test_an_empty_file_has_no_records(site):
    site.body = b""
    assert read(site.url) == []


@pytest.mark.parametrize("has_ranges", [True, False])
def test_parquet_is_recognised_after_a_wait_and_read_through_a_drop(site, has_ranges):
    needs("pyarrow")
    site.body, site.has_ranges, site.faults = parquet(TEXTS), has_ranges, iter(["503", None, 1000])
    assert read(site.url) == TEXTS


def test_a_lost_connection_is_not_called_damage_to_a_parquet_file(site):
    needs("pyarrow")
    site.body, site.faults = parquet(TEXTS), iter([None, *["503"] * 20])
    with pytest.raises(stream.DataError, match="503") as caught:
        read(site.url)
    assert "corrupt" not in str(caught.value)


def test_a_signal_ends_the_command_while_the_server_is_silent(site):
    speak = threading.Event()
    site.faults = iter([speak])
    with started("pack", site.url, *FLAGS) as process:
        wait_until(lambda: len(site.requests) == 2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(50) == 128 + signal.SIGTERM
    speak.set()


def test_a_download_that_is_left_early_ends_its_thread(site):
    site.body = BODY * 300
    with stream.pack(site.url, **OPTIONS) as bins:
        next(bins)
        assert "streampack-fetch" in own_threads()
    wait_until(lambda: "streampack-fetch" not in own_threads())


def test_a_signature_is_sent_as_given_and_shown_nowhere(site, tmp_path):
    query = "?sig=SECRET%2Fa%3D&x=[*]"
    url = site.url.replace("//", "//me:SECRET@") + query
    site.faults = iter([LINE_END])
    done = command("pack", url, *FLAGS, "--sources", "--out-dir", tmp_path)
    assert done.returncode == 0 and "trying again" in done.stderr, done.stderr
    assert {path for path, _ in site.requests} == {"/data" + query}
    assert sorted(texts_in(stream.BinReader(tmp_path))) == sorted(TEXTS)
    assert next(iter(stream.BinReader(tmp_path))).sources[0].file == site.url
    assert "SECRET" not in done.stderr + (tmp_path / "manifest.json").read_text()
    # Signatures expire, so a rerun may bring another.
    assert "already finished" in command("pack", site.url + "?sig=2", *FLAGS, "--sources", "--out-dir", tmp_path).stderr


def test_failures_name_the_url_without_its_query(site):
    site.status = 403
    failures = [
        (site.url, {}, "403"),
        (site.url, {"follow": True}, "local files"),
        (f"http://127.0.0.1:{free_port()}/data", {}, "cannot list it"),
        ("http://127.0.0.1:port/data", {}, "cannot list it"),
    ]
    for url, options, cause in failures:
        with pytest.raises(stream.StreamError, match=cause) as caught:
            read(url + "?sig=SECRET", **options)
        assert "SECRET" not in str(caught.value)
    assert len(site.requests) == 1


def test_a_packed_npy_is_an_input(site, tmp_path):
    stream.pack_to_file_sync([{"text": text} for text in TEXTS[:50]], tmp_path / "a.npy", **OPTIONS)
    site.body = (tmp_path / "a.npy").read_bytes()
    assert sorted(read(f"{site.url}.npy")) == sorted(TEXTS[:50])
    with pytest.raises(stream.DataError, match=r"data\.npy: .*download it first"):
        read(f"{site.url}.npy?version=2")
