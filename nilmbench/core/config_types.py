"""Pydantic types for the keys of a study file. They accept values in the forms that users type."""

import functools
import re
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from nilmbench.core.errors import build_unknown_name_error
from nilmbench.core.names import normalize_name
from nilmbench.core.timestamps import parse_duration, parse_time_range

MAX_LIST_LENGTH = 1000


def match_choice[T](description: str, choices: Collection[T], value: object) -> T:
    """Return the element of `choices` that equals `value`, ignoring letter case and separators.

    Raises:
        NilmbenchError: None matches. The message calls `value` an unknown `description`.
    """
    for choice in choices:
        if normalize_name(str(choice)) == normalize_name(str(value)):
            return choice
    raise build_unknown_name_error(description, value, choices)


def build_choice_validator(description: str, *choices: str) -> BeforeValidator:
    """Return a pydantic validator that applies `match_choice`."""
    return BeforeValidator(functools.partial(match_choice, description, choices))


def parse_list(value: Any) -> list[Any]:
    """Convert a scalar, delimited text (`KNN, RF`), a sequence or an array to a list.

    Raises:
        ValueError: It has more than MAX_LIST_LENGTH elements.
    """
    if isinstance(value, str):
        value = [item.strip() for item in re.split("[,;]", value) if item.strip()]
    if not (isinstance(value, list | tuple | range) or getattr(value, "shape", None)):
        return [value]
    if len(value) > MAX_LIST_LENGTH:
        raise ValueError(f"has {len(value):,} values, over the limit of {MAX_LIST_LENGTH:,}")
    return list(value)


def ensure_list(value: object) -> list[Any]:
    """Return [] for None, the elements of a list or tuple, and [value] otherwise."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _deduplicate_values[T](values: list[T]) -> list[T]:
    if not values:
        raise ValueError("needs at least one value")
    return list(dict.fromkeys(values))


def _parse_dates(value: object) -> list[str | None]:
    bounds = parse_list(value)
    if len(bounds) != 2:
        raise ValueError("needs two dates, as in [2013-05-20, 2013-09-01]")
    parse_time_range(*bounds)
    return [None if bound is None else str(bound) for bound in bounds]


def _normalize_period(value: str | float) -> str:
    return f"{parse_duration(value) / 1e9:.10g}s"


def _parse_scientific_notation(value: object) -> object:
    """YAML 1.1 parses 1e-3 as a string."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+", value):
        return float(value)
    return value


AsList = BeforeValidator(parse_list)
Unique = AfterValidator(_deduplicate_values)
Count = Annotated[int, Field(gt=0)]
Names = Annotated[list[Annotated[str, BeforeValidator(str)]], AsList, Unique]
Dates = Annotated[list[str | None], BeforeValidator(_parse_dates)]
Period = Annotated[str, BeforeValidator(_normalize_period)]
ParameterValue = Annotated[Any, BeforeValidator(_parse_scientific_notation)]


class ConfigSection(BaseModel):
    """An immutable group of keys. Keys match in any letter case, and an unknown key is an error."""

    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True, frozen=True, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        allowed_keys = [field.alias or name for name, field in cls.model_fields.items()]
        return {match_choice("key", allowed_keys, key): value for key, value in values.items()}
