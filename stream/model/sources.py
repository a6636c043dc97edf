"""Where a sequence came from."""

import json
from typing import Any, NamedTuple


class Source(NamedTuple):
    """`first_token` is above 0 for the later pieces of a split record."""

    file: str
    line: int
    first_token: int

    @property
    def kept_json(self) -> str | None:
        return None

    @property
    def kept(self) -> dict[str, Any]:
        """The record's fields that `keep` named, under their paths."""
        return dict(json.loads(self.kept_json or "{}"))


class _KeptSource(Source):
    """Programs unpack a Source into three names, so the kept fields are an attribute and not a fourth item."""

    kept_json: str = "{}"


def source_of(file: str, line: int, first_token: int, kept: str | None = None) -> Source:
    if kept is None:
        return Source(file, line, first_token)
    source = _KeptSource(file, line, first_token)
    source.kept_json = kept
    return source


def stored_source(source: Source, *, keeps: bool) -> dict[str, Any]:
    """As a row has it. The kept fields are JSON text, since `datasets` fails on a column whose types vary."""
    return source._asdict() | {"kept": source.kept_json or "{}"} if keeps else source._asdict()
