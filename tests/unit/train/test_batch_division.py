"""Losses that depend on the batch division are rejected. test_ranks.py covers multiple workers."""

from pathlib import Path
from typing import get_args

import pytest
from torch.testing import assert_close

from harness.errors import TrialError
from harness.registry import Registry
from harness.store.store import Store
from harness.train.execute import execute_job
from support import suites
from support.divided import Dependent, Independent
from support.models import DIVIDED, plan_model_job, train_and_read_state


def plan_job(loss, micro_batch):
    settings = {"model.loss": loss, "train.micro_batch": micro_batch}
    return suites.plan_suite(suites.write_tiny_suite(settings=settings, **DIVIDED)).trials[0].job


def run_job(job):
    list(execute_job(job, Store("runs")))
    return Store("runs").reload_record(job.record)


@pytest.mark.parametrize("micro_batch", [1, 4])
@pytest.mark.parametrize("loss", get_args(Dependent))
@pytest.mark.slow
def test_loss_that_depends_on_the_division_is_rejected(loss, micro_batch):
    with pytest.raises(TrialError, match=r"train.micro_batch divides.*'term' is.*batch.gather"):
        run_job(plan_job(loss, micro_batch))


def test_any_loss_is_accepted_when_the_batch_is_not_divided():
    assert run_job(plan_job("local negatives", None)).state == "done"


@pytest.mark.parametrize("loss", get_args(Independent))
def test_loss_that_does_not_depend_on_the_division_trains(loss, caplog):
    assert run_job(plan_job(loss, 2)).state == "done"
    assert ("Cannot check" in caplog.text) == (loss == "needs training mode")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in Registry().models.list_names() if n != "clip-zero-shot"]
)
def test_built_in_models_pass_the_check(name, caplog):
    settings = {"train.epochs": 2, "train.steps_per_epoch": 1, "train.micro_batch": 16}
    assert run_job(plan_model_job(name, settings)[0]).state == "done"
    assert "Cannot check" not in caplog.text


def test_check_does_not_change_the_result(monkeypatch):
    job = plan_job("noisy", 2)
    checked = train_and_read_state(job, Store("checked"))
    monkeypatch.setattr("harness.train.loop.check_batch_division", lambda *_: None)
    assert_close(checked, train_and_read_state(job, Store("unchecked")), rtol=0, atol=0)


def test_template_without_gather_fails_with_the_remedy(cli):
    source = (suites.SUITES / "my_model.py").read_text()
    Path("ungathered.py").write_text(source.replace("batch.gather(", "("))
    settings = {"train.micro_batch": 2, "train.batch_size": 16, "train.epochs": 1}
    path = suites.write_tiny_suite(
        plugins=["ungathered.py"], model="my-model", datasets=["toy-pedes"], settings=settings
    )
    assert "through batch.gather" in cli("run", path, "--debug", status=1).err
    assert [trial["state"] for trial in cli("plan", path, "--json").json] == ["failed"]
