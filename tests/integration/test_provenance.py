"""Tests of leak detection through initial weights, lossless copies and shared identities."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from support import suites
from support.workspace import read_report_table, write_pairs_table

pytestmark = pytest.mark.usefixtures("empty_figures")
BOARD = ("board", "reports/leaderboard")


def assert_marked_and_unranked(workspace, path, store="runs"):
    workspace.run(path, "--store", store)
    assert "leak: " in read_report_table("comparison")[0]["Notes"]
    workspace("report", "--store", store)
    (trial_id,) = workspace.get_trial_ids(path, "--store", store)
    boards = [
        read_report_table(file.stem, file.parent) for file in Path(BOARD[1]).glob("board*.csv")
    ]
    (row,) = (row for board in boards for row in board if row["First trial"] == trial_id)
    assert "leak: " in row["Notes"] and not row.get("Rank")


@pytest.fixture
def leaky_trial(workspace):
    """The directory of a trial that was trained on the test images of the dataset `clean`."""
    workspace.use_pixel_input()
    workspace.insert(
        "imports", "from typing import Annotated", "from harness.settings import MayBeFile"
    )
    workspace.insert("settings", "pretrained_weights: Annotated[str | None, MayBeFile] = None")
    path = workspace.write_suite(
        "leaky.yaml", datasets=[write_pairs_table("leaky", train=range(12, 20), test=range(4))]
    )
    workspace.run(path)
    return Path("runs/trials", *workspace.get_trial_ids(path))


def test_setting_that_references_trial_weights_inherits_leak(workspace, leaky_trial):
    settings = {"model.pretrained_weights": str(leaky_trial / "weights.safetensors")}
    assert_marked_and_unranked(
        workspace, workspace.write_suite(datasets=[write_pairs_table("clean")], settings=settings)
    )


def test_copied_trial_directory_keeps_leak_or_reports_unknown_status(workspace, leaky_trial):
    shutil.copytree(leaky_trial, "copy")
    path = workspace.write_suite(
        datasets=[write_pairs_table("clean")], settings={"train.init_from": "copy"}
    )
    assert_marked_and_unranked(workspace, path)
    path = workspace.write_suite(
        datasets=[write_pairs_table("part", test=range(12, 18))],
        settings={"train.init_from": "copy"},
    )
    workspace.run(path, "--store", "elsewhere")
    assert "leak status unknown" in read_report_table("comparison")[0]["Notes"]


def test_weights_without_record_report_unknown_training_data(workspace, leaky_trial):
    shutil.copy(leaky_trial / "weights.safetensors", "foreign.safetensors")
    settings = {"model.pretrained_weights": "foreign.safetensors", "train.epochs": 0}
    workspace.run(
        workspace.write_suite(datasets=[write_pairs_table("clean")], settings=settings),
        "--store",
        "elsewhere",
    )
    assert read_report_table("comparison")[0]["Trained on"] == "weights of unknown training data"


def test_lossless_copy_of_test_image_in_training_is_a_leak(workspace):
    workspace.use_pixel_input()
    dataset = write_pairs_table("data")
    Image.open("data/test12.png").save("data/copy.bmp")
    with Path("data/pairs.csv").open("a") as file:
        file.write("copy.bmp,a person,someone,train\n")
    assert_marked_and_unranked(workspace, workspace.write_suite(datasets=[dataset]))
    assert suites.plan_suite(workspace.write_suite(datasets=[dataset])).trials[0].record.leaked == 1


def test_test_identity_in_training_split_is_a_leak(workspace):
    workspace.use_pixel_input()
    path = workspace.write_suite(datasets=[write_pairs_table("data")])
    annotations = Path("data/pairs.csv")
    original = annotations.read_text()
    annotations.write_text(original.replace(",train3,", ",test12,"))
    assert_marked_and_unranked(workspace, path)

    annotations.write_text(original)  # correcting identity names requires no retraining
    assert ": done." not in workspace.run(path).err
    workspace("report")
    assert [row["Rank"] for row in read_report_table(*BOARD)] == ["1"]
