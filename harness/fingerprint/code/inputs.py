"""The current state of the files that a model's code uses, to verify stored results against."""

import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harness.store.record import ABSENT, Inputs
from harness.utils.hashing import compute_content_digest, compute_digest, compute_file_digest

from .sources import ModuleSource

MAX_INLINE_BYTES = 1 << 20
"""A larger file is neither sent to the workers nor archived in the store."""


def compute_input_digest(kind: str, path: str, root: Path) -> str:
    """Hash one input of `kind` (see `Inputs`). A relative `path` starts at `root`."""
    if kind == "glob":
        matches = glob.glob(path, root_dir=root, recursive=True)  # noqa: PTH207
        return compute_digest(sorted(match for match in matches if "__pycache__" not in match))
    file = Path(os.path.normpath(root / path))
    if kind == "exists":
        return "present" if file.exists() else ABSENT
    if not file.is_file():
        return ABSENT
    if file.suffix == ".py":  # without comments and formatting
        return ModuleSource.read("", file).outline.digest
    return (
        compute_file_digest(file)
        if file.stat().st_size <= MAX_INLINE_BYTES
        else compute_content_digest(file)
    )


@dataclass(frozen=True)
class SideFile:
    """A file that a model's code reads. `content` is None if it is absent or too large."""

    digest: str
    content: bytes | None

    @classmethod
    def read(cls, path: str, root: Path) -> SideFile:
        file = Path(os.path.normpath(root / path))
        is_small = file.is_file() and file.stat().st_size <= MAX_INLINE_BYTES
        return cls(
            compute_input_digest("file", path, root), file.read_bytes() if is_small else None
        )


class InputSnapshot:
    """Reads each input under `root` once, so that a sweep is planned against one state of them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: dict[str, SideFile] = {}
        self._digests: dict[str, str] = {}

    def get_file(self, path: str) -> SideFile:
        if path not in self.files:
            self.files[path] = SideFile.read(path, self.root)
        return self.files[path]

    def get_digests(self, keys: Iterable[str]) -> Inputs:
        keys = list(keys)
        for key in set(keys) - self._digests.keys():
            kind, _, path = key.partition(":")
            self._digests[key] = (
                self.get_file(path).digest
                if kind == "file"
                else compute_input_digest(kind, path, self.root)
            )
        return {key: self._digests[key] for key in keys}

    def get_changed_keys(self, inputs: Inputs) -> list[str]:
        return sorted(
            key
            for key, current_digest in self.get_digests(inputs).items()
            if current_digest != inputs[key]
        )
