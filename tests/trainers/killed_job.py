"""One rank of a training job that saves every third step: killed_job.py ROUTE DATA FOLDER STEP_TO_DIE_AFTER

It goes on from the last checkpoint in FOLDER, and appends what each step held to a log there.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import transformers
from trainer_kit import BinTrainer, arguments_of, numbers_of, tiny_model

import stream
from stream.torch import collate

GLOBAL_BATCH, EPOCHS, SAVE_STEPS, RATE = 4, 2, 3, 0.02
route, data, folder, fatal_step = sys.argv[1], stream.BinDataset(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def log(**entry):
    with (folder / "log.jsonl").open("a") as file:
        file.write(json.dumps(entry) + "\n")


def end_step(step):
    if step == fatal_step:
        torch.distributed.barrier()
        os.killpg(0, signal.SIGKILL)


def own_loop():
    model = trained = tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    order, step = stream.BinSampler(data, seed=1, rank=rank, world_size=ranks, global_batch=GLOBAL_BATCH), 0
    if (path := folder / "checkpoint.pt").exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        order.load_state_dict(saved["order"])
        step = saved["step"]
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        trained = torch.nn.parallel.DistributedDataParallel(model)
    loader = torch.utils.data.DataLoader(data, GLOBAL_BATCH // ranks, sampler=order, collate_fn=collate, num_workers=1)
    for epoch in range(order.epoch, EPOCHS):
        order.set_epoch(epoch)
        for batch in loader:
            tokens = (batch["labels"] != -100).sum()
            if ranks > 1:
                torch.distributed.all_reduce(tokens)
            loss = trained(**batch | {"use_cache": False}, num_items_in_batch=tokens).loss
            (loss * ranks).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            log(step=step, records=numbers_of(batch), loss=loss.item())
            if step % SAVE_STEPS == 0 and rank == 0:
                torch.save({"model": model.state_dict(), "order": order.state_dict(step=step), "step": step}, path)
            end_step(step)


def with_trainer():
    class Watched(BinTrainer):
        def training_step(self, model, inputs, *rest):
            end_step(self.state.global_step)
            loss = super().training_step(model, inputs, *rest)
            log(step=self.state.global_step + 1, records=numbers_of(inputs), loss=loss.item() / ranks)
            return loss

    arguments = arguments_of(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2 // ranks,
        per_device_eval_batch_size=4,
        num_train_epochs=EPOCHS,
        optim="sgd",
        learning_rate=RATE,
        save_strategy="steps",
        save_steps=SAVE_STEPS,
        ddp_backend="gloo" if ranks > 1 else None,
    )
    given = {"args": arguments, "data_collator": collate, "train_dataset": data, "eval_dataset": data}
    if ranks > 1:  # With a trainer of its own: one that evaluates before it trains leaves its model out of DDP.
        log(evaluation=BinTrainer(tiny_model(), **given).evaluate()["eval_loss"])
    Watched(tiny_model(), **given).train(transformers.trainer_utils.get_last_checkpoint(folder))


{"own_loop": own_loop, "with_trainer": with_trainer}[route]()
