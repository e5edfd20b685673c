"""Tests of hyperparameter searches."""

from pathlib import Path

import pytest

from harness.sweep.ray.tuning import create_asha_scheduler
from support import suites
from support.processes import Command, run_command

SPACE = {"train.lr": {"low": 1e-5, "high": 0.05, "log": True}, "model.width": [8, 32]}


def write_search_suite(settings=None, **search):
    return suites.write_tiny_suite(
        seeds=[0, 1], settings=settings, search={"space": SPACE, "finalists": 2} | search
    )


def load_journal(path, store="runs"):
    return suites.plan_suite(path, store=store).searches[0].journal


@pytest.mark.slow
def test_finalists_are_selected_on_validation_and_rerun_on_all_seeds(cli):
    path = write_search_suite(trials=9, algorithm="random")
    output = cli("run", path, "--debug").out
    search_trials = load_journal(path).search_trials
    best = sorted(search_trials, key=lambda search_trial: -search_trial.score)[:2]
    trials = cli("results", path, "--json").json
    assert [(t["swept"], t["seed"]) for t in trials] == [
        (p.point, seed) for p in best for seed in (0, 1)
    ]
    assert trials[0]["metrics"]["val"]["t2i"]["R@1"] == best[0].score
    assert len(cli("results", "--json").json) == 4 and "Which settings matter" in output
    assert {path.name for path in Path("runs/probes").glob("*/*")} == {
        "claim",
        "curve.json",
        "log.txt",
        "record.json",
    }
    assert not any('"test": {' in path.read_text() for path in Path("runs/probes").glob("*/*.json"))

    cli("run", path, "--debug", "--set", "search.trials=11")
    assert (
        load_journal(path).search_trials[:9] == search_trials
        and len(load_journal(path).search_trials) == 11
    )


@pytest.mark.slow
def test_time_budget_ends_search(cli):
    path = write_search_suite({"model.pause": 0.1}, minutes=0.02)
    cli("run", path, "--debug")
    assert load_journal(path).seconds >= 1.2 and {
        search_trial.state for search_trial in load_journal(path).search_trials
    } == {"complete"}


def test_search_requires_validation_split(cli):
    assert (
        "data.val_identities"
        in cli("run", write_search_suite({"data.val": 0}, trials=2), status=2).err
    )


def test_asha_restores_scores_from_before_interruption():
    from types import SimpleNamespace

    from harness.store.journal import SearchTrial

    def get_decision(previous_trials):
        scheduler, trial = (
            create_asha_scheduler(9, previous_trials),
            SimpleNamespace(config={"assignment_key": "new"}),
        )
        scheduler.on_trial_add(None, trial)
        return scheduler.on_trial_result(None, trial, {"epochs": 1, "score": 5})

    assert get_decision([]) == "CONTINUE"
    assert get_decision([SearchTrial(point={}, state="complete", scores=[50] * 9)]) == "STOP"


@pytest.mark.slow
@pytest.mark.usefixtures("fork_server")
def test_interrupted_search_resumes_and_excludes_stopped_trials_from_results(cli):
    path = write_search_suite({"train.epochs": 9, "model.pause": 0.1}, trials=12, scheduler="asha")

    def list_finished_trials():
        return [
            search_trial
            for search_trial in load_journal(path).search_trials
            if search_trial.state != "running"
        ]

    with Command("run", path) as command:
        command.wait_until(lambda: len(list_finished_trials()) >= 3)
    before = list_finished_trials()
    assert len(before) < 12 and cli("results", "--json").json == []
    output = run_command("run", path)
    after = list_finished_trials()
    stopped = [search_trial for search_trial in after if search_trial.state == "stopped"]
    assert output.count(": stopped early.") == sum(
        search_trial not in before for search_trial in stopped
    )
    assert f"{len(stopped)} stopped early" in output and all(len(p.scores) < 9 for p in stopped)
    assert len(after) == 12 and all(search_trial in after for search_trial in before)
    assert any(
        search_trial.state == "stopped" and len(search_trial.scores) < 9 for search_trial in after
    )
    results = cli("results", "--json").json
    assert len(results) == 4 and all(
        len(suites.plan_suite(path).store.load_curve(t.record)) == 9
        for t in suites.plan_suite(path).trials
    )
