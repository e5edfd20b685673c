"""Location of a module's file without importing it, and separation of user code from libraries."""

import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from .definitions import ModuleOutline, parse_outline

_HARNESS_PACKAGE = __name__.partition(".")[0]
_ALWAYS_LIBRARIES = (_HARNESS_PACKAGE, "torch", "torchvision", "numpy", "triton", "deepspeed")
"""Packages that count as libraries even if they are installed from a checkout."""


@dataclass(frozen=True)
class ModuleSource:
    name: str
    path: Path
    text: str

    @classmethod
    def read(cls, name: str, path: Path) -> ModuleSource:
        """Read the module `name` from `path`. A package without `__init__.py` has empty text."""
        text = importlib.util.decode_source(path.read_bytes()) if path.is_file() else ""
        return cls(name, path, text)

    @property
    def outline(self) -> ModuleOutline:
        return parse_outline(self.text, str(self.path))

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def package(self) -> str:
        return self.name if self.is_package else self.name.rpartition(".")[0]

    @property
    def relative_path(self) -> Path:
        """The module's path relative to its import root."""
        parts = self.name.split(".")
        return Path(*parts, "__init__.py") if self.is_package else Path(*parts).with_suffix(".py")

    @property
    def root(self) -> Path:
        return self.path.parents[len(self.relative_path.parts) - 1]


@cache
def get_model_packages() -> set[str]:
    return {
        entry_point.module.partition(".")[0] for entry_point in entry_points(group="harness.models")
    }


@cache
def _get_library_directories() -> list[Path]:
    directories = [
        sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")
    ]
    directories += [*site.getsitepackages(), site.getusersitepackages()]
    package_files = filter(None, map(find_top_level_file, _ALWAYS_LIBRARIES))
    directories += [str(package_file.parent) for package_file in package_files]
    return [Path(directory).resolve() for directory in directories]


def is_library(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or any(map(path.resolve().is_relative_to, _get_library_directories()))


def find_module_file(base: Path) -> Path | None:
    """Return the file of the module or package at `base`, a path without a suffix."""
    for path in (base / "__init__.py", base.with_name(f"{base.name}.py")):
        if path.is_file():
            return path
    is_namespace = base.is_dir() and any(base.rglob("*.py"))
    return base / "__init__.py" if is_namespace else None


def find_top_level_file(name: str) -> Path | None:
    """Return the file of the importable top-level module `name`, or None."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(name)
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)), "__init__.py").absolute()
    return Path(spec.origin).absolute() if spec.origin and spec.origin.endswith(".py") else None


def locate_module(
    name: str, model_package: str, search_directories: Iterable[Path] = ()
) -> Path | None:
    """Return the file of the module `name`, or None for a library, the harness or a missing module.

    `model_package` never counts as a library. `search_directories` are those that the code may add
    to `sys.path` at run time.
    """
    top_level, *submodules = name.split(".")
    if (
        not top_level.isidentifier()
        or top_level == _HARNESS_PACKAGE
        or top_level in sys.stdlib_module_names
    ):
        return None
    top_level_file = find_top_level_file(top_level)
    if top_level_file is None:
        top_level_file = next(
            filter(
                None, (find_module_file(directory / top_level) for directory in search_directories)
            ),
            None,
        )
    if top_level_file is None or (
        is_library(top_level_file) and top_level not in {model_package, *get_model_packages()}
    ):
        return None
    if not submodules:
        return top_level_file
    return (
        find_module_file(top_level_file.parent.joinpath(*submodules))
        if top_level_file.name == "__init__.py"
        else None
    )
