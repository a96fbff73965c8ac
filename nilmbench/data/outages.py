"""Outages that a logger or a publisher filled with the last reading. They are detected on reading, and never stored.

A constant run of the mains is an outage if a submeter switches during it, or if it is too long for the meter's
resolution. A meter that writes on change (`gap_kind="hold"`) has no outages: its constant runs are its readings.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np

from nilmbench.core.timestamps import HOUR, SECOND, UNBOUNDED_TIME_RANGE, format_time_range
from nilmbench.data.house import Channel, House, ParquetPart
from nilmbench.data.intervals import Intervals
from nilmbench.data.store.parquet_store import read_channel

DAY = 24 * HOUR
EQUALITY_TOLERANCE_WATTS = 1e-3  # differences of a cumulative register carry rounding errors
# A shorter run is never an outage.
MIN_RUN_DURATION = HOUR // 2
MIN_RUN_READINGS = 10
# Without a submeter's evidence. The duration is per watt of resolution: a 100 W meter may be constant for 25 days.
MAX_CONSTANT_DURATION = 6 * HOUR
MAX_CONSTANT_READINGS = 48
MAX_ZERO_DURATION = DAY  # an import meter reads 0 W for as long as solar power covers the load
# A submeter's step that the mains must show, in addition to twice the resolution of the mains.
MIN_STEP_WATTS = 50.0
MIN_STEP_DURATION = 60 * SECOND  # smart plugs report single spurious readings
MAX_CLOCK_OFFSET = 120 * SECOND  # between the mains and a submeter
RESOLUTION_QUANTILE = 0.01  # of the changes between consecutive readings
RESOLUTION_PART_COUNT = 8
SUBMETER_READ_DURATION = 30 * DAY


@dataclasses.dataclass(frozen=True)
class Outages:
    """Intervals in nanoseconds since 1970, UTC."""

    mains: Intervals
    submeters: Intervals  # the subset of `mains` in which every submeter is constant too: the whole logger was down


@dataclasses.dataclass(frozen=True)
class _ConstantRun:
    start: int
    end: int  # one period after its last reading
    reading_count: int
    watts: float


@dataclasses.dataclass(frozen=True)
class _PartSummary:
    runs: tuple[_ConstantRun, ...]  # the long runs, and the first and the last, which may continue in adjacent parts
    resolution_watts: float | None  # None if the readings never change


def find_outages(
    house: House,
    start: int = UNBOUNDED_TIME_RANGE[0],
    end: int = UNBOUNDED_TIME_RANGE[1],
    site_meter: Channel | None = None,
) -> Outages:
    """Return the outages that overlap [start, end), each with its full extent.

    The result for a moment does not depend on `start` and `end` (nanoseconds). All legs must be constant at once,
    because one leg may have no load. `site_meter` selects a disabled site meter in place of the default legs.
    Raises NilmbenchError if a Parquet part is unreadable.
    """
    legs = [channel for channel in house.channels if channel.is_mains and not channel.disabled]
    if site_meter is not None and site_meter.disabled:
        legs = [site_meter]
    no_intervals = _to_intervals([])
    if not legs or any(leg.gap_kind == "hold" for leg in legs):
        return Outages(no_intervals, no_intervals)

    runs_by_leg = []
    for leg in legs:
        runs_by_leg.append(_find_constant_runs(house, leg, start, end))
        if not runs_by_leg[-1]:
            return Outages(no_intervals, no_intervals)
    runs = functools.reduce(operator.and_, map(_to_intervals, runs_by_leg))
    runs = runs[(runs.lengths >= MIN_RUN_DURATION) & (runs.starts < end) & (runs.ends > start)]

    # Gaps inside a run do not count towards its duration.
    durations, is_zero = runs.lengths, np.ones(len(runs.starts), bool)
    for leg, leg_runs in zip(legs, runs_by_leg, strict=True):
        containing_runs = [leg_runs[index] for index in _to_intervals(leg_runs).find_containing(runs.starts)]
        durations = np.minimum(durations, [run.reading_count * leg.period for run in containing_runs])
        is_zero &= np.array([run.watts == 0 for run in containing_runs], bool)

    period = max(leg.period for leg in legs)
    resolution_watts = max(_estimate_resolution(house, leg) for leg in legs)
    max_duration = max(MAX_CONSTANT_DURATION * resolution_watts, MAX_CONSTANT_READINGS * period)
    step_watts, has_submeter_change = _measure_submeter_steps(house, runs, period)
    is_outage = (durations >= max_duration) | (step_watts > MIN_STEP_WATTS + 2 * resolution_watts)
    is_outage &= ~is_zero | (durations >= MAX_ZERO_DURATION)
    return Outages(runs[is_outage], runs[is_outage & ~has_submeter_change])


def describe_outages(house: House) -> str | None:
    """Return one line with the count, total duration and longest of the outages, or None if there are none."""
    outages = find_outages(house).mains
    if not len(outages.starts):
        return None
    total_duration, longest_index = int(outages.lengths.sum()), int(outages.lengths.argmax())
    fraction = min(1.0, total_duration / max(leg.covered_duration for leg in house.get_mains()))
    longest = format_time_range(int(outages.starts[longest_index]), int(outages.ends[longest_index]))
    return (
        f"Outages (the mains repeats its last reading): {len(outages.starts):,}, totalling "
        f"{total_duration / HOUR:,.1f} hours ({fraction:.1%} of the mains); the longest is {longest} UTC. "
        "They are stored unchanged and treated as gaps."
    )


def _to_intervals(runs: Sequence[_ConstantRun]) -> Intervals:
    starts, ends = np.array([run.start for run in runs], np.int64), np.array([run.end for run in runs], np.int64)
    ends[:-1] = np.minimum(ends[:-1], starts[1:])  # the next reading may come before a full period has passed
    return Intervals(starts, ends)


def _find_constant_runs(house: House, leg: Channel, start: int, end: int) -> list[_ConstantRun]:
    """Read the parts that overlap [start, end), and adjacent parts for as long as a run continues into them."""

    def get_runs(part_index: int) -> tuple[_ConstantRun, ...]:
        return _summarize_part(house, leg, leg.parts[part_index]).runs

    def continues_into(part_index: int) -> bool:
        return abs(get_runs(part_index - 1)[-1].watts - get_runs(part_index)[0].watts) <= EQUALITY_TOLERANCE_WATTS

    first_index = max(sum(part.start <= start for part in leg.parts) - 1, 0)
    last_index = max(sum(part.start < end for part in leg.parts) - 1, first_index)
    while first_index > 0 and continues_into(first_index):
        first_index -= 1
    while last_index + 1 < len(leg.parts) and continues_into(last_index + 1):
        last_index += 1

    runs = list(get_runs(first_index))
    for part_index in range(first_index + 1, last_index + 1):
        head, *remaining = get_runs(part_index)
        if continues_into(part_index):
            previous = runs.pop()
            head = _ConstantRun(previous.start, head.end, previous.reading_count + head.reading_count, head.watts)
        runs += [head, *remaining]
    return [run for run in runs if run.reading_count >= _get_min_reading_count(leg)]


def _get_min_reading_count(leg: Channel) -> int:
    return max(MIN_RUN_READINGS, MIN_RUN_DURATION // leg.period)


@functools.lru_cache(maxsize=4096)
def _summarize_part(house: House, leg: Channel, part: ParquetPart) -> _PartSummary:
    times, watts = read_channel(house, leg, part.start, part.end + 1)
    changes = np.abs(np.diff(watts))
    change_indices = np.flatnonzero(changes > EQUALITY_TOLERANCE_WATTS)
    edges = np.r_[0, change_indices + 1, len(watts)]
    is_retained = np.diff(edges) >= _get_min_reading_count(leg)
    is_retained[[0, -1]] = True
    runs = tuple(
        _ConstantRun(int(times[first]), int(times[stop - 1]) + leg.period, int(stop - first), float(watts[first]))
        for first, stop in zip(edges[:-1][is_retained], edges[1:][is_retained], strict=True)
    )
    if not len(change_indices):
        return _PartSummary(runs, None)
    sampled_changes = changes[change_indices[:: 1 + len(change_indices) // 10_000]]
    return _PartSummary(runs, float(np.quantile(sampled_changes, RESOLUTION_QUANTILE, method="lower")))


def _estimate_resolution(house: House, leg: Channel) -> float:
    """Return the smallest change that the meter commonly reports, in watts, and at least 1."""
    sampled_parts = leg.parts[:: -(-len(leg.parts) // RESOLUTION_PART_COUNT)]
    estimates = [_summarize_part(house, leg, part).resolution_watts for part in sampled_parts]
    return max(1.0, min((estimate for estimate in estimates if estimate is not None), default=1.0))


def _measure_submeter_steps(house: House, runs: Intervals, mains_period: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each run, the largest sustained step of any submeter in watts, and whether any changes at all."""
    step_watts, has_change = np.zeros(len(runs.starts)), np.zeros(len(runs.starts), bool)
    margin = max(MAX_CLOCK_OFFSET, mains_period)
    for _, batch in itertools.groupby(
        range(len(runs.starts)), lambda index: runs.starts[index] // SUBMETER_READ_DURATION
    ):
        indices = list(batch)
        for submeter in house.submeters:
            times, watts = read_channel(house, submeter, int(runs.starts[indices[0]]), int(runs.ends[indices[-1]]))
            sustained_count = max(2, max(MIN_STEP_DURATION, 2 * mains_period) // submeter.period)
            for index in indices:
                first, stop = np.searchsorted(times, [runs.starts[index] + margin, runs.ends[index] - margin])
                levels = np.sort(watts[first:stop])
                if len(levels):
                    has_change[index] |= levels[-1] - levels[0] > EQUALITY_TOLERANCE_WATTS
                if len(levels) >= 2 * sustained_count:
                    step_watts[index] = max(step_watts[index], levels[-sustained_count] - levels[sustained_count - 1])
    return step_watts, has_change
