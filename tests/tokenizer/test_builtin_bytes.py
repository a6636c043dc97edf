"""The built-in engine gives the ids of `tokenizers` for byte-level BPE, under each regex that it knows."""

import argparse
import inspect
import random
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizer_kit import BPE_SEEDS, COMPILES, added, check, needs_c, packed, reference

import stream
from stream.tokenizer.definition import Definition
from stream.tokenizer.engines import characters as characters_module
from stream.tokenizer.engines.builtin import engine as engine_module
from stream.tokenizer.engines.builtin.engine import BuiltinEngine
from stream.tokenizer.model_files import byte_alphabet

pytestmark = needs_c

ALPHABET = byte_alphabet()
NFC = {"type": "NFC"}
AS_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
GPT2 = AS_BYTES | {"use_regex": True}
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def steps(*given):
    return {"type": "Sequence", "pretokenizers": list(given)}


def split(regex, behavior="Isolated", invert=False):
    return steps({"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}, AS_BYTES)


FORMS = {
    "whole": AS_BYTES,
    "gpt2": GPT2,
    "smollm2": steps({"type": "Digits", "individual_digits": True}, GPT2),
    "llama-3": split(LLAMA_3),
    "phi-4": split(LLAMA_3, "Removed", invert=True),
    "qwen3": split(LLAMA_3.replace("{1,3}", "")),
    "qwen3.5": split(QWEN_3_5),
    "gpt-oss": split(O200K),
    "tekken": split(O200K.replace("{1,3}", "").replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "")),
}
# One of each kind that a regex tells apart, and what NFC reorders, composes or takes apart.
CHARS = [
    *"abzAZ@[`{ \t\r\n/.19ſsStTdDmM",
    *"éÉǅʰ日½٣\xa0\x85\u2028\x1c\0😀\u0301\u0323\u0338\u093e\u212a\u095b\u1100\u1161",
]
PARTS = [*CHARS, *"'' \n" * 3, "'re", "'LL", "'vE", "   ", "1234", "abcdefghijk", "ABCDEFGHI", "a" * 33, " " * 40]
MARKERS = ["<s>", "</s>", "<s>a", "s><", "K", "bab", "  ", "   ", "\n\n", " <t>", "a b", "é>"]


def spelled(text):
    return "".join(ALPHABET[byte] for byte in text.encode())


@pytest.fixture
def byte_level(saved):
    """Saves a tokenizer with these merges, and with `words` that no merge makes."""

    def save(merges, form=GPT2, markers=None, words=(), normalizer=None, alphabet=ALPHABET, **changes):
        names = dict.fromkeys([*alphabet, *map("".join, merges), *map(spelled, words)])
        numbered = {name: id for id, name in enumerate(names | (markers or {}))}
        tokens = [added(numbered[name], name, **flags) for name, flags in (markers or {}).items()]
        model = {"type": "BPE", "vocab": {name: numbered[name] for name in names}, "merges": merges} | changes
        return saved(added_tokens=tokens, model=model, pre_tokenizer=form, normalizer=normalizer)

    return save


def drawn_texts(draw, parts=PARTS, count=400):
    return ["".join(draw.choices(parts, k=draw.choice([1, 2, 3, 8, 60]))) for _ in range(count)]


def drawn_merges(draw):
    """They cross characters, make one token in several ways, and may come before those that they build on."""
    tokens, merges = list(spelled("".join(PARTS))), {}
    for _ in range(draw.choice([40, 300, 2000])):
        left, right = draw.choices(tokens, k=2)
        if len(left + right) < 9:
            merges[left, right] = None
            tokens.append(left + right)
    return draw.sample(list(merges), len(merges)) if draw.random() < 0.5 else list(merges)


def all_pairs(draw, alphabet):
    """With every two bytes merging, a cut in the wrong place nearly always shows."""
    return draw.sample([(left, right) for left in alphabet for right in alphabet], len(alphabet) ** 2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(BPE_SEEDS))
def test_any_merges_and_added_tokens_give_the_ids_of_tokenizers(byte_level, form, seed):
    draw = random.Random(f"{form} {seed}")
    normalizer, markers = draw.choice([None, NFC]), {}
    for name in draw.sample(MARKERS, draw.randint(0, 5)):
        chances = {"special": 0.5, "lstrip": 0.25, "rstrip": 0.25, "single_word": 0.1, "normalized": 0.4}
        chances["lstrip"] *= not name.isspace()  # On which tokenizers 0.23 can panic.
        flags = markers[name] = {flag: draw.random() < chance for flag, chance in chances.items()}
        flags["normalized"] &= not (normalizer and (flags["single_word"] or flags["rstrip"]))
    merges, words = drawn_merges(draw), drawn_texts(draw, count=20) + draw.sample(PARTS, 20)
    tokenizer = byte_level(merges, FORMS[form], markers, words, normalizer, ignore_merges=draw.random() < 0.5)
    texts = drawn_texts(draw, PARTS + MARKERS) + words
    check(tokenizer, texts, parse_special=False)
    check(tokenizer, texts, parse_special=True)


@pytest.mark.parametrize("form", FORMS)
def test_texts_are_cut_where_the_regex_cuts_them(byte_level, form):
    draw = random.Random(form)
    merges = all_pairs(draw, sorted(set(spelled("".join(PARTS)))))
    check(byte_level(merges, FORMS[form]), drawn_texts(draw, count=600 * BPE_SEEDS))


def in_texts(samples):
    samples = list(samples)
    return ["".join(samples[start : start + 2000]) for start in range(0, len(samples), 2000)]


def characters():
    """All of the planes that are in use, but few of their 90,000 ideographs, and a few of the other planes."""
    codes = [*range(0x3400), *range(0x9FF0, 0xD800), *range(0xF900, 0x20000), *range(0xE0000, 0xE0200)]
    every = 1 if BPE_SEEDS > 5 else 53
    return [chr(code) for code in codes + list(range(0x3400, sys.maxunicode, every)) if not 0xD800 <= code < 0xE000]


@pytest.mark.parametrize("form", ["gpt2", "smollm2", "qwen3", "qwen3.5", "gpt-oss"])
def test_each_character_is_of_the_kind_that_tokenizers_takes_it_for(byte_level, form):
    """Each neighbour merges with any byte, so it shows whether the two are in one piece."""
    neighbours = spelled("aB1.' ")
    merges = {pair: None for own in neighbours for other in ALPHABET for pair in ((own, other), (other, own))}
    texts = in_texts(f"a{char}\n{char}B\n1{char}\n.{char}\nx'{char}x\n" for char in characters())
    check(byte_level(list(merges), FORMS[form]), texts)


def test_nfc_is_that_of_tokenizers_even_where_python_knows_more_or_less(byte_level):
    tokenizer = byte_level([], normalizer=NFC)
    # Each is a text of its own, since one character that is in dispute takes its whole text to tokenizers.
    marks = [char for char in characters() if unicodedata.category(char) in ("Mn", "Mc")]
    unknown = [char for char in characters() if unicodedata.category(char) == "Cn" and char < "\U00012000"]
    composed = [char for char in characters() if unicodedata.decomposition(char)[:1] not in "<"]
    texts = [f"a\u0345{char}\u0301" for char in marks] + [f"\u0345{char}" for char in unknown]
    texts += [
        *composed,
        *(unicodedata.normalize("NFD", char) for char in composed),
        "\U00016d67\U00016d67",
        "\u1100\u1161",
    ]
    check(tokenizer, texts)


def test_a_long_run_of_marks_is_not_left_to_python_which_takes_quadratic_time(byte_level, monkeypatch):
    tokenizer = byte_level([], normalizer=NFC)
    check(tokenizer, ["a\u0301\u0323"])
    monkeypatch.setattr(characters_module, "unicodedata", SimpleNamespace(unidata_version=unicodedata.unidata_version))
    check(tokenizer, ["a" + "\u0301" * 500 + "\u0323" * 500])


@pytest.mark.parametrize(
    ("name", "text", "ignore_merges"),
    [("中文", "中文", True), ("     ", "a     ", True), ("Ġ中", " 中", True), ("\v", "a\v", False)],
)
def test_a_token_that_is_not_spelled_in_bytes_counts_as_in_tokenizers(byte_level, name, text, ignore_merges):
    alphabet = [*(each for each in ALPHABET if each != spelled("\v")), name]
    folder, definition = byte_level([], alphabet=alphabet, ignore_merges=ignore_merges)
    assert packed(folder, [text])[0] == reference(definition, [text])


def test_a_negative_id_is_refused(byte_level):
    _, definition = byte_level([("a", "b")], vocab={"a": 0, "b": -1, "ab": 1})
    with pytest.raises(ValueError, match="negative"):
        BuiltinEngine(Definition.parse(definition.encode()))


def test_a_run_does_not_resume_beside_another_tokenizers(file, monkeypatch):
    source, options = file(b'{"text": "a"}\n' * 99), {"tokenizer": "bytes", "pack_size": 2, "open_bins": 1}
    with stream.pack(source, **options) as first:
        next(first)
        state = first.state_dict()
    monkeypatch.setattr(engine_module, "installed_version", lambda _: "99")
    (second := stream.pack(source, **options)).load_state_dict(state)
    with pytest.raises(stream.ResumeError, match="now builtin 1 beside tokenizers 99"):
        list(second)


@pytest.mark.skipif(not COMPILES, reason="only tokenizers 1.x has this form")
@pytest.mark.parametrize("form", FORMS)
def test_a_file_of_bytes_that_tokenizers_1_has_saved(byte_level, form):
    draw = random.Random(form)
    folder, definition = byte_level(drawn_merges(draw), FORMS[form], {"<s>": {"special": True}}, normalizer=NFC)
    tokenizers.Tokenizer.from_str(definition).save(folder / "tokenizer.json")
    check((folder, definition), drawn_texts(draw, [*PARTS, "<s>"]), parse_special=True)


def test_a_byte_without_a_token_is_left_out_as_tokenizers_does(byte_level):
    alphabet = [name for name in ALPHABET if name not in spelled("\4é")]
    check(byte_level([(".", ".")], alphabet=alphabet), ["a\4", ".\4.", "a \4\4 é.", "a" + "\4" * 40])


SOURCE = inspect.getsource(argparse)


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_it_is_chosen_for_real_tokenizers_and_is_exact(model):
    with open(hf_hub_download(model, "tokenizer.json"), encoding="utf-8") as file:
        definition = file.read()
    texts = [*filter(None, SOURCE.split("\n\n")), SOURCE * 3, *drawn_texts(random.Random(0))]
    assert packed(model, texts) == (reference(definition, texts), "builtin")


def test_a_cache_that_threads_share_and_fill_again_and_again_gives_the_right_ids(byte_level):
    """Each text has half a million words, nearly all new, which is most of what the cache holds."""
    draw, letters = random.Random(0), b"      abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZabcdef" * 4
    engine = BuiltinEngine(Definition.parse(byte_level([])[1].encode()))

    def is_right(text):
        return engine.encode([text.decode()], False).ids == text.decode().encode("utf-32-le")

    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            first, second = (draw.randbytes(6_000_000).translate(letters) for _ in range(2))
            assert all(pool.map(is_right, [first, first, second, second]))


def test_pieces_that_differ_in_one_byte_or_in_length_are_told_apart(byte_level):
    sizes = [*range(1, 70), 1023, 1024, 1025]
    texts = [f"{'a' * place}b{'a' * (size - place - 1)}" for size in sizes for place in range(size)]
    texts += [char * size for char in "a\0" for size in sizes]
    check(byte_level([("a", "a"), ("b", "a")]), texts * 2)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"form": GPT2 | {"add_prefix_space": True}}, "otherwise"),
        ({"form": split(LLAMA_3.replace("{1,3}", "{1,4}"))}, "otherwise"),
        ({"form": split(LLAMA_3, "MergedWithNext")}, "otherwise"),
        ({"normalizer": {"type": "NFKC"}}, "otherwise"),
        ({"normalizer": NFC, "markers": {"e\u0301": {"normalized": True}}}, "after NFC"),
        ({"normalizer": NFC, "markers": {"K": {"normalized": True, "single_word": True}}}, "after NFC"),
        ({"alphabet": ALPHABET[1:], "unk_token": "?"}, "no token for some byte"),
    ],
)
def test_bytes_that_are_not_proved_are_left_to_another_engine(byte_level, changes, reason):
    folder, definition = byte_level([("a", "b"), ("1", "2"), ("12", "3")], **changes)
    texts = ["aba b 123", "ａb é \u212a"]
    with pytest.raises(stream.SettingsError, match=f"engine='builtin' cannot run.*{reason}"):
        packed(folder, texts, engine="builtin")
    found, engine = packed(folder, texts)
    assert found == reference(definition, texts) and engine != "builtin"


def test_tables_come_from_the_cache_unless_they_are_damaged(byte_level, empty_cache, monkeypatch):
    tokenizer = byte_level([("a", "b")], FORMS["smollm2"], normalizer=NFC)
    texts = ["ab 12 e\u0301"]
    expected = reference(tokenizer[1], texts), "builtin"
    assert packed(tokenizer[0], texts) == expected
    kept = {path: path.read_bytes() for folder in ("tables", "characters") for path in (empty_cache / folder).iterdir()}
    for path, whole in kept.items():
        path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert packed(tokenizer[0], texts) == expected
    assert {path: path.read_bytes() for path in kept} == kept != {}
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert packed(tokenizer[0], texts) == expected
