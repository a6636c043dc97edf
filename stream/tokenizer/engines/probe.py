"""Tries `fastokens` against `tokenizers`, once for each definition and pair of versions."""

import hashlib
import os
from functools import partial

import msgspec

from stream.threads import Job
from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.libraries import FastokensEngine, IdFacts, TokenizersEngine, installed_version
from stream.tokenizer.engines.verdicts import Verdict, VerdictFile

# Raise it when `_verdict` checks more, or when its facts are worked out in another way.
_REVISION = 1
_PROBES = [
    "",
    " ",
    "Hello, World! It's 2031; they'LL pay $1,234,567.890 (or 3½).",
    "  two leading, three   inner and two trailing  ",
    "def f(x):\r\n\treturn x ** 2  # tabs\n\n\n    y = [0]*10\n \n",
    "caf\u00e9 cafe\u0301 \u212b \ufb01 \uff21\uff22 \u0130stanbul ΟΔΟΣ Straße",
    "日本語のテキスト、한국어, русский, العربية, हिन्दी, ไทย",
    "👩\u200d👩\u200d👧 🇩🇪 \U0001d518 \ufffd \ufeff \u00a0\u2003\u3000 \u2581x \x00\x1b\x1c\x7f\x85",
    "a" * 300 + " " * 70 + "=" * 130 + "9" * 40,
]


def probed_fastokens(definition: Definition) -> tuple[FastokensEngine, IdFacts]:
    """Raises unless fastokens gives the ids of tokenizers, which is loaded only if no earlier run has found out."""
    has_new_digits = installed_version("tokenizers").startswith(("0.22.2", "0.23", "1."))
    adapted, texts = definition.for_fastokens(has_new_digits=has_new_digits), _texts(definition)
    file = VerdictFile(_key([definition, adapted], texts))
    if isinstance(verdict := file.read(), str):
        raise ValueError(verdict)
    loading = Job("load", lambda: FastokensEngine(adapted))
    try:
        verdict = verdict or file.read_or_reach(partial(_verdict, definition, loading, texts))
    finally:
        loading.join()
    if isinstance(verdict, str):
        raise ValueError(verdict)
    return loading.result(), verdict


def _texts(definition: Definition) -> list[str]:
    """Awkward text, and text around each kind of added token."""
    kinds = {
        (token.special, token.single_word, token.lstrip, token.rstrip, token.normalized, token.content.isascii()): token
        for token in definition.added_tokens()
    }
    contexts = ["{0}", "a{0}b", "a {0} b", "A\n {0}{0}\n\tb", "{1} {0}."]
    return _PROBES + [
        form.format(token.content, token.content.upper()) for token in kinds.values() for form in contexts
    ]


def _key(definitions: list[Definition], texts: list[str]) -> str:
    # Machines of several kinds may share a home folder.
    libraries = installed_version("tokenizers"), installed_version("fastokens"), os.uname().sysname, os.uname().machine
    digests = [definition.digest() for definition in definitions]
    return hashlib.sha256(msgspec.json.encode((_REVISION, libraries, digests, texts))).hexdigest()


def _verdict(definition: Definition, loading: Job[FastokensEngine], texts: list[str]) -> Verdict:
    """What may go better next time, such as a lack of memory, is raised and so is not remembered."""
    reference = TokenizersEngine(definition.to_json())
    for token in definition.added_tokens():
        # fastokens keeps a stored id, where tokenizers numbers added tokens anew.
        if reference.token_id(token.content) != token.id:
            return f"tokenizers gives {token.content!r} another id than the stored one"
    expected = {parse_special: reference.encode(texts, parse_special) for parse_special in (False, True)}
    own_tokens = reference.own_tokens()
    del reference  # fastokens is slower to load, and has yet to need the most memory.
    facts = IdFacts(*own_tokens, definition.largest_model_id)
    try:
        for parse_special, right_ids in expected.items():
            for text, ids, right in zip(texts, loading.result().encode(texts, parse_special), right_ids, strict=True):
                if ids != right:
                    return f"its ids for {text!r} differ from those of tokenizers"
    except ValueError as error:  # That is how fastokens refuses a definition.
        return str(error)
    return facts
