"""Tests of the files in cluster/."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from ruamel.yaml import YAML

from harness.cli import app
from support import suites

REPOSITORY = Path(__file__).parents[2]
MANIFEST = REPOSITORY / "cluster/kuberay.yaml"
SCRIPT = REPOSITORY / "cluster/slurm.sbatch"


def parse_arguments(arguments):
    """Parse CLI `arguments`, and raise an error if an option is unknown."""
    name, *rest = arguments
    return typer.main.get_command(app).commands[name].make_context(name, rest)


@pytest.fixture
def job():
    *_, last = YAML(typ="safe").load_all(MANIFEST)
    return last


@pytest.fixture
def cluster(job):
    return job["spec"]["rayClusterSpec"]


@pytest.fixture
def pods(cluster):
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [group["template"] for group in groups]


def test_rayjob_entrypoint_has_valid_suite_and_options(job):
    program, *arguments = shlex.split(job["spec"]["entrypoint"])
    assert [program, arguments[0]] == ["harness", "run"]
    assert parse_arguments(arguments).params["address"] == "auto"
    assert (REPOSITORY / arguments[1].removeprefix("/shared/")).is_file()


def test_manifest_uses_generated_names():
    for document in YAML(typ="safe").load_all(MANIFEST):
        assert document["metadata"].keys() & {"name", "generateName"} == {"generateName"}
    assert "kubectl create -f cluster/kuberay.yaml" in MANIFEST.read_text()


def test_manifest_extra_installs_ray_dashboard():
    [extra] = re.findall(r'pip install "\.\[(\w+)\]"', MANIFEST.read_text())
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert any(item.startswith("ray[default]") for item in project["optional-dependencies"][extra])


def test_cluster_autoscales_from_zero_gpu_workers(job, cluster):
    [workers] = cluster["workerGroupSpecs"]
    assert cluster["enableInTreeAutoscaling"] is True
    assert workers["replicas"] == workers["minReplicas"] == 0 < workers["maxReplicas"]
    assert int(
        workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    )
    assert "--wait-for-nodes" not in job["spec"]["entrypoint"]


def test_head_node_has_no_schedulable_resources(cluster):
    options = cluster["headGroupSpec"]["rayStartParams"]
    assert options["num-cpus"] == options["num-gpus"] == "0"


def test_cluster_requires_token_authentication(cluster):
    assert cluster["authOptions"] == {"mode": "token"}
    assert [int(part) for part in cluster["rayVersion"].split(".")] >= [2, 52]  # KubeRay's minimum


def test_every_pod_mounts_config_that_disables_cloud_metadata_lookup(pods):
    for pod in pods:
        [container] = pod["spec"]["containers"]
        variables = {item["name"]: item["value"] for item in container["env"]}
        mounts = {item["mountPath"]: item for item in container["volumeMounts"]}
        volumes = {item["name"]: item for item in pod["spec"]["volumes"]}
        mount = mounts[f"{variables['HOME']}/ray_bootstrap_config.yaml"]
        [file] = volumes[mount["name"]]["downwardAPI"]["items"]
        [annotation] = re.findall(
            r"^metadata.annotations\['(.+)'\]$", file["fieldRef"]["fieldPath"]
        )
        assert file["path"] == mount["subPath"]
        assert pod["metadata"]["annotations"][annotation] == "{}"
        assert variables["RAY_USAGE_STATS_ENABLED"] == "0"


def test_every_pod_uses_shared_working_directory_and_default_shm(pods):
    for pod in pods:
        [container] = pod["spec"]["containers"]
        mounts = {item["mountPath"]: item["name"] for item in container["volumeMounts"]}
        volumes = {item["name"]: item for item in pod["spec"]["volumes"]}
        assert set(mounts.values()) == set(volumes)
        assert "persistentVolumeClaim" in volumes[mounts[container["workingDir"]]]
        assert "/dev/shm" not in mounts
        assert "memory" in container["resources"]["limits"]


def test_ray_start_supports_all_configured_options(cluster):
    help_command = [sys.executable, "-m", "harness", "node", "--head", "--", "--help"]
    help_text = subprocess.check_output(
        help_command, text=True, env=os.environ | {"RAY_AUTH_TOKEN": "x"}
    )
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    used_options = {f"--{name}" for group in groups for name in group["rayStartParams"]}
    assert used_options <= set(re.findall(r"--[\w-]+", help_text))


def test_sbatch_file_has_directives_and_module_of_generated_script(cli):
    options = ["--nodes", 2, "--gpus-per-node", 4, "--time", "24:00:00", "--dry-run"]
    script = cli("submit", suites.write_tiny_suite("harness.yaml"), *options).out
    pattern = re.compile(r"^#SBATCH .*| -P -m \S+", re.MULTILINE)
    assert pattern.findall(SCRIPT.read_text()) == pattern.findall(script)
