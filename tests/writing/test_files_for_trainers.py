"""A run writes the files that its trainer's usual command needs, or stops. tests/trainers has the trainers' side."""

import os
from pathlib import Path

import pytest
from folder_kit import interrupted, pack
from inside_kit import faults_in
from support import files_in, of_lengths, run, sequences

import stream

pytestmark = pytest.mark.usefixtures("folder_inputs")

BRIDGE = {"format": "bridge", "validation": 0.3, "part_bins": 3}


def repeating(epochs=2):
    return stream.Recipe([stream.RecipeSource("ids", of_lengths(*[5] * 20), epochs=epochs)])


def test_bridges_validation_folder_is_resumed_tidied_and_verified():
    pack("whole", **BRIDGE)
    interrupted(20, **BRIDGE)
    stray = Path("out/validation/validation-00099.parquet")
    stray.write_bytes(b"never committed")
    pack(**BRIDGE)
    assert files_in("out") == files_in("whole") and not faults_in("out")
    assert run("verify", "out/validation/validation-00000.parquet").returncode == 0
    stray.touch()
    assert faults_in("out") == [f"{stray}: no manifest lists this part"]


def test_a_wildcard_does_not_lead_into_it():
    pack("in/out", **BRIDGE)
    with pytest.raises(stream.DataError, match="no match"):
        list(stream.pack("in/**/*.parquet", pack_size=16))


def test_an_output_may_itself_be_called_validation():
    pack("validation", format="parquet", validation=0.3)
    held = sequences(stream.BinReader("validation", split="validation"))
    assert sorted(sequences(stream.pack("validation/validation-*", pack_size=16))) == sorted(held)


@pytest.mark.parametrize("options", [{"shard": "0/2"}, {"append": True}, {"max_wait": 9}])
def test_nemo_gets_several_files_only_by_choice(options, caplog):
    with pytest.raises(stream.SettingsError, match="NeMo reads one file for each split"):
        pack(format="nemo", part_bins=None, **options)
    assert not os.path.exists("out")
    pack(format="nemo", part_bins=3, **options)
    assert "here there are several" in caplog.text


@pytest.mark.parametrize("epochs", [2, 1])
@pytest.mark.parametrize("is_repacked", [False, True])
def test_repeated_epochs_do_not_go_to_megatron_unasked(epochs, is_repacked):
    source, options = repeating(epochs), {"format": "megatron", "shape": "input_ids"}
    if is_repacked:
        stream.pack_to_folder_sync(source, source := "mixed", pack_size=16)
    for write, name in ((stream.pack_to_file_sync, "a.bin"), (stream.pack_to_folder_sync, "a")):
        if epochs > 1:
            with pytest.raises(stream.SettingsError, match="has more than one epoch"):
                write(source, name, **options)
        assert write(source, name, **options, validation=0 if epochs > 1 else None).bins == 20 * epochs
