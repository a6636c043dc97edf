"""Which sources are sampled, and the first round of each."""

import math
from dataclasses import replace

from stream.errors import ResumeError, SettingsError
from stream.model.samples import Sample
from stream.planning.source import SourcePlan, can_sample
from stream.reading.sizes import is_measurable
from stream.settings import Settings
from stream.stored.state import Ledger

# A sample is spread over at least so many files. The larger number holds while they have no more bytes than the
# greater of the other two allows.
_FEWEST_FILES, _ENOUGH_FILES = 32, 256
_CHEAP_BYTES, _BYTES_PER_TOKEN = 4 << 30, 64
_BYTES_OF_TEXT = 4


def with_samples(sources: list[SourcePlan], settings: Settings, saved: Ledger | None) -> list[SourcePlan]:
    if saved:
        if saved.samples and (settings.append or settings.follow):
            raise ResumeError("this folder was begun as a sample, so it takes neither --append nor --follow")
        return [replace(each, sample=saved.samples.get(each.source.name)) for each in sources]
    return [
        replace(each, sample=_first(each, wanted))
        for each, wanted in zip(sources, _wanted(sources, settings), strict=True)
    ]


def _wanted(sources: list[SourcePlan], settings: Settings) -> list[float | None]:
    """A guess at the tokens of each source that the run will take. None is all of them."""
    sizes = [(each.record_bytes or 0) * each.source.epochs for each in sources]
    weights = [each.source.weight or size for each, size in zip(sources, sizes, strict=True)]
    if settings.budget is not None:
        return [max(settings.budget, 1) * (weight or 1) / (sum(weights) or 1) for weight in weights]
    if len(sources) == 1 or not sources[0].source.weight:
        return [None] * len(sources)
    # The first source to be used up ends the run.
    limit = min((size / weight for size, weight in zip(sizes, weights, strict=True) if size), default=1)
    return [limit * weight / _BYTES_OF_TEXT for weight in weights]


def _first(plan: SourcePlan, wanted: float | None) -> Sample | None:
    source, settings, listed = plan.source, plan.settings, plan.schedule.listed
    unmeasured = next((each for each in listed if not is_measurable(each)), None)
    if unmeasured and (source.epochs % 1 or (settings.take == "sample" and settings.max_tokens)):
        asked = f"{source.epochs} epochs" if source.epochs % 1 else "--take sample"
        lead = f"source {source.name!r}: " * bool(source.name)
        raise SettingsError(f"{asked} needs inputs of a known size, and {unmeasured.label} is none", lead)
    wanted = wanted if can_sample(listed, settings) else None
    if wanted is None and not source.epochs % 1:
        return None
    starts = plan.schedule.starts[: len(plan.schedule.starts) // math.ceil(source.epochs)]
    stored = sum((each.size or 0) * len(each.residues) / each.stride for each in starts)
    record_bytes = plan.record_bytes or 0
    affordable = max(_CHEAP_BYTES, _BYTES_PER_TOKEN * (wanted or record_bytes * source.epochs))
    files = min(max(len(starts) * affordable / max(record_bytes, 1), _FEWEST_FILES), _ENOUGH_FILES)
    return Sample.first(wanted, source.epochs, record_bytes, max(int(stored / files), 1))
