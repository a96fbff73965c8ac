"""Validation of units: whether each meter's values are plausible watts for a house."""

from collections.abc import Iterator, Sequence

import numpy as np

from nilmbench.core.names import format_list
from nilmbench.core.timestamps import HOUR
from nilmbench.ingestion.channel_stats import MAX_TYPICAL_WATTS, WrittenChannel, compute_submetered_fraction
from nilmbench.ingestion.diagnostics import ANY_OPTION, Placeholder, ValidationIssue
from nilmbench.ingestion.meter_names import is_energy_name, is_generation, is_supply
from nilmbench.ingestion.source import DetectedHouse
from nilmbench.ingestion.unit_conversion import UNITS, is_counter, is_energy

MIN_TYPICAL_WATTS = 10  # below any house's median power in W, and above its median in kW
MAX_SUBMETER_RATIO = 2.5  # of one submeter's energy to that of the mains
MAX_PLACEHOLDERS = 6


def find_unit_issues(house: DetectedHouse, all_meters: Sequence[WrittenChannel]) -> list[ValidationIssue]:
    """Return the unit issues among `all_meters` of `house`. A unit that the user gave by meter name is trusted."""
    unverified = [meter for meter in all_meters if meter.channel.number not in house.explicit_unit_meters]
    if counters := _find_counters(unverified):
        problem = f"{_format_names(counters)}: the values only increase, like a cumulative energy counter."
        return [_build_unit_issue(problem, counters, all_meters, is_unit_trusted=True)]
    issues = list(_check_declared_units(house, unverified, all_meters))
    issues = issues or list(_check_too_large(unverified, all_meters)) or list(_check_too_small(unverified, all_meters))
    if not issues and not house.origin.family:
        issues = list(_check_step_sizes(unverified, all_meters)) or list(_check_against_mains(house, all_meters))
    return issues


def is_often_out_of_range(meter: WrittenChannel) -> bool:
    """Return whether too many of the meter's readings are out of range to drop them with only a note."""
    return meter.stats.is_all_out_of_range or meter.stats.out_of_range_count > max(3, 0.05 * meter.channel.row_count)


def describe_meters(meters: Sequence[WrittenChannel], max_count: int = 15) -> str:
    """Return an indented line for each meter, with the range and unit of its values in the source."""
    lines = []
    for meter in meters[:max_count]:
        channel = meter.channel
        maximum = meter.stats.peak_watts if meter.stats.is_in_watts else meter.stats.raw_max
        line = (
            f"  {channel.name}: {_format_number(meter.stats.raw_min)} to {_format_number(maximum)}, "
            f"mean {_format_number(_get_source_mean(meter))}, {channel.unit or 'no unit stated'}"
        )
        if is_supply(channel.label):
            line += " (generation or export, not a mains)"
        lines.append(line)
    if len(meters) > max_count:
        lines.append(f"  and {len(meters) - max_count:,} more")
    return "\n".join(lines)


def _format_number(value: float) -> str:
    if abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_names(meters: Sequence[WrittenChannel]) -> str:
    return format_list([f"'{meter.channel.name}'" for meter in meters], 6)


def _get_source_mean(meter: WrittenChannel) -> float:
    if meter.stats.is_in_watts:
        return float(np.average(meter.hourly.watts, weights=meter.hourly.weights))
    return meter.stats.raw_sum / meter.stats.raw_count


def _get_median_watts(meter: WrittenChannel) -> float:
    return float(np.median(np.abs(meter.stats.sample)))


def _describe_interpretations(meter: WrittenChannel, stated_unit: str | None) -> Iterator[str]:
    """Yield the meter's daily energy under each unit, or under both meanings of `stated_unit` (Wh or kWh)."""
    mean, rows_per_day = _get_source_mean(meter), 24 * HOUR / meter.channel.period
    daily_totals = {"W": 24 * mean, "Wh": rows_per_day * mean}
    if not _has_frequent_falls(meter):
        daily_totals["Wh-counter"] = 24 * meter.stats.hourly_rise
    meanings = {"W": "power", "Wh": "energy per row", "Wh-counter": "cumulative energy"}
    for base_unit, daily_total in daily_totals.items():
        for unit in (base_unit, f"k{base_unit}"):
            if stated_unit in (None, unit.removesuffix("-counter")):
                daily_kwh = daily_total * UNITS[unit] / 1000
                yield f"  as {unit} ({meanings[base_unit]}): {_format_number(daily_kwh)} kWh a day"


def _build_unit_issue(
    problem: str,
    meters: Sequence[WrittenChannel],
    all_meters: Sequence[WrittenChannel],
    can_confirm: bool = False,
    is_unit_trusted: bool = False,
) -> ValidationIssue:
    """Return the issue for the unit of `meters`, with evidence from the mains among them, else the largest."""
    example = max(meters, key=lambda meter: (meter.channel.is_mains, abs(_get_source_mean(meter))))
    name, unit = example.channel.name, example.channel.unit
    lines = [f"{problem} Give --unit. Depending on the unit, '{name}' uses:"]
    lines += _describe_interpretations(example, unit if is_unit_trusted and is_energy(unit) else None)
    lines.append("A house typically uses 3 to 50 kWh a day. If no unit fits, also give a factor with --scale.")
    if can_confirm:
        lines[-1] += f" To confirm the present unit, give it with the meter's name: --unit METER={unit or 'W'}."
    same_unit_count = sum(meter.channel.unit == unit for meter in all_meters)
    applies_to_all = unit is None and (len(meters) == same_unit_count or len(meters) > MAX_PLACEHOLDERS)
    if applies_to_all:
        return ValidationIssue("\n".join(lines), [Placeholder("unit", "UNIT")])
    return ValidationIssue("\n".join(lines), [Placeholder("unit", "UNIT", meter.channel.name) for meter in meters])


def _has_frequent_falls(meter: WrittenChannel) -> bool:
    return meter.stats.fall_count > max(3, 0.4 * meter.stats.rise_count)


def _find_counters(unverified: Sequence[WrittenChannel]) -> list[WrittenChannel]:
    """Return the meters that count up, and those in the same unit that never fall: an idle counter is constant."""
    candidates = [meter for meter in unverified if not is_counter(meter.channel.unit)]
    units = {meter.channel.unit for meter in candidates if _is_cumulative(meter, is_only_meter=len(unverified) == 1)}
    return [
        meter
        for meter in candidates
        if meter.channel.unit in units
        and (_is_cumulative(meter, is_only_meter=True) or (not meter.stats.fall_count and meter.stats.peak_watts > 0))
    ]


def _is_cumulative(meter: WrittenChannel, is_only_meter: bool) -> bool:
    channel, stats = meter.channel, meter.stats
    if not is_energy(channel.unit):
        # Solar power rises all morning, and a heater's as it warms.
        is_conclusive = channel.is_mains or is_only_meter or channel.end - channel.start > 12 * HOUR
        return is_conclusive and stats.rise_count >= 20 and stats.fall_count <= 1 + stats.rise_count / 500
    if stats.rise_count >= 3 and stats.fall_count <= 0.15 * stats.rise_count:
        return True
    if stats.rise_count and not stats.fall_count and np.ptp(stats.raw_head) < 0.05 * stats.raw_min:  # an idle appliance
        return True
    # An appliance's counter that is reset daily is often constant above 0, and falls only to 0.
    before, after = stats.raw_head[:-1], stats.raw_head[1:]
    is_often_constant = len(before) > 0 and np.mean((after == before) & (after > stats.raw_min)) > 0.3
    falls_to_minimum = (after[after < before] <= stats.raw_min).all()
    return bool(is_often_constant and stats.rise_count >= max(3, 2 * stats.fall_count) and falls_to_minimum)


def _check_declared_units(
    house: DetectedHouse, unverified: Sequence[WrittenChannel], all_meters: Sequence[WrittenChannel]
) -> Iterator[ValidationIssue]:
    if false_counters := [
        meter for meter in unverified if is_counter(meter.channel.unit) and _has_frequent_falls(meter)
    ]:
        problem = f"{_format_names(false_counters)}: the values fall about as often as they rise, unlike a counter."
        yield _build_unit_issue(problem, false_counters, all_meters)
    unitless = [meter for meter in unverified if meter.channel.unit is None]
    named_as_energy = [
        meter
        for meter in unitless
        if is_energy_name(meter.channel.label) or is_energy_name(house.columns.get(meter.channel.number, ""))
    ]
    if house.title_unit and unitless:
        problem = f"No column states a unit, but a line above the header mentions one: {house.title_unit[:80]!r}."
        yield _build_unit_issue(problem, unitless, all_meters)
    elif named_as_energy:
        yield _build_unit_issue(
            f"{_format_names(named_as_energy)}: named as energy, without a unit.", named_as_energy, all_meters
        )


def _check_too_large(
    unverified: Sequence[WrittenChannel], all_meters: Sequence[WrittenChannel]
) -> Iterator[ValidationIssue]:
    too_large = [meter for meter in unverified if _get_median_watts(meter) > MAX_TYPICAL_WATTS]
    for meter in [*too_large, *filter(is_often_out_of_range, all_meters)]:
        is_out_of_range = is_often_out_of_range(meter)
        if is_out_of_range and meter.stats.is_out_of_range_constant and not is_energy(meter.channel.unit):
            continue  # one repeated value is a missing-value marker, which `validate_house` reports
        watts = meter.stats.first_out_of_range_watts if is_out_of_range else _get_median_watts(meter)
        problem = (
            f"'{meter.channel.name}' would be {_format_number(watts)} W, too much for a house. If it is not a meter, "
            "exclude it with --ignore."
        )
        yield _build_unit_issue(problem, [meter], all_meters, can_confirm=not is_out_of_range)
        return


def _is_small(meter: WrittenChannel) -> bool:
    high_watts = np.quantile(np.abs(meter.stats.sample), 0.99)
    return _get_median_watts(meter) < MIN_TYPICAL_WATTS and high_watts < 5 * MIN_TYPICAL_WATTS


def _has_fractions(meter: WrittenChannel) -> bool:
    return bool((meter.stats.sample % 1).any())


def _check_too_small(
    unverified: Sequence[WrittenChannel], all_meters: Sequence[WrittenChannel]
) -> Iterator[ValidationIssue]:
    """Detect kW or energy that was read as W, from the largest mains, or without a mains the largest submeter."""
    enabled = [meter for meter in all_meters if not meter.channel.disabled]
    mains = [meter for meter in enabled if meter.channel.is_mains]
    largest = max(mains or enabled, key=lambda meter: np.abs(meter.stats.sample).mean(), default=None)
    if (
        largest is None
        or not all(map(_is_small, mains or enabled))
        or not any(meter is largest for meter in unverified)
    ):
        return
    peak_watts = max(meter.stats.peak_watts for meter in enabled)
    if not mains and peak_watts >= 5 * MIN_TYPICAL_WATTS:
        return
    channel, median_watts = largest.channel, _get_median_watts(largest)
    if mains and largest.stats.peak_watts == 0 == largest.stats.raw_min and channel.row_count >= 20:
        text = f"The mains, '{channel.name}', reads 0 throughout. Name another with --mains, or give --no-mains."
        yield ValidationIssue(f"{text} The meters are:\n{describe_meters(all_meters)}", [Placeholder("mains", "METER")])
    elif _has_fractions(largest) or (mains and median_watts < MIN_TYPICAL_WATTS / 2 and channel.row_count >= 20):
        affected = [meter for meter in unverified if meter.channel.unit == channel.unit and _is_small(meter)]
        if mains:
            problem = (
                f"The mains, '{channel.name}', would have a median of {median_watts:.3g} W, too little for a house."
            )
        else:
            problem = f"No meter would exceed {peak_watts:.3g} W, too little for a house."
        yield _build_unit_issue(problem, affected, all_meters, can_confirm=True)


def _check_step_sizes(
    unverified: Sequence[WrittenChannel], all_meters: Sequence[WrittenChannel]
) -> Iterator[ValidationIssue]:
    """Detect a submeter without a unit whose steps appear in the mains at the scale of another unit."""
    mains = [meter for meter in all_meters if meter.channel.is_mains and not meter.channel.disabled]
    for meter in unverified:
        if meter.channel.unit is not None or meter.channel.is_mains or not mains:
            continue
        ratios = _compute_step_ratios(meter, mains)
        for unit in ("kW", "Wh", "kWh") if len(ratios) >= 3 else ():
            factor = UNITS[unit] * (HOUR / meter.channel.period if is_energy(unit) else 1)
            if factor >= 4 and np.mean(np.abs(ratios / factor - 1) < 0.25) >= 0.7:
                problem = (
                    f"'{meter.channel.name}' has no unit. When it switches, the mains changes by {factor:,.0f} times "
                    f"as much, which is consistent with {unit}."
                )
                yield _build_unit_issue(problem, [meter], all_meters, can_confirm=True)
                break


def _compute_step_ratios(submeter: WrittenChannel, mains: Sequence[WrittenChannel]) -> np.ndarray:
    """Return the change of the mains over each of the submeter's largest steps, as a multiple of that step."""
    times, steps = submeter.stats.head.times, np.diff(submeter.stats.head.watts)
    first = max(meter.stats.head.times[0] for meter in mains)
    last = min(meter.stats.head.times[-1] for meter in mains)
    is_large = (np.abs(steps) > 0.5 * np.abs(steps).max(initial=0)) & (times[:-1] >= first) & (times[1:] <= last)
    before, after = times[:-1][is_large], times[1:][is_large]
    change = np.zeros(len(before))
    for head in (meter.stats.head for meter in mains):
        change += head.watts[np.searchsorted(head.times, after)]
        change -= head.watts[np.searchsorted(head.times, before, "right") - 1]
    return change / steps[is_large]


def _check_against_mains(house: DetectedHouse, all_meters: Sequence[WrittenChannel]) -> Iterator[ValidationIssue]:
    enabled = [meter for meter in all_meters if not meter.channel.disabled]
    mains = [meter for meter in enabled if meter.channel.is_mains]
    submeters = [
        meter
        for meter in enabled
        if not meter.channel.is_mains and meter.channel.number not in house.explicit_unit_meters
    ]
    if not mains:
        return
    if all(meter.stats.peak_watts <= 0 < -meter.stats.raw_min and len(meter.hourly.hours) > 24 for meter in mains):
        yield ValidationIssue(
            f"The mains, {_format_names(mains)}, is never above 0 W, even at night. If its current clamp is reversed, "
            "give --scale METER=-1. If it measures generation, name another meter with --mains.",
            [ANY_OPTION],
        )
    ratios = {meter.channel.name: compute_submetered_fraction([*mains, meter]) or 0 for meter in submeters}
    largest = max(submeters, key=lambda meter: ratios[meter.channel.name], default=None)
    if largest is None:
        return
    # A mains that is net of generation can have any fraction of the house's energy, but not of its peak power.
    is_net = any(meter.stats.negative_count for meter in mains) or any(
        is_generation(meter.channel.label) for meter in enabled
    )
    if is_net and largest.stats.peak_watts < 30 * max(
        max(meter.stats.peak_watts, -meter.stats.raw_min) for meter in mains
    ):
        return
    # Nested submeters can add up to any multiple of the mains, so only the largest is compared.
    name = largest.channel.name
    if ratios[name] > MAX_SUBMETER_RATIO:
        text = (
            f"The submeter '{name}' uses {ratios[name]:,.1f} times the energy of the mains, {_format_names(mains)}. "
            "Name the correct mains with --mains, correct a unit with --unit METER=UNIT, or exclude columns that are "
            f"not power with --ignore. To confirm the values, give --unit METER={largest.channel.unit or 'W'} for this "
            f"submeter. The meters are:\n{describe_meters(all_meters)}"
        )
        yield ValidationIssue(text, [ANY_OPTION])
