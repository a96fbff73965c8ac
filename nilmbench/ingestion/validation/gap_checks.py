"""Validation of gaps: detects meters whose gaps may not mean missing data."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from nilmbench.core.names import format_list
from nilmbench.core.timestamps import HOUR, SECOND
from nilmbench.data.house import MAX_GAP_PERIODS
from nilmbench.ingestion.channel_stats import WrittenChannel
from nilmbench.ingestion.diagnostics import Placeholder, ValidationIssue
from nilmbench.ingestion.unit_conversion import is_counter, is_energy

GAP_PATTERNS = {
    "hold": "a meter that reports only when its value changes",
    "zero": "a plug that stops reporting while it is switched off at the socket",
}


def find_gap_issues(
    meters: Sequence[WrittenChannel], is_published: bool, is_mains_unknown: bool
) -> Iterator[ValidationIssue]:
    """Yield an issue for each kind of gap that some of a house's `meters` appear to have.

    Args:
        meters: All meters of the house.
        is_published: Whether it is from a public dataset. Only submeters that were clearly reduced to their changes
            are then reported.
        is_mains_unknown: Use the meter with the most rows as the reference, in place of the mains.
    """
    references = [meter for meter in meters if meter.channel.is_mains or is_mains_unknown]
    mains = max(references, key=lambda meter: meter.channel.row_count, default=None)
    timestamp_hash_counts = Counter(meter.channel.timestamp_hash for meter in meters)
    gap_kinds = {}
    for meter in meters:
        channel = meter.channel
        is_interval_energy = is_energy(channel.unit) and not is_counter(channel.unit)
        has_shared_gaps = timestamp_hash_counts[channel.timestamp_hash] > 1  # these are outages of the logger
        if channel.gap_kind or is_interval_energy or has_shared_gaps or channel.row_count < 3:
            continue
        gap_kind = _infer_gap_kind(meter, None if channel.is_mains or meter is mains else mains)
        has_only_changes = meter.stats.repeat_count <= 1 + channel.row_count // 1000
        if not is_published or (gap_kind == "hold" and has_only_changes and not channel.is_mains):
            gap_kinds[channel.name] = gap_kind
    for gap_kind, pattern in GAP_PATTERNS.items():
        matches = [meter for meter in meters if gap_kinds.get(meter.channel.name) == gap_kind]
        if matches:
            names = [meter.channel.name for meter in matches]
            lines = [
                f"{format_list(names)}: the readings have long gaps, like those of {pattern}. "
                "Give the power during a gap with --gaps: hold (the last reading), zero (0 W) or missing (unknown).",
                *(_describe_gap_kinds(meter) for meter in matches[:12]),
            ]
            yield ValidationIssue("\n".join(lines), [Placeholder("gaps", "KIND", name) for name in names])


def _describe_gap_kinds(meter: WrittenChannel) -> str:
    """Return a line with the daily energy under each kind of gap, estimated from the meter's first readings."""
    head, period = meter.stats.head, meter.channel.period
    if len(head.times) < 2:
        return f"  {meter.channel.name}: {meter.channel.row_count:,} readings"
    steps, watts = np.diff(head.times).astype(float), head.watts[:-1]
    period = min(period, np.quantile(steps, 0.1))
    covered = np.where(steps > MAX_GAP_PERIODS * period, period, steps)
    hold_kwh, zero_kwh = (24 * (watts @ durations) / steps.sum() / 1000 for durations in (steps, covered))
    return (
        f"  {meter.channel.name}: {hold_kwh:.3g} kWh a day as hold, {zero_kwh:.3g} as zero; as missing, "
        f"{1 - covered.sum() / steps.sum():.0%} of the time has no value"
    )


def _infer_gap_kind(meter: WrittenChannel, mains: WrittenChannel | None) -> str | None:
    """Return "hold" or "zero" if the spacing of the readings suggests it, else None."""
    channel, steps = meter.channel, np.diff(meter.stats.head.times)
    never_repeats = meter.stats.repeat_count <= 1 + 0.02 * channel.row_count
    if never_repeats and channel.gap_count >= max(5, 0.05 * channel.row_count) and channel.coverage < 0.7:
        return "hold"
    is_slower_when_idle = not channel.is_mains and _is_slower_when_idle(meter)
    short_step, long_step = np.quantile(steps, [0.25, 0.75])
    is_sparse = (
        mains is not None and long_step > 1.5 * short_step and steps.mean() > MAX_GAP_PERIODS * mains.channel.period
    )
    if never_repeats and (is_slower_when_idle or is_sparse):
        return "hold"
    if mains is None or channel.gap_count < 3 or _compute_gap_fraction(meter, mains) <= 0.5:
        return "hold" if is_slower_when_idle else None  # reports on change, plus a heartbeat
    # A meter that can read 0 W reports on change if it never repeats a value, or has gaps while it is active.
    is_idle, is_gap = _mask_idle(meter), steps > MAX_GAP_PERIODS * channel.period
    is_change_driven = is_idle.any() and (
        never_repeats or np.count_nonzero(is_gap & ~is_idle) > 0.2 * np.count_nonzero(is_gap)
    )
    return "hold" if is_change_driven or is_counter(channel.unit) else "zero"


def _mask_idle(meter: WrittenChannel) -> np.ndarray:
    """Return a mask of the idle rows in `stats.head`, without its last row."""
    watts = np.abs(meter.stats.head.watts)
    return watts[:-1] <= 0.05 * np.quantile(watts, 0.99)


def _is_slower_when_idle(meter: WrittenChannel) -> bool:
    """Return whether the step after an idle reading is longer, which a fixed sampling rate rules out."""
    steps, is_idle = np.diff(meter.stats.head.times), _mask_idle(meter)
    if is_idle.sum() < 2 or (~is_idle).sum() < 2:
        return False
    idle_step, active_step = np.quantile(steps[is_idle], 0.5, method="lower"), np.median(steps[~is_idle])
    if idle_step >= MAX_GAP_PERIODS * active_step + SECOND:
        return True
    # Two alternating states at irregular times, as from a thermostat.
    short_step, long_step = np.quantile(steps, [0.25, 0.75])
    return bool(np.mean(is_idle[1:] != is_idle[:-1]) > 0.9 and long_step > 1.3 * short_step and len(steps) >= 5)


def _compute_gap_fraction(meter: WrittenChannel, mains: WrittenChannel) -> float:
    """Return the fraction of the mains' covered time, within the meter's time range, that the meter lacks."""
    start, end = meter.channel.start, meter.channel.end + meter.channel.period
    hour_starts = mains.hourly.hours * HOUR
    overlap = (np.minimum(hour_starts + HOUR, end) - np.maximum(hour_starts, start)).clip(0) / HOUR
    mains_coverage = np.minimum(mains.hourly.weights, overlap)
    _, indices, mains_indices = np.intersect1d(
        meter.hourly.hours, mains.hourly.hours, assume_unique=True, return_indices=True
    )
    covered_hours = np.minimum(meter.hourly.weights[indices], mains_coverage[mains_indices]).sum()
    if mains_coverage.sum() * HOUR <= MAX_GAP_PERIODS * meter.channel.period:
        return 0.0
    return 1 - covered_hours / mains_coverage.sum()
