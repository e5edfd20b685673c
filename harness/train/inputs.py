"""The inputs that a trial uses: their log over its attempts, and their discovery without training."""

import json
import logging

import numpy as np
import torch

from harness.data.augment import Augmenter
from harness.data.loader import Loader
from harness.data.prepare import PreparedDataset
from harness.errors import format_error
from harness.fingerprint.code.archive import archive_code
from harness.fingerprint.code.inputs import InputSnapshot
from harness.fingerprint.code.snapshot_importer import get_loaded_root
from harness.model import distributed
from harness.store.record import Inputs
from harness.store.store import CHECKPOINT_FILE, INPUTS_FILE, Store
from harness.utils.devices import CPU

from .job import Job
from .step import Step

log = logging.getLogger(__name__)
_MODIFIED = "modified during the run"


class InputLog:
    """A trial's inputs, stored beside its checkpoint, which is discarded if an input has changed."""

    def __init__(self, job: Job, store: Store) -> None:
        self.job = job
        self.store = store
        self.directory = store.get_directory(job.record)
        self.root = get_loaded_root(job.code)
        self.inputs: Inputs = json.loads(self.directory.read(INPUTS_FILE) or "{}")
        changed_keys = InputSnapshot(self.root).get_changed_keys(self.inputs)
        self.is_resumable = not changed_keys
        if changed_keys:
            log.warning(
                "Training starts again, since inputs have changed: %s", ", ".join(changed_keys)
            )
            self.inputs = {}
            for name in (CHECKPOINT_FILE, INPUTS_FILE) if distributed.get_rank() == 0 else ():
                self.directory.remove(name)

    def update(self) -> None:
        """Add what the model has used since the last call, and store the list if it has grown."""
        inputs = self.inputs | {
            key: value if self.inputs.get(key, value) == value else _MODIFIED
            for key, value in self.job.collect_inputs(self.store).items()
        }
        if inputs != self.inputs and distributed.get_rank() == 0:
            self.directory.write(INPUTS_FILE, json.dumps(inputs))
        self.inputs = inputs

    def archive(self) -> None:
        """Copy the source and the small input files into the store."""
        archive_code(self.job.code, self.inputs, InputSnapshot(self.root), self.store)


_BATCH_SIZE = 4


def trace_job_inputs(job: Job, store: Store) -> Inputs:
    """Build the model of `job`, compute the losses of one small batch, and return what it used.

    If the model raises an error, the inputs up to that point are returned. The trial reports it.
    """
    data = PreparedDataset(job.data, job.get_needs())
    try:
        info = data.get_info()
        model = job.load_settings().build(info)
        model.load_pretrained()
        if job.is_training:
            split = data.splits["train"]
            indices = np.arange(min(_BATCH_SIZE, len(split.caption_images)))
            (batch,) = Loader(split, info.vocabulary, CPU).iter_epoch(indices[None], 0, 0)
            model.start_epoch(0)
            with torch.no_grad():
                Step(model, Augmenter(job.augment, info.vocabulary), "fp32")(*batch)
    except Exception as error:
        log.warning(
            "Tracing the inputs of %s ended early: %s", job.record.model, format_error(error)
        )
    return job.collect_inputs(store)
