"""What each release stored opens and resumes. It wrote the fixtures itself, through scripts/make_fixtures.py."""

import hashlib
import importlib.metadata
import json
import re
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from support import run, started, wait_until

import stream

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = {
    f"{path.parent.name}/{name}": case
    for path in sorted(FIXTURES.glob("release-*/cases.json"))
    for name, case in json.loads(path.read_text()).items()
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Unpacks a case and goes into one of its working directories. Returns the expected rows and summaries."""

    def enter(name, directory):
        release, name = name.split("/")
        with tarfile.open(FIXTURES / release / "stored.tar.xz") as archive:
            archive.extractall(tmp_path, [each for each in archive if each.name.startswith(f"{name}/")], filter="data")
        monkeypatch.chdir(tmp_path / name / directory)
        for path in Path("packed").rglob("checkpoint.json"):
            sealed = path.read_bytes()
            stored = sealed.partition(b'"checkpoint":')[2][:-1]
            body = with_installed_engine(stored)
            path.write_bytes(sealed.replace(stored, body).replace(sha256(stored), sha256(body)))
        return json.loads(Path("../expected.json").read_text())

    return enter


def with_installed_engine(stored):
    """A run resumes only with the version of the engine that it began with, so say that it began with this one."""

    def installed(match):
        return match[1] + importlib.metadata.version(match[2].decode()).encode()

    return re.sub(rb'("engine": ?"(fastokens|tokenizers) )[^"]+', installed, stored)


def sha256(data):
    return hashlib.sha256(data).hexdigest().encode()


def row(packed):
    arrays = {name: getattr(packed, name).tolist() for name in ("input_ids", "seq_lengths", "real_lengths", "labels")}
    return arrays | {"sources": packed.sources and [[at.file, at.line, at.first_token] for at in packed.sources]}


def stored_rows(**options):
    return [row(packed) for packed in stream.BinReader("packed", **options)]


def contents(pattern):
    return {path: path.read_bytes() for path in Path().glob(pattern) if path.is_file()}


def succeed(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr.decode()


def repeat_commands(name):
    stdin = CASES[name]["stdin"]
    for command in CASES[name]["commands"]:
        succeed(*command, input=Path(stdin).read_bytes() if stdin else b"")


def assert_finished_as(expected):
    succeed("verify", "packed")
    assert stored_rows() == expected["rows"]
    if "validation_rows" in expected:
        assert stored_rows(split="validation") == expected["validation_rows"]
    data = stream.BinDataset("packed")
    assert [row(data[index]) for index in reversed(range(len(data)))] == expected["rows"][::-1]
    for manifest, counts in expected["stats"].items():
        stats = json.loads(Path("packed", manifest).read_text())["stats"]
        assert_counts(stats, counts)


def assert_counts(stats, expected):
    for key, value in expected.items():
        if key == "by_source":
            for name, counts in value.items():
                assert_counts(stats[key][name], counts)
        # The release's loss_share counted the held-out tokens too.
        elif key not in ("records_noted", "first_noted", "loss_share"):
            assert stats[key] == value, key


def rejects(directory):
    """Without `detail`, whose wording may improve."""
    lines = [line for path in Path(directory).glob("rejects.jsonl") for line in path.read_text().splitlines()]
    return [[json.loads(line)[key] for key in ("file", "line", "reason", "tokens")] for line in lines]


@pytest.mark.parametrize("name", CASES)
def test_a_finished_folder_verifies_reads_back_and_is_left_alone(name, enter):
    expected = enter(name, "finished")
    before = contents("**/*")
    assert_finished_as(expected)
    repeat_commands(name)
    assert contents("**/*") == before


def test_the_loss_share_of_a_resumed_recipe_leaves_out_what_the_release_held_out(enter):
    expected = enter(name := "release-2/recipe-with-a-split", "interrupted")
    repeat_commands(name)
    sources = json.loads(Path("packed/manifest.json").read_text())["stats"]["by_source"].values()
    held = sum(label != -100 for each in expected["validation_rows"] for label in each["labels"])
    assert sum(each["trained_tokens_held_out"] for each in sources) == pytest.approx(held, rel=0.1)


@pytest.mark.parametrize("name", CASES)
def test_an_interrupted_folder_resumes_to_the_rows_of_an_unbroken_run(name, enter):
    expected = enter(name, "interrupted")
    parts, committed = contents("packed/part-*"), stored_rows(allow_unfinished=True)
    assert 0 < len(committed) < len(expected["rows"])
    assert committed == expected["rows"][: len(committed)]
    with pytest.raises(stream.DataError):
        stream.BinReader("packed")
    repeat_commands(name)
    assert_finished_as(expected)
    assert contents("packed/part-*").items() > parts.items()
    assert rejects(".") == rejects("../finished")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("text-for-a-chat-model", ["--eos", "eos_token"]),
        ("rendered-text", ["--no-parse-special"]),
        ("alpaca-for-a-chat-model", ["--no-as-chat", "--overlong", "drop"]),
        ("long-chats-with-reasoning", ["--no-split-turns", "--overlong", "drop"]),
        ("long-texts-to-megatron", ["--overlong", "split"]),
        ("undeclared-tokens", ["--no-add-tokens", "--no-bos"]),
    ],
)
def test_flags_give_the_rows_of_an_old_default_and_may_be_added_to_its_command(name, flags, enter):
    name, flags = f"release-2/{name}", [*flags, "--eos", "eos_token"]
    expected, [command] = enter(name, "interrupted"), CASES[name]["commands"]
    succeed(*command, *flags)
    assert_finished_as(expected)
    shutil.rmtree("packed")
    succeed(*command, *flags)
    assert stored_rows() == expected["rows"]
    shutil.rmtree("packed")
    assert run(*command).returncode == 1 or stored_rows() != expected["rows"]


@pytest.mark.parametrize("directory", ["finished", "interrupted"])
@pytest.mark.parametrize("flag", ["--as-chat", "--split-turns", "--overlong=truncate"])
def test_an_old_folder_does_not_pass_for_one_with_a_new_default(directory, flag, enter):
    enter(name := "release-2/alpaca-for-a-chat-model", directory)
    done = run(*CASES[name]["commands"][0], flag)
    assert done.returncode == 1 and b"the settings changed" in done.stderr


@pytest.mark.parametrize("release", ["release-1", "release-2"])
@pytest.mark.parametrize(("name", "flags"), [("followed", ["--follow"]), ("ids-on-stdin", [])])
def test_an_interrupted_folder_can_be_interrupted_again(release, name, flags, enter):
    name = f"{release}/{name}"
    expected = enter(name, "interrupted")
    [command], stdin, parts = CASES[name]["commands"], CASES[name]["stdin"], len(contents("packed/part-*"))
    with started(*command, *flags) as process:
        process.stdin.write(Path(stdin).read_bytes() if stdin else b"")
        wait_until(lambda: len(contents("packed/part-*")) > parts or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM, process.stderr.read().decode()
    repeat_commands(name)
    assert_finished_as(expected)


@pytest.mark.parametrize("name", [name for name in CASES if "state" in CASES[name]])
def test_a_saved_state_goes_on_with_the_next_bin(name, enter):
    expected, saved = enter(name, "finished"), CASES[name]["state"]
    state, bins = json.loads(with_installed_engine(Path("../state.json").read_bytes())), []
    # The second run goes on from a state that the first has saved anew.
    with stream.pack(saved["inputs"], **saved["options"]) as first:
        first.load_state_dict(state)
        bins.append(next(first))
        state = json.loads(json.dumps(first.state_dict()))
    with stream.pack(saved["inputs"], **saved["options"]) as second:
        second.load_state_dict(state)
        bins += second
    assert [row(packed) for packed in bins] == expected["state_rows"]
    [counts] = expected["stats"].values()
    assert_counts(second.stats.to_dict(), counts)
