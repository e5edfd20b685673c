"""Tests that a result is reused only while the inputs of its run are unchanged."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness.train.execute import execute_job
from support import suites
from support.workspace import read_report_table

pytestmark = pytest.mark.usefixtures("empty_figures")
IMPORTS = (
    "import glob, importlib, json, os",
    "from pathlib import Path",
    "from safetensors.torch import load_file",
    "HERE = Path(__file__).parent",
)


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)
    shutil.rmtree(Path(path).with_name("__pycache__"), ignore_errors=True)


def add_to_build(workspace, *lines):
    workspace.insert("imports", *IMPORTS)
    workspace.insert("build", *lines)


def add_boolean_setting(workspace):
    workspace.insert("settings", "hard: bool = False")


@pytest.mark.parametrize(
    "expression",
    [
        "len(list((HERE / 'parts').glob('*.txt')))",
        "len(list(HERE.rglob('*.txt')))",
        "len(glob.glob(f'{HERE}/parts/*'))",
        "len(os.listdir(HERE / 'parts'))",
        "len(list((HERE / 'parts').iterdir()))",
        "(HERE / 'parts/new.txt').exists()",
        "os.path.isfile(f'{HERE}/parts/new.txt')",
        "try_to_read(HERE / 'parts/new.txt')",
    ],
)
def test_creating_file_probed_by_model_code_gives_new_trial(workspace, expression):
    workspace.insert(
        "imports",
        "def try_to_read(path):\n try: return len(open(path).read())\n except OSError: return 0",
    )
    add_to_build(workspace, f"scale += 20 * {expression}")
    write_file("suites/parts/old.txt", "1")
    path = workspace.write_suite()
    workspace.run(path)
    (first,) = workspace.plan(path)
    write_file("suites/unrelated.yaml", "")
    assert workspace.plan(path) == [first]

    write_file("suites/parts/new.txt", "1")
    assert "Inputs of the model's code have changed" in workspace("plan", path).err
    workspace.run(path)
    (second,) = workspace.plan(path)
    assert second["trial"] == f"{first['trial']}-2" and second["weights"] != first["weights"]
    workspace("report")
    sources = sorted(row["Source"] for row in read_report_table("board", "reports/leaderboard"))
    assert sources == ["measured", "measured, older code"]

    Path("suites/parts/new.txt").unlink()
    assert workspace.plan(path) == [first]


@pytest.mark.parametrize("location", ["relative", "outside the project"])
def test_editing_file_named_by_string_setting_gives_new_trial(
    workspace, location, tmp_path_factory
):
    file = "scale.json" if location == "relative" else tmp_path_factory.mktemp("far") / "scale.json"
    workspace.insert("settings", "scale_file: str = ''")
    add_to_build(workspace, "scale = json.load(open(self.scale_file))")
    write_file(file, "10")
    path = workspace.write_suite(settings={"model.scale_file": str(file)})
    workspace.run(path)
    assert workspace.get_states(path) == ["done"]
    write_file(file, "20")
    assert workspace.get_states(path) == ["new"]


def test_file_read_by_native_library_is_an_input(workspace):
    add_to_build(workspace, "scale = float(load_file(str(HERE / 'scale.safetensors'))['scale'])")
    save_file({"scale": np.float32([10])}, "suites/scale.safetensors")
    workspace.run(workspace.write_suite())
    save_file({"scale": np.float32([20])}, "suites/scale.safetensors")
    assert workspace.get_states(workspace.write_suite()) == ["new"]


def test_listing_of_model_output_directory_is_not_an_input(workspace):
    add_to_build(workspace, "(HERE / 'logs').mkdir(exist_ok=True)")
    workspace.insert("losses", "(HERE / 'logs' / str(len(os.listdir(HERE / 'logs')))).touch()")
    workspace.run(workspace.write_suite())
    assert workspace.get_states(workspace.write_suite()) == ["done"]


def test_accepted_result_is_outdated_by_edit_of_dynamically_imported_module(workspace):
    workspace.insert("settings", "head: str = 'plain'")
    add_to_build(workspace, "scale = importlib.import_module(f'heads.{self.head}').scale")
    write_file("suites/heads/plain.py", "scale = 10\n")
    path = workspace.write_suite()
    workspace.run(path)
    add_boolean_setting(workspace)
    output = workspace("accept", path, "--yes").out
    assert "+    hard" in output and "plain.py" not in output
    assert workspace.get_states(path) == ["done"]
    write_file("suites/heads/plain.py", "scale = 0.1\n")
    assert workspace.get_states(path) == ["new"]
    assert "+scale = 0.1" in workspace("accept", path, "--yes").out
    assert workspace.get_states(path) == ["done"]


@pytest.mark.parametrize("method", ["build", "losses"])
def test_acceptance_tracks_files_read_only_by_edited_code(workspace, method):
    path = workspace.write_suite()
    workspace.run(path)
    write_file("suites/scale.json", "10")
    workspace.insert("imports", *IMPORTS)
    workspace.insert(method, "scale = json.loads((HERE / 'scale.json').read_text())")
    workspace("accept", path, "--yes")
    assert workspace.get_states(path) == ["done"]
    write_file("suites/scale.json", "20")
    assert workspace.get_states(path) == ["new"]


def test_accept_shows_every_changed_input(workspace):
    add_to_build(
        workspace,
        "(HERE / 'large.bin').read_bytes(), (HERE / 'small.bin').read_bytes()",
        "(HERE / 'flag').exists(), list(HERE.glob('*.txt'))",
    )
    sizes = {"large.bin": 2_400_000, "small.bin": 10}
    for name, size in sizes.items():
        Path("suites", name).write_bytes(b"\xff" * size)
    workspace.run(workspace.write_suite())
    for name, size in (sizes | {"flag": 0, "new.txt": 0}).items():
        Path("suites", name).write_bytes(b"\xfe" * size)
    add_boolean_setting(workspace)
    output = workspace("accept", workspace.write_suite()).out
    assert "+    hard" in output
    for name in ("large.bin", "small.bin", "flag", "*.txt"):
        assert f"{name} has changed" in output


def test_checkpoint_is_discarded_after_input_change(workspace):
    add_to_build(workspace, "scale = json.loads((HERE / 'scale.json').read_text())")
    write_file("suites/scale.json", "10")
    path = workspace.write_suite(settings={"train.epochs": 3})
    plan = suites.plan_suite(path)
    with closing(execute_job(plan.trials[0].job, plan.store)) as steps:
        next(progress for progress in steps if progress.epochs > 2)
    write_file("suites/scale.json", "20")
    for store in ("runs", "fresh"):
        workspace.run(path, "--store", store)
    assert (
        workspace.plan(path)[0]["weights"] == workspace.plan(path, "--store", "fresh")[0]["weights"]
    )


def test_sweep_fails_and_reports_input_changed_during_run(workspace):
    add_to_build(workspace, "(HERE / 'clock').read_text()", "os.system(f'echo 1 >> {HERE}/clock')")
    write_file("suites/clock", "")
    assert (
        "inputs changed during the sweep: clock"
        in workspace.run(workspace.write_suite(), status=1).err
    )


def test_search_is_repeated_after_input_change(workspace):
    add_to_build(workspace, "scale = json.loads((HERE / 'scale.json').read_text())")
    path = workspace.write_suite(
        search={"space": {"train.lr": [0.01, 0.02]}, "trials": 2, "finalists": 1}
    )
    search_trial_ids = []
    for scale in (10, 1, 10):
        write_file("suites/scale.json", json.dumps(scale))
        workspace.run(path)
        search_trial_ids.append(
            {
                search_trial.trial
                for search_trial in suites.plan_suite(path).searches[0].journal.search_trials
            }
        )
    assert search_trial_ids[0] == search_trial_ids[2] and search_trial_ids[0].isdisjoint(
        search_trial_ids[1]
    )
