"""The `list`, `show` and `schema` commands."""

from importlib.resources import files
from pathlib import Path
from textwrap import fill
from typing import Annotated, Literal, get_args, get_origin

import typer

from harness.errors import InvalidInputError, suggest_name

from . import options as o


def list_everything(plugins: o.Plugins = None) -> None:
    """List the models, datasets and suites."""
    from harness.registry import Registry

    registry = Registry(plugins or [])
    for title, catalogue in (("Models", registry.models), ("Datasets", registry.datasets)):
        print(title)
        for name in catalogue.list_names():
            print(f"  {name:16}{catalogue.get_summary(name)}")
    has_local_suites = Path("suites").is_dir()
    directory = Path("suites") if has_local_suites else Path(str(files("harness_suites")))
    print("Suites" if has_local_suites else "Suites that `harness init .` copies here")
    for path in sorted(directory.rglob("*.yaml"), key=lambda path: (len(path.parts), path)):
        first_line = path.read_text("utf-8-sig", "replace").partition("\n")[0]
        comment = first_line[1:].strip() if first_line.startswith("#") else ""
        print(f"  {Path('suites', path.relative_to(directory))!s:38}{comment}")


def show(
    name: Annotated[str, typer.Argument(help="A model or a dataset.")],
    parameters: Annotated[
        bool, typer.Option("--parameters", help="List a model's parameters, for train.freeze.")
    ] = False,
    assignments: o.Assignments = None,
    plugins: o.Plugins = None,
) -> None:
    """Print a model's or a dataset's settings, with their defaults and meaning."""
    from harness.data.adapters.pedes import CuhkPedes
    from harness.registry import Registry
    from harness.reporting.document import format_setting_value
    from harness.suite.config import format_allowed_range, get_section_classes

    registry = Registry(plugins or [])
    if parameters:
        from .parameters import print_parameters

        print_parameters(registry.models[name], assignments or [])
        return
    if assignments:
        raise InvalidInputError(
            "--set applies only to the parameter list. Add --parameters, or remove --set."
        )
    if name in registry.models:
        model = registry.models[name]
        groups = get_section_classes(model, CuhkPedes)
        recipe = model.defaults(CuhkPedes())
        groups = {
            k: v
            for k, v in groups.items()
            if k in ("model", "test") or (model.trains and k != "data")
        }
        print(f"{model.name}: {registry.models.get_summary(name)}")
    elif name in registry.datasets:
        dataset = registry.datasets[name]
        groups = {"data": dataset}
        recipe = {}
        instructions = "" if dataset.origin == "generated" else dataset.obtain
        print(f"{dataset.name}: {registry.datasets.get_summary(name)} {instructions}")
    else:
        known_names = registry.models.list_names() + registry.datasets.list_names()
        raise InvalidInputError(
            f"Unknown model or dataset '{name}'. {suggest_name(name, known_names)}"
        )
    for section, group in groups.items():
        print()
        for key, field in zip(group.names(), group.model_fields.values(), strict=True):
            default = recipe.get(
                f"{section}.{key}", "required" if field.is_required() else field.default
            )
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            limits = ", ".join(map(str, choices)) or format_allowed_range(field)
            line = f"{section}.{key}: {format_setting_value(default)}"
            print(f"{line}   ({limits})" if limits else line)
            if field.description:
                print(fill(field.description, 100, initial_indent="    ", subsequent_indent="    "))


def schema(plugins: o.Plugins = None) -> None:
    """Print the JSON Schema of suites, with which editors complete and check them."""
    from harness.registry import Registry
    from harness.suite.json_schema import build_json_schema

    o.print_json(build_json_schema(Registry(plugins or [])))
