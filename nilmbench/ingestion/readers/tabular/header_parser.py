"""Parsing of column headers: the meter name, the unit, and whether the quantity is power or energy."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nilmbench.core.names import normalize_name
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.ingestion.meter_names import (
    get_keywords,
    get_meter_tokens,
    infer_appliance_type,
    is_consumption_name,
    is_energy_name,
    is_export,
    is_leg,
    is_meter_name,
    split_words,
)
from nilmbench.ingestion.unit_conversion import UNITS, is_energy

TIME_NAME = re.compile(r"(?i)(\b|_)(date|time|datetime|timestamp|unix|unixtime|epoch|ts|utc|zeit|datum)(\b|_)")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|no|nr|number)$)|[a-z]I[dD]$")
_POWER_UNIT = r"(?:k ?|kilo ?-?|m)?(?:watts?[ -]?hours?|watts?|wh|w|vah|va)"
_OTHER_UNIT = r"k?varh?|m?v|volts?|m?a|amps?|amperes?|hz|°?[cf]|%|dbm?|lx|ppm|m3|m³|hpa|[€$£]|[kmg]j|btu|therms?|ccf"
_FULL_WIDTH_BRACKETS = str.maketrans("\uff08\uff09\uff3b\uff3d", "()[]")
_PER_INTERVAL = r"(?:\s*(?:/|per )\s*[\w -]{1,12})?"  # kWh/hh
# In brackets; as the last word; anywhere as a word of several letters; or as a suffix, as in "mainskW".
_UNIT_PATTERNS = (
    r"(?:[€$£¢]|\b(?:eur|gbp|usd|ct?|p|cents?|k?g|k?g ?co2e?))\s*(?P<unit>(?:/|per )\s*[km]wh)",  # a price or a rate
    rf"\s*[(\[]\s*(?:in )?(?P<unit>{_POWER_UNIT}){_PER_INTERVAL}\s*[)\]]",
    rf"(?:^|\s+in\s+|[\s_/,.-]+)(?P<unit>{_POWER_UNIT}|k?varh?)$",
    r"(?:^|[\s_/,.-]+)(?P<unit>k?wh|kw|k?watts|kva|k?varh?)(?=$|[\s_/,.(\[-])",
    r"(?-i:(?<=[a-z0-9])(?P<unit>kWh?|KWh?|Wh))$",
    rf"\s*[(\[]\s*(?:in )?(?P<unit>{_OTHER_UNIT})\s*[)\]]",
)
# Anywhere else, as in "kWhDelivered" or "Value (kW, avg)". After a number it is a rating: "Heater (2 kW)".
_EMBEDDED_UNIT = re.compile(
    r"(?<!\d)(?<!\d )(?P<unit>(?i:kvarh?|kvah|kwh)|(?<![A-Za-z])(?:(?i:kw|kva)|M?Wh)(?![a-z]|[A-Z](?![a-z]))"
    r"|(?<=[a-z])(?:kW|VARh|VAR|VAh)(?![a-z]))"
)


@dataclass(frozen=True)
class Unit:
    """A unit of power or energy."""

    scale: float  # in W or Wh
    is_energy: bool
    ac_type: str | None

    @property
    def name(self) -> str:
        """The nearest unit that `--unit` accepts."""
        base_name = "Wh" if self.is_energy else "W"
        return f"k{base_name}" if self.scale == 1000 else base_name


WATTS = Unit(1.0, False, None)


def parse_unit(text: str) -> Unit | None:
    """Return the unit of power or energy that `text` denotes, or None."""
    text = re.sub(rf"{_PER_INTERVAL}$", "", text.strip(" ()[]"))
    if not re.fullmatch(_POWER_UNIT, text, re.IGNORECASE):
        return None
    scale = {"k": 1e3, "K": 1e3, "m": 1e-3, "M": 1e6}.get(text[0], 1.0)
    return Unit(scale, bool(re.search(r"(?i)h$|hour", text)), "apparent" if "va" in text.lower() else "active")


def is_unit(text: str) -> bool:
    """Return whether `text` is a unit of any quantity."""
    return bool(parse_unit(text) or re.fullmatch(rf"(?i)[(\[]?({_OTHER_UNIT}|s|-|utc)[)\]]?", text))


@dataclass(frozen=True)
class ColumnHeader:
    """A parsed column header."""

    text: str
    label: str  # `text` without its unit
    meter_tokens: tuple[str, ...]  # the words that identify the meter; empty for "power" or "value"
    unit: Unit | None
    is_apparent: bool
    may_be_power: bool  # or energy
    other_unit: str = ""  # a stated unit that is not one of active or apparent power or energy

    @property
    def is_energy(self) -> bool:
        return self.unit.is_energy if self.unit else is_energy_name(self.label)

    @property
    def ac_type(self) -> str | None:
        return "apparent" if self.is_apparent else (self.unit or WATTS).ac_type

    def has_name_in(self, names: Collection[str]) -> bool:
        return any(normalize_name(name) in (normalize_name(self.text), normalize_name(self.label)) for name in names)


def parse_header(text: str, siblings: Sequence[str] = ()) -> ColumnHeader:
    """Parse one header. `siblings` are the table's other headers, which distinguish phases from units."""
    normalized = text.translate(_FULL_WIDTH_BRACKETS)
    match = next(filter(None, (re.search(pattern, normalized, re.IGNORECASE) for pattern in _UNIT_PATTERNS)), None)
    # "(A)" is a phase, not amperes, next to a "(B)" or after the word "power".
    has_phases = any("(B)" in sibling for sibling in siblings) or get_keywords("power") & set(split_words(text))
    if match and match["unit"] in ("A", "C") and has_phases:
        match = None
    embedded_match = None if match else _EMBEDDED_UNIT.search(normalized)
    match = match or embedded_match
    if match:
        separator = " " if embedded_match else ""
        remainder = (text[: match.start()] + separator + text[match.end() :]).strip(" _-")
        unit = parse_unit(match["unit"])
    else:
        remainder = text
        unit = _get_vendor_unit(text)
    has_apparent_keyword = bool(get_keywords("apparent") & set(split_words(remainder)))
    label = re.sub(r"(?i)\s*\((active|apparent)\)", "", remainder)
    other_unit = match["unit"] if match and not unit else ""
    return ColumnHeader(
        text,
        label=text if embedded_match else label or text,
        meter_tokens=tuple(get_meter_tokens(label)),
        unit=unit,
        is_apparent=has_apparent_keyword or bool(unit and unit.ac_type == "apparent"),
        may_be_power=not other_unit and not _is_other_quantity(label, unit),
        other_unit=other_unit,
    )


def parse_embedded_unit(text: str) -> Unit | None:
    """Return the unit that a field states, alone or in a description such as "Active Import Interval (kW)"."""
    if unit := parse_unit(text):
        return unit
    if re.search(r"(?i)(\d|/|\bper) ?[km]?(w|va)", text) or not re.search(r"(?i)[(\[]|kw|wh|watt|kva", text):
        return None
    return parse_header(text).unit


def is_reactive(header: ColumnHeader) -> bool:
    """Return whether `header` denotes reactive power or energy."""
    return "var" in header.other_unit.lower() or bool(get_keywords("reactive") & set(split_words(header.text)))


def _get_vendor_unit(text: str) -> Unit | None:
    """Return the documented unit of a device's header that does not state one."""
    unit_names = {normalize_name(header): name for header, name in load_builtin_config("spellings")["headers"].items()}
    name = unit_names.get(normalize_name(text))
    return Unit(UNITS[name], is_energy(name), "active") if name else None


def _is_other_quantity(label: str, unit: Unit | None) -> bool:
    rules = load_builtin_config("spellings")["not_power"]
    words = split_words(label)
    if set(words) & set(rules["never"]) or (is_export(label) and unit and unit.is_energy):
        return True
    meter_tokens = {word for word in get_meter_tokens(label) if not is_leg(word)}
    if meter_tokens and len(words) > 1 and meter_tokens <= {"min", "max", "minimum", "maximum"}:
        return True
    if unit or get_keywords("power") & set(words):
        return False
    if normalize_name(label) in rules["whole"]:
        return True
    if any(re.fullmatch(pattern, label, re.IGNORECASE) for pattern in rules["patterns"]):
        return True
    name_words = [word for word in words if not is_leg(word)]
    if not name_words or words == ["state"]:
        return False
    if name_words[-1] in rules["last_word"]:
        return True
    first_word = name_words[0]
    return (
        first_word in rules["last_word"] and first_word not in ("state", "current") and not infer_appliance_type(label)
    )


def mask_power_columns(headers: Sequence[ColumnHeader], requested_names: Collection[str]) -> list[bool]:
    """Return which of `headers` are a meter's readings. Of several quantities of one meter, active power is preferred.

    A header in `requested_names` is always selected.
    """
    power_headers = [header for header in headers if header.may_be_power and not header.is_energy]
    has_generic_power = any(not header.meter_tokens and is_power_header(header) for header in power_headers)
    symbols = load_builtin_config("spellings")["not_power"]["symbols"]
    power_meters = {header.meter_tokens for header in power_headers if header.meter_tokens or is_power_header(header)}
    labels = {normalize_name(header.label) for header in headers}

    def is_phase_symbol(label: str) -> bool:
        symbol, phase = label[:-1], label[-1:]
        return symbol in symbols and phase.isdigit() and bool({f"w{phase}", f"p{phase}"} & labels)

    def is_reading(header: ColumnHeader) -> bool:
        label = normalize_name(header.label)
        if not header.may_be_power:
            return False
        if not header.unit and (is_phase_symbol(label) or (has_generic_power and label in symbols)):
            return False
        if header.is_energy:
            base_tokens = tuple(word for word in header.meter_tokens if word not in get_keywords("running"))
            return base_tokens not in power_meters and header.meter_tokens not in power_meters
        if header.meter_tokens:
            return True
        if header.is_apparent:
            return not any(not other.meter_tokens and not other.is_apparent for other in power_headers)
        # "state" or "value" is the reading only if no other column is.
        if label == "state":
            has_better = any(is_meter_name(other.label) or is_power_header(other) for other in power_headers)
            return len(power_headers) == 1 or not has_better
        return (
            is_power_header(header)
            or not has_generic_power
            or bool(is_consumption_name(header.label))
            or label == "load"
        )

    return [header.has_name_in(requested_names) or is_reading(header) for header in headers]


def is_power_header(header: ColumnHeader) -> bool:
    """Return whether `header` states a unit of power or energy, or has a word for power."""
    return bool(header.unit or get_keywords("power") & set(split_words(header.label)))


def is_identifier(text: str) -> bool:
    """Return whether the header `text` denotes an ID or a serial number."""
    return bool(_ID_NAME.search(text)) or normalize_name(text) in get_keywords("id_columns")
