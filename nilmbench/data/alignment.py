"""Align channels to common timestamps, one time range at a time, so that no task holds a whole house in memory.

Times and periods are nanoseconds. A bin is one period of a regular time grid.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import SECOND, format_time_range
from nilmbench.data import outages
from nilmbench.data.gap_filling import (
    compute_time_weighted_means,
    fill_off_periods,
    find_good_sections,
    find_reference_meter,
    get_max_hold_duration,
    mask_valid_times,
    sample_channel,
)
from nilmbench.data.house import MAX_GAP_PERIODS, Channel, House
from nilmbench.data.store.parquet_store import ChannelSlice

ChannelGroups = Sequence[Sequence[Channel]]  # each group is summed into one column

MAX_TASK_VALUES = 1 << 24  # aligned values in one task
MAX_TASK_READINGS = 1 << 21  # raw readings of one channel in one task
MAX_TASK_COUNT = 100_000
UNCHECKED_GRID_VALUES = 50_000_000  # a grid with more values than this must not be sparse
MAX_BINS_PER_READING = 30  # a grid with more is sparse
MIN_SUBMETER_COVERAGE = 0.8  # of the mains' readings, for a submeter to be selected by default
MIN_SHARED_FRACTION = 0.5  # channels that share fewer of their timestamps are resampled to a grid


@dataclasses.dataclass(frozen=True)
class ChannelSelection:
    """Channels of a house in [start, end), on a grid of `period`, or at the slowest one's timestamps if it is None."""

    house: House
    channels: tuple[Channel, ...]
    start: int
    end: int
    period: int | None = None
    group_sizes: tuple[int, ...] = ()  # how many consecutive channels each column sums. Empty: one each
    keep_outages: bool = False  # whether the values that fill an outage count as readings
    origin: int = 0  # grid bins start at origin + k * period

    @classmethod
    def from_groups(
        cls, house: House, groups: ChannelGroups, start: int, end: int, period: int | None
    ) -> ChannelSelection:
        """Return a selection with one column for each of `groups`."""
        return cls(house, tuple(itertools.chain(*groups)), start, end, period, tuple(map(len, groups)))

    @property
    def groups(self) -> list[tuple[Channel, ...]]:
        """The channels of each column."""
        channels = iter(self.channels)
        return [tuple(itertools.islice(channels, size)) for size in self.group_sizes or [1] * len(self.channels)]

    def split_time_range(self) -> list[tuple[int, int]]:
        """Return the [start, end) of each task. On a grid, each consists of whole bins.

        Raises:
            NilmbenchError: The grid is too large or too sparse.
        """
        step = self.period or _get_slowest_channel(self.channels).period
        first_time = min(channel.start for channel in self.channels)
        last_time = max(channel.end for channel in self.channels)
        start = max(self.start, first_time - (first_time - self.origin) % step)
        end = min(self.end, last_time - (last_time - self.origin) % step + step)
        if self.period and start < end:
            start += (self.origin - start) % step
            end += (self.origin - end) % step
        if self.period and start < end:
            self.check_size(start, end, 10 * UNCHECKED_GRID_VALUES)
        max_row_count = min(MAX_TASK_VALUES // len(self.channels), MAX_TASK_READINGS * self._get_min_spacing() // step)
        task_duration = max(1, max_row_count) * step
        if (end - start) // task_duration > MAX_TASK_COUNT:
            raise NilmbenchError(
                f"{format_time_range(start, end)} is too long at a period of {step / SECOND:g} s. Choose a shorter "
                "date range."
            )
        return [(task_start, min(task_start + task_duration, end)) for task_start in range(start, end, task_duration)]

    def _get_min_spacing(self) -> int:
        """Use the mean spacing, not the median: a meter that writes on change has bursts of readings."""
        reference_meters = filter(None, (find_reference_meter(self.house, channel) for channel in self.channels))
        return min(
            max(1, channel.covered_duration // channel.row_count) for channel in (*self.channels, *reference_meters)
        )

    def check_size(self, start: int, end: int, max_empty_values: int) -> None:
        """Raise NilmbenchError if the grid over [start, end) is large and sparse.

        That is, if it exceeds UNCHECKED_GRID_VALUES and is far finer than the readings, or if it exceeds
        `max_empty_values` and is nearly empty.
        """
        assert self.period
        bin_count = (end - start) // self.period
        channel_count = len(self.channels)
        covered_duration = min(end - start, max(map(_get_filled_duration, self.channels)))
        min_period = min(channel.period for channel in self.channels)
        description = f"{format_time_range(start, end)} at {self.period / SECOND:g} s is {bin_count:,} rows"
        covered_values = covered_duration // self.period * channel_count
        if covered_values > UNCHECKED_GRID_VALUES and min_period > MAX_BINS_PER_READING * self.period:
            raise NilmbenchError(
                f"{description}, but {self.house} has a reading only every {min_period / SECOND:g} s. Choose a longer "
                "period or a shorter date range."
            )
        if bin_count * channel_count > max_empty_values and end - start > MAX_BINS_PER_READING * covered_duration:
            raise NilmbenchError(
                f"{description}, but {self.house} has readings in only {covered_duration / (end - start):.2%} of that "
                "time. A stray row may have a wrong date. Choose the start and end dates."
            )

    def map_partitions[T](self, function: Callable[..., T], *args: object) -> list[T]:
        """Return `function(self, start, end, *args)` for each range of `split_time_range`, computed with Dask."""
        calls = [(function, self, start, end, *args) for start, end in self.split_time_range()]
        # A single task does not justify the cost of a worker.
        return compute_with_dask(calls, scheduler="synchronous" if len(calls) == 1 else None)

    def iter_columns(self, start: int, end: int) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Return the times in [start, end), and a lazy iterator of each column's watts. Gaps and outages are NaN."""
        if self.period:
            times = np.arange(start, end, self.period)
            channel_watts = self._iter_resampled_channels(start, end)
        else:
            slowest_slice = ChannelSlice(self.house, _get_slowest_channel(self.channels), start, end)
            times = slowest_slice.times
            channel_watts = self._iter_joined_channels(slowest_slice, start, end)
        if not self.keep_outages:
            channel_watts = self._mask_outages(times, channel_watts, start, end)
        return times, (functools.reduce(np.add, itertools.islice(channel_watts, len(group))) for group in self.groups)

    def load_rows(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the times in [start, end), and watts of shape (columns, times), with NaN in gaps and outages."""
        times, columns = self.iter_columns(start, end)
        return times, np.array(list(columns))

    def _group_by_timing(self) -> Iterator[list[Channel]]:
        return (list(channels) for _, channels in itertools.groupby(self.channels, _get_timing_key))

    def _iter_joined_channels(self, slowest_slice: ChannelSlice, start: int, end: int) -> Iterator[np.ndarray]:
        """Yield each channel's watts at the slowest channel's timestamps."""
        times = slowest_slice.times
        for channels in self._group_by_timing():
            if channels[0].fills_gaps:
                yield from (sample_channel(self.house, channel, times) for channel in channels)
            elif channels[0].timestamp_hash == _get_slowest_channel(self.channels).timestamp_hash:
                yield from map(slowest_slice.read_watts, channels)
            else:
                channel_slice = ChannelSlice(self.house, channels[0], start, end)
                is_matched, indices = _match_times(times, channel_slice.times)
                for channel in channels:
                    if is_matched.any():
                        yield np.where(is_matched, channel_slice.read_watts(channel)[indices], np.nan)
                    else:
                        yield np.full(len(times), np.nan)

    def _iter_resampled_channels(self, start: int, end: int) -> Iterator[np.ndarray]:
        """Yield each channel's mean watts per bin. Energy and held readings are weighted by their duration."""
        assert self.period
        for channels in self._group_by_timing():
            if not channels[0].max_hold_duration and not channels[0].fills_gaps:
                yield from self._iter_bin_means(channels, start, end)
                continue
            edges = start + self.period * np.arange((end - start) // self.period + 1)
            for channel in channels:
                if channel.max_hold_duration:
                    means = compute_time_weighted_means(self.house, channel, edges)
                else:
                    means = next(self._iter_bin_means([channel], start, end))
                yield fill_off_periods(self.house, channel, means, edges) if channel.gap_kind == "zero" else means

    def _iter_bin_means(self, channels: Sequence[Channel], start: int, end: int) -> Iterator[np.ndarray]:
        """Yield the mean of the readings in each bin. An empty bin repeats the previous reading while it is valid."""
        assert self.period
        meter_period = channels[0].period
        margin = MAX_GAP_PERIODS * meter_period
        channel_slice = ChannelSlice(
            self.house, channels[0], max(start - margin, self.start), min(end + margin, self.end)
        )
        times = channel_slice.times
        bin_count = (end - start) // self.period
        rows = slice(*np.searchsorted(times, [start, end]))
        bin_indices = (times[rows] - start) // self.period
        counts = np.bincount(bin_indices, minlength=bin_count)
        empty_bins = np.flatnonzero(counts == 0) if len(times) else np.empty(0, np.int64)
        empty_starts = start + empty_bins * self.period
        previous_rows = np.searchsorted(times, empty_starts) - 1
        is_filled = (previous_rows >= 0) & (empty_starts < _compute_expiry_times(times, previous_rows, meter_period))
        for watts in map(channel_slice.read_watts, channels):
            with np.errstate(invalid="ignore"):
                means = np.bincount(bin_indices, watts[rows], bin_count) / counts
            means[empty_bins[is_filled]] = watts[previous_rows[is_filled]]
            yield means

    def _mask_outages(
        self, times: np.ndarray, channel_watts: Iterator[np.ndarray], start: int, end: int
    ) -> Iterator[np.ndarray]:
        """On a grid, a bin that overlaps an outage is masked entirely."""
        find_outages = functools.cache(functools.partial(outages.find_outages, self.house, start, end))
        for channel, watts in zip(self.channels, channel_watts, strict=True):
            detected = find_outages(channel if channel.is_mains and channel.disabled else None)
            intervals = detected.mains if channel.is_mains else detected.submeters
            if not len(intervals.starts):
                yield watts
            elif self.period:
                edges = np.r_[times, times[-1:] + self.period]
                yield np.where(intervals.compute_bin_coverage(edges) > 0, np.nan, watts)
            else:
                yield np.where(intervals.mask_contained(times), np.nan, watts)


def join_channels(
    house: House,
    mains: Sequence[Channel],
    submeters: ChannelGroups | None,
    start: int,
    end: int,
    period: int | None,
) -> tuple[ChannelSelection, dict[str, float]]:
    """Select the mains and submeters in [start, end), and decide how to align them.

    Args:
        house: Their house.
        mains: The mains channels, which become the first columns.
        submeters: The channels of each further column. None selects those with MIN_SUBMETER_COVERAGE.
        start: Nanoseconds, inclusive.
        end: Nanoseconds, exclusive.
        period: The grid's period in nanoseconds. None selects the shared timestamps if the channels have enough in
            common, and otherwise a grid at the slowest meter's period.

    Returns:
        The selection, and the coverage of each submeter that was excluded, by name.

    Raises:
        NilmbenchError: `submeters` is None, and none has enough coverage.
    """
    excluded: dict[str, float] = {}
    if submeters is None:
        coverage = _compute_submeter_coverage(house, mains[0], start, end)
        excluded = {
            channel.name: fraction for channel, fraction in coverage.items() if fraction < MIN_SUBMETER_COVERAGE
        }
        submeters = [[channel] for channel in house.submeters if channel.name not in excluded]
        if not submeters:
            details = ", ".join(f"{name} {fraction:.0%}" for name, fraction in excluded.items()) or "it has none"
            raise NilmbenchError(
                f"No submeter of {house} covers {MIN_SUBMETER_COVERAGE:.0%} of its mains from "
                f"{format_time_range(start, end)} ({details}). Name the `channels`, or choose other `dates`."
            )
    groups = [*([channel] for channel in mains), *submeters]
    selection = ChannelSelection.from_groups(house, groups, start, end, period)
    if period is None and _should_resample(selection):
        selection = dataclasses.replace(selection, period=get_grid_period(selection.channels))
    return selection, excluded


def load_summed_groups(
    house: House,
    groups: ChannelGroups,
    start: int,
    end: int,
    period: int,
    *,
    keep_outages: bool = False,
    origin: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Resample the sum of each of `groups` to a grid over [start, end).

    All times are nanoseconds, and bins start at `origin + k * period`. Gaps are NaN, and so are outages unless
    `keep_outages` is true. Rows that are entirely NaN are omitted.

    Returns:
        The start time of each row, and float32 watts of shape (rows, groups).

    Raises:
        NilmbenchError: The grid is too large or too sparse, or a Parquet part is unreadable.
    """
    empty_partition = np.empty(0, np.int64), np.empty((0, len(groups)), np.float32)
    selection = ChannelSelection.from_groups(house, groups, start, end, period)
    selection = dataclasses.replace(selection, keep_outages=keep_outages, origin=origin)
    times, watts = zip(empty_partition, *selection.map_partitions(_load_nonempty_rows), strict=True)
    return np.concatenate(times), np.concatenate(watts)


def get_grid_period(channels: Iterable[Channel]) -> int:
    """Return the slowest channel's period in nanoseconds, rounded to a positive number of whole seconds."""
    return max(1, round(max(channel.period for channel in channels) / SECOND)) * SECOND


def has_overlap(channels: Sequence[Channel], start: int, end: int) -> bool:
    """Return whether all `channels` were installed at some moment of [start, end). Only the manifest is consulted."""
    latest_start = max(start, *(channel.start for channel in channels))
    earliest_end = min(end, *(channel.end + channel.period for channel in channels))
    return latest_start < earliest_end


def build_no_rows_error(house: House, channels: Sequence[Channel], start: int, end: int) -> NilmbenchError:
    """Return the error for `channels` that have no complete row in [start, end), with each one's time range."""
    time_ranges = "; ".join(f"{channel.name} {format_time_range(channel.start, channel.end)}" for channel in channels)
    return NilmbenchError(
        f"{house} has no moment from {format_time_range(start, end)} at which these channels all have a reading. "
        f"They cover (UTC): {time_ranges}. Choose other dates or fewer channels."
    )


def compute_with_dask(calls: Sequence[tuple[Any, ...]], **options: Any) -> list[Any]:
    """Return `function(*args)` for each (function, *args) of `calls`. `options` are passed to `dask.compute`."""
    import dask

    tasks = [dask.delayed(_OpaqueCall(*call), pure=False, traverse=False)() for call in calls]
    return list(dask.compute(*tasks, **options))


class _OpaqueCall:
    """Hides the arguments from Dask, which would traverse every part of every channel for each task."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.function = function
        self.args = args
        self.__name__ = function.__name__

    def __call__(self) -> object:
        return self.function(*self.args)


def _get_slowest_channel(channels: Sequence[Channel]) -> Channel:
    """Prefer channels that do not fill gaps, since those have a row wherever they have a value."""
    return max(channels, key=lambda channel: (not channel.fills_gaps, channel.period))


def _get_filled_duration(channel: Channel) -> int:
    return channel.end - channel.start if channel.fills_gaps else channel.covered_duration


def _get_timing_key(channel: Channel) -> tuple[object, ...]:
    """Channels with equal keys have their rows, and their values between rows, at the same times."""
    return (
        channel.timestamp_hash,
        channel.fills_gaps and channel.gap_kind,
        channel.max_hold_duration,
        channel.hold_end_times,
        channel.last_hold_time,
    )


def _deduplicate_by_timing(channels: Sequence[Channel]) -> tuple[Channel, ...]:
    return tuple({_get_timing_key(channel): channel for channel in channels}.values())


def _match_times(query_times: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each of `query_times` is in the sorted `times`, and its index there."""
    indices = np.searchsorted(times, query_times).clip(max=len(times) - 1)
    if not len(times):
        return np.zeros(len(query_times), bool), indices
    return times[indices] == query_times, indices


def _compute_expiry_times(times: np.ndarray, rows: np.ndarray, period: int) -> np.ndarray:
    """A reading is valid until the next one, or for one period if a gap follows."""
    row_times = times[rows]
    next_times = times[np.minimum(rows + 1, len(times) - 1)]
    is_contiguous = (next_times > row_times) & (next_times - row_times <= MAX_GAP_PERIODS * period)
    return np.where(is_contiguous, next_times, row_times + period)


def _compute_submeter_coverage(house: House, mains: Channel, start: int, end: int) -> dict[Channel, float]:
    """Return the fraction of the mains' readings at which each submeter has a value."""
    coverage_by_timing = {_get_timing_key(mains): 1.0}
    selection = ChannelSelection(house, _deduplicate_by_timing([mains, *house.submeters]), start, end)
    if len(selection.channels) > 1:
        partition_counts = selection.map_partitions(_count_covered_rows)
        mains_count, *covered_counts = np.sum([np.zeros(len(selection.channels)), *partition_counts], axis=0)
        for channel, covered_count in zip(selection.channels[1:], covered_counts, strict=True):
            coverage_by_timing[_get_timing_key(channel)] = float(covered_count / max(mains_count, 1))
    return {channel: coverage_by_timing[_get_timing_key(channel)] for channel in house.submeters}


def _count_covered_rows(selection: ChannelSelection, start: int, end: int) -> np.ndarray:
    """Return the first channel's row count, followed by the number of those rows at which each other has a value."""
    mains, *submeters = selection.channels
    times = ChannelSlice(selection.house, mains, start, end).times
    covered_counts = [mask_valid_times(selection.house, channel, start, end, times).sum() for channel in submeters]
    return np.array([len(times), *covered_counts])


def _should_resample(selection: ChannelSelection) -> bool:
    if any(channel.gap_kind == "hold" for channel in selection.channels):
        return True
    channels = _deduplicate_by_timing(selection.channels)
    if len(channels) <= 1:
        return False
    distinct_selection = ChannelSelection(selection.house, channels, selection.start, selection.end)
    shared_count, valid_count = np.sum([(0, 0), *distinct_selection.map_partitions(_count_shared_times)], axis=0)
    return not shared_count or shared_count < MIN_SHARED_FRACTION * valid_count


def _count_shared_times(selection: ChannelSelection, start: int, end: int) -> tuple[int, int]:
    """Count the slowest channel's timestamps that all channels share, and those that are outside all gaps."""
    valid_times = ChannelSlice(selection.house, _get_slowest_channel(selection.channels), start, end).times
    shared_times = valid_times
    for channel in selection.channels:
        margin = get_max_hold_duration(channel)
        times = ChannelSlice(selection.house, channel, start - margin, end + margin).times
        valid_times = valid_times[find_good_sections(channel, times).mask_contained(valid_times)]
        shared_times = shared_times[_match_times(shared_times, times)[0]]
    return len(shared_times), len(valid_times)


def _load_nonempty_rows(selection: ChannelSelection, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    times, watts = selection.load_rows(start, end)
    has_value = ~np.isnan(watts).all(axis=0)
    return times[has_value], watts.T[has_value].astype(np.float32)
