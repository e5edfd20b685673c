"""The training loop, run in the test process."""

import errno
import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import harness
from harness.evaluation.protocols import Evaluation
from harness.registry import Registry
from harness.store.record import COLLAPSED_NOTE
from harness.store.store import CHECKPOINT_FILE, WEIGHTS_FILE, Store
from harness.sweep.trackers import export_events
from harness.train import checkpoint
from harness.train.engine import Engine
from harness.train.execute import execute_job
from harness.train.loop import Trainer
from harness.train.optim import compute_lr_factor
from harness.train.step import Step
from harness.train.weights import Weights
from support import layouts, suites
from support.models import CPU, build_job, plan_model_job
from support.results import make_query_results, summarize_queries


def plan_tiny_job(**settings):
    return suites.plan_suite(suites.write_tiny_suite(settings=settings)).trials[0].job


def run_to_completion(job, store):
    list(execute_job(job, store))
    record = store.reload_record(job.record)
    return record, Weights.read(record, store).state


def interrupt_job(job, store, after):
    with closing(execute_job(job, store)) as steps:
        next(progress for progress in steps if progress.epochs > after)


@pytest.mark.parametrize("stages", [(0, 0), (2, 2), (1, 0)])
@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(stages):
    settings = {
        "train.epochs": 4,
        "model.dropout": 0.2,
        "train.warmup_epochs": 3,
        "train.weight_decay": 0.1,
    }
    before, after = (plan_tiny_job(**settings, **{"train.zero_stage": stage}) for stage in stages)
    uninterrupted, weights = run_to_completion(before, Store("whole"))
    interrupt_job(before, Store("broken"), after=2.3)
    resumed, resumed_weights = run_to_completion(after, Store("broken"))
    tolerances = {"rtol": 0, "atol": 0} if stages[0] == stages[1] else {}
    assert_close(resumed_weights, weights, **tolerances)
    assert (resumed.metrics, resumed.epoch) == (uninterrupted.metrics, uninterrupted.epoch)
    assert not Path(Store("broken").get_directory(resumed).get_path(CHECKPOINT_FILE)).exists()


def test_group_learning_rates_keep_ratio_through_warmup_and_resume():
    built = build_job(
        plan_model_job(
            "deaan",
            {
                "train.lr": 1e-5,
                "model.new_lr_scale": 100,
                "train.epochs": 4,
                "train.warmup_epochs": 2,
            },
        )[0]
    )

    def build_engine():
        return Engine(Step(built.model, built.build_augmenter(), "fp32"), built.job.train, 2, CPU)

    def iter_learning_rates(engine, steps):
        for _ in range(steps):
            engine.backward(*built.load_raw_batch())
            engine.update_parameters()
            yield [group["lr"] for group in engine.optimizer.param_groups]

    first = build_engine()
    learning_rates = list(iter_learning_rates(first, 3))
    second = build_engine()
    second.resume(first.get_moments(), 3)
    learning_rates += iter_learning_rates(second, 3)
    factors = [0.1, 0.325, 0.55, 0.775, 1, (1 + np.cos(np.pi / 4)) / 2]
    np.testing.assert_allclose(learning_rates, np.outer(factors, [1e-5, 1e-3]))


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize(("optimizer", "clip"), [("adam", 0), ("adamw", 0.05)])
def test_engine_matches_reference_pytorch_optimizer(optimizer, clip, stage):
    recipe = {
        "optimizer": optimizer,
        "clip_norm": clip,
        "weight_decay": 0.3,
        "schedule": "constant",
        "epsilon": 0.1,
        "beta2": 0.9,
        "zero_stage": stage,
    }
    job = plan_tiny_job(**{f"train.{key}": value for key, value in recipe.items()})
    built, reference = build_job(job), build_job(job)
    engine = Engine(Step(built.model, built.build_augmenter(), "fp32"), job.train, 9, CPU)
    groups = [
        {"params": reference.model.image.parameters()},
        {"params": reference.model.words.parameters(), "lr": 0.02},
    ]
    reference_optimizer = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer](
        groups, 0.01, betas=(0.9, 0.9), eps=0.1, weight_decay=0.3
    )
    for _ in range(3):
        engine.backward(*built.load_raw_batch())
        engine.update_parameters()
        reference_optimizer.zero_grad()
        reference.model.losses(reference.load_batch())["contrast"].backward()
        torch.nn.utils.clip_grad_norm_(reference.model.parameters(), clip or np.inf)
        reference_optimizer.step()
    assert_close(built.model.state_dict(), reference.model.state_dict())


def test_step_schedule_divides_by_ten():
    train = plan_tiny_job(**{"train.schedule": "step", "train.epochs": 40}).train
    assert [compute_lr_factor(train, epoch) for epoch in (0, 14.9, 15, 30)] == pytest.approx(
        [1, 1, 0.1, 0.01]
    )


@pytest.mark.parametrize("validation", [True, False])
def test_epoch_is_selected_on_validation_and_not_on_test(monkeypatch, validation):
    scripted, checksums = {"val": [50, 60, 55], "test": [58, 57, 63]}, []

    def evaluate(self, name):
        """Return the scripted score for the epoch whose weights are loaded."""
        checksum = self.scoring.model.image.weight.sum().item()
        checksums.extend({checksum} - set(checksums))
        queries = make_query_results(scripted[name][checksums.index(checksum)])
        return Evaluation(queries, summarize_queries(queries), False)

    monkeypatch.setattr(Trainer, "evaluate", evaluate)
    settings = {"train.epochs": 3, "train.best_test_epoch": True, "data.val": 10 * validation}
    record, _ = run_to_completion(plan_tiny_job(**settings), Store("runs"))
    assert (record.epoch, record.metrics["test"]["t2i"]["R@1"]) == (
        (2, 57) if validation else (3, 63)
    )
    assert record.metrics["best_test_epoch"]["t2i"]["R@1"] == 63
    assert ("best validation" if validation else "last epoch") in record.selection


@pytest.mark.slow
def test_out_of_memory_and_a_full_disk_fail_one_trial_with_the_cause(cli, monkeypatch):
    path = suites.write_tiny_suite(
        variants={"memory": {"model.fault": "memory"}, "disk": {"model.width": 7}, "fine": {}}
    )
    write = checkpoint.write_tensors

    def write_with_disk_full(file, tensors, header):
        if tensors["latest/image.bias"].shape == (7,):
            file.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, tensors, header)

    monkeypatch.setattr(checkpoint, "write_tensors", write_with_disk_full)
    cli("run", path, "--debug", status=1)
    memory, disk, successful = cli("results", path, "--json").json
    assert "memory" in memory["error"] and memory["config"]["train.batch_size"] == 16
    assert "No space left" in disk["error"] and successful["state"] == "done"
    assert not list(Path("runs").rglob("*.draft")) and not list(Path("runs").rglob(CHECKPOINT_FILE))
    assert "Traceback" in Path(memory["log"]).read_text() and memory["log"] in cli("results").out

    monkeypatch.setattr(checkpoint, "write_tensors", write)
    cli("run", path, "--debug", status=1)
    assert [trial["state"] for trial in cli("plan", path, "--json").json] == [
        "failed",
        "done",
        "done",
    ]


def test_run_checks_the_free_space_first(cli):
    output = cli(
        "run", suites.write_tiny_suite(settings={"model.width": 10**11}), "--debug", status=2
    ).err
    assert "Not enough space" in output and cli("results", "--json").json == []


@pytest.mark.slow
def test_collapse_under_hardest_negatives_is_flagged(cli):
    """With captions unrelated to their images, only collapse lowers the hardest-negative loss."""
    root = layouts.write_precomputed_layout("d", count=60)
    np.save(
        root / "train_ims.npy",
        np.random.default_rng(0).permutation(np.load(root / "train_ims.npy")),
    )
    settings = {
        "joint_width": 16,
        "word_width": 8,
        "all_negatives_epochs": 0,
        "text_encoder": "bigru",
        "pooling": "mean",
    }
    train = {"epochs": 6, "lr": 0.02, "batch_size": 64}
    path = suites.write_suite(
        model="vse",
        datasets=[{"name": "f30k-precomp", "root": "d"}],
        settings={"model": settings, "train": train},
    )
    assert "collapsed" in cli("run", path, "--debug").out
    assert COLLAPSED_NOTE in cli("results", "--json").json[0]["notes"]


def test_init_from_trial_or_file_keeps_weights_and_vocabulary(cli):
    cli("run", suites.write_tiny_suite(), "--debug")
    (first,) = cli("results", "--json").json
    file = Path(f"runs/trials/{first['trial']}/{WEIGHTS_FILE}")
    path = suites.write_tiny_suite("next.yaml", settings={"train.epochs": 0, "data.train": 3})
    cli("run", path, "--debug", "--set", f"train.init_from={first['trial'][:8]}")
    (second,) = cli("plan", path, "--json", "--set", f"train.init_from={file}").json
    assert second["state"] == "done" and second["metrics"]["test"] == first["metrics"]["test"]


def test_init_from_rejects_tensors_of_another_shape(cli):
    safetensors.torch.save_file({"image.bias": torch.zeros(5)}, "odd.safetensors")
    path = suites.write_tiny_suite(settings={"train.epochs": 0})
    output = cli("run", path, "--debug", "--set", "train.init_from=odd.safetensors", status=1).err
    assert "does not fit the model" in output


def test_init_from_rejects_file_without_named_tensors(cli):
    torch.save({}, "pickled.pt")
    path = suites.write_tiny_suite(settings={"train.epochs": 0})
    output = cli("run", path, "--debug", "--set", "train.init_from=pickled.pt", status=2).err
    assert "has no named tensors" in output


@pytest.mark.slow
def test_ensembles_cross_dataset_and_fold_evaluations_reuse_trained_weights(cli, monkeypatch):
    monkeypatch.setattr("harness.evaluation.protocols.COCO_TEST_IMAGES", 10)
    layouts.write_precomputed_layout("data/coco_precomp", ("train", "dev", "testall"), count=10)
    layouts.write_precomputed_layout("data/f30k_precomp", count=6, seed=1)
    keys = {
        "plugins": str(suites.TINY),
        "model": "tiny",
        "seeds": [0, 1],
        "datasets": "coco-precomp",
    }
    cli("run", suites.write_suite(**keys), "--debug")
    trained = cli("results", "--json").json
    evaluation_keys = {
        "datasets": [{"name": "coco-precomp", "protocol": ["5k", "five-fold"]}],
        "test_on": "f30k-precomp",
        "ensemble": 2,
    }
    output = cli("run", suites.write_suite(**keys | evaluation_keys), "--debug").out
    all_trials = cli("results", "--json").json
    assert [trial for trial in all_trials if trial["kind"] == "trained"] == trained
    assert (
        len(all_trials) == 9
        and "coco-precomp to f30k-precomp" in output
        and "tiny (ensemble)" in output
    )

    models = [harness.load(trial["trial"], plugins=[suites.TINY]) for trial in trained]
    for trial in all_trials:
        root, target = Path(trial["target"]["root"]), trial["target"]
        stem = "testall" if target["name"] == "coco-precomp" else "test"
        inputs = (
            (root / f"{stem}_caps.txt").read_text().split("\n"),
            np.load(root / f"{stem}_ims.npy"),
        )
        members = trial["member_seeds"] or [trial["seed"]]
        np.save("s.npy", np.mean([models[seed].score(*inputs) for seed in members], 0))
        external_metrics = cli(
            "score", target["name"], "--scores", "s.npy", "--protocol", target["protocol"], "--json"
        ).json
        assert external_metrics["t2i"] == pytest.approx(trial["metrics"]["test"]["t2i"])


def test_results_from_older_code_are_kept_labelled_and_used_only_on_request(cli):
    path = suites.write_tiny_suite()
    plan = suites.plan_suite(path)
    job = plan.trials[0].job
    plan.store.create()
    old, _ = run_to_completion(
        replace(job, record=job.record.copy_with(trial="told", pipeline=0)), plan.store
    )
    planned = cli("plan", path, "--json")
    assert planned.json[0]["state"] == "new" and "--accept-old-code" in planned.err
    assert "Older code" in cli("run", path, "--accept-old-code").out
    assert [(trial["trial"], trial["outdated"]) for trial in cli("results", "--json").json] == [
        (old.trial, True)
    ]
    assert "older code" in cli("report").out


def test_learning_curves_are_exported_to_tensorboard_once():
    job, store = plan_tiny_job(**{"train.epochs": 3}), Store("runs")
    interrupt_job(job, store, after=1)
    export_events(store, job.record, 0)
    record, _ = run_to_completion(job, store)
    export_events(store, job.record, 0)
    (event_directory,) = Path("runs/tensorboard").iterdir()
    events = EventAccumulator(str(event_directory)).Reload().Scalars("loss/contrast")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx(
        [p.losses["contrast"] for p in store.load_curve(record)]
    )


_MINIMAL_IMPORTS_SCRIPT = """
import pickle, sys
sys.modules.update(dict.fromkeys(["ray", "spacy", "polars", "rattler"]))
from harness.store.store import Store
from harness.train.execute import execute_job
list(execute_job(pickle.load(open("job", "rb")), Store("runs")))
"""


@pytest.mark.slow
def test_prepared_trial_needs_neither_ray_spacy_nor_polars():
    import pickle

    job = plan_model_job("deaan")[0]
    build_job(job)
    Path("job").write_bytes(pickle.dumps(job))
    subprocess.run([sys.executable, "-c", _MINIMAL_IMPORTS_SCRIPT], check=True)
    assert Store("runs").reload_record(job.record).state == "done"


@pytest.mark.slow
def test_longer_run_distinguishes_colour_swapped_twins(cli):
    # This small model converges more slowly at the paper's temperature of 0.02.
    settings = {"model.encoder_layers": 2, "model.temperature": 0.07, "data.twins": 1}
    settings |= {"train.epochs": 20, "train.schedule": "constant", "data.val": 0}
    path = suites.write_suite(extends=str(suites.SUITES / "small.yaml"), seeds=0, settings=settings)
    cli("run", path, "--debug")
    (trial,) = suites.plan_suite(path).trials
    split = trial.job.data.open_source().get_split("test")
    scores = harness.load(trial.record.trial).score(split.captions, split.images)
    identity_scores = scores.reshape(len(scores), 100, -1).mean(2)
    rows, identities = np.arange(len(scores)), split.identities[split.caption_images]
    accuracy = (
        identity_scores[rows, identities] > identity_scores[rows, identities ^ 1]
    ).mean()  # twins have adjacent ids
    print(f"Twins told apart: {accuracy:.1%}")
    assert accuracy >= 0.7


@pytest.mark.parametrize("name", Registry().models.list_names())
@pytest.mark.slow
def test_losses_match_recorded_values_for_pipeline_version(name):
    """After an intended change of results, record the new losses and increment the version.

    Increment PIPELINE_VERSION or, for model code, the module revision (scripts/release_models.py).
    """
    from harness.versions import PIPELINE_VERSION

    job, store = (
        plan_model_job(name, {"train.epochs": 2, "train.steps_per_epoch": 2})[0],
        Store("runs"),
    )
    record, _ = run_to_completion(job, store)
    actual = [loss for point in store.load_curve(record) for loss in point.losses.values()] + [
        record.metrics["test"]["t2i"]["mAP"]
    ]
    recorded = json.loads((suites.REPOSITORY / "tests/fixtures/losses.json").read_text())
    assert actual == pytest.approx(recorded[str(PIPELINE_VERSION)][name], rel=2e-3), actual


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (2, True)])
@pytest.mark.slow
def test_each_precision_and_zero_stage_lowers_the_loss(precision, stage, offload):
    settings = {"train.precision": precision, "train.zero_stage": stage, "train.offload": offload}
    store = Store("runs")
    record, _ = run_to_completion(plan_tiny_job(**settings, **{"train.epochs": 4}), store)
    first, *_, last = (point.losses["contrast"] for point in store.load_curve(record))
    assert last < 0.75 * first
