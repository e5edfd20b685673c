"""Flickr30K and COCO as raw images, with Karpathy's split files."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from harness.data.corpus import SPLITS, Corpus, Split, assemble, normalize_split_name
from harness.data.dataset import Dataset, find_entry

from .annotation_table import AnnotationTable
from .discovery import find_image_directories
from .files import as_list
from .reader import ColumnMapping, iter_entries, read_annotation_table
from .split_lists import (
    find_nested_entry,
    find_split_lists,
    list_nested_entries,
    read_with_split_lists,
)

CAPTIONS_PER_IMAGE = 5
SPLIT_FILES_HINT = "The split files are at https://cs.stanford.edu/people/karpathy/deepimagesent/."
_FLICKR30K_CAPTION_FILES = (
    *("results.csv", "results_20130124.token"),
    *("captions.txt", "flickr_annotations_30k.csv"),
)
_FLICKR30K_SPLIT_LIST_FILES = {split: f"{split}.txt" for split in SPLITS}


def make_official_counts(**image_counts: int) -> dict[str, tuple[int, int, int]]:
    """Return the (image, caption, identity) counts of splits with five captions per image."""
    return {
        name: (count, count * CAPTIONS_PER_IMAGE, count) for name, count in image_counts.items()
    }


def _attach_coco_ids(split: Split, name: str, table: AnnotationTable) -> Split:
    """Return `split` with COCO's ids, if `table` has one for each of its images and captions."""
    columns = table.columns
    if "cocoid" not in columns:
        return split
    rows = [
        row
        for row, split_name in enumerate(columns["split"])
        if normalize_split_name(split_name) == name
    ]
    caption_ids = []
    for row in rows:
        sentences = as_list(columns["sentences"][row])
        listed_ids = columns["sentids"][row] if "sentids" in columns else None
        sentence_ids = listed_ids or [
            sentence.get("sentid") for sentence in sentences if isinstance(sentence, dict)
        ]
        caption_ids += as_list(sentence_ids)[:CAPTIONS_PER_IMAGE]
    image_ids = [columns["cocoid"][row] for row in rows]
    is_complete = (len(caption_ids), len(image_ids)) == (len(split.captions), len(split.images))
    if is_complete and all(isinstance(value, int) for value in caption_ids + image_ids):
        return replace(split, ids=(caption_ids, image_ids))
    return split


class Karpathy(Dataset):
    """The base class of datasets that are annotated by one of Karpathy's split files."""

    annotations: ClassVar[str]

    def files_read(self, root: Path) -> list[Path]:
        return list_nested_entries(root, self.annotations)

    def read(self, root: Path) -> Corpus:
        path = find_nested_entry(root, self.annotations)
        if path is None:
            raise self.missing(root / self.annotations)
        table = read_annotation_table(path)
        columns = ColumnMapping(
            table.require_column("filename"),
            table.require_column("sentences"),
            split=table.require_column("split"),
        )
        images = list(iter_entries(table, columns))
        surplus_count = sum(len(image.captions[CAPTIONS_PER_IMAGE:]) for image in images)
        truncated_entries = (
            image._replace(captions=image.captions[:CAPTIONS_PER_IMAGE]) for image in images
        )
        default_directory = (
            find_entry(root, "flickr30k-images", "flickr30k_images", "images") or root
        )
        image_directory = next(
            iter(find_image_directories(path, table.columns["filename"], root)), default_directory
        )
        note = f"Captions after an image's fifth, left out as in the published protocol: {surplus_count}."
        corpus = assemble(truncated_entries, image_directory)
        splits = {
            name: _attach_coco_ids(split, name, table) for name, split in corpus.splits.items()
        }
        return Corpus(splits, [note] if surplus_count else [])


class Flickr30k(Karpathy):
    """Flickr30K's photographs, in Karpathy's splits."""

    name = benchmark = "flickr30k"
    annotations = "dataset_flickr30k.json"
    obtain = f"Request the images at https://shannon.cs.illinois.edu/DenotationGraph/. {SPLIT_FILES_HINT}"
    official = make_official_counts(train=29_000, val=1_014, test=1_000)

    def files_read(self, root: Path) -> list[Path]:
        return super().files_read(root) or list_nested_entries(
            root, *_FLICKR30K_CAPTION_FILES, *_FLICKR30K_SPLIT_LIST_FILES.values()
        )

    def read(self, root: Path) -> Corpus:
        captions_path = find_nested_entry(root, *_FLICKR30K_CAPTION_FILES)
        if captions_path is None or find_nested_entry(root, self.annotations):
            return super().read(root)
        split_lists = find_split_lists(root, _FLICKR30K_SPLIT_LIST_FILES)
        required_files = f"Karpathy's {self.annotations} beside it. {SPLIT_FILES_HINT}"
        corpus = read_with_split_lists(root, captions_path, split_lists, required_files)
        note = f"The splits are this copy's own. Published figures use those of {self.annotations}."
        return replace(corpus, warnings=[*corpus.warnings, note])


class Coco(Karpathy):
    """COCO 2014's photographs, in Karpathy's splits."""

    name = benchmark = "coco"
    annotations = "dataset_coco.json"
    obtain = (
        f"Download train2014 and val2014 from https://cocodataset.org/#download. {SPLIT_FILES_HINT}"
    )
    official = make_official_counts(train=113_287, val=5_000, test=5_000)
