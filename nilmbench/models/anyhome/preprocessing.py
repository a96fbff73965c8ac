"""The training houses on a regular grid, with each appliance's standby power subtracted."""

import dataclasses

import numpy as np

from nilmbench.models.anyhome.time_grid import TimeScales, compute_grid_indices, fill_grid, iter_house_rows
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.training_set import LazyTrainingSet

MAX_READING_COUNT = 1 << 26  # of mains and submeters; above it, each house is subsampled
SUBSAMPLE_CHUNK_COUNT = 32
ACTIVE_WATTS = 8.0  # above standby
MAX_STANDBY_WATTS = 60.0


@dataclasses.dataclass(frozen=True)
class TrainingHouse:
    """One house's readings on the grid, in watts."""

    mains: np.ndarray  # (rows,)
    targets: np.ndarray  # (appliances, rows), above standby; NaN where missing
    standby_watts: np.ndarray  # (appliances,); NaN where the house has no such submeter


def prepare_houses(train: MainsSeries | LazyTrainingSet, scales: TimeScales) -> list[TrainingHouse]:
    """Return the houses that have a submeter reading, each padded to at least one window."""
    training_set = LazyTrainingSet.from_series(train)
    max_rows = MAX_READING_COUNT // (len(training_set.readers) * (1 + len(train.appliances)))
    houses = []
    for series in training_set:
        for rows in iter_house_rows(series):
            if house := _prepare_house(series, rows, max_rows, scales):
                houses.append(house)
    return houses


def _prepare_house(series: MainsSeries, rows: np.ndarray, max_rows: int, scales: TimeScales) -> TrainingHouse | None:
    rows = sample_chunks(_trim_unmetered_rows(rows, series.targets), max_rows)
    if len(rows) == 0:
        return None
    mains, targets = align_to_grid(series.times[rows], series.mains[rows].sum(axis=1), series.targets[rows], scales)
    if np.isnan(targets).all():
        return None
    standby_watts = np.array([_estimate_standby(watts) for watts in targets], np.float32)
    return TrainingHouse(mains, np.maximum(targets - standby_watts[:, None], 0), standby_watts)


def align_to_grid(
    times: np.ndarray, mains: np.ndarray, targets: np.ndarray, scales: TimeScales
) -> tuple[np.ndarray, np.ndarray]:
    """Return at least one window of forward-filled mains (rows,), and of targets (appliances, rows), NaN in gaps."""
    grid_indices = compute_grid_indices(times, scales)
    grid_mains = fill_grid(mains, grid_indices, max(grid_indices[-1] + 1, scales.window_rows))
    grid_targets = np.full((targets.shape[1], len(grid_mains)), np.nan, np.float32)
    grid_targets[:, grid_indices] = targets.T
    return grid_mains, grid_targets


def compute_median_standby(houses: list[TrainingHouse], min_house_count: int) -> np.ndarray:
    """Return each appliance's median standby watts, or 0 if fewer than `min_house_count` houses have the appliance.

    It is the lower median, because an overestimate costs more skill than an underestimate.
    """
    medians = []
    for standby_watts in np.array([house.standby_watts for house in houses]).T:
        metered = standby_watts[~np.isnan(standby_watts)]
        medians.append(np.quantile(metered, 0.5, method="lower") if len(metered) >= min_house_count else 0)
    return np.array(medians, np.float32)


def compute_typical_watts(houses: list[TrainingHouse]) -> np.ndarray:
    """Return each appliance's energy-weighted mean active power, as the median over houses; 0 if it is never active."""
    typical_watts = []
    for watts_by_house in zip(*(house.targets for house in houses), strict=True):
        active_by_house = [watts[watts > ACTIVE_WATTS].astype(float) for watts in watts_by_house]
        means = [watts @ watts / watts.sum() for watts in active_by_house if len(watts)]
        typical_watts.append(np.median(means) if means else 0)
    return np.array(typical_watts, np.float32)


def sample_chunks(rows: np.ndarray, max_rows: int) -> np.ndarray:
    """Return at most `max_rows` of `rows`, in evenly spaced contiguous chunks."""
    if len(rows) <= max_rows:
        return rows
    chunk_rows = max_rows // SUBSAMPLE_CHUNK_COUNT
    return np.concatenate([chunk[:chunk_rows] for chunk in np.array_split(rows, SUBSAMPLE_CHUNK_COUNT)])


def _trim_unmetered_rows(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the rows from a house's first submeter reading to its last."""
    is_metered = np.zeros(len(rows), bool)
    for watts in targets.T:
        is_metered |= ~np.isnan(watts[rows])
    if not is_metered.any():
        return rows[:0]
    return rows[is_metered.argmax() : len(rows) - is_metered[::-1].argmax()]


def _estimate_standby(watts: np.ndarray) -> float:
    if np.isnan(watts).all():
        return np.nan
    # The quartile is robust to days when the plug was off. If it is high, the appliance is active most of the time.
    low_quantile, quartile = np.nanquantile(watts, [0.02, 0.25])
    return max(quartile if quartile <= MAX_STANDBY_WATTS else low_quantile, 0)
