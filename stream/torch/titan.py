"""Bins for torchtitan 0.4. Only this module needs it, so `stream.torch` does not import it."""

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from stream.dataset.indexed import BinDataset
from stream.dataset.mix import BinMix, mix_in
from stream.dataset.sampler import BinSampler
from stream.errors import SettingsError, import_extra
from stream.model.bins import Bin
from stream.torch.collator import is_ordinary

__all__ = ["BinLoader"]

titan_collators: Any = import_extra("torchtitan.components.data.collators", "torchtitan")
titan_dataset: Any = import_extra("torchtitan.components.data.dataset", "torchtitan")
titan_loader: Any = import_extra("torchtitan.components.data.loader", "torchtitan")
titan_types: Any = import_extra("torchtitan.components.data.types", "torchtitan")

log = logging.getLogger("stream")

# Microbatches that are read while the model trains, each in a thread, since a bucket is slow to answer.
_AHEAD = 4


class BinLoader(titan_loader.BaseDataLoader):  # type: ignore[misc]
    """A microbatch holds one bin for each `max_context_length` of its tokens, in the order of a `BinSampler`.

    The state is that sampler's, and the same on every rank. So a checkpoint resumes on any number of ranks.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan_loader.BaseDataLoader.Config):  # type: ignore[misc]
        dataset: BinDataset | BinMix
        seed: int = 0
        # One epoch follows another, though a mix has only one. torchtitan's validator sets this itself.
        repeat: bool = True

        def to_dict(self) -> Any:
            """torchtitan logs this, and warns of what JSON cannot hold."""
            named: Any = f"{type(self.dataset).__name__} of {len(self.dataset):,} bins"
            return titan_loader.BaseDataLoader.Config.to_dict(replace(self, dataset=named))

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        tokenizer: object = None,
        **unused: object,
    ) -> None:
        self._bins, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise SettingsError(
                f"a microbatch holds whole bins, so its {num_tokens_per_microbatch:,} tokens must be a multiple of "
                f"max_context_length, {max_context_length:,}"
            )
        if not len(config.dataset):
            raise SettingsError("the dataset has no bins")
        self.max_num_documents = config.max_num_documents
        self._data, self._slots = config.dataset, max_context_length
        self._repeats = config.repeat and mix_in(config.dataset) is None
        self._order = BinSampler(config.dataset, seed=config.seed, rank=dp_rank, world_size=dp_world_size)
        # The sampler runs ahead. This is where training is.
        self._state = self._order.state_dict()
        context = titan_types.DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = titan_collators.TextCollator.Config().build(context=context)
        self._readers = ThreadPoolExecutor(_AHEAD, "streampack-titan")
        if 2 * max(len(self._data[each].input_ids) for each in range(min(len(self._data), 8))) <= self._slots:
            log.warning("the first bins fill no more than half of max_context_length; make that the pack size")

    def __iter__(self) -> Iterator[Any]:
        self._order.load_state_dict(self._state)
        indices = self._indices()
        waiting = deque[tuple[Future[list[Any]], dict[str, int]]]()
        while True:
            while len(waiting) < _AHEAD and (chosen := list(islice(indices, self._bins))):
                waiting.append((self._readers.submit(self._rows, chosen), self._order.state_dict()))
            if not waiting:
                return
            rows, state = waiting.popleft()
            microbatch = self._collate(rows.result())  # In this thread, whose device its pinned memory belongs to.
            self._state = state
            yield microbatch

    def _indices(self) -> Iterator[int]:
        epoch = self._order.epoch
        while self._repeats or not epoch:
            self._order.set_epoch(epoch)
            yield from self._order
            epoch += 1

    def _rows(self, indices: list[int]) -> list[Any]:
        rows = [self._shifted(self._data[index]) for index in indices]
        sequences = sum(int((row.positions == 0).sum()) for row in rows)
        if sequences > (self.max_num_documents or sequences):
            raise SettingsError(
                f"a microbatch has {sequences:,} sequences, and max_num_documents is {self.max_num_documents:,}: "
                f"raise that, or pack with --max-sequences {max(1, (self.max_num_documents or 0) // self._bins)}"
            )
        return rows

    def _shifted(self, packed: Bin) -> Any:
        """Each token but a sequence's last, with the next as its label. The bin's own padding is left out."""
        if not is_ordinary(packed):
            raise SettingsError("torchtitan's loss has no place for preference pairs or loss weights")
        positions = packed.position_ids
        [inputs] = np.nonzero(positions < (packed.real_lengths - 1).repeat(packed.seq_lengths))
        if len(inputs) > self._slots:
            raise SettingsError(
                f"a bin takes {len(inputs):,} slots, and max_context_length is {self._slots:,}: make that the pack size"
            )
        columns = {"input_ids": packed.input_ids[inputs], "labels": packed.labels[inputs + 1]}
        columns["positions"] = positions[inputs]
        return titan_dataset.TextSequence(**{name: each.astype(np.int64) for name, each in columns.items()})

    def state_dict(self) -> dict[str, int]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """One of other data or another seed is refused."""
        self._order.load_state_dict(state_dict)
        self._state = dict(state_dict)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
