"""How much of each source a run wants. That steers its samples, and fails a run that cannot have what was asked for.

A failure is returned and not raised, since what precedes it is still packed.
"""

import math
from typing import NamedTuple

from stream.errors import DataError
from stream.model.samples import Sample
from stream.model.stats import SourceStats
from stream.settings import Settings

# The doubt that is added where a sample's size also depends on estimates of other sources.
_DOUBT_OF_OTHERS = 0.25
# An estimate fails a run only with this margin, and only if it is no more doubtful than this.
_MARGIN = 1.1
_MOST_DOUBT = 0.3
_LEAST_USED = 0.5
# Beside a source whose size is unknown, a run may end at any time. So no round may be a large part of a sample.
_CAUTIOUS_GROWTH = 4 / 3


class Share(NamedTuple):
    """A source's counts, its part of the tokens if it is weighted, how often it may be read, and any sample of it."""

    name: str
    stats: SourceStats
    weight: float | None
    epochs: float
    sample: Sample | None


class _Supply(NamedTuple):
    """The tokens that a source has in all its epochs: the best guess, and the most that there can be."""

    likely: float = math.inf
    most: float = math.inf


class Budget:
    """`taken` are the tokens of each source so far, which the mixer keeps up to date."""

    def __init__(self, settings: Settings, shares: list[Share], taken: list[int]) -> None:
        self._settings = settings
        self._shares = shares
        self._taken = taken
        self._is_weighted = len(shares) > 1 and shares[0].weight is not None
        self.tokens = tokens = settings.budget
        self.quotas = [tokens * (each.weight or 1) if tokens and self._is_weighted else math.inf for each in shares]

    def is_met_by(self, source: int) -> bool:
        return self._taken[source] > self.quotas[source] - 1

    def after_round(self, source: int, sizes: tuple[int, float]) -> DataError | None:
        """Moves the source's sample on to its next round."""
        share = self._shares[source]
        assert share.sample
        share.sample.end_round(*sizes)
        if failure := self._shortfall(source, self._supply(source)) or self._waste():
            return failure
        growth, more_doubt = self._growth(source)
        share.sample.next_round(growth, share.epochs, more_doubt)
        return None

    def after_epochs(self, source: int, ended: int) -> DataError | None:
        each, epochs = self._taken[source] / ended, self._shares[source].epochs
        return self._shortfall(source, _Supply(each * epochs, each * math.ceil(epochs)))

    def after_last_epoch(self, source: int) -> DataError | None:
        return self._shortfall(source, _Supply(self._taken[source], self._taken[source])) or self._waste(source)

    def at_end(self) -> DataError | None:
        """All the input has been read."""
        total = sum(self._taken)
        return self._short_of_all(_Supply(total, total))

    def _growth(self, source: int) -> tuple[float, float]:
        """How many times as much of the source will be wanted as has been taken, and the doubt that others add."""
        taken = max(self._taken[source], 1)
        if self._settings.take == "start":
            return math.inf, 0
        if not self._is_weighted:
            growth = (self.tokens or math.inf) / max(sum(self._taken), 1)
            return growth, _DOUBT_OF_OTHERS * (len(self._shares) > 1)
        if self.tokens is not None and not self._settings.allow_short:
            return self.quotas[source] / taken, 0
        others = [self._run_tokens(other) for other in range(len(self._shares)) if other != source]
        growth = min(*others, self.tokens or math.inf) * (self._shares[source].weight or 1) / taken
        return (min(growth, _CAUTIOUS_GROWTH), 0) if math.inf in others else (growth, _DOUBT_OF_OTHERS)

    def _run_tokens(self, source: int) -> float:
        """The tokens of a run that ends when this source is used up."""
        return self._supply(source).likely / (self._shares[source].weight or 1)

    def _supply(self, source: int) -> _Supply:
        _, _, _, epochs, sample = self._shares[source]
        if sample is None or not sample.tokens:
            return _Supply()
        likely = sample.epoch_tokens
        if not sample.squares_total or sample.doubt > _MOST_DOUBT:  # No round has ended, or it showed too little.
            return _Supply(likely * epochs)
        # A byte is at most a token.
        return _Supply(likely * epochs, (likely * (1 + sample.doubt) + sample.bytes_unseen) * epochs * _MARGIN)

    def _shortfall(self, source: int, supply: _Supply) -> DataError | None:
        if not self._is_weighted:
            supplies = [supply if each == source else self._supply(each) for each in range(len(self._shares))]
            return self._short_of_all(_Supply(*map(sum, zip(*supplies, strict=True))))
        name, _, weight, epochs, _ = self._shares[source]
        if self.tokens is None or self._settings.allow_short or supply.most > self.quotas[source] - 1:
            return None
        quota, shards = self.quotas[source], self._settings.share[1]
        cause = f"source {name!r} is {_short(supply, quota)} of its share of --max-tokens{self._place}"
        figures = f"it has {_amount(supply)} in {epochs:g} epoch{'s' * (epochs != 1)}, and needs {math.ceil(quota):,}"
        if not supply.likely:
            return DataError(f"{cause}: {figures}; give it more records" + ", or use fewer shards" * (shards > 1))
        # Another shard may have less.
        least = supply.likely**2 / supply.most / (_MARGIN if shards > 1 else 1)
        needed, possible = math.ceil(100 * epochs * quota / least) / 100, int(least / (weight or 1)) * shards
        advice = f"raise its epochs to {needed:.2f}, lower its weight, or lower --max-tokens to {possible:,}"
        return DataError(f"{cause}: {figures}; pass --allow-short to end there, or start anew and {advice}")

    def _short_of_all(self, supply: _Supply) -> DataError | None:
        if self.tokens is None or self._settings.allow_short or supply.most >= self.tokens:
            return None
        source = f"source {self._shares[0].name!r}" if len(self._shares) == 1 and self._shares[0].name else "the input"
        cause = f"{source} is {_short(supply, self.tokens)} of --max-tokens{self._place}"
        advice = "to pack all that there is, pass --allow-short"
        advice += "; other shards may have more, so a new folder with --shard 0/1 may reach it" * bool(self._place)
        return DataError(f"{cause}: it has {_amount(supply)}; {advice}")

    def _waste(self, used_up: int | None = None) -> DataError | None:
        """Weights with no budget end the run when one source does. Until then, only a clear case counts."""
        if self.tokens is not None or not self._is_weighted or self._settings.take:
            return None
        sources = range(len(self._shares))
        supplies = [self._supply(source) for source in sources]
        weights = [share.weight or 1 for share in self._shares]
        if used_up is None:
            scarcest = min(sources, key=lambda source: supplies[source].most / weights[source])
            likely, most = (each / weights[scarcest] for each in supplies[scarcest])
        else:
            scarcest, likely, most = used_up, sum(self._taken), sum(self._taken)
        known = [
            each for each in sources if (supplies[each].most if used_up is None else supplies[each].likely) < math.inf
        ]
        distinct = {each: supplies[each].likely / max(self._shares[each].epochs, 1) for each in known}

        def used(run_tokens: float) -> float:
            return sum(min(tokens, run_tokens * weights[each]) for each, tokens in distinct.items())

        if used(most) >= _LEAST_USED * (offered := sum(distinct.values())):
            return None
        cause = f"these weights leave out about {1 - used(likely) / offered:.0%} of the data{self._place}"
        end = f"since the run ends when source {self._shares[scarcest].name!r} is used up"
        advice = "raise its epochs, lower its weight, or ask for a part with --max-tokens or --take sample"
        return DataError(f"{cause}, {end}; {advice}")

    @property
    def _place(self) -> str:
        shard, shards = self._settings.share
        return f" in shard {shard}/{shards}" * (shards > 1)


def _amount(supply: _Supply) -> str:
    return "about " * (supply.likely != supply.most) + f"{round(supply.likely):,}"


def _short(supply: _Supply, wanted: float) -> str:
    return "about " * (supply.likely != supply.most) + f"{math.ceil(wanted - supply.likely):,} tokens short"
