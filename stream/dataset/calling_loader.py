"""Finds out what is drawing from a sampler.

Loaders tell a sampler nothing, yet they divide it among ranks and run ahead of training, and either can repeat or lose
bins unnoticed. The call stack is the only place that shows them. An unknown loader is taken for a plain `for` loop.
"""

import inspect
import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Loader:
    # accelerate has prepared it, and so decides which rank gets what.
    is_prepared: bool
    # accelerate deals the batches out to several processes.
    divides: bool
    # It draws indices before training needs them.
    runs_ahead: bool
    # torchdata's, which saves the sampler's state with each batch, and restores it only when the next pass begins.
    is_stateful: bool


def calling_loader() -> Loader:
    classes, frame = set(), inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(("torch.utils.data.", "torchdata.", "accelerate.")):
            classes.add(frame.f_code.co_qualname.partition(".")[0])
        frame = frame.f_back
    divides = bool(classes & {"BatchSamplerShard", "DataLoaderDispatcher"})
    is_prepared = divides or "DataLoaderShard" in classes
    has_workers = bool(classes & {"_MultiProcessingDataLoaderIter", "_StatefulMultiProcessingDataLoaderIter"})
    return Loader(
        is_prepared, divides, is_prepared or has_workers, any(name.startswith("_Stateful") for name in classes)
    )


def processes_in_job() -> int:
    """As far as torch or a launcher tells. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else 1
