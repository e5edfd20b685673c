"""The adapter for user-provided image-caption tables, in the formats that common tools write."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from harness.data.corpus import Corpus, Entry, Split, assemble, normalize_split_name
from harness.data.dataset import UserDataset
from harness.data.image_files import ImageFiles
from harness.errors import InvalidInputError, MissingDataError, format_list
from harness.settings import Before, MayBeFile, UnitInterval
from harness.utils.console import format_count
from harness.utils.hashing import compute_digest

from .annotation_table import (
    CAPTION_COLUMN_NAMES,
    IMAGE_COLUMN_NAMES,
    AnnotationTable,
    normalize_column_name,
)
from .columns import (
    is_other_split,
    list_ignored_columns,
    list_numeric_columns,
    reject_independent_shards,
    reject_undeclared_identity,
    reject_undeclared_split,
    resolve_optional_column,
    resolve_required_column,
)
from .discovery import (
    find_annotation_files,
    find_image_directories,
    infer_split,
    list_ignored_files,
)
from .reader import ANNOTATION_SUFFIXES, ColumnMapping, iter_entries, read_annotation_table

ColumnName = Annotated[str | None, Before(None)]
_MISSING_FLICKR8K_IMAGE = "2258277193_586949ec62.jpg.1"


@dataclass(frozen=True)
class _AnnotationFile:
    table: AnnotationTable
    columns: ColumnMapping
    image_directory: Path
    """The base directory of the file's image paths."""

    @cached_property
    def split(self) -> str | None:
        """The split that the file's name implies, or None if the file has a split column."""
        return None if self.columns.split else infer_split(self.table.path)

    @cached_property
    def other_splits(self) -> Counter[str]:
        """The number of rows of each split that is not train, val or test, nor a misspelling of one."""
        cells = self.table.columns[self.columns.split] if self.columns.split else ()
        counts = Counter(cell for cell in cells if isinstance(cell, str) and cell.strip())
        others = Counter({name: n for name, n in counts.items() if is_other_split(name)})
        return others if len(others) < len(counts) else Counter()

    def iter_entries(self, needs_partition: bool, identity_prefix: str) -> Iterator[Entry]:
        split = "train" if needs_partition else self.split or "train"
        numeric_columns = list_numeric_columns(self.table, self.columns)
        for entry in iter_entries(
            self.table, self.columns, split, self.image_directory, numeric_columns
        ):
            if entry.image != _MISSING_FLICKR8K_IMAGE and entry.split not in self.other_splits:
                is_prefixed = identity_prefix and entry.identity
                yield (
                    entry._replace(identity=f"{identity_prefix}{entry.identity}")
                    if is_prefixed
                    else entry
                )


class TableDataset(UserDataset):
    """Your own images and captions, in CSV, TSV, JSON, JSON Lines or Parquet."""

    name = "table"
    obtain = (
        "It is your own file, with the columns image, caption, and optionally identity and split."
    )

    image_column: ColumnName = None
    """The column of images. Names such as image, file_name and filepath need no setting."""
    caption_column: ColumnName = None
    """The column of captions. Names such as caption, text and title need no setting."""
    identity_column: ColumnName = None
    """The column that groups images of the same identity, by default `identity`. With `none`, each
    image is a separate identity.
    """
    split_column: ColumnName = None
    """The column of splits, by default `split`. With `none`, new splits are generated."""
    images: Annotated[str | None, MayBeFile, Before(None)] = None
    """The base directory of image paths. By default it is searched for near the table."""
    shard_identities: Annotated[Literal["shared", "separate"] | None, Before(None)] = None
    """Whether an identity's name means the same in all files. It must be set if the files seem to
    number their identities independently.
    """
    test_share: UnitInterval = 0.1
    """The fraction of identities in the test split, if the table has no splits."""
    val_share: UnitInterval = 0.1
    """The fraction of identities in the validation split, if the table has no splits."""

    def files_read(self, root: Path) -> list[Path]:
        return find_annotation_files(root) if root.exists() else []

    def read(self, root: Path) -> Corpus:
        if not root.exists():
            raise self.missing(root)
        files = [self._open_file(path, root) for path in find_annotation_files(root)]
        if not files:
            raise MissingDataError(
                f"{root} contains no table. Name a {', '.join(ANNOTATION_SUFFIXES)} file as the root."
            )
        for file in files:
            if bool(file.columns.identity) != bool(files[0].columns.identity):
                raise InvalidInputError(
                    f"Only one of {files[0].table.path} and {file.table.path} has identities. "
                    "Give both the column, or add `data.identity_column: none`."
                )
        needs_partition = self._needs_partition(files)
        if needs_partition and self.split_column is None:
            reject_undeclared_split(files[0].table, files[0].columns)
        if self.shard_identities is None and files[0].columns.identity:
            for split in dict.fromkeys(file.split for file in files):
                reject_independent_shards([(f.table, f.columns) for f in files if f.split == split])
        is_separate = self.shard_identities == "separate"
        entries = (
            file.iter_entries(needs_partition, f"{index}/" if is_separate else "")
            for index, file in enumerate(files)
        )
        corpus = assemble(chain.from_iterable(entries), root)
        if needs_partition:
            corpus = self._partition_by_identity(
                corpus.splits["train"], [file.image_directory for file in files]
            )
        elif files[-1].split and "test" not in corpus.splits:
            advice = (
                "The files' names gave the splits. To test on a validation file, name it as the "
                "root and use --set data.test_share=1. `data.split_column: none` divides all anew."
            )
            corpus = replace(corpus, split_advice=advice)
        return replace(corpus, warnings=self._collect_warnings(files, root) + corpus.warnings)

    def _collect_warnings(self, files: list[_AnnotationFile], root: Path) -> list[str]:
        """Return warnings about ignored files, columns and rows, and about inferred directories."""
        notes = []
        if root.is_dir() and (ignored := list_ignored_files(*(file.table.path for file in files))):
            notes.append(f"Files passed over: {', '.join(ignored)}.")
        for file in files:
            table = file.table
            if ignored := list_ignored_columns(table, file.columns):
                notes.append(f"Columns passed over: {', '.join(ignored)}.")
            notes += [
                f"The split {name} of {table.path.name} is left out: {format_count(count, 'row')}."
                for name, count in file.other_splits.items()
            ]
            if _MISSING_FLICKR8K_IMAGE in table.columns[file.columns.image]:
                notes.append(f"{_MISSING_FLICKR8K_IMAGE} is left out: Flickr8k has no such image.")
            if self.images is None and file.image_directory not in (
                table.path.parent,
                table.unpacked_directory,
            ):
                notes.append(f"Image paths start from {file.image_directory}.")
        return list(dict.fromkeys(notes))

    def _open_file(self, path: Path, root: Path) -> _AnnotationFile:
        image_columns = (
            [normalize_column_name(self.image_column)] if self.image_column else IMAGE_COLUMN_NAMES
        )
        caption_columns = (
            [normalize_column_name(self.caption_column)]
            if self.caption_column
            else CAPTION_COLUMN_NAMES
        )
        table = read_annotation_table(path, image_columns, caption_columns)
        image_column = resolve_required_column(
            table, "image", self.image_column, IMAGE_COLUMN_NAMES
        )
        _add_split_from_directories(table, image_column)
        columns = ColumnMapping(
            image_column,
            resolve_required_column(table, "caption", self.caption_column, CAPTION_COLUMN_NAMES),
            resolve_optional_column(table, "identity", self.identity_column),
            resolve_optional_column(table, "split", self.split_column),
        )
        if self.identity_column is None and columns.identity is None:
            reject_undeclared_identity(table, columns, self.person_search)
        return _AnnotationFile(
            table,
            columns,
            table.unpacked_directory or self._find_image_directory(table, image_column, root),
        )

    def _find_image_directory(self, table: AnnotationTable, image_column: str, root: Path) -> Path:
        if self.images is not None:
            return (root if root.is_dir() else root.parent) / self.images
        candidates = find_image_directories(table.path, table.columns[image_column])
        if len(candidates) > 1:
            raise InvalidInputError(
                f"{table.path}: its images are in several directories. Name one with data.images:"
                f"{format_list([str(directory) for directory in candidates])}"
            )
        return candidates[0] if candidates else table.path.parent

    def _needs_partition(self, files: list[_AnnotationFile]) -> bool:
        """Return whether splits must be generated for `files`.

        A split that the file names imply is used, unless it is the only one and either it is
        `train` or `data.test_share` or `data.val_share` is set.
        """
        if any(file.columns.split for file in files):
            return False
        if self.split_column is not None:
            return True
        implied_splits = {file.split for file in files}
        has_split_fractions = bool({"test_share", "val_share"} & self.changed_names())
        return len(implied_splits) == 1 and (
            has_split_fractions or implied_splits <= {None, "train"}
        )

    def _partition_by_identity(self, all_pairs: Split, directories: list[Path]) -> Corpus:
        """Partition `all_pairs` into splits by a hash of each identity's name.

        An identity's split therefore does not depend on the other rows.
        """
        assert isinstance(all_pairs.images, ImageFiles)
        prefix_pattern = re.compile(
            "|".join(re.escape(f"{directory}/") for directory in directories)
        )
        names = all_pairs.identity_names or [
            prefix_pattern.sub("", path, 1) for path in all_pairs.images.iter_names()
        ]
        hash_values = np.array([int(compute_digest(name), 16) >> 11 for name in names]) / 2**53
        is_test = hash_values < self.test_share
        is_train = hash_values >= self.test_share + self.val_share
        split_masks = {"train": is_train, "val": ~is_test & ~is_train, "test": is_test}
        splits = {
            name: all_pairs.select_images(mask[all_pairs.identities])
            for name, mask in split_masks.items()
            if mask.any()
        }
        if is_test.all() and self.test_share == 1:
            return Corpus(splits)
        sizes = ", ".join(f"{mask.sum():,} {name}" for name, mask in split_masks.items())
        fraction_text = "a tenth" if self.test_share == 0.1 else f"{self.test_share:.0%}"
        note = (
            f"The table has no splits, so about {fraction_text} of it was cut off for testing. Its "
            f"{format_count(len(all_pairs.captions), 'caption')} were divided by identity: {sizes}. "
            "To test on all of it, use --set data.test_share=1."
        )
        return Corpus(splits, [note], split_advice=note)


def _add_split_from_directories(table: AnnotationTable, image_column: str) -> None:
    """Add a split column to a Hugging Face `metadata` file that covers `train/` and `test/`."""
    if table.path.stem.lower() == "metadata" and "split" not in table.columns:
        paths = (re.split(r"[/\\]", str(path))[:-1] for path in table.columns[image_column])
        splits = [
            next(filter(None, map(normalize_split_name, directories)), None)
            for directories in paths
        ]
        if all(splits):
            table.columns["split"] = splits
