"""What all cases share: new directories, whole processes to time, and a row of the table."""

import argparse
import itertools
import sys
from pathlib import Path

from measure import Measurement, measure_process

import nilmbench

BASELINES = Path(__file__).with_name("baselines.py")


def print_row(work: str, measured: Measurement, baseline: Measurement | None = None, note: str = "") -> None:
    baseline_result = (
        f"{baseline.seconds:.1f} s, {baseline.gigabytes:.1f} GB | {baseline.seconds / measured.seconds:.1f}x"
        if baseline
        else " | "
    )
    print(
        f"| {work} | {measured.seconds:.2f} s, {measured.gigabytes:.1f} GB | {baseline_result} | {note} |", flush=True
    )


def get_megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


class Harness:
    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options, self.directory, self.directory_numbers = options, directory, itertools.count()

    def make_path(self) -> Path:
        return self.directory / str(next(self.directory_numbers))

    def run_cli(self, *arguments: object) -> Measurement:
        return measure_process(sys.executable, "-m", "nilmbench", *arguments)

    def run_api(self, call: str, *arguments: object, **keywords: object) -> Measurement:
        positional_values = [str(value) if isinstance(value, Path) else value for value in arguments]
        keyword_values = {key: str(value) if isinstance(value, Path) else value for key, value in keywords.items()}
        return measure_process(
            sys.executable, "-c", f"import nilmbench; nilmbench.{call}(*{positional_values!r}, **{keyword_values!r})"
        )

    def run_baseline(self, *arguments: object) -> Measurement:
        return measure_process(sys.executable, BASELINES, *arguments)

    def run_nilmtk(self, *arguments: object) -> Measurement | None:
        return (
            measure_process(self.options.nilmtk_python, BASELINES, *arguments) if self.options.nilmtk_python else None
        )

    def get_house(self, number: int) -> tuple[str, Path]:
        """Return the name and directory of REDD House 1, 3 or 5, or of a simulated one."""
        if self.options.data:
            return f"REDD {number}", self.options.data / f"house_{number}"
        days = {1: 19, 3: 17, 5: 4}[number]
        return f"simulated REDD {number}", nilmbench.simulate(self.make_path(), days=days, house=number, channels=12)

    def store_source(self, source: Path) -> Path:
        nilmbench.convert(source, name="d", workspace=(workspace := self.make_path()))
        return workspace

    def run_sweep(
        self, study: str, source_workspace: Path, *options: object, **settings: object
    ) -> tuple[Measurement, Path]:
        """In a new workspace on the same store."""
        set_options = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
        location_options = [
            "--store",
            source_workspace / "store",
            "--workspace",
            workspace := self.make_path(),
            "--out",
            workspace / "out",
        ]
        return self.run_cli("sweep", "--study", study, *location_options, *set_options, *options), workspace
