"""Plots of a metric against swept settings and against levels of degraded training data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from harness.analysis.rows import RowResult
from harness.reporting.document import Figure
from harness.store.formatting import format_setting_value

from .differences import Panel
from .style import (
    COLUMN_WIDTH,
    PRIMARY_COLOUR,
    create_figure,
    format_metric_label,
    iter_line_styles,
    render_figure,
    truncate_label,
)

_MAX_TICKS = 6


@dataclass(frozen=True)
class Axis:
    key: str
    title: str
    values: list[Any]
    """The setting's value for each row."""

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    @property
    def is_logarithmic(self) -> bool:
        return self.is_numeric and 0 < 30 * min(self.values) < max(self.values)

    @property
    def positions(self) -> dict[str, float]:
        """The axis position of each distinct value, keyed by its label."""
        if self.is_numeric:
            return {format_setting_value(value): value for value in sorted(self.values)}
        texts = dict.fromkeys(map(format_setting_value, self.values))
        return {text: index for index, text in enumerate(texts)}


def get_tick_style(labels: list[str]) -> dict[str, Any]:
    is_crowded = len(labels) * max(map(len, labels)) > 40
    return {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}


def plot_sensitivity_curve(
    name: str, axis: Axis, frames: dict[Panel, pl.DataFrame], is_averaged: bool
) -> Figure:
    labels = list(axis.positions)
    positions = list(axis.positions.values())
    with create_figure(COLUMN_WIDTH, 0.5 + 1.8 * len(frames)) as figure:
        grid = figure.subplots(len(frames), squeeze=False, sharex=True)[:, 0]
        handles = []
        for axes, ((test_set, metric_name), frame) in zip(grid, frames.items(), strict=True):
            by_seed = frame.group_by(axis.key, "seed", maintain_order=True).agg(pl.mean("score"))
            summary = by_seed.group_by(axis.key).agg(mean=pl.mean("score"), std=pl.std("score"))
            by_label = {label: moments for label, *moments in summary.iter_rows()}
            mean, std = np.array([by_label.get(label, [None, None]) for label in labels], float).T
            handles = axes.plot(
                positions,
                mean,
                "o-" if axis.is_numeric else "o",
                color=PRIMARY_COLOUR,
                label="Mean",
            )
            if not np.isnan(std).all():
                style: dict[str, Any] = {
                    "color": PRIMARY_COLOUR,
                    "label": "± 1 standard deviation over seeds",
                }
                if axis.is_numeric:
                    band = mean - std, mean + std
                    handles.append(axes.fill_between(positions, *band, alpha=0.18, lw=0, **style))
                else:  # a band would interpolate between categories
                    handles.append(
                        axes.errorbar(positions, mean, std, fmt="none", capsize=2, **style)
                    )
            axes.set(title=truncate_label(test_set, 48), ylabel=format_metric_label(metric_name))
        axes.set(
            xlabel=truncate_label(axis.title, 48), xscale="log" if axis.is_logarithmic else "linear"
        )
        axes.minorticks_off()
        if not axis.is_numeric:
            axes.set_xlim(-0.5, len(labels) - 0.5)
        if axis.is_logarithmic or not axis.is_numeric:
            labels = [truncate_label(label, 20) for label in labels]
            axes.set_xticks(positions, labels, **get_tick_style(labels))
        elif (
            len(labels) <= _MAX_TICKS
            and min(np.diff(positions), default=1) > np.ptp(positions) / 12
        ):
            axes.set_xticks(positions, labels)
        figure.legend(handles=handles, loc="outside lower center", ncols=2)
        title = f"{name} against {axis.title}: mean ± 1 standard deviation over seeds"
        if is_averaged:
            title += "; other swept settings are averaged"
        return render_figure(figure, title, "curve")


def plot_heat_map(
    name: str, y_axis: Axis, x_axis: Axis, frames: dict[Panel, pl.DataFrame]
) -> Figure:
    rows = list(y_axis.positions)
    columns = list(x_axis.positions)
    with create_figure(
        COLUMN_WIDTH, len(frames) * min(4, max(2.1, 0.8 + 0.25 * len(rows)))
    ) as figure:
        panels = figure.subplots(len(frames), squeeze=False)[:, 0]
        for axes, ((test_set, metric_name), frame) in zip(panels, frames.items(), strict=True):
            grid = np.full((len(rows), len(columns)), np.nan)
            means = frame.group_by(y_axis.key, x_axis.key).agg(pl.mean("score"))
            for row, column, score in means.iter_rows():
                grid[rows.index(row), columns.index(column)] = score
            image = axes.imshow(grid, cmap="Blues", aspect="auto", interpolation="none")
            figure.colorbar(image, label=format_metric_label(metric_name))
            has_annotations = len(columns) <= 7 and len(rows) <= 20
            for y, x in np.argwhere(~np.isnan(grid)) if has_annotations else []:
                colour = "white" if image.norm(grid[y, x]) > 0.6 else "black"
                axes.text(x, y, f"{grid[y, x]:.1f}", ha="center", va="center", c=colour, size=6)
            axes.set(
                title=truncate_label(test_set),
                xlabel=truncate_label(x_axis.title),
                ylabel=truncate_label(y_axis.title),
            )
            labels = [truncate_label(label, 16) for label in columns]
            axes.set_xticks(range(len(columns)), labels, **get_tick_style(labels))
            axes.set_yticks(range(len(rows)), [truncate_label(label, 16) for label in rows])
        title = f"{name}: {y_axis.title} against {x_axis.title}, mean over seeds"
        return render_figure(figure, title, "heat-map")


SeriesByName = dict[str, list[tuple[float | str, RowResult]]]
"""For each series name, its result at each value of the axis."""

_MAX_LEVEL_TICKS = 5


def plot_robustness(
    test_set: str, metric_name: str, axis: Axis, panels: dict[str, SeriesByName]
) -> Figure:
    """Plot `panels` side by side, each under its title."""
    positions = axis.positions
    names = [truncate_label(name, 44) for name in next(iter(panels.values()))]
    column_count = max(1, min(3, 42 // max(map(len, names))))
    has_bands = False
    with create_figure(COLUMN_WIDTH, 2.4 + 0.14 * -(-len(names) // column_count)) as figure:
        grid = figure.subplots(1, len(panels), squeeze=False, sharex=True, sharey=True)[0]
        for axes, (title, lines) in zip(grid, panels.items(), strict=True):
            handles = []
            for line, style in zip(lines.values(), iter_line_styles(), strict=False):
                points = [
                    (
                        positions[format_setting_value(value)],
                        result.mean[metric_name],
                        result.compute_std(metric_name),
                    )
                    for value, result in line
                ]
                points.sort(key=lambda point: point[0])
                x, mean, std = np.array(points, float).reshape(-1, 3).T
                handles += axes.plot(x, mean, **style)
                if not np.isnan(std).all():
                    has_bands = True
                    band = (mean - std, mean + std)
                    axes.fill_between(x, *band, color=style["color"], alpha=0.12, linewidth=0)
            axes.set_title(title)
            if not axis.is_numeric:
                labels = [truncate_label(label, 20) for label in positions]
                axes.set_xticks(
                    [*positions.values()], labels, **get_tick_style(labels * len(panels))
                )
            elif len(positions) <= _MAX_LEVEL_TICKS:
                axes.set_xticks([*positions.values()], [*positions])
            axes.set_xlabel(f"{axis.title} (%)" if axis.is_numeric else axis.title)
        grid[0].set_ylabel(format_metric_label(metric_name))
        figure.suptitle(truncate_label(test_set, 48))
        legend_title = "Mean ± 1 standard deviation over seeds" if has_bands else "One seed"
        figure.legend(
            handles,
            names,
            title=legend_title,
            loc="outside lower center",
            ncols=column_count,
            handlelength=2.6,
        )
        return render_figure(
            figure, f"Robustness on {test_set}. {legend_title}", "robustness-curve"
        )
