"""The units of work that a study submits for execution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nilmbench.execution.cache import TrialResult

# Arguments: the stage followed by one line for each running trial, the completed work, the total work.
ProgressCallback = Callable[[str, float, float], None]


@dataclass(frozen=True)
class SharedInput:
    """Data that trials share. `build` runs on the driver, which submits its Dask graphs to the cluster."""

    name: str
    key: str
    build: Callable[..., TrialResult]  # called with the results of `inputs`
    inputs: tuple[SharedInput, ...] = ()
    gpu: bool = False


@dataclass(frozen=True)
class Resources:
    """What a trial requests from the cluster."""

    cpus: int = 1
    memory: int = 0  # bytes
    is_memory_estimated: bool = True  # an estimate is capped at the memory of the largest node
    gpus: float | None = 0  # None: one if the cluster has any


@dataclass(frozen=True)
class Trial:
    """One point of a study. Trials with equal keys are executed once."""

    name: str
    key: str
    run: Callable[..., TrialResult]  # called with the results of `inputs`
    inputs: tuple[SharedInput, ...]
    seconds: float = 1.0  # estimated duration: long trials start first
    resources: Resources = Resources()
    required_array: str | None = None  # a cache entry without this array is a miss
    timeout: float | None = None  # seconds
    user_model: str | None = None  # the model's name, unless it is built in
    rerun: bool = False  # ignore and replace the cache entry
    parameters: Mapping[str, object] = field(default_factory=dict)  # its config in Tune
    variant: str = ""  # short trials of one variant may share a Tune trial
    score: Callable[..., float] | None = None  # of (result, *inputs), for Tune. None: the result's `score`
    preload: Callable[[], object] | None = None  # imports libraries before `timeout` starts


@dataclass(frozen=True)
class SearchTrial(Trial):
    """A search of `space` by successive halving. Its result has the `search_points`.

    `run(parameters, fraction, *inputs)` trains on that fraction of the training data and returns a validation `score`.
    """

    space: dict[str, tuple[str, list[Any]]] = field(default_factory=dict)  # name: (distribution, its arguments)
    samples: int = 1
    seed: int = 0


def build_failure(cause: str, traceback: str = "", log: str = "") -> TrialResult:
    """Return the result of a failed trial, which is never cached."""
    return TrialResult(error=cause, traceback=traceback, log=log)


def describe_timeout(trial: Trial) -> str:
    """Return the error of a trial that exceeded its `timeout`."""
    return f"Timed out: it was still running after {trial.timeout:g} s, which is its `timeout`."


INTERRUPTED_ERROR = "interrupted"  # the error of a result whose trial was stopped by Ctrl-C or SIGTERM
