"""Decoding, tokenizing and parsing, done once into memory-mapped arrays that all trials share.

Each array has its own cache key, so models that need the same array share it.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from harness.errors import InvalidInputError
from harness.model.spec import DataInfo, Needs, Pixels, Vocabulary
from harness.store.record import SKIPPED_IMAGES_NOTE, TRUNCATED_CAPTIONS_NOTE
from harness.utils.cache import get_or_build_entry
from harness.utils.console import track_progress
from harness.utils.hashing import compute_digest
from harness.utils.tasks import map_in_threads
from harness.versions import PREPARATION_VERSION

from .arrays import write_array_blocks
from .corpus import FeatureRows, Split
from .image_files import ImageFiles
from .image_index import ImageIndex
from .image_sources import CompressedImages, ConcatenatedImages, ImageSource, should_decode_once
from .sampling import RewriteRows, SourceSize
from .source import DataSource, PinnedData
from .text.cache import CachedText, get_tokenizer_key, prepare_text
from .text.captions import TokenizedCaptions
from .text.tokenizers import build_compact_vocabulary, get_tokenizer


@dataclass(frozen=True)
class PreparedSplit:
    images: ImageSource
    """Pixels as uint8 [N, H, W, 3], or region features as floats [N, regions, width]."""
    image_rows: np.ndarray
    """For each image, its row of `images`."""
    identities: np.ndarray
    caption_images: np.ndarray
    text: TokenizedCaptions
    """A row for each of `caption_images`, followed by any rewritten captions."""
    distances: np.ndarray | None
    sources: tuple[SourceSize, ...] = ()
    """For a training split, the consecutive ranges of pairs that come from each dataset."""
    rewrites: RewriteRows | None = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    name: str = "train"
    """Its key in `PreparedDataset.splits`."""

    @property
    def caption_identities(self) -> np.ndarray:
        return self.identities[self.caption_images]

    @cached_property
    def max_lengths(self) -> np.ndarray:
        """For each pair, the length of the longest of its caption and that caption's rewrites."""
        lengths = self.text.lengths
        return self.rewrites.compute_max_lengths(lengths) if self.rewrites else lengths


class SplitPreparer:
    """Prepares the split `name` of one dataset. With a warm cache, it reads no annotations."""

    def __init__(self, data: PinnedData, name: str, needs: Needs) -> None:
        self.data = data
        self.name = name
        self.needs = needs
        self.fingerprint = data.splits[name]
        self.dataset = data.load_dataset()
        self.title = f"{self.dataset.name} {name}"

    @cached_property
    def _source(self) -> DataSource:
        return self.data.open_source()

    @cached_property
    def index(self) -> ImageIndex:
        return self.data.get_image_index(self.name)

    @cached_property
    def skipped_images(self) -> list[int]:
        return self.index.get_skipped_images(self.name)

    @cached_property
    def _is_image_kept(self) -> np.ndarray:
        is_kept = np.ones(len(self.index.digests), bool)
        is_kept[self.skipped_images] = False
        return is_kept

    @cached_property
    def _split(self) -> Split:
        split = self._source.get_split(self.name)
        return split.select_images(self._is_image_kept) if self.skipped_images else split

    @cached_property
    def _key(self) -> str:
        return compute_digest(self.fingerprint.annotations, self.skipped_images)

    def _get_array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the result of `compute`, which depends only on the annotations and on `name`."""
        directory = get_or_build_entry(
            "pairs",
            compute_digest(PREPARATION_VERSION, self._key, name),
            lambda path: np.save(path / "array.npy", compute()),
        )
        return np.load(directory / "array.npy")

    def _select_kept_pairs(self, values: np.ndarray) -> np.ndarray:
        return values[self._is_image_kept[self._source.get_split(self.name).caption_images]]

    @cached_property
    def text(self) -> CachedText:
        return prepare_text(
            self._key, lambda: self._split.captions, self.needs, self.dataset.parser, self.title
        )

    def prepare_rewrites(self) -> tuple[CachedText, np.ndarray] | None:
        """Return the rewritten captions and each pair's range of them, or None if there are none."""
        if not (digest := self.data.rewrites):
            return None
        title = f"the rewritten captions of {self.dataset.name}"
        text = prepare_text(
            digest, lambda: self._source.rewrites.captions, self.needs, self.dataset.parser, title
        )
        return text, self._get_array(
            digest, lambda: self._select_kept_pairs(self._source.rewrites.ranges)
        )

    def _prepare_column(self, name: str) -> np.ndarray:
        return self._get_array(
            self.data.columns[name], lambda: self._select_kept_pairs(self._source.get_column(name))
        )

    def _prepare_images(self, may_decode: bool) -> tuple[ImageSource, np.ndarray]:
        shape = self.needs.images
        if not isinstance(shape, Pixels):  # read in place, so `_source` verifies them every time
            features = self._split.images
            assert isinstance(features, FeatureRows)
            return features.open(), features.rows
        index = self.index
        files = index.images
        assert isinstance(files, ImageFiles)
        compressed = CompressedImages(files, shape)
        rows = np.flatnonzero(self._is_image_kept)
        if not (may_decode and should_decode_once(len(files), index.byte_count, shape)):
            return compressed, rows

        def decode_image(row: int) -> np.ndarray:
            if self._is_image_kept[row]:
                return compressed.decode_image(row)
            return np.zeros(compressed.shape[1:], np.uint8)

        def build(directory: Path) -> None:
            decoded = map_in_threads(decode_image, range(len(files)))
            blocks = track_progress(decoded, f"Decoding {self.title}", len(files))
            write_array_blocks(directory / "pixels.npy", np.uint8, compressed.shape, blocks)

        key = compute_digest(PREPARATION_VERSION, index.fingerprint, asdict(shape))
        directory = get_or_build_entry("pixels", key, build)
        return np.load(directory / "pixels.npy", mmap_mode="r"), rows

    def prepare_split(self, may_decode: bool) -> PreparedSplit:
        columns = self.data.columns if self.name == "train" else ()
        return PreparedSplit(
            *self._prepare_images(may_decode),
            self._get_array("identities", lambda: self._split.identities),
            self._get_array("caption images", lambda: self._split.caption_images),
            *self.text.load(),
            columns={name: self._prepare_column(name) for name in columns},
        )


def _concatenate_indices(arrays: list[np.ndarray], counts: list[int]) -> np.ndarray:
    """Concatenate `arrays`, whose values index consecutive ranges of `counts` items."""
    offsets = np.cumsum([0, *counts[:-1]])
    return np.concatenate([array + offset for array, offset in zip(arrays, offsets, strict=True)])


def _prepare_training_split(preparers: list[SplitPreparer], may_decode: bool) -> PreparedSplit:
    """Concatenate the training splits of `preparers`. Each keeps its own identities."""
    splits = [preparer.prepare_split(may_decode) for preparer in preparers]
    if len({split.images.shape[1:] for split in splits}) > 1:
        shapes = ", ".join(str(list(split.images.shape[1:])) for split in splits)
        raise InvalidInputError(
            f"The datasets under train_on have different region shapes: {shapes}."
        )
    sizes = tuple(
        SourceSize(len(split.caption_images), preparer.data.weight)
        for split, preparer in zip(splits, preparers, strict=True)
    )
    texts = [preparer.text for preparer in preparers]
    row_count = sum(size.pair_count for size in sizes)
    ranges, probabilities = [], []
    for preparer, size in zip(preparers, sizes, strict=True):
        if rewrites := preparer.prepare_rewrites():
            texts.append(rewrites[0])
            ranges.append(rewrites[1] + row_count)
            row_count += rewrites[0].get_shape()[0]
        else:
            ranges.append(np.broadcast_to(0, (size.pair_count, 2)))
        probabilities.append(preparer.dataset.extra_caption_probability)
    if len(texts) == 1:
        return replace(splits[0], sources=sizes)
    pair_counts = [size.pair_count for size in sizes]
    return PreparedSplit(
        ConcatenatedImages([split.images for split in splits]),
        _concatenate_indices([s.image_rows for s in splits], [s.images.shape[0] for s in splits]),
        _concatenate_indices(
            [s.identities for s in splits], [s.identities.max() + 1 for s in splits]
        ),
        _concatenate_indices(
            [s.caption_images for s in splits], [len(s.identities) for s in splits]
        ),
        *CachedText.concatenate(texts).load(),
        sizes,
        RewriteRows(np.concatenate(ranges), np.repeat(probabilities, pair_counts))
        if len(texts) > len(splits)
        else None,
        {name: np.concatenate([s.columns[name] for s in splits]) for name in splits[0].columns},
    )


class PreparedDataset:
    """A trial's data, prepared for one model's `needs`.

    `splits` has "train", "val" and "test", and "val 2" and so on if several sources have a
    validation split. With a warm cache, no tokenizer or parser is imported. Without `may_decode`,
    no images are decoded into the cache.
    """

    def __init__(self, data: PinnedData, needs: Needs, may_decode: bool = True) -> None:
        self.data = data
        self.needs = needs
        train, val, test = (
            [SplitPreparer(part, name, needs) for part in data.parts if name in part.splits]
            for name in ("train", "val", "test")
        )
        self.splits = {"train": _prepare_training_split(train, may_decode)} if train else {}
        self.validation_names = [f"val {n}" if n > 1 else "val" for n in range(1, len(val) + 1)]
        for name, preparer in zip([*self.validation_names, "test"], val + test, strict=False):
            self.splits[name] = replace(preparer.prepare_split(may_decode), name=name)
        self._skipped_counts = [
            f"{len(preparer.skipped_images):,} of {len(preparer.index.digests):,} in {preparer.title}"
            for preparer in train
            if preparer.skipped_images
        ]

    def get_info(self) -> DataInfo:
        train = self.splits.get("train")
        first_split = next(iter(self.splits.values()))
        if self.needs.renumbers_tokens:
            vocabulary = build_compact_vocabulary(self.splits["train"].text.pieces)
        else:
            vocabulary = load_full_vocabulary(self.needs)
        pair_counts = np.bincount(train.caption_identities).tolist() if train else [1]
        region_width = 0 if isinstance(self.needs.images, Pixels) else first_split.images.shape[2]
        return DataInfo(vocabulary, pair_counts, region_width)

    def collect_notes(self, vocabulary: Vocabulary | None = None) -> list[str]:
        """Return notes on skipped images, truncated captions and tokens that `vocabulary` lacks.

        Raise `InvalidInputError` if more than half of a split's tokens are unknown.
        """
        truncated = [
            f"{split.text.truncated_count:,} in {name}"
            for name, split in self.splits.items()
            if split.text.truncated_count
        ]
        unknown = self._check_unknown_tokens(vocabulary) if vocabulary else []
        details_by_label = {
            SKIPPED_IMAGES_NOTE: self._skipped_counts,
            f"{TRUNCATED_CAPTIONS_NOTE} to {self.needs.context_length} tokens": truncated,
            "unknown tokens": unknown,
        }
        return [
            f"{label}: {', '.join(details)}"
            for label, details in details_by_label.items()
            if details
        ]

    def _check_unknown_tokens(self, vocabulary: Vocabulary) -> list[str]:
        fractions = {
            name: split.text.compute_unknown_fraction(vocabulary)
            for name, split in self.splits.items()
        }
        for name, fraction in fractions.items():
            if fraction > 0.5:
                raise InvalidInputError(
                    f"{fraction:.0%} of the tokens in the {name} captions of {self.data.root} are "
                    "not in the model's vocabulary, so it cannot read them. Choose a text encoder "
                    "for their language, such as `model.bert: "
                    "google-bert/bert-base-multilingual-cased` or a multilingual `model.clip`."
                )
        return [
            f"{100 * fraction:.2g}% in {name}" for name, fraction in fractions.items() if fraction
        ]


def load_full_vocabulary(needs: Needs) -> Vocabulary:
    def build(directory: Path) -> None:
        vocabulary = get_tokenizer(needs.tokenizer).get_vocabulary()
        (directory / "vocabulary.json").write_text(json.dumps(asdict(vocabulary)))

    key = compute_digest(PREPARATION_VERSION, get_tokenizer_key(needs))
    directory = get_or_build_entry("vocabularies", key, build)
    return Vocabulary(**json.loads((directory / "vocabulary.json").read_text()))
