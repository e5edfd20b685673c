from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from harness.data.corpus import Pairing
from harness.errors import TrialError
from harness.evaluation import imported
from harness.evaluation.metrics import get_query_values
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.ranking import rank_queries
from harness.store.record import METRICS
from support import layouts


def compute_mean_metrics(scores, queries, gallery, block=None):
    results = rank_queries(np.asarray(scores), np.asarray(queries), np.asarray(gallery), block)
    query_values = {f"t2i.{key}": value for key, value in results.items()}
    return [get_query_values(query_values, "t2i", name).mean() for name in METRICS]


def evaluate_matrix(scores, identities, caption_images, protocol="full"):
    return evaluate_scorer(lambda c, i: scores[np.ix_(c, i)], identities, caption_images, protocol)


def test_metrics_for_matches_at_ranks_two_and_five():
    assert compute_mean_metrics([[6, 5, 4, 3, 2, 1]], [1], [0, 1, 0, 0, 1, 0]) == pytest.approx(
        [0, 100, 100, 45, 40]
    )


def test_ties_are_ranked_pessimistically():
    assert compute_mean_metrics(np.ones((20, 20)), range(20), range(20))[:3] == [0, 0, 0]


def test_nan_score_raises_error():
    with pytest.raises(TrialError, match="NaN"):
        compute_mean_metrics([[1, np.nan]], [0], [0, 1])


@given(st.integers(0, 2**32 - 1), st.integers(1, 8), st.integers(1, 4))
def test_both_directions_equal_trec_eval(seed, people, views):
    random = np.random.default_rng(seed)
    identities = np.arange(people).repeat(views)
    caption_images = np.arange(len(identities)).repeat(random.integers(1, 4, len(identities)))
    scores = (
        random.permutation(len(caption_images) * len(identities)).reshape(-1, len(identities)) / 7
    )
    actual, caption_identities = (
        evaluate_matrix(scores, identities, caption_images).metrics,
        identities[caption_images],
    )
    for direction, matrix, rows, columns in (
        ("t2i", scores, caption_identities, identities),
        ("i2t", scores.T, identities, caption_identities),
    ):
        qrels = {
            str(q): {str(d): int(a == b) for d, b in enumerate(columns)} for q, a in enumerate(rows)
        }
        run = {
            str(q): {str(d): float(s) for d, s in enumerate(row)} for q, row in enumerate(matrix)
        }
        expected = pytrec_eval.RelevanceEvaluator(qrels, {"map", "success"}).evaluate(run).values()
        for name, key in zip(
            METRICS, ("success_1", "success_5", "success_10", "map"), strict=False
        ):
            assert actual[direction][name] == pytest.approx(
                100 * np.mean([query[key] for query in expected])
            )
    assert actual["rSum"] == pytest.approx(
        sum(actual[direction][name] for direction in ("t2i", "i2t") for name in METRICS[:3])
    )


@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 3, None]))
def test_block_ranking_with_ties_matches_reference_sort_in_any_gallery_order(seed, block):
    random = np.random.default_rng(seed)
    gallery = random.integers(0, 5, 14)
    queries, scores = random.choice(gallery, 7), random.choice([-np.inf, 0, 1, 2], (7, 14))
    expected = []
    for row, identity in zip(scores, queries, strict=True):
        ordered = sorted(zip(-row, gallery == identity, strict=True))
        ranks = np.array([rank for rank, (_, match) in enumerate(ordered, 1) if match])
        precision = np.arange(1, len(ranks) + 1) / ranks
        expected.append(
            [ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, precision.mean(), precision[-1]]
        )
    order = random.permutation(14)
    assert compute_mean_metrics(scores[:, order], queries, gallery[order], block) == pytest.approx(
        100 * np.mean(expected, 0)
    )


def test_five_folds_are_the_mean_of_five_separate_rankings():
    scores = np.random.default_rng(0).normal(size=(100, 20))
    actual = evaluate_matrix(scores, np.arange(20), np.arange(20).repeat(5), "five-fold").metrics
    fold_scores = [scores[20 * n : 20 * n + 20, 4 * n : 4 * n + 4] for n in range(5)]
    folds = [
        evaluate_matrix(block, np.arange(4), np.arange(4).repeat(5)).metrics
        for block in fold_scores
    ]
    assert actual["rSum"] == pytest.approx(np.mean([fold["rSum"] for fold in folds]))
    assert actual["i2t"]["mAP"] == pytest.approx(np.mean([fold["i2t"]["mAP"] for fold in folds]))


@pytest.mark.parametrize("protocol", ["full", "five-fold"])
def test_tiled_embedding_scorer_matches_full_matrix_metrics(monkeypatch, protocol):
    random, caption_images = np.random.default_rng(0), np.arange(40).repeat(5)
    np.save("t.npy", random.normal(size=(200, 16)))
    np.save("i.npy", random.normal(size=(40, 16)))
    split = Pairing(np.arange(40), caption_images)
    scorer = imported.load_embedding_scorer(Path("t.npy"), Path("i.npy"), split)
    texts, images = (
        rows / np.linalg.norm(rows, axis=1)[:, None] for rows in map(np.load, ("t.npy", "i.npy"))
    )
    expected = evaluate_matrix(texts @ images.T, split.identities, caption_images, protocol).metrics
    monkeypatch.setattr("harness.evaluation.tiles._MAX_TILE_SIZE", 7)
    assert not isinstance(scorer(np.arange(200), np.arange(40)), np.ndarray)
    assert evaluate_scorer(scorer, split.identities, caption_images, protocol).metrics == expected


def test_score_needs_only_annotations_and_accepts_embeddings(cli):
    for image in layouts.write_flickr8k("d").rglob("*.jpg"):
        image.unlink()
    images = np.eye(4) * [1, 2, 3, 4]
    texts = np.eye(4).repeat(5, axis=0)
    texts[:5] = [0.5, 1, 0, 0]
    (
        np.save("t.npy", texts),
        np.save("i.npy", images),
        np.save("s.npy", texts / np.linalg.norm(texts, axis=1)[:, None]),
    )
    command = ["score", "flickr8k", "--root", "d", "--json"]
    metrics = cli(*command, "--scores", "s.npy").json
    assert (metrics["t2i"]["R@1"], metrics["i2t"]["R@1"]) == (75, 100)
    assert (
        cli(*command, "--text-embeddings", "t.npy", "--image-embeddings", "i.npy").json == metrics
    )

    (
        np.save("turned.npy", texts.T),
        np.save("nan.npy", texts * np.nan),
        np.save("object.npy", texts.astype(object)),
    )
    Path("empty.npy").touch()
    expected_errors = {
        "turned": "Transpose it",
        "nan": "NaN",
        "object": "array of numbers",
        "empty": "array",
        "gone": "No such",
    }
    for name, message in expected_errors.items():
        assert message in cli(*command, "--scores", f"{name}.npy", status=2).err
