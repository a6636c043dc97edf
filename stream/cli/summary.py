"""The few lines that close a run."""

from collections.abc import Iterator

from stream.errors import printable
from stream.model.stats import SourceStats, Stats
from stream.model.tables import table
from stream.settings import Settings

_POOR_FILL = 0.95


def summary(stats: Stats, settings: Settings, seconds: float, shards: int) -> str:
    counted: list[SourceStats | Stats] = [*stats.by_source.values(), stats]
    shapes = dict.fromkeys(each.shape for each in counted if each.shape)
    read = f"{stats.records_read:,} read" + (f" as {' and '.join(shapes)}" if shapes else "")
    lines = [f"records  {read}, {', '.join(_fates(stats))}", f"tokens   {', '.join(_tokens(stats))}"]
    if stats.records_split_by_turns or stats.tokens_added:
        lines.append(f"split    {_cost_of_splits(stats)}")
    if settings.validation or stats.records_held_out:
        held = f"{stats.records_held_out:,} records, {stats.tokens_held_out:,} tokens and {stats.bins_held_out:,} bins"
        lines.append(f"held out {held}, of those counted here")
    if stats.ended_by:
        cause = f"source {stats.used_up!r} has used up its epochs" if stats.used_up else "--max-tokens is reached"
        lines.append(f"ended    {printable(cause)}")
    if stats.tokens_short:
        lines.append(f"short    {stats.tokens_short:,} tokens of --max-tokens")
    ends = {(each.bos, each.eos): None for each in counted if each.eos is not None}
    if ends:
        lines.append(
            "ends     " + printable("; ".join(f"BOS {bos or 'none'}, EOS {eos or 'none'}" for bos, eos in ends))
        )
    size = (
        f"of {settings.pack_size:,}, fill {stats.fill:.2%}" if settings.pack_size else "documents, each a whole record"
    )
    # The last bin of each shard, split and held-out source is partly empty however well the others are filled.
    held_out_sources = sum(bool(each.records_held_out) for each in stats.by_source.values())
    whole_bins = stats.bins - shards * (1 + (held_out_sources or bool(stats.bins_held_out)))
    is_poor = stats.slots_used < _POOR_FILL * whole_bins * (settings.pack_size or 0)
    lines.append(f"bins     {stats.bins:,} {size}" + f"; for more, {_fill_advice(settings)}" * is_poor)
    lines.append(f"time     {seconds:.1f} s" + (f", engine {stats.engine}" if stats.engine else ""))
    return "\n".join(lines + (["", *_source_table(stats)] if stats.by_source else []))


def _fates(stats: Stats) -> Iterator[str]:
    yield f"{stats.records_packed:,} packed"
    counts = {
        "split for length": stats.records_split,
        "truncated": stats.records_truncated,
        "with special tokens kept as text": stats.records_with_special_text,
    }
    yield from (f"{count:,} {what}" for what, count in counts.items() if count)
    if stats.records_dropped:
        reasons = ", ".join(f"{count:,} {printable(reason)}" for reason, count in stats.records_dropped.items())
        yield f"{sum(stats.records_dropped.values()):,} dropped ({reasons})"


def _tokens(stats: Stats) -> Iterator[str]:
    yield f"{stats.tokens_in:,} in, {stats.tokens_out:,} out, {stats.tokens_dropped:,} dropped"
    if unwritten := stats.tokens_in - stats.tokens_out - stats.tokens_dropped:
        yield f"{unwritten:,} still in open bins, which only --out-dir keeps"
    yield f"{stats.trained_share:.1%} trained"
    if lost := stats.trained_tokens_lost:
        yield f"{lost:,} trained tokens ({lost / (lost + stats.tokens_trained):.1%}) lost for their length"


def _cost_of_splits(stats: Stats) -> str:
    kept, by_turns = stats.tokens_in - stats.tokens_dropped, stats.records_split_by_turns
    cost = f"{stats.tokens_added:,} tokens added by splitting conversations"
    cost += f" ({kept / max(kept - stats.tokens_added, 1):.2f} times as many)"
    return cost + f"; {by_turns:,} by turns, to train each answer as it is served" * bool(by_turns)


def _source_table(stats: Stats) -> list[str]:
    rows = [["source", "records", "tokens", "share", "trained", "of all loss", "epochs", "dropped"]]
    for name, each in stats.by_source.items():
        counts = [f"{each.records_packed:,}", f"{each.tokens_out:,}"]
        shares = [f"{share:.1%}" for share in (each.share, each.trained_share, each.loss_share)]
        drops = ", ".join(f"{count:,} {reason}" for reason, count in each.records_dropped.items())
        rows.append(
            [
                printable(name),
                *counts,
                *shares,
                "" if each.epochs is None else f"{each.epochs:.2f}",
                printable(drops) or "0",
            ]
        )
    return table(rows)


def _fill_advice(settings: Settings) -> str:
    limits = {
        "--strategy top-off": settings.strategy != "top-off",
        "a higher --max-sequences": settings.max_sequences is not None,
        "a smaller --align": settings.align > 1,
        "a longer --max-wait": settings.max_wait is not None,
        "--shuffle N if the input is sorted by length": True,
        "more --open-bins": settings.open_bins > 0 and settings.strategy != "sequential",
    }
    return f"try {', '.join(advice for advice, applies in limits.items() if applies)}, or a larger --pack-size"
