"""Summarises a stored house: its periods, coverage and gaps, and the corrections made during conversion."""

from collections import defaultdict
from collections.abc import Callable

from nilmbench.core.names import format_list
from nilmbench.core.timestamps import SECOND, format_time_range, format_timestamp
from nilmbench.data.house import Channel, House
from nilmbench.ingestion.meter_names import is_only_supply


def format_house_summary(house: House) -> str:
    """Return the origin, size, coverage and corrections of `house` in a few lines."""
    channels = house.channels
    min_coverage = f"{min(channel.coverage for channel in channels):.0%}"
    max_coverage = f"{max(channel.coverage for channel in channels):.0%}"
    coverage = min_coverage if min_coverage == max_coverage else f"{min_coverage} to {max_coverage} per channel"
    lines = [
        f"{house.origin}.",
        f"Readings: {sum(channel.row_count for channel in channels):,} in {len(channels)} "
        f"channel{'s' if len(channels) > 1 else ''}, {format_time_range(*house.time_range)} UTC.",
        f"Coverage: {coverage}, with {sum(channel.gap_count for channel in channels):,} gaps.",
    ]
    corrections = {
        "out-of-order rows sorted": sum(channel.unsorted_count for channel in channels),
        "duplicate timestamps dropped": sum(channel.duplicate_count for channel in channels),
        "missing values": sum(channel.missing_count for channel in channels),
        "invalid rows or values skipped": house.skipped_count,
    }
    if any(corrections.values()):
        lines.append(f"Cleaning: {', '.join(f'{count:,} {label}' for label, count in corrections.items() if count)}.")
    if house.submetered_fraction is not None:
        has_mixed_types = len({channel.ac_type for channel in channels if not channel.disabled} - {None}) > 1
        caveat = " (approximate: active against apparent power)" if has_mixed_types else ""
        lines.append(f"Submetered energy: {house.submetered_fraction:.0%} of the mains{caveat}.")
    return "\n  ".join(lines)


def build_channel_rows(house: House) -> list[dict[str, object]]:
    """Return a table row of statistics for each channel, with numbers unformatted."""
    return [
        {
            "Channel": channel.number,
            "Name": channel.name,
            "Role": _format_role(channel),
            "Power": channel.ac_type or "",
            "From (UTC)": format_timestamp(channel.start),
            "To": format_timestamp(channel.end),
            "Period (s)": channel.period / SECOND,
            "Readings": channel.row_count,
            "Coverage (%)": 100 * channel.coverage,
            "Gaps": channel.gap_count,
            "Gap handling": channel.gap_kind or "missing",
            "Sorted": channel.unsorted_count,
            "Repeats": channel.duplicate_count,
        }
        for channel in house.channels
    ]


def format_meter_lines(house: House) -> list[str]:
    """Return the mains, the submeters, their units and their gap handling, in one line each."""
    names_by_role = _group_names(house, _format_role)
    headings = {"mains": "Mains", "submeter": "Submeters", "generation or export": "Generation or export"}
    lines = [
        f"{heading}: {format_list(names_by_role[role], 8)}."
        for role, heading in headings.items()
        if names_by_role[role]
    ]
    unused = [channel.name for channel in house.channels if channel.disabled]
    if unused:
        lines.append(f"Stored, but used only when named: {format_list(unused, 6)}.")
    lines.append(f"Source unit (--unit): {_format_setting(house, _format_unit)}.")
    lines.append(f"Gap handling (--gaps): {_format_setting(house, lambda channel: channel.gap_kind or 'missing')}.")
    return lines


def _group_names(house: House, get_key: Callable[[Channel], str]) -> defaultdict[str, list[str]]:
    names = defaultdict(list)
    for channel in house.channels:
        names[get_key(channel)].append(channel.name)
    return names


def _format_setting(house: House, get_setting: Callable[[Channel], str]) -> str:
    names = _group_names(house, get_setting)
    most_common = max(names, key=lambda setting: len(names[setting]))
    exceptions = [f"{setting} for {format_list(names[setting], 3)}" for setting in names if setting != most_common]
    return "; ".join([*exceptions, f"{most_common} for all other meters"]) if exceptions else most_common


def build_meter_rows(house: House) -> list[dict[str, str]]:
    """Return the content of `format_meter_lines` as a table, with a formatted row for each meter."""
    return [
        {
            "Name": channel.name,
            "Role": _format_role(channel),
            "Appliance": "" if channel.is_mains else channel.appliance,
            "Source unit": _format_unit(channel),
            "Gaps": channel.gap_kind or "missing",
            "Period (s)": f"{channel.period / SECOND:g}",
            "Readings": f"{channel.row_count:,}",
            "From (UTC)": format_timestamp(channel.start),
            "To": format_timestamp(channel.parts[-1].end),
        }
        for channel in house.channels
    ]


def _format_role(channel: Channel) -> str:
    role = "submeter"
    if channel.is_mains:
        role = "mains"
    elif is_only_supply(channel.label):
        role = "generation or export"
    return f"{role}, unused" if channel.disabled else role


def _format_unit(channel: Channel) -> str:
    return f"{channel.unit} per row" if channel.unit in ("Wh", "kWh") else channel.unit or "W (default)"
