"""Runs a program on several ranks, as torchrun would, over gloo on loopback."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import suppress

import huggingface_hub
import torch

# Ranks are forked from one process that has imported these, which saves most of the time of a job.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["pytest", "torch._dynamo", "transformers.models.llama.modeling_llama", "trl.trainer.sft_trainer"]
)


def on_ranks(ranks, folder, function, *arguments):
    """The exit codes of `function(*arguments)`, run in `folder`. One that hangs says where, and fails."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    job = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "ACCELERATE_USE_CPU": "true"}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    job |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "HF_HUB_DISABLE_TELEMETRY": "1"}
    processes = [
        _FORKS.Process(target=_rank, args=(job | {"RANK": rank, "LOCAL_RANK": rank}, folder, function, arguments))
        for rank in map(str, range(ranks))
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join()
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _rank(environment, folder, function, arguments):
    os.setsid()  # So that its loader's workers can be killed with it.
    faulthandler.dump_traceback_later(180, exit=True)
    os.environ.update(environment)
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # It read the environment before the fork.
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    function(*arguments)
