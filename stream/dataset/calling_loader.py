"""Finds out what is drawing from a sampler or an iterable dataset.

Loaders tell them nothing, yet they divide them among ranks and run ahead of training, and either can repeat or lose
bins unnoticed. The call stack is the only place that shows them. An unknown loader is taken for a plain `for` loop.
"""

import inspect
import os
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass(frozen=True)
class Loader:
    # accelerate has prepared it, and so decides which rank gets what.
    is_prepared: bool
    # accelerate deals the batches out to several processes.
    divides: bool
    # accelerate reads all batches in one process, and cuts each tensor along its first dimension.
    dispatches: bool
    # accelerate passes over the first batches.
    skips: bool
    # It draws indices before training needs them.
    runs_ahead: bool
    # Its workers' batches come as they are ready.
    reorders: bool
    # torchdata's, which saves the sampler's state with each batch, and restores it only when the next pass begins.
    is_stateful: bool
    # The indices that it draws for one batch, or for one on each rank if it divides them.
    batch: int
    # What it reads with the indices, if that shows.
    dataset: Any


def calling_loader() -> Loader:
    callers = _callers()
    shard, dispatches = callers.get("BatchSamplerShard"), "DataLoaderDispatcher" in callers
    is_prepared = shard is not None or dispatches or "DataLoaderShard" in callers
    workers = callers.get("_MultiProcessingDataLoaderIter", callers.get("_StatefulMultiProcessingDataLoaderIter"))
    batch = getattr(callers.get("BatchSampler", callers.get("_BatchSamplerIterator")), "batch_size", 1)
    return Loader(
        is_prepared=is_prepared,
        divides=shard is not None or "IterableDatasetShard" in callers,
        dispatches=dispatches,
        skips="SkipBatchSampler" in callers,
        runs_ahead=is_prepared or workers is not None,
        reorders=not getattr(workers, "_in_order", True) and getattr(workers, "_num_workers", 0) > 1,
        is_stateful=any(name.startswith("_Stateful") for name in callers),
        batch=batch if shard is None or shard.split_batches else batch * shard.num_processes,
        dataset=next((each._dataset for each in callers.values() if hasattr(each, "_dataset")), None),
    )


def _callers() -> dict[str, Any]:
    """The loaders' objects whose methods are running, by the class that defines the method."""
    callers, frame = {}, inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(("torch.utils.data.", "torchdata.", "accelerate.")):
            callers[frame.f_code.co_qualname.partition(".")[0]] = frame.f_locals.get("self")
        frame = frame.f_back
    return callers


def is_shuffler(frame: FrameType | None, wrappers: int = 2) -> bool:
    """Whether it is that of a sampler of torch's that will shuffle, or of a wrapper's `__len__` that one calls."""
    if frame is None:
        return False
    if not frame.f_globals.get("__name__", "").startswith(
        ("torch.utils.data.sampler", "torch.utils.data.dist", "torchdata.")
    ):
        return bool(wrappers) and frame.f_code.co_name == "__len__" and is_shuffler(frame.f_back, wrappers - 1)
    name = frame.f_code.co_qualname
    return name.startswith("RandomSampler.") or (name == "DistributedSampler.__init__" and frame.f_locals["shuffle"])


def processes_in_job() -> int:
    """As far as torch or a launcher tells. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else 1
