"""`BinDataset` and `collate` in transformers' Trainer and TRL's SFTTrainer, in one process."""

import datasets
import pytest
import torch
import transformers
import trl
from trainer_kit import (
    PACK_SIZE,
    VOCABULARY,
    BinSFTTrainer,
    BinTrainer,
    arguments_of,
    go_offline,
    make_records,
    numbers_of,
    pack_file,
    pack_folder,
    summed_loss,
    targets_in,
    tiny_model,
    trainer_of,
    unpacked_loss,
)

import stream
from stream.torch import as_dataset, collate

RECORDS = make_records()
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
since_transformers_5 = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs transformers 5")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return stream.BinDataset(pack_folder(RECORDS, tmp_path_factory.mktemp("packed")))


def one_by_one(model):
    return pytest.approx(unpacked_loss(model.eval(), RECORDS) / targets_in(RECORDS), rel=1e-6)


def trainer_for(data, folder, kind=BinTrainer, model=None, **settings):
    model = model or tiny_model()
    if issubclass(kind, trl.SFTTrainer):
        return trainer_of(model, as_dataset(data), folder, as_dataset(data), kind, **settings)
    arguments = arguments_of(folder, **{"per_device_train_batch_size": 2} | settings)
    return kind(model, arguments, data_collator=collate, train_dataset=data, eval_dataset=data)


def watch(trainer):
    """A list that gains the records of each batch that the model trains on."""
    batches = []
    trainer.model.register_forward_pre_hook(
        lambda model, _, inputs: batches.append(numbers_of(inputs)) if model.training else None, with_kwargs=True
    )
    return batches


@pytest.mark.parametrize("kind", [BinTrainer, BinSFTTrainer])
@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_eval_batch_size": 1},
        pytest.param({"per_device_eval_batch_size": 5, "use_cache": True}, marks=since_transformers_5),
        {"per_device_eval_batch_size": 5, "dataloader_drop_last": True, "average_tokens_across_devices": False},
    ],
    ids=str,
)
def test_the_evaluation_loss_is_that_of_the_records_one_by_one(data, tmp_path, kind, settings):
    assert len(data) % 5
    assert trainer_for(data, tmp_path, kind, **settings).evaluate()["eval_loss"] == one_by_one(tiny_model())


def test_a_plain_trainer_keeps_sequences_apart_but_averages_its_batches(data, tmp_path):
    whole, single = (
        trainer_for(data, tmp_path, transformers.Trainer, per_device_eval_batch_size=size).evaluate()["eval_loss"]
        for size in (len(data), 1)
    )
    assert whole == one_by_one(tiny_model()) != single


@pytest.mark.parametrize("kind", [transformers.Trainer, trl.SFTTrainer, BinTrainer, BinSFTTrainer])
def test_a_step_has_the_loss_of_its_records(data, tmp_path, kind):
    trainer = trainer_for(data, tmp_path, kind, per_device_train_batch_size=len(data), max_steps=1)
    assert trainer.train().training_loss == one_by_one(tiny_model())


@since_transformers_5
def test_a_cache_that_an_inner_config_asks_for_is_off_too(data, tmp_path):
    torch.manual_seed(0)
    text = SMALL | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = transformers.LlavaConfig(
        text_config=text | {"model_type": "llama"},
        vision_config=SMALL | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
    )
    model = transformers.LlavaForConditionalGeneration(config)
    plain, ours = (
        trainer_for(data, tmp_path, kind, model, per_device_eval_batch_size=len(data)).evaluate()["eval_loss"]
        for kind in (transformers.Trainer, BinTrainer)
    )
    assert ours == one_by_one(model) != plain


@since_transformers_5
def test_seq_idx_stops_a_convolution_from_leaking_unnoticed():
    """Only a GPU kernel keeps a convolution within its sequence, and `seq_idx` makes transformers insist on that."""
    torch.manual_seed(0)
    layers = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2, "initializer_range": 0.5}
    model = transformers.Lfm2ForCausalLM(transformers.Lfm2Config(vocab_size=VOCABULARY, **SMALL, **layers)).eval()
    batch = collate(list(stream.pack(RECORDS[:2], pack_size=PACK_SIZE)))
    start = batch["cu_seq_lens_q"][1]
    with torch.no_grad():
        alone = model(batch["input_ids"][:, start:]).logits
        leaking = model(**batch | {"seq_idx": None}, use_cache=False).logits[:, start:]
    assert (leaking - alone).abs().max() > 0.1
    with pytest.raises(ValueError, match="keep packed sequences apart"):
        model(**batch, use_cache=False)


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.idx.parquet"])
def test_rows_from_datasets_collate_as_their_bins_do(tmp_path, name, form):
    path = pack_file(RECORDS, tmp_path / name, align=8, sources=True)
    rows = datasets.load_dataset("json" if name == "a.jsonl" else "parquet", data_files=path, split="train")
    rows, bins = list(rows.with_format(form)), list(stream.BinReader(path))
    torch.testing.assert_close(collate(rows), collate(bins), atol=0, rtol=0)
    torch.testing.assert_close(collate(rows[0]), collate(bins[0]), atol=0, rtol=0)


@pytest.mark.parametrize("format", ["jsonl", "bridge"])
def test_trainer_keeps_the_boundaries_of_rows_from_datasets_or_is_refused(tmp_path, format):
    rows = datasets.load_dataset(pack_folder(RECORDS, tmp_path / "packed", format=format), split="train")
    with pytest.raises(stream.SettingsError, match="remove_unused_columns=False"):
        trainer_for(rows, tmp_path, transformers.Trainer).train()
    batches = trainer_for(rows, tmp_path, transformers.Trainer, remove_unused_columns=False).get_train_dataloader()
    assert summed_loss(tiny_model(), batches) / targets_in(RECORDS) == one_by_one(tiny_model())
    assert trainer_for(rows, tmp_path).evaluate()["eval_loss"] == one_by_one(tiny_model())


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"input_ids": [1, 2], "seq_lengths": [3]}, "do not add up"),
        ({"input_ids": [1, 2], "seq_start_id": [0]}, "no loss_mask"),
        ({"input_ids": [1, 2], "seq_lengths": [2], "loss_mask": [0, 1]}, "would be ignored"),
        ({"input_ids": [1, 2], "seq_lengths": [2], "completion_mask": [0, 1]}, "completion_mask would be ignored"),
    ],
)
def test_a_row_that_is_no_bin_is_refused(row, complaint):
    with pytest.raises(stream.DataError, match=complaint):
        collate([row])


def test_a_forgotten_collator_is_refused(tmp_path):
    rows = datasets.load_dataset(pack_folder(RECORDS, tmp_path / "packed"), split="train")
    trainer = BinTrainer(tiny_model(), arguments_of(tmp_path, per_device_train_batch_size=1), train_dataset=rows)
    with pytest.raises(stream.SettingsError, match="data_collator"):
        trainer.train()


@since_transformers_5
def test_trl_refuses_to_prepare_bins_again(data, tmp_path):
    trainer = trainer_for(data, tmp_path, trl.SFTTrainer)
    config = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[])
    with pytest.raises(ValueError, match="skip_prepare_dataset"):
        trl.SFTTrainer(tiny_model(), config, train_dataset=as_dataset(data), processing_class=trainer.processing_class)


@pytest.mark.parametrize("kind", [BinTrainer, BinSFTTrainer])
def test_a_trainer_tells_the_bins_of_a_step_and_resumes_after_any(data, tmp_path, kind):
    """The checkpoints are within the first epoch, at its end, and within the second."""
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2}
    trainer = trainer_for(data, tmp_path, kind, save_strategy="steps", save_steps=1, **settings)
    steps, per_epoch = watch(trainer), len(data) // 4
    trainer.train()
    untrained = trainer_for(data, tmp_path, kind, **settings)
    told = [[data[index] for index in untrained.bins_of_step(step + 1)] for step in range(2 * per_epoch)]
    assert steps == [numbers_of(collate(bins)) for bins in told]
    for step in (1, per_epoch, per_epoch + 1):
        rest = watch(again := trainer_for(data, tmp_path, kind, **settings))
        again.train(str(tmp_path / f"checkpoint-{step}"))
        assert rest == steps[step:]


def test_a_checkpoint_of_other_steps_is_refused(data, tmp_path):
    trainer_for(data, tmp_path, max_steps=1, save_strategy="steps", save_steps=1).train()
    checkpoint = tmp_path / "checkpoint-1"
    for change, complaint in [({"gradient_accumulation_steps": 2}, "had 2 bins"), ({"data_seed": 1}, "seed 1")]:
        with pytest.raises(stream.ResumeError, match=complaint):
            trainer_for(data, tmp_path, max_steps=2, **change).train(str(checkpoint))
    (checkpoint / "bin_order.json").unlink()
    with pytest.raises(stream.ResumeError, match="unknown"):
        trainer_for(data, tmp_path, max_steps=2).train(str(checkpoint))
    assert trainer_for(data, tmp_path, max_steps=2, ignore_data_skip=True).train(str(checkpoint)).global_step == 2
