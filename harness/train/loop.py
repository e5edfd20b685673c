"""The training loop, shared by all models."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property, partial

import numpy as np

from harness.data.augment import Augmenter
from harness.data.loader import Loader
from harness.data.prepare import PreparedDataset
from harness.data.sampling import count_epoch_samples, count_steps_per_epoch, sample_epoch_batches
from harness.evaluation.features import get_world_group
from harness.evaluation.protocols import Evaluation, evaluate_scorer
from harness.evaluation.scoring import ModelScorer
from harness.model import distributed
from harness.model.rng import seed_torch
from harness.store.record import (
    SEARCH_TRIAL_KIND,
    Epoch,
    Metrics,
    Phase,
    average_metrics,
    get_metric,
    get_wait_fraction,
)
from harness.store.store import Store
from harness.utils import devices, heartbeat
from harness.utils.console import format_count

from .base_weights import BaseWeights
from .batch_division import check_batch_division
from .checkpoint import BackgroundWriter, Checkpoint
from .data_wait import DataWaitMeter
from .engine import Engine
from .epoch_state import EpochProgress, EpochState, has_unsaved_names
from .fast_path.levels import FastPathLevel
from .gradient_monitor import GradientMonitor, get_epochs_without_gradient
from .inputs import InputLog
from .job import Job, Progress
from .optim import compute_lr_factor, select_epoch
from .profiling import profile_steps
from .running_losses import RunningLosses
from .step import Step
from .training_set import TrainingPairs
from .usage import UsageMeter
from .weights import StateDict, copy_state

log = logging.getLogger(__name__)
_REPORT_INTERVAL_STEPS = 20


class Trainer:
    """Trains a model and leaves it with the weights of the selected epoch.

    `run` yields at the same points on every rank. Closing it there saves a checkpoint.
    """

    def __init__(
        self,
        job: Job,
        store: Store,
        data: PreparedDataset,
        scoring: ModelScorer,
        meter: UsageMeter,
        base: BaseWeights,
        input_log: InputLog,
    ):
        self.job = job
        self.store = store
        self.data = data
        self.scoring = scoring
        self.meter = meter
        self.curve: list[Epoch] = []
        self.input_log = input_log
        self.level = FastPathLevel.EAGER
        self.best_state: StateDict = {}
        self.latest_state: StateDict = {}
        self.base = base
        """The frozen tensors that `best_state`, `latest_state` and checkpoints omit."""
        self.trained_parameter_count = 0
        self._writer = BackgroundWriter(store.get_directory(job.record))
        self._loading_notes: list[str] = []
        self._checkpoint_seconds = meter.get_elapsed_seconds()
        """When the last checkpoint was taken."""
        self._checkpoint_position: tuple[int, int] | None = None
        """The finished epochs and steps of that checkpoint."""
        self._can_resume_within_epoch = True
        """False once an epoch's hooks have stored a result that a checkpoint would lose."""
        self._is_profile_pending = job.train.profile and distributed.get_rank() == 0
        self._interrupted_epoch: tuple[EpochState, StateDict] | None = None
        """The state and the weights from which the first epoch continues."""

    def validate(self) -> tuple[Metrics | None, bool]:
        """Return the mean metrics of the validation splits, and whether one shows a collapse."""
        evaluations = [self.evaluate(name) for name in self.data.validation_names]
        if not evaluations:
            return None, False
        metrics = average_metrics([evaluation.metrics for evaluation in evaluations])
        return metrics, any(evaluation.is_collapsed for evaluation in evaluations)

    def evaluate(self, split_name: str) -> Evaluation:
        heartbeat.report_step(
            f"while scoring the {split_name} split, with {format_count(len(self.curve), 'epoch')} saved"
        )
        split = self.data.splits[split_name]
        scorer = self.scoring.make_scorer(split)
        return evaluate_scorer(
            scorer, split.identities, split.caption_images, process_group=get_world_group()
        )

    def test_last_epoch(self) -> Metrics | None:
        """Return the last epoch's test metrics, or None if it is the selected epoch."""
        last_epoch = self.curve[-1] if self.curve else None
        if last_epoch is None or select_epoch(self.curve, self.job.train.select_by) is last_epoch:
            return None
        if last_epoch.test:
            return last_epoch.test
        self.scoring.model.load_state_dict(self.base.complete_state(self.latest_state))
        metrics = self.evaluate("test").metrics
        self.scoring.model.load_state_dict(self.base.complete_state(self.best_state))
        return metrics

    @property
    def trained_pair_count(self) -> int:
        """The pairs in all steps of the finished epochs."""
        step_count = len(self.curve) * self._epoch_step_count if self.curve else 0
        return step_count * self.job.train.batch_size

    @cached_property
    def _epoch_step_count(self) -> int:
        sample_count = count_epoch_samples(self.data.splits["train"].sources)
        return count_steps_per_epoch(sample_count, self.job.train)

    def run(self, checkpoint: Checkpoint | None, loading_notes: list[str]) -> Generator[Progress]:
        """Train, resuming from `checkpoint` if given. `loading_notes` are saved in each checkpoint."""
        job = self.job
        train = self.job.train
        model = self.scoring.model
        vocabulary = self.scoring.vocabulary
        device = self.scoring.device
        self._loading_notes = loading_notes
        step = Step(model, Augmenter(job.augment, vocabulary), train.precision)
        with (
            closing(
                Engine(step, train, self._epoch_step_count, device, job.excluded_levels)
            ) as engine,
            self._writer,
        ):
            loader = Loader(self.data.splits["train"], vocabulary, device)
            self.trained_parameter_count = sum(
                parameter.numel() for parameter in engine.parameters.values()
            )
            if checkpoint:
                self._resume(engine, checkpoint)
                del checkpoint
                yield from map(self._create_epoch_progress, self.curve)

            for epoch in range(len(self.curve), train.epochs):
                point = yield from self._train_epoch(engine, loader, epoch)
                save_checkpoint = self._finish_epoch(engine, point)
                yield from self._report(self._create_epoch_progress(point), save_checkpoint)
            self._writer.wait()
        model.load_state_dict(self.base.complete_state(self.best_state))

    def _finish_epoch(self, engine: Engine, point: Epoch) -> Callable[[], None]:
        """Record `point`, and return a function that saves a checkpoint after its epoch."""
        heartbeat.report_step(f"while saving epoch {point.epoch}")
        self.meter.start_phase(Phase.CHECKPOINTS)
        self.curve.append(point)
        self.level = engine.fast_path.level
        state = None
        if select_epoch(self.curve, self.job.train.select_by) is point:
            state = self.best_state = self._copy_weights()
        is_last = point.epoch == self.job.train.epochs
        if is_last:
            state = self.latest_state = state or self._copy_weights()
        save_checkpoint = partial(self._save_checkpoint, engine, state)
        if is_last:  # so that a failed test does not require retraining
            is_due = self.job.record.kind != SEARCH_TRIAL_KIND
        else:
            is_due = not self._can_resume_within_epoch or self._is_checkpoint_due(True)
        if is_due:
            save_checkpoint()
        if distributed.get_rank() == 0:
            self.store.save_curve(self.job.record, self.curve)
        return save_checkpoint

    def _report(
        self, progress: Progress, save_checkpoint: Callable[[], None]
    ) -> Generator[Progress]:
        """Yield `progress`. If the trial is stopped there, call `save_checkpoint` first."""
        self.input_log.update()
        try:
            yield progress
        except GeneratorExit:
            save_checkpoint()
            self._writer.wait()
            raise

    def _copy_weights(self) -> StateDict:
        return self.base.reduce_state(copy_state(self.scoring.model))

    def _resume(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self.curve = list(checkpoint.curve)
        self.best_state = checkpoint.best if self.curve else {}
        self.meter.add_phase_seconds(checkpoint.phase_seconds)
        step_count = len(self.curve) * self._epoch_step_count
        state = checkpoint.epoch_state
        if state and state.progress.step_count:
            self._interrupted_epoch = state, checkpoint.latest
            step_count += state.progress.step_count
            log.info(
                "Resuming in epoch %d, after step %d.",
                len(self.curve) + 1,
                state.progress.step_count,
            )
        else:
            if state:
                state.restore_model(engine.model, self.base.complete_state(checkpoint.latest))
            log.info("Resuming after epoch %d.", len(self.curve))
        if len(self.curve) < self.job.train.epochs:
            engine.resume(checkpoint.moments, step_count)
        else:
            self.latest_state = checkpoint.latest

    def _save_checkpoint(
        self,
        engine: Engine,
        weights: StateDict | None = None,
        summarize_epoch: Callable[[], EpochProgress] | None = None,
    ) -> None:
        """Start writing a checkpoint, unless the last one is of this step. Every rank calls this.

        `weights` is a copy of the current weights, if one exists. `summarize_epoch` is given within
        an epoch.
        """
        position = len(self.curve), engine.step_count
        is_resumable = summarize_epoch is None or self._can_resume_within_epoch
        if position == self._checkpoint_position or not is_resumable:
            return
        self.input_log.update()
        with self.meter.measure_phase(Phase.CHECKPOINTS):
            progress = summarize_epoch() if summarize_epoch else EpochProgress()
            epoch_state = EpochState.capture(progress, engine.model, engine.device)
            moments = engine.get_moments() if len(self.curve) < self.job.train.epochs else {}
            if distributed.get_rank() == 0:
                checkpoint = Checkpoint(
                    [*self.curve],
                    weights or self._copy_weights(),
                    self.best_state,
                    moments,
                    self._loading_notes,
                    epoch_state,
                    self.meter.get_phase_seconds(),
                )
                self._writer.write(checkpoint)
        self._checkpoint_position = position
        self._checkpoint_seconds = self.meter.get_elapsed_seconds()

    def _is_checkpoint_due(self, is_report_step: bool) -> bool:
        """Return the same answer on every rank. The clock is read only at a report step."""
        minutes = self.job.train.checkpoint_minutes
        if not (minutes and is_report_step):
            return not minutes
        is_due = self.meter.get_elapsed_seconds() - self._checkpoint_seconds >= 60 * minutes
        return distributed.all_gather_object(is_due)[0]

    def _create_epoch_progress(self, point: Epoch) -> Progress:
        train = self.job.train
        score = point.get_validation_score(train.select_by) if point.val else None
        return Progress(
            point.epoch,
            score,
            step=point.epoch * self._epoch_step_count,
            total_steps=train.epochs * self._epoch_step_count,
            parameters_without_gradient=tuple(get_epochs_without_gradient(self.curve)),
            data_wait_fraction=get_wait_fraction(point.data_wait_seconds, point.seconds),
        )

    def _start_epoch(
        self, engine: Engine, loader: Loader, epoch: int
    ) -> tuple[np.ndarray, EpochProgress]:
        """Prepare the model for `epoch`, and return its batches and the progress to continue from."""
        seed = self.job.record.seed
        train = self.job.train
        state, weights = self._interrupted_epoch or (None, {})
        self._interrupted_epoch = None
        heartbeat.report_step(f"at the start of epoch {epoch + 1}")
        self.meter.start_phase(Phase.STEPS)
        seed_torch(seed, epoch, distributed.get_rank())
        if state:
            engine.start_epoch(epoch)
            state.restore_model(engine.model, self.base.complete_state(weights))
        else:
            step = engine.fast_path.step
            training_set = TrainingPairs(
                step, engine.micro_batches, loader, train.batch_size, seed, epoch
            )
            assigned_names = engine.start_epoch(epoch, training_set)
            if any(distributed.all_gather_object(has_unsaved_names(engine.model, assigned_names))):
                self._can_resume_within_epoch = False
        split = loader.split
        batches = sample_epoch_batches(split.caption_identities, train, seed, epoch, split.sources)
        with self.meter.measure_phase(Phase.COMPILATION):
            check_batch_division(engine, loader, batches, seed, epoch)
            engine.load_epoch(loader, batches, seed, epoch)
        if state is None:
            return batches, EpochProgress(parameters_without_gradient=[*engine.parameters])
        state.restore_random_state(engine.device, seed, epoch)
        return batches, state.progress

    def _train_steps(
        self, engine: Engine, loader: Loader, epoch: int
    ) -> Generator[Progress, None, EpochProgress]:
        """Run the remaining steps of `epoch`, and return its totals."""
        start_seconds = self.meter.get_elapsed_seconds()
        batches, initial = self._start_epoch(engine, loader, epoch)
        running_losses = RunningLosses(epoch)
        running_losses.resume(initial.loss_sums, initial.step_count, engine.device)
        wait_meter = DataWaitMeter(engine.device, initial.data_wait_seconds)
        # A step on a CPU can take many seconds, and there is no device to wait for.
        is_report_expensive = devices.is_gpu(engine.device) or distributed.get_world_size() > 1
        report_interval = _REPORT_INTERVAL_STEPS if is_report_expensive else 1
        parameters_without_gradient = tuple(get_epochs_without_gradient(self.curve))
        # Created after `_start_epoch`, so that the fast path's check and capture do not run its hooks.
        monitor = GradientMonitor(
            {name: engine.parameters[name] for name in initial.parameters_without_gradient}
        )

        def get_seconds() -> float:
            return initial.seconds + self.meter.get_elapsed_seconds() - start_seconds

        def summarize() -> EpochProgress:
            return EpochProgress(
                running_losses.step_count,
                get_seconds(),
                wait_meter.seconds,
                running_losses.get_sums(),
                monitor.find_parameters_without_gradient(),
            )

        remaining = loader.iter_epoch(batches[initial.step_count :], self.job.record.seed, epoch)
        loaded = wait_meter.measure(remaining)
        if self._is_profile_pending:
            self._is_profile_pending = False
            remaining_count = len(batches) - initial.step_count
            loaded = profile_steps(loaded, remaining_count, self._writer.directory)
        save_checkpoint = partial(self._save_checkpoint, engine, summarize_epoch=summarize)
        with closing(monitor), closing(remaining), closing(loaded):
            for step_number, (raw, capacity) in enumerate(loaded, initial.step_count + 1):
                heartbeat.report_step(f"in epoch {epoch + 1}, step {step_number}")
                running_losses.add(engine.backward(raw, capacity))
                engine.update_parameters()
                monitor.finish_step()
                self.meter.first_step_seconds = (
                    self.meter.first_step_seconds or self.meter.get_elapsed_seconds()
                )
                is_report_step = (step_number - 1) % report_interval == 0
                if step_number < len(batches) and self._is_checkpoint_due(is_report_step):
                    save_checkpoint()
                if is_report_step:
                    level = engine.fast_path.level
                    progress = Progress(
                        epoch + (step_number - 0.5) / len(batches),
                        fallback_level=None if level is engine.fastest_level else level,
                        step=engine.step_count,
                        total_steps=len(batches) * self.job.train.epochs,
                        losses=running_losses.get_recent_means(),
                        parameters_without_gradient=parameters_without_gradient,
                        data_wait_fraction=get_wait_fraction(wait_meter.seconds, get_seconds()),
                    )
                    yield from self._report(progress, save_checkpoint)
            return summarize()

    def _train_epoch(
        self, engine: Engine, loader: Loader, epoch: int
    ) -> Generator[Progress, None, Epoch]:
        train = self.job.train
        totals = yield from self._train_steps(engine, loader, epoch)
        end_seconds = self.meter.get_elapsed_seconds()
        if names := totals.parameters_without_gradient:
            log.warning("No gradient in epoch %d: %s", epoch + 1, ", ".join(names))
        if fraction := get_wait_fraction(totals.data_wait_seconds, totals.seconds):
            log.warning("Epoch %d waited for data %.0f%% of the time.", epoch + 1, 100 * fraction)
        losses = {name: value / totals.step_count for name, value in totals.loss_sums.items()}
        self.meter.sample_peak_memory()

        self.meter.start_phase(Phase.VALIDATION)
        val_metrics, is_collapsed = self.validate()
        self.meter.start_phase(Phase.TEST)
        is_test_enabled = train.best_test_epoch and "test" in self.data.splits
        test_metrics = self.evaluate("test").metrics if is_test_enabled else None
        terms = ", ".join(f"{name} {value:.4g}" for name, value in losses.items())
        recall = f"; validation R@1 {get_metric(val_metrics, 'R@1'):.2f}" if val_metrics else ""
        log.info("Epoch %d: %s%s", epoch + 1, terms, recall)
        return Epoch(
            epoch=epoch + 1,
            losses=losses,
            lr=train.lr * compute_lr_factor(train, epoch),
            seconds=totals.seconds + self.meter.get_elapsed_seconds() - end_seconds,
            data_wait_seconds=totals.data_wait_seconds,
            val=val_metrics,
            test=test_metrics,
            collapsed=is_collapsed,
            parameters_without_gradient=totals.parameters_without_gradient,
        )
