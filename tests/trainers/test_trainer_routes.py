"""`BinDataset` and `collate` in transformers' Trainer and TRL's SFTTrainer, in one process."""

import json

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
from stream.torch import PackedDataset, as_dataset, collate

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
    assert ours == one_by_one(model) == plain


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
        leaking = model(**batch | {"seq_idx": None}).logits[:, start:]
    assert (leaking - alone).abs().max() > 0.1
    with pytest.raises(ValueError, match="keep packed sequences apart"):
        model(**batch)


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
    for change, complaint in [({"gradient_accumulation_steps": 2}, "global_batch=2"), ({"data_seed": 1}, "seed 1")]:
        with pytest.raises(stream.ResumeError, match=complaint):
            trainer_for(data, tmp_path, max_steps=2, **change).train(str(checkpoint))
    for kind in (BinTrainer, BinSFTTrainer):
        with pytest.raises(stream.ResumeError, match="other data"):
            trainer_for(list(data)[::-1], tmp_path, kind, max_steps=2).train(str(checkpoint))
    (checkpoint / "bin_order.json").unlink()
    with pytest.raises(stream.ResumeError, match="unknown"):
        trainer_for(data, tmp_path, max_steps=2).train(str(checkpoint))
    assert trainer_for(data, tmp_path, max_steps=2, ignore_data_skip=True).train(str(checkpoint)).global_step == 2


def test_a_view_is_the_same_data_until_its_rows_are_moved(data):
    state = stream.BinSampler(data).state_dict()
    stream.BinSampler(as_dataset(data)).load_state_dict(state)
    with pytest.raises(stream.ResumeError, match="other data"):
        stream.BinSampler(as_dataset(data).shuffle(0)).load_state_dict(state)


def test_a_checkpoint_of_the_second_release_resumes(data, tmp_path):
    steps = watch(trainer := trainer_for(data, tmp_path, max_steps=3, save_strategy="steps", save_steps=1))
    trainer.train()
    state = {"seed": 42, "bins": len(data), "epoch": 0, "consumed": 2, "global_batch": 2}
    (tmp_path / "checkpoint-1/bin_order.json").write_text(json.dumps(state))
    rest = watch(again := trainer_for(data, tmp_path, max_steps=3))
    again.train(str(tmp_path / "checkpoint-1"))
    assert rest == steps[1:]


def test_a_run_that_began_its_epoch_again_knows_its_bins_and_is_not_resumed_by_its_steps(data, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    first = watch(trainer := trainer_for(data, tmp_path, max_steps=2, **saving))
    trainer.train()
    steps = watch(again := trainer_for(data, tmp_path, max_steps=4, ignore_data_skip=True, **saving))
    again.train(str(tmp_path / "checkpoint-2"))
    assert steps == first == [numbers_of(collate([data[i] for i in again.bins_of_step(step)])) for step in (3, 4)]
    with pytest.raises(stream.ResumeError, match="began an epoch again"):
        trainer_for(data, tmp_path, max_steps=5).train(str(tmp_path / "checkpoint-4"))


def test_a_callback_that_asks_for_a_loader_does_not_move_the_place(data, tmp_path):
    class Asking(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            next(iter(again.get_train_dataloader()))

    steps = watch(trainer := trainer_for(data, tmp_path, max_steps=3, save_strategy="steps", save_steps=1))
    trainer.train()
    rest = watch(again := trainer_for(data, tmp_path, max_steps=3))
    again.add_callback(Asking())
    again.train(str(tmp_path / "checkpoint-1"))
    assert rest == steps[1:]


@since_transformers_5
def test_in_sequential_order_a_checkpoint_is_checked_too(data, tmp_path):
    settings = {"train_sampling_strategy": "sequential", "max_steps": 2}
    trainer_for(data, tmp_path, save_strategy="steps", save_steps=1, **settings).train()
    rest = watch(again := trainer_for(data, tmp_path, **settings))
    again.train(checkpoint := str(tmp_path / "checkpoint-1"))
    assert rest == [numbers_of(collate([data[2], data[3]]))]
    with pytest.raises(stream.ResumeError, match="global_batch=2"):
        trainer_for(data, tmp_path, gradient_accumulation_steps=2, **settings).train(checkpoint)


@since_transformers_5
@pytest.mark.parametrize(
    "settings",
    [{"dataloader_in_order": False, "dataloader_num_workers": 2}, {"train_sampling_strategy": "group_by_length"}],
    ids=str,
)
def test_an_order_that_cannot_be_resumed_is_refused(data, tmp_path, settings):
    with pytest.raises(stream.SettingsError, match=next(iter(settings))):
        trainer_for(data, tmp_path, **settings).train()


def test_an_iterable_dataset_reaches_the_model_whole_or_is_refused(tmp_path):
    """By default accelerate would cut `cu_seq_lens_q`, which flash attention goes by, to its first entry."""
    dataset = PackedDataset(pack_folder(RECORDS, tmp_path / "packed"))
    with pytest.raises(stream.SettingsError, match="dispatch_batches=False"):
        trainer_for(dataset, tmp_path, transformers.Trainer).train()
    plain = trainer_for(dataset, tmp_path, transformers.Trainer, accelerator_config={"dispatch_batches": False})
    for trainer in (plain, trainer_for(dataset, tmp_path)):
        expected = list(torch.utils.data.DataLoader(dataset, 2, collate_fn=collate))
        torch.testing.assert_close(list(trainer.get_train_dataloader()), expected, atol=0, rtol=0)
    trainer_for(dataset, tmp_path, max_steps=1, save_strategy="steps", save_steps=1).train()
    with pytest.raises(stream.ResumeError, match="iterable dataset"):
        trainer_for(dataset, tmp_path, max_steps=2).train(str(tmp_path / "checkpoint-1"))


def test_a_trainer_that_would_pass_the_mixin_by_is_refused(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(transformers.Trainer, "_get_train_sampler")
        with pytest.raises(stream.SettingsError, match="_get_train_sampler"):
            trainer_for(data, tmp_path)
    monkeypatch.setattr("transformers.__version__", "4.56.2")
    with pytest.raises(stream.SettingsError, match=r"4\.57 or later"):
        trainer_for(data, tmp_path)
