"""Tests of noisy and subsampled training splits, and of the robustness report."""

import re
from pathlib import Path

import numpy as np
import pytest

from harness.errors import InvalidInputError
from harness.evaluation.metrics import summarize_queries
from harness.store.store import Store
from support import layouts, suites
from support.models import run_trials
from support.results import make_query_results, save_finished_result, write_people_suite
from support.workspace import read_report_table


@pytest.fixture
def source():
    """Return a factory for a data source with 100 training pairs, each captioned with its index."""
    rows = [
        f"{split}{n // 2}.png,{split} {n},{split}{n // 4},{split}\n"
        for split, count in (("train", 100), ("test", 8))
        for n in range(count)
    ]
    Path("pairs.csv").write_text("".join(["image,caption,identity,split\n", *rows]))
    return lambda **options: layouts.create_data_source("table", "pairs.csv", **options)


def get_caption_indices(split):
    return np.array([int(caption.split()[1]) for caption in split.captions])


@pytest.mark.parametrize("rate", [0.29, 0.8])
def test_noise_permutes_fraction_of_captions(source, rate):
    clean = source().get_split("train")
    noisy = source(noise=rate).get_split("train")
    assert sorted(get_caption_indices(noisy)) == list(range(100))
    assert (
        round(100 * rate) - 4
        <= (get_caption_indices(noisy) != np.arange(100)).sum()
        <= round(100 * rate)
    )
    assert noisy.images == clean.images
    assert np.array_equal(noisy.caption_images, clean.caption_images)
    assert np.array_equal(noisy.identities, clean.identities)
    assert source(noise=rate).get_split("train").captions == noisy.captions
    assert source(noise=rate, draw_seed=1).get_split("train").captions != noisy.captions


def test_train_share_keeps_complete_identities_and_subsets_are_nested(source):
    small, large = (
        get_caption_indices(source(train_share=fraction).get_split("train"))
        for fraction in (0.2, 0.6)
    )
    assert (len(small), len(large)) == (20, 60) and set(small) < set(large)
    assert set(np.bincount(large // 4)) == {0, 4}
    assert source(train_share=0.2).get_split("train").identities.max() == 4
    assert set(get_caption_indices(source(train_share=0.2, noise=0.9).get_split("train"))) == set(
        small
    )
    with pytest.raises(InvalidInputError, match="leaves 1 of the 25"):
        source(train_share=0.05).get_split("train")


def test_noise_file_indexes_pairs_before_validation_holdout(source):
    order = np.random.default_rng(0).permutation(100)
    np.save("noise.npy", order)
    assert (
        get_caption_indices(source(noise_index="noise.npy").get_split("train")).tolist()
        == order.tolist()
    )
    remaining = get_caption_indices(source(val_identities=5).get_split("train"))
    noisy = source(noise_index="noise.npy", val_identities=5)
    assert get_caption_indices(noisy.get_split("train")).tolist() == order[remaining].tolist()


@pytest.mark.parametrize("option", [{"noise": 0.5}, {"train_share": 0.5}, {"noise_index": "n.npy"}])
def test_validation_and_test_splits_are_unchanged(source, option):
    np.save("n.npy", np.arange(100)[::-1])
    clean = source(val_identities=5)
    degraded = source(val_identities=5, **option)
    is_same = {
        split: degraded.get_fingerprint(split) == clean.get_fingerprint(split)
        for split in ("train", "val", "test")
    }
    assert is_same == {"train": False, "val": True, "test": True}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.arange(99), "has 99 rows, and the training split has 100"),
        (np.arange(100) // 2, "names an image for each caption"),
        (np.arange(1, 101), "each pair from 0 to 99 once"),
        (np.arange(100).reshape(2, 50), "one-dimensional array of integers"),
        (np.arange(100).astype(object), "not a valid .npy file"),
    ],
)
def test_invalid_noise_file_is_rejected(source, content, message):
    np.save("noise.npy", content)
    with pytest.raises(InvalidInputError, match=message):
        source(noise_index="noise.npy").get_split("train")


def test_zero_noise_and_full_share_keep_default_trial_id():
    (default,) = suites.plan_suite(suites.write_tiny_suite()).trials
    vary = {"data.noise": [0, 0.5], "data.train_share": [1, 0.5]}
    ids = [
        trial.record.trial for trial in suites.plan_suite(suites.write_tiny_suite(vary=vary)).trials
    ]
    assert ids[0] == ids[2] == default.record.trial and len(set(ids)) == 3


@pytest.mark.slow
def test_noise_affects_training_and_both_last_and_best_epochs_are_tested(monkeypatch):
    constant = {"train.schedule": "constant", "data.train": 100, "data.test": 30}
    monkeypatch.setattr(
        "harness.store.record.Epoch.get_validation_score", lambda self, metric_name: self.epoch
    )
    (last_selected,) = run_trials(suites.write_tiny_suite(settings=constant), "other")
    monkeypatch.setattr(
        "harness.store.record.Epoch.get_validation_score", lambda self, metric_name: -self.epoch
    )
    clean, noisy = run_trials(
        suites.write_tiny_suite(settings=constant, vary={"data.noise": [0, 0.9]})
    )
    assert (last_selected.epoch, clean.epoch) == (2, 1)
    assert clean.metrics["last_epoch"] == last_selected.metrics["test"] != clean.metrics["test"]
    assert noisy.metrics["last_epoch"]["rSum"] < 0.75 * clean.metrics["last_epoch"]["rSum"]
    assert "90% of the training captions shuffled" in noisy.notes


def generate_report(cli, validated=True, **keys):
    """Report results in which B starts below A and degrades more slowly with noise.

    The last epoch scores 5 points below the best epoch.
    """
    keys = {"variants": {"A": {}, "B": {"model.kappa": 0.1}}} | keys
    path = write_people_suite(**keys)
    plan = suites.plan_suite(path)
    plan.store.create()
    for record in (trial.record for trial in plan.get_unique_trials()):
        noise = record.config["data.noise"] + 1 - record.config["data.train_share"]
        score = record.seed + {"A": 80 - 100 * noise, "B": 60 - 20 * noise}[record.variant]
        done = save_finished_result(plan.store, record, make_query_results(score), epoch=1)
        metrics = done.metrics | {"last_epoch": summarize_queries(make_query_results(score - 5))}
        plan.store.save_record(
            done.copy_with(metrics=metrics if validated else {"test": metrics["test"]})
        )
    cli("report", path)
    return Path("reports/suite/README.md").read_text()


def test_report_has_one_curve_per_variant_and_no_best_noise_rate(cli):
    text = generate_report(cli, vary={"data.noise": [0, 0.5]})
    means = [
        [cell.split(" ±")[0] for cell in row.values()] for row in read_report_table("robustness")
    ]
    assert [*read_report_table("robustness")[0]] == [
        "Method",
        "0% best",
        "0% last",
        "50% best",
        "50% last",
    ]
    assert means == [
        ["A", "81.00", "76.00", "31.00", "26.00"],
        ["B", "61.00", "56.00", "51.00", "46.00"],
    ]
    verdicts = [
        (r["Noise rate"], r["Method"], r["Verdict"])
        for r in read_report_table("robustness-metrics")
    ]
    assert verdicts == [
        ("0%", "A", "baseline"),
        ("0%", "B", "worse"),
        ("50%", "A", "baseline"),
        ("50%", "B", "better"),
    ]
    assert "chosen best" not in text and "Sensitivity" not in text
    latex = Path("reports/suite/robustness-metrics.tex").read_text()
    assert r"\textbf{81.00}" in latex and r"\textbf{51.00}" in latex
    assert Path("reports/suite/robustness-curve.pdf").exists()


def test_single_variant_uses_first_share_as_baseline_and_shows_last_epoch(cli):
    vary = {"data.train_share": [1, 0.5]}
    generate_report(cli, validated=False, variants={"A": {}}, vary=vary, reports="sensitivity")
    assert [*read_report_table("robustness")[0]] == ["Method", "100% last", "50% last"]
    assert [row["Verdict"] for row in read_report_table("robustness-metrics")] == [
        "baseline",
        "worse",
    ]


def test_second_swept_setting_gets_separate_curves_or_report(cli):
    single_variant = {"variants": {"A": {}}, "seeds": [0]}
    generate_report(
        cli, grid={"data.noise": [0, 0.5], "model.lambda": [0.1, 0.2]}, **single_variant
    )
    assert [row["Method"] for row in read_report_table("robustness")] == [
        "A, lambda=0.1",
        "A, lambda=0.2",
    ]
    text = generate_report(
        cli, vary={"data.noise": [0, 0.5], "model.lambda": [0.1, 0.2]}, **single_variant
    )
    assert re.findall("the best is ([\\d.]+),", text) == ["0.1"]
    assert [row["Method"] for row in read_report_table("robustness")] == ["A"]


def test_report_marks_unfinished_trials_as_missing(cli):
    np.save("n.npy", np.arange(192)[::-1])
    Store("runs").create()
    cli("report", write_people_suite(vary={"data.noise_index": [None, "n.npy"]}))
    assert read_report_table("robustness") == [
        {"Method": "deaan", "none best": "missing", "n.npy best": "missing"}
    ]
