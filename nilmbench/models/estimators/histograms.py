"""Summaries of the targets of many houses, computed with one house in memory at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

MAX_READING_COUNT = 1 << 22  # per column, for clustering
# Each call starts a pass over the houses, and yields each one's inputs and its targets (rows, columns).
HouseIterator = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


class Histogram(NamedTuple):
    """The count of each distinct value. Meters round their readings, so it is far smaller than the rows."""

    values: np.ndarray  # ascending float64, without NaN
    counts: np.ndarray

    @classmethod
    def from_values(cls, column: np.ndarray) -> Histogram:
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        return cls(values.astype(float), counts)

    def merge_with(self, other: Histogram) -> Histogram:
        values, indices = np.unique(np.r_[self.values, other.values], return_inverse=True)
        return Histogram(values, np.bincount(indices, np.r_[self.counts, other.counts]).astype(np.int64))

    def select_values(self, mask: np.ndarray) -> Histogram:
        return Histogram(self.values[mask], self.counts[mask])

    @property
    def row_count(self) -> int:
        return int(self.counts.sum())

    def mean(self) -> float:
        """Return the mean, or 0 if there are no rows."""
        return float(self.values @ self.counts) / max(self.row_count, 1)

    def median(self) -> float:
        """Return the median, or 0 if there are no rows."""
        if self.row_count == 0:
            return 0.0
        middle = np.searchsorted(self.counts.cumsum(), [(self.row_count - 1) // 2, self.row_count // 2], side="right")
        return float(self.values[middle].mean())


def compute_target_histograms(houses: HouseIterator) -> tuple[list[Histogram], int]:
    """Return a histogram for each column of the targets, and the total number of rows."""
    histograms: list[Histogram] = []
    row_count = 0
    for _, targets in houses():
        house_histograms = [Histogram.from_values(column) for column in targets.T]
        if histograms:
            histograms = list(map(Histogram.merge_with, histograms, house_histograms, strict=True))
        else:
            histograms = house_histograms
        row_count += len(targets)
    return histograms, row_count


def collect_readings_above(threshold: float, houses: HouseIterator) -> list[np.ndarray]:
    """Return each column's readings above `threshold` watts, in order, decimated to about `MAX_READING_COUNT`."""
    counts = np.sum([(targets > threshold).sum(axis=0) for _, targets in houses()], axis=0)
    strides = np.maximum(-(-counts // MAX_READING_COUNT), 1)
    chunks_by_column: list[list[np.ndarray]] = [[] for _ in strides]
    for _, targets in houses():
        for chunks, column, stride in zip(chunks_by_column, targets.T, strides, strict=True):
            chunks.append(column[column > threshold][::stride].astype(float))
    return [np.concatenate(chunks) for chunks in chunks_by_column]
