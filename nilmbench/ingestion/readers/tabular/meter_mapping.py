"""Mapping of one house's partitions to named meters, and detection of the mains."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nilmbench.core.names import format_list, normalize_name
from nilmbench.data.house import Appliance, Meter, is_known_type
from nilmbench.ingestion.diagnostics import ANY_OPTION, AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.meter_names import (
    count_shared_words,
    get_meter_tokens,
    infer_appliance_type,
    is_bare_leg,
    is_leg,
    is_mains_name,
    is_meter_name,
    is_plain_mains,
    is_supply,
    split_words,
)
from nilmbench.ingestion.readers.tabular.header_parser import (
    WATTS,
    ColumnHeader,
    mask_power_columns,
    parse_embedded_unit,
    parse_header,
    parse_unit,
)
from nilmbench.ingestion.readers.tabular.number_parser import MISSING_PATTERN
from nilmbench.ingestion.readers.tabular.partitioning import Partition
from nilmbench.ingestion.readers.tabular.path_parser import ParsedPath, get_meter_names
from nilmbench.ingestion.readers.tabular.schema_inference import (
    PATH_SOURCES,
    ValueColumn,
    find_title_unit,
    select_value_column,
)
from nilmbench.ingestion.source import ReaderConfig

type NameSource = Literal["column", "file", "row"]


@dataclass(frozen=True)
class MeterColumn:
    """One meter's readings in one partition."""

    partition: Partition
    column: ValueColumn
    header: ColumnHeader  # the meter's name and unit, combined from the column, the key and the path
    name_source: NameSource
    instance: str = ""  # distinguishes meters of the same name in different files

    @property
    def scale(self) -> float:
        """The factor from its unit to W or Wh."""
        return (self.header.unit or WATTS).scale


def list_meter_columns(
    partitions: Sequence[Partition], parsed_paths: dict[Path, ParsedPath], options: ReaderConfig
) -> tuple[list[MeterColumn], list[str]]:
    """Return the columns with a meter's power or energy, and the names of the excluded columns and meters."""
    sources = [partition.layout.source for partition in partitions]
    meter_counts = Counter(partition.layout.source.path for partition in partitions if partition.meter_key)
    path_names = get_meter_names({parsed_paths[source.path] for source in sources}, options.meters_in)
    path_names_by_header = defaultdict(set)
    for source in sources:
        path_names_by_header[tuple(source.header)].add(path_names[source.path])
    key_headers = _find_distinguishing_keys(partitions)
    columns = []
    excluded_names = [header for partition in partitions for header in partition.layout.unused_headers]
    for partition, source in zip(partitions, sources, strict=True):
        values = partition.layout.value_columns
        path_name = path_names[source.path]
        parsed_path = parsed_paths[source.path]
        sibling_names = path_names_by_header[tuple(source.header)]
        if partition.meter_key:
            column = _build_meter_column(partition, values[0], _format_meter_key(partition, key_headers), "row")
            if meter_counts[source.path] == 1 and (is_meter_name(path_name) or options.meters_in == "file"):
                column = _rename_meter(column, path_name)
            columns.append(column)
        elif parsed_path.get_capture("meter") or _is_single_meter_file(
            values, path_name, sibling_names, len(path_names), options
        ):
            selected = select_value_column(values, source, "each file is one meter")
            excluded_names += [other.header.text for other in values if other is not selected]
            column = _build_meter_column(partition, selected, path_name, "file")
            columns.append(dataclasses.replace(column, instance=parsed_path.get_capture("instance")))
        else:
            columns += [_build_meter_column(partition, value_column, "", "column") for value_column in values]
    _check_descriptions(partitions)
    # A file or a row may also hold a voltage, or the energy of a meter whose power is present too.
    headers = list(dict.fromkeys(column.header for column in columns if column.name_source != "column"))
    mask = mask_power_columns(headers, [*options.mains, *options.rename])
    excluded_headers = {header for header, is_power in zip(headers, mask, strict=True) if not is_power}
    excluded_names += [header.text for header in headers if header in excluded_headers]
    columns = [column for column in columns if column.name_source == "column" or column.header not in excluded_headers]
    return columns, list(dict.fromkeys(excluded_names))


def _get_unit_text(partition: Partition, column: ValueColumn) -> str:
    if column.unit_column is None:
        return ""
    text = partition.units[column.unit_column]
    if not re.match(MISSING_PATTERN, text):
        return text
    return text if partition.meter_key else column.default_unit  # in long format, other rows are other meters


def _check_descriptions(partitions: Sequence[Partition]) -> None:
    """Raise if a column of descriptions with units, such as "Fridge (W)", names several meters in one value column."""
    labels = defaultdict(set)
    for partition in partitions:
        source = partition.layout.source
        for index, text in partition.units.items():
            if parse_embedded_unit(text) and not parse_unit(text) and not is_supply(text):
                description = parse_header(text)
                if description.may_be_power:
                    labels[source.path, source.header[index], partition.meter_key].add(description.label)
    for (path, header, _), names in labels.items():
        if len(names) > 1:
            message = (
                f"{path}: the column '{header}' has several descriptions ({format_list(sorted(names), 4)}). Give "
                f"--meters-in '{header}' if each is a meter, or --ignore '{header}' and --unit if they are one meter."
            )
            raise AmbiguousInputError(ValidationIssue(message, [ANY_OPTION]))


def _get_key_fields(partition: Partition) -> dict[str, str]:
    """Return the meter key of `partition`, by column header."""
    headers = [partition.layout.source.header[index] for index in partition.layout.meter_key_columns]
    return dict(zip(headers, partition.meter_key, strict=True))


def _format_meter_key(partition: Partition, key_headers: set[str]) -> str:
    name = " ".join(text for header, text in _get_key_fields(partition).items() if header in key_headers and text)
    return name or max(partition.meter_key, key=bool)


def _find_distinguishing_keys(partitions: Sequence[Partition]) -> set[str]:
    """Return the headers of the key columns that are needed to distinguish the meters, in order of priority."""
    keys = list(filter(None, map(_get_key_fields, partitions)))
    selected: list[str] = []
    max_distinct_count = 1
    for header in dict.fromkeys(header for key in keys for header in key):
        distinct_count = len({tuple(map(key.get, (*selected, header))) for key in keys})
        if distinct_count > max_distinct_count:
            selected.append(header)
            max_distinct_count = distinct_count
    return set(selected)


def _is_single_meter_file(
    columns: Sequence[ValueColumn], path_name: str, sibling_names: set[str], file_count: int, options: ReaderConfig
) -> bool:
    """Return whether a file holds one meter, named by its path. `sibling_names` are of the files with its header."""
    if options.meters_in in PATH_SOURCES:
        return options.meters_in != "none"
    if not path_name or not columns:
        return False
    headers = [column.header for column in columns]
    has_generic_header = any(not header.meter_tokens for header in headers)
    has_appliance_header = any(infer_appliance_type(header.label) is not None for header in headers)
    # fridge.csv and mains.csv with the same columns are two meters, regardless of the column names.
    has_meter_path = any(map(is_meter_name if has_generic_header else infer_appliance_type, sibling_names))
    if len(sibling_names) > 1 and has_meter_path and not has_appliance_header:
        return True
    if len(columns) > 1 or not has_generic_header or headers[0].has_name_in([*options.mains, *options.rename]):
        return False
    return file_count > 1 or is_meter_name(path_name)


def _rename_meter(column: MeterColumn, name: str) -> MeterColumn:
    header = dataclasses.replace(column.header, label=name, meter_tokens=tuple(get_meter_tokens(name)))
    return dataclasses.replace(column, header=header)


def _build_meter_column(partition: Partition, column: ValueColumn, name: str, name_source: NameSource) -> MeterColumn:
    header = column.header
    if name:
        parsed_name = parse_header(name)
        header = ColumnHeader(
            name,
            label=name if header.unit and not parsed_name.unit else parsed_name.label,
            meter_tokens=parsed_name.meter_tokens,
            unit=header.unit or parsed_name.unit,
            is_apparent=header.is_apparent or parsed_name.is_apparent,
            may_be_power=parsed_name.may_be_power,
        )
    unit_text = _get_unit_text(partition, column)
    if unit_text:
        unit = parse_embedded_unit(unit_text)
        if not parse_unit(unit_text) and (is_supply(unit_text) or not parse_header(unit_text).may_be_power):
            header = parse_header(f"{name} {unit_text}".strip())  # such rows never belong to the column's meter
        header = dataclasses.replace(
            header,
            unit=unit,
            is_apparent=header.is_apparent or bool(unit and unit.ac_type == "apparent"),
            may_be_power=header.may_be_power and bool(unit),
        )
        if not name and not header.may_be_power:
            name_source = "row"
    elif not header.unit:
        header = dataclasses.replace(header, unit=find_title_unit(partition.layout.source)[0])
    return MeterColumn(partition, column, header, name_source)


def group_by_meter(columns: Sequence[MeterColumn]) -> dict[Meter, list[MeterColumn]]:
    """Group the columns with equal names and quantities, unless they are in the same partition."""
    groups: dict[tuple[object, ...], list[MeterColumn]] = defaultdict(list)
    occurrences: Counter[tuple[object, ...]] = Counter()
    for column in columns:
        header = column.header
        is_energy = bool(header.unit and header.unit.is_energy)
        key = (normalize_name(header.label), header.is_apparent, is_energy, column.instance)
        occurrences[id(column.partition), key] += 1
        groups[key, occurrences[id(column.partition), key]].append(column)
    return {_build_meter(number, group): group for number, group in enumerate(groups.values(), 1)}


def _build_meter(number: int, columns: Sequence[MeterColumn]) -> Meter:
    header = columns[0].header
    units = {column.header.unit.name if column.header.unit else None for column in columns}
    base_unit = "Wh" if header.unit and header.unit.is_energy else "W"
    unit = units.pop() if len(units) == 1 else base_unit
    inferred_type = None if is_known_type(header.label) else infer_appliance_type(header.label)
    appliances = (Appliance(inferred_type.replace("_", " "), number),) if inferred_type else ()
    return Meter(number, header.label, ac_type=header.ac_type, appliances=appliances, unit=unit)


def assign_roles(meters: Sequence[Meter]) -> list[Meter]:
    """Mark the mains by name, and disable redundant meters, such as apparent power next to active power."""
    shared_words = count_shared_words([meter.label for meter in meters])
    mains = [meter for meter in meters if is_plain_mains(meter.label)]
    if not mains:
        mains = [meter for meter in meters if is_mains_name(meter.label, shared_words)]
    disabled = []
    # A grid meter is net of solar generation, and a consumption meter is not.
    gross = [meter for meter in meters if normalize_name(meter.label) in ("use", "usage", "consumption", "load")]
    if len(gross) == 1 and mains and all(normalize_name(meter.label).startswith("grid") for meter in mains):
        disabled = mains
        mains = [*gross, *mains]
    elif mains and not any(is_leg(word) for meter in mains for word in get_meter_tokens(meter.label)):
        disabled = [meter for meter in meters if is_bare_leg(meter.label)]  # the phases, next to their total
        mains += disabled
    active_meters = {tuple(get_meter_tokens(meter.label)): meter for meter in meters if meter.ac_type != "apparent"}
    for meter in meters:
        if meter.ac_type != "apparent":
            continue
        active_meter = active_meters.get(tuple(get_meter_tokens(meter.label)))
        if active_meter or (meter in mains and any(other.ac_type != "apparent" for other in mains)):
            disabled.append(meter)
            if active_meter in mains and meter not in mains:
                mains.append(meter)
    return [dataclasses.replace(meter, is_mains=meter in mains, disabled=meter in disabled) for meter in meters]


def find_mains_ambiguity(labels: Sequence[str]) -> ValidationIssue | None:
    """Return an issue unless the mains `labels` are legs of one measurement, which may be summed."""
    if len(labels) < 2:
        return None
    measurements = set(map(_split_leg_from_label, labels))
    are_houses = all(re.fullmatch(r"(?i)(house|site)[\s_-]*\w", label) for label in labels)
    has_legs = any(has_leg for _, has_leg in measurements)
    if len(measurements) > 1 or are_houses or (not has_legs and len(set(map(normalize_name, labels))) > 1):
        message = (
            f"Several columns could be the mains: {', '.join(labels)}. Name it with --mains. Repeat the option only "
            "for legs or phases that must be added up."
        )
        return ValidationIssue(message, [Placeholder("mains", "METER")])
    return None


def _split_leg_from_label(label: str) -> tuple[str, bool]:
    """Return `label` without its leg, and whether it had one."""
    words = get_meter_tokens(label) or split_words(label)
    base_words = [word for word in words if not is_leg(word)]
    return "".join(base_words), len(base_words) < len(words)
