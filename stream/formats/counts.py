"""What one output file holds, for the manifest and for NeMo's metadata."""

from typing import TYPE_CHECKING, Any

import msgspec

from stream.packing.layout import Layout

if TYPE_CHECKING:
    from stream.packing.bins import Bins


class Counts(msgspec.Struct):
    """`tokens` leaves padding out. The last four are in slots or sequences, with padding, as a trainer sees them."""

    bins: int = 0
    sequences: int = 0
    tokens: int = 0
    slots: int = 0
    longest_sequence: int = 0
    most_sequences: int = 0
    emptiest_bin: int = 0

    def add(self, bins: "Bins", layout: Layout) -> None:
        import numpy as np

        slots = bins.seq_lengths - layout.shift
        per_bin = np.add.reduceat(slots, bins.bounds[:-1], dtype=np.int64)
        self.emptiest_bin = min(int(per_bin.min()), self.emptiest_bin if self.bins else layout.pack_size)
        self.bins += len(bins)
        self.sequences += len(slots)
        self.tokens += int(bins.real_lengths.sum())
        self.slots += int(per_bin.sum())
        self.longest_sequence = max(self.longest_sequence, int(slots.max()))
        self.most_sequences = max(self.most_sequences, int(np.diff(bins.bounds).max()))

    def nemo_metadata(self, file: str, pack_size: int) -> dict[str, Any]:
        """This file's entry in `{pack_size}_metadata.jsonl`. NeMo ignores `file`, by which a rerun finds its entry."""
        return {
            "dataset_max_seqlen": self.longest_sequence,
            "max_samples_per_bin": self.most_sequences,
            "min_packed_seqlen": self.emptiest_bin,
            "pack_size": pack_size,
            "packing_factor": round(self.sequences / max(self.bins, 1), 2),
            "packing_efficiency": round(100 * self.slots / max(self.bins * pack_size, 1), 2),
            "file": file,
        }
