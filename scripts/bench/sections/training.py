"""Reading the output back: to pack it again, in order, and in a shuffled order beside litdata."""

import shlex
import statistics
from pathlib import Path
from typing import Any

from harness import Bench
from measure import Contender, race, table


def _loaded(bench: Bench, name: str, *arguments: object) -> dict[str, Any]:
    quoted = [shlex.quote(str(each)) for each in arguments]
    return Contender(name, bench.peer(bench.old, name, *quoted, script="loaders.py")).run().result


def repacking(bench: Bench) -> None:
    contenders = [Contender("the text to .bin", bench.pack("-o out.bin"))]
    for format, name in (("jsonl", ".jsonl.zst"), ("parquet", "Parquet"), ("megatron", ".bin")):
        folder = shlex.quote(str(bench.work / f"first-{format}"))
        Contender(name, bench.pack(f"--format {format} --out-dir {folder}")).run()
        again = f"{bench.new} -m stream pack {folder} --pack-size 4096 --overlong split --stats stats.json -o out.bin"
        contenders += [
            Contender(f"repacking a {name} folder to .bin, at 4096", again),
            Contender(f"reading a {name} folder back", bench.peer(bench.new, "in_order", folder, script="loaders.py")),
        ]
    race(contenders, bench.arguments.rounds, bench.arguments.slow_rounds)
    rows = [
        [
            each.name,
            f"{each.median('seconds'):.2f}",
            f"{each.over(contenders[0]):.2f}",
            f"{each.median('megabytes'):.0f}",
        ]
        for each in contenders
    ]
    table("Repacking and reading back, as whole processes", ["Contender", "Seconds", "Ratio", "Peak MB"], rows)


def reading(bench: Bench) -> None:
    folders: dict[str, tuple[str, Path]] = {}
    for format in ("jsonl", "parquet", "megatron"):
        folders[format] = "ours", (folder := bench.work / f"packed-{format}")
        Contender(format, bench.pack(f"--format {format} --out-dir {shlex.quote(str(folder))}", python=bench.old)).run()
    for compression in ("", "zstd"):
        folders[f"litdata {compression}".strip()] = "litdata", (folder := bench.work / f"litdata-{compression}")
        folder.mkdir()
        _loaded(bench, "to_litdata", bench.work / "packed-megatron", folder, compression)
    turns = range(min(bench.arguments.rounds, 3))
    rounds = [{name: _loaded(bench, *given) for name, given in folders.items()} for _ in turns]
    rows = []
    for name, (kind, folder) in folders.items():
        found = {key: statistics.median(each[name][key] for each in rounds) for key in rounds[0][name]}
        share = statistics.median(each[name]["shuffled"] / each[name]["in_order"] for each in rounds)
        size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
        growth = f"{size / _loaded(bench, 'unindexed_bytes', folder)['bytes'] - 1:.1%}" if kind == "ours" else ""
        rows.append([name, *(f"{found[key] / 1e6:.1f}" for key in ("in_order", "shuffled")), f"{share:.2f}"])
        rows[-1] += [*(f"{found[key] * 1e3:.1f}" for key in ("first", "last")), f"{size / 1e6:.1f}", growth]
    header = ["Format", "In order", "Shuffled", "Ratio", "Resume at first (ms)", "at last", "MB", "Cost of the index"]
    table("Reading back, millions of tokens a second in one process", header, rows)
    ours = {name: folder for name, (kind, folder) in folders.items() if kind == "ours"}
    ratios = {name: [_loaded(bench, "mixed", folder)["ratio"] for _ in turns] for name, folder in ours.items()}
    rows = [[name, f"{statistics.median(own):.2f}"] for name, own in ratios.items()]
    table("The rate through a mix of eight sources, over that of one folder shuffled", ["Format", "Ratio"], rows)


def opening(bench: Bench) -> None:
    result = _loaded(bench, "many_parts", 10_000)
    table("Opening 10,000 parts", ["Seconds", "Parts read"], [[f"{result['seconds']:.2f}", result["parts_read"]]])
    figures = [f"{each:.2f}" for each in _loaded(bench, "large_mix").values()]
    table("A mix of ten trillion tokens", ["Seconds to open", "ms for an early bin", "for a late one"], [figures])
