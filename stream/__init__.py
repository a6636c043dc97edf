"""streampack: compressed JSONL in, fixed-size rows of tokens out, while the input is still arriving."""

import importlib
from typing import TYPE_CHECKING, Any

from stream.errors import DataError, ResumeError, SettingsError, StreamError

if TYPE_CHECKING:
    from stream import nemo, stages
    from stream.api import PackRun, pack, pack_to_file, pack_to_folder
    from stream.batches import Batch
    from stream.folder.dataset import BinReader
    from stream.packing.bins import Bin
    from stream.packing.manager import BinManager, pack_lengths
    from stream.settings import Settings
    from stream.stats import Stats

# The command line imports this package too, and its --help must not wait for NumPy.
_HOMES = {
    "stream.api": ("PackRun", "pack", "pack_to_file", "pack_to_folder"),
    "stream.batches": ("Batch",),
    "stream.folder.dataset": ("BinReader",),
    "stream.packing.bins": ("Bin",),
    "stream.packing.manager": ("BinManager", "pack_lengths"),
    "stream.settings": ("Settings",),
    "stream.stats": ("Stats",),
}

__all__ = [
    "Batch",
    "Bin",
    "BinManager",
    "BinReader",
    "DataError",
    "PackRun",
    "ResumeError",
    "Settings",
    "SettingsError",
    "Stats",
    "StreamError",
    "nemo",
    "pack",
    "pack_lengths",
    "pack_to_file",
    "pack_to_folder",
    "stages",
]


def __getattr__(name: str) -> Any:
    if name in ("nemo", "stages", "torch"):
        return importlib.import_module(f"stream.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module 'stream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
