"""python -m benchmarks [GROUP...]

These time the host and the commands. `harness doctor --speed` times the models.
"""

import importlib
import sys

from .scratch import use_scratch_directory

GROUPS = {
    "steps": "steps",
    "micro_batches": "micro_batches",
    "lora": "lora",
    "peers": "peers",
    "ranking": "ranking",
    "reranking": "reranking",
    "upkeep": "upkeep",
    "galleries": "galleries",
    "python": "python_interface",
    **dict.fromkeys(("startup", "reports", "sweep", "exports", "preparation"), "commands"),
    **dict.fromkeys(("loader", "pretraining"), "pretraining"),
    **dict.fromkeys(("datasets", "tables", "stores"), "scale"),
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= GROUPS.keys():
        sys.exit(f"{__doc__}\nGroups: {' '.join(GROUPS)}")
    with use_scratch_directory():
        for group in sys.argv[1:] or GROUPS:
            module = importlib.import_module(f"benchmarks.{GROUPS[group]}")
            for timing in getattr(module, f"benchmark_{group}")():
                print(timing, flush=True)
