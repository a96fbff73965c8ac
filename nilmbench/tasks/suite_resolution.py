"""Matches a suite's tasks to the stored houses, using only their manifests, and lists the deviations."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import HOUR, SECOND, UNBOUNDED_TIME_RANGE, parse_duration
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.alignment import get_grid_period, has_overlap
from nilmbench.data.house import House, get_appliance_type
from nilmbench.tasks.config import SegmentEntry, TaskEntry
from nilmbench.tasks.deviations import Deviation
from nilmbench.tasks.house_lookup import (
    HouseKey,
    HouseLookup,
    format_download_hint,
    format_houses_title,
    get_dataset_family,
)
from nilmbench.tasks.house_selection import HousePeriod, parse_date_range
from nilmbench.tasks.meter_selection import get_substitute_types, has_appliance
from nilmbench.tasks.segments import TimeRange
from nilmbench.tasks.task_builder import MAX_MAINS_PERIOD_RATIO, HouseSelection, TaskRoles

MIN_DATE_COVERAGE = 0.9  # the fraction of a segment's dates that the mains must span
DAY = 24 * 3600 * SECOND


@dataclasses.dataclass(frozen=True)
class TaskCoverage:
    """The part of a suite's task that can run on the stored data.

    Attributes:
        appliances: The requested appliances that some house has. None selects the defaults.
        periods: Maps each period at which it runs to the requested period, in nanoseconds. Empty if it is skipped.
        missing_houses: The houses that are not stored.
        left_out: A line for each requested appliance that no house has.
        skip_reason: Why it cannot run, or "".
    """

    name: str
    entry: TaskEntry
    roles: TaskRoles
    appliances: list[str] | None
    periods: dict[int, int]
    deviations: list[Deviation]
    missing_houses: list[HouseKey]
    left_out: list[str] = dataclasses.field(default_factory=list)
    skip_reason: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class _HouseRequest:
    """One house of one `SegmentEntry`."""

    role_index: int  # in `TaskRoles`
    entry: SegmentEntry
    number: int

    @property
    def house_key(self) -> HouseKey:
        return get_dataset_family(self.entry.dataset) or self.entry.dataset, self.number

    @property
    def time_range(self) -> TimeRange:
        return parse_date_range(self.entry.dates)

    def to_selection(self, house: House) -> HouseSelection:
        max_duration = parse_duration(self.entry.first) if self.entry.first else None
        period = HousePeriod(house, self.time_range, max_duration=max_duration, min_coverage=self.entry.min_coverage)
        return HouseSelection(period, self.entry.channels, self.entry.mains)


@dataclasses.dataclass(frozen=True)
class CoverageResolver:
    """Selects a stored copy of each house of a task.

    Attributes:
        adapt: Whether missing houses are skipped, and other dates, channels and periods may replace missing ones.
    """

    lookup: HouseLookup
    adapt: bool

    def resolve_coverage(
        self, name: str, entry: TaskEntry, appliances: list[str] | None, periods: Sequence[int]
    ) -> TaskCoverage:
        """Return the coverage of the task `entry`, for the requested `appliances` and `periods` (nanoseconds).

        Raises:
            NilmbenchError: If a house is not stored and `adapt` is false.
        """
        requests = list(self._iter_requests(entry))
        requests_by_house = collections.defaultdict(list)
        for request in requests:
            requests_by_house[request.house_key].append(request)
        selections: dict[_HouseRequest, HouseSelection] = {}
        house_deviations = []
        missing_houses = []
        for house_key, house_requests in requests_by_house.items():
            copies = self._find_copies(house_requests[0].entry.dataset, house_requests[0].number)
            if not copies:
                missing_houses.append(house_key)
                continue
            # One copy serves all segments of a house, since two copies may have different timestamps.
            candidates = [_CandidateCopy(house, house_requests, appliances or (), self.adapt) for house in copies]
            best_copy = max(candidates, key=_CandidateCopy.compute_rank)
            house_deviations += best_copy.list_deviations()
            selections.update(zip(house_requests, best_copy.selections, strict=True))
        roles = TaskRoles([], [], [], [])
        for request in requests:
            if request in selections:
                roles[request.role_index].append(selections[request])
        missing_houses += self._list_unstored_houses(entry)
        deviations = [*map(Deviation, _describe_missing_houses(missing_houses)), *house_deviations]
        requested_periods = {period: period for period in periods}
        coverage = TaskCoverage(name, entry, roles, appliances, requested_periods, deviations, missing_houses)
        return _adapt_coverage(coverage) if self.adapt else coverage

    def _iter_requests(self, entry: TaskEntry) -> Iterator[_HouseRequest]:
        for role_index, segments in enumerate(entry.roles):
            for segment in segments:
                for number in segment.houses or self._list_default_numbers(segment.dataset):
                    yield _HouseRequest(role_index, segment, number)

    def _list_unstored_houses(self, entry: TaskEntry) -> list[HouseKey]:
        """Return the public houses that `_list_default_numbers` omits from the segments without `houses`."""
        unstored_houses = set()
        for segment in itertools.chain(*entry.roles):
            family = get_dataset_family(segment.dataset)
            if family and not segment.houses:
                all_numbers = set(self.lookup.list_house_numbers(family))
                omitted_numbers = all_numbers - set(self._list_default_numbers(segment.dataset))
                unstored_houses |= {(family, number) for number in omitted_numbers}
        return sorted(unstored_houses)

    def _is_literal_name(self, dataset: str) -> bool:
        """Without `adapt` or `copies`, the name of a stored dataset refers to that dataset alone."""
        return not self.adapt and not self.lookup.candidate_datasets and self.lookup.is_stored(dataset)

    def _list_default_numbers(self, dataset: str) -> list[int]:
        """Return the house numbers of a segment without `houses`."""
        if self.adapt:
            return self.lookup.list_house_numbers(dataset)
        numbers = [] if self._is_literal_name(dataset) else self.lookup.list_house_numbers(dataset)
        stored_numbers = [number for number in numbers if self.lookup.find_copies(dataset, number)]
        return stored_numbers or list(self.lookup.find_houses(dataset))

    def _find_copies(self, dataset: str, number: int) -> list[House]:
        copies = [] if self._is_literal_name(dataset) else self.lookup.find_copies(dataset, number)
        if copies or self.adapt:
            return copies
        # `Store.get_house` raises the error for an unknown number.
        return [self.lookup.find_houses(dataset).get(number) or self.lookup.store.get_house(dataset, number)]


def raise_if_all_skipped(coverages: Sequence[TaskCoverage]) -> None:
    """Raise NilmbenchError, with the download commands, if no task can run."""
    if not coverages or not all(coverage.skip_reason for coverage in coverages):
        return
    missing_houses = list(dict.fromkeys(key for coverage in coverages for key in coverage.missing_houses))
    reason = _format_missing_reason(missing_houses) if missing_houses else coverages[0].skip_reason
    raise NilmbenchError(f"The stored data covers no task: {reason}")


def _describe_missing_houses(missing_houses: Sequence[HouseKey]) -> Iterator[str]:
    for dataset, keys in itertools.groupby(sorted(missing_houses), key=lambda key: key[0]):
        numbers = [number for _, number in keys]
        yield f"{format_houses_title(dataset, numbers)} {'is' if len(numbers) == 1 else 'are'} not stored"


def _format_missing_reason(missing_houses: Sequence[HouseKey]) -> str:
    return f"{'; '.join(_describe_missing_houses(missing_houses))}. {format_download_hint(missing_houses)}"


def _can_test(coverage: TaskCoverage, appliance: str | None) -> bool:
    """Return whether a training house and a test house both have `appliance`. None matches any house."""

    def count_houses(role: list[HouseSelection]) -> int:
        return len({selection.house for selection in role if appliance is None or selection.has_appliance(appliance)})

    if coverage.entry.leave_one_out:
        return count_houses(coverage.roles.leave_one_out) > 1
    return count_houses(coverage.roles.train) > 0 and count_houses(coverage.roles.test) > 0


def _adapt_coverage(coverage: TaskCoverage) -> TaskCoverage:
    """Restrict a task to the appliances and periods that its stored houses allow, or skip it."""
    requested_appliances: Sequence[str | None] = coverage.appliances or ()
    if not any(_can_test(coverage, appliance) for appliance in requested_appliances or [None]):
        skip_reason = "none of its appliances is in both a training house and a test house."
        if coverage.missing_houses:
            skip_reason = _format_missing_reason(coverage.missing_houses)
        return dataclasses.replace(coverage, periods={}, skip_reason=skip_reason)
    selections = list(itertools.chain(*coverage.roles))
    appliances = []
    exclusions = []
    for appliance in coverage.appliances or ():
        if any(selection.has_appliance(appliance) for selection in selections):
            appliances.append(appliance)
        else:
            exclusions.append(f"{appliance}: no house of “{coverage.name}” has one.")
    legs = [leg for selection in selections for leg in selection.house.get_mains(selection.mains)]
    mains_period = get_grid_period(legs)
    periods = {period: period for period in coverage.periods if mains_period <= MAX_MAINS_PERIOD_RATIO * period}
    unsupported_periods = [period for period in coverage.periods if period not in periods]
    if unsupported_periods:
        periods = {mains_period: max(unsupported_periods)} | periods
    return dataclasses.replace(coverage, appliances=appliances or None, periods=periods, left_out=exclusions)


class _CopyRank(NamedTuple):
    """The criteria for selecting among copies of a house, in order of priority. Higher is better."""

    metered_count: int
    has_requested_dates: bool
    negated_deviation_count: int
    duration_days: int
    negated_mains_period: int


class _CandidateCopy:
    """One stored copy of a house, matched against all of a task's requests for that house."""

    def __init__(self, house: House, requests: Sequence[_HouseRequest], appliances: Sequence[str], adapt: bool) -> None:
        self.house = house
        self.requests = requests
        self.appliances = appliances
        self.family = get_dataset_family(requests[0].entry.dataset)
        self.requested_selections = [request.to_selection(house) for request in requests]
        self.selections = self.requested_selections
        if adapt:
            self.selections = _adapt_dates([self._adapt_channels(selection) for selection in self.selections])

    def compute_rank(self) -> _CopyRank:
        start, end = self.house.time_range
        return _CopyRank(
            metered_count=sum(
                selection.has_appliance(appliance) for selection in self.selections for appliance in self.appliances
            ),
            has_requested_dates=all(
                _has_mains_readings(selection, request.time_range)
                for selection, request in zip(self.selections, self.requests, strict=True)
            ),
            negated_deviation_count=-len(self.list_deviations()),
            duration_days=round((end - start) / DAY),
            negated_mains_period=-max(leg.period for leg in self.house.get_mains()),
        )

    def list_deviations(self) -> list[Deviation]:
        deviations = []
        if self.house.origin.simulated:
            deviations.append(Deviation("the data is simulated"))
        elif self.family and not self.house.origin.family:
            deviations.append(Deviation(f"{self.house} is not in the publisher's layout, so it may have been altered"))
        for request, requested, actual in zip(self.requests, self.requested_selections, self.selections, strict=True):
            deviations += self._iter_date_deviations(request, actual)
            if actual.mains != requested.mains:
                deviations.append(Deviation(f"{self.house} lacks the mains meter {'+'.join(requested.mains or ())}"))
            deviations += self._iter_meter_deviations(requested, actual)
        return list(dict.fromkeys(deviations))

    def _is_valid_channel_name(self, name: str) -> bool:
        """Channel numbers match the publisher's only in a house that was recognised."""
        if not self.family or self.house.origin.family:
            return True
        return not any(term.strip().isdigit() for term in name.split("+"))

    def _adapt_channels(self, selection: HouseSelection) -> HouseSelection:
        """Drop the channel overrides that this copy lacks, so that those appliances are looked up by type."""
        channels = {
            appliance: name
            for appliance, name in selection.channels.items()
            if name is None or (self._is_valid_channel_name(name) and has_appliance(self.house, name))
        }
        has_mains = all(
            self._is_valid_channel_name(name) and self.house.find_channels(name) for name in selection.mains or ()
        )
        return HouseSelection(selection.house_period, channels, selection.mains if has_mains else None)

    def _iter_date_deviations(self, request: _HouseRequest, selection: HouseSelection) -> Iterator[Deviation]:
        start, end = _get_mains_time_range(selection)
        requested_start, requested_end = request.time_range
        requested_duration = requested_end - requested_start
        is_bounded = request.entry.dates and None not in request.entry.dates
        overlap = max(min(end, requested_end) - max(start, requested_start), 0)
        if selection.house_period.time_range != request.time_range:
            yield Deviation(f"{self.house} has other dates")
        elif is_bounded and overlap < MIN_DATE_COVERAGE * requested_duration:
            yield Deviation(f"{self.house} spans {overlap / DAY:,.0f} of the {requested_duration / DAY:,.0f} days")
        if request.entry.lasts:
            min_duration = parse_duration(request.entry.lasts)
            if end - start < min_duration:
                days = (end - start) / DAY
                yield Deviation(f"{self.house} spans {days:,.0f} days, and the original over {min_duration / DAY:,.0f}")

    def _iter_meter_deviations(self, requested: HouseSelection, actual: HouseSelection) -> Iterator[Deviation]:
        for appliance in self.appliances:
            name = requested.get_channel_name(appliance)
            if name and not actual.has_appliance(appliance) and (name != appliance or self._is_in_original(appliance)):
                yield Deviation(f"{self.house} lacks the {appliance}", appliance)
            elif name != actual.get_channel_name(appliance):
                yield Deviation(f"the {appliance} of {self.house} is not channel {name}", appliance)

    def _is_in_original(self, appliance: str) -> bool:
        """Return whether the publisher's version of the house meters `appliance` or its substitute."""
        if not self.family:
            return False
        labels = load_builtin_config("datasets")[self.family]["houses"].get(self.requests[0].number, ())
        appliance_type = get_appliance_type(appliance)
        accepted_types = {appliance_type, get_substitute_types().get(appliance_type)}
        return not accepted_types.isdisjoint(map(get_appliance_type, labels))


def _has_mains_readings(selection: HouseSelection, time_range: TimeRange) -> bool:
    return has_overlap(selection.house.get_mains(selection.mains), *time_range)


def _get_mains_time_range(selection: HouseSelection) -> TimeRange:
    legs = selection.house.get_mains(selection.mains)
    return max(leg.start for leg in legs), min(leg.end + leg.period for leg in legs)


def _adapt_dates(selections: list[HouseSelection]) -> list[HouseSelection]:
    """If a house has no readings in some selection's dates, shift all its selections to its start and scale to fit."""
    requested_start = min(selection.house_period.time_range[0] for selection in selections)
    requested_end = max(selection.house_period.time_range[1] for selection in selections)
    if requested_start == UNBOUNDED_TIME_RANGE[0] or requested_end == UNBOUNDED_TIME_RANGE[1]:
        return selections
    if all(_has_mains_readings(selection, selection.house_period.time_range) for selection in selections):
        return selections
    mains_start, mains_end = _get_mains_time_range(selections[0])
    requested_duration = requested_end - requested_start
    duration = min(mains_end - mains_start, requested_duration)

    def map_time(time: int) -> int:
        return (mains_start + (time - requested_start) * duration // requested_duration) // HOUR * HOUR

    shifted_selections = []
    for selection in selections:
        start, end = selection.house_period.time_range
        house_period = dataclasses.replace(selection.house_period, time_range=(map_time(start), map_time(end)))
        shifted_selections.append(dataclasses.replace(selection, house_period=house_period))
    return shifted_selections
