"""Stored weights are evaluated with the settings used to train them."""

from dataclasses import replace

import pytest

import harness
from harness.errors import TrialError
from harness.store.store import Store
from harness.train.execute import execute_job
from support.models import plan_model_job

EARLIER_DEFAULTS = {
    "cdgcn-bigru": {"model.bigru_projection": False},
    "irra": {"model.resize_filter": "bicubic", "model.interaction_init": "pytorch"},
}


def run_job(job):
    list(execute_job(job, Store("runs")))
    return Store("runs").reload_record(job.record)


def train_with_earlier_defaults(name):
    """Train model `name` for one step, omitting newer settings from the record and the weights."""
    job, _ = plan_model_job(name, EARLIER_DEFAULTS[name] | {"train.steps_per_epoch": 1})
    added = {"bigru_projection", "interaction_init"}
    model = {key: value for key, value in job.model.items() if key not in added}
    config = {k: v for k, v in job.record.config.items() if k.removeprefix("model.") not in added}
    return run_job(replace(job, model=model, record=job.record.copy_with(config=config)))


@pytest.mark.parametrize("name", EARLIER_DEFAULTS)
def test_weights_trained_with_earlier_defaults_keep_their_metrics(name):
    trained = train_with_earlier_defaults(name)
    job, _ = plan_model_job(name)
    retested = run_job(replace(job, reused_record=trained))
    evaluated = run_job(replace(job, record=job.record.copy_with(members=[trained.trial])))
    assert retested.metrics["test"] == evaluated.metrics["test"] == trained.metrics["test"]
    loaded = harness.load(trained.trial).model.settings.model_dump()
    assert EARLIER_DEFAULTS[name].items() <= {f"model.{k}": v for k, v in loaded.items()}.items()


def test_ensemble_of_members_with_different_inputs_is_rejected():
    earlier = train_with_earlier_defaults("irra")
    job, _ = plan_model_job("irra", {"train.steps_per_epoch": 1})
    members = [earlier.trial, run_job(job).trial]
    with pytest.raises(TrialError, match=r"different inputs.*bilinear.*bicubic"):
        run_job(replace(job, record=job.record.copy_with(members=members)))
