"""What an engine is asked, and what it gives."""

import os
import sys
from array import array
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

from stream.model.records import ID_BYTES


class Ends(NamedTuple):
    """The ids to put before and after each text, as int32 bytes."""

    opening: bytes = b""
    ending: bytes = b""


NO_ENDS = Ends()


class FlatIds(NamedTuple):
    """The ids of some texts, end to end, as int32. Those of text i are from `bounds[i]` up to `bounds[i + 1]`."""

    ids: bytes
    bounds: memoryview  # Of int64.

    @classmethod
    def counted(cls, ids: bytes, counts: Iterable[int]) -> "FlatIds":
        return cls(ids, memoryview(array("q", accumulate(counts, initial=0))))

    @classmethod
    def of(cls, each: list[bytes]) -> "FlatIds":
        return cls.counted(b"".join(each), [len(ids) // ID_BYTES for ids in each])

    def one(self, place: int) -> bytes:
        return self.ids[self.bounds[place] * ID_BYTES : self.bounds[place + 1] * ID_BYTES]

    def each(self) -> list[bytes]:
        return [self.ids[start * ID_BYTES : end * ID_BYTES] for start, end in pairwise(self.bounds)]


class Engine(Protocol):
    name: str

    def encode(self, texts: list[str], parse_special: bool, ends: Ends = NO_ENDS) -> FlatIds:
        """Each text's ids between the `ends`. The tokenizer's own are not added."""

    def doubts(self, texts: list[str], parse_special: bool) -> list[int]:
        """The indices of the texts whose ids `tokenizers` must give instead."""

    def token_id(self, token: str) -> int | None: ...

    def token_name(self, token_id: int) -> str:
        """Empty if no token has this id."""

    def token_ids(self) -> dict[str, int]: ...

    def version(self) -> str: ...


def thread_limit() -> int:
    """The most threads that an engine may use, or 0 if nobody has said."""
    given = os.environ.get("RAYON_NUM_THREADS", "")
    return int(given) if given.isdecimal() else 0


@cache
def installed_version(library: str) -> str:
    # Importing importlib.metadata would hold up the loading of the tokenizer by a tenth.
    for folder in sys.path:
        with suppress(OSError):
            for name in os.listdir(folder or "."):
                if name.startswith(f"{library}-") and name.endswith(".dist-info"):
                    return name.removeprefix(f"{library}-").removesuffix(".dist-info")
    import importlib.metadata

    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # It was built in place, or bundled without its metadata.
        return str(importlib.import_module(library).__version__)
