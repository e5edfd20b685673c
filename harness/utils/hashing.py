"""Content hashes."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .cache import get_or_build_entry

_BLOCK_SIZE = 1 << 16


def compute_digest(*parts: object) -> str:
    """Hash the JSON-serializable `parts`, independently of the order of dictionary keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def compute_list_digest(*lists: Any) -> str:
    """Return `compute_digest(*lists)` for arrays, converting only a block at a time to Python objects."""
    hasher = hashlib.sha256(b"[")
    for list_index, values in enumerate(lists):
        hasher.update(b", [" if list_index else b"[")
        for start in range(0, len(values), _BLOCK_SIZE):
            text = json.dumps(values[start : start + _BLOCK_SIZE].tolist())[1:-1]
            hasher.update(f"{', ' if start else ''}{text}".encode())
        hasher.update(b"]")
    hasher.update(b"]")
    return hasher.hexdigest()[:16]


def compute_integer_digest(content: bytes) -> int:
    """Return the digest that `compute_file_digest` gives a file with `content`, as an integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def compute_stat_digest(paths: Iterable[Path | str]) -> str:
    """Return a key that changes whenever one of `paths` is written, replaced or removed.

    It includes the ctime, which programs cannot reset as they can the mtime.
    """
    hasher = hashlib.sha256()
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116, since making a Path takes longer than this
            line = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}{path}\0"
        except OSError:
            line = f"absent{path}\0"
        hasher.update(line.encode(errors="surrogateescape"))
    return hasher.hexdigest()[:16]


def compute_content_digest(path: Path) -> str:
    """Hash the large file or directory `path`. The result is cached until a file changes."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]

    def build(directory: Path) -> None:
        file_digests = {
            file.relative_to(path).as_posix(): compute_file_digest(file) for file in files
        }
        (directory / "digest").write_text(
            compute_digest(file_digests) if path.is_dir() else file_digests["."]
        )

    return (get_or_build_entry("digests", compute_stat_digest(files), build) / "digest").read_text()
