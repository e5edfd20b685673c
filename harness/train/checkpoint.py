"""The state of a trial between two steps, in one file that is replaced atomically."""

import logging
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError

from harness.errors import InvalidInputError, TrialError
from harness.store.directory import Directory
from harness.store.legacy import upgrade_checkpoint_header
from harness.store.record import Epoch
from harness.store.store import CHECKPOINT_FILE

from .epoch_state import EpochProgress, EpochState
from .weights import StateDict, read_tensors, write_tensors

log = logging.getLogger(__name__)
_PARTS = ("latest", "best", "moments")


@dataclass(frozen=True)
class Checkpoint:
    curve: list[Epoch]
    latest: StateDict
    best: StateDict
    moments: StateDict
    notes: list[str] = field(default_factory=list)
    """The notes from loading the initial weights, which a resumed trial does not load again."""
    epoch_state: EpochState | None = None
    """The state of the epoch after `curve`. Checkpoints of store format 1 have none."""
    phase_seconds: dict[str, float] = field(default_factory=dict)

    def write(self, directory: Directory) -> None:
        parts = [part for part in _PARTS if part != "best" or self.best is not self.latest]
        tensors = {f"{p}/{k}": v for p in parts for k, v in getattr(self, p).items()}
        header: dict[str, Any] = {
            "curve": [point.model_dump() for point in self.curve],
            "notes": self.notes,
            "phase_seconds": self.phase_seconds,
        }
        if state := self.epoch_state:
            tensors |= {f"buffers/{name}": value for name, value in state.buffers.items()}
            header["epoch"] = [asdict(state.progress), state.scalars, state.random_states]
        with directory.open_for_writing(CHECKPOINT_FILE) as path:
            write_tensors(path, tensors, header | {"checksum": _compute_checksum(tensors)})

    @classmethod
    def read(cls, directory: Directory) -> Checkpoint | None:
        """Return the checkpoint in `directory`, or None if it is missing or corrupt.

        Raises TrialError for an I/O error, which may be temporary.
        """
        if directory.get_size(CHECKPOINT_FILE) is None:
            return None
        try:
            with directory.open_for_reading(CHECKPOINT_FILE) as path:
                tensors, header = read_tensors(path)
        except InvalidInputError as error:
            if not isinstance(error.__cause__, SafetensorError):
                raise TrialError(
                    f"Its checkpoint cannot be read, and is kept for the next run: {error}"
                ) from error
            return _warn_corrupt_checkpoint()
        header = upgrade_checkpoint_header(header)
        if "checksum" in header and header["checksum"] != _compute_checksum(tensors):
            return _warn_corrupt_checkpoint()
        latest, best, moments, buffers = (
            {k.removeprefix(f"{part}/"): v for k, v in tensors.items() if k.startswith(f"{part}/")}
            for part in (*_PARTS, "buffers")
        )
        curve = [Epoch(**point) for point in header["curve"]]
        epoch_state = None
        if "epoch" in header:
            progress, scalars, random_states = header["epoch"]
            epoch_state = EpochState(EpochProgress(**progress), buffers, scalars, random_states)
        notes = header.get("notes", [])
        phase_seconds = header["phase_seconds"]
        return cls(curve, latest, best or latest, moments, notes, epoch_state, phase_seconds)


def _compute_checksum(tensors: StateDict) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _warn_corrupt_checkpoint() -> Checkpoint | None:
    log.warning("The checkpoint is damaged, so training starts again.")
    return None


class BackgroundWriter(ThreadPoolExecutor):
    """Writes one checkpoint while training continues."""

    def __init__(self, directory: Directory) -> None:
        super().__init__(1)
        self.directory = directory
        self.pending_write: Future[None] | None = None

    def write(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self.pending_write = self.submit(checkpoint.write, self.directory)

    def wait(self) -> None:
        """Wait for the pending write and re-raise its error, such as a full disk."""
        if self.pending_write:
            self.pending_write.result()
