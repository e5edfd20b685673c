"""Tests of the `eccv` and `cxc` protocols against the `eccv_caption` package."""

import json
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.errors import InvalidInputError
from harness.evaluation import metrics
from harness.evaluation.protocols import evaluate_scorer
from support import coco, layouts, suites
from support.models import run_trials

pytestmark = pytest.mark.usefixtures("empty_figures")


def assert_same_metrics(actual, expected):
    assert all(1 < value < 99 for value in expected.values())
    assert {
        (direction, name): actual[direction][name] for direction, name in expected
    } == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_imported_scores_match_reference_metrics_in_any_image_order(cli):
    rng = np.random.default_rng(0)
    captions, images = coco.write_annotations("data/coco", rng.permutation(5000))
    scores = rng.standard_normal((25_000, 5_000), np.float32)
    scores[np.arange(25_000), np.arange(25_000) // 5] += 3
    np.save("scores.npy", scores)
    for protocol, expected in coco.compute_reference_metrics(scores, captions, images).items():
        command = ("score", "coco", "--scores", "scores.npy", "--protocol", protocol, "--json")
        assert_same_metrics(cli(*command, "--name", "mine").json, expected)
    Path("scores.npy").unlink()
    assert "t2i mAP@R" in cli("report").out

    trial = next(t for t in cli("results", "--json").json if t["target"]["protocol"] == "eccv")
    queries = cli("failures", trial["trial"], "--json").json["queries"]
    judged = coco.get_reference_metrics().eccv_gts["t2i"]
    assert {query["caption"] for query in queries} == {
        f"caption {caption_id}" for caption_id in judged
    }
    for query in queries:
        first = int(Path(query["first"]).stem)
        assert first == images[scores[query["query"]].argmax()]
        assert (query["rank"] == 1) == (first in judged[captions[query["query"]]])


def write_features(root, sizes):
    """Write images that encode five words, and captions that add three random words."""
    rng = np.random.default_rng(0)
    words = np.array([a + b for a in "bcdfghjk" for b in "aeiou"])
    root.mkdir(parents=True)
    for stem, count in sizes.items():
        image_words = rng.integers(0, len(words), (count, 5))
        regions = (
            np.eye(len(words))[image_words] + 0.7 + rng.normal(0, 0.02, (count, 5, len(words)))
        )
        np.save(root / f"{stem}_ims.npy", regions.astype(np.float32))
        caption_words = np.hstack(
            [image_words.repeat(5, 0), rng.integers(0, len(words), (5 * count, 3))]
        )
        (root / f"{stem}_caps.txt").write_text("\n".join(map(" ".join, words[caption_words])))


def write_ids(root, order, lines_per_image=5):
    """Write `testall_ids.txt` with the images in `order`. Return the caption and image ids."""
    captions, images = coco.get_test_ids()
    np.savetxt(root / "testall_ids.txt", images[order].repeat(lines_per_image), "%d")
    return captions.reshape(-1, 5)[order].ravel(), images[order]


@pytest.fixture
def precomputed():
    root = Path("data/coco_precomp")
    write_features(root, {"train": 20, "testall": 5000})
    return root


def test_ids_file_affects_trial_id_unless_in_standard_order(precomputed):
    dataset = {"name": "coco-precomp", "protocol": ["5k", "eccv"]}
    path = suites.write_suite(plugins=[str(suites.TINY)], model="tiny", datasets=[dataset])

    def plan_records(order, lines_per_image=5):
        write_ids(precomputed, order, lines_per_image)
        return [trial.record for trial in suites.plan_suite(path).trials]

    trained, standard = plan_records(np.arange(5000))
    assert standard.target.annotations == trained.target.annotations
    same_trained, reordered = plan_records(np.arange(5000)[::-1])
    assert same_trained.trial == trained.trial
    assert reordered.trial != standard.trial
    assert reordered.target.annotations != standard.target.annotations
    assert plan_records(np.arange(5000)[::-1], lines_per_image=1)[1].trial == reordered.trial


def test_precomputed_features_without_valid_ids_are_rejected(cli, precomputed):
    command = ("score", "coco-precomp", "--scores", "s.npy", "--protocol", "cxc")
    assert "testall_ids.txt was not found" in cli(*command, status=2).err
    images = coco.get_test_ids()[1]
    cases = {
        "is not an image id": ["COCO_1.jpg"],
        "has 1,000 ids": images[:1000],
        "line 2: this id differs": np.tile(images, 5),
        "It must hold COCO's image ids": range(5000),
    }
    for message, lines in cases.items():
        (precomputed / "testall_ids.txt").write_text("\n".join(map(str, lines)))
        assert message in cli(*command, status=2).err


@pytest.mark.slow
def test_stored_weights_reproduce_reference_metrics(monkeypatch):
    root = Path("data/coco_precomp")
    write_features(root, {"train": 200, "testall": 5000})
    order = np.random.default_rng(0).permutation(5000)
    ids = write_ids(root, order)
    keys = {"plugins": [str(suites.TINY)], "model": "tiny"}
    (trained,) = run_trials(suites.write_suite(datasets="coco-precomp", **keys))
    monkeypatch.setattr("harness.train.loop.Trainer.run", None)
    dataset = {"name": "coco-precomp", "protocol": ["eccv", "cxc"]}
    _, *evaluated = run_trials(suites.write_suite(datasets=[dataset], **keys))

    captions = (root / "testall_caps.txt").read_text().split("\n")
    model = harness.load(trained.trial, plugins=keys["plugins"])
    expected = coco.compute_reference_metrics(
        model.score(captions, np.load(root / "testall_ims.npy")), *ids
    )
    assert [record.target.protocol for record in evaluated] == ["eccv", "cxc"]
    for record in evaluated:
        assert_same_metrics(record.metrics["test"], expected[record.target.protocol])
        assert any(note.startswith("caption order assumed") for note in record.notes)


def test_split_incompatible_with_judgments_is_rejected(cli):
    def get_error_message(dataset):
        return cli("score", dataset, "--scores", "s.npy", "--protocol", "eccv", status=2).err

    layouts.write_karpathy("data/flickr30k")
    assert "coco and coco-precomp alone" in get_error_message("flickr30k")
    layouts.write_karpathy("data/coco", "coco")
    assert "needs COCO's 5,000" in get_error_message("coco")

    coco.write_annotations("data/coco")
    path = Path("data/coco/dataset_coco.json")
    entries = json.loads(path.read_text())["images"]
    path.write_text(
        json.dumps({"images": [entry | {"cocoid": -entry["cocoid"]} for entry in entries]})
    )
    assert "lacks 1,261 of the queries" in get_error_message("coco")
    path.write_text(json.dumps({"images": [entry | {"cocoid": None} for entry in entries]}))
    with pytest.raises(InvalidInputError, match="needs COCO's ids"):
        datasets = [{"name": "coco", "protocol": "cxc"}]
        suites.plan_suite(suites.write_suite(model="clip-zero-shot", datasets=datasets))


def test_custom_metric_is_computed_from_match_ranks(monkeypatch):
    monkeypatch.setitem(metrics.FUNCTIONS, "MRR", lambda ranks, relevant: 1 / ranks[:, 0])
    monkeypatch.setattr(metrics, "METRICS", (*metrics.METRICS, "MRR"))
    scores = np.array([[3.0, 2, 1], [3, 2, 1], [3, 2, 1]])
    actual = evaluate_scorer(lambda captions, images: scores, np.arange(3), np.arange(3)).metrics
    assert actual["t2i"]["MRR"] == pytest.approx(100 * (1 + 1 / 2 + 1 / 3) / 3)
