"""Learning curves of a suite's rows, with bands over seeds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from harness.analysis.rows import format_test_set_title, get_main_metric
from harness.planning.trials import Trial
from harness.reporting.document import Figure
from harness.reporting.plots.style import (
    COLUMN_WIDTH,
    create_figure,
    format_metric_label,
    iter_line_styles,
    render_figure,
    truncate_label,
)
from harness.store.formatting import format_short_settings
from harness.store.record import Epoch, Record
from harness.store.store import Store

_MAX_LINES = 10
_MAX_FIGURES = 12
_MARKERS_PER_LINE = 8

Curves = dict[str, list[list[Epoch]]]
"""For each row name, one learning curve for each seed."""


def plot_learning_curves(trials: list[Trial], store: Store) -> list[Figure]:
    """Plot one figure for each dataset, varied setting, and noise rate or training fraction."""
    groups: dict[tuple[str, str], dict[str, dict[str, Record]]] = {}
    ids_in_tables = {trial.record.trial for trial in trials if trial.is_in_tables}
    for trial in trials:
        record = trial.record
        row = trial.row
        is_repeat = (
            not trial.is_in_tables and record.trial in ids_in_tables
        )  # only its test differs
        if record.kind == "trained" and record.state == "done" and not is_repeat:
            settings = {
                key: value
                for key, value in row.swept_values.items()
                if key not in row.degradation_values and not key.startswith("test.")
            }
            varied_key = row.factor[0] if row.factor and row.factor[0] in settings else ""
            title = _append_settings(format_test_set_title(record), row.degradation_values)
            rows = groups.setdefault((title, varied_key), {})
            rows.setdefault(_append_settings(row.name, settings), {})[record.trial] = record
    figures = []
    for (test_set, _), rows in list(groups.items())[:_MAX_FIGURES]:
        plotted_rows = [(name, [*records.values()]) for name, records in rows.items()][:_MAX_LINES]
        stored = {
            name: [store.load_curve(record) for record in records] for name, records in plotted_rows
        }
        curves = {
            name: multi_epoch
            for name, row_curves in stored.items()
            if (multi_epoch := [c for c in row_curves if c[1:]])
        }
        if curves:
            metric_name = get_main_metric(plotted_rows[0][1][0].target)
            figures.append(_plot_curves(test_set, metric_name, curves, len(rows)))
    return figures


def _append_settings(name: str, settings: dict[str, Any]) -> str:
    return f"{name}, {format_short_settings(settings)}" if settings else name


def _sum_losses(point: Epoch) -> float:
    return sum(point.losses.values())


def _plot_curves(test_set: str, metric_name: str, curves: Curves, row_count: int) -> Figure:
    """Plot the validation metric, or the training loss if there is no validation split.

    The test split is not evaluated during training.
    """
    get_value: Callable[[Epoch], float]
    if all(seed[0].val for seeds in curves.values() for seed in seeds):
        label = f"Validation {format_metric_label(metric_name).replace('Text', 'text')}"
        get_value = partial(Epoch.get_validation_score, metric_name=metric_name)
    else:
        label = "Training loss, all terms"
        get_value = _sum_losses
    names = [truncate_label(name, 44) for name in curves]
    column_count = 2 if max(map(len, names)) <= 21 else 1
    with create_figure(COLUMN_WIDTH, 2.5 + 0.14 * -(-len(names) // column_count)) as figure:
        axes = figure.subplots()
        lines = []
        for seeds, style in zip(curves.values(), iter_line_styles(), strict=False):
            length = min(map(len, seeds))
            values = np.array([[get_value(point) for point in seed[:length]] for seed in seeds])
            epochs = np.arange(1, length + 1)
            mean = values.mean(axis=0)
            lines += axes.plot(epochs, mean, markevery=-(-length // _MARKERS_PER_LINE), **style)
            if len(seeds) > 1:
                std = values.std(axis=0, ddof=1)
                band = mean - std, mean + std
                axes.fill_between(epochs, *band, color=style["color"], alpha=0.1, linewidth=0)
        axes.set(title=truncate_label(test_set, 48), xlabel="Epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True)
        has_bands = any(len(seeds) > 1 for seeds in curves.values())
        legend_title = "Mean ± 1 standard deviation over seeds" if has_bands else "One seed"
        figure.legend(
            lines,
            names,
            title=legend_title,
            loc="outside lower center",
            ncols=column_count,
            columnspacing=0.8,
            handlelength=2.6,
            handletextpad=0.4,
            labelspacing=0.3,
            borderpad=0,
        )
        title = f"Learning curves on {test_set}. {legend_title}"
        if row_count > _MAX_LINES:
            title += f". Of {row_count:,} rows, the first {_MAX_LINES}"
        return render_figure(figure, title, "learning")
