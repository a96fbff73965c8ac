"""Inference of a table's key, unit and value columns from its header and sample rows."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import format_list, normalize_name
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.meter_names import get_keywords, is_meter_name, is_plain_mains
from nilmbench.ingestion.readers.tabular.header_parser import (
    ColumnHeader,
    Unit,
    is_identifier,
    is_power_header,
    is_reactive,
    is_unit,
    mask_power_columns,
    parse_embedded_unit,
    parse_header,
    parse_unit,
)
from nilmbench.ingestion.readers.tabular.number_parser import MISSING_PATTERN, detect_decimal_mark, parse_numbers
from nilmbench.ingestion.readers.tabular.table_source import TableSource
from nilmbench.ingestion.readers.tabular.time_columns import (
    TimeColumns,
    detect_time_columns,
    find_column_index,
    is_time_column,
)
from nilmbench.ingestion.source import ReaderConfig

PATH_SOURCES = ("file", "folder", "none")  # the values of --meters-in and --houses-in that are not a column
MAX_DESCRIPTIONS = 20
NUMBER_WITH_UNIT = re.compile(r"[-+\u2212]?[.,]?\d[\d.,'\u2019\s]*(?:[eE][-+]?\d+)? ?(?P<unit>[A-Za-z]*)")


@dataclass(frozen=True)
class ValueColumn:
    """A column of readings."""

    index: int
    header: ColumnHeader
    has_numbers: bool = True  # in the sample
    unit_column: int | None = None  # the column with each row's unit
    default_unit: str = ""  # for rows in which `unit_column` is empty


@dataclass(frozen=True)
class TableLayout:
    """The role of each column of a table."""

    source: TableSource
    time_columns: TimeColumns
    value_columns: tuple[ValueColumn, ...]
    house_key_column: int | None = None
    meter_key_columns: tuple[int, ...] = ()  # together they identify a row's meter
    unit_columns: tuple[int, ...] = ()
    label_columns: tuple[int, ...] = ()  # other text or ID columns, which `key_detection` tests
    unused_headers: tuple[str, ...] = ()

    @property
    def key_columns(self) -> list[int]:
        """The columns by which the rows are partitioned."""
        indices = (self.house_key_column, *self.unit_columns, *self.meter_key_columns)
        return [index for index in indices if index is not None]


def infer_layout(source: TableSource, options: ReaderConfig) -> TableLayout:
    """Assign a role to each column of `source`. Raise NilmbenchError if that is ambiguous or contradicts `options`."""
    headers = [parse_header(text, source.header) for text in source.header]
    time_columns = detect_time_columns(source, options)
    requested_names = [*options.mains, *options.rename, *filter(None, [options.values])]
    _check_mains_quantity(source, headers, options)
    shadowed = _find_shadowed_columns(headers, requested_names)
    available = [
        index
        for index, header in enumerate(headers)
        if index not in time_columns.indices
        and index not in shadowed
        and not header.has_name_in(options.ignore)
        and (header.has_name_in(requested_names) or header.unit or not is_time_column(source, index))
    ]
    unrequested = [index for index in available if not headers[index].has_name_in(requested_names)]

    def find_keys(option_value: str | None, candidates: Sequence[int], keyword_group: str) -> list[int]:
        if option_value:
            return _resolve_key_option(source, option_value)
        return _infer_key_columns(source, candidates, keyword_group, time_columns.indices)

    house_keys = find_keys(options.houses_in, unrequested, "house_columns")[:1]
    possible_keys = [*house_keys, *find_keys(options.meters_in, unrequested, "meter_columns")]
    unit_columns = [
        index
        for index in unrequested
        if _is_unit_column(source, index) or (index not in possible_keys and _has_unit_descriptions(source, index))
    ]
    remaining = [index for index in available if index not in (*house_keys, *unit_columns)]
    possible_meter_keys = find_keys(options.meters_in, remaining, "meter_columns")
    if not options.meters_in:
        possible_meter_keys = [index for index in possible_meter_keys if index in unrequested]
    labels = [
        index
        for index in remaining
        if index in unrequested and (is_text_column(source, index) or is_identifier(source.header[index]))
    ]
    candidates = [
        _build_value_column(source, index, headers[index])
        for index in remaining
        if index not in possible_meter_keys and (index not in labels or is_text_column(source, index))
    ]
    values = _select_value_columns(source, candidates, requested_names, options.values)
    is_long_format = options.meters_in or _is_long_format(source, possible_meter_keys, values)
    meter_keys = possible_meter_keys if is_long_format else []
    if meter_keys:
        values = [select_value_column(values, source, f"'{source.header[meter_keys[0]]}' names the meters")]
    values = _assign_unit_columns(source, values, unit_columns)
    labels = [index for index in dict.fromkeys([*labels, *possible_meter_keys]) if index not in meter_keys]
    unused = {*remaining, *shadowed} - {*meter_keys, *(column.index for column in values)}
    return TableLayout(
        source,
        time_columns,
        value_columns=tuple(values),
        house_key_column=house_keys[0] if house_keys else None,
        meter_key_columns=tuple(meter_keys),
        unit_columns=tuple(index for index in unit_columns if any(column.unit_column == index for column in values)),
        label_columns=tuple(index for index in labels if _can_be_key(headers[index])),
        unused_headers=tuple(source.header[index] for index in sorted(unused) if source.header[index]),
    )


def _find_shadowed_columns(headers: Sequence[ColumnHeader], requested_names: Sequence[str]) -> list[int]:
    """Return columns such as "mains (var)" next to "mains (W)": the name "mains" denotes only the latter."""
    power_labels = {normalize_name(header.label) for header in headers if header.may_be_power}
    return [
        index
        for index, header in enumerate(headers)
        if header.other_unit
        and normalize_name(header.label) in power_labels
        and normalize_name(header.text) not in map(normalize_name, requested_names)
    ]


def _check_mains_quantity(source: TableSource, headers: Sequence[ColumnHeader], options: ReaderConfig) -> None:
    """Raise if --mains names only columns whose header states another quantity than active or apparent power."""
    for name in options.mains:
        matches = [header for header in headers if header.has_name_in([name])]
        if not matches or any(header.may_be_power for header in matches):
            continue
        header = matches[0]
        if is_reactive(header):
            raise NilmbenchError(
                f"{source.path}: --mains '{name}' is reactive power. Name a column of active or apparent power."
            )
        if header.other_unit not in ("", "A", "C") and not options.scale and not options.unit:  # A and C: phases
            raise NilmbenchError(
                f"{source.path}: --mains '{name}' is in {header.other_unit}, which is not a supported unit of power "
                "or energy. Name another column, or convert its values with --scale and --unit."
            )


def _assign_unit_columns(
    source: TableSource, values: Sequence[ValueColumn], unit_columns: Sequence[int]
) -> list[ValueColumn]:
    """A single unit column applies to every value column. Each of several applies to the columns on one side of it."""
    if not unit_columns or not values:
        return list(values)
    units_follow_values = values[0].index < unit_columns[0]
    assigned = []
    for column in values:
        if len(unit_columns) == 1:
            candidates = list(unit_columns)
        elif units_follow_values:
            candidates = [index for index in unit_columns if index > column.index]
        else:
            candidates = [index for index in reversed(unit_columns) if index < column.index]
        if candidates and (len(values) == 1 or not column.header.unit):
            units = {text for text in source.get_sample_column(candidates[0]) if not re.match(MISSING_PATTERN, text)}
            default_unit = units.pop() if len(units) == 1 else ""
            column = dataclasses.replace(column, unit_column=candidates[0], default_unit=default_unit)
        assigned.append(column)
    return assigned


def _is_unit_column(source: TableSource, index: int) -> bool:
    texts = set(source.get_sample_column(index)) - {""}
    if normalize_name(source.header[index]) in get_keywords("unit_columns"):
        return any(map(is_unit, texts))
    return any(map(parse_unit, texts)) and all(map(is_unit, texts))


def _has_unit_descriptions(source: TableSource, index: int) -> bool:
    """Return whether a column holds descriptions such as "Active Import Interval (kW)"."""
    texts = set(source.get_sample_column(index)) - {""}
    if not texts or len(texts) > MAX_DESCRIPTIONS or not any(map(parse_embedded_unit, texts)):
        return False
    return all(parse_embedded_unit(text) or parse_header(text).other_unit for text in texts)


def find_title_unit(source: TableSource) -> tuple[Unit | None, str | None]:
    """Return the unit that a row above the header declares ("UOM,kWh"), else the text of one that mentions a unit."""
    mention = None
    for row in source.title_rows:
        text = " ".join(filter(None, row))
        key, _, value = text.replace(":", " ").strip().rpartition(" ")
        if normalize_name(key) in get_keywords("unit_columns") and (unit := parse_unit(value)):
            return unit, None
        if (unit := parse_embedded_unit(text)) and unit.name != "W":
            mention = text
    return None, mention


def select_value_column(values: Sequence[ValueColumn], source: TableSource, reason: str) -> ValueColumn:
    """Return the single value column of a table with one meter per row.

    Raises:
        AmbiguousInputError: There are none or several. The message includes `reason`, which says why one is expected.
    """
    candidates = [column for column in values if not column.header.meter_tokens] or values
    if len(candidates) == 1:
        return candidates[0]
    problem = "several columns could hold" if candidates else "no column seems to hold"
    lines = [
        f"{source.path}: {reason}, but {problem} the readings. Name the column with --values. The first rows have:"
    ]
    for index in [column.index for column in candidates][:12] or range(min(12, len(source.header))):
        examples = format_list(list(dict.fromkeys(source.get_sample_column(index)))[:4])
        lines.append(f"  {source.header[index]}: {examples}")
    raise AmbiguousInputError(ValidationIssue("\n".join(lines), [Placeholder("values", "COLUMN")]))


def _select_value_columns(
    source: TableSource, candidates: list[ValueColumn], requested_names: Sequence[str], values_option: str | None
) -> list[ValueColumn]:
    if values_option:
        index = find_column_index(source, values_option)
        header = _build_value_column(source, index, parse_header(source.header[index], source.header)).header
        return [ValueColumn(index, dataclasses.replace(header, meter_tokens=(), may_be_power=True))]
    if any(not column.header.meter_tokens and is_power_header(column.header) for column in candidates):
        candidates = [
            column
            for column in candidates
            if column.header.has_name_in(requested_names) or not _is_running_total(source, column)
        ]
    candidates = [column for column in candidates if column.header.text or (column.has_numbers and column.index)]
    numeric = [column for column in candidates if column.has_numbers or column.header.has_name_in(requested_names)]
    # Next to named meters, a column that starts empty or with text is a meter that starts late. Next to the generic
    # columns of a single meter, it is a comment.
    selected = _filter_power_columns(numeric, requested_names)
    if selected and not any(column.header.meter_tokens for column in selected):
        late_meters = [
            column
            for column in candidates
            if column not in numeric
            and column.header.may_be_power
            and not is_text_column(source, column.index)
            and is_meter_name(column.header.label)
        ]
        return sorted([*selected, *late_meters], key=lambda column: column.index)
    return [column for column in _filter_power_columns(candidates, requested_names) if column.header.text]


def _filter_power_columns(columns: Sequence[ValueColumn], requested_names: Sequence[str]) -> list[ValueColumn]:
    mask = mask_power_columns([column.header for column in columns], requested_names)
    return [column for column, is_power in zip(columns, mask, strict=True) if is_power]


def _is_running_total(source: TableSource, column: ValueColumn) -> bool:
    """Detect a plug's "Total" or "Today" column, which is an energy counter and not the mains."""
    tokens = column.header.meter_tokens
    if is_power_header(column.header) or not tokens or not get_keywords("running").issuperset(tokens):
        return False
    texts = pa.array(source.get_sample_column(column.index))
    decimal = detect_decimal_mark([texts], source.separator).mark or "."
    values = parse_numbers(texts, decimal, None, ())[0]
    return bool(np.count_nonzero(np.diff(values) < 0) <= 1)


def _is_long_format(source: TableSource, key_columns: Sequence[int], values: Sequence[ValueColumn]) -> bool:
    """Return whether `key_columns` identify each row's meter, rather than a device that logs several meters per row."""
    numeric = [column for column in values if column.has_numbers] or values
    if not key_columns or any(is_meter_name(column.header.label) for column in numeric):
        return False
    if len(numeric) == 1:
        return True
    has_several_keys = any(len(set(source.get_sample_column(index))) > 1 for index in key_columns)
    return has_several_keys and not all(column.header.meter_tokens for column in numeric)


def _build_value_column(source: TableSource, index: int, header: ColumnHeader) -> ValueColumn:
    texts = (text.strip("'") for text in source.get_sample_column(index))
    matches = list(filter(None, map(NUMBER_WITH_UNIT.fullmatch, texts)))
    suffix_counts = Counter(match["unit"] for match in matches if match["unit"])
    if suffix_counts and not header.unit:
        [(suffix, count)] = suffix_counts.most_common(1)
        if count > len(matches) / 2:
            unit = parse_unit(suffix)
            base_unit = unit and Unit(1.0, unit.is_energy, unit.ac_type)  # the suffix may change from W to kW
            header = dataclasses.replace(header, unit=base_unit, may_be_power=header.may_be_power and bool(unit))
    return ValueColumn(index, header, has_numbers=bool(matches))


def is_text_column(source: TableSource, index: int) -> bool:
    """Return whether the sample of column `index` has text and no number."""
    texts = [text for text in set(source.get_sample_column(index)) if not re.match(MISSING_PATTERN, text)]
    return bool(texts) and not any(map(_is_number, texts))


def _is_number(text: str) -> bool:
    match = NUMBER_WITH_UNIT.fullmatch(text.strip("'"))
    return match is not None and (not match["unit"] or is_unit(match["unit"]))


def _can_be_key(header: ColumnHeader) -> bool:
    return header.may_be_power or normalize_name(header.text) == "id"


def _infer_key_columns(
    source: TableSource, candidates: Sequence[int], keyword_group: str, time_indices: Sequence[int]
) -> list[int]:
    """Return the columns with a header in `keyword_group` that hold names or IDs: "house" may also be a meter."""
    keywords = [normalize_name(name) for name in load_builtin_config("spellings")[keyword_group]]
    matches = [index for index in candidates if normalize_name(source.header[index]) in keywords]

    def has_ids(index: int) -> bool:
        texts = source.get_sample_column(index)
        if is_text_column(source, index) or normalize_name(source.header[index]).endswith(("id", "no", "number")):
            return True
        if not all(map(str.isdigit, texts)):
            return False
        # Integers are IDs if they distinguish rows with the same timestamp.
        distinct_count = len(set(texts))
        times = list(zip(*map(source.get_sample_column, time_indices), strict=True))
        if len(set(times)) < 0.7 * len(set(zip(times, texts, strict=True))) and distinct_count <= len(texts) / 2:
            return True
        # A small, nearly constant integer is a house number if another column can be the mains.
        other_headers = [parse_header(source.header[other]) for other in candidates if other != index]
        has_mains = any(not header.meter_tokens or is_plain_mains(header.label) for header in other_headers)
        is_small_constant = distinct_count <= max(1, len(texts) // 20) and max(map(int, texts)) < 30
        return keyword_group == "house_columns" and is_small_constant and has_mains

    return sorted(filter(has_ids, matches), key=lambda index: keywords.index(normalize_name(source.header[index])))


def _resolve_key_option(source: TableSource, value: str) -> list[int]:
    """Return the column that --houses-in or --meters-in names, or no column for "file", "folder" and "none"."""
    if value.lower() in PATH_SOURCES and normalize_name(value) not in map(normalize_name, source.header):
        return []
    return [find_column_index(source, value)]
