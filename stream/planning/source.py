"""The plan of one source: which inputs it has, where this run starts in each, and what its records are."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stream.dataset.packed_inputs import list_with_packed
from stream.errors import DataError, ResumeError, SettingsError
from stream.formats import FORMATS
from stream.model.positions import InputPosition
from stream.model.samples import Sample
from stream.model.stats import SourceStats, Stats
from stream.parsing.parser import Opening
from stream.parsing.prepare import with_previews
from stream.parsing.shapes import FINE_TUNING
from stream.planning.appends import new_inputs, recalled
from stream.planning.first_record import frame_source, peek
from stream.planning.text_units import refuse_unclear_texts
from stream.reading.schedule import Past, Schedule, following, resumed, start_of
from stream.reading.shards import BY_RECORD, Division, listing_of, share_of
from stream.reading.sizes import is_measurable, record_bytes
from stream.recipes import RecipeSource
from stream.settings import PathLike, Settings, Shape
from stream.storage.data_frames import Rows
from stream.storage.inputs import QUEUE, Input
from stream.storage.listing import require_known, without_links
from stream.storage.paths import refuse_overwriting
from stream.stored.manifest import Manifest, is_complete
from stream.stored.state import Ledger


@dataclass(frozen=True)
class Earlier:
    """Where the run before this one ended, the manifests of other shards, and what their bad records have offered."""

    saved: Ledger | None = None
    siblings: Sequence[Manifest] = ()
    offered: Sequence[str] = ()
    # The run has a folder, in which the two splits of a packed input stay apart.
    keeps_splits: bool = False

    @property
    def ledger(self) -> Ledger | None:
        """A shard that begins does so as the others did."""
        return self.saved or next(iter(self.siblings), None)


@dataclass(frozen=True)
class SourcePlan:
    source: RecipeSource
    settings: Settings
    # Its inputs come once for each epoch.
    schedule: Schedule
    # The shape that the flags give, or that the source has had so far.
    shape: Shape | None
    # What its first record decides, for a shard or a mix that must know before reading it.
    opening: Opening | None
    # In a recipe or for a sample, an estimate for one epoch of this shard, if it can be made.
    record_bytes: int | None
    # Where its sample stands, if it is sampled.
    sample: Sample | None = None

    @property
    def break_in_pass(self) -> str | None:
        """Why a user's function will not see each of the source's records once and in order, if it will not."""
        if any(start.line or start.sample for start in self.schedule.starts):
            return "going on from an earlier run"
        return "shards" if self.settings.share[1] > 1 else "epochs" if self.source.epochs > 1 else None

    @property
    def has_masks(self) -> bool:
        if self.opening is None:  # A stream's first record cannot be seen in advance, so it may have.
            is_stream = any(each.is_stream for each in self.schedule.listed)
            return is_stream and not FORMATS[self.settings.format or "jsonl"].has_documents
        return self.settings.train_on != "all" if self.opening.shape in FINE_TUNING else bool(self.opening.masked)


def plan_source(
    source: RecipeSource,
    listed: list[Input],
    settings: Settings,
    earlier: Earlier,
    protected_paths: tuple[PathLike, ...],
) -> SourcePlan:
    saved, settings = earlier.saved, with_previews(settings)
    if not earlier.ledger or settings.append:
        packed = {was.name for ledger in filter(None, (saved, *earlier.siblings)) for was in ledger.inputs}
        refuse_unclear_texts(listed, settings, packed)
    refuse_overwriting([each.name for each in listed if each.items is None], protected_paths)
    counts = (saved.stats.by_source.get(source.name) if source.name else saved.stats) if saved else None
    schedule = (
        _going_on(source, listed, settings, saved, earlier.siblings) if saved else _fresh(source, listed, settings)
    )
    shape: Any = settings.given_shape or (counts and counts.shape)
    # Shards that interleave records all see the first one anyway.
    sees_first = schedule.division.division == BY_RECORD and not (settings.share[1] > 1 and _is_fair(listed, settings))
    is_settled = not source.name and (sees_first or (counts and counts.records_packed))
    size = (
        _size(source, listed, settings, counts) if source.name or (_is_fair(listed, settings) and not saved) else None
    )
    return SourcePlan(source, settings, schedule, shape, None if is_settled else peek(listed, settings), size)


def can_sample(listed: list[Input], settings: Settings) -> bool:
    return settings.take != "start" and not settings.follow and all(map(is_measurable, listed))


def list_source(source: RecipeSource, settings: Settings, earlier: Earlier) -> list[Input]:
    saved = earlier.saved
    is_feed = settings.follow or bool(saved and saved.followed)
    try:
        asks = not earlier.ledger or settings.append
        listed = list_with_packed(source.inputs, settings, follow=is_feed, asks=asks, keeps_splits=earlier.keeps_splits)
        if source.name:
            _require_mixable(source, listed)
    except (SettingsError, DataError) as error:
        error.args = (f"source {source.name!r}: {error}",) if source.name else error.args
        raise
    if saved and is_feed and not settings.follow:  # A feed may be empty by now, but a mistyped one must not finish.
        require_known(source.inputs, {each.name for each in saved.inputs})
    # The first release read a file once for each link to it, and a run that began so must go on so.
    if earlier.ledger and not is_feed and earlier.ledger.plan.listing == listing_of(listed):
        return listed
    return without_links(listed)


def _require_mixable(source: RecipeSource, listed: list[Input]) -> None:
    if any(each.name == QUEUE for each in listed):
        raise SettingsError("a recipe cannot mix a queue")
    if source.epochs != 1 and any(
        each.is_stream and not isinstance(each.items, list | tuple | Rows) for each in listed
    ):
        raise SettingsError(f"it can be read only once, so it cannot have {source.epochs} epochs")


def _is_fair(listed: list[Input], settings: Settings) -> bool:
    """A budget is to be a sample of these inputs."""
    return bool(settings.max_tokens) and can_sample(listed, settings)


def share_of_source(source: RecipeSource, listed: list[Input], settings: Settings) -> tuple[list[Input], Division]:
    # Shards have equal parts of a budget, and the first to use up a weighted source ends. So theirs must be even.
    is_even = source.weight is not None or _is_fair(listed, settings)
    return share_of(listed, *settings.share, even=is_even, alike=is_even and can_sample(listed, settings))


def _fresh(source: RecipeSource, listed: list[Input], settings: Settings) -> Schedule:
    if settings.follow:
        return following(listed, settings, [], Division(listing_of(listed), BY_RECORD))
    share, division = share_of_source(source, listed, settings)
    inputs = share * math.ceil(source.epochs)
    starts = [replace(start_of(each), source=source.name or None) for each in inputs]
    return Schedule(listed, starts, dict(enumerate(inputs)), division)


def _going_on(
    source: RecipeSource, listed: list[Input], settings: Settings, saved: Ledger, siblings: Sequence[Manifest]
) -> Schedule:
    if saved.followed or settings.follow:
        return _following_on(listed, settings, saved)
    own = [was for was in saved.inputs if (was.source or "") == source.name]
    # A recipe's ledger has the division of all its sources in one.
    share, division = share_of_source(source, listed, settings) if source.name else ([], saved.plan)
    if source.name:
        own = _respelled(own, share * math.ceil(source.epochs))
    past = Past(own, division, saved.appends, is_complete(saved), saved.failed_in)
    if not (saved.appends or settings.append):
        schedule = resumed(listed * math.ceil(source.epochs), listed, settings, past)
        return dataclasses.replace(schedule, listed=listed)
    schedule = resumed(listed, new_inputs(listed, settings, saved, siblings, frame_source(settings)), settings, past)
    if any(other.appends > saved.appends and other.plan != schedule.division for other in siblings):
        raise ResumeError("another shard is appending other inputs than these; give every shard the same")
    return schedule


def _respelled(saved: list[InputPosition], share: list[Input]) -> list[InputPosition]:
    """Under today's names. Those of a recipe's files depend on how its own path was spelled, and from which folder."""

    def traits(file: Input | InputPosition, name: str) -> tuple[object, ...]:
        return os.path.basename(name), file.size, file.stamp

    if [traits(was, was.name) for was in saved] != [traits(each, each.label) for each in share]:
        return saved
    return [replace(was, name=each.label) for was, each in zip(saved, share, strict=True)]


def _following_on(listed: list[Input], settings: Settings, saved: Ledger) -> Schedule:
    has_finished = is_complete(saved)
    if has_finished and saved.followed and saved.stats.ended_by:  # What else the feed holds no longer matters.
        return Schedule(listed, saved.inputs, {}, saved.plan, is_finished=True)
    inputs = recalled(saved.inputs, listed, frame_source(settings))
    # A file that failed on its first record may be repaired there.
    inputs = [replace(was, first_crc=None) if was.name == saved.failed_in and not was.line else was for was in inputs]
    if not saved.followed:
        inputs = [replace(each, behind=bool(each.size) and not each.done) for each in inputs]
    return following(listed, settings, inputs, saved.plan, sealed=has_finished and not settings.append)


def _size(
    source: RecipeSource, listed: list[Input], settings: Settings, counts: Stats | SourceStats | None
) -> int | None:
    if isinstance(counts, SourceStats):
        size = counts.bytes_total
    else:
        share = share_of_source(source, listed, settings)[0]
        size = record_bytes(share, settings.max_record_bytes, frame_source(settings).expansion)
    if size is None and source.weight is None:
        raise SettingsError(f"source {source.name!r} has no known size to pace it by, so the sources need weights")
    return size
