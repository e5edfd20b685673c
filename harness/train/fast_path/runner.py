"""Selection of the fastest level that reproduces the eager step's losses and gradients."""

import gc
import logging
from functools import partial

import torch
from torch import Tensor, nn

from harness.data.loader import RawBatch
from harness.errors import DeviceFaultError, format_error
from harness.model import distributed
from harness.train.micro_batching import MicroBatches, get_micro_batch
from harness.train.snapshot import Snapshot
from harness.train.step import Step
from harness.utils import devices, heartbeat

from .blocks import CompiledBlocks
from .capture import CapturedStep, capture_encoders, capture_step, find_host_transfers
from .levels import FastPathLevel
from .verification import ReferenceStep, compute_step_values

log = logging.getLogger(__name__)


class FastPath(nn.Module):
    """Runs a step at the first of `levels`. It is eager until `validate` has accepted a level."""

    def __init__(
        self,
        step: Step,
        levels: list[FastPathLevel],
        device: torch.device,
        micro_batches: MicroBatches | None = None,
    ) -> None:
        super().__init__()
        self.step = step
        self.micro_batches = micro_batches
        if micro_batches:
            micro_batches.run_step = self.forward
        self.levels = levels
        self.device = device
        self.blocks = CompiledBlocks(step.model) if self.level.is_compiled else None
        self.graphs: list[CapturedStep] = []
        """At most one. The list keeps it from being a submodule."""

    @property
    def level(self) -> FastPathLevel:
        return self.levels[0]

    def forward(self, raw: RawBatch, token_capacity: int | None) -> dict[str, Tensor]:
        return self.graphs[0](raw) if self.graphs else self.step(raw, token_capacity)

    def _run_batch(self, raw: RawBatch, token_capacity: int | None) -> dict[str, Tensor]:
        """Return the differentiable losses of `raw`, with whatever is compiled or captured now."""
        if self.micro_batches:
            return self.micro_batches.run_both_passes(raw, token_capacity)
        return self(raw, token_capacity)

    def _get_captured_rows(self, raw: RawBatch) -> RawBatch:
        """Return as many rows of `raw` as one replay takes."""
        return get_micro_batch(raw, 0, self.micro_batches.count) if self.micro_batches else raw

    def reset(self) -> None:
        if self.blocks:
            self.blocks.is_enabled = False
        if self.graphs:
            self.graphs.clear()
            gc.collect()  # a graph has reference cycles
            torch.cuda.empty_cache()

    def fall_back(self, reason: str) -> None:
        log.warning("Training eagerly, which is slower: %s.", reason)
        self.reset()
        self.levels = [FastPathLevel.EAGER]

    def validate(
        self, capture_batch: RawBatch, check_batch: RawBatch, token_capacity: int | None
    ) -> None:
        """Capture on `capture_batch` and compare on `check_batch`, dropping levels until one
        passes.

        The model and the random state are left unchanged.
        """
        self.reset()  # so that the eager passes and the graph never hold memory together
        snapshot = Snapshot(self.step.model, self.device)
        eager = partial(self._run_batch, check_batch, token_capacity)
        reference = ReferenceStep(eager, snapshot, self.step.precision, has_same_kernels=True)
        if not all(distributed.all_gather_object(reference.has_deterministic_losses)):
            self.fall_back(
                "the same batch and random state give different losses, so no level can be validated"
            )
        elif self.level.is_captured and (
            reason := _gather_first_problem(
                self._find_uncapturable_reason(check_batch, token_capacity, snapshot)
            )
        ):
            self.levels = [level for level in self.levels if not level.is_captured]
            log.warning("Training at the level %s, which is slower: %s.", self.level, reason)
        while self.level is not FastPathLevel.EAGER:
            heartbeat.report_step(f"while checking the {self.level}", self.level)
            problem = _gather_first_problem(
                self._validate_level(capture_batch, check_batch, token_capacity, reference)
            )
            if problem is None:
                log.info("Fast path: %s, which agrees with the eager step.", self.level)
                break
            log.warning("Stepping down from the %s, which %s", self.level, problem)
            self.reset()
            snapshot.restore()
            self.levels = self.levels[1:]
        heartbeat.report_step("after checking the fast path")

    def _find_uncapturable_reason(
        self, raw: RawBatch, token_capacity: int | None, snapshot: Snapshot
    ) -> str | None:
        """Return why a graph cannot replay the model, whatever one batch would show, or None."""
        is_partial = self.level.captures_only_encoders
        if is_partial and not self.step.is_separable:
            return "the model overrides losses() instead of loss_terms(), so its encoders cannot be captured alone"
        run_step = partial(
            compute_step_values, self.step.model, partial(self._run_batch, raw, token_capacity)
        )
        encode = partial(self.step.encode, self._get_captured_rows(raw), token_capacity)
        host_transfers = find_host_transfers(encode if is_partial else run_step)
        has_host_draws = snapshot.random_state.has_host_state_changed()
        if is_partial:
            run_step()  # the losses may assign an attribute that the encoders read
        assigned_names = snapshot.attributes.find_changed_names()
        has_gather = self.micro_batches and self.micro_batches.has_gather_in_encoders(raw)
        snapshot.restore()
        if has_gather:
            return "the model's encoders exchange values between micro-batches, as batch norm does"
        if any(name.startswith("c10d.") for name in host_transfers):
            return "the model's encoders exchange values between the workers"
        if host_transfers:
            return f"the model moves values to or from the host ({', '.join(host_transfers)})"
        if assigned_names:
            return format_assignment_reason(assigned_names)
        if has_host_draws:
            return "a step draws random numbers on the host, which a CUDA graph would not repeat"
        return None

    def _validate_level(
        self,
        capture_batch: RawBatch,
        check_batch: RawBatch,
        capacity: int | None,
        reference: ReferenceStep,
    ) -> str | None:
        """Set up the current level, and return why it fails, or None if it passes.

        A graph runs the same kernels as the step that it captured, so its tolerance is tighter.
        """
        snapshot = reference.snapshot
        precision = self.step.precision
        forward = partial(self._run_batch, check_batch, capacity)
        is_capturing = False
        try:
            if self.blocks and self.level.is_compiled:
                perturbed_reference = ReferenceStep(
                    forward, snapshot, precision, has_same_kernels=False
                )
                self.blocks.is_enabled = True
                if differences := perturbed_reference.find_mismatch(forward):
                    return f"disagrees with the eager step:{differences}"
                if not self.level.is_captured:
                    return None
                reference = ReferenceStep(forward, snapshot, precision, has_same_kernels=True)
            is_capturing = True
            capture = capture_encoders if self.level.captures_only_encoders else capture_step
            self.graphs.append(capture(self.step, self._get_captured_rows(capture_batch), capacity))
            is_capturing = False
            snapshot.restore()
            differences = reference.find_mismatch(forward)
        except Exception as error:
            # A broken capture leaves the allocator and the generator in capture mode. Ending it
            # raises an error of its own, which hides the cause.
            if is_capturing:
                raise DeviceFaultError(format_error(error.__context__ or error)) from error
            # Other ranks may be waiting in a collective.
            if distributed.get_world_size() > 1 or not devices.is_device_usable(self.device):
                raise DeviceFaultError(format_error(error)) from error
            log.warning("The %s raised an error.", self.level, exc_info=True)
            return f"failed: {format_error(error)}"
        return differences and f"does not reproduce the step that it captured:{differences}"


def format_assignment_reason(names: list[str]) -> str:
    return (
        f"a step assigns to {', '.join(names[:5])}, which a CUDA graph would not repeat. "
        "Keep such state in buffers, and change those in place"
    )


def _gather_first_problem(problem: str | None) -> str | None:
    """Return the `problem` of the lowest rank that has one. Every rank must call this."""
    return next(filter(None, distributed.all_gather_object(problem)), None)
