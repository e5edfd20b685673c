"""A pass over all training pairs that a model can request."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from harness.data.loader import Loader, RawBatch
from harness.errors import TrialError
from harness.model import distributed
from harness.model.module import Batch, Features
from harness.utils import devices, heartbeat

from .micro_batching import MicroBatches
from .step import Step

BatchFunction = Callable[[Batch], Features]


@dataclass(frozen=True)
class TrainingPairs:
    """Implements `TrainingSet`.

    Its batches and augmentation are determined by `seed` and `epoch`, and differ from those used
    for training.
    """

    step: Step
    micro_batches: MicroBatches | None
    loader: Loader
    batch_size: int
    seed: int
    epoch: int

    @torch.no_grad()
    def map(self, measure: BatchFunction) -> Features:
        pair_count = len(self.loader.split.caption_images)
        order = np.random.default_rng([self.seed, self.epoch, 1]).permutation(pair_count)
        step_count = -(-pair_count // self.batch_size)
        batches = np.resize(order, (step_count, self.batch_size))  # the last batch wraps around
        self.loader.shape = None
        self.step.eval()
        batch_features = []
        with devices.use_precision(self.loader.device, self.step.precision):
            for raw, capacity in self.loader.iter_epoch(batches, self.seed, -2 - self.epoch):
                heartbeat.send_heartbeat()
                compute_features = partial(self._compute_features, measure)
                if self.micro_batches:
                    batch_features.append(
                        self.micro_batches.run_in_lockstep(compute_features, raw)[0]
                    )
                else:
                    batch_features.append(compute_features(raw, capacity))
        self.step.train()
        inverse_order = torch.from_numpy(np.argsort(order)).to(self.loader.device)
        return {
            name: torch.cat([rows[name] for rows in batch_features])[inverse_order]
            for name in batch_features[0]
        }

    def _compute_features(
        self, function: BatchFunction, raw: RawBatch, capacity: int | None
    ) -> Features:
        """Apply `function` and gather each row from its own rank, so that all ranks agree exactly."""
        batch = self.step.augmenter(raw, capacity)
        with devices.autocast(self.loader.device, self.step.precision):
            features = function(batch)
        gathered = {}
        for name, rows in features.items():
            if rows.shape[:1] not in ((self.batch_size,), batch.samples.shape):
                raise TrialError(
                    f"training_set.map needs a row for each pair, but {name} is {list(rows.shape)}."
                )
            gathered[name] = distributed.all_gather(
                distributed.get_shard(rows) if len(rows) == self.batch_size else rows
            )
        return gathered
