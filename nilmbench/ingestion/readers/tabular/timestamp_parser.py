"""Parsing of timestamp fields in any common notation."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from nilmbench.core.timestamps import SECOND
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.readers.tabular.number_parser import is_text, match_pattern, trim_text
from nilmbench.ingestion.source import from_epoch, mask_plausible_times

SHORT_DATE_PATTERN = r"^(\d{1,2})([./-]) ?(\d{1,2})[./-] ?(\d{4}|\d{2})\b"
UTC_OFFSET_PATTERN = r"(?i)\d:\d\d.*(z|utc|gmt|[+-]\d\d(:?\d\d)?)$"
END_OF_DAY_PATTERN = r"(^|[ T])24((?::00)+)($|[ Z+-])"
RANGE_SEPARATORS = (" to ", " bis ", " until ", " - ", " \u2013 ", "\u2013", "-")


def classify_time_text(text: str) -> str | None:
    """Return the type of one field: "epoch", "datetime", "date", "time" (of day) or None."""
    text = text.strip(" '\"")
    time_pattern = r"\d{1,2}:\d\d"
    if re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d[T_ ]?\d{6}Z?", text):
        return "datetime"
    if re.fullmatch(r"\+?\d{9,19}([.,]\d*)?|\d\.\d{9,}[eE]\+?\d+", text):
        return "epoch"
    month = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
    named_month_pattern = rf"([A-Za-z]{{3,9}},? )?(\d{{1,2}}(st|nd|rd|th)?[ -]{month},?[ -]\d\d|{month}\.? +\d)"
    if re.match(rf"{SHORT_DATE_PATTERN}|\d{{4}}[./-]\d{{1,2}}[./-]\d{{1,2}}(?!\d)|{named_month_pattern}", text):
        return "datetime" if re.search(time_pattern, text) else "date"
    return "time" if re.match(time_pattern, text) else None


def is_in_format(text: str, time_format: str) -> bool:
    """Return whether `text` matches the strptime format `time_format`, allowing hour 24."""
    try:
        with warnings.catch_warnings(action="ignore"):
            datetime.strptime(re.sub(get_end_of_day_pattern(time_format), r"\g<1>00\2\3", text), time_format)
    except ValueError, re.error:
        return False
    return True


def get_end_of_day_pattern(time_format: str | None) -> str:
    """Return a pattern for hour 24, with groups for the text before it, its minutes, and the text after them."""
    return r"( )24()($)" if time_format and time_format.endswith(" %H") else END_OF_DAY_PATTERN


def find_range_separator(texts: Sequence[str]) -> str | None:
    """Return the separator if most of `texts` are ranges such as "START to END"."""
    for separator in RANGE_SEPARATORS:
        ends = []
        for text in texts:
            start, _, end = (part.strip() for part in text.rpartition(separator))
            if start and (":" in start) == (":" in end) and classify_time_text(start) and classify_time_text(end):
                ends.append(end)
        # After a bare hyphen, a time that rarely changes is a UTC offset.
        if len(ends) > len(texts) / 2 and (separator != "-" or len(set(ends)) > 6):
            return separator
    return None


def parse_timestamps(
    column: pa.Array, order: str, timezone: str | None, time_format: str | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Parse `column` like `parse_instants`, with support for hour 24 and an optional strptime format.

    Returns:
        The times in ns (0 if invalid), a mask of the local times, and a mask of the rows at 24:00.
    """
    is_end_of_day = np.zeros(len(column), bool)
    if is_text(column):
        pattern = get_end_of_day_pattern(time_format)
        is_end_of_day = match_pattern(column, pattern)
        if is_end_of_day.any():
            column = pc.replace_substring_regex(column, pattern, r"\100\2\3")
    if time_format and not pa.types.is_timestamp(column.type):
        parsed = pd.to_datetime(trim_text(column).to_pandas(), format=time_format, errors="coerce", utc=True)
        times = from_epoch(pd.DatetimeIndex(parsed).as_unit("us").asi8, "us")
        is_local = np.full(len(times), "%z" not in time_format.lower())
    else:
        times, is_local = parse_instants(column, order, timezone)
    if is_end_of_day.any():
        times = np.where(is_end_of_day & (times > 0), times + 86_400 * SECOND, times)
    return times, is_local, is_end_of_day


def infer_date_order(columns: Iterable[pa.Array]) -> str | None:
    """Return the order, "dmy" or "mdy", of dates such as 01/02/2024, or None if it is ambiguous."""
    is_order_irrelevant = True
    for column in columns:
        dates = pc.unique(
            pc.extract_regex(trim_text(column), f"(?P<date>{SHORT_DATE_PATTERN.replace('(', '(?:')})").flatten()[0]
        )
        for match in filter(None, (re.match(SHORT_DATE_PATTERN, date or "") for date in dates.to_pylist())):
            first, second = int(match[1]), int(match[3])
            if match[2] == "-" and len(match[4]) == 2:  # 13-10-09 may also start with the year
                return None
            if max(first, second) > 12 >= min(first, second):
                return "dmy" if first > 12 else "mdy"
            is_order_irrelevant &= first == second
    return "dmy" if is_order_irrelevant else None


def parse_instants(column: pa.Array, order: str, timezone: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the times in ns (0 if invalid), and a mask of the local times, which have no UTC offset."""
    if pa.types.is_timestamp(column.type):
        ticks = pc.fill_null(column.cast(pa.int64()), 0).to_numpy()
        return from_epoch(ticks, column.type.unit), np.full(len(column), not column.type.tz)
    if not is_text(column):
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return _parse_numeric_times(pc.fill_null(column, 0).to_numpy())
        column = trim_text(column)
    time_type = infer_arrow_time_type(column.slice(0, 10))  # a failing cast is slow, so test a few rows first
    if time_type is not None:
        with contextlib.suppress(pa.ArrowInvalid):
            return parse_instants(column.cast(time_type), order)
    texts = pc.utf8_ltrim(trim_text(column), "+")  # AMPds2 marks imputed rows with "+"
    texts = _replace_zone_abbreviations(texts, timezone)
    is_nanoseconds = match_pattern(texts, r"^[1-8]\d{18}$")  # a float would round these
    is_numeric = match_pattern(texts, r"^\d+([.,]\d*)?$|^\d[.,]\d{9,}[eE]\+?\d+$") & ~is_nanoseconds
    times, is_local = _parse_numeric_times(
        pc.replace_substring(pc.if_else(is_numeric, texts, "0"), ",", ".").cast("float64").to_numpy()
    )
    times = times + from_epoch(pc.if_else(is_nanoseconds, texts, "0").cast(pa.int64()).to_numpy())
    text_rows = np.flatnonzero(~is_numeric & ~is_nanoseconds)
    times[text_rows] = _parse_text_times(texts.take(text_rows), order)
    is_local[text_rows] = ~match_pattern(texts.take(text_rows), UTC_OFFSET_PATTERN)
    return times, is_local


def infer_arrow_time_type(texts: pa.Array) -> pa.DataType | None:
    """Return the type to which Arrow can cast all of `texts`, or None."""
    for time_type in (pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.int64()):
        with contextlib.suppress(pa.ArrowInvalid):
            texts.cast(time_type)
            return time_type
    return None


def _replace_zone_abbreviations(texts: pa.Array, timezone: str | None) -> pa.Array:
    """Rewrite "09:00 BST" as "09:00 +0100". Abbreviations are not unique worldwide, so `timezone` is required."""
    abbreviations = pc.unique(
        pc.extract_regex(texts, r":\d\d.* (?P<letters>[A-Za-z]{3,5})$").field("letters")
    ).to_pylist()
    seasons = [datetime(2020, month, 15, tzinfo=ZoneInfo(timezone)) for month in (1, 7)] if timezone else []
    offsets = {season.tzname(): f"{season:%z}" for season in seasons}
    for abbreviation in filter(None, abbreviations):
        if abbreviation.upper() in offsets:
            texts = pc.replace_substring_regex(texts, f" {abbreviation}$", f" {offsets[abbreviation.upper()]}")
        elif example := load_builtin_config("spellings")["zone_letters"].get(abbreviation.upper()):
            problem = f"is not used in {timezone}" if timezone else "does not identify one time zone"
            message = (
                f"The timestamps end in '{abbreviation}', which {problem}. Give their --timezone ({example} is one "
                "zone that uses this abbreviation)."
            )
            raise AmbiguousInputError(ValidationIssue(message, [Placeholder("timezone", "ZONE")]))
    return texts


def _parse_numeric_times(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    times = from_epoch(values)
    if values.dtype.kind == "i" and values.max(initial=0) < 1990e10:  # Unix times: the common case
        return times, np.zeros(len(times), bool)
    is_serial_date = (values > 32874) & (values < 73051) & (values.dtype.kind == "f")  # days since 1900
    times[is_serial_date] = np.rint((values[is_serial_date] - 25569) * 86400).astype(np.int64) * SECOND
    is_compact = (values > 1990e10) & (values < 2100e10)  # 20240131235959
    if is_compact.any():
        times[is_compact] = _parse_text_times(pa.array(values[is_compact].astype(np.int64)).cast(pa.string()), "")
    return times, is_serial_date | is_compact


def _parse_text_times(texts: pa.Array, order: str) -> np.ndarray:
    iso_replacement = {"dmy": r"\4-\3-\1", "mdy": r"\4-\1-\3", "ymd": r"\1-\3-\4"}.get(order, r"\0")
    for pattern, replacement in (
        (SHORT_DATE_PATTERN, iso_replacement),
        (r"^(9\d-\d+-)", r"19\1"),
        (r"^(\d\d-\d+-)", r"20\1"),
        (r"(\d)(st|nd|rd|th)\b", r"\1"),
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r"\s+", " "),
        (r"(?i) ?(utc|gmt)([+-])", r" \2"),  # pandas would take GMT+01 as an hour behind
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    series = pd.Series(pc.utf8_upper(texts).to_pandas())
    times = np.zeros(len(series), np.int64)
    unparsed = series[match_pattern(texts, r"\d.*\d\d")]
    for _ in range(20):  # each iteration parses one format, and drops the first field so that the loop advances
        if unparsed.empty:
            break
        time_format = _infer_format(unparsed.iloc[0])
        if time_format:
            parsed = pd.to_datetime(unparsed, format=time_format, errors="coerce", utc=True).dropna()
            parsed = parsed[parsed.dt.year.between(1989, 2100)]
            times[parsed.index] = parsed.dt.as_unit("ns").astype("int64")
        shapes = unparsed.str.replace(r"\d", "0", regex=True)
        unparsed = unparsed[(times[unparsed.index] == 0) & ((shapes != shapes.iloc[0]) | bool(time_format))]
        unparsed = unparsed.drop(shapes.index[0], errors="ignore")
    return np.where(mask_plausible_times(times), times, 0)


def _infer_format(text: str) -> str | None:
    twelve_hour_match = re.search(r"\d+(:\d\d)(:\d\d)?(\.\d+)? ?[AP]M", text)
    if twelve_hour_match:  # pandas recognises a 12-hour clock only before noon
        minutes_and_seconds = twelve_hour_match[0][twelve_hour_match[0].index(":") : -2]
        text = text.replace(twelve_hour_match[0], f"01{minutes_and_seconds}AM")
    short_year_match = re.match(r"\d+-[A-Z]{3}-\d\d\b", text)
    if short_year_match:
        text = f"{short_year_match[0][:-2]}20{text[short_year_match.end() - 2 :]}".title()
    else:
        text = _to_title_case(text)
    with warnings.catch_warnings(action="ignore"):
        time_format = guess_datetime_format(text)
    if (
        not time_format
        or "%d" not in time_format
        or "%Y" not in time_format
        or re.match("%[dm].%[dm]|%Y.%d", time_format)
    ):
        return None
    return time_format.replace("%Y", "%y") if short_year_match else time_format


def _to_title_case(text: str) -> str:
    return re.sub(r"[A-Z]{3,}", lambda word: word[0] if word[0] in ("UTC", "GMT") else word[0].title(), text)
