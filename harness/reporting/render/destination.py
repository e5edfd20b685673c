"""Selection of a report's output directory. A user's file is never overwritten."""

import re
from collections.abc import Collection
from pathlib import Path

from harness.errors import InvalidInputError, format_list
from harness.utils.hashing import compute_digest

MANIFEST_FILE = ".written"
OVERRIDE_MARKER = "--set"
"""The manifest entry that marks a report made with `--set` overrides."""

_PART_NAMES = (
    *(
        "comparison",
        "ablation",
        "sensitivity",
        "effects",
        "cost",
        "inference",
        "phases",
        "published",
    ),
    *("board", "search", "importance", "differences", "curve", "heat-map", "progress", "learning"),
    *("robustness", "robustness-metrics", "robustness-curve"),
)


def _is_report_file(name: str, tables: Collection[str]) -> bool:
    """Return whether a report with the custom `tables` may write a file called `name`."""
    parts = "|".join(map(re.escape, [*_PART_NAMES, *tables]))
    pattern = rf"({parts})(-verdicts)?(-\d+)?\.(csv|tex|png|pdf)"
    fixed_names = ("README.md", "index.html", "report.tex", "trials.csv")
    return name in fixed_names or bool(re.fullmatch(pattern, name))


def read_manifest(directory: Path) -> set[str]:
    """Return the manifest entries of the report in `directory`, or an empty set."""
    path = directory / MANIFEST_FILE
    return set(path.read_text().split()) if path.is_file() else set()


def choose_report_directory(
    reports_directory: Path, name: str, assignments: list[str], tables: Collection[str]
) -> Path:
    """Return the output directory of the suite `name`, and check that it is safe to write to.

    With `assignments`, it is a sibling of the suite's report without overrides, if that exists.
    """
    directory = reports_directory / name
    if assignments and (manifest := read_manifest(directory)) and OVERRIDE_MARKER not in manifest:
        suffix = re.sub(r"[^\w.=,+-]+", "", "+".join(assignments))
        directory = (
            reports_directory
            / f"{name}+{suffix if len(suffix) <= 40 else compute_digest(assignments)[:8]}"
        )
    existing_names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    check_overwritable(
        directory, [name for name in existing_names if _is_report_file(name, tables)]
    )
    return directory


def check_overwritable(directory: Path, names: list[str]) -> None:
    """Raise if any of `names` exists in `directory` and is not listed in its manifest."""
    manifest = read_manifest(directory)
    if unlisted_names := sorted(n for n in names if n not in manifest and (directory / n).exists()):
        raise InvalidInputError(
            f"The report would replace files in {directory} that it did not write. Move them, give "
            f"the suite another `name`, or pass --reports:{format_list(unlisted_names)}"
        )
