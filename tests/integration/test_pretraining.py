"""Tests of suites that train on other data than they test on, and that start from another variant."""

import re
import shutil
from pathlib import Path

import pytest

from support import suites
from support.shards import (
    TINY_PIXELS,
    TOY,
    generate_samples,
    write_pixel_suite,
    write_shards,
    write_table,
)
from support.workspace import read_report_table

SAMPLES = generate_samples(24, seed=5)
OTHER_TOY = {"name": "toy-pedes", "label": "other", "settings": TOY["settings"] | {"data.seed": 1}}
CHILD = {"train.init_from": "Pre"}


def write_pretraining_suite(pretraining=None, child=None, **keys):
    source = {"name": "webdataset", "root": "web", "label": "web"}
    if not Path("web").exists():
        write_shards("web", SAMPLES)
    variants = {
        "Scratch": {},
        "Tuned": CHILD | (child or {}),
        "Pre": {"train_on": [source]} | (pretraining or {}),
    }
    return write_pixel_suite(
        **{"variants": variants, "seeds": [0, 1], "settings": {"train.epochs": 1}} | keys
    )


def index_trials(cli, *arguments):
    trials = cli("plan", "suite.yaml", "--json", *arguments).json
    return {(t["variant"], t["dataset"], t["seed"]): t for t in trials}


def list_finished(outcome):
    return re.findall(r"\] (\w+) on .*?, seed (\d)(.*?): done", outcome.err)


def read_report():
    return Path("reports/suite/README.md").read_text()


def test_source_is_trained_once_for_each_seed_and_tested_on_every_dataset(cli):
    path = write_pretraining_suite(datasets=[TOY, OTHER_TOY])
    cli("run", path, "--debug", "--only", "Pre")
    done = [t for t in index_trials(cli).values() if t["state"] == "done"]
    assert [(t["kind"], t["dataset"], t["trained_on"]) for t in done] == [
        *[("trained", "toy-pedes", "web")] * 2,
        *[("evaluated", "other", "web")] * 2,
    ]
    assert done[0]["selection"] == "the last epoch, as there is no validation split"


def test_reordering_the_test_sets_trains_nothing_again(cli):
    cli("run", write_pretraining_suite(datasets=[TOY, OTHER_TOY], seeds=[0]), "--debug")
    before = index_trials(cli)
    outcome = cli("run", write_pretraining_suite(datasets=[OTHER_TOY, TOY], seeds=[0]), "--debug")
    assert {kind for *_, kind in list_finished(outcome)} == {" (tested again)", " (evaluated)"}
    after = index_trials(cli)
    assert all(after[key]["metrics"]["test"] == before[key]["metrics"]["test"] for key in before)


def test_validation_is_the_mean_over_the_sources_validation_splits(cli):
    def write_source(name, samples):
        write_table(name, samples[:8])
        write_table(name, samples[8:], "val")
        return write_table(f"{name}-val", samples[8:], "test"), {
            "name": "table",
            "root": name,
            "label": name,
        }

    validation_sets, sources = zip(
        write_source("a", SAMPLES[:11]), write_source("b", SAMPLES[11:]), strict=True
    )
    path = write_pixel_suite(
        train_on=[*sources], datasets=[*validation_sets], settings={"train.epochs": 1}
    )
    cli("run", path, "--debug")
    first, second = (trial["metrics"] for trial in index_trials(cli).values())
    assert first["test"]["rSum"] != second["test"]["rSum"]
    assert first["val"]["rSum"] == pytest.approx(
        (first["test"]["rSum"] + second["test"]["rSum"]) / 2
    )


def test_scratch_transfer_and_fine_tuned_rows_share_a_table(cli):
    cli("run", write_pretraining_suite(seeds=[0, 1, 2], reports="comparison"), "--debug")
    header, _, *rows = (
        re.search(r"^\| Method .*?\n\n", read_report(), re.M | re.S)[0].strip().splitlines()
    )
    assert "Trained on" in header and "Verdict" in header
    assert re.search(r"Scratch +\| toy-pedes +\|.*baseline", rows[0])
    assert re.search(r"Tuned +\| toy-pedes, after web +\|.*\[", rows[1])
    assert re.search(r"Pre +\| web +\|.*\[", rows[2])
    for name in ("toy-pedes", "web"):
        assert re.search(rf"- {name}: train split, 48 pairs, fingerprint \w+-\w+", read_report())
    cli("report", write_pretraining_suite(seeds=[0, 1, 2], reports="ablation"))
    assert [row["Starts from"] for row in read_report_table("ablation")] == ["", "Pre", ""]
    assert "pretraining noise" not in read_report()


def test_rows_with_other_training_captions_share_a_table(cli):
    datasets = {}
    for name, samples in (
        ("short", [s._replace(captions=s.captions[:1]) for s in SAMPLES]),
        ("long", SAMPLES),
    ):
        write_table(name, samples[:16])
        datasets[name] = write_table(name, SAMPLES[16:], "test")
    variants = {name.title(): {"datasets": [dataset]} for name, dataset in datasets.items()}
    path = write_pixel_suite(variants=variants, seeds=[0, 1], settings={"train.epochs": 1})
    output = cli("run", path, "--debug").out
    assert "on short / long" in output and output.count("  baseline") == 1
    trained_on = cli("compare", "Short", "Long", "--suite", path, "--json").json["settings"][
        "trained on"
    ]
    assert trained_on["a"].split()[-1] != trained_on["b"].split()[-1]


def test_child_starts_from_the_parent_of_its_seed_as_soon_as_that_is_done(cli):
    path = write_pretraining_suite()
    planned = index_trials(cli)
    assert planned["Tuned", "toy-pedes", 1]["waits_for"] == [
        planned["Pre", "toy-pedes", 1]["trial"]
    ]
    order = [variant + seed for variant, seed, _ in list_finished(cli("run", path, "--debug"))]
    assert order == ["Scratch0", "Pre0", "Tuned0", "Scratch1", "Pre1", "Tuned1"]
    trials = index_trials(cli)
    for seed in (0, 1):
        assert (
            trials["Tuned", "toy-pedes", seed]["start"] == trials["Pre", "toy-pedes", seed]["trial"]
        )


def test_naming_the_variant_its_trial_or_its_stored_row_gives_one_id(cli):
    cli("run", write_pretraining_suite(seeds=[0]), "--debug", "--only", "Tuned")
    trials = index_trials(cli)
    assert trials["Scratch", "toy-pedes", 0]["state"] == "new"
    parent_id = trials["Pre", "toy-pedes", 0]["trial"]
    variants = {"Pre": {"trials": [parent_id]}, "A": CHILD, "B": {"train.init_from": parent_id}}
    write_pixel_suite(variants=variants, settings={"train.epochs": 1})
    ids = {trial["trial"] for (name, _, _), trial in index_trials(cli).items() if name != "Pre"}
    assert ids == {trials["Tuned", "toy-pedes", 0]["trial"]}


def test_single_pretraining_seed_is_shared_and_reported(cli):
    cli("run", write_pretraining_suite({"seeds": [7]}), "--debug")
    trials = index_trials(cli)
    starts = {trials["Tuned", "toy-pedes", seed]["start"] for seed in (0, 1)}
    assert starts == {trials["Pre", "toy-pedes", 7]["trial"]}
    assert "intervals leave out pretraining noise" in read_report()


def test_changed_parent_gives_new_children(cli):
    cli("run", write_pretraining_suite(seeds=[0]), "--debug")
    outcome = cli("run", write_pretraining_suite({"train.lr": 0.02}, seeds=[0]), "--debug")
    assert [variant for variant, *_ in list_finished(outcome)] == ["Pre", "Tuned"]


def test_pruned_parent_is_restored_for_a_new_child(cli):
    cli("run", write_pretraining_suite(seeds=[0]), "--debug")
    Path(
        "runs/trials", index_trials(cli)["Pre", "toy-pedes", 0]["trial"], "weights.safetensors"
    ).unlink()
    outcome = cli("run", write_pretraining_suite(child={"train.lr": 0.02}, seeds=[0]), "--debug")
    assert [variant for variant, *_ in list_finished(outcome)] == ["Pre", "Tuned"]


def test_children_of_a_failed_parent_fail_without_running(cli):
    variants = {
        "Pre": {"model.fault": "raise"},
        "Tuned": CHILD,
        "Again": {"train.init_from": "Tuned"},
    }
    cli("run", suites.write_tiny_suite(variants=variants), "--debug", status=1)
    parent, child, grandchild = index_trials(cli).values()
    assert child["error"] == f"It needs the trial {parent['trial']}, which did not finish."
    assert grandchild["state"] == "failed" and len(cli("results", "--json").json) == 1


def test_further_seeds_of_a_child_train_their_parents(cli):
    variants = {"Scratch": {}, "Tuned": CHILD, "Pre": {"datasets": [OTHER_TOY]}}
    keys = {"seeds": {"min": 2, "max": 3}, "settings": {"train.epochs": 1}}
    outcome = cli("run", write_pixel_suite(variants=variants, **keys), "--debug")
    finished = [variant + seed for variant, seed, _ in list_finished(outcome)]
    assert finished.index("Pre2") < finished.index("Tuned2")


def test_leak_in_pretraining_marks_every_descendant(cli):
    write_table("own", SAMPLES[:12])
    dataset = write_table("own", SAMPLES[12:], "test")
    write_shards("web", SAMPLES[4:15])
    path = write_pretraining_suite(datasets=[dataset], seeds=[0])
    expected = {"Scratch": 0, "Tuned": 3, "Pre": 3}
    assert {t["variant"]: t["leaked"] for t in index_trials(cli).values()} == expected
    cli("run", path, "--debug")
    assert {t["variant"]: t["leaked"] for t in cli("results", "--json").json} == expected


def test_report_needs_no_pretraining_data(cli):
    cli("run", write_pretraining_suite(datasets=[TOY, OTHER_TOY], seeds=[0]), "--debug")
    expected = {key: trial["metrics"] for key, trial in index_trials(cli).items()}
    shutil.rmtree("web")
    assert {key: trial["metrics"] for key, trial in index_trials(cli).items()} == expected


def test_transferred_model_is_queried_on_its_test_set(cli):
    cli("run", write_pretraining_suite(seeds=[0]), "--debug", "--only", "Pre")
    trial_id = index_trials(cli)["Pre", "toy-pedes", 0]["trial"]
    assert "test-" in cli("query", trial_id, "a red coat", "--plugin", *TINY_PIXELS["plugins"]).out
    assert "test-" in cli("failures", trial_id).out


def test_swept_child_starts_from_the_parent_with_its_values(cli):
    write_pretraining_suite(grid={"train.lr": [0.01, 0.02]}, seeds=[0])
    trials = {
        (t["variant"], t["swept"]["train.lr"]): t for t in cli("plan", "suite.yaml", "--json").json
    }
    assert all(trials["Tuned", lr]["start"] == trials["Pre", lr]["trial"] for lr in (0.01, 0.02))


def test_variant_takes_precedence_over_a_directory_of_its_name(cli):
    write_pretraining_suite()
    Path("Pre").mkdir()
    assert index_trials(cli)["Tuned", "toy-pedes", 0]["waits_for"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pretraining": {"train.init_from": "Tuned"}}, "cycle: Tuned -> Pre -> Tuned"),
        ({"pretraining": CHILD}, "cycle: Pre -> Pre"),
        ({"pretraining": {"seeds": [0, 2]}}, "has no seed 1"),
        ({"pretraining": {"vary": {"train.lr": [0.1, 0.2]}}}, "swept over train.lr"),
        ({"child": {"train.init_from": "Pree"}}, "Did you mean the variant Pre?"),
        (
            {"pretraining": {"train_on": [TOY | {"settings": {"train.lr": 1}}]}},
            "only data.* settings",
        ),
        ({"pretraining": {"train_on": [TOY | {"weight": 0}]}}, "weight"),
        ({"pretraining": {"train_on": [TOY, TOY]}}, "listed twice"),
        ({"search": {"space": {"train.lr": [0.1]}, "trials": 1}}, "a search would tune it too"),
    ],
)
def test_inconsistent_suite_is_refused(cli, keys, message):
    assert message in cli("plan", write_pretraining_suite(**keys), status=2).err


def test_dataset_without_a_test_split_is_directed_to_train_on(cli):
    path = write_pixel_suite(datasets=[write_shards("web", SAMPLES)])
    assert "list it under `train_on`" in cli("plan", path).err


def test_plan_bounds_the_cache_and_estimates_the_store(cli, monkeypatch):
    monkeypatch.setenv("HARNESS_DECODED_GB", "0")
    monkeypatch.setattr("harness.api.plan_summary.format_bytes", str)
    output = cli("plan", write_pretraining_suite(seeds=[0])).out
    assert (
        "Decoded on the fly: toy-pedes train, toy-pedes val, toy-pedes test, webdataset train."
        in output
    )
    assert re.search(r"Cache: up to \d+ on each machine", output)
    # Three models, each with the 10,004 assumed word vectors and the image layer, in float32.
    assert f"Store: about {3 * 4 * 16 * (10_004 + 145)} of weights" in output


def test_sweep_over_the_sample_count_gives_a_robustness_table(cli):
    keys = {"vary": {"data.sample_count": [8, None]}, "settings": {"train.epochs": 1}}
    output = cli(
        "run", write_pixel_suite(train_on=write_shards("web", SAMPLES), **keys), "--debug"
    ).out
    assert re.search(r"by training images\nMethod +8 last +all last", output)


def test_trial_that_waits_for_data_says_so(cli, monkeypatch):
    monkeypatch.setenv("HARNESS_DECODED_GB", "0")
    monkeypatch.setattr("harness.store.record._MIN_WAIT_SECONDS", 0)
    monkeypatch.setattr("harness.store.record._MIN_WAIT_FRACTION", 0)
    assert "it waits for data" in cli("run", write_pixel_suite(), "--debug").err
    assert "## Waited for data" in read_report()


def test_bundled_suites_plan_their_three_kinds_of_row(cli):
    small, paper = (
        cli("plan", suites.SUITES / name, "--json").json
        for name in ("pretrain.yaml", "papers/pretrain.yaml")
    )
    assert {(t["variant"], t["trained_on"], bool(t["waits_for"])) for t in small} == {
        ("Scratch", None, False),
        ("Direct transfer", "web + studio", False),
        ("Fine-tuned", None, True),
    }
    trained = [t for t in paper if t["kind"] == "trained"]
    (pretraining,) = (t for t in trained if t["trained_on"])
    recipe = {
        "train.batch_size": 512,
        "train.epochs": 30,
        "train.lr": 1e-5,
        "model.temperature": 0.02,
    }
    assert recipe.items() <= pretraining["config"].items()
    assert [t["waits_for"] for t in trained if t["waits_for"]] == [[pretraining["trial"]]] * 9


def test_export_of_a_pretrained_model_names_no_local_path(cli):
    cli("run", write_pretraining_suite(seeds=[0]), "--debug", "--only", "Pre")
    cli("export", index_trials(cli)["Pre", "toy-pedes", 0]["trial"], "--out", "model")
    texts = [
        path.read_text() for path in Path("model").iterdir() if path.suffix in (".json", ".md")
    ]
    assert "web (48 pairs" in "".join(texts) and str(Path.cwd()) not in "".join(texts)
