"""Rendering, masking and packing conversations."""

import shlex
import statistics
from importlib.util import find_spec
from itertools import cycle, islice, product
from pathlib import Path

from harness import CHAT_ROWS, SMOL, Bench, records
from measure import Contender, race, table

PEER_CHAT_ROWS = 2_100


def chat(bench: Bench) -> None:
    if bench.arguments.chats is None:
        return
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    model, chats = bench.model(SMOL), bench.chats
    rows = []
    for name in ("smollm2", "qwen3"):
        tagged, plain = (shlex.quote(str(templates / f"{name}{end}.jinja")) for end in ("_training", ""))
        peer = Contender(name, bench.peer(bench.old, "chat_template", chats, model, tagged, str(PEER_CHAT_ROWS)))
        # One rendering of each chat, which is all that the peers make.
        flags = f"--chat-template {plain} --no-split-turns --pack-size 8192 --overlong truncate"
        ours = [
            Contender(name, bench.pack(f"{flags} -o out.jsonl", file=chats, model=model, python=python))
            for python in (bench.new, bench.old)
        ]
        rounds = [
            [peer.run().result["rows_per_second"], *(CHAT_ROWS / each.run().seconds for each in ours)]
            for _ in range(min(bench.arguments.rounds, 3))
        ]
        rows.append([name, *(f"{statistics.median(rates):,.0f}" for rates in zip(*rounds, strict=True))])
        rows[-1] += [f"{statistics.median(rates[side] / rates[0] for rates in rounds):.1f}" for side in (1, 2)]
    header = ["Template", "transformers", "streampack, 1.x", "streampack, 0.23", "Times, 1.x", "Times, 0.23"]
    table("Chats with masks, rows a second", header, rows)

    def folder(extra: str, stats: str = "stats") -> str:
        return bench.pack(f"{flags} --out-dir out {extra}", file=chats, model=model, python=bench.old, stats=stats)

    one_thread = "export RAYON_NUM_THREADS=1 FASTOKENS_BPE_THREADS=1"
    by_hand = f"{one_thread}; {folder('--shard 0/2', 'stats0')} & {folder('--shard 1/2', 'stats1')} && wait $!"
    contenders = [Contender(f"--workers {count}", folder(f"--workers {count}")) for count in (0, 2, "auto")]
    contenders += [
        Contender("two shards by hand", by_hand),
        Contender("two shards on Ray", folder("--ray --ray-shards 2")),
        Contender("datasets.map", bench.peer(bench.old, "datasets_chats", chats, model, tagged), True),
    ]
    race(contenders, min(bench.arguments.rounds, 3), min(bench.arguments.slow_rounds, 1), agree=False)
    bench.show("The same chats under qwen3, on all cores", contenders, pack_size=8192)


def turns(bench: Bench) -> None:
    pair = [{"role": role, "content": "A turn of a few words."} for role in ("user", "assistant")]
    rows = []
    for turns in (10, 1_000, 20_000):
        file = bench.write("turns", [{"messages": pair * (turns // 2)}] * (400_000 // turns))
        run = Contender("turns", bench.pack("--pack-size 1000000 -o out.jsonl", file=file, model=SMOL)).run()
        rows.append([f"{turns:,}", f"{run.seconds:.1f}"])
    table("400,000 turns in chats of different lengths", ["Turns in a chat", "Seconds"], rows)


def splits(bench: Bench) -> None:
    if bench.arguments.chats is None:
        return
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    turns = [turn for record in records(bench.arguments.chats) for turn in record["messages"]]
    # Short enough for any exchange to fit the smallest bin.
    questions, answers = (
        [each["content"][:200] for each in turns if each["role"] == role] for role in ("user", "assistant")
    )
    exchanges = [
        ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
        for question, answer in zip(questions, answers, strict=False)
    ]
    cases = {
        "nothing: it needs no split": ("qwen2_5", 65_536, 200_000),
        "each answer, as it is served": ("qwen3", 65_536, 0),
        "length, at 512": ("qwen2_5", 512, 100_000),
    }
    rows = []
    for (name, (template, size, total)), length in product(cases.items(), (10, 100)):
        source = cycle(exchanges)
        # Where each answer has a sequence, tokens grow with the square of the turns.
        count = total // length or 1_000_000 // length**2
        chats = ({"messages": [turn for pair in islice(source, length // 2) for turn in pair]} for _ in range(count))
        flags = f"--chat-template {shlex.quote(str(templates / f'{template}.jinja'))} --pack-size {size} --workers 0"
        contender = Contender(name, bench.pack(f"{flags} -o out.jsonl", file=bench.write("splits", chats), model=SMOL))
        runs = [contender.run() for _ in range(min(bench.arguments.rounds, 3))]
        seconds, tokens = statistics.median(run.seconds for run in runs), runs[0].result["tokens"]
        rows.append([name, str(length), f"{count:,}", f"{tokens / 1e6:.1f}", f"{tokens / seconds / 1e6:.2f}"])
    table("Chats that are split", ["Split for", "Turns", "Chats", "Million tokens written", "Million a second"], rows)


def pair_packing(bench: Bench) -> None:
    """ShareGPT pairs, forty times over, beside each of their sides as a chat of its own."""
    if bench.arguments.pairs is None:
        return
    pairs = list(records(bench.arguments.pairs)) * 40
    sides = ({"conversations": [*each["conversations"], each[key]]} for each in pairs for key in ("chosen", "rejected"))
    flags, model = "--pack-size 16384 --workers 0 -o out.jsonl", bench.model(SMOL)
    plain = Contender("chats", bench.pack(flags, file=bench.write("sides", sides), model=model))
    paired = Contender("pairs", bench.pack(f"{flags} --train-on pairs", file=bench.write("pairs", pairs), model=model))
    race([plain, paired], min(bench.arguments.rounds, 5), 0)
    result = paired.runs[0].result
    excess = result["bins"] / -(-result["tokens"] // 16384) - 1
    table("Packing pairs", ["Rate, over that of chats", "Excess"], [[f"{plain.over(paired):.2f}", f"{excess:.3%}"]])
