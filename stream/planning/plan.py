"""The plan of a run: its settings with nothing left open, and its sources. Plain inputs are a recipe of one source."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stream.errors import ResumeError, SettingsError, io_errors
from stream.planning.inheritance import Inheritance
from stream.planning.samples import with_samples
from stream.planning.source import Earlier, SourcePlan, list_source, plan_source
from stream.reading.schedule import Schedule
from stream.reading.shards import BY_RECORD, combined
from stream.recipes import Recipe, RecipeSource, sources_of
from stream.settings import PathLike, Settings, flag
from stream.storage.inputs import Input
from stream.storage.listing import is_queue, list_inputs
from stream.storage.paths import refuse_overwriting
from stream.stored.manifest import is_complete
from stream.stored.state import Ledger, as_begun, changes_since, mix_changes, with_implied


@dataclass(frozen=True)
class Plan:
    # As the user gave them, and with the date and all else that was left open filled in.
    given: Settings
    settings: Settings
    recipe: Recipe | None
    sources: list[SourcePlan]
    # The inputs of all sources, one source after another.
    schedule: Schedule
    inheritance: Inheritance
    # Where the run before this one ended.
    saved: Ledger | None
    # The files and folders that the run writes, which must not be inputs too.
    protected_paths: tuple[PathLike, ...]
    # The fields of the ledger that say which run this is.
    recorded: dict[str, Any]

    @property
    def shares(self) -> list[float]:
        """Each source's part of the tokens, or without weights of the bytes."""
        sizes = [each.source.weight or each.source.epochs * (each.record_bytes or 1) for each in self.sources]
        total = sum(sizes)
        return [size / total for size in sizes]

    @property
    def masked(self) -> bool | None:
        """If any source of a recipe has masks, all rows do. None leaves it to the first record."""
        return (self.inheritance.masked or any(each.has_masks for each in self.sources)) if self.recipe else None

    def with_settings(self, given: Settings) -> "Plan":
        """The same plain inputs, for a stage in a chain by hand that was given its own settings."""
        settings = self.inheritance.applied_to(as_begun(given, self.recorded["settings"]))
        source = replace(self.sources[0], settings=settings, shape=settings.given_shape)
        return replace(self, given=given, settings=settings, sources=[source])

    def list_inputs(self) -> list[Input]:
        """The files of a feed as they are now."""
        listed = list_inputs(self.sources[0].source.inputs, self.settings.exclude, follow=True)
        return [each for each in listed if each.same_as is None]

    def refuse_protected(self, each: Input) -> None:
        refuse_overwriting([each.name], self.protected_paths)


def make_plan(
    source: Any,
    given: Settings,
    protected_paths: tuple[PathLike, ...] = (),
    earlier: Earlier | None = None,
    date: str | None = None,
    listings: Mapping[str, list[Input]] | None = None,
) -> Plan:
    """The plan to go on from what `earlier` runs left. `date` is for chat templates, where nothing else gives one.

    `listings` are the inputs of each source by its name, if they have been listed already.
    """
    earlier = earlier or Earlier()
    recipe, saved = source if isinstance(source, Recipe) else None, earlier.saved
    _refuse_contradictions(source, given)
    settings = _as_before(replace(given, template_date=given.template_date or date), earlier)
    pinned, implied = settings.pinned(), earlier.ledger.implied if earlier.ledger else {}
    settings = with_implied(settings, implied.get("", {}))
    base = settings.pinned()
    mix = [_pinned(each, settings, base) for each in recipe.mix] if recipe else []
    if saved and (changes := mix_changes(saved, mix)):
        raise ResumeError(f"the recipe changed: {'; '.join(changes)}; go on with the old one, or start anew")
    protected_paths += () if settings.rejects is None else (settings.rejects,)
    sources = []
    for each in sources_of(source):
        own = with_implied(each.settings(settings), implied.get(each.name, {}))
        listed = listings[each.name] if listings else list_source(each, own, earlier)
        sources.append(plan_source(each, listed, own, earlier, protected_paths))
    sources = with_samples(sources, settings, saved)
    schedule = _joined(sources, saved) if recipe else sources[0].schedule
    inheritance = Inheritance.of([(each.schedule.listed, each.settings) for each in sources], saved)
    settings = inheritance.applied_to(settings)
    sources = [replace(each, settings=inheritance.applied_to(each.settings)) for each in sources]
    recorded: dict[str, Any] = {"settings": pinned, "implied": implied, "mix": mix, "offered": list(earlier.offered)}
    recorded |= {"plan": schedule.division, "followed": schedule.growing, "appends": schedule.appends}
    return Plan(given, settings, recipe, sources, schedule, inheritance, saved, protected_paths, recorded)


def refuse_without_folder(settings: Settings) -> None:
    for name in ("append", "validation"):
        if getattr(settings, name):
            raise SettingsError(f"{flag(name)} needs a folder: --out-dir")


def _refuse_contradictions(source: Any, settings: Settings) -> None:
    if settings.share[1] > 1 and "read" in (settings.after or {}) and settings.given_shape is None:
        raise SettingsError("with a stage after 'read', each shard could find another shape; name it with --shape")
    if settings.share[1] > 1 and is_queue(source):
        raise SettingsError("--shard cannot divide a queue; give each consumer its own partitions and its own folder")
    if isinstance(source, Recipe) and (settings.follow or settings.append):
        raise SettingsError("a recipe's sources must be whole, so it takes neither --follow nor --append")
    if isinstance(source, Recipe) and settings.by_file:
        raise SettingsError("a recipe is counted by source, so it takes no --by-file")


def _as_before(settings: Settings, earlier: Earlier) -> Settings:
    """With what earlier runs decided for themselves. A change to anything else is refused."""
    settings, saved = as_begun(settings, earlier.ledger.settings if earlier.ledger else None), earlier.saved
    if earlier.ledger and earlier.ledger.stats.tokens_short:  # Another shard, or a part that is made again.
        settings = replace(settings, allow_short=True)
    if saved is None:
        return settings
    if saved.tokenizer and saved.tokenizer.engine and settings.engine == "auto" and not is_complete(saved):
        engine: Any = saved.tokenizer.engine.split()[0]  # What `auto` chooses may have changed since.
        settings = replace(settings, engine=engine)
    if changes := changes_since(saved, settings, is_complete=is_complete(saved)):
        raise ResumeError(f"the settings changed: {'; '.join(changes)}; go on with the old ones, or start anew")
    return settings


def _pinned(source: RecipeSource, settings: Settings, base: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run must repeat of a source: the options in which it differs from the run."""
    pinned = source.settings(settings).pinned() if source.options else base
    own = {name: value for name, value in pinned.items() if value != base[name]}
    if template := source.options.get("chat_template"):
        with io_errors(template, "read it"):
            own["chat_template"] = hashlib.sha256(Path(template).expanduser().read_bytes()).hexdigest()
    elif "chat_template" in source.options:
        own["chat_template"] = None
    return {"name": source.name, "weight": source.weight, "epochs": source.epochs} | own


def _has_no_more_files(source: SourcePlan) -> bool:
    """Where whole files are dealt out, the digest of the division shows that."""
    schedule, epochs = source.schedule, math.ceil(source.source.epochs)
    return schedule.division.division != BY_RECORD or len(schedule.starts) == len(schedule.listed) * epochs


def _joined(sources: Sequence[SourcePlan], saved: Ledger | None) -> Schedule:
    schedules = [each.schedule for each in sources]
    division = combined([each.division for each in schedules])
    # Each source has found the files that it had, maybe under other spellings. None may have been added.
    is_alike = saved and saved.plan.division == division.division and all(map(_has_no_more_files, sources))
    if saved and saved.plan.listing != division.listing and not is_alike:
        raise ResumeError("the input changed: its files differ")
    listed = [each for schedule in schedules for each in schedule.listed]
    if len(pipes := [each.name for each in listed if each.is_stream and each.items is None]) > len(set(pipes)):
        raise SettingsError("two sources cannot read the same pipe")
    starts = [start for schedule in schedules for start in schedule.starts]
    return Schedule(
        listed, starts, {}, saved.plan if saved else division, is_finished=bool(saved and is_complete(saved))
    )
