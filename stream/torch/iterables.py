"""Iterable datasets that divide bins among ranks themselves: over a packed output, and over a live source."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, Unpack

from stream.dataset.calling_loader import calling_loader
from stream.dataset.indexed import BinDataset
from stream.dataset.permutation import Permutation
from stream.errors import DataError, SettingsError, import_extra
from stream.model.bins import Bin
from stream.options import Options
from stream.recipes import Recipe
from stream.running.api import pack
from stream.settings import PathLike, Settings
from stream.storage.listing import list_inputs

torch: Any = import_extra("torch", "torch")


class PackedDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """This rank's share of a finished output. Every rank gets `len(dataset)` bins, and `left_over` bins go to none.

    Each epoch has its own order over all bins, and its own bins left over. `seed=None` keeps the order of the files.
    A DataLoader's workers divide the share in the same way on every rank, so that ranks also get the same number of
    batches. Give every rank the same `num_workers`. Each may end on a short batch, so `len(loader)` can be too low.

    `rank` and `world_size` are by default those of `torch.distributed`. It divides the data itself, so on several ranks
    it refuses `Trainer` and `accelerator.prepare`. In one process they need `dispatch_batches=False`, which
    `TrainerMixin` sets.
    """

    def __init__(
        self,
        location: PathLike,
        *,
        split: str = "train",
        seed: int | None = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._rank, self._world_size = _place_among_ranks(rank, world_size)
        self._data, self._seed = BinDataset(location, split=split), seed
        self.left_over = len(self._data) % self._world_size
        # Persistent workers keep their first copy of the dataset, so only shared memory can tell them the epoch.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Call it on every rank, before iterating."""
        _refuse_division(self)
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._data) // self._world_size

    def __iter__(self) -> Iterator[Bin]:
        (worker, workers), share = _place_among_workers(), len(self)
        places = range(*(self._rank * share + share * edge // workers for edge in (worker, worker + 1)))
        indices = (
            places if self._seed is None else Permutation(len(self._data), self._seed, int(self._epoch)).along(places)
        )
        return map(self._data.__getitem__, indices)


class LiveDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Packs `source` during training, with the options of `stream.pack`. Each of a rank's workers packs one shard.

    Every rank needs the same source and the same number of workers. Each packs all of it and keeps its turn of the
    bins, so all end together, and each worker leaves less than one turn over.

    With `follow`, `max_wait` or a function of your own, two ranks might not make the same bins. Then each packs its own
    shards, and one that runs out raises `DataError`, since the others would wait for it for ever. So stop at
    a fixed step, or pack beforehand.

    Every pass has the same order. Only files or a list can be shared among workers. Ranks, `Trainer` and accelerate are
    as for `PackedDataset`. fastokens can hang in a process that was forked after its use, so such a worker warns and
    uses `tokenizers`; `multiprocessing_context="spawn"` keeps the faster engine.
    """

    def __init__(
        self, source: Any, *, rank: int | None = None, world_size: int | None = None, **options: Unpack[Options]
    ) -> None:
        settings = source.settings(options) if isinstance(source, Recipe) else Settings.of(options)
        if settings.shard is not None:
            raise SettingsError("LiveDataset chooses each worker's shard; give rank and world_size instead")
        self._rank, self._world_size = _place_among_ranks(rank, world_size)
        self._source, self._options, self._has_rejects = source, options, settings.rejects is not None
        of_sources = [each.settings(settings) for each in source.mix] if isinstance(source, Recipe) else [settings]
        self._is_repeatable = all(map(_is_repeatable, of_sources))

    def set_epoch(self, epoch: int) -> None:
        """Every pass has the same order."""
        _refuse_division(self)

    def __iter__(self) -> Iterator[Bin]:
        (worker, workers), ranks = _place_among_workers(), self._world_size
        if torch.utils.data.get_worker_info():
            self._require_rereadable()
        if workers * ranks > 1 and self._has_rejects:
            raise SettingsError("several workers or ranks would overwrite one another's rejects file")
        if self._is_repeatable or ranks == 1:
            with pack(self._source, **self._options | Options(shard=(worker, workers))) as run:
                yield from _turns(iter(run), self._rank, ranks)
            return
        shard = self._rank * workers + worker, ranks * workers
        with pack(self._source, **self._options | Options(shard=shard)) as run:
            yield from run
        raise DataError(
            f"rank {self._rank} has run out of bins, and the others may not have: with follow, max_wait or a function "
            "of your own, stop at an earlier step, or pack beforehand and use BinDataset"
        )

    def _require_rereadable(self) -> None:
        """A shard skips the records of the others, which loses them if the source itself deals them out to workers."""
        for each in list_inputs(self._source, follow=self._options.get("follow", False)):
            if each.size is None and not isinstance(each.items, list | tuple):
                raise SettingsError(
                    "workers can share files or a list, but no pipe or other iterable; use num_workers=0"
                )


def _is_repeatable(settings: Settings) -> bool:
    """Whether the bins follow from the source alone. A user's function may draw random numbers."""
    has_function = settings.prepare or settings.transform or settings.after
    return not (has_function or settings.follow or settings.max_wait is not None)


def _turns(bins: Iterator[Bin], rank: int, ranks: int) -> Iterator[Bin]:
    while len(turn := list(islice(bins, ranks))) == ranks:
        yield turn[rank]


def _refuse_division(dataset: object) -> None:
    """accelerate calls `set_epoch` before each pass, on every rank, and in the main process, where it can be seen."""
    loader, name = calling_loader(), type(dataset).__name__
    if loader.divides:
        raise SettingsError(f"{name} and accelerate or Trainer would both divide the bins; use BinDataset")
    if loader.dispatches:
        raise SettingsError(
            f"accelerate or Trainer would cut the packed batches of a {name} apart; use BinDataset, or in a single "
            "process set dispatch_batches=False"
        )


def _place_among_workers() -> tuple[int, int]:
    worker = torch.utils.data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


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
