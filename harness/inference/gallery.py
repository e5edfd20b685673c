"""A trained model with a gallery to retrieve from: a dataset's split, or a directory of images."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from harness.data.corpus import FeatureRows, Split
from harness.data.image_files import ImageFiles
from harness.data.images import UnusableImageError, load_pixels, open_image, read_image
from harness.data.loader import TextReader
from harness.data.prepare import PreparedDataset
from harness.data.source import DataSource
from harness.data.text.parser import get_parser_version
from harness.errors import InvalidInputError, format_list
from harness.evaluation.features import count_rows, select_rows
from harness.evaluation.tiles import choose_tile_size, split_into_groups
from harness.model.module import Features
from harness.model.spec import Pixels
from harness.train.weights import copy_to_host, read_tensors, write_tensors
from harness.utils.cache import get_or_build_entry, require_disk_space
from harness.utils.console import format_count, print_message
from harness.utils.hashing import compute_digest, compute_stat_digest
from harness.utils.memory import retain_freed_memory

from .retriever import Retriever

QueryImage = int | Path
"""The index of an image of the split, or an image file."""
_MAX_DISPLAY_PIXELS = 1024


def get_cached_features(
    retriever: Retriever, inputs: object, encode: Callable[[], list[Features]]
) -> list[Features]:
    """Return the result of `encode`, from the cache if possible. `inputs` identifies what it reads."""

    def build(directory: Path) -> None:
        with retain_freed_memory():
            parts = encode()
        tensors = {
            f"{index}/{name}": value
            for index, part in enumerate(parts)
            for name, value in part.items()
        }
        require_disk_space(
            directory, sum(value.nbytes for value in tensors.values()), "a split's features"
        )
        write_tensors(directory / "features", copy_to_host(tensors), [list(part) for part in parts])

    tensors, names = read_tensors(
        get_or_build_entry("features", compute_digest(retriever.cache_key, inputs), build)
        / "features"
    )
    device = retriever.model_scorer.device
    return [
        {name: tensors[f"{index}/{name}"].to(device) for name in part_names}
        for index, part_names in enumerate(names)
    ]


class Gallery:
    def __init__(self, retriever: Retriever, split: str, root: Path | None) -> None:
        self.retriever = retriever
        record = retriever.tested_record
        dataset_class = retriever.registry.datasets[record.target.name]
        dataset = dataset_class.model_validate(record.get_test_settings())
        source = DataSource(dataset, root.absolute() if root else Path(record.target.root))
        self.source = source
        self.split_name = split
        self.annotation_digest = source.get_annotation_digest(split)
        if split == record.target.split and self.annotation_digest != record.target.annotations:
            print_message(
                f"The {split} split of {dataset.name} is not the one that {record.trial} was tested on."
            )
        pinned = source.pin_splits([split])
        self.image_digest = pinned.splits[split].images
        self.parser_version = get_parser_version(dataset.parser) if retriever.needs.parses else None
        self.prepared = PreparedDataset(pinned, retriever.needs).splits[split]
        self.reader = TextReader(
            self.prepared.text, self.prepared.distances, retriever.model_scorer.vocabulary
        )

    @property
    def split(self) -> Split:
        """The split's annotations.

        They are read lazily, since text-to-image search does not need them.
        """
        return self.source.get_split(self.split_name)

    @cached_property
    def paths(self) -> Sequence[str | Path] | None:
        if files := self.source.get_image_files(self.split_name):
            return files
        assert isinstance(self.split.images, FeatureRows)
        return self.split.images.image_paths

    def read_images(self, images: np.ndarray) -> np.ndarray:
        """Return the prepared pixels or region features at the indices `images`."""
        return self.prepared.images[self.prepared.image_rows[images]]

    @cached_property
    def features(self) -> Features:
        encode = partial(
            self.retriever.model_scorer.encode_images,
            len(self.prepared.identities),
            self.read_images,
        )
        if self.prepared.images.ndim == 3:  # encoded regions are large and cheap to recompute
            return encode()
        return get_cached_features(self.retriever, self.image_digest, lambda: [encode()])[0]

    def score_images(self, sentence: str) -> np.ndarray:
        """Return the score of every image for `sentence`."""
        return self.retriever.score_encoded_images([sentence], self.features)[0]

    def get_image_features(self, images: np.ndarray) -> Features:
        return select_rows(self.features, torch.tensor(images))

    def score_captions(self, image: Features) -> np.ndarray:
        """Return the score of every caption for the features of one `image`."""
        return self.compute_caption_scores(image)[:, 0]

    def compute_caption_scores(self, images: Features) -> np.ndarray:
        """Return the scores [captions, images] of every caption for the features `images`."""
        model_scorer = self.retriever.model_scorer
        scores = np.empty((len(self.split.captions), count_rows(images)), np.float32)
        blocks = model_scorer.get_caption_blocks(self.reader, np.arange(len(scores)))
        features = get_cached_features(
            self.retriever,
            [self.annotation_digest, self.parser_version, model_scorer.block_size],
            lambda: [model_scorer.encode_texts(self.reader, rows) for rows in blocks],
        )
        for rows, texts in zip(blocks, features, strict=True):
            scores[rows] = model_scorer.score_features(texts, images).cpu().numpy()
        return scores

    def compute_score_matrix(self, captions: np.ndarray) -> np.ndarray:
        """Return the scores [captions, images] for the caption indices `captions`."""
        return self.retriever.model_scorer.score_captions(self.reader, captions, self.features)

    def validate_index(self, index: int, noun: str) -> int:
        """Return `index`, or raise `InvalidInputError` if it is out of range.

        `noun` is "caption" or "image".
        """
        count = len(getattr(self.split, f"{noun}s"))
        if not 0 <= index < count:
            raise InvalidInputError(
                f"There is no {noun} {index}: the split has {count:,}, numbered from 0."
            )
        return index

    def get_image_name(self, image: int) -> str:
        return str(self.paths[image]) if self.paths else f"image {image}"

    def load_image(self, image: int) -> np.ndarray | None:
        """Return `image` from its original file, for display.

        For region features, that is the file that `harness data features` recorded, or else None.
        """
        if isinstance(self.paths, ImageFiles):
            return _to_display_pixels(read_image(self.paths, image))
        if self.paths and (path := Path(self.paths[image])).is_file():
            return _to_display_pixels(open_image(path))
        return None

    def parse_query_image(self, text: str) -> QueryImage:
        """Return the file `text` or, if it is a number and no such file exists, that index."""
        if text.isdecimal() and not Path(text).exists():
            return self.validate_index(int(text), "image")
        return Path(text)

    def encode_query_image(self, image: QueryImage) -> Features:
        if isinstance(image, Path):
            return self.retriever.encode_images([image])
        scorer = self.retriever.model_scorer
        return scorer.encode_images(1, lambda rows: self.read_images(rows + image))

    def load_query_image(self, image: QueryImage) -> np.ndarray | None:
        if isinstance(image, Path):
            return _to_display_pixels(open_image(image))
        return self.load_image(image)


def _to_display_pixels(image: Image.Image) -> np.ndarray:
    """Return the pixels of `image`, reduced only where a printed figure could not show them."""
    image.thumbnail((_MAX_DISPLAY_PIXELS, _MAX_DISPLAY_PIXELS), Image.Resampling.LANCZOS)
    return np.asarray(image)


_IMAGE_FORMATS = {"JPEG", "MPO", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM"}


class ImageDirectory:
    """A directory of images, with the part of the `Gallery` interface that `harness query` uses."""

    def __init__(self, retriever: Retriever, directory: Path) -> None:
        shape = retriever.needs.images
        if not isinstance(shape, Pixels):
            raise InvalidInputError(
                f"{retriever.record.model} reads region features, not image files."
            )
        if not directory.is_dir():
            raise InvalidInputError(f"--images: {directory} is not a directory.")
        self.retriever = retriever
        suffixes = {
            suffix
            for suffix, image_format in Image.registered_extensions().items()
            if image_format in _IMAGE_FORMATS
        }
        paths = sorted(
            path
            for path in directory.rglob("*")
            if path.suffix.lower() in suffixes
            and path.is_file()
            and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        )
        if not paths:
            raise InvalidInputError(f"--images: {directory} holds no images.")
        key = "with usable flags", compute_stat_digest(path.absolute() for path in paths)
        features, flags = get_cached_features(retriever, key, partial(self._encode, paths, shape))
        is_usable = flags["is_usable"]
        self.paths = [*compress(paths, is_usable.tolist())]
        self.features = select_rows(features, is_usable)
        if skipped := [str(path) for path in compress(paths, (~is_usable).tolist())]:
            if not self.paths:
                raise InvalidInputError(f"--images: no image in {directory} can be decoded.")
            count = format_count(len(skipped), "image")
            print_message(f"Skipped {count} that cannot be decoded:{format_list(skipped)}")

    def _encode(self, paths: list[Path], shape: Pixels) -> list[Features]:
        """Return the features of `paths`, then `is_usable`. An unusable file is encoded as black."""
        is_usable = torch.ones(len(paths), dtype=torch.bool)

        def read_pixels(index: int) -> np.ndarray:
            try:
                return load_pixels(paths[index], shape)
            except UnusableImageError:
                is_usable[index] = False
                return np.zeros((shape.height, shape.width, 3), np.uint8)

        features = self.retriever.model_scorer.encode_images(
            len(paths), lambda rows: np.stack([*map(read_pixels, rows)])
        )
        return [features, {"is_usable": is_usable}]

    def score_images(self, sentence: str) -> np.ndarray:
        return self.retriever.score_encoded_images([sentence], self.features)[0]

    def get_image_name(self, image: int) -> str:
        return str(self.paths[image])

    def load_image(self, image: int) -> np.ndarray:
        return _to_display_pixels(open_image(self.paths[image]))


def retrieve_top_images(gallery: Gallery) -> np.ndarray:
    """Return the index of the top-ranked image for each caption of `gallery`."""
    split = gallery.split
    groups = split_into_groups(np.arange(len(split.captions)), choose_tile_size(len(split.images)))
    return np.concatenate([gallery.compute_score_matrix(captions).argmax(1) for captions in groups])
