"""Loads a tokenizer in a thread. That is a quarter of a short run, so it is begun before all else."""

from typing import TYPE_CHECKING

from stream.settings import Settings
from stream.threads import Job

if TYPE_CHECKING:
    from stream.tokenizer.tokenizer import Tokenizer


def load_tokenizer(settings: Settings) -> "Tokenizer | None":
    """The tokenizer of `settings`, if they name one. The engines are imported only then."""
    if settings.tokenizer is None:
        return None
    from stream.tokenizer.tokenizer import Tokenizer

    return Tokenizer(settings)


def begin_loading(settings: Settings) -> "Job[Tokenizer | None]":
    return Job("load", lambda: load_tokenizer(settings))
