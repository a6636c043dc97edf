"""A step of DPO on packed pairs, beside one on TRL's padded batches of the same pairs."""

import shlex

from harness import SMOL, Bench
from measure import Contender, table


def pairs(bench: Bench) -> None:
    if bench.arguments.pairs is None:
        return
    given = [shlex.quote(str(each)) for each in (bench.arguments.pairs.resolve(), SMOL, bench.work / "pairs")]
    found = Contender("pairs", bench.peer(bench.old, *given, script="pair_steps.py")).run().result
    ours = found["packed"]["seconds"]
    rows = [
        [name, f"{each['slots']:,}", f"{each['seconds']:.1f}", f"{each['seconds'] / ours:.2f}"]
        for name, each in found.items()
    ]
    table("Steps of DPO on the same pairs", ["Batches", "Tokens with padding", "CPU seconds", "Ratio"], rows)
