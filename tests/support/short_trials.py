"""Two-epoch trials of any model, for comparing code paths across devices."""

from typing import NamedTuple

from harness.registry import Registry
from harness.store.record import Record
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.weights import Weights
from harness.utils.devices import get_default_device

from .models import plan_distilled_job, plan_hooked_job, plan_model_job, reads_regions

MODELS = [*Registry().models.list_names(), "distilled"]
SHORT = {"train.epochs": 2, "train.steps_per_epoch": 3, "train.batch_size": 16}


class TrialResult(NamedTuple):
    record: Record
    losses: list
    state: dict


def plan_short_job(name, **settings):
    """Return a short job for model `name` without dropout, whose masks differ between devices."""
    plugins = {"distilled": plan_distilled_job, "hooked": plan_hooked_job}
    if name in plugins:
        return plugins[name](SHORT | settings)
    without_dropout = {"model.dropout": 0} if reads_regions(name) else {}
    without_dropout |= {"model.text_dropout": 0} if name == "tbps-clip" else {}
    return plan_model_job(name, SHORT | without_dropout | settings)[0]


def run_short_trial(job, store_directory):
    store = Store(store_directory)
    list(execute_job(job, store, get_default_device()))
    record = store.reload_record(job.record)
    losses = [point.losses for point in store.load_curve(record)]
    return TrialResult(record, losses, Weights.read(record, store).state)
