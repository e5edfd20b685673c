"""Inference with a stored model on new captions and images."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from harness.data.corpus import clean_caption
from harness.data.images import convert_to_rgb, load_pixels, resize_image
from harness.data.loader import TextReader
from harness.data.text.captions import fill_distances, tokenize_captions
from harness.errors import InvalidInputError
from harness.evaluation.scoring import ModelScorer
from harness.fingerprint.code.version import get_class_code
from harness.fingerprint.matching import CurrentCode
from harness.model.module import Features
from harness.model.spec import ModelSettings, Pixels
from harness.registry import Registry
from harness.store.record import Record
from harness.store.store import Store
from harness.train.weights import Weights
from harness.utils.console import print_message
from harness.utils.devices import get_default_device, move_to_device
from harness.utils.hashing import compute_digest
from harness.versions import PIPELINE_VERSION

Images = Sequence[str | Path | Image.Image] | np.ndarray


def require_model(record: Record) -> None:
    """Raise `InvalidInputError` if `record` has no weights: it evaluates other trials, or imported scores."""
    if record.members:
        raise InvalidInputError(
            f"{record.trial} only evaluates {' and '.join(record.members)}. Name that instead."
        )
    if record.kind == "imported":
        raise InvalidInputError(f"{record.trial} is imported scores, and has no model.")


def get_model_family(record: Record, registry: Registry) -> type[ModelSettings]:
    """Return the settings class that builds the model of `record`."""
    for name in (record.model, record.family):
        if name in registry.models:
            return registry.models[name].family()
    raise InvalidInputError(
        f"The model {record.model} is not installed. Name its file as a plugin."
    )


def _read_pixels(image: object, shape: Pixels) -> np.ndarray:
    """Return the path or PIL `image` as uint8 [height, width, 3]. Both give the same pixels."""
    if isinstance(image, Image.Image):
        return resize_image(convert_to_rgb(ImageOps.exif_transpose(image)), shape)
    if isinstance(image, str | os.PathLike):
        return load_pixels(Path(image), shape)
    raise InvalidInputError(f"Expected a file path or a PIL image, got {type(image).__name__}.")


class Retriever:
    def __init__(self, record: Record, weights: Weights, registry: Registry, store: Store) -> None:
        family = get_model_family(record, registry)
        current = CurrentCode(get_class_code(family), store)
        if not any(current.iter_current_runs(record)):
            print_message(
                f"The code of {record.model} has changed since {record.trial} was trained."
            )
        assert weights.info is not None
        settings = family.from_stored(weights.settings or {})
        device = get_default_device()
        self.record = record
        self.tested_record = record
        """The trial whose test data is searched: `record`, or an evaluation of its weights."""
        self.registry = registry
        self.needs = settings.needs()
        self.region_width = weights.info.region_width
        self.model = move_to_device(weights.rebuild_model(settings), device)
        precision = record.config["train.precision"]
        self.model_scorer = ModelScorer(self.model, weights.info.vocabulary, device, precision)
        code = current.code.version, current.snapshot.get_digests(current.get_inputs(record))
        self.cache_key = compute_digest(
            record.weights, code, precision, device.type, PIPELINE_VERSION
        )
        """The digest of everything that determines this model's features."""

    @classmethod
    def from_store(cls, record: Record, registry: Registry, store: Store) -> Retriever:
        """Load the model that `record` trained, or the single model that it evaluates."""
        trained = (
            store.find_finished_record(record.members[0]) if len(record.members) == 1 else record
        )
        require_model(trained)
        if test_keys := [key for key in record.config if key.startswith("test.")]:
            print_message(
                f"{record.trial} was tested with {', '.join(test_keys)}, which retrieval does not apply."
            )
        retriever = cls(trained, Weights.read(trained, store), registry, store)
        retriever.tested_record = record
        return retriever

    def make_reader(self, captions: Sequence[str]) -> TextReader:
        if isinstance(captions, str) or not captions:
            raise InvalidInputError("Expected a list of captions.")
        needs = self.needs
        cleaned = [clean_caption(caption, "The query") for caption in captions]
        text = tokenize_captions(cleaned, needs.tokenizer, needs.context_length)
        distances = None
        if needs.parses:
            caption_count, width = text.tokens.shape
            distances = np.empty((caption_count, width, width), np.uint8)
            fill_distances(distances, cleaned, needs.tokenizer, self.record.config["data.parser"])
        return TextReader(text, distances, self.model_scorer.vocabulary)

    def encode_texts(self, captions: Sequence[str]) -> Features:
        return self.model_scorer.encode_texts(self.make_reader(captions), np.arange(len(captions)))

    def encode_images(self, images: Images) -> Features:
        """Encode `images`: paths or PIL images or, for a region model, [images, regions, width]."""
        shape = self.needs.images
        if not isinstance(shape, Pixels):
            if not isinstance(images, np.ndarray) or images.shape[2:] != (self.region_width,):
                raise InvalidInputError(
                    f"{self.record.model} reads arrays of [images, regions, {self.region_width}]."
                )
            return self.model_scorer.encode_images(len(images), images.__getitem__)
        if isinstance(images, str | Path | Image.Image) or not len(images):
            raise InvalidInputError("Expected a list of image files or PIL images.")
        return self.model_scorer.encode_images(
            len(images),
            lambda rows: np.stack([_read_pixels(images[i], shape) for i in rows]),
        )

    def score(self, captions: Sequence[str], images: Images) -> np.ndarray:
        """Return the scores [captions, images]. A higher score is a better match."""
        return self.score_encoded_images(captions, self.encode_images(images))

    def score_encoded_images(self, captions: Sequence[str], images: Features) -> np.ndarray:
        return self.model_scorer.score_captions(
            self.make_reader(captions), np.arange(len(captions)), images
        )
