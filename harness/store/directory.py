"""A local or S3 directory whose files are replaced atomically."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.errors import InvalidInputError
from harness.utils.hashing import compute_content_digest, compute_file_digest


@cache
def _get_filesystem(is_local: bool) -> Any:
    import fsspec

    if is_local:
        return fsspec.filesystem("file")
    # By default, a client without credentials requests them from the instance metadata service.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return fsspec.filesystem("s3", use_listings_cache=False)


@dataclass(frozen=True)
class Directory:
    uri: str
    fence: Callable[[], None] | None = field(default=None, compare=False)
    """Called before each write or removal in this directory or below. It raises to prevent it."""

    @classmethod
    def from_location(cls, location: str | Path) -> Directory:
        """Create a `Directory` from a local path, a file:// URI or an s3:// URI."""
        text = str(location).removeprefix("file://")
        if text.startswith("s3://"):
            return cls(text.rstrip("/"))
        if "://" in text:
            raise InvalidInputError(f"The store {text} must be a local directory or an s3:// URI.")
        return cls(str(Path(text).expanduser().absolute()))

    @property
    def is_local(self) -> bool:
        return not self.uri.startswith("s3://")

    @property
    def fs(self) -> Any:
        return _get_filesystem(self.is_local)

    def __truediv__(self, name: str) -> Directory:
        return replace(self, uri=self.get_path(name))

    def get_path(self, name: str) -> str:
        return f"{self.uri}/{name}"

    def list_names(self) -> list[str]:
        """Return the sorted names of the direct children, or [] if the directory does not exist."""
        try:
            paths = self.fs.ls(self.uri, detail=False)
        except FileNotFoundError, NotADirectoryError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def list_files(self) -> list[str]:
        """Return the relative paths of all files at any depth, excluding temporary files."""
        prefix = self.uri.removeprefix("s3://")
        names = (path.removeprefix(f"{prefix}/") for path in self.fs.find(self.uri))
        return sorted(name for name in names if ".draft/" not in name)

    def get_size(self, name: str) -> int | None:
        """Return the size of the file `name` in bytes, or None if it does not exist."""
        try:
            return self.fs.size(self.get_path(name))
        except FileNotFoundError:
            return None

    def read(self, name: str) -> bytes | None:
        return self.read_all([name])[0]

    def read_all(self, names: list[str]) -> list[bytes | None]:
        """Return the content of each of `names`, or None if it is missing. S3 requests are concurrent."""
        paths = [self.get_path(name) for name in names]
        if self.is_local:
            contents = [_read_local(path) for path in paths]
        else:
            no_offsets = [None] * len(paths)
            contents = self.fs.cat_ranges(paths, no_offsets, no_offsets, on_error="return")
        for item in contents:
            if isinstance(item, Exception) and not isinstance(item, FileNotFoundError):
                raise item
        return [item if isinstance(item, bytes) else None for item in contents]

    def write(self, name: str, content: bytes | str) -> None:
        with self.open_for_writing(name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def remove(self, name: str) -> None:
        if self.fence:
            self.fence()
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.get_path(name))

    def remove_all(self) -> None:
        if self.is_local:
            shutil.rmtree(self.uri, ignore_errors=True)
            return
        for name in self.list_files():
            self.remove(name)

    def copy_from(self, source: Directory, name: str) -> None:
        with (
            source.open_for_reading(name) as source_path,
            self.open_for_writing(name) as target_path,
        ):
            shutil.copyfile(source_path, target_path)

    def hash_file(self, path: Path) -> str:
        """Hash a `path` from `open_for_reading`. The hash is cached only for a local file."""
        return compute_content_digest(path) if self.is_local else compute_file_digest(path)

    def remove_temporary_files(self) -> None:
        """Delete the temporary files of a killed writer. The caller must hold this directory's lock."""
        for name in self.list_names():
            if name.startswith(".") and name.endswith(".draft"):
                self.fs.rm(self.get_path(name), recursive=True)

    @contextmanager
    def open_for_writing(self, name: str) -> Iterator[Path]:
        """Yield a local path to write to. The file appears as `name` once the block succeeds."""
        subdirectory, _, name = name.rpartition("/")
        if subdirectory:
            with (self / subdirectory).open_for_writing(name) as path:
                yield path
            return
        if self.is_local:
            Path(self.uri).mkdir(parents=True, exist_ok=True)
        parent = self.uri if self.is_local else None
        with tempfile.TemporaryDirectory(".draft", ".", parent) as temporary_directory:
            temporary_file = Path(temporary_directory, name)
            yield temporary_file
            if self.fence:
                self.fence()
            if self.is_local:
                with temporary_file.open("rb") as file:
                    os.fsync(file.fileno())
                # Inherit the directory's permissions, whatever mode the writing library chose.
                temporary_file.chmod(Path(self.uri).stat().st_mode & 0o666)
                temporary_file.replace(self.get_path(name))
            else:
                self.fs.put_file(str(temporary_file), self.get_path(name))

    @contextmanager
    def open_for_reading(self, name: str) -> Iterator[Path]:
        """Yield a local path with the content of the file `name`."""
        if self.is_local:
            yield Path(self.get_path(name))
            return
        with tempfile.TemporaryDirectory() as temporary_directory:
            local_path = Path(temporary_directory, Path(name).name)
            # s3fs retries a truncated response only on its sequential path.
            self.fs.get_file(self.get_path(name), str(local_path), max_concurrency=1)
            yield local_path


def _read_local(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError, NotADirectoryError:
        return None
