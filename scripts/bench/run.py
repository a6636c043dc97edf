"""Benchmarks streampack beside its peers, and prints Markdown tables. scripts/benchmark sets it up and runs it."""

import argparse
import inspect
import tempfile
from pathlib import Path

from harness import Bench
from measure import Contender
from sections import chats, cores, long_runs, pairs, placing, text, training

SECTIONS = {
    name: section
    for module in (text, chats, cores, placing, long_runs, training, pairs)
    for name, section in vars(module).items()
    if inspect.isfunction(section) and section.__module__ == module.__name__ and not name.startswith("_")
}


def draw(contenders: list[Contender], path: Path) -> None:
    import matplotlib.pyplot as plot

    plot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "streampack"})
    contenders = sorted(contenders, key=lambda each: -each.median("seconds"))
    figure, axes = plot.subplots(figsize=(8, 2.8), layout="constrained")
    colours = ["#1f77b4" if "streampack" in each.name else "#aaaaaa" for each in contenders]
    bars = axes.barh([each.name for each in contenders], [each.median("seconds") for each in contenders], color=colours)
    axes.bar_label(bars, fmt="%.1f s", padding=3)
    axes.set_xlabel("Seconds for the whole process")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL with a `text` field, compressed or not")
    parser.add_argument("--tokenizers", nargs="*", default=["Qwen/Qwen3-8B"], help="modern ones: hub ids or folders")
    parser.add_argument("--sentencepiece", default="microsoft/Phi-3-mini-4k-instruct", help="one of Llama 2's kind")
    parser.add_argument("--chats", type=Path, help="records with `messages`, for the chat section")
    parser.add_argument("--pairs", type=Path, help="preference pairs, such as LLaMA-Factory's dpo_en_demo.json")
    parser.add_argument("--lengths", nargs="*", default=[], metavar="FILE:PACK_SIZE:drop|split", help="one a line")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--slow-rounds", type=int, default=3, help="for contenders that take a minute")
    parser.add_argument("--chart", type=Path, help="where to draw the first table")
    parser.add_argument("--python", required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        benchmark = Bench(arguments, Path(work))
        for section in arguments.only:
            SECTIONS[section](benchmark)
    if benchmark.bars and arguments.chart:  # Last, since matplotlib would add to every child's peak memory.
        draw(benchmark.bars, arguments.chart)


if __name__ == "__main__":
    main()
