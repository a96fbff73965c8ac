"""Sorted, disjoint time intervals, and their overlap with the bins of a grid."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Intervals:
    """Sorted, disjoint intervals [start, end), as two int64 arrays of nanoseconds. `&` is the intersection."""

    starts: np.ndarray
    ends: np.ndarray

    def __getitem__(self, selector: np.ndarray | slice) -> Intervals:
        return Intervals(self.starts[selector], self.ends[selector])

    def __and__(self, other: Intervals) -> Intervals:
        first_overlaps = np.searchsorted(other.ends, self.starts, "right")
        counts = np.maximum(np.searchsorted(other.starts, self.ends) - first_overlaps, 0)
        left = np.repeat(np.arange(len(counts)), counts)
        right = np.arange(len(left)) + np.repeat(first_overlaps - (np.cumsum(counts) - counts), counts)
        return Intervals(
            np.maximum(self.starts[left], other.starts[right]), np.minimum(self.ends[left], other.ends[right])
        )

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    def merge_adjacent(self) -> Intervals:
        """Merge each interval that ends where the next one starts."""
        gap_indices = np.flatnonzero(self.ends[:-1] < self.starts[1:])
        starts = np.r_[self.starts[:1], self.starts[gap_indices + 1]]
        return Intervals(starts, np.r_[self.ends[gap_indices], self.ends[-1:]])

    def get_complement(self, start: int, end: int) -> Intervals:
        """Return the parts of [start, end) that no interval covers."""
        gaps = Intervals(np.r_[start, self.ends].clip(start, end), np.r_[self.starts, end].clip(start, end))
        return gaps[gaps.lengths > 0]

    def find_containing(self, times: np.ndarray) -> np.ndarray:
        """Return the index of the interval that contains each of `times`, or -1."""
        indices = np.searchsorted(self.starts, times, "right") - 1
        return np.where(times < np.r_[self.ends, 0][indices], indices, -1)

    def mask_contained(self, times: np.ndarray) -> np.ndarray:
        """Return whether an interval contains each of the sorted `times`. It is fast for few intervals."""
        boundaries = np.searchsorted(times, np.column_stack([self.starts, self.ends]).ravel())
        run_lengths = np.diff(boundaries, prepend=0, append=len(times))
        return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)

    def compute_bin_coverage(self, edges: np.ndarray) -> np.ndarray:
        """Return the covered nanoseconds of each bin. `edges` has shape (bins + 1,)."""
        started_counts = np.searchsorted(self.starts, edges)
        remaining_durations = np.maximum(np.r_[0, self.ends][started_counts] - edges, 0)
        return np.diff(np.r_[0, np.cumsum(self.lengths)][started_counts] - remaining_durations)

    def compute_bin_means(self, values: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return each bin's time-weighted mean of `values` (one per interval), or NaN if no interval overlaps it."""
        coverage = self.compute_bin_coverage(edges)
        means = np.where(coverage > 0, 0.0, np.nan)

        # The interval that contains each bin's start.
        containing_indices = self.find_containing(edges[:-1])
        bins = np.flatnonzero(containing_indices >= 0)
        indices = containing_indices[bins]
        weights = (np.minimum(self.ends[indices], edges[bins + 1]) - edges[bins]) / coverage[bins]
        means[bins] = values[indices] * weights

        # The intervals that start inside a bin.
        indices = np.arange(*np.searchsorted(self.starts, [edges[0], edges[-1]]))
        bins = np.searchsorted(edges, self.starts[indices], "right") - 1
        starts_inside = self.starts[indices] > edges[bins]
        indices, bins = indices[starts_inside], bins[starts_inside]
        weights = (np.minimum(self.ends[indices], edges[bins + 1]) - self.starts[indices]) / coverage[bins]
        return means + np.bincount(bins, values[indices] * weights, len(means))
