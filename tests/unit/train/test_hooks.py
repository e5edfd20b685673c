"""Model extension points: training-set passes, post-step hooks and parameter freezing."""

from contextlib import closing

import pytest
from torch.testing import assert_close

from harness.errors import InvalidInputError
from harness.store.store import Store
from harness.train.execute import execute_job
from support.emulated_graphs import emulated_gpu
from support.models import build_small_model, plan_hooked_job, train_and_read_state


def test_hook_state_is_restored_on_resume():
    job = plan_hooked_job({"data.val": 0})
    expected = train_and_read_state(job, Store("whole"))
    with closing(execute_job(job, Store("broken"))) as steps:
        next(progress for progress in steps if progress.epochs > 1.5)
    assert_close(train_and_read_state(job, Store("broken")), expected, rtol=0, atol=0)
    assert expected["weights"].std() > 0 and (expected["weights"] < 1).all()
    assert not expected["teacher.weight"].allclose(expected["image.weight"])


@pytest.mark.parametrize("assigns", [False, True])
def test_graph_reflects_hook_updates_or_falls_back_to_eager(assigns, monkeypatch):
    job = plan_hooked_job({"model.assigns": assigns, "data.val": 0})
    expected = train_and_read_state(job, Store("eager"))
    with emulated_gpu():
        assert_close(train_and_read_state(job, Store("graph")), expected, rtol=1e-3, atol=1e-4)
    level = Store("graph").reload_record(job.record).environment["fast_path"]
    assert level == "eager" if assigns else "graph" in level


def test_progress_reports_steps_and_losses_consistent_with_epoch_mean():
    job, store = plan_hooked_job({"train.epochs": 2}), Store("runs")
    step_updates = [progress for progress in execute_job(job, store) if progress.losses]
    assert [progress.step for progress in step_updates] == list(
        range(1, step_updates[0].total_steps + 1)
    )
    last_epoch_losses = [
        progress.losses["contrast"] for progress in step_updates if progress.epochs > 1
    ]
    mean = store.load_curve(job.record)[1].losses["contrast"]
    assert len(set(last_epoch_losses)) > 1 and sum(last_epoch_losses) / len(
        last_epoch_losses
    ) == pytest.approx(mean, rel=1e-4)


@pytest.mark.parametrize(
    ("patterns", "frozen"),
    [
        ("image", {"image.weight", "image.bias"}),
        (["*.bias", "words.weight"], {"image.bias", "words.weight"}),
    ],
)
def test_frozen_parameters_keep_initial_values(patterns, frozen):
    settings = {"train.freeze": patterns, "train.weight_decay": 0.1, "train.epochs": 1}
    job = plan_hooked_job(settings)
    assert job.record.trial != plan_hooked_job(settings | {"train.freeze": []}).record.trial
    after = train_and_read_state(job, Store("runs"))
    before = train_and_read_state(
        plan_hooked_job({"train.epochs": 1, "train.lr": 1e-30}), Store("before")
    )
    trainable = ("image.weight", "image.bias", "words.weight")
    assert {name for name in trainable if after[name].equal(before[name])} == frozen


def test_unmatched_freeze_pattern_is_rejected_with_suggestion():
    with pytest.raises(
        InvalidInputError, match=r"no parameter matches imag\.\*\. Did you mean image"
    ):
        list(execute_job(plan_hooked_job({"train.freeze": "imag.*"}), Store("runs")))


def test_show_lists_parameter_names_accepted_by_freeze(cli):
    output = cli("show", "irra", "--parameters", "--set", "train.freeze=text.*.bias").out
    rows = {words[0]: words[-1] for words in map(str.split, output.splitlines()) if words}
    assert rows["text.net.ln_final.bias"] == "frozen" and rows["image.net.ln_post.bias"] == "2e-05"
    assert {name for name, _ in build_small_model("irra").model.named_parameters()} <= rows.keys()
    cli("show", "irra", "--set", "train.lr=1", status=2)


@pytest.mark.parametrize("name", ["irra", "deaan", "rde", "clip", "cdgcn-bigru", "chan-bigru"])
def test_subclass_adds_a_loss_without_encoding_again(name):
    built, calls = build_small_model(name), []

    class Extended(type(built.model)):
        def loss_terms(self, batch, images, texts):
            penalty = batch.gather(texts.get("global", texts.get("tokens"))).square().mean()
            return super().loss_terms(batch, images, texts) | {"pull": penalty}

    model = Extended(built.job.load_settings(), built.info)
    for tower in (model.image, model.text):
        tower.register_forward_hook(lambda module, *_: calls.append(module))
    assert model.losses(built.load_batch())["pull"].requires_grad
    assert len(calls) == len(set(calls)) == 2
