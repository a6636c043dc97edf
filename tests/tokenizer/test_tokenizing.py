import functools
import json
import os
import random
import subprocess
import sys

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support import EOS, imported, needs, sequences
from tokenizer_kit import COMPILES, added, encoded, reference

import stream

GPT2 = "openai-community/gpt2"
# The tokens that follow a text's own, and options.
MODELS = {
    GPT2: ([50256], {}),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ([0], {}),
    "google-bert/bert-base-uncased": ([], {"eos": "[SEP]"}),
    "FacebookAI/xlm-roberta-base": ([], {}),
}
TEXTS = [
    "",
    " \n",
    "Plain words, don't they?  1234567",
    "naïve Ａ ﬁ 日本語 한국어 👩‍👩‍👧 ΟΔΟΣ\r\n\ttabs",
    "a<|endoftext|>b <|im_end|> [SEP] </s> <mask> c",
    json.__doc__,
    functools.lru_cache.__doc__,
]


@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_ids_are_those_of_tokenizers(model, parse_special):
    ending, options = MODELS[model]
    with open(hf_hub_download(model, "tokenizer.json"), encoding="utf-8") as file:
        expected = [ids + ending for ids in reference(file.read(), TEXTS, parse_special)]
    assert encoded(model, TEXTS, parse_special=parse_special, **options) == expected


def check_fastokens(model, alphabet, longest):
    needs("fastokens")
    draw = random.Random(model)
    texts = ["".join(draw.choices(alphabet, k=draw.randint(0, longest))) for _ in range(2000)]
    with open(hf_hub_download(model, "tokenizer.json"), encoding="utf-8") as file:
        expected = [ids + MODELS[model][0] for ids in reference(file.read(), texts)]
    run = stream.pack(
        [{"text": text} for text in texts],
        tokenizer=model,
        pack_size=1 << 20,
        strategy="sequential",
        engine="fastokens",
    )
    assert (sequences(run), run.stats.engine) == (expected, "fastokens")


def test_fastokens_is_exact_for_gpt2():
    check_fastokens(GPT2, [*map(chr, range(0x530)), *map(chr, range(128))] + list(" \n'日😀") * 150, 60)


def test_fusing_the_digit_split_changes_no_id():
    alphabet = " \n\r\t\x85\xa0\u180e'sa1½٣.é\U00011de0\U00012550"
    check_fastokens("HuggingFaceTB/SmolLM2-135M-Instruct", alphabet, 12)


def test_a_forked_child_does_not_use_its_parents_thread_pools(saved):
    """The built-in engine, which has no pool, does not add a space."""
    spaced = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False, "use_regex": True}
    script = f"""
import os, stream
def engine():
    records = [dict(text="word " * 999)] * 99
    run = stream.pack(records, tokenizer={str(saved(pre_tokenizer=spaced)[0])!r}, no_eos=True, pack_size=999)
    list(run)
    return run.stats.engine
engine()
if os.fork():
    os.wait()
else:
    print(engine())
"""
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "true"}
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=60, env=environment)
    assert done.stdout == b"tokenizers\n", done.stderr


@pytest.mark.parametrize("text", ["<|endoftext|>", " <|endoftext|>a", "a<|endoftext|>\n"])
def test_a_source_that_begins_with_rendered_text_asks_and_either_answer_works(text):
    with pytest.raises(stream.DataError, match=r"record 1: .*pass parse_special to .* or parse_special=False"):
        encoded("bytes", [text, "b"])
    assert encoded("bytes", [text], parse_special=False) == [[*text.encode(), EOS]]
    before, _, after = text.encode().partition(b"<|endoftext|>")
    assert encoded("bytes", [text], parse_special=True, no_eos=True) == [[*before, EOS, *after]]


def test_any_other_special_text_stays_text_and_is_counted():
    texts = ["a<|endoftext|>b", "<|endoftext|>", "<|end"]
    run = stream.pack([{"text": text} for text in texts], tokenizer="bytes", pack_size=99)
    assert sequences(run) == [[*text.encode(), EOS] for text in texts]
    assert run.stats.records_with_special_text == 2


@pytest.mark.parametrize(
    ("name", "options", "eos"),
    [
        ("out.jsonl", {}, "<|endoftext|>"),
        ("out.jsonl", {"eos": "eos_token"}, "<|im_end|>"),
        ("out.bin", {}, "<|im_end|>"),
        ("out.bin", {"eos": "<|endoftext|>"}, "<|endoftext|>"),
    ],
)
def test_a_text_ends_in_a_chat_terminator_only_for_megatron_or_if_asked(saved, name, options, eos):
    ids = {"<|endoftext|>": EOS, "<|im_end|>": 257}
    folder, _ = saved({"eos_token": "<|im_end|>"}, added_tokens=[added(id, n, special=True) for n, id in ids.items()])
    stats = stream.pack_to_file_sync([{"text": "a"}], folder / name, tokenizer=folder, pack_size=4, **options)
    assert (sequences(stream.BinReader(folder / name)), stats.eos) == ([[97, ids[eos]]], eos)


@pytest.mark.parametrize(
    ("add_bos_token", "options", "bos"), [(True, {}, [257]), (True, {"no_bos": True}, []), (False, {}, [])]
)
def test_the_config_may_ask_for_a_bos(saved, add_bos_token, options, bos):
    folder, _ = saved({"bos_token": "<s>", "eos_token": "<|endoftext|>", "add_bos_token": add_bos_token})
    assert encoded(folder, ["a"], **options) == [[*bos, 97, EOS]]


def test_a_missing_or_unknown_eos_is_refused_with_candidates():
    with pytest.raises(stream.SettingsError, match=r"names no EOS.*\[SEP\]"):
        encoded("google-bert/bert-base-uncased", ["a"])
    with pytest.raises(stream.SettingsError, match=r"'</s>' is not a token.*<\|endoftext\|>"):
        encoded("bytes", [], eos="</s>")


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_a_sentencepiece_bpe_gets_one_bos_and_one_eos(saved, engine):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab"]
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    folder, definition = saved(
        {"eos_token": {"content": "</s>"}},
        added_tokens=[added(id, pieces[id], special=True) for id in range(3)],
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        decoder=None,
        post_processor={
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        model={
            "type": "BPE",
            "vocab": {piece: id for id, piece in enumerate(pieces)},
            "merges": ["a b", "▁ ab"],
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
    )
    found = encoded(folder, ["ab ab", *TEXTS], engine=engine)
    assert found[0] == [1, 263, 263, 2]
    assert found[1:] == [[*ids, 2] for ids in reference(definition, TEXTS)]


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_stored_truncation_padding_and_dropout_are_off(saved, engine):
    model = json.loads(saved()[1])["model"]
    folder, _ = saved(
        truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "x"},
        added_tokens=[],
        model=model | {"vocab": model["vocab"] | {"ab": 256}, "merges": ["a b"], "dropout": 0.99},
    )
    assert encoded(folder, ["abcdab"], no_eos=True, engine=engine) == [[256, 99, 100, 256]]


def test_added_tokens_stored_out_of_order_get_the_ids_of_tokenizers(saved):
    folder, definition = saved(added_tokens=[added(257, "<a>"), added(256, "<b>"), added(258, "<c>")])
    assert encoded(folder, ["<a><b>"], no_eos=True) == reference(definition, ["<a><b>"])


def test_a_long_s_under_a_regex_that_ignores_case(saved):
    definition = json.loads(saved()[1])
    model = definition["model"] | {"vocab": definition["model"]["vocab"] | {"¿t": 256}, "merges": ["¿ t"]}
    regex = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    steps = [split, definition["pre_tokenizer"] | {"use_regex": False}]
    folder, text = saved(added_tokens=[], model=model, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    assert encoded(folder, ["'ſt", "ſt"], no_eos=True) == reference(text, ["'ſt", "ſt"])
    assert encoded(folder, ["'ſt", "ſt"], eos="a") == [[*ids, 97] for ids in reference(text, ["'ſt", "ſt"])]


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_sources_that_share_an_engine_keep_their_own_ends(saved, file, engine):
    folder, _ = saved({"bos_token": "^", "eos_token": "$"})
    ends = {"a": {}, "b": {"bos": True, "eos": "!"}, "c": {"no_eos": True}, "d": {"bos": True, "no_eos": True}}
    sources = [
        stream.RecipeSource(name, file(b'{"text": "%b"}\n' % name.encode() * 3, f"{name}.jsonl"), **options)
        for name, options in ends.items()
    ]
    run = stream.pack(stream.Recipe(sources), tokenizer=folder, pack_size=99, engine=engine)
    assert sorted(map(bytes, sequences(run))) == sorted([b"a$", b"^b!", b"c", b"^d"] * 3)


def test_tokens_that_only_the_config_declares_are_added(saved):
    declared = {"258": {"content": "<tool>"}, "257": {"content": "<end>", "special": True}}
    folder, _ = saved({"added_tokens_decoder": declared, "eos_token": "<end>"})
    assert encoded(folder, ["a<tool>"]) == [[97, 258, 257]]
    folder, _ = saved({"added_tokens_decoder": {"999": {"content": "<tool>"}}})
    with pytest.raises(stream.SettingsError, match="an id that it cannot have"):
        encoded(folder, ["a"])


@pytest.mark.parametrize(("switch", "ids"), [("lstrip", [97, EOS, 32, 98]), ("rstrip", [97, 32, EOS, 98])])
def test_the_config_decides_whether_a_token_takes_in_whitespace(saved, switch, ids):
    declared = added(EOS, "<|endoftext|>", special=True, **{switch: True})
    del declared["id"]
    folder, _ = saved({"added_tokens_decoder": {str(EOS): declared}})
    assert encoded(folder, ["a <|endoftext|> b"], parse_special=True, no_eos=True) == [ids]
    transformers = imported("transformers")
    assert transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode("a <|endoftext|> b") == ids


def test_a_tokenizer_object_is_left_unchanged(saved):
    _, definition = saved(truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0})
    given = tokenizers.Tokenizer.from_str(definition)
    before = given.to_str()
    for each in [given, given.compile()] if COMPILES else [given]:
        assert encoded(each, ["abcd"], eos="<|endoftext|>") == [[*b"abcd", EOS]]
    assert given.to_str() == before


def test_a_transformers_tokenizer_brings_its_eos():
    transformers = imported("transformers")
    assert encoded(transformers.AutoTokenizer.from_pretrained(GPT2), ["Hello"]) == [[15496, 50256]]


def test_an_id_far_above_the_token_count_is_not_narrowed(saved, tmp_path):
    folder, _ = saved(
        added_tokens=[],
        pre_tokenizer={"type": "Whitespace"},
        model={"type": "WordLevel", "vocab": {"a": 0, "big": 70_000, "?": 1}, "unk_token": "?"},
    )
    stream.pack_to_file_sync([{"text": "a big"}], tmp_path / "out.bin", tokenizer=folder, no_eos=True, pack_size=4)
    assert sequences(stream.BinReader(tmp_path / "out.bin")) == [[0, 70_000]]


@pytest.mark.skipif(tokenizers.__version__ in ("0.22.0", "0.22.1"), reason="the library takes minutes to load these")
def test_nfkc_with_a_hundred_thousand_added_tokens(saved):
    extra = [added(257 + n, f"<ｔ{n}>", normalized=True, special=n % 2 == 0) for n in range(100_000)]
    folder, definition = saved(normalizer={"type": "NFKC"}, added_tokens=[added(256, "<e>", special=True), *extra])
    texts = ["ﬁ <ｔ99999> <t1><ｔ2>x <t100000>"]
    expected = reference(definition, texts, True)
    assert 257 + 99_999 in expected[0]
    assert encoded(folder, texts, no_eos=True, parse_special=True) == expected


@pytest.mark.parametrize("content", ["", "{}", "[1]", '{"model": {"type": "Nonsense"}}'])
def test_a_broken_tokenizer_file_is_a_settings_error(tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(stream.SettingsError, match=r"not a usable tokenizer\.json"):
        encoded(tmp_path, ["a"])
