"""Data augmentation: one house's background load, plus warped appliance traces of any house, plus distractor loads."""

from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import ndimage

from nilmbench.models.anyhome.distractor_loads import add_distractor_load, draw_log_normal, draw_log_uniform
from nilmbench.models.anyhome.preprocessing import TrainingHouse
from nilmbench.models.anyhome.time_grid import TimeScales

SMALL_LOAD_WATTS = 200.0  # motors and electronics, whose power varies more than that of heaters, which a socket limits


class AugmentationConfig(NamedTuple):
    """The strength of the augmentation. A sigma is the standard deviation of the logarithm of a random factor."""

    unmodified_fraction: float  # of the windows, which are used as measured
    keep_probability: float  # in the other windows, that an appliance's trace is not replaced
    activation_probability: float  # that a donor trace is drawn to contain an activation
    duration_sigma: float  # for the durations of an appliance's phases
    power_sigma: float  # for an appliance's watts
    background_sigma: float  # for the rest of the mains; it also scales the shift of the base load
    noise_scale: float  # 1 for the typical difference between a current clamp and a plug meter
    distractors_per_hour: float


UNSEEN_HOUSE_AUGMENTATION = AugmentationConfig(
    unmodified_fraction=0.0,
    keep_probability=0.05,
    activation_probability=0.6,
    duration_sigma=0.45,
    power_sigma=0.13,
    background_sigma=0.25,
    noise_scale=1.0,
    distractors_per_hour=0.8,
)
SAME_HOUSE_AUGMENTATION = AugmentationConfig(
    unmodified_fraction=0.4,
    keep_probability=0.4,
    activation_probability=0.4,
    duration_sigma=0.1,
    power_sigma=0.02,
    background_sigma=0.08,
    noise_scale=0.3,
    distractors_per_hour=0.18,
)


class HouseMixer:
    """Generates augmented training windows.

    Args:
        houses: The source of the backgrounds and the donor traces.
        thresholds: The watts (appliances, 2) above which each appliance is active, and in its high-power state.
        config: The strength of the augmentation.
        scales: The time scales.
        window_count: The number of windows whose sources are drawn.
        rng: Used both here and in each call of `generate_windows`.
    """

    def __init__(
        self,
        houses: list[TrainingHouse],
        thresholds: np.ndarray,
        config: AugmentationConfig,
        scales: TimeScales,
        window_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.thresholds = thresholds
        self.config = config
        self.scales = scales
        self.rng = rng
        self.mains = np.concatenate([house.mains for house in houses])
        self.targets = np.concatenate([house.targets for house in houses], axis=1)
        self.house_offsets = np.cumsum([0, *(len(house.mains) for house in houses)])
        self.window_starts = self._draw_window_starts(houses, window_count)
        self.donor_ranges = np.stack(
            [self._draw_donor_ranges(houses, appliance, window_count) for appliance in range(len(thresholds))], axis=1
        )

    def generate_windows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the mains (windows, rows) and targets (windows, rows, appliances) of windows `start` to `stop`."""
        rows = self.window_starts[start:stop, None] + np.arange(self.scales.window_rows)
        mains = self.mains[rows]
        targets = np.ascontiguousarray(self.targets[:, rows].transpose(1, 0, 2))
        _augment_windows(
            mains,
            targets,
            self.targets,
            self.donor_ranges[start:stop],
            self.thresholds,
            self.config,
            self.scales.minutes_per_row,
            self.rng,
        )
        return mains, np.ascontiguousarray(targets.transpose(0, 2, 1))

    def _draw_window_starts(self, houses: list[TrainingHouse], window_count: int) -> np.ndarray:
        """Return each window's first row. Hours of high activity are oversampled, as they hold the hard examples."""
        window_rows = self.scales.window_rows
        starts = np.empty(window_count, np.int64)
        # More than a month of one house adds little information about other houses.
        house_weights = np.sqrt(np.minimum(np.diff(self.house_offsets), 30 * self.scales.rows_per_day))
        house_indices = self._draw_indices(house_weights, window_count)
        for house_index in np.unique(house_indices):
            house, is_selected = houses[house_index], house_indices == house_index
            changes = np.minimum(np.abs(np.diff(house.mains, prepend=house.mains[0])), 1000, dtype=float)
            activity = ndimage.uniform_filter1d(changes, window_rows // 2).clip(min=1e-3)
            is_metered = ~np.isnan(house.targets).all(axis=0)
            centers = self._draw_indices((activity + 0.3 * activity.mean()) * is_metered, is_selected.sum())
            house_starts = np.clip(centers - window_rows // 2, 0, len(activity) - window_rows)
            starts[is_selected] = self.house_offsets[house_index] + house_starts
        return starts

    def _draw_donor_ranges(self, houses: list[TrainingHouse], appliance: int, window_count: int) -> np.ndarray:
        """Return the start and stop rows (windows, 2) of the appliance's donor traces; empty if it is never active."""
        ranges = np.zeros((window_count, 2), np.int64)
        high_rows = [np.flatnonzero(house.targets[appliance] > self.thresholds[appliance, 1]) for house in houses]
        if not any(map(len, high_rows)):
            return ranges
        house_weights = np.sqrt([min(len(rows) * self.scales.minutes_per_row, 300) for rows in high_rows])
        house_indices = self._draw_indices(house_weights, window_count)
        for house_index in np.unique(house_indices):
            windows = np.flatnonzero(house_indices == house_index)
            metered_rows = np.flatnonzero(~np.isnan(houses[house_index].targets[appliance]))
            needs_activation = self.rng.random(len(windows)) < self.config.activation_probability
            high_anchors = self.rng.choice(high_rows[house_index], len(windows))
            uniform_anchors = self.rng.choice(metered_rows, len(windows))
            anchors = np.where(needs_activation, high_anchors, uniform_anchors)
            starts = np.maximum(anchors - self.rng.integers(self.scales.window_rows, size=len(windows)), 0)
            ranges[windows, 0] = self.house_offsets[house_index] + starts
            ranges[windows, 1] = self.house_offsets[house_index + 1]
        return ranges

    def _draw_indices(self, weights: np.ndarray, count: int) -> np.ndarray:
        return self.rng.choice(len(weights), count, p=weights / weights.sum())


@njit(cache=True)
def _augment_windows(
    mains_windows: np.ndarray,
    target_windows: np.ndarray,
    donor_targets: np.ndarray,
    donor_ranges: np.ndarray,
    thresholds: np.ndarray,
    config: AugmentationConfig,
    minutes_per_row: float,
    rng: np.random.Generator,
) -> None:
    """Augment `mains_windows` (windows, rows) and `target_windows` (windows, appliances, rows) in place."""
    for window in range(len(mains_windows)):
        if rng.random() < config.unmodified_fraction:
            continue
        mains = mains_windows[window]
        _extract_background(mains, target_windows[window], config, rng)
        for appliance, target in enumerate(target_windows[window]):
            start, stop = donor_ranges[window, appliance, 0], donor_ranges[window, appliance, 1]
            # An unmetered appliance is still in the background, where a second one would be confused with it.
            is_replaceable = stop > start and _compute_missing_fraction(target) < 0.2
            if is_replaceable and rng.random() > config.keep_probability:
                donor = donor_targets[appliance, start:stop]
                trace = _warp_trace(donor, len(target), thresholds[appliance], config, rng)
                _add_donor_trace(mains, target, trace, config, rng)
            else:
                gain = draw_log_normal(config.power_sigma, rng)
                for row in range(len(target)):
                    target[row] *= gain
                    mains[row] += target[row] if target[row] > 0 else 0
        distractor_count = 2 * rng.random() * config.distractors_per_hour * len(mains) * minutes_per_row / 60
        for _ in range(int(distractor_count + rng.random())):  # stochastic rounding
            add_distractor_load(mains, minutes_per_row, rng)
        noise_watts = config.noise_scale * draw_log_uniform(0.3, 8.0, rng)
        for row in range(len(mains)):
            mains[row] += noise_watts * rng.standard_normal()


@njit(cache=True)
def _extract_background(
    mains: np.ndarray, targets: np.ndarray, config: AugmentationConfig, rng: np.random.Generator
) -> None:
    """Subtract `targets` from `mains`, scale the rest, and shift its base load, which must not predict the targets."""
    gain = draw_log_normal(config.background_sigma, rng)
    base_load = np.inf
    for row in range(len(mains)):
        for target in targets:
            mains[row] -= target[row] if target[row] > 0 else 0
        mains[row] = max(mains[row], 0) * gain
        base_load = min(base_load, mains[row])
    shift = 4 * config.background_sigma * (draw_log_uniform(20.0, 700.0, rng) - 20 - rng.random() * base_load)
    for row in range(len(mains)):
        mains[row] += shift


@njit(cache=True)
def _compute_missing_fraction(target: np.ndarray) -> float:
    missing_count = 0
    for watts in target:
        missing_count += np.isnan(watts)
    return missing_count / len(target)


@njit(cache=True)
def _add_donor_trace(
    mains: np.ndarray, target: np.ndarray, trace: np.ndarray, config: AugmentationConfig, rng: np.random.Generator
) -> None:
    # A current clamp measures apparent power: slightly more than a plug meter, with a further error for a motor.
    gain = 1 + config.noise_scale * (0.13 * rng.random() - 0.03)
    motor_error = draw_log_normal(0.1 * config.noise_scale, rng) - 1
    for row in range(len(mains)):
        mains[row] += gain * trace[row] + motor_error * min(trace[row], SMALL_LOAD_WATTS)
        if not np.isnan(target[row]):
            target[row] = trace[row]


@njit(cache=True)
def _warp_trace(
    trace: np.ndarray, row_count: int, thresholds: np.ndarray, config: AugmentationConfig, rng: np.random.Generator
) -> np.ndarray:
    """Return `row_count` rows of `trace`, with its off, low and high phases rescaled in duration and power.

    The middle of a phase is cut or repeated. Resampling would smooth its edges and a motor's ripple, which identify it.
    """
    duration_factors = (
        draw_log_normal(config.duration_sigma, rng),
        draw_log_normal(config.duration_sigma, rng),
        draw_log_normal(config.duration_sigma, rng),
    )
    high_gain = draw_log_normal(config.power_sigma * (2 if thresholds[1] < SMALL_LOAD_WATTS else 1), rng)
    low_gain = high_gain * draw_log_normal(2 * config.power_sigma, rng)
    warped = np.zeros(row_count, np.float32)
    filled_count = start = 0
    while filled_count < row_count and start < len(trace):
        state = _classify_state(trace[start], thresholds)
        end = start + 1
        while end < min(len(trace), start + 4 * row_count) and _classify_state(trace[end], thresholds) == state:
            end += 1
        length = end - start
        if length > 2:
            factor = duration_factors[state] * draw_log_normal(config.duration_sigma * (0.6 if state else 0.3), rng)
            length = max(2, min(int(length * factor + rng.random()), 2 * length - 2))
        gain = high_gain if state == 2 else low_gain
        for offset in range(min(length, row_count - filled_count)):
            watts = trace[start + offset if offset < length // 2 else end - length + offset]
            warped[filled_count + offset] = watts * gain if watts > 0 else 0
        filled_count += length
        start = end
    return warped


@njit(cache=True)
def _classify_state(watts: float, thresholds: np.ndarray) -> int:
    """Return 0 for off, 1 for low power and 2 for high power."""
    return int(watts > thresholds[0]) + int(watts > thresholds[1])
