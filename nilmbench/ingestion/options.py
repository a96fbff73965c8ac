"""The reader's options: parsed from keywords and layout files, validated, and applied to a reader's result."""

import dataclasses
import math
import os
import re
import zoneinfo
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import normalize_name
from nilmbench.core.timestamps import parse_duration
from nilmbench.core.yaml_io import CONF_DIRECTORY, parse_yaml, read_text
from nilmbench.data.house import GAP_KINDS, Meter, get_appliance_type, make_unique_names
from nilmbench.data.publisher_corrections import apply_corrections
from nilmbench.ingestion.meter_names import is_only_supply
from nilmbench.ingestion.source import SPACING, DetectedHouse, ReaderConfig
from nilmbench.ingestion.unit_conversion import UNITS, is_energy

TABLE_ONLY_OPTIONS = ("time", "time_format", "times_in", "meters_in", "values", "houses_in", "header")
TIME_AT_FORMATS = ("channels", "nilmtk")
LIST_OPTIONS = ("mains", "ignore", "header", "missing")
PER_METER_OPTIONS = ("rename", "unit", "gaps", "scale")
PLACEHOLDER = re.compile(r"<(UNIT|METER|COLUMN|KIND|VALUE|NAMES|ORDER|MARK|ZONE|DURATION|POSITION|N)>$")
StringOrList = str | Sequence[str] | None


class ReaderOptions(TypedDict, total=False):
    """The keywords that describe a source. Each is the command-line option of that name: see docs/own-data.md."""

    layout: str | os.PathLike[str] | None
    format: str | None
    files: str | None
    house: int | None
    header: StringOrList
    time: str | None
    time_format: str | None
    time_at: str | None
    interval: str | float | None
    times_in: str | None
    timezone: str | None
    date_order: str | None
    houses_in: str | None
    meters_in: str | None
    values: str | None
    decimal: str | None
    missing: float | Sequence[float] | StringOrList
    scale: float | Mapping[str, float] | StringOrList
    unit: Mapping[str, str] | StringOrList
    gaps: Mapping[str, str] | StringOrList
    mains: StringOrList
    no_mains: bool
    rename: Mapping[str, str] | StringOrList
    ignore: StringOrList


def parse_reader_options(keywords: ReaderOptions) -> ReaderConfig:
    """Parse `keywords`. Options that they leave out are taken from the file or built-in layout named by `layout`.

    Raises NilmbenchError for an unknown keyword, a value of the wrong type, or an unreadable layout.
    """
    fields = _parse_keywords(keywords)
    if "layout" not in fields:
        return ReaderConfig(**fields)
    defaults = _load_layout(fields["layout"])
    if "mains" in fields or "no_mains" in fields:
        defaults.pop("mains", None)
        defaults.pop("no_mains", None)
    for name in fields.keys() & defaults.keys():
        if name in PER_METER_OPTIONS:
            fields[name] = defaults[name] | fields[name]
        elif name in ("ignore", "missing"):
            fields[name] = defaults[name] + fields[name]
    return ReaderConfig(**defaults | fields)


def _parse_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    fields = {}
    for name, value in keywords.items():
        if name not in ReaderOptions.__annotations__:
            raise build_unknown_name_error("option", name, ReaderOptions.__annotations__)
        if value is not None and value is not False and not (isinstance(value, list | tuple) and not value):
            fields[name] = _parse_value(name, value)
    return fields


def _parse_value(name: str, value: object) -> object:
    flag = _format_flag(name)
    items = list(value) if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, str) and PLACEHOLDER.search(item) for item in items):
        raise NilmbenchError(f"{flag} has the placeholder '{items[-1]}'. Replace it with a value.")
    if name == "header" and isinstance(value, str):
        return [column.strip() for column in value.split(",")]
    if name in LIST_OPTIONS:
        return [str(item) for item in items]
    if name in PER_METER_OPTIONS:
        pairs = value.items() if isinstance(value, Mapping) else (str(item).rpartition("=")[::2] for item in items)
        by_meter = {str(meter): str(text) for meter, text in pairs}
        if name == "rename" and not all(old and new for old, new in by_meter.items()):
            raise NilmbenchError("--rename takes COLUMN=APPLIANCE, as in --rename Appliance1=fridge.")
        return {meter: _parse_scale(text) for meter, text in by_meter.items()} if name == "scale" else by_meter
    if name == "house":
        if not str(value).isdecimal():
            raise NilmbenchError(f"--house must be a non-negative integer, not {value!r}.")
        return int(str(value))
    if name == "no_mains":
        if value not in (0, 1):
            raise NilmbenchError(f"no_mains must be true or false, not {value!r}.")
        return bool(value)
    if isinstance(value, list | tuple | Mapping):
        raise NilmbenchError(f"{flag} takes one value, not {value!r}.")
    return str(value.total_seconds() if hasattr(value, "total_seconds") else value)


def _parse_scale(text: str) -> float:
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if factor == 0 or not math.isfinite(factor):
        raise NilmbenchError(f"--scale must be a non-zero number, such as 0.001 or 1e-10, not '{text}'.")
    return factor


def _load_layout(name: str) -> dict[str, Any]:
    """Return the fields of `ReaderConfig` in the YAML file `name`, or else in the built-in layout of that name."""
    builtin_paths = {path.stem: path for path in sorted((CONF_DIRECTORY / "layouts").glob("*.yaml"))}
    path = Path(name).expanduser()
    is_builtin = not path.is_file()
    if is_builtin:
        if name.lower() not in builtin_paths:
            raise NilmbenchError(f"--layout '{name}' is not a file or a built-in layout ({', '.join(builtin_paths)}).")
        path = builtin_paths[name.lower()]
    content = parse_yaml(read_text(path), str(path)) or {}
    if not isinstance(content, dict):
        raise NilmbenchError(f"{path} must map option names to values, as in 'unit: kW'.")
    try:
        fields = _parse_keywords(
            {str(key).strip("-").replace("-", "_").lower(): value for key, value in content.items()}
        )
    except NilmbenchError as error:
        raise NilmbenchError(f"{path}: {error}") from None
    if "layout" in fields:
        raise NilmbenchError(f"{path}: a layout cannot include another layout. Remove the key 'layout'.")
    if is_builtin:
        fields["optional_names"] = [*fields.get("ignore", ()), *fields.get("rename", ())]
    return fields


def validate_options(options: ReaderConfig, formats: Sequence[str]) -> ReaderConfig:
    """Validate `options`, and return them with each enumerated value in its canonical spelling."""
    zone = options.timezone
    if zone:
        zone = {name.lower(): name for name in zoneinfo.available_timezones()}.get(zone.lower())
        if zone is None:
            raise NilmbenchError(f"Unknown time zone '{options.timezone}'. Give a name such as Europe/London or UTC.")
    if options.mains and options.no_mains:
        raise NilmbenchError("Give --mains or --no-mains, not both.")
    _parse_interval(options.interval)
    if options.time_format:
        _check_time_format(options.time_format)
    try:
        re.compile(options.files or "")
    except re.error as error:
        raise NilmbenchError(f"--files '{options.files}' is not a regular expression: {error}.") from None
    return dataclasses.replace(
        options,
        format=options.format and _match_keyword("format", options.format, formats),
        date_order=options.date_order and _match_keyword("date order", options.date_order, ("dmy", "mdy", "ymd")),
        decimal=options.decimal and _match_keyword("decimal mark", options.decimal, (".", ",")),
        time_at=options.time_at and _match_keyword("value of --time-at", options.time_at, ("start", "end")),
        times_in=options.times_in and _match_keyword("value of --times-in", options.times_in, ("column", "header")),
        timezone=zone,
        unit={name: _match_keyword("unit", unit, list(UNITS)) for name, unit in options.unit.items()},
        gaps={name: _match_keyword("kind of gap", kind, GAP_KINDS) for name, kind in options.gaps.items()},
    )


def _parse_interval(interval: str | None) -> int | None:
    """Return the value for `MeterStream.interval`."""
    if interval is None:
        return None
    if interval.lower() == SPACING:
        return 0
    try:
        return parse_duration(interval)
    except NilmbenchError:
        raise NilmbenchError(
            f"--interval must be a duration such as 10min or 1h, or '{SPACING}', not '{interval}'."
        ) from None


def _check_time_format(time_format: str) -> None:
    import pandas as pd

    if not re.search("%[Yy]", time_format) or not re.search("%[dj]", time_format):
        raise NilmbenchError(
            f"--time-format '{time_format}' must include the year and the day, as in '%d.%m.%Y %H:%M'. If the date and "
            "the time are in adjacent columns, join their formats with a space."
        )
    try:
        pd.to_datetime(["0"], format=time_format, errors="coerce")
    except (ValueError, re.error) as error:
        raise NilmbenchError(f"--time-format '{time_format}' is not a strptime format: {error}") from None


def _match_keyword(kind: str, value: str, allowed_values: Sequence[str]) -> str:
    for word in allowed_values:
        if (normalize_name(word) or word) == (normalize_name(value) or value):
            return word
    raise build_unknown_name_error(kind, value, allowed_values)


def to_keywords(options: ReaderConfig) -> ReaderOptions:
    """Return the keywords from which `parse_reader_options` builds `options`, without default values."""
    keywords: dict[str, object] = {}
    for name in ReaderOptions.__annotations__:
        value = getattr(options, name)
        if not value and not (name == "house" and value == 0):
            continue
        if isinstance(value, Mapping) and "" in value:
            assignments = [f"{meter}={setting}" if meter else setting for meter, setting in value.items()]
            value = assignments if len(assignments) > 1 else assignments[0]
        keywords[name] = list(value) if isinstance(value, tuple) else value
    return cast(ReaderOptions, keywords)


def to_explicit_keywords(options: ReaderConfig) -> ReaderOptions:
    """Return `to_keywords(options)` without the values that `options.layout` supplies."""
    keywords = to_keywords(options)
    if not options.layout:
        return keywords
    defaults = dict(to_keywords(ReaderConfig(**_load_layout(options.layout))))
    return cast(ReaderOptions, {name: value for name, value in keywords.items() if value != defaults.get(name)})


def format_arguments(keywords: Mapping[str, object]) -> Iterator[str]:
    """Yield the command-line arguments that correspond to `keywords`."""
    for name, value in keywords.items():
        flag = _format_flag(name)
        if value is True:
            yield flag
            continue
        if isinstance(value, Mapping):
            texts = [f"{meter}={setting}" for meter, setting in value.items()]
        elif isinstance(value, list | tuple):
            texts = [",".join(value)] if name == "header" else [str(item) for item in value]
        else:
            texts = [str(value)]
        for text in texts:
            yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def find_unknown_meter_error(houses: Sequence[DetectedHouse], options: ReaderConfig) -> NilmbenchError | None:
    """Return the error for the first name in `options` that matches no meter of any house, or None."""
    source_names = {normalize_name(name) for house in houses for name in house.source_names}
    for names, match_meters in (
        (options.mains, _match_by_name),
        (options.rename, _match_by_name),
        (options.unit, _match_by_name_or_type),
        (options.gaps, _match_by_name_or_type),
        (options.scale, _match_by_name_or_type),
        ([name for name in options.ignore if normalize_name(name) not in source_names], _match_by_name),
    ):
        for name in names:
            if not name or name in options.optional_names:
                continue
            if not any(match_meters(house, name, options) for house in houses):
                meter_names = [meter_name for house in houses for meter_name in make_unique_names(house.meters)]
                return build_unknown_name_error("column or channel", name, meter_names)
    return None


def _select_mains(house: DetectedHouse, name: str, options: ReaderConfig) -> list[Meter]:
    """Return the meters that `--mains name` adds up. Raise if they cannot be the mains."""
    meters = _match_by_name(house, name, options)
    meters = [meter for meter in meters if meter.ac_type != "apparent"] or meters
    meters = [meter for meter in meters if not is_energy(meter.unit)] or meters
    if len(meters) > 1 and house.origin.format == "table" and not all(meter.is_mains for meter in meters):
        names = [
            meter_name
            for meter, meter_name in zip(house.meters, make_unique_names(house.meters), strict=True)
            if meter in meters
        ]
        raise NilmbenchError(
            f"--mains '{name}' matches {', '.join(names)}. Name one, or repeat --mains to add them up."
        )
    for meter in meters:
        is_renamed = any(meter in _match_by_name(house, old_name, options) for old_name in options.rename)
        if is_only_supply(meter.label) and not is_renamed:
            raise NilmbenchError(
                f"--mains '{name}' is generation or export according to its name, not the consumption of a house. Name "
                "another meter, or correct its name with --rename METER=NAME."
            )
    return meters


def _match_by_name(house: DetectedHouse, name: str, options: ReaderConfig) -> list[Meter]:
    """Match `name` against the source's headers, else the stored names and numbers, else the names from --rename."""
    key = normalize_name(name)
    meters = house.meters
    matches = [meter for meter in meters if key in map(normalize_name, house.headers.get(meter.number, ()))]
    if not matches:
        for meter, unique_name in zip(meters, make_unique_names(meters), strict=True):
            if key in (normalize_name(unique_name), normalize_name(meter.label), str(meter.number)):
                matches.append(meter)
    if not matches:
        for old_name, new_name in options.rename.items():
            if normalize_name(new_name) == key:
                matches += _match_by_name(house, old_name, ReaderConfig())
    return matches


def _match_by_name_or_type(house: DetectedHouse, name: str, options: ReaderConfig) -> list[Meter]:
    """Match `name` as `_match_by_name` does, else as a column of meters, else as an appliance type."""
    by_column = [
        meter for meter in house.meters if normalize_name(house.columns.get(meter.number, "")) == normalize_name(name)
    ]
    by_type = [
        meter for meter in house.meters if get_appliance_type(name) == ("mains" if meter.is_mains else meter.appliance)
    ]
    return _match_by_name(house, name, options) or by_column or by_type


def apply_options(house: DetectedHouse, options: ReaderConfig) -> DetectedHouse:
    """Return `house` with the user's options applied. They override the source's and the publisher's metadata.

    Raises:
        NilmbenchError: If an option does not apply to the source's format, or --mains names an unsuitable meter.
    """
    if house.origin.format != "table":
        for name in TABLE_ONLY_OPTIONS:
            if getattr(options, name):
                raise NilmbenchError(
                    f"{_format_flag(name)} is for CSV and Parquet files, and {house.location} is not one."
                )
    meters = _update_meters(house, options)
    missing_values = tuple(_parse_numbers(options.missing)) if options.missing else None
    scales = {meter.number: options.scale[""] for meter in house.meters if "" in options.scale}
    scales |= _resolve_per_meter(house, options.scale, options)
    # A table's reader has applied --time-at already, and NEM12 defines its own intervals.
    is_stamped_at_end = options.time_at == "end" and house.origin.format in TIME_AT_FORMATS
    streams = [
        dataclasses.replace(
            stream,
            meters=tuple(meters[meter.number] for meter in stream.meters if meter.number in meters),
            missing=missing_values,
            scales=scales,
            interval=_parse_interval(options.interval) if options.interval else stream.interval,
            stamped_at_end=stream.stamped_at_end or is_stamped_at_end,
        )
        for stream in house.streams
    ]
    return dataclasses.replace(
        house,
        streams=tuple(stream for stream in streams if stream.meters),
        explicit_unit_meters=frozenset(_resolve_per_meter(house, options.unit, options)),
        is_mains_explicit=any(_select_mains(house, name, options) for name in options.mains),
    )


def _resolve_per_meter[T](house: DetectedHouse, values: Mapping[str, T], options: ReaderConfig) -> dict[int, T]:
    """Return a per-meter option's values by meter number, without its default value."""
    by_number = {}
    for name, value in values.items():
        if name:
            for meter in _match_by_name_or_type(house, name, options):
                by_number[meter.number] = value
    return by_number


def _update_meters(house: DetectedHouse, options: ReaderConfig) -> dict[int, Meter]:
    """Return the meters that are not ignored, by number, with their new labels, roles, units and gap kinds."""
    labels: dict[int, str] = {}
    for name, label in options.rename.items():
        labels |= {meter.number: label for meter in _match_by_name(house, name, options)}
    mains = {meter.number for name in options.mains for meter in _select_mains(house, name, options)}
    ignored = {meter.number for name in options.ignore for meter in _match_by_name(house, name, ReaderConfig())}
    units = _resolve_per_meter(house, options.unit, options)
    other_meters = [meter for meter in house.meters if meter.number not in units]
    for number in _select_default_unit_meters(other_meters, options.unit.get("")):
        units[number] = options.unit[""]
    gap_kinds = _resolve_per_meter(house, options.gaps, options)
    has_only_mains = all(meter.is_mains or meter.number in mains for meter in house.meters)

    def update_meter(meter: Meter) -> Meter:
        number = meter.number
        label = labels.get(number, meter.label)
        # A renamed mains remains the mains, unless --mains names another meter.
        was_mains = get_appliance_type(label) == "mains" or (meter.is_mains and not (mains and number in labels))
        is_mains = (was_mains or number in mains) and not options.no_mains
        is_disabled = meter.disabled
        if mains:
            is_disabled = number not in mains and (was_mains or meter.disabled)
        # The default of --gaps applies to submeters: a gap in the mains is an outage.
        default_gap_kind = options.gaps.get("") if has_only_mains or not is_mains else None
        return dataclasses.replace(
            meter,
            label=label,
            is_mains=is_mains,
            disabled=is_disabled,
            appliances=() if number in labels else meter.appliances,
            unit=units.get(number) or meter.unit,
            gap_kind=gap_kinds.get(number) or default_gap_kind or meter.gap_kind,
        )

    return {meter.number: update_meter(meter) for meter in house.meters if meter.number not in ignored}


def apply_published_labels(house: DetectedHouse) -> DetectedHouse:
    """Return `house` with its publisher's corrected labels. The table reader has applied REFIT's already."""
    if not house.origin.family or house.origin.format == "table":
        return house
    streams = (
        dataclasses.replace(stream, meters=tuple(apply_corrections(meter, house.origin) for meter in stream.meters))
        for stream in house.streams
    )
    return dataclasses.replace(house, streams=tuple(streams))


def _select_default_unit_meters(meters: Sequence[Meter], unit: str | None) -> set[int]:
    """Return the meters that a default --unit applies to: those with no unit or a compatible one, else all."""
    if unit is None:
        return set()
    compatible_numbers = {meter.number for meter in meters if meter.unit in (None, unit.removesuffix("-counter"))}
    return compatible_numbers or {meter.number for meter in meters}


def _parse_numbers(texts: Sequence[str]) -> Iterator[float]:
    for text in texts:
        try:
            yield float(text.replace(",", "."))
        except ValueError:  # a text marker, which the table reader handles
            continue
