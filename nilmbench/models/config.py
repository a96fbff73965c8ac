"""The schema of an entry in a study's `models` list."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from nilmbench.core.config_types import (
    AsList,
    ConfigSection,
    ParameterValue,
    build_choice_validator,
    match_choice,
    parse_list,
)
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import normalize_name
from nilmbench.models.training_config import TrainingConfig

MAX_GRID_POINTS = 1000
# The allowed values of the model protocol's keys, which a model declares in its entry or as attributes.
PROTOCOL_VALUES = {"takes": ("rows", "windows", "series"), "gives": ("point", "window"), "appliances": ("each", "all")}
Distribution = Annotated[
    str, build_choice_validator("distribution", "choice", "uniform", "loguniform", "randint", "lograndint")
]


class SearchConfig(ConfigSection):
    """A random hyperparameter search: one distribution for each parameter, and the number of samples."""

    space: dict[str, dict[Distribution, list[Any]]]
    samples: Annotated[int, Field(gt=0, le=10 * MAX_GRID_POINTS)] = 20

    @model_validator(mode="after")
    def _validate_distributions(self) -> Self:
        for name, distributions in self.space.items():
            if len(distributions) != 1 or not all(distributions.values()):
                raise ValueError(f"'{name}' needs one distribution, such as {{uniform: [0, 1]}}")
            [(distribution, values)] = distributions.items()
            if distribution == "choice":
                if not is_primitive(values):
                    raise ValueError(f"`choice` accepts only numbers, strings and lists; give '{name}' a `grid`")
                continue
            number_type = int if "int" in distribution else float
            values[:] = [number_type(value) for value in values]
            low, high = values
            if low >= high or (distribution.startswith("log") and low <= 0):
                raise ValueError(f"'{name}' has no {distribution} values from {low} to {high}")
        return self


class ModelEntry(ConfigSection):
    """One item of `models`. The field names are the YAML keys."""

    use: Any = None  # a built-in name, `package.Class`, `file.py:name`, or the object itself
    name: str | None = None
    params: dict[str, ParameterValue] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[ParameterValue], AsList, Field(min_length=1)]] = Field(default_factory=dict)
    search: SearchConfig | None = None
    training: TrainingConfig | None = None
    takes: Annotated[str, build_choice_validator("input", *PROTOCOL_VALUES["takes"])] | None = None
    gives: Annotated[str, build_choice_validator("output", *PROTOCOL_VALUES["gives"])] | None = None
    appliances: (
        Annotated[str, build_choice_validator("value of `appliances`", *PROTOCOL_VALUES["appliances"])] | None
    ) = None
    python: str | None = None  # the interpreter that runs a NILMTK Disaggregator
    predictions: str | None = None  # a predictions file, instead of `use`
    reader: dict[str, object] = Field(default_factory=dict)  # the reader's options for `predictions`
    from_model: str | None = None  # the model to select, if `predictions` is a sweep's predictions file
    allow_missing: bool = False  # score the rows that `predictions` lacks as 0 W, instead of rejecting the file
    # "mains" declares that the model learns from the test house's mains. None: the model's default.
    test_data_access: (
        Annotated[Literal["none", "mains"], build_choice_validator("test_data_access", "none", "mains")] | None
    ) = None

    def reject_keys(self, model_description: str, *keys: str) -> None:
        """Raise NilmbenchError if any of `keys` is set, because it would have no effect on this model."""
        for key in keys:
            if getattr(self, key):
                raise NilmbenchError(f"`{key}` has no effect on {model_description}.")

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if (self.use is None) == (self.predictions is None):
            raise ValueError("a model needs either `use` or `predictions`")
        if self.predictions:
            self.reject_keys(
                "predictions from a file", "params", "grid", "search", "training", "python", *PROTOCOL_VALUES
            )
        else:
            self.reject_keys("a model without `predictions`", "reader", "from_model", "allow_missing")
        if is_builtin(self.use):
            self.reject_keys(f"the built-in model {self.use}", "python", *PROTOCOL_VALUES)
        return self

    @model_validator(mode="after")
    def _validate_grid_size(self) -> Self:
        point_count = math.prod(map(len, self.grid.values()))
        if point_count > MAX_GRID_POINTS:
            raise ValueError(
                f"`grid` has {point_count:,} points, more than the limit of {MAX_GRID_POINTS}; use `search` instead"
            )
        return self


def is_primitive(value: object) -> bool:
    """Return whether `value` consists only of YAML's scalars, sequences and mappings."""
    if type(value) is dict:
        return all(map(is_primitive, [*value, *value.values()]))
    if type(value) is list or type(value) is tuple:
        return all(map(is_primitive, value))
    return value is None or isinstance(value, bool | int | float | str)


def is_builtin(use: object) -> bool:
    """Return whether a `use` value is a bare name, rather than an import path, a file reference or an object."""
    return isinstance(use, str) and not re.search("[.:]", use)


def build_models_validator(list_builtin_names: Callable[[], Sequence[str]]) -> BeforeValidator:
    """Return the pydantic validator that parses `models` into built-in names and `ModelEntry` objects."""
    return BeforeValidator(functools.partial(_parse_entries, list_builtin_names))


def _parse_entries(list_builtin_names: Callable[[], Sequence[str]], value: object) -> list[str | ModelEntry]:
    if isinstance(value, dict) and {"use", "predictions"}.isdisjoint(map(normalize_name, value)):
        value = [{"name": name, "use": use} for name, use in value.items()]
    entries: list[str | ModelEntry] = []
    for item in parse_list(value):
        if is_builtin(item):
            name = match_choice("model", list_builtin_names(), item)
            if name not in entries:
                entries.append(name)
            continue
        entry = ModelEntry.model_validate(item if isinstance(item, dict | ModelEntry) else {"use": item})
        if is_builtin(entry.use):
            entry = entry.model_copy(update={"use": match_choice("model", list_builtin_names(), entry.use)})
        entries.append(entry)
    return entries
