"""A cache of a dataset's parsed annotations and of derived values, valid until the files change."""

import json
import os
import pickle
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.fingerprint.code.version import get_class_code
from harness.utils.cache import get_or_build_entry
from harness.utils.hashing import compute_digest, compute_stat_digest

from .corpus import Corpus, Split
from .dataset import Dataset
from .image_files import ImageFiles
from .lookups import Lookup, collect_lookups
from .strings import StringArray

_CLOCK_TICK_SECONDS = 2.0
"""The coarsest timestamp resolution of any file system. A file that changes twice within it can
keep its stamp.
"""


class AnnotationCache:
    """Create it before reading the annotations, so that later edits are detected."""

    def __init__(self, dataset: Dataset, root: Path) -> None:
        self.dataset = dataset
        self.root = root
        self._lookup_results: dict[Lookup, Any] = {}
        self._unsaved_corpus: Corpus | None = None
        files_key = _compute_files_key(dataset, root)
        self.corpus_key = files_key and compute_digest(files_key, self._run_lookups(files_key))
        self.key = self.corpus_key and _compute_derived_key(dataset, self.corpus_key)
        self.values: dict[str, Any] = {}

    def _run_lookups(self, files_key: str) -> list[str]:
        """Return the current result of each lookup that `dataset.read` makes for these files."""

        def build(directory: Path) -> None:
            self._unsaved_corpus = self._parse_corpus()
            (directory / "lookups.pickle").write_bytes(pickle.dumps([*self._lookup_results]))

        directory = get_or_build_entry("lookups", files_key, build)
        lookups: list[Lookup] = pickle.loads((directory / "lookups.pickle").read_bytes())
        with collect_lookups(self._lookup_results):
            return [repr(function(*arguments)) for function, arguments in lookups]

    def _parse_corpus(self) -> Corpus:
        """Return `dataset.read(root)`, with the lookup results that `corpus_key` is made from."""
        with collect_lookups(self._lookup_results):
            return self.dataset.read(self.root)

    def get[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the value cached as `name`, calling `compute` on a miss.

        The result of `compute` must round-trip through JSON: lists, not tuples.
        """

        def build(directory: Path) -> None:
            (directory / "value.json").write_text(json.dumps(compute()))

        if name not in self.values:
            if self.key is None:
                self.values[name] = compute()
            else:
                directory = get_or_build_entry("annotations", compute_digest(self.key, name), build)
                self.values[name] = json.loads((directory / "value.json").read_bytes())
        return self.values[name]

    def read_corpus(self) -> Corpus:
        """Return `dataset.read(root)`, memory-mapped from the cache if that can be verified."""
        corpus, self._unsaved_corpus = self._unsaved_corpus, None
        if self.corpus_key is None or self.dataset.provides != "pixels":
            return corpus or self._parse_corpus()
        directory = get_or_build_entry(
            "corpora",
            self.corpus_key,
            lambda path: _save_corpus(corpus or self._parse_corpus(), path),
        )
        return _load_corpus(directory)


def _is_settled(files: list[Path]) -> bool:
    """Return whether all `files` exist, and are old enough for an edit to change their stamps."""
    return all(
        file.is_file() and time.time() - file.stat().st_ctime >= _CLOCK_TICK_SECONDS
        for file in files
    )


def _compute_files_key(dataset: Dataset, root: Path) -> str | None:
    """Return the key of the code, settings and files of `dataset.read`, or None if they are unknown."""
    reader_class = next(cls for cls in type(dataset).__mro__ if "read" in vars(cls))
    files = dataset.files_read(root) if "files_read" in vars(reader_class) else []
    files_stamp = compute_stat_digest(files)
    if not files or not root.exists() or not _is_settled(files):
        return None
    code = [dataset.name, get_class_code(type(dataset)).version, _compute_package_stamp()]
    entries = sorted(os.listdir(root)) if root.is_dir() else []  # noqa: PTH208 (faster)
    # The base class's settings are applied after reading.
    settings = dataset.model_dump_json(exclude=set(Dataset.model_fields))
    return compute_digest(code, settings, str(root), entries, files_stamp)


def _compute_derived_key(dataset: Dataset, corpus_key: str) -> str | None:
    files = [Path(path) for path in (dataset.noise_index, dataset.extra_captions) if path]
    key = compute_digest(corpus_key, dataset.model_dump_json(), compute_stat_digest(files))
    return key if _is_settled(files) else None


@cache
def _compute_package_stamp() -> str:
    return compute_stat_digest(sorted(Path(__file__).parent.rglob("*.py")))


def _save_corpus(corpus: Corpus, directory: Path) -> None:
    summaries = {}
    for name, split in corpus.splits.items():
        split_directory = directory / name
        split_directory.mkdir()
        assert isinstance(split.images, ImageFiles)
        split.images.save(split_directory)
        split.captions.save(split_directory / "captions")
        (split.identity_names or StringArray.from_strings([])).save(split_directory / "names")
        arrays = [split.identities, split.caption_images, *split.columns.values()]
        for index, values in enumerate(arrays):
            np.save(split_directory / f"{index}.npy", values)
        summaries[name] = split.ids, list(split.columns)
    content = [summaries, corpus.warnings, corpus.split_advice]
    (directory / "corpus.json").write_text(json.dumps(content))


def _load_corpus(directory: Path) -> Corpus:
    summaries, warnings, split_advice = json.loads((directory / "corpus.json").read_bytes())
    splits = {}
    for name, (ids, column_names) in summaries.items():
        split_directory = directory / name
        identities, caption_images, *columns = (
            np.asarray(np.load(split_directory / f"{index}.npy", "r"))
            for index in range(2 + len(column_names))
        )
        splits[name] = Split(
            ImageFiles.load(split_directory),
            identities,
            StringArray.load(split_directory / "captions"),
            caption_images,
            StringArray.load(split_directory / "names") or None,
            ids and tuple(ids),
            dict(zip(column_names, columns, strict=True)),
        )
    return Corpus(splits, warnings, split_advice)
