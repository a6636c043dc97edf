"""Which of the files that a folder or a glob leads to are data. The rules are the same on a disk and in a store."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from stream.errors import DataError
from stream.storage.compression import COMPRESSIONS, decompressed
from stream.storage.input_formats import table_format
from stream.storage.inputs import PART_NAME, format_named, plain_suffix, uncompressed_name
from stream.storage.saved_datasets import ReadStart, SavedDatasets

UNDER_WAY = re.compile(r"\.(tmp|temp|part|partial|incomplete|inprogress|crdownload|_COPYING_)$", re.IGNORECASE)

_NEVER_DATA = re.compile(rf"^\.|^dataset_infos?\.json$|\.md$|{UNDER_WAY.pattern}", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(
    r"[._]|(readme|licen[cs]e|copying|notice|citation|changelog|(md5|sha\d*|check)sums?)\b", re.IGNORECASE
)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_START_BYTES = 256
# bz2 gives nothing before it has a whole block.
_FIRST_BLOCK_BYTES = 1 << 20


def data_files(
    matched: set[str], in_folders: set[str], read_start: ReadStart, *, heeds_saved_datasets: bool
) -> Iterator[tuple[str, bool]]:
    """The names that are data or may be, in sorted order, each with whether it is doubtful.

    A saved dataset says which of its files are. Any other file that a pattern has `matched` by itself is data.
    """
    saved = SavedDatasets(matched | in_folders, read_start)
    for name in sorted(matched | in_folders):
        is_wanted = saved.holds_rows(name) if heeds_saved_datasets else None
        if is_wanted is None:
            is_wanted = name in matched or _is_data(name, read_start)
        if is_wanted is not False:
            yield name, is_wanted is None


def _is_data(name: str, read_start: ReadStart) -> bool | None:
    """For a file in a folder: by its name, or failing that by its first bytes. None if only the user can say."""
    base = os.path.basename(name)
    if _NEVER_DATA.search(base):
        return False
    format = format_named(base)
    if PART_NAME.match(base) or (format and not format.is_doubtful):
        return True
    if uncompressed_name(base) == base:
        if begins_as_data(read_start(name, _START_BYTES)):
            return True
    elif not (plain_suffix(base) and _is_compressed_text(name, read_start)):
        return True
    return None if format and not _ABOUT_THE_DATA.match(base) else False


def begins_as_data(start: bytes) -> bool:
    is_compressed = any(each.begins(start) for each in COMPRESSIONS)
    return (
        is_compressed
        or bool((table := table_format(start)) and not table.is_doubtful)
        or _JSON_START.match(start) is not None
    )


def _is_compressed_text(name: str, read_start: ReadStart) -> bool:
    """For such a name as `urls.txt.gz`, which may yet hold JSON. One that shows nothing is left for the reader."""
    with suppress(DataError):
        for start in decompressed(iter([read_start(name, _FIRST_BLOCK_BYTES)]), name):
            if start.strip():
                return not begins_as_data(start)
    return False
