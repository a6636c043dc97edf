"""A run that stopped at a bad record goes on with the flag that its message advises. No other run may change so."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from folder_kit import interrupted, pack
from inside_kit import read_in_batches_of
from public_kit import manifest_of, written
from support import rows, run

import stream
from stream import Recipe, RecipeSource

OPTIONS = {"tokenizer": "bytes", "engine": "tokenizers", "pack_size": 16, "open_bins": 2, "template_date": "2026-01-01"}
FOLDER = OPTIONS | {"part_bins": 2}
GOOD = [{"prompt": f"{number:02}", "completion": "c" * (1 + number % 7)} for number in range(40)]


class Remedy(NamedTuple):
    record: dict[str, Any]
    name: str
    value: str

    @property
    def option(self):
        return {self.name: self.value}

    @property
    def flag(self):
        return [f"--{self.name.replace('_', '-')}", self.value]

    def stops(self):
        return pytest.raises(stream.DataError, match=f"line 31: .*{self.name}='{self.value}'")


REMEDIES = [
    Remedy({"prompt": "long", "completion": "x" * 20}, "overlong", "truncate"),
    Remedy({"prompt": "p", "completion": "c", "label": "sport"}, "ignore_fields", "label"),
]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_in_batches_of(4, monkeypatch)
    # In several files, so that a mix has written parts before it stops, whichever source is read first.
    Path("good").mkdir()
    for number in range(10):
        written(GOOD[4 * number : 4 * number + 4], f"good/{number}.jsonl")


@pytest.fixture(params=REMEDIES, ids=lambda each: each.name)
def remedy(request):
    written([*GOOD[:30], request.param.record, *GOOD[31:]], "odd.jsonl")
    return request.param


def to_folder(source, folder="out", **options):
    return stream.pack_to_folder_sync(source, folder, **FOLDER | options)


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def first_part():
    """What shows that a run went on, and did not start afresh."""
    status = min(Path("out").glob("part-*")).stat()
    return status.st_ino, status.st_mtime_ns


def assert_as_if_unbroken():
    assert rows(stream.BinReader("out")) == rows(stream.BinReader("unbroken"))
    verified = run("verify", "out")
    assert verified.returncode == 0, verified.stdout + verified.stderr


def mix(**option):
    return Recipe([RecipeSource("good", "good"), RecipeSource("odd", "odd.jsonl", **option)])


def test_a_folder_goes_on_with_the_flag_in_its_message(remedy):
    command = ["pack", "odd.jsonl", *flags(FOLDER), "--out-dir"]
    stopped = run(*command, "out")
    assert stopped.returncode == 1 and " ".join(remedy.flag) in stopped.stderr.decode()
    begun = first_part()
    for folder in ("out", "unbroken"):
        assert run(*command, folder, *remedy.flag).returncode == 0
    assert first_part() == begun
    assert manifest_of("out") == manifest_of("unbroken")
    assert_as_if_unbroken()


def test_the_added_option_must_then_be_repeated(remedy):
    with remedy.stops():
        to_folder("odd.jsonl")
    finished = to_folder("odd.jsonl", **remedy.option)
    assert to_folder("odd.jsonl", **remedy.option) == finished
    with pytest.raises(stream.ResumeError, match=f"{remedy.name} was"):
        to_folder("odd.jsonl")


def test_a_bad_record_allows_no_other_change(remedy):
    with remedy.stops():
        to_folder("odd.jsonl")
    for name, value in [("train_on", "all"), ("normalize", "lowercase"), ("as_chat", False), ("parse_special", True)]:
        with pytest.raises(stream.ResumeError, match=f"{name} was"):
            to_folder("odd.jsonl", **remedy.option, **{name: value})


def test_more_fields_may_be_ignored_and_none_may_come_back():
    written([*GOOD[:30], GOOD[30] | {"label": "sport"}, *GOOD[31:]], "odd.jsonl")
    with pytest.raises(stream.DataError, match="ignore_fields='label'"):
        to_folder("odd.jsonl", ignore_fields="weight")
    with pytest.raises(stream.ResumeError, match="ignore_fields was"):
        to_folder("odd.jsonl", ignore_fields="label")
    assert to_folder("odd.jsonl", ignore_fields="weight,label").records_packed == 40


@pytest.mark.parametrize("rerun", [["0/2"], ["0/2", "1/2"], ["1/2", "0/2"]], ids=" then ".join)
def test_only_one_of_two_shards_met_the_record(remedy, rerun):
    inputs = [written(GOOD, "good.jsonl"), "odd.jsonl"]
    to_folder(inputs, shard="1/2")
    with remedy.stops():
        to_folder(inputs, shard="0/2")
    begun = first_part()
    for shard in rerun:
        to_folder(inputs, shard=shard, **remedy.option)
    for shard in ("0/2", "1/2"):
        to_folder(inputs, "unbroken", shard=shard, **remedy.option)
    assert first_part() == begun
    assert_as_if_unbroken()


def test_shards_of_which_none_met_a_bad_record_must_agree(remedy):
    to_folder("good", shard="0/2")
    for shard in ("0/2", "1/2"):
        with pytest.raises(stream.ResumeError, match=f"{remedy.name} was"):
            to_folder("good", shard=shard, **remedy.option)


def test_a_shard_that_begins_later_takes_the_option_too(remedy):
    inputs = [written(GOOD, "a.jsonl"), written(GOOD, "b.jsonl"), written([remedy.record, *GOOD], "c.jsonl")]
    to_folder(inputs, "unbroken", shard="0/3", **remedy.option)
    assert json.loads(Path("unbroken/manifest-00000-of-00003.json").read_text())["inputs"][0]["name"] == "c.jsonl"
    to_folder(inputs, shard="1/3")
    with pytest.raises(stream.DataError, match=remedy.name):
        to_folder(inputs, shard="0/3")
    for shard in ("2/3", "0/3"):
        to_folder(inputs, shard=shard, **remedy.option)
    assert run("verify", "out").returncode == 0


@pytest.mark.parametrize("kind", ["files", "recipe", "iterable"])
def test_the_record_may_be_the_first_of_a_file_or_come_from_an_iterable(remedy, kind):
    written([remedy.record, *GOOD], "good/last.jsonl")
    sources = {"files": "good", "recipe": Recipe([RecipeSource("a", "good")]), "iterable": [*GOOD, remedy.record]}
    with pytest.raises(stream.DataError, match=f"{remedy.name}='{remedy.value}'"):
        to_folder(sources[kind])
    begun = first_part()
    for folder in ("out", "unbroken"):
        to_folder(sources[kind], folder, **remedy.option)
    assert first_part() == begun
    assert_as_if_unbroken()


def test_a_second_ignore_fields_on_the_command_line_adds_to_the_first():
    written([*GOOD[:20], GOOD[20] | {"label": "sport"}, *GOOD[21:], GOOD[0] | {"images": ["a.png"]}], "odd.jsonl")
    command = ["pack", "odd.jsonl", *flags(FOLDER), "--out-dir=out"]
    for field in ("label", "images"):
        assert f"pass --ignore-fields {field}" in run(*command).stderr.decode()
        command += ["--ignore-fields", field]
    assert run(*command).returncode == 0
    assert manifest_of("out")["stats"]["records_packed"] == 41


@pytest.mark.parametrize("place", ["run", "source"])
def test_a_recipe_goes_on_with_the_option_on_the_run_or_on_the_source(remedy, place):
    with remedy.stops():
        to_folder(mix())
    begun = first_part()
    for folder in ("out", "unbroken"):
        if place == "run":
            to_folder(mix(), folder, **remedy.option)
        else:
            to_folder(mix(**remedy.option), folder)
    assert first_part() == begun
    assert_as_if_unbroken()


def test_a_recipe_in_a_file_goes_on_with_the_flag_on_the_command_line(remedy):
    sources = [{"name": "good", "inputs": "good"}, {"name": "odd", "inputs": "odd.jsonl"}]
    Path("mix.yaml").write_text(json.dumps(FOLDER | {"mix": sources}))
    command = ["pack", "--recipe=mix.yaml", "--out-dir"]
    with remedy.stops():
        stream.pack_to_folder_sync(stream.load_recipe("mix.yaml"), "out")
    begun = first_part()
    for folder in ("out", "unbroken"):
        assert run(*command, folder, *remedy.flag).returncode == 0
    assert first_part() == begun
    assert_as_if_unbroken()


def test_an_iterator_goes_on_from_the_state_that_it_saved_before(remedy):
    with remedy.stops(), stream.pack("odd.jsonl", **OPTIONS) as stopped:
        first = [next(stopped) for _ in range(3)]
        state = json.loads(json.dumps(stopped.state_dict()))
        list(stopped)
    with stream.pack("odd.jsonl", **OPTIONS, **remedy.option) as resumed:
        resumed.load_state_dict(state)
        assert rows([*first, *resumed]) == rows(stream.pack("odd.jsonl", **OPTIONS, **remedy.option))


@pytest.mark.parametrize("is_finished", [False, True], ids=["interrupted", "finished"])
@pytest.mark.parametrize("place", ["plain", "run", "source"])
def test_a_folder_that_met_no_bad_record_refuses_the_option(remedy, is_finished, place):
    written(GOOD, "odd.jsonl")
    source = "odd.jsonl" if place == "plain" else mix()
    pack(source=source) if is_finished else interrupted(source=source)
    assert manifest_of("out")["complete"] is is_finished
    with pytest.raises(stream.ResumeError, match=f"{remedy.name}( of 'odd')? was"):
        pack(source=mix(**remedy.option)) if place == "source" else pack(source=source, **remedy.option)


def test_a_folder_that_was_finished_after_a_bad_record_refuses_another_option():
    written([*GOOD[:30], REMEDIES[0].record, *GOOD[31:]], "odd.jsonl")
    with REMEDIES[0].stops():
        to_folder("odd.jsonl")
    to_folder("odd.jsonl", overlong="truncate")
    with pytest.raises(stream.ResumeError, match="ignore_fields was"):
        to_folder("odd.jsonl", overlong="truncate", ignore_fields="label")
