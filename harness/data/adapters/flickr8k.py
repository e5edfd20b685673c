"""Flickr8k: its authors' copy, Kaggle's, or Karpathy's split file."""

from pathlib import Path

from harness.data.corpus import Corpus

from .karpathy import SPLIT_FILES_HINT, Karpathy, make_official_counts
from .split_lists import (
    find_nested_entry,
    find_split_lists,
    list_nested_entries,
    read_with_split_lists,
)

_SPLIT_LIST_FILES = {split: f"Flickr_8k.{split}Images.txt" for split in ("train", "dev", "test")}
_CAPTION_FILES = ("Flickr8k.token.txt", "captions.txt")


class Flickr8k(Karpathy):
    """Flickr8k's photographs, with five captions each."""

    name = benchmark = "flickr8k"
    annotations = "dataset_flickr8k.json"
    obtain = "Its authors' page is https://hockenmaier.cs.illinois.edu/8k-pictures.html."
    official = make_official_counts(train=6_000, val=1_000, test=1_000)

    def files_read(self, root: Path) -> list[Path]:
        return list_nested_entries(
            root, self.annotations, *_CAPTION_FILES, *_SPLIT_LIST_FILES.values()
        )

    def read(self, root: Path) -> Corpus:
        captions_path = find_nested_entry(root, *_CAPTION_FILES)
        split_lists = find_split_lists(root, _SPLIT_LIST_FILES)
        if not (captions_path and split_lists) and find_nested_entry(root, self.annotations):
            return super().read(root)
        if captions_path is None:
            raise self.missing(root / _CAPTION_FILES[0])
        required_files = (
            f"{', '.join(_SPLIT_LIST_FILES.values())} or Karpathy's {self.annotations} beside it. "
            f"{self.obtain} {SPLIT_FILES_HINT}"
        )
        return read_with_split_lists(root, captions_path, split_lists, required_files)
