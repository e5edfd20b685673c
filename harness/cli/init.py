import json
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer


def init(
    directory: Annotated[
        Path, typer.Argument(help="The directory to create `suites/` in.")
    ] = Path(),
) -> None:
    """Copy the bundled suites and a model template into a directory. Nothing is overwritten."""
    from harness.registry import Registry
    from harness.suite.json_schema import build_json_schema

    bundled_directory = Path(str(files("harness_suites")))
    sources = [*bundled_directory.rglob("*.yaml"), bundled_directory / "my_model.py"]
    contents = {path.relative_to(bundled_directory): path.read_bytes() for path in sorted(sources)}
    contents[Path("schema.json")] = json.dumps(build_json_schema(Registry()), indent=1).encode()
    for name, content in contents.items():
        target = directory / "suites" / name
        if target.exists():
            print(f"Kept your {target}")
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
    print(f"The suites are in {directory / 'suites'}. Next:")
    print(
        f"  harness run {directory / 'suites/ablation.yaml'}   DEAAN's ablation on generated data"
    )
    print(
        f"  harness run {directory / 'suites/my-model.yaml'}   the model in my_model.py, beside DEAAN"
    )
