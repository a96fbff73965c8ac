"""Sliding windows over a series, gathered on demand.

No window crosses a gap or a house boundary: each section is padded by repeating its first and last rows.
"""

from collections.abc import Callable, Iterator

import numpy as np

from nilmbench.models.inputs import MainsSeries
from nilmbench.models.training_set import LazyTrainingSet

CHUNK_VALUES = 1 << 21  # the number of window values that are gathered at once
WINDOWS_PER_ROW = 4  # the overlap in sequence-to-sequence prediction

WindowPredictor = Callable[[np.ndarray], np.ndarray]  # takes row indices of shape (windows, window_rows)


class WindowIndexer:
    """Maps the index of a window's centre row to the indices of all its rows."""

    def __init__(self, series: MainsSeries, window_rows: int) -> None:
        self.series = series
        self.window_rows = window_rows
        sections = series.sections
        self.section_edges = np.flatnonzero(np.r_[True, sections[1:] != sections[:-1], True])

    def get_indices(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the windows' row indices, and a mask that is false for padding. Both are (windows, window_rows)."""
        end_edges = np.searchsorted(self.section_edges, centres, side="right")[:, None]
        unclipped = centres[:, None] + (np.arange(self.window_rows) - self.window_rows // 2)
        indices = unclipped.clip(self.section_edges[end_edges - 1], self.section_edges[end_edges] - 1)
        return indices, indices == unclipped

    def get_mains(self, indices: np.ndarray) -> np.ndarray:
        """Return the first mains column at `indices`, as float32 watts."""
        return self.series.mains[:, 0][indices].astype(np.float32, copy=False)

    def iter_chunks(self, centres: np.ndarray) -> Iterator[np.ndarray]:
        """Split `centres` into chunks whose windows have at most CHUNK_VALUES values."""
        chunk_size = max(1, CHUNK_VALUES // self.window_rows)
        return (centres[start : start + chunk_size] for start in range(0, len(centres), chunk_size))

    def predict_points(self, predict: WindowPredictor) -> np.ndarray:
        """Predict each row from the window centred on it. `predict` returns (windows, appliances)."""
        chunks = self.iter_chunks(np.arange(len(self.series)))
        return np.concatenate([predict(self.get_indices(centres)[0]) for centres in chunks])

    def predict_blended(self, predict: WindowPredictor, appliance_count: int) -> np.ndarray:
        """Predict each row as the triangular-weighted mean of the windows that cover it.

        `predict` returns (windows, window_rows, appliances). The result is (rows, appliances).
        """
        series = self.series
        # Centres are aligned to the timestamps, so that the chunking of a long series does not affect the result.
        stride_indices = series.times // (series.period * _get_stride(self.window_rows))
        all_centres = np.union1d(np.flatnonzero(np.diff(stride_indices)) + 1, self.section_edges[:-1])
        half_width = self.window_rows // 2
        triangular_weights = half_width + 1.0 - np.abs(np.arange(self.window_rows) - half_width)
        weighted_sums = np.zeros((len(series), appliance_count))
        total_weights = np.zeros(len(series))
        for centres in self.iter_chunks(all_centres):
            indices, is_in_section = self.get_indices(centres)
            weights = triangular_weights * is_in_section
            np.add.at(weighted_sums, indices, predict(indices) * weights[..., None])
            np.add.at(total_weights, indices, weights)
        return weighted_sums / total_weights[:, None]


def get_receptive_field(window_rows: int, gives: str) -> int:
    """Return the largest distance in rows between a prediction and an input that affects it."""
    return window_rows // 2 if gives == "point" else window_rows + _get_stride(window_rows)


def _get_stride(window_rows: int) -> int:
    return max(1, window_rows // WINDOWS_PER_ROW)


def find_metered_rows(series: MainsSeries) -> np.ndarray:
    """Return the indices of the rows that have a target for at least one appliance, in the narrowest signed dtype."""
    return np.flatnonzero(~np.isnan(series.targets).all(axis=1)).astype(np.min_scalar_type(-len(series) - 1))


def group_metered_appliances(train: MainsSeries | LazyTrainingSet) -> list[list[int]]:
    """Group the target columns by the set of houses in which they are metered.

    An estimator that rejects NaN trains only on rows that have all its targets. Fitting one for each group avoids
    dropping the houses that lack an appliance.
    """
    house_masks = [_encode_metered_houses(series) for series in LazyTrainingSet.from_series(train)]
    groups: dict[tuple[bytes, ...], list[int]] = {}
    for column, column_masks in enumerate(zip(*house_masks, strict=True)):
        groups.setdefault(column_masks, []).append(column)
    return list(groups.values())


def _encode_metered_houses(series: MainsSeries) -> list[bytes]:
    """Return, for each target column, a hashable mask of the houses that have a reading."""
    return [np.bincount(series.houses[~np.isnan(watts)]).astype(bool).tobytes() for watts in series.targets.T]
