"""Preference pairs and weights in the loss, from records to rows and back."""

import itertools
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from inside_kit import FolderRun, Stopped, faults_in, read_in_batches_of
from public_kit import assistant, user, written
from support import jsonl, run

import stream
from stream import Recipe, RecipeSource

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content and loop.last %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}<|endoftext|>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHATS = {"tokenizer": "bytes", "pack_size": 256, "chat_template": "chat.jinja"}
PAIRS = CHATS | {"train_on": "pairs"}
EARLIER = [user("Hi"), assistant("Hello"), user("2+2?")]
GOOD, BAD = assistant("Four"), assistant("5")
SPELLINGS = {
    "strings": {"prompt": "2+2?", "chosen": "Four", "rejected": "5"},
    "whole texts": {"prompt": "2+2?", "chosen": "2+2?Four", "rejected": "2+2?5"},
    "turns": {"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]},
    "whole conversations": {"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
    "beside the chosen conversation": {
        "prompt": "Hi",
        "messages": [*EARLIER, GOOD],
        "chosen": [*EARLIER, GOOD],
        "rejected": [*EARLIER, BAD],
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "2+2?"}],
        "chosen": {"from": "gpt", "value": "Four"},
        "rejected": {"from": "gpt", "value": "5"},
    },
    "alpaca": {"instruction": "Add", "input": "2+2?", "system": "Be brief", "chosen": "Four", "rejected": "5"},
    "openai": {"input": {"messages": EARLIER}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "anthropic": {"chosen": "\n\nHuman: 2+2?\n\nAssistant: Four", "rejected": "\n\nHuman: 2+2?\n\nAssistant: 5"},
    "a rejected response": {"messages": [*EARLIER, GOOD], "rejected_response": "5"},
    "rejected messages": {"messages": [*EARLIER, GOOD], "rejected_messages": [*EARLIER, BAD]},
    "a rejected completion": {"prompt": "2+2?", "completion": "Four", "rejected": "5"},
}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chat.jinja").write_text(TEMPLATE)


def spelled(ids):
    return "".join("$" if token == 256 else chr(token) for token in ids)


def sides_of(packed):
    """The text of each sequence, and its trained text."""
    spans = zip(packed.cu_seqlens.tolist(), packed.real_lengths.tolist(), strict=False)
    cut = [(packed.input_ids[start : start + real], packed.labels[start : start + real]) for start, real in spans]
    return [(spelled(ids), spelled(labels[labels != -100])) for ids, labels in cut]


def pairs_in(bins):
    found = []
    for packed in bins:
        sides = sides_of(packed)
        found += zip(sides[::2], sides[1::2], packed.margins.tolist(), strict=True)
    return sorted(found)


def some_pairs(count=200):
    rng = random.Random(0)
    answers = [("y" * rng.randint(1, 40), "n" * rng.randint(1, 40)) for _ in range(count)]
    return [
        {"prompt": f"Q{number // 2}", "chosen": good, "rejected": bad, "margin": number / 4}
        for number, (good, bad) in enumerate(answers)
    ]


def expected_of(records):
    def side(record, key):
        return f"<user>{record['prompt']}$<assistant>{record[key]}$", f"{record[key]}$"

    return sorted((side(each, "chosen"), side(each, "rejected"), each["margin"]) for each in records)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_side_is_what_it_would_be_alone(name):
    [alone] = sides_of(*stream.pack([SPELLINGS[name]], **CHATS, train_on="chosen"))
    [(chosen, rejected, margin)] = pairs_in(stream.pack([SPELLINGS[name]], **PAIRS))
    assert (chosen, margin) == (alone, 0) and chosen[1] == "Four$"
    assert rejected == (alone[0].replace("Four", "5"), "5$")


def test_a_tool_loop_that_both_sides_share_is_their_prompt():
    loop = [user("Q"), assistant("Look"), {"role": "tool", "content": "4"}]
    for record in (
        {"messages": [*loop, GOOD], "rejected_response": "5"},
        {"chosen": [*loop, GOOD], "rejected": [*loop, BAD]},
    ):
        [(chosen, rejected, _)] = pairs_in(stream.pack([record], **PAIRS))
        assert (chosen[1], rejected) == ("Four$", (chosen[0].replace("Four", "5"), "5$"))


def test_both_sides_follow_one_thinking_mode():
    Path("chat.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}<|endoftext|>{% endfor %}{% if add_generation_prompt %}<assistant><think>"
        "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
    )
    record = {"prompt": "Q", "chosen": "<think>why</think>A", "rejected": "B"}
    with pytest.raises(stream.DataError, match="different prompts, as when only one has reasoning"):
        list(stream.pack([record], **PAIRS))
    [(chosen, rejected, _)] = pairs_in(stream.pack([record], **PAIRS, template_vars={"enable_thinking": True}))
    assert (chosen[1], rejected[1]) == ("why</think>A$", "</think>B$")


def test_plain_text_makes_pairs_too():
    [(chosen, rejected, _)] = pairs_in(stream.pack([SPELLINGS["strings"]], **PAIRS | {"chat_template": None}))
    assert (chosen, rejected) == (("2+2?Four$", "Four$"), ("2+2?5$", "5$"))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": [*EARLIER, GOOD]}, "missing-field"),
        ({"prompt": "Q", "chosen": "A"}, "missing-field"),
        (SPELLINGS["turns"] | {"context": "Four"}, "unused-field"),
        (SPELLINGS["strings"] | {"chosen_reasoning": "Add them"}, "unused-field"),
        ({"chosen": [user("Q"), GOOD], "rejected": [user("Another"), BAD]}, "prompts-differ"),
        (SPELLINGS["strings"] | {"margin": "wide"}, "wrong-type"),
        (SPELLINGS["strings"] | {"rejected": "5" * 240}, "overlong"),
    ],
)
def test_what_is_no_whole_pair_stops_the_run_or_is_left_out_as_one(record, reason):
    records = [SPELLINGS["strings"], record, SPELLINGS["turns"]]
    with pytest.raises(stream.DataError, match="record 2"):
        list(stream.pack(records, **PAIRS))
    with stream.pack(records, **PAIRS, on_error="skip") as packing:
        assert len(pairs_in(packing)) == 2
    stats = packing.stats
    assert (stats.records_dropped, stats.sequences) == ({reason: 1}, 4)
    assert stats.tokens_in == stats.tokens_out + stats.tokens_dropped


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_pair_is_placed_shuffled_held_out_resumed_and_repacked_as_one(format, monkeypatch):
    records, options = some_pairs(), PAIRS | {"format": format, "shuffle": 9, "validation": 0.2, "part_bins": 20}
    options |= {"open_bins": 4, "align": 4, "sources": True}
    read_in_batches_of(16, monkeypatch)
    with pytest.raises(Stopped):
        FolderRun(source := written(records), "out", lambda stats: stats.records_read > 90, **options).result()
    stream.pack_to_folder_sync(source, "out", **options)
    stream.pack_to_folder_sync("out", "again", pack_size=512)
    for folder in ("out", "again"):
        train, held = (pairs_in(stream.BinDataset(folder, split=split)) for split in ("train", "validation"))
        assert sorted(train + held) == expected_of(records) and 20 < len(held) < 70 and not faults_in(folder)
        assert not {each[0][0].split("$")[0] for each in train} & {each[0][0].split("$")[0] for each in held}
    stream.pack_to_file_sync("again/part-*", "plain.jsonl", pack_size=300)
    assert pairs_in(stream.pack("plain.jsonl", pack_size=256)) == train


def test_workers_recipes_and_budgets_keep_pairs_whole():
    records = some_pairs()
    assert pairs_in(stream.pack(records, **PAIRS, workers=2)) == expected_of(records)
    recipe = Recipe([RecipeSource("a", records[:100], weight=3), RecipeSource("b", records[100:], weight=1)])
    found = pairs_in(stream.pack(recipe, **PAIRS, max_tokens=5000))
    assert set(found) < set(expected_of(records)) and len(found) > 40


def test_pairs_go_with_nothing_that_would_part_them_or_train_both_sides():
    for options, message in [
        ({"format": "nemo"}, "no place for preference pairs"),
        ({"format": "megatron"}, "no place for preference pairs"),
        ({"max_sequences": 4}, "take no max_sequences"),
        ({"loss_weights": "record"}, "take no loss_weights"),
    ]:
        with pytest.raises(stream.SettingsError, match=message):
            stream.pack_to_folder_sync(some_pairs(2), "out", **PAIRS | options)
    stream.pack_to_folder_sync(some_pairs(4), "pairs", **PAIRS)
    stream.pack_to_folder_sync([{"messages": [*EARLIER, GOOD]}], "chats", **CHATS)
    with pytest.raises(stream.SettingsError, match="no place for preference pairs"):
        stream.pack_to_folder_sync("pairs", "out", pack_size=256, format="bridge")
    for inputs in (["pairs", "chats"], ["chats", "pairs"]):
        with pytest.raises(stream.DataError, match="pairs and other records cannot share"):
            list(stream.pack(inputs, pack_size=256))
    with pytest.raises(stream.DataError, match="packed already"):
        list(stream.pack("pairs", pack_size=256, prepare=lambda record: record))


def test_the_commands_know_pairs():
    flags = "--tokenizer", "bytes", "--chat-template", "chat.jinja", "--train-on", "pairs"
    written([{"prompt": "Q", "chosen": "y" * 300, "rejected": "n" * 300, "margin": 1.5}])
    assert run("lengths", "in.jsonl", *flags, "--stats", "lengths.json").returncode == 0
    report = json.loads(Path("lengths.json").read_text())
    assert (report["records"], report["percentiles"]["50"], report["pack_sizes"]["512"]["records_over"]) == (1, 640, 1)
    assert run("pack", "in.jsonl", *flags, "--pack-size", 1024, "-o", "out.jsonl").returncode == 0
    shown = run("inspect", "out.jsonl").stdout.decode()
    assert "sequence 0, pair 0 chosen:" in shown and "pair 0 rejected, margin 1.5:" in shown and "1 pairs" in shown
    row = json.loads(Path("out.jsonl").read_text())
    Path("odd.jsonl").write_bytes(jsonl([row | {"margins": [1.5, 0.0]}]))
    assert (run("verify", "out.jsonl").returncode, run("verify", "odd.jsonl").returncode) == (0, 1)


def weighed(bins):
    """Each sequence as runs of trained text, each with its weight."""
    found = []
    for packed in bins:
        for start, end in itertools.pairwise(packed.cu_seqlens.tolist()):
            tokens = zip(packed.to_dict()["loss_weights"][start:end], packed.input_ids[start:end].tolist(), strict=True)
            runs = [
                (weight, spelled(token for _, token in own))
                for weight, own in itertools.groupby(tokens, lambda each: each[0])
            ]
            found.append([(text, weight) for weight, text in runs if weight])
        assert ((np.array(packed.to_dict()["loss_weights"]) > 0) == (packed.labels != -100)).all()
    return found


def parts(*weighted):
    return [{"type": "text", "text": text, "weight": weight} for text, weight in weighted]


WEIGHTED = {
    "no weight": ({"messages": [user("Q"), GOOD]}, [[("Four$", 1)]]),
    "a record": ({"messages": [user("Q"), GOOD], "sample_weight": 2.5}, [[("Four$", 2.5)]]),
    "a prompt and its answer": ({"prompt": "Q", "completion": "A", "weight": "0.5"}, [[("A$", 0.5)]]),
    "a text": ({"text": "abc", "weight": 3}, [[("bc$", 3)]]),
    "ids": ({"input_ids": [97, 98, 99], "loss_weights": [1, 0.5, 2], "weight": 2}, [[("b", 1), ("c", 4)]]),
    "turns": (
        {"messages": [user("Q"), assistant("A") | {"weight": 0.25}, user("R"), GOOD | {"loss_scale": 4}], "weight": 2},
        [[("A$", 0.5), ("Four$", 8)]],
    ),
    "a list for the turns": (
        {"messages": [*EARLIER, GOOD], "loss_weight": [0.5, 2]},
        [[("Hello$", 0.5), ("Four$", 2)]],
    ),
    "parts": (
        {"messages": [user("Q"), assistant(parts(("ab", 3), ("cd", 0), ("ef", 0.5), ("gh", 1))) | {"weight": 2}]},
        [[("ab", 6), ("ef", 1), ("gh$", 2)]],
    ),
    "an empty answer": ({"messages": [user("Q"), assistant("") | {"sample_weight": 2}]}, [[("$", 2)]]),
    "a weight for the reasoning": (
        {"messages": [user("Q"), assistant("A") | {"reasoning": "why", "reasoning_weight": 0.5, "weight": 4}]},
        [[("(", 4), ("why", 2), (")A$", 4)]],
    ),
    "answers that need a sequence each": (
        {"messages": [user("Q"), assistant("A") | {"reasoning": "t", "weight": 3}, user("R"), GOOD | {"weight": 0.5}]},
        [[("(t)A$", 3)], [("Four$", 0.5)]],
    ),
    "reasoning": (
        {
            "messages": [
                user("Q"),
                assistant([{"type": "thinking", "thinking": "why", "weight": 0.5}, *parts(("A", 1))]),
            ]
        },
        [[("(", 1), ("why", 0.5), (")A$", 1)]],
    ),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_the_datas_weights_reach_each_token(name):
    record, expected = WEIGHTED[name]
    assert weighed(stream.pack([record], **CHATS, strategy="sequential", loss_weights="data")) == expected


def test_a_space_at_the_end_of_a_part_does_not_weigh_the_next_word():
    record = {"messages": [user("Q"), assistant(parts(("It is ", 0.5), ("Paris", 1), (" or ", 3), ("not", 1)))]}
    [packed] = stream.pack([record], **CHATS | {"tokenizer": "openai-community/gpt2"}, loss_weights="data")
    assert packed.loss_weights[packed.labels != -100].tolist() == [0.5, 0.5, 1, 3, 1, 1]


def test_a_weight_that_cannot_be_used_stops_the_run():
    record = WEIGHTED["turns"][0]
    with pytest.raises(stream.DataError, match="start anew with loss_weights='data'"):
        list(stream.pack([record], **CHATS))
    for weight in (-1, "inf", "heavy"):
        with pytest.raises(stream.DataError, match="'weight'"):
            list(stream.pack([record | {"weight": weight}], **CHATS, loss_weights="data"))
    with pytest.raises(stream.DataError, match="'loss_scale'"):
        list(stream.pack([{"input_ids": [1, 2], "loss_scale": [0, 2]}], pack_size=4, loss_weights="data"))
    with pytest.raises(stream.DataError, match="'reasoning_weight' is -2"):
        list(stream.pack([{"messages": [user("Q"), GOOD | {"reasoning_weight": -2}]}], **CHATS))
    with pytest.raises(stream.SettingsError, match="no place for weights"):
        stream.pack_to_folder_sync([record], "out", **CHATS, loss_weights="data", format="bridge")


@pytest.mark.parametrize("overlong", ["split", "truncate"])
def test_every_record_counts_alike_however_long_and_in_however_many_sequences(overlong):
    thinking = [
        turn for number in range(9) for turn in (user("Q"), assistant("A" * 9 * number or "A") | {"reasoning": "t"})
    ]
    chats = [{"messages": thinking[:turns]} for turns in (2, 6, 18)]
    recipe = Recipe([RecipeSource("chats", chats), RecipeSource("texts", [{"text": "a" * size} for size in (1, 900)])])
    totals = Counter()
    for packed in stream.pack(recipe, **CHATS, loss_weights="record", overlong=overlong, pad=True):
        weights = np.array(packed.to_dict()["loss_weights"])
        for source, own in zip(packed.sources, np.split(weights, packed.cu_seqlens[1:-1]), strict=True):
            totals[source.line, own.max()] += own.sum()
    assert list(totals.values()) == pytest.approx([1] * 5)


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_weights_are_stored_resumed_and_repacked(format, monkeypatch):
    records = [{"messages": [user("Q"), assistant("A" * (1 + n % 30))], "weight": (1 + n) / 7} for n in range(120)]
    options = CHATS | {"loss_weights": "data", "format": format, "part_bins": 4, "open_bins": 2, "align": 8}
    read_in_batches_of(16, monkeypatch)
    with pytest.raises(Stopped):
        FolderRun(source := written(records), "out", lambda stats: stats.records_read > 50, **options).result()
    stream.pack_to_folder_sync(source, "out", **options)
    stream.pack_to_file_sync("out", "again.jsonl", pack_size=100)
    expected = sorted([("A" * (1 + n % 30) + "$", float(np.float32((1 + n) / 7)))] for n in range(120))
    for bins in (stream.BinDataset("out"), stream.BinReader("again.jsonl"), stream.pack("again.jsonl", pack_size=64)):
        assert sorted(weighed(bins)) == expected
    assert not faults_in("out")
    assert {each.loss_weights for each in stream.pack("out", pack_size=256, ignore_fields="loss_weights")} == {None}
    stream.pack_to_folder_sync([{"messages": [user("Q"), GOOD]}], "plain", **CHATS)
    with pytest.raises(stream.DataError, match="only some records have weights"):
        list(stream.pack(["plain", "out"], pack_size=256))
    assert len(weighed(stream.pack(["plain", "out"], pack_size=256, loss_weights="data"))) == 121
    with pytest.raises(stream.DataError, match="may be a piece of its record"):
        list(stream.pack("plain", pack_size=256, loss_weights="record"))
