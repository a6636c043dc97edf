"""Histograms for a terminal."""

from collections import Counter

import click

_BAR_WIDTH = 40


def length_classes(lengths: Counter[int]) -> dict[str, int]:
    powers: Counter[int] = Counter()
    for length, count in lengths.items():
        powers[(length - 1).bit_length()] += count
    return {f"{2**power // 2 + 1:,}-{2**power:,}": powers[power] for power in range(min(powers), max(powers) + 1)}


def histogram(title: str, classes: dict[str, int]) -> None:
    click.echo(click.style(f"\n{title}", bold=True))
    for label, count in classes.items():
        bar = "#" * -(-count * _BAR_WIDTH // max(classes.values()))
        click.echo(f"{label:>15} {count:>9,} {bar}".rstrip())
