"""Tests that a model's id depends on exactly the code and files that it uses."""

import os
import pickle
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.fingerprint.code import released, sources
from harness.fingerprint.code.sources import ModuleSource
from harness.fingerprint.code.version import get_class_code
from harness.registry import Registry
from harness.sweep.run import _probe_side_files
from harness.train.execute import execute_job
from support import suites
from support.models import build_job
from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")
HERE = "Path(__file__).parent"
HELPERS = {
    "on the path": ("site/own/__init__.py", ["from own import scale"]),
    "through sys.path": (
        "suites/lib/helper.py",
        [f"sys.path.insert(0, str({HERE} / 'lib'))", "from helper import scale"],
    ),
    "by import_module": ("suites/helper.py", ["scale = importlib.import_module('helper').scale"]),
    "from JSON": (
        "suites/scale.json",
        [f"path = {HERE} / 'scale.json'", "scale = json.loads(path.read_text())"],
    ),
    "from a directory above": (
        "config/scale.json",
        [f"scale = json.load(open({HERE}.parent / 'config' / 'scale.json'))"],
    ),
}
DYNAMIC_HELPERS = {
    "a module": ("suites/part8.py", ["scale = importlib.import_module(f'part{self.width}').scale"]),
    "a file": ("suites/mine.json", ["scale = json.load(open(__file__[:-2] + 'json'))"]),
    "from JSON": HELPERS["from JSON"],
    "from a directory above": HELPERS["from a directory above"],
}


def add_helper(workspace, file, lines, marker="build"):
    workspace.original_sys_path.append(str(Path("site").absolute()))
    workspace.insert("imports", "import importlib, json, sys", "from pathlib import Path")
    if marker == "imports":
        workspace.insert(marker, *lines, "SCALE = scale")
        lines = ["scale = SCALE"]
    workspace.insert("build", *lines)

    def set_scale(value):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(f"scale = {value}\n" if file.endswith(".py") else str(value))
        shutil.rmtree(Path(file).with_name("__pycache__"), ignore_errors=True)

    return set_scale


@pytest.mark.parametrize(
    ("import_style", "marker"),
    [
        *((import_style, "imports") for import_style in HELPERS),
        *((import_style, "build") for import_style in list(HELPERS)[:3]),
    ],
)
def test_editing_helper_changes_id_before_first_run(workspace, import_style, marker):
    set_scale, path, ids = (
        add_helper(workspace, *HELPERS[import_style], marker),
        workspace.write_suite(),
        [],
    )
    for value in (10, 20, 10):
        set_scale(value)
        ids += workspace.get_trial_ids(path)
    assert ids[0] == ids[2] != ids[1]


@pytest.mark.parametrize("import_style", DYNAMIC_HELPERS)
def test_dynamically_loaded_input_is_tracked_after_first_run(workspace, import_style):
    set_scale, path = add_helper(workspace, *DYNAMIC_HELPERS[import_style]), workspace.write_suite()
    set_scale(10)
    workspace.run(path)
    (first,) = workspace.plan(path)
    set_scale(0.1)
    (edited,) = workspace.plan(path)
    assert (edited["state"], edited["older"]) == ("new", first["trial"])
    assert "0.1" in workspace("accept", path).out
    workspace.run(path)
    assert workspace.plan(path)[0]["metrics"] != first["metrics"]
    set_scale(10)
    assert workspace.plan(path) == [first]


_WORKER_SCRIPT = """
import pickle, sys
job = pickle.load(open("job", "rb"))
from harness.data.prepare import PreparedDataset
print(job.load_settings().build(PreparedDataset(job.data, job.load_settings().needs()).get_info()).scale)
"""


@pytest.mark.slow
@pytest.mark.parametrize("import_style", ["through sys.path", "from a directory above"])
@pytest.mark.usefixtures("fork_server")
def test_helpers_and_side_files_are_sent_to_worker(workspace, import_style):
    add_helper(workspace, *HELPERS[import_style])(7)
    plan = suites.plan_suite(workspace.write_suite())
    job = plan.trials[0].job
    _probe_side_files(plan, [job])
    Path("job").write_bytes(pickle.dumps(plan.factory.attach_side_files(job)))
    for directory in ("suites", "config"):
        shutil.rmtree(directory, ignore_errors=True)
    assert subprocess.check_output([sys.executable, "-c", _WORKER_SCRIPT], text=True) == "7\n"


@pytest.mark.parametrize("marker", ["imports", "build"])
def test_running_sweep_ignores_edit_of_known_side_file(workspace, marker):
    set_scale = add_helper(workspace, *HELPERS["from JSON"], marker)
    set_scale(7)
    workspace.run(workspace.write_suite(seeds=[0]))
    plan = suites.plan_suite(workspace.write_suite(seeds=[0, 1]))
    job = plan.factory.attach_side_files(plan.trials[1].job)
    set_scale(8)
    assert build_job(job).model.scale == 7
    list(execute_job(job, plan.store))
    assert workspace.get_states(workspace.write_suite(seeds=[0, 1])) == ["new", "new"]
    set_scale(7)
    assert workspace.get_states(workspace.write_suite(seeds=[0, 1])) == ["done", "done"]


def test_file_written_by_model_does_not_affect_id(workspace):
    workspace.insert("imports", "from pathlib import Path", f"CALLS = {HERE} / 'calls.txt'")
    workspace.insert("losses", "CALLS.write_text(CALLS.read_text() + 'x')")
    Path("suites/calls.txt").touch()
    workspace.run(workspace.write_suite())
    assert workspace.get_states(workspace.write_suite()) == ["done"]


@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        ("def unused(): return 1", "def unused(): return 2", False),
        ("import os", "import json", False),
        ("from torch import cos, sin; cos, sin", "from torch import sin, cos; cos, sin", False),
        ("cosine = min\ncosine = max", "cosine = max\ncosine = min", True),
        ("if __name__ == '__main__': print(1)", "if __name__ == '__main__': print(2)", False),
        ("torch.set_printoptions(3)", "torch.set_printoptions(4)", True),
        ("def cosine(a, b): return a @ b.T", "def cosine(a, b): return -a @ b.T", True),
        ("from torch.nn import Module as Model", "from torch.nn import Identity as Model", True),
        (
            "T = {}\ndef put(f): T[1] = f\n@put\ndef f(): return 1",
            "T = {}\ndef put(f): T[1] = f\n@put\ndef f(): return 2",
            True,
        ),
        ("f = globals()\ndef g(): return 1", "f = globals()\ndef g(): return 2", True),
    ],
)
def test_only_reachable_code_affects_id(workspace, before, after, counts):
    path = workspace.write_suite()
    workspace.insert("imports", before)
    first = workspace.get_trial_ids(path)
    workspace.edit(before, after)
    assert (workspace.get_trial_ids(path) != first) == counts


def test_other_models_explain_hook_and_recipe_do_not_affect_id(workspace):
    path = workspace.write_suite(settings={"train.lr": 0.01})
    first = workspace.get_trial_ids(path)
    workspace.edit("0.01}", "0.02}")
    workspace.edit(
        "    def losses(",
        "    def explain(self, images, texts):\n        return {}\n\n    def losses(",
    )
    with workspace.plugin.open("a") as file:
        file.write(
            "\nclass Other(MineSettings):\n    name = 'other'\n    def build(self, data): pass\n"
        )
    assert workspace.get_trial_ids(path) == first


@pytest.fixture
def edited_models(monkeypatch):
    """Return a function that computes the built-in models' versions with one file edited."""

    def compute_versions(file="", old="", new=""):
        read = ModuleSource.read

        def read_edited(name, path):
            source = read(name, path)
            if not (file and str(path).endswith(file)):
                return source
            assert old in source.text
            return ModuleSource(name, path, source.text.replace(old, new))

        with monkeypatch.context() as patched:
            patched.setattr(ModuleSource, "read", read_edited)
            families = {name: Registry().models[name] for name in ("deaan", "irra", "cdgcn")}
            return {name: get_class_code.__wrapped__(cls).version for name, cls in families.items()}

    return compute_versions


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("pooling.py", "logits.softmax(2)", "logits.softmax(1)", {"cdgcn"}),
        ("attention_maps.py", "return", "return 2 *", set()),
        ("pooling.py", ".max(1).values", ".min(1).values", {"deaan", "cdgcn"}),
        ("mlm.py", "draws < 0.8", "draws < 0.7", {"deaan", "irra"}),
        ("rats.py", "/ 2\n", "/ 3\n", {"deaan"}),
    ],
)
def test_editing_built_in_part_changes_only_dependent_models(
    edited_models, file, old, new, changed
):
    before, after = edited_models(), edited_models(file, old, new)
    assert {name for name in before if before[name] != after[name]} == changed


def test_refactoring_release_keeps_ids_and_revision_changes_them(edited_models, monkeypatch):
    before, manifest = edited_models(), released.load_release_manifest("harness_models")
    name = "harness_models.deaan.rats"
    source = ModuleSource.read(name, sources.locate_module(name, ""))
    refactored = ModuleSource(name, source.path, source.text.replace("in_batch", "copies"))
    monkeypatch.setitem(manifest.definitions, name, refactored.outline.digests)
    assert edited_models("rats.py", "in_batch", "copies") == before
    monkeypatch.setitem(manifest.revisions, name, 1)
    revised = edited_models("rats.py", "in_batch", "copies")
    assert {model for model in before if before[model] != revised[model]} == {"deaan"}


def test_release_manifest_is_up_to_date():
    """On failure, check the recorded losses, then run scripts/release_models.py."""
    script = runpy.run_path(str(suites.REPOSITORY / "scripts/release_models.py"))
    definitions = released.load_release_manifest("harness_models").definitions
    assert {
        name: set(digests) for name, digests in script["collect_definitions"]().items()
    } == definitions


def test_results_from_before_new_flag_can_be_accepted_permanently(workspace):
    path = workspace.write_suite(seeds=[0, 1], ensemble=2)
    workspace.run(path)
    before = workspace.plan(path)
    workspace.insert("settings", "hard: bool = False")
    path = workspace.write_suite(
        seeds=[0, 1], ensemble=2, variants={"mine": {}, "hard": {"model.hard": True}}
    )
    output = workspace("plan", path).err
    assert (
        "older code for 2 trials" in output
        and "takes about" in output
        and "harness accept" in output
    )
    assert workspace.get_states(path, "--accept-old-code") == ["done"] * 3 + ["new"] * 3

    accept_output = workspace("accept", path).out
    assert "+    hard: bool = False" in accept_output and "Nothing was recorded" in accept_output
    assert workspace.get_states(path) == ["new"] * 6
    workspace("accept", path, "--yes")
    assert workspace.run(path).err.count(": done.") == 4  # with the ensemble of the accepted seeds
    after = workspace.plan(path)[:3]
    assert [(t["metrics"], t["accepted"]) for t in after] == [(t["metrics"], True) for t in before]
    assert [t["trial"] for t in after[:2]] == [t["trial"] for t in before[:2]]
    assert "Accepted: 3 of these trials" in Path("reports/suite/README.md").read_text()

    workspace.run(workspace.write_suite(seeds=[0, 1, 2]))
    workspace("report")
    rows = [
        (row["Seeds"], row["Source"]) for row in read_report_table("board", "reports/leaderboard")
    ]
    assert ("3", "measured, accepted from older code") in rows
    workspace.edit("scale = 10", "scale = 11")
    assert workspace.get_states(workspace.write_suite(seeds=[0, 1, 2])) == ["new"] * 3


def test_removed_flag_matches_only_if_it_had_one_value(workspace):
    workspace.insert("settings", "hard: bool = False")
    workspace.run(
        workspace.write_suite(
            variants={"a": {}, "b": {"model.width": 9}, "c": {"model.hard": True}}
        )
    )
    workspace.edit("hard: bool = False", "")
    path = workspace.write_suite(variants={"a": {}, "b": {"model.width": 9}})
    assert workspace.get_states(path, "--accept-old-code") == ["new", "done"]


def test_search_from_older_code_is_accepted_with_finalists(workspace):
    search = {"space": {"train.lr": [0.01, 0.02, 0.03]}, "trials": 3, "finalists": 1}
    path = workspace.write_suite(search=search)
    workspace.run(path)
    workspace.insert("settings", "hard: bool = False")
    assert "since the search was made" in workspace("plan", path).err
    assert "Nothing to remove" in workspace("prune", path).out
    workspace("accept", path, "--yes")
    assert ": done." not in workspace.run(path).err and workspace.get_states(path) == ["done"]


def test_renaming_model_does_not_retrain(workspace):
    workspace.run(workspace.write_suite())
    workspace.edit('name = "mine"', 'name = "ours"')
    (trial,) = workspace.plan(workspace.write_suite(model="ours"))
    assert (trial["state"], trial["model"], trial["accepted"]) == ("done", "ours", False)


def test_source_is_archived_but_not_executed(workspace):
    workspace.run(workspace.write_suite())
    (trial,) = workspace.plan(workspace.write_suite())
    archived_file = Path("runs/sources", trial["code"], "files/mine.py")
    assert archived_file.read_text() == workspace.plugin.read_text()
    assert "Name its file as a plugin" in workspace("query", trial["trial"], "a coat", status=2).err


RELEASED = suites.REPOSITORY / "tests/fixtures/released-0.2.0"


def test_trials_of_last_release_stay_done(workspace):
    """Do not regenerate this fixture: release 0.2.0 wrote it from the suites and plug-in in it."""
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    records = {path: path.read_bytes() for path in Path("runs").glob("trials/*/record.json")}
    assert (
        "Accepted 3 results" in workspace("accept", "built-in.yaml", "--yes").out
    )  # all but zero-shot
    assert ": done." not in workspace.run("built-in.yaml").err
    for name in ("own", "searched"):
        outcome = workspace.run(f"{name}.yaml")
        assert ": done." not in outcome.err and "lder code" not in outcome.out + outcome.err
    assert {
        t["trial"] for n in ("built-in", "own", "searched") for t in workspace.plan(f"{n}.yaml")
    } == {path.parent.name for path in records}
    assert all(path.read_bytes() == content for path, content in records.items())
    assert not any(trial["outdated"] for trial in workspace("results", "--json").json)

    with Path("pooled.py").open("a") as file:  # this edit changed the id in 0.2.0
        file.write("\ndef unused():\n    pass\n")
    assert set(workspace.get_states("own.yaml")) == {"done"}


def test_result_of_last_release_is_outdated_by_newer_untracked_file(workspace):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    os.utime("scale.json", (0, 0))
    assert workspace.get_states("overlooked.yaml", "--store", "overlooking") == ["done"]
    os.utime("scale.json", (time.time() + 1e9,) * 2)
    assert workspace.get_states("overlooked.yaml", "--store", "overlooking") == ["new"]


def test_package_metadata_read_by_library_does_not_affect_id(workspace):
    Path("suites/own.egg-info").mkdir()
    workspace.insert("imports", "from importlib.metadata import entry_points", "entry_points()")
    workspace.insert("losses", "entry_points()")
    for content in ("[a]\n", "[b]\n"):
        Path("suites/own.egg-info/entry_points.txt").write_text(content)
        assert (": done." in workspace.run(workspace.write_suite()).err) == (content == "[a]\n")
