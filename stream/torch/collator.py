"""Joins bins into the inputs of a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stream.errors import DataError, SettingsError, import_extra
from stream.formats.rows import OTHER_MASKS, bin_of
from stream.model.bins import Bin, Bins

torch: Any = import_extra("torch", "torch")

Row = Bin | Mapping[str, Any]
# All that training needs, in any of the formats, and the masks that must not be passed over.
COLUMNS = ("input_ids", "labels", "seq_lengths", "real_lengths", "seq_start_id", *OTHER_MASKS)


def collate(bins: Sequence[Row] | Row) -> dict[str, Any]:
    """Bins, or packed rows from `datasets`, as one row in the keywords of a transformers model.

    It holds `use_cache=False`, since sdpa and eager attention cross the boundaries between sequences when there is a
    cache. They also do so under an `attention_mask`, so add none.
    """
    joined = Bins.join([_as_bin(each) for each in ([bins] if isinstance(bins, Bin | Mapping) else bins)])
    row = Bin(joined.input_ids, joined.seq_lengths, joined.real_lengths, joined.loss_mask, None)
    boundaries, longest = torch.from_numpy(row.cu_seqlens), int(row.seq_lengths.max())
    return {
        "input_ids": torch.from_numpy(row.input_ids).long()[None],
        "labels": torch.from_numpy(row.labels).long()[None],
        "position_ids": torch.from_numpy(row.position_ids).long()[None],
        "seq_idx": torch.from_numpy(np.arange(len(row.seq_lengths), dtype=np.int32).repeat(row.seq_lengths))[None],
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }


def _as_bin(row: Row) -> Bin:
    if isinstance(row, Bin):
        return row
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
