"""A user's project directory with an editable plug-in, and commands that reload it."""

import csv
import importlib
import shutil
import sys
from pathlib import Path

from harness.fingerprint.code import snapshot_importer

from . import layouts, suites

PLUGIN = """
import torch
from torch import nn

from harness.model.module import Model, cosine
from harness.model.spec import ModelSettings, Needs, Pixels, Regions
# imports


class MineSettings(ModelSettings):
    name = "mine"

    width: int = 8
    # settings

    @classmethod
    def recipe(cls, dataset):
        return {"train.epochs": 1, "train.batch_size": 8, "train.lr": 0.01}

    def needs(self):
        return Needs(Regions(), context_length=40)

    def build(self, data):
        scale = 10
        # build
        return Mine(self, data, scale)


class Mine(Model):
    def __init__(self, settings, data, scale):
        super().__init__()
        self.settings, self.scale = settings, scale
        self.image = nn.Linear(data.region_width or 3 * 12 * 4, settings.width)
        self.words = nn.Embedding(len(data.vocabulary), settings.width)

    def encode_images(self, images):
        return {"global": self.image(images.mean(1) if images.ndim == 3 else images.flatten(1))}

    def encode_texts(self, texts):
        return {"global": (self.words(texts.tokens) * texts.valid[:, :, None]).sum(1)}

    def losses(self, batch):
        # losses
        texts, images = self.encode_texts(batch.texts), self.encode_images(batch.images)
        logits = self.scale * cosine(texts["global"], images["global"])
        return {"contrast": -logits.log_softmax(1).diagonal().mean()}
"""


class Workspace:
    def __init__(self, cli):
        self.cli, self.directory, self.original_sys_path = cli, Path.cwd(), list(sys.path)
        self.plugin = self.directory / "suites" / "mine.py"
        self.plugin.parent.mkdir(exist_ok=True)
        self.plugin.write_text(PLUGIN)

    def edit(self, old, new):
        text = self.plugin.read_text()
        assert old in text
        self.plugin.write_text(text.replace(old, new))

    def insert(self, marker, *lines):
        indent = {"imports": "", "settings": " " * 4}.get(marker, " " * 8)
        self.edit(f"# {marker}\n", "".join(f"{line}\n{indent}" for line in lines) + f"# {marker}\n")

    def use_pixel_input(self):
        self.edit("Needs(Regions(),", "Needs(Pixels(12, 4),")

    def write_suite(self, file="suite.yaml", settings=None, **keys):
        base = {"plugins": [str(self.plugin)], "model": "mine"}
        if "datasets" not in keys:
            base["datasets"] = ["toy-regions"]
            settings = suites.SMALL_SPLIT_SIZES | (settings or {})
        return suites.write_suite(file, **base | keys, settings=settings or {})

    def unload_modules(self):
        """Unload the user's modules, so that they are imported again as in a new process."""
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if module else None
            locations = [file] if file else list(vars(module).get("__path__", []))
            is_user_module = any(
                str(self.directory) in str(p) or "/cache/code/" in str(p) for p in locations
            )
            if is_user_module:
                del sys.modules[name]
        snapshot_importer._IMPORTER.sources.clear()
        sys.path[:] = self.original_sys_path
        importlib.invalidate_caches()

    def __call__(self, *arguments, status=0):
        self.unload_modules()
        return self.cli(*arguments, status=status)

    def run(self, *arguments, status=0):
        return self("run", *arguments, "--debug", status=status)

    def plan(self, *arguments):
        return self("plan", *arguments, "--json").json

    def get_states(self, *arguments):
        return [trial["state"] for trial in self.plan(*arguments)]

    def get_trial_ids(self, *arguments):
        return [trial["trial"] for trial in self.plan(*arguments)]


def read_report_table(name, directory="reports/suite"):
    with Path(directory, f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def write_pairs_table(directory, seed=0, train=range(12), test=range(12, 20)):
    """Write a `table` dataset of synthetic people. `train` and `test` are their index ranges."""
    directory = Path(directory)
    shutil.rmtree(directory, ignore_errors=True)
    rows = []
    for index, (_, person, captions, rng) in enumerate(layouts._generate_people(["all"], 20, seed)):
        layouts._save_image(directory / f"{index}.png", layouts.render_person(person, rng))
        for split, members in (("train", train), ("test", test)):
            if index in members:
                shutil.copy(directory / f"{index}.png", directory / f"{split}{index}.png")
                rows += [
                    (f"{split}{index}.png", text, f"{split}{index}", split) for text in captions[:3]
                ]
    with (directory / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption", "identity", "split"), *rows])
    return {"name": "table", "root": str(directory / "pairs.csv")}
