"""What tells one loaded tokenizer from another."""

from typing import TYPE_CHECKING, NamedTuple

from stream.settings import Settings
from stream.stored.state import TokenizerFacts

if TYPE_CHECKING:
    from stream.tokenizer.tokenizer import Tokenizer


class Identity(NamedTuple):
    facts: TokenizerFacts
    vocab_size: int


def identity_of(tokenizer: "Tokenizer | None", settings: Settings) -> Identity | None:
    if tokenizer is None:
        return None
    from stream.tokenizer.template_files import template_fingerprint

    engine = f"{tokenizer.engine.name} {tokenizer.engine.version()}"
    name = tokenizer.files.name.encode(errors="backslashreplace").decode()
    facts = TokenizerFacts(name, tokenizer.fingerprint(), template_fingerprint(tokenizer, settings), engine)
    return Identity(facts, tokenizer.vocabulary.size)
