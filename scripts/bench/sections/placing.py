"""The bin manager alone: its speed and its density."""

import shlex
import statistics
from pathlib import Path

from harness import Bench
from measure import table


def packing(bench: Bench) -> None:
    results = bench.results("packers")
    rows = []
    for name, (_, items, bins, least) in results[0].items():
        cost = statistics.median(each[name][0] / items * 1e6 for each in results)
        ratio = statistics.median(each[name][0] / items / (each["lightbinpack ffd"][0] / 1e6) for each in results)
        rows.append([name, f"{items:,}", f"{cost:.2f}", f"{ratio:.2f}", f"{bins / least - 1:.3%}"])
    table("Packing alone", ["Packer", "Items", "µs an item", "Ratio", "Excess"], rows)


def density(bench: Bench) -> None:
    samples = [shlex.quote(str(Path(sample).resolve())) for sample in bench.arguments.lengths]
    [result] = bench.results("density", *samples, rounds=1)
    header = [
        "Lengths, pack size",
        "top-off",
        "first-fit",
        "lightbinpack ffd",
        "top-off, sorted input",
        "sorted, --shuffle",
    ]
    table("Excess", header, ([name, *(f"{each:.3%}" for each in found)] for name, found in result.items()))
