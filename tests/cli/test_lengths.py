"""`streampack lengths`, against what packing then does."""

import json
import signal
import tempfile
from pathlib import Path

import pytest
from public_kit import TEMPLATE, THOUGHT, assistant, chat, options_of, template_of, user, written
from support import jsonl, of_lengths, run, started

import stream

TEXTS = [{"text": "x" * length} for length in (0, 5, 510, 511, 512, 513, 700, 3000)]
PAIRS = [{"prompt": "p" * a, "completion": "c" * b} for a, b in [(5, 5), (9, 600), (511, 9), (512, 9), (900, 9)]]
MASKED = [{"input_ids": [1] * 600, "loss_mask": [0] * zeros + [1] * (600 - zeros)} for zeros in (3, 550, 600)]
MASKED += [{"input_ids": [1, 2], "loss_mask": [0, 1]}]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measured(*arguments):
    result = run("lengths", *arguments, "--stats=report.json")
    assert result.returncode == 0, result.stderr
    return json.loads(Path("report.json").read_text()), result.stdout.decode()


def chats(**answer):
    """Each pair has the lengths of a question and its answer. At a pack size of 512 they meet every fate."""
    talks = [
        [(5, 5)],
        [(9, 40), (9, 50), (9, 60)],
        [(100, 100), (120, 90), (80, 110), (30, 200)],
        [(20, 30), (20, 600), (20, 40)],
        [(600, 9), (9, 9)],
        [(9, 1100)],
        [(10 + number, 40) for number in range(30)],
    ]
    return [
        chat(*(turn for asked, told in talk for turn in (user("q" * asked), assistant("a" * told, **answer))))
        for talk in talks
    ]


# Like Qwen3's, it prints only the last answer's reasoning, so that each answer needs a sequence of its own.
FORGETFUL = template_of("{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}")


@pytest.mark.parametrize(
    ("records", "options"),
    [
        pytest.param(TEXTS, {}, id="texts"),
        pytest.param(TEXTS, {"format": "nemo"}, id="texts for NeMo"),
        pytest.param(TEXTS, {"align": 100}, id="aligned texts"),
        pytest.param(PAIRS, {}, id="completions"),
        pytest.param(PAIRS, {"format": "nemo"}, id="completions for NeMo"),
        pytest.param(PAIRS, {"train_on": "all"}, id="completions trained whole"),
        pytest.param(MASKED, {}, id="masked ids"),
        pytest.param(chats(), {"template": TEMPLATE}, id="chats"),
        pytest.param(chats(), {"template": TEMPLATE, "format": "nemo"}, id="chats for NeMo"),
        pytest.param(chats(), {"template": TEMPLATE, "train_on": "last"}, id="last answers"),
        pytest.param(chats(), {"template": TEMPLATE, "train_on": "all"}, id="chats trained whole"),
        pytest.param(chats(reasoning_content="hm" * 9), {"template": FORGETFUL}, id="chats in several sequences"),
    ],
)
def test_it_foretells_what_packing_loses(records, options):
    options = options_of(**{"template": None} | options)
    del options["pack_size"]
    report, _ = measured(written(records), *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()))

    def packed(size, **choice):
        return stream.pack_to_folder_sync("in.jsonl", tempfile.mkdtemp(dir="."), pack_size=size, **options | choice)

    whole = packed(8192)
    assert (report["records"], report["tokens"]) == (whole.records_packed, whole.tokens_out)
    assert (report["tokens_trained"], report["records_dropped"]) == (whole.tokens_trained, whole.records_dropped)
    assert bool(whole.records_split_by_turns) == ("reasoning_content" in str(records))
    for size in (512, 1024):
        runs = {
            "split": packed(size, overlong="split", on_error="skip"),
            "truncate": packed(size, overlong="truncate"),
            "drop": packed(size, overlong="drop"),
        }
        lost = {choice: stats.trained_tokens_lost for choice, stats in runs.items()}
        over = runs["drop"].records_dropped.get("overlong", 0)
        assert report["pack_sizes"][str(size)] == {"records_over": over, "trained_tokens_lost": lost}
        assert lost == {choice: whole.tokens_trained - stats.tokens_trained for choice, stats in runs.items()}
        assert lost["drop"] or size > 512


def test_the_table_has_each_loss_as_a_share_of_the_trained_tokens():
    _, text = measured(written(PAIRS[:2]), "--tokenizer=bytes")
    assert "2 records, 621 tokens, 607 of them trained" in text
    [row] = [line for line in text.splitlines() if line.split()[:1] == ["512"] and "%)" in line]
    assert " ".join(row.split()) == "512 1 (50.0%) 601 (99.0%) 98 (16.1%) 601 (99.0%)"
    assert "--on-error skip" in text


def test_percentiles_and_the_row_of_the_given_pack_size():
    report, text = measured(written(of_lengths(*range(1, 101))), "--pack-size=3000")
    assert report["percentiles"] == {"50": 50, "75": 75, "90": 90, "95": 95, "99": 99, "99.9": 100}
    assert [line.split()[0] for line in text.splitlines() if "(0.0%)" in line] == ["512", "3,000"]


@pytest.mark.parametrize(("sample", "tokens", "is_sample"), [(2, 10, True), (3, 15, False), (4, 15, False)])
def test_a_sample_has_so_many_records(sample, tokens, is_sample):
    report, text = measured(written(of_lengths(5, 5, 5)), "--sample", sample)
    assert (report["tokens"], report["is_sample"], "A sample of" in text) == (tokens, is_sample, is_sample)


def test_samples_of_several_sources_are_not_pooled():
    mix = [{"name": name, "inputs": written(of_lengths(5, 5, 5))} for name in "ab"]
    Path("mix.yaml").write_text(json.dumps({"mix": mix}))
    report, text = measured("--recipe=mix.yaml", "--sample=2")
    assert (report.keys(), "all sources" in text) == ({"is_sample", "by_source"}, False)


def test_a_recipe_is_measured_by_source_and_nothing_else_is_written():
    written([{"text": "x" * 512, "body": "ab"}])
    mix = [{"name": "a", "inputs": "in.jsonl", "epochs": 3}, {"name": "b", "inputs": "in.jsonl", "text_field": "body"}]
    unused = {"max_tokens": 1, "validation": 0.9, "rejects": "r.jsonl", "stats": "s.json", "overlong": "error"}
    Path("mix.yaml").write_text(json.dumps({"tokenizer": "bytes", "output": "out.npy", "mix": mix} | unused))
    report, _ = measured("--recipe=mix.yaml")
    assert {name: each["tokens"] for name, each in report["by_source"].items()} == {"a": 513, "b": 3}
    assert report["pack_sizes"]["512"]["records_over"] == 0  # A bin of NeMo's holds one token more.
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "mix.yaml", "report.json"]


def test_the_report_cannot_replace_an_input():
    result = run("lengths", written(of_lengths(1)), "--stats=in.jsonl")
    assert b"would be overwritten" in result.stderr
    assert Path("in.jsonl").read_bytes() == jsonl(of_lengths(1))


def test_ctrl_c_ends_it_quietly():
    with started("lengths") as process:
        process.stdin.write(jsonl(of_lengths(1000) * 200))  # More than a pipe holds, so it is being read.
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stdout.read(), process.stderr.read()) == (130, b"", b"")
