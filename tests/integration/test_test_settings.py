"""Tests of the `test.*` settings against reference formulas on full matrices."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

import harness
from harness.errors import InvalidInputError
from harness.evaluation import postprocessing
from harness.evaluation.ranking import Relevance, rank_queries, rank_rows
from harness.evaluation.tiles import SINGLE_PROCESS, Tiles
from harness.store.store import Store
from support import suites
from support.models import TWO_STAGES

pytestmark = pytest.mark.usefixtures("empty_figures")


def normalize_nearest_neighbours(scores, bank, neighbours=128, weight=0.75):
    """`bank` is [training queries, gallery]."""
    return scores - weight * np.sort(bank, axis=0)[-neighbours:].mean(0)


def normalize_querybank(scores, bank, scale=20):
    hubs = set(bank.argmax(1))
    normalized = scale * scores - logsumexp(scale * bank, axis=0)
    return np.array(
        [n if s.argmax() in hubs else s for s, n in zip(scores, normalized, strict=True)]
    )


def rerank_scores(scores, second_scores, top):
    """Return scores whose order is `scores` with the `top` items sorted by `second_scores`."""
    result = np.empty_like(scores)
    for row, (first_row, second_row) in enumerate(zip(scores, second_scores, strict=True)):
        order = list(np.argsort(-first_row))
        order[:top] = sorted(order[:top], key=lambda item: -second_row[item])
        result[row, order] = -np.arange(len(order))
    return result


def compute_stage_ranks(stage, scores, queries, gallery):
    relevance = Relevance.from_identities(queries, gallery)
    return rank_rows(Tiles.from_matrix(scores, 16), relevance, [stage])["rank"].tolist()


@pytest.fixture
def made_up():
    random = np.random.default_rng(0)
    scores, bank = random.uniform(-1, 1, (2, 50, 70)).astype(np.float32)
    return scores, bank, random.integers(0, 30, 50), np.arange(70) % 30


def test_each_stage_matches_reference_formula(made_up):
    scores, bank, *identities = made_up
    tiles = Tiles.from_matrix(bank.T, 16)
    cases = [
        (
            postprocessing.make_nnn_stage(tiles, 8, 0.75, SINGLE_PROCESS),
            normalize_nearest_neighbours(scores, bank, 8),
        ),
        (
            postprocessing.make_nnn_stage(tiles, 128, 2, SINGLE_PROCESS),
            normalize_nearest_neighbours(scores, bank, 128, 2),
        ),
        (
            postprocessing.make_querybank_stage(tiles, 20, SINGLE_PROCESS),
            normalize_querybank(scores, bank),
        ),
        (
            postprocessing.make_rerank_stage(lambda q, g: bank[q, g], 12),
            rerank_scores(scores, bank, 12),
        ),
        (postprocessing.make_rerank_stage(lambda q, g: bank[q, g], 500), bank),
    ]
    base_ranks = rank_queries(scores, *identities)["rank"].tolist()
    for stage, expected_scores in cases:
        expected_ranks = rank_queries(expected_scores, *identities)["rank"].tolist()
        assert compute_stage_ranks(stage, scores, *identities) == expected_ranks != base_ranks


def test_ties_rank_pessimistically_in_second_stage(made_up):
    scores, _, queries, gallery = made_up
    oracle_stage = postprocessing.make_rerank_stage(
        lambda q, g: (queries[q] == gallery[g]).astype(float), 10
    )
    match_counts = (queries[:, None] == gallery).sum(1)
    assert (
        compute_stage_ranks(oracle_stage, 0 * scores, queries, gallery)
        == (70 - match_counts + 1).tolist()
    )
    constant_stage = postprocessing.make_rerank_stage(lambda q, g: np.zeros(len(q)), 70)
    assert (
        compute_stage_ranks(constant_stage, scores, queries, gallery)
        == (70 - match_counts + 1).tolist()
    )


def test_test_settings_do_not_change_trained_model_id():
    (default,) = suites.plan_suite(suites.write_tiny_suite()).trials
    vary = {"test.normalization": ["none", "nnn", "querybank"], "test.nnn_neighbours": [4]}
    plan = suites.plan_suite(suites.write_tiny_suite(vary=vary))
    trained, *evaluated = plan.get_unique_trials()
    assert trained.record.trial == default.record.trial
    assert trained.record.config == default.record.config
    assert [trial.record.members for trial in evaluated] == [[default.record.trial]] * 2
    assert [trial.record.config["test.normalization"] for trial in evaluated] == [
        "nnn",
        "querybank",
    ]


def test_training_image_size_needs_no_extra_evaluation():
    plan = suites.plan_suite(
        suites.write_small_suite(vary={"test.image_size": [None, [48, 16], [64, 24]]})
    )
    assert [trial.record.kind for trial in plan.get_unique_trials()] == ["trained", "evaluated"]


@pytest.mark.parametrize(
    ("write", "keys", "message"),
    [
        (
            suites.write_tiny_suite,
            {"settings": {"test.image_size": 32}},
            "tiny reads region features",
        ),
        (
            suites.write_small_suite,
            {"settings": {"test.image_size": 30}},
            "multiple of the patch size, 8",
        ),
        (
            suites.write_small_suite,
            {"settings": {"test.image_size": "64x24"}},
            "Give a height and a width",
        ),
        (suites.write_tiny_suite, {"settings": {"test.rerank": -1}}, "at least 0"),
        (
            suites.write_tiny_suite,
            {"search": {"space": {"test.rerank": [1]}, "trials": 1}},
            "under `vary:`",
        ),
    ],
)
def test_invalid_test_settings_are_rejected_before_training(write, keys, message):
    with pytest.raises(InvalidInputError, match=message):
        suites.plan_suite(write(**keys))


@pytest.mark.slow
@pytest.mark.parametrize("max_in_memory_scores", [1 << 27, 10])
def test_stored_model_is_normalized_and_reranked_in_both_directions(
    cli, monkeypatch, max_in_memory_scores
):
    monkeypatch.setattr("harness.evaluation.tiles.MAX_IN_MEMORY_SCORES", max_in_memory_scores)
    monkeypatch.setattr("harness.evaluation.tiles._MAX_TILE_SIZE", 8)
    cli("run", suites.write_tiny_suite(**TWO_STAGES), "--debug")
    vary = {"test.normalization": ["none", "nnn", "querybank"], "test.rerank": [4]}
    path = suites.write_tiny_suite(vary=vary, settings={"test.nnn_neighbours": 8}, **TWO_STAGES)
    monkeypatch.setattr("harness.train.loop.Trainer.run", None)
    cli("run", path, "--debug")

    trials = suites.plan_suite(path).get_unique_trials()
    source = trials[0].job.data.open_source()
    train, test = source.get_split("train"), source.get_split("test")
    retriever = harness.load(trials[0].record.trial, plugins=TWO_STAGES["plugins"])
    bank_images, images = (split.images.open()[split.images.rows] for split in (train, test))
    scores = retriever.score(test.captions, images)
    banks = retriever.score(train.captions, images), retriever.score(test.captions, bank_images).T
    texts = retriever.encode_texts(test.captions)["global"]
    with torch.no_grad():
        products = texts[:, None] * retriever.encode_images(images)["global"]
        second = retriever.model.metric(products)[..., 0].numpy()
    expected = [
        (scores, scores.T),
        (
            normalize_nearest_neighbours(scores, banks[0], 8),
            normalize_nearest_neighbours(scores.T, banks[1], 8),
        ),
        (normalize_querybank(scores, banks[0]), normalize_querybank(scores.T, banks[1])),
        (rerank_scores(scores, second, 4), rerank_scores(scores.T, second.T, 4)),
    ]
    caption_identities = test.identities[test.caption_images]
    for trial, (t2i, i2t) in zip(trials, expected, strict=True):
        actual = Store("runs").load_queries(trial.record)
        assert actual["t2i.ap"] == pytest.approx(
            rank_queries(t2i, caption_identities, test.identities)["ap"]
        )
        assert actual["i2t.ap"] == pytest.approx(
            rank_queries(i2t, test.identities, caption_identities)["ap"]
        )
        assert actual["t2i.first"].tolist() == t2i.argmax(1).tolist()
    assert len({str(trial.record.metrics["val"]) for trial in trials}) == 4

    report = Path("reports/suite/README.md").read_text()
    assert "| nearest-neighbour normalisation" in report and "| top 4 re-ranked" in report
    assert "querybank normalisation" in cli("results").out


@pytest.mark.slow
def test_rerank_without_second_stage_fails_and_keeps_training_result(cli):
    path = suites.write_tiny_suite(settings={"test.rerank": 4})
    assert "defines no rerank_pairs()" in cli("run", path, "--debug", status=1).err
    assert [trial["state"] for trial in cli("plan", path, "--json").json] == ["done", "failed"]


@pytest.mark.slow
def test_test_image_size_matches_init_from_at_that_size(cli):
    path = suites.write_small_suite(vary={"test.image_size": [None, [64, 24]]})
    cli("run", path, "--debug")
    trained, resized = cli("plan", path, "--json").json
    assert "tested at 64x24" in resized["notes"]
    assert resized["inference"]["image_flops"] > 1.5 * trained["inference"]["image_flops"]

    resized_settings = {
        "model.image_size": [64, 24],
        "train.epochs": 0,
        "train.init_from": trained["trial"],
    }
    path = suites.write_small_suite("moved.yaml", settings=resized_settings)
    cli("run", path, "--debug")
    (expected,) = cli("plan", path, "--json").json
    assert resized["metrics"]["test"] == expected["metrics"]["test"] != trained["metrics"]["test"]
