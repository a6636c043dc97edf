"""Each training program of docs/trainers.md, as it is written there: killed, and resumed on other ranks."""

import json
import re
import signal
from collections import defaultdict

import pytest
from docs_kit import ROOT
from ranks_kit import on_ranks
from trainer_kit import make_records, numbers_of, pack_folder, targets_in, tiny_model, tiny_tokenizer, unpacked_loss
from watched_job import watch

import stream
from stream.torch import collate

RECORDS = make_records(110)
GLOBAL_BATCH, EPOCHS, SAVE_STEPS = 4, 3, 4
_BLOCKS = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/trainers.md").read_text())
PROGRAMS = dict(
    zip(
        ["transformers", "trl", "own_loop", "accelerate"],
        [block for block in _BLOCKS if "SAVE_STEPS" in block],
        strict=True,
    )
)


def program_of(name):
    numbers = f"SAVE_STEPS = {GLOBAL_BATCH}, {EPOCHS}, {SAVE_STEPS}"
    program, count = re.subn(r"SAVE_STEPS = \d+, \d+, \d+", numbers, PROGRAMS[name])
    assert count == 1
    return program


def workplace(folder):
    tiny_model().save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    pack_folder(RECORDS, folder / "packed", validation=0.1)
    return folder


def train(program, folder, ranks, fatal_step=-1):
    """The records of each step of this job, and how far each rank's weights had then moved."""
    assert on_ranks(ranks, folder, watch, program, fatal_step) == [-signal.SIGKILL if fatal_step > 0 else 0] * ranks
    records, moved = defaultdict(list), defaultdict(list)
    for entry in map(json.loads, (folder / "log.jsonl").rename(folder / "read.jsonl").read_text().splitlines()):
        records[entry["step"]] = sorted(records[entry["step"]] + entry["records"])
        moved[entry["step"]].append(entry["moved"])
    return records, moved


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_killed_program_goes_on_with_the_same_steps_and_weights(tmp_path, name):
    """It resumes within the second epoch on two ranks and on one, and at that epoch's end on two."""
    program, broken = program_of(name), workplace(tmp_path / "broken")
    data = stream.BinDataset(broken / "packed")
    assert divmod(len(data), GLOBAL_BATCH) in [(6, 1), (6, 2), (6, 3)]
    order = stream.BinSampler(data, seed=42 if "Trainer" in program else 0, global_batch=GLOBAL_BATCH)
    expected = {n + 1: sorted(numbers_of(collate([data[i] for i in order.bins_of_step(n)]))) for n in range(18)}
    records, moved = train(program, workplace(tmp_path / "unbroken"), 1)
    assert records == expected
    for ranks, first, fatal_step in [(2, 1, 9), (2, 9, 10), (1, 9, 13), (2, 13, -1)]:
        steps = range(first, (fatal_step if fatal_step > 0 else 18) + 1)
        its_records, its_moves = train(program, broken, ranks, fatal_step)
        assert its_records == {step: expected[step] for step in steps}
        assert its_moves == {step: pytest.approx(moved[step] * ranks, rel=1e-4) for step in steps}


def test_transformers_resumes_with_another_batch_size_for_each_rank(tmp_path):
    program = re.sub(r"1,\s+gradient_accumulation_steps=", "", program_of("transformers"))
    assert "per_device_train_batch_size=GLOBAL_BATCH //" in program
    killed, _ = train(program, workplace(tmp_path), 2, fatal_step=10)
    resumed, _ = train(program, tmp_path, 1, fatal_step=10)
    assert resumed == {step: killed[step] for step in (9, 10)}


def test_transformers_evaluates_on_two_ranks_and_then_shares_its_gradients(tmp_path):
    evaluation = "print(trainer.evaluate(train)['eval_loss'], file=open('losses', 'a'), flush=True)\n"
    program = program_of("transformers").replace("trainer.train(", evaluation + "trainer.train(")
    _, moved = train(program, workplace(tmp_path), 2, fatal_step=2)
    assert moved[2][0] == moved[2][1]
    records = [RECORDS[number] for number in numbers_of(collate(list(stream.BinDataset(tmp_path / "packed"))))]
    one_by_one = pytest.approx(unpacked_loss(tiny_model(), records) / targets_in(records), rel=1e-6)
    assert list(map(float, (tmp_path / "losses").read_text().split())) == [one_by_one] * 2
