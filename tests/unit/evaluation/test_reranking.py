"""Re-ranking with pairs grouped by image, its first-stage metrics, and its cost."""

import numpy as np
import pytest
import torch

from harness.evaluation.cost import measure_inference
from harness.evaluation.ensemble import EnsembleScorer
from harness.evaluation.features import select_rows
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.ranking import rank_queries
from harness.evaluation.settings import EvaluationSettings
from support import suites
from support.models import TWO_STAGES, build_job, build_small_model
from support.workspace import read_report_table

TOP_K = 4


def evaluate_reranked(scoring, split, protocol="full"):
    scorer = EnsembleScorer([scoring], EvaluationSettings(rerank=TOP_K), None).make_scorer(split)
    return evaluate_scorer(scorer, split.identities, split.caption_images, protocol)


def rerank_rows(first_scores, score_pair):
    scores = first_scores.astype(np.float64)
    for query, row in enumerate(first_scores):
        for item in np.argsort(-row)[:TOP_K]:
            scores[query, item] = 100 + score_pair(query, item)
    return scores


@pytest.mark.parametrize(("name", "max_in_memory_scores"), [("blip", 1 << 27), ("rasa", 10)])
@torch.no_grad()
@pytest.mark.slow
def test_grouped_pairs_rank_as_a_loop_over_pairs_does(name, max_in_memory_scores, monkeypatch):
    built = build_small_model(name, {"model.encoder_layers": 2})
    model, scoring, split = built.model, built.scoring, built.data.splits["test"]
    captions, images = np.arange(len(split.caption_images)), np.arange(len(split.identities))
    first_scores = scoring.make_scorer(split)(captions, images)
    reader = scoring.make_reader(split)
    texts = [scoring.encode_texts(reader, captions[[caption]]) for caption in captions]
    gallery = scoring.encode_rerank_block(split.images[split.image_rows])

    def score_pair(caption, image):
        return model.rerank_pairs(texts[caption], select_rows(gallery, [image])).item()

    t2i = rerank_rows(first_scores, score_pair)
    i2t = rerank_rows(first_scores.T, lambda image, caption: score_pair(caption, image))
    monkeypatch.setattr("harness.evaluation.tiles.MAX_IN_MEMORY_SCORES", max_in_memory_scores)
    monkeypatch.setattr("harness.evaluation.tiles._MAX_TILE_SIZE", 8)
    projected_counts = []
    model.text.layers[-1].crossattention.self["key"].register_forward_hook(
        lambda _, inputs, keys: projected_counts.append(len(keys))
    )
    evaluation = evaluate_reranked(scoring, split)

    assert projected_counts == [1] * len(images)
    identities = split.caption_identities, split.identities
    assert evaluation.queries["t2i.ap"] == pytest.approx(rank_queries(t2i, *identities)["ap"])
    assert evaluation.queries["i2t.ap"] == pytest.approx(rank_queries(i2t, *identities[::-1])["ap"])
    assert evaluation.queries["t2i.first"].tolist() == t2i.argmax(1).tolist()


def test_each_fold_reranks_its_own_images_and_reports_its_first_stage():
    built = build_small_model("blip")
    split = built.data.splits["test"]
    encoded_images = []
    encode = built.model.encode_rerank_images
    built.model.encode_rerank_images = lambda images: (
        encoded_images.extend(images) or encode(images)
    )
    evaluation = evaluate_reranked(built.scoring, split, "five-fold")
    pixels = (255 * torch.stack(encoded_images)).round().permute(0, 2, 3, 1)
    assert np.array_equal(pixels, split.images[split.image_rows])
    expected = evaluate_scorer(
        built.scoring.make_scorer(split), split.identities, split.caption_images, "five-fold"
    )
    assert evaluation.first_stage == expected.metrics != evaluation.metrics
    assert expected.first_stage is None


def test_scores_that_all_tie_leave_no_pair_to_rerank():
    built = build_small_model("blip")
    built.model.score = lambda texts, images: 0 * texts["global"] @ images["global"].T
    evaluation = evaluate_reranked(built.scoring, built.data.splits["test"])
    assert evaluation.metrics == evaluation.first_stage


def test_cost_counts_the_second_stage_of_any_model():
    built = build_job(suites.plan_suite(suites.write_tiny_suite(**TWO_STAGES)).trials[0].job)
    costs = [measure_inference(built.scoring, built.data.splits["test"], k) for k in (0, 4, 1000)]
    assert [cost.rerank_flops for cost in costs] == [0, 4 * 2 * 32, 10 * 2 * 32]


def test_cost_of_a_cross_encoder_has_its_fused_layer_and_image_tokens():
    built = build_small_model("blip", {"model.removed_punctuation": ""})
    first, second = (measure_inference(built.scoring, built.data.splits["test"], k) for k in (0, 4))
    width, patches, words = 32, 1 + 6 * 2, second.caption_tokens
    projections = (4 + 2 + 8) * words + 2 * patches  # self-attention, cross-attention and the MLP
    multiply_adds = projections * width**2 + 2 * words * (words + patches) * width + 2 * width
    assert second.rerank_flops == 4 * 2 * multiply_adds
    assert (first.image_embedding, second.image_embedding) == (width, (1 + patches) * width)
    assert second.parameters - first.parameters == 4 * width**2 + 6 * width + 2 * width + 2


@pytest.mark.slow
def test_cross_encoder_is_reranked_by_default_and_both_stages_are_reported(cli):
    path = suites.write_small_suite(
        settings={"model.queue_size": 8, "train.steps_per_epoch": 1},
        variants={"CLIP": {"model": "clip"}, "BLIP": {"model": "blip"}},
        reports=["comparison"],
    )
    cli("run", path, "--debug")
    _, trained, reranked = (trial.record for trial in suites.plan_suite(path).trials)
    assert reranked.metrics["first_stage"] == trained.metrics["test"]
    clip, blip = read_report_table("comparison")
    assert blip["t2i R@1, first stage"] == f"{trained.metrics['test']['t2i']['R@1']:.2f}"
    assert "top 128 re-ranked" in blip["Notes"] and not clip["t2i R@1, first stage"]
    flops = [row["GFLOPs re-ranking"] for row in read_report_table("inference")]
    assert not flops[0]
    assert float(flops[1]) == pytest.approx(reranked.inference.rerank_flops / 1e9, rel=0.01)
