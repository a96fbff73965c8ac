"""Conversion of a table with one column per interval (`--times-in header`) to one row per interval."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import format_list, normalize_name
from nilmbench.core.timestamps import SECOND, parse_duration
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.meter_names import get_keywords
from nilmbench.ingestion.readers.tabular.header_parser import is_identifier
from nilmbench.ingestion.readers.tabular.number_parser import trim_text
from nilmbench.ingestion.readers.tabular.schema_inference import is_text_column
from nilmbench.ingestion.readers.tabular.table_source import BlockLoader, ColumnRequest, FieldBlock, TableSource
from nilmbench.ingestion.readers.tabular.timestamp_parser import classify_time_text, is_in_format
from nilmbench.ingestion.source import SPACING, ReaderConfig

DAY_SECONDS = 86_400
INTERVALS_PER_DAY = (24, 48, 96, 144, 288, 1440)
SAMPLE_ROWS = 50
SAMPLE_COLUMNS = 24
COMPACT_DATE_PATTERN = r"^((?:19|20)\d\d)([01]\d)([0-3]\d)$"


@dataclass(frozen=True)
class _Pivot:
    key_columns: list[int]  # repeated in every output row
    date_column: int | None  # None if the headers include the date
    interval_times: dict[int, str]  # by column


def unpivot_table(source: TableSource, options: ReaderConfig) -> TableSource:
    """Return `source` with the columns that identify a row, then "time" and "value".

    Raises:
        NilmbenchError: The header has no times, or has times of day and no column holds the date.
    """
    if not source.sample:
        return source
    interval_times = _find_interval_times(source, options)
    other_columns = [index for index in range(len(source.header)) if index not in interval_times]
    date_column = None
    if classify_time_text(next(iter(interval_times.values()))) == "time":
        date_column = _find_date_column(source, other_columns, options)
    key_names = {normalize_name(name) for name in (options.houses_in, options.meters_in) if name}
    key_names |= get_keywords("house_columns") | get_keywords("meter_columns")
    key_columns = []
    for index in other_columns:  # other numbers, such as a daily total, describe no single interval
        header = source.header[index]
        if index != date_column and (
            is_text_column(source, index) or is_identifier(header) or normalize_name(header) in key_names
        ):
            key_columns.append(index)
    pivot = _Pivot(key_columns, date_column, interval_times)
    names = [*(source.header[index] for index in key_columns), "time", "value"]
    iter_blocks = functools.partial(_iter_blocks, source, pivot)
    return TableSource(
        source.path, names, _build_sample(source, pivot), iter_blocks, source.separator, source.title_rows
    )


def _find_interval_times(source: TableSource, options: ReaderConfig) -> dict[int, str]:
    interval_times = {
        index: header
        for index, header in enumerate(source.header)
        if classify_time_text(header) or (options.time_format and is_in_format(header, options.time_format))
    }
    if not interval_times:
        return _find_numbered_intervals(source, options)
    last = max(interval_times)
    if len(interval_times) > 1 and re.fullmatch(r"(?i)0?0:00(:00)?|12:00(:00)? ?AM", interval_times[last]):
        interval_times[last] = "24:00"  # the midnight that ends the row's day
    return interval_times


def _find_numbered_intervals(source: TableSource, options: ReaderConfig) -> dict[int, str]:
    """Headers such as 1 to 48, or hh_0 to hh_47, number the intervals of one day."""
    patterns = [re.sub(r"\d+", "0", header) if re.search(r"\d", header) else "" for header in source.header]
    pattern = max(filter(None, patterns), key=patterns.count, default=None)
    columns = [index for index, candidate in enumerate(patterns) if candidate == pattern]
    numbers = [int(re.findall(r"\d+", source.header[index])[-1]) for index in columns]
    if len(numbers) < 2 or numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise NilmbenchError(
            f"{source.path}: --times-in header expects times or consecutive interval numbers in the header, but it has "
            f"{format_list(source.header)}. For times in another notation, give --time-format."
        )
    seconds = DAY_SECONDS // len(columns) if len(columns) in INTERVALS_PER_DAY else 0
    if options.interval and options.interval.lower() != SPACING:
        seconds = parse_duration(options.interval) // SECOND
    if not 0 < seconds * len(columns) <= DAY_SECONDS:
        message = (
            f"{source.path} has {len(columns)} numbered intervals per row, which must fit in one day. Give their "
            "duration with --interval, and remove any columns beyond 24 hours."
        )
        raise AmbiguousInputError(ValidationIssue(message, [Placeholder("interval", "DURATION")]))
    offset = 1 if options.time_at == "end" else 0
    starts = {index: (position + offset) * seconds for position, index in enumerate(columns)}
    return {index: f"{start // 3600:02}:{start // 60 % 60:02}:{start % 60:02}" for index, start in starts.items()}


def _find_date_column(source: TableSource, candidates: Sequence[int], options: ReaderConfig) -> int:
    for index in candidates:
        text = source.sample[0][index]
        if options.time:
            if normalize_name(source.header[index]) == normalize_name(options.time):
                return index
        elif classify_time_text(text) in ("date", "datetime") or re.match(COMPACT_DATE_PATTERN, text):
            return index
    names = format_list([source.header[index] for index in candidates])
    message = f"{source.path} has times of day in its header, and no date column among: {names}. Give --time."
    raise AmbiguousInputError(ValidationIssue(message, [Placeholder("time", "COLUMN")]))


def _build_sample(source: TableSource, pivot: _Pivot) -> list[list[str]]:
    """Sample the first intervals of each row and the last, which shows whether the day ends at 24:00."""
    columns = list(pivot.interval_times)
    columns = list(dict.fromkeys([*columns[:SAMPLE_COLUMNS], columns[-1]]))
    pivot = _Pivot(pivot.key_columns, pivot.date_column, {index: pivot.interval_times[index] for index in columns})
    rows = source.sample[:SAMPLE_ROWS]
    arrays = {index: pa.array([row[index] for row in rows]) for index in _get_source_columns(pivot)}
    fields = _unpivot_block(lambda: FieldBlock(np.arange(len(rows)), arrays), pivot)
    return [list(row) for row in zip(*(column.to_pylist() for column in fields.columns.values()), strict=True)]


def _get_source_columns(pivot: _Pivot) -> list[int]:
    date_columns = [] if pivot.date_column is None else [pivot.date_column]
    return [*pivot.key_columns, *date_columns, *pivot.interval_times]


def _iter_blocks(source: TableSource, pivot: _Pivot, request: ColumnRequest) -> Iterator[BlockLoader]:
    for load_block in source.blocks(ColumnRequest(dict.fromkeys(_get_source_columns(pivot), pa.string()))):
        yield functools.partial(_unpivot_block, load_block, pivot)


def _unpivot_block(load_block: BlockLoader, pivot: _Pivot) -> FieldBlock:
    fields = load_block()
    texts = {index: column.cast(pa.string()) for index, column in fields.columns.items()}
    row_count = len(fields.line_numbers)
    row_indices, interval_indices = np.divmod(
        np.arange(row_count * len(pivot.interval_times)), len(pivot.interval_times)
    )
    timestamps = pa.array(list(pivot.interval_times.values())).take(interval_indices)
    values = pa.concat_arrays([texts[index] for index in pivot.interval_times])
    values = values.take(interval_indices * row_count + row_indices)
    if pivot.date_column is not None:
        dates = pc.replace_substring_regex(trim_text(texts[pivot.date_column]), r"[ T]\d+:\d\d.*", "")
        dates = pc.replace_substring_regex(dates, COMPACT_DATE_PATTERN, r"\1-\2-\3").take(row_indices)
        timestamps = pc.if_else(pc.equal(dates, ""), "", pc.binary_join_element_wise(dates, timestamps, " "))
    columns = [*(texts[index].take(row_indices) for index in pivot.key_columns), timestamps, values]
    return FieldBlock(fields.line_numbers[row_indices], dict(enumerate(columns)), fields.ragged_lines)
