"""Tests that two ranks reproduce single-rank results. One pair of processes runs every case."""

import os
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from harness.data.sampling import count_steps_per_epoch
from harness.errors import TrialError
from harness.evaluation.protocols import evaluate_scorer
from harness.model import distributed
from harness.model.module import Model
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.gradient_monitor import GradientMonitor
from harness.train.sockets import get_loopback_variables
from harness.train.step import Step, sum_losses
from harness.train.weights import Weights
from support import suites
from support.emulated_graphs import Graph, emulated_gpu
from support.models import (
    DIVIDED,
    HOOKED,
    PARTLY_TRAINED,
    build_job,
    compute_engine_gradients,
    plan_hooked_job,
    plan_model_job,
    train_and_read_state,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]
MODELS = {
    **{name: {} for name in ("deaan", "irra", "deaan-ran")},
    "rde": {"model.batch_statistics": True},
    "tbps-clip": {"model.text_dropout": 0},
    "chan-bigru": {"model.dropout": 0},
    **{name: {"model.dropout": 0} for name in ("cdgcn-bigru", "cdgcn")},
    "x-dim": {"model.dropout": 0, "model.all_negatives_epochs": 2},
}
ENGINES = {
    "stage 0": {},
    "stage 1": {"zero_stage": 1},
    "stage 2": {"zero_stage": 2},
    "stage 1, offload": {"zero_stage": 1, "offload": True},
    "stage 2, offload": {"zero_stage": 2, "offload": True},
    "stage 2, recomputed": {"zero_stage": 2, "activation_checkpointing": True},
    "stage 0, micro-batches": {"micro_batch": 2},
    "stage 2, micro-batches": {"zero_stage": 2, "micro_batch": 1},
    "stage 2, bf16": {"zero_stage": 2, "precision": "bf16"},
}
DIVIDED_CASES = {
    ("local negatives", None): "resources.workers",
    ("gathered too late", None): "resources.workers",
    ("local sum", 2): "train.micro_batch",
    ("local mean", None): None,
    ("noisy", None): None,
}
"""Maps (`model.loss`, `train.micro_batch`) to the setting named in the error, or None."""


class EdgeCaseModel(Model):
    """A model with an encoder used twice, an unused head, a frozen tower and a scalar."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(64, 9).requires_grad_(False)
        self.twice, self.unused = nn.Linear(9, 9), nn.Linear(9, 3)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def blocks(self):
        return [self.twice]

    def losses(self, batch):
        x = self.frozen(batch.images)
        a, b = (batch.gather(self.twice(part).float()) for part in (x[:, 0], x[:, 1]))
        return {"loss": -(self.scale * a @ b.T).log_softmax(1).diagonal().mean()}


def compute_reference_gradients(model, built, precision="fp32"):
    model.start_epoch(1)
    sum_losses(Step(model, built.build_augmenter(), precision)(*built.load_raw_batch())).backward()
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}


def evaluate_job(job, block_size=2, in_fp16=False):
    built = build_job(job)
    split = built.data.splits["test"]
    scorer = replace(built.scoring, block_size=block_size).make_scorer(split, in_fp16)
    return evaluate_scorer(scorer, split.identities, split.caption_images)


def _replay_incompletely(graph, replay=Graph.replay):
    shortened = Graph()
    shortened.operations = graph.operations[: len(graph.operations) // 2]
    replay(shortened)


def _run_rank(rank, directory, jobs):
    os.environ.update(get_loopback_variables())
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    results = {}
    for name in MODELS:
        built = build_job(jobs[name])
        results[name] = compute_engine_gradients(built.model, built, built.job.train)
        built = build_job(jobs[name])
        micro_batch_settings = built.job.train.model_copy(update={"micro_batch": 2})
        results[name, "in parts"] = compute_engine_gradients(
            built.model, built, micro_batch_settings
        )
    list(execute_job(jobs["hooked"], Store(f"{directory}/hooked")))
    list(execute_job(jobs["partly trained"], Store(f"{directory}/partly trained")))
    parameters = {name: nn.Parameter(torch.ones(())) for name in ("first", "second", "neither")}
    monitor = GradientMonitor(parameters)
    parameters["second" if rank else "first"].backward()
    results["without gradient"] = monitor.find_parameters_without_gradient()
    for name in DIVIDED_CASES:
        try:
            list(execute_job(jobs[name], Store(f"{directory}/divided")))
        except TrialError as error:
            results[name] = str(error)
    built = build_job(jobs["tiny"])
    for name, settings in ENGINES.items():
        results[name] = compute_engine_gradients(
            EdgeCaseModel(), built, built.job.train.model_copy(update=settings)
        )
    results["evaluation"] = evaluate_job(jobs["tiny"])
    results["in_fp16"] = evaluate_job(jobs["gallery"], 48, in_fp16=True)

    list(execute_job(jobs["short"], Store(f"{directory}/eager")))
    with emulated_gpu():
        list(execute_job(jobs["short"], Store(f"{directory}/captured")))
        for stage in (0, 2):
            train = jobs["short"].train.model_copy(update={"zero_stage": stage})
            list(
                execute_job(
                    replace(jobs["short"], train=train), Store(f"{directory}/stage {stage}")
                )
            )
        train = jobs["short"].train.model_copy(update={"micro_batch": 2})
        divided_job = replace(jobs["short"], train=train)
        list(execute_job(divided_job, Store(f"{directory}/micro-batches")))
        # Only the second rank's graph is wrong: it skips half of its kernels.
        with patch.object(Graph, "replay", _replay_incompletely) if rank else nullcontext():
            list(execute_job(jobs["short"], Store(f"{directory}/faulty graph")))
            list(execute_job(divided_job, Store(f"{directory}/faulty micro-batch graph")))

    sharded = replace(
        jobs["tiny"], train=jobs["tiny"].train.model_copy(update={"zero_stage": 2, "offload": True})
    )
    list(execute_job(sharded, Store(f"{directory}/two")))
    for store in ("resumed on two", "resumed on one"):
        with closing(execute_job(sharded, Store(f"{directory}/{store}"))) as steps:
            next(progress for progress in steps if progress.epochs == 1)
    distributed.all_gather_object(None)
    list(execute_job(sharded, Store(f"{directory}/resumed on two")))
    if rank == 0:
        torch.save(results, f"{directory}/found.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    common = {
        "train.batch_size": 8,
        "train.weight_decay": 0,
        "train.clip_norm": 0,
        "augment.words": 0.3,
    }
    jobs = {
        name: plan_model_job(name, common | overrides, directory / "s.yaml")[0]
        for name, overrides in MODELS.items()
    }
    settings = {
        "train.batch_size": 8,
        "data.test": 7,
        "train.epochs": 3,
        "augment.drop_regions": 0.2,
    }
    jobs["tiny"] = (
        suites.plan_suite(suites.write_tiny_suite(directory / "s.yaml", settings=settings))
        .trials[0]
        .job
    )
    jobs["gallery"] = plan_model_job("cdgcn-bigru", {"data.test": 100}, directory / "s.yaml")[0]
    short = {"train.epochs": 2, "train.steps_per_epoch": 2, "train.zero_stage": 1}
    jobs["short"] = plan_model_job("deaan", common | short, directory / "s.yaml")[0]
    hooked = suites.write_tiny_suite(
        directory / "s.yaml", settings={"train.micro_batch": 3}, **HOOKED
    )
    jobs["hooked"] = suites.plan_suite(hooked).trials[0].job
    path = suites.write_tiny_suite(
        directory / "s.yaml", settings={"train.zero_stage": 2}, **PARTLY_TRAINED
    )
    jobs["partly trained"] = suites.plan_suite(path).trials[0].job
    for loss, micro_batch in DIVIDED_CASES:
        settings = {"model.loss": loss, "train.micro_batch": micro_batch}
        path = suites.write_tiny_suite(directory / "s.yaml", settings=settings, **DIVIDED)
        jobs[loss, micro_batch] = suites.plan_suite(path).trials[0].job
    for job in jobs.values():
        build_job(job)
    torch.multiprocessing.spawn(_run_rank, (directory, jobs), 2)
    return jobs, torch.load(directory / "found.pt", weights_only=False), directory


@pytest.mark.parametrize("name", MODELS)
def test_gradients_do_not_depend_on_the_number_of_ranks(rank_results, name):
    jobs, results, _ = rank_results
    built = build_job(jobs[name])
    assert count_steps_per_epoch(16, built.job.train) == 2
    expected = compute_reference_gradients(built.model, built)
    assert_close(results[name], expected, rtol=1e-3, atol=1e-4)
    assert_close(results[name, "in parts"], expected, rtol=1e-3, atol=1e-4)


def test_hook_state_matches_on_two_ranks_with_micro_batches(rank_results):
    jobs, _, directory = rank_results
    store = Store(Path(directory, "hooked"))
    actual = Weights.read(store.reload_record(jobs["hooked"].record), store).state
    assert_close(
        actual, train_and_read_state(plan_hooked_job(), Store("runs")), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("name", ENGINES)
def test_every_zero_stage_matches_reference_gradients(rank_results, name):
    jobs, results, _ = rank_results
    precision = ENGINES[name].get("precision", "fp32")
    expected = compute_reference_gradients(EdgeCaseModel(), build_job(jobs["tiny"]), precision)
    tolerance = {"rtol": 0.02, "atol": 0.01} if precision == "bf16" else {}
    assert_close(results[name], expected, **tolerance)


def test_only_parameters_without_gradient_on_every_rank_are_reported(rank_results):
    jobs, results, directory = rank_results
    assert results["without gradient"] == ["neither"]
    curve = Store(directory / "partly trained").load_curve(jobs["partly trained"].record)
    names = [point.parameters_without_gradient for point in curve]
    assert names == [["unused", "zeroed", "late"], ["unused", "zeroed"]]


@pytest.mark.parametrize("case", DIVIDED_CASES, ids=str)
def test_loss_is_rejected_on_two_ranks_only_if_partition_dependent(rank_results, case):
    jobs, results, directory = rank_results
    if setting := DIVIDED_CASES[case]:
        assert f"how {setting} divides the batch" in results[case]
    else:
        assert Store(directory / "divided").reload_record(jobs[case].record).state == "done"


def test_uneven_shards_do_not_duplicate_evaluation_images(rank_results):
    jobs, results, _ = rank_results
    assert len(results["evaluation"].queries["i2t.rank"]) == 7
    assert results["evaluation"].metrics == evaluate_job(jobs["tiny"]).metrics


def test_fp16_rescoring_on_two_ranks_matches_one_rank(rank_results):
    jobs, results, _ = rank_results
    assert results["in_fp16"].metrics == evaluate_job(jobs["gallery"], 48, in_fp16=True).metrics


def test_trial_results_match_across_world_sizes_and_resumption(rank_results):
    jobs, _, directory = rank_results
    job = jobs["tiny"]
    for name in ("one", "resumed on one"):
        list(execute_job(job, Store(Path(directory, name))))
    stores = [
        Store(Path(directory, name)) for name in ("two", "resumed on two", "one", "resumed on one")
    ]
    weights = [Weights.read(store.reload_record(job.record), store).state for store in stores]
    assert_close(weights[1], weights[0], rtol=0, atol=0)
    for other in weights[2:]:
        assert_close(other, weights[0], rtol=1e-3, atol=1e-4)
    losses = [
        [point.losses["contrast"] for point in store.load_curve(job.record)] for store in stores
    ]
    np.testing.assert_allclose(losses, [losses[0]] * 4, rtol=1e-4)


@pytest.mark.parametrize(
    ("store_name", "level"),
    [
        ("captured", "encoder graph"),
        ("stage 0", "encoder graph"),
        ("stage 2", "encoder graph"),
        ("faulty graph", "compiled blocks"),
        ("micro-batches", "micro-batch graph"),
        ("faulty micro-batch graph", "eager"),
    ],
)
def test_two_emulated_gpu_ranks_match_eager_losses(rank_results, store_name, level):
    jobs, _, directory = rank_results
    record = jobs["short"].record
    eager, compiled = (Store(Path(directory, name)) for name in ("eager", store_name))
    assert compiled.reload_record(record).environment["fast_path"] == level
    actual, expected = ([p.losses for p in store.load_curve(record)] for store in (compiled, eager))
    assert_close(actual, expected, rtol=1e-3, atol=0)
