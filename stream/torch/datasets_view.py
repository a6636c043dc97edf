"""A view of bins as a `datasets.Dataset`, the only kind of dataset that TRL takes."""

import uuid
from functools import partial
from typing import Any

import numpy as np

from stream.dataset.indexed import BinDataset
from stream.dataset.mix import BinMix
from stream.errors import import_extra
from stream.torch.collator import Sealed, is_ordinary


def as_dataset(data: BinDataset | BinMix) -> Any:
    """A `datasets.Dataset` of `input_ids`, `labels` and `seq_lengths`, which reads each bin when it is asked for.

    It holds only the bins' numbers, so its rows can be selected and shuffled, but not mapped or saved. The ids
    of a bin with weights or pairs can be read only by our own collators and mixins, since others would ignore those.
    """
    datasets, pyarrow = import_extra("datasets", "datasets"), import_extra("pyarrow", "datasets")
    # Trainers drop any column that a model does not take, so the numbers go by a name that every model does.
    numbers = pyarrow.table({"input_ids": np.arange(len(data))})
    kind = datasets.Dataset
    if isinstance(data, BinMix):
        from stream.torch.mix_view import MixView

        kind = MixView
    # Without a fingerprint, `datasets` would hash the whole table.
    view = kind(numbers, fingerprint=uuid.uuid4().hex).with_transform(partial(_read_rows, data))
    view.viewed = data  # For a sampler. A selection of its rows does not inherit it.
    return view


def _read_rows(data: BinDataset | BinMix, numbers: dict[str, list[int]]) -> dict[str, list[Any]]:
    bins = [data[number] for number in numbers["input_ids"]]
    ids = [each.input_ids.tolist() if is_ordinary(each) else Sealed(each) for each in bins]
    others = {name: [getattr(each, name).tolist() for each in bins] for name in ("labels", "seq_lengths")}
    return {"input_ids": ids, **others}
