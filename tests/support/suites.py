"""Helpers that write suites and open them as the CLI does."""

from pathlib import Path

from ruamel.yaml import YAML

from harness.cli.options import open_plan

REPOSITORY = Path(__file__).parents[2]
SUITES = REPOSITORY / "suites"
TINY = Path(__file__).with_name("tiny.py")
SMALL_SPLIT_SIZES = {"data.train": 32, "data.val": 10, "data.test": 10}
"""Split sizes at which the generated datasets are prepared in about a second."""


def write_suite(name="suite.yaml", /, **keys):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    yaml = YAML(typ="safe")
    yaml.sort_base_mapping_type_on_output = False
    yaml.dump(keys, path)
    return path


def write_tiny_suite(name="suite.yaml", /, settings=None, **keys):
    base = {"plugins": [str(TINY)], "model": "tiny", "datasets": ["toy-regions"]}
    return write_suite(name, **base | keys, settings=SMALL_SPLIT_SIZES | (settings or {}))


def write_small_suite(name="suite.yaml", /, settings=None, **keys):
    """Write a suite that extends the bundled `small.yaml`, with few identities."""
    base = {"extends": str(SUITES / "small.yaml"), "seeds": [0]}
    return write_suite(
        name, **base | keys, settings=SMALL_SPLIT_SIZES | {"train.epochs": 1} | (settings or {})
    )


def plan_suite(path, *assignments, store="runs"):
    return open_plan(Path(path), list(assignments), str(store), Path("data"), False)


def index_test_metrics(trials):
    """Return the test metrics of `--json` `trials` by (variant, seed)."""
    return {(trial["variant"], trial["seed"]): trial["metrics"]["test"] for trial in trials}
