"""Simulated copies of the public houses, and helpers that run a suite and read its report."""

import numpy as np
import pandas as pd

import nilmbench
from nilmbench.core.timestamps import SECOND, parse_timestamp
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import SIMULATED_MARKER_FILE
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.sweeps import report_builder

HOUR_SECONDS = 3600
SMOKE_REASON = "the published figures are smoke runs, which support no benchmark claim"
SCORED_LABEL_SUBSTRINGS = ("fri", "freezer", "wash", "dish", "microwave", "kettle")


def run_suite(suite, workspace, **settings):
    defaults = {"models": "mean", "seeds": 0, "serial": True, "progress": False}
    return nilmbench.sweep(suite, workspace=workspace, **defaults | settings)


def read_report(sweep):
    """Return the report of a finished sweep, and its tables as DataFrames by name."""
    report = report_builder.build_sweep_report(SweepDirectory.read(sweep.folder))
    return report, {table.name: table.frame for table in report.all_tables}


def sum_channel_watts(*channel_numbers):
    """Return the total on-power of these channels in a house from `write_public_house`."""
    return sum(2 ** (number % 12) + number for number in channel_numbers)


def make_burst_timestamps(start, end, interval_seconds, period_seconds=60, rows=20):
    """Return Unix timestamps: `rows` consecutive readings every `interval_seconds`."""
    burst_starts = np.arange(parse_timestamp(start) // SECOND, parse_timestamp(end) // SECOND, interval_seconds)
    return (burst_starts[:, None] + period_seconds * np.arange(rows)).ravel()


def write_public_house(directory, family, house, timestamps, simulated=True, omitted_channels=()):
    """Write a public house in its publisher's layout. Each submeter alternates between ten readings off and on."""
    labels = load_builtin_config("datasets")[family]["houses"][house]
    is_on = np.arange(len(timestamps)) // 10 % 2
    mains = np.random.default_rng([house, len(family)]).integers(5000, 6000, len(timestamps))
    if family != "refit":
        directory = directory / f"house_{house}"
    directory.mkdir(parents=True, exist_ok=True)
    if simulated:
        (directory / SIMULATED_MARKER_FILE).touch()
    if family == "refit":
        columns = {"Time": timestamps.astype("datetime64[s]"), "Unix": timestamps, "Aggregate": mains}
        columns |= {f"Appliance{number}": is_on * sum_channel_watts(number + 1) for number in range(1, 10)}
        pd.DataFrame(columns | {"Issues": 0}).to_csv(directory / f"CLEAN_House{house}.csv", index=False)
        return
    (directory / "labels.dat").write_text("".join(f"{number} {label}\n" for number, label in enumerate(labels, 1)))
    for number, label in enumerate(labels, 1):
        is_mains = label in ("mains", "aggregate")
        is_scored = any(substring in label for substring in SCORED_LABEL_SUBSTRINGS)
        if number not in omitted_channels and (is_mains or is_scored):
            watts = mains if is_mains else is_on * sum_channel_watts(number)
            np.savetxt(directory / f"channel_{number}.dat", np.c_[timestamps, watts], "%d")
    if family == "ukdale" and house in (1, 2, 5):
        voltage = np.full(len(timestamps), 240)
        np.savetxt(directory / "mains.dat", np.c_[timestamps, mains - 50, mains, voltage], "%d")
