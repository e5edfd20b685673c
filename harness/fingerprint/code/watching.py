"""The state of models' files when this process imported them, to detect later edits."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harness.utils.hashing import compute_file_digest

from .inputs import InputSnapshot
from .tracing import get_traced_inputs


@dataclass(frozen=True)
class WatchedCode:
    """Modules that are unloaded together, since each may refer to the objects of the others."""

    root: Path
    digests: dict[Path, str | None]

    def find_edited_files(self) -> set[Path]:
        return {path for path, digest in self.digests.items() if _get_digest(path) != digest}

    def has_changed_inputs(self) -> bool:
        """Return whether a file that the modules have read in this process has changed."""
        inputs = get_traced_inputs([*self.digests], [self.root], [])
        return bool(InputSnapshot(self.root).get_changed_keys(inputs))


_watched: dict[object, WatchedCode] = {}


def _get_digest(path: Path) -> str | None:
    return compute_file_digest(path) if path.is_file() else None


def watch_modules(key: object, root: Path, files: Iterable[Path]) -> None:
    """Record the content of the modules `files` under `root`, replacing the entry for `key`."""
    _watched[key] = WatchedCode(root, {path: _get_digest(path) for path in files})


def is_watched(file: Path) -> bool:
    return any(file in code.digests for code in _watched.values())


def pop_edited_code() -> list[WatchedCode]:
    """Stop watching the code whose files or inputs have changed, and return it."""
    keys = [
        key
        for key, code in _watched.items()
        if code.find_edited_files() or code.has_changed_inputs()
    ]
    return [_watched.pop(key) for key in keys]
