"""After near ties are rescored, fp16 scores give the same ranking as fp32 scores."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from harness.evaluation.fp16_rescoring import rescore_near_ties
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.ranking import rank_queries
from harness_models.cdgcn.network import Cdgcn
from support.models import build_small_model


def rank_both_directions(scores, captions, images):
    directions = (
        rank_queries(scores.numpy(), captions, images),
        rank_queries(scores.numpy().T, images, captions),
    )
    return [values.tolist() for direction in directions for values in direction.values()]


@pytest.mark.parametrize("seed", range(12))
def test_rescoring_near_ties_gives_exact_results_for_every_query(seed):
    random = np.random.default_rng(seed)
    captions, images = random.integers(0, 150, 400), random.integers(0, 150, 200)
    matches = torch.tensor(captions[:, None] == images)
    exact_scores = (
        torch.tensor(random.normal(size=(400, 200)), dtype=torch.float32) + seed % 3 * matches
    )
    exact_scores[:, 1::20] = exact_scores[:, ::20]  # exact ties, as from duplicate images
    scores = exact_scores + torch.tensor(
        random.standard_t(8, exact_scores.shape) * 1e-3, dtype=torch.float32
    )
    scores[seed, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])  # overflow
    assert rank_both_directions(scores.nan_to_num(), captions, images) != rank_both_directions(
        exact_scores, captions, images
    )
    assert rescore_near_ties(scores, matches, lambda rows, columns: exact_scores[rows, columns])
    assert rank_both_directions(scores, captions, images) == rank_both_directions(
        exact_scores, captions, images
    )
    assert (scores == exact_scores).float().mean() < 0.15


def test_rescoring_aborts_on_constant_score_matrix():
    exact_scores = torch.ones(50, 50)
    assert not rescore_near_ties(
        exact_scores + 1e-3, torch.eye(50).bool(), lambda *pairs: exact_scores[pairs]
    )


def test_rescoring_preserves_exact_nan_score():
    exact_scores = torch.randn(50, 50, generator=torch.Generator().manual_seed(0))
    exact_scores[3, 7] = torch.nan
    scores = exact_scores.clone()
    assert rescore_near_ties(scores, torch.eye(50).bool(), lambda *pairs: exact_scores[pairs])
    assert scores[3, 7].isnan()


def score_in_fp16_and_fp32(built):
    split = built.data.splits["test"]
    scoring = built.scoring
    all_indices = np.arange(len(split.caption_images)), np.arange(len(split.identities))
    return split, [scoring.make_scorer(split, in_fp16)(*all_indices) for in_fp16 in (True, False)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cdgcn-bigru", "scan", "vse"])
def test_fp16_scoring_matches_fp32_metrics(name):
    built = build_small_model(name, {"data.test": 100})
    with patch.object(
        Cdgcn, "score_pairs", autospec=True, side_effect=Cdgcn.score_pairs
    ) as score_pairs_mock:
        split, (in_fp16, exact) = score_in_fp16_and_fp32(built)
    assert score_pairs_mock.called and (name == "vse" or np.abs(in_fp16 - exact).max() > 1e-5)
    actual, expected = (
        evaluate_scorer(lambda *_, s=s: s, split.identities, split.caption_images)
        for s in (in_fp16, exact)
    )
    for direction in ("t2i", "i2t"):  # fp32 itself rounds a pair differently alone and in a block
        assert (
            actual.queries[f"{direction}.rank"] != expected.queries[f"{direction}.rank"]
        ).sum() <= 1
        assert actual.metrics[direction] == pytest.approx(expected.metrics[direction], abs=1e-3)


def test_subclass_that_overrides_score_is_scored_in_fp32():
    class Shifted(Cdgcn):
        def score(self, texts, images):
            return super().score(texts, images) + 1e-4 * images["global"][:, 0]

    built = build_small_model("cdgcn-bigru", {"data.test": 100})
    built.model.__class__ = Shifted
    np.testing.assert_array_equal(*score_in_fp16_and_fp32(built)[1])
