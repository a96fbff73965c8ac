"""Validation of a house in any format, before it is stored.

It rejects values that cannot be one house's watts, and reports what the source leaves ambiguous.
docs/own-data.md lists each check.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from nilmbench.core.names import format_list
from nilmbench.core.timestamps import HOUR, SECOND, format_timestamp
from nilmbench.ingestion.channel_stats import WrittenChannel
from nilmbench.ingestion.diagnostics import ANY_OPTION, AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.meter_names import is_supply
from nilmbench.ingestion.source import DetectedHouse
from nilmbench.ingestion.unit_conversion import UNITS, is_counter
from nilmbench.ingestion.validation.gap_checks import find_gap_issues
from nilmbench.ingestion.validation.unit_checks import describe_meters, find_unit_issues, is_often_out_of_range

YEAR = 365 * 24 * HOUR
MISSING_MARKERS = (-1, -9, -99, -999, -9999, -99999, -32768, -32767, -999.9, -9999.9)


def validate_house(house: DetectedHouse, meters: Sequence[WrittenChannel], key_candidates: Sequence[str]) -> list[str]:
    """Validate a house, and return the notes for its summary.

    Args:
        house: The house as the reader described it.
        meters: Its written channels.
        key_candidates: The columns that change where the timestamps restart.

    Raises:
        AmbiguousInputError: With all issues that the user must resolve.
    """
    # Two sources in one channel make every other test meaningless.
    for meter in meters:
        if problem := _detect_merged_sources(meter, house):
            raise AmbiguousInputError(_build_conflict_issue(problem, house, meter, key_candidates))
    _check_interval_columns(house, meters)
    # Each of these distorts the statistics that the next one uses.
    issues = _find_marker_issues(house, meters) or find_unit_issues(house, meters) or _find_overflow_issues(meters)
    mains_issues = list(_find_mains_issues(house, meters))
    issues = [*mains_issues, *issues, *_find_interval_issues(house, meters)]
    issues += find_gap_issues(meters, bool(house.origin.family), is_mains_unknown=bool(mains_issues))
    if issues:
        raise AmbiguousInputError(*issues)
    return [
        *_describe_supply(house, meters),
        *(note for meter in meters for note in _describe_anomalies(meter, meters)),
    ]


def _check_interval_columns(house: DetectedHouse, meters: Sequence[WrittenChannel]) -> None:
    """Raise if daily rows have as many numbered columns as a day has intervals."""
    patterns = Counter(re.sub(r"\d+", "N", meter.channel.label) for meter in meters)
    [(pattern, count)] = patterns.most_common(1)
    is_daily = meters[0].channel.period >= 23 * HOUR
    if is_daily and count in (24, 48, 96, 144, 288, 1440) and house.columns and not house.is_times_in_explicit:
        text = (
            f"{house.location} has one row per day and {count} numbered columns ('{pattern}'). Give --times-in header "
            "if they are the intervals of the day, or --times-in column if they are meters."
        )
        raise AmbiguousInputError(ValidationIssue(text, [Placeholder("times_in", "POSITION")]))


def _build_conflict_issue(
    problem: str, house: DetectedHouse, meter: WrittenChannel, key_candidates: Sequence[str]
) -> ValidationIssue:
    suggestion = house.build_conflict_issue(meter.channel, meter.overlapping_files, key_candidates)
    channel = meter.channel
    is_whole_minutes = not (meter.stats.head.times % (60 * SECOND)).any()
    if (
        is_whole_minutes
        and channel.period == 60 * SECOND
        and not (key_candidates or meter.overlapping_files or channel.unsorted_count)
    ):
        problem += (
            f" There are about {1 + channel.duplicate_count / channel.row_count:.0f} consecutive rows for each minute, "
            "and no timestamp has seconds. If the seconds were lost, as happens when a spreadsheet saves a CSV file, "
            "no option restores them: export the original data again."
        )
        return ValidationIssue(f"{problem} If each row is another meter's or house's, give --meters-in or --houses-in.")
    return ValidationIssue(
        f"{problem} The source may hold several meters or houses. {suggestion.text}", suggestion.placeholders
    )


def _detect_merged_sources(meter: WrittenChannel, house: DetectedHouse) -> str | None:
    """Return the evidence that the channel mixes two meters, houses or sources, or None."""
    channel, stats = meter.channel, meter.sort_stats
    conflict_count = stats.conflicts_by_hour.total()
    conflict_hours = len(stats.conflicts_by_hour)
    location = " and ".join(map(str, meter.overlapping_files)) if meter.overlapping_files else house.location
    # Without --timezone, one hour repeats each year when daylight saving time ends. That only gets a note.
    max_dst_hours = 1 + (channel.end - channel.start) // YEAR
    is_only_dst = conflict_hours <= max_dst_hours and len(meter.hourly.hours) > 2 * conflict_hours
    full_hours = sum(count >= max(1, 0.5 * HOUR / channel.period) for count in stats.conflicts_by_hour.values())
    min_fraction = 0.5 if conflict_count < 10 or house.origin.family else 0.2
    is_frequent = conflict_count >= 3 and conflict_count >= channel.row_count * min_fraction
    is_long_run = conflict_count >= 10 and full_hours > max_dst_hours + 2 and not house.origin.family
    if ((is_frequent or is_long_run) and not is_only_dst) or stats.cross_file_conflict_count > 5 + meter.file_count:
        return (
            f"'{channel.name}' has {conflict_count:,} readings whose timestamp already has another value, first at "
            f"{format_timestamp(stats.first_conflict_time)}, in {location}."
        )
    if stats.file_switch_count > 5 + 4 * meter.file_count and not house.is_one_source:
        return f"{location} both hold readings of '{channel.name}' for the same period, at different timestamps."
    return None


def _find_marker_issues(house: DetectedHouse, meters: Sequence[WrittenChannel]) -> list[ValidationIssue]:
    """Detect negative missing-value markers. A meter with solar power has other negative values too."""
    if house.origin.family or any(stream.missing is not None for stream in house.streams):
        return []
    issues_by_marker = {}
    for meter in meters:
        stats = meter.stats
        if stats.raw_min not in MISSING_MARKERS:
            continue
        # A plug that sometimes reads 1 W can also read -1 W.
        is_noise = stats.raw_min == -1 and not meter.channel.is_mains and bool((stats.raw_head == 1).any())
        is_only_negative = stats.raw_min_count == stats.negative_count
        if (is_only_negative and not is_noise) or (stats.raw_min < -9000 and stats.raw_min_count > 1):
            hint = " If it is a real reading, give --missing none."
            issues_by_marker[stats.raw_min] = _build_marker_issue(meter, stats.raw_min, stats.raw_min_count, hint)
    return list(issues_by_marker.values())


def _find_overflow_issues(meters: Sequence[WrittenChannel]) -> list[ValidationIssue]:
    """Detect out-of-range values that are too frequent to be dropped with only a note."""
    issues_by_marker = {}
    for meter in filter(is_often_out_of_range, meters):
        marker = round(meter.stats.first_out_of_range_watts / UNITS[meter.channel.unit or "W"], 6)
        issues_by_marker[marker] = _build_marker_issue(meter, marker, meter.stats.out_of_range_count)
    return list(issues_by_marker.values())


def _build_marker_issue(meter: WrittenChannel, value: float, row_count: int, hint: str = "") -> ValidationIssue:
    return ValidationIssue(
        f"'{meter.channel.name}' reads {value:.15g} in {row_count:,} rows. If that value marks a missing reading, "
        f"give it with --missing.{hint}",
        [Placeholder("missing", "VALUE")],
    )


def _find_mains_issues(house: DetectedHouse, meters: Sequence[WrittenChannel]) -> Iterator[ValidationIssue]:
    if house.mains_issue:
        candidates = describe_meters([meter for meter in meters if meter.channel.is_mains])
        yield ValidationIssue(f"{house.mains_issue.text}\n{candidates}", house.mains_issue.placeholders)
    if not house.needs_mains or any(meter.channel.is_mains for meter in meters):
        return
    lines = [
        f"Found no mains in {house.location}. Name it with --mains (repeated for legs that must be added up), or give "
        "--no-mains if there are only submeters. The meters are:",
        describe_meters(meters),
    ]
    if len(meters) > 1:
        lines.append("Exclude columns that are not meters with --ignore, or read a single column with --values.")
    if any(meter.channel.unit is None for meter in meters):
        lines.append("Values without a unit are read as W, unless you give --unit.")
    if house.meters_in and len(meters) > 1:
        lines.append(f"If each of these is a house, give --houses-in {shlex.quote(house.meters_in)}.")
        if house.meters_in == "file":
            lines.append("If the files are consecutive periods of one meter, give --meters-in none.")
    yield ValidationIssue(
        "\n".join(lines), [ANY_OPTION if house.meters_in == "file" else Placeholder("mains", "METER")]
    )


def _find_interval_issues(house: DetectedHouse, meters: Sequence[WrittenChannel]) -> Iterator[ValidationIssue]:
    """Energy gives no power without a duration, which irregular timestamps do not determine."""
    if any(stream.interval is not None for stream in house.streams):
        return
    for meter in meters:
        stats, channel = meter.stats, meter.channel
        if stats.duration_change_count > max(4, 0.01 * channel.row_count):
            steps = np.diff(stats.head.times) / SECOND
            mean_watt_hours = UNITS[channel.unit or "W"] * stats.raw_sum / stats.raw_count
            yield ValidationIssue(
                f"'{channel.name}' is energy per row, but its rows are {steps.min():g} to {steps.max():g} s apart, so "
                "their duration is unknown. Give it with --interval, or give --interval spacing if each row lasts "
                f"until the next. The mean power is {3600 * mean_watt_hours / steps.min():,.0f} W if each "
                f"row lasts {steps.min():g} s, and {3600 * mean_watt_hours / steps.mean():,.0f} W with spacing.",
                [Placeholder("interval", "DURATION")],
            )
            return


def _describe_supply(house: DetectedHouse, meters: Sequence[WrittenChannel]) -> Iterator[str]:
    channels = [meter.channel for meter in meters]
    names = [channel.name for channel in channels if is_supply(channel.label) and not channel.is_mains]
    mains = [channel for channel in channels if channel.is_mains and not channel.disabled]
    if names and mains and not house.origin.family:
        is_gross = any(
            channel.is_mains and channel.disabled and "grid" in channel.label.lower() for channel in channels
        )
        effect = "The mains excludes it." if is_gross else "A mains at the grid connection is net of generation."
        yield f"Generation or export, stored as separate channels: {format_list(names, 4)}. {effect}"


def _describe_anomalies(meter: WrittenChannel, meters: Sequence[WrittenChannel]) -> Iterator[str]:
    name, stats = meter.channel.name, meter.stats
    if stats.out_of_range_count:
        time, watts = stats.first_out_of_range_time, stats.first_out_of_range_watts
        yield (
            f"'{name}': {stats.out_of_range_count:,} out-of-range reading(s) treated as missing, "
            f"first {watts:,.0f} W at {format_timestamp(time)} UTC."
        )
    if (conflicts := meter.sort_stats.conflicts_by_hour.total()) >= 10:
        yield (
            f"'{name}': {conflicts:,} repeated timestamps have different values, first at "
            f"{format_timestamp(meter.sort_stats.first_conflict_time)}. The first value is kept. "
            "If daylight saving ended then, give --timezone."
        )
    if is_counter(meter.channel.unit):
        if stats.fall_count:
            yield f"'{name}': the counter decreases {stats.fall_count:,} time(s). Each decrease is stored as a gap."
        mains_peak = sum(
            meter.stats.peak_watts for meter in meters if meter.channel.is_mains and not meter.channel.disabled
        )
        if 0 < 2 * mains_peak < stats.peak_watts and not is_supply(meter.channel.label):
            yield (
                f"'{name}' reaches {stats.peak_watts:,.0f} W, but the mains only {mains_peak:,.0f} W. "
                "Check its counter for a jump."
            )
    if stats.peak_watts <= 0 and stats.raw_min < 0 and not is_supply(meter.channel.label):
        yield f"'{name}' is never above 0 W. If its current clamp is reversed, give --scale METER=-1."
