"""Pretraining and fine-tuning on a real Ray cluster whose nodes have separate caches."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from harness.store.store import CHECKPOINT_FILE
from harness.train.weights import Weights
from support import suites
from support.cluster import Cluster
from support.processes import Command
from support.shards import TOY, generate_samples, write_pixel_suite, write_shards, write_table

pytestmark = pytest.mark.slow
# The driver divides this small dataset into tasks, as it does a large one.
_DRIVER = """
from harness.cli import main
from harness.data import image_index
from harness.data.adapters import webdataset
from harness.data.text import cache

webdataset._MIN_PARALLEL_BYTES, image_index._IMAGES_PER_TASK, cache._TOKENIZED_PER_TASK = 0, 30, 60
main()
"""


def load_weights(path, store_directory):
    plan = suites.plan_suite(path, store=store_directory)
    return {t.record.variant: Weights.read(t.record, plan.store).state for t in plan.trials}


def test_killed_pretraining_resumes_at_its_step_and_is_fine_tuned(cli, tmp_path):
    samples = generate_samples(60, seed=3)
    sources = [write_shards("web", samples[:50]), write_table("own", samples[50:]) | {"weight": 2}]
    variants = {"Pre": {"train_on": sources}, "Tuned": {"train.init_from": "Pre"}}
    settings = {"train.epochs": 1, "train.checkpoint_minutes": 0}
    path = write_pixel_suite(variants=variants, datasets=[TOY], settings=settings)
    node_variables = {"HARNESS_DECODED_GB": "0", "STEP_PAUSE": "0.2"}
    node_variables["HARNESS_CACHE"] = str(tmp_path / "node cache")
    with Cluster() as cluster:
        head = cluster.start_head(cpus=2, env=node_variables)

        def start_sweep(*options):
            variables = cluster.env | {"HARNESS_CACHE": str(tmp_path / "driver cache")}
            arguments = ["run", path, "--address", cluster.address, *options]
            return Command(*arguments, env=variables, program=[sys.executable, "-c", _DRIVER])

        with start_sweep("--set", "resources.cpus=2") as sweep:
            (file,) = sweep.wait_until(
                lambda: list(Path("runs").glob(f"trials/*/{CHECKPOINT_FILE}"))
            )
            copy = Path("two workers", *file.parts[1:])
            copy.parent.mkdir(parents=True)
            shutil.copy(file, copy)
            for process in head.list_processes():
                if "worker.child" in " ".join(process.cmdline()):
                    process.kill()
            sweep.finish()
        with start_sweep("--store", "two workers", "--set", "resources.workers=2") as sweep:
            sweep.finish()
    for store_directory in ("runs", "two workers"):
        log = Path(store_directory, "trials", file.parent.name, "log.txt").read_text()
        assert re.search(r"Resuming in epoch 1, after step \d+", log)
    # The node copied the driver's arrays, and never read the annotations.
    for kind in ("captions", "images"):
        node_keys, driver_keys = (
            {p.name for p in (tmp_path / name / kind).glob("*/")}
            for name in ("node cache", "driver cache")
        )
        assert node_keys and node_keys <= driver_keys
    assert not (tmp_path / "node cache/generated").exists()

    cli("run", path, "--debug", "--store", "unbroken")
    expected = load_weights(path, "unbroken")
    torch.testing.assert_close(load_weights(path, "runs"), expected, rtol=0, atol=0)
    torch.testing.assert_close(load_weights(path, "two workers"), expected, rtol=1e-3, atol=1e-3)
