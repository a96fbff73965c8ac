"""The paper's Figures 1 to 7."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nilmbench.reporting.elements import Figure
from nilmbench.reporting.figures import COLOURS, add_legend, create_panels, get_series_style, plot_grouped_bars
from nilmbench.reporting.result_tables import filter_rows
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.redd_opm.config import format_window_setting

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas

COMPACT_HEIGHT = 2.6  # inches
NANOSECONDS_PER_HOUR = 3.6e12


def build_opm_figures(sweep: SweepDirectory, protocol: str, models: list[str]) -> list[Figure]:
    """Return Figure 1, and Figures 2 to 7 if any of `models` succeeded under `protocol`."""
    traces = sweep.read_detail("trace")
    height = 0.9 + 0.9 * traces["panel"].nunique()
    title = "Figure 1. Power and the states derived from the power windows"
    figures = [Figure("figure1", title, partial(_plot_traces, traces), height)]
    results = filter_rows(sweep.results, protocol=protocol)
    results = results[results["model"].isin(models) & results["error"].isna()]
    if results.empty:
        return figures
    note = f"Protocol: {protocol}."
    if results["seed"].nunique() > 1:
        note += " Values are means over seeds."
    return figures + [dataclasses.replace(figure, note=note) for figure in _build_score_figures(results, protocol)]


def _build_score_figures(results: pd.DataFrame, protocol: str) -> list[Figure]:
    window, threshold = min(zip(results["window"], results["threshold"], strict=True))
    baseline = filter_rows(results, window=window, threshold=threshold)
    variant = f"{format_window_setting(window)}, threshold {threshold}, protocol {protocol}"
    return [
        Figure(
            "figure2",
            f"Figure 2. Weighted scores ({variant})",
            partial(_plot_scores, baseline, "weighted"),
            COMPACT_HEIGHT,
        ),
        Figure(
            "figure3", f"Figure 3. Macro scores ({variant})", partial(_plot_scores, baseline, "macro"), COMPACT_HEIGHT
        ),
        Figure(
            "figure4",
            "Figure 4. Macro precision against the threshold",
            partial(_plot_by_model, results, "macro_precision", "Macro precision"),
        ),
        Figure(
            "figure5",
            "Figure 5. Processing time against the threshold",
            partial(_plot_by_model, results, "seconds", "CPU seconds"),
        ),
        Figure(
            "figure6",
            "Figure 6. Classes against the threshold",
            partial(_plot_by_window, results, "classes", "Classes"),
            COMPACT_HEIGHT,
        ),
        Figure(
            "figure7",
            "Figure 7. Training rows against the threshold",
            partial(_plot_by_window, results, "train_rows", "Training rows"),
            COMPACT_HEIGHT,
        ),
    ]


def _plot_traces(traces: pd.DataFrame, canvas: Canvas) -> None:
    panels = create_panels(canvas, traces["panel"].nunique(), 1, sharex=True)
    for axes, (_, rows) in zip(panels, traces.groupby("panel"), strict=True):
        hours = (rows["time"].to_numpy() - rows["time"].iloc[0]) / NANOSECONDS_PER_HOUR
        edge_indices = np.flatnonzero(np.diff(rows["on"].to_numpy(), prepend=False, append=False))
        on_intervals = np.r_[hours, hours[-1]][edge_indices].reshape(-1, 2)
        axes.plot(hours, rows["watts"], linewidth=0.8, label="power")
        axes.broken_barh(
            [(start, end - start) for start, end in on_intervals],
            (0, 1),
            transform=axes.get_xaxis_transform(),
            color=COLOURS[4],
            alpha=0.3,
            linewidth=0,
            label="on",
        )
        axes.set(ylabel="W", xlim=(0, max(hours[-1], 1e-3)))
        axes.set_title(rows["channel"].iloc[0], loc="left")
        axes.locator_params(axis="y", nbins=2)
    panels[-1].set_xlabel(f"Hours from {pd.Timestamp(traces['time'].iloc[0]):%Y-%m-%d %H:%M} UTC")
    add_legend(canvas, panels[-1])


def _plot_scores(results: pd.DataFrame, average: str, canvas: Canvas) -> None:
    titles = {f"{average}_precision": "Precision", f"{average}_recall": "Recall", f"{average}_f1": "F1"}
    means = results.groupby("model", sort=False)[list(titles)].mean()
    axes = canvas.subplots()
    plot_grouped_bars(axes, list(means.index), {title: list(means[column]) for column, title in titles.items()})
    axes.set(ylim=(0, 1), ylabel=f"{average.title()} score")
    add_legend(canvas, axes)


def _plot_by_model(results: pd.DataFrame, column: str, y_label: str, canvas: Canvas) -> None:
    windows = sorted(results["window"].unique())
    panels = create_panels(canvas, len(windows), 2, sharey=True)
    for axes, window in zip(panels, windows, strict=True):
        for index, model in enumerate(results["model"].unique()):
            means = filter_rows(results, model=model, window=window).groupby("threshold")[column].mean()
            axes.plot(means.index, means, label=model, **get_series_style(index))
        axes.set(title="With windows" if window else "Without windows", xlabel="Threshold (rows)")
    panels[0].set_ylabel(y_label)
    if column == "seconds":
        panels[0].set_yscale("log")
        panels[0].yaxis.set_major_formatter("{x:g}")
        panels[0].minorticks_off()
        panels[0].locator_params(axis="y", subs=(1, 3))
    add_legend(canvas, panels[0])


def _plot_by_window(results: pd.DataFrame, column: str, y_label: str, canvas: Canvas) -> None:
    axes = canvas.subplots()
    for window, rows in results.groupby("window"):
        means = rows.groupby("threshold")[column].mean()
        style = get_series_style(1 if window else 0)
        axes.plot(means.index, means, label="With windows" if window else "Without windows", **style)
    axes.set(xlabel="Threshold (rows)", ylabel=y_label)
    axes.yaxis.set_major_formatter("{x:,.10g}")
    add_legend(canvas, axes)
