"""Classification of a worker's exceptions, and redirection of its log."""

import bdb
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from harness.errors import DeviceFaultError, InvalidInputError, TrialError, format_error
from harness.utils import heartbeat

from .attempt import AttemptStatus, Outcome

# PyTorch has no type for the errors of these libraries: they are plain RuntimeErrors.
_CUDA_LIBRARY_ERRORS = (
    "CUDA error",
    "CUDA driver error",
    "CUDA runtime error",
    "CUBLAS_STATUS",
    "CUDNN_STATUS",
    "CUDA out of memory",
)


def classify_error(error: BaseException) -> Outcome:
    if isinstance(error, bdb.BdbQuit):
        return Outcome(AttemptStatus.STOPPED)
    if isinstance(error, InvalidInputError | TrialError):
        return Outcome(AttemptStatus.FAILED, format_error(error))
    if _is_device_fault(error):
        position = heartbeat.get_position()
        return Outcome(AttemptStatus.LOST, format_error(error), position.step, position.level)
    return Outcome(AttemptStatus.FAILED, format_error(error), is_unexplained=True)


def _is_device_fault(error: BaseException) -> bool:
    if isinstance(error, DeviceFaultError):
        return True
    if isinstance(error, RuntimeError) and any(text in str(error) for text in _CUDA_LIBRARY_ERRORS):
        return True
    if "torch" not in sys.modules:
        return False
    import torch

    from harness.utils import devices

    fault_types = (torch.AcceleratorError, torch.OutOfMemoryError, torch.distributed.DistError)
    if isinstance(error, fault_types):
        return True
    return torch.cuda.is_initialized() and not devices.is_device_usable(
        devices.get_default_device()
    )


@contextmanager
def redirect_logging(log: TextIO) -> Iterator[None]:
    handler = logging.StreamHandler(log)
    logger = logging.getLogger("harness")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
