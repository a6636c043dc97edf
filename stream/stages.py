"""The stages as async generators over batches, to be chained by hand with your own in between.

    settings = stream.Settings(tokenizer="bytes", pack_size=2048)
    records = stages.parse(stages.read("data.jsonl.zst", settings), settings)
    sequences = stages.fit(stages.tokenize(stages.normalize(records, settings), settings), settings)
    async for bins in stages.pack(sequences, settings): ...

Each does its work in a worker thread, holds no cancel scope across a yield, and closes the stage before it.
They take turns; `stream.pack` runs the same steps side by side.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, closing, nullcontext
from dataclasses import replace
from datetime import date
from typing import Any

import anyio
import anyio.lowlevel
from anyio.to_thread import run_sync

from stream.batches import Batch
from stream.errors import SettingsError
from stream.outputs import open_output, with_format
from stream.packing.bins import Bins
from stream.packing.fitting import Fitter
from stream.packing.layout import Layout
from stream.packing.packer import Packer
from stream.parsing.normalizer import Normalizer
from stream.parsing.parser import Parser
from stream.reading.reader import Reader
from stream.records import Sequence
from stream.settings import PathLike, Settings
from stream.stats import Stats
from stream.tokenizing.encoder import Encoder
from stream.tokenizing.loading import load_tokenizer

__all__ = ["fit", "normalize", "pack", "parse", "read", "tokenize", "write"]

_Batches = AsyncIterable[Batch[Any]]
_Stage = AsyncGenerator[Batch[Any], None]


async def read(source: Any, settings: Settings) -> _Stage:
    """Batches of raw JSON records. While the source is idle they are empty."""
    token = anyio.lowlevel.current_token()
    reader = await run_sync(lambda: Reader(source, settings, checksums=False, loop_token=token))
    reader.protect(settings.rejects)
    batches: Generator[Any, None, None] = reader.batches()
    try:
        while (batch := await run_sync(next, batches, False)) is not False:
            yield replace(batch, progress=None) if isinstance(batch, Batch) else Batch("")
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(_close_when_idle, batches)


def _close_when_idle(generator: Generator[Any, None, None]) -> None:
    """asyncio's own cancellation does not wait for a worker thread, which may be in the generator for one more tick."""
    while generator.gi_running:  # type: ignore[attr-defined]
        time.sleep(0.001)
    generator.close()


def parse(batches: _Batches, settings: Settings) -> _Stage:
    """Records become `str`, `Completion`, `Chat` or `Tokens`, by their shape."""
    return _through(batches, lambda: Parser(settings))


def normalize(batches: _Batches, settings: Settings) -> _Stage:
    """Applies `settings.normalize` to each record's text."""
    protects = settings.parse_special and settings.normalize
    return _through(batches, lambda: Normalizer.beside(load_tokenizer(settings) if protects else None, settings))


def tokenize(batches: _Batches, settings: Settings) -> _Stage:
    """Records become `Sequence`s."""
    dated = replace(settings, template_date=settings.template_date or date.today())
    return _through(batches, lambda: Encoder(dated, load_tokenizer(settings)))


def fit(batches: _Batches, settings: Settings) -> _Stage:
    """Sequences longer than a bin are split, truncated or dropped."""
    return _through(batches, lambda: Fitter(settings))


async def pack(
    batches: AsyncIterable[Batch[Sequence]], settings: Settings, stats: Stats | None = None
) -> AsyncGenerator[Bins, None]:
    """Complete bins, several at a time; iterate over each `Bins` for single ones. The account goes into `stats`."""
    packer = Packer(settings, [])
    packer.stats = stats or packer.stats

    def step(batch: Batch[Sequence] | None) -> Iterator[Bins]:
        if batch is None:
            packer.finish()
        else:
            packer.feed(batch)
            packer.flush_if_overdue()
        yield from packer.drain(sources=True)

    with closing(packer):
        async with _closing(batches):
            async for batch in batches:
                results = step(batch)
                while (bins := await run_sync(next, results, None)) is not None:
                    yield bins
        results = step(None)
        while (bins := await run_sync(next, results, None)) is not None:
            yield bins


async def write(runs: AsyncIterable[Bins], output: PathLike | None, settings: Settings) -> AsyncGenerator[Bins, None]:
    """Writes bins to a file, or to stdout for None, and passes them on. The file appears once they run out."""
    resolved = with_format(settings, output)
    if Layout.of(resolved).shift != Layout.of(settings).shift:
        raise SettingsError(f"this format counts slots differently, so give every stage format={resolved.format!r}")
    with closing(open_output(output, resolved)) as sink:
        async with _closing(runs):
            async for bins in runs:
                await run_sync(sink.write, bins)
                yield bins
        await run_sync(sink.commit)


def _closing(upstream: Any) -> AbstractAsyncContextManager[Any]:
    return aclosing(upstream) if hasattr(upstream, "aclose") else nullcontext()


async def _through(batches: _Batches, build: Callable[[], Callable[[Batch[Any]], Iterator[Batch[Any]]]]) -> _Stage:
    async with _closing(batches):
        step = await run_sync(build)
        async for batch in batches:
            results = step(batch)
            while (result := await run_sync(next, results, None) if batch.records else next(results, None)) is not None:
                yield result
