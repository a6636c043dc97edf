"""Asks what one record of a text file is, where it may as well hold a document on each line."""

import re
from contextlib import closing, suppress

from stream.errors import DataError, SettingsError
from stream.settings import Settings
from stream.storage.compression import decompressed
from stream.storage.data_files import begins_as_data
from stream.storage.input_formats import TEXT
from stream.storage.inputs import Input, format_named
from stream.storage.opening import chunks_of

# With so many, each is taken for a document, unless one is as large as the sample.
_MANY_FILES = 10
_SAMPLE_BYTES = 1 << 20
# Prose has paragraphs. If their lines follow each other at all, they are wrapped, and there are not very many.
_PARAGRAPH_LINES = 20
_WRAPPED_BYTES = 200


def refuse_unclear_texts(listed: list[Input], settings: Settings, packed: set[str]) -> None:
    """Of the inputs that an earlier run has `packed` only the number counts."""
    names = {name for name in packed.union(each.label for each in listed) if format_named(name) is TEXT}
    new = [each for each in listed if each.size and each.label in names and each.label not in packed]
    if len(names) >= _MANY_FILES:
        new = [each for each in sorted(new, key=lambda each: each.size or 0)[-1:] if (each.size or 0) > _SAMPLE_BYTES]
    for each in new if settings.txt_record is None and not settings.follow else ():
        if _may_be_lines(_start_of(each)):
            advice = "pass --txt-record line if so, --txt-record paragraph, or --txt-record file if it is one document"
            raise SettingsError(f"each of its lines may be a document; {advice}", f"{each.name}: ")


def _start_of(each: Input) -> bytes:
    start = b""
    with suppress(DataError, OSError), closing(chunks_of(each, _SAMPLE_BYTES)) as chunks:  # The reader says why.
        for chunk in decompressed(chunks, each.name):
            if len(start := start + chunk) >= _SAMPLE_BYTES:
                break
    return start[:_SAMPLE_BYTES]


def _may_be_lines(start: bytes) -> bool:
    if begins_as_data(start) or b"\0" in start[:8]:  # That is not read as a text, or is UTF-16.
        return False
    paragraphs = re.split(rb"\n\s*\n", b"\n".join(start.strip().splitlines()))
    continued = [line for paragraph in paragraphs for line in paragraph.split(b"\n")[:-1]]
    gaps = len(paragraphs) - 1
    return len(continued) > _PARAGRAPH_LINES * gaps or sum(len(line) > _WRAPPED_BYTES for line in continued) > gaps
