"""How many workers the machine can hold, and whether a run would gain from them."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The run itself takes a tenth of the work or more, so further workers would only wait. Their threads use the rest.
_MOST_WORKERS = 16
_WORKER_BYTES = 150 << 20
# A loaded tokenizer takes up to so many times the size of its tokenizer.json.
_TOKENIZER_GROWTH = 25
# The limit, the use, and the part of that which is cache, in cgroups 2 and 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

_WINDOW_SECONDS = 0.5
# Starting workers takes about a second, and loading their tokenizers more.
_LEAST_SECONDS = 3


def usable_cores() -> int:
    """Within the process's affinity and its container's quota."""
    import loky

    return int(loky.cpu_count())


def free_memory(root: Path = Path("/")) -> int:
    """Within the limits of the process's cgroup and those above it, as Docker and Slurm set them."""
    import psutil

    return min([int(psutil.virtual_memory().available), *_cgroup_room(root)])


def _cgroup_room(root: Path) -> Iterator[int]:
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for controller, limit, used, cache in _CGROUP_FILES:
        for own in (Path(path.lstrip("/")) for names, path in groups if controller in names.split(",")):
            for folder in (root / "sys/fs/cgroup" / controller / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # No limit is written "max".
                    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    room = int((folder / limit).read_text()) - int((folder / used).read_text())
                    yield room + int(counts.get(cache, 0))


def affordable(cores: int, memory: int, tokenizer_bytes: int, *, is_text: bool) -> int:
    """0 where fewer than two would do. On a few cores, text is tokenized without the GIL as fast as it is parsed."""
    each = _WORKER_BYTES + _TOKENIZER_GROWTH * tokenizer_bytes
    count = min(cores - (cores > 4), _MOST_WORKERS, memory // 2 // each)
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
