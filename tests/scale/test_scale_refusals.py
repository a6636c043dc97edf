"""What is refused before any store or cluster is reached. These tests need no extra."""

import asyncio
import os
import sys

import pytest
from scale_kit import FLAGS, OPTIONS, command, lines, read

import stream
from stream import Settings
from stream.running.host import Host
from stream.running.shards.driver import run_to_folder
from stream.running.shards.ray_cluster import RayCluster


@pytest.fixture
def source(tmp_path, monkeypatch):
    for module in ("s3fs", "gcsfs", "aiohttp", "ray"):
        monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "in.jsonl").write_bytes(lines(["a"]))
    return tmp_path / "in.jsonl"


def needs(extra):
    return pytest.raises(stream.SettingsError, match=rf"pip install '\.\[{extra}\]'")


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("http", "http"), ("https", "http")])
def test_an_input_names_its_missing_extra(source, scheme, extra):
    with needs(extra):
        read(f"{scheme}://127.0.0.1/in.jsonl")


@pytest.mark.parametrize("write", [stream.pack_to_file, stream.pack_to_folder])
def test_an_output_names_its_missing_extra_before_any_input_is_read(source, write):
    source.write_text("not JSON\n")
    with needs("s3"):
        asyncio.run(write(source, "s3://bucket/out.jsonl", **OPTIONS))


def test_ray_names_its_missing_extra(source, tmp_path):
    with needs("ray"), RayCluster("local", None) as cluster:
        run_to_folder(source, Settings(**OPTIONS), tmp_path / "out", Host(), cluster)


def test_other_schemes_are_refused(source):
    with pytest.raises(stream.SettingsError, match="must begin with"):
        read(f"file://{source}")
    for write in (stream.pack_to_file, stream.pack_to_folder):
        with pytest.raises(stream.SettingsError, match=r"can be written to|cannot be listed"):
            asyncio.run(write(source, "http://127.0.0.1/out.jsonl", **OPTIONS))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.jsonl", "--shard", "0/2"], "contradicts --shard"),
        ([], "<stdin> is not one"),
        (["in.jsonl", "pipe"], "pipe is not one"),
        (["in.jsonl", "--rejects", "pipe"], "must name a file"),
    ],
)
def test_ray_refuses_what_shards_cannot_share(source, tmp_path, arguments, cause):
    os.mkfifo(tmp_path / "pipe")
    done = command("pack", *arguments, *FLAGS, "--out-dir", "out", "--ray", cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()
