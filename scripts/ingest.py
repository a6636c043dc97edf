"""Long-running ingestion in miniature: a live producer, a custom stage, and a restart.

    python scripts/ingest.py [FOLDER]

The producer appends to FOLDER/feed. The job follows it, is cancelled halfway, and resumes with nothing lost.
Then the same for a queue, which forgets each message that the job acknowledges.
"""

import json
import logging
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import anyio

import stream

RECORDS = 600


def record(number: int) -> str:
    text = "spam" if number % 10 == 0 else f"Record {number}. " + "Some words. " * (number % 13)
    return json.dumps({"text": text})


async def produce(feed: Path, halfway: anyio.Event) -> None:
    """Append records to files that roll over, as a crawler or a log shipper would."""
    for number in range(RECORDS):
        async with await anyio.open_file(feed / f"feed-{number // 200}.jsonl", "a") as file:
            await file.write(record(number) + "\n")
        if number == RECORDS // 2:
            halfway.set()
        await anyio.sleep(0.005)


def without_spam(batch: stream.Batch[str]) -> stream.Batch[str]:
    """The custom stage. What it drops is counted under its reason."""
    return batch.filter(lambda text: text != "spam", reason="spam")


SETTINGS = stream.Settings(
    tokenizer="bytes", pack_size=512, open_bins=8, part_bins=16, transform=without_spam, max_wait=1
)


async def ingest(feed: Path, packed: Path, follow: bool) -> stream.Stats:
    return await stream.pack_to_folder(feed, packed, SETTINGS, follow=follow)


async def from_files(folder: Path) -> None:
    feed, packed, halfway = folder / "feed", folder / "packed", anyio.Event()
    feed.mkdir(parents=True)
    async with anyio.create_task_group() as producer:
        producer.start_soon(produce, feed, halfway)
        async with anyio.create_task_group() as job:
            job.start_soon(ingest, feed, packed, True)
            await halfway.wait()
            job.cancel_scope.cancel()  # Cancelling checkpoints. After a kill, the last part's checkpoint serves.
        print("Stopped halfway, while the producer goes on. Restarting.")
        with anyio.move_on_after(1):
            await ingest(feed, packed, follow=True)
    # Once the feed has ended, a run without `follow` takes what is left and finishes the folder.
    report("files", await ingest(feed, packed, follow=False), packed)


async def from_queue(packed: Path) -> None:
    queue, halfway = {offset: record(offset) for offset in range(RECORDS)}, anyio.Event()

    async def messages(cursor: int | None) -> AsyncIterator[tuple[int, str]]:
        """All after the last committed cursor. With Redis this is XREAD, and with Kafka a seek."""
        for offset in range(0 if cursor is None else cursor + 1, RECORDS):
            yield offset, queue[offset]
            await anyio.sleep(0.002)

    async def acknowledge(cursor: int) -> None:
        """All up to `cursor` is safe in the folder. With Redis this is XTRIM, and with Kafka a commit."""
        for offset in [offset for offset in queue if offset <= cursor]:
            del queue[offset]
        if cursor >= RECORDS // 2:
            halfway.set()

    async def consume() -> stream.Stats:
        return await stream.pack_to_folder(messages, packed, SETTINGS, on_commit=acknowledge)

    async with anyio.create_task_group() as job:
        job.start_soon(consume)
        await halfway.wait()
        job.cancel_scope.cancel()
    print(f"Stopped with {len(queue)} messages left in the queue. Restarting.")
    report("queue", await consume(), packed)


def report(source: str, stats: stream.Stats, packed: Path) -> None:
    sequences = sum(len(each.seq_lengths) for each in stream.BinReader(packed))
    print(f"{source}: {stats.records_read} read, {stats.records_dropped} dropped, {sequences} sequences")


async def main(folder: Path) -> None:
    await from_files(folder)
    await from_queue(folder / "packed-queue")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
