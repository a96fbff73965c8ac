"""Execution of one trial, identical on a Ray worker and in the driver."""

import bdb
import contextlib
import dataclasses
import functools
import os
import platform
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import threadpoolctl

from nilmbench.execution.cache import TrialResult
from nilmbench.execution.trial import Trial, build_failure

TimeLimiter = Callable[[float], contextlib.AbstractContextManager[None]]


def execute_trial(trial: Trial, inputs: Sequence[TrialResult], node: str, set_timeout: TimeLimiter) -> TrialResult:
    """Return the trial's result with its `hardware` and `node`, or a failure if it raises."""

    def run_trial() -> TrialResult:
        if trial.preload:
            trial.preload()
        # Timers overflow above about 1e9 seconds.
        with set_timeout(min(trial.timeout, 1e8)) if trial.timeout else contextlib.nullcontext():
            return trial.run(*inputs)

    try:
        result = run_with_thread_limit(trial.resources.cpus, run_trial)
    except bdb.BdbQuit:  # quitting the debugger ends the sweep, not one trial
        raise KeyboardInterrupt from None
    except (Exception, SystemExit) as error:
        cause = "".join(traceback.format_exception_only(error)).strip()[:1000]
        return build_failure(cause, traceback=traceback.format_exc())
    hardware = _get_cpu_name()
    if trial.resources.gpus != 0 and (gpu_name := _get_gpu_name()):
        hardware += f" with {gpu_name}"
    return dataclasses.replace(result, hardware=hardware, node=node)


def run_with_thread_limit[T](cpus: int, function: Callable[..., T], *args: object) -> T:
    """Call `function(*args)` with `cpus` BLAS, OpenMP and TensorFlow threads."""
    threads = {"OMP_NUM_THREADS": str(cpus), "TF_NUM_INTRAOP_THREADS": str(cpus), "TF_NUM_INTEROP_THREADS": "1"}
    with override_environment(threads), threadpoolctl.threadpool_limits(cpus):
        return function(*args)


@contextlib.contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables`, and on exit revert every change that was made to the environment."""
    previous = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        current = dict(os.environ)
        for name in current.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous.items() - current.items())


@functools.cache
def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1].strip() if match else platform.processor() or platform.machine()


def _get_gpu_name() -> str | None:
    """Return the GPU that PyTorch or TensorFlow uses in this process, without importing either."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    if (tf := sys.modules.get("tensorflow")) and (devices := tf.config.list_physical_devices("GPU")):
        return tf.config.experimental.get_device_details(devices[0]).get("device_name", "GPU")
    return None
