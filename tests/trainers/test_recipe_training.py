"""TRL's SFTTrainer trains and evaluates on the two splits that the command makes of a recipe."""

import json
import subprocess
import sys
from collections import Counter

import datasets
import pytest
from trainer_kit import EOS, go_offline, tiny_model, trainer_of, unpacked_loss

PACK_SIZE = 128
BUDGET = 4000
RECIPE = f"""
tokenizer: bytes
pack_size: {PACK_SIZE}
part_bins: 8
max_tokens: {BUDGET}
validation: 0.2
mix:
  - {{name: prose, inputs: prose.jsonl, weight: 40}}
  - {{name: chat, inputs: chat.jsonl, chat_template: template.jinja, weight: 30}}
  - {{name: sums, inputs: sums.jsonl, prompt_field: question, completion_field: answer, weight: 30, epochs: 4}}
"""
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SHARES = {"prose": 0.4, "chat": 0.3, "sums": 0.3}


def sources():
    """Each record with its source, and the tokens that must be context and then trained."""
    for number in range(150):
        text = f"page {number}" + " la" * (number % 9)
        yield "prose", {"text": text}, [], [*text.encode(), EOS]
    for number in range(80):
        question, answer = f"say {number}", "!" * (number % 5 + 1)
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        yield (
            "chat",
            {"messages": turns},
            [*f"user: {question}".encode(), EOS, *b"assistant: "],
            [*answer.encode(), EOS],
        )
    for number in range(60):
        question, answer = f"{number} + {number} is ", str(2 * number)
        yield "sums", {"question": question, "answer": answer}, [*question.encode()], [*answer.encode(), EOS]


EXPECTED = {
    (*context, *trained): {
        "source": name,
        "input_ids": context + trained,
        "loss_mask": [0] * len(context) + [1] * len(trained),
    }
    for name, _, context, trained in sources()
}
# The text that reaches a shard's budget is cut there.
CUT = {
    ids[:end]: {"source": "prose", "loss_mask": [1] * end}
    for ids, each in EXPECTED.items()
    if each["source"] == "prose"
    for end in range(1, len(ids))
}
KNOWN = CUT | EXPECTED


def pack(work, format, shards):
    (work / "mix.yaml").write_text(RECIPE)
    (work / "template.jinja").write_text(TEMPLATE)
    for name in SHARES:
        lines = [json.dumps(record) + "\n" for source, record, *_ in sources() if source == name]
        (work / f"{name}.jsonl").write_text("".join(lines))
    command = [sys.executable, "-P", "-m", "stream", "pack", "--recipe", work / "mix.yaml", "--format", format, "-q"]
    for shard in range(shards):
        flags = ["--shard", f"{shard}/{shards}"] if shards > 1 else []
        subprocess.run([*command, *flags, "--out-dir", work / "packed"], check=True, timeout=120)
    return str(work / "packed")


def watch(model):
    """The sequences that the model is given in training and in evaluation. Each must be a record, with its labels."""
    seen = {True: [], False: []}

    def note(module, _, batch):
        starts = (batch["position_ids"][0] == 0).nonzero().flatten()[1:]
        pieces = (batch[name][0].tensor_split(starts) for name in ("input_ids", "labels"))
        for ids, labels in zip(*pieces, strict=True):
            ids = tuple(ids.tolist())
            mask = KNOWN[ids]["loss_mask"]
            assert labels.tolist() == [-100, *(t if m else -100 for t, m in zip(ids[1:], mask[1:], strict=True))]
            seen[module.training].append(ids)

    model.register_forward_pre_hook(note, with_kwargs=True)
    return seen[True], seen[False]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_trl_trains_on_the_mix_and_evaluates_on_the_rest(tmp_path, monkeypatch, format, shards):
    go_offline(monkeypatch, tmp_path)
    data = datasets.load_dataset(pack(tmp_path, format, shards))
    assert list(data) == ["train", "validation"]
    settings = {"num_train_epochs": 1, "learning_rate": 0.01, "per_device_train_batch_size": 4}
    trainer = trainer_of(
        tiny_model(), data["train"], tmp_path, data["validation"], per_device_eval_batch_size=64, **settings
    )
    trained, evaluated = watch(trainer.model)
    before, held = trainer.evaluate()["eval_loss"], list(evaluated)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before

    records = [EXPECTED[ids] for ids in held]
    targets = sum(sum(each["loss_mask"][1:]) for each in records)
    assert before == pytest.approx(unpacked_loss(tiny_model(), records) / targets, rel=1e-5)
    assert {each["source"] for each in records} == SHARES.keys()
    assert len(set(held)) == len(held) and not set(held) & set(trained)

    assert sum(ids in CUT for ids in trained) <= shards
    longest, total = max(map(len, EXPECTED)), sum(map(len, trained))
    assert BUDGET - shards * longest < total <= BUDGET
    for name, share in SHARES.items():
        own = [ids for ids in trained if KNOWN[ids]["source"] == name]
        assert sum(map(len, own)) == pytest.approx(share * total, abs=shards * longest)
        assert max(Counter(own).values()) in ((2, 3, 4) if name == "sums" else (1,))
    # A source that came round again has had each of its records in one of the splits.
    assert {ids for ids, each in EXPECTED.items() if each["source"] == "sums"} <= {*trained, *held}
