"""Plots of differences from the baseline and of a search's progress."""

from typing import Any

import numpy as np

from harness.reporting.document import Figure
from harness.stats.intervals import Difference
from harness.store.journal import SearchTrial

from .style import (
    COLUMN_WIDTH,
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    create_figure,
    render_figure,
    truncate_label,
)

Panel = tuple[str, str]
"""A test set's title and its metric name."""

_SIGNIFICANT_STYLE: dict[str, Any] = {"color": PRIMARY_COLOUR, "label": "Significant"}
_INCONCLUSIVE_STYLE: dict[str, Any] = {
    "color": MUTED_COLOUR,
    "markerfacecolor": "white",
    "label": "Not significant",
}


def plot_differences(names: list[str], panels: dict[Panel, list[Difference | None]]) -> Figure:
    height = 0.4 + len(panels) * (0.6 + 0.17 * len(names))
    with create_figure(COLUMN_WIDTH, min(40, height)) as figure:
        grid = figure.subplots(len(panels), squeeze=False)[:, 0]
        handles = {}
        for axes, ((test_set, metric_name), differences) in zip(grid, panels.items(), strict=True):
            axes.axvline(0, color="black", linewidth=0.7)
            for is_significant, style in ((True, _SIGNIFICANT_STYLE), (False, _INCONCLUSIVE_STYLE)):
                selected = {
                    row: d
                    for row, d in enumerate(differences)
                    if d and d.is_significant == is_significant
                }
                half_widths = [
                    d.interval[1] - d.delta if d.is_testable else np.nan for d in selected.values()
                ]
                deltas = [d.delta for d in selected.values()]
                if selected:
                    handles[is_significant] = axes.errorbar(
                        deltas, list(selected), xerr=half_widths, fmt="o", capsize=2, **style
                    )
            axes.set(title=truncate_label(test_set), ylim=(len(names) - 0.5, -0.5))
            axes.set_xlabel(f"Δ {metric_name} (points)")
            axes.set_yticks(range(len(names)), [truncate_label(name, 24) for name in names])
        legend_title = "Bars are simultaneous 95% intervals"
        if any(d and d.has_fixed_weights for panel in panels.values() for d in panel):
            legend_title += ",\nwithout the training noise of fixed weights"
        figure.legend(
            handles=[*handles.values()], title=legend_title, loc="outside lower center", ncols=2
        )
        title = "Differences from the baseline, with simultaneous 95% intervals"
        return render_figure(figure, title, "differences")


def plot_search_progress(title: str, metric_name: str, search_trials: list[SearchTrial]) -> Figure:
    search_trials = sorted(search_trials, key=lambda trial: trial.ended)
    minutes, scores = np.array([(trial.ended / 60, trial.score) for trial in search_trials]).T
    is_complete = np.array([trial.state == "complete" for trial in search_trials])
    with create_figure(COLUMN_WIDTH, 2.4) as figure:
        axes = figure.subplots()
        best = np.maximum.accumulate(scores)
        axes.step(minutes, best, where="post", color="black", label="Best so far")
        axes.plot(
            minutes[is_complete],
            scores[is_complete],
            "o",
            color=PRIMARY_COLOUR,
            label="Ran to the end",
        )
        if not is_complete.all():
            axes.plot(
                minutes[~is_complete],
                scores[~is_complete],
                "x",
                color=MUTED_COLOUR,
                label="Stopped early",
            )
        axes.set(xlabel="Minutes", ylabel=metric_name)
        figure.legend(loc="outside lower center", ncols=3, columnspacing=0.8, handlelength=1)
        return render_figure(figure, f"Progress of the search for {title}", "progress")
