"""Chooses an engine from the definition and what is installed, and loads it."""

import ctypes
import importlib.util
import logging
import os
from contextlib import suppress

from stream.errors import SettingsError
from stream.threads import Job, allowed_cores, forked_engines
from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.libraries import Engine, IdFacts, TokenizersEngine, installed_version
from stream.tokenizer.engines.probe import probed_fastokens

log = logging.getLogger("stream")

# Llama 3 has 280,000. With the 446,000 of gpt-oss, fastokens takes seconds longer to load than tokenizers 1.x.
_MOST_MERGES = 300_000


def load_engine(definition: Definition, choice: str) -> tuple[Engine, IdFacts]:
    """The engine to encode with: `fastokens` only if it has passed the probe."""
    if choice == "auto" and not _suits_fastokens(definition):
        choice = "tokenizers"
    if "fastokens" in forked_engines and choice != "tokenizers":
        problem = "fastokens was loaded before this process was forked, and could hang; the 'spawn' method avoids it"
        if choice == "fastokens":
            raise SettingsError(problem)
        log.warning("using the slower tokenizers engine: %s", problem)
        choice = "tokenizers"
    if choice != "tokenizers":
        try:
            return probed_fastokens(definition)
        except Exception as error:
            if choice == "fastokens":
                problem = f"--engine fastokens cannot run this tokenizer ({error}); use --engine auto"
                raise SettingsError(problem) from error
            log.debug("not using fastokens: %s", error)
    text = definition.to_json()
    loading = Job("load", lambda: TokenizersEngine(text))
    try:
        with suppress(Exception):  # What the engine says of a broken definition is clearer.
            definition.largest_model_id  # noqa: B018 (free while the engine loads)
    finally:
        loading.join()
    return loading.result(), IdFacts(*loading.result().own_tokens(), definition.largest_model_id)


def return_free_memory() -> None:
    """Loading frees more than an engine keeps, and glibc would hold that for a thread that has ended."""
    with suppress(OSError, AttributeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


def spare_a_core(definition: Definition) -> None:
    """With GPT-2's regex fastokens costs what the other stages do, and gains from leaving them one of two cores.

    The setting holds for the whole process, so it is only for the command.
    """
    if allowed_cores() == 2 and definition.pre_tokenizers() == ["ByteLevel"]:
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")


def _suits_fastokens(definition: Definition) -> bool:
    if "merges" not in definition.model or importlib.util.find_spec("fastokens") is None:
        return False
    if installed_version("tokenizers").startswith("0."):
        return True
    # fastokens beats 1.x only on its own fast path: at most one regex, then bytes.
    is_fast = definition.pre_tokenizers() in (["ByteLevel"], ["Split", "ByteLevel"])
    return is_fast and not definition.has_more_merges_than(_MOST_MERGES)
