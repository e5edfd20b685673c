"""Evaluation in tiles, without the full score matrix, and after the weights are saved."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness.evaluation.imported import make_cosine_tiles
from harness.evaluation.protocols import evaluate_scorer
from harness.evaluation.tiles import Tiles
from harness.store.store import WEIGHTS_FILE, Store
from harness.train.execute import execute_job
from harness.train.loop import Trainer
from harness.utils.hashing import compute_content_digest
from support import suites
from support.models import plan_model_job, run_trials


@pytest.mark.parametrize("images_per_identity", [1, 3, 12, 40])
@pytest.mark.parametrize("levels", [3, 1000], ids=["many ties", "few ties"])
def test_tiled_ranking_matches_full_matrix_ranking(images_per_identity, levels):
    random = np.random.default_rng(images_per_identity)
    identities = random.permutation(120) // images_per_identity
    caption_images = random.permutation(np.r_[np.arange(120), random.integers(0, 120, 170)])
    scores = random.integers(0, levels, (290, 120)).astype(np.float32)
    expected = evaluate_scorer(lambda *_: scores, identities, caption_images).queries
    tiled = evaluate_scorer(
        lambda *_: Tiles.from_matrix(scores, 32), identities, caption_images
    ).queries
    assert tiled.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(tiled[key], values, rtol=1e-12, err_msg=key)


def test_embedding_ranking_uses_fraction_of_full_matrix_memory(monkeypatch):
    monkeypatch.setattr("harness.evaluation.tiles._STRIP_SCORES", 1 << 20)
    count = 6000
    embeddings = np.random.default_rng(0).standard_normal((count, 16), np.float32)
    indices = np.arange(count)
    tracemalloc.start()
    evaluation = evaluate_scorer(
        lambda *_: make_cosine_tiles(embeddings, embeddings, indices, indices), indices, indices
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert evaluation.metrics["rSum"] == 600 and peak < 4 * count**2 / 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "cdgcn-bigru"])
def test_tiled_evaluation_of_trial_matches_full_evaluation(monkeypatch, name):
    job, _ = plan_model_job(name)
    store = Store("runs")
    list(execute_job(job, store))
    expected = store.load_queries(job.record)
    monkeypatch.setattr("harness.evaluation.tiles.MAX_IN_MEMORY_SCORES", 0)
    monkeypatch.setattr("harness.evaluation.tiles._MAX_TILE_SIZE", 7)
    monkeypatch.setattr("harness.evaluation.scoring.ModelScorer.score_captions", None)
    trained = store.reload_record(job.record)
    list(execute_job(replace(job, reused_record=trained), store))
    assert store.reload_record(job.record).finished > trained.finished
    for key, values in store.load_queries(job.record).items():
        np.testing.assert_allclose(values, expected[key], err_msg=key)


@pytest.mark.slow
def test_failed_evaluation_resumes_without_retraining(monkeypatch):
    path = suites.write_tiny_suite()
    evaluate_split = Trainer.evaluate

    def raise_memory_error(self, name):
        if name == "test":
            raise MemoryError
        return evaluate_split(self, name)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Trainer, "evaluate", raise_memory_error)
        run_trials(path)
    (weights,) = Path("runs").glob(f"trials/*/{WEIGHTS_FILE}")
    weights_digest = compute_content_digest(weights)
    monkeypatch.setattr(Trainer, "_train_epoch", None)
    (resumed,) = run_trials(path)
    assert (resumed.state, resumed.weights) == ("done", weights_digest)
