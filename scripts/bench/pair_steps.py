"""Times steps of DPO on packed pairs, and on TRL's padded batches of the same pairs. It prints JSON.

Usage: pair_steps.py FILE MODEL FOLDER. The contenders take turns at each step, in one process and one thread.
"""

import json
import os
import random
import sys
import time
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers
import trl

import stream
from stream.torch import PairsMixin

PACK_SIZE, BINS_IN_A_STEP, STEPS = 2048, 4, 3
# The model keeps its width, and this share of its layers and vocabulary. So each part keeps its share of the time.
SHRINK = 15


class Packed(PairsMixin, trl.DPOTrainer):
    checks_boundaries = False  # It is done once, and is no part of a step.


class Padded(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


class Clock(transformers.TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds -= time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.process_time()


def pairs_of(row: dict[str, list[int]]) -> list[dict[str, list[int]]]:
    """As TRL's own preparation gives them. Whatever follows an answer's last trained token counts as part of it."""
    ids, labels = (torch.tensor(row[name]).split(row["seq_lengths"]) for name in ("input_ids", "labels"))
    pairs = []
    for chosen, rejected, marks in zip(ids[0::2], ids[1::2], labels[0::2], strict=True):
        start = int((marks != -100).nonzero()[0])
        parts = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
        pairs.append({name: each.tolist() for name, each in parts.items()})
    return pairs


def slots(pairs: list[dict[str, list[int]]], batch: int) -> int:
    longest = [len(each["prompt_ids"]) + max(len(each["chosen_ids"]), len(each["rejected_ids"])) for each in pairs]
    batches = [longest[start : start + batch] for start in range(0, len(longest), batch)]
    return sum(2 * len(each) * max(each) for each in batches)


def step_seconds(kind: type, rows: list[Any], batch: int, config: Any, tokenizer: Any) -> float:
    model, reference = (transformers.AutoModelForCausalLM.from_config(config, dtype="float32") for _ in range(2))
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": -(-len(rows) // batch)}
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = trl.DPOConfig("run", max_length=None, max_steps=1, gradient_checkpointing=False, **sizes, **quiet)
    data, clock = datasets.Dataset.from_list(rows), Clock()
    kind(model, reference, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[clock]).train()
    return clock.seconds


def measure(file: str, name: str, folder: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    stream.pack_to_folder_sync(file, folder, tokenizer=name, train_on="pairs", pack_size=PACK_SIZE, overlong="drop")
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoConfig.from_pretrained(name)
    config.num_hidden_layers //= SHRINK
    config.vocab_size //= SHRINK
    rows = [each.to_dict() for each in stream.BinDataset(folder)]
    for row in rows:
        for column in ("input_ids", "labels"):
            row[column] = [each if each < 0 else each % config.vocab_size for each in row[column]]
    random.Random(0).shuffle(rows)
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for step in range(STEPS):
        own = rows[step * BINS_IN_A_STEP :][:BINS_IN_A_STEP]
        pairs = [pair for row in own for pair in pairs_of(row)]
        tokens = sum(len(row["input_ids"]) for row in own)
        found["packed"].update(slots=tokens, seconds=step_seconds(Packed, own, 1, config, tokenizer))
        for label, batch in {"padded, one pair each": 1, "padded, one for the step": len(pairs)}.items():
            seconds = step_seconds(Padded, pairs, batch, config, tokenizer)
            found[label].update(slots=slots(pairs, batch), seconds=seconds)
    return found


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = measure(*sys.argv[1:])
    print(json.dumps(result))
