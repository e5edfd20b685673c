"""The Parquet reader. Embedded images, as Hugging Face stores them, are unpacked into the cache."""

import hashlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl

from harness.data.lookups import track_lookup
from harness.errors import InvalidInputError, format_error
from harness.utils.cache import get_or_build_entry, require_disk_space
from harness.utils.console import print_message
from harness.utils.hashing import compute_content_digest, compute_digest

from .annotation_table import AnnotationTable, normalize_column_name

_MANIFEST_FILE = "names.json"


def read_parquet(path: Path, image_columns: Collection[str]) -> AnnotationTable:
    try:
        return _read_table(path, image_columns)
    except pl.exceptions.PolarsError as error:
        raise InvalidInputError(
            f"{path} is not a valid Parquet file ({format_error(error)}). Download or save it again."
        ) from error


def _scan_file(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


def _read_table(path: Path, image_columns: Collection[str]) -> AnnotationTable:
    scan = _scan_file(path)
    schema = scan.collect_schema()
    row_count = scan.select(pl.len()).collect().item()
    if not row_count:
        raise InvalidInputError(f"{path} has no rows. Name a file of images and their captions.")
    binary_columns = [name for name, dtype in schema.items() if _is_binary(dtype)]
    frame = scan.drop(binary_columns).collect()
    columns: dict[str, Sequence[Any]] = {
        normalize_column_name(name): [None] * row_count
        if name in binary_columns
        else frame[name].to_list()
        for name in schema
    }
    unpacked_directory = None
    if name := next(
        (name for name in binary_columns if normalize_column_name(name) in image_columns), None
    ):
        directory = _unpack_images(path, name)
        manifest = json.loads((directory / _MANIFEST_FILE).read_text())
        columns[normalize_column_name(name)] = manifest["names"]
        unpacked_directory = directory if manifest["inside"] else None
    return AnnotationTable(path, columns, lambda row: f"{path}, row {row + 1}", unpacked_directory)


def _is_binary(dtype: pl.DataType) -> bool:
    return dtype == pl.Binary or (isinstance(dtype, pl.Struct) and "bytes" in dtype.to_schema())


@track_lookup
def _unpack_images(path: Path, column: str) -> Path:
    """Write the images of `column` to the cache, and return their directory.

    Each file is named by a hash of its content, so rows that repeat an image share a file.
    """

    def build(directory: Path) -> None:
        print_message(f"Unpacking the images of {path}")
        require_disk_space(directory, path.stat().st_size, f"the images of {path.name}")
        names = []
        has_embedded_images = False
        for batch in _scan_file(path).select(column).collect_batches(chunk_size=256):
            for cell in batch[column]:
                image = cell if isinstance(cell, dict) else {"bytes": cell}
                name = image.get("path")
                if image["bytes"]:
                    has_embedded_images = True
                    key = hashlib.sha256(image["bytes"]).hexdigest()[:16]
                    name = f"{key}-{PurePosixPath(name).name[-60:]}" if name else key
                    (directory / name).write_bytes(image["bytes"])
                names.append(name)
        (directory / _MANIFEST_FILE).write_text(
            json.dumps({"names": names, "inside": has_embedded_images})
        )

    return get_or_build_entry(
        "unpacked", compute_digest(compute_content_digest(path), column), build
    )
