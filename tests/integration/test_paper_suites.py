"""End-to-end tests of the paper suites, reduced with `--set`, on synthetic native-layout data."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest

from harness.reporting.published import find_published_counterpart
from harness.store.record import SplitProvenance
from harness.suite.loader import load_suite
from harness_models.speed.suite_steps import SUITE_STEP_COUNTS
from support import layouts, suites

PAPERS = suites.SUITES / "papers"
COMMON = (
    "seeds=[0,1] train.epochs=1 train.batch_size=4 train.steps_per_epoch=1 model.pretrained=false"
)
COMMON += (
    " model.vocabulary=compact model.encoder_width=8 model.encoder_heads=1 model.encoder_layers=1"
)
SIZE_OVERRIDES = {
    "deaan": f"{COMMON} model.image_size=[32,16] model.interaction_layers=1 model.selection_width=8",
    "cdgcn": f"{COMMON} model.joint_width=8 model.word_width=8",
}


@pytest.mark.slow
@pytest.mark.parametrize(("paper", "numbers"), [("deaan", range(3, 7)), ("cdgcn", range(1, 10))])
def test_every_table_runs_and_shared_trials_are_trained_once(cli, paper, numbers, monkeypatch):
    monkeypatch.setattr("harness.evaluation.protocols.COCO_TEST_IMAGES", 10)
    monkeypatch.setattr("harness.evaluation.cost._MAX_TIMED_QUERIES", 1)
    for name in ("CUHK-PEDES", "ICFG-PEDES", "RSTPReid"):
        layouts.write_person_search(f"data/{name}", name.lower())
    layouts.write_precomputed_layout("data/f30k_precomp", repeat=5)
    layouts.write_precomputed_layout(
        "data/coco_precomp", ("train", "dev", "test", "testall"), count=10, seed=1
    )
    paths = [PAPERS / f"{paper}-table{number}.yaml" for number in numbers]
    assert set(paths) == set(PAPERS.glob(f"{paper}-*.yaml"))

    planned_trials, run_count = [], 0
    for path in paths:
        size_options = [
            argument
            for assignment in SIZE_OVERRIDES[paper].split()
            for argument in ("--set", assignment)
        ]
        run_count += cli("run", path, "--debug", *size_options).err.count(": done.")
        planned_trials += cli("plan", path, "--json", *size_options).json
        report = Path("reports", path.stem, "README.md").read_text()
        assert "±" in report and "Incomplete" not in report and "Generated" not in report
    assert {trial["state"] for trial in planned_trials} == {"done"}
    assert run_count == len({trial["trial"] for trial in planned_trials}) < len(planned_trials)


def test_suites_use_paper_recipes():
    def get_config(name, index=-1):
        return suites.plan_suite(PAPERS / f"{name}.yaml").trials[index].record.config

    deaan = {
        "train.epochs": 60,
        "train.batch_size": 64,
        "train.lr": 1e-5,
        "model.new_lr_scale": 100,
    }
    deaan |= {
        "model.lambda": 0.3,
        "model.kappa": 0.4,
        "model.image_size": [384, 128],
        "model.context_length": 77,
    }
    assert deaan.items() <= get_config("deaan-table4").items()
    cdgcn = {
        "train.epochs": 30,
        "train.batch_size": 128,
        "model.joint_width": 1024,
        "train.clip_norm": 2,
    }
    assert (cdgcn | {"model.alpha": 0.06, "train.lr": 2e-4}).items() <= get_config(
        "cdgcn-table1"
    ).items()
    assert (cdgcn | {"model.alpha": 0.1, "train.lr": 5e-4}).items() <= get_config(
        "cdgcn-table3"
    ).items()


@pytest.mark.parametrize("number", range(1, 10))
def test_cdgcn_tables_use_ensembles_as_in_paper(number):
    suite = load_suite(PAPERS / f"cdgcn-table{number}.yaml", []).suite
    assert (suite.ensemble == 2) == (number <= 5)


def make_identity_mapping(*names):
    return {name: name for name in names}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "deaan-table3",  # TBPS-CLIP has none, since ours is simplified
            make_identity_mapping(
                "IRRA", "RDE", "DEAAN (BiLSTM)", "DEAAN (RAN)", "Baseline (CLIP+MLM)"
            )
            | {"DEAAN": "DEAAN", "CLIP": "CLIP fine-tuned"},
        ),
        (
            "cdgcn-table1",
            make_identity_mapping("CHAN (BiGRU)", "CHAN (BERT)") | {"X-Dim (BERT)": "X-Dim"},
        ),
    ],
)
def test_paper_rows_map_to_their_published_scores(name, expected):
    records = (trial.record for trial in suites.plan_suite(PAPERS / f"{name}.yaml").trials)
    for record in (record for record in records if record.kind == "trained"):
        benchmark = record.target.name
        target = record.target.model_copy(update={"benchmark": benchmark})
        split = SplitProvenance(
            dataset=benchmark, split="train", images="", pairs=1, benchmark=benchmark
        )
        counterpart = find_published_counterpart(record.copy_with(target=target, saw=[split]))
        assert (counterpart and counterpart.method) == expected.get(record.variant), record.dataset


def test_benchmark_step_counts_match_suites():
    pairs = {"cuhk-pedes": 68_126, "icfg-pedes": 34_674, "rstpreid": 37_010}
    pairs |= {"f30k-precomp": 145_000, "coco-precomp": 566_435}
    timed_batch_sizes = {"deaan": 64, "irra": 64, "bigru": 128, "bert": 128}
    step_counts = defaultdict(Counter)
    for path in PAPERS.glob("*-table*.yaml"):
        for record in (trial.record for trial in suites.plan_suite(path).get_unique_trials()):
            if record.kind == "trained" and record.family != "blip":  # no timed model is like it
                config = record.config
                if "deaan" in path.name:
                    kind = "deaan" if record.family == "deaan" else "irra"
                else:
                    kind = config["model.text_encoder"]
                steps = pairs[record.target.name] // timed_batch_sizes[kind]
                step_counts[kind][path.stem] += steps * config["train.epochs"]
    assert step_counts == SUITE_STEP_COUNTS
