"""Lookup of models and datasets by name, from entry points and from a suite's plug-in files."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.data.dataset import Dataset
from harness.errors import InvalidInputError, format_error, suggest_name
from harness.fingerprint.code.reloading import unload_modules
from harness.fingerprint.code.tracing import get_import_files, trace_import
from harness.fingerprint.code.watching import is_watched, watch_modules
from harness.model.spec import ModelSettings


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


@cache
def _get_entry_points(kind: str) -> dict[str, EntryPoint]:
    return {
        _normalize_name(entry_point.name): entry_point
        for entry_point in entry_points(group=f"harness.{kind}s")
    }


class Catalogue[T: (ModelSettings, Dataset)]:
    """The installed and plug-in classes of one `kind`: "model" or "dataset"."""

    def __init__(self, kind: str, base: type[T], candidates: list[Any]) -> None:
        self.kind = kind
        self.plugin_classes: dict[str, type[T]] = {}
        for cls in candidates:
            if issubclass(cls, base) and "name" in vars(cls):
                name = _normalize_name(cls.name)
                if name in self.plugin_classes or name in _get_entry_points(kind):
                    file = sys.modules[cls.__module__].__file__
                    raise InvalidInputError(f"{file}: there is already a {kind} named {name}.")
                self.plugin_classes[name] = cls

    def list_names(self) -> list[str]:
        return sorted({*_get_entry_points(self.kind), *self.plugin_classes})

    def __contains__(self, name: str) -> bool:
        return _normalize_name(name) in self.list_names()

    def __getitem__(self, name: str) -> type[T]:
        if name not in self:
            raise InvalidInputError(
                f"Unknown {self.kind} '{name}'. {suggest_name(name, self.list_names())}"
            )
        return (
            self.plugin_classes.get(_normalize_name(name))
            or _get_entry_points(self.kind)[_normalize_name(name)].load()
        )

    def get_summary(self, name: str) -> str:
        """Return the first line of the docstring of the class `name`."""
        return inspect.cleandoc(self[name].__doc__ or "").partition("\n")[0]


class Registry:
    def __init__(self, plugins: Iterable[Path] = ()) -> None:
        classes = [cls for path in dict.fromkeys(plugins) for cls in _import_plugin_classes(path)]
        self.models = Catalogue("model", ModelSettings, classes)
        self.datasets = Catalogue("dataset", Dataset, classes)


def _import_plugin(name: str, path: Path, root: Path) -> ModuleType:
    """Import the module `name` from `path`, tracing the files that it reads and watching for edits."""
    if not is_watched(path):
        unload_modules([path])  # an import by the caller was not traced, and may be out of date
    if name in sys.modules:
        return sys.modules[name]
    watch_modules(path, root, [path])  # first, since the import may itself run a suite
    try:
        with trace_import(path, root):
            return importlib.import_module(name)
    finally:
        helpers = [file for file in get_import_files(path) if file.suffix == ".py"]
        watch_modules(path, root, [path, *helpers])


def _import_plugin_classes(path: Path) -> list[type]:
    """Import the plug-in `path` from the parent of its top-level package, and return its classes."""
    path = path.resolve()
    if path.suffix != ".py" or not path.is_file():
        raise InvalidInputError(f"The plugin {path} does not exist or is not a Python file.")
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    try:
        module = _import_plugin(name, path, root)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InvalidInputError(f"{path}{''.join(lines[-1:])}: {format_error(error)}") from error
    if Path(module.__file__ or "").resolve() != path:
        raise InvalidInputError(
            f"Rename the plugin {path}: another module is already called {name}."
        )
    classes = (item for item in vars(module).values() if isinstance(item, type))
    return list(dict.fromkeys(cls for cls in classes if cls.__module__ == name))
