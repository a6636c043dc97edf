"""Small batches that go through tokenizing and fitting as one, since each batch costs as much as pages of text do."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from stream.model.batches import Batch

# More than any input has.
_LINES = 1 << 40


@dataclass(frozen=True)
class Joined(Batch[Any]):
    """The records of `parts`, which keep all else that they had. Line n of part i is its line `i * _LINES + n`.

    So its lines and its file are true only of its first part. Nothing of it must reach a user, not even in an error.
    """

    parts: list[Batch[Any]] = field(default_factory=list)

    @classmethod
    def of(cls, parts: list[Batch[Any]]) -> "Joined":
        """They must have records, and be alike in their shape, in what they have met and in what they inherit."""
        first = parts[0]
        return cls(
            first.file,
            [number * _LINES + line for number, part in enumerate(parts) for line in part.lines],
            [record for part in parts for record in part.records],
            unit=first.unit,
            weight=sum([1024 + part.weight for part in parts]),
            shape=first.shape,
            vocabulary=first.vocabulary,
            met=first.met,
            masked=first.masked,
            parts=parts,
        )

    @property
    def is_whole_files(self) -> bool:
        """Each part is the end of its input, and none has anything to tell but that."""
        return not self.rejects and all(
            part.progress and part.progress.after.done and not (part.rejects or part.notes or part.held_out)
            for part in self.parts
        )

    def holding(self, records: Any, **changes: Any) -> Batch[Any]:
        """Columns are told the true place of each sequence, which goes with it into its bin."""
        if not isinstance(records, list) and records.origins is None:
            files, lines = [part.file for part in self.parts], changes.get("lines", self.lines)
            records = replace(records, origins=[(files[line // _LINES], line % _LINES) for line in lines])
        return super().holding(records, **changes)

    def apart(self) -> Iterator[Batch[Any]]:
        """Each part as it would be if it had come this far alone."""
        rejects, notes = [list(part.rejects) for part in self.parts], [list(part.notes) for part in self.parts]
        for reject in self.rejects:
            number, line = divmod(reject.line, _LINES)
            rejects[number].append(msgspec.structs.replace(reject, file=self.parts[number].file, line=line))
        for line, counter, amount in self.notes:
            notes[line // _LINES].append((line % _LINES, counter, amount))
        start, learned = 0, {"met": self.met, "ends": self.ends, "vocabulary": self.vocabulary}
        for number, part in enumerate(self.parts):
            stop = bisect_left(self.lines, (number + 1) * _LINES, start)
            lines = [line % _LINES for line in self.lines[start:stop]]
            yield part.holding(
                self.records[start:stop], lines=lines, rejects=rejects[number], notes=notes[number], **learned
            )
            start = stop
