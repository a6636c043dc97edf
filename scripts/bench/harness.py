"""What the sections share: the corpus, the tokenizers, and the commands that they time."""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import zstandard
from measure import Contender, race, table

from stream.reading.framing import framed
from stream.storage.compression import decompressed
from stream.storage.local import local_chunks

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_ROWS = 45_000


def records(file: Path) -> Iterator[dict[str, Any]]:
    for frames in framed(decompressed(local_chunks(str(file)), file.name), file.name, 1 << 30):
        yield from (json.loads(raw) for raw in frames.records if isinstance(raw, bytes))


class Bench:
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

    @cached_property
    def chats(self) -> str:
        with (file := self.work / "chats.jsonl").open("w") as lines:
            # The turns alone, so that no contender leaves out an answer for its rating.
            turns = ({"messages": record["messages"]} for record in records(self.arguments.chats))
            lines.writelines(json.dumps(row) + "\n" for row in islice(cycle(turns), CHAT_ROWS))
        return shlex.quote(str(file))

    def model(self, name: str) -> str:
        """Fetched in another process, since a child's peak memory starts from this one's."""
        code = f"from stream.tokenizer.model_files import find_model_files; print(find_model_files({name!r}).folder)"
        folder = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip()
        return shlex.quote(str(Path(folder).absolute()))  # Contenders run in folders of their own.

    def pack(self, flags: str, *, file: str = "", model: str = "", python: str = "", stats: str = "stats") -> str:
        options = f"--tokenizer {model or self.gpt2} --pack-size 2048 --overlong split --stats {stats}.json {flags}"
        return f"{python or self.new} -m stream pack {file or self.corpus} {options}"

    def peer(self, python: str, *arguments: str, script: str = "contenders.py") -> str:
        return " ".join([python, shlex.quote(str(Path(__file__).with_name(script))), *arguments])

    def race(self, title: str, contenders: list[Contender], rounds: int | None = None) -> None:
        race(contenders, rounds or self.arguments.rounds, self.arguments.slow_rounds)
        self.show(title, contenders)

    def show(self, title: str, contenders: list[Contender], pack_size: int = 2048) -> None:
        rows = []
        for each in filter(lambda each: each.runs, contenders):
            result = each.runs[0].result
            excess = f"{result['bins'] / -(-result['tokens'] // pack_size) - 1:.3%}" if "bins" in result else ""
            rows.append([each.name, f"{each.median('seconds'):.2f}", f"{each.over(contenders[0]):.2f}"])
            rows[-1] += [f"{each.median('megabytes'):.0f}", f"{each.median('first_output'):.1f}", excess]
        table(title, ["Contender", "Seconds", "Ratio", "Peak MB", "First output (s)", "Excess"], rows)

    def results(self, *arguments: str, rounds: int = 3) -> list[dict[str, Any]]:
        contender = Contender(arguments[0], self.peer(self.old, *arguments))
        return [contender.run().result for _ in range(min(rounds, self.arguments.rounds))]
