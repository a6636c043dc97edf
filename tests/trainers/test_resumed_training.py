"""Data-parallel training over gloo on loopback: killed on two ranks, and resumed on one."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest
from trainer_kit import make_records, pack_folder, targets_in, tiny_model, unpacked_loss

import stream

RECORDS = make_records(95)


def train(route, data, folder, ranks=1, fatal_step=-1):
    """The log of this job alone."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    job |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "LOCAL_WORLD_SIZE": str(ranks)}
    command = [sys.executable, Path(__file__).with_name("killed_job.py"), route, data, folder, str(fatal_step)]
    with ExitStack() as stack:
        processes = []
        for rank in map(str, range(ranks)):
            variables = os.environ | (job | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {})
            processes.append(stack.enter_context(subprocess.Popen(command, env=variables, start_new_session=True)))
            stack.callback(processes[-1].kill)
        assert min(each.wait(300) for each in processes) == (-signal.SIGKILL if fatal_step > 0 else 0)
    log = (folder / "log.jsonl").rename(folder / "read.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()]


def by_step(log):
    records, losses = defaultdict(list), defaultdict(float)
    for entry in filter(lambda entry: "step" in entry, log):
        records[entry["step"]] = sorted(records[entry["step"]] + entry["records"])
        losses[entry["step"]] += entry["loss"]
    return dict(records), dict(losses)


@pytest.mark.parametrize("route", ["own_loop", "with_trainer"])
def test_the_same_bins_come_in_the_same_steps_with_the_same_loss(tmp_path, route):
    data = pack_folder(RECORDS, tmp_path / "packed")
    bins = len(stream.BinDataset(data))
    assert bins // 4 > 4 and bins % 4
    records, losses = by_step(train(route, data, tmp_path / "unbroken"))
    killed = train(route, data, tmp_path / "broken", ranks=2, fatal_step=4)
    resumed = train(route, data, tmp_path / "broken")
    for log, steps in ((killed, range(1, 5)), (resumed, range(4, 2 * (bins // 4) + 1))):
        assert by_step(log)[0] == {step: records[step] for step in steps}
        assert by_step(log)[1] == pytest.approx({step: losses[step] for step in steps}, rel=1e-4)
    if route == "with_trainer":
        one_by_one = pytest.approx(unpacked_loss(tiny_model(), RECORDS) / targets_in(RECORDS), rel=1e-6)
        assert [entry["evaluation"] for entry in killed if "evaluation" in entry] == [one_by_one] * 2
