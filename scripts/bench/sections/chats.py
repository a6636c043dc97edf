"""Rendering, masking and packing conversations."""

import shlex
import statistics
from importlib.util import find_spec
from pathlib import Path

from harness import CHAT_ROWS, SMOL, Bench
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
        flags = f"--chat-template {plain} --pack-size 8192 --overlong truncate"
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
