"""Adapt a NILMTK `Disaggregator` to the model protocol, in this process or in another Python environment."""

import contextlib
import json
import os
import subprocess
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Self, TypedDict

import numpy as np

from nilmbench.core.atomic_io import write_file
from nilmbench.execution.access_monitor import add_access
from nilmbench.models.adapters import nilmtk_subprocess, subprocess_accesses
from nilmbench.models.adapters.nilmtk_subprocess import ACCESSES_MODULE, INPUT_FILE, OUTPUT_FILE, DisaggregatorDriver
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.windowing import group_metered_appliances
from nilmbench.plugins.source_importer import SourceBundle

SCRIPT_NAME = "nilmbench_subprocess.py"


class SubprocessModelError(Exception):
    """The model raised an exception in the subprocess, or the subprocess exited."""


class SubprocessReply(TypedDict, total=False):
    """One JSON reply of the subprocess."""

    accesses: list[list[str]]  # (access type, path or variable name) pairs
    environment: str  # the hash of the environment, in reply to "describe"
    seconds: float  # the CPU time of "fit" or "predict"
    error: str
    traceback: str


class SubprocessDriver:
    """A proxy of a `DisaggregatorDriver` in another interpreter, which gets the user's files but not nilmbench."""

    def __init__(self, python: str, reference: str, sources: SourceBundle) -> None:
        self.python = python
        self.cpu_seconds = 0.0
        with contextlib.ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nilmbench-subprocess-")))
            script = _write_sources(self.directory / "code", sources)
            # Replies use a separate pipe, because the model may print to stdout.
            read_descriptor, write_descriptor = os.pipe()
            self.reply_stream = stack.enter_context(os.fdopen(read_descriptor))
            command = [python, "-Eu", str(script), reference, str(self.directory), str(write_descriptor)]
            environment = os.environ | {"TMPDIR": str(self.directory)}  # NILMTK leaves a file there when it is killed
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[write_descriptor], text=True, env=environment
                )
            finally:
                os.close(write_descriptor)
            self.process = stack.enter_context(process)
            stack.callback(process.kill)
            self.close = weakref.finalize(self, stack.pop_all().close)

    def send_request(self, action: str, **arguments: object) -> SubprocessReply:
        """Run "describe", "load", "fit" or "predict" in the subprocess, and record its file accesses.

        Raises:
            SubprocessModelError: If the action fails, or the subprocess exits.
        """
        assert self.process.stdin
        request_line = json.dumps({"action": action, **arguments})
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{request_line}\n")
            self.process.stdin.flush()
        reply_line = self.reply_stream.readline()
        if not reply_line:
            raise SubprocessModelError(
                f"{self.python} ended with status {self.process.wait()}. Its environment needs NumPy and pandas."
            )
        reply = json.loads(reply_line)
        if "error" in reply:
            self.close()
            raise SubprocessModelError(reply["error"]) from SubprocessModelError(reply["traceback"])
        for access_type, name in reply["accesses"]:
            if not name.startswith(str(self.directory)):
                add_access(access_type, name)
        self.cpu_seconds += reply.get("seconds", 0)
        return reply

    def fit(
        self, arrays: Mapping[str, np.ndarray], appliances: list[str], params: dict[str, object], seed: int
    ) -> None:
        np.savez(self.directory / INPUT_FILE, allow_pickle=False, **arrays)
        self.send_request("fit", appliances=appliances, params=params, seed=seed)

    def predict(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        np.savez(self.directory / INPUT_FILE, allow_pickle=False, **arrays)
        self.send_request("predict")
        return np.load(self.directory / OUTPUT_FILE)


def _write_sources(directory: Path, sources: SourceBundle) -> Path:
    """Write the user's files and the two subprocess modules, and return the path of the script to run."""
    files = sources.files | {
        SCRIPT_NAME: Path(nilmtk_subprocess.__file__).read_bytes(),
        f"{ACCESSES_MODULE}.py": Path(subprocess_accesses.__file__).read_bytes(),
    }
    for name, content in files.items():
        write_file(directory / name, content)
    return directory / SCRIPT_NAME


class DisaggregatorAdapter:
    """Adapts a driver. NILMTK rejects NaN, so each group of appliances trains on the rows that have all of them."""

    def __init__(self, driver: DisaggregatorDriver | SubprocessDriver, params: dict[str, object], seed: int) -> None:
        self.driver = driver
        self.params = params
        self.seed = seed

    @property
    def subprocess_cpu_seconds(self) -> float:
        """The CPU time of the subprocess, which is added to the trial's timings."""
        return getattr(self.driver, "cpu_seconds", 0.0)

    def fit(self, train: MainsSeries, validation: MainsSeries | None) -> Self:
        has_target = ~np.isnan(train.targets)
        groups = group_metered_appliances(train)
        for columns in groups:
            appliances = [train.appliances[column] for column in columns]
            series = train.take(has_target[:, columns].all(axis=1))
            if not len(series):
                raise ValueError(f"No training row has all of {', '.join(appliances)}. Set `appliances: each`.")
            arrays = _to_arrays(series) | {"watts": series.targets[:, columns]}
            self.driver.fit(arrays, appliances, self.params, self.seed)
        self.column_order_ = np.argsort(np.concatenate(groups))
        return self

    def predict(self, series: MainsSeries) -> np.ndarray:
        return self.driver.predict(_to_arrays(series))[:, self.column_order_]

    def dump(self) -> bytes:
        """Raise TypeError, whose message the report gives as the reason that the model was not saved."""
        raise TypeError("NILMTK's models have no common way to be saved")


def _to_arrays(series: MainsSeries) -> dict[str, np.ndarray]:
    return {"times": series.times, "houses": series.houses, "mains": series.mains[:, 0]}
