"""The power of one appliance or mains over a time range, and its means on a grid."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from nilmbench.core.timestamps import SECOND, UNBOUNDED_TIME_RANGE
from nilmbench.data.alignment import load_summed_groups
from nilmbench.data.house import MAX_GAP_PERIODS, Channel, House
from nilmbench.data.store.parquet_store import ChannelSlice

# Readings up to this period can be a logger's samples. Slower ones are intervals, such as local days.
MAX_SAMPLE_PERIOD = 60 * SECOND


@dataclasses.dataclass(frozen=True)
class Grid:
    """Rows that start at `origin` plus a multiple of `period`, in nanoseconds since 1970 (UTC)."""

    period: int
    origin: int = 0

    def floor[T: (int, np.ndarray)](self, times: T) -> T:
        """Return the start of the row that contains each time."""
        return times - (times - self.origin) % self.period

    def is_subdivision_of(self, other: Grid) -> bool:
        """Return whether each row of `other` consists of whole rows of this grid."""
        return other.period % self.period == 0 and (other.origin - self.origin) % self.period == 0

    def find_common_grid(self, other: Grid) -> Grid | None:
        """Return the finest grid that both subdivide, or None if their rows never start together."""
        divisor = math.gcd(self.period, other.period)
        offset, remainder = divmod(other.origin - self.origin, divisor)
        if remainder:
            return None
        modulus = other.period // divisor
        row_count = offset * pow(self.period // divisor, -1, modulus) % modulus
        return Grid(self.period * modulus, self.origin + row_count * self.period)

    def __str__(self) -> str:
        text = f"every {self.period / SECOND:g} s"
        if self.origin:
            text += f", offset from UTC by {self.origin / SECOND:g} s"
        return text


@dataclasses.dataclass(frozen=True, eq=False)
class PowerSignal:
    """The sum of some channels of a house.

    Attributes:
        time_range: [start, end) in nanoseconds. No reading from `end` on is used.
        is_stored: A stored meter's readings are forward-filled over short gaps, as in a sweep. In a file whose rows are
            evenly spaced, a missing row stays missing.
    """

    house: House
    channels: Sequence[Channel]
    is_stored: bool
    time_range: tuple[int, int] = UNBOUNDED_TIME_RANGE

    @functools.cached_property
    def times(self) -> np.ndarray:
        """The times of the first channel's readings."""
        return ChannelSlice(self.house, self.channels[0], *self.time_range).times

    @property
    def period(self) -> int:
        """The median spacing of the slowest channel, in nanoseconds."""
        return max(channel.period for channel in self.channels)

    @property
    def fills_gaps(self) -> bool:
        """Whether a channel has a value between its readings: its last reading, or 0 W."""
        return any(channel.fills_gaps for channel in self.channels)

    @property
    def holds_samples(self) -> bool:
        """Whether the readings are samples, which can be averaged onto any grid, and not means of intervals."""
        return self.grid is None or (self.is_stored and self.period < MAX_SAMPLE_PERIOD)

    @functools.cached_property
    def grid(self) -> Grid | None:
        """The grid on which all readings lie, or None if they are unevenly spaced."""
        if not len(self.times) or self.channels[0].gap_kind == "hold":
            return None
        origin = int(self.times[0] % self.period)
        if np.any(self.times % self.period != origin):
            return None
        return Grid(self.period, origin)

    def resample(self, grid: Grid, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the start times and mean watts, each of shape (rows,), of the rows in [start, end) with a value."""
        # The margin lets a reading before `start` be forward-filled into the first row.
        margin = MAX_GAP_PERIODS * self.period + grid.period
        end = min(end, self.time_range[1])
        # Only the mains decides which rows are an outage: constant predictions are still predictions.
        keep_outages = not self.channels[0].is_mains
        times, watts = load_summed_groups(
            self.house, [self.channels], start - margin, end, grid.period, keep_outages=keep_outages, origin=grid.origin
        )
        has_value = times >= start
        if not self.is_stored and self.grid and not self.fills_gaps:
            last_reading = np.searchsorted(self.times, times + grid.period) - 1
            has_value &= (last_reading >= 0) & (self.times[last_reading] + self.period > times)
        return times[has_value], watts[has_value, 0]


def look_up_values(times: np.ndarray, values: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Return the value at each of `query_times`, or NaN where the sorted `times` lack it."""
    if not len(times):
        return np.full(len(query_times), np.nan)
    indices = np.searchsorted(times, query_times).clip(max=len(times) - 1)
    return np.where(times[indices] == query_times, values[indices], np.nan)
