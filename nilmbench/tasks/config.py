"""The schema of the keys that all studies share, and of a suite's `tasks`. The defaults are in conf/."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from nilmbench.core.config_types import (
    AsList,
    ConfigSection,
    Count,
    Dates,
    Names,
    Period,
    Unique,
    build_choice_validator,
)
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import normalize_name
from nilmbench.core.timestamps import SECOND, parse_duration
from nilmbench.evaluation.splits import BlockedConfig

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Periods = Annotated[list[Period], AsList, Unique]


def _parse_auto(value: object) -> object:
    return None if normalize_name(str(value)) == "auto" else value


Threshold = Annotated[Positive | None, BeforeValidator(_parse_auto)]  # watts. None: `auto`


class ResourcesConfig(ConfigSection):
    """The resources that each trial reserves."""

    cpus: Count
    memory_gb: Annotated[float, Field(gt=0)] | None
    gpus: Annotated[float, Field(ge=0)] | None


class MetricEntry(ConfigSection):
    """A user-defined metric."""

    use: Any  # `package.function`, `file.py:name`, or the function itself
    name: str | None = None
    unit: str = ""
    better: Annotated[str, build_choice_validator("direction", "lower", "higher")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: object) -> object:
        return value if isinstance(value, dict | MetricEntry) else {"use": value}


class BaseStudyConfig(ConfigSection):
    """The keys that all studies share. Each study narrows the types of `protocols` and `models`."""

    dataset: str | None
    house: int | None
    mains: Names | None
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], AsList, Unique]
    metrics: Annotated[list[MetricEntry], AsList]
    folds: Annotated[int, Field(ge=2, le=100)]
    gap: Period
    test_dataset: str | None
    test_house: int | None
    transfer_dates: Dates | None
    train_houses: Annotated[list[int], AsList]
    resources: ResourcesConfig
    timeout: Period | None
    data_hashes: dict[str, str]
    protocols: Any
    models: Any

    @property
    def has_transfer_house(self) -> bool:
        return self.test_dataset is not None or self.test_house is not None

    @property
    def all_protocols(self) -> list[str]:
        """The protocols to run. Setting `test_house` or `test_dataset` adds `transfer`."""
        protocols = list(self.protocols or ())
        if self.has_transfer_house:
            protocols.append("transfer")
        return list(dict.fromkeys(protocols)) or ["chronological"]

    @property
    def blocks(self) -> BlockedConfig:
        return BlockedConfig(self.folds, parse_duration(self.gap))

    @property
    def timeout_seconds(self) -> float | None:
        return parse_duration(self.timeout) / SECOND if self.timeout else None

    @model_validator(mode="after")
    def _validate_protocols(self) -> Self:
        protocols = self.all_protocols
        if not self.has_transfer_house and ("transfer" in protocols or self.train_houses or self.transfer_dates):
            raise NilmbenchError("The protocol `transfer` requires a test house. Set test_house or test_dataset.")
        if self.train_houses and protocols != ["transfer"]:
            raise NilmbenchError(
                "`train_houses` applies only to the protocol `transfer`. Add --set 'protocols=[transfer]'."
            )
        if "blocked" in protocols and any(getattr(model, "search", None) for model in self.models):
            raise NilmbenchError(
                "A `search` cannot run under the protocol `blocked`, where its validation rows would also be test "
                "rows. Use a `grid` with `blocked`."
            )
        return self


class SegmentEntry(ConfigSection):
    """The houses, dates and channels of one entry of `train`, `validate`, `test` or `leave_one_out`."""

    dataset: str
    houses: Annotated[list[int], AsList, Unique] | None = None  # None: all
    dates: Dates | None = None
    first: Period | None = None  # the maximum duration of readings, excluding gaps
    lasts: Period | None = None  # the minimum duration of a complete copy of the house
    # The fraction of its dates, or of `first`, in which a comparable copy has both the mains and each appliance.
    min_coverage: Annotated[float, Field(ge=0, le=1)] = 0.5
    channels: dict[str, str | None] = Field(default_factory=dict)  # by appliance. None: not in this house
    mains: Names | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename_house_key(cls, values: object) -> object:
        """Accept `house` as an alias of `houses`."""
        if isinstance(values, dict) and "houses" not in map(normalize_name, map(str, values)):
            return {"houses" if normalize_name(str(key)) == "house" else key: value for key, value in values.items()}
        return values


Segments = Annotated[list[SegmentEntry], AsList]


class SmoothingConfig(ConfigSection):
    """The smoothing of an appliance's true and predicted on/off states before they are scored."""

    bridge: Period | None = None  # the longest pause that is set to on
    drop: Period | None = None  # the longest activation that is then set to off


class PublishedEntry(ConfigSection):
    """Published scores on a task, in one metric at one period."""

    source: str
    # "smoke": from shortened runs that only test the code. "historical": from an earlier form of the task.
    scope: Annotated[str, build_choice_validator("scope", "full", "smoke", "historical")] = "full"
    period: Period
    metric: Annotated[str, build_choice_validator("metric", "mae", "f1")]
    appliances: Names
    models: dict[str, Annotated[list[Annotated[float, Field(ge=0, allow_inf_nan=False)]], AsList]]

    @model_validator(mode="after")
    def _validate_row_lengths(self) -> Self:
        for model, values in self.models.items():
            if len(values) != len(self.appliances):
                appliances = ", ".join(self.appliances)
                raise ValueError(f"{model} has {len(values)} values, and needs one for each of {appliances}")
        return self


class TaskEntry(ConfigSection):
    """One entry of a suite's `tasks`. `appliances`, `period` and `on_watts` default to the study's."""

    name: str | None = None
    appliances: Names | None = None
    period: Periods | None = None
    on_watts: dict[str, Threshold] = Field(default_factory=dict)
    runs: dict[str, SmoothingConfig] = Field(default_factory=dict)  # by appliance
    train: Segments = Field(default_factory=list)
    validation: Segments = Field(default_factory=list, alias="validate")  # pydantic has a method of that name
    test: Segments = Field(default_factory=list)
    leave_one_out: Segments = Field(default_factory=list)
    differs: dict[str, str] = Field(default_factory=dict)  # by appliance: why it is never comparable with the source
    published: list[PublishedEntry] = Field(default_factory=list)

    @property
    def roles(self) -> tuple[list[SegmentEntry], ...]:
        """The segments of `train`, `validate`, `test` and `leave_one_out`."""
        return self.train, self.validation, self.test, self.leave_one_out

    @model_validator(mode="after")
    def _validate_split(self) -> Self:
        if self.leave_one_out and self.test:
            raise ValueError("a task has `test` or `leave_one_out`, not both")
        if not (self.leave_one_out or (self.train and self.test)):
            raise ValueError("a task needs `train` and `test`, or `leave_one_out`")
        return self
