"""The tokenizer of a run, and the check that its workers, its packed inputs and its earlier runs all had the same."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from stream.errors import DataError, ResumeError
from stream.running.host import Host
from stream.settings import Settings
from stream.stored.manifest import is_complete
from stream.stored.state import TokenizerFacts, tokenizer_change
from stream.threads import Job
from stream.tokenizer.model_files import ModelFiles, find_model_files
from stream.tokenizer.template_files import read_templates, template_fingerprint

if TYPE_CHECKING:
    from stream.planning.plan import Plan
    from stream.tokenizer.tokenizer import Tokenizer


class Identity(NamedTuple):
    """What tells one loaded tokenizer from another."""

    facts: TokenizerFacts
    vocab_size: int


def identity_of(tokenizer: "Tokenizer | None", settings: Settings) -> Identity | None:
    if tokenizer is None:
        return None
    engine = f"{tokenizer.engine.name} {tokenizer.engine.version()}"
    name = tokenizer.files.name.encode(errors="backslashreplace").decode()
    facts = TokenizerFacts(name, tokenizer.fingerprint(), template_fingerprint(tokenizer, settings), engine)
    return Identity(facts, tokenizer.vocabulary.size)


def files_for_others(settings: Settings, sources: list[Settings]) -> ModelFiles | None:
    """The tokenizer's files with every source's template, so that no other process has to find them."""
    if settings.tokenizer is None:
        return None
    files = find_model_files(settings.tokenizer)
    for each in (settings, *sources):
        read_templates(files, each)
    return files


class RunTokenizer:
    """Its `facts` are worked out only for a run that is `recorded`, or that has packed inputs to hold against them."""

    def __init__(self, plan: "Plan", host: Host, *, is_recorded: bool) -> None:
        self._plan = plan
        self._host = host
        self._needs_facts = is_recorded or bool(plan.inheritance.claims)
        self._loading: Job[Tokenizer | None] | None = None
        self._identity: Identity | None = None
        self.facts: TokenizerFacts | None = None

    def begin_loading(self) -> "Job[Tokenizer | None]":
        if self._loading is None:
            self._loading = Job("load", self._load)
            self._host.jobs.append(self._loading)
        return self._loading

    def get(self) -> "Tokenizer | None":
        """Blocks while it loads."""
        return self.begin_loading().result()

    def _load(self) -> "Tokenizer | None":
        settings, begun = self._plan.settings, self._host.tokenizer
        tokenizer = begun.result() if begun else None
        # The host may have begun before the plan had filled in the settings.
        if not (tokenizer and tokenizer.serves(settings)):
            tokenizer = self._host.load_tokenizer(settings)
        if self._needs_facts:
            self.accept(identity_of(tokenizer, settings))
        return tokenizer

    def for_workers(self) -> tuple[ModelFiles | None, Any]:
        """Its files, and the name of the engine."""
        settings = self._plan.settings
        tokenizer = self.get() if self._loading else None
        given = replace(settings, tokenizer=tokenizer.files) if tokenizer else settings
        files = files_for_others(given, [source.settings for source in self._plan.sources])
        if tokenizer is None:
            return files, settings.engine
        self.accept(identity_of(tokenizer, settings))
        return files, tokenizer.engine.name

    def accept(self, identity: Identity | None) -> None:
        """Raise unless the tokenizer that this process or a worker has loaded is the one that the run needs."""
        if self._identity is not None:
            if identity and (change := tokenizer_change(self._identity.facts, identity.facts, engine=True)):
                raise DataError(f"while workers were starting, {change}")
            return
        saved, inheritance = self._plan.saved, self._plan.inheritance
        if identity:
            inheritance.require_tokenizer(*identity)
        facts = identity.facts if identity else inheritance.tokenizer(saved)
        if saved and (change := tokenizer_change(saved.tokenizer, facts, engine=not is_complete(saved))):
            raise ResumeError(change)
        self._identity, self.facts = identity, facts
