"""`streampack lengths`, against what packing then does."""

import json
import signal
from pathlib import Path

import pytest
from public_kit import written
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


@pytest.mark.parametrize(
    ("records", "options"),
    [(TEXTS, {}), (TEXTS, {"format": "nemo"}), (TEXTS, {"align": 100}), (PAIRS, {}), (MASKED, {})],
)
def test_it_foretells_what_packing_loses(records, options):
    options = {"tokenizer": "bytes", "engine": "tokenizers"} | options
    report, _ = measured(written(records), *(f"--{name}={value}" for name, value in options.items()))
    whole, dropped, cut = (
        stream.pack_to_folder_sync("in.jsonl", f"{policy}{size}", pack_size=size, overlong=policy, **options)
        for size, policy in [(4096, "drop"), (512, "drop"), (512, "truncate")]
    )
    assert (report["records"], report["tokens"]) == (whole.records_packed, whole.tokens_out)
    assert report["records_dropped"] == whole.records_dropped
    assert report["pack_sizes"]["512"] == {
        "records_over": dropped.records_dropped["overlong"],
        "tokens_dropped": whole.tokens_out - dropped.tokens_out,
        "tokens_cut": whole.tokens_out - cut.tokens_out,
    }


def test_percentiles_and_the_row_of_the_given_pack_size():
    report, text = measured(written(of_lengths(*range(1, 101))), "--pack-size=3000")
    assert report["percentiles"] == {"50": 50, "75": 75, "90": 90, "95": 95, "99": 99, "99.9": 100}
    assert [line.split()[0] for line in text.splitlines() if "(0.0%)" in line] == ["512", "3,000"]


@pytest.mark.parametrize(("sample", "tokens", "is_sample"), [(2, 3, True), (3, 6, False), (4, 6, False)])
def test_a_sample_is_the_first_records(sample, tokens, is_sample):
    report, text = measured(written(of_lengths(1, 2, 3)), "--sample", sample)
    assert (report["tokens"], report["is_sample"], "The first" in text) == (tokens, is_sample, is_sample)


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
