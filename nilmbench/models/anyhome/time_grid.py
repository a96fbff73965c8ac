"""The network's time scales at a sampling period, and the regular grid of its input."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from nilmbench.core.timestamps import SECOND
from nilmbench.models.inputs import MainsSeries

BASELINE_MINUTES = (3, 9, 31, 91, 301)  # filter widths, from a kettle's pulse to a fridge's longest activation


@dataclasses.dataclass(frozen=True)
class TimeScales:
    """The sizes that depend on the sampling `period`, which is in nanoseconds."""

    period: int

    @property
    def minutes_per_row(self) -> float:
        return self.period / (60 * SECOND)

    @property
    def rows_per_day(self) -> float:
        return 24 * 60 / self.minutes_per_row

    @property
    def coarseness(self) -> float:
        """1 up to a period of a minute, then growing as rows become longer than the pulses that identify appliances."""
        return math.sqrt(max(self.minutes_per_row, 1))

    @property
    def resolves_switching(self) -> bool:
        """Whether rows are short enough to show single switching events, which self-training requires."""
        return self.minutes_per_row <= 2

    @property
    def fine_stride(self) -> int:
        """The number of rows in about a minute. If it exceeds 1, the U-Net has an extra level at the input period."""
        return max(round(1 / self.minutes_per_row), 1)

    @property
    def strides(self) -> tuple[int, ...]:
        """The downsampling factor from each U-Net level to the next. A row of the last level spans an hour or two."""
        if self.minutes_per_row < 2.5:
            strides = (4, 4, 4)
        elif self.minutes_per_row < 6:
            strides = (3, 3, 3)
        else:
            strides = (2, 2, 2)
        return (self.fine_stride, *strides) if self.fine_stride > 1 else strides

    @property
    def total_stride(self) -> int:
        """The number of input rows in one row of the last level."""
        return math.prod(self.strides)

    @property
    def window_rows(self) -> int:
        """The length of one training window."""
        return 8 * self.total_stride

    @property
    def baseline_widths(self) -> list[int]:
        """The odd widths, in rows, of the filters that estimate the local baselines of the mains."""
        return [
            max(int(minutes / self.minutes_per_row) | 1, 2 * index + 3)
            for index, minutes in enumerate(BASELINE_MINUTES)
        ]

    @property
    def margin_rows(self) -> int:
        """A multiple of `total_stride` that covers one side of the receptive field of the features and the network."""
        return (6 + math.ceil(self.baseline_widths[-1] / self.total_stride)) * self.total_stride


def iter_house_rows(series: MainsSeries) -> Iterator[np.ndarray]:
    """Yield each house's row indices, in time order."""
    for house in np.flatnonzero(np.bincount(series.houses)):
        rows = np.flatnonzero(series.houses == house)
        yield rows[np.argsort(series.times[rows], kind="stable")]


def compute_grid_indices(times: np.ndarray, scales: TimeScales) -> np.ndarray:
    """Return each row's index on a regular grid on which long gaps are shortened.

    A timestamp determines its index modulo `total_stride`, so a prediction does not depend on where the series starts.
    """
    ticks, stride = times // scales.period, scales.total_stride
    increments = np.maximum(np.diff(ticks), 1)
    increments = np.where(increments > 2 * stride, stride + increments % stride, increments)
    return ticks[0] % stride + np.r_[0, np.cumsum(increments)]


def fill_grid(mains: np.ndarray, grid_indices: np.ndarray, row_count: int) -> np.ndarray:
    """Return `row_count` float32 watts with `mains` at `grid_indices`. Gaps are forward-filled."""
    return np.repeat(mains.astype(np.float32), np.diff(np.r_[0, grid_indices[1:], row_count]))
