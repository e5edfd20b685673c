"""Property tests of trial ids, over every setting and over a random walk of user actions."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Annotated, Literal, get_args, get_origin
from unittest.mock import patch

import pytest
from matplotlib.figure import Figure

from harness.errors import InvalidInputError
from harness.reporting.plots.style import encode_figure, render_figure
from harness.settings import AugmentSettings, Before, TrainSettings
from harness.store.store import Store
from harness.suite import config as suite_config
from harness.train.execute import execute_job
from support import suites
from support.models import CPU, DISTILLED, REGION_SIZES, reads_regions
from support.workspace import read_report_table, write_pairs_table

pytestmark = pytest.mark.usefixtures("empty_figures")
SHORT = {"train.steps_per_epoch": 2, "train.epochs": 2, "train.batch_size": 8, "data.val": 0}
ALTERNATIVE_VALUES = {
    "train.steps_per_epoch": 1,
    "train.offload": True,
    "model.image_size": [32, 16],
    "model.clip": "ViT-B-32-quickgelu",
    "model.clip_weights": "laion400m_e32",
    "model.bert": "google-bert/bert-base-cased",
    "model.glove": "some/where/vectors.txt",
    "model.patch_size": 4,
    "model.encoder_width": 16,
    "model.encoder_heads": 4,
    "model.weights_image_size": [64, 32],
    "model.pixel_mean": [0.5, 0.5, 0.5],
    "model.pixel_std": [0.5, 0.5, 0.5],
    "model.first_table_positions": 10,
    "model.ignored_tensors": ["text.unused"],
    "model.lora_alpha": 16,
    "model.lora_targets": ["mlp"],
    "model.lora_towers": ["text"],
    "model.losses": {"sdm": 1, "triplet": 0.5},
    "train.micro_batch": 4,
    "train.freeze": ["text"],
}
EXPERIMENTS = [
    ("deaan", {}),
    ("deaan", {"model.lambda": 0, "model.tsitc": False, "model.bitc": False, "augment.words": 0}),
    ("irra", {}),
    ("clip", {}),
    ("clip", {"model.losses": "triplet"}),
    ("rde", {}),
    ("chan-bigru", {}),
    ("cdgcn", {}),
    ("cdgcn-bigru", {"model.alpha": 0}),
    ("vse", {"model.text_encoder": "bigru"}),
]


def plan_trial(name, settings):
    uses_regions = reads_regions(name)
    variant = {"model": name, "datasets": "toy-regions" if uses_regions else "toy-pedes"}
    sizes = (REGION_SIZES if uses_regions else {}) | SHORT | settings
    return suites.plan_suite(suites.write_small_suite(variants={"it": variant | sizes})).trials[0]


def list_alternative_values(key, value, annotation):
    if key in ALTERNATIVE_VALUES:
        return [ALTERNATIVE_VALUES[key]]
    if get_origin(annotation) is Literal:
        return [option for option in get_args(annotation) if option != value]
    if isinstance(value, bool):
        return [not value]
    return [value * 2, value + 1] if isinstance(value, int) else [value / 2, value + 0.1]


def run_training(trial):
    store = Store(f"runs {len(list(Path().iterdir()))}")
    list(execute_job(trial.job, store, CPU))
    return [point.losses for point in store.load_curve(trial.record)], store.reload_record(
        trial.record
    ).metrics


def assert_same_results(actual, expected, key):
    for actual_losses, expected_losses in zip(actual[0], expected[0], strict=True):
        assert actual_losses == pytest.approx(expected_losses, rel=1e-5), key
    assert actual[1]["test"]["t2i"] == pytest.approx(expected[1]["test"]["t2i"]), key


@pytest.mark.slow
@pytest.mark.parametrize(("name", "base"), EXPERIMENTS)
def test_setting_changes_id_or_leaves_losses_unchanged(name, base):
    first = plan_trial(name, base)
    config, inactive, untested = first.row.config, {}, set()
    for section in ("model", "train", "augment"):
        group = getattr(config, section)
        for setting, field in zip(group.names(), type(group).model_fields.values(), strict=True):
            key = f"{section}.{setting}"
            if key == "train.init_from":  # the id depends on the content of the weights
                continue
            for value in list_alternative_values(key, config.flat_values[key], field.annotation):
                changes = {key: value} | ({"train.zero_stage": 1} if key == "train.offload" else {})
                try:
                    other = plan_trial(name, base | changes)
                except InvalidInputError:
                    continue
                if other.row.flat_values[key] != config.flat_values[key]:
                    break
            else:
                untested.add(key)
                continue
            if other.record.trial == first.record.trial:
                assert setting in group.idle(), f"{key} is not declared idle, and is not in the id"
                inactive[key] = other
    assert untested <= {"model.pretrained", "model.fine", "model.coarse"} and len(inactive) > 6
    expected = run_training(first)
    micro_batch_trial = inactive.pop("train.micro_batch")
    for key, other in inactive.items():
        assert_same_results(run_training(other), expected, key)
    if reads_regions(name):  # each micro-batch draws its own dropout, as each worker does
        without_dropout = base | {"model.dropout": 0}
        expected = run_training(plan_trial(name, without_dropout))
        micro_batch_trial = plan_trial(name, without_dropout | {"train.micro_batch": 4})
    assert_same_results(run_training(micro_batch_trial), expected, "train.micro_batch")


def test_activation_checkpointing_does_not_update_batch_norm_twice():
    results = []
    for use_checkpointing in (False, True):
        path = suites.write_tiny_suite(
            settings={"train.activation_checkpointing": use_checkpointing}, **DISTILLED
        )
        results.append(run_training(suites.plan_suite(path).trials[0]))
    assert results[0] == results[1]


@pytest.mark.parametrize("group", [TrainSettings, AugmentSettings])
def test_new_setting_at_its_previous_value_keeps_id(monkeypatch, group):
    class ExtendedSettings(group):
        novel: Annotated[float, Before(0.0)] = 0.0

    section = "train" if group is TrainSettings else "augment"
    before = suites.plan_suite(suites.write_tiny_suite()).trials[0].record.trial
    monkeypatch.setattr(suite_config, group.__name__, ExtendedSettings)
    monkeypatch.setattr(suite_config, "get_setting_keys", suite_config.get_setting_keys.__wrapped__)
    monkeypatch.setattr("harness.suite.expand.get_setting_keys", suite_config.get_setting_keys)
    assert suites.plan_suite(suites.write_tiny_suite()).trials[0].record.trial == before
    assert (
        suites.plan_suite(suites.write_tiny_suite(), f"{section}.novel=1").trials[0].record.trial
        != before
    )


class Walk:
    """User actions between two runs. `ACTIONS` lists the methods in definition order."""

    def __init__(self, workspace, random):
        self.workspace, self.random, self.count = workspace, random, 0
        workspace.use_pixel_input()
        self.model, self.seeds, self.settings, self.keys = "mine", [0, 1], {}, {}
        self.variants = {"a": {}, "b": {"model.width": 12}}
        self.data = {"directory": "data0/own", "seed": 0, "test": range(12, 20)}
        self.dataset = write_pairs_table(**self.data)
        self.scale = 10
        workspace.insert("imports", "import importlib, os")
        workspace.insert("settings", "head: str = 'plain'")
        workspace.insert("build", "scale *= importlib.import_module(f'head_{self.head}').factor")
        workspace.insert("build", "scale += float(os.environ.get('HARDWARE', 0))")
        self.edit_head()

    @property
    def suite(self):
        keys = {"model": self.model, "seeds": self.seeds, "variants": self.variants} | self.keys
        return self.workspace.write_suite(datasets=[self.dataset], settings=self.settings, **keys)

    def make_unique_name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def edit_model(self):
        scale = self.random.choice([n for n in (5, 10, 20) if n != self.scale])
        self.workspace.edit(f"scale = {self.scale}\n", f"scale = {scale}\n")
        self.scale = scale

    def edit_head(self):
        self.count += 1
        Path("suites/head_plain.py").write_text(f"factor = {1 + self.count / 8}\n")
        shutil.rmtree("suites/__pycache__", ignore_errors=True)

    def accept_then_edit(self):
        self.edit_head()  # a result from before the model was renamed could not be accepted
        self.workspace.run(self.suite)
        self.workspace.insert("settings", f"{self.make_unique_name('unused')}: bool = False")
        assert "Accepted" in self.workspace("accept", self.suite, "--yes").out
        self.edit_head()

    def prune_then_interrupt(self):
        self.workspace.run(self.suite)
        before = self.workspace.plan(self.suite)
        self.prune()
        with patch("harness.train.execute._store_weights", side_effect=KeyboardInterrupt):
            self.workspace.run(self.suite, "--restore-weights", status=130)
        assert self.workspace.plan(self.suite) == before

    def restore_with_other_results(self):
        """Restore on different hardware, then on the default hardware that a fresh store uses."""
        self.workspace.run(self.suite)
        for hardware in ("3", "0"):
            self.prune()
            with patch.dict("os.environ", HARDWARE=hardware):
                self.workspace.run(self.suite, "--restore-weights")

    def merge_diverged_store(self):
        self.workspace.run(self.suite)
        before = self.workspace.plan(self.suite)
        known = {t["trial"] for t in self.workspace("results", "--json").json if t["metrics"]}
        other = self.make_unique_name("store")
        with patch.dict("os.environ", HARDWARE="5"):
            self.workspace.run(self.suite, "--store", other, "--reports", other)
        self.workspace("merge", other)
        assert self.workspace.plan(self.suite) == before
        # The added trials would replace results deleted later, and differ from a fresh store's.
        added = {
            t["trial"] for t in self.workspace("results", "--json").json if t["metrics"]
        } - known
        self.workspace("delete", *added, "--yes")

    def add_setting(self):
        name = self.make_unique_name("switch")
        self.workspace.insert("settings", f"{name}: bool = False")
        self.workspace.insert("build", f"scale *= 1 + self.{name}")
        self.variants[name] = {f"model.{name}": True}
        self.variants = dict(list(self.variants.items())[-3:])

    def rename_model(self):
        name = self.make_unique_name("model")
        self.workspace.edit(f'name = "{self.model}"', f'name = "{name}"')
        self.model = name

    def relabel(self):
        self.variants = {
            self.make_unique_name("row"): variant for variant in self.variants.values()
        }
        self.dataset["label"] = self.make_unique_name("set")
        self.settings["data.person_search"] = self.random.random() < 0.5

    def move_data(self):
        directory = f"{self.make_unique_name('data')}/own"
        Path(directory).parent.mkdir()
        shutil.move(self.data["directory"], directory)
        self.data["directory"] = directory
        self.dataset["root"] = f"{directory}/pairs.csv"

    def edit_data(self):
        self.data |= self.random.choice(
            [{"seed": self.count + 1}, {"test": range(12, 19 - self.count % 3)}]
        )
        self.count += 1
        write_pairs_table(**self.data)

    def change_seeds(self):
        self.seeds = self.random.sample(range(4), self.random.choice([2, 3]))

    def toggle_ensemble(self):
        self.keys = {} if self.keys else {"ensemble": 2}

    def prune(self):
        self.workspace(
            "prune",
            self.suite,
            "--set",
            f"seeds={self.seeds[0]}",
            "--set",
            "ensemble=null",
            "--yes",
        )

    def merge(self):
        other = self.make_unique_name("store")
        self.workspace.run(self.suite, "--store", other, "--set", "seeds=[2,3]", "--reports", other)
        self.workspace("merge", other)

    def delete(self):
        trials = self.workspace("results", "--json").json
        deleted_trial = self.random.choice(trials)["trial"]
        dependents = [trial["trial"] for trial in trials if deleted_trial in trial["members"]]
        self.workspace("delete", deleted_trial, *dependents, "--yes")

    def corrupt_file(self):
        files = sorted(Path("runs").glob("trials/*/*.safetensors")) + sorted(
            Path("runs").glob("trials/*/record.json")
        )
        file = self.random.choice(files)
        file.write_bytes(file.read_bytes()[:-9])

    def interrupt_training(self):
        self.settings["train.epochs"] = self.random.choice([2, 3])
        self.workspace.unload_modules()
        plan = suites.plan_suite(self.suite)
        for trial in [trial for trial in plan.get_pending_trials() if trial.training][:2]:
            plan.store.save_record(trial.job.record.copy_with(state="partial"))
            with closing(execute_job(trial.job, plan.store)) as steps:
                next((progress for progress in steps if progress.epochs > 1), None)


ACTIONS = [
    name for name in vars(Walk) if name[0] != "_" and name not in ("suite", "make_unique_name")
]


def render_png(figure, title, name, savefig=Figure.savefig):
    """Render `figure` as a real PNG, which `empty_figures` would leave empty."""
    with patch.object(Figure, "savefig", savefig):
        png = encode_figure(figure, "png")
    return replace(render_figure(figure, title, name), png=png)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_report_matches_fresh_store_after_random_user_actions(workspace, seed):
    random = Random(seed)
    walk, history = Walk(workspace, random), []
    workspace.run(walk.suite)
    actions = random.sample(ACTIONS * 2, 2 * len(ACTIONS))
    while actions:
        for action in [actions.pop() for _ in range(min(len(actions), random.choice([1, 2, 3])))]:
            getattr(walk, action)()
            history.append(action)
        fresh = f"fresh {len(history)}"
        with patch("harness.reporting.plots.differences.render_figure", render_png):
            workspace.run(walk.suite)
            workspace.run(walk.suite, "--store", f"{fresh}/runs", "--reports", fresh)
        assert read_report_table("ablation") == read_report_table("ablation", f"{fresh}/suite"), (
            " ".join(history)
        )
        for name in ("ablation.tex", "differences.png"):
            content = Path("reports/suite", name).read_bytes()
            assert content and content == Path(fresh, "suite", name).read_bytes(), history
        assert ": done." not in workspace.run(walk.suite).err, history
        workspace("report")
