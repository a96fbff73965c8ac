"""Simulate a house from a seed, in the file layout of REDD, UK-DALE or REFIT and at any size.

Its directory has a marker file, so that everything computed from it is labelled as simulated. Times are Unix seconds.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from nilmbench.core.atomic_io import create_temp_directory
from nilmbench.core.errors import build_unknown_name_error
from nilmbench.core.output_directory import OutputDirectory
from nilmbench.core.timestamps import SECOND, parse_timestamp
from nilmbench.core.workspace import PathLike
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import SIMULATED_MARKER_FILE, get_appliance_type

SECONDS_PER_DAY = 86400
CHUNK_ROWS = 1 << 19
DEFAULT_START_DATES = {"redd": "2011-04-18", "ukdale": "2013-01-01", "refit": "2014-01-01"}


class _ApplianceProfile(NamedTuple):
    activations_per_day: float
    idle_watts: int
    phases: list[tuple[int, float]]  # the (watts, minutes) of each phase of one activation


_APPLIANCE_PROFILES = {
    "dishwasher": _ApplianceProfile(1.0, 1, [(110, 10), (1150, 15), (110, 25), (1150, 12), (40, 15)]),
    "fridge": _ApplianceProfile(24, 0, [(260, 0.3), (185, 17)]),
    "htpc": _ApplianceProfile(1.5, 1, [(70, 90)]),
    "kettle": _ApplianceProfile(5, 1, [(2350, 2.5)]),
    "lighting": _ApplianceProfile(3, 0, [(80, 70)]),
    "microwave": _ApplianceProfile(3, 3, [(1400, 2.5)]),
    "oven": _ApplianceProfile(0.8, 0, [(1650, 10), (0, 3), (1650, 5), (0, 3), (1650, 5)]),
    "washer_dryer": _ApplianceProfile(0.7, 0, [(450, 15), (2500, 25), (450, 10)]),
    "washing_machine": _ApplianceProfile(0.9, 0, [(150, 8), (1900, 18), (200, 40), (520, 8)]),
}


@dataclass(frozen=True)
class _StepLoad:
    """Power as a step function: it changes by `steps` watts at the sorted times `edges`."""

    edges: np.ndarray
    steps: np.ndarray

    @classmethod
    def from_sum(cls, loads: list[_StepLoad], base_watts: float) -> _StepLoad:
        edges = np.concatenate([[0], *(load.edges for load in loads)])
        steps = np.concatenate([[base_watts], *(load.steps for load in loads)])
        order = np.argsort(edges, kind="stable")
        return cls(edges[order], steps[order])

    def sample_watts(self, times: np.ndarray) -> np.ndarray:
        run_lengths = np.diff(np.searchsorted(times, self.edges), append=len(times))
        return np.repeat(np.cumsum(self.steps), run_lengths)


@dataclass(frozen=True)
class _SimulatedFile:
    name: str
    loads: list[_StepLoad]  # one for each power column
    start: int
    end: int
    period_seconds: int
    decimals: int = 0
    timestamp_seed: int = 0  # files that share it are synchronised


def simulate(
    folder: PathLike,
    layout: str = "redd",
    days: float = 2,
    *,
    house: int = 1,
    channels: int | None = None,
    start: str | None = None,
    mains_from: str | None = None,
    seed: int = 0,
) -> Path:
    """Write the raw files of a simulated house.

    Args:
        folder: The output directory.
        layout: "redd", "ukdale" or "refit". UK-DALE's channels after the 12th may cover only part of the time.
        days: The duration.
        house: The published house whose channel labels are used.
        channels: How many of its first channels to simulate. None: all.
        start: The first date. None: a date within the published dataset.
        mains_from: For UK-DALE, the first date of the 1 s `mains.dat`. None: that file is omitted.
        seed: The random seed.

    Returns:
        The directory of the house's files: `folder`/house_N, or `folder` itself for REFIT.

    Raises:
        NilmbenchError: `layout` is unknown, or a file that `simulate` did not write would be overwritten.
    """
    if layout not in DEFAULT_START_DATES:
        raise build_unknown_name_error("layout", layout, DEFAULT_START_DATES)
    labels = load_builtin_config("datasets")[layout]["houses"][house][:channels]
    start_time = parse_timestamp(start or DEFAULT_START_DATES[layout]) // SECOND
    end_time = start_time + int(days * SECONDS_PER_DAY)
    rng = np.random.default_rng([seed, house])
    loads = {
        number: _simulate_appliance(label, start_time, end_time, rng)
        for number, label in enumerate(labels, 1)
        if get_appliance_type(label) != "mains"
    }
    gap_edges = _sample_gap_edges(start_time, end_time, days, rng)

    text_files = {SIMULATED_MARKER_FILE: "These readings are simulated.\n"}
    if layout == "refit":
        house_directory = Path(folder)
        columns = [_build_aggregate(loads), *loads.values()]
        files = [_SimulatedFile(f"CLEAN_House{house}.csv", columns, start_time, end_time, period_seconds=8)]
    else:
        house_directory = Path(folder) / f"house_{house}"
        text_files["labels.dat"] = "".join(f"{number} {label}\n" for number, label in enumerate(labels, 1))
        if layout == "redd":
            files = _plan_redd_files(loads, start_time, end_time)
        else:
            files = _plan_ukdale_files(loads, start_time, end_time, mains_from, rng)

    # Real readings have the same file names, and must never be overwritten.
    output_directory = OutputDirectory(house_directory, "simulate")
    output_directory.check_writable([*text_files, *(file.name for file in files)])
    with create_temp_directory(house_directory) as temp_directory, ThreadPoolExecutor(4) as pool:
        for name, text in text_files.items():
            (temp_directory / name).write_text(text)
        list(pool.map(functools.partial(_write_readings, temp_directory, gap_edges, seed), files))
        output_directory.move_files_in({path.name: path for path in temp_directory.iterdir()})
    return house_directory


def _simulate_appliance(label: str, start: int, end: int, rng: np.random.Generator) -> _StepLoad:
    random_profile = _ApplianceProfile(
        rng.uniform(0.5, 3), int(rng.integers(3)), [(int(rng.integers(25, 140)), rng.uniform(10, 60))]
    )
    profile = _APPLIANCE_PROFILES.get(get_appliance_type(label).removesuffix("_freezer"), random_profile)
    activation_count = int((end - start) / SECONDS_PER_DAY * profile.activations_per_day * 2) + 5
    phase_seconds = np.array([minutes * 60 for _, minutes in profile.phases])
    durations = phase_seconds * rng.uniform(0.8, 1.2, (activation_count, len(profile.phases)))
    mean_idle_seconds = SECONDS_PER_DAY / profile.activations_per_day - durations.sum(axis=1).mean()
    idle_durations = rng.gamma(3, mean_idle_seconds / 3, (activation_count, 1))
    phase_watts = np.array([watts for watts, _ in profile.phases])
    active_levels = np.rint(phase_watts * rng.uniform(0.96, 1.04, (activation_count, 1)))
    levels = np.column_stack([active_levels, np.full(activation_count, profile.idle_watts)]).ravel()
    edges = start + np.cumsum(np.hstack([idle_durations, durations]))
    return _StepLoad(np.r_[0, edges], np.diff(np.r_[0, profile.idle_watts, levels]))


def _sample_gap_edges(start: int, end: int, days: float, rng: np.random.Generator) -> np.ndarray:
    """Return the alternating start and end times of the logger's gaps: one per ten days."""
    gap_starts = np.sort(rng.uniform(start, end, int(days / 10) + 1))
    gap_ends = gap_starts + rng.uniform(0.002, 0.02, len(gap_starts)) * min(days, 10) * SECONDS_PER_DAY
    return np.sort(np.r_[gap_starts, gap_ends])


def _build_aggregate(loads: dict[int, _StepLoad]) -> _StepLoad:
    return _StepLoad.from_sum(list(loads.values()), base_watts=60)


def _plan_redd_files(loads: dict[int, _StepLoad], start: int, end: int) -> list[_SimulatedFile]:
    files = []
    for leg_index in (0, 1):
        leg = _StepLoad.from_sum([load for number, load in loads.items() if number % 2 == leg_index], base_watts=30)
        files.append(_SimulatedFile(f"channel_{leg_index + 1}.dat", [leg], start, end, period_seconds=1, decimals=2))
    for number, load in loads.items():
        files.append(_SimulatedFile(f"channel_{number}.dat", [load], start, end, period_seconds=3, timestamp_seed=1))
    return files


def _plan_ukdale_files(
    loads: dict[int, _StepLoad], start: int, end: int, mains_from: str | None, rng: np.random.Generator
) -> list[_SimulatedFile]:
    aggregate = _build_aggregate(loads)
    files = []
    for number, load in {1: aggregate, **loads}.items():
        margins = (rng.uniform(0, 0.3, 2) * (end - start)).astype(int)
        is_temporary = number > 12 and number % 3 > 0
        file_start, file_end = (start + margins[0], end - margins[1]) if is_temporary else (start, end)
        files.append(
            _SimulatedFile(
                f"channel_{number}.dat", [load], file_start, file_end, period_seconds=6, timestamp_seed=number
            )
        )
    if mains_from:
        mains_start = parse_timestamp(mains_from) // SECOND
        files.append(_SimulatedFile("mains.dat", [aggregate], mains_start, end, period_seconds=1, decimals=2))
    return files


def _write_readings(directory: Path, gap_edges: np.ndarray, seed: int, file: _SimulatedFile) -> None:
    timestamp_rng = np.random.default_rng([seed, file.timestamp_seed])
    noise_rng = np.random.default_rng([seed, *file.name.encode()])
    is_refit = file.name.endswith(".csv")
    options = csv.WriteOptions(include_header=False, delimiter="," if is_refit else " ")
    delay_probability = 0.1 if file.period_seconds > 1 else 0.0  # of a reading that is 1 s late
    with (directory / file.name).open("wb") as stream:
        if is_refit:
            appliance_headers = ",".join(f"Appliance{number}" for number in range(1, len(file.loads)))
            stream.write(f"Time,Unix,Aggregate,{appliance_headers},Issues\n".encode())
        chunk_start = file.start + int(timestamp_rng.integers(file.period_seconds))
        while chunk_start < file.end:
            is_delayed = timestamp_rng.random(CHUNK_ROWS) < delay_probability
            times = chunk_start + np.cumsum(file.period_seconds + is_delayed)
            chunk_start = int(times[-1])
            times = times[times < file.end]
            times = times[np.searchsorted(gap_edges, times) % 2 == 0]
            power_columns = [_sample_noisy_watts(load, times, file.decimals, noise_rng) for load in file.loads]
            csv.write_csv(_build_table(file.name, times, power_columns), stream, options)


def _sample_noisy_watts(load: _StepLoad, times: np.ndarray, decimals: int, rng: np.random.Generator) -> np.ndarray:
    watts = load.sample_watts(times) * (1 + 0.006 * rng.standard_normal(len(times), np.float32))
    return np.round(watts, decimals) if decimals else np.rint(watts).astype(np.int32)


def _build_table(file_name: str, times: np.ndarray, power_columns: list[np.ndarray]) -> pa.Table:
    if file_name.endswith(".csv"):  # REFIT: two time columns first, and the Issues flag last
        columns = [times.astype("datetime64[s]"), times, *power_columns, np.zeros(len(times), np.int8)]
    elif file_name == "mains.dat":  # UK-DALE: times in tenths of a second, active power, apparent power and voltage
        timestamps = pa.array(times * 10 + 1).cast(pa.decimal128(19)).view(pa.decimal128(19, 1))
        columns = [timestamps, *power_columns, np.round(power_columns[0] * 1.15, 2), np.full(len(times), 240)]
    else:
        columns = [times, *power_columns]
    return pa.table(columns, [str(index) for index in range(len(columns))])
