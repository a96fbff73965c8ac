"""Parallel parsing of a table's fields into timestamps and numbers, according to its layout."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.parallel import map_in_threads
from nilmbench.core.timestamps import format_timestamp
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.readers.tabular.csv_header import is_different_header
from nilmbench.ingestion.readers.tabular.csv_source import split_line
from nilmbench.ingestion.readers.tabular.key_detection import KeyColumnStats, check_key_columns, compute_key_stats
from nilmbench.ingestion.readers.tabular.number_parser import detect_decimal_mark, is_text, parse_numbers, trim_text
from nilmbench.ingestion.readers.tabular.schema_inference import TableLayout
from nilmbench.ingestion.readers.tabular.table_source import BlockLoader, ColumnRequest, FieldBlock
from nilmbench.ingestion.readers.tabular.timestamp_parser import (
    SHORT_DATE_PATTERN,
    infer_arrow_time_type,
    infer_date_order,
    parse_instants,
    parse_timestamps,
)
from nilmbench.ingestion.readers.tabular.timezones import ParsedRows
from nilmbench.ingestion.source import HeaderChangedError, ParseErrorCounter, ReaderConfig, ReaderLog

MAX_HEADER_CANDIDATES = 1000  # invalid lines per block that are tested for a new header


@dataclass(frozen=True)
class KeyedRows:
    """Parsed rows with the key of each."""

    rows: ParsedRows
    keys: list[tuple[str, ...]]  # the distinct values of the layout's key columns
    codes: np.ndarray  # each row's index in `keys`; empty without key columns


@dataclass(frozen=True)
class _ParsedBlock:
    keyed_rows: KeyedRows
    line_errors: ParseErrorCounter
    column_errors: list[ParseErrorCounter]
    key_stats: KeyColumnStats
    decimal: str | None  # the mark that was used
    decimal_issue: ValidationIssue | None
    load_block: BlockLoader


def read_rows(layout: TableLayout, options: ReaderConfig, log: ReaderLog) -> Iterator[KeyedRows]:
    """Yield the parsed blocks of a table in file order, then add its parse errors to `log`.

    Raises:
        AmbiguousInputError: The decimal mark, the meaning of 24:00 or the role of a column is ambiguous.
        HeaderChangedError: The file has another header, and must be reopened with `find_headers`.
        NilmbenchError: Most lines, or most fields of a value column, are invalid.
    """
    source = layout.source
    samples = [pa.array(source.get_sample_column(column.index)) for column in layout.value_columns]
    initial_decimal = options.decimal or detect_decimal_mark(samples, source.separator, is_sample=True).mark
    decimal = initial_decimal
    line_errors = ParseErrorCounter(source.path)
    column_errors = [
        ParseErrorCounter(f"{source.path}, column '{column.header.text}'") for column in layout.value_columns
    ]
    key_stats = KeyColumnStats()
    loaders = source.blocks(_build_column_request(layout, initial_decimal, options))
    for parsed in map_in_threads(lambda loader: _parse_block(loader, layout, initial_decimal, options), loaders):
        if decimal and (parsed.decimal_issue or parsed.decimal not in (None, decimal)):  # an earlier block decides
            parsed = _parse_block(parsed.load_block, layout, decimal, options)
        if parsed.decimal_issue:
            raise AmbiguousInputError(parsed.decimal_issue)
        decimal = decimal or parsed.decimal
        line_errors.add(parsed.line_errors)
        for total_errors, block_errors in zip(column_errors, parsed.column_errors, strict=True):
            total_errors.add(block_errors)
        key_stats.add_stats(parsed.key_stats)
        yield parsed.keyed_rows
    line_errors.close(
        log,
        "as many fields as the header, and a date and time or a Unix time",
        "For another time column give --time, and for another notation --time-format.",
    )
    _report_column_errors(layout, column_errors, log)
    check_key_columns(layout, key_stats, log)


def _report_column_errors(layout: TableLayout, column_errors: Sequence[ParseErrorCounter], log: ReaderLog) -> None:
    for column, errors in zip(layout.value_columns, column_errors, strict=True):
        # In a long-format table, other meters may have text values in the same column.
        if 0 < errors.valid_count < errors.invalid_count and not layout.meter_key_columns:
            line_number, text = errors.examples[0]
            raise NilmbenchError(
                f"{errors.file}, line {line_number}: {text} is not a number ({errors.invalid_count:,} of "
                f"{errors.invalid_count + errors.valid_count:,} values are not). Give --missing if it marks a missing "
                "reading, or --ignore for this column."
            )
        if errors.valid_count or column.has_numbers:
            errors.report_errors(log, "cell")


def _build_column_request(layout: TableLayout, decimal: str | None, options: ReaderConfig) -> ColumnRequest:
    """While `decimal` is unknown, only integers are parsed by Arrow: any other block is returned as text."""
    time_indices = layout.time_columns.indices
    time_type = None
    if len(time_indices) == 1 and not options.time_format and not layout.time_columns.range_separator:
        time_type = infer_arrow_time_type(pa.array(layout.source.get_sample_column(time_indices[0])[:20]))
    types = {column.index: pa.float64() if decimal else pa.int64() for column in layout.value_columns}
    types |= dict.fromkeys([*layout.key_columns, *layout.label_columns], pa.dictionary(pa.int32(), pa.string()))
    types |= dict.fromkeys(time_indices, pa.string() if time_type is None else time_type)
    return ColumnRequest(types, decimal or ".", options.missing)


def _get_time_fields(block: FieldBlock, layout: TableLayout) -> pa.Array:
    parts = [block.columns[index] for index in layout.time_columns.indices]
    fields = parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*map(trim_text, parts), " ")
    if layout.time_columns.range_separator:
        return pc.replace_substring_regex(trim_text(fields), f"^(.*){layout.time_columns.range_separator}.*$", r"\1")
    return fields


def _parse_block(
    load_block: BlockLoader, layout: TableLayout, decimal: str | None, options: ReaderConfig
) -> _ParsedBlock:
    source = layout.source
    line_errors = ParseErrorCounter(source.path)
    block, times, is_local = _parse_times(load_block(), layout, options, line_errors)
    columns = block.columns
    decimal_issue = None
    if not decimal:
        value_fields = [columns[column.index] for column in layout.value_columns]
        decimal, ambiguous_row = detect_decimal_mark(value_fields, source.separator)
        if ambiguous_row is not None:
            decimal_issue = _build_decimal_issue(layout, block, ambiguous_row)
    values = []
    column_errors = []
    for column in layout.value_columns:
        fields = columns[column.index]
        numbers, invalid_rows = parse_numbers(fields, decimal or ".", column.header.unit, options.missing)
        errors = ParseErrorCounter(source.path, valid_count=int(np.count_nonzero(np.isfinite(numbers))))
        if len(invalid_rows):
            errors.skip_lines(block.line_numbers[invalid_rows], fields.take(invalid_rows))
        values.append(numbers)
        column_errors.append(errors)
    rows = ParsedRows(block.line_numbers, times, is_local, values)
    keyed_rows = _attach_keys(rows, [columns[index] for index in layout.key_columns])
    label_codes = {index: _encode_column(columns[index])[1] for index in layout.label_columns}
    key_stats = compute_key_stats(layout, rows, keyed_rows.codes, label_codes)
    return _ParsedBlock(keyed_rows, line_errors, column_errors, key_stats, decimal, decimal_issue, load_block)


def _parse_times(
    block: FieldBlock, layout: TableLayout, options: ReaderConfig, errors: ParseErrorCounter
) -> tuple[FieldBlock, np.ndarray, np.ndarray]:
    """Return the rows with a valid timestamp, their times in ns, and a mask of the local times."""
    time_fields = _get_time_fields(block, layout)
    times, is_local, is_end_of_day = parse_timestamps(
        time_fields, layout.time_columns.date_order, options.timezone, options.time_format
    )
    if is_end_of_day.any() and not layout.time_columns.is_interval_end and not options.time_at:
        message = (
            f"{layout.source.path}, line {block.line_numbers[is_end_of_day.argmax()]}: the time 24:00 suggests that "
            "each timestamp is the end of its interval. Give --time-at end if so, and otherwise --time-at start."
        )
        raise AmbiguousInputError(ValidationIssue(message, [Placeholder("time_at", "POSITION")]))
    errors.skip_lines(list(block.ragged_lines), list(block.ragged_lines.values()))
    valid_block = block
    invalid_rows = np.empty(0, int)
    if not times.all():
        untimed_rows = np.flatnonzero(times == 0)
        valid_rows = np.flatnonzero(times)
        has_text = [
            pc.binary_length(trim_text(column.take(untimed_rows))).to_numpy() > 0 for column in block.columns.values()
        ]
        invalid_rows = untimed_rows[np.any(has_text, axis=0)]  # blank rows are not errors
        errors.skip_lines(block.line_numbers[invalid_rows], time_fields.take(invalid_rows))
        times = times[valid_rows]
        is_local = is_local[valid_rows]
        valid_columns = {index: column.take(valid_rows) for index, column in block.columns.items()}
        valid_block = FieldBlock(block.line_numbers[valid_rows], valid_columns)
    if errors.invalid_count and not options.find_headers and not options.header:
        _raise_if_header_changed(block, invalid_rows, layout)
    errors.valid_count += len(times)
    return valid_block, times, is_local


def _raise_if_header_changed(block: FieldBlock, invalid_rows: np.ndarray, layout: TableLayout) -> None:
    source = layout.source
    ragged_lines = list(block.ragged_lines.values())[:MAX_HEADER_CANDIDATES]
    rows = [split_line(text[:100_000], source.separator) for text in ragged_lines]
    if all(map(is_text, block.columns.values())):
        candidates = invalid_rows[:MAX_HEADER_CANDIDATES]
        texts = [trim_text(column.take(candidates)).to_pylist() for column in block.columns.values()]
        rows += map(list, zip(*texts, strict=True))
    if any(is_different_header(row, source.header) for row in rows):
        raise HeaderChangedError(f"{source.path} has more than one header.")


def _build_decimal_issue(layout: TableLayout, block: FieldBlock, row: int) -> ValidationIssue:
    example = layout.source.separator.join(str(block.columns[column.index][row]) for column in layout.value_columns)
    return ValidationIssue(
        f"{layout.source.path}, line {block.line_numbers[row]}: in {example[:80]!r}, the mark before three digits "
        "could be a decimal mark or a thousands separator, which changes the value by a factor of 1,000. Give the "
        "decimal mark ('.' or ',') with --decimal.",
        [Placeholder("decimal", "MARK")],
    )


def _encode_column(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct texts of `column`, and each row's index in them."""
    encoded = column if pa.types.is_dictionary(column.type) else pc.dictionary_encode(column)
    texts = [*(text.strip("\0") for text in trim_text(encoded.dictionary).to_pylist()), ""]
    return texts, pc.fill_null(encoded.indices.cast(pa.int32()), len(texts) - 1).to_numpy()


def _attach_keys(rows: ParsedRows, key_columns: Sequence[pa.Array]) -> KeyedRows:
    keys: list[tuple[str, ...]] = [()]
    codes = np.zeros(len(rows.times) if key_columns else 0, np.int64)
    for texts, column_codes in map(_encode_column, key_columns):
        pairs = pc.dictionary_encode(pa.array(codes * len(texts) + column_codes))
        keys = [(*keys[pair // len(texts)], texts[pair % len(texts)]) for pair in pairs.dictionary.to_pylist()]
        codes = pairs.indices.to_numpy().astype(np.int64)
    return KeyedRows(rows, keys, codes)


def resolve_date_order(layouts: Sequence[TableLayout], options: ReaderConfig) -> list[TableLayout]:
    """Return `layouts` with one date order for all: a file with only days 1 to 12 is ambiguous by itself.

    Raises:
        AmbiguousInputError: No row of any table determines the order.
    """
    short_date_layouts = list(filter(_has_short_dates, layouts))
    order = options.date_order or ""
    if short_date_layouts and not order and not options.time_format:
        time_fields = (fields for layout in short_date_layouts for _, fields in _iter_time_fields(layout))
        order = infer_date_order(time_fields) or ""
        if not order:
            raise AmbiguousInputError(_build_date_order_issue(short_date_layouts))
    return [
        dataclasses.replace(layout, time_columns=dataclasses.replace(layout.time_columns, date_order=order))
        for layout in layouts
    ]


def _has_short_dates(layout: TableLayout) -> bool:
    texts = layout.source.get_sample_column(layout.time_columns.indices[0])[:20]
    return any(re.match(SHORT_DATE_PATTERN, text.lstrip("'")) for text in texts)


def _iter_time_fields(layout: TableLayout) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Yield the line numbers and the unparsed timestamps of each block."""
    for load_block in layout.source.blocks(ColumnRequest(dict.fromkeys(layout.time_columns.indices, pa.string()))):
        block = load_block()
        yield block.line_numbers, _get_time_fields(block, layout)


def _build_date_order_issue(layouts: Sequence[TableLayout]) -> ValidationIssue:
    first_blocks = [next(_iter_time_fields(layout)) for layout in layouts[:20]]
    line_numbers, time_fields = first_blocks[0]
    examples = [trim_text(fields.take([0, len(fields) // 2, len(fields) - 1])) for _, fields in first_blocks]
    dates = pc.replace_substring_regex(pa.concat_arrays(examples), r"[ T]\d+:.*", "")
    lines = [
        f"{layouts[0].source.path}, line {line_numbers[0]}: the date '{time_fields[0]}' is ambiguous, and no other "
        "row shows whether the day or the month comes first. Give --date-order:"
    ]
    for order in ("dmy", "mdy", "ymd"):
        times = parse_instants(dates, order)[0]
        if times.all():
            first_date = format_timestamp(times.min())[:10]
            last_date = format_timestamp(times.max())[:10]
            lines.append(f"  as {order}, the dates run from {first_date} to {last_date}")
    return ValidationIssue("\n".join(lines), [Placeholder("date_order", "ORDER")])
