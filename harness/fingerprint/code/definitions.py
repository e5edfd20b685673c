"""Parsing of a Python file into top-level definitions, each with a hash of its normalized AST.

Comments, docstrings and formatting do not affect a hash.
"""

import ast
import copy
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

from harness.errors import InvalidInputError
from harness.utils.hashing import compute_digest

_DETACHED_MEMBERS = ("explain", "recipe", "name")
"""Class members that are hashed only if other code uses them. A recipe's values count as settings."""


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def normalize_ast(node: object) -> object:
    """Return `node` as JSON values, without docstrings and the empty fields that new Pythons add."""
    if isinstance(node, ast.AST):
        fields = [(name, normalize_ast(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, {name: value for name, value in fields if value}]
    if isinstance(node, list):
        return [normalize_ast(item) for item in node if not is_docstring(item)]
    return None if node is None else repr(node)


@dataclass(frozen=True)
class Import:
    """The target that an import statement binds a name to."""

    module: str
    member: str | None = None
    loaded_module: str | None = None
    """The module that is loaded: `import a.b` binds `a` and loads `a.b`."""


@dataclass(eq=False)
class Definition:
    """A top-level statement, or a class member that is hashed separately from its class."""

    node: ast.stmt
    owner: str = ""
    detached_members: dict[str, Definition] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.owner, normalize_ast(self.node))

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.node))

    @cached_property
    def references(self) -> set[tuple[str, ...]]:
        """Each name that the statement reads, with its attributes, such as `torch.nn.Linear`."""
        inner_node_ids = {id(node.value) for node in self.nodes if isinstance(node, ast.Attribute)}
        chains = (get_dotted_name(node) for node in self.nodes if id(node) not in inner_node_ids)
        return {dotted_name for dotted_name in chains if dotted_name}

    @cached_property
    def attributes(self) -> set[str]:
        return {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}


def get_dotted_name(node: ast.AST) -> tuple[str, ...] | None:
    """Return the parts of the expression `a.b.c`, or None if `node` is not a dotted name."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (base := get_dotted_name(node.value)):
        return (*base, node.attr)
    return None


def iter_imports(nodes: list[ast.AST], package: str) -> Iterator[tuple[str, Import]]:
    """Yield each import in `nodes` with the name that it binds, which is `*` for a star import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top_level = alias.name.partition(".")[0]
                bound_module = alias.name if alias.asname else top_level
                yield alias.asname or top_level, Import(bound_module, loaded_module=alias.name)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield alias.asname or alias.name, Import(base, alias.name)


def _get_bound_names(node: ast.stmt) -> list[str] | None:
    """Return the names that `node` binds, or None if it does more than bind names."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        (alias,) = node.names
        return None if alias.name == "*" else [alias.asname or alias.name.partition(".")[0]]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if all(isinstance(target, ast.Name) for target in targets):
            return [target.id for target in targets if isinstance(target, ast.Name)]
    return None


def _is_never_run(node: ast.stmt) -> bool:
    test = ast.unparse(node.test) if isinstance(node, ast.If) and not node.orelse else ""
    return test in ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def _iter_statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """Yield the statements that run on import, splitting an import of several names into one each."""
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single_import = copy.copy(node)
                single_import.names = [alias]
                yield single_import
        elif not is_docstring(node) and not _is_never_run(node):
            yield node


def _create_definition(node: ast.stmt) -> Definition:
    if not isinstance(node, ast.ClassDef):
        return Definition(node)
    detached_members = {}
    remainder = copy.copy(node)
    remainder.body = []
    for member in node.body:
        names = _get_bound_names(member) or []
        if len(names) == 1 and names[0] in _DETACHED_MEMBERS:
            detached_members[names[0]] = Definition(member, node.name)
        else:
            remainder.body.append(member)
    return Definition(remainder, detached_members=detached_members)


class ModuleOutline:
    """The top-level definitions of one module."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.definitions = [_create_definition(node) for node in _iter_statements(tree)]
        self.by_name: dict[str, list[Definition]] = {}
        self.side_effects: list[Definition] = []
        """The statements that have an effect on import, whether or not any name is used."""
        for definition in self.definitions:
            names = _get_bound_names(definition.node)
            for name in names or []:
                self.by_name.setdefault(name, []).append(definition)
            is_assignment = isinstance(definition.node, ast.Assign | ast.AnnAssign)
            has_call = is_assignment and any(
                isinstance(node, ast.Call) for node in definition.nodes
            )
            if names is None or has_call:
                self.side_effects.append(definition)

    @cached_property
    def digest(self) -> str:
        """The hash of the whole file."""
        return compute_digest(normalize_ast(self.tree))

    @property
    def digests(self) -> set[str]:
        members = (
            member for owner in self.definitions for member in owner.detached_members.values()
        )
        return {definition.digest for definition in (*self.definitions, *members)}


@cache
def parse_outline(text: str, path: str) -> ModuleOutline:
    try:
        return ModuleOutline(ast.parse(text))
    except SyntaxError as error:
        raise InvalidInputError(f"{path}, line {error.lineno}: {error.msg}") from error
