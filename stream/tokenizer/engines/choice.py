"""Chooses an engine from the definition and what is installed, and loads it."""

import ctypes
import importlib.util
import logging
from contextlib import suppress

from stream.errors import SettingsError
from stream.threads import Job, forked_engines
from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.builtin.engine import suits_builtin
from stream.tokenizer.engines.interface import Engine, installed_version
from stream.tokenizer.engines.probe import IdFacts, probed_builtin, probed_fastokens
from stream.tokenizer.engines.reference import TokenizersEngine

log = logging.getLogger("stream")

# Llama 3 has 280,000. With the 446,000 of gpt-oss, fastokens takes seconds longer to load than tokenizers 1.x.
_MOST_MERGES = 300_000
# fastokens beats 1.x only on its own fast path: at most one regex, then bytes.
_FAST_PATHS = (["ByteLevel"], ["Split", "ByteLevel"])


def load_engine(definition: Definition, choice: str) -> tuple[Engine, IdFacts]:
    """The engine to encode with: another than `tokenizers` only if it has passed the probe."""
    for name, (suits, probed) in _FASTER.items():
        if choice != name and not (choice == "auto" and suits(definition)):
            continue
        if name in forked_engines:
            problem = f"{name} was loaded before this process was forked, and could hang; the 'spawn' method avoids it"
            if choice == name:
                raise SettingsError(problem)
            log.warning("using the slower tokenizers engine: %s", problem)
            continue
        try:
            return probed(definition)
        except Exception as error:
            if choice == name and isinstance(error, ModuleNotFoundError):
                step = "reinstall streampack where there is a C compiler" if name == "builtin" else f"install {name}"
                problem = f"the {name} engine is not installed; to use it, or to resume a run that did, {step}"
                raise SettingsError(problem) from error
            if choice == name:
                problem = f"--engine {name} cannot run this tokenizer ({error}); use --engine auto"
                raise SettingsError(problem) from error
            log.debug("not using %s: %s", name, error)
    return _load_tokenizers(definition)


def _load_tokenizers(definition: Definition) -> tuple[Engine, IdFacts]:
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


def _suits_fastokens(definition: Definition) -> bool:
    if "merges" not in definition.model or importlib.util.find_spec("fastokens") is None:
        return False
    if installed_version("tokenizers").startswith("0."):
        return True
    return definition.pre_tokenizers() in _FAST_PATHS and not definition.has_more_merges_than(_MOST_MERGES)


# In the order in which they are tried.
_FASTER = {"builtin": (suits_builtin, probed_builtin), "fastokens": (_suits_fastokens, probed_fastokens)}
