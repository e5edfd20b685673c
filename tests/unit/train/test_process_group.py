"""Each worker binds its process group to its assigned GPU, and DeepSpeed reduces in that group."""

import io
import os
import pickle
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from harness.errors import TrialError
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.process import start_deepspeed
from harness.worker import training
from harness.worker.calls import exhaust_generator
from harness.worker.group import WorkerGroup
from harness.worker.training import Device, Placement
from support import suites
from support.models import CPU


class RecordingProcess:
    def start(self, variables, terminal):
        self.visible_gpus = variables["CUDA_VISIBLE_DEVICES"].split(",")
        self.calls = []


class RecordingCalls:
    def __init__(self, processes, log, timeout):
        self.processes = processes
        self.values = [1234]

    def run(self, calls):
        for process, call in zip(self.processes, calls, strict=True):
            process.calls.append(pickle.dumps(call))
        yield


class GroupCreatedError(Exception):
    pass


@pytest.mark.parametrize("gpus_by_node", [(["3"], ["0", "1", "2"]), (["1", "2", "3"], ["5", "7"])])
def test_each_rank_binds_assigned_gpu_with_uneven_gpus_per_node(monkeypatch, gpus_by_node):
    devices = [Device(str(node), gpu) for node, gpus in enumerate(gpus_by_node) for gpu in gpus]
    processes = [RecordingProcess() for _ in devices]
    monkeypatch.setattr("harness.worker.group.CallMonitor", RecordingCalls)
    exhaust_generator(WorkerGroup(processes, [*map(Placement, devices)], 60).start(io.StringIO()))

    monkeypatch.setattr(
        "harness.utils.devices.select_gpu", lambda index: torch.device("cuda", index)
    )
    monkeypatch.setattr(training, "_state", {"listener": SimpleNamespace(detach=lambda: 0)})
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    for rank, (process, device) in enumerate(zip(processes, devices, strict=True)):
        with (
            patch.dict(os.environ, LOCAL_RANK="0"),
            patch.object(dist, "TCPStore"),
            patch.object(dist, "init_process_group", side_effect=GroupCreatedError) as init,
        ):
            pickle.loads(process.calls[0])()
            with pytest.raises(GroupCreatedError):
                pickle.loads(process.calls[-1])()
            options = init.call_args.kwargs
            assert (init.call_args.args, options["rank"]) == (("nccl",), rank)
            assert process.visible_gpus[options["device_id"].index] == device.gpu_id
            assert process.visible_gpus[int(os.environ["LOCAL_RANK"])] == device.gpu_id


def test_deepspeed_reduces_in_the_default_group_which_has_the_harness_timeout():
    groups = start_deepspeed(CPU).utils.groups
    assert groups._get_data_parallel_group() is dist.group.WORLD
    assert groups._get_sequence_data_parallel_group() is dist.group.WORLD


@pytest.mark.parametrize("clip_norm", [0, 1])
@pytest.mark.parametrize("zero_stage", [0, 1, 2])
def test_non_finite_gradient_fails_the_trial_under_every_zero_stage(
    workspace, zero_stage, clip_norm
):
    workspace.insert("losses", "self.image.bias.register_hook(lambda gradient: gradient / 0)")
    settings = {
        "train.zero_stage": zero_stage,
        "train.clip_norm": clip_norm,
        "train.steps_per_epoch": 1,
    }
    job = suites.plan_suite(workspace.write_suite(settings=settings)).trials[0].job
    with pytest.raises(TrialError, match="gradient became NaN or infinite in epoch 1"):
        list(execute_job(job, Store("runs"), CPU))
