"""Parse and format timestamps and durations. Both are integer nanoseconds; timestamps count from 1970, UTC."""

import re
from datetime import UTC, date, datetime, timedelta

from nilmbench.core.errors import NilmbenchError

SECOND = 10**9
HOUR = 3600 * SECOND
UNBOUNDED_TIME_RANGE = (0, 2**62)

TimestampLike = str | date | None

_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MIN_DURATION = SECOND // 1000
_MAX_DURATION = 366 * 24 * HOUR
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_timestamp(value: str | date) -> int:
    """Return the nanoseconds of a year-first date or time, clipped to UNBOUNDED_TIME_RANGE. The default zone is UTC.

    Raises:
        NilmbenchError: `value` is not such a date.
    """
    text = str(value).strip()
    if match := re.match(r"(\d{4})(?:[-/.](\d\d?))?(?:[-/.](\d\d?))?(?!\d)", text):
        year, month, day = match.groups(default="1")
        text = f"{year}-{int(month):02}-{int(day):02}{text[match.end() :]}"
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        raise NilmbenchError(f"Cannot read the date '{value}'. Write it year first, as in 2013-09-01.") from None
    if not parsed.tzinfo:
        parsed = parsed.replace(tzinfo=UTC)
    nanoseconds = (parsed - _EPOCH) // timedelta(microseconds=1) * 1000
    return min(max(nanoseconds, UNBOUNDED_TIME_RANGE[0]), UNBOUNDED_TIME_RANGE[1])


def parse_time_range(start: TimestampLike, end: TimestampLike) -> tuple[int, int]:
    """Return [start, end) in nanoseconds. None means unbounded.

    Raises:
        NilmbenchError: A bound is not a date, or the range is empty.
    """
    start_time = UNBOUNDED_TIME_RANGE[0] if start is None else parse_timestamp(start)
    end_time = UNBOUNDED_TIME_RANGE[1] if end is None else parse_timestamp(end)
    if start_time >= end_time:
        raise NilmbenchError(f"The start, {start}, must come before the end, {end}.")
    return start_time, end_time


def parse_duration(period: str | float | timedelta) -> int:
    """Return the nanoseconds of a number of seconds, a timedelta, or text such as "6s" or "1min".

    Raises:
        NilmbenchError: `period` is not a duration between 1 ms and 366 days.
    """
    text = str(period.total_seconds() if isinstance(period, timedelta) else period).strip().lower()
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)? ?(ms|s|m|h|d)?(?:ec|econd|in|inute|r|our|ay)?s?", text)
    duration = 0
    if match and text:
        quantity = float((match[1] or "1")[:20])
        duration = round(quantity * _SECONDS_PER_UNIT[match[2] or "s"] * SECOND)
    if not _MIN_DURATION <= duration <= _MAX_DURATION:
        raise NilmbenchError(
            f"Cannot use the period '{period}'. Expected a duration from 1ms to a year, such as 6s or 1min."
        )
    return duration


def format_timestamp(time: int) -> str:
    """Format nanoseconds as YYYY-MM-DD HH:MM, in UTC."""
    return f"{_EPOCH + timedelta(seconds=int(time) // SECOND):%Y-%m-%d %H:%M}"


def format_time_range(start: int, end: int) -> str:
    """Format nanoseconds as "START to END", with words in place of unbounded ends."""
    start_text = "the start" if start == UNBOUNDED_TIME_RANGE[0] else format_timestamp(start)
    end_text = "the end" if end == UNBOUNDED_TIME_RANGE[1] else format_timestamp(end)
    return f"{start_text} to {end_text}"
