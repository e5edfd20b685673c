"""Discovery of a dataset's annotation files and of the base directory of its image paths."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness.data.corpus import normalize_split_name
from harness.data.lookups import track_lookup
from harness.errors import InvalidInputError, format_list

from .reader import ANNOTATION_SUFFIXES

_ANNOTATION_PATTERNS = (
    r"[^/]+\.(csv|tsv|jsonl|jsonlines|parquet)",
    r".+/metadata\.(csv|jsonl|parquet)",
    r".+\.parquet",
    r"(annotations/)?captions_[^/]+\.json",
    r"[^/]+\.json",
    r"captions\.txt|[^/]+\.token(\.txt)?",
    r"[^/]+/([^/]+\.(csv|tsv|jsonl|jsonlines|json|token|token\.txt)|captions\.txt)",
    r"[^/]+/(train|training|val|valid|validation|dev|test|testing)/[^/]+\.(csv|tsv|jsonl|jsonlines|json)",
)
"""Patterns of paths relative to the root. The first that matches any file selects the annotations."""
_SHARD = re.compile(r"\d+-of-(\d+)[^.]*|\d+(?=\.parquet$)")
_SHARD_NUMBER = re.compile(r"(?<![^_.-])\d+(?=\.\w+$)")
"""The number that ends a name such as `attr_3.json`. It marks a shard only in a consecutive series."""
_IMAGE_DIRECTORY_NAMES = ("images", "imgs", "img")
_SAMPLE_SIZE = 50


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths` so that `2.json` precedes `10.json`."""
    return sorted(
        paths, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(9), str(path))
    )


def _find_split_word(text: str) -> str | None:
    """Return the split that the words of `text` name, if they name exactly one."""
    splits = {normalize_split_name(word) for word in re.findall("[a-z]+", text.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def infer_shard_split(path: Path, root: Path) -> str | None:
    """Return the split that the name of `path` gives, or else its directories from `root` down."""
    directories = path.relative_to(root.parent).parent.parts
    named_splits = filter(None, map(normalize_split_name, reversed(directories)))
    return _find_split_word(path.stem) or next(named_splits, None)


def _is_in_split_directory(path: Path) -> bool:
    """Return whether the directory of `path` has a sibling with another split's annotations."""
    split = normalize_split_name(path.parent.name)
    return split is not None and any(
        normalize_split_name(sibling.name) not in (None, split)
        and any(sibling.glob(f"*{path.suffix}"))
        for sibling in _list_children(path.parent.parent)[0]
    )


@track_lookup
def infer_split(path: Path) -> str | None:
    """Return the split that `path` names, or None.

    Examples: `coco_karpathy_val.json`, `test-00001-of-00004.parquet`, `train/metadata.csv`, and
    `train/attr.json` beside `test/attr.json`.
    """
    if split := _find_split_word(path.stem):
        return split
    is_shard = path.stem.lower() == "metadata" or _SHARD.search(path.name)
    is_split_directory = is_shard or _is_in_split_directory(path)
    return normalize_split_name(path.parent.name) if is_split_directory else None


def _list_children(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the subdirectories of `directory`, and its files that may be annotations."""
    try:
        with os.scandir(directory) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "__", "~$"))]
    except OSError:
        return [], []
    directories = sorted(Path(entry.path) for entry in visible if entry.is_dir())
    files = sorted(
        Path(entry.path)
        for entry in visible
        if entry.name.lower().endswith(ANNOTATION_SUFFIXES) and entry.is_file()
    )
    return directories, files


def _iter_levels(root: Path) -> Iterator[tuple[list[Path], list[Path]]]:
    """Yield the directories and files at depths 1, 2 and 3 under `root`."""
    directories = [root]
    for _ in range(3):
        children = [_list_children(directory) for directory in directories]
        directories = [directory for subdirectories, _ in children for directory in subdirectories]
        yield directories, [file for _, files in children for file in files]


def find_annotation_files(root: Path) -> list[Path]:
    """Return the annotation files under `root`: one table or its shards, overall or per split."""
    if not root.is_dir():
        return [root]
    levels = _iter_levels(root)
    _, top_level_files = next(levels)
    selected = _select_by_pattern(root, top_level_files, _ANNOTATION_PATTERNS[:1])
    if not selected:
        selected = _select_by_pattern(
            root,
            top_level_files + [file_path for _, files in levels for file_path in files],
            _ANNOTATION_PATTERNS,
        )
    files_by_split: dict[str | None, list[Path]] = {}
    for file in selected:
        files_by_split.setdefault(infer_split(file), []).append(file)
    if len(files_by_split.keys() - {None}) > 1:
        files_by_split.pop(None, None)
        _drop_other_splits(files_by_split)
    elif len(files_by_split) > 1:
        files_by_split = {None: selected}
    for files in files_by_split.values():
        _require_single_table(root, files)
    return sort_naturally(file for files in files_by_split.values() for file in files)


def _get_qualifiers(path: Path) -> frozenset[str]:
    """Return the words of the name of `path`, apart from its split."""
    words = re.findall("[a-z]+", path.name.lower())
    return frozenset(word for word in words if not normalize_split_name(word))


def _drop_other_splits(files_by_split: dict[str | None, list[Path]]) -> None:
    """Remove files such as `qual_dev.json`, which add a word to a name that every split has."""
    qualifiers = [set(map(_get_qualifiers, files)) for files in files_by_split.values()]
    shared = set.intersection(*qualifiers)
    if len(shared) == 1:
        shared_words = shared.pop()
        for files in files_by_split.values():
            files[:] = [file for file in files if not _get_qualifiers(file) > shared_words]


@track_lookup
def list_ignored_files(*selected: Path) -> list[str]:
    """Return the names of the siblings of `selected` that look like annotations but are not read."""
    _, siblings = _list_children(selected[0].parent)
    similar_files = (
        file for file in siblings if file.suffix == selected[0].suffix or infer_split(file)
    )
    return [file.name for file in similar_files if file not in selected]


def _select_by_pattern(root: Path, files: list[Path], patterns: Sequence[str]) -> list[Path]:
    """Return the `files` that match the first of `patterns` that has any match."""
    relative_paths = {file: file.relative_to(root).as_posix().lower() for file in files}
    matches = (
        [path for path in files if re.fullmatch(pattern, relative_paths[path])]
        for pattern in patterns
    )
    return next(filter(None, matches), [])


def _is_numbered_series(files: list[Path]) -> bool:
    """Return whether the names of `files` differ only in a final number, which starts at 0 or 1.

    Raise `InvalidInputError` if the series has a gap.
    """
    matches = [match for file in files if (match := _SHARD_NUMBER.search(file.name))]
    patterns = {file.with_name(_SHARD_NUMBER.sub("#", file.name)) for file in files}
    numbers = sorted({int(match[0]) for match in matches})
    if len(patterns) > 1 or len(numbers) < len(files) or numbers[0] > 1:
        return False
    for number, next_number in pairwise(numbers):
        if next_number > number + 1:
            raise InvalidInputError(
                f"The shards {patterns.pop()} lack the number {number + 1}. Download the missing "
                "shards, or renumber the others."
            )
    return True


def _require_single_table(root: Path, files: list[Path]) -> None:
    """Raise `InvalidInputError` unless `files` is a single table or a complete set of shards."""
    is_sharded = len({file.with_name(_SHARD.sub("#", file.name)) for file in files}) == 1
    if not (is_sharded or _is_numbered_series(files)):
        names = [str(file.relative_to(root)) for file in files]
        raise InvalidInputError(
            f"{root} contains several tables that are neither splits nor shards of one table. Name "
            f"one of them as the root, or move those that belong together into one directory:"
            f"{format_list(names)}"
        )
    shard = _SHARD.search(files[0].name)
    if shard and shard[1] and int(shard[1]) != len(files):
        raise InvalidInputError(
            f"{files[0]} is one of {int(shard[1])} shards, but only {len(files)} were found. "
            "Download the missing shards."
        )


def find_image_directories(
    file: Path, paths: Sequence[Any], start: Path | None = None
) -> list[Path]:
    """Return the nearest directories against which `paths`, read from `file`, resolve to images.

    The result is empty if the images are missing. The search covers `start` (by default the
    directory of `file`) and its descendants. It then covers the parent, and those of its
    subdirectories that have a standard image directory name or are named in the stem of `file`.
    """
    sample = (
        str(path).strip().replace("\\", "/") for path in paths[:: len(paths) // _SAMPLE_SIZE + 1]
    )
    return _search_image_directories(file, tuple(sample), start or file.parent)


@track_lookup
def _search_image_directories(file: Path, sample: tuple[str, ...], start: Path) -> list[Path]:
    def iter_candidates() -> Iterator[list[Path]]:
        yield [start]
        yield from (directories for directories, _ in _iter_levels(start))
        directory_names = (*_IMAGE_DIRECTORY_NAMES, *re.split("[_.]", file.stem.lower()))
        outer_directories = [start.parent]
        for _ in range(3):
            yield outer_directories
            outer_directories = [
                candidate
                for parent in outer_directories
                for candidate in _list_children(parent)[0]
                if candidate.name.lower() in directory_names
            ]

    for directories in iter_candidates():
        hit_counts = {
            candidate: sum(os.path.isfile(candidate / path) for path in sample)  # noqa: PTH113
            for candidate in directories
        }
        max_hits = max(hit_counts.values(), default=0)
        if max_hits:
            best_directories = {
                candidate.resolve(): candidate
                for candidate in reversed(directories)
                if hit_counts[candidate] == max_hits
            }
            split_directories = [
                candidate
                for candidate in best_directories.values()
                if infer_split(file) == (normalize_split_name(candidate.name) or "")
            ]
            return sorted(split_directories or best_directories.values())
    return []
