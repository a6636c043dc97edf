"""The normalizing steps, and the finder that keeps added tokens out of their way."""

import sys
import unicodedata

import pytest
from chat_kit import parsed
from hypothesis import given
from hypothesis import strategies as st
from support import EOS, texts_of
from tokenizer_kit import encoded, reference

from stream.parsing.token_finder import TokenFinder


@given(st.lists(st.text("ab<", min_size=1, max_size=5), max_size=5), st.text("ab<", max_size=20))
def test_the_finder_matches_leftmost_then_longest(tokens, text):
    expected, position = [], 0
    while position < len(text):
        length = max((len(token) for token in tokens if text.startswith(token, position)), default=0)
        expected += [(position, position + length)] if length else []
        position += length or 1
    finder = TokenFinder(tokens)
    assert list(finder.spans(text)) == expected
    assert finder.holders([text]) == ([0] if expected else [])


NORMALIZERS = {
    "nfc": {"type": "NFC"},
    "nfd": {"type": "NFD"},
    "nfkc": {"type": "NFKC"},
    "nfkd": {"type": "NFKD"},
    "lowercase": {"type": "Lowercase"},
    "strip-accents": {"type": "StripAccents"},
    "strip": {"type": "Strip", "strip_left": True, "strip_right": True},
}


@pytest.mark.parametrize("step", NORMALIZERS)
def test_each_step_equals_the_normalizer_of_that_name(saved, step):
    # Characters whose category has stood since Unicode 3.2, so that table versions do not matter.
    old = unicodedata.ucd_3_2_0.category
    chars = [chr(code) for code in range(sys.maxunicode // 8) if old(chr(code)) not in ("Cn", "Cs", "Co")]
    chars = [char for char in chars if old(char) == unicodedata.category(char)]
    texts = ["".join(chars[start : start + 50]) for start in range(0, len(chars), 50)]
    texts += [f"{char}a{char}" for char in chars if char.isspace()] + ["ΟΔΟΣ ΟΔΟΣ. Σ", "İ e\u0301\u0323"]
    _, definition = saved(normalizer=NORMALIZERS[step])
    assert texts_of([{"text": text} for text in texts], normalize=step) == [
        bytes(ids).decode() for ids in reference(definition, texts)
    ]


def test_an_unchanged_text_is_the_same_object():
    text = " ".join(["already", "normal", "日本"])
    options = {"normalize": "nfkc,lowercase,strip-accents,strip", "transform": lambda batch: batch.map(lambda _: text)}
    assert parsed({"text": "other"}, **options) is text


def test_steps_apply_in_order_and_spare_added_tokens():
    assert texts_of([{"text": "É"}], normalize="strip-accents,nfd") == ["E\u0301"]
    assert texts_of([{"text": "É"}], normalize=["nfd", "strip-accents", str.lower]) == ["e"]
    assert encoded("bytes", ["a<|endoftext|>b"], normalize=str.upper, parse_special=True) == [[65, EOS, 66, EOS]]
