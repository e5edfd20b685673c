"""A file through which the driver tells a Slurm job's supervisor that the sweep has advanced."""

import os
from pathlib import Path

PROGRESS_FILE_VARIABLE = "HARNESS_PROGRESS_FILE"


def record_progress() -> None:
    """Create the progress file, if this process is the driver of a Slurm job."""
    if path := os.environ.get(PROGRESS_FILE_VARIABLE):
        Path(path).touch()
