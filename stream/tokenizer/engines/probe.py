"""Tries an engine against `tokenizers`, once for each definition and pair of versions."""

from array import array
from collections.abc import Callable
from functools import partial

import msgspec

from stream.threads import Job
from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.builtin.engine import REVISION, BuiltinEngine
from stream.tokenizer.engines.fastokens import FastokensEngine, for_fastokens
from stream.tokenizer.engines.interface import NO_ENDS, Ends, Engine, installed_version
from stream.tokenizer.engines.kept import Kept
from stream.tokenizer.engines.reference import TokenizersEngine
from stream.tokenizer.model_files import byte_alphabet

# Raise it when `_verdict` checks more, or when its facts are worked out in another way.
_REVISION = 4
# Whether special tokens are parsed, and the ends.
_MODES = [(False, NO_ENDS), (True, NO_ENDS), (False, Ends(array("i", [2, 0]).tobytes(), array("i", [1]).tobytes()))]
_PROBES = [
    "",
    " ",
    "Hello, World! It's 2031; they'LL pay $1,234,567.890 (or 3½).",
    "  two leading, three   inner and two trailing  ",
    "def f(x):\r\n\treturn x ** 2  # tabs\n\n\n    y = [0]*10\n \n",
    "caf\u00e9 cafe\u0301 \u212b \ufb01 \uff21\uff22 \u0130stanbul ΟΔΟΣ Straße",
    "日本語のテキスト、한국어, русский, العربية, हिन्दी, ไทย",
    "👩\u200d👩\u200d👧 🇩🇪 \U0001d518 \ufffd \ufeff \u00a0\u2003\u3000 \u2581x \x00\x1b\x1c\x7f\x85",
    "x'ſt HTTPServer's McDonald'S 中Ab中A a\u0301\u0301B //\n/ 1 22 4444",
    "a" * 300 + " " * 70 + "=" * 130 + "9" * 40,
]


class IdFacts(msgspec.Struct, frozen=True):
    """The ids that a tokenizer puts before and after any text, and the largest of its model."""

    prefix: list[int]
    suffix: list[int]
    largest_model_id: int


# What tokenizers says of a definition on which an engine passed, or why that failed.
Verdict = IdFacts | str


def probed_fastokens(definition: Definition) -> tuple[Engine, IdFacts]:
    adapted = for_fastokens(definition)
    return _probed(partial(FastokensEngine, adapted), installed_version("fastokens"), definition, adapted)


def probed_builtin(definition: Definition) -> tuple[Engine, IdFacts]:
    return _probed(partial(BuiltinEngine, definition), f"builtin {REVISION}", definition, definition)


def _probed(
    load: Callable[[], Engine], version: str, definition: Definition, adapted: Definition
) -> tuple[Engine, IdFacts]:
    """Raises unless the engine gives the ids of tokenizers, which is loaded only if no earlier run has found out."""
    texts = _texts(definition)
    key = _REVISION, installed_version("tokenizers"), version, definition.digest, adapted.parts, texts
    file = Kept[Verdict]("probes", key, Verdict)
    if isinstance(verdict := file.read(), str):
        raise ValueError(verdict)
    loading = Job("load", load)
    try:
        verdict = verdict or file.read_or_make(partial(_verdict, definition, loading, texts))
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


def _misspelled(definition: Definition) -> list[str]:
    """Tokens with characters that stand for no byte. 1.x takes those for themselves, and 0.23 never meets them."""
    if not (definition.model_option("byte_level") or "ByteLevel" in definition.pre_tokenizers()):
        return []
    spelling = {char: bytes([byte]) for byte, char in enumerate(byte_alphabet())}
    known = set(spelling)
    names = (name for name in definition.model_ids() if not known.issuperset(name))
    return [b"".join(spelling.get(char) or char.encode() for char in name).decode(errors="ignore") for name in names]


def _verdict(definition: Definition, loading: Job[Engine], texts: list[str]) -> Verdict:
    """What may go better next time, such as a lack of memory, is raised and so is not remembered."""
    reference = TokenizersEngine(definition.to_json())
    for token in definition.added_tokens():
        # The other engines keep a stored id, where tokenizers numbers added tokens anew.
        if reference.token_id(token.content) != token.id:
            return f"tokenizers gives {token.content!r} another id than the stored one"
    texts = texts + _misspelled(definition)
    expected = {mode: reference.encode(texts, *mode).each() for mode in _MODES}
    own_tokens = reference.own_tokens()
    del reference  # The other may be slower to load, and have yet to need the most memory.
    facts = IdFacts(*own_tokens, definition.largest_model_id)
    try:
        for (parse_special, ends), right_ids in expected.items():
            engine = loading.result()
            found, doubts = engine.encode(texts, parse_special, ends).each(), engine.doubts(texts, parse_special)
            for place, (text, ids, right) in enumerate(zip(texts, found, right_ids, strict=True)):
                if ids != right and place not in doubts:
                    return f"its ids for {text!r} differ from those of tokenizers"
    except ValueError as error:  # That is how an engine refuses a definition.
        return str(error)
    return facts
