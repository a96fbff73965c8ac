"""The reader's options, declared once for every command that reads a source."""

import inspect
from collections.abc import Callable
from typing import Annotated

from nilmbench.cli.options import HouseOption, OptionalText, OptionalTexts, build_option

_DECLARATIONS = {  # name: type, metavar, help
    "layout": (
        OptionalText,
        "FILE|NAME",
        "A YAML file of the options below, or a built-in layout: plegma, ideal or ampds2.",
    ),
    "format": (
        OptionalText,
        "FORMAT",
        "redd, ukdale, channels, refit, nilmtk, nem12, csv or parquet. Default: detected.",
    ),
    "files": (OptionalText, "REGEX", "Read only the files whose path matches."),
    "header": (OptionalText, "NAME,NAME,...", "Column names, for files without a header row."),
    "time": (OptionalText, "COLUMN", "The timestamp column."),
    "time_format": (
        OptionalText,
        "FORMAT",
        "A strptime format such as '%d%m%y %H%M', for timestamps that are not recognised.",
    ),
    "time_at": (OptionalText, "start|end", "Whether a timestamp is the start or the end of its row's interval."),
    "interval": (
        OptionalText,
        "DURATION",
        "The duration of each row, such as 10min; or 'spacing': until the next row.",
    ),
    "times_in": (OptionalText, "header", "The column headers are times: each row is one day or one meter."),
    "timezone": (OptionalText, "TZ", "The zone of timestamps without an offset, such as Europe/London. Default: UTC."),
    "date_order": (OptionalText, "dmy|mdy|ymd", "The order of day, month and year, if the dates are ambiguous."),
    "houses_in": (OptionalText, "COLUMN", "The column that identifies each row's house; or file, folder or none."),
    "meters_in": (OptionalText, "COLUMN", "The column that identifies each row's meter; or file, folder or none."),
    "values": (OptionalText, "COLUMN", "The only column to read values from."),
    "decimal": (OptionalText, "MARK", "The decimal mark, '.' or ',', if the numbers are ambiguous."),
    "missing": (OptionalTexts, "VALUE", "A number or word that marks a missing reading."),
    "scale": (OptionalTexts, "[METER=]FACTOR", "Multiply the values by FACTOR before the unit is applied."),
    "unit": (
        OptionalTexts,
        "[METER=]UNIT",
        "W, kW; Wh, kWh (energy per row); Wh-counter, kWh-counter (cumulative energy).",
    ),
    "gaps": (
        OptionalTexts,
        "[METER=]KIND",
        "A submeter's power in a gap: missing (default), hold (last value) or zero.",
    ),
    "mains": (OptionalTexts, "METER", "The meter that measures the whole house. Repeat it for each leg or phase."),
    "no_mains": (bool, None, "Store submeters without a mains."),
    "rename": (OptionalTexts, "METER=APPLIANCE", "Set a meter's appliance name."),
    "ignore": (OptionalTexts, "COLUMN", "Exclude a column or a meter."),
}
READER_OPTIONS: dict[str, object] = {"house": HouseOption} | {
    name: Annotated[value_type, build_option(f"--{name.replace('_', '-')}", metavar, help_text)]
    for name, (value_type, metavar, help_text) in _DECLARATIONS.items()
}


Command = Callable[..., None]


def add_reader_options(*excluded_names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds READER_OPTIONS to a command, which receives them in its `**reader_options`."""
    annotations = {name: annotation for name, annotation in READER_OPTIONS.items() if name not in excluded_names}

    def update_signature(command: Command) -> Command:
        declared = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
        for name, annotation in annotations.items():
            default = False if name == "no_mains" else None
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ |= annotations
        return command

    return update_signature
