"""Synthetic loads that belong to no target appliance, so that an unfamiliar load does not become a false positive."""

import numpy as np
from numba import njit

# Single pulses. The columns are the probability, the minimum and maximum minutes, and the minimum and maximum watts.
PULSE_TYPES = np.array(
    [
        [0.25, 3, 300, 20, 600],  # lights and screens
        [0.20, 0.5, 8, 300, 2000],  # toasters and hair dryers
        [0.10, 1, 20, 3500, 10_000],  # showers
        [0.13, 6, 150, 400, 4000],  # heaters
    ]
)
THERMOSTAT_PROBABILITY = 0.26  # ovens, hobs, irons and dryers. The remainder cycle for hours, like air conditioners.


@njit(cache=True)
def add_distractor_load(mains: np.ndarray, minutes_per_row: float, rng: np.random.Generator) -> None:
    """Add one random load to `mains` (rows,) in place. Its times are in minutes from the first row."""
    window_minutes = len(mains) * minutes_per_row
    start = (1.05 * rng.random() - 0.05) * window_minutes
    type_draw = rng.random()
    for pulse_type in PULSE_TYPES:
        type_draw -= pulse_type[0]
        if type_draw < 0:
            end = start + draw_log_uniform(pulse_type[1], pulse_type[2], rng)
            _add_pulse(mains, minutes_per_row, start, end, draw_log_uniform(pulse_type[3], pulse_type[4], rng))
            return
    if type_draw < THERMOSTAT_PROBABILITY:
        watts = draw_log_uniform(300.0, 3500.0, rng)
        end = start + draw_log_uniform(10.0, 150.0, rng)
        jitter = draw_log_uniform(0.05, 0.8, rng)
        pulse_minutes = draw_log_uniform(1.0, 20.0, rng)  # the warm-up
        on_minutes = draw_log_uniform(0.15, 6.0, rng)
        off_minutes = on_minutes * draw_log_uniform(0.3, 4.0, rng)
        if rng.random() < 0.5:
            _add_pulse(mains, minutes_per_row, start, end, draw_log_uniform(20.0, 400.0, rng))  # a fan or a drum
    else:
        watts = draw_log_uniform(250.0, 4000.0, rng)
        end = start + draw_log_uniform(120.0, 600.0, rng)
        jitter = 0.2
        pulse_minutes = on_minutes = draw_log_uniform(4.0, 40.0, rng)
        off_minutes = on_minutes * draw_log_uniform(0.5, 6.0, rng)
        start -= 0.3 * window_minutes
    while start < end:
        _add_pulse(mains, minutes_per_row, start, min(start + pulse_minutes, end), watts)
        start += pulse_minutes + off_minutes * draw_log_normal(jitter, rng)
        pulse_minutes = on_minutes * draw_log_normal(jitter, rng)


@njit(cache=True)
def draw_log_uniform(minimum: float, maximum: float, rng: np.random.Generator) -> float:
    """Draw a value whose logarithm is uniform."""
    return minimum * (maximum / minimum) ** rng.random()


@njit(cache=True)
def draw_log_normal(sigma: float, rng: np.random.Generator) -> float:
    """Draw a factor with median 1, whose logarithm has the standard deviation `sigma`."""
    return np.exp(sigma * rng.standard_normal())


@njit(cache=True)
def _add_pulse(mains: np.ndarray, minutes_per_row: float, start: float, end: float, watts: float) -> None:
    """Add `watts` from minute `start` to `end`. A row is a mean, so it gets the fraction that the pulse covers."""
    start_row, end_row = start / minutes_per_row, end / minutes_per_row
    for row in range(max(int(start_row), 0), min(int(end_row) + 1, len(mains))):
        mains[row] += watts * max(min(end_row, row + 1) - max(start_row, row), 0)
