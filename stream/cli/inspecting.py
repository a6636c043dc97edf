"""`streampack inspect`: bins as text, with what is trained set apart, and histograms."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise

import click
import numpy as np

from stream.cli.charts import histogram, length_classes
from stream.dataset.folder import Folder
from stream.dataset.indexed import BinDataset
from stream.dataset.outputs import SingleFile, bin_files, is_folder, parts_of
from stream.errors import SettingsError, printable
from stream.formats import FORMATS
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
    fingerprint, eos, recipe_sources = None, None, dict[str, str]()
    if is_folder(output):
        folder = Folder.open(output)
        for problem in folder.problems:
            _warn(problem)
        files, manifest = parts_of(folder, split), folder.manifests[0]
        tally = _Tally(
            manifest.layout.shift, manifest.settings["pack_size"], has_fill=not manifest.layout.whole_records
        )
        if manifest.tokenizer is not None and tokenizer is None:
            tokenizer, fingerprint = manifest.tokenizer.name, manifest.tokenizer.fingerprint
        eos, recipe_sources = manifest.settings["eos"], _recipe_sources(folder)
    else:
        files = bin_files(output, split, allow_unfinished=True)
        layout = SingleFile.named(output).layout()
        has_fill = not (layout and layout.whole_records)
        tally = _Tally(
            FORMATS[files[0].format].shift, pack_size or (layout.pack_size if layout else None), has_fill=has_fill
        )

    picked = _picked(output, split, chosen)
    printer = _Printer(recipe_sources, coloured=sys.stdout.isatty())
    if bins or picked:
        printer.decode = _decoder(tokenizer, fingerprint, eos)
        printer.legend()
    if picked:
        for number, packed in picked.items():
            printer.show(number, packed)
        if not packed.sources:
            _warn("these bins do not say where they came from; pack with --sources, or --keep id")
        return

    rows = chain.from_iterable(file.read() for file in files)
    for number, packed in enumerate(islice(rows, max(sample, bins) if sample else None)):
        if number < bins:
            printer.show(number, packed)
        tally.add(packed)
    tally.show(has_more=next(rows, None) is not None)


class _Tally:
    """The totals and histograms. The rows do not show their `pack_size`, since all may be far from full."""

    def __init__(self, shift: int, pack_size: int | None, *, has_fill: bool) -> None:
        self._shift, self._pack_size, self._has_fill = shift, pack_size, has_fill
        self._used: Counter[int] = Counter()
        self._lengths: Counter[int] = Counter()
        self._trained = self._pairs = 0

    def add(self, packed: Bin) -> None:
        self._used[int((packed.real_lengths - self._shift).sum())] += 1
        self._pairs += 0 if packed.margins is None else len(packed.margins)
        self._lengths.update(packed.real_lengths.tolist())
        self._trained += len(packed.input_ids) if packed.loss_mask is None else int(packed.loss_mask.sum())

    def show(self, *, has_more: bool) -> None:
        if not self._used:
            click.echo("No bins.")
            return
        tokens = sum(length * count for length, count in self._lengths.items())
        scope = "The first " if has_more else ""
        counts = f"{self._lengths.total():,} sequences, {tokens:,} tokens, {self._trained / tokens:.1%} trained"
        counts = f"{self._pairs:,} pairs, " * bool(self._pairs) + counts
        click.echo(f"\n{scope}{self._used.total():,} bins: {counts}")
        if self._has_fill and self._pack_size:
            histogram(f"Fill, of {self._pack_size:,} slots", _fill_classes(self._used, self._pack_size))
        elif self._has_fill:
            histogram("Slots used in a bin; --pack-size shows the fill", length_classes(self._used))
        histogram("Sequence length", length_classes(self._lengths))


@dataclass
class _Printer:
    """Shows bins as text, or as ids if it cannot `decode` them."""

    recipe_sources: dict[str, str]
    coloured: bool
    decode: Decode | None = None

    def legend(self) -> None:
        mark = click.style("green", fg="green") if self.coloured else "between ⟦ and ⟧"
        click.echo(f"Trained tokens are {mark}.")

    def show(self, number: int, packed: Bin) -> None:
        title = f"\n=== bin {number}: {len(packed.input_ids)} tokens, {len(packed.seq_lengths)} sequences"
        click.echo("\n".join([click.style(title, bold=True), *self._sequences(packed)]))

    def _sequences(self, packed: Bin) -> Iterator[str]:
        mask = np.ones(len(packed.input_ids), bool) if packed.loss_mask is None else packed.loss_mask
        spans = zip(packed.cu_seqlens.tolist(), packed.real_lengths.tolist(), strict=False)
        for place, (start, real) in enumerate(spans):
            ids, trains = packed.input_ids[start : start + real].tolist(), mask[start : start + real].tolist()
            heading = f"--- sequence {place}: {real} tokens, {sum(trains)} trained"
            if packed.margins is not None:
                side = f"rejected, margin {packed.margins[place // 2]:g}" if place % 2 else "chosen"
                heading = heading.replace(":", f", pair {place // 2} {side}:", 1)
            if packed.loss_weights is not None:
                heading += f", weights add up to {packed.loss_weights[start : start + real].sum():.4g}"
            if padding := packed.seq_lengths[place] - real:
                heading += f", then {padding} of padding"
            if packed.sources:
                heading += _origin(packed.sources[place], self.recipe_sources)
            yield click.style(heading, fg="cyan")
            runs = _runs(ids, trains, self.decode)
            yield "".join(_marked(text, is_trained, self.coloured) for text, is_trained in runs)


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
