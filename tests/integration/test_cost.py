"""Tests of parameter counts, FLOPs and latency, including results stored without them."""

import json
from pathlib import Path

import pytest

from harness.data.prepare import PreparedDataset
from harness.evaluation.cost import get_hardware_name, measure_inference
from harness.evaluation.scoring import ModelScorer
from harness.store.record import METRICS, InferenceCost
from harness.store.store import Store
from harness.utils import devices
from support import suites
from support.models import TWO_STAGES, plan_model_job, run_trials
from support.results import make_query_results, save_finished_result, write_people_suite
from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")


def measure_model(name, settings=None):
    job, _ = plan_model_job(name, settings)
    data = PreparedDataset(job.data, job.get_needs())
    info = data.get_info()
    device = devices.get_default_device()
    model = devices.move_to_device(job.load_settings().build(info), device)
    return model, measure_inference(
        ModelScorer(model, info.vocabulary, device), data.splits["test"]
    )


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_transformer_flops_match_formula_and_exclude_training_heads():
    model, cost = measure_model("irra")
    width = 32
    patches = 6 * 2

    def count_tower_flops(tokens):
        """Count attention for all tokens, and the MLP and the projection for the global token."""
        attention = tokens * (4 * width**2 + 2 * tokens * width)
        return 2 * (attention + 8 * width**2 + width**2)

    assert cost.image_flops == 2 * patches * (3 * 8 * 8) * width + count_tower_flops(patches + 1)
    assert cost.caption_flops == count_tower_flops(cost.caption_tokens)
    assert (
        cost.parameters
        == count_parameters(model.image) + count_parameters(model.text)
        < count_parameters(model)
    )
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_recurrent_encoder_flops_are_counted():
    model, cost = measure_model("cdgcn-bigru")
    layers = [module for name, module in model.named_modules() if name.endswith(".gru")]
    weight_count = sum(
        parameter.numel() for parameter in layers[0].parameters() if parameter.ndim == 2
    )
    assert cost.caption_flops >= 2 * weight_count * cost.caption_tokens


@pytest.mark.slow
def test_trial_records_parameter_counts_inference_cost_and_hardware():
    keys = {"vary": {"test.rerank": [0, 4]}, "seeds": [0, 1], "ensemble": 2}
    records = run_trials(
        suites.write_tiny_suite(settings={"train.freeze": ["image.*"]}, **keys, **TWO_STAGES)
    )
    base, _, ensemble, reranked, *_ = records
    image = 64 * 32 + 32
    classifier = 32 * 7 + 7
    second_stage = 32
    total_parameters = base.cost.parameters
    assert base.cost.trained_parameters == total_parameters - image - second_stage
    assert base.inference.parameters == total_parameters - classifier - second_stage
    assert reranked.inference.parameters == total_parameters - classifier
    assert (base.inference.image_flops, base.inference.image_embedding) == (2 * 8 * 64 * 32, 32)
    assert (base.inference.rerank_flops, reranked.inference.rerank_flops) == (0, 4 * 2 * 32)
    assert ensemble.inference.image_flops == 2 * base.inference.image_flops
    assert base.inference.hardware == get_hardware_name(devices.get_default_device())
    assert base.inference.gallery == 10 and base.inference.query_seconds > 0


def test_cost_that_omits_second_stage_is_measured_again(cli):
    path = suites.write_tiny_suite(settings={"test.rerank": 4}, reports="cost", **TWO_STAGES)
    record = run_trials(path)[-1]
    assert not suites.plan_suite(path).get_pending_trials()
    record_file = Path("runs/trials", record.trial, "record.json")
    content = json.loads(record_file.read_text())
    del content["inference"]["rerank_flops"], content["checksum"]
    record_file.write_text(json.dumps(content))
    assert [t.record.retest_of for t in suites.plan_suite(path).get_pending_trials()] == [
        record.trial
    ]
    cli("run", path, "--debug")
    assert float(read_report_table("inference")[0]["GFLOPs re-ranking"]) == 4 * 2 * 32 / 1e9


def test_cost_table_uses_conventional_units_and_names_hardware(cli):
    path = write_people_suite(
        variants={"A": {}, "B": {"model.kappa": 0.1}}, reports=["ablation", "cost"]
    )
    plan = suites.plan_suite(path)
    plan.store.create()
    for record in (trial.record for trial in plan.trials):
        inference = InferenceCost(
            parameters=149_620_000,
            image_flops=34_400_000_000,
            caption_flops=1_234_000,
            caption_tokens=24,
            image_embedding=512,
            caption_embedding=512,
            query_seconds=[0.004, 0.005, 0.5][record.seed],
            gallery=3074,
            hardware="Card & Co",
        )
        done = save_finished_result(plan.store, record, make_query_results(50), inference=inference)
        cost = done.cost.model_copy(update={"trained_parameters": 1_500_000})
        plan.store.save_record(done.copy_with(cost=cost))
    cli("report", path)
    assert [*read_report_table("inference")[0].values()] == [
        "A",
        "1.50",
        "150",
        "34.4",
        "0.00123",
        "512",
        "5.00",
    ]
    assert r"Timed on Card \& Co." in Path("reports/suite/inference.tex").read_text()
    assert read_report_table("trials")[0]["inference.hardware"] == "Card & Co"


def save_in_legacy_format(store, record):
    """Store `record` without the metrics, inference cost and top-1 results added after 0.2.0."""
    legacy_fields = ("rank", "ap", "inp", "identity")
    queries = {
        k: v for k, v in store.load_queries(record).items() if k.split(".")[1] in legacy_fields
    }
    test = record.metrics["test"]
    test = test | {
        direction: {name: test[direction][name] for name in METRICS} for direction in ("t2i", "i2t")
    }
    record = record.copy_with(inference=None, metrics={"test": test, "val": record.metrics["val"]})
    store.save_record(store.save_queries(record, queries))


@pytest.mark.slow
def test_older_trial_gets_new_metric_and_cost_from_stored_weights(cli, monkeypatch):
    (trained,) = run_trials(suites.write_tiny_suite())
    command = ("failures", trained.trial, "--json", "--plugin", suites.TINY)
    expected_failures = cli(*command).json
    save_in_legacy_format(Store("runs"), trained)
    monkeypatch.setattr("harness.train.loop.Trainer.run", None)
    assert [trial["state"] for trial in cli("plan", suites.write_tiny_suite(), "--json").json] == [
        "done"
    ]
    assert cli(*command).json == expected_failures
    assert "cannot be recomputed: The model tiny is not installed" in cli(*command[:3]).err

    path = suites.write_tiny_suite(reports="cost", tables={"mine": {"metrics": ["mAP@R"]}})
    assert cli("run", path, "--debug").err.count(": done.") == 1
    assert ": done." not in cli("run", path, "--debug").err
    assert (
        read_report_table("mine")[0]["t2i mAP@R"]
        == f"{trained.metrics['test']['t2i']['mAP@R']:.2f}"
    )
    assert read_report_table("inference")[0]["Embedding"] == "32"
    cli("report")
    assert len(read_report_table("board", "reports/leaderboard")) == 1
