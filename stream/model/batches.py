"""The unit that stages hand on: consecutive records of one input, with those that were left out."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import msgspec

from stream.errors import BadRecord, DataError
from stream.model.positions import BatchPosition
from stream.model.records import ID_BYTES, Sequence
from stream.model.sources import Source
from stream.settings import Settings, Shape

if TYPE_CHECKING:
    from stream.model.columns import Columns

Record = TypeVar("Record")
Other = TypeVar("Other")

# In `Batch.met`: the first record is a text that begins or ends in a special token, and no option says what that means.
RENDERED_FIRST = "rendered first"


class Reject(msgspec.Struct, gc=False):
    """A record that was left out."""

    file: str
    line: int
    reason: str
    detail: str
    tokens: int = 0


@dataclass(frozen=True)
class Vocabulary:
    """What packing and writing need to know of the tokenizer."""

    size: int
    eos_id: int | None
    # None where it is that of a packed input.
    engine: str | None


@dataclass(frozen=True, eq=False)
class Origin:
    """Which source of a recipe a batch is from, and the `lines` and `sizes` in bytes of the records that were read."""

    source: int
    epoch: int = 0
    lines: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    is_end: bool = False
    # The source is sampled, and waits to be told its next round. It has `Sample.bytes_total` and `squares_total`.
    ends_round: tuple[int, float] | None = None
    # A source is read ahead of the mix, and a fault in it counts only if the mix gets that far.
    failure: Exception | None = None


@dataclass(frozen=True)
class Batch(Generic[Record]):
    """Records of one input. `lines[i]` is the line of `records[i]`, or its number where the input has no lines.

    An empty batch says that the source is idle, or carries only a position or rejects.
    Change a batch through `filter` and `map`, which keep every record accounted for.
    """

    file: str
    lines: list[int] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    # (line, counter in Stats, amount), for what a stage did to a record that it kept.
    notes: list[tuple[int, str, int]] = field(default_factory=list)
    unit: Literal["line", "record"] = "line"
    # The records' size as JSON, in bytes, by which queues are bounded.
    weight: int = 0
    shape: Shape | None = None
    vocabulary: Vocabulary | None = None
    progress: BatchPosition | None = None
    # What the stages have met among the records, such as "chat", by which an option is seen to have had an effect.
    met: frozenset[str] = frozenset()
    # The BOS and EOS of the first record, as text.
    ends: tuple[str, str] | None = None
    # Whether rows have masks, where the run's plan says so. Otherwise the first record to be packed decides.
    masked: bool | None = None
    origin: Origin | None = None
    # The lines that go to the validation split.
    held_out: frozenset[int] = frozenset()
    # Its packed input has settled those already.
    has_split: bool = False
    # By line, where a record has more of a source than its file and line: kept fields, or its place before packing.
    sources: dict[int, Source] = field(default_factory=dict)
    # By line, where a record has a weight of its own.
    record_weights: dict[int, float] = field(default_factory=dict)
    # In a chain by hand, what `read` has to tell the later stages: its plan, and how much it has handed on.
    _reading: Any = field(default=None, repr=False, compare=False)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Tokenized records are held as columns. Asking for them makes a list, which replaces the columns."""
            if name != "records" or "_columns" not in vars(self):
                raise AttributeError(name)
            vars(self)["records"] = vars(self).pop("_columns").sequences(self.file, self.lines)
            return self.records

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reading": None}

    @property
    def columns(self) -> "Columns":
        """The records of a tokenized batch, in flat arrays."""
        from stream.model.columns import Columns

        return vars(self).get("_columns") or Columns.of(self.records)

    def filter(self, keep: Callable[[Record], object], reason: str = "filtered") -> "Batch[Record]":
        """Keep the records for which `keep` is true, and count the others as dropped for `reason`."""
        # A raw record that could not be read stays for the parse stage, which may have to stop at it.
        unreadable = {id(record) for record in self.records if isinstance(record, BadRecord)}
        verdicts = [id(each) in unreadable or keep(each) for each in self.records]
        # A record whose sequences must share a bin is kept whole, or not at all.
        tied = {line for line, each in zip(self.lines, self.records, strict=True) if getattr(each, "tied", False)}
        broken = tied and tied & {line for line, is_kept in zip(self.lines, verdicts, strict=True) if not is_kept}

        def judged(line: int, record: Any, is_kept: object) -> Any:
            if is_kept and line not in broken:
                return record
            tokens = len(record) if isinstance(record, Sequence) else 0
            return BadRecord(reason, "left out by a filter", fault=False, tokens=tokens)

        return self._sifted(list(map(judged, self.lines, self.records, verdicts)), unreadable)

    def map(self, change: Callable[[Record], Other]) -> "Batch[Other]":
        """Replace each record by `change(record)`."""
        changed: list[Any] = [each if isinstance(each, BadRecord) else change(each) for each in self.records]
        if any(isinstance(record, bytes) for record in self.records):  # What was seen in raw records may not hold.
            return self.holding(changed, shape=None, masked=None)
        return self.holding(changed)

    def holding(self, records: "list[Other] | Columns", **changes: Any) -> "Batch[Other]":
        """This batch with other records in the same places."""
        batch: Any = self.changed(**changes)
        vars(batch).pop("records", None)
        vars(batch).pop("_columns", None)
        vars(batch)["records" if isinstance(records, list) else "_columns"] = records
        return batch  # type: ignore[no-any-return]

    def changed(self, **changes: Any) -> "Batch[Record]":
        """Like `dataclasses.replace`, but columns stay columns."""
        batch = object.__new__(type(self))
        vars(batch).update(vars(self), **changes)
        return batch

    def settle(self, results: list[Other | BadRecord], settings: Settings) -> Iterator["Batch[Other]"]:
        """Yield the batch of one result for each record. At a fault that is not skipped, yield what precedes it."""
        if BadRecord not in map(type, results):
            yield self.holding(results)  # type: ignore[arg-type]
            return
        if settings.on_error == "fail":
            for place, result in enumerate(results):
                if isinstance(result, BadRecord) and result.fault:
                    # Skipping is no cure where no record is seen to be good: it could drop the whole file.
                    some_are_good = any(not isinstance(each, BadRecord) for each in results)
                    is_offered = some_are_good and "--on-error" not in result.detail
                    advice = result.detail + " (--on-error skip leaves such records out)" * is_offered
                    yield self.before(self.lines[place])._sifted(results[:place])
                    raise DataError(advice, self.file, self.lines[place], self.unit)
        yield self._sifted(results)

    def before(self, line: int) -> "Batch[Record]":
        """The part of the batch that precedes `line`."""
        count = bisect_left(self.lines, line)
        progress = self.progress
        if progress is not None and progress.before is not None:
            progress = replace(progress, after=progress.before(line))
        if origin := self.origin:
            read = bisect_left(origin.lines, line)
            origin = replace(origin, lines=origin.lines[:read], sizes=origin.sizes[:read])
        return self.holding(
            self.records[:count],
            lines=self.lines[:count],
            rejects=[reject for reject in self.rejects if reject.line < line],
            notes=[note for note in self.notes if note[0] < line],
            progress=progress,
            origin=origin,
        )

    def since(self, line: int) -> "Batch[Record]":
        """The part of the batch from `line` on."""
        count = bisect_left(self.lines, line)
        rejects, notes = (
            [each for each in self.rejects if each.line >= line],
            [each for each in self.notes if each[0] >= line],
        )
        return self.holding(self.records[count:], lines=self.lines[count:], rejects=rejects, notes=notes)

    def _sifted(self, results: list[Any], kept_ids: Collection[int] = ()) -> "Batch[Any]":
        lines, records, rejects = [], [], list(self.rejects)
        for line, result in zip(self.lines, results, strict=True):
            if isinstance(result, BadRecord) and id(result) not in kept_ids:
                rejects.append(Reject(self.file, line, result.reason, result.detail, result.tokens))
            else:
                lines.append(line)
                records.append(result)
        return self.holding(records, lines=lines, rejects=rejects)


Step = Callable[[Batch[Any]], Iterable[Batch[Any]]]


def source_number(batch: Batch[Any]) -> int:
    """Which source of a recipe it is from. Plain inputs are one source."""
    return batch.origin.source if batch.origin else 0


def lengths_in(batch: Batch[Sequence]) -> list[int]:
    """Those of its sequences, whether it holds them as columns or as a list."""
    if "_columns" in vars(batch):
        return batch.columns.lengths.tolist()  # type: ignore[no-any-return]
    return [len(each.ids) // ID_BYTES for each in batch.records]
