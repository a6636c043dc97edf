"""`streampack inspect`: bins as text, with what is trained set apart, and histograms."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice, pairwise

import click
import numpy as np

from stream.cli.charts import histogram, length_classes
from stream.dataset.folder import Folder
from stream.dataset.indexed import BinDataset
from stream.dataset.reader import is_folder, read_single
from stream.errors import SettingsError, printable
from stream.formats import FORMATS, format_of
from stream.model.bins import Bin
from stream.model.sources import Source
from stream.settings import Settings
from stream.tokenizer.loading import load_tokenizer

Decode = Callable[[list[int]], str]

_FILL_EDGES = [0, 50, 75, 90, 95, 99, 100]


def run_inspect(
    output: str,
    tokenizer: str | None,
    bins: int,
    chosen: tuple[int, ...],
    sample: int,
    pack_size: int | None,
    split: str,
) -> None:
    fingerprint, shift = None, FORMATS[format_of(output) or "jsonl"].shift
    has_fill, recipe_sources = True, dict[str, str]()
    if is_folder(output):
        folder = Folder.open(output)
        for problem in folder.problems:
            _warn(problem)
        manifest = folder.manifests[0]
        pack_size, shift = manifest.settings["pack_size"], manifest.layout.shift
        has_fill = pack_size is not None
        if manifest.tokenizer is not None and tokenizer is None:
            tokenizer, fingerprint = manifest.tokenizer.name, manifest.tokenizer.fingerprint
        eos, recipe_sources = manifest.settings["eos"], _recipe_sources(folder)
        rows: Iterator[Bin] = chain.from_iterable(folder.read(*part) for part in folder.parts(split))
    elif split != "train":
        raise SettingsError(f"only a folder can have a split {split!r}")
    else:
        rows, eos = read_single(output), None
    picked = _picked(output, split, chosen)
    decode = _decoder(tokenizer, fingerprint, eos) if bins or picked else None
    coloured = sys.stdout.isatty()
    if bins or picked:
        click.echo("Trained tokens are " + (click.style("green", fg="green") if coloured else "between ⟦ and ⟧") + ".")
    if picked:
        for number, packed in picked.items():
            click.echo("\n".join(_show(number, packed, decode, coloured, recipe_sources)))
        if not packed.sources:
            _warn("these bins do not say where they came from; pack with --sources, or --keep id")
        return
    used: Counter[int] = Counter()
    lengths: Counter[int] = Counter()
    trained = widest = 0
    for number, packed in enumerate(islice(rows, max(sample, bins) if sample else None)):
        if number < bins:
            click.echo("\n".join(_show(number, packed, decode, coloured, recipe_sources)))
        used[int((packed.real_lengths - shift).sum())] += 1
        widest = max(widest, int((packed.seq_lengths - shift).sum()))
        lengths.update(packed.real_lengths.tolist())
        trained += len(packed.input_ids) if packed.loss_mask is None else int(packed.loss_mask.sum())
    if not used:
        click.echo("No bins.")
        return
    tokens = sum(length * count for length, count in lengths.items())
    scope = "The first " if sample and next(rows, None) is not None else ""
    counts = f"{lengths.total():,} sequences, {tokens:,} tokens, {trained / tokens:.1%} trained"
    click.echo(f"\n{scope}{used.total():,} bins: {counts}")
    size = pack_size or widest
    if has_fill:
        histogram(f"Fill, of {size:,} slots", _fill_classes(used, size))
    histogram("Sequence length", length_classes(lengths))


def _picked(output: str, split: str, chosen: tuple[int, ...]) -> dict[int, Bin]:
    """The bins that have these numbers in a BinDataset."""
    if not chosen:
        return {}
    if output == "-":
        raise SettingsError("--bin needs a file or folder, not stdin")
    data = BinDataset(output, split=split, allow_unfinished=True)
    if max(chosen) >= len(data):
        raise SettingsError(f"--bin {max(chosen)}: it has {len(data):,} bins, which count from 0", f"{output}: ")
    return {number: data[number] for number in chosen}


def _recipe_sources(folder: Folder) -> dict[str, str]:
    """For each file, the source of a recipe that read it."""
    names = defaultdict[str, set[str]](set)
    for each in (each for manifest in folder.manifests for each in manifest.inputs):
        if each.source:
            names[each.name].add(each.source)
    return {file: " or ".join(sorted(sources)) for file, sources in names.items()}


def _origin(source: Source, recipe_sources: dict[str, str]) -> str:
    name = f"{recipe_sources[source.file]}: " if source.file in recipe_sources else ""
    piece = f", token {source.first_token} on" if source.first_token else ""
    kept = f", {source.kept_json}" if source.kept else ""
    return printable(f", from {name}{source.file} line {source.line}{piece}{kept}")


def _warn(message: str) -> None:
    click.echo(f"streampack: {printable(message)}", err=True)


def _decoder(name: str | None, fingerprint: str | None, eos: str | None) -> Decode | None:
    """A tokenizer that is only named in a manifest may be gone or changed; ids are better than the wrong text."""
    try:
        loaded = load_tokenizer(Settings(tokenizer=name, engine="tokenizers", eos=eos))
    except SettingsError:
        if fingerprint is None:
            raise
        loaded = None
    if loaded is None or fingerprint not in (None, loaded.fingerprint()):
        _warn("showing ids; pass --tokenizer to see text")
        return None
    return loaded.decode


def _show(
    number: int, packed: Bin, decode: Decode | None, coloured: bool, recipe_sources: dict[str, str]
) -> Iterator[str]:
    yield click.style(
        f"\n=== bin {number}: {len(packed.input_ids)} tokens, {len(packed.seq_lengths)} sequences", bold=True
    )
    mask = np.ones(len(packed.input_ids), bool) if packed.loss_mask is None else packed.loss_mask
    for place, (start, real) in enumerate(zip(packed.cu_seqlens.tolist(), packed.real_lengths.tolist(), strict=False)):
        ids, trains = packed.input_ids[start : start + real].tolist(), mask[start : start + real].tolist()
        heading = f"--- sequence {place}: {real} tokens, {sum(trains)} trained"
        if padding := packed.seq_lengths[place] - real:
            heading += f", then {padding} of padding"
        if packed.sources:
            heading += _origin(packed.sources[place], recipe_sources)
        yield click.style(heading, fg="cyan")
        yield "".join(_marked(text, is_trained, coloured) for text, is_trained in _runs(ids, trains, decode))


def _runs(ids: list[int], trains: list[bool], decode: Decode | None) -> Iterator[tuple[str, bool]]:
    start = 0
    for is_trained, run in groupby(trains):
        end = start + sum(1 for _ in run)
        if decode is None:
            yield " " * bool(start) + " ".join(map(str, ids[start:end])), is_trained
        else:
            # Some decoders drop a leading space, so each run is decoded after the token before it.
            before, joined = decode(ids[max(start - 1, 0) : start]), decode(ids[max(start - 1, 0) : end])
            yield joined[len(before) :] if joined.startswith(before) else decode(ids[start:end]), is_trained
        start = end


def _marked(text: str, is_trained: bool, coloured: bool) -> str:
    # The marks themselves are spelled out where the data holds them, so that it cannot fake a mask.
    text = "\n".join(map(printable, text.split("\n"))).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
    if coloured:
        return click.style(text.replace("\n", "↵\n"), fg="green" if is_trained else None, dim=not is_trained)
    return f"⟦{text}⟧" if is_trained else text


def _fill_classes(used: Counter[int], size: int) -> dict[str, int]:
    labels = [f"{low}-{high}%" for low, high in pairwise(_FILL_EDGES)] + ["full"]
    classes = dict.fromkeys(labels, 0)
    for slots, count in used.items():
        classes[labels[sum(100 * slots >= edge * size for edge in _FILL_EDGES) - 1]] += count
    return classes
