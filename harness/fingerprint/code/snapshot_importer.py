"""Import of a class from the source that was planned, regardless of later edits to its files."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.errors import TrialError
from harness.store.record import ABSENT, Inputs
from harness.utils.cache import get_cache_root, get_or_build_entry
from harness.utils.hashing import compute_digest

from .inputs import compute_input_digest
from .sources import ModuleSource
from .tracing import get_traced_inputs, trace_file
from .version import ClassCode


def load_class(code: ClassCode) -> Any:
    """Import and return the class of `code` from its source snapshot, and trace its file accesses."""
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    user_sources = _resolve_user_sources(code)
    imported_files = {
        source: getattr(sys.modules.get(source.name), "__file__", None) for source in user_sources
    }
    if any(
        file and Path(file).absolute() != source.path for source, file in imported_files.items()
    ):
        for source in code.user_sources:
            sys.modules.pop(source.name, None)
            trace_file(source.path, source.root)
    _IMPORTER.sources |= code.sources | {source.name: source for source in user_sources}
    _IMPORTER.traced_modules |= {source.name for source in user_sources}
    for root in dict.fromkeys(str(source.root) for source in user_sources):
        if root not in sys.path:  # for dynamic imports
            sys.path.append(root)
    return getattr(importlib.import_module(code.module), code.name)


def get_loaded_root(code: ClassCode) -> Path:
    """Return the directory that `load_class` imported `code` from: its own, or a cached copy."""
    return _IMPORTER.sources[code.module].root


def list_relocated_modules() -> list[str]:
    """Return the names of the modules that `load_class` imported from a cached copy."""
    directory = get_cache_root() / "code"
    return [name for name, s in _IMPORTER.sources.items() if s.path.is_relative_to(directory)]


def discard_snapshot(module: str) -> None:
    """Make later imports of `module` and its submodules read their files."""
    for name in list(_IMPORTER.sources):
        if f"{name}.".startswith(f"{module}."):
            del _IMPORTER.sources[name]


def collect_inputs(code: ClassCode, excluded: list[Path]) -> Inputs:
    """Return what `code` has used since `load_class`, apart from paths under `excluded`."""
    files = [_IMPORTER.sources[source.name].path for source in code.user_sources]
    return get_traced_inputs(files, [get_loaded_root(code), code.root], excluded)


def _resolve_user_sources(code: ClassCode) -> list[ModuleSource]:
    """Return the user's modules, relocated to a cached copy if a side file is missing or was edited."""
    changed = {
        path: file
        for path, file in code.side_files.items()
        if compute_input_digest("file", path, code.root) != file.digest
    }
    if not changed:
        return code.user_sources
    for path, file in changed.items():
        if file.content is None and file.digest != ABSENT:
            raise TrialError(
                f"{code.root / path} is missing on this machine, or has changed since the sweep was planned. "
                "It is too large to be sent with the code."
            )

    def build(directory: Path) -> None:
        for relative_path, content in code.get_file_tree().items():
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                (directory / relative_path).symlink_to(content)
            else:
                (directory / relative_path).write_bytes(content)

    file_digests = {path: file.digest for path, file in code.side_files.items()}
    key = compute_digest(
        file_digests, [source.text for source in code.sources.values()], str(code.root)
    )
    root = get_or_build_entry("code", key, build) / code.tree_root
    return [replace(source, path=root / source.relative_path) for source in code.user_sources]


class _SnapshotImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.traced_modules: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.sources:
            return None
        source = self.sources[name]
        search_locations = [str(source.path.parent)] if source.is_package else None
        return importlib.util.spec_from_file_location(
            name, source.path, loader=self, submodule_search_locations=search_locations
        )

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        path = str(source.path)
        if source.name in self.traced_modules:
            trace_file(source.path, source.root)
        # Tracebacks and pdb then show the lines that run, not the file as it is now.
        linecache.cache[path] = (len(source.text), None, source.text.splitlines(True), path)
        exec(compile(source.text, path, "exec"), module.__dict__)


_IMPORTER = _SnapshotImporter()
