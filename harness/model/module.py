"""The base class of a model's network, and the types of its inputs and outputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.errors import InvalidInputError

from . import distributed, rng
from .original_names import record_original_names
from .spec import Vocabulary

Features = dict[str, Tensor]
"""Named feature tensors, each with one row per image or caption."""

Library = Literal["open_clip", "transformers"]
"""The libraries that `harness export --format` writes a model's towers for."""


class Texts(NamedTuple):
    """Tokenized captions: a start token, at least one word piece, an end token, and padding."""

    tokens: Tensor  # [B, L]
    lengths: Tensor  # [B], with the start and end tokens
    distances: Tensor | None = None  # [B, L, L] uint8, arcs between tokens in the parse tree
    capacity: int | None = None  # an upper bound on `lengths.sum()`, if known on the host

    @property
    def valid(self) -> Tensor:
        """A [B, L] mask that is false on padding."""
        return torch.arange(self.tokens.shape[1], device=self.tokens.device) < self.lengths[:, None]

    @property
    def content(self) -> Tensor:
        """A [B, L] mask that is false on padding and on the start and end tokens."""
        positions = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return (positions > 0) & (positions < self.lengths[:, None] - 1)


@dataclass(frozen=True)
class Batch:
    """This rank's shard of a step's pairs, already augmented. Image i matches caption i."""

    images: Tensor
    texts: Texts
    originals: Tensor
    """[B, L]: `texts.tokens` as they were before augmentation masked or replaced some."""
    identities: Tensor
    """[B]: identity labels from 0. In a dataset without identities, each image has its own."""
    samples: Tensor
    """[B]: each caption's index in the training split."""
    keys: Tensor
    """[B]: the per-sample random keys that `uniform` uses."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """The float32 values of `Needs.columns`: [B] for a number, and [B, K] for a list of K."""

    def uniform(self, purpose: str, count: int) -> Tensor:
        """Return [B, count] numbers in [0, 1), determined by seed, epoch, sample and `purpose`."""
        return rng.draw_uniform(self.keys, purpose, count)

    def gather(self, rows: Tensor) -> Tensor:
        """Concatenate `rows` from all ranks and micro-batches, with gradients."""
        return distributed.all_gather(rows)


class TrainingSet(Protocol):
    """All training pairs, for a model to inspect between epochs."""

    def map(self, measure: Callable[[Batch], Features]) -> Features:
        """Apply `measure` to every pair, and return its rows in `Batch.samples` order on every rank.

        `measure` receives shuffled and augmented batches of the training batch size, without
        gradients and with the model in eval mode. It returns one row per pair, gathered or not.
        """


class Map(NamedTuple):
    """One panel of a `harness explain` figure. Words are indexed like the caption's tokens."""

    title: str
    axes: Literal["words", "patches", "words x words", "words x patches"]
    values: Tensor


class Model(nn.Module):
    """A network that encodes images and captions, scores pairs, and computes its losses.

    `losses` should use only shapes that follow from its input's shapes, and never copy a value
    to the host (`.item()`, `nonzero`, boolean indexing): a GPU can then replay it as a CUDA graph.
    """

    pairs_per_block: int = 1 << 24
    """The maximum number of caption-image pairs in one call of `score`."""

    dataset_specific: ClassVar[tuple[str, ...]] = ()
    """Prefixes of weights that do not transfer to other data, such as an identity classifier."""

    training_only: ClassVar[tuple[str, ...]] = ()
    """Prefixes of tensors that evaluation does not use. Reports do not flag them if not loaded."""

    strict_modules: ClassVar[tuple[str, ...]] = ()
    """Prefixes of encoders. Loading fails if the weights have a tensor that the encoder lacks."""

    always_stored: ClassVar[tuple[str, ...]] = ()
    """Patterns of parameters that are stored even if frozen. `load_pretrained` computes them, as by
    interpolation, so their hash may depend on the processor."""

    ignored_tensors: tuple[str, ...] = ()
    """Patterns of tensors that are exempt from the `strict_modules` check."""

    _score_for_score_pairs: ClassVar[object] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "score_pairs" in vars(cls):
            cls._score_for_score_pairs = cls.score

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):  # so that weights still load after a subclass wraps it
            record_original_names(value, name)

    @classmethod
    def has_score_pairs(cls) -> bool:
        """Return whether `score_pairs` is defined, and no subclass has since overridden `score`."""
        return cls.score is cls._score_for_score_pairs

    def encode_images(self, images: Tensor) -> Features:
        """Return the features of `images`, which are [B, 3, H, W] pixels or [B, regions, width]."""
        raise NotImplementedError

    def encode_texts(self, texts: Texts) -> Features:
        """Return the features of `texts`. They must not depend on the padding."""
        raise NotImplementedError

    def score(self, texts: Features, images: Features) -> Tensor:
        """Return the [captions, images] scores, higher for a better match.

        The default is the cosine similarity of the `"global"` features.
        """
        return cosine(texts["global"], images["global"])

    def score_pairs(self, texts: Features, images: Features) -> Tensor:
        """Return the [pairs] `score` of caption i and image i. Define it if `score` is expensive.

        A GPU then runs `score` in fp16, and this method in fp32 wherever rounding could change a
        rank.
        """
        raise NotImplementedError

    def rerank_pairs(self, texts: Features, images: Features) -> Tensor:
        """Return the [pairs] second-stage score of caption i and image i, for `test.rerank`."""
        raise NotImplementedError

    def encode_rerank_images(self, images: Tensor) -> Features:
        """Return the image features for `rerank_pairs`, if they are too large to keep for a gallery.

        If this is defined, `rerank_pairs` must also accept one image with any number of captions.
        Their features are padded with zeros along the second dimension, where their shapes differ.
        """
        raise NotImplementedError

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted loss terms, which the training loop sums and logs by name.

        The terms are those of the global batch: pass per-sample tensors through `batch.gather`
        before comparing, summing or averaging them.
        """
        return self.loss_terms(batch, *self.encode_batch(batch))

    def encode_batch(self, batch: Batch) -> tuple[Features, Features]:
        """Return the image and text features of this rank's pairs, for `loss_terms`."""
        return self.encode_images(batch.images), self.encode_texts(batch.texts)

    def loss_terms(self, batch: Batch, images: Features, texts: Features) -> dict[str, Tensor]:
        """Compute `losses` from features, so that a subclass can add a term without re-encoding."""
        raise NotImplementedError

    def load_pretrained(self) -> list[str] | None:
        """Load pretrained weights, and optionally return notes for the reports.

        It is not called when saved weights are about to be loaded.
        """
        return None

    def adapt_weights(
        self, given: dict[str, Tensor], settings: dict[str, Any] | None
    ) -> dict[str, Tensor]:
        """Rename and reshape the `train.init_from` tensors in `given` for this model.

        `settings` are those of the source model if the harness trained it, and otherwise None.
        """
        return given

    def start_epoch(self, epoch: int) -> bool | None:
        """Prepare for `epoch`, counted from 0. Return True if the control flow of `losses` changes."""
        return None

    def inspect_training_set(self, epoch: int, training_set: TrainingSet) -> None:
        """Inspect `training_set` after `start_epoch`. Write the results into buffers, in place."""

    def after_optimizer_step(self, epochs: float) -> None:
        """Update state after a step, without gradients. `epochs` is the fractional epoch count."""

    def rate_scale(self, parameter: str) -> float:
        """Return the multiplier of `train.lr` for the parameter named `parameter`."""
        return 1.0

    def decay_scale(self, parameter: str) -> float:
        """Return the multiplier of `train.weight_decay` for the parameter named `parameter`."""
        return 1.0

    def blocks(self) -> Iterable[nn.Module]:
        """Return the repeated layers, for compilation and activation checkpointing."""
        return ()

    def explain(self, images: Tensor, texts: Texts) -> dict[str, list[Map]]:
        """Return the panels of each figure that `harness explain` can draw for one pair."""
        return {}

    def export_towers(self, library: Library, directory: Path, vocabulary: Vocabulary) -> list[str]:
        """Write the files that `library` loads into `directory`, and return what they cannot hold."""
        raise InvalidInputError(
            f"--format {library} needs a model on the two towers of model.clip, or one that "
            "defines export_towers(). Leave --format out to export the whole model."
        )


def cosine(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the [M, N] cosine similarities of `rows` [M, d] and `columns` [N, d].

    They are computed in fp32: a temperature of 0.02 would magnify bf16's rounding error 50 times.
    """
    with torch.autocast(rows.device.type, enabled=False):
        return F.normalize(rows.float(), dim=-1) @ F.normalize(columns.float(), dim=-1).T
