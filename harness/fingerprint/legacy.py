"""How records of store format 1 identified their code, inputs and searches.

They have no `inputs`. Side files were hashed into the code version, and files that a run loaded
were listed under sources/. The oldest records have a hash of whole source files as their version.
"""

import ast
import re
import sys
import sysconfig
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path

from harness.model.spec import Needs
from harness.store.legacy import get_loaded_files, is_legacy
from harness.store.record import Inputs, Record
from harness.store.source_archive import SourceArchive
from harness.utils.hashing import compute_digest

from .code.definitions import is_docstring, iter_imports
from .code.inputs import InputSnapshot
from .code.released import FileSummary, get_module_release
from .code.sources import (
    ModuleSource,
    find_module_file,
    find_top_level_file,
    get_model_packages,
    locate_module,
)
from .code.version import ClassCode

UNKNOWN_DIGEST = "unknown"
"""The digest of a side file that was hashed only into the code version."""
_DROPPED_ENCODER_TENSORS = re.compile(
    r"unused starting weights: (.*, )?(image|text|visual|transformer|vision_model|text_model)\b"
)
_LAYER_MODIFICATIONS = re.compile(r"register_\w*hook|parametriz|c_fc|c_proj|peft")


class LegacyVersions:
    """The versions that earlier releases would give `code` with the files of `snapshot`."""

    def __init__(self, code: ClassCode, snapshot: InputSnapshot, archive: SourceArchive) -> None:
        self.code = code
        self.snapshot = snapshot
        self.archive = archive

    def get_inputs(self, stored: Record) -> Inputs:
        """Return all files that the code of `stored` is known to have used."""
        paths = self._get_side_paths(stored.code)
        archived = self.archive.read_files(stored.code, {}) if paths else {}
        side_files = {}
        for path in paths:
            current = self.snapshot.get_file(path)
            is_same = current.content is not None and current.content == archived[path]
            side_files[path] = current.digest if is_same else UNKNOWN_DIGEST
        loaded = get_loaded_files(self.archive.directory, stored.code)
        return {f"file:{path}": value for path, value in (side_files | loaded).items()}

    def resolve_version(self, stored: Record, version: str) -> Inputs | None:
        """Return the inputs to verify if `version` is the current code's, and otherwise None."""
        if self.is_affected_by_known_bug(stored):
            return None
        if not self.code.user_sources:
            return {} if version == self.code.version else None
        paths = self._current_versions.get(version)
        if paths is None and not stored.queries and version == stored.code:
            paths = self._match_whole_files(stored)
        if paths is None:
            return None
        loaded = {
            f"file:{path}": value
            for path, value in get_loaded_files(self.archive.directory, stored.code).items()
        }
        return loaded | self.snapshot.get_digests(f"file:{path}" for path in paths)

    def is_affected_by_known_bug(self, stored: Record) -> bool:
        """Return whether a bug in those releases may have affected `stored`.

        They dropped unknown encoder tensors, and bypassed hooks and wrappers on built-in layers.
        """
        user_sources = self.code.user_sources
        has_built_in_layers = len(user_sources) < len(self.code.sources)
        return is_legacy(stored) and (
            any(map(_DROPPED_ENCODER_TENSORS.match, stored.loading_notes))
            or (
                has_built_in_layers
                and any(_LAYER_MODIFICATIONS.search(s.text) for s in user_sources)
            )
        )

    def _get_side_paths(self, version: str) -> list[str]:
        modules = {source.relative_path.as_posix() for source in self.code.sources.values()}
        paths = self.archive.get_paths(version)
        return [path for path in paths if path not in modules and not _is_built_in(path)]

    def _get_file_digests(self, paths: list[str]) -> dict[str, str]:
        return {path: self.snapshot.get_file(path).digest for path in paths}

    @cached_property
    def _current_versions(self) -> dict[str, list[str]]:
        """The legacy versions that match the current code, each with the side files that it hashes."""
        versions = {}
        side_paths = {
            name: self._get_side_paths(name) for name in self.archive.directory.list_names()
        }
        for version, paths in (side_paths | {self.code.version: [*self.code.side_files]}).items():
            if self.code.compute_version(self._get_file_digests(paths)) != version:
                continue
            while loaded := get_loaded_files(self.archive.directory, version):
                paths = [*paths, *loaded]
                changed = dict(self._get_file_digests([*loaded]).items() - loaded.items())
                if not changed:
                    break
                version = compute_digest(version, changed)
            versions[version] = paths
        return versions

    @cached_property
    def _whole_file_versions(self) -> dict[str, set[Path]]:
        modes = (False, True) if self.code.is_as_released else (False,)
        return dict(_compute_whole_file_version(self.code.module, mode) for mode in modes)

    def _match_whole_files(self, stored: Record) -> list[str] | None:
        """Return the side files to verify if the whole-file version of `stored` matches, or else None.

        That version covered only some modules, so all other files must be older than the result.
        """
        covered = self._whole_file_versions.get(stored.code)
        if covered is None:
            return None
        root = self.code.root
        sources = [source for source in self.code.user_sources if source.text]
        nearby = (path for path in (*root.glob("*"), *root.glob("*/*")) if path.is_file())
        mentioned = [path for path in nearby if any(path.name in source.text for source in sources)]
        uncovered = {*mentioned, *(source.path for source in sources)} - covered
        finished = datetime.fromisoformat(stored.finished).timestamp() if stored.finished else 0.0
        if any(path.stat().st_mtime > finished for path in uncovered):
            return None
        return [path.relative_to(root).as_posix() for path in mentioned if path.suffix != ".py"]


def has_other_token_ids(stored: Record, needs: Needs) -> bool:
    """Return whether 0.2.0 trained `stored` with renumbered tokens, where `needs` now keeps the ids."""
    is_oldest = is_legacy(stored) and not (stored.queries or stored.accepted)
    return is_oldest and needs.compact_vocabulary is None and not needs.renumbers_tokens


def compute_search_key(first_record: Record, definition: Sequence[object]) -> str:
    """Return the one key by which 0.2.0 named the settings and the space of a search."""
    return compute_digest(first_record.settings, *definition)


def _is_built_in(path: str) -> bool:
    return bool(get_module_release(path.partition("/")[0]).definitions)


def _summarize_file(source: ModuleSource) -> FileSummary:
    tree = source.outline.tree
    names = [source.name.rpartition(".")[0]]
    for _, target in iter_imports(list(ast.walk(tree)), source.package):
        names.append(target.loaded_module or target.module)
        if target.member:
            names.append(f"{target.module}.{target.member}")
    is_empty = all(map(is_docstring, tree.body))
    return FileSummary(digest=None if is_empty else source.outline.digest, imports=names)


def _compute_whole_file_version(module: str, as_released: bool) -> tuple[str, set[Path]]:
    """Return the whole-file version of `module`, and the files that it covers.

    With `as_released`, built-in modules are hashed as they were in 0.2.0.
    """
    files: dict[str, FileSummary] = {}
    paths = set()
    pending = [module]
    while pending:
        name = pending.pop()
        if not name or name in files:
            continue
        first_files = get_module_release(name).first_files
        if as_released and first_files:
            summary = first_files.get(name)
        else:
            path = _locate_module(name, module.partition(".")[0])
            summary = _summarize_file(ModuleSource.read(name, path)) if path else None
            paths |= {path} if path else set()
        if summary:
            files[name] = summary
            pending += summary.imports
    return compute_digest(sorted(file.digest for file in files.values() if file.digest)), paths


def _locate_module(name: str, model_package: str) -> Path | None:
    """Search the model's own package, packages of models, and the model's directory."""
    top_level = name.partition(".")[0]
    model_file = find_top_level_file(model_package)
    if top_level == model_package or top_level in get_model_packages():
        return locate_module(name, model_package)
    if model_file is None or top_level == "harness" or top_level in sys.stdlib_module_names:
        return None
    directory = model_file.parents[1] if model_file.name == "__init__.py" else model_file.parent
    if str(directory) not in sys.path or str(directory) in sysconfig.get_paths().values():
        return None
    return find_module_file(directory.joinpath(*name.split(".")))
