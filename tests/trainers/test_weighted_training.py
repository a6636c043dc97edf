"""A step on weighted bins has the loss and gradient of a sum worked out record by record, or is refused."""

import json
import random
from functools import partial

import datasets
import pytest
import torch
import transformers
import trl
from ranks_kit import on_ranks
from support import imported
from trainer_kit import (
    EOS,
    VOCABULARY,
    BinSFTTrainer,
    BinTrainer,
    arguments_of,
    go_offline,
    pack_folder,
    tiny_model,
    tiny_tokenizer,
    trainer_of,
)

import stream
from stream.torch import PackedDataset, TrainerMixin, as_dataset, collate, weighted_loss, weights_of

TOLERANCE = 1e-5
STEP = {"max_steps": 1, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.0, "per_device_eval_batch_size": 2}


def make_records(count):
    """By the id that each begins with. The weights are small, so that those of a step add up to less than 1."""
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcdefgh", k=draw.randint(1, 24))) for _ in range(count)]
    return {
        first: {"prompt": f"{chr(first)}?", "completion": text, "weight": draw.choice([0.0005, 0.001, 0.004])}
        for first, text in enumerate(texts, 48)
    }


RECORDS = make_records(36)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path)


def packed(folder, mode="data", **options):
    records = [each if mode == "data" else {**each, "weight": 1} for each in RECORDS.values()]
    weights = {"loss_weights": mode} if mode else {}
    return stream.BinDataset(pack_folder(records, folder / str(mode), tokenizer="bytes", **weights, **options))


def by_records(model, bins, mode="data"):
    """The loss and the norm of its gradient. A bin without weights counts each of its tokens once."""
    loss = total = 0
    for each in bins:
        for record in (RECORDS[first] for first in each.input_ids[each.cu_seqlens[:-1]]):
            prompt, answer = list(record["prompt"].encode()), [*record["completion"].encode(), EOS]
            weight = 1 if each.loss_weights is None else record["weight"] if mode == "data" else 1 / len(answer)
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            loss += weight * torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
            total += weight * len(answer)
    gradients = torch.autograd.grad(loss / total, [each for each in model.parameters() if each.requires_grad])
    return [(loss / total).item(), torch.cat([each.flatten() for each in gradients]).norm().item()]


def trainer_for(route, model, data, folder, **settings):
    if route == "trl":
        return trainer_of(model, as_dataset(data), folder, kind=BinSFTTrainer, **STEP | settings)
    return BinTrainer(model, arguments_of(folder, **STEP | settings), collate, data)


def figures_of(trainer):
    loss = trainer.train().training_loss
    norm = trainer.state.log_history[0]["grad_norm"]
    return [loss, norm, trainer.evaluate(trainer.train_dataset)["eval_loss"]]


def expected_of(model, data, indices, mode="data"):
    step, whole = by_records(model, [data[index] for index in indices], mode), by_records(model, data, mode)
    return pytest.approx([*step, whole[0]], rel=TOLERANCE)


def with_lora():
    peft = imported("peft")
    return peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))


@pytest.mark.parametrize("route", ["transformers", "trl"])
@pytest.mark.parametrize(
    ("mode", "packing", "make_model"),
    [
        ("data", {"align": 4, "pad": True}, tiny_model),
        ("record", {"format": "parquet"}, tiny_model),
        ("data", {}, with_lora),
    ],
    ids=["data", "record", "peft"],
)
def test_an_accumulated_step_is_the_weighted_mean(tmp_path, route, mode, packing, make_model):
    data = packed(tmp_path, mode, **packing)
    trainer = trainer_for(
        route, make_model(), data, tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3
    )
    assert figures_of(trainer) == expected_of(make_model(), data, trainer.bins_of_step(1), mode)


def test_trl_applies_the_weights_of_rows_that_datasets_read(tmp_path):
    data = packed(tmp_path, format="parquet")
    rows = datasets.load_dataset(str(tmp_path / "data"), split="train")
    trainer = trainer_of(tiny_model(), rows, tmp_path, kind=BinSFTTrainer, **STEP)
    assert figures_of(trainer) == expected_of(tiny_model(), data, trainer.bins_of_step(1))


def half_weighted(folder):
    return stream.BinMix({"a": folder / "record", "b": folder / "None"}, [stream.Phase({"a": 1, "b": 1}, bins=7)])


def _on_a_rank(folder):
    found = []
    for route in ("transformers", "trl"):
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
        trainer = trainer_for(route, tiny_model(), half_weighted(folder), folder, **sizes)
        found.append((figures_of(trainer), trainer.bins_of_step(1)))
    with pytest.raises(stream.SettingsError, match="average_tokens_across_devices"):
        trainer_for(
            "trl", tiny_model(), half_weighted(folder), folder, average_tokens_across_devices=False, **sizes
        ).train()
    if trainer.is_world_process_zero():
        (folder / "found.json").write_text(json.dumps(found))


def test_two_ranks_share_a_step_of_bins_with_and_without_weights(tmp_path):
    packed(tmp_path, "record"), packed(tmp_path, None)
    assert on_ranks(2, tmp_path, _on_a_rank, tmp_path) == [0, 0]
    mix = half_weighted(tmp_path)
    for figures, indices in json.loads((tmp_path / "found.json").read_text()):
        assert {mix[index].loss_weights is None for index in indices} == {False, True}
        assert figures == expected_of(tiny_model(), [mix[index] for index in range(7)], indices, "record")


def test_a_loop_of_ones_own(tmp_path):
    weighted, plain, model = packed(tmp_path), packed(tmp_path, None), tiny_model()
    for bins in (list(PackedDataset(tmp_path / "data")), [weighted[0], plain[1]], [plain[0]]):
        batch = collate(bins)
        loss = weighted_loss(model, batch) / weights_of(batch).sum()
        assert loss.item() == pytest.approx(by_records(model, bins)[0], rel=TOLERANCE)


def test_the_loss_that_balances_experts_is_kept(tmp_path):
    def experts(coefficient):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": coefficient}
        return transformers.MixtralForCausalLM(
            transformers.MixtralConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes, **routing)
        )

    data = packed(tmp_path)
    trainers = [
        trainer_for("transformers", experts(each), data, tmp_path, per_device_train_batch_size=1) for each in (0.0, 0.5)
    ]
    without, with_balance = (each.train().training_loss for each in trainers)
    balance = experts(0.5)(**collate(data[trainers[0].bins_of_step(1)[0]])).aux_loss.item()
    assert with_balance - without == pytest.approx(0.5 * balance, rel=1e-4)


def test_weights_are_never_ignored(tmp_path):
    class OwnLoss:
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    def unweighted(bins):
        return collate(
            [{name: each.to_dict()[name] for name in ("input_ids", "seq_lengths", "labels")} for each in bins]
        )

    data, arguments = packed(tmp_path), partial(arguments_of, tmp_path, per_device_train_batch_size=1)
    assert tiny_model()(**collate(data[0])).loss is None
    with pytest.raises(ValueError, match="did not return a loss"):
        transformers.Trainer(tiny_model(), arguments(), collate, data).train()
    over, under = (
        type("Trainer", bases, {}) for bases in [(OwnLoss, BinTrainer), (TrainerMixin, OwnLoss, transformers.Trainer)]
    )
    attempts = [
        (trainer_of(tiny_model(), as_dataset(data), tmp_path, kind=trl.SFTTrainer), "ignore the rows' loss weights"),
        (over(tiny_model(), arguments(), collate, data), "must call the mixin's"),
        (under(tiny_model(), arguments(), collate, data), "its own compute_loss"),
        (BinTrainer(tiny_model(), arguments(), unweighted, data), "data_collator would lose"),
        (BinTrainer(tiny_model(), arguments(label_smoothing_factor=0.1), collate, data), "label_smoothing_factor"),
        (BinTrainer(tiny_model(), arguments(), collate, data, compute_loss_func=max), "compute_loss_func"),
        (trainer_for("trl", tiny_model(), data, tmp_path, loss_type="dft"), "loss_type"),
    ]
    for trainer, complaint in attempts:
        with pytest.raises(stream.SettingsError, match=complaint):
            trainer.train()


def test_trls_own_preparation_may_not_drop_the_weights(tmp_path):
    rows = stream.pack(list(RECORDS.values()), tokenizer="bytes", pack_size=64, loss_weights="data")
    data = datasets.Dataset.from_list([each.to_dict() for each in rows])
    config = trl.SFTConfig(str(tmp_path), packing=True, use_cpu=True, bf16=False, report_to=[])
    with pytest.raises(stream.SettingsError, match="TRL would drop the rows' loss_weights"):
        BinSFTTrainer(tiny_model(), config, train_dataset=data, processing_class=tiny_tokenizer())
