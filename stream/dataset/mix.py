"""Packed folders, mixed in phases as they are trained on.

Each source has one order for each epoch, and a cursor that runs on through the phases. So a bin of the mix depends
only on the phases up to its place, and the later ones may change while training is under way.
"""

import logging
import math
import operator
import os
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple, SupportsIndex

from stream.dataset.calling_loader import is_shuffler
from stream.dataset.fingerprint import number_of
from stream.dataset.indexed import BinDataset
from stream.dataset.interleaving import Interleaving
from stream.dataset.mix_sources import MixSource, open_sources
from stream.errors import SettingsError, unknown_name
from stream.model.bins import Bin
from stream.model.tables import table
from stream.settings import PathLike, token_count

log = logging.getLogger("stream")

# Rates are whole numbers, so that every machine finds the same order: the bins in so many tokens of the mix.
_RATE_TOKENS = 1 << 96


@dataclass(frozen=True)
class Phase:
    """A stretch of a `BinMix`, of so many `tokens` or `bins`. `weights` are the sources' shares of its real tokens."""

    weights: Mapping[str, float]
    tokens: int | str | None = None
    bins: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", dict(self.weights))
        if not all(_is_amount(each) for each in self.weights.values()) or not any(self.weights.values()):
            raise SettingsError(f"a phase's weights must be numbers from 0, and not all 0, unlike {self.weights}")
        if (self.tokens is None) == (self.bins is None):
            raise SettingsError("give a phase either tokens or bins")
        try:
            if self.tokens is not None:
                object.__setattr__(self, "tokens", token_count(self.tokens))
            elif self.bins is not None and operator.index(self.bins) < 1:
                raise ValueError(f"expected a number of bins from 1, not {self.bins}")
        except (TypeError, ValueError) as error:
            raise SettingsError(f"a phase's length: {error}") from None


class _Stretch(NamedTuple):
    """A phase in its place. `cursors` are the bins that each source has given before it."""

    start: int
    stop: int
    rates: dict[str, int]
    turns: Interleaving
    cursors: Counter[str]


class BinMix:
    """`len(mix)` and `mix[i]` over the training splits of several folders. Its own order is the training order.

    `epochs` is how often a source may be read: by name, or one number for all. No bin comes again before its source's
    epoch is over. A mix may be shared, forked and pickled, as a `BinDataset` may.
    """

    def __init__(
        self,
        sources: Mapping[str, PathLike],
        phases: Sequence[Phase],
        *,
        epochs: Mapping[str, float] | float = 1,
        seed: int = 0,
        cache_dir: PathLike | None = None,
        cache_bytes: int = 20_000_000_000,
    ) -> None:
        self.phases = (phases,) if isinstance(phases, Phase) else tuple(phases)
        self._epochs = dict(epochs) if isinstance(epochs, Mapping) else dict.fromkeys(sources, epochs)
        _check_plan(sources, self.phases, self._epochs)
        open_split = partial(BinDataset, cache_dir=cache_dir, cache_bytes=cache_bytes)
        self._sources = open_sources(sources, operator.index(seed), open_split)
        self._stretches: list[_Stretch] = []
        start, cursors = 0, Counter[str]()
        for phase in self.phases:
            rates = _rates(phase, self._sources)
            bins = operator.index(
                phase.bins or max(1, round(Fraction(phase.tokens or 0) * sum(rates.values()) / _RATE_TOKENS))
            )
            self._stretches.append(stretch := _Stretch(start, start + bins, rates, Interleaving(rates), cursors))
            start, cursors = stretch.stop, cursors + Counter(stretch.turns.turns_before(bins))
        self._starts = [each.start for each in self._stretches]
        self._bins = start
        self._require_enough(cursors)

    def _require_enough(self, needed: Counter[str]) -> None:
        faults = []
        for name, bins in needed.items():
            source, epochs = self._sources[name], self._epochs.get(name, 1)
            if bins > Fraction(str(epochs)) * source.bins:
                least = math.ceil(1000 * Fraction(bins, source.bins)) / 1000
                amount = f"{self._tokens_in(name, bins):,} tokens of {name!r}, which has {source.tokens:,}"
                faults.append(
                    f"{amount}: that is {least:g} epochs, and {epochs:g} {'is' if epochs == 1 else 'are'} allowed"
                )
        if faults:
            raise SettingsError(
                f"the phases need {'; and '.join(faults)}. Raise epochs, or lower the weight or the tokens"
            )

    def __len__(self) -> int:
        self._refuse_shuffler(sys._getframe().f_back)
        return self._bins

    def _refuse_shuffler(self, caller: FrameType | None) -> None:
        """A call of `len` is all that a mix gets to see of a loader with `shuffle=True`, or of a plain `Trainer`."""
        if is_shuffler(caller):
            raise SettingsError("to shuffle a mix would blend its phases: use BinSampler, or TrainerMixin")

    def __iter__(self) -> Iterator[Bin]:
        return map(self.__getitem__, range(self._bins))

    def __getitem__(self, index: SupportsIndex) -> Bin:
        source, cursor = self._turn_at(index)
        return source.data._bin(source.number_at(cursor))

    def source_of(self, index: SupportsIndex) -> str:
        """The name of the source that gives `mix[index]`."""
        return self._turn_at(index)[0].name

    def origin_of(self, index: SupportsIndex) -> tuple[str, int]:
        """The folder of `mix[index]` and its number there, for `streampack inspect --bin`."""
        source, cursor = self._turn_at(index)
        return source.location, source.number_at(cursor)

    def _turn_at(self, index: SupportsIndex) -> tuple[MixSource, int]:
        if not -self._bins <= (place := operator.index(index)) < self._bins:
            raise IndexError(f"there is no bin {place} among {self._bins}")
        place %= self._bins
        stretch = self._stretches[bisect_right(self._starts, place) - 1]
        name, turn = stretch.turns.at(place - stretch.start)
        return self._sources[name], stretch.cursors.get(name, 0) + turn

    @property
    def validation(self) -> dict[str, BinDataset]:
        """The validation split of each source that has one."""
        if len({each.split_rule for each in self._sources.values()}) > 1:
            log.warning("the sources were split by different rules, so a record in two may be held out and trained")
        return {name: source.validation for name, source in self._sources.items() if source.has_validation}

    def phases_until(self, bins: int) -> list[Phase]:
        """The phases of the first so many bins, such as `step * global_batch`. A new plan can go on from them."""
        reached = zip(self.phases, self._until(bins), strict=False)
        return [Phase(phase.weights, bins=each.stop - each.start) for phase, each in reached]

    def tokens_used(self, bins: int) -> dict[str, int]:
        """Of each source, in the first so many bins. Each bin counts as its source's mean."""
        used = self._bins_used(bins)
        return {name: self._tokens_in(name, used[name]) for name in self._sources}

    def _fingerprint_until(self, bins: int) -> int:
        """Mixes that have the same one have the same first so many bins."""
        stretches = [
            (each.stop, sorted((self._sources[name].fingerprint, rate) for name, rate in each.rates.items()))
            for each in self._until(bins)
        ]
        return number_of([repr(stretches).encode()])

    def _until(self, bins: int) -> list[_Stretch]:
        if not 0 <= (bins := operator.index(bins)) <= self._bins:
            raise SettingsError(f"the mix has {self._bins:,} bins, so there is no place after {bins:,}")
        return [each._replace(stop=min(each.stop, bins)) for each in self._stretches if each.start < bins]

    def _bins_used(self, bins: int) -> Counter[str]:
        for last in self._until(bins)[-1:]:
            return last.cursors + Counter(last.turns.turns_before(last.stop - last.start))
        return Counter()

    def _tokens_in(self, name: str, bins: int) -> int:
        return bins * self._sources[name].tokens // self._sources[name].bins

    def __str__(self) -> str:
        """A table of each phase's tokens, and of each source's epochs."""
        used = [self._bins_used(each.stop) - each.cursors for each in self._stretches]
        tokens = [{name: self._tokens_in(name, bins[name]) for name in self._sources} for bins in used]
        rows = [["source", "tokens", *(f"phase {number + 1}" for number in range(len(used))), "epochs", "allowed"]]
        for name, source in self._sources.items():
            phases = [f"{each[name]:,} {each[name] / sum(each.values()):6.1%}" if each[name] else "" for each in tokens]
            epochs = f"{sum(bins[name] for bins in used) / source.bins:.2f}", f"{self._epochs.get(name, 1):g}"
            rows.append([name, f"{source.tokens:,}", *phases, *epochs])
        rows.append(["all", "", *(f"{sum(each.values()):,} 100.0%" for each in tokens), "", ""])
        rows.append(["ends at bin", "", *(f"{each.stop:,}" for each in self._stretches), "", ""])
        return "\n".join(line.rstrip() for line in table(rows))

    __repr__ = __str__


def mix_in(data: Any) -> BinMix | None:
    """`data` if it is a mix, or the mix of which it is a whole view. Any other holder of a mix would be shuffled."""
    if isinstance(found := getattr(data, "viewed", data), BinMix):
        return found
    if any(isinstance(each, BinMix) for each in getattr(data, "__dict__", {}).values()):
        raise SettingsError(
            f"this {type(data).__name__} holds a mix, whose order would be lost. If it has the same bins in the same "
            "places, set its attribute `viewed` to the mix; for fewer bins, make a mix of phases_until"
        )
    return None


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _check_plan(sources: Mapping[str, PathLike], phases: Sequence[Phase], epochs: Mapping[str, float]) -> None:
    if not isinstance(sources, Mapping) or not all(
        isinstance(name, str) and isinstance(each, str | os.PathLike) for name, each in sources.items()
    ):
        raise SettingsError("give a mix its sources as a dict from names to folders")
    if not phases or not all(isinstance(each, Phase) for each in phases):
        raise SettingsError("a mix's phases must be a list of one or more Phase")
    for name in (name for names in (epochs, *(each.weights for each in phases)) for name in names):
        if name not in sources:
            raise SettingsError(unknown_name("source", str(name), sources))
    for name, count in epochs.items():
        if not (_is_amount(count) and count):
            raise SettingsError(f"the epochs of {name!r} must be a number above 0, not {count!r}")


def _rates(phase: Phase, sources: Mapping[str, MixSource]) -> dict[str, int]:
    """A source whose bins are emptier needs more of them. Weights count as they are written, so 0.7 : 0.3 is 7 : 3."""
    weights = {name: Fraction(str(weight)) for name, weight in phase.weights.items() if weight}
    total = sum(weights.values())
    shares = {name: weight / total * _RATE_TOKENS for name, weight in weights.items()}
    return {name: max(1, share * sources[name].bins // sources[name].tokens) for name, share in shares.items()}
