"""Jobs that evaluate stored weights without training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.data.prepare import PreparedDataset
from harness.errors import TrialError
from harness.evaluation.cost import measure_inference
from harness.evaluation.ensemble import EnsembleScorer, FeatureCache
from harness.evaluation.features import get_world_group
from harness.evaluation.judgments import JUDGED_PROTOCOLS, read_judgments
from harness.evaluation.protocols import Evaluation, evaluate_scorer
from harness.evaluation.scoring import ModelScorer
from harness.model import distributed
from harness.store.record import COLLAPSED_NOTE, Cost, InferenceCost, Phase, Record, average_metrics
from harness.store.store import WEIGHTS_FILE, Store
from harness.utils import devices

from .gradient_monitor import format_gradient_notes
from .job import Job
from .usage import UsageMeter
from .weights import Weights

_INHERITED_FIELDS = (
    "epoch",
    "selection",
    "weights",
    "cost",
    "environment",
    "downloads",
    "loading_notes",
    "inputs",
)
feature_cache = FeatureCache()


def _replace_model_settings(job: Job, stored: dict[str, Any]) -> Job:
    """Return `job` with the `stored` model settings. Paths stay the job's, since files can move."""
    current = job.load_settings()
    values = {name: job.model[name] for name in current.file_names()}
    paths = {name: value for name, value in values.items() if value and Path(value).is_absolute()}
    return replace(job, model=current.from_stored(stored | paths).model_dump(mode="json"))


def restore_model_settings(job: Job, store: Store) -> Job:
    """Give a `job` that tests stored weights the model settings that they were trained with.

    Those differ from the suite's if a default has changed since and the result was accepted.
    """
    source = _load_members(job, store)[0] if job.record.members else job.reused_record
    if source is None:
        return job
    return _replace_model_settings(job, source.get_section("model"))


def _build_scoring(weights: Weights, job: Job, meter: UsageMeter) -> ModelScorer:
    assert weights.info is not None
    settings = _replace_model_settings(job, weights.settings or {}).load_settings()
    if job.test.get_model_needs(settings) != job.get_needs():
        raise TrialError(
            f"The ensemble's members were trained on different inputs: {settings.needs()} and "
            f"{job.load_settings().needs()}. Delete the accepted members to train them again."
        )
    model = weights.rebuild_model(settings)
    test_settings = job.test.apply_to_model(settings)
    if test_settings != settings:
        model = weights.resize_model(model, test_settings)
    devices.move_to_device(model, meter.device)
    return ModelScorer(model, weights.info.vocabulary, meter.device, job.train.precision)


def retest_model(
    job: Job, store: Store, data: PreparedDataset, meter: UsageMeter
) -> tuple[Record, Evaluation]:
    """Test the weights of `job.reused_record`, a trial of the same model with another test split."""
    assert job.reused_record
    source = job.reused_record
    split = data.splits["test"]
    curve = store.load_curve(source)
    scoring = _build_scoring(Weights.read(source, store), job, meter)
    caption_notes = data.collect_notes(scoring.vocabulary)
    evaluation = evaluate_scorer(
        scoring.make_scorer(split),
        split.identities,
        split.caption_images,
        process_group=get_world_group(),
    )
    if distributed.get_rank() == 0 and source.trial != job.record.trial:
        store.get_directory(job.record).copy_from(store.get_directory(source), WEIGHTS_FILE)
        store.save_curve(job.record, curve)
    notes = job.record.notes + source.loading_notes + caption_notes + format_gradient_notes(curve)
    if curve and curve[-1].collapsed:
        notes.append(COLLAPSED_NOTE)
    metrics = dict(source.metrics)
    if source.epoch == job.train.epochs:
        metrics["last_epoch"] = evaluation.metrics
    elif source.data != job.record.data:  # the last epoch's weights were not kept
        metrics.pop("last_epoch", None)
    record = job.record.copy_with(
        notes=notes,
        metrics=metrics,
        inference=measure_inference(scoring, split),
        **{name: getattr(source, name) for name in _INHERITED_FIELDS},
    )
    return record, evaluation


def _load_members(job: Job, store: Store) -> list[Record]:
    records = store.get_records(job.record.members)
    for trial_id in job.record.members:
        if trial_id not in records or records[trial_id].cost is None:
            raise TrialError(f"It needs the trial {trial_id}, which did not finish.")
    return [records[trial_id] for trial_id in job.record.members]


def evaluate_members(
    job: Job, store: Store, data: PreparedDataset, meter: UsageMeter
) -> tuple[Record, Evaluation]:
    """Evaluate the stored members of `job` on its test split. An ensemble averages their scores."""
    split = data.splits["test"]
    members = _load_members(job, store)
    # The members determine the validation and training splits.
    weights_key = [(member.trial, member.weights, member.get_latest_inputs()) for member in members]
    feature_cache.select((weights_key, job.code, job.model, job.test.image_size, job.data))
    scorings = []
    for member in members:
        weights = Weights.read(member, store)
        assert weights.info is not None
        if weights.info.region_width not in (0, split.images.shape[2]):
            raise TrialError(
                f"The model was trained on regions of width {weights.info.region_width}, "
                f"and these have width {split.images.shape[2]}."
            )
        scorings.append(_build_scoring(weights, job, meter))
    notes = job.record.notes + data.collect_notes(scorings[0].vocabulary)
    notes += [
        note for member in members for note in format_gradient_notes(store.load_curve(member))
    ]

    source_data = PreparedDataset(job.source_data, job.get_needs()) if job.source_data else None
    source_splits = source_data.splits if source_data else {}
    meter.start_phase(Phase.TEST)
    tester = EnsembleScorer(scorings, job.test, source_splits.get("train"), feature_cache)
    protocol = job.record.target.protocol
    judgments = (
        read_judgments(job.data.open_source(), "test", protocol)
        if protocol in JUDGED_PROTOCOLS
        else None
    )
    scorer = tester.make_scorer(split, by_identity=judgments is None)
    process_group = get_world_group()
    evaluation = evaluate_scorer(
        scorer, split.identities, split.caption_images, protocol, judgments, process_group
    )
    # Validation metrics let a sweep choose among `test.*` settings.
    validations = [
        evaluate_scorer(
            tester.make_scorer(val_split),
            val_split.identities,
            val_split.caption_images,
            process_group=process_group,
        ).metrics
        for name, val_split in source_splits.items()
        if name != "train"
    ]
    metrics = {"val": average_metrics(validations)} if validations else {}
    if evaluation.first_stage:
        metrics["first_stage"] = evaluation.first_stage

    inference = measure_inference(scorings[0], split, job.test.rerank)
    record = job.record.copy_with(
        cost=_sum_costs([member.cost for member in members if member.cost], meter),
        inference=inference and _scale_inference_cost(inference, len(members)),
        metrics=metrics,
        notes=notes,
        selection=members[0].selection,
        member_weights=[member.weights for member in members],
    )
    return record, evaluation


def _sum_costs(costs: list[Cost], meter: UsageMeter) -> Cost:
    trained_counts = [
        cost.trained_parameters for cost in costs if cost.trained_parameters is not None
    ]
    phase_seconds = meter.get_phase_seconds()
    return Cost(
        seconds=sum(phase_seconds.values()),
        gpu_hours=sum(cost.gpu_hours for cost in costs),
        peak_memory_bytes=max(cost.peak_memory_bytes for cost in costs),
        parameters=sum(cost.parameters for cost in costs),
        trained_parameters=sum(trained_counts) if len(trained_counts) == len(costs) else None,
    ).model_copy(update=phase_seconds)


def _scale_inference_cost(member_cost: InferenceCost, member_count: int) -> InferenceCost:
    """Multiply the additive costs by `member_count`, since an ensemble runs every member."""
    additive_costs = member_cost.model_dump(exclude={"caption_tokens", "gallery", "hardware"})
    return member_cost.model_copy(
        update={name: member_count * value for name, value in additive_costs.items()}
    )
