"""Tests in a network namespace that has only a loopback interface."""

import operator
import subprocess

import pytest

from harness.sweep.preflight import prepare_machine
from support import suites
from support.models import REGION_SIZES
from support.processes import HARNESS, Command

_ENABLE_LOOPBACK_SCRIPT = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # ip link set lo up
os.execvp(sys.argv[1], sys.argv[1:])
"""
OFFLINE_PREFIX = ["unshare", "--map-root-user", "--net", HARNESS[0], "-c", _ENABLE_LOOPBACK_SCRIPT]


@pytest.fixture(autouse=True)
def needs_a_namespace():
    if subprocess.run(["env", *OFFLINE_PREFIX, "true"], check=False).returncode:
        pytest.skip("needs a network namespace")


@pytest.mark.slow
def test_sweep_runs_offline_with_warm_caches():
    variants = {"a": {}, "b": {"model": "cdgcn", "datasets": "toy-regions"}}
    path = suites.write_small_suite(variants=variants, settings=REGION_SIZES)
    prepare_machine([trial.job for trial in suites.plan_suite(path).trials], operator.call)
    with Command(
        "run", path, "--debug", "--set", "data.seed=77", program=[*OFFLINE_PREFIX, *HARNESS]
    ) as command:
        output = command.finish()
    assert "Parsing" in output and "Retrying" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("deaan", "set data.parser"),
        ("clip-zero-shot", "hf download timm/vit_base_patch16_clip_224.openai"),
    ],
)
def test_offline_run_with_empty_caches_prints_download_instructions(tmp_path, model, advice):
    path = suites.write_suite(model=model, datasets="toy-pedes", settings=suites.SMALL_SPLIT_SIZES)
    cache_variables = {
        "HARNESS_CACHE": str(tmp_path / "c"),
        "HF_HOME": str(tmp_path / "h"),
        "XDG_CACHE_HOME": str(tmp_path / "x"),
    }
    cache_variables["HF_HUB_OFFLINE"] = "1"  # skips the hub client's 23 seconds of retries
    with Command(
        "run", path, "--debug", env=cache_variables, program=[*OFFLINE_PREFIX, *HARNESS]
    ) as command:
        assert advice in command.finish(2)
