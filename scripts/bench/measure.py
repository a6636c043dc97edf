"""Times whole processes in turns, so that a noisy machine slows every contender alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    # Those of the first process alone. That is the command's only if the shell was told to `exec` it.
    own_cpu_seconds: float
    busiest_thread_seconds: float
    megabytes: float
    largest_megabytes: float
    first_output: float
    result: dict[str, Any]


class _Sampler:
    """Samples the resident bytes of a process and all below it, where shared pages count once for each."""

    def __init__(self, pid: int) -> None:
        self._top, self._peak, self._has_ended = psutil.Process(pid), 0, threading.Event()
        self.busiest_thread = 0.0
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()

    def _sample(self) -> None:
        while not self._has_ended.wait(0.2):
            with suppress(psutil.Error):
                family = [self._top, *self._top.children(recursive=True)]
                self._peak = max(self._peak, sum(each.memory_info().rss for each in family))
                seconds = [each.user_time + each.system_time for each in self._top.threads()]
                self.busiest_thread = max(self.busiest_thread, *seconds, 0)

    def finish(self) -> int:
        self._has_ended.set()
        self._thread.join()
        return self._peak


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
                sampler = _Sampler(process.pid)
                output = os.read(process.stdout.fileno(), 1 << 20)
                first_output = time.perf_counter() - began
                while os.read(process.stdout.fileno(), 1 << 20):
                    pass
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
                seconds, own = time.perf_counter() - began, sum(psutil.Process(process.pid).cpu_times()[:2])
                summed = sampler.finish()
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                errors.seek(0)
                sys.exit(f"{self.name} failed:\n{errors.read().decode()[-3000:]}")
            reports = [json.loads(path.read_text()) for path in Path(folder).glob("stats*.json")]
        result = json.loads(output) if not reports else {"tokens": sum(each["tokens_out"] for each in reports)}
        if len(reports) == 1:
            result |= reports[0]
        # Sampling can miss the peak of the largest single process, which Linux gives in kilobytes.
        megabytes = max(summed / 1e6, largest := usage.ru_maxrss * 1024 / 1e6)
        cpu = usage.ru_utime + usage.ru_stime
        self.runs.append(Run(seconds, cpu, own, sampler.busiest_thread, megabytes, largest, first_output, result))
        return self.runs[-1]

    def median(self, measure: str) -> float:
        return float(statistics.median(getattr(run, measure) for run in self.runs))

    def over(self, other: "Contender", measure: str = "seconds") -> float:
        """The median of this one's figure over the other's in the same round."""
        pairs = zip(self.runs, other.runs, strict=False)
        return float(statistics.median(getattr(a, measure) / getattr(b, measure) for a, b in pairs))


def race(contenders: list[Contender], rounds: int, slow_rounds: int, *, agree: bool = True) -> None:
    for round in range(rounds):
        for contender in contenders:
            if not contender.is_slow or round < slow_rounds:
                print(f"  {contender.name}: {contender.run().seconds:.2f} s", file=sys.stderr)
    if agree:
        require_agreement(contenders)


def require_agreement(contenders: list[Contender]) -> None:
    counts = {each.name: {run.result["tokens"] for run in each.runs} for each in contenders if each.runs}
    if len(set().union(*counts.values())) > 1:
        sys.exit(f"the token counts disagree: {counts}")


def table(title: str, header: list[str], rows: Iterable[list[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
