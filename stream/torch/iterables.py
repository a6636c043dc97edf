"""Iterable datasets that divide bins among ranks themselves: over a packed output, and over a live source."""

import copy
import os
from collections.abc import Iterator
from typing import Any, Unpack

from stream.dataset.reader import BinReader
from stream.errors import SettingsError, import_extra
from stream.model.bins import Bin
from stream.options import Options
from stream.recipes import Recipe
from stream.running.api import pack
from stream.settings import PathLike, Settings
from stream.storage.listing import list_inputs

torch: Any = import_extra("torch", "torch")


class PackedDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """This rank's share of a finished output. Every rank gets `len(dataset)` bins, and `left_over` bins go to none.

    With a `seed`, each epoch has its own order and its own bins left over. A DataLoader's workers divide the share
    in the same way on every rank, so that ranks also get the same number of batches.
    """

    def __init__(
        self,
        location: PathLike,
        *,
        split: str = "train",
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        rank, world_size = _place_among_ranks(rank, world_size)
        self._reader = BinReader(location, split=split, rank=rank, world_size=world_size, seed=seed)
        self.left_over = self._reader.left_over  # This counts a single file's bins, once for all workers.
        # Persistent workers keep their first copy of the dataset, so only shared memory can tell them the epoch.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Call it on every rank, before iterating."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._reader)

    def __iter__(self) -> Iterator[Bin]:
        reader = copy.copy(self._reader)  # A pass keeps the epoch that it began with.
        reader.epoch = int(self._epoch)
        worker = torch.utils.data.get_worker_info()
        return reader.portion(worker.id, worker.num_workers) if worker else reader.portion(0, 1)


class LiveDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Packs `source` during training, with the options of `stream.pack`. Each worker of each rank packs one shard.

    Ranks get unequal numbers of bins, and a data-parallel job hangs when one runs out first. Stop at a fixed step,
    or pack beforehand and use PackedDataset. Every rank needs the same source and the same number of workers.
    """

    def __init__(
        self, source: Any, *, rank: int | None = None, world_size: int | None = None, **options: Unpack[Options]
    ) -> None:
        if (source.settings(options) if isinstance(source, Recipe) else Settings.of(options)).shard is not None:
            raise SettingsError("LiveDataset chooses each worker's shard; give rank and world_size instead")
        self._rank, self._world_size = _place_among_ranks(rank, world_size)
        self._source, self._options = source, options

    def __iter__(self) -> Iterator[Bin]:
        shard, shards, options = self._rank, self._world_size, self._options
        if worker := torch.utils.data.get_worker_info():
            self._require_rereadable()
            shard, shards = shard * worker.num_workers + worker.id, shards * worker.num_workers
        if shards > 1 and options.get("rejects") is not None:
            raise SettingsError("several workers or ranks would overwrite one another's rejects file")
        with pack(self._source, **options | Options(shard=(shard, shards))) as run:
            yield from run

    def _require_rereadable(self) -> None:
        """A shard skips the records of the others, which loses them if the source itself deals them out to workers."""
        for each in list_inputs(self._source, follow=self._options.get("follow", False)):
            if each.size is None and not isinstance(each.items, list | tuple):
                raise SettingsError(
                    "workers can share files or a list, but no pipe or other iterable; use num_workers=0"
                )


def _place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is not None or world_size is not None:
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise SettingsError(f"give a world_size and a rank from 0 to world_size - 1, not {rank} of {world_size}")
        return rank, world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if os.environ.get("WORLD_SIZE", "1") != "1":  # Otherwise every rank would train on the same bins, unnoticed.
        raise SettingsError("WORLD_SIZE is set: call init_process_group first, or give rank and world_size")
    return 0, 1
