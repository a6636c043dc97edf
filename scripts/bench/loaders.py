"""Reading bins back for training, each in a process of its own: python loaders.py NAME ARGUMENTS..."""

import io
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import stream

Result = dict[str, Any]


def _rate(lengths: Iterable[int]) -> float:
    began = time.perf_counter()
    return sum(lengths) / (time.perf_counter() - began)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_order(folder: str) -> Result:
    tokens = last_ids = 0
    for each in stream.BinReader(folder):
        tokens, last_ids = tokens + len(each.input_ids), last_ids + int(each.input_ids[-1])
    return {"tokens": tokens, "last_ids": last_ids}


def ours(folder: str) -> Result:
    """Tokens a second through a whole epoch, and the seconds from opening to the first bin after resuming."""

    def resume(consumed: int) -> None:
        order = stream.BinSampler(data := stream.BinDataset(folder))
        order.load_state_dict(order.state_dict(consumed=consumed % len(data)))
        data[next(iter(order))]

    in_order = _rate(len(each.input_ids) for each in stream.BinReader(folder))
    data = stream.BinDataset(folder)
    return {
        "in_order": max(in_order, _rate(len(each.input_ids) for each in data)),
        "shuffled": _rate(len(data[index].input_ids) for index in stream.BinSampler(data)),
        "first": _seconds(lambda: resume(0)),
        "last": _seconds(lambda: resume(-1)),
    }


def mixed(folder: str) -> Result:
    """The rate through a mix of eight links to this folder, over that of the folder shuffled. They take turns."""
    data, weights = stream.BinDataset(folder), {f"source {number}": number for number in range(1, 9)}
    links = {name: Path(tempfile.mkdtemp(dir="."), "link") for name in weights}
    for link in links.values():
        link.symlink_to(Path(folder).absolute())
    mix = stream.BinMix(links, [stream.Phase(weights, bins=len(data))])
    _seconds(lambda: [each[index] for each in (data, mix) for index in range(-100, 0)])  # This opens the sources.
    orders, seconds = [iter(stream.BinSampler(each)) for each in (data, mix)], [0.0, 0.0]
    for _ in range(len(data) // 500):
        for number, each in enumerate((data, mix)):
            seconds[number] += _seconds(lambda: [each[index] for index in islice(orders[number], 500)])  # noqa: B023
    return {"ratio": seconds[0] / seconds[1]}


def large_mix() -> Result:
    """Ten trillion tokens in 200 sources. Each is a link to one folder, whose 1,500 parts are links to one part."""
    stream.pack_to_folder_sync([{"input_ids": [1] * 8192}] * 4096, "one", pack_size=8192)
    manifest = json.loads(Path("one/manifest.json").read_text())
    [part] = manifest["parts"]
    for number in range(1, 1500):
        Path("one", name := f"part-{number:05d}.jsonl.zst").hardlink_to("one/part-00000.jsonl.zst")
        manifest["parts"].append(part | {"files": [part["files"][0] | {"name": name}]})
    manifest["stats"] |= {name: 1500 * manifest["stats"][name] for name in ("bins", "tokens_out")}
    Path("one/manifest.json").write_text(json.dumps(manifest, indent=1))
    sources = {f"source {number}": f"link-{number}" for number in range(200)}
    for link in sources.values():
        Path(link).symlink_to("one")
    opening, phases = stream.BinMix, [stream.Phase(dict.fromkeys(sources, 1), tokens=each) for each in ("9T", "1T")]
    began = time.perf_counter()
    mix = opening(sources, phases)
    seconds = time.perf_counter() - began
    first, last = (range(start, start + 2000) for start in (0, len(mix) - 2000))
    _seconds(lambda: [mix[index] for index in range(10_000, 10_400)])  # Each source is opened at its first bin.
    costs = [_seconds(lambda own=own: [mix[index] for index in own]) / 2 for own in (first, last)]
    return {"seconds": seconds, "first_ms": costs[0], "last_ms": costs[1]}


def unindexed_bytes(folder: str) -> Result:
    """The parts' size as one zstd frame, or in row groups of 500, which is how version 1 of the format has them."""
    import pyarrow.parquet
    import zstandard

    total = sum(path.stat().st_size for path in Path(folder).glob("part-*") if path.suffix in (".bin", ".idx"))
    for path in Path(folder).glob("part-*.zst"):
        with zstandard.open(path) as rows:
            total += len(zstandard.compress(rows.read(), 1))
    for path in Path(folder).glob("part-*.parquet"):
        table, options = pyarrow.parquet.read_table(path), {"use_dictionary": False, "write_statistics": False}
        pyarrow.parquet.write_table(table, sink := io.BytesIO(), 500, compression="zstd", **options)
        total += sink.tell()
    return {"bytes": total}


def to_litdata(folder: str, out: str, compression: str = "") -> Result:
    import litdata.streaming

    cache = litdata.streaming.Cache(out, chunk_bytes="64MB", compression=compression or None)
    for number, packed in enumerate(stream.BinReader(folder)):
        cache[number] = {"input_ids": packed.input_ids, "seq_lengths": packed.seq_lengths}
    cache.done()
    cache.merge()
    return {}


def litdata(folder: str) -> Result:
    """It shuffles its chunks, and the rows within each."""
    import litdata

    def state_after(count: int) -> Result:
        loader = litdata.StreamingDataLoader(litdata.StreamingDataset(folder, shuffle=True))
        for _ in islice(loader, count):
            pass
        return loader.state_dict()

    def resume(state: Result) -> None:
        loader = litdata.StreamingDataLoader(litdata.StreamingDataset(folder, shuffle=True))
        loader.load_state_dict(state)
        next(iter(loader))

    plain, shuffled = (litdata.StreamingDataset(folder, shuffle=shuffle) for shuffle in (False, True))
    first, last = state_after(1), state_after(len(plain) - 1)
    return {
        "in_order": _rate(len(row["input_ids"]) for row in plain),
        "shuffled": _rate(len(row["input_ids"]) for row in shuffled),
        "first": _seconds(lambda: resume(first)),
        "last": _seconds(lambda: resume(last)),
    }


def many_parts(count: str) -> Result:
    stream.pack_to_folder_sync([{"input_ids": [1] * 16}] * int(count), "out", pack_size=16, part_bins=1)
    opened: list[str] = []
    sys.addaudithook(lambda event, given: opened.append(str(given[0])) if event == "open" else None)
    opening = stream.BinDataset  # Its module is imported here.
    return {"seconds": _seconds(lambda: opening("out")), "parts_read": sum("part-" in name for name in opened)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
