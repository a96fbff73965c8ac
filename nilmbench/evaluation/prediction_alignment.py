"""Aligns external predictions with the rows that are scored, for `score` and for a study's `predictions:`."""

import dataclasses
import math

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import SECOND, format_timestamp
from nilmbench.data.house import Channel
from nilmbench.evaluation.power_signal import MAX_SAMPLE_PERIOD, Grid, PowerSignal, look_up_values
from nilmbench.evaluation.prediction_checks import PredictionComparison, check_predictions
from nilmbench.ingestion.power_source import PowerSource

MAX_PERIOD_RATIO = 1.5  # unevenly spaced readings may be this much slower than the grid


@dataclasses.dataclass(frozen=True)
class ScoredRows:
    """The rows of one appliance in one house that have a true value.

    Attributes:
        description: The appliance and the house, for messages.
        times: Sorted row starts on `grid`, of shape (rows,). Not empty.
        y_true: Mean watts, of shape (rows,).
        submeter: The readings that `y_true` was averaged from.
        mains: Times without it are not scored. None if the truth has no mains.
        has_timezone: False if the truth's times had no zone and were read as UTC.
    """

    description: str
    grid: Grid
    times: np.ndarray
    y_true: np.ndarray
    submeter: PowerSignal
    mains: PowerSignal | None
    has_timezone: bool = True


def align_predictions(source: PowerSource, channel: Channel, rows: ScoredRows, allow_missing: bool) -> np.ndarray:
    """Return the predicted mean watts of each row, as float32 of shape (rows,), with negative values as 0 W.

    Finer predictions are averaged over the same times as the truth. A row is missing, and NaN, if any part of it has a
    true value and no prediction.

    Raises:
        NilmbenchError: If the predictions cannot be averaged onto the grid; if they appear to be states, in another
            unit or shifted in time; or if a row is missing and `allow_missing` is false.
    """
    signal = PowerSignal(source.house, [channel], is_stored=False)
    fine_grid = _choose_fine_grid(source.name, signal, rows)
    y_pred = _resample_to_rows(signal, fine_grid, rows).clip(min=0).astype(np.float32)
    comparison = PredictionComparison(
        description=f"{source.name}, column '{channel.name}'",
        period=rows.grid.period,
        times=rows.times,
        y_true=rows.y_true,
        y_pred=y_pred,
        truth=rows.submeter,
        predictions=signal,
        has_unit=source.has_unit[channel.number],
        has_timezone=source.has_timezone and rows.has_timezone,
        has_time_convention=source.has_time_convention,
    )
    check_predictions(comparison)
    missing_times = rows.times[np.isnan(y_pred)]
    is_empty = len(missing_times) == len(rows.times)
    if is_empty or (len(missing_times) and not allow_missing):
        message = (
            f"{rows.description} has no prediction for {len(missing_times):,} of its {len(rows.times):,} rows in "
            f"{source.name}, the first at {format_timestamp(missing_times[0])} UTC.{source.format_notes()}"
        )
        if not is_empty:
            message += " To have them counted in `missing_rows`, give --allow-missing."
        raise NilmbenchError(message)
    return y_pred


def _choose_fine_grid(name: str, signal: PowerSignal, rows: ScoredRows) -> Grid:
    """Return the subdivision of the rows' grid that is nearest to the spacing of the predictions."""
    grid, truth = rows.grid, rows.submeter
    if len(signal.times) == 1:
        return grid
    if signal.grid and signal.grid.is_subdivision_of(grid):
        return signal.grid
    if signal.period > grid.period * (1 if signal.grid else MAX_PERIOD_RATIO):
        raise NilmbenchError(
            f"{name} has a row every {signal.period / SECOND:g} s, which is coarser than the period of "
            f"{grid.period / SECOND:g} s at which {rows.description} is scored. Score at a longer period."
        )
    # Predictions at the truth's own times are averaged exactly as the truth is, wherever a row's edges fall.
    shares_times = bool(np.isin(truth.times, signal.times).all()) or (signal.grid and signal.grid == truth.grid)
    if signal.grid and not shares_times:
        common_period = math.lcm(signal.period, grid.period)
        raise NilmbenchError(
            f"{name} has a row {signal.grid}, and {rows.description} is scored {grid}, so the predictions cross the "
            f"edges of the scored rows. Predict on that grid, or check --timezone and the period (both periods divide "
            f"{common_period / SECOND:g} s)."
        )
    if signal.period > MAX_SAMPLE_PERIOD and not shares_times and not signal.fills_gaps:
        off_grid = signal.times[(signal.times - signal.times[0]) % signal.period != 0]
        raise NilmbenchError(
            f"{name} has a row every {signal.period / SECOND:g} s, but not evenly: the row at "
            f"{format_timestamp(off_grid[0])} UTC is off that grid. Write the predictions at a fixed period in UTC."
        )
    subdivision_count = max(1, grid.period // signal.period)
    while grid.period % subdivision_count:
        subdivision_count -= 1
    return Grid(grid.period // subdivision_count, grid.origin)


def _resample_to_rows(signal: PowerSignal, fine_grid: Grid, rows: ScoredRows) -> np.ndarray:
    start, end = int(rows.times[0]), int(rows.times[-1]) + rows.grid.period
    times, watts = signal.resample(fine_grid, start, end)
    if fine_grid.period == rows.grid.period:
        return look_up_values(times, watts, rows.times)

    true_times, weights = _compute_fine_row_weights(rows.submeter, fine_grid, start, end)
    fine_watts = look_up_values(times, watts, true_times)
    is_missing = np.isnan(fine_watts)
    y_pred = _compute_row_means(rows, true_times[~is_missing], fine_watts[~is_missing], weights[~is_missing])
    # A row in which the submeter only holds an earlier reading has no weights.
    y_pred = np.where(np.isnan(y_pred), _compute_row_means(rows, times, watts, np.ones(len(times))), y_pred)

    missing_times = true_times[is_missing]
    if rows.mains and len(missing_times):
        missing_times = np.intersect1d(missing_times, rows.mains.resample(fine_grid, start, end)[0])
    y_pred[np.isin(rows.times, rows.grid.floor(missing_times))] = np.nan
    return y_pred


def _compute_fine_row_weights(
    submeter: PowerSignal, fine_grid: Grid, start: int, end: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fine rows that contribute to the true means, and the weight of each in them."""
    times, _ = submeter.resample(fine_grid, start, end)
    channel = submeter.channels[0]
    is_split = not submeter.holds_samples and fine_grid.period % submeter.period != 0
    if submeter.period > fine_grid.period or channel.max_hold_duration or is_split:
        # `resample` ends at the last reading, which covers one full period.
        last_time = channel.parts[-1].end
        last_end = min(last_time + channel.period, end, submeter.time_range[1])
        times = np.union1d(times, np.arange(fine_grid.floor(last_time), last_end, fine_grid.period))
        return times, np.ones(len(times))
    reading_counts = np.searchsorted(submeter.times, times + fine_grid.period) - np.searchsorted(submeter.times, times)
    weights = reading_counts.astype(float)
    if channel.gap_kind == "zero":  # a row without readings is 0 W throughout
        weights[reading_counts == 0] = fine_grid.period / channel.period
    return times[weights > 0], weights[weights > 0]


def _compute_row_means(rows: ScoredRows, times: np.ndarray, watts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    row_indices = np.searchsorted(rows.times, times, side="right") - 1
    is_scored = (row_indices >= 0) & (times < rows.times[row_indices] + rows.grid.period)
    row_indices, weights = row_indices[is_scored], weights[is_scored]
    weighted_sums = np.bincount(row_indices, watts[is_scored] * weights, len(rows.times))
    with np.errstate(invalid="ignore"):
        return weighted_sums / np.bincount(row_indices, weights, len(rows.times))
