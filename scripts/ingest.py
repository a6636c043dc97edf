"""A long-running ingestion job in miniature: a live producer, a custom stage, and a restart.

    python scripts/ingest.py [FOLDER]

The producer appends to FOLDER/feed. The job follows it, is cancelled halfway, and resumes with nothing lost.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import anyio

import stream

RECORDS = 600


async def produce(feed: Path, halfway: anyio.Event) -> None:
    """Append records to files that roll over, as a crawler or a log shipper would."""
    for number in range(RECORDS):
        text = "spam" if number % 10 == 0 else f"Record {number}. " + "Some words. " * (number % 13)
        async with await anyio.open_file(feed / f"feed-{number // 200}.jsonl", "a") as file:
            await file.write(json.dumps({"text": text}) + "\n")
        if number == RECORDS // 2:
            halfway.set()
        await anyio.sleep(0.005)


def without_spam(batch: stream.Batch[str]) -> stream.Batch[str]:
    """The custom stage. What it drops is counted under its reason."""
    return batch.filter(lambda text: text != "spam", reason="spam")


async def ingest(feed: Path, packed: Path, follow: bool) -> stream.Stats:
    return await stream.pack_to_folder(
        feed, packed, tokenizer="bytes", pack_size=512, part_bins=16, transform=without_spam, follow=follow, max_wait=1
    )


async def main(folder: Path) -> None:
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
    stats = await ingest(feed, packed, follow=False)
    sequences = sum(len(each.seq_lengths) for each in stream.BinReader(packed))
    print(f"{stats.records_read} read, {stats.records_dropped} dropped, {sequences} sequences in {stats.bins} bins")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
