"""Checks a folder against its manifests."""

from collections.abc import Iterator

import msgspec
import numpy as np

from stream.dataset.folder import Folder
from stream.errors import DataError, io_errors
from stream.formats.counts import Counts
from stream.model.bins import Bin, Bins
from stream.model.stats import Stats
from stream.packing.accounting import nothing_packed
from stream.stored.manifest import PART_STARTS, Manifest, Part


def find_faults(folder: Folder) -> Iterator[str]:
    """Each thing that is wrong with the folder, naming the part or shard."""
    for manifest, part in folder.parts():
        try:
            _check_part(folder, manifest, part)
        except DataError as error:
            yield str(error)
    for manifest in folder.manifests:
        if manifest.complete and (fault := _account_fault(manifest)):
            yield f"{folder.location}: {fault}"
    if not folder.problems:
        total = Stats.total([manifest.stats for manifest in folder.manifests], 1)
        if total.records_read and not total.records_packed:
            yield f"{folder.location}: {nothing_packed(total, None)}"
        # Only now: while a run goes on, a part appears a moment before the manifest lists it.
        with io_errors(folder.location, "read it"):
            present = {name for name in folder.store.sizes() if name.startswith(PART_STARTS)}
        for name in sorted(present - {file.name for _, part in folder.parts() for file in part.files}):
            yield f"{folder.location}/{name}: no manifest lists this part"
    yield from (f"{folder.location}: {problem}" for problem in folder.problems)


def _check_part(folder: Folder, manifest: Manifest, part: Part) -> None:
    name, counts = f"{folder.location}/{part.files[0].name}", Counts()
    for row, packed in enumerate(folder.read(manifest, part), 1):
        if fault := _row_fault(packed, manifest):
            raise DataError(fault, name, row, "row")
        counts.add(Bins.join([packed]), manifest.layout)
    for field, found in msgspec.structs.asdict(counts).items():
        if found != getattr(part, field):
            raise DataError(f"the manifest gives {field} as {getattr(part, field)}, but it is {found}", name)


def _row_fault(packed: Bin, manifest: Manifest) -> str | None:
    layout, slots = manifest.layout, packed.seq_lengths - manifest.layout.shift
    total = int(slots.sum())
    if total > layout.pack_size or (layout.pad and total != layout.pack_size):
        return f"it takes {total} slots, and the pack size is {layout.pack_size}"
    if len(slots) > (manifest.settings["max_sequences"] or len(slots)):
        return f"it has {len(slots)} sequences, more than --max-sequences"
    if (slots[: -1 if layout.pad else None] % layout.align).any():
        return f"a sequence is not aligned to {layout.align}"
    if layout.vocab_size is not None and packed.input_ids.max() >= layout.vocab_size:
        return f"id {packed.input_ids.max()} is outside the vocabulary"
    if layout.pads:
        padding = packed.position_ids >= np.repeat(packed.real_lengths, packed.seq_lengths)
        if (padding if packed.loss_mask is None else padding & packed.loss_mask).any():
            return "padding is trained"
    return None


def _account_fault(manifest: Manifest) -> str | None:
    stats, parts = manifest.stats, manifest.parts
    sums = {
        "bins": (stats.bins, sum(part.bins for part in parts)),
        "tokens_held_out": (stats.tokens_held_out, sum(part.tokens for part in parts if part.split != "train")),
        "sequences": (stats.sequences, sum(part.sequences for part in parts)),
        "tokens_out": (stats.tokens_out, sum(part.tokens for part in parts)),
        "tokens_in": (stats.tokens_in, stats.tokens_out + stats.tokens_dropped),
        "records_read": (stats.records_read, stats.records_packed + sum(stats.records_dropped.values())),
    }
    wrong = (f"{name} is {said}, but adds up to {found}" for name, (said, found) in sums.items() if said != found)
    return next((f"the manifest's {each}" for each in wrong), None)
