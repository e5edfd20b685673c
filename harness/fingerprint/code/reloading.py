"""Unloading of models' code that was edited after its import, for a process that plans repeatedly."""

import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from .released import get_module_release
from .snapshot_importer import discard_snapshot, list_relocated_modules
from .sources import ModuleSource, find_top_level_file
from .watching import pop_edited_code


def unload_edited_code() -> None:
    """Unload the modules that depend on an edited file. Call it before a plan, not during one."""
    for name in list_relocated_modules():
        _remove_module(name)
    for code in pop_edited_code():
        unload_modules(code.digests, code.find_edited_files())


def unload_modules(files: Collection[Path], edited_files: Collection[Path] = ()) -> None:
    """Remove the user's modules among `files` from `sys.modules`.

    A released package of models is removed as a whole, and only if it has one of `edited_files`.
    """
    paths = {str(path): path for path in files}
    for name, module in list(sys.modules.items()):
        # `getattr` would make a library's lazy module import its contents.
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if (path := paths.get(str(file))) is None or name == "__main__":
            continue
        if get_module_release(name).definitions:
            package = name.partition(".")[0]
            package_file = find_top_level_file(package)
            assert package_file
            if any(edited.is_relative_to(package_file.parent) for edited in edited_files):
                _remove_module(package)
        elif path in edited_files or not _is_empty_package(name, path):
            _remove_module(name)


def _is_empty_package(name: str, path: Path) -> bool:
    source = ModuleSource.read(name, path)
    return source.is_package and not source.outline.definitions


def _remove_module(name: str) -> None:
    """Remove the module `name` and its submodules, also from its package's attributes."""
    discard_snapshot(name)
    for loaded_name in list(sys.modules):
        if f"{loaded_name}.".startswith(f"{name}."):
            del sys.modules[loaded_name]
    package, _, attribute = name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).pop(attribute, None)
