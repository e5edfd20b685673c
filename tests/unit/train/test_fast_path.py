"""Validation of a trial's fast path, on emulated CUDA graphs."""

import logging
import random
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from harness.data import loader
from harness.data.loader import Loader, estimate_batch_shape, fit_batch_shape
from harness.data.sampling import sample_epoch_batches
from harness.doctor.speed.workload import build_workload
from harness.store.store import Store
from harness.train.engine import Engine
from harness.train.execute import execute_job
from harness.train.fast_path import capture
from harness.train.fast_path.blocks import CompiledBlocks
from harness.train.fast_path.levels import FastPathLevel
from harness.train.fast_path.runner import FastPath
from harness.train.step import Step
from harness.utils import devices
from harness_models.speed.benchmarks import CDGCN_BIGRU
from support import suites
from support.emulated_graphs import emulated_gpu
from support.models import (
    CPU,
    DISTILLED,
    assert_same_gradients,
    build_job,
    build_small_model,
    plan_distilled_job,
    plan_model_job,
)
from support.short_trials import plan_short_job


def skip_compilation(function, **options):
    return function


@contextmanager
def open_engine(built, device=CPU, **train):
    train = built.job.train.model_copy(update=train)
    step = Step(
        devices.move_to_device(built.model, device), built.build_augmenter(), train.precision
    )
    with closing(Engine(step, train, 9, device)) as engine:
        yield engine


def load_epoch(engine, built, epoch=0):
    split = built.data.splits["train"]
    engine.start_epoch(epoch)
    rows = sample_epoch_batches(split.caption_identities, engine.train, 0, epoch)
    return engine.load_epoch(Loader(split, built.info.vocabulary, engine.device), rows, 0, epoch)


def train_and_get_losses(job, store_directory):
    store = Store(store_directory)
    list(execute_job(job, store, CPU))
    record = store.reload_record(job.record)
    return [point.losses for point in store.load_curve(record)], record


def test_validation_preserves_buffers_optimizer_and_random_state():
    built = build_job(plan_distilled_job({"model.dropout": 0.3}))

    def capture_state(engine):
        tensors = {name: value.clone() for name, value in built.model.state_dict().items()}
        rng_states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()[1]
        return tensors, engine.get_moments(), rng_states

    with emulated_gpu(skip_compilation), open_engine(built) as engine:
        engine.backward(*built.load_raw_batch())
        engine.update_parameters()
        before = capture_state(engine)
        load_epoch(engine, built)
        assert engine.fast_path.graphs
        assert_close(capture_state(engine), before, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in built.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["cdgcn", "cdgcn-bigru"])
def test_dropout_does_not_disable_compiled_graph(name, precision):
    built = build_small_model(name, {"model.dropout": 0.5, "train.batch_size": 8})
    with emulated_gpu(skip_compilation), open_engine(built, precision=precision) as engine:
        for epoch in (0, 1):
            engine.backward(*next(load_epoch(engine, built, epoch)))
            engine.update_parameters()
            assert engine.fast_path.level is FastPathLevel.COMPILED_GRAPH


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "level", "cause"),
    [
        ("baked-in value", "eager", "loss taught: off by"),
        ("item", "eager", "to or from the host (aten._local_scalar_dense"),
        ("rebinds teacher", "eager", "assigns to teacher.0.weight"),
        ("counts steps", "eager", "assigns to steps"),
        ("host random", "eager", "draws random numbers on the host"),
        ("silent ramp", "compiled graph", ""),
    ],
)
def test_graph_unsafe_model_gives_eager_result(caplog, habit, level, cause):
    job = plan_distilled_job({"model.habit": habit})
    expected, _ = train_and_get_losses(job, "on the cpu")
    with emulated_gpu(skip_compilation), caplog.at_level(logging.WARNING):
        actual, record = train_and_get_losses(job, "emulated")
    assert_close(actual, expected, rtol=1e-4, atol=0)
    assert record.environment["fast_path"] == level and cause in caplog.text


def test_unrestorable_state_disables_fast_path(caplog):
    built = build_job(plan_distilled_job({"model.habit": "hidden counter"}))
    with emulated_gpu(skip_compilation), open_engine(built) as engine:
        load_epoch(engine, built)
    assert engine.fast_path.level is FastPathLevel.EAGER and "give different losses" in caplog.text


def compile_with_error(function, **options):
    def compiled(*arguments):
        raise RuntimeError("Failed to find C compiler.\nThe second line says more.")

    return compiled


def compile_with_wrong_gradient(function, **options):
    def compiled(*arguments):
        result = function(*arguments)
        return result.detach() + 0.5 * (result - result.detach())

    return compiled


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        (compile_with_error, "The second line says more"),
        (compile_with_wrong_gradient, "gradient image.0.weight: off by"),
    ],
)
def test_compiler_failure_falls_back_to_uncompiled_graph(cli, compiler, cause, precision):
    path = suites.write_tiny_suite(settings={"train.precision": precision}, **DISTILLED)
    with emulated_gpu(compiler) as graph:
        output = cli("run", path, "--debug").err
    (trial,) = cli("results", "--json").json
    assert trial["environment"]["fast_path"] == "graph" and graph.replays > 20
    assert cause in Path(trial["log"]).read_text() and "stepped down to the graph level" in output


def test_capture_failure_reports_root_cause_and_restores_stream(cli):
    streams = ["default"]

    @contextmanager
    def use_stream(stream):
        previous_stream = streams[-1]
        try:
            yield
        finally:
            streams.append(previous_stream)

    class FailingCapture:
        """As in PyTorch, the stream is not restored when `__exit__` raises."""

        def __init__(self, *arguments, **options):
            streams.append("capturing")

        def __enter__(self):
            pass

        def __exit__(self, *_):
            try:
                raise RuntimeError("the real cause")
            finally:
                raise RuntimeError("operation failed due to a previous error during capture")

    with (
        emulated_gpu(skip_compilation),
        patch.multiple(torch.cuda, graph=FailingCapture, stream=use_stream),
    ):
        output = cli("run", suites.write_tiny_suite(**DISTILLED), "--debug").err
    (trial,) = cli("results", "--json").json
    assert streams[-1] == "default" and trial["environment"]["fast_path"] == "eager"
    for level in ("compiled graph", "graph"):
        assert f"the real cause (while checking the {level}). Trying again without" in output


def test_oversized_batch_is_replayed_after_previous_graphs_are_released(monkeypatch):
    """With no capacity margin, some epochs have a batch that exceeds the estimated shape."""
    monkeypatch.setattr(loader, "_CAPACITY_STANDARD_DEVIATIONS", 0)
    built, eager_passes, capacities = build_job(plan_distilled_job({})), [], set()
    with emulated_gpu(skip_compilation) as graph, open_engine(built) as engine:
        built.model.image.register_forward_hook(
            lambda *_: eager_passes.append(engine.fast_path.graphs[:])
        )
        for epoch in range(8):
            for raw, capacity in load_epoch(engine, built, epoch):
                replays = graph.replays
                engine.backward(raw, capacity)
                assert graph.replays == replays + 2 and raw["lengths"].sum() <= capacity
                capacities.add(capacity)
    assert len(capacities) > 1 and max(capacities) < 1.1 * min(capacities)
    assert eager_passes and not any(eager_passes)


@pytest.fixture(scope="module")
def captions():
    workload = build_workload(CDGCN_BIGRU, {"model.joint_width": 8}, 1000)
    return replace(workload, split=replace(workload.split, images=workload.split.images[:, :1, :1]))


@settings(max_examples=10)
@given(st.sampled_from(["random", "identity"]), st.integers(0, 99), st.integers(0, 59))
def test_epoch_has_one_compact_shape_that_fits_every_batch(captions, sampler, seed, epoch):
    split = captions.split
    train = captions.train.model_copy(update={"batch_size": 16, "sampler": sampler})
    rows, estimated_shape = (
        sample_epoch_batches(split.caption_identities, train, seed, epoch),
        estimate_batch_shape(split, train),
    )
    assert (
        fit_batch_shape(split, rows, estimated_shape) == estimated_shape
        and estimated_shape.capacity < 0.6 * 16 * estimated_shape.width
    )
    for raw, capacity in Loader(split, captions.info.vocabulary, CPU, estimated_shape).iter_epoch(
        rows, seed, epoch
    ):
        assert (raw["tokens"].shape[1], capacity) == estimated_shape
        assert raw["lengths"].max() <= estimated_shape.width and raw["lengths"].sum() <= capacity


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "level"),
    [({"zero_stage": 2}, "encoder graph"), ({"activation_checkpointing": True}, "compiled blocks")],
)
def test_partly_capturable_trial_compiles_its_blocks(train, level):
    settings = {f"train.{name}": value for name, value in train.items()}
    job, _ = plan_model_job("deaan", settings | {"train.steps_per_epoch": 2})
    expected, _ = train_and_get_losses(job, "on the cpu")
    with emulated_gpu() as graph:
        actual, record = train_and_get_losses(job, "emulated")
    assert_close(actual, expected, rtol=1e-3, atol=0)
    assert record.environment["fast_path"] == level
    assert (graph.replays > 0) == (level == "encoder graph")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "irra", "rde", "rasa", "cdgcn-bigru"])
def test_encoder_graph_gives_the_eager_losses(name):
    settings = {"train.zero_stage": 1} | ({"model.patch_dropout": 0.5} if name == "clip" else {})
    job = plan_short_job(name, **settings)
    expected, _ = train_and_get_losses(job, "on the cpu")
    with emulated_gpu(skip_compilation):
        actual, record = train_and_get_losses(job, "emulated")
    assert record.environment["fast_path"] == "encoder graph"
    assert_close(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tbps-clip", {}),
        ("irra", {"train.zero_stage": 2}),
        ("rasa", {"train.zero_stage": 1}),
        ("cdgcn-bigru", {"model.dropout": 0.0}),
    ],
)
def test_micro_batch_graph_gives_the_eager_losses(name, settings):
    job = plan_short_job(name, **settings, **{"train.micro_batch": 4})
    expected, _ = train_and_get_losses(job, "on the cpu")
    with emulated_gpu() as graph:
        actual, record = train_and_get_losses(job, "emulated")
    assert record.environment["fast_path"] == "micro-batch graph"
    assert graph.replays >= 6 * 3 * job.train.batch_size // 4
    assert_close(actual, expected, rtol=1e-3, atol=0)


def test_micro_batch_graph_that_overwrites_its_results_is_rejected(caplog):
    built = build_small_model("irra", {"train.batch_size": 8})
    with (
        emulated_gpu(),
        patch.object(capture, "_copy_from_graph_memory", lambda xs: [x.clone() for x in xs]),
        open_engine(built, micro_batch=4) as engine,
    ):
        load_epoch(engine, built)
    assert engine.fast_path.level is FastPathLevel.EAGER
    assert "does not reproduce the step that it captured" in caplog.text
    assert "gradient " in caplog.text


def test_encoders_with_batch_norm_get_no_micro_batch_graph(caplog):
    built = build_small_model("irra", {"train.batch_size": 8})
    built.model.norm = torch.nn.BatchNorm2d(3)
    encode_batch = built.model.encode_batch
    built.model.encode_batch = lambda batch: encode_batch(
        replace(batch, images=built.model.norm(batch.images))
    )
    with emulated_gpu(), open_engine(built, micro_batch=4) as engine:
        load_epoch(engine, built)
    assert engine.fast_path.level is FastPathLevel.EAGER
    assert "exchange values between micro-batches" in caplog.text


def test_model_that_overrides_losses_gets_no_encoder_graph(caplog):
    built = build_job(plan_distilled_job({}))
    with emulated_gpu(skip_compilation), open_engine(built, zero_stage=1) as engine:
        load_epoch(engine, built)
    assert engine.fast_path.level is FastPathLevel.COMPILED_BLOCKS
    assert "overrides losses() instead of loss_terms()" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_inductor_kernels_pass_validation_with_dropout():
    built = build_small_model("cdgcn", {"model.dropout": 0.2})
    fast_path = FastPath(
        Step(built.model, built.build_augmenter(), "fp32"), [FastPathLevel.COMPILED_BLOCKS], CPU
    )
    (raw, capacity) = built.load_raw_batch(fixed=True)
    fast_path.validate(raw, raw, capacity)
    assert fast_path.level is FastPathLevel.COMPILED_BLOCKS and fast_path.blocks.compiled


@pytest.mark.slow
def test_compiled_blocks_agree_and_are_reused_when_only_lambda_differs(monkeypatch):
    graphs = []

    def record_graph(graph, inputs, **options):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=record_graph, fullgraph=True)
    )
    counts = []
    for weight in (0.3, 0.7):
        built = build_small_model("deaan", {"model.lambda": weight})
        step = Step(built.model, built.build_augmenter(), "fp32")
        eager = step(*built.load_raw_batch())
        CompiledBlocks(built.model).is_enabled = True
        assert_same_gradients(built.model, step(*built.load_raw_batch(fixed=True)), eager)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[1]


def test_gpu_hours_are_scaled_by_gpu_fraction():
    job, store = plan_distilled_job({}), Store("runs")
    with emulated_gpu(skip_compilation):
        list(execute_job(job, store, CPU, gpu_fraction=0.25))
    cost = store.reload_record(job.record).cost
    assert cost.gpu_hours == pytest.approx(cost.seconds / 3600 / 4)


def test_bf16_products_are_summed_in_fp32_on_any_processor():
    torch.manual_seed(0)
    layer, x = torch.nn.Conv1d(64, 64, 3), torch.randn(4, 64, 32)

    def compute_gradients():
        with devices.autocast(CPU, "bf16"):
            y = layer(x)
            scores = torch.nn.functional.linear(y.mT @ y, y[0, :30, :30])
        assert scores.dtype == torch.bfloat16
        return torch.autograd.grad(scores.float().square().mean(), [*layer.parameters()])

    native = compute_gradients()
    without_bf16 = replace(devices.get_processor(), has_bf16=False)
    with (
        patch.object(devices, "get_processor", lambda: without_bf16),
        devices.use_precision(CPU, "bf16"),
    ):
        emulated = compute_gradients()
    for actual, expected in zip(emulated, native, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()
