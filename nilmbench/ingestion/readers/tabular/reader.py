"""The reader of tables with a column, file, directory or set of rows per meter, including REFIT's files.

Its steps, by module: open each table (`csv_source`, `table_source`), infer its layout (`schema_inference`), split it
by key (`partitioning`), assign the partitions to houses (`path_parser`) and name each house's meters (`meter_mapping`).
A table without key columns is parsed only when its stream is read (`streams`, `row_parser`).
"""

import dataclasses
import functools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import format_list, normalize_name
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import SIMULATED_MARKER_FILE, HouseOrigin, Meter
from nilmbench.ingestion.diagnostics import ANY_OPTION, ValidationIssue
from nilmbench.ingestion.meter_names import is_supply
from nilmbench.ingestion.readers.tabular.csv_source import open_csv
from nilmbench.ingestion.readers.tabular.header_parser import parse_header
from nilmbench.ingestion.readers.tabular.meter_mapping import (
    MeterColumn,
    assign_roles,
    find_mains_ambiguity,
    group_by_meter,
    list_meter_columns,
)
from nilmbench.ingestion.readers.tabular.partitioning import Partition, split_into_partitions
from nilmbench.ingestion.readers.tabular.path_parser import (
    HouseId,
    ParsedPath,
    assign_house_numbers,
    assign_houses,
    parse_paths,
)
from nilmbench.ingestion.readers.tabular.row_parser import resolve_date_order
from nilmbench.ingestion.readers.tabular.schema_inference import (
    PATH_SOURCES,
    TableLayout,
    find_title_unit,
    infer_layout,
)
from nilmbench.ingestion.readers.tabular.streams import iter_streams
from nilmbench.ingestion.readers.tabular.table_source import PARQUET_SUFFIX, TableSource, open_parquet
from nilmbench.ingestion.readers.tabular.unpivot import unpivot_table
from nilmbench.ingestion.source import DetectedHouse, ReaderConfig


def detect_houses(files: Sequence[Path], options: ReaderConfig, temp_directory: Path) -> list[DetectedHouse]:
    """Return the houses in CSV and Parquet `files`, sorted by number."""
    sources = [source for source in _open_tables(files, options) if source.sample]
    if not sources:
        raise NilmbenchError(
            f"{_get_location(files)} holds no readings: no row below a header has a recognised timestamp. For "
            "timestamps in another notation, give --time-format."
        )
    parsed_paths = parse_paths(files, options.files)
    ids_by_path = assign_houses(parsed_paths.values(), options.houses_in if options.houses_in in PATH_SOURCES else None)
    layouts_by_house = defaultdict(list)
    for source in sources:
        layouts_by_house[ids_by_path[source.path]].append(infer_layout(source, options))
    partitions = []
    for layouts in layouts_by_house.values():
        for layout in resolve_date_order(layouts, options):
            partitions += split_into_partitions(layout, options, temp_directory)
    partitions_by_house = _group_by_house(partitions, ids_by_path, options.house)
    if not partitions_by_house:
        raise NilmbenchError(f"{_get_location(files)} holds no readings.")
    empty_files = sorted(set(files) - {source.path for source in sources})
    houses = []
    for house_id, house_partitions in partitions_by_house.items():
        notes = [f"{path} holds no readings." for path in empty_files if ids_by_path[path] == house_id]
        houses.append(_build_house(house_id, house_partitions, parsed_paths, options, notes))
    return sorted(houses, key=lambda house: house.number)


def _open_tables(files: Sequence[Path], options: ReaderConfig) -> list[TableSource]:
    times_in_header = options.times_in == "header"
    sources = []
    for path in files:
        if PARQUET_SUFFIX.search(path.name):
            sources.append(open_parquet(path, times_in_header))
        else:
            sources += open_csv(path, options)
    if times_in_header:
        sources = [unpivot_table(source, options) for source in sources]
    if options.transform_table:
        sources = [options.transform_table(source) for source in sources]
    return sources


def _group_by_house(
    partitions: Sequence[Partition], ids_by_path: dict[Path, HouseId], requested_number: int | None
) -> dict[HouseId, list[Partition]]:
    keys = {partition.house_key for partition in partitions if partition.house_key is not None}
    ids_by_key = assign_house_numbers(keys)
    groups = defaultdict(list)
    for partition in partitions:
        if partition.house_key is None:
            groups[ids_by_path[partition.layout.source.path]].append(partition)
        else:
            groups[ids_by_key[partition.house_key]].append(partition)
    # --house selects among the numbers in a key column, and does not renumber them.
    key_numbers = [house_id.number for house_id in ids_by_key.values() if house_id.name is None]
    if key_numbers and requested_number not in (None, *(house_id.number for house_id in groups)):
        raise build_unknown_name_error("house in the source", requested_number, key_numbers)
    return groups


def _get_location(paths: Sequence[Path]) -> Path:
    return paths[0] if len(set(paths)) == 1 else paths[0].parent


def _build_house(
    house_id: HouseId,
    partitions: list[Partition],
    parsed_paths: dict[Path, ParsedPath],
    options: ReaderConfig,
    notes: list[str],
) -> DetectedHouse:
    layout = partitions[0].layout
    columns, excluded_names = list_meter_columns(partitions, parsed_paths, options)
    export_names = [name for name in excluded_names if is_supply(name)]
    if other_names := [name for name in excluded_names if name not in export_names]:
        notes.append(
            f"Not stored (not active power): {format_list(other_names, 8)}. To keep one, give --rename COLUMN=NAME."
        )
    if _is_refit(layout.source):  # restore the published numbering if the columns were reordered
        columns.sort(key=lambda column: normalize_name(column.header.label))
    groups = group_by_meter(columns)
    meters = assign_roles(list(groups))
    origin = HouseOrigin(
        "table",
        timezone=options.timezone or _get_named_timezone(layout) or "UTC",
        simulated=(layout.source.path.parent / SIMULATED_MARKER_FILE).exists(),
        name=house_id.name,
    )
    if options.format == "refit" or (not options.format and _is_refit(layout.source)):
        origin, meters = _apply_refit_metadata(house_id.number or options.house, origin, meters, notes)
    if export_names:
        notes.append(
            f"Export to the grid is not stored ({format_list(export_names, 4)}). The mains is net of generation."
        )
    has_unit = any(column.header.unit for column in columns)
    is_house_declared = options.houses_in or house_id != HouseId(None) or options.meters_in == "none"
    columns_by_meter = dict(zip(meters, groups.values(), strict=True))
    return DetectedHouse(
        1 if house_id.number is None else house_id.number,
        origin,
        _get_location([partition.layout.source.path for partition in partitions]),
        tuple(iter_streams(columns_by_meter, partitions, None if is_house_declared else parsed_paths)),
        tuple(notes),
        {meter.number: _list_aliases(group, len(meters)) for meter, group in columns_by_meter.items()},
        columns={meter.number: group[0].column.header.text for meter, group in columns_by_meter.items()},
        layout=tuple(_describe_layout(house_id, partitions, columns)),
        source_names=_get_source_names(partitions, [*excluded_names, *(meter.label for meter in meters)]),
        inferred_options=_infer_options(partitions),
        mains_issue=_find_mains_issue(meters, options),
        title_unit=None if has_unit else find_title_unit(layout.source)[1],
        is_times_in_explicit=bool(options.times_in),
        needs_mains=not options.no_mains,
        is_one_source="none" in (options.houses_in, options.meters_in),
        meters_in=_infer_meters_in(layout, columns),
        build_conflict_issue=functools.partial(_build_conflict_issue, columns, parsed_paths),
    )


def _get_named_timezone(layout: TableLayout) -> str:
    """Return the table's time zone if it is an IANA name rather than a fixed offset, else ""."""
    timezone = layout.time_columns.timezone or ""
    return timezone if "/" in timezone else ""


def _find_mains_issue(meters: Sequence[Meter], options: ReaderConfig) -> ValidationIssue | None:
    if options.mains or options.no_mains:
        return None
    ignored_names = {normalize_name(name) for name in options.ignore}
    labels = [meter.label for meter in meters if meter.is_mains and not meter.disabled]
    return find_mains_ambiguity([label for label in labels if normalize_name(label) not in ignored_names])


def _infer_meters_in(layout: TableLayout, columns: Sequence[MeterColumn]) -> str | None:
    if layout.meter_key_columns:
        return layout.source.header[layout.meter_key_columns[0]]
    return "file" if any(column.name_source == "file" for column in columns) else None


def _get_source_names(partitions: Sequence[Partition], meter_names: Sequence[str]) -> tuple[str, ...]:
    headers = dict.fromkeys(header for partition in partitions for header in partition.layout.source.header if header)
    names = [*headers, *meter_names]
    return tuple(dict.fromkeys([*names, *(parse_header(name).label for name in names)]))


def _infer_options(partitions: Sequence[Partition]) -> dict[str, str]:
    """Return the options that describe every one of `partitions`."""
    common = _infer_layout_options(partitions[0].layout)
    for partition in partitions:
        inferred = _infer_layout_options(partition.layout)
        common = {name: value for name, value in common.items() if value and inferred[name] == value}
    return common


def _infer_layout_options(layout: TableLayout) -> dict[str, str]:
    header = layout.source.header
    time_columns = layout.time_columns
    return {
        "time": header[time_columns.indices[0]] if len(time_columns.indices) == 1 else "",
        "time_at": "end" if time_columns.is_interval_end else "",
        "timezone": _get_named_timezone(layout),
        "date_order": time_columns.date_order,
        "houses_in": "" if layout.house_key_column is None else header[layout.house_key_column],
        "meters_in": header[layout.meter_key_columns[0]] if len(layout.meter_key_columns) == 1 else "",
    }


def _list_aliases(columns: Sequence[MeterColumn], meter_count: int) -> list[str]:
    """Return the names by which options can refer to a meter. A value column of several meters names none of them."""
    names = [name for column in columns for name in (column.header.text, column.header.label)]
    if meter_count == 1:
        names += [meter_column.column.header.text for meter_column in columns]
    return list(dict.fromkeys(names))


def _is_refit(source: TableSource) -> bool:
    names = set(map(normalize_name, source.header))
    return {"unix", "aggregate"} <= names and any(f"appliance{number}" in names for number in range(1, 10))


def _apply_refit_metadata(
    house_number: int | None, origin: HouseOrigin, meters: list[Meter], notes: list[str]
) -> tuple[HouseOrigin, list[Meter]]:
    metadata = load_builtin_config("datasets")["refit"]
    if house_number not in metadata["houses"]:
        notes.append(
            "The columns are REFIT's, but the house number is not one of REFIT's. Give --house to use the published "
            "appliance names, or name the columns with --rename."
        )
        return origin, meters
    labels = {f"appliance{number}": label for number, label in enumerate(metadata["houses"][house_number], 1)}
    meters = [
        dataclasses.replace(meter, label=labels.get(normalize_name(meter.label), meter.label), ac_type="active")
        for meter in meters
    ]
    return dataclasses.replace(origin, family="refit", house=house_number, timezone=metadata["timezone"]), meters


def _describe_layout(
    house_id: HouseId, partitions: Sequence[Partition], columns: Sequence[MeterColumn]
) -> Iterator[str]:
    layouts = list({id(partition.layout): partition.layout for partition in partitions}.values())
    yield f"Time: {format_list(list(dict.fromkeys(map(_describe_time_columns, layouts))))}."
    file_names = list(dict.fromkeys(layout.source.path.name for layout in layouts))
    file_count = len({layout.source.path for layout in layouts})
    location = file_names[0] if file_count == 1 else f"{file_count:,} files ({format_list(file_names, 3)})"
    if layouts[0].house_key_column is not None:
        key_name = _format_column_names(layouts[0], [layouts[0].house_key_column])
        location = f"the rows of {location} whose {key_name} is {partitions[0].house_key}"
    if house_id.name:
        location += f" (house {house_id.name})"
    yield f"Source: {location}."
    yield f"Meters: {format_list(list(dict.fromkeys(map(_describe_name_source, columns))), 4)}."


def _format_column_names(layout: TableLayout, indices: Sequence[int]) -> str:
    names = [layout.source.header[index] or f"column {index + 1}" for index in indices]
    return " and ".join(f"'{name}'" for name in names)


def _describe_time_columns(layout: TableLayout) -> str:
    time_columns = layout.time_columns
    description = _format_column_names(layout, time_columns.indices)
    if time_columns.timezone:
        description += f" in {time_columns.timezone}"
    if time_columns.date_order:
        description += f", dates {time_columns.date_order}"
    if time_columns.is_interval_end:
        description += ", at the end of each interval"
    return description


def _describe_name_source(meter_column: MeterColumn) -> str:
    if meter_column.name_source == "column":
        return "one per column"
    layout = meter_column.partition.layout
    key_names = _format_column_names(layout, layout.meter_key_columns) or "file or directory"
    return f"named by {key_names}, with the values in '{meter_column.column.header.text}'"


def _build_conflict_issue(
    columns: Sequence[MeterColumn],
    parsed_paths: dict[Path, ParsedPath],
    meter: Meter,
    files: Sequence[Path],
    suspected_keys: Sequence[str],
) -> ValidationIssue:
    """Suggest the options that separate two sources of readings for `meter`."""
    if not files:
        if suspected_keys:
            argument = shlex.quote(suspected_keys[0])
            message = (
                f"The column '{suspected_keys[0]}' changes where the timestamps repeat. Give --meters-in {argument} if "
                f"it identifies meters, or --houses-in {argument} if it identifies houses."
            )
        else:
            message = (
                "If a column identifies the meter or house of each row, give --meters-in COLUMN or --houses-in COLUMN. "
                "If the timestamps are in another column, give --time; if they span several columns, --time-format."
            )
        return ValidationIssue(message, [ANY_OPTION])
    first_headers: dict[Path, list[str]] = {}
    for column in columns:
        source = column.partition.layout.source
        first_headers.setdefault(source.path, source.header)
    if first_headers.get(files[0]) != first_headers.get(files[1]):
        return ValidationIssue("Convert only the file that holds this meter's readings.")
    level = "folder" if parsed_paths[files[0]].directories != parsed_paths[files[1]].directories else "file"
    return ValidationIssue(
        f"Give --meters-in {level} if each {level} is a meter, or --houses-in {level} if each is a house. If they are "
        "readings of one meter and share no timestamp, give --houses-in none.",
        [ANY_OPTION],
    )
