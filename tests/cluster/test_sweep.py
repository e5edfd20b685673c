"""Tests of sweeps on the embedded Ray, each in a separate process."""

import ipaddress
import re
import shutil
import signal
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest

from harness.store.store import CHECKPOINT_FILE, CURVE_FILE, Store
from support import suites
from support.processes import Command, run_command, terminate_all_processes, wait_until

pytestmark = pytest.mark.slow
EVERY_STEP = {"train.checkpoint_minutes": 0}
SERIAL_RESOURCES = {"cpus": psutil.cpu_count()}


def run_uninterrupted(cli, path, *options):
    cli("run", path, "--debug", "--store", "unbroken", *options)
    return suites.index_test_metrics(
        cli("results", path, "--json", "--store", "unbroken", *options).json
    )


def list_states(store="runs"):
    return [record.state for record in Store(store).list_records()]


def list_checkpoint_directories(store="runs"):
    return [path.parent for path in Path(store).glob(f"trials/*/{CHECKPOINT_FILE}")]


def read_started_epochs(directory):
    return [int(n) for n in re.findall(r"starts epoch (\d+)", (directory / "log.txt").read_text())]


def test_ablation_runs_end_to_end_and_reruns_only_missing_trials(cli):
    size_options = [
        argument
        for key, value in suites.SMALL_SPLIT_SIZES.items()
        for argument in ("--set", f"{key}={value}")
    ]
    command = [suites.SUITES / "ablation.yaml", *size_options, "--set", "train.epochs=1"]
    output = run_command("run", *command, "--set", "seeds=[0,1]")
    assert not re.search(r"INFO|WARNING|DeepSpeed|raylet|\(JobActor", output), output
    report = Path("reports/ablation/README.md").read_text()
    assert all(
        part in report
        for part in ("Generated data", "✓", "±", "Δ t2i R@1", "+RATS w/ TSITC", "DAIR × RATS")
    )
    first = cli("results", "--json").json
    assert len(first) == 16 and {trial["state"] for trial in first} == {"done"}

    assert "done." not in cli("run", *command, "--set", "seeds=[0,1]").err
    assert Path("reports/ablation/README.md").read_text() == report
    assert cli("run", *command, "--debug").err.count("seed 2: done") == 8
    assert [trial for trial in cli("results", "--json").json if trial["seed"] < 2] == first


@pytest.fixture(scope="module")
def mixed_sweep(tmp_path_factory):
    """Run failing and healthy trials, with unusual paths and another job's rendezvous variables.

    Returns the sweep's working directory and its output.
    """
    directory = tmp_path_factory.mktemp("mixed")
    long_directory = directory / ("t" * (150 - len(str(directory))))
    long_directory.mkdir()
    variants = {name: {"model.fault": name} for name in ("nan", "raise")}
    variants |= {"weak": {"train.lr": 1e-5}, "strong": {}, "also": {"train.lr": 0.02}}
    inherited_variables = {
        "TMPDIR": str(long_directory),
        "MASTER_PORT": "29500",
        "MASTER_ADDR": "127.0.0.1",
        "RANK": "0",
        "WORLD_SIZE": "1",
    }
    with chdir(directory):
        suites.write_tiny_suite("my suites/s.yaml", variants=variants, resources={"cpus": 1})
        command = ["run", "my suites/s.yaml", "--store", "a store/x", "--reports", "my reports"]
        return directory, run_command(*command, status=1, env=inherited_variables)


@pytest.fixture
def mixed_trials(cli, mixed_sweep, monkeypatch):
    """Enter the directory of `mixed_sweep`, and return its trials."""
    monkeypatch.chdir(mixed_sweep[0])
    return cli("results", "my suites/s.yaml", "--json", "--store", "a store/x").json


@pytest.mark.xdist_group("mixed")
class TestMixedSweep:
    def test_output_and_report_show_failure_causes(self, mixed_sweep):
        directory, output = mixed_sweep
        for text in (output, (directory / "my reports/s/README.md").read_text()):
            assert "'contrast' became NaN in epoch 1" in text and "ValueError: told to fail" in text

    def test_healthy_trials_finish_after_failures(self, mixed_trials):
        assert [trial["state"] for trial in mixed_trials] == ["failed"] * 2 + ["done"] * 3

    def test_trial_that_raises_is_not_retried(self, mixed_trials):
        assert read_started_epochs(Path(mixed_trials[1]["log"]).parent) == [1]

    def test_workers_are_reused(self, mixed_trials):
        logs = "".join(Path(trial["log"]).read_text() for trial in mixed_trials)
        assert len(set(re.findall(r"process (\d+)", logs))) <= psutil.cpu_count()

    def test_only_healthy_trials_have_tensorboard_runs(self, mixed_sweep):
        assert len(list((mixed_sweep[0] / "a store/x/tensorboard").iterdir())) == 3

    def test_metrics_equal_those_of_debug_run(self, cli, mixed_trials):
        expected = run_uninterrupted(cli, "my suites/s.yaml", "--set", "variants={strong: {}}")
        assert suites.index_test_metrics(mixed_trials[3:4]) == expected


def test_ray_uses_only_loopback_and_does_not_write_to_home(tmp_path):
    path = suites.write_tiny_suite(
        settings={"model.pause": 0.5, "train.epochs": 4}, resources={"workers": 2}
    )
    home, addresses, guard_states = tmp_path / "home", set(), set()
    home.mkdir()
    with Command("run", path, env={"HOME": str(home)}) as command:
        while command.process.poll() is None:
            time.sleep(0.3)
            for process in command.list_processes():
                with suppress(psutil.Error):
                    addresses |= {
                        endpoint.ip
                        for connection in process.net_connections()
                        for endpoint in (connection.laddr, connection.raddr)
                        if endpoint
                    }
                    if process.name() in ("gcs_server", "raylet"):
                        variables = process.environ()
                        guard = Path(variables["HOME"], "ray_bootstrap_config.yaml")
                        guard_states.add(
                            (
                                guard.exists(),
                                variables["RAY_USAGE_STATS_ENABLED"],
                                variables["RAY_AUTH_MODE"],
                            )
                        )
        command.finish()
    parsed_addresses = [
        ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses
    ]
    assert parsed_addresses and all(address.is_loopback for address in parsed_addresses), (
        parsed_addresses
    )
    assert guard_states == {(True, "0", "token")}
    assert not [entry for entry in home.iterdir() if "ray" in entry.name]


def test_killed_driver_leaves_no_processes_and_sweep_resumes(cli, fork_server_variables):
    plugin = Path(shutil.copy(suites.TINY, "edited.py")).absolute()
    settings = EVERY_STEP | {"model.pause": 0.4, "train.epochs": 8, "model.dropout": 0.1}
    path = suites.write_tiny_suite(
        plugins=str(plugin), seeds=[0, 1, 2, 3], settings=settings, resources=SERIAL_RESOURCES
    )
    source = plugin.read_text()
    with Command("run", path) as command:
        command.wait_until(Path("runs/store.json").exists)
        plugin.write_text("raise SystemExit('an edit reached the sweep')")
        (second,) = command.wait_until(
            lambda: (
                "done" in list_states()
                and "partial" in list_states()
                and list_checkpoint_directories()
            )
        )
        command.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not command.list_processes(), 60)
    plugin.write_text(source)
    (first,) = (record for record in Store("runs").list_records() if record.state == "done")
    assert sorted(list_states()) == ["done", "partial"]
    (second / ".half.draft").mkdir()
    (second / ".half.draft" / CHECKPOINT_FILE).write_bytes(b"half")

    run_command("run", path, env=fork_server_variables)
    assert Store("runs").reload_record(first) == first and not (second / ".half.draft").exists()
    assert (
        "Resuming" in (second / "log.txt").read_text() and read_started_epochs(second).count(1) <= 2
    )
    reference = suites.write_tiny_suite(
        "reference.yaml", seeds=[0, 1, 2, 3], settings=settings | {"model.pause": 0}
    )
    assert suites.index_test_metrics(cli("results", "--json").json) == run_uninterrupted(
        cli, reference
    )


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, []),
        (signal.SIGTERM, ["--set", "resources.workers=2", "--set", "train.zero_stage=2"]),
        (signal.SIGINT, ["--debug"]),
    ],
)
def test_signal_saves_a_checkpoint_and_stops_the_sweep(cli, number, options):
    path = suites.write_tiny_suite(settings={"model.pause": 0.3, "train.epochs": 500})
    with Command("run", path, *options) as command:
        command.wait_until(lambda: list(Path("runs").glob(f"trials/*/{CURVE_FILE}")))
        assert not list_checkpoint_directories()
        command.process.send_signal(number)
        assert "The same command resumes" in command.finish(130)
        wait_until(lambda: not command.list_processes(), 30)
    assert [(trial["state"], trial["running"]) for trial in cli("results", "--json").json] == [
        ("partial", False)
    ]
    assert len(list_checkpoint_directories()) == 1


@pytest.mark.parametrize(
    "options", [["--set", "resources.workers=2", "--set", "train.zero_stage=2"], ["--debug"]]
)
def test_repeated_sigterm_to_every_process_saves_a_checkpoint(options):
    path = suites.write_tiny_suite(settings={"model.pause": 0.3, "train.epochs": 500})
    with Command("run", path, *options) as command:
        command.wait_until(lambda: list(Path("runs").glob(f"trials/*/{CURVE_FILE}")))
        assert not list_checkpoint_directories()
        terminate_all_processes(command)
        assert "The same command resumes" in command.finish(130)
        wait_until(lambda: not command.list_processes(), 30)
    assert list_states() == ["partial"] and len(list_checkpoint_directories()) == 1


@pytest.mark.usefixtures("fork_server")
def test_lost_worker_is_retried_from_checkpoint_up_to_limit(cli):
    settings = EVERY_STEP | {"model.pause": 0.4, "train.epochs": 6}
    path = suites.write_tiny_suite(
        settings=settings, variants={"killed": {}, "crashes": {"model.fault": "crash"}}
    )
    with Command("run", path) as command:
        (directory,) = command.wait_until(list_checkpoint_directories)
        log = directory / "log.txt"
        worker = command.wait_until(
            lambda: log.exists() and re.search(r"process (\d+)", log.read_text())
        )
        psutil.Process(int(worker[1])).kill()
        command.finish(1)
    killed, crashes = cli("results", path, "--json").json
    assert "Resuming" in log.read_text()
    assert "exited with status 1 (twice at the start of epoch 1)" in crashes["error"]
    assert read_started_epochs(Path(crashes["log"]).parent) == [1, 1]
    reference = suites.write_tiny_suite(
        settings=settings | {"model.pause": 0}, variants={"killed": {}}
    )
    assert suites.index_test_metrics([killed]) == run_uninterrupted(cli, reference)


@pytest.mark.usefixtures("fork_server")
def test_ranks_release_cpus_for_retry_after_job_actor_is_killed(cli):
    resources = {"workers": 2}  # uses all CPU cores
    path = suites.write_tiny_suite(
        settings=EVERY_STEP | {"train.epochs": 4, "model.pause": 0.5}, resources=resources
    )
    with Command("run", path) as sweep:
        (directory,) = sweep.wait_until(list_checkpoint_directories)
        (job_actor,) = (
            p for p in sweep.list_processes() if " ".join(p.cmdline()).startswith("ray::JobActor")
        )
        job_actor.kill()
        sweep.finish()
    log = (directory / "log.txt").read_text()
    assert "Resuming" in log and "Its worker or node was lost" in log
    assert [trial["state"] for trial in cli("results", "--json").json] == ["done"]


@pytest.mark.usefixtures("fork_server")
def test_two_sweeps_on_one_store_train_each_trial_once():
    path = suites.write_tiny_suite(
        seeds=[0, 1, 2], settings={"model.pause": 1.5}, resources=SERIAL_RESOURCES
    )
    with Command("run", path) as first, Command("run", path) as second:
        first.finish(), second.finish()
    assert list_states() == ["done"] * 3
    assert [read_started_epochs(directory) for directory in Path("runs/trials").iterdir()] == [
        [1, 2]
    ] * 3


@pytest.mark.usefixtures("fork_server")
def test_run_rejects_gpu_request_above_capacity():
    output = run_command("run", suites.write_tiny_suite(resources={"gpus": 4}), status=2)
    assert "with 4 GPU(s)" in output and "has 0 GPU(s)" in output


def test_run_rejects_batch_size_not_divisible_by_worker_count(cli):
    path = suites.write_tiny_suite(resources={"workers": 4}, settings={"train.batch_size": 10})
    assert "is 10, which is not divisible by the 4 ranks" in cli("run", path, status=2).err


def test_every_ray_start_site_uses_guarded_environment():
    start_pattern = re.compile(
        r"ray\.init\(|ray\.scripts|cluster_utils|[\"']ray[\"'], [\"']start|^\s*(srun .*)?ray start",
        re.MULTILINE,
    )
    directories = ("harness", "models", "tests", "benchmarks", "scripts", "cluster")
    files = [
        p
        for name in directories
        for p in (suites.REPOSITORY / name).rglob("*")
        if p.suffix in (".py", ".sh", ".sbatch")
    ]
    matching_sources = {
        path.name: path.read_text()
        for path in files
        if path != Path(__file__) and start_pattern.search(path.read_text())
    }
    assert matching_sources.keys() == {"cluster.py", "start.py", "worker_node.py"}
    assert all("prepare_node_variables(scratch" in text for text in matching_sources.values())
