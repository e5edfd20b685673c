"""A model's features and scores, computed in blocks and sharded over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.data.corpus import compute_row_digest
from harness.data.loader import TextReader, to_model_input
from harness.data.prepare import PreparedSplit
from harness.model import distributed
from harness.model.module import Features, Model
from harness.model.spec import Vocabulary
from harness.utils import devices, heartbeat

from .features import (
    CaptionBlock,
    CaptionGroups,
    ImageGroups,
    all_reduce_sum,
    concatenate_features,
    count_rows,
    find_equal_hashes,
    hash_rows,
    score_indexed_pairs,
    select_rows,
)
from .fp16_rescoring import rescore_near_ties
from .protocols import Scorer
from .ties import find_duplicates, find_representatives, tie_matrix, tie_tiles
from .tiles import (
    ScoreMatrix,
    Tiles,
    average_matrices,
    choose_tile_size,
    fits_in_memory,
    group_by_identity,
    split_into_groups,
)

_PAIR_BATCH_SIZE = 2048
_INPUT_HASH = "hash of the input"


@dataclass(frozen=True)
class ModelScorer:
    """Encodes and scores with one model.

    Blocks, and so scores, do not depend on the number of ranks.
    """

    model: Model
    vocabulary: Vocabulary
    device: torch.device
    precision: str = "fp32"
    block_size: int = 128

    def make_scorer(self, split: PreparedSplit, in_fp16: bool | None = None) -> Scorer:
        """Return a scorer for `split`.

        With `in_fp16`, the default on a GPU, the scores are valid only for ranking by identity.
        """
        if in_fp16 is None:
            in_fp16 = devices.is_gpu(self.device)
        reader = self.make_reader(split)

        def scorer(captions: np.ndarray, images: np.ndarray) -> ScoreMatrix:
            if not fits_in_memory(len(captions), len(images)):
                tile_size = choose_tile_size(max(len(captions), len(images)))
                texts = self.encode_caption_groups(split, captions, tile_size)
                return score_in_tiles(
                    [self], [texts], [self.encode_image_groups(split, images, tile_size)]
                )
            gallery = self.encode_split_images(split, images)
            if in_fp16 and self.model.has_score_pairs():
                matches = split.caption_identities[captions, None] == split.identities[images]
                scores = self._score_in_fp16(reader, captions, gallery, matches)
                if scores is not None:
                    return scores
            return self.score_captions(reader, captions, gallery)

        return scorer

    def make_reader(self, split: PreparedSplit) -> TextReader:
        return TextReader(split.text, split.distances, self.vocabulary)

    def _encode(self, encoder: Callable[[], Features]) -> Features:
        self.model.eval()
        heartbeat.send_heartbeat()
        with (
            torch.no_grad(),
            devices.use_precision(self.device, self.precision),
            devices.autocast(self.device, self.precision),
        ):
            features = encoder()
        # A view, such as the first of all tokens, would keep the rest in memory.
        return {
            name: (values.float() if values.is_floating_point() else values).contiguous()
            for name, values in features.items()
        }

    def _encode_sharded(
        self, blocks: list[np.ndarray], encode: Callable[[np.ndarray], Features]
    ) -> list[Features]:
        """Shard `blocks` over the ranks, encode them, and gather all results on every rank."""
        world_size = distributed.get_world_size()
        parts = [encode(block) for block in blocks[distributed.get_rank() :: world_size]]
        if world_size == 1:
            return parts
        shards = distributed.all_gather_object(
            [concatenate_features([part], devices.CPU) for part in parts]
        )
        return [
            concatenate_features([shards[index % world_size][index // world_size]], self.device)
            for index in range(len(blocks))
        ]

    def encode_image_block(self, stored: np.ndarray) -> Features:
        return self._encode_image_tensor(torch.tensor(stored, device=self.device))

    def encode_rerank_block(self, stored: np.ndarray) -> Features:
        """Return `Model.encode_rerank_images` of the `stored` images."""
        images = to_model_input(torch.tensor(stored, device=self.device))
        return self._encode(partial(self.model.encode_rerank_images, images))

    def _encode_image_tensor(self, stored: Tensor) -> Features:
        return self._encode(partial(self.model.encode_images, to_model_input(stored)))

    def encode_images(
        self, image_count: int, read_images: Callable[[np.ndarray], np.ndarray]
    ) -> Features:
        """Return the features of `image_count` images on every rank.

        `read_images` maps indices to stored images. Identical images get identical features.
        """

        def encode(block: np.ndarray) -> Features:
            stored = devices.copy_to_device(read_images(block), self.device)
            return self._encode_image_tensor(stored) | {_INPUT_HASH: hash_rows({"images": stored})}

        parts = self._encode_sharded(
            split_into_groups(np.arange(image_count), self.block_size), encode
        )
        features = concatenate_features(parts, self.device)
        representatives = find_equal_hashes(features.pop(_INPUT_HASH))
        duplicates = find_duplicates(representatives)
        for values in features.values():
            values[duplicates] = values[representatives[duplicates]]
        return features

    def encode_split_images(self, split: PreparedSplit, images: np.ndarray) -> Features:
        rows = split.image_rows[images]
        return self.encode_images(len(rows), lambda block: split.images[rows[block]])

    def encode_image_groups(
        self, split: PreparedSplit, images: np.ndarray, tile_size: int
    ) -> ImageGroups:
        groups = group_by_identity(split.identities[images], tile_size)
        return ImageGroups(groups, self.encode_split_images(split, images[np.concatenate(groups)]))

    def encode_texts(self, reader: TextReader, rows: np.ndarray) -> Features:
        return self._encode(partial(self.model.encode_texts, reader.read_texts(rows, self.device)))

    def _group_by_length(self, reader: TextReader, captions: np.ndarray) -> list[np.ndarray]:
        """Return blocks of indices into `captions`, grouped by length to minimize padding."""
        return split_into_groups(
            np.argsort(reader.text.lengths[captions], kind="stable"), self.block_size
        )

    def get_caption_blocks(self, reader: TextReader, captions: np.ndarray) -> list[np.ndarray]:
        """Return this rank's blocks of indices into `captions`."""
        return self._group_by_length(reader, captions)[
            distributed.get_rank() :: distributed.get_world_size()
        ]

    def encode_caption_groups(
        self, split: PreparedSplit, captions: np.ndarray, tile_size: int
    ) -> CaptionGroups:
        reader = self.make_reader(split)
        groups = []
        for group in group_by_identity(split.caption_identities[captions], tile_size):
            indices = [group[block] for block in self._group_by_length(reader, captions[group])]
            parts = self._encode_sharded(
                indices, lambda block: self.encode_texts(reader, captions[block])
            )
            groups.append([CaptionBlock(*pair) for pair in zip(indices, parts, strict=True)])
        hashes = self._hash_blocks([block for blocks in groups for block in blocks], len(captions))
        representatives = _find_equal_captions(reader, captions, hashes.cpu())
        return CaptionGroups.from_blocks(
            groups, representatives, self.model.pairs_per_block // tile_size
        )

    def _hash_blocks(self, blocks: list[CaptionBlock], caption_count: int) -> Tensor:
        """Return the hashes [caption_count, 2] on the device, with zeros outside `blocks`."""
        hashes = _allocate_hashes(caption_count, self.device)
        for rows, features in blocks:
            hashes[devices.copy_to_device(rows, self.device)] = hash_rows(features)
        return hashes

    @torch.no_grad()
    def score_features(self, texts: Features, gallery: Features) -> Tensor:
        """Return the scores [texts, gallery], computed in chunks of the gallery."""
        heartbeat.send_heartbeat()
        chunk_size = max(1, self.model.pairs_per_block // max(self.block_size, count_rows(texts)))
        chunks = (
            slice(start, start + chunk_size) for start in range(0, count_rows(gallery), chunk_size)
        )
        with devices.use_precision(self.device, "fp32"):
            parts = [self.model.score(texts, select_rows(gallery, chunk)) for chunk in chunks]
        return _concatenate_parts(parts, 1).float()

    def make_tiles(self, texts: CaptionGroups, images: ImageGroups) -> Tiles:
        """Return the scores as computed. `score_in_tiles` also ties identical items."""

        def compute_tile(row: int, column: int) -> np.ndarray:
            gallery = images.get_group_features(column)
            parts = [self.score_features(block.features, gallery) for block in texts.groups[row]]
            return _concatenate_parts(parts, 0).cpu().numpy()

        return Tiles(texts.indices, images.indices, compute_tile)

    @torch.no_grad()
    def score_captions(
        self, reader: TextReader, captions: np.ndarray, gallery: Features
    ) -> np.ndarray:
        """Return the fp32 scores [captions, gallery] on every rank. Identical items tie."""
        scores = torch.zeros(len(captions), count_rows(gallery), device=self.device)
        hashes = _allocate_hashes(len(captions), self.device)
        for rows in self.get_caption_blocks(reader, captions):
            texts = self.encode_texts(reader, captions[rows])
            indices = devices.copy_to_device(rows, self.device)
            scores[indices] = self.score_features(texts, gallery)
            hashes[indices] = hash_rows(texts)
        representatives = self._find_representatives(reader, captions, hashes, gallery)
        return tie_matrix(all_reduce_sum(scores, self.device).cpu().numpy(), *representatives)

    def _find_representatives(
        self, reader: TextReader, captions: np.ndarray, hashes: Tensor, gallery: Features
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the representatives of `captions` and of `gallery`.

        `hashes` is filled in only for this rank's captions.
        """
        return (
            _find_equal_captions(reader, captions, all_reduce_sum(hashes, self.device).cpu()),
            find_equal_hashes(hash_rows(gallery)),
        )

    @torch.no_grad()
    def _score_in_fp16(
        self, reader: TextReader, captions: np.ndarray, gallery: Features, matches: np.ndarray
    ) -> np.ndarray | None:
        """Return fp16 scores with near ties rescored in fp32, or None if they are too many."""
        local_blocks = self.get_caption_blocks(reader, captions)
        blocks = [
            CaptionBlock(rows, self.encode_texts(reader, captions[rows])) for rows in local_blocks
        ]
        scores = torch.zeros(matches.shape, device=self.device)
        for rows, texts in blocks:
            indices = devices.copy_to_device(rows, self.device)
            with torch.autocast(self.device.type, torch.float16):
                scores[indices] = self.score_features(texts, gallery)
        hashes = self._hash_blocks(blocks, len(captions))
        caption_representatives, image_representatives = self._find_representatives(
            reader, captions, hashes, gallery
        )
        # A match gets the score of its representatives, so that one has to be exact.
        match_rows, match_columns = matches.nonzero()
        matches[caption_representatives[match_rows], image_representatives[match_columns]] = True

        @devices.use_precision(self.device, "fp32")
        def score_exactly(rows: Tensor, columns: Tensor) -> Tensor:
            values = score_indexed_pairs(
                self.model.score_pairs, blocks, gallery, rows, columns, _PAIR_BATCH_SIZE
            )
            return all_reduce_sum(values, self.device)

        scores = all_reduce_sum(scores, self.device)
        if not rescore_near_ties(scores, torch.tensor(matches, device=self.device), score_exactly):
            return None
        return tie_matrix(scores.cpu().numpy(), caption_representatives, image_representatives)


def score_in_tiles(
    model_scorers: list[ModelScorer], texts: list[CaptionGroups], images: list[ImageGroups]
) -> Tiles:
    """Return the mean scores of `model_scorers`. Items that are identical for all of them tie."""
    members = zip(model_scorers, texts, images, strict=True)
    tiles = Tiles.from_matrix(
        average_matrices(
            model_scorer.make_tiles(rows, columns) for model_scorer, rows, columns in members
        )
    )
    return tie_tiles(tiles, merge_representatives(texts), merge_representatives(images))


def merge_representatives(members: list[CaptionGroups] | list[ImageGroups]) -> np.ndarray:
    """Return, for each item, the first that is identical to it for all `members` of an ensemble."""
    return find_representatives(
        zip(*(member.representatives.tolist() for member in members), strict=True)
    )


def _allocate_hashes(count: int, device: torch.device) -> Tensor:
    return torch.zeros(count, 2, dtype=torch.int64, device=device)


def _find_equal_captions(reader: TextReader, captions: np.ndarray, hashes: Tensor) -> np.ndarray:
    """Return, for each of `captions`, the first with the same input or the same feature `hashes`.

    Equal inputs can get features that differ by rounding, when they are in different blocks.
    """

    def hash_input(caption: int) -> tuple[bytes, str | None]:
        length = reader.text.lengths[caption]
        distances = reader.distances
        return (
            reader.token_ids[reader.text.tokens[caption, :length]].tobytes(),
            None if distances is None else compute_row_digest(distances[caption, :length, :length]),
        )

    return find_equal_hashes(hashes[find_representatives(map(hash_input, captions))])


def _concatenate_parts(parts: list[Tensor], axis: int) -> Tensor:
    """Concatenate `parts` along `axis`, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
