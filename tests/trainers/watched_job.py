"""One rank of a training program that is watched from outside, so that its own text needs no change."""

import json
import os
import signal

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

# The program's objects live until the process ends, since gloo can hang when DDP lets go of a destroyed group.
_NAMES = {"__name__": "__main__"}


def watch(program, fatal_step):
    """Runs it, and logs each optimizer step: the records that it held, and a measure of how the weights have moved.

    The job is killed as it begins the step after `fatal_step`. Steps are counted by the optimizer's own state.
    """
    first = _weights(transformers.AutoModelForCausalLM.from_pretrained("./model").parameters())
    direction = torch.rand(len(first), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    forward, records, seen = transformers.LlamaModel.forward, [], {}

    def watched_forward(model, *arguments, **inputs):
        if model.training:
            if seen.get("step") == fatal_step:
                torch.distributed.barrier()
                os.killpg(0, signal.SIGKILL)
            seen["model"] = model
            ids = arguments[0] if arguments else inputs["input_ids"]
            records.extend(ids[inputs["position_ids"] == 0].tolist())
        return forward(model, *arguments, **inputs)

    def log(optimizer, *_):
        seen["step"] = int(next(iter(optimizer.state.values()))["step"])
        weights = _weights(seen["model"].parameters())
        moved = ((weights - first[: len(weights)]).abs() @ direction[: len(weights)]).item()
        with open("log.jsonl", "a") as file:
            file.write(json.dumps({"step": seen["step"], "records": records, "moved": moved}) + "\n")
        records.clear()

    transformers.LlamaModel.forward = watched_forward
    register_optimizer_step_post_hook(log)
    _allow_a_cpu()
    exec(program, _NAMES)


def _weights(parameters):
    return torch.nn.utils.parameters_to_vector(parameters).detach().double()


def _allow_a_cpu():
    # On several ranks transformers 4 loads its optimizer onto "cpu:0", which torch does not know.
    torch.serialization.register_package(0, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    post_init = transformers.TrainingArguments.__post_init__

    def on_cpu(arguments):
        # TRL's default precision is refused without a GPU, and too coarse to compare two runs.
        arguments.use_cpu, arguments.bf16, arguments.report_to = True, False, []
        post_init(arguments)

    transformers.TrainingArguments.__post_init__ = on_cpu
