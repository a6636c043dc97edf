"""What more cores give, and how much of a run stays in the command's own process, which limits that."""

import shlex
import statistics
from contextlib import ExitStack

import zstandard
from harness import SMOL, Bench
from measure import Contender, race, table

from stream.threads import allowed_cores

_CORES = (16, 64)
_ONE_THREAD = "RAYON_NUM_THREADS=1 FASTOKENS_BPE_THREADS=1"


def _quarters(bench: Bench, corpora: int) -> str:
    """A folder with so many copies of the corpus, each in four files."""
    (folder := bench.work / f"{corpora}-corpora").mkdir()
    names = [folder / f"{quarter:03}.jsonl.zst" for quarter in range(4 * corpora)]
    with ExitStack() as stack:
        files = [stack.enter_context(zstandard.open(name, "wt", encoding="utf-8")) for name in names[:4]]
        with zstandard.open(*shlex.split(bench.corpus), "rt", encoding="utf-8") as lines:
            for number, line in enumerate(lines):
                files[number % 4].write(line)
    for number, name in enumerate(names[4:]):
        name.write_bytes(names[number % 4].read_bytes())
    return shlex.quote(str(folder))


def shards(bench: Bench) -> None:
    """The plain command, which divides the job itself, beside a shard by hand on each core."""
    model, cores, folder = bench.model(bench.arguments.tokenizers[0]), allowed_cores(), _quarters(bench, 12)

    def pack(flags: str = "", stats: str = "stats", file: str = folder) -> str:
        return bench.pack(f"--out-dir out {flags}", file=file, model=model, stats=stats)

    pinned = (
        f"{_ONE_THREAD} taskset -c {core} {pack(f'--shard {core}/{cores}', f'stats{core}')}" for core in range(cores)
    )
    by_hand = Contender("a shard by hand on each core", " & ".join(pinned) + " & wait")
    plain = Contender("the plain command", f"exec {pack()}")
    stream = Contender("one stream, with --shard 0/1", pack("--shard 0/1"), True)
    alone = Contender("one stream on one core", f"taskset -c 0 {pack('--shard 0/1')}", True)
    race([by_hand, plain, stream, alone], min(bench.arguments.rounds, 3), 1)
    header = ["Contender", "Seconds", "Ratio", "CPU seconds", "Peak MB of a process"]
    rows = []
    for each in (by_hand, plain, stream, alone):
        rows.append([each.name, f"{each.median('seconds'):.1f}", f"{each.over(by_hand):.2f}"])
        rows[-1] += [f"{each.median('cpu_seconds'):.1f}", f"{each.median('largest_megabytes'):.0f}"]
    table("Twelve corpora in 48 files, to a folder", header, rows)
    share = plain.median("own_cpu_seconds") / alone.median("cpu_seconds")
    print(f"\nThe command's own CPU is {share:.1%} of that of a run on one core.")


def large_job(bench: Bench) -> None:
    """Ten times the job of `shards`, to see that neither a process's memory nor the command's share grows."""
    model = bench.model(bench.arguments.tokenizers[0])
    run = Contender("large", "exec " + bench.pack("--out-dir out", file=_quarters(bench, 120), model=model)).run()
    figures = [f"{run.seconds:.0f}", f"{run.own_cpu_seconds / run.cpu_seconds:.2%}", f"{run.largest_megabytes:.0f}"]
    table("120 corpora in 480 files", ["Seconds", "The command's share of the CPU", "Peak MB of a process"], [figures])


def coordinator(bench: Bench) -> None:
    corpora = " ".join([bench.corpus] * 5)
    cases = {f"five corpora to {suffix}": (f"-o out{suffix}", corpora, bench.gpt2) for suffix in (".bin", ".jsonl.zst")}
    if bench.arguments.chats:
        flags = "--pack-size 8192 --overlong truncate -o out.jsonl"
        cases["chats to JSONL"] = flags, bench.chats, bench.model(SMOL)
        cases["five times as many"] = flags, " ".join([bench.chats] * 5), bench.model(SMOL)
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
