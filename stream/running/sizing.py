"""How many processes the machine can hold, and whether a run would gain from workers."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stream.threads import allowed_cores

# The run itself takes a tenth of the work or more, so further workers would only wait. Their threads use the rest.
_MOST_WORKERS = 16
_PROCESS_BYTES = 150 << 20
# A loaded tokenizer takes up to so many times the size of its tokenizer.json.
_TOKENIZER_GROWTH = 25
# The controller, the limit, the use, and the parts of that which are page cache, in cgroups 2 and 1.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
# The controller, and the files that hold the quota and its period.
_CPU_FILES = (("", ("cpu.max",)), ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")))

_THREAD_VARIABLES = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")

_WINDOW_SECONDS = 0.5
# Starting workers takes about a second, and loading their tokenizers more.
_LEAST_SECONDS = 3


def usable_cores(root: Path = Path("/")) -> int:
    """Within the process's affinity, and the quotas of its cgroup and those above it."""
    return min([allowed_cores(), *_cgroup_cores(root)])


def free_memory(root: Path = Path("/")) -> int:
    """Within the limits of the process's cgroup and those above it, as Docker and Slurm set them."""
    import psutil

    return min([int(psutil.virtual_memory().available), *_cgroup_room(root)])


def _cgroup_cores(root: Path) -> Iterator[int]:
    for controller, names in _CPU_FILES:
        for folder in _cgroups(root, controller):
            with suppress(OSError, ValueError):  # No quota is written "max", or -1.
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                yield from [math.ceil(quota / period)] * (quota > 0)


def _cgroup_room(root: Path) -> Iterator[int]:
    for controller, limit, used, caches in _MEMORY_FILES:
        for folder in _cgroups(root, controller):
            with suppress(OSError, ValueError):  # No limit is written "max".
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield room + sum(int(counts.get(cache, 0)) for cache in caches)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for own in (Path(path.lstrip("/")) for names, path in groups if controller in names.split(",")):
        yield from (root / "sys/fs/cgroup" / controller / each for each in (own, *own.parents))


def process_bytes(tokenizer_bytes: int) -> int:
    return _PROCESS_BYTES + _TOKENIZER_GROWTH * tokenizer_bytes


def thread_variables(threads: int, *, overrides: bool = False) -> dict[str, str]:
    """An engine would start a thread for every core. Values that are set already stand, unless it `overrides`."""
    given = {} if overrides else os.environ
    return {name: given.get(name, str(threads)) for name in _THREAD_VARIABLES} | {"OPENBLAS_NUM_THREADS": "1"}


def affordable(cores: int, memory: int, tokenizer_bytes: int, *, is_text: bool) -> int:
    """0 where fewer than two would do. On a few cores, text is tokenized without the GIL as fast as it is parsed."""
    count = min(cores - (cores > 4), _MOST_WORKERS, memory // 2 // process_bytes(tokenizer_bytes))
    return count if count >= (4 if is_text else 2) else 0


class Pace:
    """Watches a run that has no workers, whose tokenizer took `loading` seconds to load."""

    def __init__(self, loading: float) -> None:
        self._needed = _LEAST_SECONDS + 3 * loading
        self._last: tuple[float, float, int] | None = None
        self._busy_seconds = 0.0
        # How many cores the run has lately kept busy.
        self.cores_used = 0.0

    def has_long_to_go(self, read: int, total: int | None, now: float | None = None, cpu: float | None = None) -> bool:
        """Whether it is busy, and not waiting for input or output, and will be for long enough to pay for workers.

        An input of unknown size is expected to last as long again as it has kept the run busy.
        """
        now, cpu = time.monotonic() if now is None else now, time.process_time() if cpu is None else cpu
        began, cpu_before, read_before = self._last = self._last or (now, cpu, read)
        if (seconds := now - began) < _WINDOW_SECONDS:
            return False
        self._last, self.cores_used = (now, cpu, read), (cpu - cpu_before) / seconds
        if self.cores_used < 0.7:
            self._busy_seconds = 0
            return False
        self._busy_seconds += seconds
        is_paced = total is not None and read > read_before
        left = ((total or 0) - read) * seconds / (read - read_before) if is_paced else self._busy_seconds
        return left >= self._needed
