"""Compares predictions with the truth, to reject a unit, time zone or time convention that was not stated.

A check never changes a prediction. It raises an error that names the option which resolves the ambiguity.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import HOUR, SECOND
from nilmbench.data.store.parquet_store import read_channel
from nilmbench.evaluation.power_signal import PowerSignal

MAX_ZONE_OFFSET = 14 * HOUR
ZONE_STEP = HOUR // 4
MAX_ERROR_RATIO = 0.7  # an interpretation with less than this fraction of the error is more likely
EXACT_RELATIVE_ERROR = 1e-5  # float32 rounding
MAX_PEAK_RATIO = 20  # of the true operating power to the largest prediction
MIN_OPERATING_WATTS = 10.0
ROUNDING_WATTS = 0.5
SAMPLE_ROW_COUNT = 1000


@dataclasses.dataclass(frozen=True)
class PredictionComparison:
    """One appliance's aligned truth and predictions, each of shape (rows,), and what the source states about them."""

    description: str
    period: int
    times: np.ndarray
    y_true: np.ndarray
    y_pred: np.ndarray  # NaN where missing
    truth: PowerSignal
    predictions: PowerSignal
    has_unit: bool
    has_timezone: bool
    has_time_convention: bool


def check_predictions(comparison: PredictionComparison) -> None:
    """Raise NilmbenchError if the predictions are states, or fit the truth far better in another unit or shifted."""
    _reject_states(comparison)
    _reject_misinterpretation(comparison)
    if not comparison.has_unit:
        _reject_small_values(comparison)


def is_copy_of_truth(y_true: np.ndarray, y_pred: np.ndarray) -> bool:
    """Return whether a varying truth is predicted in every row to within rounding. Rows with NaN are skipped."""
    is_valid = ~np.isnan(y_true) & ~np.isnan(y_pred)
    if not is_valid.any() or np.ptp(y_true[is_valid]) < MIN_OPERATING_WATTS:
        return False
    return bool(np.abs(y_true[is_valid].clip(min=0) - y_pred[is_valid]).max() <= ROUNDING_WATTS)


def _reject_states(comparison: PredictionComparison) -> None:
    signal = comparison.predictions
    if comparison.y_true.max() < MIN_OPERATING_WATTS or not 0 < np.fmax.reduce(comparison.y_pred) <= 1:
        return
    _, values = read_channel(signal.house, signal.channels[0], *signal.time_range)
    if np.isin(values, (0, 1)).all():
        raise NilmbenchError(
            f"{comparison.description} holds only 0 and 1, which are on/off states, and scores are of watts. Multiply "
            "them by the appliance's power, or give that as --scale."
        )


def _reject_small_values(comparison: PredictionComparison) -> None:
    """Catch a wrong unit in predictions that are too inaccurate for `_reject_misinterpretation`."""
    peak, lowest = np.fmax.reduce(comparison.y_pred), np.fmin.reduce(comparison.y_pred)
    # Half of the energy is used at or above this power, which a spike does not move.
    true_watts = np.sort(comparison.y_true.clip(min=0))
    energy = np.cumsum(true_watts, dtype=float)
    operating_watts = true_watts[np.searchsorted(energy, energy[-1] / 2)]
    if lowest < peak < operating_watts / MAX_PEAK_RATIO:
        raise NilmbenchError(
            f"{comparison.description} peaks at {peak:.3g} W, and the appliance operates at {operating_watts:,.0f} W. "
            "Give its --unit: kW, Wh or kWh, or W if it really is in watts."
        )


def _reject_misinterpretation(comparison: PredictionComparison) -> None:
    current_error = _compute_relative_error(comparison.y_true, comparison.y_pred)
    lags, factors = _list_lags(comparison), _list_unit_factors(comparison)
    if current_error <= EXACT_RELATIVE_ERROR or len(lags) == len(factors) == 1:
        return
    shift_rows = _build_shifter(comparison)
    # Lags are ranked on a sample, half of which is the rows of highest power so that a rare use is in it.
    row_count = len(comparison.times)
    fixed_watts = comparison.y_true if _should_shift_predictions(comparison) else np.nan_to_num(comparison.y_pred)
    evenly_spaced = np.arange(0, row_count, max(1, row_count // SAMPLE_ROW_COUNT))
    sample = np.union1d(evenly_spaced, np.argsort(fixed_watts)[-SAMPLE_ROW_COUNT:])
    shifted_samples = [shift_rows(lag, sample) for lag in lags]
    candidates = []
    for unit, factor in factors.items():
        errors = [_compute_relative_error(y_true, factor * y_pred) for y_true, y_pred in shifted_samples]
        lag = lags[int(np.argmin(np.round(errors, 6)))]
        y_true, y_pred = shift_rows(lag, np.arange(row_count))
        candidates.append((_compute_relative_error(y_true, factor * y_pred), unit, lag))
    error, unit, lag = min(candidates, key=lambda candidate: candidate[0])
    if (unit == "W" and lag == 0) or error >= MAX_ERROR_RATIO * min(current_error, 1):
        return
    changes, options = [], []
    if unit != "W":
        changes.append(f"as {unit}")
        options.append("--unit (W, kW, Wh or kWh)")
    if lag:
        changes.append(f"{abs(lag) / SECOND:g} s {'earlier' if lag > 0 else 'later'}")
        if not comparison.has_timezone:
            options.append("--timezone (UTC, or the zone of the times that have none)")
        if not comparison.has_time_convention:
            options.append("--time-at (start or end of each row's interval)")
    raise NilmbenchError(
        f"{comparison.description} fits the truth far better if it is read {' and '.join(changes)}: its skill would be "
        f"{1 - error:.2f}. State how it is meant with {' and '.join(options)}."
    )


def _list_lags(comparison: PredictionComparison) -> list[int]:
    """Return the nanoseconds by which the predictions' times may be late, the likeliest first."""
    zone_offsets = [0]
    if not comparison.has_timezone:
        offsets = range(-MAX_ZONE_OFFSET, MAX_ZONE_OFFSET + 1, ZONE_STEP)
        zone_offsets = sorted(offsets, key=lambda offset: (offset % HOUR != 0, offset % (HOUR // 2) != 0, abs(offset)))
    if comparison.has_time_convention:
        return zone_offsets
    return [lag for offset in zone_offsets for lag in (offset, offset + comparison.predictions.period)]


def _list_unit_factors(comparison: PredictionComparison) -> dict[str, float]:
    if comparison.has_unit:
        return {"W": 1.0}
    rows_per_hour = HOUR / comparison.predictions.period
    return {"W": 1.0, "kW": 1000.0, "Wh": rows_per_hour, "kWh": 1000 * rows_per_hour}


def _should_shift_predictions(comparison: PredictionComparison) -> bool:
    """Only the finer side can be averaged over intervals that are off its grid."""
    return comparison.predictions.period < comparison.period


def _build_shifter(comparison: PredictionComparison) -> Callable[[int, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Return a function from a lag and row indices to the truth and predictions that would then be paired."""
    shifts_predictions = _should_shift_predictions(comparison)
    signal = comparison.predictions if shifts_predictions else comparison.truth
    margin = MAX_ZONE_OFFSET + 2 * comparison.period
    running_sums = []
    for channel in signal.channels:
        times, watts = read_channel(signal.house, channel, comparison.times[0] - margin, comparison.times[-1] + margin)
        running_sums.append((times, np.r_[0, np.cumsum(watts)]))

    def compute_interval_means(starts: np.ndarray) -> np.ndarray:
        total = np.zeros(len(starts))
        for times, sums in running_sums:
            first, last = np.searchsorted(times, starts), np.searchsorted(times, starts + comparison.period)
            with np.errstate(invalid="ignore"):
                total += (sums[last] - sums[first]) / (last - first)
        return total

    def shift_rows(lag: int, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if lag == 0:
            return comparison.y_true[indices], comparison.y_pred[indices]
        if shifts_predictions:
            return comparison.y_true[indices], compute_interval_means(comparison.times[indices] + lag)
        return compute_interval_means(comparison.times[indices] - lag), comparison.y_pred[indices]

    return shift_rows


def _compute_relative_error(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return 1 - skill, or infinity if under half of the rows have both values or the truth is all zero."""
    errors = np.abs(y_true - y_pred)
    is_valid = ~np.isnan(errors)
    true_total = np.abs(y_true[is_valid]).sum(dtype=float)
    if 2 * is_valid.sum() < len(errors) or not true_total:
        return np.inf
    return float(errors[is_valid].sum(dtype=float) / true_total)
