"""What runs in a process that packs shards for a driver on the same machine."""

import sys
from multiprocessing.connection import Connection

from stream.running.children import dumps, note_traceback
from stream.running.shards.task import News, ShardPacker


def main(driver: Connection) -> None:
    """It is sent the job, and then each shard's number in turn. All that can come during a shard is None, to stop."""

    def post(news: News) -> bool:
        driver.send_bytes(dumps(news))
        return driver.poll()

    sys.stdout = sys.stderr  # As in the command, whose descriptor 1 may be the list of rejects.
    packer = ShardPacker(*driver.recv())
    while (shard := driver.recv()) is not None:
        try:
            outcome = packer.pack_and_report(shard, post)
        except BaseException as error:
            note_traceback(outcome := error)
        post(News(shard, outcome=outcome))
