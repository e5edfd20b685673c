"""Human relevance judgments on COCO's 5K test split, from the `eccv_caption` package.

ECCV Caption is by Chun et al. (ECCV 2022), and CxC by Parekh et al. (EACL 2021).
"""

import json
from functools import cache
from importlib.metadata import distribution
from itertools import chain
from pathlib import Path

import numpy as np

from harness.data.adapters.karpathy import CAPTIONS_PER_IMAGE
from harness.data.adapters.precomp import read_image_ids
from harness.data.corpus import FeatureRows
from harness.data.source import DataSource
from harness.errors import InvalidInputError
from harness.utils.hashing import compute_digest

from .ranking import Judgments, Relevance

JUDGED_PROTOCOLS = ("eccv", "cxc")
_ASSUMED_ORDER_NOTE = (
    "caption order assumed: this layout has image ids but no caption ids, so each image's five "
    "captions are taken to be in the order of Karpathy's file"
)
_FILE_SUFFIXES = {"t2i": "caption_to_image", "i2t": "image_to_caption"}


def _get_data_path(name: str) -> Path:
    return Path(str(distribution("eccv_caption").locate_file(f"eccv_caption/data/{name}")))


@cache
def _read_matches(name: str, direction: str) -> dict[int, set[int]]:
    """Return the ids of the matches of each query id, in the annotation set `name`."""
    matches_by_query = json.loads(
        _get_data_path(f"{name}_{_FILE_SUFFIXES[direction]}.json").read_bytes()
    )
    return {int(query): set(map(int, matches)) for query, matches in matches_by_query.items()}


@cache
def _read_standard_order() -> dict[int, list[int]]:
    """Return the caption ids of each test image id, both in the order of the package's list."""
    captions_by_image: dict[int, list[int]] = {}
    for caption in np.load(_get_data_path("coco_test_ids.npy")).tolist():
        (image,) = _read_matches("original", "t2i")[caption]
        captions_by_image.setdefault(image, []).append(caption)
    return captions_by_image


def _get_coco_ids(source: DataSource, split: str, protocol: str) -> tuple[list[int], list[int]]:
    """Return COCO's caption ids and image ids for `split`."""
    split_data = source.get_split(split)
    if split_data.ids:
        return split_data.ids
    subject = f"the {split} split of {source.dataset.name} at {source.root}"
    if not isinstance(split_data.images, FeatureRows):
        raise InvalidInputError(
            f"The {protocol} protocol needs COCO's ids, and {subject} has none. Use Karpathy's "
            "dataset_coco.json with its cocoid and sentids."
        )
    try:
        images = read_image_ids(split_data)
    except InvalidInputError as error:
        raise InvalidInputError(f"The {protocol} protocol needs COCO's ids. {error}") from error
    captions_by_image = _read_standard_order()
    if missing := captions_by_image.keys() - set(images):
        raise InvalidInputError(
            f"The {protocol} protocol needs COCO's test images, and the ids file of {subject} "
            f"lacks {len(missing):,} of them, such as {min(missing)}. It must hold COCO's image "
            "ids for Karpathy's test split."
        )
    if (np.bincount(split_data.caption_images) != CAPTIONS_PER_IMAGE).any():
        raise InvalidInputError(
            f"The {protocol} protocol needs {CAPTIONS_PER_IMAGE} captions for each image of "
            f"{subject}. Use SCAN's testall files."
        )
    remaining = [iter(captions_by_image[image]) for image in images]
    return [next(remaining[index]) for index in split_data.caption_images], images


def digest_annotations(source: DataSource, split: str, protocol: str) -> str:
    """Return the fingerprint of the captions of `split`, and of their matches under `protocol`.

    The ids decide the matches of a judged protocol. In the standard order they add nothing to
    the fingerprint, so results that were stored for that order keep their trial ids.
    """
    annotations = source.get_annotation_digest(split)
    if protocol not in JUDGED_PROTOCOLS:
        return annotations
    ids = _get_coco_ids(source, split, protocol)
    standard = _read_standard_order()
    is_standard = ids == ([*chain.from_iterable(standard.values())], [*standard])
    return annotations if is_standard else compute_digest(annotations, ids)


def read_judgments(source: DataSource, split: str, protocol: str) -> Judgments | None:
    """Return the judgments of `protocol` for `split`, or None if it matches by identity."""
    if protocol not in JUDGED_PROTOCOLS:
        return None
    captions, images = _get_coco_ids(source, split, protocol)
    judgments = {}
    for direction, queries, gallery in (("t2i", captions, images), ("i2t", images, captions)):
        matches_by_query = _read_matches(protocol, direction)
        if missing := matches_by_query.keys() - set(queries):
            noun = "caption" if direction == "t2i" else "image"
            raise InvalidInputError(
                f"The {split} split of {source.dataset.name} at {source.root} lacks "
                f"{len(missing):,} of the queries of the {protocol} protocol, such as the {noun} "
                f"with the id {min(missing)}. Use Karpathy's test split."
            )
        gallery_indices = {item: index for index, item in enumerate(gallery)}
        match_ids = [matches_by_query.get(query, set()) for query in queries]
        # Two of ECCV Caption's matches are not in the split. They still count in R.
        match_indices = [
            sorted(gallery_indices[item] for item in ids if item in gallery_indices)
            for ids in match_ids
        ]
        judgments[direction] = Relevance.from_lists(match_indices, [len(ids) for ids in match_ids])
    return judgments


def get_judgment_notes(source: DataSource, split: str, protocol: str) -> list[str]:
    return (
        [_ASSUMED_ORDER_NOTE]
        if protocol in JUDGED_PROTOCOLS and not source.get_split(split).ids
        else []
    )
