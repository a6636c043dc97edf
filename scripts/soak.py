"""Pipes a file through one process again and again, and shows whether memory, open files and speed stay flat. Linux.

python scripts/soak.py FILE.jsonl.zst [--gigabytes 10] [--tokenizer NAME]
"""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path
from typing import IO

import zstandard


def feed(pipe: IO[bytes], frames: bytes, repeats: int) -> None:
    with pipe:
        for _ in range(repeats):
            pipe.write(frames)


def main(file: Path, gigabytes: float, tokenizer: str, out: Path) -> None:
    with zstandard.open(file, "rb") as plain:
        size = sum(map(len, iter(lambda: plain.read(1 << 20), b"")))
    repeats = math.ceil(gigabytes * 1e9 / size)
    flags = ["--tokenizer", tokenizer, "--pack-size", "2048", "--out-dir", str(out)]
    process = subprocess.Popen([sys.executable, "-P", "-m", "stream", "pack", *flags], stdin=subprocess.PIPE)
    threading.Thread(target=feed, args=(process.stdin, file.read_bytes(), repeats), daemon=True).start()
    samples: list[tuple[float, int]] = []
    while process.poll() is None:
        if resident := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            samples.append((int(resident[1]) / 1024, len(os.listdir(f"/proc/{process.pid}/fd"))))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    stamps = [part.stat().st_mtime for part in sorted(out.glob("part-*"))][:-1]
    seconds = [after - before for before, after in pairwise(stamps)]
    print(f"{repeats * size / 1e9:.1f} GB in {len(stamps) + 1} parts")
    print("fifth  peak RSS (MB)  most open files  median seconds a part")
    for fifth in range(5):
        resident_sizes, files = zip(*samples[len(samples) * fifth // 5 : len(samples) * (fifth + 1) // 5], strict=True)
        stretch = seconds[len(seconds) * fifth // 5 : len(seconds) * (fifth + 1) // 5] or [math.nan]
        print(f"{fifth + 1:5}  {max(resident_sizes):13.0f}  {max(files):15}  {statistics.median(stretch):21.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.file, arguments.gigabytes, arguments.tokenizer, Path(scratch))
