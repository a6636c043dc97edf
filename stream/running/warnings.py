"""Warns where a run does not do what its options lead the user to expect."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stream.errors import worded
from stream.model.batches import Batch
from stream.model.stats import Stats
from stream.planning.plan import Plan
from stream.recipes import RecipeSource
from stream.settings import DEFAULTS, Settings, flag
from stream.storage.inputs import ITERABLE, plain_suffix
from stream.storage.paths import STDIN

log = logging.getLogger("stream")

# How the warnings end that rest on having seen all records.
ABOUT_ALL_RECORDS = _NOT_MET, _NO_FIELD = "on these records", "no record has that field"
_TEXTS = {"text", "completion", "chat"}
# What a run must meet, in the words of `Batch.met`, for an option to act.
_NEEDS = {
    "normalize": _TEXTS,
    "parse_special": _TEXTS,
    "bos": _TEXTS,
    "no_bos": _TEXTS,
    "no_eos": {"text", "completion"},
    "ignore_fields": {"completion", "chat", "string pair"},
    "as_chat": {"string pair"},
    "chat_template": {"chat"},
    "split_turns": {"chat"},
    "template_vars": {"chat"},
    "template_date": {"chat"},
}
_TRAIN_ON_NEEDS = {
    "assistant": set(),
    "last": {"chat"},
    "all": {"completion", "chat"},
    "chosen": {"preference"},
    "pairs": set(),  # Any other record is a bad one.
}


class Warnings:
    """Watches the batches on their way into bins. Only a run that sees them all can tell that an option is unused."""

    def __init__(self, plan: Plan) -> None:
        self._settings = plan.settings
        self._unused = None if plan.saved else _UnusedOptions(plan.given, plan.recipe.mix if plan.recipe else ())
        if self._unused:
            self._unused.is_sampled = any(each.sample for each in plan.sources)
            self._unused.see_inputs(each.name for each in plan.schedule.listed)

    def watch(self, batch: Batch[Any]) -> None:
        if self._unused:
            self._unused.watch(batch)

    def finish(self, stats: Stats) -> None:
        if self._unused:
            self._unused.finish()
        if self._settings.share[1] == 1:
            warn_if_none_held_out(self._settings, stats)


def warn_if_none_held_out(settings: Settings, stats: Stats) -> None:
    if settings.validation and stats.records_packed and not stats.records_held_out:
        advice = "raise --validation, or if all records begin alike, pass --validation-by record"
        log.warning("%s", worded(f"no record was held out, so there is no validation split; {advice}"))


class _UnusedOptions:
    """`settings` are as the user gave them, and `mix` any recipe's."""

    def __init__(self, settings: Settings, mix: Sequence[RecipeSource] = (), place: str = "") -> None:
        self._settings = settings
        self._met: set[str] = set()
        self._has_warned = False
        self.is_sampled = False
        self._has_weights = any(each.weight for each in mix)
        self._may_change_kind = bool(settings.transform or settings.after or mix)
        self._place = place
        base = Settings.of(
            {name: getattr(settings, name) for name in ("tokenizer", "pack_size", "after", "validation")}
        )
        self._sources = [_UnusedOptions(each.settings(base), place=f"source {each.name!r}: ") for each in mix]

    def see_inputs(self, names: Iterable[str]) -> None:
        has_text = any(name in (STDIN, ITERABLE) or plain_suffix(name) == ".txt" for name in names)
        if self._settings.txt_record and not (has_text or self._settings.follow):
            log.warning("%s", worded("--txt-record has no effect without a .txt file or stdin"))

    def watch(self, batch: Batch[Any]) -> None:
        self._met |= batch.met
        if batch.origin and self._sources:
            self._sources[batch.origin.source].watch(batch)
        # Fine-tuning shapes may be mixed, so there only the end of the run can tell.
        if batch.lines and batch.shape in ("text", "input_ids") and not self._may_change_kind:
            self._warn()

    def finish(self) -> None:
        for source in self._sources:
            source.finish()
        self._warn()
        for path in self._settings.keep or () if self._met else ():
            if f"kept {path}" not in self._met:
                log.warning("%s", self._place + worded(f"--keep {path!r} has no effect: {_NO_FIELD}"))

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            for name, cause in self._causes():
                if cause and getattr(self._settings, name) != DEFAULTS[name]:
                    log.warning("%s", self._place + worded(f"{flag(name)} has no effect {cause}"))

    def _causes(self) -> Iterator[tuple[str, object]]:
        """Options, each with why it would have no effect, or with something false."""
        settings = self._settings
        unpacked = settings.pack_size is None and "without --pack-size"
        is_seeded = settings.shuffle or self.is_sampled
        yield "seed", not is_seeded and "without --shuffle" + "; see --validation-seed" * bool(settings.validation)
        yield "allow_short", not settings.max_tokens and "without --max-tokens"
        yield "take", not (settings.max_tokens or self._has_weights) and "without --max-tokens"
        for name in ("validation_by", "validation_seed"):
            yield name, not settings.validation and "without --validation"
        yield "pad_id", not (settings.pad or settings.align > 1) and "without --pad or --align"
        yield "open_bins", unpacked or (settings.strategy == "sequential" and "under --strategy sequential")
        for name in ("strategy", "max_sequences", "overlong"):
            yield name, unpacked
        for name in ("engine", "eos"):
            yield name, settings.tokenizer is None and "without --tokenizer"
        all_needs = _NEEDS | {"train_on": _TRAIN_ON_NEEDS[settings.train_on]}
        if settings.loss_weights or "loss_weights" in (settings.ignore_fields or ()):  # Any record may have a weight.
            del all_needs["ignore_fields"]
        for name, needs in all_needs.items():
            yield name, self._met and needs and not needs & self._met and _NOT_MET
