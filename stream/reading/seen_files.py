"""Keeps a followed file from being packed again when it turns up under another name."""

import re
from collections.abc import Iterable

from stream.batches import Mark
from stream.errors import DataError


class SeenFiles:
    """A file is met again if it has an earlier one's first record, and its inode or its name before compression."""

    def __init__(self, marks: Iterable[Mark] = ()) -> None:
        self._names: dict[tuple[object, int | None], str] = {}
        for mark in marks:
            if mark.first_crc is not None:
                self.admit(mark)

    def admit(self, mark: Mark) -> Mark:
        for trait in filter(None, (mark.inode, re.sub(r"\.(zstd?|gz|bz2|xz)$", "", mark.name))):
            earlier = self._names.setdefault((trait, mark.first_crc), mark.name)
            if earlier != mark.name:
                advice = "under --follow a file must keep its name, so write it as NAME.tmp until it has its last"
                raise DataError(f"this seems to be {earlier} again, which has been read; {advice}", mark.name)
        return mark
