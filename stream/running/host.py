"""What the program that starts a run gives it, beside the options."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stream.running.progress import LogProgress, Progress
from stream.settings import PathLike, Settings
from stream.threads import Call, Job, Signal, stopped_by
from stream.tokenizer.loading import load_tokenizer

if TYPE_CHECKING:
    from stream.tokenizer.tokenizer import Tokenizer

Result = TypeVar("Result")
# For a thread to run in order. None ends it.
Calls = SimpleQueue[Call[Any] | None]


@dataclass
class Host:
    # Any thread, or a signal's handler, may set it.
    stop: Signal = field(default_factory=Signal)
    # Called from the run's own threads, after each batch.
    watch: Callable[[Progress], None] = field(default_factory=LogProgress)
    # Files that the host itself will write, which must not be inputs.
    protected_paths: tuple[PathLike, ...] = ()
    # The run's tokenizer, if the host has already begun to load it.
    tokenizer: "Job[Tokenizer | None] | None" = None
    # The run is one of several shards, whose driver sees the counts of all.
    has_driver: bool = False
    # The cores that are this shard's own, where the host has shared them out.
    cores: int | None = None
    # The date for chat templates where nothing else gives one, so that shards begun around midnight agree.
    date: str | None = None
    # The host's event loop, if it has one. A user's async source and stages run there.
    loop_token: Any = None
    # Is given each cursor of a queue that has been committed to the folder.
    on_commit: Callable[[Any], object] | None = None
    # By the name of a stage, a thread that outlasts the run and does its work. An engine's cache belongs to a thread.
    lent_threads: dict[str, Calls] = field(default_factory=dict)
    # The threads that the run has started. They may outlast its result by a batch.
    jobs: list[Job[Any]] = field(default_factory=list)
    # The tokenizers that the run has loaded for itself, which are released once its threads have ended.
    loaded: "list[Tokenizer]" = field(default_factory=list)

    def load_tokenizer(self, settings: Settings) -> "Tokenizer | None":
        if tokenizer := load_tokenizer(settings):
            self.loaded.append(tokenizer)
        return tokenizer

    def reports(self, settings: Settings) -> list[str]:
        """The files that a run writes beside its output, and that may lie in its folder."""
        return [os.fspath(path) for path in (settings.rejects, *self.protected_paths) if path is not None]

    def start(self, name: str, work: Callable[[], Result]) -> Job[Result]:
        with stopped_by(lambda: self.stop.is_set):
            self.jobs.append(job := Job(name, work, self.stop.set))
        return job

    def start_thread(self, name: str) -> Calls:
        def serve() -> None:
            while call := calls.get():
                call.run()
                del call

        calls = Calls()
        self.jobs.append(Job(name, serve, holds_exit=False))
        return calls

    def join(self) -> None:
        """Wait for the run's threads, including those that the first one starts meanwhile."""
        for job in self.jobs:
            job.join()
        while self.loaded:
            self.loaded.pop().release()

    async def ended(self) -> None:
        for job in self.jobs:
            await job.joined()
        self.join()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop_and_wait()

    async def stop_and_wait(self) -> None:
        import anyio

        self.stop.set()
        with anyio.CancelScope(shield=True):
            await self.ended()
