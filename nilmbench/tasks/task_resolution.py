"""Restricts a task to the appliances and segments that have readings.

An `UnresolvedTask` is built from the manifests alone, so most config errors are raised before a cluster starts.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.timestamps import format_time_range
from nilmbench.models.inputs import MainsSeries
from nilmbench.tasks.base import InputGetter
from nilmbench.tasks.deviations import Deviation
from nilmbench.tasks.disaggregation import DisaggregationTask
from nilmbench.tasks.leakage import find_overlaps, make_overlap_error
from nilmbench.tasks.segments import Segment, SegmentReadings


class SegmentIndex:
    """The readings and overlaps of all segments of a sweep, computed once: leave-one-out tasks share their segments."""

    def __init__(self, unresolved_tasks: Sequence[UnresolvedTask], get: InputGetter) -> None:
        segments = dict.fromkeys(segment for unresolved in unresolved_tasks for segment in unresolved.task.segments)
        self.readings = {segment: segment.read(get) for segment in segments}
        self.deviations = {segment: _find_sparse_meters(readings) for segment, readings in self.readings.items()}
        self._descriptions: dict[tuple[Segment, str], str] = {}
        non_empty = [segment for segment, readings in self.readings.items() if len(readings)]
        causes = find_overlaps([self.readings[segment].get_house_rows("") for segment in non_empty])
        self._overlaps = [(non_empty[first], non_empty[second], cause) for (first, second), cause in causes.items()]

    def describe_segment(self, segment: Segment, role: str) -> str:
        """Return `SegmentReadings.format_description`, cached."""
        if (segment, role) not in self._descriptions:
            self._descriptions[segment, role] = self.readings[segment].format_description(role)
        return self._descriptions[segment, role]

    def filter_metered(self, segments: Sequence[Segment], *appliances: str) -> tuple[Segment, ...]:
        """Return the segments that have a reading of any of `appliances`."""
        return tuple(segment for segment in segments if any(map(self.readings[segment].count_metered_rows, appliances)))

    def filter_non_empty(self, segments: Sequence[Segment]) -> tuple[Segment, ...]:
        """Return the segments that have a mains reading."""
        return tuple(segment for segment in segments if len(self.readings[segment]))

    def reject_overlap(self, segments_by_role: Mapping[str, Sequence[Segment]]) -> None:
        """Raise NilmbenchError if two segments share readings. Roles are ordered: training, validation, test."""
        roles = {segment: role.lower() for role, segments in segments_by_role.items() for segment in segments}
        for first, second, cause in self._overlaps:
            # A duplicate within the training set is harmless. One within the test set would count as two houses.
            if first in roles and second in roles and {roles[first], roles[second]} != {"training"}:
                first_rows, second_rows = (
                    self.readings[segment].get_house_rows(role)
                    for segment, role in roles.items()
                    if segment in (first, second)
                )
                raise make_overlap_error(first_rows, second_rows, cause)


@dataclasses.dataclass(frozen=True)
class ResolvedTask:
    """A task restricted to the available readings, with the report's lines about it.

    Attributes:
        task: None if no appliance can be both trained and tested.
        data: A description of each segment.
        left_out: Each appliance and house that is not scored, with the reason.
        empty: A description of each segment without rows.
        deviations: One for each appliance that has too few rows in a segment.
    """

    task: DisaggregationTask | None
    data: list[str]
    left_out: list[str]
    empty: list[str]
    deviations: list[Deviation]


@dataclasses.dataclass(frozen=True)
class UnresolvedTask:
    """A task with every requested appliance and house, before its readings are loaded.

    Attributes:
        is_required: Whether an appliance that cannot be trained or tested is an error, or is only reported.
        adapt: Whether a segment without rows is skipped, or is an error.
    """

    task: DisaggregationTask
    is_required: bool
    adapt: bool = False

    def resolve_task(self, index: SegmentIndex) -> ResolvedTask:
        """Restrict the task to the readings in `index`.

        Raises:
            NilmbenchError: If required readings are missing, or if two roles share readings.
        """
        task = self.task
        test_segments = () if task.blocks else tuple(task.test_segments)
        roles = {"Training": task.train, "Validation": task.validate, "Test": test_segments}
        empty_segments = [segment for segment in itertools.chain(*roles.values()) if not len(index.readings[segment])]
        if empty_segments and not self.adapt:
            raise empty_segments[0].build_no_rows_error()
        roles = {role: index.filter_non_empty(segments) for role, segments in roles.items()}
        index.reject_overlap(roles)
        appliances, exclusions = self._select_appliances(roles["Test"], index)
        restricted_task = _restrict_task(task, appliances, index)
        return ResolvedTask(
            task=restricted_task if restricted_task.tests else None,
            data=[index.describe_segment(segment, role) for role, segments in roles.items() for segment in segments],
            left_out=exclusions,
            empty=[
                f"{segment.house} has no readings from {format_time_range(*segment.time_range)}"
                for segment in empty_segments
            ],
            deviations=[
                deviation for segment in itertools.chain(*roles.values()) for deviation in index.deviations[segment]
            ],
        )

    def _select_appliances(self, test_segments: Sequence[Segment], index: SegmentIndex) -> tuple[list[str], list[str]]:
        """Return the appliances to train, and a line for each appliance and house that is not scored."""
        task = self.task
        appliances = []
        exclusions = []
        single_block_appliances = _find_single_block_appliances(task, index)
        for appliance in task.appliances:
            if appliance in single_block_appliances:
                cause = "under `blocked`, all its readings are in one block, whose fold has none to train on"
                exclusions.append(f"{appliance} in {task.train[0].house}: {cause}.")
                continue
            unmetered_roles = [
                segments
                for segments in (task.train, test_segments)
                if segments and not index.filter_metered(segments, appliance)
            ]
            if unmetered_roles and self.is_required:
                raise build_missing_appliance_error(unmetered_roles[0], appliance)
            # It is trained even if no test house meters it, so that the test houses cannot influence training.
            if index.filter_metered(task.train, appliance):
                appliances.append(appliance)
            exclusions += self._describe_exclusions(appliance, test_segments or task.train, not unmetered_roles, index)
        return appliances, exclusions

    def _describe_exclusions(
        self, appliance: str, scored_segments: Sequence[Segment], is_trained: bool, index: SegmentIndex
    ) -> Iterator[str]:
        metered_houses = {segment.house for segment in index.filter_metered(scored_segments, appliance)}
        for segment in scored_segments:
            prefix = f"{appliance} in {segment.house}"
            if segment.house in metered_houses:
                if not is_trained:
                    yield f"{prefix}: the training data of “{self.task.name}” has no reading of it."
            elif appliance in segment.meters:
                yield f"{prefix}: no row in those dates has both its submeter and the mains."
            else:
                yield f"{prefix}: the house has no such submeter."


def _find_single_block_appliances(task: DisaggregationTask, index: SegmentIndex) -> set[str]:
    """Return the metered appliances for which some fold has no training reading."""
    if not task.blocks:
        return set()
    series = MainsSeries.concatenate([index.readings[segment].get_series(task.appliances) for segment in task.train])
    is_metered = np.isfinite(series.targets)
    is_trainable = np.all([is_metered[fold.train].any(axis=0) for fold in task.split_into_folds(series)], axis=0)
    return set(itertools.compress(task.appliances, is_metered.any(axis=0) & ~is_trainable))


def _find_sparse_meters(readings: SegmentReadings) -> list[Deviation]:
    segment = readings.segment
    min_row_count = int(segment.min_coverage * segment.expected_row_count)
    deviations = []
    for appliance in segment.meters:
        row_count = readings.count_metered_rows(appliance)
        if row_count < min_row_count:
            text = f"{segment.house} has {row_count:,} rows of the {appliance} where {min_row_count:,} are required"
            deviations.append(Deviation(text, appliance))
    return deviations


def build_missing_appliance_error(segments: Sequence[Segment], appliance: str) -> NilmbenchError:
    """Return the error for an `appliance` that has no submeter, or no reading, in any of `segments`."""
    for segment in segments:
        if appliance in segment.meters:
            return segment.build_no_rows_error(appliance)
    houses = list(dict.fromkeys(segment.house for segment in segments))
    channel_names = dict.fromkeys(channel.name for house in houses for channel in house.channels)
    return build_unknown_name_error(f"channel of {' or '.join(map(str, houses))}", appliance, channel_names)


def _restrict_task(task: DisaggregationTask, appliances: Sequence[str], index: SegmentIndex) -> DisaggregationTask:
    tests = [
        dataclasses.replace(test, segments=index.filter_non_empty(test.segments))
        for test in task.tests
        if index.filter_metered(test.segments, *appliances)
    ]
    return dataclasses.replace(
        task,
        on_watts={appliance: task.on_watts[appliance] for appliance in appliances},
        train=index.filter_metered(task.train, *appliances),
        validate=index.filter_metered(task.validate, *appliances),
        tests=tuple(tests),
    )
