"""TRL's DPOTrainer and RewardTrainer take the same step on packed pairs as on their own padded batch of those pairs."""

import json
import random

import datasets
import pytest
import torch
import transformers
import trl
from ranks_kit import on_ranks
from support import imported
from trainer_kit import (
    EOS,
    BinSFTTrainer,
    BinTrainer,
    arguments_of,
    go_offline,
    make_records,
    pack_folder,
    tiny_model,
    tiny_tokenizer,
    trainer_of,
)

import stream
from stream.torch import PackedDataset, PairsMixin, as_dataset, collate, collate_pairs, pair_log_probs

peft = imported("peft")

TOLERANCE = 1e-5
# Each of these is a mean over pairs.
METRICS = {
    "dpo": ["loss", "rewards/chosen", "rewards/accuracies", "rewards/margins", "logps/rejected"],
    "reward": ["loss", "accuracy", "margin", "mean_reward"],
}


def make_pairs(count):
    """By the id that each begins with. Their lengths vary widely, so bins differ in their numbers of pairs."""
    draw = random.Random(0)

    def text(longest):
        return "".join(draw.choices("abcdefgh", k=draw.randint(1, longest)))

    pairs = {}
    for first in range(48, 48 + count):
        longest = draw.choice([2, 4, 14])
        sides = {"chosen": "y" + text(longest), "rejected": "n" + text(longest)}
        pairs[first] = {"prompt": chr(first) + text(longest), **sides, "margin": draw.choice([0, 0.5, 2])}
    return pairs


PAIRS = make_pairs(27)


class PackedDPO(PairsMixin, trl.DPOTrainer):
    pass


class PackedReward(PairsMixin, trl.RewardTrainer):
    pass


class PaddedDPO(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        """It would tokenize again."""
        return dataset


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path)


def packed(folder, **options):
    options |= {"tokenizer": "bytes", "train_on": "pairs"}
    return stream.BinDataset(pack_folder(list(PAIRS.values()), folder / "pairs", **options))


def pairs_in(bins):
    return [PAIRS[each.input_ids[start]] for each in bins for start in each.cu_seqlens[:-1:2]]


def unpacked(kind, pairs):
    rows = []
    for pair in pairs:
        prompt = list(pair["prompt"].encode())
        sides = {f"{side}_ids": [*pair[side].encode(), EOS] for side in ("chosen", "rejected")}
        whole = {name: prompt + ids for name, ids in sides.items()} | {"margin": float(pair["margin"])}
        rows.append({"prompt_ids": prompt, **sides} if kind == "dpo" else whole)
    return datasets.Dataset.from_list(rows)


def models_of(kind, adapter=None):
    """The policy differs from its reference, or every loss would be log 2."""
    model, given = tiny_model(), {}
    if kind == "reward":
        model.config.num_labels = 1
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    elif adapter is None:
        given["ref_model"] = tiny_model()
        given["ref_model"].lm_head.weight.data *= 0.9
    if adapter is not None:
        task = "CAUSAL_LM" if kind == "dpo" else "SEQ_CLS"
        lora = peft.LoraConfig(task_type=task, r=2, lora_alpha=1, init_lora_weights=False)
        if adapter == "new":
            given["peft_config"] = lora
        else:
            model = peft.get_peft_model(model, lora)
    return given | {"model": model}


def trainer_for(kind, data, folder, *, padded=False, adapter=None, pad_id=0, given=None, **settings):
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    usual = {"max_length": None, "max_steps": 1, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.01}
    config = (trl.DPOConfig if kind == "dpo" else trl.RewardConfig)(str(folder), **quiet | usual | settings)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(1, EOS + 1)])
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    trainer = {"dpo": (PackedDPO, PaddedDPO), "reward": (PackedReward, trl.RewardTrainer)}[kind][padded]
    given = models_of(kind, adapter) | (given or {})
    return trainer(args=config, train_dataset=data, processing_class=tokenizer, **given)


def figures_of(kind, trainer, validation):
    """Those of one step, and of an evaluation after it."""
    trainer.train()
    step = trainer.state.log_history[0]
    trainer.evaluate(validation)
    after = trainer.state.log_history[-1]
    figures = {name: step[name] for name in [*METRICS[kind], "grad_norm", "num_tokens"]}
    return figures | {f"eval_{name}": after[f"eval_{name}"] for name in METRICS[kind]}


def trls_own(kind, bins, folder, **settings):
    """From one padded batch for the step, and one for the evaluation."""
    sizes = {"per_device_train_batch_size": len(PAIRS), "per_device_eval_batch_size": len(PAIRS)}
    trainer = trainer_for(kind, unpacked(kind, pairs_in(bins)), folder, padded=True, **sizes, **settings)
    return pytest.approx(figures_of(kind, trainer, unpacked(kind, PAIRS.values())), rel=TOLERANCE, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "settings", "packing"),
    [
        ("dpo", {}, {}),
        ("dpo", {"loss_type": ["ipo", "apo_zero"], "loss_weights": [0.1, 1], "ld_alpha": 0.5}, {"pad": True}),
        ("dpo", {"loss_type": "sigmoid_norm", "use_weighting": True}, {"format": "parquet", "align": 4}),
        ("dpo", {"adapter": "new"}, {}),
        ("dpo", {"adapter": "trained"}, {}),
        ("reward", {"center_rewards_coefficient": 0.1}, {"align": 4, "pad": True}),
        ("reward", {"pad_id": EOS}, {}),
        ("reward", {"adapter": "new"}, {}),
    ],
    ids=str,
)
def test_an_accumulated_step_is_trls_own(tmp_path, kind, settings, packing):
    data = packed(tmp_path, **packing)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 2}
    trainer = trainer_for(kind, data, tmp_path, **sizes, **settings)
    figures = figures_of(kind, trainer, data)
    bins = [data[index] for index in trainer.bins_of_step(1)]
    assert len({len(pairs_in(bins[start : start + 2])) for start in (0, 2, 4)}) > 1
    assert figures == trls_own(kind, bins, tmp_path, **settings)


def _on_a_rank(folder, batch):
    data, found = stream.BinDataset(folder / "pairs"), {}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": batch}
    for kind in METRICS:
        trainer = trainer_for(kind, data, folder, **sizes)
        found[kind] = figures_of(kind, trainer, data), trainer.bins_of_step(1)
    if trainer.is_world_process_zero():
        (folder / "found.json").write_text(json.dumps(found))


def test_a_step_on_two_ranks_is_trls_own_on_one(tmp_path):
    data = packed(tmp_path)
    # The last round of the evaluation then leaves one rank without any pair.
    batch = next(size for size in range(1, len(data)) if 0 < len(data) % (2 * size) <= size)
    assert on_ranks(2, tmp_path, _on_a_rank, tmp_path, batch) == [0, 0]
    for kind, (figures, indices) in json.loads((tmp_path / "found.json").read_text()).items():
        bins = [data[index] for index in indices]
        assert len(pairs_in(bins[0::2])) != len(pairs_in(bins[1::2]))
        assert figures == trls_own(kind, bins, tmp_path)


@pytest.mark.parametrize("route", ["folder", "mix", "view of a mix"])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, route):
    data = packed(tmp_path)
    if route != "folder":
        data = stream.BinMix({"pairs": tmp_path / "pairs"}, [stream.Phase({"pairs": 1}, bins=6)])
    data = as_dataset(data) if route == "view of a mix" else data
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken = trainer_for("dpo", data, tmp_path / "run", **settings)
    unbroken.train()
    resumed = trainer_for("dpo", data, tmp_path / "again", **settings)
    resumed.train(str(tmp_path / "run/checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(stream.ResumeError):
        trainer_for("dpo", data, tmp_path / "other", seed=1, **settings | {"per_device_train_batch_size": 1}).train(
            str(tmp_path / "run/checkpoint-1")
        )


def test_log_probabilities_are_those_of_each_answer_alone(tmp_path):
    bins, model = list(packed(tmp_path, align=4)), tiny_model()
    batch = collate_pairs(bins)
    for side, found in zip(("chosen_ids", "rejected_ids"), pair_log_probs(model, batch), strict=True):
        expected = []
        for row in unpacked("dpo", pairs_in(bins)):
            ids, labels = row["prompt_ids"] + row[side], [-100] * len(row["prompt_ids"]) + row[side]
            expected.append(-model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=1).loss)
        torch.testing.assert_close(found, torch.stack(expected), rtol=TOLERANCE, atol=0)
        assert found.requires_grad
    assert batch["margins"].tolist() == [pair["margin"] for pair in pairs_in(bins)]
    assert model(**batch).loss is None


def test_pairs_are_never_trained_as_ordinary_rows(tmp_path):
    data = packed(tmp_path, format="parquet")
    rows = datasets.load_dataset(str(tmp_path / "pairs"), split="train")
    attempts = [
        lambda: collate(data[0]),
        lambda: collate(rows[0]),
        lambda: collate(next(iter(PackedDataset(tmp_path / "pairs")))),
        BinTrainer(tiny_model(), arguments_of(tmp_path), collate, data).train,
        BinTrainer(tiny_model(), arguments_of(tmp_path), collate_pairs, data).train,
        trainer_of(tiny_model(), as_dataset(data), tmp_path).train,
        trainer_of(tiny_model(), as_dataset(data), tmp_path, kind=BinSFTTrainer).train,
        trainer_of(tiny_model(), rows, tmp_path, kind=BinSFTTrainer).train,
    ]
    for attempt in attempts:
        with pytest.raises(stream.SettingsError, match="PairsMixin"):
            attempt()


def test_ordinary_rows_are_never_trained_as_pairs(tmp_path):
    data = stream.BinDataset(pack_folder(make_records(), tmp_path / "packed"))
    with pytest.raises(stream.SettingsError, match="no preference pairs"):
        trainer_for("dpo", data, tmp_path, per_device_train_batch_size=1).train()


def test_what_cannot_be_honoured_is_refused(tmp_path, monkeypatch):
    data = packed(tmp_path)
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    encoder = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=300, num_labels=1)
    for kind, settings, complaint in [
        ("dpo", {"max_length": 1024}, "max_length=None"),
        ("dpo", {"precompute_ref_log_probs": True}, "precompute_ref_log_probs=False"),
        ("dpo", {"loss_type": ["sigmoid", "sft"]}, "'sft' is not a mean over pairs"),
        ("dpo", {"loss_type": "aot"}, "'aot' is not a mean over pairs"),
        ("dpo", {"given": {"data_collator": collate}}, "its own data_collator"),
        ("dpo", {"given": {"compute_metrics": dict}}, "compute_metrics"),
        ("dpo", {"given": {"peft_config": prompts}}, "prompt learning"),
        ("reward", {"eos_token": "<end>"}, "eos_token=None"),
        ("reward", {"chat_template_path": "template.jinja"}, "chat_template_path=None"),
        ("reward", {"given": {"model": transformers.BertForSequenceClassification(encoder)}}, "`score` head"),
    ]:
        with pytest.raises(stream.SettingsError, match=complaint):
            trainer_for(kind, data, tmp_path, **settings)
    with pytest.raises(stream.SettingsError, match="no predictions"):
        trainer_for("reward", data, tmp_path).predict(data)
    with pytest.raises(stream.SettingsError, match="before TRL's DPOTrainer"):
        type("Trainer", (PairsMixin, trl.SFTTrainer), {})(tiny_model())
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    with pytest.raises(stream.SettingsError, match=r"needs TRL 1\.20, not 1\.21"):
        trainer_for("dpo", data, tmp_path)


@pytest.mark.parametrize(("kind", "role"), [("dpo", "ref_model"), ("reward", "model")])
def test_a_model_that_ignores_boundaries_is_refused(tmp_path, kind, role):
    config = transformers.MptConfig(d_model=32, n_heads=2, n_layers=1, vocab_size=300, num_labels=1)
    leaky = (transformers.MptForCausalLM if kind == "dpo" else transformers.MptForSequenceClassification)(config)
    trainer = trainer_for(kind, packed(tmp_path), tmp_path, given={role: leaky}, gradient_checkpointing=False)
    with pytest.raises(stream.SettingsError, match="see those before it"):
        trainer.train()
