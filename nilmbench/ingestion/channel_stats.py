"""Statistics that are collected for validation while each meter's readings are written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nilmbench.core.timestamps import HOUR
from nilmbench.data.house import Channel
from nilmbench.data.intervals import Intervals
from nilmbench.ingestion.external_sort import SortStats
from nilmbench.ingestion.unit_conversion import PowerChunk, is_counter, is_energy

OUT_OF_RANGE_WATTS = 999_999  # no building's meter reads this, but overflows and missing-value markers do
MAX_TYPICAL_WATTS = 50_000  # more than a domestic supply can deliver
JUMP_RATIO = 20  # of a counter's power in one row to that of the adjacent rows
HEAD_ROWS = 4096
SAMPLE_ROWS = 512  # per chunk


@dataclass(frozen=True)
class HourlyMeans:
    """The mean power in each hour that has readings.

    Attributes:
        hours: Hours since the epoch, ascending.
        watts: The mean power in each hour.
        weights: For a part, its reading count or covered ns in each hour. For a channel, the covered fraction.
    """

    hours: np.ndarray
    watts: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_readings(cls, times: np.ndarray, watts: np.ndarray) -> HourlyMeans:
        """Average instantaneous readings at sorted `times` in ns."""
        edges = np.arange(times[0] // HOUR, times[-1] // HOUR + 1) * HOUR
        starts = np.unique(np.searchsorted(times, edges))
        row_counts = np.diff(starts, append=len(times))
        return cls(times[starts] // HOUR, np.add.reduceat(watts, starts) / row_counts, row_counts)

    @classmethod
    def from_intervals(cls, intervals: Intervals, watts: np.ndarray) -> HourlyMeans:
        """Average readings that each last for one of `intervals`, weighted by duration."""
        edges = np.arange(intervals.starts[0] // HOUR, intervals.ends[-1] // HOUR + 2) * HOUR
        coverage = intervals.compute_bin_coverage(edges)
        is_covered = coverage > 0
        means = intervals.compute_bin_means(watts, edges)
        return cls(edges[:-1][is_covered] // HOUR, means[is_covered], coverage[is_covered])

    @classmethod
    def merge_parts(cls, parts: Sequence[HourlyMeans], nanoseconds_per_weight: float) -> HourlyMeans:
        """Combine the means of a channel's parts, and convert their weights to fractions of an hour."""
        hours, indices = np.unique(np.concatenate([part.hours for part in parts]), return_inverse=True)
        weights = np.bincount(indices, np.concatenate([part.weights for part in parts]))
        sums = np.bincount(indices, np.concatenate([part.watts * part.weights for part in parts]))
        return cls(hours, sums / weights, weights * nanoseconds_per_weight / HOUR)


@dataclass
class ChannelStats:
    """Running statistics of one meter, before and after the conversion to watts."""

    unit: str | None = None  # of the source

    # In the source's unit:
    rise_count: int = 0
    fall_count: int = 0
    repeat_count: int = 0
    hourly_rise: float = 0.0  # the mean increase per hour in `raw_head`
    raw_min: float = np.inf
    raw_min_count: int = 0  # counted only if `raw_min` is negative
    negative_count: int = 0
    raw_head: np.ndarray = field(default_factory=lambda: np.empty(0))  # the first rows
    # Only if that unit is not W:
    raw_max: float = -np.inf
    raw_sum: float = 0.0
    raw_count: int = 0

    # In watts:
    duration_change_count: int = 0  # energy rows whose inferred duration differs from that of the previous row
    out_of_range_count: int = 0
    first_out_of_range_time: int = 0
    first_out_of_range_watts: float = 0.0
    is_out_of_range_constant: bool = True
    is_all_out_of_range: bool = False  # such rows are retained, so that validation can suggest other units
    peak_watts: float = -np.inf
    head: PowerChunk = field(default_factory=lambda: PowerChunk(np.empty(0, np.int64), np.empty(0)))
    sample: np.ndarray = field(default_factory=lambda: np.empty(0))  # from every chunk

    @property
    def is_in_watts(self) -> bool:
        """Whether the source's unit is W, stated or assumed."""
        return self.unit in (None, "W")

    def record_raw(self, chunk: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Update the statistics with sorted (times in ns, values in `unit`), and return `chunk` unchanged."""
        times, values = chunk
        minimum = values.min()
        if np.isnan(minimum):
            is_valid = ~np.isnan(values)
            times, values = times[is_valid], values[is_valid]
            minimum = values.min(initial=np.inf)
        rise_count = int(np.count_nonzero(values[1:] > values[:-1]))
        fall_count = int(np.count_nonzero(values[1:] < values[:-1]))
        self.rise_count += rise_count
        self.fall_count += fall_count
        self.repeat_count += max(0, len(values) - 1 - rise_count - fall_count)
        if minimum < self.raw_min:
            self.raw_min = float(minimum)
            self.raw_min_count = 0
        if minimum < 0:
            self.negative_count += int(np.count_nonzero(values < 0))
            self.raw_min_count += int(np.count_nonzero(values == self.raw_min))
        if not self.is_in_watts:
            self.raw_max = max(self.raw_max, float(values.max(initial=-np.inf)))
            self.raw_sum += float(values.sum())
            self.raw_count += len(values)
        if not len(self.raw_head) and len(values) > 1:
            self.raw_head = values[:HEAD_ROWS].copy()
            duration = times[len(self.raw_head) - 1] - times[0]
            self.hourly_rise = float(np.diff(self.raw_head).clip(0).sum() * (HOUR / duration))
        return chunk

    def record_power(self, power: PowerChunk) -> PowerChunk:
        """Update the statistics with `power`, and return the rows to store: those that are not NaN or out of range."""
        limit: float | np.ndarray = OUT_OF_RANGE_WATTS
        if is_counter(self.unit):
            limit = _get_jump_limits(power.watts)
        elif is_energy(self.unit) and power.end_times is not None:
            durations = power.end_times - power.times
            ratios = durations[1:] / durations[:-1]
            self.duration_change_count += int(np.count_nonzero((ratios > 1.45) | (ratios < 1 / 1.45)))
        if not (power.watts.min() > -np.min(limit) and power.watts.max() < np.min(limit)):
            power = self._drop_out_of_range(power, limit)
        if len(self.head.times) < HEAD_ROWS:
            new_rows = power[: HEAD_ROWS - len(self.head.times)]
            self.head = PowerChunk(np.r_[self.head.times, new_rows.times], np.r_[self.head.watts, new_rows.watts])
        self.peak_watts = max(self.peak_watts, float(power.watts.max(initial=-np.inf)))
        sample = power.watts
        if len(sample) > SAMPLE_ROWS:  # at random: a fixed stride can miss all but one phase of a periodic load
            sample = sample[np.random.default_rng(0).integers(len(sample), size=SAMPLE_ROWS)]
        self.sample = np.r_[self.sample, sample]
        return power

    def _drop_out_of_range(self, power: PowerChunk, limit: float | np.ndarray) -> PowerChunk:
        out_of_range = power[np.abs(power.watts) >= limit]
        in_range = power[np.abs(power.watts) < limit]
        if len(out_of_range.times):
            if not len(in_range.times) and not len(self.sample):
                self.is_all_out_of_range = True
            if not self.out_of_range_count:
                self.first_out_of_range_time = int(out_of_range.times[0])
                self.first_out_of_range_watts = float(out_of_range.watts[0])
            self.out_of_range_count += len(out_of_range.times)
            self.is_out_of_range_constant &= bool((out_of_range.watts == self.first_out_of_range_watts).all())
        return out_of_range if self.is_all_out_of_range and not len(in_range.times) else in_range


def _get_jump_limits(watts: np.ndarray) -> np.ndarray:
    """Return the power above which each row of a counter is an isolated jump, such as a meter exchange causes."""
    padded = np.pad(np.nan_to_num(watts), 1)
    neighbours = np.maximum(padded[:-2], padded[2:])
    if len(watts) < 2 or np.count_nonzero(watts > MAX_TYPICAL_WATTS) > max(3, 0.01 * len(watts)):  # a large building
        return np.full(len(watts), OUT_OF_RANGE_WATTS)
    return np.clip(JUMP_RATIO * neighbours, MAX_TYPICAL_WATTS, OUT_OF_RANGE_WATTS)


@dataclass(frozen=True)
class WrittenChannel:
    """A channel whose parts are written, with the statistics that validation needs."""

    channel: Channel
    hourly: HourlyMeans
    stats: ChannelStats
    sort_stats: SortStats
    file_count: int  # of source files
    overlapping_files: tuple[Path, ...]  # two source files that cover the same time, or empty


def compute_submetered_fraction(meters: Sequence[WrittenChannel]) -> float | None:
    """Return the submeters' energy as a fraction of that of the mains, or None if either is absent.

    Only hours in which the mains has about as much coverage as each submeter are compared.
    """
    mains = [meter for meter in meters if meter.channel.is_mains]
    if not mains or len(mains) == len(meters):
        return None
    hours = mains[0].hourly.hours
    energy = np.zeros((2, len(hours)))  # submeters, mains
    is_comparable = np.ones(len(hours), bool)
    for meter in meters:
        _, indices, mains_indices = np.intersect1d(meter.hourly.hours, hours, assume_unique=True, return_indices=True)
        coverage = meter.hourly.weights[indices]
        mains_coverage = mains[0].hourly.weights[mains_indices]
        hourly_energy = meter.hourly.watts[indices] * np.minimum(coverage, mains_coverage)
        energy[int(meter.channel.is_mains), mains_indices] += hourly_energy
        if meter.channel.gap_kind != "hold":
            is_comparable[mains_indices] &= coverage < mains_coverage + 0.2
    submetered, total = energy[:, is_comparable].sum(axis=1)
    return float(submetered / total) if total > 0 else None
