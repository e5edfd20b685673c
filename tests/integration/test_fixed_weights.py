"""Tests of seed-independent rows and of rows that reference stored results."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.store.store import Store
from support import suites
from support.models import build_job, run_trials
from support.results import fill_store, make_query_results, save_finished_result, write_people_suite
from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")
UNTRAINED = {"train.epochs": 0}
ZERO_SHOT = {"model": "clip-zero-shot"}
NOTE = "holds for these weights and not for their method"


def count_trials(plan):
    return Counter(trial.record.variant for trial in plan.trials)


def read_column(name, column, directory="reports/suite"):
    return [row[column] for row in read_report_table(name, directory)]


def test_only_fixed_weights_are_planned_with_one_seed():
    fixed = {
        "zero-shot": ZERO_SHOT,
        "clip": {"model": "clip", **UNTRAINED},
        "irra": {"model": "irra", **UNTRAINED},
        "global features": {"model.tsitc": False, **UNTRAINED},
    }
    seeded = {
        "trained": {"model": "clip", "train.batch_size": 8},
        "random towers": {**ZERO_SHOT, "model.pretrained": False},
        "random head": UNTRAINED,
        "random text encoder": {"model.tsitc": False, "model.text_encoder": "bilstm", **UNTRAINED},
    }
    plan = suites.plan_suite(write_people_suite(variants=fixed | seeded))
    assert count_trials(plan) == dict.fromkeys(fixed, 1) | dict.fromkeys(seeded, 3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("clip-zero-shot", {}),
        ("clip", {}),
        ("irra", {}),
        ("deaan", {"model.tsitc": False}),
        ("deaan", {"model.test_score": "global"}),
        ("deaan", {}),
    ],
    ids=str,
)
def test_model_declares_fixed_weights_only_if_scores_use_only_pretrained_parameters(name, settings):
    variants = {"it": {"model": name, "model.dair": False} if name == "deaan" else {"model": name}}
    path = suites.write_small_suite(variants=variants | {"other": {}}, settings=settings)
    job = suites.plan_suite(path).trials[0].job
    built = build_job(job)
    scorer = built.scoring.make_scorer(built.data.splits["test"])
    before = scorer(np.arange(8), np.arange(4))
    for key, parameter in built.model.named_parameters():
        if not built.model.is_pretrained(key):
            torch.nn.init.normal_(parameter)
    is_unchanged = np.array_equal(before, scorer(np.arange(8), np.arange(4)))
    pretrained = job.load_settings().model_copy(update={"pretrained": True})
    assert pretrained.has_fixed_weights() == is_unchanged


def test_subclass_that_overrides_build_keeps_all_seeds():
    Path("headed.py").write_text(
        "from harness_models.baselines.zero_shot_settings import ZeroShotSettings\n"
        "class HeadedSettings(ZeroShotSettings):\n"
        "    name = 'headed'\n"
        "    def build(self, data):\n"
        "        return super().build(data)\n"
    )
    plan = suites.plan_suite(write_people_suite(model="headed", plugins=["headed.py"]))
    assert count_trials(plan) == {"headed": 3}


def test_stored_trial_is_evaluated_once_unless_model_differs():
    (trained,) = run_trials(suites.write_tiny_suite())
    settings = {"train.init_from": trained.trial, **UNTRAINED}
    variants = {"same": {}, "other": {"model.dropout": 0.5}}
    plan = suites.plan_suite(
        suites.write_tiny_suite(settings=settings, variants=variants, seeds=[0, 1])
    )
    assert count_trials(plan) == {"same": 1, "other": 2}


def test_fixed_weights_get_an_interval_over_the_test_set_and_a_qualified_verdict(cli):
    sizes = {"base": 96, "close": 112, "far": 128}
    variants = {name: {"model.image_size": [size, 32]} for name, size in sizes.items()}
    path = write_people_suite(variants=variants, **ZERO_SHOT)
    fill_store(
        suites.plan_suite(path), lambda record: {"base": 40, "close": 41, "far": 70}[record.variant]
    )
    output = " ".join(cli("report", path).out.split())
    assert NOTE in output and "cover only the choice of test identities" in output
    assert "one seed" not in output and "Seeds to settle it" not in output
    assert read_column("ablation", "t2i R@1") == ["40.00", "41.00", "70.00"]
    assert read_column("ablation", "Verdict") == [
        "baseline",
        "within noise (these weights)",
        "better (these weights)",
    ]
    assert "for these weights only" in Path("reports/suite/ablation.tex").read_text()

    assert NOTE in " ".join(cli("report").out.split())
    assert read_column("board", "Group", "reports/leaderboard") == ["1", "2", "2"]
    assert NOTE in " ".join(cli("compare", "base", "far").out.split())
    (result,) = cli("compare", "base", "far", "--json").json["results"]
    assert (result["verdict"], result["fixed_weights"]) == ("better", {"a": True, "b": True})


@pytest.mark.parametrize(
    ("base", "count"), [(ZERO_SHOT, 1), (UNTRAINED, 3)], ids=["declared", "observed"]
)
def test_adaptive_seeds_are_added_only_to_trained_row(cli, base, count):
    variants = {"base": base, "trained": {}}
    path = write_people_suite(variants=variants, seeds={"min": 3, "max": 5}, reports=["comparison"])
    while (plan := suites.plan_suite(path)).get_pending_trials():
        fill_store(plan, lambda record: 40 + record.seed % 3 * (record.variant == "trained"))
    assert count_trials(plan) == {"base": count, "trained": 5}
    cli("report", path)
    assert read_column("comparison", "Verdict") == ["baseline", "within noise (these weights)"]


def test_fixed_weight_results_stored_per_seed_count_once(cli, monkeypatch):
    path = write_people_suite(**ZERO_SHOT, seeds=[3, 4])
    with monkeypatch.context() as patch:
        patch.setattr("harness.planning.trials.has_fixed_weights", lambda *_: False)
        fill_store(suites.plan_suite(path), lambda record: 40)
    assert len(Store("runs").list_ids()) == 2
    (trial,) = cli("plan", path, "--json").json
    assert (trial["seed"], trial["state"]) == (3, "done")
    cli("report")
    (row,) = read_report_table("board", "reports/leaderboard")
    assert (row["Rank"], row["t2i R@1"], row["Notes"]) == ("1", "40.00", "fixed weights")


def test_untrained_model_counts_as_fixed_only_if_seeds_agree(cli):
    path = write_people_suite(
        variants={"agrees": {}, "varies": {"model.kappa": 0.2}},
        settings=suites.SMALL_SPLIT_SIZES | UNTRAINED,
    )
    fill_store(
        suites.plan_suite(path), lambda record: 40 + record.seed * (record.variant == "varies")
    )
    cli("report", path)
    assert read_column("ablation", "t2i R@1") == ["40.00", "41.00 ± 1.00"]
    assert read_column("ablation", "Notes") == ["fixed weights", ""]


def import_scores(cli, name, seed, scores, status=0):
    np.save("scores.npy", scores)
    options = ["--name", name, "--seed", seed, "--set", "data.test=100"]
    return cli("score", "toy-regions", "--scores", "scores.npy", *options, status=status)


def make_scores(seed, signal):
    scores = np.random.default_rng(seed).standard_normal((500, 100), np.float32)
    scores[np.arange(500), np.arange(500) // 5] += signal
    return 0.3 + 0.03 * scores


def test_float16_copy_of_imported_scores_is_not_a_second_seed(cli, monkeypatch):
    scores = make_scores(0, 2)
    import_scores(cli, "ours", 0, scores)
    assert "a repeat" in import_scores(cli, "ours", 1, scores.astype(np.float16), status=2).err

    with monkeypatch.context() as patch:  # as an earlier release stored it
        patch.setattr("harness.planning.imported_scores._reject_duplicate_run", lambda *_: None)
        import_scores(cli, "ours", 1, scores.astype(np.float16))
    for seed in range(3):
        import_scores(cli, "theirs", seed, make_scores(1 + seed, 1))
    variants = {name: {"imported": name} for name in ("theirs", "ours")}
    cli(
        "report",
        suites.write_suite(datasets="toy-regions", variants=variants, settings={"data.test": 100}),
    )
    assert read_column("comparison", "Seeds") == ["3", "1"]
    assert read_column("comparison", "Verdict") == ["baseline", "better (these weights)"]
    cli("report")
    assert read_column("board", "Notes", "reports/leaderboard") == ["fixed weights", ""]
    assert "better (these weights)" in cli("compare", "theirs", "ours").out


@pytest.mark.parametrize(
    ("settings", "changes", "expected"),
    [
        ({"model.kappa": 0.2, "train.lr": 0.5}, {}, ["model.kappa: 0.4 and 0.2", "train.lr: "]),
        ({"data.noise": 0.5}, {}, ["data.noise: 0 and 0.5"]),
        ({}, {"code": "edited"}, ["code version: "]),
    ],
)
def test_pinned_trials_with_different_configurations_are_rejected(cli, settings, changes, expected):
    plan = suites.plan_suite(
        write_people_suite(variants={"a": {"seeds": 0}, "b": {"seeds": 1, **settings}})
    )
    plan.store.create()
    first, second = (trial.record for trial in plan.trials)
    save_finished_result(plan.store, first, make_query_results(40))
    save_finished_result(plan.store, second, make_query_results(50), **changes)
    path = write_people_suite(
        variants={"mixed": {"trials": [first.trial, second.trial]}, "new": {}}
    )
    message = cli("report", path, status=2).err
    assert "different configurations" in message and "suite.yaml, line" in message
    assert all(text in message for text in expected) and "model.sigma" not in message
