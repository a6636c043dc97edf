"""Packing text, beside the yardstick and the peers."""

import statistics
from pathlib import Path

from harness import GPT2, SMOL, Bench, records
from measure import Contender, race, require_agreement, table


def modern(bench: Bench) -> None:
    """Each ratio is to the first row, which is the fastest of the scripts that only tokenize."""
    for name in bench.arguments.tokenizers:
        given = bench.corpus, (model := bench.model(name))
        alone = [
            Contender("tokenize only, fastokens", bench.peer(bench.new, "yardstick", *given)),
            Contender("tokenize only, tokenizers 1.x", bench.peer(bench.new, "tokenize_only", *given)),
            Contender("tokenize only, gigatoken", bench.peer(bench.new, "gigatoken_only", *given)),
        ]
        ours = bench.pack("-o out.bin", model=model)
        others = [
            Contender("streampack to .bin", ours),
            Contender("the same, the first time with this tokenizer", f"STREAMPACK_CACHE=. {ours}"),
            Contender("the same beside tokenizers 0.23", bench.pack("-o out.bin", model=model, python=bench.old)),
            Contender("datasets + transformers + TRL", bench.peer(bench.old, "datasets_trl", *given), True),
        ]
        for each in (others[0], others[2]):  # So that the probe's verdict is known.
            Contender(each.name, each.command).run()
        race([*alone, *others], bench.arguments.rounds, bench.arguments.slow_rounds)
        alone.sort(key=lambda each: each.median("seconds"))
        bench.show(Path(name).name, [*alone, *others])
        bench.bars = bench.bars or [each for each in (*alone, others[0], others[-1]) if each.runs]


def sentencepiece(bench: Bench) -> None:
    model = bench.model(bench.arguments.sentencepiece)
    yardstick = Contender("tokenize only, gigatoken", bench.peer(bench.new, "gigatoken_only", bench.corpus, model))
    ours = [
        Contender("streampack to .bin", bench.pack("-o out.bin", model=model)),
        Contender("the same beside tokenizers 0.23", bench.pack("-o out.bin", model=model, python=bench.old)),
        Contender("the same on tokenizers 1.x", bench.pack("-o out.bin --engine tokenizers", model=model)),
    ]
    for each in ours[:2]:  # So that the probe's verdict is known.
        Contender(each.name, each.command).run()
    # Markers such as <s> occur in ordinary text, and gigatoken cannot keep them as text.
    race([yardstick, *ours], bench.arguments.rounds, 0, agree=False)
    require_agreement(ours)
    bench.show(Path(bench.arguments.sentencepiece).name, [yardstick, *ours])


def peers(bench: Bench) -> None:
    given = bench.corpus, bench.gpt2
    contenders = [
        Contender("tokenize only, fastokens", bench.peer(bench.new, "yardstick", *given)),
        Contender("tokenize only, gigatoken", bench.peer(bench.new, "gigatoken_only", *given)),
        ours := Contender("streampack to .bin", bench.pack("-o out.bin")),
        beside := Contender("the same beside tokenizers 0.23", bench.pack("-o out.bin", python=bench.old)),
        Contender("the same by hub id", bench.pack("-o out.bin", model=GPT2)),
        Contender("to .bin parts, with checkpoints", bench.pack("--out-dir out --format megatron")),
        Contender("to JSONL on stdout", bench.pack("")),
        Contender("to .jsonl.zst", bench.pack("-o out.jsonl.zst")),
        Contender("to .jsonl.zst parts, with checkpoints", bench.pack("--out-dir out")),
        Contender("async for", bench.peer(bench.new, "async_for", *given)),
        Contender("tokenize only, tokenizers 0.23", bench.peer(bench.old, "tokenize_only", *given), True),
        Contender(
            "streampack on tokenizers 0.23", bench.pack("-o out.bin --engine tokenizers", python=bench.old), True
        ),
        Contender("gigatoken + lightbinpack", bench.peer(bench.old, "gigatoken_lightbinpack", *given)),
        usual := Contender("datasets + transformers + TRL", bench.peer(bench.old, "datasets_trl", *given), True),
        Contender("Zephon, which writes nothing", bench.peer(bench.old, "zephon", *given), True),
        Contender("datatrove, no packing", bench.peer(bench.old, "datatrove", *given), True),
    ]
    bench.race("GPT-2, pack size 2048", contenders)
    if usual.runs:
        print(f"datasets + TRL: {usual.over(ours):.1f} times streampack, {usual.over(beside):.1f} beside 0.23.")


def shapes(bench: Bench) -> None:
    texts = (record["text"] for record in records(bench.arguments.file))
    short = bench.write("short", ({"text": text[at : at + 300]} for text in texts for at in range(0, len(text), 300)))
    yardstick = Contender("tokenize only", bench.peer(bench.new, "yardstick", short, bench.gpt2))
    bench.race("300-character records", [yardstick, Contender("streampack", bench.pack("-o out.bin", file=short))])


def engines(bench: Bench) -> None:
    for name, added, flags in [
        (SMOL, "1", ""),
        ("google-bert/bert-base-uncased", "2", "--no-eos"),
        ("FacebookAI/xlm-roberta-base", "2", ""),
    ]:
        model = bench.model(name)
        yardstick = Contender("tokenize only", bench.peer(bench.new, "tokenize_only", bench.corpus, model, added))
        ours = Contender("streampack", bench.pack(f"-o out.bin {flags}", model=model))
        bench.race(f"{name} on tokenizers 1.x", [yardstick, ours], min(bench.arguments.rounds, 3))


def normalizers(bench: Bench) -> None:
    results = bench.results("normalizers", bench.corpus)
    rates = {
        name: [f"{statistics.median(each['megabytes'] / each[name][side] for each in results):.0f}" for side in (0, 1)]
        for name in ("lowercase", "nfkc")
    }
    header = ["Step", "tokenizers 0.23, with alignments", "streampack"]
    table("Normalizing, MB/s on one core", header, ([name, *pair] for name, pair in rates.items()))
