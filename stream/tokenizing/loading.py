"""Loads a tokenizer. That is a quarter of a short run, so the command begins it before all else."""

import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from stream.settings import Settings

if TYPE_CHECKING:
    from stream.tokenizing.tokenizer import Tokenizer


def load_tokenizer(settings: Settings, *, owns_process: bool = False) -> "Tokenizer | None":
    """The tokenizer of `settings`, if they name one. The engines are imported only then."""
    if settings.tokenizer is None:
        return None
    from stream.tokenizing.tokenizer import Tokenizer

    return Tokenizer(settings, owns_process=owns_process)


def begin_loading(settings: Settings) -> "Future[Tokenizer | None]":
    loading: Future[Tokenizer | None] = Future()

    def load() -> None:
        try:
            loading.set_result(load_tokenizer(settings, owns_process=True))
        except BaseException as error:
            loading.set_exception(error)

    threading.Thread(target=load, name="streampack-load", daemon=True).start()
    return loading
