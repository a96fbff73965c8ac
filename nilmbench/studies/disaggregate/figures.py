"""Figures and viewer traces of true and predicted power and energy."""

from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nilmbench.core.timestamps import SECOND
from nilmbench.reporting.elements import Figure
from nilmbench.reporting.figures import add_legend, create_panels, plot_grouped_bars
from nilmbench.reporting.trace_viewer import HouseTraces
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.disaggregate.stored_predictions import TRUTH, StoredPredictions, list_stored_predictions

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas

MAX_TEST_SETS = 3  # that get static figures. The interactive viewer has all of them.
MAX_PANELS = 12
MAX_ENERGY_MODELS = 7
HOUR = 3600 * SECOND
DAY = 24 * HOUR
JOULES_PER_KWH = 3.6e6


def build_power_figures(sweep: SweepDirectory) -> list[Figure]:
    """Return a power and an energy figure for each of the first test sets, with the first seed."""
    seeds = sweep.config["seeds"]
    seed_note = f"Seed {seeds[0]} only; the tables show means over all seeds." if len(seeds) > 1 else ""
    power_note = f"Each appliance's 12 hours of highest consumption, with the two models of lowest MAE. {seed_note}"
    figures = []
    for predictions in list_stored_predictions(sweep, seeds[0])[:MAX_TEST_SETS]:
        name = PurePosixPath(predictions.file).stem.rpartition("-seed")[0]
        title = f"True and predicted power in {predictions.title}"
        draw = partial(_plot_busiest_hours, predictions)
        figures.append(Figure(f"power-{name}", title, draw, get_figure_height(predictions), power_note))
        title = f"Energy by appliance in {predictions.title}"
        figures.append(Figure(f"energy-{name}", title, partial(_plot_energy, predictions), note=seed_note))
    return figures


def build_traces(sweep: SweepDirectory) -> list[HouseTraces]:
    """Return the viewer's lazily read traces: one entry for each stored test set of watts, with the first seed."""
    seed = sweep.config["seeds"][0]
    traces = []
    for predictions in list_stored_predictions(sweep, seed):
        models = predictions.nontrivial_models
        title = f"{predictions.title}, seed {seed}"
        traces.append(HouseTraces(title, round(predictions.period * SECOND), models, partial(predictions.read, models)))
    return traces


def get_figure_height(predictions: StoredPredictions) -> float:
    """Return the height in inches that `plot_power` needs for the appliances of `predictions`."""
    return 0.8 + 1.3 * min(len(predictions.appliances), MAX_PANELS)


def find_busiest_start(watts: pd.Series, duration: int) -> int:
    """Return the start of the epoch-aligned interval of `duration` in which `watts` has the most energy.

    The index of `watts`, `duration` and the result are in nanoseconds.
    """
    return int(watts.groupby(watts.index // duration).sum().idxmax()) * duration


def _plot_busiest_hours(predictions: StoredPredictions, canvas: Canvas) -> None:
    duration = max(DAY // 2, round(10 * predictions.period * SECOND))
    watts = predictions.read(predictions.nontrivial_models[:2])
    starts = {appliance: find_busiest_start(frame[TRUTH], duration) for appliance, frame in watts.items()}
    plot_power(watts, starts, duration, predictions.period, canvas)


def plot_power(
    watts: Mapping[str, pd.DataFrame], starts: Mapping[str, int], duration: int, period: float, canvas: Canvas
) -> None:
    """Draw a panel for each of the first `MAX_PANELS` appliances.

    Args:
        watts: The result of `StoredPredictions.read`.
        starts: The first timestamp of each appliance's panel, in nanoseconds.
        duration: The width of each panel, in nanoseconds.
        period: Seconds between rows.
        canvas: The Matplotlib figure to draw on.
    """
    appliances = list(watts)[:MAX_PANELS]
    panels = create_panels(canvas, len(appliances), 1)
    step = round(period * SECOND)
    for axes, appliance in zip(panels, appliances, strict=True):
        start = starts[appliance]
        first_time = start + -start % step
        rows = watts[appliance].reindex(np.arange(first_time, start + duration, step))  # missing rows become NaN gaps
        hours = (rows.index - start) / HOUR
        axes.fill_between(hours, rows[TRUTH], color="#c8c8c8", label="true", linewidth=0)
        for index, model in enumerate(rows.columns[1:]):
            axes.plot(hours, rows[model], label=f" {model}", linewidth=0.9, linestyle="--" if index else "-")
        axes.set_title(f"{appliance}, from {pd.Timestamp(start):%Y-%m-%d %H:%M} UTC", loc="left")
        axes.set(ylabel="W", xlim=(0, duration / HOUR))
    panels[-1].set_xlabel("Hours")
    add_legend(canvas, panels[0])


def _plot_energy(predictions: StoredPredictions, canvas: Canvas) -> None:
    watts = predictions.read(predictions.nontrivial_models[:MAX_ENERGY_MODELS])
    sums = pd.DataFrame({name: frame.dropna(subset=TRUTH).astype(float).sum() for name, frame in watts.items()})
    kwh = sums * predictions.period / JOULES_PER_KWH
    axes = canvas.subplots()
    plot_grouped_bars(axes, list(kwh), {f" {model}": list(row) for model, row in kwh.iterrows()})
    axes.set_ylabel("kWh in the test part")
    add_legend(canvas, axes)
