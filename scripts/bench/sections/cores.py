"""How much of a run stays in the coordinating process, which limits what more cores can give."""

import statistics

from harness import SMOL, Bench
from measure import Contender, race, table

_CORES = (8, 32, 64)


def coordinator(bench: Bench) -> None:
    corpora = " ".join([bench.corpus] * 10)
    cases = {f"ten corpora to {suffix}": (f"-o out{suffix}", corpora, bench.gpt2) for suffix in (".bin", ".jsonl.zst")}
    for name in bench.arguments.tokenizers[:1]:
        cases["the same to .bin, with the modern tokenizer"] = "-o out.bin", corpora, bench.model(name)
    if bench.arguments.chats:
        cases["chats to JSONL"] = "--pack-size 8192 --overlong truncate -o out.jsonl", bench.chats, bench.model(SMOL)
    rows = []
    for name, (flags, file, model) in cases.items():
        alone, spread = (
            Contender(
                f"{name}, {count} workers", "exec " + bench.pack(f"{flags} --workers {count}", file=file, model=model)
            )
            for count in (0, 2)
        )
        race([alone, spread], min(bench.arguments.rounds, 3), 0)
        share, busiest, work = (
            statistics.median(getattr(a, measure) / b.cpu_seconds for a, b in zip(spread.runs, alone.runs, strict=True))
            for measure in ("own_cpu_seconds", "busiest_thread_seconds", "cpu_seconds")
        )
        rows.append([name, f"{alone.median('cpu_seconds'):.1f}", f"{share:.0%}", f"{busiest:.0%}", f"{work:.2f}"])
        rows[-1] += [f"{alone.over(spread):.2f}", f"{alone.median('megabytes'):.0f}, {spread.median('megabytes'):.0f}"]
        # From the coordinator's threads taking turns, to their all running at once.
        rows[-1] += [" to ".join(f"{min(cores / work, 1 / each):.1f}" for each in (share, busiest)) for cores in _CORES]
    header = ["Work", "CPU seconds alone", "Coordinator", "Its busiest thread", "All CPU", "Speed-up", "Peak MB"]
    table("Two workers against none, and the most cores' worth, by estimate", [*header, *map(str, _CORES)], rows)
