"""`harness.run`, `harness.plan` and `harness.report`, and the names that `harness` exports."""

import dataclasses
import inspect
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import api
from harness.cli import app
from harness.suite.yaml_document import read_object
from support import suites

REFERENCE = (suites.REPOSITORY / "docs" / "python.md").read_text()
SUITE = {
    "plugins": ["suites/mine.py"],
    "model": "mine",
    "datasets": ["toy-regions"],
    "seeds": [0],
    "settings": suites.SMALL_SPLIT_SIZES,
}


def get_trial_ids(suite=SUITE, **options):
    return harness.plan(suite, **options).results["trial"].to_list()


def test_reference_documents_exactly_the_exported_names():
    rows = {}
    for first_cell, description in re.findall(r"^\| (`.*?) \| (.*)", REFERENCE, re.MULTILINE):
        for name, parameters in re.findall(r"`(\w+)(?:\((.*?)\))?`", first_cell):
            rows[name] = re.findall(r"\w+", parameters), description
    assert sorted(rows) == sorted(harness.__all__)
    for name, (parameters, description) in rows.items():
        value = getattr(harness, name)
        if parameters or name in api.__all__:
            assert parameters == list(inspect.signature(value).parameters), name
        if dataclasses.is_dataclass(value) and name not in ("Benchmark", "Corpus"):
            fields = [field.name for field in dataclasses.fields(value)]
        else:
            fields = getattr(value, "_fields", [])
        assert [field for field in fields if f"`{field}`" not in description] == [], name


def test_static_imports_and_lazy_names_agree():
    source = Path(harness.__file__).read_text()
    imports = source[source.index("if TYPE_CHECKING:") : source.index("else:")]
    namespace = {"TYPE_CHECKING": True}
    exec(imports, namespace)
    assert sorted(namespace.keys() - {"TYPE_CHECKING", "__builtins__"}) == sorted(harness.__all__)
    assert set(harness.__all__) <= set(dir(harness))
    assert all(getattr(harness, n) is namespace[n] for n in harness.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'Modle'"):
        _ = harness.Modle


@pytest.mark.parametrize("name", ["run", "plan", "report"])
def test_keyword_arguments_are_the_options_of_the_command(name):
    options = {
        option.opts[0].removeprefix("--").replace("-", "_"): option.default
        for option in typer.main.get_command(app).commands[name].params
        if option.opts[0] not in ("suite", "--json")
    }
    parameters = inspect.signature(getattr(api, name)).parameters
    assert options == {key: value.default for key, value in parameters.items() if key != "suite"}


def test_functions_and_settings_classes_are_imported_without_pytorch():
    script = (
        "import sys, harness.cli; assert not {'numpy', 'polars'} & sys.modules.keys()\n"
        "from harness import Dataset, ModelSettings, Needs, evaluate, plan, report, run\n"
        "assert not {'torch', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]) | st.sampled_from("\n\t")),
        lambda values: st.lists(values) | st.dictionaries(st.sampled_from(["a", "b.c"]), values),
        max_leaves=8,
    )
)
def test_python_values_are_read_unchanged(value):
    assert repr(read_object(value, "value")) == repr(value)


def test_dict_and_file_have_the_same_plan(workspace, capsys):
    variants = {"Wide": {"model": {"width": np.int64(16)}}, "no": {}}
    keys = {"seeds": range(2), "variants": variants, "vary": {"train.lr": np.array([1e-5, 0.1])}}
    suite = SUITE | keys | {"plugins": (Path("suites/mine.py"),)}
    path = workspace.write_suite(
        seeds=[0, 1],
        variants={"Wide": {"model.width": 16}, "no": {}},
        vary={"train.lr": [1e-5, 0.1]},
    )
    expected = workspace.plan(path, "--set", "train.epochs=2")
    assert len(expected) == 8
    for source in (suite, path, str(path), {"extends": path.name}):
        for overrides in ({"train.epochs": 2}, ["train.epochs=2"], "train.epochs=2"):
            assert harness.plan(source, set=overrides).trials == expected
    assert capsys.readouterr().out == ""
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("suite", "options", "message"),
    [
        ("absent.yaml", {}, "There is no suite file absent.yaml"),
        (SUITE | {"seed": 1}, {}, "The suite: unknown key seed. Did you mean seeds?"),
        (SUITE | {"model": dict}, {}, "The suite: dict is a class. Save it in a file"),
        (SUITE | {"seeds": {1}}, {}, "The suite: {1} has the unsupported type set"),
        (SUITE, {"set": {"model.widht": 1}}, "Did you mean model.width?"),
        (SUITE, {"only": "Other"}, "no variant Other"),
        (SUITE, {"debug": True, "address": "127.0.0.1:1"}, "cannot be combined"),
    ],
)
def test_invalid_input_raises(workspace, suite, options, message):
    with pytest.raises(harness.InvalidInputError, match=re.escape(message)):
        harness.run(suite, **options)


def test_edit_of_plugin_or_its_inputs_gives_the_ids_of_a_new_process(workspace):
    Path("suites/helper.py").write_text("SCALE = 1\n")
    Path("suites/width.txt").write_text("8")
    workspace.insert("imports", "import pathlib", "from helper import SCALE")
    workspace.insert("build", "scale = SCALE")
    workspace.edit(
        "int = 8", "int = int(pathlib.Path(__file__).with_name('width.txt').read_text())"
    )
    path = workspace.write_suite(seeds=[0])
    edits = [
        lambda: workspace.edit("scale = 10", "scale = 11"),
        lambda: Path("suites/helper.py").write_text("SCALE = 2\n"),
        lambda: Path("suites/width.txt").write_text("9"),
    ]
    for edit in edits:
        before = get_trial_ids()
        module = sys.modules["mine"]
        assert get_trial_ids() == before and sys.modules["mine"] is module
        edit()
        assert before != get_trial_ids() == workspace.get_trial_ids(path)


def test_plugin_that_the_caller_imported_is_imported_again(workspace):
    sys.path.append(str(workspace.plugin.parent))
    __import__("mine")
    workspace.edit("int = 8", "int = 16")
    assert harness.plan(SUITE).results["model.width"].to_list() == [16]


def test_plugin_can_be_fixed_after_an_error(workspace):
    Path("suites/helper.py").write_text("OTHER = 1\n")
    workspace.insert("imports", "from helper import DEPTH")
    with pytest.raises(harness.InvalidInputError, match="cannot import name 'DEPTH'"):
        harness.plan(SUITE)
    Path("suites/helper.py").write_text("DEPTH = 1\n")
    with pytest.raises(harness.InvalidInputError, match=r"model\.depth"):
        harness.plan(SUITE, set={"model.depth": 2})
    workspace.insert("settings", "depth: int = DEPTH")
    assert harness.plan(SUITE).results["model.depth"].to_list() == [1]


def test_edited_module_of_a_package_is_imported_again(workspace):
    Path("suites/__init__.py").touch()
    Path("suites/helper.py").write_text("WIDTH = 4\n")
    workspace.insert("imports", "from . import helper")
    workspace.edit("int = 8", "int = helper.WIDTH")
    sys.modules.pop("suites", None)
    sys.path.insert(0, str(Path.cwd()))
    assert harness.plan(SUITE).results["model.width"].to_list() == [4]
    Path("suites/helper.py").write_text("WIDTH = 6\n")
    assert harness.plan(SUITE).results["model.width"].to_list() == [6]


_BUILT_IN_SCRIPT = """
import pathlib, harness
suite = {"model": "cdgcn-bigru", "datasets": ["f30k-precomp"], "seeds": [0]}
before = harness.plan(suite).trials[0]["code"]
path = pathlib.Path("harness_models/parts/pooling.py")
original = path.read_text()
path.write_text(original.replace("logits.softmax(2)", "logits.softmax(1)"))
assert harness.plan(suite).trials[0]["code"] != before
path.write_text(original)
assert harness.plan(suite).trials[0]["code"] == before
"""


@pytest.mark.slow
def test_edit_of_built_in_model_takes_effect():
    shutil.copytree(suites.REPOSITORY / "models", "harness_models")
    subprocess.run([sys.executable, "-c", _BUILT_IN_SCRIPT], check=True)


@pytest.mark.slow
def test_run_returns_results_and_raises_for_failed_trials(workspace, empty_figures, capsys):
    name = "<b>$1 & $2"
    suite = SUITE | {"variants": {name: {}, "Narrow": {"model.width": 4}}}
    workspace.insert("losses", "assert self.settings.width > 4, 'too narrow'")
    with pytest.raises(harness.FailedTrialsError, match=r"Narrow .*too narrow.* Log: ") as raised:
        harness.run(suite, debug=True)
    assert raised.value.result.results["state"].to_list() == ["done", "failed"]
    assert "too narrow" in raised.value.result._repr_html_()

    workspace.edit("width > 4", "width > 3")
    result = harness.run(suite, debug=True)
    assert capsys.readouterr().out == ""
    frame = result.results
    assert isinstance(frame, pl.DataFrame) and frame["state"].to_list() == ["done", "done"]
    assert frame.equals(harness.report(suite).results)
    assert frame.equals(harness.plan(suite).results)
    html = result._repr_html_()
    assert "&lt;b&gt;$1 &amp; $2" in html and name not in html
    assert f"{frame['rSum'][0]:.2f}" in html
    assert len(harness.report().results) == len(harness.results())

    command = (result.directory / "README.md").read_text().splitlines()[-1].strip()
    assert eval(command).results.equals(frame)
    path = workspace.write_suite(seeds=[0], variants=suite["variants"])
    assert workspace("report", path).out.rstrip() == repr(result)


def test_no_submodule_has_an_exported_name():
    """Importing such a submodule would replace the attribute of `harness`."""
    names = {module.name for module in pkgutil.iter_modules(harness.__path__)}
    assert names.isdisjoint(harness.__all__)
