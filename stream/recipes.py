"""Several sources, each with its own options, and the shares in which they are mixed."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from stream.errors import SettingsError, unknown_name
from stream.options import Options, SourceOptions
from stream.settings import DEFAULTS, Settings

MOST_EPOCHS = 10_000
SOURCE_KEYS = ("name", "inputs", "weight", "epochs", *SourceOptions.__annotations__)

# The options that can contradict each other.
_GROUPS = (
    ("shape", "text_field", "prompt_field", "completion_field", "messages_field"),
    ("bos", "no_bos"),
    ("eos", "no_eos"),
)


class RecipeSource:
    """`inputs` are what `stream.pack` takes. `weight` is a share of the tokens, and `epochs` the most times it is read.

    A fraction of an epoch is a sample of the whole source. `options` are those about records, for this source alone.
    """

    def __init__(
        self,
        name: str,
        inputs: Any,
        *,
        weight: float | None = None,
        epochs: float = 1,
        **options: Unpack[SourceOptions],
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.weight = weight
        self.epochs = epochs
        if not isinstance(name, str) or not name:
            raise SettingsError(f"a source's name must be text, not {name!r}")
        try:
            for key in options:
                if key not in SOURCE_KEYS:
                    is_for_run = f"{key!r} is an option of the whole run, not of one source"
                    raise SettingsError(is_for_run if key in DEFAULTS else unknown_name("key", key, SOURCE_KEYS))
            if weight is not None and not (_is_number(weight) and 0 < weight < math.inf):
                raise SettingsError(f"weight must be a number above 0, not {weight!r}")
            if not (_is_number(epochs) and 0 < epochs <= MOST_EPOCHS):
                raise SettingsError(f"epochs must be a number above 0 and up to {MOST_EPOCHS}, not {epochs!r}")
            checked = Settings(**options)
        except SettingsError as error:
            raise SettingsError(f"source {name!r}: {error}") from None
        self.options = {key: getattr(checked, key) for key in options}

    def settings(self, base: Settings) -> Settings:
        return dataclasses.replace(base, **_overridden(vars(base), self.options)) if self.options else base


class PlainInput(RecipeSource):
    """Inputs that come without a recipe are the one source of a run. It has no name, and no options of its own."""

    def __init__(self, inputs: Any) -> None:
        self.name, self.inputs, self.weight, self.epochs, self.options = "", inputs, None, 1, {}


class Recipe:
    """A source for `stream.pack` and the writers. `options` are any of theirs, which their own keywords override."""

    def __init__(self, mix: Sequence[RecipeSource], **options: Unpack[Options]) -> None:
        self.mix = tuple(mix)
        if not self.mix or not all(isinstance(each, RecipeSource) for each in self.mix):
            raise SettingsError("a recipe's mix must be a list of one or more sources")
        [(name, count)] = Counter(each.name for each in self.mix).most_common(1)
        if count > 1:
            raise SettingsError(f"{count} sources are named {name!r}")
        unweighted = [each.name for each in self.mix if each.weight is None]
        if 0 < len(unweighted) < len(self.mix):
            raise SettingsError(f"source {unweighted[0]!r} has no weight; give every source one, or none")
        checked = Settings.of(options)
        self.options = {key: getattr(checked, key) for key in options}

    def settings(self, options: Mapping[str, Any], given: Settings | None = None) -> Settings:
        """The recipe's own options, under those of `given` that are not defaults, under `options`."""
        changed = {key: value for key, value in vars(given or Settings()).items() if value != DEFAULTS[key]}
        merged = _overridden(_overridden(self.options, changed), options)
        if merged.get("keep") is None and any(each.options.get("keep") for each in self.mix):
            merged["keep"] = ()  # All rows have the same columns.
        return Settings.of(merged)


def sources_of(source: Any) -> tuple[RecipeSource, ...]:
    return source.mix if isinstance(source, Recipe) else (PlainInput(source),)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _overridden(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of options in one. Those of `under` that would contradict `over` go back to their defaults."""
    merged = {**under, **over}
    for group in _GROUPS:
        own = {key: over[key] for key in group if key in over}
        for key in (under.keys() & group) - own.keys() if own else ():
            try:
                Settings(**own, **{key: under[key]})
            except SettingsError:
                merged[key] = DEFAULTS[key]
    return merged
