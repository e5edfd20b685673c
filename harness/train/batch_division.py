"""Rejects a loss whose value depends on how the batch is divided over workers or micro-batches.

Neither division is in a trial's id, so such a loss would give one id several results. The check
computes a batch's loss terms as training divides it, and again in fewer parts. It runs in fp32,
without gradients, and in eval mode, which turns off dropout.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import fmean

import numpy as np
import torch

from harness.data.loader import Loader
from harness.errors import TrialError, format_error
from harness.model import distributed
from harness.utils import devices, heartbeat

from .engine import Engine
from .micro_batching import MicroBatches
from .snapshot import RandomState, Snapshot
from .step import Step

log = logging.getLogger(__name__)
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-5
_NOISE_REPEATS = 3
_NOISE_FACTOR = 10

Losses = dict[str, float]


class _UncheckableError(Exception):
    """The model raised an error in a pass that training itself does not make."""


def check_batch_division(
    engine: Engine, loader: Loader, batches: np.ndarray, seed: int, epoch: int
) -> None:
    """Raise TrialError if a loss term depends on the division of the first two of `batches`.

    The second batch is used only to confirm a mismatch, which rounding can cause by changing a
    discrete choice such as a top k. The model and the random state are left unchanged.
    """
    part_count = engine.micro_batches.count if engine.micro_batches else 1
    if part_count == 1 and distributed.get_world_size() == 1:
        return
    snapshot = Snapshot(engine.model, engine.device)
    loader.shape = None
    try:
        for rows in batches[:2]:
            compute = partial(_compute_losses, engine, snapshot, loader, rows, seed, epoch)
            mismatches = _find_mismatches(compute, part_count)
            if not mismatches:
                return
    except _UncheckableError as error:
        log.warning("Cannot check whether the loss depends on the batch's division: %s", error)
        return
    finally:
        snapshot.restore()
    setting = "train.micro_batch" if part_count > 1 else "resources.workers"
    remedy = "remove train.micro_batch and use" if part_count > 1 else "use"
    raise TrialError(
        f"The loss depends on how {setting} divides the batch: {'; '.join(mismatches)}. Pass "
        "per-sample features through batch.gather before comparing or summing them, or "
        f"{remedy} one worker."
    )


def _find_mismatches(compute: Callable[[int, bool], Losses], part_count: int) -> list[str]:
    """Describe each term that differs between this rank's `part_count` parts and fewer parts."""
    # Merging as few micro-batches as possible keeps the memory near that of training.
    coarser_count = max((n for n in range(1, part_count) if part_count % n == 0), default=1)
    compute_reference = partial(compute, coarser_count, True)
    expected = compute_reference()
    actual = compute(part_count, False)
    excess = {
        name: abs(actual.get(name, 0.0) - value)
        - (_RELATIVE_TOLERANCE * abs(value) + _ABSOLUTE_TOLERANCE)
        for name, value in expected.items()
    }
    if not any(value > 0 for value in excess.values()):
        return []
    # A loss may draw random numbers in eval mode too. Its own spread is not a mismatch.
    repeats = [expected, *(compute_reference() for _ in range(_NOISE_REPEATS))]
    return [
        f"'{name}' is {actual.get(name, 0.0):.4g}, but {value:.4g} in fewer parts"
        for name, value in expected.items()
        if excess[name] > _NOISE_FACTOR * np.ptp([losses.get(name, 0.0) for losses in repeats])
    ]


@torch.no_grad()
def _compute_losses(
    engine: Engine,
    snapshot: Snapshot,
    loader: Loader,
    rows: np.ndarray,
    seed: int,
    epoch: int,
    part_count: int,
    is_reference: bool,
) -> Losses:
    """Return the terms of the batch `rows`, averaged over the ranks and their `part_count` parts.

    Without micro-batches, the reference is the whole batch, which every rank computes alone. The
    model is reset to `snapshot` afterwards, but the random state advances.
    """
    heartbeat.send_heartbeat()
    step = Step(engine.model, engine.fast_path.step.augmenter, "fp32")
    engine.model.eval()
    results: list[Losses] = []
    failure = None
    is_standalone = is_reference and not engine.micro_batches
    try:
        with distributed.run_standalone() if is_standalone else nullcontext():
            ((raw, capacity),) = loader.iter_epoch(rows[None], seed, epoch)
            with devices.use_precision(engine.device, step.precision):
                if engine.micro_batches:
                    fixed = [
                        p for p in step.parameters() if id(p) in engine.micro_batches.fixed_ids
                    ]
                    micro_batches = MicroBatches(step, part_count, engine.device, [*fixed])
                    outputs = micro_batches.run_in_lockstep(step, raw)
                else:
                    outputs = [step(raw, capacity)]
        results = [{name: float(loss) for name, loss in output.items()} for output in outputs]
    except Exception as error:  # such as too little memory, or a loss that needs gradients
        if not is_reference:  # other ranks may be waiting in a collective
            raise
        failure = format_error(error)
    random_state = RandomState(engine.device)
    snapshot.restore()
    random_state.restore()
    if failure := next(filter(None, distributed.all_gather_object(failure)), None):
        raise _UncheckableError(failure)
    results = [
        losses for rank_results in distributed.all_gather_object(results) for losses in rank_results
    ]
    return {name: fmean(losses.get(name, 0.0) for losses in results) for name in results[0]}
