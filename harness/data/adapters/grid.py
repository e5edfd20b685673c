"""The adapter for the directory that `harness data features` writes."""

from pathlib import Path
from unicodedata import normalize

import numpy as np
from pydantic import BaseModel

from harness.data.corpus import Corpus, FeatureRows, Split
from harness.data.dataset import Dataset
from harness.data.strings import StringArray

from .files import parse_json, read_text, validate_schema

MANIFEST = "grid-features.json"


class ManifestSplit(BaseModel):
    pictures: list[Path]
    identities: list[int]
    identity_names: list[str] | None
    captions: list[str]
    caption_images: list[int]


class Manifest(BaseModel):
    dataset: str
    backbone: str
    size: int
    splits: dict[str, ManifestSplit]


class GridFeatures(Dataset):
    """Grid features of any image dataset, written by `harness data features`."""

    name = "grid-features"
    provides = "regions"
    origin = "grid features"
    obtain = "`harness data features DATASET --root DIR --out FOLDER` writes it."

    def files_read(self, root: Path) -> list[Path]:
        return [self.find(root, MANIFEST)]

    def read(self, root: Path) -> Corpus:
        (path,) = self.files_read(root)
        manifest = validate_schema(Manifest, parse_json(read_text(path), str(path)), str(path))
        return Corpus(
            {
                name: Split(
                    FeatureRows(
                        root / f"{name}.npy", np.arange(len(split.pictures)), split.pictures
                    ),
                    np.array(split.identities),
                    StringArray.from_strings(normalize("NFC", text) for text in split.captions),
                    np.array(split.caption_images),
                    StringArray.from_strings(split.identity_names or ()) or None,
                )
                for name, split in manifest.splits.items()
            }
        )
