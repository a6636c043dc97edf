"""What must stay flat over months: memory, and the cost of a file, a commit and a source."""

import json
import shlex
from contextlib import ExitStack
from itertools import islice
from typing import Any

import zstandard
from harness import Bench, records
from measure import Contender, race, table


def memory(bench: Bench) -> None:
    words = " ".join(record["text"] for record in islice(records(bench.arguments.file), 100))[:100_000]
    cases = {f"the file {n} times, through stdin": f"cat {' '.join([bench.corpus] * n)}" for n in (1, 10)}
    for megabytes in (5, 50):
        with zstandard.open(bench.work / f"{megabytes}.zst", "wt") as file:
            file.writelines(['{"text": "', *[json.dumps(words)[1:-1]] * 10 * megabytes, '"}\n'])
        cases[f"one record of {megabytes} MB"] = f"cat {shlex.quote(str(bench.work))}/{megabytes}.zst"
    for count in (10**6, 10**7):
        cases[f"{count:,} tiny records"] = f"""yes '{{"text": "a few words"}}' | head -n {count}"""
    runs = {
        name: Contender(name, f"{feed} | {bench.pack('-o out.bin', file='-')}").run() for name, feed in cases.items()
    }
    rows = ([name, f"{run.seconds:.1f}", f"{run.megabytes:.0f}"] for name, run in runs.items())
    table("Memory, GPT-2 to .bin", ["Input", "Seconds", "Peak MB"], rows)


def folders(bench: Bench) -> None:
    rows = []
    for size, corpora in ((2048, 1), (131_072, 10)):
        for suffix, format in ((".bin", "megatron"), (".jsonl.zst", "jsonl")):
            flags, file = f"--pack-size {size} --format {format}", " ".join([bench.corpus] * corpora)
            single = Contender(suffix, bench.pack(f"{flags} -o out{suffix}", file=file))
            folder = Contender("parts", bench.pack(f"{flags} --out-dir out", file=file))
            race([single, folder], bench.arguments.rounds if corpora == 1 else bench.arguments.slow_rounds, 0)
            ratios = [f"{folder.over(single, each):.2f}" for each in ("seconds", "cpu_seconds", "megabytes")]
            rows.append([f"{size:,}", suffix, *ratios, f"{folder.median('megabytes'):.0f}"])
    table("A folder over one file", ["Pack size", "Format", "Time", "CPU", "Memory", "Peak MB"], rows)


def files(bench: Bench) -> None:
    _small_files(bench)
    rows = []
    for count in (10_000, 100_000):
        (folder := bench.work / f"{count}-files").mkdir()
        for number in range(count):
            (folder / f"{number}.jsonl").write_text(f'{{"text": "Record number {number}."}}\n')
        run = Contender("files", bench.pack("--out-dir out", file=shlex.quote(str(folder)))).run()
        rows.append([f"{count:,}", f"{run.seconds:.1f}", f"{run.megabytes:.0f}"])
    table("Files of one record, to a folder", ["Files", "Seconds", "Peak MB"], rows)


def _small_files(bench: Bench) -> None:
    """The corpus in files of three records, against the same lines in one."""
    rows = []
    for suffix, opened in ((".jsonl", open), (".jsonl.zst", zstandard.open)):
        (folder := bench.work / f"small{suffix}-files").mkdir()
        # They are not held, since a child's peak memory starts from this process's.
        lines = (json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records(bench.arguments.file))
        with opened(whole := bench.work / f"whole{suffix}", "wb") as all_lines:
            count = 0
            while content := b"".join(islice(lines, 3)):
                all_lines.write(content)
                (folder / f"{count:06}{suffix}").write_bytes(content if opened is open else zstandard.compress(content))
                count += 1
        for flags in ("-o out.bin", "--out-dir out --format megatron"):
            one, many = (
                Contender(each.name, bench.pack(flags, file=shlex.quote(str(each)))) for each in (whole, folder)
            )
            race([one, many], bench.arguments.rounds, 0)
            ratios = [f"{many.over(one, each):.2f}" for each in ("seconds", "cpu_seconds", "megabytes")]
            rows.append([suffix, flags.split()[0], *ratios])
    table(f"The corpus in {count:,} files, over one", ["Files", "Output", "Time", "CPU", "Memory"], rows)


def recipes(bench: Bench) -> None:
    """The corpus is dealt out to the sources, and every run stops at the same budget."""
    contenders = []
    for weights in ([1], [7, 2, 1], [1] * 200):
        names = [f"{len(weights)}-{source}" for source in range(len(weights))]
        with ExitStack() as stack:
            files = [stack.enter_context((bench.work / f"{name}.jsonl").open("wb")) for name in names]
            sizes = [0] * len(weights)
            for record in records(bench.arguments.file):
                source = min(range(len(weights)), key=lambda source: sizes[source] / weights[source])
                sizes[source] += files[source].write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
        for name in names:
            plain = bench.work / f"{name}.jsonl"
            plain.with_suffix(".zst").write_bytes(zstandard.compress(plain.read_bytes()))
        for suffix in (".jsonl", ".zst"):
            mix = [
                {"name": name, "inputs": name + suffix, "weight": weight, "epochs": 2}
                for name, weight in zip(names, weights, strict=True)
            ]
            (recipe := bench.work / f"{len(weights)}{suffix}.yaml").write_text(json.dumps({"mix": mix}))
            given = (
                f"--recipe {shlex.quote(str(recipe))}"
                if len(weights) > 1
                else shlex.quote(str(bench.work / f"1-0{suffix}"))
            )
            contenders.append(
                Contender(
                    f"{len(weights)} {suffix}",
                    bench.pack("-o out.bin --max-tokens 40M --take start --validation 0", file=given),
                )
            )
    for _ in range(bench.arguments.rounds):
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
    table("40 million tokens from several sources, over one", ["Sources", "Files", "Time", "Memory", "Peak MB"], rows)


def samples(bench: Bench) -> None:
    """A budget of a tenth of the corpus."""
    start, sample = (
        Contender(take, bench.pack(f"-o out.bin --max-tokens 4300K --take {take}")) for take in ("start", "sample")
    )
    race([start, sample], bench.arguments.rounds, 0, agree=False)
    ratios = [f"{sample.over(start, each):.2f}" for each in ("seconds", "cpu_seconds", "megabytes")]
    table("A sample of a tenth, over its start", ["Time", "CPU", "Memory"], [ratios])


def commits(bench: Bench) -> None:
    seconds = _ingested(bench, "commits", "20000")
    rows = [["from 120 on", f"{seconds['first'] * 1e3:.1f}"], ["up to 20,000", f"{seconds['last'] * 1e3:.1f}"]]
    table("One record, part and commit", ["Parts", "Milliseconds"], rows)


def following(bench: Bench) -> None:
    peaks = _ingested(bench, "followed", bench.corpus, bench.gpt2, "5000")["peaks"]
    rows = ([f"{1000 * fifth:,}", f"{peak:.0f}"] for fifth, peak in enumerate(peaks, 1))
    table("5,000 followed files of 1 MB", ["Files so far", "Peak MB"], rows)


def states(bench: Bench) -> None:
    sizes = {size: _ingested(bench, "state", bench.corpus, bench.gpt2, str(size)) for size in (2048, 8192, 131_072)}
    rows = ([f"{size:,}", f"{result['megabytes']:.0f}"] for size, result in sizes.items())
    table("state_dict() as JSON", ["Pack size", "MB"], rows)


def _ingested(bench: Bench, *arguments: str) -> dict[str, Any]:
    return Contender(arguments[0], bench.peer(bench.new, *arguments, script="ingestion.py")).run().result
