"""Keeps accelerate from saving a checkpoint that lacks a sampler's place.

`load_state` tells a sampler nothing unless it was registered, so training would go on from the first bin. That cannot
be seen when the checkpoint is loaded, only when it is saved.
"""

import gc
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from stream.errors import SettingsError


def guard_save_state(sampler: object, is_saved_apart: Callable[[], bool]) -> None:
    """From now on `save_state` fails if it would leave out `sampler`, which a prepared loader is drawing from."""
    kind = sys.modules["accelerate.accelerator"].Accelerator
    # Nothing leads from a prepared loader back to its accelerator.
    for accelerator in [each for each in gc.get_objects() if issubclass(type(each), kind)]:
        if any(_sampler_of(loader) is sampler for loader in getattr(accelerator, "_dataloaders", ())):
            accelerator.register_save_state_pre_hook(partial(_require_saved, accelerator, sampler, is_saved_apart))


def _sampler_of(loader: Any) -> object:
    while getattr(loader, "batch_sampler", None) is not None:
        loader = loader.batch_sampler
    return getattr(loader, "sampler", None)


def _require_saved(accelerator: Any, sampler: object, is_saved_apart: Callable[[], bool], *_: object) -> None:
    if not is_saved_apart() and not any(each is sampler for each in accelerator._custom_objects):
        raise SettingsError(
            "this checkpoint would lack the place in the data, so resuming would repeat bins: call "
            "accelerator.register_for_checkpointing(sampler) once, and sampler.finish_step() after each optimizer step"
        )
