"""Training on a `BinMix`, whose plan changes on the way."""

import json
import signal
from collections import Counter

import pytest
import torch
import transformers
from ranks_kit import on_ranks
from torchdata.stateful_dataloader import StatefulDataLoader
from trainer_kit import (
    BinSFTTrainer,
    BinTrainer,
    arguments_of,
    held_out,
    make_records,
    pack_folder,
    targets_in,
    tiny_model,
    trainer_of,
    unpacked_loss,
)
from watched_job import watch

import stream
from stream import BinMix, Phase
from stream.torch import as_dataset, collate

RECORDS = make_records(250)
PARTS = {"web": RECORDS[:130], "code": RECORDS[130:200], "maths": RECORDS[200:]}
MAIN = {"web": 70, "code": 30}
PROGRAM = """
import glob, json, os, stream, transformers
from stream import BinMix, Phase
from stream.torch import TrainerMixin, collate

class Trainer(TrainerMixin, transformers.Trainer):
    pass

class Losses(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs and state.is_world_process_zero:
            print(json.dumps([state.global_step, logs["loss"]]), file=open("losses.jsonl", "a"), flush=True)

sources = {name: f"../{name}" for name in ("web", "code")}
mix = BinMix(sources, [Phase({"web": 70, "code": 30}, tokens=2200)])
if IS_FINAL:
    phases = [*mix.phases_until(6 * 4), Phase({"web": 1, "maths": 1}, bins=6 * 4)]
    mix = BinMix(sources | {"maths": "../maths"}, phases, epochs={"maths": 2})
arguments = transformers.TrainingArguments(
    "run", per_device_train_batch_size=1, gradient_accumulation_steps=4 // int(os.environ["WORLD_SIZE"]),
    num_train_epochs=1, save_steps=4, logging_steps=1, lr_scheduler_type="constant", learning_rate=1e-3,
)
model = transformers.AutoModelForCausalLM.from_pretrained("./model")
trainer = Trainer(model, arguments, data_collator=collate, train_dataset=mix, callbacks=[Losses()])
trainer.train(resume_from_checkpoint=bool(glob.glob("run/checkpoint-*")))
"""


@pytest.fixture
def folders(tmp_path):
    return {name: pack_folder(records, tmp_path / name, validation=0.1) for name, records in PARTS.items()}


@pytest.fixture
def mix(folders):
    return BinMix(folders, [Phase(MAIN, bins=8), Phase({"maths": 1, "web": 1}, bins=8)])


def trained(folder, ranks, is_final, fatal_step=-1):
    """The records and the loss of each step of this job."""
    tiny_model().save_pretrained(folder / "model")
    codes = on_ranks(ranks, folder, watch, PROGRAM.replace("IS_FINAL", str(is_final)), fatal_step)
    assert codes == [-signal.SIGKILL if fatal_step > 0 else 0] * ranks
    entries, losses = (
        list(map(json.loads, (folder / name).rename(folder / "read").read_text().splitlines()))
        for name in ("log.jsonl", "losses.jsonl")
    )
    records = {
        step: sorted(n for each in entries if each["step"] == step for n in each["records"]) for step, _ in losses
    }
    return records, dict(losses)


@pytest.mark.usefixtures("folders")
def test_a_run_that_is_killed_and_given_another_phase_is_an_unbroken_run_of_the_final_plan(tmp_path):
    records, losses = trained(tmp_path / "unbroken", 1, is_final=True)
    killed = trained(tmp_path / "broken", 2, is_final=False, fatal_step=5)
    resumed = trained(tmp_path / "broken", 1, is_final=True)
    assert (list(killed[0]), list(resumed[0])) == ([1, 2, 3, 4, 5], list(range(5, 13)))
    assert killed[0] | resumed[0] == records and max(records[12]) >= 200 > max(records[6])
    assert killed[1] | resumed[1] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("with_trl", [False, True])
def test_the_mixin_logs_each_sources_tokens_and_validation_loss(mix, folders, tmp_path, with_trl):
    settings = {"num_train_epochs": 1, "logging_steps": 1, "eval_strategy": "epoch", "learning_rate": 0}
    if with_trl:
        trainer = trainer_of(tiny_model(), as_dataset(mix), tmp_path, kind=BinSFTTrainer, **settings)
    else:
        trainer = BinTrainer(
            tiny_model(), arguments_of(tmp_path, per_device_train_batch_size=2, **settings), collate, mix
        )
    trainer.train()
    steps = [each for each in trainer.state.log_history if "loss" in each]
    assert [trainer.bins_of_step(step) for step in (1, 8)] == [[0, 1], [14, 15]]
    assert [each["tokens_maths"] > 0 for each in steps] == [False] * 4 + [True] * 4
    found = Counter(mix.source_of(index) for index, each in enumerate(mix) for _ in each.input_ids)
    assert {name: steps[-1][f"tokens_{name}"] for name in PARTS} == pytest.approx(found, rel=0.25)
    logged = {key: value for each in trainer.state.log_history for key, value in each.items()}
    for name, folder in folders.items():
        records = [RECORDS[number] for number in held_out(folder)]
        expected = unpacked_loss(tiny_model(), records) / targets_in(records)
        assert logged[f"eval_{name}_loss"] == pytest.approx(expected, rel=1e-5)


def test_what_would_repeat_a_mix_or_blend_its_phases_is_refused(mix, tmp_path):
    with pytest.raises(stream.SettingsError, match="in 2 steps: set num_train_epochs=1"):
        BinTrainer(tiny_model(), arguments_of(tmp_path), collate, mix).train()
    for shuffle in (
        lambda: transformers.Trainer(tiny_model(), arguments_of(tmp_path), collate, mix).train(),
        lambda: trainer_of(tiny_model(), as_dataset(mix), tmp_path).train(),
        lambda: torch.utils.data.DataLoader(mix, shuffle=True),
        lambda: torch.utils.data.DistributedSampler(mix, 2, 0),
    ):
        with pytest.raises(stream.SettingsError, match="blend its phases"):
            shuffle()
    longer = BinMix({name: tmp_path / name for name in PARTS}, [*mix.phases, Phase(MAIN, bins=2)])
    with pytest.raises(stream.SettingsError, match="another mix than its sampler"):
        list(torch.utils.data.DataLoader(longer, sampler=stream.BinSampler(mix), collate_fn=collate))
    assert list(torch.utils.data.DistributedSampler(mix, 2, 0, shuffle=False)) == list(range(0, 16, 2))


def test_a_view_of_a_mix_gives_no_selection(mix):
    for select in (lambda view: view.select(range(4)), lambda view: view.shuffle(0)):
        with pytest.raises(stream.SettingsError, match="phases_until"):
            select(as_dataset(mix))


def test_a_trainer_that_has_finished_a_mix_goes_on_with_a_longer_one(folders, tmp_path):
    def trainer_for(*lengths, **settings):
        settings |= {
            "per_device_train_batch_size": 4,
            "num_train_epochs": 1,
            "logging_steps": 1,
            "save_strategy": "epoch",
        }
        mix = BinMix(folders, [Phase(MAIN, bins=each) for each in lengths])
        return BinTrainer(tiny_model(), arguments_of(tmp_path / "run", **settings), seen_in(mix), mix)

    def seen_in(mix):
        places = {each.input_ids.tobytes(): place for place, each in enumerate(mix)}
        return lambda bins: seen.extend(places[each.input_ids.tobytes()] for each in bins) or collate(bins)

    seen = []
    trainer_for(10, train_sampling_strategy="sequential").train()
    trainer_for(10, 6).train(resume_from_checkpoint=True)
    assert seen == list(range(16))
    with pytest.raises(stream.ResumeError, match="repeat the start of a mix"):
        trainer_for(10, 10, ignore_data_skip=True).train(resume_from_checkpoint=True)


def test_a_stateful_loader_that_has_finished_a_mix_goes_on_with_a_longer_one(folders):
    def loader_for(*lengths):
        order = stream.BinSampler(mix := BinMix(folders, [Phase(MAIN, bins=each) for each in lengths]), global_batch=2)
        return StatefulDataLoader(range(len(mix)), 2, sampler=order, num_workers=2, collate_fn=list)

    first, second = loader_for(10), loader_for(10, 4)
    seen = list(first)
    second.load_state_dict(first.state_dict())
    assert [index for batch in seen + list(second) for index in batch] == list(range(14))


def test_spawned_workers_read_a_mix(mix):
    order = stream.BinSampler(mix, global_batch=2)
    loader = torch.utils.data.DataLoader(
        mix, 2, sampler=order, collate_fn=collate, num_workers=1, multiprocessing_context="spawn"
    )
    expected = [collate([mix[index], mix[index + 1]])["input_ids"].tolist() for index in range(0, 16, 2)]
    assert [batch["input_ids"].tolist() for batch in loader] == expected
