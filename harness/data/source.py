"""A dataset at a root path, and the fingerprints of its content."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from harness.errors import InvalidInputError, MissingDataError, suggest_name
from harness.fingerprint.code.snapshot_importer import load_class
from harness.fingerprint.code.tracing import suspend_tracing
from harness.fingerprint.code.version import ClassCode, get_class_code
from harness.utils.cache import get_cache_root, list_entry_files
from harness.utils.console import format_count
from harness.utils.hashing import compute_list_digest

from .adapters.annotation_table import normalize_column_name
from .annotation_cache import AnnotationCache
from .corpus import Corpus, Pairing, Split
from .dataset import Dataset, find_entry
from .degradation import (
    add_caption_noise,
    apply_noise_index,
    subsample_identities,
    subsample_images,
)
from .image_files import ImageFiles
from .image_index import ImageIndex, compute_stamp, describe_archives
from .rewrites import Rewrites, read_rewrites
from .sampling import SourceSize, count_epoch_samples


@dataclass(frozen=True)
class Fingerprint:
    """The digests of one split's content. They do not depend on paths or file names."""

    annotations: str
    images: str
    stamp: str = field(compare=False)
    """The cache key of the split's `ImageIndex`, which does depend on them."""
    counts: tuple[int, int, int] = field(compare=False)
    """The numbers of images, captions and identities."""


def find_default_root(dataset: type[Dataset], data_root: Path) -> Path:
    return find_entry(data_root, dataset.name, *dataset.folders) or data_root / dataset.name


class DataSource:
    """A dataset and its root. Annotations are read and images are hashed lazily, at most once."""

    def __init__(self, dataset: Dataset, root: Path) -> None:
        self.dataset = dataset
        self.root = root
        self._stamps: dict[str, str] = {}
        self._indices: dict[str, ImageIndex] = {}

    @cached_property
    def _cache(self) -> AnnotationCache:
        with suspend_tracing():
            return AnnotationCache(self.dataset, self.root)

    def get_cached[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the cached result of `compute`, a JSON value.

        It must depend only on the annotations and on inputs that are encoded in `name`.
        """
        return self._cache.get(name, compute)

    @cached_property
    def _raw_corpus(self) -> Corpus:
        with suspend_tracing():
            return self._cache.read_corpus()

    def _hold_out_validation(self, corpus: Corpus) -> Corpus:
        identity_count = self.dataset.val_identities
        return corpus.hold_out_validation(identity_count) if identity_count else corpus

    @cached_property
    def corpus(self) -> Corpus:
        """The corpus before the training split is subsampled or its captions are shuffled."""
        return self._hold_out_validation(self._raw_corpus)

    @cached_property
    def _training_split(self) -> Split:
        dataset = self.dataset
        split = self.corpus.splits["train"]
        if dataset.noise_index:  # its indices refer to the pairs before any are held out
            full_split = apply_noise_index(
                self._raw_corpus.splits["train"], Path(dataset.noise_index)
            )
            noisy_corpus = replace(self._raw_corpus, splits={"train": full_split})
            split = self._hold_out_validation(noisy_corpus).splits["train"]
        if dataset.train_share < 1:
            split = subsample_identities(split, dataset.train_share, dataset.draw_seed)
        if dataset.sample_count:
            split = subsample_images(split, dataset.sample_count, dataset.draw_seed)
        if dataset.noise:
            split = add_caption_noise(split, dataset.noise, dataset.draw_seed)
        return split

    def get_split(self, name: str) -> Split:
        if name not in self.corpus.splits:
            advice = [self.corpus.split_advice]
            if name == "test" and "train" in self.corpus.splits:
                advice.insert(
                    0, "To train on it and test on another dataset, list it under `train_on`."
                )
            raise MissingDataError(
                f"{self.dataset.name} at {self.root} has no {name} split, "
                f"only: {', '.join(self.corpus.splits)}. {' '.join(advice)}".rstrip()
            )
        return self._training_split if name == "train" else self.corpus.splits[name]

    @property
    def split_names(self) -> list[str]:
        return self.get_cached("splits", lambda: list(self.corpus.splits))

    def is_official(self, name: str) -> bool:
        """Return whether the split `name` has the counts of the official release."""
        counts = self.get_cached(
            f"{name} counts", lambda: list(self.corpus.splits[name].get_counts())
        )
        return self.dataset.official.get(name) == tuple(counts)

    def get_counts(self, name: str) -> tuple[int, int, int]:
        """Return the numbers of images, captions and identities that the split `name` provides."""
        counts = self.get_cached(
            f"{name} used counts", lambda: [*self.get_split(name).get_counts()]
        )
        return counts[0], counts[1], counts[2]

    def get_pairing(self, name: str) -> Pairing:
        def compute_lists() -> list[list[int]]:
            split = self.get_split(name)
            return [split.identities.tolist(), split.caption_images.tolist()]

        return Pairing(*map(np.array, self.get_cached(f"{name} pairing", compute_lists)))

    def get_image_files(self, name: str) -> ImageFiles | None:
        """Return the image paths of the split `name`, or None if it consists of features."""
        images = self.get_image_index(name).images
        return images if isinstance(images, ImageFiles) else None

    def _get_stamp(self, name: str) -> str:
        if name not in self._stamps:
            archives = self.get_cached(
                f"{name} archives", lambda: describe_archives(self.get_split(name).images)
            )
            self._stamps[name] = compute_stamp(archives, lambda: self.get_split(name).images)
        return self._stamps[name]

    def get_image_index(self, name: str) -> ImageIndex:
        """Return the index of the split `name`. Files are reread only after one has changed."""
        if name not in self._indices:
            self._indices[name] = ImageIndex(
                self._get_stamp(name),
                lambda: self.get_split(name).images,
                f"{self.dataset.name} {name}",
            )
        return self._indices[name]

    def get_annotation_digest(self, name: str) -> str:
        def compute() -> str:
            split = self.get_split(name)
            return compute_list_digest(split.captions, split.caption_images, split.identities)

        return self.get_cached(f"{name} digest", compute)

    def get_fingerprint(self, name: str) -> Fingerprint:
        images = self.get_image_index(name).fingerprint
        return Fingerprint(
            self.get_annotation_digest(name), images, self._get_stamp(name), self.get_counts(name)
        )

    @cached_property
    def rewrites(self) -> Rewrites:
        assert self.dataset.extra_captions
        with suspend_tracing():
            return read_rewrites(self.get_split("train"), Path(self.dataset.extra_captions))

    def get_rewrites_digest(self) -> str:
        """Return the digest of the training split's rewritten captions, or "" if it uses none."""
        if not (self.dataset.extra_captions and self.dataset.extra_caption_probability):
            return ""
        return self.get_cached(
            "rewrites digest",
            lambda: compute_list_digest(self.rewrites.captions, self.rewrites.ranges),
        )

    def get_column(self, name: str) -> np.ndarray:
        """Return the numeric column `name` of the training split, with a row per pair."""
        split = self.get_split("train")
        values = split.columns.get(normalize_column_name(name))
        subject = f"The model needs the numeric column {name} of {self.dataset.name} at {self.root}"
        if values is None:
            raise InvalidInputError(
                f"{subject}, which has none of that name. {suggest_name(name, split.columns)}"
            )
        invalid_pairs = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(1))
        if len(invalid_pairs):
            raise InvalidInputError(
                f"{subject}, but it is empty, not numeric or of another length in "
                f"{format_count(len(invalid_pairs), 'training pair')}, such as the one with the "
                f"caption {split.captions[int(invalid_pairs[0])]!r:.80}."
            )
        return values

    def get_column_digest(self, name: str) -> str:
        return self.get_cached(f"column {name}", lambda: compute_list_digest(self.get_column(name)))

    def get_cached_bytes(self) -> int:
        """Return the size of the parsed annotations and of the image indices in the cache."""
        directories = [index.directory for index in self._indices.values()]
        if self._cache.corpus_key:
            directories.append(get_cache_root() / "corpora" / self._cache.corpus_key)
        return sum(sum(list_entry_files(directory).values()) for directory in directories)

    def pin_splits(self, splits: list[str]) -> PinnedData:
        return PinnedData(
            get_class_code(type(self.dataset)),
            self.dataset.model_dump(),
            self.root,
            {name: self.get_fingerprint(name) for name in splits},
        )


@dataclass(frozen=True)
class PinnedData:
    """The splits that a trial uses, with their fingerprints at planning time.

    It is sent to workers.
    """

    code: ClassCode
    settings: dict[str, object]
    root: Path
    splits: dict[str, Fingerprint]
    rewrites: str = ""
    """The digest of the rewritten captions that training uses, if any."""
    columns: dict[str, str] = field(default_factory=dict)
    """The digest of each numeric column that training uses."""
    weight: float = 1.0
    """The number of times that an epoch uses each training pair."""
    sources: tuple[PinnedData, ...] = ()
    """Under `train_on`, the datasets that provide the training and validation splits."""

    @property
    def parts(self) -> tuple[PinnedData, ...]:
        """The sources, followed by this dataset."""
        return (*self.sources, self)

    def count_epoch_samples(self) -> int:
        """Return the number of pairs in an epoch, before any unusable images are skipped."""
        return count_epoch_samples(
            [
                SourceSize(p.splits["train"].counts[1], p.weight)
                for p in self.parts
                if "train" in p.splits
            ]
        )

    def select_splits(self, names: Collection[str]) -> PinnedData:
        """Return only the splits `names`, without the additions that only training uses."""
        return replace(
            self,
            splits={name: split for name, split in self.splits.items() if name in names},
            rewrites="",
            columns={},
            sources=tuple(source.select_splits(names) for source in self.sources),
        )

    def get_image_index(self, name: str) -> ImageIndex:
        """Return the index of the split `name`. If it is cached, no annotations are read."""
        index = ImageIndex(
            self.splits[name].stamp,
            lambda: self.open_source().get_split(name).images,
            f"{self.load_dataset().name} {name}",
        )
        # The index may be another machine's, which generated or unpacked the images into its cache.
        return index if index.is_reachable() else self.open_source().get_image_index(name)

    def load_dataset(self) -> Dataset:
        return load_class(self.code).model_validate(self.settings)

    def open_source(self) -> DataSource:
        """Return the `DataSource`. Raise `InvalidInputError` if a fingerprint has changed."""
        source = DataSource(self.load_dataset(), self.root)
        for name, fingerprint in self.splits.items():
            is_same = source.get_fingerprint(name) == fingerprint
            if is_same and name == "train":
                columns = {column: source.get_column_digest(column) for column in self.columns}
                rewrites = self.rewrites and source.get_rewrites_digest()
                is_same = (columns, rewrites) == (self.columns, self.rewrites)
            if not is_same:
                raise InvalidInputError(
                    f"The {name} split of {source.dataset.name} at {self.root} no longer matches "
                    "the fingerprint in the sweep's plan: files are missing or have changed."
                )
        return source
