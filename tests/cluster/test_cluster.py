"""Tests on a real multi-node Ray cluster on loopback."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from harness.store.journal import Journal, SearchTrial
from harness.store.store import CHECKPOINT_FILE, CURVE_FILE
from support import layouts, suites
from support.cluster import Cluster, make_fake_gpu_variables
from support.processes import find_free_port, terminate_all_processes, wait_until

pytestmark = pytest.mark.slow
_TRIAL_PROCESS_PATTERN = r"^ray::(JobActor|_WorkerHost)|worker\.(child|fork_server)"


def test_two_rank_trial_resumes_after_node_loss(cli, tmp_path):
    """Unlike the other tests, this one spawns every process, as a user's cluster does."""
    settings = {
        "train.epochs": 8,
        "train.zero_stage": 2,
        "train.checkpoint_minutes": 0,
        "model.pause": 0.7,
        "augment.drop_regions": 0.2,
    }
    path = suites.write_tiny_suite(settings=settings, resources={"workers": 2})
    cache_variables = {"HARNESS_CACHE": str(tmp_path / "second cache")}
    with Cluster() as cluster:
        cluster.start_head()
        second = cluster.add_node("second", env=cache_variables)
        with cluster.run(path) as sweep:
            (checkpoint,) = sweep.wait_until(
                lambda: list(Path("runs").glob(f"trials/*/{CHECKPOINT_FILE}"))
            )
            assert second.list_workers()
            second.kill()
            cluster.add_node("third", env=cache_variables)
            sweep.finish()
    assert "Resuming" in (checkpoint.parent / "log.txt").read_text()
    assert len(list(tmp_path.glob("second cache/captions/*/"))) == 3  # one entry per split

    (resumed,) = cli("results", "--json").json
    cli("run", path, "--debug", "--store", "unbroken", "--set", "model.pause=0")
    (uninterrupted,) = cli("results", "--json", "--store", "unbroken").json
    assert (resumed["environment"]["ranks"], uninterrupted["environment"]["ranks"]) == ("2", "1")
    assert (resumed["metrics"], resumed["epoch"]) == (
        uninterrupted["metrics"],
        uninterrupted["epoch"],
    )


@pytest.mark.usefixtures("fork_server")
def test_early_stopped_multi_rank_trials_release_resources(cli):
    """The cluster fits one trial, so the finalist runs only if stopped trials free their CPUs."""
    search = {
        "space": {"train.lr": [0.02, 1e-7, 1e-8]},
        "trials": 3,
        "algorithm": "random",
        "scheduler": "asha",
        "finalists": 1,
    }
    keys = {"resources": {"workers": 2}, "settings": {"train.epochs": 9, "model.pause": 0.3}}
    path = suites.write_tiny_suite(search=search, **keys)
    planned_search = suites.plan_suite(path).searches[0]

    # Simulate an interrupted search: one high-scoring trial is complete and two are pending.
    completed_trial = SearchTrial(point={"train.lr": 0.02}, state="complete", scores=[90] * 9)
    Journal(
        search_trials=[
            completed_trial,
            SearchTrial(point={"train.lr": 1e-7}),
            SearchTrial(point={"train.lr": 1e-8}),
        ]
    ).write(planned_search.directory)
    with Cluster() as cluster:
        head = cluster.start_head(cpus=2)
        with cluster.run(path) as sweep:
            sweep.finish()
        head.wait_until(
            lambda: (
                not any(
                    re.search(_TRIAL_PROCESS_PATTERN, " ".join(p.cmdline()))
                    for p in head.list_processes()
                )
            )
        )
        with cluster.run(
            suites.write_tiny_suite(
                "failing.yaml", resources={"workers": 2}, settings={"model.fault": "raise"}
            )
        ) as sweep:
            assert "ValueError: told to fail" in sweep.finish(1)
    plan = suites.plan_suite(path)
    assert [search_trial.state for search_trial in plan.searches[0].journal.search_trials] == [
        "complete",
        "stopped",
        "stopped",
    ]
    assert [trial.record.state for trial in plan.trials] == ["done"]


@pytest.mark.usefixtures("fork_server")
def test_run_reports_node_without_access_to_data_or_store(cli, tmp_path):
    unshare_prefix = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        tmp_path / "local",
    ]
    layouts.write_precomputed_layout("local/d"), layouts.write_precomputed_layout("shared/d")
    if subprocess.run([*unshare_prefix, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace, to hide a directory from one node")
    with Cluster() as cluster:
        cluster.start_head()
        cluster.add_node("blind", prefix=unshare_prefix)
        for data, store, hidden_path in (
            ("local/d", "shared/runs", "local/d"),
            ("shared/d", "local/runs", "local/runs"),
        ):
            path = suites.write_suite(
                plugins=str(suites.TINY),
                model="tiny",
                datasets=[{"name": "f30k-precomp", "root": data}],
            )
            with cluster.run(path, "--store", store) as sweep:
                output = sweep.finish(2)
            assert (
                "node blind" in output
                and "node first" not in output
                and str(tmp_path / hidden_path) in output
            )
            assert "autoscaler" not in output
            assert cli("results", "--json", "--store", store).json == []


@pytest.mark.usefixtures("fork_server")
def test_node_outlives_sigterm_to_every_process_until_checkpoint_is_saved():
    path = suites.write_tiny_suite(settings={"model.pause": 0.3, "train.epochs": 500})
    with Cluster() as cluster:
        head = cluster.start_head()
        with cluster.run(path) as sweep:
            (curve,) = sweep.wait_until(lambda: list(Path("runs").glob(f"trials/*/{CURVE_FILE}")))
            assert not any(
                "ray.util.client" in " ".join(p.cmdline()) for p in head.list_processes()
            )
            terminate_all_processes(head, sweep)
            sweep.finish(130)
        head.finish()
        wait_until(lambda: not head.list_processes(), 30)
    assert curve.with_name(CHECKPOINT_FILE).exists()


def test_run_rejects_unreachable_address(cli):
    assert (
        "No Ray cluster answers"
        in cli(
            "run", suites.write_tiny_suite(), "--address", f"127.0.0.1:{find_free_port()}", status=2
        ).err
    )


@pytest.mark.usefixtures("fork_server")
def test_fractional_gpu_trials_share_one_gpu(cli):
    path = suites.write_tiny_suite(
        seeds=[0, 1], resources={"gpus": 0.5}, settings={"train.epochs": 999, "model.pause": 1}
    )
    with Cluster() as cluster:
        cluster.start_head(cpus=2, gpus=1, env=make_fake_gpu_variables(1))
        with cluster.run(path) as sweep:
            sweep.wait_until(lambda: len(list(Path("runs").glob("trials/*/record.json"))) == 2)
            assert [trial["running"] for trial in cli("results", "--json").json] == [True, True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose PyTorch has no GPU")
@pytest.mark.usefixtures("fork_server")
def test_run_rejects_unusable_gpu_without_cpu_fallback(cli):
    with Cluster() as cluster:
        cluster.start_head(gpus=1)
        with cluster.run(suites.write_tiny_suite()) as sweep:
            output = sweep.finish(2)
    assert (
        "node first" in output and "PyTorch finds none" in output and "resources.gpus=0" in output
    )
    assert cli("results", "--json").json == []


@pytest.mark.usefixtures("fork_server")
def test_sweep_excludes_unhealthy_gpus_and_uses_remaining_gpu(cli, tmp_path_factory):
    path = suites.write_tiny_suite(seeds=list(range(8)), settings={"model.pause": 1})
    variables = make_fake_gpu_variables(3, UNAVAILABLE_GPU="0", FAULTY_GPU="1")
    # Otherwise the healthy GPU may finish the sweep before another GPU's worker has started.
    variables["SELECTED_GPUS_DIRECTORY"] = str(tmp_path_factory.mktemp("gpus"))
    with Cluster() as cluster:
        cluster.start_head(cpus=3, gpus=3, env=variables)
        with cluster.run(path) as sweep:
            output = sweep.finish()
    assert "Training on node first" in output and "3 x Fake GPU" in output
    summary = output.partition("This sweep left out:")[2]
    assert re.search("GPU 0 of node first.*ECC", summary), output
    assert re.search("GPU 1 of node first.*illegal memory access", summary), output
    logs = [Path(trial["log"]).read_text() for trial in cli("results", "--json").json]
    assert sorted(log.count("starts epoch 1") for log in logs) == [1] * 6 + [2, 2]


@pytest.mark.usefixtures("fork_server")
def test_sweep_stops_and_reports_when_all_gpus_are_unhealthy(cli):
    with Cluster() as cluster:
        cluster.start_head(gpus=1, env=make_fake_gpu_variables(1, UNAVAILABLE_GPU="0"))
        with cluster.run(suites.write_tiny_suite(seeds=[0, 1, 2])) as sweep:
            output = sweep.finish(2)
    assert re.search(r"Too few devices.*\n  GPU 0 of node first.*ECC", output)
    assert "autoscaler" not in output
    assert "failed" not in {trial["state"] for trial in cli("results", "--json").json}


@pytest.mark.usefixtures("fork_server")
def test_joining_nodes_are_checked_then_used_or_excluded(cli, tmp_path):
    path = suites.write_tiny_suite(
        seeds=[0, 1, 2], settings={"train.epochs": 999, "model.pause": 1}
    )
    (tmp_path / "a file").touch()
    with Cluster() as cluster:
        cluster.start_head()
        with cluster.run(path) as sweep:

            def count_running_trials():
                return sum(trial["running"] for trial in cli("results", "--json").json)

            sweep.wait_until(
                lambda: "Training on node first" in sweep.output and count_running_trials() == 1
            )
            unhealthy_node = cluster.add_node(
                "bad", env={"HARNESS_CACHE": str(tmp_path / "a file" / "cache")}
            )
            sweep.wait_until(lambda: re.search("Leaving out node bad.*HARNESS_CACHE", sweep.output))
            healthy_node = cluster.add_node("good")
            sweep.wait_until(
                lambda: "Training on node good" in sweep.output and count_running_trials() == 2
            )
            sweep.wait_until(healthy_node.list_workers)
            assert not unhealthy_node.list_workers()
            assert "failed" not in sweep.output and count_running_trials() == 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.usefixtures("fork_server")
def test_run_waits_for_autoscaler_to_add_gpu_worker(cli, version):
    with Cluster() as cluster:
        cluster.start_autoscaling_head({"CPU": 1, "GPU": 1}, make_fake_gpu_variables(1), version)
        with cluster.run(suites.write_tiny_suite()) as sweep:
            output = sweep.finish()
    assert "autoscaler to provide 1 GPU" in output and "1 x Fake GPU" in output
    assert [trial["state"] for trial in cli("results", "--json").json] == ["done"]
