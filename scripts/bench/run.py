"""Benchmarks streampack beside its peers, and prints Markdown tables. scripts/benchmark sets it up and runs it."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import zstandard
from measure import Contender, race, table

from stream.reading.framing import framed
from stream.storage.compression import decompressed
from stream.storage.local import local_chunks

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SECTIONS = ["peers", "shapes", "engines", "normalizers", "chat", "turns", "packing", "density", "memory"]
SECTIONS += ["folders", "files", "commits", "following", "states", "recipes"]
CHAT_ROWS, PEER_CHAT_ROWS = 45_000, 2_100


def records(file: Path) -> Iterator[dict[str, Any]]:
    for frames in framed(decompressed(local_chunks(str(file)), file.name), file.name, 1 << 30):
        yield from (json.loads(raw) for raw in frames.records if isinstance(raw, bytes))


class Benchmark:
    """`new` is the Python with tokenizers 1.x. This one has 0.23, which is the newest that the peers run on."""

    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.arguments = arguments
        self.work = work
        self.new, self.old = shlex.quote(arguments.python), shlex.quote(sys.executable)
        self.corpus = self.write("corpus", ({"text": record["text"]} for record in records(arguments.file)))
        self.gpt2 = self.model(GPT2)
        self.bars: list[Contender] = []

    def write(self, name: str, rows: Any) -> str:
        with zstandard.open(self.work / f"{name}.jsonl.zst", "wt", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return shlex.quote(str(self.work / f"{name}.jsonl.zst"))

    def model(self, name: str) -> str:
        """Fetched in another process, since a child's peak memory starts from this one's."""
        code = f"from stream.tokenizer.model_files import find_model_files; print(find_model_files({name!r}).folder)"
        return shlex.quote(subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip())

    def pack(self, flags: str, *, file: str = "", model: str = "", python: str = "", stats: str = "stats") -> str:
        options = f"--tokenizer {model or self.gpt2} --pack-size 2048 --stats {stats}.json {flags}"
        return f"{python or self.new} -m stream pack {file or self.corpus} {options}"

    def peer(self, python: str, *arguments: str, script: str = "contenders.py") -> str:
        return " ".join([python, shlex.quote(str(Path(__file__).with_name(script))), *arguments])

    def race(self, title: str, contenders: list[Contender], rounds: int | None = None) -> None:
        race(contenders, rounds or self.arguments.rounds, self.arguments.slow_rounds)
        rows = []
        for each in filter(lambda each: each.runs, contenders):
            result = each.runs[0].result
            excess = f"{result['bins'] / -(-result['tokens'] // 2048) - 1:.3%}" if "bins" in result else ""
            rows.append([each.name, f"{each.median('seconds'):.2f}", f"{each.over(contenders[0]):.2f}"])
            rows[-1] += [f"{each.median('megabytes'):.0f}", f"{each.median('first_output'):.1f}", excess]
        table(title, ["Contender", "Seconds", "Ratio", "Peak MB", "First output (s)", "Excess"], rows)

    def peers(self) -> None:
        given = self.corpus, self.gpt2
        contenders = [
            Contender("tokenize only, fastokens", self.peer(self.new, "yardstick", *given)),
            ours := Contender("streampack to .bin", self.pack("-o out.bin")),
            beside := Contender("the same beside tokenizers 0.23", self.pack("-o out.bin", python=self.old)),
            Contender("the same by hub id", self.pack("-o out.bin", model=GPT2)),
            Contender("to .bin parts, with checkpoints", self.pack("--out-dir out --format megatron")),
            Contender("to JSONL on stdout", self.pack("")),
            Contender("to .jsonl.zst", self.pack("-o out.jsonl.zst")),
            Contender("to .jsonl.zst parts, with checkpoints", self.pack("--out-dir out")),
            Contender("async for", self.peer(self.new, "async_for", *given)),
            Contender("tokenize only, tokenizers 0.23", self.peer(self.old, "tokenize_only", *given), True),
            Contender(
                "streampack on tokenizers 0.23", self.pack("-o out.bin --engine tokenizers", python=self.old), True
            ),
            usual := Contender("datasets + transformers + TRL", self.peer(self.old, "datasets_trl", *given), True),
            Contender("datatrove, no packing", self.peer(self.old, "datatrove", *given), True),
        ]
        self.race("GPT-2, pack size 2048", contenders)
        if usual.runs:
            print(f"datasets + TRL: {usual.over(ours):.1f} times streampack, {usual.over(beside):.1f} beside 0.23.")
        self.bars = [each for each in contenders if each.runs and (each.is_slow or each in contenders[:2])]

    def shapes(self) -> None:
        texts = (record["text"] for record in records(self.arguments.file))
        short = self.write(
            "short", ({"text": text[at : at + 300]} for text in texts for at in range(0, len(text), 300))
        )
        yardstick = Contender("tokenize only", self.peer(self.new, "yardstick", short, self.gpt2))
        self.race("300-character records", [yardstick, Contender("streampack", self.pack("-o out.bin", file=short))])

    def engines(self) -> None:
        for name, added, flags in [
            (SMOL, "1", ""),
            ("google-bert/bert-base-uncased", "2", "--no-eos"),
            ("FacebookAI/xlm-roberta-base", "2", ""),
        ]:
            model = self.model(name)
            yardstick = Contender("tokenize only", self.peer(self.new, "tokenize_only", self.corpus, model, added))
            ours = Contender("streampack", self.pack(f"-o out.bin {flags}", model=model))
            self.race(f"{name} on tokenizers 1.x", [yardstick, ours], min(self.arguments.rounds, 3))

    def results(self, *arguments: str, rounds: int = 3) -> list[dict[str, Any]]:
        contender = Contender(arguments[0], self.peer(self.old, *arguments))
        return [contender.run().result for _ in range(min(rounds, self.arguments.rounds))]

    def normalizers(self) -> None:
        results = self.results("normalizers", self.corpus)
        rates = {
            name: [
                f"{statistics.median(each['megabytes'] / each[name][side] for each in results):.0f}" for side in (0, 1)
            ]
            for name in ("lowercase", "nfkc")
        }
        header = ["Step", "tokenizers 0.23, with alignments", "streampack"]
        table("Normalizing, MB/s on one core", header, ([name, *pair] for name, pair in rates.items()))

    def chat(self) -> None:
        if self.arguments.chats is None:
            return
        file = self.work / "chats.jsonl"
        with file.open("w") as lines:
            # The turns alone, so that no contender leaves out an answer for its rating.
            turns = ({"messages": record["messages"]} for record in records(self.arguments.chats))
            lines.writelines(json.dumps(row) + "\n" for row in islice(cycle(turns), CHAT_ROWS))
        templates = Path(find_spec("trl").origin).with_name("chat_templates")
        model, chats = self.model(SMOL), shlex.quote(str(file))
        rows = []
        for name in ("smollm2", "qwen3"):
            tagged, plain = (shlex.quote(str(templates / f"{name}{end}.jinja")) for end in ("_training", ""))
            peer = Contender(name, self.peer(self.old, "chat_template", chats, model, tagged, str(PEER_CHAT_ROWS)))
            flags = f"--chat-template {plain} --pack-size 8192 --overlong truncate"
            ours = [
                Contender(name, self.pack(f"{flags} -o out.jsonl", file=chats, model=model, python=python))
                for python in (self.new, self.old)
            ]
            rounds = [
                [peer.run().result["rows_per_second"], *(CHAT_ROWS / each.run().seconds for each in ours)]
                for _ in range(min(self.arguments.rounds, 3))
            ]
            rows.append([name, *(f"{statistics.median(rates):,.0f}" for rates in zip(*rounds, strict=True))])
            rows[-1] += [f"{statistics.median(rates[side] / rates[0] for rates in rounds):.1f}" for side in (1, 2)]
        header = ["Template", "transformers", "streampack, 1.x", "streampack, 0.23", "Times, 1.x", "Times, 0.23"]
        table("Chats with masks, rows a second", header, rows)

        def shards(extra: str, stats: str = "stats") -> str:
            return self.pack(f"{flags} --out-dir out {extra}", file=chats, model=model, python=self.old, stats=stats)

        one_thread = "export RAYON_NUM_THREADS=1 FASTOKENS_BPE_THREADS=1"
        by_hand = f"{one_thread}; {shards('--shard 0/2', 'stats0')} & {shards('--shard 1/2', 'stats1')} && wait $!"
        contenders = [Contender("one process", shards("")), Contender("two shards by hand", by_hand)]
        contenders.append(Contender("two shards on Ray", shards("--ray --ray-shards 2")))
        race(contenders, min(self.arguments.rounds, 3), 0)
        rows = [[each.name, f"{each.median('seconds'):.1f}", f"{contenders[0].over(each):.2f}"] for each in contenders]
        table("The same chats under qwen3, in shards", ["Run", "Seconds", "Speed-up"], rows)

    def turns(self) -> None:
        pair = [{"role": role, "content": "A turn of a few words."} for role in ("user", "assistant")]
        rows = []
        for turns in (10, 1_000, 20_000):
            file = self.write("turns", [{"messages": pair * (turns // 2)}] * (400_000 // turns))
            run = Contender("turns", self.pack("--pack-size 1000000 -o out.jsonl", file=file, model=SMOL)).run()
            rows.append([f"{turns:,}", f"{run.seconds:.1f}"])
        table("400,000 turns in chats of different lengths", ["Turns in a chat", "Seconds"], rows)

    def packing(self) -> None:
        results = self.results("packers")
        rows = []
        for name, (_, items, bins, least) in results[0].items():
            cost = statistics.median(each[name][0] / items * 1e6 for each in results)
            ratio = statistics.median(each[name][0] / items / (each["lightbinpack ffd"][0] / 1e6) for each in results)
            rows.append([name, f"{items:,}", f"{cost:.2f}", f"{ratio:.2f}", f"{bins / least - 1:.3%}"])
        table("Packing alone", ["Packer", "Items", "µs an item", "Ratio", "Excess"], rows)

    def density(self) -> None:
        samples = [shlex.quote(str(Path(sample).resolve())) for sample in self.arguments.lengths]
        [result] = self.results("density", *samples, rounds=1)
        header = [
            "Lengths, pack size",
            "top-off",
            "first-fit",
            "lightbinpack ffd",
            "top-off, sorted input",
            "sorted, --shuffle",
        ]
        table("Excess", header, ([name, *(f"{each:.3%}" for each in found)] for name, found in result.items()))

    def memory(self) -> None:
        words = " ".join(record["text"] for record in islice(records(self.arguments.file), 100))[:100_000]
        cases = {f"the file {n} times, through stdin": f"cat {' '.join([self.corpus] * n)}" for n in (1, 10)}
        for megabytes in (5, 50):
            with zstandard.open(self.work / f"{megabytes}.zst", "wt") as file:
                file.writelines(['{"text": "', *[json.dumps(words)[1:-1]] * 10 * megabytes, '"}\n'])
            cases[f"one record of {megabytes} MB"] = f"cat {shlex.quote(str(self.work))}/{megabytes}.zst"
        for count in (10**6, 10**7):
            cases[f"{count:,} tiny records"] = f"""yes '{{"text": "a few words"}}' | head -n {count}"""
        runs = {
            name: Contender(name, f"{feed} | {self.pack('-o out.bin', file='-')}").run() for name, feed in cases.items()
        }
        rows = ([name, f"{run.seconds:.1f}", f"{run.megabytes:.0f}"] for name, run in runs.items())
        table("Memory, GPT-2 to .bin", ["Input", "Seconds", "Peak MB"], rows)

    def folders(self) -> None:
        rows = []
        for size, corpora in ((2048, 1), (131_072, 10)):
            for suffix, format in ((".bin", "megatron"), (".jsonl.zst", "jsonl")):
                flags, file = f"--pack-size {size} --format {format}", " ".join([self.corpus] * corpora)
                single = Contender(suffix, self.pack(f"{flags} -o out{suffix}", file=file))
                folder = Contender("parts", self.pack(f"{flags} --out-dir out", file=file))
                race([single, folder], self.arguments.rounds if corpora == 1 else self.arguments.slow_rounds, 0)
                ratios = [f"{folder.over(single, each):.2f}" for each in ("seconds", "cpu_seconds", "megabytes")]
                rows.append([f"{size:,}", suffix, *ratios, f"{folder.median('megabytes'):.0f}"])
        table("A folder over one file", ["Pack size", "Format", "Time", "CPU", "Memory", "Peak MB"], rows)

    def files(self) -> None:
        rows = []
        for count in (10_000, 100_000):
            (folder := self.work / f"{count}-files").mkdir()
            for number in range(count):
                (folder / f"{number}.jsonl").write_text(f'{{"text": "Record number {number}."}}\n')
            run = Contender("files", self.pack("--out-dir out", file=shlex.quote(str(folder)))).run()
            rows.append([f"{count:,}", f"{run.seconds:.1f}", f"{run.megabytes:.0f}"])
        table("Files of one record, to a folder", ["Files", "Seconds", "Peak MB"], rows)

    def recipes(self) -> None:
        """The corpus is dealt out to the sources, and every run stops at the same budget."""
        contenders = []
        for weights in ([1], [7, 2, 1], [1] * 200):
            names = [f"{len(weights)}-{source}" for source in range(len(weights))]
            with ExitStack() as stack:
                files = [stack.enter_context((self.work / f"{name}.jsonl").open("wb")) for name in names]
                sizes = [0] * len(weights)
                for record in records(self.arguments.file):
                    source = min(range(len(weights)), key=lambda source: sizes[source] / weights[source])
                    sizes[source] += files[source].write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
            for name in names:
                plain = self.work / f"{name}.jsonl"
                plain.with_suffix(".zst").write_bytes(zstandard.compress(plain.read_bytes()))
            for suffix in (".jsonl", ".zst"):
                mix = [
                    {"name": name, "inputs": name + suffix, "weight": weight, "epochs": 2}
                    for name, weight in zip(names, weights, strict=True)
                ]
                (recipe := self.work / f"{len(weights)}{suffix}.yaml").write_text(json.dumps({"mix": mix}))
                given = (
                    f"--recipe {shlex.quote(str(recipe))}"
                    if len(weights) > 1
                    else shlex.quote(str(self.work / f"1-0{suffix}"))
                )
                contenders.append(
                    Contender(f"{len(weights)} {suffix}", self.pack("-o out.bin --max-tokens 40M", file=given))
                )
        for _ in range(self.arguments.rounds):
            for each in contenders:
                each.run()
        rows = [
            [
                *each.name.split(),
                *(f"{each.over(contenders[place % 2], what):.2f}" for what in ("seconds", "megabytes")),
                f"{each.median('megabytes'):.0f}",
            ]
            for place, each in enumerate(contenders)
        ]
        table(
            "40 million tokens from several sources, over one", ["Sources", "Files", "Time", "Memory", "Peak MB"], rows
        )

    def ingested(self, *arguments: str) -> dict[str, Any]:
        return Contender(arguments[0], self.peer(self.new, *arguments, script="ingestion.py")).run().result

    def commits(self) -> None:
        seconds = self.ingested("commits", "20000")
        rows = [["from 120 on", f"{seconds['first'] * 1e3:.1f}"], ["up to 20,000", f"{seconds['last'] * 1e3:.1f}"]]
        table("One record, part and commit", ["Parts", "Milliseconds"], rows)

    def following(self) -> None:
        peaks = self.ingested("followed", self.corpus, self.gpt2, "5000")["peaks"]
        rows = ([f"{1000 * fifth:,}", f"{peak:.0f}"] for fifth, peak in enumerate(peaks, 1))
        table("5,000 followed files of 1 MB", ["Files so far", "Peak MB"], rows)

    def states(self) -> None:
        sizes = {size: self.ingested("state", self.corpus, self.gpt2, str(size)) for size in (2048, 8192, 131_072)}
        rows = ([f"{size:,}", f"{result['megabytes']:.0f}"] for size, result in sizes.items())
        table("state_dict() as JSON", ["Pack size", "MB"], rows)


def draw(contenders: list[Contender], path: Path) -> None:
    import matplotlib.pyplot as plot

    plot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "streampack"})
    contenders = sorted(contenders, key=lambda each: -each.median("seconds"))
    figure, axes = plot.subplots(figsize=(8, 2.8), layout="constrained")
    colours = ["#1f77b4" if "streampack" in each.name else "#aaaaaa" for each in contenders]
    bars = axes.barh([each.name for each in contenders], [each.median("seconds") for each in contenders], color=colours)
    axes.bar_label(bars, fmt="%.1f s", padding=3)
    axes.set_xlabel("Seconds for the whole process, GPT-2")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL with a `text` field, compressed or not")
    parser.add_argument("--chats", type=Path, help="records with `messages`, for the chat section")
    parser.add_argument("--lengths", nargs="*", default=[], metavar="FILE:PACK_SIZE:drop|split", help="one a line")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--slow-rounds", type=int, default=3, help="for contenders that take a minute")
    parser.add_argument("--chart", type=Path, help="where to draw the first table")
    parser.add_argument("--python", required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        benchmark = Benchmark(arguments, Path(work))
        for section in arguments.only:
            getattr(benchmark, section)()
    if benchmark.bars and arguments.chart:  # Last, since matplotlib would add to every child's peak memory.
        draw(benchmark.bars, arguments.chart)


if __name__ == "__main__":
    main()
