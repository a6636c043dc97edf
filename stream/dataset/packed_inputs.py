"""Finds the inputs that are outputs of an earlier run, and what that run knew of their tokens."""

import logging
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from stream.dataset.folder import Folder, folder_at, home_of, is_own_folder
from stream.dataset.outputs import BinFile, FolderPart, SingleFile
from stream.dataset.pieces import has_pieces, refuse_parting, refuse_scattering
from stream.errors import DataError, SettingsError, StreamError, io_errors, printable, worded
from stream.formats import FORMATS, files_of, format_of
from stream.formats.reading import stored_layout
from stream.formats.zstd_frames import may_have_index
from stream.model.layout import RowLayout
from stream.settings import FormatName, PathLike, Settings
from stream.storage.inputs import PART_NAME, Input
from stream.storage.listing import list_inputs
from stream.storage.paths import is_url
from stream.stored.manifest import MANIFEST_NAME, Manifest, Part, Split
from stream.stored.state import TokenizerFacts

log = logging.getLogger("stream")

# A bare `.bin` of 16-bit ids tells only that its vocabulary is no larger. This size keeps the ids as narrow.
SHORT_IDS = 65_499


@dataclass(frozen=True, kw_only=True)
class PackedInput(Input):
    """One file, or one `part` of a `folder`."""

    format: FormatName
    layout: RowLayout | None = None
    tokenizer: TokenizerFacts | None = None
    # Whether any of its tokens is not trained. None if only reading it all would tell.
    masked: bool | None = None
    part: Part | None = None
    folder: str | None = None
    # The side on which it stays, if it comes with the other split of its folder.
    split: Split | None = None
    # Whether a record may be several of its sequences. None if it does not tell.
    has_pieces: bool | None = None
    # It comes from a recipe that could read a source more than once.
    has_repeats: bool = False
    # Of the ids of a lone, local `.bin` that records no layout.
    id_bits: int | None = None

    @property
    def is_read_as_bins(self) -> bool:
        """A lone file of JSONL may have been edited or joined to others, so its lines are judged one by one."""
        return self.part is not None or self.format != "jsonl"

    @property
    def file(self) -> BinFile:
        if self.part is None or self.folder is None:
            return SingleFile(self.name, self.format)
        return FolderPart(self.folder, self.format, self.part)


def list_with_packed(
    source: Any, settings: Settings, *, follow: bool = False, asks: bool, keeps_splits: bool = False
) -> list[Input]:
    """As `list_inputs`, with a PackedInput for each output, and without the files that only go with one.

    A folder stands for its training split, unless the run `keeps_splits` apart in a folder of its own.
    """
    listed = list_inputs(source, settings.exclude, follow=follow, asks=asks)
    if follow:
        _refuse_following(listed)
        return listed
    found: dict[str, PackedInput | None] = {}
    for location, files in _by_folder(listed).items():
        if folder := folder_at(location):
            found |= _parts(folder, files, settings, asks=asks, keeps_splits=keeps_splits)
            _warn_of_pieces(folder, settings)
    names = {each.name for each in listed}
    inputs = [kept for each in listed if (kept := found[each.name] if each.name in found else _single(each, names))]
    if listed and not inputs:
        raise DataError("this is no part of the data; name its folder", listed[0].name)
    if asks:
        _check_use(inputs, settings)
    return inputs


def _check_use(inputs: list[Input], settings: Settings) -> None:
    packed = [each for each in inputs if isinstance(each, PackedInput)]
    for each in packed:
        if each.split is None:
            refuse_parting(each.folder or each.name, each.has_pieces, settings)
        if not FORMATS[each.format].has_documents:
            refuse_scattering(each.folder or each.name, each.has_pieces, settings)
    for folder in dict.fromkeys(each.folder for each in packed if each.split and settings.validation):
        _warn(f"{folder}: it keeps its own validation split, so --validation has no effect on it")


def _by_folder(listed: list[Input]) -> dict[str, list[Input]]:
    """The files of each folder that may be an output."""
    beside: dict[str, list[Input]] = {}
    for each in (each for each in listed if each.size is not None):
        beside.setdefault(_folder_of(each), []).append(each)
    by_folder: dict[str, list[Input]] = {}
    for location, files in beside.items():
        if any(PART_NAME.match(_base(each)) or MANIFEST_NAME.fullmatch(_base(each)) for each in files):
            by_folder.setdefault(home_of(location), []).extend(files)
    return by_folder


def _base(each: Input) -> str:
    return each.name.rpartition("/")[2]


def _folder_of(each: Input) -> str:
    return each.name.rpartition("/")[0] or ("/" if each.name.startswith("/") else ".")


def _refuse_following(listed: list[Input]) -> None:
    for each in listed:
        is_manifest = MANIFEST_NAME.fullmatch(_base(each)) and is_own_folder(_folder_of(each))
        if is_manifest or (each.inode and _is_binary(each)):
            raise SettingsError(f"--follow cannot take {each.name}; --append adds a finished output to a folder")


def _parts(
    folder: Folder, files: list[Input], settings: Settings, *, asks: bool, keeps_splits: bool
) -> dict[str, PackedInput | None]:
    """What becomes of each of a folder's listed files. A list that has the manifest stands for the whole folder."""
    by_name = {each.name.removeprefix(folder.location.rstrip("/") + "/"): each for each in files}
    is_whole = any(map(MANIFEST_NAME.fullmatch, by_name))
    if folder.problems:
        raise DataError(f"{folder.problems[0]}; only a whole folder can be packed again", folder.location)
    parts, pieces = dict[str, PackedInput](), has_pieces(folder.manifests)
    for manifest, part in folder.parts():
        listed = [by_name.pop(file.name) for file in part.files if file.name in by_name]
        if is_whole and part.split != "train" and not keeps_splits:
            continue
        if listed:
            parts[listed[0].name] = _part(listed[0], folder, manifest, part, pieces)
        elif is_whole:
            advice = "name the folder itself" if len(files) == 1 else "restore it"
            raise DataError(f"its part {part.files[0].name} is missing; {advice}", folder.location)
    for name, each in by_name.items():
        if PART_NAME.match(_base(each)):
            raise DataError("no manifest lists this part", each.name)
        if is_whole and not (MANIFEST_NAME.fullmatch(name) or "_metadata" in name):
            _warn(f"{each.name}: not a part of its folder, so not read")
    if len({each.part.split for each in parts.values() if each.part}) > 1 and (is_whole or settings.validation != 0):
        if keeps_splits:
            parts = _with_splits(parts, files)
        elif asks:
            choices = (
                "keep them apart in a new --out-dir, name the files of one, or pass --validation 0 to train on all"
            )
            raise SettingsError(f"{folder.location}: its two splits would be packed together; {choices}")
    elif is_whole and not keeps_splits and any(part.split != "train" for _, part in folder.parts()):
        _warn(f"{folder.location}: its validation split is left out; to pack that, name only its validation-* files")
    return {each.name: parts.get(each.name) for each in files if is_whole or PART_NAME.match(_base(each))}


def _with_splits(parts: dict[str, PackedInput], files: list[Input]) -> dict[str, PackedInput]:
    """Each held-out part moves ahead of the training part that it was made with. So a budget gets some of both."""
    marked = [replace(each, split=each.part.split) for each in parts.values() if each.part]
    order = sorted(range(len(marked)), key=lambda place: place - 1.5 * (marked[place].split != "train"))
    return dict(zip((each.name for each in files if each.name in parts), map(marked.__getitem__, order), strict=True))


def _warn_of_pieces(folder: Folder, settings: Settings) -> None:
    before, cut = folder.manifests[0].layout.pack_size, sum(each.stats.records_split for each in folder.manifests)
    if cut and (settings.pack_size is None or settings.pack_size > before):
        _warn(f"{folder.location}: {cut:,} records were split to fit {before:,} slots, and stay in those pieces")


def _part(each: Input, folder: Folder, manifest: Manifest, part: Part, pieces: bool | None) -> PackedInput:
    return PackedInput(
        **vars(replace(each, size=part.files[0].bytes, stamp=part.files[0].sha256)),
        format=manifest.settings["format"],
        layout=manifest.layout,
        tokenizer=manifest.tokenizer,
        masked=manifest.stats.tokens_trained < manifest.stats.tokens_out,
        part=part,
        folder=folder.location,
        has_pieces=pieces,
        has_repeats=any(source["epochs"] > 1 for source in manifest.mix),
    )


def _single(each: Input, names: set[str]) -> Input | None:
    """None for the index and the checksums of a `.bin` that is listed too."""
    format = format_of(each.name)
    stem, _, suffix = each.name.rpartition(".")
    if f"{stem}.bin" in names and (suffix == "sums" or (suffix == "idx" and _is_binary(each))):
        return None
    if each.size is None or format is None:
        return each
    if format == "jsonl" and (is_url(each.name) or not may_have_index(each.name, each.size)):
        return each
    is_binary, layout = _is_binary(each), None
    if is_binary and getattr(each, "url", each.name) != each.name:  # It is fetched by its name, which leaves those out.
        raise DataError(f"a {format} file cannot be read with a query or a password; download it first", each.name)
    if not is_url(each.name) and (is_binary or FORMATS[format].magic is None):
        with suppress(StreamError, OSError):  # Reading it says what is wrong, once its turn has come.
            layout = stored_layout(format, Path(each.name))
    if layout is None and not is_binary:
        return each
    listed = {field.name: getattr(each, field.name) for field in fields(Input)}
    if FORMATS[format].has_documents:
        return PackedInput(
            **listed, format=format, layout=layout, masked=False, id_bits=None if layout else _id_bits(each)
        )
    masked = None if layout is None or (layout.masked and layout.pads) else layout.masked
    return PackedInput(**listed, format=format, layout=layout, masked=masked)


def _is_binary(each: Input) -> bool:
    """Whether it is a `.bin` or `.npy` of tokens. Records in a file of such a name are read as any others."""
    format = format_of(each.name)
    if format is None or (magic := FORMATS[format].magic) is None:
        return False
    if is_url(each.name):
        return True
    files = files_of(format, Path(each.name))
    return all(path.exists() for path in files) and _start_of(files[0], len(magic)) == magic


def _id_bits(each: Input) -> int | None:
    """Byte 17 of Megatron's index is its type code."""
    code = b"" if is_url(each.name) else _start_of(files_of("megatron", Path(each.name))[1], 18)[17:]
    return {b"\x08": 16, b"\x04": 32}.get(code)


def _start_of(path: PathLike, count: int) -> bytes:
    with io_errors(path, "read it"), open(path, "rb") as file:
        return file.read(count)


def _warn(message: str) -> None:
    log.warning("%s", printable(worded(message)))
