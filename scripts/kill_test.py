"""Kills the real command at random moments, and checks that every job still ends with an unbroken run's bytes.

python scripts/kill_test.py [--kills 200] [--seed 0] [--job NAME]...   (needs the parquet extra)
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
from typing import NoReturn

import zstandard

FORMATS = ["jsonl", "megatron", "parquet", "nemo", "bridge", "axolotl", "llama-factory"]
JOBS = {format: f"in --format {format} --overlong split" for format in FORMATS} | {"recipe": "--recipe recipe.yaml"}
# The budget ends it in the fourth epoch of `pairs` and the second of `again`, and within the first of `once`.
RECIPE = """
max_tokens: 12M
validation: 0.05
mix:
  - {name: once, inputs: "in/[0-4].jsonl.zst", weight: 55}
  - {name: again, inputs: in/5.jsonl.zst, weight: 20, epochs: 2}
  - {name: pairs, inputs: pairs.jsonl, prompt_field: q, completion_field: a, weight: 25, epochs: 5}
"""


def write_inputs(folder: Path, rng: random.Random) -> None:
    folder.mkdir()
    for shard in range(6):
        texts = (None if rng.random() < 0.01 else rng.randbytes(rng.randint(0, 400)).hex() for _ in range(4000))
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        (folder / f"{shard}.jsonl.zst").write_bytes(zstandard.compress(lines))


def write_recipe(work: Path, rng: random.Random) -> None:
    """Its third source has masks, and records that are too long."""
    pairs = ({field: rng.randbytes(rng.randint(1, 150)).hex() for field in "qa"} for _ in range(3000))
    (work / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (work / "recipe.yaml").write_text(RECIPE)


def start(work: Path, job: str) -> "subprocess.Popen[bytes]":
    flags = "--tokenizer bytes --pack-size 512 --part-bins 400 --shuffle 50 --on-error skip --template-date 2030-01-01"
    command = f"-P -m stream pack {JOBS[job]} --out-dir out --rejects out/rejects.txt --quiet {flags}"
    # Each start warns that the date is unused. It is given so that manifests stay equal across midnight.
    with (work / "stderr").open("wb") as stderr:
        return subprocess.Popen([sys.executable, *command.split()], cwd=work, stderr=stderr)


def fail(work: Path, cause: str) -> NoReturn:
    sys.exit((work / "stderr").read_text() + cause)


def take_output(work: Path) -> dict[Path, bytes]:
    files = {path: path.read_bytes() for path in (work / "out").rglob("*") if path.is_file()}
    shutil.rmtree(work / "out")
    return files


def main(work: Path, names: list[str], kills: int, rng: random.Random) -> None:
    write_inputs(work / "in", rng)
    write_recipe(work, rng)
    expected, seconds = {}, {}
    for job in names:
        began = time.monotonic()
        if start(work, job).wait():
            fail(work, "an unbroken run failed")
        seconds[job], expected[job] = time.monotonic() - began, take_output(work)
    killed = jobs = 0
    for job in cycle(names):
        while True:
            process = start(work, job)
            try:
                status = process.wait(rng.uniform(0.1, 0.8) * seconds[job])
                break
            except subprocess.TimeoutExpired:
                process.kill()
                killed += process.wait() == -9
        if status or take_output(work) != expected[job]:
            fail(work, f"after {killed} kills, a {job} job ended with status {status} or with other bytes")
        jobs += 1
        if killed >= kills:
            break
    print(f"{killed} kills over {jobs} jobs: every part, manifest and rejects file equals an unbroken run's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", action="append", choices=JOBS, help="all of them by default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.job or list(JOBS), arguments.kills, random.Random(arguments.seed))
