"""Selection of a trial's initial weights and of the epoch whose weights are stored."""

from contextlib import closing

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from harness.data.sampling import sample_epoch_batches
from harness.settings import TrainSettings
from harness.store.record import Epoch
from harness.store.store import Store
from harness.train.execute import execute_job
from harness.train.optim import select_epoch
from harness.train.weights import Weights, copy_state
from support import suites
from support.models import build_small_model, train_and_read_state

VALIDATION_SCORES = {"R@1": [60, 50, 55, 40], "rSum": [300, 340, 320, 310]}


def plan_job(**train):
    settings = {"train": {"schedule": "constant"} | train}
    return suites.plan_suite(suites.write_tiny_suite(settings=settings)).trials[0].job


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(("select_by", "best"), [("R@1", 1), ("rSum", 2)])
@pytest.mark.slow
def test_stored_weights_are_from_best_epoch_by_selected_metric(
    monkeypatch, select_by, best, resumed
):
    shorter_job = plan_job(epochs=best)
    monkeypatch.setattr(Epoch, "get_validation_score", lambda self, by: self.epoch)
    expected = train_and_read_state(shorter_job, Store("shorter"))

    monkeypatch.setattr(
        Epoch, "get_validation_score", lambda self, by: VALIDATION_SCORES[by][self.epoch - 1]
    )
    job = plan_job(epochs=4, select_by=select_by)
    store = Store("runs")
    if resumed:
        with closing(execute_job(job, store)) as steps:
            next(progress for progress in steps if progress.epochs > 3.3)
    assert_close(train_and_read_state(job, store), expected, rtol=0, atol=0)
    assert store.reload_record(job.record).epoch == best


def test_select_epoch_uses_given_metric_and_prefers_earlier_epoch_on_tie():
    scores = [(50, 300), (60, 310), (60, 330), (55, 330)]
    curve = [
        Epoch(epoch=number, losses={}, lr=1, seconds=1, val={"t2i": {"R@1": r1}, "rSum": rsum})
        for number, (r1, rsum) in enumerate(scores, 1)
    ]
    assert select_epoch(curve, "R@1").epoch == 2
    assert select_epoch(curve, "rSum").epoch == 3


def test_identity_classifier_is_not_loaded_even_if_shape_matches():
    model = build_small_model("irra").model
    initial_state = copy_state(model)
    loaded_state = {name: torch.ones_like(tensor) for name, tensor in initial_state.items()}
    Weights(loaded_state).initialize_model(model, "earlier")
    for name, tensor in model.state_dict().items():
        assert_close(
            tensor, initial_state[name] if name.startswith("classifier.") else loaded_state[name]
        )


@pytest.mark.parametrize("sampler", ["random", "identity"])
def test_each_seed_and_epoch_gives_distinct_permutation_of_pairs(sampler):
    train = TrainSettings(batch_size=8, sampler=sampler)
    identities = np.arange(64) // 4
    orders = [
        sample_epoch_batches(identities, train, seed, epoch).ravel().tolist()
        for seed in (0, 1)
        for epoch in (0, 1)
    ]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(order) == list(range(64)) for order in orders)
