"""The arguments that the functions and the commands share, and the objects that they name."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import InvalidInputError
from harness.utils.console import print_message

if TYPE_CHECKING:
    from harness.data.source import DataSource
    from harness.planning.plan import Plan
    from harness.registry import Registry
    from harness.store.store import Store

DEFAULT_STORE = "runs"
DEFAULT_REPORTS = Path("reports")
DEFAULT_DATA_ROOT = Path("data")

type PathLike = str | Path
type SuiteSource = PathLike | Mapping[str, Any]
"""A suite's YAML file, or a mapping with the same keys."""
type Overrides = Mapping[str, Any] | Sequence[str] | None
"""Values by key, or the `KEY=VALUE` arguments of `--set`."""
type Plugins = PathLike | Sequence[PathLike] | None


def format_assignments(overrides: Overrides) -> list[str]:
    """Return `overrides` as `KEY=VALUE` strings."""
    from harness.suite.yaml_document import format_value

    if isinstance(overrides, Mapping):
        return [f"{key}={format_value(value, f'set: {key}')}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides or ())


def open_existing_store(store: PathLike) -> Store:
    from harness.store.store import Store

    result_store = Store(store)
    if not result_store.exists:
        raise InvalidInputError(
            f"There is no store at {result_store.root.uri}. Run a suite first, or name one with --store."
        )
    return result_store


def open_registry(plugins: Plugins) -> Registry:
    """Return the registry with the current code of the files `plugins`."""
    from harness.fingerprint.code.reloading import unload_edited_code
    from harness.registry import Registry

    unload_edited_code()
    return Registry(map(Path, [plugins] if isinstance(plugins, str | Path) else plugins or ()))


def open_plan(
    suite: SuiteSource,
    assignments: list[str] | None,
    store: PathLike,
    data_root: PathLike,
    accept_old: bool,
    may_download: bool = False,
) -> Plan:
    """Plan `suite` with the current code of its models, and print the plan's notices."""
    from harness.analysis import apply_adaptive_seeds
    from harness.fingerprint.code.reloading import unload_edited_code
    from harness.planning.plan import make_plan
    from harness.store.store import Store
    from harness.suite.loader import load_suite

    from .notices import iter_notices

    unload_edited_code()
    loaded = load_suite(suite, assignments or [])
    plan = make_plan(loaded, Store(store), Path(data_root), accept_old, may_download)
    if plan.expansion.suite.tables:
        from harness.reporting.sections.paper_tables import check_tables

        check_tables(plan)
    plan = apply_adaptive_seeds(plan)
    for notice in iter_notices(plan, loaded.path, assignments or []):
        print_message(notice)
    return plan


def _format_relative_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def format_command_line(
    suite: SuiteSource, assignments: list[str] | None, data_root: PathLike
) -> str:
    """Return the command that reproduces a report's numbers: a Python call if `suite` is a mapping."""
    root = None if Path(data_root) == DEFAULT_DATA_ROOT else _format_relative_path(Path(data_root))
    if isinstance(suite, Mapping):
        from harness.suite.yaml_document import read_object

        options = {"set": assignments, "data_root": root}
        keywords = "".join(f", {key}={value!r}" for key, value in options.items() if value)
        return f"harness.run({read_object(suite, 'suite')!r}{keywords})"
    arguments = ["harness", "run", _format_relative_path(Path(suite))]
    for text in assignments or []:
        arguments += ["--set", text]
    return shlex.join([*arguments, "--data-root", root] if root else arguments)


def open_dataset(
    name: str,
    root: PathLike | None,
    data_root: PathLike,
    assignments: list[str] | None,
    plugins: Plugins,
) -> DataSource:
    from harness.data.hub_root import HubRoot, is_hub_root
    from harness.data.source import DataSource, find_default_root
    from harness.suite.config import parse_section
    from harness.suite.loader import parse_data_assignments

    dataset_class = open_registry(plugins).datasets[name]
    dataset = parse_section(
        dataset_class, "data", parse_data_assignments(dataset_class, assignments or [])
    )
    path = Path(root).expanduser() if root else find_default_root(dataset_class, Path(data_root))
    if is_hub_root(path):
        hub_root = HubRoot.parse(path)
        path = hub_root.get_directory(hub_root.fetch({}, may_download=True))
    return DataSource(dataset, path.absolute())


def check_suite_only_options(
    assignments: list[str] | None, data_root: PathLike, accept_old: bool
) -> None:
    """Reject or warn about options that need a suite, when none was given."""
    if assignments:
        raise InvalidInputError("--set changes a suite, so name one.")
    if Path(data_root) != DEFAULT_DATA_ROOT or accept_old:
        print_message(
            "--data-root and --accept-old-code apply to a suite. Without one, the store is shown as it is."
        )
