"""Grouping of one house's partitions into streams, and reading of those streams."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nilmbench.core.timestamps import HOUR, format_timestamp
from nilmbench.data.house import MAX_GAP_PERIODS, Meter
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.readers.tabular.meter_mapping import MeterColumn
from nilmbench.ingestion.readers.tabular.partitioning import Partition
from nilmbench.ingestion.readers.tabular.path_parser import ParsedPath
from nilmbench.ingestion.readers.tabular.timezones import convert_to_utc
from nilmbench.ingestion.source import Block, MeterStream, ReaderLog
from nilmbench.ingestion.unit_conversion import UNITS, scale_values

MAX_GAP_BETWEEN_FILES = 24 * HOUR
NO_TIMEZONE_NOTE = "The timestamps have no zone and were read as UTC. If they are local times, give --timezone."


class _ScaledColumn(NamedTuple):
    position: int  # in the partition's value columns
    factor: float  # to the meter's unit


@dataclass(frozen=True)
class _ReadPlan:
    partition: Partition
    columns: dict[int, _ScaledColumn] = field(default_factory=dict)  # by meter number

    @property
    def path(self) -> Path:
        return self.partition.layout.source.path


class _FileTimeRange(NamedTuple):
    start: int
    end: int
    row_count: int
    path: Path


def iter_streams(
    columns_by_meter: dict[Meter, list[MeterColumn]],
    partitions: Sequence[Partition],
    parsed_paths: dict[Path, ParsedPath] | None,
) -> Iterator[MeterStream]:
    """Yield one stream for each group of partitions that share meters, to be read in file order.

    `parsed_paths` is None if the files are known to belong to one house, which disables the continuity check.
    """
    plans = {id(partition): _ReadPlan(partition) for partition in partitions}
    group_ids = {meter.number: meter.number for meter in columns_by_meter}
    for meter, columns in columns_by_meter.items():
        for column in columns:
            plan = plans[id(column.partition)]
            if plan.columns:
                _merge_groups(group_ids, group_ids[meter.number], group_ids[next(iter(plan.columns))])
            indices = [value_column.index for value_column in column.partition.layout.value_columns]
            factor = column.scale / UNITS[meter.unit or "W"]
            plan.columns[meter.number] = _ScaledColumn(indices.index(column.column.index), factor)
    plans_by_group = defaultdict(list)
    for plan in plans.values():
        if plan.columns:
            plans_by_group[group_ids[next(iter(plan.columns))]].append(plan)
    meters_by_group = defaultdict(list)
    for meter in columns_by_meter:
        meters_by_group[group_ids[meter.number]].append(meter)
    for group_id, group_plans in plans_by_group.items():
        yield _build_stream(meters_by_group[group_id], group_plans, parsed_paths)


def _merge_groups(group_ids: dict[int, int], old_id: int, new_id: int) -> None:
    if old_id != new_id:
        group_ids.update({number: new_id for number, group_id in group_ids.items() if group_id == old_id})


def _build_stream(
    meters: Sequence[Meter], plans: Sequence[_ReadPlan], parsed_paths: dict[Path, ParsedPath] | None
) -> MeterStream:
    file_indices = {path: index for index, path in enumerate(dict.fromkeys(plan.path for plan in plans))}
    spill_paths = dict.fromkeys(plan.partition.spill_path for plan in plans if plan.partition.spill_path)
    file_names = {}
    if parsed_paths:
        file_names = {path: (*parsed_paths[path].directories, parsed_paths[path].stem) for path in file_indices}
    return MeterStream(
        tuple(meters),
        (*file_indices, *spill_paths),
        functools.partial(_read_stream, plans, file_indices, file_names if len(set(file_names.values())) > 1 else {}),
        stamped_at_end=all(plan.partition.layout.time_columns.is_interval_end for plan in plans),
    )


def _read_stream(
    plans: Sequence[_ReadPlan], file_indices: dict[Path, int], file_names: dict[Path, tuple[str, ...]], log: ReaderLog
) -> Iterator[Block]:
    """`file_names` holds each file's name without its date, if files of different names are being joined."""
    time_ranges = []
    for plan in plans:
        log.file_index = file_indices[plan.path]
        blocks = plan.partition.read(log)
        timezone = plan.partition.layout.time_columns.timezone
        if timezone is not None and timezone != "UTC":
            blocks = convert_to_utc(blocks, timezone, plan.path, log)
        for rows in blocks:
            if timezone is None and NO_TIMEZONE_NOTE not in log.notes and rows.is_local.any():
                log.notes.append(NO_TIMEZONE_NOTE)
            times = rows.times
            if file_names and len(times):
                time_ranges.append(_FileTimeRange(int(times.min()), int(times.max()), len(times), plan.path))
            yield (
                times,
                {
                    number: scale_values(rows.values[column.position], column.factor)
                    for number, column in plan.columns.items()
                },
            )
    _check_continuity(time_ranges, file_names)


def _check_continuity(time_ranges: Sequence[_FileTimeRange], file_names: dict[Path, tuple[str, ...]]) -> None:
    """Raise if differently named files are separated by a gap: nothing then shows that they are one house."""
    if not time_ranges:
        return
    earlier, *later_ranges = sorted(time_ranges)
    for later in later_ranges:
        spacing = (earlier.end - earlier.start) / max(1, earlier.row_count - 1)
        is_gap = later.start - earlier.end > max(MAX_GAP_BETWEEN_FILES, MAX_GAP_PERIODS * spacing)
        if is_gap and file_names[earlier.path] != file_names[later.path]:
            level = "file" if file_names[earlier.path][:-1] == file_names[later.path][:-1] else "folder"
            message = (
                f"{earlier.path} ends at {format_timestamp(earlier.end)}, and {later.path} starts at "
                f"{format_timestamp(later.start)} with the same meters. Give --houses-in {level} if each {level} is a "
                "house, or --houses-in none if they are one house."
            )
            raise AmbiguousInputError(ValidationIssue(message, [Placeholder("houses_in", "VALUE")]))
        if later.end > earlier.end:
            earlier = later
