"""A model's code: the version that enters ids, and the copy that is sent to the workers."""

import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from harness.store.record import ABSENT
from harness.utils.hashing import compute_digest

from .definitions import Definition
from .dependency_graph import DependencyGraph
from .inputs import SideFile
from .released import get_module_release
from .sources import ModuleSource
from .tracing import get_import_files
from .watching import watch_modules

_HARNESS_PACKAGE = __name__.partition(".")[0]


@dataclass(frozen=True)
class ClassCode:
    module: str
    name: str
    version: str
    sources: dict[str, ModuleSource] = field(default_factory=dict)
    side_files: dict[str, SideFile] = field(default_factory=dict)
    """The non-module files that the code reads, by path relative to `root`."""
    hashed_parts: tuple[object, ...] = ()
    """The user's definitions, edited built-in definitions, and revisions of built-in modules."""

    @property
    def root(self) -> Path:
        return self.sources[self.module].root

    @property
    def user_sources(self) -> list[ModuleSource]:
        """The modules that are not part of a released package of models."""
        return [s for s in self.sources.values() if not get_module_release(s.name).definitions]

    @property
    def is_as_released(self) -> bool:
        """Whether the built-in code that the class uses is unedited and unrevised."""
        return not any(self.hashed_parts[1:])

    def compute_version(self, file_digests: dict[str, str]) -> str:
        return compute_digest(self.name, *self.hashed_parts, sorted(file_digests.items()))

    def add_side_files(self, files: dict[str, SideFile]) -> ClassCode:
        """Return a copy that also carries `files` to the workers. The version is unchanged."""
        return replace(self, side_files=files | self.side_files)

    def get_file_tree(self) -> dict[str, bytes | Path]:
        """Return all files in an importable layout. A large file is given by its path, not its content."""
        files: dict[str, bytes | Path] = {**self.get_source_files()}
        for path, file in self.side_files.items():
            if file.digest != ABSENT:
                files[path] = self.root / path if file.content is None else file.content
        return {
            os.path.normpath(self.tree_root / relative_path): content
            for relative_path, content in files.items()
        }

    def get_source_files(self) -> dict[str, bytes]:
        """Return the text of each module, by path relative to the import root."""
        return {
            source.relative_path.as_posix(): source.text.encode()
            for source in self.sources.values()
        }

    @property
    def tree_root(self) -> Path:
        """The import root within `get_file_tree()`. Side files may be above it."""
        depth = max((Path(path).parts.count("..") for path in self.side_files), default=0)
        return Path(*["code"] * depth)

    @property
    def main_path(self) -> str:
        """The file that defines the class, relative to the import root."""
        return self.sources[self.module].relative_path.as_posix()


def _sort_definitions(
    graph: DependencyGraph, module: str
) -> list[tuple[str, Definition, ModuleSource]]:
    """Return the reachable definitions as (module label, definition, source), in hashing order.

    Within a file the order of statements is significant, except for that of imports.
    """

    def get_sort_key(entry: tuple[str, Definition, ModuleSource]) -> tuple[str, int, str]:
        label, definition, _ = entry
        return label, 0 if definition.is_import else definition.node.lineno, definition.digest

    labelled = (
        ("" if source.name == module else source.name, definition, source)
        for definition, source in graph.reachable.items()
    )
    return sorted(labelled, key=get_sort_key)


@cache
def get_class_code(cls: type) -> ClassCode:
    """Return the source files and the version of `cls`.

    The version hashes the definitions reachable from the class and the files read on import. It
    excludes comments, formatting, the name of the class's file, libraries and the harness.
    """
    module = cls.__module__
    name = cls.__qualname__
    if module.partition(".")[0] == _HARNESS_PACKAGE:
        return ClassCode(module, name, "")
    graph = DependencyGraph(module, name)
    user_definitions = []
    edited_definitions = []
    revisions = {}
    for label, definition, source in _sort_definitions(graph, module):
        release = get_module_release(source.name)
        entry = (label, definition.digest)
        if not release.definitions:
            user_definitions.append(entry)
        elif definition.digest not in release.definitions.get(source.name, ()):
            edited_definitions.append(entry)
        elif source.name in release.revisions:
            revisions[source.name] = release.revisions[source.name]

    root = graph.sources[module].root
    modules = {source.path for source in graph.sources.values()}
    watch_modules(cls, root, modules)
    imported_files = set().union(*map(get_import_files, modules)) - modules
    paths = [
        os.path.relpath(path, root) for path in imported_files if path.is_relative_to(root.parent)
    ]
    files = {path: SideFile.read(path, root) for path in paths}

    code = ClassCode(
        module, name, "", graph.sources, files, (user_definitions, edited_definitions, revisions)
    )
    version = code.compute_version({path: file.digest for path, file in files.items()})
    if not (user_definitions or edited_definitions or revisions or files):
        version = get_module_release(module).first_versions.get(f"{module}:{name}", version)
    return replace(code, version=version)
