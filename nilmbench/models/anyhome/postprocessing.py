"""From the network's logits and power for one appliance in one house to the predicted watts."""

import numpy as np
from scipy import ndimage, special

from nilmbench.core.timestamps import SECOND

DAY = 24 * 3600 * SECOND
RADIUS_DAYS = 7  # to either side of a row, for the power cap and the uncertainty
BINS_PER_LOG_UNIT = 200  # so a bin is 0.5% wide
UNCERTAINTY_PENALTY = np.array([3.0, 5.0])  # by gate, in logits per unit of uncertainty
GATE_HALF_WIDTH = np.array([1.2, 0.8], np.float32)  # by gate: it opens linearly from minus this logit to plus it


def compute_power_cap(power: np.ndarray, high_logits: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return for each row the energy-weighted median of the high-state power within `RADIUS_DAYS`, or infinity.

    A heater or a compressor draws the same power in each activation, so any excess belongs to another load.
    """
    high_rows = np.flatnonzero((high_logits > 0) & (power > 1))
    bins = np.ceil(BINS_PER_LOG_UNIT * np.log(power[high_rows])).astype(int)
    energy = np.zeros((days[-1] + 1, bins.max(initial=0) + 1))
    np.add.at(energy, (days[high_rows], bins), special.expit(high_logits[high_rows]) ** 2 * power[high_rows])
    cumulative_energy = _sum_nearby_days(energy).cumsum(axis=1)
    medians = np.exp((cumulative_energy < 0.5 * cumulative_energy[:, -1:]).sum(axis=1) / BINS_PER_LOG_UNIT)
    return np.where(cumulative_energy[:, -1] > 0, medians, np.inf)[days]


def compute_uncertainty(power: np.ndarray, high_logits: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return for each row how far the energy-weighted mean probability within `RADIUS_DAYS` is below 0.5.

    Where the network is never confident, its detections are more often another load than the appliance.
    """
    probabilities = special.expit(high_logits)
    energy = _sum_nearby_days(np.bincount(days, power * probabilities))
    confident_energy = _sum_nearby_days(np.bincount(days, power * probabilities**2))
    return np.maximum(0.5 - confident_energy / np.maximum(energy, 1e-9), 0)[days]


def compute_day_indices(times: np.ndarray) -> np.ndarray:
    """Return each row's day, from 0. A gap is shortened to just over `RADIUS_DAYS`."""
    return np.cumsum(np.minimum(np.diff(times // DAY, prepend=times[0] // DAY), RADIUS_DAYS + 1))


def _sum_nearby_days(daily_values: np.ndarray) -> np.ndarray:
    return ndimage.convolve1d(daily_values, np.ones(2 * RADIUS_DAYS + 1), axis=0, mode="constant")


def apply_gates(power: np.ndarray, logits: np.ndarray, high_threshold: float) -> np.ndarray:
    """Return watts above standby: 0, `power` up to `high_threshold` or all of it, interpolated near a logit of 0."""
    active_gate, high_gate = np.clip(0.5 + logits / (2 * GATE_HALF_WIDTH), 0, 1).T
    low_power = np.minimum(power, high_threshold)
    return np.maximum(active_gate, high_gate) * low_power + high_gate * (power - low_power)
