"""s3:// inputs and outputs, against moto's server on loopback."""

import asyncio
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from itertools import cycle

import fsspec
import pytest
from scale_kit import (
    FLAGS,
    OPTIONS,
    command,
    free_port,
    lines,
    parquet,
    prepared,
    read,
    rows,
    texts,
    texts_in,
    wait_for,
    write_recipe,
)
from server_kit import serving
from support import imported, needs, started, texts_of, wait_until

import stream
from stream.errors import Stopped
from stream.storage import buckets, remote_store, retry
from stream.storage.remote_store import RemoteStore

s3fs = imported("s3fs")
needs("pyarrow")
needs("moto_server")

TEXTS = texts(400)
FORMATS = {"jsonl": ".jsonl.zst", "parquet": ".parquet", "megatron": ".bin", "nemo": ".npy", "bridge": ".idx.parquet"}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def s3():
    """A client apart from the one under test, so that its writes pass by any cache."""
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]})
        patch.setenv("FSSPEC_S3_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"])
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(["moto_server", "-H", "127.0.0.1", "-p", str(port)], **quiet) as server:
            try:
                wait_for(lambda: server.poll() is not None or is_listening(port))
                assert server.poll() is None, "moto_server did not start"
                yield s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
            finally:
                server.kill()
                s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setattr(retry, "_PAUSES", (0.05,) * 3)
    url = f"s3://b{secrets.token_hex(4)}"
    s3.mkdir(url)
    return url


@pytest.fixture
def source(s3, bucket):
    s3.pipe_file(f"{bucket}/in/a.jsonl", lines(TEXTS))
    return f"{bucket}/in/a.jsonl"


def to_folder(source, folder, **options):
    return stream.pack_to_folder_sync(source, folder, **OPTIONS | {"part_bins": 60} | options)


def refusal_of(folder):
    with pytest.raises(stream.DataError) as caught:
        stream.BinReader(folder)
    return str(caught.value)


def to_file(source, output):
    return stream.pack_to_file_sync(source, output, **OPTIONS)


def test_a_folder_asks_about_doubtful_files_and_splits_and_exclude_leaves_them_out(s3, bucket):
    s3.pipe({f"{bucket}/in/{name}/a.jsonl": lines([name]) for name in ("train", "test")})
    s3.pipe({f"{bucket}/in/{name}.txt": b"words" for name in ("README", "notes")})
    with pytest.raises(stream.DataError, match=r"notes\.txt: this file may be data.*exclude='\*\.txt'"):
        texts_of(f"{bucket}/in")
    for source, exclude in [("in", "*.txt"), ("in/*/*.jsonl", None)]:
        with pytest.raises(stream.DataError, match=r"test/a\.jsonl: .*held-out split.*exclude='test'"):
            texts_of(f"{bucket}/{source}", exclude=exclude)
        assert texts_of(f"{bucket}/{source}", exclude="*.txt,test") == ["train"]


def test_files_folders_and_globs(s3, bucket):
    record = lines(["x"])
    data = ["in/[x].jsonl", "in/b.jsonl", "in/plain", "in/sub/a.jsonl"]
    others = ["in/.hidden.jsonl", "in/.git/a.jsonl", "in/README.md", "in/out/.streampack/run/lock", "in/out/p.jsonl"]
    s3.pipe({f"{bucket}/{name}": record for name in [*data, *others, "input.jsonl"]})
    s3.pipe({f"{bucket}/in/notes": b"words", f"{bucket}/docs/README.md": b""})
    s3.call_s3("put_object", Bucket=bucket[5:], Key="in/sub/")

    def names(pattern):
        [packed] = stream.pack(f"{bucket}/{pattern}", strategy="sequential", **OPTIONS)
        return [each.file.removeprefix(f"{bucket}/") for each in packed.sources]

    assert names("in") == names("in/") == data
    assert names("") == [*data, "input.jsonl"]
    assert names("in/*.jsonl") == data[:2]
    assert names("in/[x].jsonl") == data[:1]
    assert names("in/[os]u*") == data[3:]
    assert names("in/out") == ["in/out/p.jsonl"]
    for pattern, cause in {"none.jsonl": "not found", "none*": "no match", "docs": "no data files"}.items():
        with pytest.raises(stream.DataError, match=cause):
            read(f"{bucket}/{pattern}")


def test_an_object_that_was_replaced_by_one_of_its_size_is_noticed_on_a_rerun(s3, source, tmp_path):
    to_folder(source, tmp_path)
    s3.pipe_file(source, lines(TEXTS).replace(b"a3", b"b3"))
    with pytest.raises(stream.ResumeError, match="input changed"):
        to_folder(source, tmp_path)


def test_inputs_are_read_in_blocks(s3, bucket, source, monkeypatch):
    monkeypatch.setattr(buckets, "BLOCK_BYTES", 16_000)
    s3.pipe({f"{bucket}/in/b.parquet": parquet(texts(600, "b")), f"{bucket}/in/c.jsonl": b""})
    assert read(f"{bucket}/in") == TEXTS + texts(600, "b")


@pytest.fixture
def meddled(monkeypatch):
    """Gives a way to pass each block but the first through a function."""
    changes, real = [], s3fs.S3FileSystem._cat_file

    async def cat_file(self, path, start=None, **options):
        block = await real(self, path, start=start, **options)
        return await asyncio.to_thread(changes[0], block) if start else block

    monkeypatch.setattr(buckets, "BLOCK_BYTES", 16_000)
    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", cat_file)
    s3fs.S3FileSystem.clear_instance_cache()
    yield changes.append
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_short_block_is_fetched_again_and_then_reported(source, meddled):
    cuts = [0, 100]
    meddled(lambda block: block[: cuts.pop()] if cuts else block)
    assert read(source) == TEXTS and not cuts
    cuts += [0] * 10
    with pytest.raises(stream.DataError, match=r"got 0 bytes.* 4 times in a row"):
        read(source)


def test_an_object_replaced_while_it_is_read_is_an_error(s3, source, meddled):
    def replace(block):
        s3.pipe_file(source, lines(TEXTS).replace(b"a3", b"b3"))
        return block

    meddled(replace)
    with pytest.raises(stream.DataError, match="replaced while being read"):
        read(source)


@pytest.mark.parametrize("format", FORMATS)
def test_a_stopped_folder_resumes_to_the_rows_of_a_local_one(s3, bucket, tmp_path, format):
    source, folder, local = tmp_path / "a.jsonl", f"{bucket}/out", tmp_path / "out"
    options = OPTIONS | {"format": format, "open_bins": 8, "part_bins": 60}

    async def stop_after_a_part():
        """A followed file keeps the run from finishing, however late the stop comes."""
        packing = asyncio.create_task(stream.pack_to_folder(source, folder, follow=True, **options))
        await asyncio.to_thread(wait_until, lambda: packing.done() or s3.glob(f"{folder}/part-00000.*"))
        packing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await packing

    source.write_bytes(lines(TEXTS[:200]))
    asyncio.run(stop_after_a_part())
    source.write_bytes(lines(TEXTS))
    assert s3.glob(f"{folder}/.streampack/run/unfinished-*") and s3.glob(f"{folder}/part-00000.*")
    assert "the run is unfinished" in refusal_of(folder)
    s3.pipe_file(f"{folder}/part-00099{FORMATS[format]}", b"uploaded, and never committed")
    assert to_folder(source, folder + "/", **options) == to_folder(source, local, **options)
    assert rows(folder) == rows(local)
    assert command("verify", folder).returncode == 0
    assert [name.rpartition("/")[2] for name in s3.find(f"{folder}/.streampack")] == ["lock"]


def test_a_stopped_recipe_resumes_to_both_splits_of_an_unbroken_one(s3, bucket, tmp_path):
    plain, others, budget = texts(3000), texts(600, "b"), 200_000
    s3.pipe({f"{bucket}/in/a.jsonl": lines([*plain[:700], None, *plain[700:]]), f"{bucket}/in/b.jsonl": lines(others)})
    recipe = stream.load_recipe(write_recipe(tmp_path, f"{bucket}/in", budget))
    folder, local, options = f"{bucket}/out", tmp_path / "out", {"open_bins": 8, "part_bins": 200}
    expected = to_folder(recipe, local, on_error="skip", **options)
    with pytest.raises(stream.DataError, match="line 701"):
        to_folder(recipe, folder, **options)
    assert s3.glob(f"{folder}/part-00000.*") and s3.glob(f"{folder}/validation-00000.*")
    assert "the run is unfinished" in refusal_of(folder)
    s3.pipe_file(f"{folder}/validation-00099.jsonl.zst", b"uploaded, and never committed")
    assert to_folder(recipe, folder, on_error="skip", **options) == expected
    assert command("verify", folder).returncode == 0
    stored = {name.rpartition("/")[2]: s3.cat_file(name) for name in s3.find(folder, maxdepth=1)}
    assert stored == {path.name: path.read_bytes() for path in local.iterdir() if path.is_file()}

    train, held = (texts_in(stream.BinReader(folder, split=split)) for split in ("train", "validation"))
    assert budget - 256 < sum(len(text) + 1 for text in train) <= budget
    assert len(set(held)) == len(held) > 0 and not set(held) & set(train)
    assert set(train + held) - set(plain) == set(prepared(others))


@pytest.mark.parametrize("suffix", FORMATS.values())
def test_one_file_is_uploaded(s3, bucket, source, tmp_path, suffix):
    to_file(source, f"{bucket}/out/bins{suffix}")
    to_file(source, tmp_path / f"bins{suffix}")
    assert rows(f"{bucket}/out/bins{suffix}") == rows(tmp_path / f"bins{suffix}")
    assert [name.rpartition("/")[2] for name in s3.find(f"{bucket}/out")] == sorted(os.listdir(tmp_path))


def test_nemo_splits_share_their_metadata(s3, bucket, source):
    for split in ("training", "validation"):
        to_file(source, f"{bucket}/out/{split}.npy")
    entries = json.loads(s3.cat_file(f"{bucket}/out/256_metadata.jsonl"))
    assert [entry["file"] for entry in entries] == ["training.npy", "validation.npy"]


def test_the_commands_take_shards_in_a_bucket_as_one_folder(s3, bucket, source):
    folder = f"{bucket}/in/out"
    s3.call_s3("put_object", Bucket=bucket[5:], Key="in/out/")
    assert command("pack", f"{bucket}/in", *FLAGS, "--out-dir", folder, "--shard", "0/2").returncode == 0
    assert "missing" in refusal_of(folder)
    to_folder(f"{bucket}/in", folder, shard="1/2", part_bins=None)
    assert sorted(texts_in(stream.BinReader(folder))) == sorted(TEXTS)
    assert "ok: 2 parts" in command("verify", folder).stdout
    assert "400 sequences" in command("inspect", folder).stdout
    first, second = s3.glob(f"{folder}/part-*")
    s3.pipe_file(first, s3.cat_file(first)[:-1])
    s3.rm_file(second)
    checked = command("verify", folder)
    assert checked.returncode == 1 and "checksum" in checked.stderr and "not found" in checked.stderr


def test_of_two_writers_the_older_stops_and_changes_nothing(s3, bucket):
    folder, records, left = f"{bucket}/out", [{"text": text} for text in TEXTS], {}

    def overtaken():
        yield records[0]
        wait_until(lambda: s3.exists(f"{folder}/manifest.json"))  # The older one's first commit is over.
        to_folder(iter(records), folder)
        left.update(s3.cat(s3.find(folder)))
        yield from records[1:]

    with pytest.raises(stream.ResumeError, match="taken over"):
        to_folder(overtaken(), folder)
    assert s3.cat(s3.find(folder)) == left
    assert sorted(texts_in(stream.BinReader(folder))) == sorted(TEXTS)


def test_every_change_checks_the_claim(s3, bucket):
    older = RemoteStore(bucket)
    with older.claim("run") as scratch, RemoteStore(bucket).claim("run"):
        (scratch / "part").touch()
        changes = (older.replace, "a", b""), (older.stage, scratch / "part", "a"), (older.remove, "run/lock")
        for change, *arguments in changes:
            with pytest.raises(stream.ResumeError):
                change(*arguments)
    assert s3.find(bucket) == [f"{bucket[5:]}/run/lock"]


def test_inputs_and_foreign_files_are_not_overwritten(s3, bucket, source):
    with pytest.raises(stream.DataError, match="would be overwritten"):
        to_file(f"{bucket}/in", source)
    for folder in (f"{bucket}/in", source):
        with pytest.raises(stream.ResumeError, match="did not write"):
            to_folder(source, folder)
    assert s3.cat(s3.find(bucket)) == {source[5:]: lines(TEXTS)}
    to_folder(source, f"{bucket}/i")
    with pytest.raises(stream.DataError, match="would be overwritten"):
        to_folder(f"{bucket}/i/part-*", f"{bucket}/i")


def test_a_missing_bucket_is_one_line(bucket, source):
    for write in (to_folder, to_file):
        with pytest.raises(stream.DataError, match="bucket does not exist"):
            write(source, "s3://missing/out.jsonl")


def test_a_bad_bucket_is_refused_while_stdin_is_still_silent(bucket):
    for name, cause in {"missing": "bucket does not exist", "not a name": "Invalid bucket name"}.items():
        with started("pack", *FLAGS, "-q", "-o", f"s3://{name}/out.jsonl") as process:
            assert process.wait(60) == 1
            stderr = process.stderr.read().decode()
        assert cause in stderr and stderr.count("\n") == 1


def test_the_check_of_an_output_leaves_no_trace(s3, bucket, source):
    s3.pipe_file(f"{bucket}/in/bad.jsonl", b"{bad\n")
    s3.pipe_file(f"{bucket}/out.jsonl", b"earlier")
    with pytest.raises(stream.DataError, match="line 1"):
        to_file(f"{bucket}/in/bad.jsonl", f"{bucket}/out.jsonl")
    assert s3.cat_file(f"{bucket}/out.jsonl") == b"earlier" and not s3.list_multipart_uploads(bucket[5:])


@pytest.fixture
def front(bucket, monkeypatch):
    """A proxy between the product and the store. `meddle` sees each request, and says whether it has dealt with it."""
    port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])

    def forward(request):
        if not request.server.meddle(request):
            with closing(HTTPConnection("127.0.0.1", port)) as store:
                headers = {name: value for name, value in request.headers.items() if name != "Expect"}
                store.request(request.command, request.path, request.body(), headers)
                answer = store.getresponse()
                request.reply(
                    answer.status, answer.read(), {name.title(): value for name, value in answer.getheaders()}
                )

    with serving(forward) as server:
        server.meddle = lambda request: False
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})
        monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", server.url)
        yield server


def fail(request, status, code, headers=()):
    request.body()
    request.reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), headers)
    return True


def test_every_request_of_a_run_may_fail_once(front, bucket, source, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_PAUSES", (0.01,) * 7)
    failures = cycle([(), (503, "SlowDown"), (500, "InternalError"), (400, "RequestTimeout")])

    def meddle(request):
        if front.requests.count(f"{request.command} {request.path}") == 1:
            # The answer to a HEAD has no body, and so no code that could excuse a 400.
            failure = () if request.command == "HEAD" else next(failures)
            return not failure or fail(request, *failure)

    front.meddle = meddle
    to_folder(f"{bucket}/in", f"{bucket}/out")
    to_file(source, f"{bucket}/bins.npy")
    to_folder(source, tmp_path)
    assert rows(f"{bucket}/out") == rows(tmp_path) and rows(f"{bucket}/bins.npy")


@pytest.mark.parametrize("pattern", ["crawl/*/*.jsonl", "crawl/20*/*.jsonl", "crawl/*", "crawl/**/*.jsonl", "crawl"])
def test_a_listing_is_whole_whichever_request_fails(front, s3, bucket, pattern):
    names = [f"crawl/{year}/{name}.jsonl" for year in (2023, 2024) for name in "ab"]
    s3.pipe({f"{bucket}/{name}": lines([name]) for name in names})
    assert read(f"{bucket}/{pattern}") == names
    listing = [number for number, request in enumerate(front.requests, 1) if "list-type" in request]
    assert listing
    for number in listing:
        front.requests.clear()
        front.meddle = lambda request, number=number: len(front.requests) == number and fail(request, 503, "Busy")
        assert read(f"{bucket}/{pattern}") == names


@pytest.mark.parametrize(("status", "code"), [(503, "Busy"), (403, "AccessDenied"), (404, "NoSuchBucket")])
def test_a_glob_fails_with_a_folder_that_cannot_be_listed(front, s3, bucket, status, code):
    s3.pipe({f"{bucket}/crawl/{year}/a.jsonl": lines(["a"]) for year in (2023, 2024)})
    front.meddle = lambda request: "prefix=crawl%2F2024" in request.path and fail(request, status, code)
    with pytest.raises(stream.DataError, match=f"cannot list it: .*{code}"):
        read(f"{bucket}/crawl/*/*.jsonl")


def test_a_glob_in_a_folder_that_does_not_exist_has_no_match(bucket):
    with pytest.raises(stream.DataError, match="no match"):
        read(f"{bucket}/none/*/*.jsonl")


def uploads(front):
    return [request for request in front.requests if request.startswith("PUT")]


def test_an_upload_outlasts_all_but_the_longest_outage(front, bucket):
    output, outage = f"{bucket}/a.jsonl", [True] * 3
    front.meddle = lambda request: request.command == "PUT" and outage and outage.pop()
    to_file([{"text": "kept"}], output)
    outage += [True] * 100
    with pytest.raises(stream.DataError, match="4 times in a row"):
        to_file([{"text": "lost"}], output)
    assert texts_in(stream.BinReader(output)) == ["kept"]


def test_an_upload_that_hangs_is_sent_again(front, bucket, monkeypatch, caplog):
    caplog.set_level("INFO", "stream")
    monkeypatch.setattr(remote_store, "_UPLOAD_SECONDS", 2)
    front.meddle = lambda request: request.command == "PUT" and not front.has_stalled.is_set() and not request.stall()
    to_file([{"text": "a"}], output := f"{bucket}/a.jsonl")
    assert "the store did not answer" in caplog.text and texts_in(stream.BinReader(output)) == ["a"]


def test_an_upload_waits_as_long_as_it_is_told(front, bucket, caplog):
    caplog.set_level("INFO", "stream")
    front.meddle = lambda request: (
        request.command == "PUT" and len(uploads(front)) == 1 and fail(request, 429, "SlowDown", {"Retry-After": 1})
    )
    to_file([{"text": "a"}], f"{bucket}/a.jsonl")
    assert "trying again in 1 s" in caplog.text and len(uploads(front)) == 2


def test_a_writer_that_was_overtaken_during_an_outage_does_not_try_again(front, s3, bucket, source):
    def meddle(request):
        if request.command == "PUT" and "/part-" in request.path:
            s3.pipe_file(f"{bucket}/out/.streampack/run/lock", b"newer")
            return fail(request, 503, "SlowDown")

    front.meddle = meddle
    with pytest.raises(stream.ResumeError, match="taken over"):
        to_folder(source, f"{bucket}/out")
    assert sum("/part-" in request for request in uploads(front)) == 1


@pytest.mark.parametrize("failure", [(403, "AccessDenied"), (401, "Unauthorized"), (400, "InvalidArgument")])
def test_a_refusal_is_not_tried_again(front, bucket, source, failure):
    store = RemoteStore(bucket)
    front.meddle = lambda request: fail(request, *failure)
    for call in (store.sizes, lambda: store.replace("a", b""), lambda: read(source), lambda: store.remove("a")):
        front.requests.clear()
        with pytest.raises((OSError, stream.DataError)):
            call()
        assert len(front.requests) == len(set(front.requests)) > 0


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(remote_store, "_GRACE_SECONDS", 1)
    monkeypatch.setattr(remote_store, "_PULSE_SECONDS", 0.05)


def test_a_stop_waits_for_a_long_upload_to_a_store_that_answers(front, s3, bucket, short_grace):
    RemoteStore(bucket).replace("a", b"")  # The client is set up, which may take longer than this grace.
    front.meddle = lambda request: request.command == "PUT" and time.sleep(2.5)
    RemoteStore(bucket, lambda: True).replace("a", bytes(1 << 20))
    assert s3.size(f"{bucket}/a") == 1 << 20


def test_a_stop_gives_up_on_a_silent_store_for_good(front, s3, bucket, short_grace):
    store = RemoteStore(bucket, front.has_stalled.is_set)
    front.meddle = lambda request: not request.stall()
    with pytest.raises(Stopped):
        store.replace("a", bytes(20 << 20))
    front.meddle = lambda request: False
    with pytest.raises(Stopped):
        store.replace("checkpoint", b"")
    assert not s3.find(bucket)


def test_a_stop_cuts_a_pause_short(front, bucket, short_grace):
    front.meddle = lambda request: fail(request, 503, "SlowDown", {"Retry-After": 100})
    with pytest.raises(Stopped):
        RemoteStore(bucket, lambda: True).replace("a", b"")


STALLS = {
    "listing the input": "HEAD .*/in/a.jsonl",
    "reading the input": "GET .*/in/a.jsonl",
    "claiming": "PUT .*/lock",
    "uploading a part": "PUT .*/part-.*00001",
    "committing": "PUT .*/manifest",
}


@pytest.mark.parametrize(
    ("moment", "format"), [*((moment, "jsonl") for moment in STALLS), ("uploading a part", "nemo")]
)
def test_a_signal_ends_the_command_while_the_store_is_silent(front, bucket, source, tmp_path, moment, format):
    def meddle(request):
        if front.has_stalled.is_set() or re.match(STALLS[moment], f"{request.command} {request.path}"):
            return not request.stall()

    front.meddle, folder = meddle, f"{bucket}/out"
    with started("pack", source, *FLAGS, "--part-bins", 60, "--format", format, "--out-dir", folder, "-q") as process:
        assert front.has_stalled.wait(60)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (128 + signal.SIGTERM, b"")
    front.meddle = lambda request: False
    assert to_folder(source, folder, format=format) == to_folder(source, tmp_path, format=format)
    assert rows(folder) == rows(tmp_path)


def test_a_signal_calls_off_the_upload_of_one_file(front, s3, bucket, source):
    front.meddle = lambda request: request.command == "PUT" and not request.stall()
    with started("pack", source, *FLAGS, "-o", f"{bucket}/bins.jsonl") as process:
        assert front.has_stalled.wait(60)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (128 + signal.SIGTERM, b"")
    assert not s3.exists(f"{bucket}/bins.jsonl")


def test_a_mix_takes_folders_in_a_bucket_as_it_does_local_ones(bucket, tmp_path):
    mixes = []
    for root in (bucket, tmp_path):
        for name in "ab":
            to_folder([{"text": name + text[1:]} for text in texts(100)], f"{root}/{name}")
        mixes.append(
            stream.BinMix({name: f"{root}/{name}" for name in "ab"}, [stream.Phase({"a": 1, "b": 2}, bins=12)])
        )
    assert texts_in(mixes[0]) == texts_in(mixes[1])
    stream.BinSampler(mixes[0]).load_state_dict(stream.BinSampler(mixes[1]).state_dict(consumed=5))


def test_a_slash_tells_a_folder_that_is_named_like_a_file(bucket):
    to_folder([{"text": text} for text in texts(20)], location := f"{bucket}/train.parquet/", format="parquet")
    assert sorted(texts_in(stream.BinDataset(location))) == sorted(texts(20))


@pytest.mark.parametrize("format", FORMATS)
def test_a_bin_in_a_bucket_is_read_by_its_range_or_from_a_cache(front, s3, bucket, format):
    records = [{"text": text} for text in texts(3000)]
    to_folder(records, f"{bucket}/out", format=format, part_bins=1000)
    to_file(records, single := f"{bucket}/one{FORMATS[format]}")
    [part] = s3.glob(f"{bucket}/out/part-00000{FORMATS[format].removeprefix('.idx')}")
    expected, asked = rows(f"{bucket}/out"), []
    front.meddle = lambda request: request.command == "GET" and asked.append(request.headers["Range"])
    for location in (single, f"{bucket}/out"):
        data = stream.BinDataset(location)
        assert len(data) == len(expected)
        for index in (len(data) - 1, 0, 900):
            asked.clear()
            assert (data[index].input_ids.tolist(), data[index].seq_lengths.tolist()) == expected[index]
    assert len(asked) == (format != "nemo")
    if format != "nemo":
        first, last = map(int, re.findall(r"\d+", asked[0]))
        assert last - first < s3.size(part) / 4
        s3.pipe_file(part, bytes(s3.size(part)))
        with pytest.raises(stream.DataError, match="part-00000"):
            data[0]


def test_a_saved_dataset_and_a_table_in_a_bucket(front, s3, bucket):
    import pyarrow

    table, sink = pyarrow.table({"text": TEXTS}), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 100)
    arrow, state = sink.getvalue().to_pybytes(), json.dumps({"_data_files": [{"filename": "data.arrow"}]}).encode()
    files = {"saved/data.arrow": arrow, "saved/cache-1.arrow": arrow, "saved/state.json": state, "bare/a.arrow": arrow}
    s3.pipe({f"{bucket}/{name}": content for name, content in (files | {"a.csv": b"Text\r\nwords\r\n"}).items()})
    assert [read(f"{bucket}/{pattern}") for pattern in ("saved", "saved/*.arrow", "bare/*")] == [TEXTS] * 3
    assert read(f"{bucket}/a.csv") == ["words"]
    # Taken for the absence of the state, this failure would let the cache be read as well.
    statuses = [503]
    front.meddle = lambda request: "state.json" in request.path and statuses and fail(request, statuses.pop(), "Busy")
    assert read(f"{bucket}/saved/*.arrow") == TEXTS and not statuses


def test_a_damaged_part_in_bridges_validation_folder_is_made_again(s3, bucket, source, tmp_path):
    folder, options = f"{bucket}/out", {"format": "bridge", "validation": 0.3}
    to_folder(source, folder, **options)
    whole = s3.cat_file(part := f"{folder}/validation/validation-00000.parquet")
    s3.pipe_file(part, whole[::-1])
    to_folder(source, folder, **options)
    assert s3.cat_file(part) == whole
    stream.pack_to_folder_sync(folder, tmp_path / "again", pack_size=512)
    before, after = (
        sorted(texts_in(stream.BinReader(each, split="validation"))) for each in (folder, tmp_path / "again")
    )
    assert before == after


@pytest.mark.parametrize("format", ["axolotl", "llama-factory"])
def test_a_saved_dataset_in_a_bucket_is_that_of_a_disk(s3, bucket, source, tmp_path, format):
    folder, local = f"{bucket}/out", tmp_path / "out"
    for shard in ("1/2", "0/2"):
        assert not s3.glob(f"{folder}/**/state.json")
        for each in (folder, local):
            to_folder(source, each, format=format, validation=0.3, shard=shard)
    for path in [*local.glob("**/*.arrow"), *local.glob("**/state.json"), *local.glob("**/dataset_*.json")]:
        assert s3.cat_file(f"{folder}/{path.relative_to(local)}") == path.read_bytes()
    assert command("verify", folder).returncode == 0
    assert stream.BinDataset(folder)[1].to_dict() == stream.BinDataset(local)[1].to_dict()
    stream.pack_to_folder_sync(folder, tmp_path / "again", pack_size=512)
    for split in ("train", "validation"):
        before, after = (sorted(texts_in(stream.BinReader(each, split=split))) for each in (local, tmp_path / "again"))
        assert before == after


def test_a_bin_in_a_bucket_is_held_to_its_checksums(s3, bucket, source):
    to_file(source, name := f"{bucket}/out/a.bin")
    s3.pipe_file(name, b"\1" + s3.cat_file(name)[1:])
    assert "checksum" in command("verify", name).stderr
