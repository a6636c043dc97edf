"""Kills the real command at random moments, and checks that every job still ends with an unbroken run's bytes.

python scripts/kill_test.py [--kills 200] [--seed 0]   (needs the parquet extra)
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import zstandard

FORMATS = ["jsonl", "megatron", "parquet", "nemo", "bridge"]


def write_inputs(folder: Path, rng: random.Random) -> None:
    folder.mkdir()
    for shard in range(6):
        texts = (None if rng.random() < 0.01 else rng.randbytes(rng.randint(0, 400)).hex() for _ in range(4000))
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        (folder / f"{shard}.jsonl.zst").write_bytes(zstandard.compress(lines))


def start(work: Path, format: str) -> "subprocess.Popen[bytes]":
    flags = "--tokenizer bytes --pack-size 512 --part-bins 400 --shuffle 50 --on-error skip --template-date 2030-01-01"
    command = f"-P -m stream pack in --out-dir out --rejects out/rejects.txt --quiet --format {format} {flags}"
    return subprocess.Popen([sys.executable, *command.split()], cwd=work)


def take_output(work: Path) -> dict[Path, bytes]:
    files = {path: path.read_bytes() for path in (work / "out").rglob("*") if path.is_file()}
    shutil.rmtree(work / "out")
    return files


def main(work: Path, kills: int, rng: random.Random) -> None:
    write_inputs(work / "in", rng)
    expected, seconds = {}, {}
    for format in FORMATS:
        began = time.monotonic()
        if start(work, format).wait():
            sys.exit("an unbroken run failed")
        seconds[format], expected[format] = time.monotonic() - began, take_output(work)
    killed = jobs = 0
    for format in cycle(FORMATS):
        while True:
            process = start(work, format)
            try:
                status = process.wait(rng.uniform(0.1, 0.8) * seconds[format])
                break
            except subprocess.TimeoutExpired:
                process.kill()
                killed += process.wait() == -9
        if status or take_output(work) != expected[format]:
            sys.exit(f"after {killed} kills, a {format} job ended with status {status} or with other bytes")
        jobs += 1
        if killed >= kills:
            break
    print(f"{killed} kills over {jobs} jobs: every part, manifest and rejects file equals an unbroken run's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.kills, random.Random(arguments.seed))
