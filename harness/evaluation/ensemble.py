"""Scoring of stored models under the `test.*` settings. Several models form an ensemble."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch

from harness.data.prepare import PreparedSplit
from harness.errors import TrialError
from harness.model.module import Model

from . import postprocessing
from .features import CaptionGroups, ImageGroups, all_reduce_sum, get_world_group
from .protocols import StagedScorer, StagedScores
from .ranking import Stage
from .reranking import ImageReader, score_candidates
from .scoring import ModelScorer, merge_representatives, score_in_tiles
from .settings import EvaluationSettings
from .tiles import ScoreMatrix, Tiles, average_matrices, choose_tile_size, fits_in_memory


def _sample_bank_indices(total: int, size: int) -> np.ndarray:
    """Return at most `size` sorted indices below `total`.

    They are the same for every model and seed.
    """
    return np.sort(np.random.RandomState(0).permutation(total)[:size])


@dataclass(frozen=True)
class _EnsembleFeatures:
    """Captions and images, encoded by each model of the ensemble."""

    texts: list[CaptionGroups]
    images: list[ImageGroups]

    @cached_property
    def representatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The index of the first identical item, for each caption and for each image."""
        return merge_representatives(self.texts), merge_representatives(self.images)


class FeatureCache:
    """The features of the last weights that this process evaluated, for their other `test.*` values."""

    def __init__(self) -> None:
        self._key: object = None
        self._features: dict[Hashable, _EnsembleFeatures] = {}

    def select(self, key: object) -> None:
        """Discard the features unless they are for `key`, which identifies weights and splits."""
        if key != self._key:
            self._key, self._features = key, {}

    def get_or_encode(
        self, name: Hashable, encode: Callable[[], _EnsembleFeatures]
    ) -> _EnsembleFeatures:
        if name not in self._features:
            self._features[name] = encode()
        return self._features[name]


@dataclass(frozen=True)
class EnsembleScorer:
    model_scorers: list[ModelScorer]
    settings: EvaluationSettings
    training_split: PreparedSplit | None
    cache: FeatureCache = field(default_factory=FeatureCache)

    def __post_init__(self) -> None:
        if (
            self.settings.rerank
            and type(self.model_scorers[0].model).rerank_pairs is Model.rerank_pairs
        ):
            raise TrialError(
                "test.rerank needs a second stage, and this model defines no rerank_pairs(). "
                "Give test.rerank only to the variants that have one."
            )

    def make_scorer(self, split: PreparedSplit, by_identity: bool = True) -> StagedScorer:
        """Return a scorer for `split`. `by_identity` is true if matches are defined by identity."""
        if self.settings.needs_bank or self.settings.rerank:
            return partial(self._score_with_stages, split)
        # fp16 rescoring finds only the near ties of a single model's scores with identity matches.
        in_fp16 = None if by_identity and len(self.model_scorers) == 1 else False
        scorers = [model_scorer.make_scorer(split, in_fp16) for model_scorer in self.model_scorers]

        def score_ensemble(captions: np.ndarray, images: np.ndarray) -> ScoreMatrix:
            if fits_in_memory(len(captions), len(images)):
                return average_matrices(scorer(captions, images) for scorer in scorers)
            tile_size = choose_tile_size(max(len(captions), len(images)))
            encoded = self._encode_split(split, captions, images, tile_size)
            return score_in_tiles(self.model_scorers, encoded.texts, encoded.images)

        return score_ensemble

    def _encode_split(
        self, split: PreparedSplit, captions: np.ndarray, images: np.ndarray, tile_size: int
    ) -> _EnsembleFeatures:
        def encode() -> _EnsembleFeatures:
            return _EnsembleFeatures(
                [s.encode_caption_groups(split, captions, tile_size) for s in self.model_scorers],
                [s.encode_image_groups(split, images, tile_size) for s in self.model_scorers],
            )

        name = split.name, captions.tobytes(), images.tobytes(), tile_size
        return self.cache.get_or_encode(name, encode)

    @cached_property
    def _bank(self) -> _EnsembleFeatures:
        split = self.training_split
        assert split is not None
        size = self.settings.bank_size
        captions = _sample_bank_indices(len(split.caption_images), size)
        return self._encode_split(
            split, captions, _sample_bank_indices(len(split.identities), size), choose_tile_size(1)
        )

    def _make_tiles(self, text_source: _EnsembleFeatures, image_source: _EnsembleFeatures) -> Tiles:
        """Score the captions of `text_source` against the images of `image_source`.

        A small matrix is computed once and kept in memory.
        """
        tiles = score_in_tiles(self.model_scorers, text_source.texts, image_source.images)
        shape = (len(tiles.T.gallery), len(tiles.gallery))
        if not fits_in_memory(*shape):
            return tiles
        scores = np.zeros(shape, np.float32)
        for rows, strip in tiles.iter_strips(get_world_group()):
            scores[rows] = strip[:, tiles.column_positions]
        all_reduce_sum(torch.from_numpy(scores), self.model_scorers[0].device)
        return Tiles.from_matrix(scores)

    def _score_with_stages(
        self, split: PreparedSplit, captions: np.ndarray, images: np.ndarray
    ) -> StagedScores:
        settings = self.settings
        bank_size = settings.bank_size if settings.needs_bank else 0
        tile_size = choose_tile_size(max(len(captions), len(images), bank_size))
        encoded = self._encode_split(split, captions, images, tile_size)
        t2i: list[Stage] = []
        i2t: list[Stage] = []
        if settings.needs_bank:
            t2i.append(self._make_normalization_stage(self._make_tiles(self._bank, encoded).T))
            i2t.append(self._make_normalization_stage(self._make_tiles(encoded, self._bank)))
        tiles = self._make_tiles(encoded, encoded)
        stages = {"t2i": t2i, "i2t": i2t}
        if not settings.rerank:
            return StagedScores(tiles, stages)
        rerank_stages = self._make_rerank_stages(
            encoded, lambda block: split.images[split.image_rows[images[block]]], tiles, stages
        )
        return StagedScores(tiles, stages, rerank_stages)

    def _make_normalization_stage(self, bank: Tiles) -> Stage:
        settings = self.settings
        if settings.normalization == "querybank":
            return postprocessing.make_querybank_stage(
                bank, settings.querybank_scale, get_world_group()
            )
        return postprocessing.make_nnn_stage(
            bank, settings.nnn_neighbours, settings.nnn_weight, get_world_group()
        )

    def _make_rerank_stages(
        self,
        encoded: _EnsembleFeatures,
        read_images: ImageReader,
        tiles: Tiles,
        stages: dict[str, list[Stage]],
    ) -> dict[str, Stage]:
        """Score the candidates of all queries, and return the stages that reorder them.

        A pair is scored once, even if both directions select it. Identical pairs count as one, so
        they tie. An ensemble's score is the mean of its members'.
        """
        top_k = self.settings.rerank
        caption_representatives, image_representatives = encoded.representatives
        image_count = len(image_representatives)

        def get_keys(captions: np.ndarray, images: np.ndarray) -> np.ndarray:
            return caption_representatives[captions] * image_count + image_representatives[images]

        t2i, i2t = (
            postprocessing.find_rerank_candidates(rows, stages[direction], top_k, get_world_group())
            for direction, rows in (("t2i", tiles), ("i2t", tiles.T))
        )
        keys = np.union1d(get_keys(*t2i), get_keys(*i2t[::-1]))
        members = zip(self.model_scorers, encoded.texts, encoded.images, strict=True)
        scores = np.mean(
            [
                score_candidates(*member, read_images, *np.divmod(keys, image_count))
                for member in members
            ],
            axis=0,
        )

        def get_scores(captions: np.ndarray, images: np.ndarray) -> np.ndarray:
            return scores[np.searchsorted(keys, get_keys(captions, images))]

        return {
            "t2i": postprocessing.make_rerank_stage(get_scores, top_k),
            "i2t": postprocessing.make_rerank_stage(
                lambda images, captions: get_scores(captions, images), top_k
            ),
        }
