"""Writing of a report's files to its output directory."""

from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from harness.reporting.document import Figure, Report, Table
from harness.reporting.frame import build_results_frame
from harness.store.directory import Directory
from harness.store.formatting import shorten_config_paths, shorten_paths_in_text
from harness.store.record import Record

from .destination import MANIFEST_FILE, OVERRIDE_MARKER, check_overwritable, read_manifest
from .formats import format_csv, format_csv_table, render_template
from .latex import build_latex_table


def format_trials_csv(records: list[Record]) -> str:
    return format_csv(build_results_frame(records))


def _make_names_unique(parts: list[Table | Figure]) -> list[Table | Figure]:
    """Append a number to repeated part names, ignoring case as some file systems do."""
    parts_by_name: dict[str, Table | Figure] = {}
    for part in parts:
        names = chain([part.name], (f"{part.name}-{number}" for number in count(2)))
        name = next(name for name in names if name.lower() not in parts_by_name)
        parts_by_name[name.lower()] = replace(part, name=name)
    return list(parts_by_name.values())


def _render_files(
    report: Report, records: list[Record], report_name: str
) -> dict[str, str | bytes]:
    """Render the content of each file, with local paths removed because reports are shared."""
    report = replace(
        report,
        parts=_make_names_unique(report.parts),
        run_details={
            k: [*map(shorten_paths_in_text, lines)] for k, lines in report.run_details.items()
        },
        command=shorten_paths_in_text(report.command),
    )
    files: dict[str, str | bytes] = {
        name: render_template(name, report=report)
        for name in ("README.md", "index.html", "report.tex")
    }
    without_paths = [
        record.copy_with(config=config, error=record.error and shorten_paths_in_text(record.error))
        for record, config in zip(records, shorten_config_paths(records), strict=True)
    ]
    files["trials.csv"] = format_trials_csv(without_paths)
    for part in report.parts:
        if isinstance(part, Figure):
            files |= {f"{part.name}.png": part.png, f"{part.name}.pdf": part.pdf}
            continue
        files[f"{part.name}.tex"] = render_template(
            "table.tex", table=build_latex_table(part, report_name)
        )
        if not part.is_latex_only:
            files[f"{part.name}.csv"] = format_csv_table(part)
    return files


def write_report(report: Report, records: list[Record], path: Path, has_overrides: bool) -> Path:
    """Write `report` to the directory `path`, and return the path of its README.

    The files of an earlier report are replaced, and all other files are preserved.
    """
    files = _render_files(report, records, path.name)
    check_overwritable(path, list(files))
    try:
        _replace_files(path, files, has_overrides)
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or path) from error
    return path / "README.md"


def _replace_files(path: Path, files: dict[str, str | bytes], has_overrides: bool) -> None:
    directory = Directory.from_location(path.absolute())
    manifest = read_manifest(path)
    markers = [OVERRIDE_MARKER] if has_overrides else []
    # Write the manifest first, so that an interruption leaves no file that looks like the user's.
    directory.write(
        MANIFEST_FILE, "\n".join([*sorted(manifest - {OVERRIDE_MARKER}), *files, *markers]) + "\n"
    )
    for name in manifest.intersection(directory.list_names()) - files.keys():
        directory.remove(name)
    for name, content in files.items():
        directory.write(name, content)
    directory.write(MANIFEST_FILE, "\n".join([*files, *markers]) + "\n")
