"""A small input in several files, and ways to pack it into a folder, whole or in part."""

import json
import os
import random
from pathlib import Path

import pytest
import zstandard
from inside_kit import FolderRun, Stopped, hand_on_singly
from support import jsonl

import stream

FORMATS = ["jsonl", "parquet", "bridge", "nemo", "megatron", "axolotl", "llama-factory"]
OPTIONS = {
    "tokenizer": "bytes",
    "pack_size": 16,
    "open_bins": 3,
    "part_bins": 7,
    "shuffle": 2,
    "on_error": "skip",
    "rejects": "rejects.jsonl",
    "template_date": "2026-01-01",
}


def write_inputs():
    rng = random.Random(0)
    texts = [None if number % 9 == 4 else f"{number}" + "x" * rng.randint(0, 22) for number in range(24)]
    records = [{"text": text} for text in texts]
    os.mkdir("in")
    Path("in/a.jsonl").write_bytes(jsonl(records[:10]))
    Path("in/b.jsonl.zst").write_bytes(zstandard.compress(jsonl(records[10:18])))
    Path("in/c.json").write_text(json.dumps(records[18:]))


def pack(out="out", source="in", stop_after=None, **options):
    """Stops after the batch that brings `stop_after` more records. Counting batches would count the idle ones too."""
    if stop_after is None:
        return stream.pack_to_folder_sync(source, out, **OPTIONS | options)
    shard, shards = stream.Settings(**OPTIONS | options).shard or (0, 1)
    manifest = Path(out, f"manifest-{shard:05}-of-{shards:05}.json" if shards > 1 else "manifest.json")
    before = json.loads(manifest.read_text())["stats"]["records_read"] if manifest.exists() else 0
    with pytest.MonkeyPatch.context() as patch:
        hand_on_singly(patch)  # Otherwise timing decides which of the last bins are in a part by then.
        run = FolderRun(source, out, lambda stats: stats.records_read >= before + stop_after, **OPTIONS | options)
        return run.result()


def interrupted(records=10, **options):
    with pytest.raises(Stopped):
        pack(stop_after=records, **options)


def flags(**options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in (OPTIONS | options).items()]


def edit(name, old, new):
    Path(name).write_bytes(Path(name).read_bytes().replace(old, new, 1))
