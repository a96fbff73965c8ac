"""Each appliance's predicted total, with the mains' energy and the model's test errors for comparison."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import HOUR, SECOND, format_time_range
from nilmbench.data.house import House
from nilmbench.inference.predictor import PredictionChunk
from nilmbench.models.persistence.saved_model import ModelMetadata
from nilmbench.reporting.elements import Figure, Table
from nilmbench.reporting.figures import COLOURS, format_date_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure as MatplotlibFigure

DAY = 24 * HOUR
UNEXPLAINED = "(unexplained)"
UNEXPLAINED_COLOUR = "#c8c8c8"
MAX_PLOTTED_APPLIANCES = 30
MIN_EXPORT_FRACTION = 0.01  # of negative rows, above which the mains counts as net of generation


@dataclasses.dataclass(frozen=True)
class EnergySummary:
    """The totals of one prediction. A model of watts gives kWh, and a model of states gives hours."""

    metadata: ModelMetadata
    daily_totals: pd.DataFrame  # indexed by UTC days since 1970, with a column for each appliance
    daily_mains: pd.Series  # kWh, in the rows that have predictions
    row_count: int
    time_range: tuple[int, int]  # of the source, in nanoseconds
    has_export: bool  # whether the mains is often negative

    @property
    def unit(self) -> str:
        """The unit of the appliances' totals."""
        if self.metadata.output == "watts":
            return "kWh"
        return "hours in windows of use" if self.metadata.window else "hours on"

    @property
    def by_appliance(self) -> dict[str, float]:
        """Each appliance's total, in `unit`."""
        return {str(name): float(total) for name, total in self.daily_totals.sum().items()}

    @property
    def mains(self) -> float:
        """The mains' kWh in the rows that have predictions."""
        return float(self.daily_mains.sum())

    @property
    def unexplained(self) -> float | None:
        """The mains' kWh that no appliance accounts for, or None for a model of states."""
        return self.mains - sum(self.by_appliance.values()) if self.metadata.output == "watts" else None

    @property
    def coverage(self) -> float:
        """The fraction of `time_range` that has predictions."""
        start, end = self.time_range
        return min(1.0, self.row_count * _get_row_duration(self.metadata) / (end - start))

    def build_table(self) -> Table:
        """Return the table of totals and test errors."""
        rows = [
            self._build_row(name, total) | _summarize_test_scores(self.metadata, name)
            for name, total in self.by_appliance.items()
        ]
        if self.unexplained is not None:
            rows += [self._build_row(UNEXPLAINED, self.unexplained), self._build_row("(mains)", self.mains)]
        note = f"The mains used {self.mains:,.2f} kWh in that time. {_describe_test_houses(self.metadata)}"
        return Table("totals", self._format_title(), pd.DataFrame(rows), note)

    def _build_row(self, name: str, total: float) -> dict[str, object]:
        row: dict[str, object] = {"Appliance": name, self.unit: total}
        if self.metadata.output == "watts" and self.mains > 0:
            row["Of the mains (%)"] = 100 * total / self.mains
        return row

    def _format_title(self) -> str:
        start, end = self.time_range
        day_count = (end - start) / DAY
        return (
            f"Totals from {format_time_range(start, end)} UTC, for {self.coverage:.0%} of those {day_count:,.1f} days"
        )

    def build_figure(self) -> Figure:
        """Return a bar chart of the totals above a stacked chart of the daily totals."""
        height = 3.2 + 0.22 * min(len(self.daily_totals.columns), MAX_PLOTTED_APPLIANCES)
        return Figure("breakdown", "Breakdown", self._draw_breakdown, height)

    def _draw_breakdown(self, figure: MatplotlibFigure) -> None:
        daily_totals = self.daily_totals[self.daily_totals.sum().nlargest(MAX_PLOTTED_APPLIANCES).index]
        colours = [COLOURS[index % 7] for index in range(len(daily_totals.columns))]
        if self.unexplained is not None:
            daily_totals = daily_totals.assign(**{UNEXPLAINED: self.daily_mains - self.daily_totals.sum(axis=1)})
            colours.append(UNEXPLAINED_COLOUR)
        total_axes, daily_axes = figure.subplots(2, height_ratios=[0.6 + 0.22 * len(daily_totals.columns), 2.2])
        self._plot_totals(total_axes, daily_totals, colours)
        self._plot_days(daily_axes, daily_totals, colours)

    def _plot_totals(self, axes: Axes, daily_totals: pd.DataFrame, colours: list[str]) -> None:
        bars = axes.barh(range(len(colours)), daily_totals.sum(), color=colours)
        axes.bar_label(bars, fmt="{:,.1f}", padding=3)
        axes.set_yticks(range(len(colours)), daily_totals.columns)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set(xlabel=self.unit, title=self._format_title())

    def _plot_days(self, axes: Axes, daily_totals: pd.DataFrame, colours: list[str]) -> None:
        days = range(daily_totals.index[0], daily_totals.index[-1] + 2)  # one more day closes the last step
        stacked = daily_totals.clip(lower=0).reindex(days, fill_value=0)
        dates = stacked.index.to_numpy().astype("datetime64[D]")
        axes.stackplot(dates, stacked.T, colors=colours, step="post", linewidth=0)
        axes.set(ylabel=f"{self.unit.split()[0]} a day (UTC)")
        axes.margins(x=0)
        format_date_axis(axes)


def _get_row_duration(metadata: ModelMetadata) -> int:
    return metadata.window or metadata.period


def _describe_test_houses(metadata: ModelMetadata) -> str:
    tests = metadata.about.get("tests")
    if not tests:
        return "This model has no record of its test errors: see its sweep's report."
    unseen_houses = list(dict.fromkeys(test["house"] for test in tests if test["unseen_house"]))
    if unseen_houses:
        return f"The test errors are from houses that it was not trained on: {', '.join(unseen_houses)}."
    return "The test errors are from the house that it was trained on. In another house, expect much larger ones."


def _summarize_test_scores(metadata: ModelMetadata, appliance: str) -> dict[str, object]:
    """Return the table's columns of mean test scores: those of unseen houses, if there are any."""
    tests = [test for test in metadata.about.get("tests", ()) if test["appliance"] == appliance]
    tests = [test for test in tests if test["unseen_house"]] or tests
    if not tests:
        return {}
    means = pd.DataFrame(tests).reindex(columns=["mae", "sae", "f1"]).mean()
    columns: dict[str, object] = {}
    if metadata.output == "watts":
        columns["Test MAE (W)"] = means["mae"]
        columns["Test energy error (%)"] = 100 * means["sae"]
    columns["Test F1"] = means["f1"]
    columns["Tested in"] = "another house" if tests[0]["unseen_house"] else "its own house"
    return columns


class EnergyAccumulator:
    """Sums a stream of predictions by day, without keeping the chunks."""

    def __init__(self, metadata: ModelMetadata, house: House) -> None:
        self.metadata = metadata
        self.house = house
        self.daily_sums: list[pd.DataFrame] = []  # for each chunk: the appliances' columns, then the mains
        self.row_count = 0
        self.negative_count = 0

    def add_chunks(self, chunks: Iterable[PredictionChunk]) -> Iterator[PredictionChunk]:
        """Yield `chunks` unchanged, adding each to the sums. Raise NilmbenchError if they have no rows."""
        for chunk in chunks:
            frame = pd.DataFrame(np.column_stack([chunk.values, chunk.mains]), dtype=float)
            self.daily_sums.append(frame.groupby(chunk.times // DAY).sum())
            self.row_count += len(chunk.times)
            self.negative_count += int((chunk.mains < 0).sum())
            yield chunk
        if not self.row_count:
            row_seconds = _get_row_duration(self.metadata) / SECOND
            raise NilmbenchError(f"The source has no interval of {row_seconds:g} s in which all mains have readings.")

    def build_summary(self) -> EnergySummary:
        """Return the totals, after the iterator of `add_chunks` is exhausted."""
        metadata = self.metadata
        # Watt-hours, or hours for states.
        integrals = pd.concat(self.daily_sums).groupby(level=0).sum() * _get_row_duration(metadata) / HOUR
        daily_totals = integrals.iloc[:, :-1].set_axis(metadata.appliances, axis=1)
        if metadata.output == "watts":
            daily_totals = daily_totals / 1000
        start, end = self.house.time_range
        period = metadata.period
        return EnergySummary(
            metadata=metadata,
            daily_totals=daily_totals,
            daily_mains=integrals.iloc[:, -1] / 1000,
            row_count=self.row_count,
            time_range=(start // period * period, (end // period + 1) * period),
            has_export=self.negative_count > MIN_EXPORT_FRACTION * self.row_count,
        )
