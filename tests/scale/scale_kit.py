"""What the tests of URLs and of Ray share."""

import json
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import stream

COMMAND = [sys.executable, "-P", "-m", "stream"]
OPTIONS = {"tokenizer": "bytes", "pack_size": 256}
FLAGS = ["--tokenizer", "bytes", "--pack-size", "256"]
RECIPE = """
max_tokens: {max_tokens}
validation: 0.1
mix:
  - name: plain
    inputs: {inputs}/a.jsonl
    weight: 3
  - name: adapted
    inputs: {inputs}/b.jsonl
    prepare: adapt.py:adapt
    weight: 1
    epochs: 2
"""
PREPARE = """
def adapt(record):
    return {"text": record["text"].upper()} if len(record["text"]) % 3 else None
"""


def command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], input="", capture_output=True, text=True, timeout=120, **options
    )


def texts(count, tag="a"):
    draw = random.Random(tag)
    return [f"{tag}{number} {draw.randbytes(draw.randrange(100)).hex()}" for number in range(count)]


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    import pyarrow.parquet

    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), sink, row_group_size=500)
    return sink.getvalue().to_pybytes()


def texts_in(bins):
    return [
        bytes(packed.input_ids[start : start + length - 1].tolist()).decode()
        for packed in bins
        for start, length in zip(packed.cu_seqlens, packed.real_lengths, strict=False)
    ]


def read(source, **options):
    """The texts of `source` in order, by way of the whole pipeline."""
    return texts_in(stream.pack(source, strategy="sequential", **OPTIONS | options))


def rows(location, split="train"):
    bins = stream.BinReader(location, split=split)
    return [(packed.input_ids.tolist(), packed.seq_lengths.tolist()) for packed in bins]


def write_recipe(folder, inputs, max_tokens):
    """It mixes `a.jsonl` and `b.jsonl` of `inputs`. The second is read twice at most, through `prepare`."""
    Path(folder, "adapt.py").write_text(PREPARE)
    Path(folder, "mix.yaml").write_text(RECIPE.format(inputs=inputs, max_tokens=max_tokens))
    return Path(folder, "mix.yaml")


def prepared(texts):
    """What the recipe's `prepare` makes of `texts`."""
    return [text.upper() for text in texts if len(text) % 3]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
