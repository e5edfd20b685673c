"""Trainable parameters that receive no gradient in an epoch are reported."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from harness.registry import Registry
from harness.store.record import NO_GRADIENT_NOTE
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.gradient_monitor import GradientMonitor
from support import suites
from support.emulated_graphs import emulated_gpu
from support.models import PARTLY_TRAINED, plan_model_job

EXPECTED_NOTES = [
    f"{NO_GRADIENT_NOTE}: unused, zeroed (in every epoch)",
    f"{NO_GRADIENT_NOTE}: late (in epoch 1)",
]


def run_job(job):
    list(execute_job(job, Store("runs")))
    return Store("runs").reload_record(job.record)


def get_gradient_notes(record):
    return [note for note in record.notes if note.startswith(NO_GRADIENT_NOTE)]


def plan_job(settings=None):
    return (
        suites.plan_suite(suites.write_tiny_suite(settings=settings, **PARTLY_TRAINED))
        .trials[0]
        .job
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.zero_stage": 1},
        {"train.zero_stage": 2},
        {"train.micro_batch": 4},
        {"train.micro_batch": 4, "train.zero_stage": 2},
    ],
    ids=str,
)
def test_record_names_parameters_without_gradient(settings):
    assert get_gradient_notes(run_job(plan_job(settings))) == EXPECTED_NOTES


def test_cuda_graph_gives_the_same_notes():
    job = plan_job()
    with emulated_gpu():
        record = run_job(job)
    assert "graph" in record.environment["fast_path"]
    assert get_gradient_notes(record) == EXPECTED_NOTES


def test_notes_persist_across_resume_and_reevaluation():
    job = plan_job()
    with closing(execute_job(job, Store("runs"))) as steps:
        next(progress for progress in steps if progress.epochs > 1)
    trained = run_job(job)
    retested = run_job(replace(job, reused_record=trained))
    evaluated = run_job(replace(job, record=job.record.copy_with(members=[trained.trial])))
    assert [get_gradient_notes(r) for r in (trained, retested, evaluated)] == [EXPECTED_NOTES] * 3


def test_frozen_parameters_are_not_reported():
    record = run_job(plan_job({"train.freeze": ["unused", "zeroed", "late"]}))
    assert get_gradient_notes(record) == []


def test_console_and_the_report_name_the_parameters(cli):
    output = cli("run", suites.write_tiny_suite(**PARTLY_TRAINED), "--debug").err
    assert output.count("seed 0: these trainable parameters received no gradient") == 1
    assert "unused, zeroed, late" in output and "train.freeze" in output
    assert "unused, zeroed (in every epoch)" in Path("reports/suite/README.md").read_text()


def test_monitor_makes_one_host_transfer_if_every_parameter_has_gradient(monkeypatch):
    layer, reads = nn.Linear(2, 2), []
    to_list = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or to_list(x))
    with closing(GradientMonitor(dict(layer.named_parameters()))) as monitor:
        for _ in range(20):
            layer(torch.ones(2)).sum().backward()
            monitor.finish_step()
        assert monitor.find_parameters_without_gradient() == []
    assert len(reads) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in Registry().models.list_names() if n != "clip-zero-shot"]
)
def test_built_in_models_use_all_their_trainable_parameters(name):
    job, _ = plan_model_job(name, {"train.epochs": 2, "train.steps_per_epoch": 1})
    assert get_gradient_notes(run_job(job)) == []
