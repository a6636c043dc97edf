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

from stream.cli.charts import histogram, length_classes
from stream.cli.packing import check_stats_path, log_to_stderr, progress_bar
from stream.errors import DataError, io_errors, printable
from stream.formats import format_of
from stream.model.tables import table
from stream.running.host import Host
from stream.running.lengths import CHOICES, Lengths, measure, sizes_for
from stream.settings import Settings
from stream.tokenizer.loading import begin_loading

_PERCENTILES = (50, 75, 90, 95, 99, 99.9)


def run_lengths(source: Any, settings: Settings, sample: int, report: str | None, output: str | None) -> None:
    settings = replace(settings, format=settings.format or format_of(output or ""))
    if report is not None:
        check_stats_path(report, None)
    log_to_stderr(logging.INFO)
    with progress_bar(os.isatty(2)) as show:
        loading = begin_loading(settings)
        host = Host(watch=show, protected_paths=() if report is None else (report,), tokenizer=loading)
        # In a thread, so that Ctrl-C interrupts this wait and not the run's event loop.
        sources = host.start("run", lambda: measure(source, settings, host, sample)).result()
    whole = sum(sources.values(), Lengths())
    # Samples of one size from sources of different sizes say nothing of the whole.
    has_whole = len(sources) == 1 or not whole.is_sample
    figures: dict[str, Any] = _figures(whole, settings) if has_whole else {"is_sample": True}
    figures["by_source"] = {name: _figures(each, settings) for name, each in sources.items() if name}
    for name, own in figures["by_source"].items():
        _show(f"source {printable(name)}", own, settings.pack_size)
        click.echo()
    if has_whole:
        _show("all sources, each read once" if figures["by_source"] else "", figures, settings.pack_size)
    if has_whole and whole.counts:
        histogram("Records by length", length_classes(whole.counts))
    if report is not None:
        with io_errors(report, "write it"):
            Path(report).write_text(json.dumps(figures, indent=1) + "\n")
    if whole.dropped and not whole.counts:
        raise DataError("no record could be tokenized")


def _figures(lengths: Lengths, settings: Settings) -> dict[str, Any]:
    ordered = sorted(lengths.counts.items())
    ranks, records = list(accumulate(count for _, count in ordered)), lengths.counts.total()
    sizes = {
        size: {
            "records_over": lengths.longer[size],
            "trained_tokens_lost": {choice: lengths.lost[size, choice] for choice in CHOICES},
        }
        for size in sizes_for(settings)
    }
    return {
        "records": records,
        "tokens": lengths.tokens,
        "tokens_trained": lengths.trained,
        "records_dropped": dict(lengths.dropped),
        "is_sample": lengths.is_sample,
        "mean": sum(length * count for length, count in ordered) / max(records, 1),
        "shortest": min(lengths.counts, default=0),
        "longest": max(lengths.counts, default=0),
        "percentiles": {rank: ordered[bisect_left(ranks, records * rank / 100)][0] for rank in _PERCENTILES if ordered},
        "pack_sizes": sizes,
    }


def _show(title: str, figures: dict[str, Any], chosen: int | None) -> None:
    records, tokens, trained = figures["records"], figures["tokens"], figures["tokens_trained"]
    if title:
        click.echo(click.style(title, bold=True))
    drops = "".join(
        f"; {count:,} dropped as {printable(reason)}" for reason, count in figures["records_dropped"].items()
    )
    amounts = f"{records:,} records, {tokens:,} tokens" + f", {trained:,} of them trained" * (trained < tokens)
    click.echo(f"{'A sample of ' * figures['is_sample']}{amounts}{drops}")
    if not tokens:
        return
    ranks = ", ".join(f"p{rank} {length:,}" for rank, length in figures["percentiles"].items())
    spread = f"mean {figures['mean']:,.0f}, min {figures['shortest']:,}, {ranks}, max {figures['longest']:,}"
    click.echo(f"Tokens in a record: {spread}\n")
    rows = [["pack size", "longer records", "trained tokens lost: split", "truncate", "drop"]]
    enough = min((size for size, over in figures["pack_sizes"].items() if not over["records_over"]), default=math.inf)
    for size, over in figures["pack_sizes"].items():
        if size > enough and size != chosen:
            continue
        wholes = [(over["records_over"], records), *((lost, trained) for lost in over["trained_tokens_lost"].values())]
        rows.append([f"{size:,}", *(f"{part:,} ({part / whole:.1%})" for part, whole in wholes)])
    click.echo("\n".join(table(rows)))
    if any(over["trained_tokens_lost"]["split"] for over in figures["pack_sizes"].values()):
        click.echo("A record that cannot be split stops the run; the figure is what --on-error skip then loses.")
