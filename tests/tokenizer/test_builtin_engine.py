"""The built-in engine gives the ids of `tokenizers` for SentencePiece-style BPE, and declines what it cannot prove."""

import argparse
import inspect
import json
import random

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support import files_in, jsonl, rows
from tokenizer_kit import BPE_SEEDS, COMPILES, added, check, needs_c, packed, reference

import stream

pytestmark = needs_c

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LLAMA = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}}
GEMMA_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
FORMS = {
    "llama": LLAMA,
    "gemma": {"normalizer": REPLACE},
    "gemma-3": {"normalizer": REPLACE, "pre_tokenizer": GEMMA_SPLIT},
    **{
        scheme: {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}}
        for scheme in ("first", "always", "never")
    },
}
KNOWN = "▁ab<>s\n\té日😀"
UNKNOWN = "z\0\x1c\x85\xa0\u2003\u3000\u180eß本🙂"
MARKERS = ["<s>", "</s>", "<s>a", "s><", "<|é|>", "bab", "▁▁▁", "\n\n", " <t>", "a b", "😀"]


@pytest.fixture
def sentencepiece(saved):
    """Saves a tokenizer with these merges. `markers` has the flags of each added token."""

    def save(merges, form=LLAMA, markers=None, chars=KNOWN, config=None, **changes):
        names = dict.fromkeys(["<unk>", *BYTES, *chars, *map("".join, merges)])
        vocab = {name: id for id, name in enumerate(names)}
        numbered = {name: id for id, name in enumerate(names | (markers or {}))}
        tokens = [added(numbered[name], name, **flags) for name, flags in (markers or {}).items()]
        model = {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>"}
        model |= {"byte_fallback": True, "fuse_unk": True}
        model |= {name: change(model[name]) if callable(change) else change for name, change in changes.items()}
        parts = {"normalizer": None, "pre_tokenizer": None, "decoder": None} | form
        return saved(config, added_tokens=tokens, model=model, **parts)

    return save


def drawn_merges(draw):
    """They cross spaces and lines, make one token in several ways, and may come before those that they build on."""
    tokens, merges = list(KNOWN), {}
    for _ in range(draw.choice([3, 12, 40, 300])):
        left, right = draw.choices(tokens, k=2)
        if len(left + right) < 9:
            merges[left, right] = None
            tokens.append(left + right)
    return draw.sample(list(merges), len(merges)) if draw.random() < 0.5 else list(merges)


def drawn_texts(draw, merges):
    parts = [*KNOWN * 3, *UNKNOWN, *MARKERS, *" " * 12, " " * 40, "a" * 33, "<0x0A>", "<unk>"]
    parts += ["".join(merge).replace("▁", " ") for merge in merges[:40]]
    return ["".join(draw.choices(parts, k=draw.choice([1, 2, 3, 8, 60]))) for _ in range(400)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(BPE_SEEDS))
def test_any_merges_and_added_tokens_give_the_ids_of_tokenizers(sentencepiece, form, seed):
    draw = random.Random(f"{form} {seed}")
    markers = {}
    for name in draw.sample(MARKERS, draw.randint(0, 5)):
        chances = {"special": 0.5, "lstrip": 0.25, "rstrip": 0.25, "single_word": 0.1}
        chances["normalized"] = 0 if {" ", "▁"} & set(name) else 0.15
        chances["lstrip"] *= not name.isspace()  # On which tokenizers 0.23 can panic.
        markers[name] = {flag: draw.random() < chance for flag, chance in chances.items()}
    merges = drawn_merges(draw)
    tokenizer, texts = sentencepiece(merges, FORMS[form], markers), drawn_texts(draw, merges)
    check(tokenizer, texts, parse_special=False)
    check(tokenizer, texts, parse_special=True)


@pytest.mark.skipif(not COMPILES, reason="only tokenizers 1.x has this form")
@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_tokenizers_1_has_saved(sentencepiece, form):
    draw = random.Random(form)
    merges = drawn_merges(draw)
    folder, definition = sentencepiece(merges, FORMS[form], {"<s>": {"special": True}})
    loaded = tokenizers.Tokenizer.from_str(definition)
    loaded.save(folder / "tokenizer.json")
    check((folder, definition), drawn_texts(draw, merges), parse_special=True)
    loaded.add_tokens([tokenizers.AddedToken("<t>", control=True)])
    loaded.save(folder / "tokenizer.json")
    assert packed(folder, ["a<t>"]) == (reference(loaded.to_str(), ["a<t>"]), "tokenizers")


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_a_token_takes_in_the_whitespace_that_tokenizers_does(sentencepiece, side):
    chars = [chr(code) for code in [*range(0x3100), 0xFEFF]]
    check(sentencepiece([("a", "b")], markers={"<s>": {side: True}}), [f"a{char}<s>{char}b" for char in chars])


def test_every_character_is_itself_or_its_bytes(sentencepiece):
    text = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    texts = [text[start : start + 50_000] for start in range(0, len(text), 50_000)]
    check(sentencepiece([("a", "b")], chars=[*KNOWN, *text[33::97]]), texts)


@pytest.fixture
def english(sentencepiece):
    """GPT-2's first merges of ASCII, in the form of Llama 2."""
    with open(hf_hub_download("openai-community/gpt2", "tokenizer.json"), encoding="utf-8") as file:
        stored = json.load(file)["model"]["merges"][:8000]
    merges = [each.replace("Ġ", "▁") for each in stored if each.replace("Ġ", "").isascii()]
    markers = {"<s>": {"special": True}, "<|end|>": {"special": True, "rstrip": True}}
    template = (
        "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    config = {"chat_template": template, "eos_token": "<|end|>"}
    chars = ["▁", *map(chr, range(33, 127))]
    return sentencepiece([each.split() for each in merges], LLAMA, markers, chars, config)


SOURCE = inspect.getsource(argparse)
PARAGRAPHS = SOURCE.split("\n\n")


@pytest.mark.parametrize("threads", ["1", "3"])
def test_real_merges_on_real_text_with_any_number_of_threads(english, monkeypatch, threads):
    monkeypatch.setenv("RAYON_NUM_THREADS", threads)
    check(english, [*filter(None, PARAGRAPHS), SOURCE * 3, "a", SOURCE])


def test_chats_have_the_same_ids_and_masks_on_either_engine(english):
    draw = random.Random(0)
    contents = [*filter(str.strip, PARAGRAPHS[:60]), "  spaced  ", "日本語 🙂", "it spells <s> and <|end|> too"]
    turns = [
        [{"role": role, "content": draw.choice(contents)} for role in ("user", "assistant") * 2] for _ in range(60)
    ]
    runs = [
        stream.pack([{"messages": each} for each in turns], tokenizer=english[0], pack_size=8192, engine=engine)
        for engine in ("auto", "tokenizers")
    ]
    ours, theirs = map(rows, runs)
    assert (ours, runs[0].stats.engine) == (theirs, "builtin")
    assert 0 < runs[0].stats.tokens_trained < runs[0].stats.tokens_out


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"merges": [("a", "b"), ("<0x7A>", "a")]}, "merges the tokens of bytes"),
        ({"merges": [("a", "b"), ("b", "a"), ("a", "b")]}, "a merge twice"),
        ({"byte_fallback": False}, "no BPE of bytes or with byte fallback"),
        ({"ignore_merges": True}, "ignore_merges"),
        ({"chars": "ab"}, "none is the space"),
        ({"markers": {"a b": {"normalized": True}}}, "matches spaces"),
        ({"form": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, REPLACE]}}}, "otherwise"),
        ({"form": {"pre_tokenizer": FORMS["first"]["pre_tokenizer"] | {"split": True}}}, "otherwise"),
    ],
)
def test_what_is_not_proved_is_left_to_another_engine(sentencepiece, changes, reason):
    folder, definition = sentencepiece(**{"merges": [("a", "b")]} | changes)
    texts = ["aba b za", "ａb"]
    with pytest.raises(stream.SettingsError, match=f"engine='builtin' cannot run.*{reason}"):
        packed(folder, texts, engine="builtin")
    found, engine = packed(folder, texts)
    assert found == reference(definition, texts) and engine != "builtin"


@pytest.mark.parametrize("engine", ["builtin", "fastokens"])
@pytest.mark.parametrize("stored_as", [list, " ".join])
def test_a_merge_that_looks_like_a_header_counts_only_as_a_pair(sentencepiece, engine, stored_as):
    word = "#versions"
    merges = [(word[:cut], word[cut]) for cut in range(1, len(word))]
    folder, definition = sentencepiece(merges, chars="▁" + word)
    stored = json.loads(definition)
    stored["model"]["merges"] = list(map(stored_as, merges))
    (folder / "tokenizer.json").write_text(definition := json.dumps(stored))
    assert packed(folder, [word], engine=engine) == (reference(definition, [word]), engine)


def test_a_byte_needs_no_token_only_if_it_is_a_known_character(sentencepiece):
    def without(name):
        return lambda vocab: {("gone" if each == name else each): id for each, id in vocab.items()}

    check(sentencepiece([("a", "b")], vocab=without("<0x09>")), ["a\tb\t"])
    with pytest.raises(stream.SettingsError, match=r"no (byte fallback )?token for"):
        packed(sentencepiece([("a", "b")], vocab=without("<0x7A>"))[0], ["a"], engine="builtin")


@pytest.mark.parametrize("first", ["tokenizers", "builtin"])
def test_a_run_resumes_on_the_engine_that_it_began_with(english, file, tmp_path, first):
    source = file(jsonl({"text": text} for text in PARAGRAPHS) + b"bad\n", "in.jsonl")
    options = {"tokenizer": english[0], "pack_size": 256, "open_bins": 4, "part_bins": 5}
    with pytest.raises(stream.DataError):
        stream.pack_to_folder_sync(source, tmp_path / "resumed", engine=first, **options)
    assert stream.pack_to_folder_sync(source, tmp_path / "resumed", on_error="skip", **options).engine == first
    assert stream.pack_to_folder_sync(source, tmp_path / "whole", on_error="skip", **options).engine == "builtin"
    assert files_in(tmp_path / "resumed", "part-*") == files_in(tmp_path / "whole", "part-*") != {}
