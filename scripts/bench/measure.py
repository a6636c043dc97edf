"""Times whole processes in turns, so that a noisy machine slows every contender alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    megabytes: float
    first_output: float
    result: dict[str, Any]


@dataclass
class Contender:
    """A shell command, run in an empty folder. It reports in stats.json, or else on stdout."""

    name: str
    command: str
    # A slow contender sits out the later rounds.
    is_slow: bool = False
    runs: list[Run] = field(default_factory=list)

    def run(self) -> Run:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as errors:
            began = time.perf_counter()
            with subprocess.Popen(
                self.command, shell=True, cwd=folder, stdout=subprocess.PIPE, stderr=errors
            ) as process:
                assert process.stdout
                output = os.read(process.stdout.fileno(), 1 << 20)
                first_output = time.perf_counter() - began
                while os.read(process.stdout.fileno(), 1 << 20):
                    pass
                _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
            if status:
                errors.seek(0)
                sys.exit(f"{self.name} failed:\n{errors.read().decode()[-3000:]}")
            reports = [json.loads(path.read_text()) for path in Path(folder).glob("stats*.json")]
        result = json.loads(output) if not reports else {"tokens": sum(each["tokens_out"] for each in reports)}
        if len(reports) == 1:
            result |= reports[0]
        # The peak of the largest single process, which Linux gives in kilobytes.
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        self.runs.append(Run(seconds, usage.ru_utime + usage.ru_stime, megabytes, first_output, result))
        return self.runs[-1]

    def median(self, measure: str) -> float:
        return float(statistics.median(getattr(run, measure) for run in self.runs))

    def over(self, other: "Contender", measure: str = "seconds") -> float:
        """The median of this one's figure over the other's in the same round."""
        pairs = zip(self.runs, other.runs, strict=False)
        return float(statistics.median(getattr(a, measure) / getattr(b, measure) for a, b in pairs))


def race(contenders: list[Contender], rounds: int, slow_rounds: int) -> None:
    for round in range(rounds):
        for contender in contenders:
            if not contender.is_slow or round < slow_rounds:
                print(f"  {contender.name}: {contender.run().seconds:.2f} s", file=sys.stderr)
    counts = {each.name: {run.result["tokens"] for run in each.runs} for each in contenders if each.runs}
    if len(set().union(*counts.values())) > 1:
        sys.exit(f"the token counts disagree: {counts}")


def table(title: str, header: list[str], rows: Iterable[list[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
