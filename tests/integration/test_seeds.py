"""Tests of adaptive seed counts, `seeds: {min, max}`."""

from collections import Counter
from pathlib import Path

import pytest

from support import suites
from support.results import fill_store, write_people_suite
from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")
VARIANTS = {"base": {}, "same": {"model.dair": False}, "far": {"model.bitc": False}}


def get_score(record):
    return {"base": 40, "same": 40, "far": 80}[record.variant] + record.seed % 3


def count_trials(plan):
    return Counter(trial.record.variant for trial in plan.trials)


def complete_rounds(path, get_score=get_score):
    rounds = []
    while (plan := suites.plan_suite(path)).get_pending_trials():
        rounds.append(count_trials(plan))
        fill_store(plan, get_score)
    return rounds


def test_only_undecided_rows_and_baseline_get_more_seeds(cli):
    path = write_people_suite(variants=VARIANTS, seeds={"min": 3, "max": 5})
    assert "up to 6 more trials" in cli("plan", path).out
    assert complete_rounds(path) == [{"base": n, "same": n, "far": 3} for n in (3, 4, 5)]
    assert "stopping at any of 3 to 5 seeds" in cli("report", path).out
    assert [(row["Seeds"], row["Verdict"]) for row in read_report_table("ablation")] == [
        ("5", "baseline"),
        ("5", "within noise"),
        ("3", "better"),
    ]


def test_seeds_stop_when_all_rows_are_decided_despite_extra_stored_results():
    fill_store(
        suites.plan_suite(write_people_suite(variants=VARIANTS, seeds=list(range(8)))), get_score
    )
    path = write_people_suite(variants=VARIANTS, seeds={"min": 3, "max": 8}, margin=10)
    assert count_trials(suites.plan_suite(path)) == dict.fromkeys(VARIANTS, 3)


def test_row_with_failed_seed_gets_no_more_seeds_and_blocks_no_other_row():
    path = write_people_suite(
        variants=VARIANTS | {"bad": {"model.tsitc": False}}, seeds={"min": 3, "max": 4}
    )
    plan = suites.plan_suite(path)
    fill_store(
        plan, lambda record: 40 + record.seed if record.variant == "bad" else get_score(record)
    )
    plan.store.get_directory(plan.trials[-1].record).remove_all()
    plan.store.save_record(plan.trials[-1].record.copy_with(state="failed", error="NaN"))
    assert count_trials(suites.plan_suite(path)) == {"base": 4, "same": 4, "far": 3, "bad": 3}


def test_prune_keeps_later_seeds_while_new_row_is_pending(cli):
    seeds = {"min": 3, "max": 5}
    complete_rounds(write_people_suite(variants=VARIANTS, seeds=seeds))
    for directory in Path("runs/trials").iterdir():
        (directory / "weights.safetensors").write_text("weights")
    path = write_people_suite(variants=VARIANTS | {"new": {"model.tsitc": False}}, seeds=seeds)
    assert "Nothing to remove" in cli("prune", path).out


@pytest.mark.parametrize(
    ("seeds", "message"),
    [
        ({"min": 5, "max": 3}, "below min"),
        ({"min": 1, "max": 3}, "seeds.min"),
        ({"min": 3}, "seeds.max"),
        ({"min": 3, "maxx": 5}, "Did you mean max?"),
    ],
)
def test_invalid_seed_range_is_rejected(cli, seeds, message):
    assert message in cli("plan", write_people_suite(seeds=seeds), status=2).err


@pytest.mark.slow
def test_run_completes_all_rounds_and_rerun_trains_nothing(cli):
    variants = {"base": {}, "near": {"model.width": 9}}
    keys = {"variants": variants, "seeds": {"min": 2, "max": 4}, "ensemble": 2}
    path = suites.write_tiny_suite(settings={"train.epochs": 1}, **keys)
    assert cli("run", path, "--debug").err.count(": done.") == 12
    assert [row["Seeds"] for row in read_report_table("ablation")] == ["4", "2", "4", "2"]
    assert ": done." not in cli("run", path, "--debug").err
