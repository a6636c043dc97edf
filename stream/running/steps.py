"""The steps between reading and packing. Each depends on its batch alone, so a thread or a worker can run it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeVar

from stream.errors import SettingsError
from stream.formats import layout_for, room_for
from stream.model.batches import Batch, Origin, Step, source_number
from stream.model.joined import Joined
from stream.parsing.kept_fields import with_sources
from stream.parsing.normalizer import Normalizer
from stream.parsing.parser import Parser, opening_of
from stream.parsing.prepare import first_opening, prepared, with_fresh_function
from stream.parsing.record_weights import with_record_weights
from stream.parsing.shapes.reader import ModelFacts
from stream.parsing.validation_split import held_out_by_field, with_held_out
from stream.running.repeats import checked_by_repeats
from stream.settings import Settings, Shape, flag
from stream.tokenizer.template_files import read_templates

if TYPE_CHECKING:
    from stream.encoding.encoder import Encoder
    from stream.tokenizer.tokenizer import Tokenizer

# Some batches, and any failure after them. What came before a failure is packed before that is reported.
Outcome = tuple[list[Batch[Any]], BaseException | None]
Made = TypeVar("Made")

# A batch of more bytes gains nothing from being joined to others.
_SMALL_BYTES = 256 << 10


@dataclass(frozen=True)
class Joining:
    """The step that tokenizes. Small batches of texts that it is given at once come out as one that is `Joined`."""

    hold_out: Step
    encoders: "list[tuple[str, Encoder]]"

    def __call__(self, batch: Batch[Any]) -> Iterator[Batch[Any]]:
        return self.together([batch])

    def together(self, batches: Iterable[Batch[Any]]) -> Iterator[Batch[Any]]:
        ready, error = outcome_of([self.hold_out], batches)
        for kind, group in groupby(ready, self._kind) if len(ready) > 1 else [(None, ready)]:
            parts = list(group)
            for batch in [Joined.of(parts)] if kind and len(parts) > 1 else parts:
                yield from _by_source(self.encoders, batch)
        if error is not None:
            raise error

    def _kind(self, batch: Batch[Any]) -> object:
        """Batches of one kind can be joined. None is for one that must stay alone."""
        if (
            batch.weight > _SMALL_BYTES
            or set(map(type, batch.records)) != {str}
            or batch.sources
            or batch.record_weights
        ):
            return None
        encoder = self.encoders[source_number(batch)][1]
        with suppress(SettingsError):  # The batch raises it in its turn.
            if not encoder.begins_rendered(batch):
                return encoder, batch.shape, batch.met, batch.vocabulary, batch.masked
        return None


@dataclass(frozen=True)
class Steps:
    """Makes each step, by its name. `sources` are the settings of each source, and `tokenizer` may block."""

    settings: Settings
    sources: dict[str, Settings]
    tokenizer: Callable[[], "Tokenizer | None"]
    # By source, why a user's function will not see each record once and in order.
    breaks: dict[str, str | None] = field(default_factory=dict)

    def prepare(self) -> Step:
        return self._for_each(lambda settings: partial(_prepared, settings), "prepare")

    def parse(self) -> Step:
        def step(settings: Settings) -> Step:
            return partial(_parsed, Parser(settings, cache(partial(_model_facts, self.tokenizer, settings))), settings)

        return self._for_each(step, "transform")

    def normalize(self) -> Step:
        tokenizer = self.tokenizer() if any(each.parse_special for each in self.sources.values()) else None
        added = [token.content for token in tokenizer.added_tokens] if tokenizer else []
        return self._for_each(partial(Normalizer.for_tokenizer, added))

    def tokenize(self) -> Step:
        import stream.model.bins  # noqa: F401 (NumPy loads while the tokenizer does)
        from stream.encoding.encoder import Encoder

        tokenizer, room = self.tokenizer(), room_for(self.settings)
        encoders = self._made(lambda settings: Encoder(settings, tokenizer, room))
        hold_out = self._for_each(lambda settings: lambda batch: [with_held_out(batch, settings)])
        return Joining(hold_out, list(encoders.items()))

    def fit(self) -> Step:
        from stream.packing.fitting import Fitter

        return self._for_each(partial(Fitter, layout=layout_for(self.settings)))

    def _made(self, make: Callable[[Settings], Made]) -> dict[str, Made]:
        """One for each source. Those with equal settings share it."""
        made: dict[str, Made] = {}
        for name, settings in self.sources.items():
            try:
                like = next((made[other] for other in made if self.sources[other] == settings), None)
                made[name] = like or make(settings)
            except SettingsError as error:
                _name_source(error, name)
                raise
        return made

    def _for_each(self, make: Callable[[Settings], Step], option: str = "") -> Step:
        """A step that takes each batch through its own source's.

        It calls the user's function that is given as `option`, if there is one.
        """
        steps = self._made(make)
        for name, settings in self.sources.items():
            if option in settings.functions and (occasion := self.breaks.get(name)):
                twin = partial(make, with_fresh_function(settings))
                steps[name] = checked_by_repeats(steps[name], twin, flag(option), occasion)
        return partial(_by_source, list(steps.items()))


class Shapes:
    """Gives each raw batch the shape of its source, which the first record with a known one decides.

    That takes all batches in order, so this step alone stays with the run. `known` are the shapes in the plan.
    """

    def __init__(self, sources: dict[str, Settings], known: list[Shape | None]) -> None:
        self._settings = list(sources.values())
        self.known = known

    def __call__(self, batch: Batch[Any], *, is_prepared: bool = True) -> list[Batch[Any]]:
        source = source_number(batch)
        if self.known[source] is None and batch.records:
            opening = None
            if batch.shape is None:
                records, settings = batch.records, self._settings[source]
                opening = opening_of(records, None) if is_prepared else first_opening(records, settings)
            self.known[source] = opening.shape if opening else batch.shape
        return [batch.changed(shape=self.known[source])]


def through(steps: Iterable[Step], batches: Iterable[Batch[Any]]) -> Iterator[Batch[Any]]:
    for step in steps:
        batches = step.together(batches) if isinstance(step, Joining) else _each(step, batches)
    return iter(batches)


def outcome_of(steps: Iterable[Step], batches: Iterable[Batch[Any]]) -> Outcome:
    results: list[Batch[Any]] = []
    try:
        results.extend(through(steps, batches))
    except BaseException as error:
        return results, error
    return results, None


def _each(step: Step, batches: Iterable[Batch[Any]]) -> Iterator[Batch[Any]]:
    for batch in batches:
        yield from step(batch)


def _prepared(settings: Settings, raw: Batch[Any]) -> list[Batch[Any]]:
    batch = with_record_weights(prepared(raw, settings), settings)
    return [held_out_by_field(with_sources(batch, raw, settings), raw, settings)]


def _model_facts(load: Callable[[], "Tokenizer | None"], settings: Settings) -> ModelFacts:
    tokenizer = load()
    return ModelFacts(bool(read_templates(tokenizer.files, settings)), tokenizer.special) if tokenizer else ModelFacts()


def _parsed(parser: Parser, settings: Settings, batch: Batch[Any]) -> Iterator[Batch[Any]]:
    for parsed in parser(batch):
        yield _transformed(parsed, settings.transform)


def _transformed(batch: Batch[Any], transform: Any) -> Batch[Any]:
    if transform is None or not batch.records:
        return batch
    count, changed = len(batch.records) + len(batch.rejects), transform(batch)
    if not isinstance(changed, Batch) or len(changed.records) + len(changed.rejects) != count:
        raise SettingsError("transform must return its batch, changed only through .filter() and .map()")
    return changed.changed(progress=batch.progress)


def _by_source(steps: Sequence[tuple[str, Step]], batch: Batch[Any]) -> Iterator[Batch[Any]]:
    if isinstance(batch, Joined):
        results, failure = outcome_of([steps[source_number(batch.parts[0])][1]], [batch])
        # Only a part alone can tell its own place, and its own source, of a fault.
        yield from results if failure is None else _each(partial(_by_source, steps), batch.apart())
        return
    name, step = steps[source_number(batch)]
    try:
        yield from step(batch)
    except SettingsError as error:
        _name_source(error, name)
        raise
    except Exception as error:
        if batch.origin is None:
            raise
        yield Batch("", origin=Origin(batch.origin.source, is_end=True, failure=error))


def _name_source(error: SettingsError, source: str) -> None:
    if source:
        error.args = (f"source {source!r}: {error}",)
