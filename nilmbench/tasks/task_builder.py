"""Builds unresolved disaggregation tasks from a suite's `tasks`, or from a study's single-house keys."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import make_file_name
from nilmbench.core.timestamps import SECOND, parse_duration
from nilmbench.data.alignment import has_overlap
from nilmbench.data.house import Channel, House, get_appliance_type, is_known_type
from nilmbench.evaluation.splits import BlockedConfig
from nilmbench.tasks.config import SmoothingConfig
from nilmbench.tasks.disaggregation import DisaggregationTask, TestHouse
from nilmbench.tasks.house_selection import HousePeriod, StudyPeriods
from nilmbench.tasks.leakage import is_same_house
from nilmbench.tasks.meter_selection import (
    OnThresholds,
    deduplicate_appliances,
    get_appliance_meters,
    has_appliance,
    select_matching_mains,
)
from nilmbench.tasks.segments import Segment
from nilmbench.tasks.task_resolution import UnresolvedTask, build_missing_appliance_error

MAX_MAINS_PERIOD_RATIO = 1.5  # of the mains' sampling period to the task's period


@dataclasses.dataclass(frozen=True)
class HouseSelection:
    """A time range of a house, with the names of its meters.

    Attributes:
        channels: By appliance, the channel that overrides the lookup by type. None: the house has no such appliance.
        mains: The names of the mains channels. None selects them automatically.
    """

    house_period: HousePeriod
    channels: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    mains: Sequence[str] | None = None

    @property
    def house(self) -> House:
        return self.house_period.house

    def get_channel_name(self, appliance: str) -> str | None:
        """Return the name under which `appliance` is looked up, or None if `channels` excludes it."""
        channels_by_type = {get_appliance_type(name): channel for name, channel in self.channels.items()}
        return channels_by_type.get(get_appliance_type(appliance), appliance)

    def has_appliance(self, appliance: str) -> bool:
        """Return whether the house meters `appliance`, taking `channels` into account."""
        name = self.get_channel_name(appliance)
        return name is not None and has_appliance(self.house, name)


class TaskRoles(NamedTuple):
    """The house selections of one task, in the order of `TaskEntry.roles`."""

    train: list[HouseSelection]
    validate: list[HouseSelection]
    test: list[HouseSelection]
    leave_one_out: list[HouseSelection]


@dataclasses.dataclass(frozen=True)
class TaskRequest:
    """The settings of a task that do not depend on its houses.

    Attributes:
        appliances: None selects the appliances that have a threshold or, failing that, all submeters.
        period: Nanoseconds per row.
        sum_channels: Whether several channels of one type are summed, or are an error.
        adapt: Whether missing readings are reported and skipped, or are an error.
        runs: The smoothing of on/off states, by appliance.
    """

    appliances: Sequence[str] | None
    thresholds: OnThresholds
    period: int
    sum_channels: bool = True
    adapt: bool = False
    runs: Mapping[str, SmoothingConfig] = dataclasses.field(default_factory=dict)
    keep_outages: bool = False


class _TaskSegments(NamedTuple):
    segments: list[Segment]  # one for each selection
    on_watts: dict[str, float]  # by appliance


def build_study_tasks(
    periods: StudyPeriods,
    mains_names: Sequence[str] | None,
    request: TaskRequest,
    blocks: BlockedConfig | None,
    suffix: str,
) -> Iterator[UnresolvedTask]:
    """Yield one task for `chronological` and `transfer`, which share a model fit, and one for `blocked`.

    Args:
        periods: The training and test time ranges.
        mains_names: The mains channels of the training houses. None selects them automatically.
        request: The appliances, thresholds and period.
        blocks: The parameters of `blocked`, or None if that protocol is not run.
        suffix: Appended to the names of tasks and of predictions files.

    Raises:
        NilmbenchError: If the manifests show that an appliance, channel or time range is unavailable.
    """
    selections = [HouseSelection(period, mains=mains_names) for period in periods.train]
    protocols = []
    if periods.test:
        protocols.append("chronological")
        selections.append(HouseSelection(periods.test, mains=mains_names))
    if periods.transfer:
        protocols.append("transfer")
        selections.append(HouseSelection(periods.transfer))
    segments, on_watts = _build_segments(selections, request)
    train = tuple(segments[: len(periods.train)])
    is_required = bool(request.appliances)
    if protocols:
        tests = tuple(
            TestHouse(protocol, (segment,), file=protocol + suffix, ranking_group=protocol)
            for protocol, segment in zip(protocols, segments[len(train) :], strict=True)
        )
        task = DisaggregationTask(name="+".join(protocols) + suffix, on_watts=on_watts, train=train, tests=tests)
        yield UnresolvedTask(task, is_required)
    if blocks:
        name = f"blocked{suffix}"
        tests = (TestHouse("blocked", train, file=name, ranking_group="blocked"),)
        task = DisaggregationTask(name=name, on_watts=on_watts, train=train, tests=tests, blocks=blocks)
        yield UnresolvedTask(task, is_required)


def build_suite_tasks(
    name: str, roles: TaskRoles, mains_names: Sequence[str] | None, request: TaskRequest
) -> Iterator[UnresolvedTask]:
    """Yield one task or, for `leave_one_out`, one for each house, which trains on the others and on `train`.

    Args:
        name: The name of the suite's task.
        roles: Its houses and dates.
        mains_names: The study's `mains`, which applies in the houses that have those channels.
        request: The appliances, thresholds and period.

    Raises:
        NilmbenchError: If the manifests show that an appliance, channel or time range is unavailable, or if
            `leave_one_out` has a single house.
    """
    segments, on_watts = _build_segments(_apply_study_mains(list(itertools.chain(*roles)), mains_names), request)
    segment_iterator = iter(segments)
    train, validate, test, leave_one_out = (tuple(itertools.islice(segment_iterator, len(role))) for role in roles)
    period_label = f"{request.period / SECOND:g}s"
    runs = _parse_smoothing(request.runs, list(on_watts))

    def build_task(
        title: str, train_segments: tuple[Segment, ...], test_segments: Sequence[Segment], is_required: bool
    ) -> UnresolvedTask:
        tests = []
        for house, house_segments in _group_by_house(test_segments).items():
            is_seen = any(is_same_house(house, segment.house) for segment in (*train_segments, *validate))
            protocol = "chronological" if is_seen else "transfer"
            file_name = make_file_name(f"{name}-{house}-{period_label}")
            tests.append(TestHouse(protocol, house_segments, file_name, ranking_group=name, label=name))
        task = DisaggregationTask(
            name=title, on_watts=on_watts, runs=runs, train=train_segments, validate=validate, tests=tuple(tests)
        )
        return UnresolvedTask(task, is_required and not request.adapt, request.adapt)

    folds = _group_by_house(leave_one_out)
    if test:
        yield build_task(f"{name}, {period_label}", train, test, is_required=bool(request.appliances))
    elif len(folds) < 2:
        raise NilmbenchError(
            f"`leave_one_out` of “{name}” needs at least two houses, and has only {leave_one_out[0].house}."
        )
    for test_house, fold_segments in folds.items():
        other_segments = tuple(segment for segment in leave_one_out if segment.house != test_house)
        title = f"{name}, without {test_house}, {period_label}"
        yield build_task(title, train + other_segments, fold_segments, is_required=False)


def _build_segments(selections: Sequence[HouseSelection], request: TaskRequest) -> _TaskSegments:
    """Build the segments of one task, with the same appliances and, where possible, mains of the same AC type."""
    appliances = deduplicate_appliances(request.appliances or _list_default_appliances(selections, request))
    houses = list(dict.fromkeys(selection.house for selection in selections))
    request.thresholds.check_names(houses, appliances)
    channel_numbers = [name for name in appliances if name.isdigit()]
    if len(houses) > 1 and channel_numbers:
        raise NilmbenchError(
            f"`appliances` has the channel number {channel_numbers[0]}, which is a different appliance in each house. "
            "Give the appliance's name."
        )
    house_mains = select_matching_mains([(selection.house, selection.mains) for selection in selections])
    segments = [
        _build_segment(selection, legs, appliances, request)
        for selection, legs in zip(selections, house_mains, strict=True)
    ]
    on_watts = {}
    for appliance in appliances:
        meters = next((segment.meters[appliance] for segment in segments if appliance in segment.meters), None)
        if not meters:
            raise build_missing_appliance_error(segments, appliance)
        on_watts[appliance] = request.thresholds.get_threshold(appliance, meters, request.period)
    return _TaskSegments(segments, on_watts)


def _list_default_appliances(selections: Sequence[HouseSelection], request: TaskRequest) -> list[str]:
    overridden_names = [name for selection in selections for name in selection.channels]
    # A key such as `washer_dryer` must not score the meters of `washing_machine` a second time.
    names_by_meters: dict[tuple[tuple[Channel, ...], ...], str] = {}
    for name in (*request.thresholds.by_name, *overridden_names):
        if any(_find_meters(selection, name, request.sum_channels) for selection in selections):
            meters = tuple(tuple(_find_meters(selection, name, request.sum_channels)) for selection in selections)
            names_by_meters.setdefault(meters, name)
    first_house = selections[0].house
    appliances = list(names_by_meters.values()) or [channel.name for channel in first_house.submeters]
    if not appliances:
        raise NilmbenchError(f"{first_house} has no submeters, so there are no targets to train on.")
    return appliances


def _find_meters(selection: HouseSelection, appliance: str, sum_channels: bool) -> list[Channel]:
    """Return the appliance's channels, if any. An invalid override or an ambiguous name raises NilmbenchError."""
    name = selection.get_channel_name(appliance)
    if name is None:
        return []
    try:
        return get_appliance_meters(selection.house, name, sum_channels)
    except NilmbenchError:
        if name != appliance or selection.house.find_channels(name) or selection.has_appliance(appliance):
            raise
        return []


def _build_segment(
    selection: HouseSelection, legs: Sequence[Channel], appliances: Sequence[str], request: TaskRequest
) -> Segment:
    for name in selection.channels:
        if not is_known_type(name) and get_appliance_type(name) not in map(get_appliance_type, appliances):
            raise build_unknown_name_error("appliance in `channels`", name, appliances)
    mains_period = max(leg.period for leg in legs)
    if mains_period > MAX_MAINS_PERIOD_RATIO * request.period:
        raise NilmbenchError(
            f"{selection.house} has a mains reading every {mains_period / SECOND:g} s, which is too coarse for "
            f"period={request.period / SECOND:g}s. Set `period` to {mains_period / SECOND:g}s or more."
        )
    meters = {}
    for appliance in appliances:
        if channels := _find_meters(selection, appliance, request.sum_channels):
            meters[appliance] = channels
    house_period = selection.house_period
    max_duration = house_period.max_duration
    segment = Segment(
        house=selection.house,
        time_range=house_period.time_range,
        mains=legs,
        meters=meters,
        period=request.period,
        portion=house_period.portion,
        max_row_count=max(1, max_duration // request.period) if max_duration else None,
        keep_outages=request.keep_outages,
        min_coverage=house_period.min_coverage,
    )
    if not (request.adapt or has_overlap(legs, *segment.time_range)):
        raise segment.build_no_rows_error()
    return segment


def _parse_smoothing(runs: Mapping[str, SmoothingConfig], appliances: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return `bridge` and `drop` in nanoseconds, keyed by the names in `appliances`."""
    names_by_type = {get_appliance_type(name): name for name in appliances}
    durations = {}
    for name, smoothing in runs.items():
        if get_appliance_type(name) in names_by_type:
            bridge = parse_duration(smoothing.bridge) if smoothing.bridge else 0
            drop = parse_duration(smoothing.drop) if smoothing.drop else 0
            durations[names_by_type[get_appliance_type(name)]] = bridge, drop
        elif not is_known_type(name):
            raise build_unknown_name_error("appliance in `runs`", name, appliances)
    return durations


def _apply_study_mains(selections: list[HouseSelection], mains_names: Sequence[str] | None) -> list[HouseSelection]:
    """Set the study's `mains` in the houses that have those channels. If none has, set it in all, to raise later."""
    if not mains_names:
        return selections
    matches = [all(map(selection.house.find_channels, mains_names)) for selection in selections]
    updated_selections = []
    for selection, has_channels in zip(selections, matches, strict=True):
        if has_channels or not any(matches):
            selection = dataclasses.replace(selection, mains=selection.mains or mains_names)
        updated_selections.append(selection)
    return updated_selections


def _group_by_house(segments: Sequence[Segment]) -> dict[House, tuple[Segment, ...]]:
    """Group the segments by house, in order of first occurrence, and sort each group by time."""
    groups: dict[House, list[Segment]] = {}
    for segment in segments:
        groups.setdefault(segment.house, []).append(segment)
    return {house: tuple(sorted(group, key=lambda segment: segment.time_range)) for house, group in groups.items()}
