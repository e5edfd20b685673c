"""Tests of `harness submit` on a real Slurm cluster of two nodes."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.store.status import STATUS_FILE
from harness.store.store import CHECKPOINT_FILE
from support import suites
from support.processes import HARNESS, wait_until
from support.slurm import SlurmCluster

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to install and isolate Slurm"),
]
THROTTLED = {"plugins": [str(suites.TINY.with_name("throttled.py"))], "model": "throttled"}
UNTRAINED_SUITE = suites.SUITES / "small.yaml"  # has no plug-in, so checking it imports no PyTorch
FINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"}
SHELL_SYNTAX_TEXT = """it's "a" $(touch x) `y` #1 \\n; ü"""


@pytest.fixture(scope="module")
def shared_cluster():
    with SlurmCluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(shared_cluster):
    yield shared_cluster
    shared_cluster.reset()


@dataclass
class Job:
    slurm: SlurmCluster
    job_id: str
    log_path: Path

    @classmethod
    def submit(cls, slurm, *arguments):
        output = slurm.run(*HARNESS, "submit", *arguments)
        job_id, log_path = re.fullmatch(r"Submitted job (\d+)\nLog: (.*)", output).groups()
        return cls(slurm, job_id, Path(log_path))

    @property
    def log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    def get_field(self, name):
        return self.slurm.get_job_field(self.job_id, name)

    def update(self, *fields):
        self.slurm.run("scontrol", "update", f"JobId={self.job_id}", *fields)

    def wait_until(self, condition):
        """Wait for `condition`, and fail if the job ends first."""

        def check():
            state = self.get_field("JobState")
            result = condition()
            assert result or state not in FINAL_STATES, f"{state}: {self.log}"
            return result

        return wait_until(check, 400)

    def wait_for_state(self, state, restart_count=0):
        expected = state, str(restart_count)
        self.wait_until(
            lambda: (self.get_field("JobState"), self.get_field("Restarts")) == expected
        )

    def wait_for_head(self):
        """Wait until Ray's head has its job step, which is well before the driver starts."""
        self.wait_until(lambda: self.slurm.find_processes("first", "start --block"))


def count_training_trials():
    statuses = (path.read_text() for path in Path("my runs").glob(f"trials/*/{STATUS_FILE}"))
    return sum('"contrast"' in status for status in statuses)


@pytest.mark.usefixtures("fork_server", "empty_figures")
def test_sweep_finishes_after_time_limit_and_node_loss(cli, slurm, tmp_path, monkeypatch):
    throttle_file = tmp_path / "throttle"
    throttle_file.touch()
    monkeypatch.setenv("THROTTLE_FILE", str(throttle_file))
    monkeypatch.setenv("RAY_health_check_period_ms", "1000")  # fast failure detection
    path = suites.write_tiny_suite(
        "my suite.yaml", seeds=[0, 1], resources={"gpus": 0}, **THROTTLED
    )
    overrides = ["--set", "train.epochs=20"]
    resources = ["--nodes", 2, "--gpus-per-node", 1, "--cpus-per-task", 1, "--time", 60]
    job = Job.submit(slurm, path, *resources, *overrides, "--store", "my runs")

    job.wait_until(lambda: count_training_trials() == 2)
    for host in ("first", "second"):
        (raylet,) = slurm.find_processes(host, "--static_resource_list")
        assert {"CPU,1", "GPU,1"} <= set(re.findall(r"[CG]PU,\d+", " ".join(raylet.cmdline())))
        assert raylet.environ()["RAY_AUTH_TOKEN"] not in " ".join(raylet.cmdline()) + job.log
    assert not list(Path("my runs").glob(f"trials/*/{CHECKPOINT_FILE}"))
    job.update("EndTime=now+120")
    job.wait_for_state("PENDING", restart_count=1)
    assert len(list(Path("my runs").glob(f"trials/*/{CHECKPOINT_FILE}"))) == 2

    job.update("TimeLimit=60", "StartTime=now")  # a requeued job would wait two minutes
    job.wait_until(lambda: count_training_trials() == 2)
    slurm.fail_node("second")
    throttle_file.unlink()
    job.wait_for_state("COMPLETED", restart_count=1)
    assert job.log.count("on 2 nodes") == 2 and "Traceback" not in job.log, job.log
    assert re.search(r"Its worker or node was lost: \w", job.log), job.log
    assert not slurm.find_processes("first", sys.executable)

    trials = cli("results", "--json", "--store", "my runs").json
    assert all("Resuming" in Path(trial["log"]).read_text() for trial in trials)
    cli("run", path, *overrides, "--debug")
    expected = suites.index_test_metrics(cli("results", "--json").json)
    assert suites.index_test_metrics(trials) == expected


@pytest.mark.parametrize("partition", ["normal", "graceless"])
def test_job_requeues_itself_after_preemption_but_not_after_scancel(slurm, partition):
    """Slurm would cancel the job: in `normal` after a grace time, in which only steps get SIGTERM."""
    job = Job.submit(slurm, UNTRAINED_SUITE, "--partition", partition, "-w", "first")
    job.wait_for_head()
    slurm.run("sbatch", "--partition=urgent", "--nodelist=first", "--wrap=true")
    job.wait_for_state("PENDING", restart_count=1)
    job.update("StartTime=now")
    job.wait_for_head()
    slurm.run("scancel", job.job_id)
    job.wait_for_state("CANCELLED", restart_count=1)
    assert job.log.count("Requeueing") == 1


def test_time_limit_requeues_job_only_while_trials_advance(slurm, tmp_path, monkeypatch):
    (tmp_path / "throttle").touch()
    monkeypatch.setenv("THROTTLE_FILE", str(tmp_path / "throttle"))
    path = suites.write_tiny_suite(seeds=[0], settings={"train.epochs": 100}, **THROTTLED)
    job = Job.submit(slurm, path, "--store", "my runs", "-w", "first")
    for restart_count, is_training in enumerate([False, True, False]):
        if restart_count:
            job.wait_for_state("PENDING", restart_count)
            job.update("StartTime=now")
        job.wait_for_head()
        if is_training:
            job.wait_until(count_training_trials)
        slurm.run("scancel", "--signal=USR1", "--batch", job.job_id)  # as before the time limit
    job.wait_for_state("FAILED", restart_count=2)
    assert job.log.count("Submit it again with a longer --time") == 1


def test_job_is_requeued_after_loss_of_first_node(slurm):
    job = Job.submit(slurm, UNTRAINED_SUITE, "--nodes", 2)
    job.wait_until(lambda: slurm.find_processes("second", "slurm.watchdog"))
    slurm.fail_node("first")
    job.wait_for_state("PENDING", restart_count=1)


def test_job_fails_with_cause_if_head_cannot_start(slurm, monkeypatch):
    monkeypatch.setenv("RAY_START_HOOK", "absent_module.hook")
    job = Job.submit(slurm, UNTRAINED_SUITE)
    job.wait_for_state("FAILED")
    assert "absent_module" in job.log and "Ray's head did not start" in job.log


def test_sbatch_reads_user_text_in_script_unchanged(cli, slurm):
    arguments = [UNTRAINED_SUITE, "--hold", "--comment", SHELL_SYNTAX_TEXT]
    Path("job.sh").write_text(cli("submit", *arguments, "--dry-run").out)
    job_id = slurm.run("sbatch", "--parsable", "job.sh")
    assert slurm.run("squeue", "-h", "-j", job_id, "-o", "%k") == SHELL_SYNTAX_TEXT


def test_options_override_sbatch_variables(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    options = ["--hold", "--partition", "graceless", "--account", "lab", "-o", "my log %j"]
    job = Job.submit(slurm, UNTRAINED_SUITE, *options)
    assert (job.get_field("Partition"), job.get_field("Account")) == ("graceless", "lab")
    assert job.log_path == Path(f"my log {job.job_id}").absolute()


def test_submit_reports_error_of_sbatch(slurm):
    output = slurm.run(*HARNESS, "submit", UNTRAINED_SUITE, "--partition=no", status=2)
    assert "invalid partition" in output and "Traceback" not in output
