"""Tokenizes records only to learn their lengths."""

from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from stream.formats import room_for
from stream.model.batches import Batch
from stream.model.encoded import Room
from stream.model.stats import Stats
from stream.planning.plan import make_plan
from stream.recipes import Recipe
from stream.running.chain import Chain, drive
from stream.running.host import Host
from stream.running.run import Run
from stream.settings import Settings, Topic, option

USUAL_SIZES = [2**power for power in range(9, 18)]
CHOICES = ("split", "truncate", "drop")
_FEW_TOKENS = 40


@dataclass(frozen=True, kw_only=True)
class _Measuring(Settings):
    """No record is cut, but each says what it would lose at these sizes."""

    sizes: tuple[int, ...] = option(Topic.PACKING, (), "")

    @property
    def measured_sizes(self) -> tuple[int, ...]:
        return self.sizes


@dataclass
class Lengths:
    """A record's length is that of its longest sequence, or of both sides of a pair. Its tokens are those of all."""

    # How many records have each length, and how many have none for each reason.
    counts: Counter[int] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    trained: int = 0
    # By pack size: how many records are longer, and the trained tokens that each of the CHOICES loses.
    longer: Counter[int] = field(default_factory=Counter)
    lost: Counter[tuple[int, str]] = field(default_factory=Counter)
    is_sample: bool = False

    def add(self, batch: Batch[Any], room: Room) -> None:
        columns, lengths = batch.columns, batch.columns.lengths.tolist()
        counted = {(line, counter): amount for line, counter, amount in batch.notes}
        self.dropped.update(reject.reason for reject in batch.rejects)
        self.tokens += sum(lengths)
        for line, group in groupby(range(len(lengths)), batch.lines.__getitem__):
            places = list(group)
            is_pair = columns.tied is not None
            length = (sum if is_pair else max)(map(lengths.__getitem__, places))
            trained = sum(map(columns.trained, places))
            self.counts[length] += 1
            self.trained += trained
            for size, longest in room.measured.items():
                if length <= longest:
                    break
                self.longer[size] += 1
                # Only a conversation has counted for itself. Of the others with a mask, only given ids can be split.
                is_whole = bool(columns.has_mask[places[0]]) and batch.shape != "input_ids"
                lost = (trained,) * 3 if is_pair else (trained * is_whole, columns.trained(places[0], longest), trained)
                for choice, usual in zip(CHOICES, lost, strict=True):
                    self.lost[size, choice] += counted.get((line, Room.counter(size, choice)), usual)

    def __add__(self, other: "Lengths") -> "Lengths":
        both = Lengths(**{name: value + getattr(other, name) for name, value in vars(self).items()})
        both.is_sample = self.is_sample or other.is_sample
        return both


def sizes_for(settings: Settings) -> list[int]:
    return sorted({*USUAL_SIZES, settings.pack_size or USUAL_SIZES[0]})


def measure(source: Any, settings: Settings, host: Host, sample: int) -> dict[str, Lengths]:
    """Those of each source of a recipe, or under the name "" of plain inputs. Of each, a `sample` or all."""
    unused: dict[str, Any] = dict.fromkeys(("rejects", "validation"))
    # No budget is kept here. This one makes the plan a sample, and sizes its first round.
    unused |= {"pack_size": 1 << 30, "follow": False, "append": False, "max_tokens": sample * _FEW_TOKENS or None}
    settings = _Measuring(**vars(settings) | unused, sizes=tuple(sizes_for(settings)))
    if not isinstance(source, Recipe):
        return {"": _measured(source, settings, host, sample)}
    return {each.name: _measured(each.inputs, each.settings(settings), host, sample) for each in source.mix}


def _measured(source: Any, settings: Settings, host: Host, sample: int) -> Lengths:
    run, lengths = Run(make_plan(source, settings, host.protected_paths), host), Lengths()
    room, stats = room_for(settings), Stats()
    drawn = run.reader.samples.get("")

    async def consume(chain: Chain) -> None:
        async with aclosing(chain.sequences()) as batches:
            async for batch in batches:
                if batch.origin and batch.origin.failure:
                    raise batch.origin.failure
                if drawn and batch.origin and batch.origin.ends_round:
                    drawn.next_round(sample / max(stats.records_read, 1), epochs=1)
                    run.reader.demand.used(batch.origin)
                lines, wanted = list(dict.fromkeys(batch.lines)), sample - stats.records_read
                if sample and len(lines) > wanted:
                    batch, lines, lengths.is_sample = batch.before(lines[wanted]), lines[:wanted], True
                stats.records_read += len(lines)
                if drawn:  # What is counted out is records, so each stands as one token, whatever its bytes.
                    drawn.squares = drawn.tokens = stats.records_read
                    drawn.bytes_total = 0
                stats.tokens_in += int(batch.columns.lengths.sum())
                lengths.add(batch, room)
                run.report(stats)
                if lengths.is_sample:
                    return

    drive(run, consume)
    return lengths
