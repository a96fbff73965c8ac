"""Conversion of a meter's sorted power or energy values to watts."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import HOUR, SECOND
from nilmbench.data.house import MAX_GAP_PERIODS, Meter

UNITS = {"W": 1.0, "kW": 1e3, "Wh": 1.0, "kWh": 1e3, "Wh-counter": 1.0, "kWh-counter": 1e3}  # to W or Wh
NEIGHBOUR_COUNT = 4  # the rows on each side whose spacing determines a row's duration


def is_energy(unit: str | None) -> bool:
    """Return whether `unit` is energy, per row or cumulative."""
    return "Wh" in (unit or "")


def is_counter(unit: str | None) -> bool:
    """Return whether `unit` is cumulative energy."""
    return (unit or "").endswith("-counter")


def scale_values(values: np.ndarray, factor: float) -> np.ndarray:
    """Return `values * factor`, rounded to 9 decimals so that 1.001 kW is exactly 1001 W at a threshold."""
    return values if factor == 1 else np.round(values * factor, 9)


@dataclass(frozen=True)
class PowerChunk:
    """Consecutive readings of a meter, with times in ns. NaN in `watts` marks a row without a reading."""

    times: np.ndarray
    watts: np.ndarray
    end_times: np.ndarray | None = None  # the end of each row's interval, for a meter that holds or measures energy

    def __getitem__(self, rows: np.ndarray | slice) -> PowerChunk:
        return PowerChunk(self.times[rows], self.watts[rows], None if self.end_times is None else self.end_times[rows])


def to_power(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], meter: Meter, stamped_at_end: bool, interval: int | None = None
) -> Iterator[PowerChunk]:
    """Convert sorted (times in ns, values in `meter.unit`) to watts at the start of each interval.

    `interval` is each row's duration in ns, 0 if each row lasts until the next, or None to infer it from the spacing.
    Neither it nor `stamped_at_end` applies to a counter, whose readings are instants.
    Raises NilmbenchError if most rows are closer together than `interval`.
    """
    factor, is_held = UNITS[meter.unit or "W"], meter.gap_kind == "hold"
    if not is_energy(meter.unit) and not is_held and not stamped_at_end and interval is None:
        yield from (PowerChunk(times, scale_values(values, factor)) for times, values in chunks)
        return
    for times, values, chunk_rows in _pad_chunks(chunks):
        if is_counter(meter.unit):
            power = _convert_counter(times, values * factor, is_held)
        elif is_energy(meter.unit):
            power = _convert_interval_energy(times, values * factor, stamped_at_end, interval)
        elif is_held and not stamped_at_end:
            power = PowerChunk(times, scale_values(values, factor), np.r_[times[1:], times[-1] + 1])
        else:
            durations = _get_durations(times, stamped_at_end, 0 if is_held else interval)
            starts = times - durations if stamped_at_end else times
            has_end_times = is_held or interval is not None
            power = PowerChunk(starts, scale_values(values, factor), starts + durations if has_end_times else None)
        yield power[chunk_rows]


def _pad_chunks(chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
    """Yield each chunk padded with rows of the adjacent chunks, and the slice that removes the padding."""
    margin = 2 * NEIGHBOUR_COUNT + 1
    empty_chunk = np.empty(0, np.int64), np.empty(0)
    previous_times, previous_values = empty_chunk
    for (times, values), (next_times, next_values) in itertools.pairwise(itertools.chain(chunks, [empty_chunk])):
        chunk_rows = slice(len(previous_times), len(previous_times) + len(times))
        padded_times = np.r_[previous_times, times, next_times[:margin]]
        padded_values = np.r_[previous_values, values, next_values[:margin]]
        yield padded_times, padded_values, chunk_rows
        previous_times = padded_times[: chunk_rows.stop][-margin:]
        previous_values = padded_values[: chunk_rows.stop][-margin:]


def _compute_running_median(steps: np.ndarray) -> np.ndarray:
    """Return the running median of `steps`, which ignores a gap but follows a change of interval without lag."""
    from scipy.ndimage import median_filter

    if len(steps) <= 2 * NEIGHBOUR_COUNT:
        return np.full(len(steps), np.quantile(steps, 0.5, method="lower"))
    # A few steps at either end may have a different interval, but a single long step there is a gap.
    return median_filter(steps.astype(float), 2 * NEIGHBOUR_COUNT + 1, mode="mirror").astype(np.int64)


def _get_durations(times: np.ndarray, stamped_at_end: bool, interval: int | None) -> np.ndarray:
    """Return each row's duration in ns. No row overlaps its neighbour."""
    if len(times) < 2:
        return np.full(len(times), interval or 1)
    steps = np.diff(times)
    if interval:
        if np.median(steps) < 0.9 * interval:
            raise NilmbenchError(
                f"--interval is {interval / SECOND:g} s, but the rows are {np.median(steps) / SECOND:g} s apart, so "
                "their intervals would overlap. Give a shorter --interval, or omit it."
            )
        durations = np.minimum(steps, interval)
    elif interval == 0:
        durations = steps
    else:
        median_steps = _compute_running_median(steps)
        is_regular = steps <= 1.5 * median_steps
        if len(steps) > 2:  # three consecutive equal steps are a different interval, not three gaps
            is_steady = np.convolve((steps[2:] == steps[1:-1]) & (steps[1:-1] == steps[:-2]), [1, 1, 1]) > 0
            is_regular |= is_steady & (steps > MAX_GAP_PERIODS * median_steps)
        durations = np.where(is_regular, steps, median_steps)
    if stamped_at_end:
        return np.r_[interval or durations[0], durations]
    return np.r_[durations, interval or durations[-1]]


def _convert_interval_energy(
    times: np.ndarray, watt_hours: np.ndarray, stamped_at_end: bool, interval: int | None
) -> PowerChunk:
    if len(times) < 2 and not interval:
        return PowerChunk(times, np.full(len(times), np.nan), times + 1)
    durations = _get_durations(times, stamped_at_end, interval)
    starts = times - durations if stamped_at_end else times
    return PowerChunk(starts, np.round(watt_hours * (HOUR / durations), 9), starts + durations)


def _convert_counter(times: np.ndarray, watt_hours: np.ndarray, is_held: bool) -> PowerChunk:
    """Differentiate a counter. A reset is a gap, and so is a long step unless `is_held`."""
    watts = np.full(len(times), np.nan)
    if len(times) > 1:
        steps, rises = np.diff(times), np.round(np.diff(watt_hours), 6)
        is_gap = rises < 0
        # The recovery of a counter that dropped for one row is not consumption.
        is_gap[1:] |= (rises[:-1] < 0) & (watt_hours[2:] >= watt_hours[:-2])
        if not is_held:
            is_gap |= steps > MAX_GAP_PERIODS * _compute_running_median(steps)
        watts[:-1] = np.where(is_gap, np.nan, np.round(rises * (HOUR / steps), 9))
    return PowerChunk(times, watts, np.r_[times[1:], times[-1] + 1])
