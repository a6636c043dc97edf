"""The lines that end a run are given to their trainers as they are. test_config_trainers.py has those in YAML."""

import subprocess
from functools import partialmethod
from pathlib import Path

import pytest
import released
import transformers
import trl
from test_megatron_documents import DOCUMENTS, corpus, documents_in, samples_in
from test_megatron_readers import batches_of, bridge_reader, check_batches, nemo_reader
from trainer_kit import (
    EOS,
    PACK_SIZE,
    go_offline,
    held_out,
    make_records,
    printed_for,
    targets_in,
    tiny_model,
    tiny_tokenizer,
    unpacked_loss,
)

import stream

RECORDS = make_records(12)
SIZE = f"--pack-size={PACK_SIZE}"
FOLDER = ["--out-dir=it's packed/", "--validation=0.3"]
PAIRS = [{"prompt": f"{number}?", "chosen": "yes", "rejected": "no"} for number in range(8)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)


def trained_by(printed, monkeypatch):
    """Runs them on a CPU, for one epoch that moves no weight."""
    tiny_model().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    step = {"num_train_epochs": 1, "learning_rate": 0.0}
    for config in (transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig):
        monkeypatch.setattr(config, "__init__", partialmethod(config.__init__, **quiet, **step))
    names = {"model": transformers.AutoModelForCausalLM.from_pretrained("model")}
    start, _, call = printed.strip().rpartition("\n")
    exec(f"{start}\ntrainer = {call.removesuffix('.train()')}\nresult = trainer.train()", names)
    assert call.endswith(".train()") and names["result"].global_step == len(names["train_dataset"])
    return names["trainer"]


@pytest.mark.parametrize(
    "flags", [FOLDER, ["-o", "a.jsonl.zst"], [*FOLDER, "--format=parquet"], ["-o", "a.parquet"]], ids=" ".join
)
def test_transformers_and_trl(flags, monkeypatch):
    trainer = trained_by(printed_for(RECORDS, SIZE, *flags), monkeypatch)
    assert isinstance(trainer, trl.SFTTrainer) == ("parquet" in flags[-1])
    held = held_out("it's packed") if flags[0] in FOLDER else set()
    assert (trainer.eval_dataset is not None) == bool(held)
    train = [each for number, each in enumerate(RECORDS) if number not in held]
    for rows, records in ((trainer.train_dataset, train), (trainer.eval_dataset, [RECORDS[n] for n in held])):
        if records:
            expected = unpacked_loss(tiny_model(), records) / targets_in(records)
            assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_weights(monkeypatch):
    printed = printed_for(RECORDS, SIZE, "--format=parquet", "--out-dir=packed", "--loss-weights=record")
    trainer = trained_by(printed, monkeypatch)
    means = [unpacked_loss(tiny_model(), [each]) / targets_in([each]) for each in RECORDS]
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(sum(means) / len(means), rel=1e-5)
    assert "loss weights" in printed


@pytest.mark.parametrize("is_packed_again", [False, True])
def test_pairs(is_packed_again, monkeypatch):
    """A run that packs pairs again has no flag that says so."""
    records, flags = PAIRS, ["--tokenizer=bytes", "--train-on=pairs", *FOLDER]
    if is_packed_again:
        stream.pack_to_folder_sync(PAIRS, "first", tokenizer="bytes", train_on="pairs", pack_size=32)
        records, flags = "first", ["-o", "a.jsonl"]
    trainer = trained_by(printed_for(records, SIZE, *flags), monkeypatch)
    assert isinstance(trainer, trl.DPOTrainer)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(0.6931, abs=1e-3)


@pytest.mark.parametrize("flags", [[*FOLDER, "--format=bridge", "--align=8"], ["-o", "a.idx.parquet"]], ids=" ".join)
def test_bridge(flags):
    """The class of the whole configuration needs a GPU stack."""
    names = {"PackedSequenceSpecs": released.bridge_packing("config").PackedSequenceSpecs, "GPTSFTDatasetConfig": dict}
    exec(printed_for(RECORDS, SIZE, f"--pad-id={EOS}", *flags), names)
    specs, held = names["dataset"]["offline_packing_specs"], held_out("it's packed") if flags[0] in FOLDER else set()
    assert names["dataset"]["do_validation"] == bool(held) == bool(specs.packed_val_data_path)
    align = specs.pad_seq_to_mult
    assert (specs.packed_sequence_size, align) == (PACK_SIZE, 8 if held else 1)
    for path, numbers in ((specs.packed_train_data_path, set(range(12)) - held), (specs.packed_val_data_path, held)):
        if numbers:
            check_batches(batches_of(bridge_reader(str(path), align)), RECORDS, align, numbers)


@pytest.mark.parametrize("flags", [[*FOLDER, "--format=nemo"], ["-o", "data/a.npy"]], ids=" ".join)
def test_nemo(flags):
    """Both of its classes need a GPU stack."""
    names = {"PackedSequenceSpecs": dict, "FineTuningDataModule": lambda root, **settings: settings}
    exec(printed := printed_for(RECORDS, SIZE, *flags), names)
    specs, held = names["data"]["packed_sequence_specs"], held_out("it's packed") if flags[0] in FOLDER else set()
    assert Path(specs["packed_metadata_path"]).is_file() and ("also needs" in printed) == (not held)
    for key, numbers in (("packed_train_data_path", set(range(12)) - held), ("packed_val_data_path", held)):
        if numbers:
            check_batches(batches_of(nemo_reader(specs[key])), RECORDS, numbers=numbers)


@pytest.mark.parametrize(
    "flags",
    [["-o", "my corpus.bin"], ["--format=megatron", *FOLDER], ["--format=megatron", "--out-dir=a", "--validation=0"]],
    ids=" ".join,
)
def test_megatron(flags):
    script = printed_for(corpus(), "--tokenizer=bytes", *flags) + 'printf "%s\\n" "${DATA_ARGS[@]}"'
    given = {}
    for word in subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines():
        given.setdefault(word, []) if word.startswith("--") else given[next(reversed(given))].append(word)
    if "--data-path" in given:
        paths = {"blend": (given["--data-path"], None), "split": given["--split"][0]}
    else:
        paths = {"blend_per_split": [(given["--train-data-path"], None), (given["--valid-data-path"], None), None]}
    train, valid = map(documents_in, samples_in(paths))
    # Each split's last sample may be incomplete.
    assert len(train | valid) >= len(DOCUMENTS) - 4 and not train & valid
    assert bool(valid) == ("--validation=0" not in flags)
