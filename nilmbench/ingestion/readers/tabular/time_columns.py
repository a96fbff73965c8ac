"""Detection of the columns that hold a table's timestamps, and of their time zone."""

import functools
import re
import zoneinfo
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import format_list, normalize_name
from nilmbench.core.timestamps import HOUR
from nilmbench.ingestion.diagnostics import ANY_OPTION, AmbiguousInputError, ValidationIssue
from nilmbench.ingestion.meter_names import get_keywords, get_meter_tokens, is_meter_name, split_words
from nilmbench.ingestion.readers.tabular.header_parser import TIME_NAME, is_identifier, parse_header
from nilmbench.ingestion.readers.tabular.table_source import TableSource
from nilmbench.ingestion.readers.tabular.timestamp_parser import (
    UTC_OFFSET_PATTERN,
    classify_time_text,
    find_range_separator,
    get_end_of_day_pattern,
    is_in_format,
    parse_instants,
)
from nilmbench.ingestion.source import ReaderConfig

MAX_TIME_COLUMNS = 6


@dataclass(frozen=True)
class TimeColumns:
    """The location and interpretation of a table's timestamps."""

    indices: tuple[int, ...]  # their fields are joined by spaces
    timezone: str | None  # of timestamps without a UTC offset; None if it is not stated
    is_interval_end: bool
    date_order: str = ""
    range_separator: str | None = None  # in "START to END"


def detect_time_columns(source: TableSource, options: ReaderConfig) -> TimeColumns:
    """Locate the timestamps of `source`. Raise NilmbenchError if no column holds them."""
    if options.times_in == "header":
        indices = [len(source.header) - 2]
    elif options.time_format:
        indices = _find_formatted_time(source, options.time_format, options.time)
    elif options.time:
        indices = _find_named_time(source, options.time)
    else:
        indices = _infer_time_indices(source, options.ignore)
        if not options.timezone:
            indices = _find_equivalent_epoch(source, indices, options.ignore) or indices
    header = " ".join(source.header[index] for index in indices)
    texts = [" ".join(row[index] for index in indices) for row in source.sample]
    range_separator = find_range_separator(texts[:50])
    if range_separator:
        is_interval_end = False
    elif options.time_at:
        is_interval_end = options.time_at == "end"
    else:
        has_hour_24 = any(map(re.compile(get_end_of_day_pattern(options.time_format)).search, texts))
        is_interval_end = _has_end_keyword(header) or has_hour_24
    timezone = _resolve_timezone(header, options.timezone)
    return TimeColumns(tuple(indices), timezone, is_interval_end, range_separator=range_separator)


def find_column_index(source: TableSource, name: str) -> int:
    """Return the index of the column `name`, with or without its unit. Raise NilmbenchError if there is none."""
    if name in source.header:
        return source.header.index(name)
    for index, header in enumerate(source.header):
        if parse_header(header).has_name_in([name]):
            return index
    raise build_unknown_name_error(f"column of {source.path}", name, filter(None, source.header))


def is_time_column(source: TableSource, index: int) -> bool:
    """Return whether the header or the sample of column `index` indicates times."""
    return bool(_classify_column(source, index) or TIME_NAME.search(source.header[index]))


def _resolve_timezone(header: str, user_timezone: str | None) -> str | None:
    if offset := re.search(r"(?i)(?:utc|gmt) ?([+-])(\d\d?)(?::?(\d\d))?", header):
        return f"UTC{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}"
    if "utc" in header.lower():
        return "UTC"
    candidates = re.findall(r"\w+(?:/[\w+-]+)+", header)
    return user_timezone or next((name for name in candidates if name in _list_timezones()), None)


@functools.cache
def _list_timezones() -> set[str]:
    return zoneinfo.available_timezones()


def _has_end_keyword(header: str) -> bool:
    return bool(get_keywords("end_words") & set(split_words(header)))


def _classify_column(source: TableSource, index: int) -> str | None:
    """Return the most common result of `classify_time_text` in the column's sample."""
    texts = source.get_sample_column(index)[:50]
    counts = Counter(classify_time_text(text) for text in texts if text)
    time_type = max(counts, key=counts.__getitem__, default=None)
    header = source.header[index]
    if time_type == "epoch" and not TIME_NAME.search(header):  # it may be a serial number or a counter
        is_generic = bool(split_words(header)) and not get_meter_tokens(header)  # such as "value"
        if is_identifier(header) or is_meter_name(header) or is_generic:
            return None
        if np.mean(parse_instants(pa.array(texts), "")[0] > 0) < 0.5:
            return None
    return time_type


def _find_formatted_time(source: TableSource, time_format: str, name: str | None) -> list[int]:
    """Return the column, or the adjacent columns joined by spaces, whose first rows match `time_format`."""
    rows = source.sample[:20]
    starts = [find_column_index(source, name)] if name else range(len(source.header))
    for column_count in range(1, MAX_TIME_COLUMNS + 1):
        for start in starts:
            texts = [" ".join(row[start : start + column_count]) for row in rows]
            if separator := find_range_separator(texts):
                texts = [text.rpartition(separator)[0].strip() for text in texts]
            if sum(is_in_format(text, time_format) for text in texts) > len(rows) / 2:
                return list(range(start, start + column_count))
    raise NilmbenchError(
        f"{source.path}: no column matches --time-format '{time_format}'. The first row is: {format_list(rows[0])}."
    )


def _find_named_time(source: TableSource, name: str) -> list[int]:
    """Return the column `name`. A date column is paired with the first time-of-day column, and vice versa."""
    index = find_column_index(source, name)
    time_type = _classify_column(source, index)
    if time_type not in ("date", "time"):
        return [index]
    complement_type = "time" if time_type == "date" else "date"
    complement = [other for other in range(len(source.header)) if _classify_column(source, other) == complement_type]
    return [index, *complement[:1]] if time_type == "date" else [*complement[:1], index]


def _get_epoch_offsets(source: TableSource, epoch_index: int, indices: Sequence[int]) -> list[np.ndarray]:
    """Return, for each date order, the first rows' times in `indices` minus those in `epoch_index`, in ns."""
    rows = source.sample[:50]
    epochs = parse_instants(pa.array([row[epoch_index] for row in rows]), "")[0]
    texts = pa.array([re.sub(r" [A-Za-z]{3,5}$", "", " ".join(row[index] for index in indices)) for row in rows])
    offsets = []
    for order in ("dmy", "mdy"):
        times = parse_instants(texts, order)[0]
        offsets.append((times - epochs)[(times > 0) & (epochs > 0)])
    return offsets


def _list_unignored_columns(source: TableSource, ignore: Sequence[str]) -> list[int]:
    ignored_names = set(map(normalize_name, ignore))
    return [index for index, header in enumerate(source.header) if normalize_name(header) not in ignored_names]


def _find_equivalent_epoch(source: TableSource, indices: Sequence[int], ignore: Sequence[str]) -> list[int]:
    """Return a column of Unix times that differs from the local times in `indices` only by a UTC offset."""
    if _classify_column(source, indices[0]) == "epoch" or re.search(UTC_OFFSET_PATTERN, source.sample[0][indices[-1]]):
        return []
    for index in _list_unignored_columns(source, ignore):
        if _has_end_keyword(source.header[index]) or _classify_column(source, index) != "epoch":
            continue
        for offsets in _get_epoch_offsets(source, index, indices):
            if offsets.any() and np.abs(offsets).max() <= 14 * HOUR and not (offsets % (HOUR // 4)).any():
                return [index]
    return []


def _infer_time_indices(source: TableSource, ignore: Sequence[str]) -> list[int]:
    """Return the timestamp column, or the date and the time-of-day columns."""
    time_types = {index: _classify_column(source, index) for index in _list_unignored_columns(source, ignore)}
    distinct_counts = {index: len(set(source.get_sample_column(index))) for index in time_types if time_types[index]}
    max_count = max(distinct_counts.values(), default=0)
    # A constant column, such as the start of a query or the time of an export, is not the rows' timestamp.
    candidates = [
        index for index, count in distinct_counts.items() if time_types[index] == "date" or count > 1 or max_count == 1
    ]
    candidates.sort(key=lambda index: (_has_end_keyword(source.header[index]), 2 * distinct_counts[index] < max_count))

    def select_type(time_type: str) -> list[int]:
        return [index for index in candidates if time_types[index] == time_type]

    epochs, datetimes, dates, times_of_day = map(select_type, ("epoch", "datetime", "date", "time"))
    time_named = [index for index in time_types if TIME_NAME.search(source.header[index])]
    with_offset = [
        index
        for index in datetimes
        if re.search(UTC_OFFSET_PATTERN, source.sample[0][index]) or "utc" in source.header[index].lower()
    ]
    if dates and not datetimes and not times_of_day:  # a long number that disagrees with the date is an identifier
        epochs = [
            index
            for index in epochs
            if index in time_named
            or distinct_counts[dates[0]] == 1 < distinct_counts[index]
            or _is_near_date(source, index, dates[0])
        ]
    for indices in (
        [index for index in epochs if index in time_named][:1],
        with_offset[:1],
        datetimes[:1],
        [dates[0], times_of_day[0]] if dates and times_of_day else [],
        epochs[:1],
        dates[:1],
        time_named[:1],  # parsing it reports the invalid lines
    ):
        if indices:
            return indices
    fields = [f"{header}={text}" for header, text in zip(source.header, source.sample[0], strict=True)]
    message = (
        f"{source.path} has no time column that is recognised. Its first row is: {format_list(fields)}. Name the "
        "column with --time, give its notation with --time-format, or give --times-in header if the column headers "
        "are times."
    )
    raise AmbiguousInputError(ValidationIssue(message, [ANY_OPTION]))


def _is_near_date(source: TableSource, epoch_index: int, date_index: int) -> bool:
    offsets_by_order = _get_epoch_offsets(source, epoch_index, [date_index])
    return any(len(offsets) and np.abs(offsets).max() < 48 * HOUR for offsets in offsets_by_order)
