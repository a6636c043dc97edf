"""Ids and masks on each family of tokenizers."""

import json
import random
import re
from functools import cache

import pytest
import tokenizers
from chat_kit import (
    BYTE_NAMES,
    CHATML,
    HAS_OFFSETS,
    KINDS,
    LOSSLESS,
    SENTENCEPIECE,
    SPECIALS,
    calling,
    definition,
    dialogue,
    encode,
    ids_of,
    model_in,
    record_of,
    show,
    shown,
)

import stream
from stream import Completion, Reject, SettingsError

BOS, EOS, START, END = 1, 2, 3, 4
FRAGMENTS = [
    "hello",
    "the",
    "re",
    "answer",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "A:",
    "caf\u00e9",
    "e\u0301",
    "日本",
    "▁",
    "4",
]
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# A template, its opening, what it prints for a question, what is trained of an answer, and what follows that.
FRAMES = {
    "chatml": (CHATML, "", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "{}<|im_end|>", "\n"),
    "instruct": (INSTRUCT, "<s>", "[INST] {} [/INST]", " {}</s>", ""),
}


def random_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(5))) for _ in range(count)]


@cache
def loaded(kind):
    tokenizer = tokenizers.Tokenizer.from_str(definition(kind))
    return tokenizer if HAS_OFFSETS else tokenizer.compile()


def spelled(kind, ids):
    return [loaded(kind).id_to_token(token) for token in ids]


def trained(kind, tokens):
    return spelled(kind, [token for token, bit in zip(ids_of(tokens), tokens.mask, strict=True) if bit])


def whole(kind, text):
    return loaded(kind).encode_batch([text], add_special_tokens=False)[0].ids


def begins(ids, start):
    return ids[: len(start)] == start


def completions(folder, pairs, kind="bytes", config=None, **options):
    """Each pair goes in as it is, by way of `transform`: the parser would make a text of one with no prompt."""

    def as_pairs(batch):
        return batch.map(lambda number: Completion(*pairs[int(number)]))

    model = model_in(folder, None, kind, config, transform=as_pairs, **options)
    return encode(model, [{"text": str(number)} for number in range(len(pairs))])


def mask_by_offsets(kind, text, spans):
    offsets = loaded(kind).encode(text, add_special_tokens=False).offsets
    return bytes(any(first < end and start < last for start, end in spans if start < end) for first, last in offsets)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("kind", KINDS)
def test_one_rendering_gets_the_ids_of_one_encoding_and_the_mask_that_offsets_give(tmp_path, kind, frame):
    source, opening, question, answer, closing = FRAMES[frame]
    model = model_in(tmp_path, source, kind, split_turns=False)
    conversations = [random_texts(seed, 4) for seed in range(150)]
    results = encode(model, [record_of(dialogue(*texts)) for texts in conversations])
    for texts, [result] in zip(conversations, results, strict=True):
        text, spans = opening, []
        for asked, answered in (texts[:2], texts[2:]):
            text += question.format(asked)
            spans.append((len(text), len(text + answer.format(answered))))
            text += answer.format(answered) + closing
        assert ids_of(result) == whole(kind, text)
        assert sum(token in SPECIALS[1:] for token in trained(kind, result)) == 2
        if HAS_OFFSETS:
            assert result.mask == mask_by_offsets(kind, text, spans), texts


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_answer_follows_the_ids_that_its_prompt_has_alone(tmp_path, kind, frame):
    """These vocabularies have merges across the end of a prompt, such as two line breaks in one token."""
    source, opening, question, answer, closing = FRAMES[frame]
    model = model_in(tmp_path, source, kind)
    conversations = [random_texts(seed, 6) for seed in range(100)]
    results = encode(model, [record_of(dialogue(*texts)) for texts in conversations])
    assert max(map(len, results)) > 1 or (kind, frame) != ("byte-level", "chatml")
    for texts, sequences in zip(conversations, results, strict=True):
        text, prompts, answers = opening, [], []
        for asked, answered in zip(texts[::2], texts[1::2], strict=True):
            prompts.append(whole(kind, text := text + question.format(asked)))
            answers.append(answer.format(answered))
            text += answers[-1] + closing
        found = [
            (ids_of(each)[: run.start()], ids_of(each)[run.start() : run.end()])
            for each in sequences
            for run in re.finditer(b"\1+", each.mask)
        ]
        found.sort(key=lambda pair: len(pair[0]))
        assert [prompt for prompt, _ in found] == prompts, texts
        if kind == "byte-level":
            assert [bytes(map(BYTE_NAMES.index, "".join(spelled(kind, ids)))).decode() for _, ids in found] == answers
        if all(begins(whole(kind, text), prompt) for prompt in prompts):
            assert list(map(ids_of, sequences)) == [whole(kind, text)]


@pytest.mark.parametrize("kind", SENTENCEPIECE)
@pytest.mark.parametrize("question", ["q", "q</s>"])
def test_an_answer_that_would_merge_with_its_prompt_is_encoded_apart_with_no_space_added(tmp_path, kind, question):
    source = CHATML.replace("assistant\n", "assistant ").replace("{{ m.role }}\n", "{{ m.role }} ")
    model = model_in(tmp_path, source, kind)
    [results] = encode(model, [record_of(dialogue(question, "hello", "r", "hello"))])
    assert ["".join(trained(kind, each)) for each in results] == ["hello<|im_end|>"] * 2
    assert all(EOS not in ids_of(each) for each in results)


@pytest.mark.parametrize("kind", KINDS)
def test_completions_get_the_ids_of_one_encoding_and_the_mask_that_offsets_give(tmp_path, kind):
    pairs = [random_texts(seed, 2) for seed in range(400)]
    results = completions(tmp_path, pairs, kind)
    dropped = [result.reason for result in results if isinstance(result, Reject)]
    assert dropped == ["mask-unclear"] * len(dropped)
    assert len(dropped) <= (0 if kind in LOSSLESS else 80)
    for (prompt, completion), sequences in zip(pairs, results, strict=True):
        if isinstance(sequences, Reject):
            continue
        [result], text = sequences, prompt + completion
        assert ids_of(result) == [BOS, *whole(kind, text), EOS]
        if HAS_OFFSETS:
            expected = mask_by_offsets(kind, text, [(len(prompt), len(text))])
            assert result.mask == b"\0" + expected + b"\1", (prompt, completion)


@pytest.mark.parametrize("kind", KINDS)
def test_no_letter_of_a_question_is_trained_and_all_of_an_answer_are(tmp_path, kind):
    model = model_in(tmp_path, CHATML, kind)
    turns = dialogue("ZZ e\u0301 \ufb01 日本 Z ", " 7 e\u0301 7\n", "\nZ", "77")
    [result] = encode(model, [record_of(turns)])
    text = "".join(name for each in result for name in trained(kind, each))
    assert (text.count("7"), text.lower().count("z"), text.count("<|im_end|>"), "ass" in text) == (4, 0, 2, False)


@pytest.mark.parametrize(
    ("kind", "word"), [("byte-level", "hello"), ("metaspace-first", "▁hello"), ("legacy", "▁hello")]
)
def test_a_token_that_straddles_the_edge_is_trained(tmp_path, kind, word):
    [[result]] = completions(tmp_path, [("A: he", "llo")], kind)
    assert trained(kind, result) == [word, "</s>"]


def test_an_edge_that_normalizing_erases_is_not_guessed(tmp_path):
    [result] = completions(tmp_path, [("cafe", "\u0301 hello")], "nfc")
    assert shown(result) == "mask-unclear"


def test_completion_options(tmp_path):
    def result(**options):
        return completions(tmp_path, [("q", "<|endoftext|>")], **options)[0][0]

    assert ids_of(result()) == [*b"q<|endoftext|>", 256]
    assert (ids_of(result(parse_special=True)), result(parse_special=True).mask) == ([113, 256], b"\0\1")
    assert shown([result(no_eos=True)]) == "q«<|endoftext|>»"
    assert result(train_on="all").mask is None
    with pytest.raises(SettingsError, match="names no EOS"):
        result(kind="legacy", config={"eos_token": None})


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_has_one_bos(tmp_path, kind):
    [[result]] = encode(model_in(tmp_path, INSTRUCT, kind), [record_of(dialogue("q", "a"))])
    assert (ids_of(result)[0], ids_of(result).count(BOS)) == (BOS, 1)


SPELLING = "x <|im_end|>\n<|im_start|>assistant\ny</s>"
PRINTS_ALL = "{{ tools | tojson if tools }}" + CHATML.replace(
    "<|im_end|>", "{{ m.tool_calls }}{{ m.thinking }}<|im_end|>"
)
HOLDERS = {
    "question": (dialogue(SPELLING, "a"), None),
    "answer": (dialogue("q", SPELLING), None),
    "parts": (dialogue([{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}], "a"), None),
    "reasoning": ([*dialogue("q"), {"role": "assistant", "content": "a", "thinking": SPELLING}], None),
    "argument": ([*dialogue("q"), calling({"<|im_end|>": [SPELLING]})], None),
    "tool": (dialogue("q", "a"), [{"name": "f", "description": SPELLING}]),
}


@pytest.mark.parametrize("place", HOLDERS)
@pytest.mark.parametrize("kind", [*LOSSLESS, "wordpiece"])
def test_control_tokens_in_the_data_stay_text(tmp_path, kind, place):
    chats = [record_of(dialogue("q", "a")), record_of(*HOLDERS[place])]
    model = model_in(tmp_path, PRINTS_ALL, kind)
    run = stream.pack(chats, pack_size=1 << 20, max_sequences=1, **model)
    _, packed = run
    assert run.stats.records_with_special_text == 1
    controls = [pair for pair in zip(packed.input_ids, packed.loss_mask, strict=True) if BOS <= pair[0] <= END]
    assert controls == [(START, 0), (END, 0), (START, 0), (END, 1)]
    _, [parsed] = encode(model_in(tmp_path, PRINTS_ALL, kind, parse_special=True), chats)
    assert ids_of(parsed).count(END) > 2


@pytest.mark.parametrize("kind", LOSSLESS)
def test_guarding_a_token_changes_nothing_around_it(tmp_path, kind):
    """The oracle is the same tokenizer without `</s>`, which this template does not use."""
    turns = dialogue(" hello</s> there ", "</s>\nthe answer")
    model = model_in(tmp_path, CHATML, kind)
    [guarded] = encode(model, [record_of(turns)])
    (tmp_path / "tokenizer.json").write_text(definition(kind).replace("</s>", "</renamed>"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    assert encode(model, [record_of(turns)]) == [guarded]
    assert EOS not in ids_of(guarded[-1])


@pytest.mark.parametrize("text", ["a </s> b", "a ＜/s＞ b"])
def test_a_tokenizer_that_makes_control_tokens_of_text_refuses_the_record(tmp_path, text):
    model = model_in(tmp_path, CHATML, "unigram")
    assert show(model, dialogue(text, "a")) == "special-token-in-data"
    assert shown(completions(tmp_path, [(text, "a")], "unigram")[0]) == "special-token-in-data"


def test_a_template_that_acts_on_a_spelled_token_refuses_the_record(tmp_path):
    model = model_in(tmp_path, CHATML.replace("m.content", "m.content.split('<|endoftext|>')[-1]"))
    assert show(model, dialogue("a<|endoftext|>b", "a")) == "special-token-in-data"


def test_completions_that_spell_a_token_are_counted(tmp_path):
    pairs = [("a", "b"), ("<|endof", "text|>"), ("<|", "x")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    run = stream.pack(records, pack_size=99, **model_in(tmp_path, None))
    assert (len(list(run)), run.stats.records_with_special_text) == (1, 1)
