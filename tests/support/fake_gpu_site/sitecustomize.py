"""With this directory on PYTHONPATH, the harness's worker processes treat the CPU as a GPU."""

import os
import sys

command_line = " ".join(sys.orig_argv)
if "harness.worker.child" in command_line:
    from fake_gpus import install_fake_gpus

    install_fake_gpus()
elif "default_worker.py" in command_line and "HARNESS_FORK_SERVER" in os.environ:
    from harness.worker import fork_client

    fork_client.NO_GPU_VARIABLES = {}  # unlike a real GPU, a fake one survives a fork
