"""Joins bins into the inputs of a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from stream.errors import DataError, SettingsError, import_extra
from stream.formats.rows import EXTRAS, OTHER_MASKS, bin_of
from stream.model.bins import Bin, offsets, weights_of
from stream.model.records import IGNORED_LABEL

torch: Any = import_extra("torch", "torch")

Row = Bin | Mapping[str, Any]
Batch = dict[str, Any]
# All that training needs, in any of the formats, and the masks that must not be passed over.
COLUMNS = ("input_ids", "labels", "seq_lengths", "real_lengths", "seq_start_id", *EXTRAS, *OTHER_MASKS)
# What a batch may hold beside the keywords of a model.
_FOR_THE_LOSS = ("labels", "answer_mask", *EXTRAS)


def collate(bins: Sequence[Row] | Row) -> dict[str, Any]:
    """Bins, or packed rows from `datasets`, as one row in the keywords of a transformers model.

    It holds `use_cache=False`, since sdpa and eager attention cross the boundaries between sequences when there is a
    cache. They also do so under an `attention_mask`, so add none.

    If any bin has weights, it holds `loss_weights` in place of `labels`, so that a model cannot give an unweighted
    loss. `TrainerMixin` and `weighted_loss` apply them. Rows of pairs are refused.
    """
    rows = _as_bins(bins)
    if any(each.margins is not None for each in rows):
        raise SettingsError(
            "these rows hold preference pairs, so the rejected answers would be trained too; use "
            "stream.torch.PairsMixin or collate_pairs, or pack with --train-on chosen"
        )
    if any(each.loss_weights is not None for each in rows):
        return _flat(rows) | {"loss_weights": _joined(map(weights_of, rows))[None]}
    return _flat(rows) | {"labels": _joined(each.labels for each in rows).long()[None]}


def collate_pairs(bins: Sequence[Row] | Row) -> dict[str, Any]:
    """Rows of pairs as one row, without their padding, for `pair_log_probs`.

    It holds the keywords of `collate`, with `answer_mask` in place of `labels`, and each pair's number in `margins`.
    """
    rows = _as_bins(bins)
    if any(each.margins is None for each in rows):
        raise SettingsError("these rows hold no preference pairs; pack them with --train-on pairs")
    unpadded = [_unpadded(each) for each in rows]
    answers = _joined(each.labels for each in unpadded)[None] != IGNORED_LABEL
    return _flat(unpadded) | {"answer_mask": answers, "margins": _joined(each.margins for each in rows).float()}


def model_inputs(batch: Batch) -> Batch:
    return {name: each for name, each in batch.items() if name not in _FOR_THE_LOSS}


def is_ordinary(row: Row) -> bool:
    """Whether its ids, lengths and labels are all that training needs of it."""
    if not isinstance(row, Mapping):
        return all(getattr(row, name, None) is None for name in EXTRAS)
    return not isinstance(row.get("input_ids"), Sealed) and all(row.get(name) is None for name in EXTRAS)


@dataclass(frozen=True)
class Sealed:
    """Stands for the ids of a bin that is not ordinary, so that a collator that would drop its other columns fails."""

    bin: Bin

    def __len__(self) -> NoReturn:
        if self.bin.margins is None:
            raise SettingsError("this would ignore the rows' loss weights; train with stream.torch.TrainerMixin")
        raise SettingsError("this would train on the rejected answers of pairs; train with stream.torch.PairsMixin")

    def __getitem__(self, index: Any) -> NoReturn:
        self.__len__()


def _flat(rows: list[Bin]) -> Batch:
    lengths = np.concatenate([each.seq_lengths for each in rows])
    boundaries, longest = torch.from_numpy(offsets(lengths)).int(), int(lengths.max())
    return {
        "input_ids": _joined(each.input_ids for each in rows).long()[None],
        "position_ids": _joined(each.position_ids for each in rows).long()[None],
        "seq_idx": torch.from_numpy(np.arange(len(lengths), dtype=np.int32).repeat(lengths))[None],
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }


def _joined(arrays: Iterable[Any]) -> Any:
    return torch.from_numpy(np.concatenate(list(arrays)))


def _unpadded(row: Bin) -> Bin:
    real = row.position_ids < row.real_lengths.repeat(row.seq_lengths)
    return Bin(row.input_ids[real], row.real_lengths, row.real_lengths, row.labels[real] != IGNORED_LABEL, None)


def _as_bins(rows: Sequence[Row] | Row) -> list[Bin]:
    return [_as_bin(each) for each in ([rows] if isinstance(rows, Bin | Mapping) else rows)]


def _as_bin(row: Row) -> Bin:
    if isinstance(row, Bin):
        return row
    if isinstance(ids := row.get("input_ids"), Sealed):
        return ids.bin
    cells = {name: np.asarray(row[name]) for name in COLUMNS if row.get(name) is not None}
    if "seq_lengths" not in cells and "seq_start_id" not in cells:
        raise SettingsError(
            "a row has no seq_lengths, so its sequences would run together. Trainer drops that column unless it has "
            "stream.torch.TrainerMixin or remove_unused_columns=False"
        )
    try:
        return bin_of(cells)
    except KeyError as error:
        raise DataError(f"a row has no {error.args[0]}") from error
    except (TypeError, ValueError) as error:
        raise DataError(f"a row is not a packed bin: {error}") from error
