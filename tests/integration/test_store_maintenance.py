"""Tests of rows that reference stored results, and of prune, delete, merge and export."""

import json
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import harness
from harness.store.maintenance import hold_references
from harness.store.store import WEIGHTS_FILE, Store
from support import suites
from support.models import plan_model_job
from support.processes import HARNESS
from support.workspace import read_report_table, write_pairs_table

pytestmark = pytest.mark.usefixtures("empty_figures")


def get_weights_path(trial, store="runs"):
    return Path(store, "trials", trial, WEIGHTS_FILE)


def import_scores(workspace, name, seed, noise=0, status=0):
    np.save("s.npy", np.random.default_rng(noise).normal(size=(50, 10)))
    size_options = [
        argument
        for key, value in suites.SMALL_SPLIT_SIZES.items()
        for argument in ("--set", f"{key}={value}")
    ]
    name_options = ["--name", name, "--seed", seed]
    return workspace(
        "score", "toy-regions", "--scores", "s.npy", *name_options, *size_options, status=status
    )


def test_variant_overrides_seeds_and_only_option_filters_rows(workspace):
    path = workspace.write_suite(
        seeds=[0, 1], variants={"a": {}, "b": {"seeds": [0, 1, 2], "model.width": 9}}
    )
    workspace.run(path, "--only", "b")
    planned = [(t["variant"], t["seed"], t["state"]) for t in workspace.plan(path)]
    assert planned == [("a", 0, "new"), ("a", 1, "new"), *(("b", n, "done") for n in range(3))]
    assert len(workspace.plan(path, "--set", "seeds=0")) == 2
    assert "Did you mean a?" in workspace.run(path, "--only", "aa", status=2).err


def test_pinned_and_imported_rows_appear_in_suite_columns(workspace):
    workspace.run(workspace.write_suite(seeds=[0, 1]))
    first = workspace.get_trial_ids(workspace.write_suite(seeds=[0, 1]))
    old = read_report_table("comparison")[0]["rSum"]
    for seed in (0, 1):
        import_scores(workspace, "Theirs", seed, noise=seed)
    workspace.edit("scale = 10", "scale = 1")
    variants = {
        "v1": {"trials": [first[0], first[1][:9]]},
        "v2": {},
        "IRRA": {"imported": "Theirs"},
    }
    labelled = [{"name": "toy-regions", "label": "Toys"}]
    path = workspace.write_suite(
        seeds=[0, 1], variants=variants, datasets=labelled, settings=suites.SMALL_SPLIT_SIZES
    )
    assert workspace.run(path).err.count(": done.") == 2
    rows = read_report_table("comparison")
    assert [(row["Method"], row["Notes"]) for row in rows] == [
        ("v1", "pinned"),
        ("v2", ""),
        ("IRRA", "imported"),
    ]
    assert rows[0]["rSum"] == old and all(row["Verdict"] for row in rows)
    assert "Nothing to remove" in workspace("prune", path).out


def test_report_shows_deleted_pinned_and_imported_results_as_missing(workspace, empty_figures):
    workspace.run(workspace.write_suite(seeds=[0, 1]))
    first, second = workspace.get_trial_ids("suite.yaml")
    import_scores(workspace, "Theirs", 0, noise=0)
    (imported,) = (r.trial for r in Store("runs").list_records() if r.kind == "imported")
    variants = {
        "v1": {"trials": [first, second[:9]]},
        "IRRA": {"imported": "Theirs"},
        "v2": {"model.width": 9},
    }
    path = workspace.write_suite(variants=variants, tables={"t": {"rows": [*variants]}})
    workspace.run(path)
    workspace("delete", second, imported, "--yes")
    output = workspace("report", path).out
    assert f"Missing from the row v1: No trial {second[:9]}" in output
    pinned, theirs, _ = read_report_table("t")
    assert (pinned["Notes"], theirs["rSum"]) == ("pinned; only 1 of 2 seeds", "missing")
    workspace("delete", first, "--yes")
    workspace("report", path)
    pinned, _, trained = read_report_table("t")
    assert pinned["rSum"] == "missing" and float(trained["rSum"]) > 0
    for command in ("plan", "run", "prune"):
        assert "remove it from `trials`" in workspace(command, path, status=2).err


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"trials": ["tffff"]}, "No trial tffff"),
        ({"imported": "nobody"}, "no scores were imported as nobody"),
        ({"trials": "t1", "model.width": 3}, "cannot have both settings and trials"),
    ],
)
def test_invalid_stored_row_is_rejected_with_line_number(workspace, variant, message):
    output = workspace(
        "plan", workspace.write_suite(variants={"a": {}, "b": variant}), status=2
    ).err
    assert message in output and "suite.yaml, line" in output


def test_same_score_file_is_rejected_as_second_seed(workspace):
    import_scores(workspace, "Theirs", 0)
    import_scores(workspace, "Theirs", 0)
    assert "a repeat" in import_scores(workspace, "Theirs", 1, status=2).err


def test_changed_test_split_reevaluates_stored_weights(workspace):
    workspace.use_pixel_input()
    path = workspace.write_suite(datasets=[write_pairs_table("d")])
    workspace.run(path)
    (first,) = workspace.plan(path)
    write_pairs_table("d", test=range(12, 18))
    assert "without training: 1 trial" in workspace("plan", path).out
    assert "(tested again): done" in workspace.run(path).err
    (second,) = workspace.plan(path)
    assert second["model_id"] == first["model_id"] and second["trial"] != first["trial"]
    assert "Epoch" not in (Path(second["log"]).read_text() if Path(second["log"]).exists() else "")
    workspace.run(path, "--store", "fresh")
    assert workspace.plan(path, "--store", "fresh")[0]["metrics"] == second["metrics"]


def test_prune_keeps_weights_needed_by_path_older_code_or_running_sweep(workspace):
    workspace.run(workspace.write_suite(seeds=[0, 1, 2, 3]))
    ids = workspace.get_trial_ids(workspace.write_suite(seeds=[0, 1, 2, 3]))
    by_path = workspace.write_suite(
        "next.yaml", settings={"train.init_from": str(get_weights_path(ids[1]))}
    )
    workspace.edit("scale = 10", "scale = 11")
    with hold_references(Store("runs")) as add_references:
        add_references([ids[2]])
        workspace("prune", workspace.write_suite(seeds=0), by_path, "--yes")
    assert [get_weights_path(trial).exists() for trial in ids] == [True, True, True, False]


def test_prune_keeps_finalists_after_search_budget_increase(workspace):
    search = {"space": {"train.lr": {"low": 1e-3, "high": 0.1}}, "trials": 2, "finalists": 1}
    workspace.run(workspace.write_suite(search=search))
    assert (
        "Nothing to remove"
        in workspace("prune", workspace.write_suite(search=search | {"trials": 4})).out
    )


def test_pruned_weights_are_retrained_when_needed(workspace):
    workspace.run(workspace.write_suite(seeds=[0, 1]))
    before = workspace.plan(workspace.write_suite(seeds=[0, 1]))
    workspace("prune", workspace.write_suite(seeds=0), "--yes")
    assert ": done." not in workspace.run(workspace.write_suite(seeds=[0, 1])).err
    path = workspace.write_suite(seeds=[0, 1], ensemble=2)
    assert "damaged or needed: 1 trial" in workspace("plan", path).out
    assert workspace.run(path).err.count(": done.") == 2
    assert [t["weights"] for t in workspace.plan(path)[:2]] == [t["weights"] for t in before]
    workspace("prune", workspace.write_suite(seeds=0), "--yes")
    query_command = ["query", before[1]["trial"], "a coat", "--plugin", workspace.plugin]
    assert "--restore-weights" in workspace(*query_command, status=2).err
    assert (
        workspace.run(workspace.write_suite(seeds=[0, 1]), "--restore-weights").err.count(": done.")
        == 1
    )
    workspace(*query_command)


def test_delete_requires_confirmation_rejects_referenced_trials_and_removes_all_files(workspace):
    path = workspace.write_suite(seeds=[0, 1], ensemble=2)
    workspace.run(path)
    first, second, ensemble = workspace.get_trial_ids(path)
    tuned = workspace.write_suite("tuned.yaml", settings={"train.init_from": second})
    workspace.run(tuned)
    (child,) = workspace.get_trial_ids(tuned)
    assert f"evaluates {first}" in workspace("delete", first, "--yes", status=2).err
    assert f"starts from {second}" in workspace("delete", second, ensemble, "--yes", status=2).err
    assert (
        "Nothing was deleted" in workspace("delete", ensemble).out
        and workspace.get_states(path) == ["done"] * 3
    )
    with hold_references(Store("runs")) as add_references:
        add_references([ensemble])
        assert "a running sweep needs" in workspace("delete", ensemble, "--yes", status=2).err
    Path(f"runs/tensorboard/toy-seed0-{first}").mkdir(parents=True)
    workspace("delete", first[:10], ensemble, "--yes")
    assert workspace.get_states(path) == ["new", "done", "new"] and not list(
        Path("runs").rglob(f"*{first}*")
    )
    workspace("delete", second, child, "--yes")
    assert [path.name for path in Path("runs").rglob("*") if path.is_file()] == ["store.json"]


def test_merge_copies_trials_searches_and_weights_without_overwriting_results(workspace):
    search = {"space": {"train.lr": [0.02, 0.03]}, "trials": 2, "finalists": 1}
    workspace.run(workspace.write_suite(seeds=[0, 1]))
    workspace.run(workspace.write_suite(seeds=[0, 1, 2]), "--store", "other")
    workspace.run(workspace.write_suite("searched.yaml", search=search), "--store", "other")
    path = workspace.write_suite(seeds=[0, 1, 2])
    ids = workspace.get_trial_ids(path)
    get_weights_path(ids[0]).unlink()
    other_record = Store("other").find_finished_record(ids[1])
    Store("other").save_record(
        other_record.copy_with(metrics={"test": other_record.metrics["val"]})
    )
    local_trial = workspace.plan(path)[1]

    output = workspace("merge", "other").out
    assert "Added 3 trials; 1 were here" in output and f"added as {ids[1]}-2" in output
    assert workspace.plan(path)[1] == local_trial and get_weights_path(ids[0]).exists()
    assert ": done." not in workspace.run(path).err + workspace.run("searched.yaml").err
    assert "Added 0 trials" in workspace("merge", "other").out
    assert "no store at" in workspace("merge", "nowhere", status=2).err


def test_export_is_self_contained_and_runs_source_only_as_explicit_plugin(workspace):
    workspace.use_pixel_input()
    workspace.insert("imports", "import json, pathlib", "from helper import factor")
    workspace.insert(
        "build", "scale = factor * json.load(open(pathlib.Path(__file__).parent / 's.json'))"
    )
    Path("suites/helper.py").write_text("factor = 2")
    Path("suites/s.json").write_text("5")
    path = workspace.write_suite(datasets=[write_pairs_table("d")])
    workspace.run(path)
    (trial,) = workspace.plan(path)
    expected = harness.load(trial["trial"], plugins=[workspace.plugin]).score(
        ["a red coat"], ["d/3.png"]
    )
    workspace.edit(
        "class Mine(Model)", "broken = 1 / 0\nclass Mine(Model)"
    )  # export uses the archive
    workspace("export", trial["trial"], "--out", "model")
    assert "not empty" in workspace("export", trial["trial"], "--out", "model", status=2).err
    for directory in ("runs", "suites"):
        shutil.rmtree(directory)

    texts = [p.read_text() for p in Path("model").rglob("*") if p.suffix in (".json", ".md")]
    assert not any(str(workspace.directory) in text for text in texts)
    assert f"{trial['metrics']['test']['t2i']['R@1']:.2f}" in Path("model/README.md").read_text()
    assert "coat" in json.loads(Path("model/vocabulary.json").read_text())["pieces"]
    query_command = ["query", "model", "a red coat", "--images", "photos", "--json"]
    Path("photos/inner").mkdir(parents=True)
    shutil.copy("d/3.png", "photos/inner/three.PNG")
    Image.new("RGB", (9, 9)).save("photos/black.jpg")
    for non_image in ("photos/notes.txt", "photos/._black.jpg"):
        Path(non_image).write_text("no image")
    assert "model/source/mine.py" in workspace(*query_command, status=2).err
    outcome = workspace(*query_command, "--plugin", "model/source/mine.py", "--out", "found.png")
    scores = {Path(hit["image"]).name: hit["score"] for hit in outcome.json}
    assert scores.keys() == {"three.PNG", "black.jpg"} and "has changed" not in outcome.err
    assert scores["three.PNG"] == pytest.approx(expected[0, 0], abs=1e-5)


def test_untrained_model_without_stored_tensors_loads_exports_and_initializes_others(cli):
    _, path = plan_model_job("clip-zero-shot", {"model.encoder_width": 128})
    cli("run", path, "--debug", "--only", "it")
    trial = cli("plan", path, "--json").json[0]
    assert trial["cost"]["parameters"] * 4 > 100 * get_weights_path(trial["trial"]).stat().st_size
    cli("export", trial["trial"], "--out", "model")
    stored, exported = (
        harness.load(name).encode_texts(["a coat"]) for name in (trial["trial"], "model")
    )
    assert stored["global"].equal(exported["global"])

    settings = {"model.encoder_width": 128, "train.init_from": trial["trial"], "train.epochs": 0}
    _, path = plan_model_job("irra", settings | {"seeds": [5]})
    cli("run", path, "--debug", "--only", "it")
    assert cli("plan", path, "--json").json[0]["metrics"] == trial["metrics"]


@pytest.mark.slow
@pytest.mark.usefixtures("fork_server")
def test_sweep_finishes_after_output_pipe_closes(cli):
    path = suites.write_tiny_suite(seeds=[0, 1])
    script = '"$@" 2>&1 | head -1; exit "${PIPESTATUS[0]}"'
    assert (
        subprocess.run(["bash", "-c", script, "-", *HARNESS, "run", path, "--debug"]).returncode
        == 0
    )
    assert [trial["state"] for trial in cli("results", "--json").json] == ["done", "done"]
    assert Path("reports/suite/README.md").exists()


def test_untrained_weights_are_stored_if_irreproducible_and_rejected_if_changed(workspace):
    workspace.insert("imports", "import os, random")
    workspace.edit(
        "        self.words =", "        self.image.bias.data += NOISE\n        self.words ="
    )
    workspace.edit(
        "NOISE", "random.random() if settings.width == 9 else float(os.environ.get('HUB', 0))"
    )
    path = workspace.write_suite(
        variants={"steady": {}, "random": {"model.width": 9}}, settings={"train.epochs": 0}
    )
    workspace.run(path)
    deterministic, random = workspace.get_trial_ids(path)
    assert [bool(load_file(get_weights_path(trial))) for trial in (deterministic, random)] == [
        False,
        True,
    ]
    workspace("query", deterministic, "a coat", "--plugin", workspace.plugin)
    with patch.dict("os.environ", HUB="0.01"):
        assert (
            "now gives different values"
            in workspace(
                "query", deterministic, "a coat", "--plugin", workspace.plugin, status=2
            ).err
        )
