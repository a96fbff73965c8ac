"""A channel's value between its readings, by its `gap_kind`: unknown, its last reading, or 0 W.

Times are nanoseconds. `edges` are the boundaries of consecutive bins, so there is one more edge than bins.
"""

import numpy as np

from nilmbench.core.timestamps import SECOND, UNBOUNDED_TIME_RANGE
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import MAX_GAP_PERIODS, Channel, House
from nilmbench.data.intervals import Intervals
from nilmbench.data.store.parquet_store import ChannelSlice


def find_reference_meter(house: House, channel: Channel) -> Channel | None:
    """Return the meter whose readings show that the house was logging during the gaps of `channel`, if any.

    It is the mains with the closest period, which is the most likely to share the channel's logger.
    """
    if channel.is_mains or not channel.fills_gaps:
        return None
    periodic_channels = [candidate for candidate in house.channels if not candidate.fills_gaps]
    if mains := [candidate for candidate in periodic_channels if candidate.is_mains]:
        return min(mains, key=lambda candidate: abs(candidate.period - channel.period))
    if channel.gap_kind != "zero":
        return None
    return max(periodic_channels, key=lambda candidate: candidate.covered_duration, default=None)


def get_max_hold_duration(channel: Channel) -> int:
    """Return the longest time for which one reading of `channel` can be valid."""
    return channel.max_hold_duration or MAX_GAP_PERIODS * channel.period


def find_good_sections(channel: Channel, times: np.ndarray) -> Intervals:
    """Return the gap-free intervals that the consecutive readings of `channel` at `times` cover."""
    if channel.max_hold_duration:
        return _compute_validity_intervals(channel, times).merge_adjacent()
    last_rows = np.flatnonzero(np.diff(times, append=UNBOUNDED_TIME_RANGE[1]) > get_max_hold_duration(channel))
    first_rows = np.r_[0, last_rows[:-1] + 1][: len(last_rows)]
    return Intervals(times[first_rows], times[last_rows] + channel.period)


def sample_channel(house: House, channel: Channel, times: np.ndarray) -> np.ndarray:
    """Return the watts of a channel that fills its gaps at the sorted `times`, with NaN where it has no value."""
    if not len(times):
        return np.empty(0)
    start, end = int(times[0]), int(times[-1]) + 1
    intervals, watts = _read_valid_readings(house, channel, start, end)
    values = np.r_[watts, np.nan][intervals.find_containing(times)]
    if channel.gap_kind == "zero":
        values[_find_off_periods(house, channel, start, end).mask_contained(times)] = 0
    return values


def compute_time_weighted_means(house: House, channel: Channel, edges: np.ndarray) -> np.ndarray:
    """Return the time-weighted mean watts in each bin, for a channel whose readings are held until the next."""
    start, end = int(edges[0]), int(edges[-1])
    intervals, watts = _read_valid_readings(house, channel, start, end)
    means = intervals.compute_bin_means(watts, edges)
    if channel.gap_kind == "hold":
        is_logger_down = _find_logger_gaps(house, channel, start, end).compute_bin_coverage(edges) == np.diff(edges)
        has_no_reading = np.diff(np.searchsorted(intervals.starts, edges)) == 0
        means[is_logger_down & has_no_reading] = np.nan
    return means


def fill_off_periods(house: House, channel: Channel, means: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Convert a plug's bin `means` over the time it was powered to means that count its off periods as 0 W."""
    start, end = int(edges[0]), int(edges[-1])
    off_durations = _find_off_periods(house, channel, start, end).compute_bin_coverage(edges)
    on_durations = _read_good_sections(house, channel, start, end).compute_bin_coverage(edges)
    means = np.where(np.isnan(means) & (off_durations > 0), 0.0, means)
    is_partly_off = off_durations >= channel.period  # long enough to have contained a reading
    means[is_partly_off] *= on_durations[is_partly_off] / (on_durations[is_partly_off] + off_durations[is_partly_off])
    return means


def mask_valid_times(house: House, channel: Channel, start: int, end: int, times: np.ndarray) -> np.ndarray:
    """Return whether `channel` has a value at each of the sorted `times`, which are all in [start, end)."""
    is_valid = _read_good_sections(house, channel, start, end).mask_contained(times)
    if channel.gap_kind == "zero":
        is_valid |= _find_off_periods(house, channel, start, end).mask_contained(times)
    return is_valid


def _compute_validity_intervals(channel: Channel, times: np.ndarray) -> Intervals:
    """Return the interval in which each of the consecutive readings is valid. The last is treated as final."""
    next_times = np.r_[times[1:], UNBOUNDED_TIME_RANGE[1]][: len(times)]
    if not channel.max_hold_duration:
        is_contiguous = next_times - times <= MAX_GAP_PERIODS * channel.period
        return Intervals(times, np.where(is_contiguous, next_times, times + channel.period))
    hold_end_times = np.array([*channel.hold_end_times, channel.end + 1], np.int64)
    return Intervals(times, np.minimum(next_times, hold_end_times[np.searchsorted(hold_end_times, times, "right")]))


def _read_valid_readings(house: House, channel: Channel, start: int, end: int) -> tuple[Intervals, np.ndarray]:
    """Return the validity intervals and watts of the readings that overlap [start, end), and of a few around it."""
    channel_slice = ChannelSlice(
        house, channel, start - get_max_hold_duration(channel), end + MAX_GAP_PERIODS * channel.period
    )
    return _compute_validity_intervals(channel, channel_slice.times), channel_slice.read_watts(channel)


def _read_good_sections(house: House, channel: Channel, start: int, end: int) -> Intervals:
    margin = get_max_hold_duration(channel)
    return find_good_sections(channel, ChannelSlice(house, channel, start - margin, end + margin).times)


def _find_logger_gaps(house: House, channel: Channel, start: int, end: int) -> Intervals:
    """Return the intervals of [start, end) in which the reference meter shows that the house was not logging."""
    reference_meter = find_reference_meter(house, channel)
    if reference_meter is None:
        return Intervals(np.empty(0, np.int64), np.empty(0, np.int64))
    good_sections = _read_good_sections(house, reference_meter, start, end)
    return good_sections.get_complement(max(start, reference_meter.start), max(start, min(end, reference_meter.end)))


def _find_off_periods(house: House, channel: Channel, start: int, end: int) -> Intervals:
    """Return the gaps of a `gap_kind="zero"` plug during which the house was logging, in and around [start, end)."""
    # A shorter gap is a few lost readings, or the edge of an outage that two meters' clocks record slightly apart.
    dataset_config = load_builtin_config("datasets").get(house.origin.family, {})
    min_duration = max((MAX_GAP_PERIODS - 1) * channel.period, dataset_config.get("lost_for_seconds", 0) * SECOND)
    start = max(start - 2 * min_duration, channel.start)
    end = min(end + 2 * min_duration, channel.end)
    gaps = _read_good_sections(house, channel, start, end).get_complement(start, max(start, end))
    reference_meter = find_reference_meter(house, channel)
    if reference_meter is None:
        return gaps
    off_periods = gaps & _read_good_sections(house, reference_meter, start, end)
    return off_periods[off_periods.lengths >= (channel.period if channel.max_hold_duration else min_duration)]
