"""The folders of axolotl and LLaMA-Factory, as far as that can be seen without them or `datasets`."""

import json
from pathlib import Path

import pyarrow
import pytest
from folder_kit import OPTIONS, interrupted, pack, write_inputs
from inside_kit import faults_in
from support import files_in, jsonl, run, sequences

import stream

pytestmark = pytest.mark.parametrize("format", ["axolotl", "llama-factory"])

MASKED = [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, {"input_ids": [4, 5]}, {"input_ids": [6]}]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


def table_of(path):
    return pyarrow.ipc.open_stream(Path(path).read_bytes()).read_all()


def listed(format, split="train"):
    """The files that `load_from_disk` would read, or None if it would find no dataset."""
    first = Path("out", "state.json" if format == "axolotl" else "dataset_dict.json")
    folder = Path("out", "" if (format, split) == ("axolotl", "train") else split)
    if not first.exists():
        return None
    return [
        (folder / each["filename"]).resolve() for each in json.loads((folder / "state.json").read_text())["_data_files"]
    ]


def test_the_columns(format):
    stream.pack_to_folder_sync(MASKED, "out", pack_size=7, format=format, strategy="sequential", sources=True)
    row = {
        "input_ids": [1, 2, 3, 4, 5, 6],
        "labels": [-100, -100, 3, -100, 5, -100],
        "position_ids": [0, 1, 2, 0, 1, 0],
    }
    if format == "axolotl":
        row["seq_lengths"] = [3, 2, 1]
    else:
        row = {name: values + [-100 if name == "labels" else 0] * 2 for name, values in row.items()}
        row["attention_mask"] = [1, 1, 1, 2, 2, 3, 0, 0]
        row["packing_params"] = {"sequence_boundaries": [0, 3, 5, 6, 8], "right_padding_length": 2}
    assert table_of("out/part-00000.arrow").to_pylist() == [row]


@pytest.mark.parametrize("options", [{}, {"labels": True}, {"align": 4, "pad": True}, {"keep": "text"}])
def test_the_bins_come_back_as_from_jsonl(format, options):
    stats, expected = pack("plain", **options), [each.to_dict() for each in stream.BinReader("plain")]
    assert pack(format=format, **options) == stats
    assert [each.to_dict() for each in stream.BinDataset("out")] == expected
    assert [each.to_dict() for each in stream.BinReader("out/part-00000.arrow")] == expected[:7]


def test_the_bytes_do_not_depend_on_how_the_bins_arrive(format, monkeypatch):
    monkeypatch.setattr("stream.formats.arrow._BATCH_TOKENS", 3 * OPTIONS["pack_size"])
    pack("whole", format=format)
    interrupted(format=format)
    pack(format=format)
    assert files_in("out", "*.arrow") == files_in("whole", "*.arrow")
    assert len(list(pyarrow.ipc.open_stream("out/part-00000.arrow"))) == 4


def test_it_is_a_dataset_only_while_all_shards_are_finished(format):
    options = {"format": format, "validation": 0.3, "part_bins": 2, "rejects": None}

    def is_whole():
        parts = {"train": "part-*", "validation": "validation/*.arrow"}
        return all(listed(format, split) == sorted(Path("out").resolve().glob(each)) for split, each in parts.items())

    pack(shard="1/2", **options)
    assert listed(format) is None
    interrupted(1, shard="0/2", **options)
    assert listed(format) is None
    pack(shard="0/2", **options)
    assert is_whole() and not faults_in("out")
    states = files_in("out", "**/state.json")

    Path("in/d.jsonl").write_bytes(jsonl({"text": f"more {number}"} for number in range(20)))
    pack(shard="0/2", append=True, **options)
    assert listed(format) is None
    pack(shard="1/2", append=True, **options)
    assert is_whole() and not faults_in("out")
    for name, before in states.items():
        assert json.loads(before)["_fingerprint"] != json.loads(Path("out", name).read_text())["_fingerprint"]

    # Without --shard, the last shard goes on alone.
    Path("in/e.jsonl").write_bytes(jsonl({"text": f"yet more {number}"} for number in range(20)))
    before = listed(format)
    pack(append=True, **options)
    assert is_whole() and len(listed(format)) > len(before) and not faults_in("out")


def test_a_lost_or_changed_description_is_a_fault_that_the_same_command_mends(format):
    pack(format=format)
    before, [state] = files_in("out", "**/*.json"), Path("out").glob("**/state.json")
    for damage in (state.unlink, lambda: state.write_text(state.read_text().replace("00001", "00000"))):
        damage()
        [fault] = faults_in("out")
        assert "state.json: it is missing or changed" in fault
        pack(format=format)
        assert files_in("out", "**/*.json") == before


def test_a_false_start_in_another_format_leaves_no_card(format):
    for first, second, folder in (("jsonl", format, "a"), (format, "jsonl", "b")):
        with pytest.raises(stream.DataError):
            pack(folder, format=first, on_error="fail", rejects=None, part_bins=1000)
        pack(folder, format=second)
        assert ("part-*" in Path(folder, ".huggingface.yaml").read_text()) == (second == "jsonl")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "a.arrow"], "needs --out-dir"),
        ([], "needs --out-dir"),
        (["--out-dir", "out", "--train-on", "pairs"], "no place for preference pairs"),
        (["--out-dir", "out", "--loss-weights", "record"], "no place for weights"),
    ],
)
def test_what_it_cannot_carry_is_refused(format, flags, cause):
    done = run("pack", "in", "--tokenizer=bytes", "--pack-size=16", f"--format={format}", *flags)
    assert done.returncode == 2 and cause in done.stderr.decode()


def test_one_split_or_one_part_is_packed_again(format):
    pack(format=format, validation=0.3)
    train, held = (sorted(sequences(stream.BinReader("out", split=split))) for split in ("train", "validation"))
    assert sorted(sequences(stream.pack("out", pack_size=64))) == train
    assert sorted(sequences(stream.pack("out/validation", pack_size=64))) == held
    Path("out/part-00000.arrow").rename("alone.arrow")
    assert sorted(sequences(stream.pack("alone.arrow", pack_size=64))) == sorted(
        sequences(stream.BinReader("alone.arrow"))
    )


def test_rows_that_another_program_saved_are_never_taken_for_one_sequence(format):
    stream.pack_to_folder_sync(MASKED, "out", pack_size=7, format=format)
    table = table_of("out/part-00000.arrow").select(["input_ids", "labels", "position_ids"])
    with pyarrow.ipc.new_stream("saved.arrow", table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(stream.DataError, match="position_ids begin again"):
        list(stream.pack("saved.arrow", pack_size=64))
    with pytest.raises(stream.DataError, match="no index"):
        stream.BinDataset("saved.arrow")
    padded = {"input_ids": [0, 0, 4, 5], "attention_mask": [0, 0, 1, 1], "position_ids": [0, 0, 0, 1]}
    assert sequences(stream.pack([padded], pack_size=64)) == [[4, 5]]
