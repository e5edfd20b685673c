"""Execution of a job, up to its stored record. Every rank runs it, and rank 0 writes."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import torch

from harness.data.prepare import PreparedDataset
from harness.errors import TrialError
from harness.evaluation.cost import measure_inference
from harness.evaluation.protocols import Evaluation
from harness.evaluation.scoring import ModelScorer
from harness.fingerprint.code.snapshot_importer import load_class
from harness.fingerprint.downloads import verify_downloads
from harness.model import distributed
from harness.model.rng import seed_torch
from harness.store.record import (
    COLLAPSED_NOTE,
    SEARCH_TRIAL_KIND,
    Cost,
    Phase,
    Record,
    get_metric,
    get_timestamp,
)
from harness.store.store import CHECKPOINT_FILE, INPUTS_FILE, WEIGHTS_FILE, Store
from harness.utils import devices, heartbeat
from harness.utils.hashing import compute_content_digest, compute_file_digest
from harness.utils.memory import retain_freed_memory

from .base_weights import BaseWeights
from .checkpoint import Checkpoint
from .gradient_monitor import format_gradient_notes
from .inputs import InputLog
from .job import InitialWeights, Job, Progress
from .loop import Trainer
from .optim import describe_selection_rule, select_epoch
from .stored_evaluation import evaluate_members, feature_cache, restore_model_settings, retest_model
from .usage import UsageMeter, estimate_flop_utilization
from .weights import Weights, copy_state


def execute_job(
    job: Job, store: Store, device: torch.device | None = None, gpu_fraction: float = 1.0
) -> Generator[Progress]:
    """Run `job`, yield its progress, and store its record. `device` defaults to a GPU, if any."""
    heartbeat.report_step("while building the model")
    meter = UsageMeter(device or devices.get_default_device(), gpu_fraction)
    job = restore_model_settings(job, store)
    data = PreparedDataset(job.data, job.get_needs())
    input_log = InputLog(job, store)
    if not job.record.members:
        feature_cache.select(None)
    evaluation: Evaluation | None
    with retain_freed_memory():
        if job.record.members:
            record, evaluation = evaluate_members(job, store, data, meter)
        elif job.reused_record:
            record, evaluation = retest_model(job, store, data, meter)
        else:
            record, evaluation = yield from _run_training(job, store, data, meter, input_log)
    input_log.update()
    if evaluation:
        notes = [*record.notes, COLLAPSED_NOTE] if evaluation.is_collapsed else record.notes
        metrics = record.metrics | {"test": evaluation.metrics}
        record = record.copy_with(metrics=metrics, notes=list(dict.fromkeys(notes)))
    heartbeat.report_step("while storing the results")
    if distributed.get_rank() == 0:
        if evaluation:
            record = store.save_queries(record, evaluation.queries)
        input_log.archive()
        environment = meter.describe_environment() | record.environment
        record = record.copy_with(environment=environment, inputs=record.inputs | input_log.inputs)
        store.save_record(record.copy_with(state="done", finished=get_timestamp()))
        for name in (CHECKPOINT_FILE, INPUTS_FILE):
            store.get_directory(record).remove(name)


def _load_initial_weights(initial_weights: InitialWeights, store: Store) -> Weights:
    weights = Weights.read(initial_weights.source, store)
    if (
        isinstance(initial_weights.source, Path)
        and compute_content_digest(initial_weights.source) != initial_weights.digest
    ):
        raise TrialError(f"{initial_weights.source} has changed since the sweep was planned.")
    if weights.is_complete:
        return weights
    if initial_weights.code is None:
        raise TrialError(
            f"train.init_from: {initial_weights.name} omits its pretrained weights, and its model is "
            "not in this suite. Add the model's file to `plugins`, or start from its `harness export`."
        )
    model = weights.rebuild_model(load_class(initial_weights.code).from_stored(weights.settings))
    return replace(weights, state=copy_state(model), untrained=None)


def _extract_notes(result: object) -> list[str]:
    """Return the notes in `result`. `load_pretrained` may also return `load_state_dict`'s result."""
    return [str(note) for note in result] if isinstance(result, list) else []


def _store_weights(weights: Weights, record: Record, store: Store) -> tuple[str, int]:
    """Write `weights` to the directory of `record`, and return the file's digest and size."""
    directory = store.get_directory(record)
    with directory.open_for_writing(WEIGHTS_FILE) as path:
        weights.write(path)
        size = path.stat().st_size
        remote_digest = None if directory.is_local else compute_file_digest(path)
    # A local file is hashed at its final path, so that verification can use the cached digest.
    return remote_digest or compute_content_digest(Path(directory.get_path(WEIGHTS_FILE))), size


def _run_test(record: Record, training: Trainer) -> tuple[Record, Evaluation]:
    training.meter.start_phase(Phase.TEST)
    evaluation = training.evaluate("test")
    metrics = dict(record.metrics)
    if training.curve:
        metrics["last_epoch"] = training.test_last_epoch() or evaluation.metrics
    heartbeat.report_step("while measuring the cost of inference")
    inference = measure_inference(training.scoring, training.data.splits["test"])
    return record.copy_with(metrics=metrics, inference=inference), evaluation


def _run_training(
    job: Job, store: Store, data: PreparedDataset, meter: UsageMeter, input_log: InputLog
) -> Generator[Progress, None, tuple[Record, Evaluation | None]]:
    record = job.record
    directory = store.get_directory(job.record)
    selection_metric = job.train.select_by
    initial_weights = (
        _load_initial_weights(job.initial_weights, store) if job.initial_weights else None
    )
    info = data.get_info()
    if (
        initial_weights and initial_weights.info
    ):  # token ids must keep the meaning that the embeddings learned
        info = replace(info, vocabulary=initial_weights.info.vocabulary)
    seed_torch(record.seed)
    model = job.load_settings().build(info)
    base = BaseWeights.for_training(model, job.load_settings(), info, job.train)
    checkpoint = Checkpoint.read(directory) if input_log.is_resumable else None
    if checkpoint:
        model.load_state_dict(base.complete_state(checkpoint.latest))
        loading_notes = checkpoint.notes
    elif initial_weights and job.initial_weights:
        loading_notes = initial_weights.initialize_model(model, job.initial_weights.name)
    else:
        loading_notes = _extract_notes(model.load_pretrained())
    record = record.copy_with(
        notes=record.notes + loading_notes + data.collect_notes(info.vocabulary),
        loading_notes=loading_notes,
        downloads=verify_downloads(job.load_settings(), job.downloads, store),
    )

    devices.move_to_device(model, meter.device)
    scoring = ModelScorer(model, info.vocabulary, meter.device, job.train.precision)
    training = Trainer(job, store, data, scoring, meter, base, input_log)
    if job.is_training:
        steps = training.run(checkpoint, loading_notes)
        del checkpoint, initial_weights
        yield from steps
        selected_epoch = select_epoch(training.curve, selection_metric)
        metrics = {"val": selected_epoch.val} if selected_epoch.val else {}
        if test_metrics := [point.test for point in training.curve if point.test]:
            metrics["best_test_epoch"] = max(
                test_metrics, key=lambda epoch_metrics: get_metric(epoch_metrics, selection_metric)
            )
        # A collapse is reported even if the selected epoch precedes it.
        notes = [*record.notes, COLLAPSED_NOTE] if training.curve[-1].collapsed else record.notes
        notes = notes + format_gradient_notes(training.curve)
        environment = {"fast_path": str(training.level)}
        record = record.copy_with(
            epoch=selected_epoch.epoch, metrics=metrics, notes=notes, environment=environment
        )

    evaluation = None
    weights_bytes = 0
    if record.kind != SEARCH_TRIAL_KIND:
        heartbeat.report_step("while storing the weights")
        meter.start_phase(Phase.CHECKPOINTS)
        if distributed.get_rank() == 0:
            weights = Weights(training.best_state or copy_state(model), job.model, info)
            if not (job.is_training or job.initial_weights):
                weights = weights.drop_reproducible_state(job.load_settings(), record.seed)
            weights_digest, weights_bytes = _store_weights(weights, record, store)
            record = record.copy_with(weights=weights_digest)
        record, evaluation = _run_test(record, training)
    cost = _measure_cost(record, training, weights_bytes)
    return record.copy_with(
        cost=cost, selection=describe_selection_rule(training.curve, selection_metric)
    ), evaluation


def _measure_cost(record: Record, training: Trainer, weights_bytes: int) -> Cost:
    meter = training.meter
    phase_seconds = meter.get_phase_seconds()
    seconds = sum(phase_seconds.values())
    parameter_count = sum(parameter.numel() for parameter in training.scoring.model.parameters())
    pairs_per_second = flop_utilization = None
    if training.curve:
        pairs_per_second = training.trained_pair_count / phase_seconds[Phase.STEPS]
        # Waits are measured within the steps, since on a GPU they can overlap with them.
        phase_seconds[Phase.DATA_WAIT] = sum(point.data_wait_seconds for point in training.curve)
        phase_seconds[Phase.STEPS] -= phase_seconds[Phase.DATA_WAIT]
        if meter.gpu_count and record.inference and training.job.train.precision == "bf16":
            flop_utilization = estimate_flop_utilization(
                record.inference,
                training.trained_parameter_count / parameter_count,
                pairs_per_second / meter.gpu_count,
                record.inference.hardware,
            )
    return Cost(
        seconds=seconds,
        first_step_seconds=meter.first_step_seconds,
        gpu_hours=seconds / 3600 * meter.gpu_count,
        peak_memory_bytes=meter.sample_peak_memory(),
        parameters=parameter_count,
        trained_parameters=training.trained_parameter_count,
        weights_bytes=weights_bytes,
        pairs_per_second=pairs_per_second,
        flop_utilization=flop_utilization,
    ).model_copy(update=phase_seconds)
