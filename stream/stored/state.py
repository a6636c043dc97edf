"""What a stopped run leaves for the next, and the check that the next is the same run."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec

from stream.errors import DataError, options_named_by
from stream.model.layout import RowLayout
from stream.model.positions import InputPosition
from stream.model.samples import Sample
from stream.model.stats import Stats
from stream.packing.packer import PackerState
from stream.reading.shards import Division
from stream.settings import DEFAULT_OPEN_BINS, DEFAULTS, Settings, flag
from stream.storage.input_formats import TEXT
from stream.storage.inputs import format_named
from stream.storage.paths import STDIN

PART_TOKENS = 1 << 25
# The default size of a part, for a trainer that reads one file for each split.
ONE_PART = 2**31 - 1
# The options that may be added to a run, once the message of a bad record has offered them. Others that a message may
# name, such as `as_chat`, would also change the ordinary records that follow.
_REMEDIES = ("ignore_fields", "overlong", "parse_special", "train_on", "shape", "reasoning_field")
# An iterator's state is saved before any such record is met.
_REMEDIES_FOR_STATES = ("ignore_fields", "overlong")


class TokenizerFacts(msgspec.Struct):
    name: str
    fingerprint: str
    chat_template: str | None
    engine: str


class Ledger(msgspec.Struct, kw_only=True):
    """What the run is, and how far it has come."""

    # As the user gave them, but for the date and the size of parts.
    settings: dict[str, Any]
    # The values of options that were left unset, where the release that began the run had another default. Those of
    # the whole run are under "", and those of a recipe's source under its name.
    implied: dict[str, dict[str, Any]] = {}
    tokenizer: TokenizerFacts | None
    layout: RowLayout
    stats: Stats
    plan: Division
    # The inputs may grow.
    followed: bool
    inputs: list[InputPosition]
    # The input on which the run last failed. It may be repaired past the last record packed.
    failed_in: str | None = None
    # What the bad records of any shard have offered so far, as `options_named_by` gives it.
    offered: list[str] = []
    # How many times inputs have been added since the first run finished. `plan` is that of the last time.
    appends: int = 0
    # For each source of a recipe, its name, weight and epochs, and the options in which it differs from the run.
    mix: list[dict[str, Any]] = []
    # By the name of each source that is sampled, which is "" for plain inputs.
    samples: dict[str, Sample] = {}


class Buffers(PackerState, kw_only=True):
    """The sequences that have been read and not yet handed over, and the length of the list of rejects.

    Open bins are stored as they are. To emit them for a checkpoint would make the output depend on when it was taken.
    """

    rejects_bytes: int


class RunState(msgspec.Struct, kw_only=True):
    ledger: Ledger
    buffers: Buffers


def default_part_bins(pack_size: int) -> int:
    """Each part's commit stores all open bins, so a part holds several times as many."""
    return max(PART_TOKENS // pack_size, 4 * DEFAULT_OPEN_BINS)


def as_begun(settings: Settings, earlier: dict[str, Any] | None) -> Settings:
    """Fill in the options that the run which began with the `earlier` settings decided for itself."""
    date = settings.template_date or (earlier or {}).get("template_date") or settings.date
    part_bins = settings.part_bins
    if earlier and settings.pack_size and part_bins in (usual := default_part_bins(settings.pack_size), ONE_PART):
        first_default = max(1, PART_TOKENS // settings.pack_size)  # That of the first release.
        part_bins = earlier["part_bins"] if earlier["part_bins"] in (first_default, usual) else part_bins
    return replace(settings, template_date=date, part_bins=part_bins)


def with_implied(settings: Settings, implied: dict[str, Any]) -> Settings:
    unset = {name: value for name, value in implied.items() if getattr(settings, name) == DEFAULTS[name]}
    return replace(settings, **unset) if unset else settings


def changes_since(ledger: Ledger, settings: Settings, *, is_complete: bool = False) -> list[str]:
    """The changes that keep a run with `settings` from going on where `ledger` ends."""
    before, now = dict(ledger.settings), settings.pinned()
    # Neither starting to skip bad records nor moving an empty list of rejects alters what was packed.
    # A folder that is fed for months may also skip one fault without skipping all later ones.
    if before.get("on_error") == "fail" or ledger.followed or ledger.appends or settings.append:
        before["on_error"] = now["on_error"]
    # That of a recipe is spelled as the recipe's own path is.
    is_respelled = ledger.mix and len({os.path.basename(each["rejects"] or "") for each in (before, now)}) == 1
    if not ledger.stats.records_dropped or (settings.append and is_complete) or is_respelled:
        before["rejects"] = now["rejects"]
    if before.get("take") is None and now["take"] == "sample" and ledger.samples:
        before["take"] = "sample"
    # An append may bring a folder's first text. Earlier ones were read as whole files.
    has_texts = any(each.name == STDIN or format_named(each.name) is TEXT for each in ledger.inputs)
    if settings.append and not before.get("txt_record") and (now["txt_record"] == "file" or not has_texts):
        before["txt_record"] = now["txt_record"]
    if not is_complete or before["shard"] or settings.append:
        before = with_remedies(before, now, _offered_to(ledger))
    return settings_changes(before | implied_among(ledger, now), now)


def implied_among(ledger: Ledger, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of `settings` that only spell out what the run, or a source of it, has been doing unasked."""
    return {
        name: value for each in ledger.implied.values() for name, value in each.items() if settings.get(name) == value
    }


def with_remedies(before: dict[str, Any], after: dict[str, Any], offered: Collection[str]) -> dict[str, Any]:
    """The options `before`, and those of the `offered` that were added `after`."""
    unset = [name for name in _REMEDIES if before.get(name) in (None, DEFAULTS[name])]
    added = {name: after[name] for name in unset if name in offered and name in after}
    if added.get("train_on") not in (None, "chosen"):  # Any other would change the mask of ordinary records.
        del added["train_on"]
    was, now = (set(each.get("ignore_fields") or ()) for each in (before, after))
    if was < now and all("ignore_fields" in offered or f"ignore_fields {name}" in offered for name in now - was):
        added["ignore_fields"] = after["ignore_fields"]
    return before | added


def remedies_offered_by(error: DataError) -> list[str]:
    return [each for each in options_named_by(error) if each.partition(" ")[0] in _REMEDIES]


def _offered_to(ledger: Ledger) -> Collection[str]:
    return _REMEDIES_FOR_STATES if type(ledger) is Ledger else ledger.offered


def settings_changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """An option that an older release did not have stands at its default."""
    after = Settings().pinned() | after
    # The first release ignored every such field.
    before = Settings().pinned() | {"ignore_fields": after["ignore_fields"]} | before
    show = msgspec.json.encode
    return [
        f"{flag(name)} was {show(before[name]).decode()} and is now {show(value).decode()}"
        for name, value in after.items()
        if before[name] != value
    ]


def mix_changes(ledger: Ledger, after: list[dict[str, Any]]) -> list[str]:
    """What a bad record does may change for a source, since that alters nothing that was packed."""
    was, now = ([each["name"] for each in mix] for mix in (ledger.mix, after))
    if was != now:
        return [f"its sources were {', '.join(was) or 'none'} and are now {', '.join(now) or 'none'}"]
    changes = []
    for old, new in zip(ledger.mix, after, strict=True):
        old = old | {key: value for key, value in ledger.implied.get(old["name"], {}).items() if new.get(key) == value}
        old = with_remedies(old, new, _offered_to(ledger))
        changes += [
            f"{key} of {old['name']!r} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
            for key in old | new
            if key != "on_error" and (key in old, old.get(key)) != (key in new, new.get(key))
        ]
    return changes


def tokenizer_change(before: TokenizerFacts | None, after: TokenizerFacts | None, *, engine: bool) -> str | None:
    if before is None or after is None or before.fingerprint != after.fingerprint:
        was, now = (f"{each.name} ({each.fingerprint[:12]})" if each else "none" for each in (before, after))
        return None if before == after else f"the tokenizer changed: it was {was} and is now {now}"
    if before.chat_template != after.chat_template:
        return "the chat template changed"
    if engine and before.engine != after.engine:  # Engines disagree on a few rare code points.
        return f"the engine changed: it was {before.engine} and is now {after.engine}"
    return None
