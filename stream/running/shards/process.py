"""What runs in a process that packs shards for a driver on the same machine."""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from stream.running.children import become_child, dumps, note_traceback
from stream.running.shards.task import News, ShardPacker


def main() -> None:
    """The driver kills it when there is no more to do."""
    descriptor, parent, lifeline, speaks_of_flags = map(int, sys.argv[1:])
    become_child(parent, lifeline, bool(speaks_of_flags))
    os.set_inheritable(descriptor, False)  # Or a worker of its own would hide its death.
    driver = Connection(descriptor)

    def post(news: News) -> bool:
        """All that can come in the middle of a shard is the word to stop."""
        driver.send_bytes(dumps(news))
        return driver.poll()

    with suppress(EOFError, OSError):  # The driver has died.
        packer = ShardPacker(*driver.recv())
        while (shard := driver.recv()) is not None:
            try:
                outcome = packer.pack_and_report(shard, post)
            except BaseException as error:
                note_traceback(outcome := error)
            post(News(shard, outcome=outcome))
    os._exit(0)
