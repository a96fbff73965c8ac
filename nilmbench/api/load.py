"""`load`: stored readings as a DataFrame."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import pandas as pd

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import TimestampLike, parse_duration, parse_time_range
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.data.alignment import UNCHECKED_GRID_VALUES, ChannelSelection, compute_with_dask
from nilmbench.data.house import Channel, House
from nilmbench.data.store.parquet_store import Store, read_channel

MAX_VALUES = 2 * 10**9  # 16 GB


def load(
    name: str,
    house: int | None = None,
    channels: str | int | Sequence[str | int] | None = None,
    start: TimestampLike = None,
    end: TimestampLike = None,
    period: str | float | timedelta | None = None,
    *,
    workspace: PathLike | None = None,
    store: PathLike | None = None,
) -> pd.DataFrame:
    """Load the readings of a stored house in [start, end).

    Args:
        name: The dataset's name.
        house: The house number. It can be omitted if the dataset has one house.
        channels: The names or numbers of the channels. Default: all.
        start: The first time to load, in UTC unless it has an offset. Default: the first reading.
        end: The exclusive end time. Default: after the last reading.
        period: Resample to this period: a duration such as "6s", or a number of seconds. Each row is then the mean
            of the readings from its time to the next row's. Gaps stay NaN, unless the meter's gap kind is "hold" or
            "zero". None keeps each reading's timestamp, with NaN where a channel has no reading.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.
        store: The store's directory or S3 URL. Default: $NILMBENCH_STORE, else the workspace's store.

    Returns:
        Power in watts, with a UTC index named `time` and a column for each channel.

    Raises:
        NilmbenchError: If the dataset, house or channel is unknown, a time or `period` is invalid, or the result
            exceeds MAX_VALUES values or the available memory.
    """
    stored_house = Store(Workspace.from_paths(workspace, store).store).get_house(name, house)
    selected = _select_channels(stored_house, channels)
    start_time, end_time = parse_time_range(start, end)
    if period is None:
        times, watts = _load_readings(stored_house, selected, start_time, end_time)
    else:
        times, watts = _load_resampled(stored_house, selected, start_time, end_time, parse_duration(period))
    index = pd.DatetimeIndex(times.view("datetime64[ns]"), tz="UTC", name="time")
    return pd.DataFrame(watts.T, index, [channel.name for channel in selected], copy=False)


def _select_channels(house: House, names: str | int | Sequence[str | int] | None) -> tuple[Channel, ...]:
    if names is None:
        return house.channels
    if isinstance(names, str | int):
        names = [names]
    channels = tuple(dict.fromkeys(map(house.get_channel, names)))
    if not channels:
        raise NilmbenchError("`channels` is empty. Omit it to load all channels.")
    return channels


def _load_readings(house: House, channels: tuple[Channel, ...], start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the union of the channels' timestamps in ns, and watts with shape (channels, rows)."""
    readings = compute_with_dask([(read_channel, house, channel, start, end) for channel in channels])
    time_arrays = [channel_times for channel_times, _ in readings]
    times = time_arrays[0]
    if not all(np.array_equal(times, channel_times) for channel_times in time_arrays):
        times = np.sort(np.concatenate(time_arrays), kind="stable")  # merges the sorted runs
        times = times[np.r_[True, times[1:] != times[:-1]]]
    watts = _create_nan_array(len(channels), len(times))
    for column, (channel_times, values) in zip(watts, readings, strict=True):
        rows = slice(None) if len(channel_times) == len(times) else np.searchsorted(times, channel_times)
        column[rows] = values
    return times, watts


def _load_resampled(
    house: House, channels: tuple[Channel, ...], start: int, end: int, period: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start of each bin of `period` ns, and mean watts with shape (channels, bins)."""
    selection = ChannelSelection(house, channels, start, end, period)
    partitions = selection.split_time_range()
    grid_start = partitions[0][0] if partitions else 0
    grid_end = partitions[-1][1] if partitions else 0
    selection.check_size(grid_start, grid_end, UNCHECKED_GRID_VALUES)
    watts = _create_nan_array(len(channels), (grid_end - grid_start) // period)

    def fill_partition(partition_start: int, partition_end: int) -> None:
        rows = slice((partition_start - grid_start) // period, (partition_end - grid_start) // period)
        _, columns = selection.iter_columns(partition_start, partition_end)
        for column, values in zip(watts, columns, strict=True):
            column[rows] = values

    compute_with_dask([(fill_partition, *partition) for partition in partitions], scheduler="threads")
    return np.arange(grid_start, grid_end, period), watts


def _create_nan_array(channel_count: int, row_count: int) -> np.ndarray:
    size = f"{row_count:,} rows of {channel_count} channels"
    hint = "Load fewer `channels`, a shorter time range or a longer `period`."
    if channel_count * row_count > MAX_VALUES:
        raise NilmbenchError(f"{size} are over the limit of {MAX_VALUES:,} values. {hint}")
    try:
        return np.full((channel_count, row_count), np.nan)
    except MemoryError:
        raise NilmbenchError(f"{size} do not fit in memory. {hint}") from None
