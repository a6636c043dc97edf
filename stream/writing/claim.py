"""Becoming the one writer of a shard in a folder."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path

import msgspec

from stream.errors import ResumeError, SettingsError, io_errors
from stream.formats import FORMATS, layout_for, require_library
from stream.packing.binning import OpenBins
from stream.settings import DEFAULTS, PathLike, Settings
from stream.storage.paths import PRIVATE_FOLDER
from stream.storage.store import Store, open_store
from stream.stored.codec import decode_manifest
from stream.stored.journal import read_history, read_manifests
from stream.stored.manifest import MANIFEST_NAME, PART_STARTS, Manifest, Names
from stream.stored.state import ONE_PART, Buffers, as_begun, changes_since, default_part_bins, with_remedies
from stream.writing.commit import Committer
from stream.writing.sightings import Sightings

_SHARED_NAMES = re.compile(
    r"(part|validation)-\d+-of-\d+-\d+\..*|manifest-\d+-of-\d+\.json|\d+_metadata(-\d+-of-\d+)?\.jsonl"
)


def folder_settings(settings: Settings) -> Settings:
    """`settings` with the defaults of a folder filled in."""
    part_bins = settings.part_bins or (ONE_PART if FORMATS[settings.format or "jsonl"].reads_one_file else None)
    part_bins = part_bins or (settings.pack_size and default_part_bins(settings.pack_size))
    shard = settings.shard if settings.share[1] > 1 else None
    settings = replace(settings, format=settings.format or "jsonl", part_bins=part_bins, shard=shard)
    layout_for(settings)
    require_library(settings.format or "jsonl")
    return settings


@dataclass(frozen=True)
class ClaimedFolder:
    """`siblings` are manifests of other shards: one where this shard begins, and all where there are appends."""

    location: str
    names: Names
    store: Store
    committer: Committer
    scratch: Path
    siblings: list[Manifest]
    sightings: Sightings
    # The options that bad records have offered to any shard.
    offered: list[str]

    @property
    def manifest(self) -> Manifest:
        """That of the last commit, once there has been one."""
        assert self.committer.last
        return self.committer.last.manifest

    @property
    def is_of_earlier_release(self) -> bool:
        begun = [self.committer.last.manifest] if self.committer.last else self.siblings
        return any(each.implied for each in begun)

    def saved(self) -> Manifest | None:
        """The manifest to go on from."""
        manifest = self.committer.last.manifest if self.committer.last else None
        manifest = manifest and msgspec.structs.replace(manifest, offered=self.offered)
        if manifest is None or manifest.complete:
            return manifest
        with io_errors(self.location, "read it"):
            return msgspec.structs.replace(manifest, inputs=self.sightings.added_to(manifest.inputs))

    def buffers(self, rejects: PathLike | None) -> Buffers | None:
        """An append starts with no open bin, and adds to its list of `rejects`, which may be an earlier run's."""
        last = self.committer.last
        if last is None or not last.manifest.complete:
            return self.committer.load_buffers()
        before, known = last.manifest.settings["rejects"], last.manifest.rejects_bytes
        size = os.path.getsize(rejects) if rejects and os.path.isfile(rejects) else 0
        # What lies past the known length comes from an append that died before its first commit.
        if rejects and before and known is not None and os.path.realpath(rejects) == os.path.realpath(before):
            size = min(size, known)
        return Buffers(OpenBins(0, 0, []), rejects_bytes=size)


@contextmanager
def claim_folder(
    location: str, settings: Settings, reports: list[str], stopping: Callable[[], bool], preceding: Sequence[Manifest]
) -> Iterator[ClaimedFolder]:
    """`reports` are the other files that the run writes, which may lie in the folder.

    With `preceding` shards, the run is the one stream that goes on from the last.
    """
    names = Names(len(preceding), len(preceding) + 1) if preceding else Names(*settings.share)
    with ExitStack() as stack:
        with io_errors(location, "write to it"):
            store = open_store(location, stopping)
            refuse_foreign(store, location, names, settings, reports)
            _refuse_more_parts(store, location, settings)
            scratch = stack.enter_context(store.claim(names.private))
            committer = Committer(store, location, names)
            if preceding and committer.last:
                committer.require_parts(preceding)
                committer.last.manifest = _as_one_stream(preceding, committer.last.manifest)
            # Other shards' manifests are read only as far as they are needed, and once.
            for_offers, others = tee(() if preceding else _manifests(store, location, names))
            offered = _offered(for_offers, names, settings, committer)
            if committer.last is not None and _starts_afresh(committer.last.manifest, settings):
                committer.last = None
            last = committer.last.manifest if committer.last else None
            wanted = 1 if last is None else names.shards * bool(last.appends or settings.append)
            siblings = list(islice((each for each in others if not each.is_false_start), wanted))
        if settings.shard and not all(each.is_shard for each in siblings):
            raise ResumeError(f"{location}: this folder has been appended to as one stream, so leave out --shard")
        if last is not None and last.complete and settings.follow and not settings.append:
            raise ResumeError(f"{location}: this folder is finished, so --follow adds to it only with --append")
        yield ClaimedFolder(
            location, names, store, committer, scratch, siblings, Sightings(store, location, names), offered
        )


def _as_one_stream(preceding: Sequence[Manifest], last: Manifest) -> Manifest:
    """The last shard as if it had packed the inputs of all. Only a run that adds something stores it so."""
    if not last.is_shard:
        return last
    shards = [*preceding, last]
    inputs = {(was.append, was.name): was for each in shards for was in each.inputs}
    return msgspec.structs.replace(
        last,
        settings=last.settings | {"shard": None},
        inputs=[msgspec.structs.replace(inputs[key], stride=1, residues=(0,)) for key in sorted(inputs)],
        offered=sorted({name for each in shards for name in each.offered}),
    )


def _starts_afresh(last: Manifest, settings: Settings) -> bool:
    """A shard whose input is being repaired must keep its share of the files, so that one resumes."""
    is_repair = settings.shard and last.failed_in and not changes_since(last, as_begun(settings, last.settings))
    return last.is_false_start and not is_repair


def _offered(others: Iterator[Manifest], names: Names, settings: Settings, committer: Committer) -> list[str]:
    """All shards are looked at only for a command that differs from this shard's last, or from the first shard's."""
    own = [committer.last.manifest] if committer.last else []
    if names.shards == 1:
        return [name for each in own if not each.is_false_start for name in each.offered]
    known = own or list(islice(others, 1))
    now = settings.pinned()
    if any(
        each.mix or each.is_false_start or with_remedies(each.settings, now, DEFAULTS) != each.settings
        for each in known
    ):
        known += others
    return sorted({name for each in known for name in each.offered})


def _manifests(store: Store, location: str, names: Names) -> Iterator[Manifest]:
    """Those of the other shards."""
    for other in filter(None, map(Names.of_manifest, sorted(store.sizes()))):
        if other != names and (history := read_history(store, location, other)):
            yield history.manifest


def _refuse_more_parts(store: Store, location: str, settings: Settings) -> None:
    """These would leave NeMo a piece of the data. A folder that an earlier release began has several parts anyway."""
    causes = {"--shard": settings.shard, "--append": settings.append, "--max-wait": settings.max_wait is not None}
    cause = next((name for name, is_given in causes.items() if is_given), None)
    is_one = settings.part_bins == ONE_PART and FORMATS[settings.format or "jsonl"].reads_one_file
    begun = read_manifests(store, location).values() if cause and is_one else ()
    if cause and is_one and all(each.settings["part_bins"] == ONE_PART for each in begun):
        choices = "pack in another format and then pack that folder to nemo, or choose several with --part-bins"
        raise SettingsError(f"NeMo reads one file for each split, and {cause} makes several; {choices}")


def refuse_foreign(store: Store, location: str, names: Names, settings: Settings, reports: list[str]) -> None:
    """Refuse a folder that holds anything but other shards of the same count, unless it is already this run's."""
    own = {Path(path).name for path in reports if os.path.realpath(Path(path).parent) == os.path.realpath(location)}
    saved = FORMATS[settings.format or "jsonl"].saved_as
    for name in own:
        if MANIFEST_NAME.fullmatch(name) or name.startswith(PART_STARTS) or (saved and name in saved.names):
            raise SettingsError(f"{name} is one of the folder's own names; choose another for --stats or --rejects")
    visible, runs = store.sizes(), store.sizes(PRIVATE_FOLDER)
    counts = {int(match[1] or 1) for run in runs if (match := re.fullmatch(r"run(?:-\d+-of-(\d+))?", run))}
    counts |= {other.shards for name in visible if (other := Names.of_manifest(name))}
    if other_counts := counts - {names.shards}:
        count = min(other_counts)
        change = f"this folder has {count} shard{'s' * (count > 1)}, and this run would have {names.shards}"
        raise ResumeError(f"{location}: the settings changed: {change}; go on as it was begun, or start anew")
    if "checkpoint.json" in store.sizes(names.private):
        return
    if (stored := store.read(names.manifest)) is not None:
        decode_manifest(stored, f"{location}/{names.manifest}")
        return
    for name in sorted(visible):
        by_sibling = names.shards > 1 and (
            _SHARED_NAMES.fullmatch(name) or (runs and not name.startswith(("part", "validation-")))
        )
        if not name.startswith(".") and name not in {"lost+found", *own} and (names.is_part(name) or not by_sibling):
            raise ResumeError(f"{location}: holds files that this run did not write, such as {name}; use a new folder")
