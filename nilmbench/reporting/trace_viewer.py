"""Encodes the data of a report's interactive viewer of true and predicted power. page.js decodes and draws it."""

import base64
import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from nilmbench.core.timestamps import HOUR, SECOND

MAX_VALUE_COUNT = 6_000_000  # per page, to which they add about 2 MB
MISSING_WATTS = 65535  # watts are encoded as uint16
DAY = 24 * HOUR
BIN_WIDTHS = [seconds * SECOND for seconds in (60, 120, 300, 600, 900, 1800, 3600)]


@dataclasses.dataclass(frozen=True)
class HouseTraces:
    """The true and predicted power in one test house.

    Attributes:
        period: Nanoseconds per row.
        read: Returns a DataFrame of watts for each appliance, indexed by nanoseconds. Its first column is the ground
            truth, and the others are named after `models`.
    """

    title: str
    period: int
    models: list[str]
    read: Callable[[], Mapping[str, pd.DataFrame]]


def encode_traces(houses: Sequence[HouseTraces]) -> list[dict[str, object]]:
    """Return a JSON object for each house. One that exceeds its part of MAX_VALUE_COUNT is averaged over wider bins."""
    return [_encode_house(house, MAX_VALUE_COUNT // len(houses)) for house in houses]


def _choose_bin_width(period: int, total_duration: int, max_value_count: int) -> int:
    """Return the narrowest bin width, in nanoseconds, at which `total_duration` fits, or else the widest."""
    bin_widths = [period, *(width for width in BIN_WIDTHS if width > period)]
    return next((width for width in bin_widths if total_duration // width <= max_value_count), bin_widths[-1])


def _encode_house(house: HouseTraces, max_value_count: int) -> dict[str, object]:
    frames = house.read()
    times = next(iter(frames.values())).index.to_numpy()
    days, day_indices = np.unique(times // DAY, return_inverse=True)
    series_count = sum(len(frame.columns) for frame in frames.values())
    bin_width = _choose_bin_width(house.period, len(days) * series_count * DAY, max_value_count)
    bins_per_day = math.ceil(DAY / bin_width)
    bin_indices = day_indices * bins_per_day + times % DAY // bin_width

    def encode_series(watts: pd.Series) -> str:
        is_valid = watts.notna().to_numpy()
        sums = np.bincount(bin_indices[is_valid], watts[is_valid], len(days) * bins_per_day)
        counts = np.bincount(bin_indices[is_valid], minlength=len(days) * bins_per_day)
        means = np.where(counts > 0, (sums / counts.clip(1)).round().clip(0, MISSING_WATTS - 1), MISSING_WATTS)
        return base64.b64encode(zlib.compress(means.astype("<u2").tobytes(), 1)).decode()

    appliances = []
    for name, frame in frames.items():
        predictions = [encode_series(frame[model]) if model in frame else None for model in house.models]
        appliances.append({"name": name, "truth": encode_series(frame.iloc[:, 0]), "predictions": predictions})
    daily_totals = np.bincount(day_indices, sum(frame.iloc[:, 0].fillna(0) for frame in frames.values()))
    return {
        "title": house.title,
        "days": days.astype("datetime64[D]").astype(str).tolist(),
        "peakDayIndex": int(daily_totals.argmax()),
        "binsPerDay": bins_per_day,
        "binSeconds": bin_width / SECOND,
        "isAveraged": bin_width != house.period,
        "models": house.models,
        "appliances": appliances,
    }
