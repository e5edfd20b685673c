"""A job step on each other node, which requeues the job if the node of its batch script is lost.

With `--no-kill`, Slurm 22.05 would keep that job running, without a driver, until its time limit.
"""

import os
import time
from contextlib import suppress

from harness.errors import InvalidInputError

from .commands import get_field, run_slurm_command

_POLL_SECONDS = 20.0


def _has_lost_batch_host(job_id: str) -> bool:
    job = run_slurm_command("scontrol", "show", "job", job_id)
    if get_field(job, "JobState") != "RUNNING":
        return False
    hosts = run_slurm_command("scontrol", "show", "hostnames", get_field(job, "NodeList"))
    return get_field(job, "BatchHost") not in hosts.split()


def main() -> None:
    job_id = os.environ["SLURM_JOB_ID"]
    while True:
        time.sleep(_POLL_SECONDS)
        with suppress(InvalidInputError):  # the controller may be restarting
            if _has_lost_batch_host(job_id):
                run_slurm_command("scontrol", "requeue", job_id)


if __name__ == "__main__":
    main()
