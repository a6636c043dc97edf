"""What the stages of one run share, and the coroutine that owns them."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio

from stream.errors import ResumeError
from stream.model.layout import RowLayout
from stream.model.positions import InputPosition
from stream.model.stats import Stats
from stream.reading.mixing import MixReader
from stream.reading.reader import Reader
from stream.running.host import Host
from stream.running.idle_options import IdleOptions
from stream.running.packer import Packer
from stream.running.plan import Plan
from stream.running.progress import Progress
from stream.running.user_stages import checked
from stream.running.wiring import QUEUE_BYTES, Wiring
from stream.settings import Settings, Shape, StageName
from stream.stored.manifest import is_complete
from stream.stored.state import Buffers, Ledger, RunState, TokenizerFacts, as_begun, tokenizer_change
from stream.threads import Job
from stream.tokenizer.loading import begin_loading, load_tokenizer

if TYPE_CHECKING:
    from stream.tokenizer.tokenizer import Tokenizer


class Context:
    """What a stage has beside its items. In a chain made by hand, each stage has one of its own."""

    def __init__(self, settings: Settings, host: Host) -> None:
        self.settings = settings
        self.host = host
        self.wiring = Wiring(host)
        # The settings of each source, by its name. Plain inputs are one source, which has none.
        self.sources = {"": settings}

    @staticmethod
    def of(given: "Settings | Context") -> "Context":
        return given if isinstance(given, Context) else Context(as_begun(given, None), Host())

    def tokenizer(self) -> "Tokenizer | None":
        """Blocks while it loads."""
        return load_tokenizer(self.settings)

    def shapes(self) -> list[Shape | None]:
        """That of each source, as far as it is known before any record comes."""
        return [self.settings.given_shape]

    def then_users(self, name: StageName, items: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """The items of the stage `name`, through the user's stage that comes after it, if there is one."""
        stage = (self.settings.after or {}).get(name)
        return items if stage is None else self.wiring.users_stage(items, checked(stage, name))


class Run(Context):
    """One planned run. Only a `resumable` one has a `state()`, which costs a checksum of the input.

    `given` are the settings as the user gave them, and `buffers` those that the plan's earlier run left.
    `lookahead` bytes of input may wait to be packed.
    """

    def __init__(
        self,
        plan: Plan,
        given: Settings,
        host: Host,
        buffers: Buffers | None = None,
        *,
        resumable: bool = False,
        wants_sources: bool = False,
        lookahead: int = QUEUE_BYTES,
    ) -> None:
        super().__init__(plan.settings, host)
        self.plan = plan
        self.sources = {each.source.name: each.settings for each in plan.mix.sources} if plan.mix else self.sources
        self.resumable = resumable
        self.lookahead = lookahead
        saved = plan.saved
        self.idle_options = None if saved else IdleOptions(given, plan.source.mix if plan.mix else ())
        self.reader: Reader | MixReader | None = None
        # A finished run is read again only to see that its input is the same, and must keep its list of rejects.
        is_finished = plan.schedule.is_finished
        self.packer = Packer(
            replace(plan.settings, rejects=None, max_tokens=None, validation=None) if is_finished else plan.settings,
            copy.deepcopy(saved.stats) if saved and not is_finished else Stats(),
            plan.schedule.starts if resumable else None,
            saved.layout if saved and not is_finished else None,
            None if is_finished else buffers,
            sources=wants_sources or plan.settings.sources or "pack" in (plan.settings.after or {}),
            mix=None if is_finished else plan.mix,
        )
        # A folder's first commit holds no record, so that an input which then fails can still be withdrawn.
        self._start = self.packer.snapshot() if resumable and (saved is None or is_complete(saved)) else None
        self._facts: TokenizerFacts | None = None
        loading = host.tokenizer or begin_loading(plan.settings)
        self._loading = Job("load", lambda: self._checked(loading.result()))
        host.jobs += loading, self._loading

    @property
    def stats(self) -> Stats:
        return self.packer.account.stats

    def tokenizer(self) -> "Tokenizer | None":
        return self._loading.result()

    def shapes(self) -> list[Shape | None]:
        return [each.shape for each in self.plan.mix.sources] if self.plan.mix else [self.plan.shape]

    def _checked(self, tokenizer: "Tokenizer | None") -> "Tokenizer | None":
        saved, inheritance = self.plan.saved, self.plan.inheritance
        if tokenizer is None:
            self._facts = inheritance.tokenizer(saved)
        elif self.resumable or inheritance.claims:
            self._facts = _facts(tokenizer, self.settings)
            inheritance.require_tokenizer(self._facts, tokenizer.vocabulary.size)
        if saved and (change := tokenizer_change(saved.tokenizer, self._facts, engine=not is_complete(saved))):
            raise ResumeError(change)
        return tokenizer

    def report(self) -> None:
        if (reader := self.reader) is not None:
            self.host.watch(Progress(self.stats, reader.bytes_read, reader.bytes_skipped, reader.bytes_total))

    def delivered(self, bins: int) -> None:
        self.packer.delivered(bins)

    def ledger(self) -> Ledger:
        return self._ledger(*self.packer.standing(), [])

    def moved(self) -> dict[int, InputPosition]:
        return self.packer.positions()

    def state(self) -> RunState:
        """A snapshot to resume from, once the packer has begun."""
        return self._state(*self.packer.snapshot())[0]

    def take_start(self) -> tuple[RunState, list[int]]:
        assert self._start
        start, self._start = self._start, None
        return self._state(*start)

    def take_changes(self) -> tuple[RunState, list[int]]:
        return self._state(*self.packer.snapshot(forget=True))

    def _state(
        self, layout: RowLayout, stats: Stats, positions: dict[int, InputPosition], buffers: Buffers
    ) -> tuple[RunState, list[int]]:
        indices = sorted(positions)
        ledger = self._ledger(layout, stats, [positions[index] for index in indices])
        return RunState(ledger=ledger, buffers=buffers), indices

    def _ledger(self, layout: RowLayout, stats: Stats, inputs: list[InputPosition]) -> Ledger:
        schedule = self.plan.schedule
        return Ledger(
            settings=self.settings.pinned(),
            tokenizer=self._facts,
            layout=layout,
            stats=stats,
            plan=schedule.division,
            followed=schedule.growing,
            inputs=inputs,
            appends=schedule.appends,
            mix=self.plan.mix.pinned if self.plan.mix else [],
        )

    def drive(self, consume: Callable[[], Awaitable[None]]) -> None:
        """Run `consume`, which iterates over the run's stages, on an event loop of its own in this thread."""

        async def own() -> BaseException | None:
            async with anyio.create_task_group() as group:
                self.wiring = Wiring(self.host, group)
                try:
                    await consume()
                except BaseException as error:  # Raised as itself below, and not within a group.
                    return error
                finally:
                    group.cancel_scope.cancel()
            return None

        if (error := anyio.run(own)) is not None:
            raise error


def _facts(tokenizer: "Tokenizer", settings: Settings) -> TokenizerFacts:
    from stream.tokenizer.template_files import template_fingerprint

    engine = f"{tokenizer.engine.name} {tokenizer.engine.version()}"
    name = tokenizer.files.name.encode(errors="backslashreplace").decode()
    return TokenizerFacts(name, tokenizer.fingerprint(), template_fingerprint(tokenizer, settings), engine)
