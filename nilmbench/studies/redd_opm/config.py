"""The keys of conf/studies/redd-opm.yaml."""

import functools
import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from nilmbench.core.config_types import AsList, Dates, Names, Period, Unique, build_choice_validator, match_choice
from nilmbench.models.config import build_models_validator
from nilmbench.models.registry import list_builtin_models
from nilmbench.tasks.config import BaseStudyConfig

list_model_names = functools.partial(list_builtin_models, "states")
BASELINE_MODEL = "majority"
TIME_ORDERED_PROTOCOLS = ("chronological", "blocked", "transfer")
PAPER, PAPER_NO_TIME = "paper", "paper-no-time"  # one split, with and without the timestamp as a feature


def _parse_threshold(value: object) -> int | str:
    if match := re.fullmatch(r"(?i)\s*(\d+\.?\d*)\s*opm\s*", str(value)):
        return f"{match[1]} opm"
    if not re.fullmatch(r"\s*\d+(\.0*)?\s*", str(value)):
        raise ValueError("a threshold is a row count, such as 50, or a rate per million rows, such as `123 opm`")
    return int(float(str(value)))


def _validate_window(window: list[float | None]) -> list[float | None]:
    lower, upper = window
    if lower is None or not lower <= (math.inf if upper is None else upper):
        raise ValueError("a window is [lower, upper] in watts, with lower <= upper")
    return [lower, None if upper == math.inf else upper]


def _parse_windows(value: object) -> object:
    return value if isinstance(value, dict) else match_choice("kind of windows", ("published", "auto"), value)


WindowBounds = Annotated[list[float | None], Field(min_length=2, max_length=2), AfterValidator(_validate_window)]


class OpmConfig(BaseStudyConfig):
    """The settings of the study `redd-opm`."""

    models: Annotated[list[Any], build_models_validator(list_model_names), Field(min_length=1)]
    protocols: Annotated[
        list[
            Annotated[
                str, build_choice_validator("protocol", PAPER, PAPER_NO_TIME, "shuffled", *TIME_ORDERED_PROTOCOLS)
            ]
        ],
        AsList,
        Unique,
    ]
    window: Annotated[list[bool], AsList, Unique]
    thresholds: Annotated[list[Annotated[int | str, BeforeValidator(_parse_threshold)]], AsList, Unique]
    features: Annotated[str, build_choice_validator("features", "auto", "mains", "mains+time")]
    forest: Annotated[str, build_choice_validator("forest", "nilmbench", "sklearn")]
    windows: Annotated[dict[str, WindowBounds] | Literal["published", "auto"], BeforeValidator(_parse_windows)]
    default_window: WindowBounds
    channels: Names | None
    dates: Dates | None
    period: Period | None
    shuffled_variants: Annotated[str, build_choice_validator("shuffled_variants", "table", "all")]

    @property
    def all_protocols(self) -> list[str]:
        """The protocols to run. An explicit `features` also applies to `paper`, so `paper-no-time` is then omitted."""
        protocols = super().all_protocols
        if self.features != "auto" and PAPER in protocols:
            return [protocol for protocol in protocols if protocol != PAPER_NO_TIME]
        return protocols


def should_use_timestamp(features: str, protocol: str) -> bool:
    """Return whether single-row models get the timestamp under `protocol`, given the config key `features`."""
    if features == "auto":
        return protocol == PAPER
    return features == "mains+time" and protocol != PAPER_NO_TIME


def format_window_setting(window: bool) -> str:
    """Return the label of a value of the config key `window`."""
    return "windows" if window else "no windows"


CONFIG_CLASS = OpmConfig
