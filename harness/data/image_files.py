"""The locations of a split's compressed images: loose files, or members of tar archives."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from harness.errors import InvalidInputError
from harness.utils.hashing import compute_integer_digest

from .strings import StringArray

MISSING_DIGEST = 0
"""The digest of an image that does not exist."""


class ArchiveMember(NamedTuple):
    """An image inside an uncompressed archive."""

    name: str
    offset: int
    size: int
    digest: int


@dataclass(frozen=True, eq=False)
class ImageFiles(Sequence[Path]):
    """A sequence of image paths. The path of an archive's member is `ARCHIVE/NAME`, and only names it."""

    files: StringArray
    """For each image, the file that holds its bytes."""
    member_names: StringArray | None = None
    extents: np.ndarray | None = None
    """[N, 2]: the offset and size of each member."""
    digests: np.ndarray | None = None
    """The uint64 digest of each image's bytes, if known."""

    @classmethod
    def from_paths(cls, paths: Iterable[Path]) -> ImageFiles:
        return cls(StringArray.from_strings(map(str, paths)))

    def __len__(self) -> int:
        return len(self.files)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> ImageFiles: ...
    def __getitem__(self, index: Any) -> Path | ImageFiles:
        if isinstance(index, slice | np.ndarray):
            return ImageFiles(*(None if x is None else x[index] for x in vars(self).values()))  # type: ignore[arg-type]
        return Path(self.files[index], self.member_names[index] if self.member_names else "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageFiles | list) and list(self) == list(other)

    def iter_names(self) -> Iterator[str]:
        """Yield the paths as strings, which is several times faster than as `Path` objects."""
        if self.member_names is None:
            return iter(self.files)
        return map("{}/{}".format, self.files, self.member_names, strict=True)

    def read_bytes(self, index: int) -> bytes | None:
        """Return the content of image `index`, or None if it does not exist.

        Raise `InvalidInputError` if it cannot be read, or if it differs from its known digest.
        """
        content = None
        try:
            descriptor = os.open(self.files[index], os.O_RDONLY)
            try:
                if self.extents is None:
                    offset, size = 0, os.fstat(descriptor).st_size
                else:
                    offset, size = self.extents[index].tolist()
                content = os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            pass
        except OSError as error:
            raise InvalidInputError(f"{self[index]} cannot be read ({error.strerror}).") from error
        if self.digests is not None and get_digest(content) != int(self.digests[index]):
            raise InvalidInputError(
                f"{self[index]} no longer matches the fingerprint in the sweep's plan: "
                "it is missing or has changed."
            )
        return content

    def with_digests(self, digests: np.ndarray) -> ImageFiles:
        return replace(self, digests=digests)

    def save(self, directory: Path) -> None:
        for name, value in vars(self).items():
            if isinstance(value, StringArray):
                value.save(directory / name)
            elif value is not None:
                np.save(directory / f"{name}.npy", value)

    @classmethod
    def load(cls, directory: Path) -> ImageFiles:
        files = cls(StringArray.load(directory / "files"))
        if (path := directory / "extents.npy").exists():
            files = cls(files.files, StringArray.load(directory / "member_names"), np.load(path))
        path = directory / "digests.npy"
        return files.with_digests(np.load(path)) if path.exists() else files


def get_digest(content: bytes | None) -> int:
    return MISSING_DIGEST if content is None else compute_integer_digest(content)
