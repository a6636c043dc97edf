"""The kinds of definition that the engine runs: what each does to a text before its symbols are merged."""

from enum import IntEnum
from typing import Any, NamedTuple

from stream.tokenizer.definition import METASPACE, Definition

# As in tables.h. UNJOINED is SentencePiece's, and the others are for bytes.
Cut = IntEnum("Cut", "UNJOINED NOWHERE GPT2 CL100K O200K", start=0)
# Which stretches get a space before them. The last two add none to one that begins with a space.
Lead = IntEnum("Lead", "NONE EVERY MISSING FIRST", start=0)


class Form(NamedTuple):
    cut: Cut
    lead: Lead = Lead.NONE
    most_digits: int = 0
    has_contractions: bool = True
    marks_are_letters: bool = False


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEADER, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGITS = {1: r"\p{N}", 3: r"\p{N}{1,3}"}


def _cl100k(digits: str, letter: str, not_symbols: str) -> str:
    return rf"(?i:{_CONTRACTIONS})|{_LEADER}{letter}+|{digits}| ?[^\s{not_symbols}\p{{N}}]+[\r\n]*|{_SPACES}"


def _o200k(digits: str, ending: str) -> str:
    words = f"{_LEADER}{_CAPITAL}*{_SMALL}+{ending}|{_LEADER}{_CAPITAL}+{_SMALL}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DIGITS_APART = {"type": "Digits", "individual_digits": True}
# The steps that cut a text of bytes, with a regex for each Split.
_BYTE_FORMS: list[tuple[list[Any], Form]] = [
    ([], Form(Cut.NOWHERE)),
    ([_GPT2], Form(Cut.GPT2)),
    ([_DIGITS_APART, _GPT2], Form(Cut.GPT2, most_digits=1)),  # SmolLM2 and StarCoder
    ([_cl100k(_DIGITS[3], r"\p{L}", r"\p{L}")], Form(Cut.CL100K, most_digits=3)),  # Llama 3
    ([_cl100k(_DIGITS[1], r"\p{L}", r"\p{L}")], Form(Cut.CL100K, most_digits=1)),  # Qwen2 and Qwen3
    ([_cl100k(_DIGITS[1], r"[\p{L}\p{M}]", r"\p{L}\p{M}")], Form(Cut.CL100K, most_digits=1, marks_are_letters=True)),
    ([_o200k(_DIGITS[3], f"(?i:{_CONTRACTIONS})?")], Form(Cut.O200K, most_digits=3)),  # gpt-oss
    ([_o200k(_DIGITS[1], "")], Form(Cut.O200K, most_digits=1, has_contractions=False)),  # Mistral's Tekken
]

_PREPEND = {"type": "Prepend", "prepend": METASPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
# Gemma's, which finds nothing once the spaces are replaced.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_UNSPLIT = {"type": "Metaspace", "replacement": METASPACE, "split": False}
# The same in a file that tokenizers 1.x has saved.
_OF_PIECES = {"type": "Metaspace", "replacement": METASPACE, "whitespace_match": "only_space"}
_SCHEMES = {"never": Lead.NONE, "always": Lead.MISSING, "first": Lead.FIRST}
# Normalizers, pre-tokenizers and a piece normalizer.
_SENTENCEPIECE_FORMS: list[tuple[Any, Lead]] = [
    (([_PREPEND, _REPLACE], [], None), Lead.EVERY),
    (([_REPLACE], [], None), Lead.NONE),
    (([_REPLACE], [_IDLE_SPLIT], None), Lead.NONE),
    *((([], [_UNSPLIT | {"prepend_scheme": scheme}], None), lead) for scheme, lead in _SCHEMES.items()),
    *((([], [], _OF_PIECES | {"prepend": scheme}), lead) for scheme, lead in _SCHEMES.items()),
]


def form_of(definition: Definition) -> Form:
    """Raises ValueError for a definition that does anything else. It does not read the vocabulary."""
    if "merges" not in definition.model:
        raise ValueError("it is no BPE")
    if other := next(filter(definition.model_option, ("continuing_subword_prefix", "end_of_word_suffix")), None):
        raise ValueError(f"its model has {other}")
    if any(token.get("control") for token in definition.part("added_tokens") or ()):
        raise ValueError("it has control tokens")
    steps = definition.normalizer_steps(), definition.pre_tokenizer_steps(), definition.part("piece_normalizer")
    if (cuts := _cuts_of_bytes(definition)) is not None:
        is_plain = not steps[2] and (not steps[0] or has_nfc(definition))
        forms = [form for known, form in _BYTE_FORMS if cuts == known and is_plain]
    elif not definition.model_option("byte_fallback"):
        raise ValueError("it is no BPE of bytes or with byte fallback")
    elif definition.model_option("ignore_merges"):
        raise ValueError("its model has ignore_merges")
    else:
        forms = [Form(Cut.UNJOINED, lead) for known, lead in _SENTENCEPIECE_FORMS if steps == known]
    if not forms:
        raise ValueError("it changes or splits a text otherwise than the tokenizers that this engine knows")
    return forms[0]


def has_nfc(definition: Definition) -> bool:
    return definition.normalizer_steps() == [{"type": "NFC"}]


def _cuts_of_bytes(definition: Definition) -> list[Any] | None:
    """None unless the model merges bytes. tokenizers 1.x says so in the model, and 0.23 in a last step."""
    steps = [_regex_of(step) or step for step in definition.pre_tokenizer_steps()]
    if definition.model_option("byte_level"):
        return steps
    last = steps[-1] if steps and isinstance(steps[-1], dict) else {}
    if last.get("type") != "ByteLevel":
        return None
    return steps if last.get("add_prefix_space", True) else steps[:-1] + [_GPT2] * last.get("use_regex", True)


def _regex_of(step: dict[str, Any]) -> str | None:
    """Of a step that makes a piece of each match. The known regexes leave nothing between their matches."""
    keeps = step.get("behavior", "Isolated"), step.get("invert", False)
    if step.get("type") != "Split" or keeps not in (("Isolated", False), ("Removed", True)):
        return None
    regex = step["pattern"].get("Regex")
    return regex["pattern"] if isinstance(regex, dict) else regex  # type: ignore[no-any-return]
