"""Exact predictions at any period, time zone, time convention and unit score perfectly or are rejected."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import nilmbench
from nilmbench import NilmbenchError

CASE_COUNT = 50
PERIOD_SECONDS = (10, 30, 60, 90, 300, 900, 1800, 3600, 7200)
ZONES = ("UTC", "Europe/London", "America/New_York", "Asia/Kolkata", "Asia/Kathmandu", "Australia/Adelaide")
# The last two have a change of daylight saving time in London.
START_DATES = ("2024-01-15", "2024-07-15", "2024-03-30", "2024-10-26")
STEP_SECONDS = 10
DAY_COUNT = 2


@dataclasses.dataclass(frozen=True)
class Notation:
    """How a file is written. Each `*_stated_in` is "file", "option" or "nowhere"."""

    period_seconds: int
    zone: str
    zone_stated_in: str
    time_at: str
    time_at_stated_in: str
    unit: str
    unit_stated_in: str

    @property
    def is_fully_stated(self):
        return (
            (self.zone == "UTC" or self.zone_stated_in != "nowhere")
            and (self.time_at == "start" or self.time_at_stated_in != "nowhere")
            and (self.unit == "W" or self.unit_stated_in != "nowhere")
        )


def draw_notation(rng):
    def draw_location():
        return str(rng.choice(["file", "option", "nowhere"], p=[0.4, 0.4, 0.2]))

    return Notation(
        period_seconds=int(rng.choice(PERIOD_SECONDS)),
        zone=str(rng.choice(ZONES)),
        zone_stated_in=draw_location(),
        time_at=str(rng.choice(["start", "end"])),
        time_at_stated_in=draw_location(),
        unit=str(rng.choice(["W", "kW", "Wh", "kWh"])),
        unit_stated_in=draw_location(),
    )


def simulate_power(rng, start):
    """Return a house's watts at every STEP_SECONDS."""
    index = pd.date_range(start, periods=DAY_COUNT * 86400 // STEP_SECONDS, freq=f"{STEP_SECONDS}s")
    cycle_numbers = np.cumsum(rng.random(len(index)) < 0.008)
    fridge = (cycle_numbers % 2) * rng.uniform(80, 100, len(index))
    kettle = 2400.0 * (np.convolve(rng.random(len(index)) < 0.001, np.ones(15), "same") > 0)
    mains = fridge + kettle + rng.uniform(60, 70, len(index))
    return pd.DataFrame({"mains": mains, "fridge": fridge, "kettle": kettle}, index.tz_convert("UTC"))


def average_rows(watts, period_seconds):
    return watts.resample(f"{period_seconds}s", origin="start").mean()


def write_predictions(watts, notation, path, rng):
    """Write the exact means of `watts`, and return the reader's options that the notation states."""
    rows_per_hour = 3600 / notation.period_seconds
    watts_per_unit = {"W": 1, "kW": 1000, "Wh": rows_per_hour, "kWh": 1000 * rows_per_hour}[notation.unit]
    frame = average_rows(watts[["fridge", "kettle"]], notation.period_seconds) / watts_per_unit
    options, time_header = {}, "time"
    if notation.unit_stated_in == "file":
        frame = frame.add_suffix(f" ({notation.unit})")
    elif notation.unit_stated_in == "option":
        options["unit"] = notation.unit

    if notation.time_at == "end":
        frame.index += pd.Timedelta(seconds=notation.period_seconds)
    if notation.time_at_stated_in == "file":
        time_header = f"{notation.time_at}_time"
    elif notation.time_at_stated_in == "option":
        options["time_at"] = notation.time_at

    frame = frame.tz_convert(notation.zone)
    has_offsets = notation.zone_stated_in == "file" and rng.random() < 0.5
    if not has_offsets:
        frame = frame.tz_localize(None)
        if notation.zone_stated_in == "file":
            time_header += f" ({notation.zone})"
        elif notation.zone_stated_in == "option":
            options["timezone"] = notation.zone

    frame = frame.rename_axis(time_header)
    if path.suffix == ".csv":
        frame.to_csv(path)
    else:
        frame.reset_index().to_parquet(path)
    return options


def test_exact_predictions_score_perfectly_or_are_rejected(empty_workspace, tmp_path):
    stated_scored_flags, scored_flags = [], []
    for seed in range(CASE_COUNT):
        rng = np.random.default_rng(seed)
        notation = draw_notation(rng)
        watts = simulate_power(rng, pd.Timestamp(str(rng.choice(START_DATES)), tz=notation.zone))
        truth = average_rows(watts, int(rng.choice([10, 60, 60, 300, 900])))
        if rng.random() < 0.4:
            truth = nilmbench.convert(truth, name=f"house{seed}").name
        # Text is slow to write at short periods, and adds nothing there.
        path = tmp_path / f"{seed}.{'csv' if notation.period_seconds >= 60 else 'parquet'}"
        options = write_predictions(watts, notation, path, rng)
        try:
            scores = nilmbench.score(truth, path, **options)
        except NilmbenchError:
            is_scored = False
        else:
            is_scored = True
            assert scores["mae"].tolist() == pytest.approx([0, 0], abs=1e-3), (seed, notation)
            assert (scores["rows"] * scores["period"] == DAY_COUNT * 86400).all(), (seed, notation)
        scored_flags.append(is_scored)
        if notation.is_fully_stated:
            stated_scored_flags.append(is_scored)
    assert np.mean(stated_scored_flags) > 0.95
    assert 0.5 < np.mean(scored_flags) < 1
