"""streampack: compressed JSONL in, fixed-size rows of tokens out, while the input is still arriving."""

import importlib
from typing import TYPE_CHECKING, Any

from stream.errors import DataError, ResumeError, SettingsError, StreamError

if TYPE_CHECKING:
    from stream import nemo, stages
    from stream import torch as torch
    from stream.dataset.indexed import BinDataset
    from stream.dataset.mix import BinMix, Phase
    from stream.dataset.reader import BinReader
    from stream.dataset.sampler import BinSampler
    from stream.model.batches import Batch, Reject
    from stream.model.bins import Bin, Bins
    from stream.model.columns import Columns
    from stream.model.layout import RowLayout
    from stream.model.records import Chat, Completion, Pair, Sequence, Tokens
    from stream.model.sources import Source
    from stream.model.stats import SourceStats, Stats
    from stream.options import Options, SourceOptions
    from stream.packing.manager import BinManager, pack_lengths
    from stream.recipe_files import load_recipe
    from stream.recipes import Recipe, RecipeSource
    from stream.running.api import pack, pack_to_file, pack_to_file_sync, pack_to_folder, pack_to_folder_sync
    from stream.running.iterator import PackRun
    from stream.settings import Settings

# The command line imports this package too, and its --help must not wait for NumPy.
_HOMES = {
    "stream.dataset.indexed": ("BinDataset",),
    "stream.dataset.mix": ("BinMix", "Phase"),
    "stream.dataset.reader": ("BinReader",),
    "stream.dataset.sampler": ("BinSampler",),
    "stream.model.batches": ("Batch", "Reject"),
    "stream.model.bins": ("Bin", "Bins"),
    "stream.model.columns": ("Columns",),
    "stream.model.layout": ("RowLayout",),
    "stream.model.records": ("Chat", "Completion", "Pair", "Sequence", "Tokens"),
    "stream.model.sources": ("Source",),
    "stream.model.stats": ("SourceStats", "Stats"),
    "stream.options": ("Options", "SourceOptions"),
    "stream.recipe_files": ("load_recipe",),
    "stream.recipes": ("Recipe", "RecipeSource"),
    "stream.packing.manager": ("BinManager", "pack_lengths"),
    "stream.running.api": ("pack", "pack_to_file", "pack_to_file_sync", "pack_to_folder", "pack_to_folder_sync"),
    "stream.running.iterator": ("PackRun",),
    "stream.settings": ("Settings",),
}

__all__ = [
    "Batch",
    "Bin",
    "BinDataset",
    "BinManager",
    "BinMix",
    "BinReader",
    "BinSampler",
    "Bins",
    "Chat",
    "Columns",
    "Completion",
    "DataError",
    "Options",
    "PackRun",
    "Pair",
    "Phase",
    "Recipe",
    "RecipeSource",
    "Reject",
    "ResumeError",
    "RowLayout",
    "Sequence",
    "Settings",
    "SettingsError",
    "Source",
    "SourceOptions",
    "SourceStats",
    "Stats",
    "StreamError",
    "Tokens",
    "load_recipe",
    "nemo",
    "pack",
    "pack_lengths",
    "pack_to_file",
    "pack_to_file_sync",
    "pack_to_folder",
    "pack_to_folder_sync",
    "stages",
]

if not TYPE_CHECKING:  # A type checker would take any misspelled name for one that this supplies.

    def __getattr__(name: str) -> Any:
        if name in ("nemo", "stages", "torch"):
            return importlib.import_module(f"stream.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(home), name)
        raise AttributeError(f"module 'stream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
