"""Tests of `harness failures`."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

from support import suites
from support.models import run_trials

CAPTIONS = [
    "=SUM(A1)",
    'a "red", coat',
    "+1 blue coat",
    "a man in a hat",
    "@home with \x1b[31m a green hat",
]


@pytest.fixture
def imported(cli):
    """Return a function that imports scores and returns the trial id. Caption n matches image n."""
    with Path("t.csv").open("w", newline="") as file:
        rows = [(f"p/{n}.png", caption, "test") for n, caption in enumerate(CAPTIONS)]
        csv.writer(file).writerows([("image", "words", "split"), *rows])

    def import_scores(name, scores, *options):
        np.save("s.npy", scores)
        data = ("table", "--root", "t.csv", "--set", "data.caption_column=words")
        cli("score", *data, "--scores", "s.npy", "--name", name, *options)
        return next(t["trial"] for t in cli("results", "--json").json if t["variant"] == name)

    return import_scores


CAPTION_COLUMN_OPTION = ("--set", "data.caption_column=words")


def make_scores(*wrong_pairs):
    """Return scores where `wrong_pairs` (caption, image) beat the matches, in rising order."""
    scores = np.eye(5)
    for index, pair in enumerate(wrong_pairs):
        scores[pair] = 2 + index
    return scores


def test_failures_lists_worst_queries_first_with_match_and_top_result(cli, imported):
    trial = imported("mine", make_scores((0, 1), (4, 2), (4, 3)))
    rows = list(
        csv.DictReader(io.StringIO(cli("failures", trial, *CAPTION_COLUMN_OPTION, "--csv").out))
    )
    assert [[*row.values()] for row in rows[:3]] == [
        ["4", f"'{CAPTIONS[4]}", "6", "p/4.png", "3", "p/3.png"],
        ["0", "'=SUM(A1)", "1", "p/0.png", "2", "p/1.png"],
        ["1", CAPTIONS[1], "3", "p/1.png", "1", "p/1.png"],
    ]
    assert [*rows[0]] == ["query", "caption", "words", "image", "rank", "first"] and len(rows) == 5

    output = cli("failures", trial, *CAPTION_COLUMN_OPTION, "--top", 1).out
    assert "2 of 5 captions did not put a match first. These are the worst 1." in output
    assert "a green hat" in output and "SUM" not in output and "\x1b" not in output


def test_recall_is_grouped_by_caption_length(cli, imported):
    trial = imported("mine", make_scores((0, 1), (2, 1)))
    lengths = cli("failures", trial, *CAPTION_COLUMN_OPTION, "--json").json["lengths"]
    actual = [(group["words"], group["queries"], group["metrics"]["R@1"]) for group in lengths]
    assert actual == [([1, 1], 1, 0), ([3, 3], 2, 50), ([5, 5], 1, 100), ([6, 6], 1, 100)]


def test_against_sorts_queries_by_rank_regression(cli, imported):
    trial = imported("mine", make_scores((0, 1), (0, 2), (3, 4)))
    other = imported("other", make_scores((0, 2), (0, 1), (1, 0)))
    command = ("failures", trial, "--against", other, *CAPTION_COLUMN_OPTION)
    actual = cli(*command, "--json").json["queries"]
    assert [(q["query"], q["rank"], q["other_rank"], q["other_first"]) for q in actual] == [
        (3, 2, 1, "p/3.png"),
        (0, 3, 3, "p/1.png"),
        (2, 1, 1, "p/2.png"),
        (4, 1, 1, "p/4.png"),
        (1, 1, 2, "p/0.png"),
    ]
    output = cli(*command).out
    assert "put one first for 1 of those, and failed on 1 of the rest" in output
    assert "a man in a hat" in output and "SUM" not in output


def test_different_annotations_or_test_set_are_rejected(cli, imported):
    trial = imported("mine", make_scores())
    assert "0 of 5 captions" in cli("failures", trial, *CAPTION_COLUMN_OPTION).out
    assert "required data.* settings with --set" in cli("failures", trial, status=2).err
    Path("moved").mkdir()
    Path("moved/t.csv").write_bytes(Path("t.csv").read_bytes())
    Path("t.csv").write_text(Path("t.csv").read_text().replace("a man", "a boy"))
    assert "has different captions" in cli("failures", trial, *CAPTION_COLUMN_OPTION, status=2).err
    cli("failures", trial, *CAPTION_COLUMN_OPTION, "--root", "moved/t.csv")
    other = imported("other", make_scores())
    assert "the same test set" in cli("failures", trial, "--against", other, status=2).err


def test_five_fold_protocol_ranks_each_caption_within_its_fold(cli):
    images = [7, 2, 9, 0, 4, 1, 8, 3, 6, 5]
    rows = [f"{n}.png,caption {n} {word},test\n" for word in "ab" for n in images]
    Path("t.csv").write_text("".join(["image,caption,split\n", *rows]))
    scores = np.vstack([np.eye(10)] * 2)
    scores[12, [0, 3]] = [5, 2]  # image 0 is in another fold
    np.save("s.npy", scores)
    cli(
        "score",
        "table",
        "--root",
        "t.csv",
        "--scores",
        "s.npy",
        "--protocol",
        "five-fold",
        "--name",
        "a",
    )
    (trial,) = cli("results", "--json").json
    worst, second, *_ = cli("failures", trial["trial"], "--json").json["queries"]
    assert (worst["caption"], worst["rank"], worst["first"]) == ("caption 9 b", 2, "0.png")
    assert second["rank"] == 1


@pytest.mark.slow
def test_failures_supports_trained_and_cross_dataset_trials(cli):
    other = {"name": "toy-regions", "label": "other", "settings": {"data.seed": 1}}
    trained, evaluated = run_trials(suites.write_tiny_suite(test_on=[other]))
    for record, options in ((trained, ()), (evaluated, ("--set", "data.seed=1"))):
        queries = cli("failures", record.trial, "--json", *options).json["queries"]
        hits = [query["first"] == query["image"] for query in queries]
        assert hits == [query["rank"] == 1 for query in queries]
        assert 100 * np.mean(hits) == pytest.approx(record.metrics["test"]["t2i"]["R@1"])
