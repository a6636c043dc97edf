"""The shards of a folder as one dataset."""

import operator
import os
from collections import Counter
from dataclasses import dataclass
from functools import reduce

from stream.errors import DataError, ResumeError, SettingsError, io_errors
from stream.model.stats import Stats
from stream.packing.accounting import fault_of_job
from stream.settings import PathLike
from stream.storage.paths import PRIVATE_FOLDER
from stream.storage.store import Store, open_store
from stream.stored.journal import read_manifests
from stream.stored.manifest import SPLIT_FOLDER, Manifest, Part

_NAMED = 32


@dataclass(frozen=True)
class Folder:
    """`problems` names each shard that is missing, unfinished or astray, or whose list of parts is damaged."""

    location: str
    store: Store
    manifests: list[Manifest]
    problems: list[str]

    @classmethod
    def open(cls, location: PathLike, *, brief: bool = False) -> "Folder":
        """A `brief` one knows neither its parts nor its inputs, which are most of a large manifest."""
        location = os.fspath(location)
        with io_errors(location, "read it"):
            store = open_store(location)
            try:
                manifests = read_manifests(store, location, brief=brief)
            except ResumeError as error:
                raise DataError(str(error)) from error
        if not manifests:
            raise DataError("no manifest.json here, so this is not a folder that streampack wrote", location)
        (first, reference), *_ = manifests.items()
        missing = [str(shard) for shard in range(first.shards) if (shard, first.shards) not in manifests]
        named = ", ".join(missing[:_NAMED]) + f" and {len(missing) - _NAMED} more" * (len(missing) > _NAMED)
        problems = [f"of {first.shards} shards, these have not begun or are missing: {named}"] if missing else []
        for names, manifest in manifests.items():
            who = f"shard {names.shard}/{names.shards}" if names.shards > 1 else "the run"
            if not manifest.complete:
                problems.append(f"{who} is unfinished" + ("" if brief else f" ({_how_far(manifest)})"))
            elif (listed := sum(part.bins for part in manifest.parts)) != manifest.stats.bins and not brief:
                problems.append(f"{who} wrote {manifest.stats.bins:,} bins, but its manifest lists {listed:,}")
            if differences := reference.differences(manifest):
                problems.append(f"{who} does not match shard {first.shard}/{first.shards}: {differences}")
        if first.shards > 1:
            problems += _unequal_readings([each for each in manifests.values() if each.is_shard])
        if first.shards > 1 and not (problems or reference.implied):  # What an earlier release finished must open.
            total = Stats.total([each.stats for each in manifests.values()], None)
            fault = fault_of_job(total, [each["name"] for each in reference.mix], reference.settings["validation"], {})
            problems += [str(fault)] if fault else []
        return cls(location, store, list(manifests.values()), problems)

    def require_finished(self) -> None:
        if self.problems:
            problems = "; ".join(self.problems[:8])
            raise DataError(f"{problems} (allow_unfinished=True reads what there is)", self.location)

    def parts(self, split: str | None = None) -> list[tuple[Manifest, Part]]:
        """Those of one split, or of all."""
        parts = [(each, part) for each in self.manifests for part in each.parts if split in (None, part.split)]
        was_asked_for = split == "validation" and self.manifests[0].settings.get("validation")
        if not (parts or was_asked_for or split in (None, "train")):
            raise SettingsError(f"it has no split {split!r}; --validation makes a second one", f"{self.location}: ")
        return parts


def folder_at(location: str) -> Folder | None:
    """None for a folder of another tool, since Spark and others name their files as we do."""
    try:
        return None if location.startswith(("http://", "https://")) else Folder.open(location)
    except DataError:
        if is_own_folder(location):
            raise
        return None


def home_of(location: str) -> str:
    """The output folder to which any parts in `location` belong."""
    parent, slash, name = location.rpartition("/")
    return (parent or slash or ".") if name == SPLIT_FOLDER and folder_at(location) is None else location


def is_own_folder(location: str) -> bool:
    return os.path.isdir(os.path.join(location, PRIVATE_FOLDER))


def _how_far(manifest: Manifest) -> str:
    inputs, parts = manifest.inputs, len(manifest.parts)
    done = f"{sum(each.done for each in inputs):,} of {len(inputs):,} inputs read"
    return f"{done}, {manifest.stats.records_read:,} records and {parts:,} part{'s' * (parts != 1)} committed"


def _unequal_readings(manifests: list[Manifest]) -> list[str]:
    """Shards that interleave the records of an input must have read the same ones."""
    names: dict[str, None] = {}
    if any(manifest.followed for manifest in manifests):
        # Each shard may have last seen a file under another name, so only the records are compared.
        finished = [[each for each in manifest.inputs if each.line] for manifest in manifests if manifest.complete]
        readings = [Counter((each.line, each.crc) for each in inputs) for inputs in finished]
        shared = reduce(operator.and_, readings) if readings else Counter()
        for inputs, own in zip(finished, readings, strict=True):
            names |= {each.name: None for each in inputs if own[each.line, each.crc] > shared[each.line, each.crc]}
        advice = "; if it is still there, run each shard again with --append"
    else:
        first: dict[tuple[str | None, str, int], tuple[int, int]] = {}
        for each in (each for manifest in manifests for each in manifest.inputs if each.done and not each.sample):
            if first.setdefault((each.source, each.name, each.append), (each.line, each.crc)) != (each.line, each.crc):
                names[each.name] = None
        advice = ""
    return [f"the shards did not read the same records from {name}{advice}" for name in names]
