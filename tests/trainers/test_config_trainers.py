"""axolotl and LLaMA-Factory load and collate our folders with their own code, as the end of a run configures them."""

import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import datasets
import pyarrow
import pytest
import released
import torch
import yaml
from trainer_kit import (
    EOS,
    PACK_SIZE,
    go_offline,
    held_out,
    make_records,
    pack_folder,
    printed_for,
    summed_loss,
    tiny_model,
    tiny_tokenizer,
    unpacked_loss,
)

import stream

RECORDS = make_records()
FLAGS = [f"--pad-id={EOS}", "--part-bins=3", "--out-dir=my packed"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)


def config_for(format, *flags, records=RECORDS, pack_size=PACK_SIZE):
    return yaml.safe_load(printed_for(records, f"--format={format}", f"--pack-size={pack_size}", *FLAGS, *flags))


def batches(rows, collate, size):
    return [
        dict(collate([rows[n] for n in range(len(rows))[start : start + size]])) for start in range(0, len(rows), size)
    ]


def axolotl_batches(config):
    """Those of each split. The collator is the one that its builder chooses, with the builder's usual padding."""
    cfg, sft = released.axolotl("utils.dict").DictDefault(config), released.axolotl("utils.data.sft")
    causal, tokenizer = released.axolotl("core.builders.causal"), tiny_tokenizer()
    causal.PluginManager.get_instance().get_collator_cls_and_kwargs.return_value = None
    causal.resolve_model_support.return_value = None
    builder = SimpleNamespace(cfg=cfg, tokenizer=tokenizer, processor=None)
    arguments = SimpleNamespace(pretraining=False, sample_packing=False, eval_sample_packing=False)
    collate = causal.HFCausalTrainerBuilder.build_collator(builder, arguments, padding=True, pad_to_multiple_of=64)
    splits = {"train": cfg.datasets} | ({"test": cfg.test_datasets} if cfg.test_datasets else {})
    loaded = [sft._load_raw_datasets(cfg, each, tokenizer, split)[0] for split, each in splits.items()]
    return [batches(rows, collate, cfg.micro_batch_size) for rows in loaded]


def llama_factory_batches(config, model=None, attention="sdpa"):
    """Those of each split. The collator has the arguments that its SFT workflow gives it."""
    kind = released.llama_factory("hparams.data_args").DataArguments
    data = kind(**{name: value for name, value in config.items() if name in kind.__dataclass_fields__})
    loaded = released.llama_factory("data.loader").get_dataset(None, None, data, None, config["stage"], None)
    template = MagicMock(mm_plugin=MagicMock(image_token=None, audio_token=None, **{"get_mm_inputs.return_value": {}}))
    collate = released.llama_factory("data.collator").SFTDataCollatorWith4DAttentionMask(
        tokenizer=tiny_tokenizer(),
        template=template,
        model=model,
        pad_to_multiple_of=8,
        block_diag_attn=data.neat_packing,
        neat_packing=data.neat_packing,
        attn_implementation=attention,
    )
    return [batches(rows, collate, config["per_device_train_batch_size"]) for rows in loaded.values()]


BATCHES = {"axolotl": axolotl_batches, "llama-factory": llama_factory_batches}
both = pytest.mark.parametrize("format", BATCHES)


def has_the_loss_of(records, split, attention="sdpa"):
    model = tiny_model(attention)
    return summed_loss(model, split) == pytest.approx(unpacked_loss(model, records), rel=1e-5)


@both
@pytest.mark.parametrize(
    ("masked", "pack_size", "flags"), [(True, 64, []), (False, 61, []), (True, 64, ["--align=8", "--pad", "--sources"])]
)
def test_the_loss_is_that_of_the_records_one_by_one(format, masked, pack_size, flags):
    records = make_records(masked=masked)
    [train] = BATCHES[format](config_for(format, *flags, records=records, pack_size=pack_size))
    assert len(train) == len(stream.BinDataset("my packed")) < len(records) / 2
    assert has_the_loss_of(records, train) and has_the_loss_of(records, train, "eager")


@both
def test_shards_make_one_dataset_once_all_have_finished(format):
    config = config_for(format, "--validation=0.3", "--shard=1/2")
    with pytest.raises(FileNotFoundError, match=r"is-unfinished|neither a `Dataset` directory"):
        BATCHES[format](config)
    assert config_for(format, "--validation=0.3", "--shard=0/2") == config
    shutil.move("my packed", "elsewhere")  # Nothing in it may depend on where it was made.
    shutil.copytree("elsewhere", "my packed", ignore=shutil.ignore_patterns(".*"))
    (train, validation), held = BATCHES[format](config), held_out("my packed")
    assert has_the_loss_of([each for n, each in enumerate(RECORDS) if n not in held], train)
    assert has_the_loss_of([RECORDS[n] for n in held], validation)


@both
def test_datasets_maps_the_parts_and_copies_nothing(format):
    pack_folder([{"input_ids": [7] * 60}] * 2000, "packed", format=format, part_bins=None)
    before, loaded = pyarrow.total_allocated_bytes(), datasets.load_from_disk("packed")
    assert len(loaded if format == "axolotl" else loaded["train"]) == 2000
    assert pyarrow.total_allocated_bytes() - before < Path("packed/part-00000.arrow").stat().st_size / 20


def test_axolotl_fails_on_the_batch_that_flash_attention_would_join_and_without_the_skip():
    config = config_for("axolotl")
    with pytest.raises(ValueError, match="seq_lengths"):
        axolotl_batches(config | {"micro_batch_size": 2})
    with pytest.raises(AttributeError, match="startswith"):
        axolotl_batches(config | {"skip_prepare_dataset": False})


@pytest.mark.parametrize(
    ("format", "wrong"), [("axolotl", {"batch_flattening": True}), ("llama-factory", {"neat_packing": False})]
)
def test_the_one_setting_that_no_row_can_guard_is_printed_with_its_reason(format, wrong):
    printed = printed_for(RECORDS, f"--format={format}", f"--pack-size={PACK_SIZE}", *FLAGS)
    [train] = BATCHES[format](yaml.safe_load(printed) | wrong)
    assert not has_the_loss_of(RECORDS, train)
    assert any(line.startswith(*wrong) and "attend to one another" in line for line in printed.splitlines())


def test_llama_factory_sizes_the_model_for_the_rows():
    """Its default is 2,048, at which it would switch off the RoPE scaling that longer rows need."""
    config, kind = (
        config_for("llama-factory", pack_size=4096),
        released.llama_factory("hparams.data_args").DataArguments,
    )
    data = kind(**{name: value for name, value in config.items() if name in kind.__dataclass_fields__})
    assert data.cutoff_len == kind(cutoff_len=4096, neat_packing=True).cutoff_len


def test_llama_factory_with_larger_batches_and_with_flash_attention():
    """Its batch for flash attention has positions and no mask, and sdpa keeps those sequences apart in the same way."""
    config = config_for("llama-factory", pack_size=61)
    larger = config | {"per_device_train_batch_size": 3}
    assert has_the_loss_of(RECORDS, *llama_factory_batches(larger))
    [flat] = llama_factory_batches(config, attention="flash_attention_2")
    assert all(each["attention_mask"] is None for each in flat) and has_the_loss_of(RECORDS, flat)
    with pytest.raises(AssertionError, match="bsz should be 1"):
        llama_factory_batches(larger, attention="flash_attention_2")


def test_llama_factory_restarts_the_positions_that_it_makes_for_a_vision_model():
    def get_rope_index(input_ids, **_):
        return torch.arange(input_ids.shape[1]).expand(3, 1, -1), torch.zeros(1)

    model = SimpleNamespace(get_rope_index=get_rope_index, config=SimpleNamespace(model_type="qwen2_vl"))
    [flat] = llama_factory_batches(config_for("llama-factory"), model, "flash_attention_2")
    for batch, packed in zip(flat, stream.BinReader("my packed"), strict=True):
        assert batch["position_ids"].tolist() == [[packed.position_ids.tolist()]] * 4
