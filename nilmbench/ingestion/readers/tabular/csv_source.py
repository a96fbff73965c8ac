"""Opening of a CSV file as one TableSource per distinct header, and splitting of its blocks into fields."""

import csv as stdlib_csv
import functools
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from nilmbench.core.errors import NilmbenchError
from nilmbench.ingestion.readers.file_discovery import iter_text_blocks
from nilmbench.ingestion.readers.tabular.csv_header import (
    NumberedLine,
    find_first_data_row,
    find_header,
    find_second_header,
    is_different_header,
    is_header_like,
)
from nilmbench.ingestion.readers.tabular.number_parser import COMMON_MISSING_VALUES
from nilmbench.ingestion.readers.tabular.table_source import (
    SAMPLE_LINES,
    BlockLoader,
    ColumnRequest,
    FieldBlock,
    TableSource,
    check_column_count,
)
from nilmbench.ingestion.readers.tabular.timestamp_parser import classify_time_text, is_in_format
from nilmbench.ingestion.source import ReaderConfig, build_unsupported_format_error

MAX_HEADERS = 50
MAX_QUOTED_LINES = 20
UNSUPPORTED_CONTENT = {
    "JSON": r'\s*(\{\s*("|$)|\[\s*([\[{]|$))',
    "XML or HTML": r"(?i)\s*<(\?xml|!doctype|html|feed)",
}
LAST_LINE = 2**62

type LineRanges = Sequence[tuple[int, int]]  # half-open ranges of line numbers


def open_csv(path: Path, options: ReaderConfig) -> list[TableSource]:
    """Return one source for each distinct header in the file. Raise NilmbenchError if it is not a table."""
    lines = _read_sample_lines(path, [(1, LAST_LINE)])
    if not lines:
        return [TableSource(path, [], [], functools.partial(_iter_blocks, path, ",", 0, []))]
    for format_name, pattern in UNSUPPORTED_CONTENT.items():
        if re.match(pattern, lines[0].text):
            raise build_unsupported_format_error(path, format_name)
    times_in_header = options.times_in == "header"
    max_field_count = max(line.text.count(separator) + 1 for line in lines[:20] for separator in ",;\t")
    check_column_count(path, max_field_count, times_in_header)
    if times_in_header:
        return [_open_pivoted(path, lines, options.header)]
    return _open_sections(path, lines, options)


def _open_sections(path: Path, lines: Sequence[NumberedLine], options: ReaderConfig) -> list[TableSource]:
    separator = _detect_separator([line.text for line in lines])
    rows = _split_lines(path, lines, separator)
    masked_rows = [_mask_custom_times(row, options.time_format) for row in rows]
    second_header = find_second_header(masked_rows)
    header, first_data_line = find_header(path, lines[:second_header], masked_rows[:second_header], options.header)
    title_rows = [row for line, row in zip(lines, rows, strict=True) if line.number < first_data_line][:-1]
    sections = {tuple(header): [(first_data_line, LAST_LINE)]}
    if (second_header is not None or options.find_headers) and not options.header:
        sections = _find_sections(path, separator, header, first_data_line)
    sources = []
    for names, line_ranges in sections.items():
        if len(sections) > 1:
            lines = _read_sample_lines(path, line_ranges)
            rows = _split_lines(path, lines, separator)
        sample = [
            row
            for line, row in zip(lines, rows, strict=True)
            if line.number >= line_ranges[0][0]
            and len(row) == len(names)
            and not is_header_like(_mask_custom_times(row, options.time_format))
        ]
        iter_blocks = functools.partial(_iter_blocks, path, separator, len(names), line_ranges)
        sources.append(TableSource(path, list(names), sample, iter_blocks, separator, title_rows))
    return sources


def _open_pivoted(path: Path, lines: Sequence[NumberedLine], user_header: Sequence[str]) -> TableSource:
    """Use the first mostly filled row as the header: it holds times, so it is not distinguishable by content."""
    separator = _detect_separator([line.text for line in lines[:20]])
    rows = _split_lines(path, lines, separator)
    column_count = len(user_header) or find_first_data_row(rows)[0]
    header_index = next((index for index, row in enumerate(rows) if sum(map(bool, row)) > column_count / 2), None)
    if header_index is None:
        raise NilmbenchError(f"{path} has no header row with a time in each of its {column_count} columns.")
    header = rows[header_index]
    if user_header and not is_header_like(header) and sum(map(bool, map(classify_time_text, header))) < 2:
        header_index -= 1  # that row is data: the file has no header
    names = [*(user_header or header), *[""] * column_count][:column_count]
    first_data_line = lines[header_index].number + 1 if header_index >= 0 else 1
    iter_blocks = functools.partial(_iter_blocks, path, separator, column_count, [(first_data_line, LAST_LINE)])
    sample = [row for row in rows[header_index + 1 :] if len(row) == column_count]
    return TableSource(path, names, sample, iter_blocks, separator, rows[: max(header_index, 0)])


def _mask_custom_times(row: list[str], time_format: str | None) -> list[str]:
    """Replace the fields in `time_format` by an ISO date, so that their letters are not taken for column names."""
    if not time_format:
        return row
    formats = [time_format, *time_format.split()]

    def is_custom_time(text: str) -> bool:
        return bool(re.match(r"(?=.*\d).*[^\W\d]", text)) and any(is_in_format(text, part) for part in formats)

    return ["2000-01-01" if is_custom_time(text) else text for text in row]


def _join_quoted_lines(lines: list[bytes]) -> list[bytes]:
    """Put each record with a quoted line break on one line. Blank lines follow it, to preserve the line numbers.

    Quoted text that includes a timestamp is the result of a stray quote, and is left unchanged.
    """
    joined = list(lines)
    unbalanced = [index for index, line in enumerate(lines) if line.count(b'"') % 2]
    next_unjoined = 0
    for first, last in itertools.pairwise(unbalanced):
        if first < next_unjoined or last - first > MAX_QUOTED_LINES:
            continue
        quoted = b"\n".join(
            [lines[first].rpartition(b'"')[2], *lines[first + 1 : last], lines[last].partition(b'"')[0]]
        )
        if not any(map(classify_time_text, re.split(r"[,;\t|\n]", quoted.decode(errors="replace")))):
            joined[first : last + 1] = [b" ".join(lines[first : last + 1]), *[b""] * (last - first)]
            next_unjoined = last + 1
    return joined


def split_line(line: str, separator: str) -> list[str]:
    """Return the unquoted, stripped fields of `line`."""
    return [text.strip() for text in next(stdlib_csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _split_lines(path: Path, lines: Sequence[NumberedLine], separator: str) -> list[list[str]]:
    try:
        return [split_line(line.text, separator) for line in lines]
    except stdlib_csv.Error as error:
        raise NilmbenchError(f"Cannot read {path} as a table: {error}") from None


def _read_sample_lines(path: Path, line_ranges: LineRanges) -> list[NumberedLine]:
    """Return the first lines in `line_ranges` that are not blank or corrupt."""
    first_line, block = next(_iter_range_blocks(path, line_ranges), (1, b""))
    max_line_count = 50 * SAMPLE_LINES
    raw_lines = block[: 1 << 22].split(b"\n", max_line_count)[:max_line_count]
    raw_lines[: 2 * SAMPLE_LINES] = _join_quoted_lines(raw_lines[: 2 * SAMPLE_LINES])
    lines = []
    for number, raw_line in enumerate(raw_lines, first_line):
        has_stray_quote = number != first_line and raw_line.count(b'"') % 2
        if raw_line.strip(b' \t,;"') and b"\0" not in raw_line and not has_stray_quote:
            lines.append(NumberedLine(number, raw_line.decode(errors="replace")))
            if len(lines) == SAMPLE_LINES:
                break
    return lines


def _detect_separator(lines: list[str]) -> str:
    """Run DuckDB's sniffer on the lines that have a timestamp: title rows would mislead it."""
    data_lines = [text for text in lines[-40:] if any(map(classify_time_text, re.split(r"[,;\t|]", text)))] or lines
    if all(re.search(r"[;\t]", text) for text in data_lines):  # their commas are decimal marks
        data_lines = [re.sub(r"(?<=\d),(?=\d)", ".", text) for text in data_lines]
    templates = Counter(re.sub(r"\d+", "0", text) for text in data_lines)
    return _detect_with_duckdb("".join(f"{line}\n" * min(count, 4) for line, count in sorted(templates.items())))


@functools.lru_cache(maxsize=256)  # the files of a directory usually have the same templates
def _detect_with_duckdb(text: str) -> str:
    import duckdb

    config: dict[str, str | bool | int | float | list[str]] = {"autoinstall_known_extensions": False}
    with tempfile.TemporaryDirectory() as directory, duckdb.connect(config=config) as connection:
        sample_path = Path(directory, "sample.csv")
        sample_path.write_text(text, encoding="utf-8")
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar = true, ignore_errors = true)"
        try:
            return str(connection.execute(query, [str(sample_path)]).fetchall()[0][0])
        except duckdb.Error:
            return ","


def _find_sections(
    path: Path, separator: str, header: list[str], first_data_line: int
) -> dict[tuple[str, ...], list[tuple[int, int]]]:
    """Scan the whole file, and return the line ranges below each distinct header."""
    names = b"|".join(re.escape(name.encode()) for name in header if name)
    delimiter = re.escape(separator.encode())
    name_pattern = re.compile(rb'(?im)(?:^|%b)[ "]*(?:%b)[ "]*(?:$|%b)' % (delimiter, names, delimiter))
    headers = [(first_data_line - 1, header)]
    for line_number, block in _iter_range_blocks(path, [(first_data_line, LAST_LINE)]):
        line_end = 0
        while match := name_pattern.search(block, line_end):
            line_start = block.rfind(b"\n", 0, match.start()) + 1
            line_number += block.count(b"\n", line_end, line_start)
            line_end = block.find(b"\n", match.end())
            if line_end < 0:
                line_end = len(block)
            row = split_line(block[line_start:line_end].decode(), separator)
            if is_different_header(row, headers[-1][1]):
                headers.append((line_number, row))
    sections: dict[tuple[str, ...], list[tuple[int, int]]] = {}
    for (header_line, row), (next_header_line, _) in itertools.pairwise([*headers, (LAST_LINE, [])]):
        sections.setdefault(tuple(row), []).append((header_line + 1, next_header_line))
    if len(sections) > MAX_HEADERS:
        raise NilmbenchError(f"{path} has {len(sections):,} different headers, over the limit of {MAX_HEADERS}.")
    return sections


def _iter_range_blocks(path: Path, line_ranges: LineRanges) -> Iterator[tuple[int, bytes]]:
    """Yield the parts of the file's blocks that are in `line_ranges`, each with the number of its first line."""
    for first_line, block in iter_text_blocks(path):
        line_bound = first_line + len(block)  # a block has no more lines than bytes
        offsets = None
        for start_line, end_line in line_ranges:
            if start_line <= first_line and line_bound <= end_line:
                yield first_line, block
            elif start_line < line_bound and first_line < end_line:
                if offsets is None:
                    offsets = np.r_[0, np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1, len(block)]
                start = offsets[min(max(start_line - first_line, 0), len(offsets) - 1)]
                end = offsets[min(end_line - first_line, len(offsets) - 1)]
                if start < end:
                    yield max(start_line, first_line), block[start:end]


def _iter_blocks(
    path: Path, separator: str, column_count: int, line_ranges: LineRanges, request: ColumnRequest
) -> Iterator[BlockLoader]:
    for first_line, block in _iter_range_blocks(path, line_ranges):
        yield functools.partial(_parse_block, block, first_line, separator, column_count, request)


def _parse_block(
    block: bytes, first_line: int, separator: str, column_count: int, request: ColumnRequest
) -> FieldBlock:
    """Parse `block` with the requested types, or else as text."""
    has_quotes = b'"' in block
    try:
        typed_options = csv.ConvertOptions(
            column_types={str(index): data_type for index, data_type in request.types.items()},
            include_columns=list(map(str, request.types)),
            null_values=[*COMMON_MISSING_VALUES, *request.missing],
            decimal_point=request.decimal,
        )
        fields, parsed_line_count = _read_fields(block, first_line, separator, column_count, typed_options)
        if not has_quotes:
            return fields
        # A stray quote merges the following lines, and Arrow does not recognise a quote after a space.
        line_count = block.count(b"\n") + (block[-1:] != b"\n")
        if parsed_line_count == line_count and f'{separator} "'.encode() not in block:
            return fields
    except pa.ArrowInvalid:
        pass
    if has_quotes:
        block = _normalize_quotes(block, separator.encode())
    column_types = dict.fromkeys(map(str, range(column_count)), pa.string())
    text_options = csv.ConvertOptions(column_types=column_types, strings_can_be_null=True, null_values=[""])
    return _read_fields(block, first_line, separator, column_count, text_options)[0]


def _normalize_quotes(block: bytes, separator: bytes) -> bytes:
    """Remove spaces before quotes. A line with a stray quote gets NULs for its separators, so that it is ragged."""
    lines = (
        line.replace(b'"', b"'").replace(separator, b"\0") if line.count(b'"') % 2 else line
        for line in _join_quoted_lines(block.split(b"\n"))
    )
    return re.sub(rb'(?m)(^|%b) +"' % re.escape(separator), rb'\1"', b"\n".join(lines))


def _read_fields(
    block: bytes, first_line: int, separator: str, column_count: int, convert_options: csv.ConvertOptions
) -> tuple[FieldBlock, int]:
    """Return the fields, and the number of lines that Arrow counted."""
    ragged_rows: list[csv.InvalidRow] = []

    def skip_row(row: csv.InvalidRow) -> str:
        ragged_rows.append(row)
        return "skip"

    table = csv.read_csv(
        pa.py_buffer(block),
        csv.ReadOptions(column_names=list(map(str, range(column_count))), use_threads=False, block_size=len(block) + 1),
        csv.ParseOptions(delimiter=separator, ignore_empty_lines=False, invalid_row_handler=skip_row),
        convert_options,
    )
    line_count = len(table) + len(ragged_rows)
    line_numbers = np.arange(first_line, first_line + line_count)
    if ragged_rows:
        line_numbers = np.delete(line_numbers, [row.number - 1 for row in ragged_rows])
    ragged_lines = {}
    for row in ragged_rows:
        if row.text.strip(' \t,;"\x1a'):
            text = row.text.replace("\0", separator) if "'" in row.text else row.text  # see `_normalize_quotes`
            ragged_lines[first_line + row.number - 1] = text
    columns = {
        int(name): column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return FieldBlock(line_numbers, columns, ragged_lines), line_count
