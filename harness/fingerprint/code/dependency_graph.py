"""Static analysis of the definitions reachable from a class, in user code and model packages.

If code could reach more than its source shows, as by reflection, the whole module is included.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from .definitions import Definition, Import, get_dotted_name, iter_imports
from .released import get_module_release
from .sources import ModuleSource, locate_module

_REFLECTION_NAMES = {"globals", "eval", "exec", "__subclasses__", "__init_subclass__"}
_IMPORT_FUNCTIONS = {"import_module", "__import__"}


class DependencyGraph:
    """The modules and definitions that are reachable from the class `name` in `module`."""

    def __init__(self, module: str, name: str) -> None:
        self.top_package = module.partition(".")[0]
        self.sources: dict[str, ModuleSource] = {}
        """Every module that is imported, directly or indirectly."""
        self.reachable: dict[Definition, ModuleSource] = {}
        self._attributes: set[str] = set()
        self._search_directories: list[Path] = []
        self._visited_references: set[tuple[str, tuple[str, ...]]] = set()
        self._visit_reference(module, (name,))
        while members := list(self._iter_used_members()):
            for member, source in members:
                self._visit_definition(member, source)

    def _iter_used_members(self) -> Iterator[tuple[Definition, ModuleSource]]:
        for definition, source in self.reachable.items():
            for name, member in definition.detached_members.items():
                if name in self._attributes and member not in self.reachable:
                    yield member, source

    def _load_module(self, name: str) -> ModuleSource | None:
        if name in self.sources:
            return self.sources[name]
        path = locate_module(name, self.top_package, self._search_directories)
        if path is None:
            return None
        source = self.sources[name] = ModuleSource.read(name, path)
        self._load_module(name.rpartition(".")[0])
        self._search_directories += _find_sys_path_directories(source)
        released_digests = get_module_release(name).definitions.get(
            name, ()
        )  # released, so safe to run on import
        for definition in source.outline.definitions:
            if definition.is_import:
                for _, target in iter_imports([definition.node], source.package):
                    self._load_import(target)
        for definition in source.outline.definitions:
            if definition.digest in released_digests:
                continue
            if definition in source.outline.side_effects or self._has_user_decorator(
                definition, source
            ):
                self._visit_definition(definition, source)
        return source

    def _load_import(self, target: Import) -> None:
        source = self._load_module(target.loaded_module or target.module)
        if source and source.is_package and target.member:
            self._load_module(f"{target.module}.{target.member}")

    def _has_user_decorator(self, definition: Definition, source: ModuleSource) -> bool:
        """Return whether `definition` has a non-library decorator, which may add it to a registry."""
        for decorator in getattr(definition.node, "decorator_list", []):
            dotted_name = get_dotted_name(
                decorator.func if isinstance(decorator, ast.Call) else decorator
            )
            for binding in source.outline.by_name.get(dotted_name[0], []) if dotted_name else []:
                imported = [target for _, target in iter_imports([binding.node], source.package)]
                if not imported or imported[0].module in self.sources:
                    return True
        return False

    def _visit_reference(self, module: str, attributes: tuple[str, ...]) -> None:
        """Visit what `module.a.b` refers to. Empty `attributes` refer to the whole module."""
        if (module, attributes) in self._visited_references or not (
            source := self._load_module(module)
        ):
            return
        self._visited_references.add((module, attributes))
        definitions = source.outline.by_name.get(attributes[0]) if attributes else None
        if attributes and source.is_package and self._load_module(f"{module}.{attributes[0]}"):
            self._visit_reference(f"{module}.{attributes[0]}", attributes[1:])
        elif definitions is None:
            definitions = source.outline.definitions
            attributes = ()
        for definition in definitions or []:
            self._visit_definition(definition, source)
            for _, target in iter_imports([definition.node], source.package):
                self._visit_import(target, attributes[1:])

    def _visit_import(self, target: Import, attributes: tuple[str, ...]) -> None:
        member = () if target.member in (None, "*") else (target.member,)
        self._visit_reference(target.module, (*member, *attributes))

    def _visit_definition(self, definition: Definition, source: ModuleSource) -> None:
        if definition in self.reachable:
            return
        self.reachable[definition] = source
        self._attributes |= definition.attributes
        for name, target in iter_imports(definition.nodes, source.package):
            self._load_import(target)
            attribute_paths = [
                reference[1:] for reference in definition.references if reference[0] == name
            ]
            # An import within `try` or `if`, or of `*`, may be used anywhere in the module.
            if definition in source.outline.side_effects:
                attribute_paths = [()]
            elif definition.is_import:
                continue
            for attributes in attribute_paths or [()]:
                self._visit_import(target, attributes)
        for reference in definition.references:
            if reference[0] in source.outline.by_name:
                self._visit_reference(source.name, reference)
        for name in _iter_dynamic_imports(definition):
            self._visit_reference(name, ())
        if _uses_reflection(definition):
            for name in [source.name, *self._list_user_modules()]:
                self._visit_reference(name, ())

    def _list_user_modules(self) -> list[str]:
        return [name for name in self.sources if name.partition(".")[0] == self.top_package]


def _uses_reflection(definition: Definition) -> bool:
    function_names = {node.name for node in definition.nodes if isinstance(node, ast.FunctionDef)}
    referenced_names = {reference[0] for reference in definition.references}
    has_metaclass = any(getattr(node, "arg", "") == "metaclass" for node in definition.nodes)
    return (
        has_metaclass
        or "__subclasses__" in definition.attributes
        or any(reference[:2] == ("sys", "modules") for reference in definition.references)
        or "__init_subclass__" in function_names
        or not _REFLECTION_NAMES.isdisjoint(referenced_names)
    )


def _iter_dynamic_imports(definition: Definition) -> Iterator[str]:
    for node in definition.nodes:
        if (
            isinstance(node, ast.Call)
            and (get_dotted_name(node.func) or ("",))[-1] in _IMPORT_FUNCTIONS
        ):
            name = node.args[0] if node.args else None
            if isinstance(name, ast.Constant) and isinstance(name.value, str):
                yield name.value


def _find_sys_path_directories(source: ModuleSource) -> list[Path]:
    """Return the directories that a call on `sys.path` in `source` may add."""
    directories = []
    for node in ast.walk(source.outline.tree):
        if isinstance(node, ast.Call) and (get_dotted_name(node.func) or ())[:2] == ("sys", "path"):
            parts = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
            for base in source.path.parents[:2]:
                directories += [base, *(base / part for part in parts if isinstance(part, str))]
    return directories
