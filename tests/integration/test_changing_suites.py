"""Tests that report tables stay correct when suites, labels and data change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from harness.data.adapters.pedes import CuhkPedes
from harness.data.prepare import PreparedDataset
from harness.store.store import WEIGHTS_FILE
from support import layouts, suites
from support.results import fill_store, make_query_results, save_finished_result
from support.workspace import read_report_table, write_pairs_table

BOARD = ("board", "reports/leaderboard")


def test_presentation_follows_suite_and_table_uses_one_metric(workspace):
    workspace.use_pixel_input()
    keys = {"datasets": [write_pairs_table("d")], "seeds": [0, 1]}
    workspace.run(workspace.write_suite(**keys))
    variants = {"a": {}, "b": {"model.width": 9}}
    path = workspace.write_suite(**keys, variants=variants, settings={"data.person_search": True})
    assert workspace.run(path).err.count(": done.") == 2
    workspace.run(path, "--store", "fresh", "--reports", "fresh")
    assert (
        read_report_table("ablation") == read_report_table("ablation", "fresh/suite")
        and "Δ t2i R@1" in read_report_table("ablation")[0]
    )

    output = workspace("report").out
    before = read_report_table(*BOARD)
    np.save("s.npy", np.zeros((24, 8)))
    workspace("score", "table", "--root", "d/pairs.csv", "--scores", "s.npy", "--name", "A first")
    assert (
        workspace("report").out.splitlines()[0] == output.splitlines()[0] and "by t2i R@1" in output
    )
    *measured, imported = read_report_table(*BOARD)
    assert measured == [row | {"Notes": ""} for row in before]
    assert (imported["Method"], imported["Notes"]) == ("A first", "fixed weights")


def test_columns_keep_results_or_stay_empty_when_data_is_missing(workspace):
    workspace.use_pixel_input()
    datasets = [
        write_pairs_table(name, seed) | {"label": name}
        for seed, name in enumerate(("shop", "street"))
    ]
    workspace.run(workspace.write_suite(datasets=datasets))
    before = read_report_table("comparison")
    assert before[0]["shop: rSum"] != before[0]["street: rSum"]
    for name in ("shop", "street"):
        shutil.rmtree(name)
    for suite_file in ("suite.yaml", "moved/suite.yaml"):
        workspace("report", workspace.write_suite(suite_file, datasets=datasets))
        assert read_report_table("comparison") == before

    changed_datasets = [datasets[0], {"name": "table", "root": "mall/pairs.csv", "label": "mall"}]
    assert (
        "mall was not found, and it is unclear"
        in workspace("report", workspace.write_suite(datasets=changed_datasets)).out
    )
    (row,) = read_report_table("comparison")
    assert (row["shop: rSum"], row["mall: rSum"]) == (before[0]["shop: rSum"], "")


def test_variants_differing_in_conditionally_active_setting_get_separate_searches():
    variants = {"a": {"model.kappa": 0.1}, "b": {"model.kappa": 0.8}}
    search = {"space": {"model.tsitc": [False, True]}, "trials": 2}
    first, second = suites.plan_suite(
        suites.write_small_suite(variants=variants, search=search)
    ).searches
    assert first.directory != second.directory


def test_failed_search_trials_are_retried_by_next_run(workspace, monkeypatch):
    workspace.insert("imports", "import os")
    workspace.insert("losses", "assert not os.environ.get('BROKEN')")
    path = workspace.write_suite(
        search={"space": {"train.lr": [0.01, 0.02]}, "trials": 2, "finalists": 1}
    )
    monkeypatch.setenv("BROKEN", "yes")
    assert "tries them again" in workspace.run(path, status=1).err
    monkeypatch.delenv("BROKEN")
    workspace.run(path)
    assert [
        search_trial.state
        for search_trial in suites.plan_suite(path).searches[0].journal.search_trials
    ] == ["complete"] * 2
    assert workspace.get_states(path) == ["done"]


def test_subclass_default_overrides_parent_recipe(workspace):
    workspace.plugin.write_text(
        "from harness_models.cdgcn.settings import CdgcnSettings\n"
        "class Heavy(CdgcnSettings):\n    name = 'heavy'\n    alpha: float = 0.5\n"
    )
    variants = {
        "heavy": {},
        "plain": {"model": "cdgcn"},
        "set": {"model": "cdgcn", "model.alpha": 0.5},
    }
    heavy, default, overridden = workspace.plan(
        workspace.write_suite(model="heavy", variants=variants)
    )
    assert (
        heavy["config"]["model.alpha"] == 0.5
        and heavy["trial"] == overridden["trial"] != default["trial"]
    )
    assert "model.alpha: 0.5" in workspace("show", "heavy", "--plugin", workspace.plugin).out


@pytest.mark.parametrize(
    ("key", "nearest"),
    [("model.widht", "model.width"), ("train.learning_rate", "train."), ("data.sed", "data.seed")],
)
def test_recipe_with_unknown_key_is_rejected(workspace, key, nearest):
    workspace.edit('"train.lr"', f'"{key}"')
    output = workspace("plan", workspace.write_suite(), status=2).err
    assert (
        f"the recipe of mine: unknown setting {key}" in output
        and nearest in output.partition(key)[2]
    )


def test_recipe_applies_data_settings(workspace):
    workspace.edit('"train.lr": 0.01', '"data.seed": 3')
    assert workspace.plan(workspace.write_suite())[0]["config"]["data.seed"] == 3
    assert (
        workspace.plan(workspace.write_suite(), "--set", "data.seed=4")[0]["config"]["data.seed"]
        == 4
    )


def test_tokenizer_keeps_original_ids_unless_vocabulary_is_compact(workspace):
    def get_start_token():
        workspace.unload_modules()
        job = suites.plan_suite(workspace.write_suite()).trials[0].job
        return PreparedDataset(job.data, job.load_settings().needs()).get_info().vocabulary.start

    workspace.edit("context_length=40", "tokenizer='clip'")
    assert get_start_token() == 49406
    workspace.edit("'clip'", "'clip', compact_vocabulary=True")
    assert get_start_token() == 0


@pytest.mark.parametrize(
    "keys",
    [
        {"datasets": [{"name": "toy-regions", "protocol": "five-fold"}]},
        {"test_on": [{"name": "toy-regions", "label": "other", "settings": {"data.seed": 1}}]},
        {"ensemble": 2},
    ],
)
def test_best_value_is_selected_on_validation_for_derived_evaluations(cli, keys):
    path = suites.write_tiny_suite(seeds=[0, 1], vary={"model.width": [8, 16]}, **keys)
    plan = suites.plan_suite(path)
    plan.store.create()
    for record in (trial.record for trial in plan.get_unique_trials()):
        test, val = (60, 20) if record.config["model.width"] == 8 else (30, 40)
        done = save_finished_result(
            plan.store, record, make_query_results(test), make_query_results(val)
        )
        if record.members:
            plan.store.save_record(done.copy_with(metrics={"test": done.metrics["test"]}))
    output = " ".join(cli("report", path).out.split())
    assert "is 16, chosen on validation" in output and "the best is 8" not in output


def test_report_does_not_overwrite_user_files_or_base_report(workspace):
    path = workspace.write_suite("paper.yaml")
    Path("reports/paper").mkdir(parents=True)
    for name in ("README.md", "report.tex", "notes.txt"):
        Path("reports/paper", name).write_text("mine")
    output = workspace.run(path, status=2).err
    assert "README.md" in output and "report.tex" in output and not Path("runs/trials").exists()
    for name in ("README.md", "report.tex"):
        assert Path("reports/paper", name).read_text() == "mine"
        Path("reports/paper", name).unlink()
    workspace.run(path)
    base_report = Path("reports/paper/README.md").read_text()
    assert (
        "Report: reports/paper+model.width=9/" in workspace.run(path, "--set", "model.width=9").out
    )
    assert Path("reports/paper/README.md").read_text() == base_report
    assert Path("reports/paper/notes.txt").read_text() == "mine"


def test_rows_show_training_data_and_leaked_rows_are_unranked(workspace):
    workspace.use_pixel_input()
    train_ranges = {"whole": range(12), "leaky": range(20), "quarter": range(3)}
    ids = {}
    for name, members in train_ranges.items():
        dataset = write_pairs_table(name, train=members) | {"label": name}
        path = workspace.write_suite(
            f"{name}.yaml", datasets=[dataset], settings={"train.epochs": 8}
        )
        assert ("Leak: " in workspace.run(path).out) == (name == "leaky")
        (ids[name],) = workspace.get_trial_ids(path)
    workspace("export", ids["leaky"], "--out", "shared")
    assert "Leak: " in Path("shared/README.md").read_text()
    shutil.copy(Path("runs/trials", ids["leaky"], WEIGHTS_FILE), "copy.safetensors")
    shutil.rmtree("leaky")
    clean_dataset = {"name": "table", "root": "whole/pairs.csv", "label": "whole"}
    for init_from, store in (
        (ids["leaky"], "runs"),
        ("copy.safetensors", "runs"),
        (f"shared/{WEIGHTS_FILE}", "theirs"),
    ):
        path = workspace.write_suite(
            datasets=[clean_dataset], settings={"train.init_from": init_from}
        )
        workspace.run(path, "--store", store)
        (row,) = read_report_table("comparison")
        assert "8 of the test images" in row["Notes"] and row["Trained on"].endswith(
            ", after leaky"
        )

    workspace("report")
    rows = [(row["Rank"], row["Trained on"].partition(",")[0]) for row in read_report_table(*BOARD)]
    assert {rank for rank, _ in rows[:2]} == {"1", "2"} and {rank for rank, _ in rows[2:]} == {""}
    assert {text for _, text in rows[:2]} == {"whole", "quarter"}
    lines = Path("reports/leaderboard/README.md").read_text().splitlines()
    assert any(line.startswith("- quarter: train split, 9 pairs") for line in lines)
    leaking_rows = [line for line in lines if line.startswith("|") and "leaky" in line]
    assert leaking_rows and not any("**" in line for line in leaking_rows)

    overlapping_dataset = write_pairs_table("seen", train=range(15, 20), test=range(4)) | {
        "label": "seen"
    }
    path = workspace.write_suite(
        datasets=[clean_dataset], test_on=[overlapping_dataset], settings={"train.epochs": 8}
    )
    assert "mine on whole to seen were trained" in " ".join(workspace.run(path).out.split())


def test_row_with_missing_seeds_is_annotated_and_never_best(cli):
    path = suites.write_tiny_suite(seeds=[0, 1, 2, 3], variants={"a": {}, "b": {"model.width": 9}})
    plan = suites.plan_suite(path)
    fill_store(plan, lambda r: None if r.variant == "b" and r.seed < 2 else 40 + 10 * r.seed)
    for trial in plan.trials[4:6]:
        plan.store.save_record(trial.record.copy_with(state="failed", error="NaN"))
    cli("report", path), cli("report")
    for directory, name in (("suite", "ablation"), ("leaderboard", "board")):
        for file in ("README.md", "index.html", f"{name}.tex", f"{name}.csv"):
            assert "only 2 of 4 seeds" in Path("reports", directory, file).read_text()
        text = Path("reports", directory, "README.md").read_text()
        assert "**55.00" in text and "**65.00" not in text
    assert [(row["Rank"], row["Method"]) for row in read_report_table(*BOARD)] == [
        ("1", "a"),
        ("", "b"),
    ]


def test_leaderboard_is_incomplete_only_if_row_lacks_trials(cli):
    plan = suites.plan_suite(suites.write_tiny_suite(seeds=[0, 1]))
    fill_store(plan, lambda record: 50)
    first, second = (trial.record for trial in plan.trials)
    save_finished_result(plan.store, first, make_query_results(40), trial="tolder0", code="older")
    plan.store.save_record(second.copy_with(trial="tolder1", code="older", state="partial"))
    plan.store.save_record(
        first.copy_with(trial="ttypo", settings="typo", state="failed", error="a typo")
    )
    assert "Incomplete" not in cli("report").out
    plan.store.save_record(second.copy_with(state="partial"))
    assert "Incomplete" in cli("report").out


def test_base_suite_settings_of_other_models_are_ignored_but_typos_are_rejected(cli):
    path = suites.write_small_suite(model="irra", settings={"train.steps_per_epoch": 1})
    assert ": done." in cli("run", path, "--debug").err
    invalid_path = suites.write_small_suite(model="irra", settings={"model.selection_width": 8})
    assert "unknown setting model.selection_width" in cli("plan", invalid_path, status=2).err
    suites.write_suite("base.yaml", model="deaan", datasets="toy-pedes", settings={"model.kapa": 1})
    assert (
        "unknown setting model.kapa"
        in cli("plan", suites.write_suite(extends="base.yaml"), status=2).err
    )


def test_published_score_requires_matching_backbone_recipe_and_training_data(cli, monkeypatch):
    layouts.write_person_search("data/CUHK-PEDES", count=24)
    subset_file = shutil.copytree("data/CUHK-PEDES", Path("less")) / "reid_raw.json"
    subset_file.write_text(json.dumps(json.loads(subset_file.read_text())[8:]))
    monkeypatch.setattr(CuhkPedes, "official", dict.fromkeys(("train", "test"), (48, 96, 24)))
    variants = {
        "as published": {"train.precision": "bf16", "train.zero_stage": 1},
        "backbone": {"model.clip": "ViT-B-32-quickgelu"},
        "one epoch": {"train.epochs": 1},
        "a few steps": {"train.steps_per_epoch": 1},
        "less data": {"datasets": [{"name": "cuhk-pedes", "root": "less", "label": "less"}]},
    }
    path = suites.write_suite(model="irra", datasets="cuhk-pedes", variants=variants)
    fill_store(suites.plan_suite(path), lambda record: 75)
    cli("report", path)
    published = [row["Published t2i R@1"] for row in read_report_table("ablation")]
    assert published == ["73.38", "", "", "", ""]
