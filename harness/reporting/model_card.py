"""The model card, which is the README of an exported model."""

import shlex

from harness.analysis.rows import format_test_set_title
from harness.store.formatting import format_setting_value, format_settings
from harness.store.record import DIRECTIONS, METRICS, Record

from .document import Table, make_number_column, make_text_column
from .render.formats import render_template
from .sections.run_details import collect_warnings
from .training_data import describe_training_data


def _describe_test_set(record: Record) -> str:
    """Return the title of `record`'s test set, with its `test.*` settings."""
    test_settings = {key: value for key, value in record.config.items() if key.startswith("test.")}
    return ", ".join(filter(None, [format_test_set_title(record), format_settings(test_settings)]))


def render_model_card(
    record: Record, evaluations: list[Record], directory: str, plugin: str | None
) -> str:
    """Render the model card of `record`, exported to `directory`, as Markdown."""
    rows = [
        (evaluation, direction)
        for evaluation in (record, *evaluations)
        for direction in DIRECTIONS
        if not evaluation.retest_of
    ]
    results = [
        make_text_column("Test set", [_describe_test_set(evaluation) for evaluation, _ in rows]),
        make_text_column("Direction", [direction for _, direction in rows]),
        *(
            make_number_column(m, [r.metrics["test"][direction][m] for r, direction in rows], ".2f")
            for m in METRICS
        ),
    ]
    settings = [
        make_text_column("Setting", list(record.config)),
        make_text_column(
            "Value", [format_setting_value(value) for value in record.config.values()]
        ),
    ]
    command = ["harness", "query", directory, "a red jacket", "--images", "photos"]
    if plugin:
        command += ["--plugin", f"{directory}/{plugin}"]
    return render_template(
        "card.md",
        record=record,
        warnings=collect_warnings([record, *evaluations]),
        trained_on=describe_training_data(record),
        results=Table("Results", results),
        settings=Table("Settings", settings),
        command=shlex.join(command),
        call=f"harness.load({directory!r}"
        + (f", plugins=[{f'{directory}/{plugin}'!r}])" if plugin else ")"),
        plugin=plugin,
    )
