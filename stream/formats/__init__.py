"""The output formats. Each is a row of FORMATS and a module of the same name, which is imported on use.

| The module has           | If           | It gives                                                    |
|--------------------------|--------------|-------------------------------------------------------------|
| `Writer(path, layout)`   | always       | a `Writer`                                                  |
| `blocks(files, index)`   | `has_blocks` | `reading.Blocks`, or None for a file that must be streamed  |
| `scan(path)`             | `has_blocks` | an `Index` for a file that was written without one, or None |
| `layout_in(path)`        | no blocks    | the layout that the file records, or None                   |
| `stream(path)`           | `can_stream` | the bins, from the first                                    |
| `count(path)`            | `can_stream` | their number, without decoding them                         |
"""

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgspec

from stream.errors import SettingsError, import_extra
from stream.formats.saved_dataset import SavedDataset
from stream.model.encoded import Room
from stream.model.layout import RowLayout
from stream.settings import LARGEST_ID, FormatName, Settings

if TYPE_CHECKING:
    from stream.model.bins import Bins


class Format(NamedTuple):
    # Matches the end of a file's name.
    named: str
    # The suffixes of one part's files. A format is read through its first, which its writer only appends to.
    part_suffixes: tuple[str, ...]
    # 1 for trainers that shift each sequence themselves, so that n tokens take n - 1 slots.
    shift: int = 0
    has_nemo_metadata: bool = False
    needs_arrow: bool = False
    # It stores documents of bare tokens, so it has no padding or sources, and needs no pack size.
    has_documents: bool = False
    # Its rows have named columns, and so can have the margins of pairs and the weights of tokens.
    has_extras: bool = False
    # Its trainer takes all the files of a folder, so the validation split has a folder of its own.
    reads_whole_folder: bool = False
    # Its trainer takes one file for each split.
    reads_one_file: bool = False
    # Its files have no room for checksums, so those are in one more file, with this suffix.
    sums_suffix: str | None = None
    # How its bins are read back: by blocks, in any order, or from the start. It needs at least one of the two.
    has_blocks: bool = True
    can_stream: bool = False
    # Set if it cannot be read as records. An input with its name is then taken for it, if it begins with these bytes.
    magic: bytes | None = None
    # Its trainer opens a folder with `datasets.load_from_disk`, so it is never one file.
    saved_as: SavedDataset | None = None


# Where a name matches two, the first wins.
FORMATS: dict[FormatName, Format] = {
    "jsonl": Format(r"\.(jsonl?|ndjson|zstd?|gz|bz2|xz)$", (".jsonl.zst",), has_extras=True, can_stream=True),
    "bridge": Format(
        r"\.idx\.parquet$",
        (".parquet",),
        shift=1,
        has_nemo_metadata=True,
        needs_arrow=True,
        reads_whole_folder=True,
    ),
    "parquet": Format(r"\.(parquet|pq)$", (".parquet",), needs_arrow=True, has_extras=True),
    "megatron": Format(r"\.(bin|idx)$", (".bin", ".idx"), has_documents=True, sums_suffix=".sums", magic=b""),
    "nemo": Format(
        r"\.npy$",
        (".npy",),
        shift=1,
        has_nemo_metadata=True,
        has_blocks=False,
        can_stream=True,
        magic=b"\x93NUMPY",
        reads_one_file=True,
    ),
    # Each split is a dataset that has its parts beside it, since from a bucket only that one folder is fetched.
    "axolotl": Format(r"\.arrow$", (".arrow",), needs_arrow=True, reads_whole_folder=True, saved_as=SavedDataset("")),
    "llama-factory": Format(
        r"\.arrow$", (".arrow",), needs_arrow=True, reads_whole_folder=True, saved_as=SavedDataset("train/")
    ),
}


class Writer(Protocol):
    """What a writer produces depends on the bins alone, never on how they are grouped into calls."""

    def write(self, bins: "Bins") -> None: ...

    def finish(self) -> int | None:
        """Complete the files. Gives the seal of their index, if they have one."""

    def close(self) -> None:
        """Release the files, complete or not."""


def format_of(name: str) -> FormatName | None:
    return next((format for format, each in FORMATS.items() if re.search(each.named, name, re.IGNORECASE)), None)


def require_library(format: FormatName) -> None:
    if FORMATS[format].needs_arrow:
        import_extra("pyarrow", "parquet")


def layout_for(settings: Settings) -> RowLayout:
    """The part of the layout that does not depend on the tokenizer or the data."""
    format = FORMATS[settings.format or "jsonl"]
    size, is_whole = settings.pack_size or LARGEST_ID - 1, settings.pack_size is None
    if is_whole and not format.has_documents:
        raise SettingsError("--pack-size is required, except for the megatron format")
    if size >= LARGEST_ID:
        raise SettingsError(f"--pack-size must be below {LARGEST_ID}, since offsets have 32 bits")
    padding = settings.align, settings.pad
    layout = RowLayout(size, *padding, format.shift, bool(settings.sources), settings.pad_id or 0)
    layout = msgspec.structs.replace(layout, whole_records=is_whole, keeps=settings.keep is not None)
    if format.has_documents and (layout.pads or layout.sources):
        raise SettingsError(
            f"the {settings.format} format holds only tokens, so --pad, --align, --sources and --keep cannot be used"
        )
    layout = with_extras(layout, settings, pairs=settings.train_on == "pairs", weighted=bool(settings.loss_weights))
    if format.shift and layout.longest < 3:
        raise SettingsError(f"the {settings.format} format needs a --pack-size of at least 2")
    return layout


def with_extras(layout: RowLayout, settings: Settings, *, pairs: bool, weighted: bool) -> RowLayout:
    if (pairs or weighted) and not FORMATS[settings.format or "jsonl"].has_extras:
        what = "preference pairs" if pairs else "weights"
        raise SettingsError(f"the {settings.format} format has no place for {what}; use jsonl or parquet")
    if pairs and weighted:
        raise SettingsError("pairs have margins and no weights, so they take no --loss-weights")
    if pairs and settings.max_sequences:
        raise SettingsError("the two sequences of a pair share a bin, so pairs take no --max-sequences")
    return msgspec.structs.replace(layout, pairs=pairs, weighted=weighted)


def room_for(settings: Settings) -> Room:
    """Stages in a chain by hand may tokenize with no pack size."""

    def longest(size: int | None) -> int:
        return RowLayout(size or LARGEST_ID, settings.align, shift=FORMATS[settings.format or "jsonl"].shift).longest

    return Room(longest(settings.pack_size), {size: longest(size) for size in settings.measured_sizes})


def files_of(format: FormatName, path: Path) -> list[Path]:
    """The files that make up the output named `path`, in the order in which they should appear."""
    if len(suffixes := FORMATS[format].part_suffixes) == 1:
        return [path]
    prefix = path.stem if format_of(path.name) == format else path.name
    return [path.with_name(prefix + suffix) for suffix in suffixes]


def sums_of(format: FormatName, path: Path) -> list[Path]:
    """The file of checksums that goes with those, if the format has one. Another program's output lacks it."""
    suffix = FORMATS[format].sums_suffix
    return [files_of(format, path)[0].with_suffix(suffix)] if suffix else []


def open_writer(format: FormatName, path: Path, layout: RowLayout) -> Writer:
    writer: Writer = module_of(format).Writer(path, layout)
    return writer


def module_of(format: FormatName) -> Any:
    return importlib.import_module(f"stream.formats.{format.replace('-', '_')}")
