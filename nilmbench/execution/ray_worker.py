"""The Tune trainable, and the files in which a trial's output and stack trace survive a crash."""

import contextlib
import ctypes
import faulthandler
import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import ray
from ray import tune

from nilmbench.execution.cache import TrialResult
from nilmbench.execution.trial import Trial
from nilmbench.execution.trial_execution import execute_trial

LOG_HEAD_BYTES, LOG_TAIL_BYTES = 2**14, 3 * 2**14
TRUNCATION_MARKER = b"\n[... cut ...]\n"


@dataclass(frozen=True, repr=False)  # Tune formats every result for its debug log
class WorkerMessage:
    """The part of a Tune result that is for the driver's callback, which removes it before Tune stores the result."""

    actor: ray.actor.ActorHandle
    node_id: str
    log_directory: Path
    is_reused: bool  # whether the actor has executed a trial
    oom_kill_count: int
    trial_result: TrialResult | None


@dataclass(frozen=True)
class CrashReport:
    """What a terminated worker left in its files."""

    log: str = ""
    traceback: str = ""  # as `faulthandler` wrote it
    oom_kill_count: int = 0  # by the node's kernel, since boot


class ObjectStoreArrays(UserDict[str, np.ndarray]):
    """ObjectRefs by name, read as arrays. A node fetches an array when it first uses it."""

    def __getitem__(self, name: str) -> np.ndarray:
        return ray.get(self.data[name])


class StudyTrainable(tune.Trainable):
    """Executes the trials `groups[config["group_index"]]`, one in each step, and reports their scores.

    The first step only reports the worker's location, so that the driver can read its files after a crash.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # relative paths in a user's model must keep working
        super().__init__(*args, **kwargs)

    def setup(
        self,
        config: Mapping[str, int],
        groups: Sequence[Sequence[Trial]],
        driver_node_id: str,
        mapped_inputs: Mapping[str, TrialResult],
        object_store_inputs: Mapping[str, TrialResult],
    ) -> None:
        self.context, self.groups, self.is_reused = ray.get_runtime_context(), groups, False
        self.node_id = self.context.get_node_id()
        self.inputs = mapped_inputs if self.node_id == driver_node_id else object_store_inputs
        self.capture = OutputCapture(Path(tempfile.mkdtemp(prefix="trial-", dir=self.context.get_temp_dir())))
        self.reset_config(config)

    def reset_config(self, new_config: Mapping[str, int]) -> bool:
        self.remaining_trials = list(self.groups[new_config["group_index"]][new_config["start_index"] :])
        self.scores: dict[str, float] = {}
        return True

    def step(self) -> dict[str, object]:
        trial_result, score = None, math.nan
        if self.iteration > 0:
            trial = self.remaining_trials.pop(0)
            inputs = [self.inputs[shared_input.key] for shared_input in trial.inputs]
            self.capture.start_log()
            trial_result = execute_trial(trial, inputs, self.node_id[:8], self.capture.set_timeout)
            trial_result = replace(trial_result, log=self.capture.read_log(), arrays=dict(trial_result.arrays))
            self.is_reused = True
            score = self.scores[trial.name] = _compute_score(trial, trial_result, inputs)
        location = self.context.current_actor, self.node_id, self.capture.directory
        message = WorkerMessage(*location, self.is_reused, _count_oom_kills(), trial_result)
        if self.remaining_trials:
            return {"score": score, "message": message}
        best_score = float(np.fmax.reduce([math.nan, *self.scores.values()]))
        return {"score": best_score, "scores": self.scores, "message": message, "done": True}

    def cleanup(self) -> None:
        shutil.rmtree(self.capture.directory, ignore_errors=True)


def _compute_score(trial: Trial, trial_result: TrialResult, inputs: Sequence[TrialResult]) -> float:
    if trial.score and not trial_result.error:
        # The driver scores the result again and reports any error. The predictions must reach the cache first.
        with contextlib.suppress(Exception):
            return float(trial.score(trial_result, *inputs))
    return math.nan if trial_result.score is None else trial_result.score


class OutputCapture:
    """Redirects this process's output and its fault handler to files in `directory`.

    It replaces file descriptors 1 and 2, since Tune's `log_to_file` misses the output of C code and child processes.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self._lock = directory, threading.Lock()
        self._log_file = (directory / "log").open("ab", buffering=0)
        self._traceback_file = (directory / "traceback").open("ab", buffering=0)
        faulthandler.enable(self._traceback_file, all_threads=False)
        threading.Thread(target=self._trim_log, daemon=True).start()

    def start_log(self) -> None:
        _flush_streams()
        for descriptor in (1, 2):
            os.dup2(self._log_file.fileno(), descriptor)
        with self._lock:
            self._log_file.truncate(0)

    @contextlib.contextmanager
    def set_timeout(self, seconds: float) -> Iterator[None]:
        """Exit the process after `seconds`. The fault handler's timer needs no GIL, so C code cannot block it."""
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._traceback_file)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def read_log(self) -> str:
        _flush_streams()
        with self._lock:
            return _read_truncated(self.directory / "log").decode(errors="replace")

    def _trim_log(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                if os.fstat(self._log_file.fileno()).st_size > 100 * LOG_TAIL_BYTES:
                    content = _read_truncated(self.directory / "log")
                    self._log_file.truncate(LOG_HEAD_BYTES)
                    self._log_file.write(content[LOG_HEAD_BYTES:])


def collect_crash_report(log_directory: Path) -> CrashReport:
    """Read and delete a terminated worker's files. Must run on that worker's node."""
    log, traceback = (_read_truncated(log_directory / name).decode(errors="replace") for name in ("log", "traceback"))
    shutil.rmtree(log_directory, ignore_errors=True)
    return CrashReport(log, traceback, _count_oom_kills())


def _count_oom_kills() -> int:
    vmstat = Path("/proc/vmstat")
    match = re.search(r"^oom_kill (\d+)", vmstat.read_text(), re.MULTILINE) if vmstat.exists() else None
    return int(match[1]) if match else 0


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):  # the model has closed it
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def _read_truncated(path: Path) -> bytes:
    max_size = LOG_HEAD_BYTES + len(TRUNCATION_MARKER) + LOG_TAIL_BYTES
    with path.open("rb") as file:
        if path.stat().st_size <= max_size:
            return file.read(max_size)
        head = file.read(LOG_HEAD_BYTES)
        file.seek(-LOG_TAIL_BYTES, os.SEEK_END)
        return head + TRUNCATION_MARKER + file.read(LOG_TAIL_BYTES)
