"""Detection of the header of a CSV file, among title rows, unit rows and readings."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import normalize_name
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.readers.tabular.header_parser import TIME_NAME, is_unit, parse_header
from nilmbench.ingestion.readers.tabular.timestamp_parser import classify_time_text

NUMBER = re.compile(r"\W*\d[\d.,'\s]*([eE][-+]?\d+)?( ?[kKmM]?([wW]h?|VA))?")
QUANTITIES = ("power", "active", "apparent", "reactive", "energy", "voltage", "current")  # in NILMTK's header rows


class NumberedLine(NamedTuple):
    """A line of a file with its 1-based number."""

    number: int
    text: str


def is_header_like(row: list[str]) -> bool:
    """Return whether `row` has letters and no timestamp, and does not start with a number."""
    has_letters = any(re.search(r"[^\W\d_]", text) for text in row)
    return has_letters and not any(map(classify_time_text, row)) and not re.fullmatch(r"\d[\d.,]*([eE]\+?\d+)?", row[0])


def is_different_header(row: list[str], header: Sequence[str]) -> bool:
    """Return whether `row` shares a column name with `header`, but is not a repetition of it."""
    header_names = [normalize_name(text) for text in header]
    row_names = [normalize_name(text) for text in row]
    while row_names and not row_names[-1]:
        row_names.pop()
    if sum(map(bool, row_names)) < 2 or not (set(header_names) - {""}) & set(row_names) or not is_header_like(row):
        return False
    # Prefixes are compared because `header` may have been merged with its unit row.
    return (
        len(row_names) > len(header_names)
        or not all(map(str.startswith, header_names, row_names, strict=False))
        or len(row_names) < sum(map(bool, header_names))
    )


def find_second_header(rows: list[list[str]]) -> int | None:
    """Return the index of the first different header below rows of readings, or None."""
    header: list[str] = []
    for index, (previous_row, row) in enumerate(itertools.pairwise(rows), 1):
        if header and is_different_header(row, header):
            return index
        if not header and len(previous_row) == len(row) and is_header_like(previous_row) and _count_values(row) >= 2:
            header = previous_row
    return None


def find_header(
    path: Path, lines: Sequence[NumberedLine], rows: list[list[str]], user_header: Sequence[str]
) -> tuple[list[str], int]:
    """Return the column names, and the number of the first line below the header.

    Args:
        path: The file, for error messages.
        lines: Its first lines.
        rows: The fields of each of `lines`.
        user_header: The names from --header, which replace those in the file.

    Raises:
        NilmbenchError: There is no header, or its field count differs from that of the readings.
    """
    column_count, first_data_row = find_first_data_row(rows)
    candidates = [
        index
        for index, row in enumerate(rows[:first_data_row])
        if is_header_like(row) and sum(map(bool, row)) >= min(2, column_count - 1)
    ]
    first_data_line = lines[candidates[-1]].number + 1 if candidates else 1
    if user_header:
        if len(user_header) != column_count:
            raise NilmbenchError(f"{path} has {column_count} columns, and --header names {len(user_header)}.")
        return list(user_header), first_data_line
    data_row = rows[first_data_row] if first_data_row < len(rows) else []
    if not candidates or column_count < 2:
        raise _build_missing_header_error(path, lines[0], data_row)
    header = top_row = rows[candidates.pop()]
    while candidates and _is_unit_row(top_row, rows[candidates[-1]]):
        top_row = rows[candidates.pop()]
        header = _merge_header_rows(top_row, header)
    if any(header[column_count:]) or any(data_row[len(header) :]):
        raise NilmbenchError(
            f"{path}, line {lines[first_data_row].number}: the row has {column_count} fields and the header has "
            f"{len(header)}. Give --header with a name for each field, or --times-in header if the column headers are "
            "times."
        )
    return (header + [""] * column_count)[:column_count], first_data_line


def find_first_data_row(rows: list[list[str]]) -> tuple[int, int]:
    """Return the field count of the data rows, and the index of the first. In an outage they have only a timestamp."""
    value_counts = list(map(_count_values, rows))
    min_value_count = max(1, min(2, max(value_counts)))
    data_rows = [index for index, count in enumerate(value_counts) if count >= min_value_count]
    widths = Counter(len(rows[index]) for index in data_rows)
    column_count = max(widths, key=lambda width: (widths[width], width), default=max(map(len, rows)))
    return column_count, next((index for index in data_rows if len(rows[index]) == column_count), len(rows))


def _count_values(row: list[str]) -> int:
    if is_header_like(row):
        return 0
    return sum(bool(NUMBER.fullmatch(text) or classify_time_text(text)) for text in row)


def _is_unit_row(row: list[str], row_above: list[str]) -> bool:
    """Return whether `row` only states the units or quantities of the names in `row_above`."""
    if sum(map(bool, row_above[1:])) < sum(map(bool, row[1:])):
        return False
    if any(text.lower() in QUANTITIES for text in row[1:]) and TIME_NAME.search(row[0]):
        return False
    return all(text.lower() in QUANTITIES or not text or is_unit(text) for text in row[1:])


def _merge_header_rows(names: list[str], unit_row: list[str]) -> list[str]:
    qualifiers = [unit_row[0] if is_unit(unit_row[0]) else "", *unit_row[1:]]
    qualifiers = [re.sub(r"^power\b ?", "", text).strip("()[]") for text in qualifiers]
    header = []
    for name, qualifier in itertools.zip_longest(names, qualifiers, fillvalue=""):
        is_redundant = not qualifier or (is_unit(qualifier) and parse_header(name).unit)
        header.append(name if is_redundant else f"{name} ({qualifier})")
    return header


def _build_missing_header_error(path: Path, first_line: NumberedLine, data_row: list[str]) -> NilmbenchError:
    time_types = [classify_time_text(text) for text in data_row]
    problem = f"{path}, line {first_line.number}: found no header row, but {first_line.text[:60]!r}."
    time_count = len(data_row) - time_types.count(None)
    if time_count > 2:
        message = f"{problem} The row has {time_count} times. If the column headers are times, give --times-in header."
        return AmbiguousInputError(ValidationIssue(message, [Placeholder("times_in", "POSITION")]))
    if time_count in (0, len(data_row)):
        return NilmbenchError(
            f"{problem} Expected column names such as 'time,mains,fridge', a timestamp in each row, and commas, "
            "semicolons or tabs as separators. For timestamps in another notation, give --time-format. If the column "
            "headers are times, give --times-in header. For a dataset without timestamps, such as ECO, run NILMTK's "
            "converter and convert its .h5 file."
        )
    contents = ", ".join("a time" if time_type else "a value" for time_type in time_types[:12])
    message = (
        f"{problem} Name its {len(data_row)} columns ({contents}) with --header, separated by commas. Call a file's "
        "only value column 'power' to name the meter after the file. For the IDEAL dataset, give --layout ideal."
    )
    return AmbiguousInputError(ValidationIssue(message, [Placeholder("header", "NAMES")]))
