"""`streampack lengths`: how long the records are, and what each pack size would do to them."""

import json
import logging
import math
import os
from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import click

from stream.cli.charts import histogram, length_classes, table
from stream.cli.packing import check_stats_path, log_to_stderr, progress_bar
from stream.errors import DataError, io_errors, printable
from stream.formats import FORMATS, format_of
from stream.running.host import Host, tune_process
from stream.running.measuring import Lengths, measure
from stream.settings import Settings
from stream.tokenizer.loading import begin_loading

_PERCENTILES = (50, 75, 90, 95, 99, 99.9)
_USUAL_SIZES = [2**power for power in range(9, 18)]


def run_lengths(source: Any, settings: Settings, sample: int, report: str | None, output: str | None) -> None:
    settings = replace(settings, format=settings.format or format_of(output or ""))
    if report is not None:
        check_stats_path(report, None)
    log_to_stderr(logging.INFO)
    tune_process()
    with progress_bar(os.isatty(2)) as show:
        loading = begin_loading(settings, owns_process=True)
        host = Host(watch=show, protected_paths=() if report is None else (report,), tokenizer=loading)
        # In a thread, so that Ctrl-C interrupts this wait and not the run's event loop.
        sources = host.start("run", lambda: measure(source, settings, host, sample)).result()
    whole = Lengths(is_sample=any(each.is_sample for each in sources.values()))
    for each in sources.values():
        whole.counts.update(each.counts)
        whole.dropped.update(each.dropped)
        whole.first_trained.update(each.first_trained)
    figures = _figures(whole, settings)
    figures["by_source"] = {name: _figures(each, settings) for name, each in sources.items() if name}
    for name, own in figures["by_source"].items():
        _show(f"source {printable(name)}", own, settings.pack_size)
        click.echo()
    _show("all sources, each read once" if figures["by_source"] else "", figures, settings.pack_size)
    if whole.counts:
        histogram("Records by length", length_classes(whole.counts))
    if report is not None:
        with io_errors(report, "write it"):
            Path(report).write_text(json.dumps(figures, indent=1) + "\n")
    if whole.dropped and not whole.counts:
        raise DataError("no record could be tokenized")


def _figures(lengths: Lengths, settings: Settings) -> dict[str, Any]:
    ordered = sorted(lengths.counts.items())
    ranks, records = list(accumulate(count for _, count in ordered)), lengths.counts.total()
    sizes = {}
    for size in sorted({*_USUAL_SIZES, settings.pack_size or _USUAL_SIZES[0]}):
        longest = size // settings.align * settings.align + FORMATS[settings.format or "jsonl"].shift
        over = [(length, count) for length, count in ordered if length > longest]
        untrained = sum(count for first, count in lengths.first_trained.items() if first >= longest)
        sizes[size] = {
            "records_over": sum(count for _, count in over),
            "tokens_dropped": sum(length * count for length, count in over),
            "tokens_cut": sum((length - longest) * count for length, count in over) + untrained * longest,
        }
    return {
        "records": records,
        "tokens": sum(length * count for length, count in ordered),
        "records_dropped": dict(lengths.dropped),
        "is_sample": lengths.is_sample,
        "shortest": min(lengths.counts, default=0),
        "longest": max(lengths.counts, default=0),
        "percentiles": {rank: ordered[bisect_left(ranks, records * rank / 100)][0] for rank in _PERCENTILES if ordered},
        "pack_sizes": sizes,
    }


def _show(title: str, figures: dict[str, Any], chosen: int | None) -> None:
    records, tokens = figures["records"], figures["tokens"]
    if title:
        click.echo(click.style(title, bold=True))
    drops = "".join(
        f"; {count:,} dropped as {printable(reason)}" for reason, count in figures["records_dropped"].items()
    )
    click.echo(f"{'The first ' * figures['is_sample']}{records:,} records, {tokens:,} tokens{drops}")
    if not tokens:
        return
    ranks = ", ".join(f"p{rank} {length:,}" for rank, length in figures["percentiles"].items())
    spread = f"mean {tokens / records:,.0f}, min {figures['shortest']:,}, {ranks}, max {figures['longest']:,}"
    click.echo(f"Tokens in a record: {spread}\n")
    rows = [["pack size", "longer records", "tokens lost if dropped", "tokens lost if truncated"]]
    enough = min((size for size, over in figures["pack_sizes"].items() if not over["records_over"]), default=math.inf)
    for size, over in figures["pack_sizes"].items():
        if size > enough and size != chosen:
            continue
        wholes = zip(over.values(), (records, tokens, tokens), strict=True)
        rows.append([f"{size:,}", *(f"{part:,} ({part / whole:.1%})" for part, whole in wholes)])
    click.echo("\n".join(table(rows)))
