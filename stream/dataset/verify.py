"""Checks a folder against its manifests, or one file against what is known of it."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from stream.dataset.folder import Folder, folder_at, home_of
from stream.dataset.outputs import BinFile, FolderPart, SingleFile
from stream.errors import DataError, io_errors
from stream.formats.counts import Counts
from stream.formats.reading import bins_in
from stream.model.bins import Bins, positions_of
from stream.model.layout import RowLayout
from stream.model.stats import Stats
from stream.packing.accounting import fault_of_job
from stream.settings import LARGEST_ID
from stream.storage.inputs import PART_NAME
from stream.stored.descriptions import description_of
from stream.stored.manifest import PART_STARTS, Manifest, Part
from stream.stored.parts import visible_sizes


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
        if none_packed := fault_of_job(total, [], None, {}):
            yield f"{folder.location}: {none_packed}"
        # Only now: while a run goes on, a part appears a moment before the manifest lists it.
        with io_errors(folder.location, "read it"):
            present = {name for name in visible_sizes(folder.store) if name.rpartition("/")[2].startswith(PART_STARTS)}
            described = description_of(folder.manifests, len(folder.manifests))
            wrong = [name for name, content in described.items() if folder.store.read(name) != content]
        for name in wrong:
            yield f"{folder.location}/{name}: it is missing or changed; run the command that packed the folder again"
        for name in sorted(present - {file.name for _, part in folder.parts() for file in part.files}):
            yield f"{folder.location}/{name}: no manifest lists this part"
    yield from (f"{folder.location}: {problem}" for problem in folder.problems)


def check_file(name: str) -> tuple[Counts, bool]:
    """What it holds, and whether its layout was there to check the rows against. Raises DataError at a fault."""
    file = SingleFile.named(name)
    if found := _as_part(file.file_names[0]):
        return _check_part(*found), True
    layout = file.layout()
    counts = _counted(file, layout or RowLayout(LARGEST_ID), None)
    if not counts.bins:
        raise DataError("it holds no bins", name)
    return counts, layout is not None


def _as_part(name: str) -> tuple[Folder, Manifest, Part] | None:
    location, _, base = name.rpartition("/")
    if PART_NAME.match(base) and (folder := folder_at(home_of(location or "."))):
        for manifest, part in folder.parts():
            if any(Path(file.name).name == base for file in part.files):
                return folder, manifest, part
        raise DataError("no manifest lists this part", name)
    return None


def _counted(file: BinFile, layout: RowLayout, max_sequences: int | None) -> Counts:
    counts = Counts()
    for run in file.runs():
        bins = run if isinstance(run, Bins) else Bins.join([run])
        if _fault_in(bins, layout, max_sequences):
            for row, packed in enumerate(bins_in([run]), counts.bins + 1):
                if fault := _fault_in(Bins.join([packed]), layout, max_sequences):
                    raise DataError(fault, file.name, row, "row")
        counts.add(bins, layout)
    return counts


def _check_part(folder: Folder, manifest: Manifest, part: Part) -> Counts:
    file = FolderPart.of(folder, manifest, part)
    counts = _counted(file, manifest.layout, manifest.settings["max_sequences"])
    for field, found in msgspec.structs.asdict(counts).items():
        if found != getattr(part, field):
            raise DataError(f"the manifest gives {field} as {getattr(part, field)}, but it is {found}", file.name)
    return counts


def _fault_in(packed: Bins, layout: RowLayout, max_sequences: int | None) -> str | None:
    """What is wrong with any of these rows. It is worded for one."""
    slots, bounds = packed.seq_lengths - layout.shift, np.array(packed.bounds)
    totals = np.add.reduceat(slots, bounds[:-1], dtype=np.int64).tolist()
    if (total := max(totals)) > layout.pack_size or (layout.pad and min(totals) != layout.pack_size):
        return f"it takes {total} slots, and the pack size is {layout.pack_size}"
    if (layout.pairs and packed.margins is None) or (layout.weighted and packed.loss_weights is None):
        return f"it has no {'margins' if layout.pairs else 'loss_weights'}"
    if max_sequences and (most := np.diff(bounds).max()) > max_sequences:
        return f"it has {most} sequences, more than --max-sequences"
    if layout.align > 1 and ((np.delete(slots, bounds[1:] - 1) if layout.pad else slots) % layout.align).any():
        return f"a sequence is not aligned to {layout.align}"
    if layout.vocab_size is not None and packed.input_ids.max() >= layout.vocab_size:
        return f"id {packed.input_ids.max()} is outside the vocabulary"
    if (packed.real_lengths < packed.seq_lengths).any():
        padding = positions_of(packed) >= packed.real_lengths.repeat(packed.seq_lengths)
        if (padding if packed.loss_mask is None else padding & packed.loss_mask).any():
            return "padding is trained"
    return None


def _account_fault(manifest: Manifest) -> str | None:
    stats, parts = manifest.stats, manifest.parts
    sums = {
        "tokens_held_out": (stats.tokens_held_out, sum(part.tokens for part in parts if part.split != "train")),
        "sequences": (stats.sequences, sum(part.sequences for part in parts)),
        "tokens_out": (stats.tokens_out, sum(part.tokens for part in parts)),
        "tokens_in": (stats.tokens_in, stats.tokens_out + stats.tokens_dropped),
        "records_read": (stats.records_read, stats.records_packed + sum(stats.records_dropped.values())),
    }
    wrong = (f"{name} is {said}, but adds up to {found}" for name, (said, found) in sums.items() if said != found)
    return next((f"the manifest's {each}" for each in wrong), None)
