"""What is packed otherwise than the data or the options ask is counted and told, and clean data gets no note."""

import json
import logging
from pathlib import Path

import pytest
from public_kit import (
    CALLS,
    GPT2,
    SMOLLM2,
    TEMPLATE,
    assistant,
    chat,
    decoder_of,
    function,
    manifest_of,
    options_of,
    packed,
    shown,
    stock_template,
    stop_after,
    template_of,
    to_folder,
    user,
    wrapped,
    written,
)
from support import EOS, run

import stream

GOOD = chat(user("Q"), assistant("A"))
TEXT, PAIR, IDS = {"text": "T"}, {"prompt": "Q", "completion": "A"}, {"input_ids": [1, 2, 3]}
TOOLS = [wrapped(function("train", "line"))]
CALLING = assistant("Wait.", tool_calls=[{"name": "train", "arguments": {"line": "S"}}])
THINKING = chat(user("Q"), assistant("A", reasoning_content="why"))
THINKING_TWICE = chat(*THINKING["messages"], user("More"), assistant("B", reasoning_content="because"))

BARE = template_of("{{ m.content }}", opening="")
STRIPS_THOUGHTS = template_of("{{ m.content.split('</think>')[-1] }}")
LAST_THOUGHT = template_of("{% if loop.last and m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}")
EMPTIES_THOUGHTS = template_of(
    "{% if m.role == 'assistant' %}<think>{{ m.thinking if loop.last }}</think>{% endif %}{{ m.content }}"
)
CALLS_OR_TEXT = template_of("{{ m.content if not m.tool_calls }}" + CALLS)
EFFORT = template_of(opening="effort {{ effort | default('mid') }}, thinking {{ enable_thinking | default(true) }}\n")

# The vocabulary of `model`: ASCII, and then these.
SPECIALS = ["<s>", "</s>", "<|im_end|>"]
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(adds_bos=False, normalizer=None, added=(), **config):
    """A model folder with one token for each character."""
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    second = {"Sequence": {"id": "B", "type_id": 1}}
    processor = {"type": "TemplateProcessing", "single": [bos, text], "pair": [bos, text, second]}
    processor["special_tokens"] = {"<s>": {"id": "<s>", "ids": [128], "tokens": ["<s>"]}}
    vocab = {token: id for id, token in enumerate([*map(chr, range(128)), *SPECIALS])}
    definition = {
        "version": "1.0",
        "added_tokens": [*({"id": vocab[token], "content": token, **FLAGS} for token in SPECIALS), *added],
        "normalizer": normalizer,
        "pre_tokenizer": None,
        "post_processor": processor if adds_bos else None,
        "decoder": None,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    Path("model").mkdir(exist_ok=True)
    Path("model/tokenizer.json").write_text(json.dumps(definition))
    Path("model/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | config))
    return "./model"


def spelled(ids):
    return "".join(chr(id) if id < 128 else SPECIALS[id - 128] for id in ids)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def case(kind, advice, record, template=TEMPLATE, config=None, **options):
    return pytest.param(kind, advice, record, config, options | {"template": template}, id=kind)


NOTED = [
    case("not-as-chat", "as_chat", PAIR, None, {"chat_template": TEMPLATE}),
    case(
        "field-unused", "as_chat would use 'system', 'history'", PAIR | {"system": "S", "history": [["a", "b"]]}, None
    ),
    case("field-unused", "ignore_fields", chat({"role": "system", "content": "S"}, *GOOD["messages"], system="Z")),
    case("weight-not-applied", "round the weights", chat(user("Q"), assistant("A", weight=0.5))),
    case("weight-not-applied", "'sample_weight' is 2", GOOD | {"sample_weight": 2}),
    case("switch-not-applied", "train_on='all'", chat(user("Q", train=True), assistant("A"))),
    case("switch-not-applied", "train_on='all'", chat(user("Q"), assistant("A", train=False)), train_on="all"),
    case("last-reasoning-lost", "chat_template", THINKING, BARE),
    case("last-reasoning-lost", "chat_template", chat(user("Q"), assistant("<think>why</think>A")), STRIPS_THOUGHTS),
    case("earlier-reasoning-lost", "train_on='last'", THINKING_TWICE, LAST_THOUGHT),
    case("empty-reasoning-trained", "train_on='last'", THINKING_TWICE, EMPTIES_THOUGHTS),
    case("context-reasoning-lost", "no change is needed", THINKING_TWICE, EMPTIES_THOUGHTS, train_on="last"),
    case("text-lost", "a turn of its own", chat(user("Q"), CALLING), CALLS_OR_TEXT),
    case("tools-lost", "system turn", GOOD | {"tools": TOOLS}, BARE),
    case("variable-unread", "'efort'", GOOD | {"chat_template_kwargs": {"efort": "low"}}, EFFORT),
    case("markers-not-tokens", "no stop token is trained", GOOD, template_of(end="<|done|>")),
    case("markers-not-tokens", "<|begin|>", GOOD, template_of(opening="<|begin|>")),
    case("eos-is-chat-terminator", "try eos '</s>'", TEXT, None, {"eos_token": "<|im_end|>"}),
    case("config-disagrees", "pass bos or no_bos", TEXT, None, {"add_bos_token": True}),
    case("config-disagrees", "pass bos or no_bos", TEXT, None, {"add_bos_token": False, "adds_bos": True}),
]


@pytest.mark.parametrize(("kind", "advice", "record", "config", "options"), NOTED)
def test_each_kind_is_counted_explained_and_logged_once(caplog, kind, advice, record, config, options):
    stats = packed(written([record] * 3), tokenizer=model(**config or {}), **options).stats
    assert (stats.records_packed, stats.records_noted) == (3, {kind: 3})
    [note], [warning] = stats.notes, warnings_in(caplog)
    assert note.startswith("3 records: ") and advice in note and "in.jsonl line 1" in note
    assert note.removeprefix("3 records: ") in warning


def test_the_summary_and_the_stats_file_hold_each_note():
    lossy = chat(user("Q"), assistant("A", reasoning_content="why", weight=2), tools=TOOLS)
    Path("chat.jinja").write_text(BARE)
    flags = ["--tokenizer=bytes", "--pack-size=99", "--chat-template=chat.jinja", "--stats=stats.json"]
    done = run("pack", written([GOOD, THINKING, lossy, GOOD | {"label": False}]), *flags)
    stats = json.loads(Path("stats.json").read_text())
    assert done.returncode == 0
    assert stats["records_noted"] == {"last-reasoning-lost": 2, "weight-not-applied": 1, "tools-lost": 1}
    assert stats["first_noted"]["last-reasoning-lost"].startswith("in.jsonl line 2")
    assert len(stats["notes"]) == 4  # One is for the rating.
    for note in stats["notes"]:
        assert f"note     {note}\n" in done.stderr.decode()


@pytest.mark.parametrize(
    ("kind", "record", "tokenizer", "name"),
    [
        ("last-reasoning-lost", THINKING, SMOLLM2, None),
        ("tools-lost", GOOD | {"tools": TOOLS}, SMOLLM2, None),
        ("not-as-chat", {"instruction": "Q", "output": "A"}, SMOLLM2, None),
        ("eos-is-chat-terminator", TEXT, SMOLLM2, None),
        ("empty-reasoning-trained", THINKING_TWICE, SMOLLM2, "nemotron_3_nano"),
        ("markers-not-tokens", {"instruction": "Q", "output": "A"}, GPT2, "llama3"),
    ],
)
def test_what_real_models_lose_is_noted(kind, record, tokenizer, name):
    assert packed([record], name and stock_template(name), tokenizer=tokenizer).stats.records_noted == {kind: 1}


def test_a_record_counts_once_and_only_if_it_is_packed():
    overlong = chat(user("Q" * 99), assistant("A", reasoning_content="why", weight=2))
    twice = chat(*[user("Q"), assistant("A", weight=2)] * 2)
    records = [overlong, THINKING | {"weight": 2, "images": ["a.png"]}, THINKING | {"label": False}, GOOD, twice]
    stats = packed(written(records), BARE, pack_size=64, on_error="skip").stats
    assert stats.records_dropped == {"overlong": 1, "non-text-content": 1, "rated-false": 1}
    assert stats.records_noted == {"weight-not-applied": 1}
    assert stats.first_noted["weight-not-applied"].startswith("in.jsonl line 5")


def test_resuming_changes_no_count():
    records, options = [GOOD, THINKING, GOOD | {"weight": 2}] * 4, options_of(BARE, pack_size=64, part_bins=2)
    unbroken = to_folder(iter(records), "whole", **options)
    for count in (2, 7):
        stop_after(count, records, "out", **options)
    assert unbroken.records_noted == {"last-reasoning-lost": 4, "weight-not-applied": 4}
    assert to_folder(iter(records), "out", **options) == unbroken


@pytest.mark.parametrize(
    ("records", "template", "options"),
    [
        ([TEXT], None, {}),
        ([TEXT], None, {"tokenizer": GPT2}),
        ([TEXT], None, {"tokenizer": SMOLLM2, "eos": "<|endoftext|>"}),
        ([IDS], None, {"tokenizer": None}),
        ([PAIR, {"system": "S", "instruction": "Q", "output": "A", "history": []}], None, {}),
        ([GOOD, PAIR], None, {"tokenizer": SMOLLM2, "as_chat": True}),
        ([GOOD | {"id": 7, "source": "web", "tools": [], "label": True}], BARE, {}),
        ([THINKING_TWICE, chat(user("Q"), CALLING, tools=TOOLS)], TEMPLATE, {}),
        ([chat(user("Q", weight=0), assistant("<think>why</think>A", weight=1))], BARE, {}),
        ([THINKING, chat(user("Q"), assistant("A", reasoning_content=""))], EMPTIES_THOUGHTS, {}),
    ],
)
def test_clean_data_gets_no_note(caplog, records, template, options):
    stats = packed(records, template, **options).stats
    assert (stats.records_packed, stats.records_noted, stats.notes) == (len(records), {}, [])
    assert not warnings_in(caplog)


def test_a_record_s_variables_override_those_of_the_run_for_that_record_alone():
    own = [{"effort": "high"}, None, json.dumps({"effort": "low"}), {"effort": None, "enable_thinking": False}]
    records = [*(GOOD | {"chat_template_kwargs": each} for each in own), GOOD | {"enable_thinking": False}]
    result = packed(records, EFFORT, template_vars={"effort": "usual"})
    expected = [("high", True), ("usual", True), ("low", True), ("usual", False), ("usual", False)]
    assert result.shown() == [f"effort {a}, thinking {b}\nuser: Q¶\nassistant: «A¶»\n" for a, b in expected]
    assert not result.stats.notes


def test_a_record_s_variables_reach_a_stock_template():
    records = [GOOD | {"chat_template_kwargs": {"reasoning_effort": effort}} for effort in ("low", "high")]
    low, high = packed(records, stock_template("gptoss")).shown()
    assert "Reasoning: low" in low and high == low.replace("Reasoning: low", "Reasoning: high")


def test_a_special_token_spelled_in_a_variable_stays_text():
    record = GOOD | {"chat_template_kwargs": {"effort": "a<|endoftext|>b"}}
    result = packed([record], EFFORT)
    assert result.shown()[0].startswith("effort a<|endoftext|>b,")
    assert (result.ids[0].count(EOS), result.stats.records_with_special_text) == (2, 1)
    assert shown(record, EFFORT, parse_special=True).startswith("effort a¶b,")


def test_a_default_system_turn_is_not_trained_when_the_assistant_speaks_first():
    record = chat(assistant("Welcome."), user("Thanks."), assistant("Sit down."))
    [text] = packed([record], None, tokenizer=SMOLLM2).shown(decoder_of(SMOLLM2))
    system, _, turns = text.partition("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nYou are") and "«" not in system
    assert turns == (
        "<|im_start|>assistant\n«Welcome.<|im_end|>»\n"
        "<|im_start|>user\nThanks.<|im_end|>\n"
        "<|im_start|>assistant\n«Sit down.<|im_end|>»\n"
    )


PREFERENCE = {"prompt": "Q", "chosen": "A", "rejected": "B"}
# The flag, its options, a record on which it is idle, and a record and further options with which it acts.
IDLE = [
    ("as_chat", {"as_chat": True}, GOOD, PAIR, {}),
    ("chat_template", {"template": BARE}, TEXT, PAIR, {}),
    ("template_vars", {"template_vars": {"effort": "low"}}, TEXT, GOOD, {}),
    ("template_vars", {"template_vars": {"m2": 1}}, GOOD, GOOD, {"template": "{{ m2 }}" + BARE}),
    ("template_date", {"template_date": "2025-01-31"}, TEXT, GOOD, {"template": "{{ strftime_now('%Y') }}" + BARE}),
    ("train_on", {"train_on": "last"}, TEXT, THINKING_TWICE, {}),
    ("train_on", {"train_on": "all"}, TEXT, GOOD, {}),
    ("train_on", {"train_on": "chosen"}, GOOD, PREFERENCE, {"as_chat": True}),
    ("ignore_fields", {"ignore_fields": "label"}, TEXT, GOOD | {"label": 0}, {}),
    ("no_eos", {"no_eos": True}, GOOD, TEXT, {}),
    ("bos", {"bos": True}, IDS, TEXT, {}),
    ("no_bos", {"no_bos": True}, IDS, GOOD, {"template": "{{ bos_token }}" + BARE}),
    ("normalize", {"normalize": "lowercase"}, IDS, TEXT, {}),
    ("parse_special", {"parse_special": True}, IDS, {"text": "a</s>b"}, {}),
    ("seed", {"seed": 3}, TEXT, TEXT, {"shuffle": 4}),
    ("pad_id", {"pad_id": 3}, TEXT, TEXT, {"align": 4}),
    ("open_bins", {"open_bins": 3, "strategy": "sequential"}, TEXT, TEXT, {"strategy": "first-fit"}),
]


@pytest.mark.parametrize(("flag", "options", "idle", "affected", "more"), IDLE, ids=[each[0] for each in IDLE])
def test_an_option_is_warned_of_only_where_it_has_no_effect(caplog, flag, options, idle, affected, more):
    options = {"template": None, "tokenizer": model(chat_template=EFFORT)} | options
    packed([affected], **options | more)
    assert not warnings_in(caplog)
    packed([idle] * 2, **options)
    [warning] = warnings_in(caplog)
    assert warning.startswith(flag) and "has no effect" in warning


def test_an_option_that_acts_on_only_the_last_of_many_records_is_not_warned_of(caplog):
    assert packed([*[GOOD] * 1500, PAIR], as_chat=True).stats.records_packed == 1501
    assert not warnings_in(caplog)


PARSED = {"parse_special": True}
OPENED = "{{ bos_token }}" + BARE
TURNS = "user: Q</s>\nassistant: «A</s>»\n"


@pytest.mark.parametrize(
    ("adds_bos", "record", "options", "expected"),
    [
        (True, TEXT, {}, "«<s>T</s>»"),
        (True, TEXT, {"bos": True}, "«<s>T</s>»"),
        (True, TEXT, {"no_bos": True}, "«T</s>»"),
        (True, TEXT, {"no_eos": True}, "«<s>T»"),
        (False, TEXT, {}, "«T</s>»"),
        (False, TEXT, {"bos": True}, "«<s>T</s>»"),
        (True, {"text": "<s>T</s>"}, PARSED, "«<s>T</s>»"),
        (True, {"text": "<s>T"}, PARSED, "«<s>T</s>»"),
        (True, {"text": "T</s>\n"}, PARSED, "«<s>T</s>\n»"),
        (True, {"text": "T</s>U"}, PARSED, "«<s>T</s>U</s>»"),
        (False, {"text": "<s>T</s>"}, PARSED | {"bos": True}, "«<s>T</s>»"),
        (True, {"prompt": "<s>Q", "completion": "A</s>"}, PARSED, "<s>Q«A</s>»"),
        (False, PAIR, {"bos": True}, "<s>Q«A</s>»"),
        (True, PAIR, {"no_bos": True}, "Q«A</s>»"),
        (True, GOOD, {"template": BARE}, TURNS),
        (False, GOOD, {"template": BARE, "bos": True}, "<s>" + TURNS),
        (True, GOOD, {"template": OPENED}, "<s>" + TURNS),
        (True, GOOD, {"template": OPENED, "bos": True}, "<s>" + TURNS),
        (True, GOOD, {"template": OPENED, "no_bos": True}, TURNS),
        (True, chat(user("Q"), assistant("A</s>")), PARSED | {"template": BARE}, TURNS),
    ],
)
def test_bos_and_eos_are_added_as_asked_and_never_doubled(adds_bos, record, options, expected):
    result = packed([record], **{"template": None} | options, tokenizer=model(adds_bos))
    assert result.shown(spelled) == [expected]
    assert result.ids[0].count(128) + result.ids[0].count(129) == expected.count("s>")


def test_spelled_ends_that_stay_text_do_not_stand_for_the_real_ones():
    assert packed([{"text": "<s>T</s>"}], None, tokenizer=model(True)).ids == [[128, *b"<s>T</s>", 129]]


@pytest.mark.parametrize("options", [{"bos": True}, {"no_bos": True}])
def test_a_flag_settles_what_the_config_disputes(options):
    assert not packed([TEXT], None, tokenizer=model(add_bos_token=True), **options).stats.notes


@pytest.mark.parametrize(
    ("options", "message"), [({"bos": True, "no_bos": True}, "contradict"), ({"bos": True}, "names no BOS")]
)
def test_a_bos_that_cannot_be_added_is_refused(options, message):
    with pytest.raises(stream.SettingsError, match=message):
        packed([TEXT], None, **options)


@pytest.mark.parametrize(("flags", "bos", "eos"), [(["--bos"], "<s>", "</s>"), (["--no-bos", "--no-eos"], "", "")])
def test_the_summary_shows_both_ends(flags, bos, eos):
    done = run("pack", written([TEXT]), "--tokenizer", model(True), "--pack-size=9", "--stats=stats.json", *flags)
    assert f"ends     BOS {bos or 'none'}, EOS {eos or 'none'}\n" in done.stderr.decode()
    stats = json.loads(Path("stats.json").read_text())
    assert (stats["bos"], stats["eos"]) == (bos, eos)


@pytest.mark.parametrize(
    ("normalizer", "prompt", "ids"),
    [
        ({"type": "Lowercase"}, "Q<Note>", [*b"q", 131, *b"a", 129]),
        ({"type": "Lowercase"}, "Q", [*b"qa", 129]),
        ({"type": "Prepend", "prepend": " "}, "Q", [*b" QA", 129]),
    ],
)
def test_an_added_token_that_the_normalizer_changes_is_in_the_vocabulary(normalizer, prompt, ids):
    token = {"id": 131, "content": "<Note>", **FLAGS, "normalized": True, "special": False}
    tokenizer = model(normalizer=normalizer, added=[token])
    to_folder([PAIR | {"prompt": prompt}], "out", tokenizer=tokenizer, pack_size=9)
    [row] = stream.BinReader("out")
    assert row.input_ids.tolist() == ids
    assert row.labels.tolist() == [-100] * (len(ids) - 2) + ids[-2:]
    assert manifest_of("out")["layout"]["vocab_size"] == 132
