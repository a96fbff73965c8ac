"""Segments: the mains and selected submeters of one house over a time range, aligned to a fixed period."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import HOUR, SECOND, UNBOUNDED_TIME_RANGE, format_time_range
from nilmbench.data.alignment import ChannelGroups, build_no_rows_error, load_summed_groups
from nilmbench.data.house import Channel, House, format_group_name
from nilmbench.data.outages import find_outages
from nilmbench.evaluation.splits import count_training_rows
from nilmbench.execution.cache import TrialResult
from nilmbench.execution.trial import SharedInput
from nilmbench.models.inputs import MainsSeries
from nilmbench.tasks.base import InputGetter, make_input, make_single_house_indices
from nilmbench.tasks.leakage import HouseRows, build_leakage_arrays

TimeRange = tuple[int, int]  # [start, end), in nanoseconds
Portion = Literal["all", "first", "last"]  # of the rows with mains: all, the first 80%, or the last 20%


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """The definition of a segment. It holds no readings.

    Attributes:
        mains: The mains channels, which are summed.
        meters: By appliance, the channels that are summed.
        period: Nanoseconds per row.
        max_row_count: The segment ends after this many rows that have both mains and a submeter.
        keep_outages: Whether the constant values that fill an outage count as readings.
        min_coverage: The fraction of `expected_row_count` that a comparable result requires.
    """

    house: House
    time_range: TimeRange
    mains: Sequence[Channel]
    meters: Mapping[str, Sequence[Channel]]
    period: int
    portion: Portion = "all"
    max_row_count: int | None = None
    keep_outages: bool = False
    min_coverage: float = 0.0

    @functools.cached_property
    def input(self) -> SharedInput:
        """The shared input that aligns the readings. Its key identifies their content."""
        groups = [self.mains, *self.meters.values()]
        channel_numbers = []
        for group in groups:
            channel_numbers.append([channel.number for channel in group])
        row_options = self.time_range, self.period, self.portion, self.max_row_count, self.keep_outages
        build = functools.partial(_align_segment, self.house, groups, *row_options)
        return make_input("Aligning", [self.house.hash, channel_numbers, *row_options], build)

    @property
    def expected_row_count(self) -> int:
        """The row count without gaps. An unbounded start or end is that of the mains."""
        start, end = self.time_range
        if start == UNBOUNDED_TIME_RANGE[0]:
            start = max(leg.start for leg in self.mains)
        if end == UNBOUNDED_TIME_RANGE[1]:
            end = min(leg.end for leg in self.mains)
        row_count = max(end - start, 0) // self.period
        return min(row_count, self.max_row_count or row_count)

    def build_no_rows_error(self, appliance: str | None = None) -> NilmbenchError:
        """Return the error for a segment in which no row has the mains, or both the mains and `appliance`."""
        submeters = self.meters[appliance] if appliance else ()
        return build_no_rows_error(self.house, [*self.mains, *submeters], *self.time_range)

    def read(self, get: InputGetter) -> SegmentReadings:
        """Return the aligned readings."""
        return SegmentReadings(self, get(self.input))


def _align_segment(
    house: House,
    groups: ChannelGroups,
    time_range: TimeRange,
    period: int,
    portion: Portion,
    max_row_count: int | None,
    keep_outages: bool,
) -> TrialResult:
    """Align the channel groups, of which the first is the mains. `SegmentReadings` reads the result."""
    start, end = time_range
    if portion != "all":
        times, _ = load_summed_groups(house, groups[:1], start, end, period, keep_outages=keep_outages)
        split_time = int(times[count_training_rows(len(times))]) if len(times) else start
        if portion == "first":
            end = split_time
        else:
            start = split_time
    # Each portion is loaded separately, so that no reading is forward-filled across the split.
    times, watts = load_summed_groups(house, groups, start, end, period, keep_outages=keep_outages)
    if max_row_count:
        is_usable = ~np.isnan(watts[:, 0]) & ~np.isnan(watts[:, 1:]).all(axis=1)
        stop = np.searchsorted(np.cumsum(is_usable), max_row_count) + 1
        if stop < len(times):
            end = int(times[stop])
        times = times[:stop]
        watts = watts[:stop]
    has_mains = ~np.isnan(watts[:, 0])
    times = times[has_mains]
    submeter_watts = watts[has_mains, 1:]
    outages = find_outages(house, start, end, groups[0][0]).mains
    metadata = {
        "outage_duration": int(np.sum(outages.ends.clip(max=end) - outages.starts.clip(min=start))),
        "rows": len(times),
        "span": times[[0, -1]].tolist() if len(times) else None,
        "metered_row_counts": (~np.isnan(submeter_watts)).sum(axis=0).tolist(),
    }
    arrays = build_leakage_arrays(times, watts[has_mains, :1], submeter_watts)
    return TrialResult(metadata, arrays | {"watts": submeter_watts, "watts without mains": watts[~has_mains, 1:]})


@dataclasses.dataclass(frozen=True)
class SegmentReadings:
    """The rows of a segment that have a mains reading."""

    segment: Segment
    data: TrialResult

    def __len__(self) -> int:
        return self.data.metadata["rows"]

    @property
    def times(self) -> np.ndarray:
        """Nanoseconds, of shape (rows,)."""
        return self.data.arrays["times"]

    @property
    def mains(self) -> np.ndarray:
        """The sum of all legs in watts, of shape (rows, 1)."""
        return self.data.arrays["mains"]

    @functools.cached_property
    def _metered_row_counts(self) -> dict[str, int]:
        return dict(zip(self.segment.meters, self.data.metadata["metered_row_counts"], strict=True))

    def count_metered_rows(self, appliance: str) -> int:
        """Return the number of rows that also have a reading of `appliance`."""
        return self._metered_row_counts.get(appliance, 0)

    def get_watts(self, appliances: Sequence[str]) -> np.ndarray:
        """Return watts of shape (rows, appliances), with NaN for a missing reading or a missing submeter."""
        metered_appliances = list(self.segment.meters)
        metered_watts = self.data.arrays["watts"]
        if metered_appliances == list(appliances):
            return metered_watts
        watts = np.full((len(self), len(appliances)), np.nan, np.float32)
        for column_index, appliance in enumerate(appliances):
            if appliance in metered_appliances:
                watts[:, column_index] = metered_watts[:, metered_appliances.index(appliance)]
        return watts

    def get_inputs(self, appliances: Sequence[str]) -> MainsSeries:
        """Return the series without targets."""
        house_indices = make_single_house_indices(len(self))
        house_names = (str(self.segment.house),)
        return MainsSeries(self.times, self.mains, house_indices, house_names, self.segment.period, tuple(appliances))

    def get_series(self, appliances: Sequence[str]) -> MainsSeries:
        """Return the series with `appliances` as its targets."""
        return dataclasses.replace(self.get_inputs(appliances), targets=self.get_watts(appliances))

    def get_house_rows(self, role: str) -> HouseRows:
        """Return the input of the leakage checks."""
        return HouseRows(self.segment.house, role, self.data.arrays)

    def format_description(self, role: str) -> str:
        """Return the segment's line in a report's "Data" section."""
        segment = self.segment
        appliance_labels = []
        for appliance, channels in segment.meters.items():
            group_name = format_group_name(channels)
            appliance_labels.append(appliance if appliance == group_name else f"{appliance} ({group_name})")
        description = (
            f"{role}: {segment.house}, {format_time_range(*self.data.metadata['span'])} UTC, {len(self):,} rows at "
            f"{segment.period / SECOND:g} s with mains ({format_group_name(segment.mains)}; "
            f"{segment.mains[0].ac_type or 'unstated'} power). Appliances: {', '.join(appliance_labels) or 'none'}."
        )
        if outage_hours := self.data.metadata["outage_duration"] / HOUR:
            handling = "are kept as readings (`outages: keep`)" if segment.keep_outages else "are treated as gaps"
            description += f" Outages of {outage_hours:,.1f} hours, in which the mains is constant, {handling}."
        return description
