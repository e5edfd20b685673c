"""Selects the user's files that an export includes. Dataset files are never among them."""

import hashlib
import mimetypes
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from harness.errors import InvalidInputError
from harness.fingerprint.provenance import digests_to_array
from harness.registry import Registry
from harness.store.record import Record
from harness.store.store import Store

_MAX_BYTES = 50 << 20  # a larger file holds initial weights, which a trained model does not need
_PARSER = "data.parser"
_PARSER_FILES = ("config.cfg", "meta.json", "tokenizer", "vocab/*", "LICENSE*")
_SPACY_COMPONENT_FILES = ("cfg", "model", "moves", "patterns", "lookups/lookups.bin")
_CHECKPOINT_MARKERS = (
    "model*.safetensors",
    "pytorch_model*.bin",
    "open_clip_*model.*",
    "open_clip_config.json",
    "tokenizer.*",
    "tokenizer_config.json",
    "vocab.txt",
)
_CHECKPOINT_FILES = (
    *_CHECKPOINT_MARKERS,
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "*.index.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "LICENSE*",
)


def _list_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, and otherwise the files under it."""
    if path.is_file():
        yield path
    for directory, _, names in os.walk(path):
        yield from filter(Path.is_file, (Path(directory, name) for name in names))


def _is_image(file: Path) -> bool:
    return (mimetypes.guess_file_type(file)[0] or "").startswith("image/")


def get_path_settings(record: Record) -> dict[str, Path]:
    """Return the settings of `record` whose value is an absolute path."""
    paths = {key: Path(value) for key, value in record.config.items() if isinstance(value, str)}
    return {key: path for key, path in paths.items() if path.is_absolute()}


class FileSelector:
    """Decides which files of a trial's settings and source are exported."""

    def __init__(self, record: Record, store: Store, registry: Registry) -> None:
        self.record = record
        self.store = store
        self.registry = registry
        self.excluded: dict[str, str] = {}
        """The reason, by the path of each excluded file or directory."""
        paths = get_path_settings(record)
        roots = [record.target.root, *(source.root for source in record.train_on)]
        self.dataset_paths = [*map(Path, roots)] + [
            path for key, path in paths.items() if key.startswith("data.") and key != _PARSER
        ]

    @cached_property
    def _dataset_files_by_size(self) -> dict[int, list[Path]]:
        root = Path(self.record.target.root)
        files = [file for path in self.dataset_paths for file in _list_files(path)]
        if root.is_file():  # a table, whose images are found next to it
            files += filter(_is_image, _list_files(root.parent))
        files_by_size: dict[int, list[Path]] = defaultdict(list)
        for file in files:
            files_by_size[file.stat().st_size].append(file)
        return files_by_size

    @cached_property
    def _image_hashes(self) -> np.ndarray:
        """The hashes of the training and validation images, available even without the dataset."""
        hashes = (
            self.store.load_image_hashes(provenance.images) for provenance in self.record.saw or []
        )
        return np.concatenate(
            [digests_to_array([]), *(array for array in hashes if array is not None)]
        )

    def _is_dataset_content(self, content: bytes) -> bool:
        if digests_to_array([hashlib.sha256(content).hexdigest()[:16]])[0] in self._image_hashes:
            return True
        same_size = self._dataset_files_by_size.get(len(content), [])
        return any(file.read_bytes() == content for file in same_size)

    def select_source_files(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """Return the source `files` without the dataset files that the model's code read."""
        dataset_names = {path.name for path in self.dataset_paths}
        selected = {}
        for name, content in files.items():
            # The stored copy may be older than the dataset, so its relative path counts too.
            has_dataset_path = not dataset_names.isdisjoint(PurePosixPath(name).parts)
            if not name.endswith(".py") and (has_dataset_path or self._is_dataset_content(content)):
                self.excluded[name] = "part of the dataset"
            else:
                selected[name] = content
        return selected

    def select_setting_files(self, key: str, path: Path, needs_weights: bool) -> list[Path]:
        """Return the files to copy for the setting `key`, whose value is `path`.

        `needs_weights` is true for an untrained model, which loads its initial weights again.
        """
        if key != _PARSER and not key.startswith("model."):
            self.excluded[str(path)] = f"{key} is not needed to use the model"
            return []
        patterns = _get_format_patterns(key, path)
        if path.is_dir() and not patterns and not self._is_declared_input(key, path):
            self.excluded[str(path)] = f"{key} is not marked MayBeFile"
            return []
        if not path.exists():
            self.excluded[str(path)] = f"{key} was not found"

        selected = []
        for file in sorted(_list_files(path)):
            relative = file.relative_to(path)
            is_hidden = any(part.startswith(".") for part in relative.parts)
            if is_hidden or (patterns and not any(map(relative.full_match, patterns))):
                self.excluded[str(path / relative.parts[0])] = f"not needed by {key}"
            elif file.stat().st_size > _MAX_BYTES and not needs_weights:
                self.excluded[str(file)] = f"larger than {_MAX_BYTES >> 20} MiB"
            elif not patterns and self._is_dataset_file(file):
                self.excluded[str(file)] = "part of the dataset"
            else:
                selected.append(file)
        return selected

    def _is_dataset_file(self, file: Path) -> bool:
        if any(file.resolve().is_relative_to(path.resolve()) for path in self.dataset_paths):
            return True
        return file.stat().st_size <= _MAX_BYTES and self._is_dataset_content(file.read_bytes())

    def _is_declared_input(self, key: str, directory: Path) -> bool:
        if self.record.family not in self.registry.models:
            raise InvalidInputError(
                f"{key} names the directory {directory}, and only the code of {self.record.model} "
                "says whether the model reads it. Name its file with --plugin."
            )
        return key.removeprefix("model.") in self.registry.models[self.record.family].file_names()


def _get_format_patterns(key: str, path: Path) -> tuple[str, ...]:
    """Return the patterns of the files that belong in `path`, if it is a directory of known format."""
    if key == _PARSER:
        return (*_PARSER_FILES, *(f"*/{name}" for name in _SPACY_COMPONENT_FILES))
    is_checkpoint = any(any(path.glob(marker)) for marker in _CHECKPOINT_MARKERS)
    return _CHECKPOINT_FILES if is_checkpoint else ()
