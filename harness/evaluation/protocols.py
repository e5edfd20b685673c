"""Evaluation protocols, which define the captions and images that are ranked against each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from harness.data.source import DataSource
from harness.errors import InvalidInputError
from harness.store.record import Metrics, Protocol, ProtocolName

from . import bidirectional_ranking
from .judgments import JUDGED_PROTOCOLS
from .metrics import QueryResults, summarize_queries
from .ranking import Judgments, Relevance, Stage, rank_rows
from .tiles import SINGLE_PROCESS, ProcessGroup, ScoreMatrix, Tiles


@dataclass(frozen=True)
class StagedScores:
    """A score matrix, with the postprocessing stages to apply in each direction before ranking."""

    scores: ScoreMatrix
    stages: dict[str, list[Stage]] = field(default_factory=dict)
    rerank_stages: dict[str, Stage] = field(default_factory=dict)
    """Applied after `stages`. The ranking before them is evaluated too."""

    def list_rankings(self) -> list[StagedScores]:
        """Return the final ranking, followed by the first stage if it is re-ranked."""
        if not self.rerank_stages:
            return [self]
        stages = {
            direction: [*self.stages.get(direction, []), stage]
            for direction, stage in self.rerank_stages.items()
        }
        return [StagedScores(self.scores, stages), StagedScores(self.scores, self.stages)]


Scorer = Callable[[np.ndarray, np.ndarray], ScoreMatrix]
"""A function from caption indices and image indices to their score matrix."""
StagedScorer = Callable[[np.ndarray, np.ndarray], ScoreMatrix | StagedScores]

FOLD_COUNT = 5
COCO_TEST_IMAGES = 5_000
_COLLAPSE_STD_THRESHOLD = 0.01  # small relative to hinge margins of 0.2 and temperatures of 0.02


@dataclass(frozen=True)
class Evaluation:
    queries: QueryResults
    metrics: Metrics
    is_collapsed: bool
    first_stage: Metrics | None = None
    """The metrics before re-ranking, if there is any."""


def get_stored_protocol(name: ProtocolName) -> Protocol:
    """Return the protocol that is stored for `name`: `5k` is `full` on 5,000 images."""
    return "full" if name == "5k" else name


def resolve_protocol(name: ProtocolName, source: DataSource, split: str = "test") -> Protocol:
    """Return the stored protocol for `name`. Raise `InvalidInputError` if it does not apply to `split`."""
    if name == "full" and split not in source.split_names:
        return "full"  # a search needs no test split
    return source.get_cached(
        f"{split} under {name}", lambda: _validate_protocol(name, source, split)
    )


def _validate_protocol(name: ProtocolName, source: DataSource, split: str) -> Protocol:
    identities = source.get_split(split).identities
    subject = f"The {split} split of {source.dataset.name} at {source.root}"
    advice = source.corpus.split_advice
    is_coco = (source.dataset.benchmark or "").startswith("coco")
    if name in JUDGED_PROTOCOLS and not is_coco:
        raise InvalidInputError(
            f"The {name} protocol has judgments for coco and coco-precomp alone, and "
            f"not for {source.dataset.name}."
        )
    needs_full_split = name == "5k" or (name != "full" and is_coco)
    if needs_full_split and len(identities) != COCO_TEST_IMAGES:
        raise InvalidInputError(
            f"{subject} has {len(identities):,} images, and the {name} protocol needs COCO's "
            f"{COCO_TEST_IMAGES:,}. Use a complete copy, or the protocol full. {advice}".rstrip()
        )
    protocol = get_stored_protocol(name)
    if protocol == "five-fold" and len(identities) % FOLD_COUNT:
        raise InvalidInputError(
            f"{subject} has {len(identities):,} images, which cannot be divided into five equal folds. "
            "Use the protocol full."
        )
    if any(np.ptp(identities[images]) == 0 for images in split_folds(len(identities), protocol)):
        qualifier = " in a fold" if protocol == "five-fold" else ""
        raise InvalidInputError(
            f"{subject} has only one identity{qualifier}: every caption matches every image, so any "
            f"model would score 100. Give it at least two. {advice}".rstrip()
        )
    return protocol


def split_folds(image_count: int, protocol: Protocol) -> list[np.ndarray]:
    """Return the image indices of each gallery of `protocol`."""
    return np.split(np.arange(image_count), FOLD_COUNT if protocol == "five-fold" else 1)


def iter_galleries(
    image_count: int, caption_images: np.ndarray, protocol: Protocol
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the caption indices and image indices of each gallery, in the order of the results."""
    for fold in split_folds(image_count, protocol):
        yield np.flatnonzero(np.isin(caption_images, fold)), fold


def evaluate_scorer(
    scorer: StagedScorer,
    identities: np.ndarray,
    caption_images: np.ndarray,
    protocol: Protocol = "full",
    judgments: Judgments | None = None,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Evaluation:
    """Rank the scores of `scorer` in both directions, and compute the metrics.

    Under `five-fold`, a query is ranked within its fold. `judgments` must be given if and only if
    `protocol` is in `JUDGED_PROTOCOLS`.
    """
    assert (judgments is not None) == (protocol in JUDGED_PROTOCOLS)
    fold_results = []
    score_stds = []
    for captions, images in iter_galleries(len(identities), caption_images, protocol):
        query_identities = {"t2i": identities[caption_images[captions]], "i2t": identities[images]}
        relevance = judgments or {
            "t2i": Relevance.from_identities(query_identities["t2i"], query_identities["i2t"]),
            "i2t": Relevance.from_identities(query_identities["i2t"], query_identities["t2i"]),
        }
        scores = scorer(captions, images)
        staged = scores if isinstance(scores, StagedScores) else StagedScores(scores)
        rankings = []
        for ranking in staged.list_rankings():
            results = _rank_directions(ranking, relevance, judgments is None, process_group)
            results["t2i"]["first"] = images[results["t2i"]["first"]].astype(np.int32)
            results["i2t"].pop("first", None)
            for direction, result in results.items():
                result["identity"] = query_identities[direction][
                    relevance[direction].evaluated_queries
                ].astype(np.int32)
            rankings.append(
                {
                    f"{direction}.{name}": values
                    for direction, result in results.items()
                    for name, values in result.items()
                }
            )
        fold_results.append(rankings)
        score_stds.append(_estimate_score_std(staged.scores))
    queries, *first_stage = (
        {key: np.concatenate([fold[key] for fold in folds]) for key in folds[0]}
        for folds in zip(*fold_results, strict=True)
    )
    return Evaluation(
        queries,
        summarize_queries(queries),
        max(score_stds) < _COLLAPSE_STD_THRESHOLD,
        summarize_queries(first_stage[0]) if first_stage else None,
    )


def _rank_directions(
    staged: StagedScores, relevance: Judgments, is_symmetric: bool, process_group: ProcessGroup
) -> dict[str, QueryResults]:
    """Rank both directions. `is_symmetric` is true if they have the same matching pairs."""
    tiles = Tiles.from_matrix(staged.scores)
    has_few_matches = relevance["i2t"].counts.max() <= bidirectional_ranking.MAX_COLUMN_MATCHES
    if isinstance(staged.scores, Tiles) and is_symmetric and has_few_matches and not staged.stages:
        t2i, i2t = bidirectional_ranking.rank_both_directions(
            tiles, relevance["t2i"], relevance["i2t"], process_group
        )
        return {"t2i": t2i, "i2t": i2t}
    return {
        direction: rank_rows(
            rows, relevance[direction], staged.stages.get(direction, []), process_group
        )
        for direction, rows in (("t2i", tiles), ("i2t", tiles.T))
    }


def _estimate_score_std(scores: ScoreMatrix) -> float:
    """Return the mean, over a sample of captions, of the standard deviation of a caption's scores."""
    if isinstance(scores, Tiles):
        scores = scores.get_tile(0, 0)
    sample = np.asarray(scores[:: max(1, len(scores) // 256)], np.float64)
    if not np.isfinite(sample).all() or sample.shape[1] < 2:
        return np.inf
    return float(sample.std(axis=1).mean())
