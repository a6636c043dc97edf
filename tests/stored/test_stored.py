"""Stored state that is old or damaged."""

import json
import os
import shutil
from pathlib import Path

import pytest
from folder_kit import interrupted, pack
from inside_kit import faults_in
from support import rows, sequences

import stream

pytestmark = pytest.mark.usefixtures("folder_inputs")


FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["checkpoint.json", "buffers-*.bin"])
@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data.replace(b"in/a", b"in/b"), None])
def test_a_damaged_checkpoint_is_reported(name, damage):
    interrupted()
    [path] = Path("out/.streampack/run").glob(name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(stream.ResumeError, match=r"checkpoint(\.json)? is (damaged|missing)") as error:
        pack()
    assert path.name in str(error.value)


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.glob("format-*")))
def test_folders_of_every_format_version_open_and_resume(version):
    shutil.copytree(FIXTURES / version, "old")
    os.chdir("old")
    expected = rows(stream.BinReader("finished"))
    assert rows(stream.BinDataset("finished")) == expected
    assert sum(len(lengths) for _, lengths, _ in expected) == 30
    for folder in ("finished", "interrupted"):
        settings = stream.Settings(pack_size=16, open_bins=3, part_bins=4, shuffle=2)
        assert stream.pack_to_folder_sync("input.jsonl", folder, settings).records_packed == 30
        assert not faults_in(folder)
        assert rows(stream.BinReader(folder)) == expected
    resumed = stream.pack("input.jsonl", pack_size=16, open_bins=3, shuffle=2)
    resumed.load_state_dict(json.loads(Path("state-after-3-bins.json").read_text()))
    assert rows(resumed) == expected[3:]


@pytest.mark.parametrize("format", ["parquet", "megatron"])
def test_the_indexes_of_format_version_2_still_hold(format):
    expected = sequences(stream.BinReader(FIXTURES / "format-2/finished"))
    assert sequences(stream.BinDataset(FIXTURES / "format-2" / format)) == expected
