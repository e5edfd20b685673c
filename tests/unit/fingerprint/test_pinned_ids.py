"""Ids that a refactoring must not change. tests/fixtures/losses.json pins the losses."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from harness.model.spec import Regions
from harness.registry import Registry
from support import suites
from support.models import reads_regions

FIXTURES = suites.REPOSITORY / "tests/fixtures"
EXPECTED = json.loads((FIXTURES / "ids.json").read_text())
PEOPLE = [{"name": "table", "root": "people/pairs.csv"}]
REGIONS = [{"name": "f30k-precomp", "root": "regions"}]
SETTINGS = {"train.batch_size": 4}
PINNED_IMPORTS = {
    "from harness import Model, ModelSettings, Needs, Regions, cosine": (
        "from harness.model.module import Model, cosine\n"
        "from harness.model.spec import ModelSettings, Needs, Regions"
    ),
    "from harness import cosine": "from harness.model.module import cosine",
}
"""Maps the manual's imports to those in the plug-ins that users wrote from its earlier pages."""


@pytest.fixture(autouse=True)
def extract_datasets():
    with tarfile.open(FIXTURES / "released-44494f1.tar.xz") as archive:
        archive.extractall(
            members=[m for m in archive if m.name.startswith(("./people", "./regions"))]
        )


def get_built_in_ids():
    variants = {
        name: {"model": name, "datasets": REGIONS if reads_regions(name) else PEOPLE}
        for name in Registry().models.list_names()
    }
    plan = suites.plan_suite(suites.write_suite(variants=variants, settings=SETTINGS))
    return {trial.record.variant: trial.record.trial for trial in plan.trials}


def get_manual_plugin_ids():
    plugins = [suites.SUITES / "my_model.py"]
    for page in ("adding-a-model.md", "changing-a-model.md"):
        text = (suites.REPOSITORY / "docs" / page).read_text()
        for current_import, pinned_import in PINNED_IMPORTS.items():
            text = text.replace(current_import, pinned_import)
        for source, path in re.findall(r"```python\n(# file: (\S+).*?)^```", text, re.S | re.M):
            plugins.append(Path(Path(path).name).absolute())
            plugins[-1].write_text(source)
    variants = {
        name: {"model": name, "datasets": REGIONS if cls().needs().images == Regions() else PEOPLE}
        for name, cls in Registry(plugins).models.plugin_classes.items()
    }
    path = suites.write_suite(plugins=[*map(str, plugins)], variants=variants, settings=SETTINGS)
    return {trial.record.variant: trial.record.trial for trial in suites.plan_suite(path).trials}


def get_journal_name():
    space = {
        "train.lr": {"low": 1e-5, "high": 1e-3, "log": True},
        "train.epochs": {"low": 1, "high": 3},
    }
    search = {"space": space, "trials": 2}
    Path("people/pairs.csv").write_text(
        Path("people/pairs.csv").read_text().replace("train3,train", "train3,val")
    )
    plan = suites.plan_suite(
        suites.write_suite(model="deaan", datasets=PEOPLE, settings=SETTINGS, search=search)
    )
    return Path(plan.searches[0].directory.uri).name


def test_built_in_models_keep_their_trial_ids():
    assert get_built_in_ids() == EXPECTED["built_in"]


def test_manual_plugins_keep_their_trial_ids():
    assert get_manual_plugin_ids() == EXPECTED["manual"]


def test_search_over_ranges_keeps_its_journal_name():
    assert get_journal_name() == EXPECTED["journal"]
