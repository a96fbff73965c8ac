"""A Ray cluster for the duration of a `with` block: a private one on loopback, or the one at an address."""

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import psutil

from nilmbench.core.errors import NilmbenchError
from nilmbench.execution.ray_patches import bind_to_loopback, disable_auto_init, disable_head_servers, use_random_token
from nilmbench.execution.signals import set_handler
from nilmbench.execution.trial_execution import override_environment, run_with_thread_limit

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # hides the GPUs from a trial that requested none
    "MLFLOW_DISABLE_TELEMETRY": "true",  # Tune imports MLflow
    "PYTHONUNBUFFERED": "1",  # also for C's streams, or a crash would lose the end of a log
}
LOCAL_ENVIRONMENT = {
    "RAY_enable_metrics_collection": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working directory to its workers
}
OUT_OF_MEMORY = "The worker ran out of memory. Raise resources.memory_gb, so that fewer trials share a node."
MAX_TEMP_PATH_LENGTH = 24  # what Ray leaves of the 103 characters that a socket's path may have
LOGGING_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


@contextlib.contextmanager
def connect_ray(address: str | None, cpus: int | None = None) -> Iterator[None]:
    """Join the cluster at `address`, or start a private one with `cpus` CPUs, and restore the process's state on exit.

    A cluster that this process has already joined is used as it is. Raises NilmbenchError if `address` is unusable.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(override_environment(ENVIRONMENT if address else ENVIRONMENT | LOCAL_ENVIRONMENT))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        import ray

        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        if not ray.is_initialized():
            disable_auto_init()
            with set_handler(signal.SIGTERM):  # Ray's handler would exit without writing the results
                stack.enter_context(_join_cluster(address) if address else _start_local_cluster(cpus))
        elif cpus:
            raise NilmbenchError(f"Cannot set cpus={cpus}: this process has already joined a Ray cluster.")
        yield


def is_joined() -> bool:
    """Return whether this process is connected to a cluster, without importing Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def has_gpu() -> bool:
    """Return whether the joined cluster, or else this machine, has a GPU. Starts no cluster."""
    if is_joined():
        return sys.modules["ray"].cluster_resources().get("GPU", 0) > 0
    has_device = any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so").exists()
    return has_device and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1", "NoDevFiles")


@contextlib.contextmanager
def _run_on_exit(script: str, *arguments: str) -> Iterator[None]:
    """Run a shell script when the block ends or this process is killed. `$alive` is empty in the second case."""
    command = ["sh", "-c", f'trap "" TERM; read -r alive; {script}', "sh", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            yield
        finally:
            process.communicate(b"yes\n")


@contextlib.contextmanager
def create_ray_directory() -> Iterator[str]:
    """Yield a directory for Ray's files, whose path must be short and ASCII. TMPDIR is used if it qualifies."""
    candidates = (
        path
        for path in (os.environ.get("RAY_TMPDIR", ""), tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")
        if re.fullmatch(rf"/[\w./-]{{1,{MAX_TEMP_PATH_LENGTH - 1}}}", path, re.ASCII) and os.access(path, os.W_OK)
    )
    directory = tempfile.mkdtemp(prefix="ray", dir=next(candidates, None))
    with _run_on_exit('rm -rf -- "$1" || { sleep 5; rm -rf -- "$1"; }', directory):
        yield directory


def _find_agent_pids(directory: str) -> Iterator[str]:
    """Yield the PIDs of the agents of this process's raylet that uses `directory`."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            parent = process.parent()
            suffixes = ("Agent", "agent.py", "agent/main.py")  # after and before it sets its process title
            is_agent = any(argument.strip().endswith(suffixes) for argument in process.cmdline())
            if is_agent and parent and parent.name() == "raylet" and directory in " ".join(parent.cmdline()):
                yield str(process.pid)


@contextlib.contextmanager
def _start_local_cluster(cpus: int | None) -> Iterator[None]:
    import ray

    with create_ray_directory() as directory, use_random_token(), bind_to_loopback():
        try:
            with disable_head_servers():
                ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=directory, **LOGGING_OPTIONS)
            # If the driver is killed, the agents would outlive it by 60 s, trying to report the raylet's death.
            with _run_on_exit('[ -n "$alive" ] || kill -9 "$@"', *_find_agent_pids(directory)):
                yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto":  # any other value that is not host:port would make Ray start a head with its defaults
        if "://" in address or not host or not port.isdigit():
            raise NilmbenchError(f"Cannot use the address '{address}'. Give the Ray head's HOST:PORT, or 'auto'.")
        try:  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise NilmbenchError(f"No Ray cluster answers at {address}: {error}") from None
    with bind_to_loopback() if host in ("localhost", "127.0.0.1") else contextlib.nullcontext():
        try:
            ray.init(address, **LOGGING_OPTIONS)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise NilmbenchError(f"Cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def submit_to_node(node_id: str, function: Callable[..., Any], *args: Any) -> Any:
    """Return the ObjectRef of `function(*args)` on that node. The task requests no CPU, so it does not queue."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return (
        ray.remote(run_with_thread_limit).options(num_cpus=0, scheduling_strategy=strategy).remote(1, function, *args)
    )


def run_on_each_node(function: Callable[[], Any]) -> dict[str, Any]:
    """Return what `function` returns or raises on each node that has CPUs, by the node's address."""
    import ray

    results = {
        f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": submit_to_node(node["NodeID"], function)
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }
    for name, reference in results.items():
        try:
            results[name] = ray.get(reference)
        except ray.exceptions.RayError as error:
            results[name] = getattr(error, "cause", error)
    return results


class _RayTaskExecutor(Executor):
    """Submits the tasks of Dask's scheduler to Ray. `ray.util.dask` would import dask.dataframe in every worker."""

    def __init__(self, use_gpu: bool) -> None:
        import ray

        gpus = int(use_gpu and has_gpu())
        self._max_workers = 2 * int(ray.cluster_resources().get("GPU" if gpus else "CPU", 1))
        self._remote_function = ray.remote(num_gpus=gpus, max_calls=0)(run_with_thread_limit)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._remote_function.remote(1, function, *args).future()


@contextlib.contextmanager
def use_dask_on_ray(use_gpu: bool = False) -> Iterator[None]:
    """Run this block's Dask graphs as Ray tasks. Raises NilmbenchError if Ray's retries of a task are exhausted."""
    import dask
    import ray

    try:
        with dask.config.set(scheduler=_RayTaskExecutor(use_gpu), chunksize=1):
            yield
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        cause = OUT_OF_MEMORY if is_out_of_memory(str(error)) else str(error).strip().splitlines()[0][:300]
        raise NilmbenchError(f"The cluster lost a task that it could not repeat: {cause}") from None


def is_out_of_memory(message: str) -> bool:
    """Whether Ray's memory monitor killed the worker. Ray's other messages only list memory as a possible cause."""
    return "OutOfMemoryError" in message or "low on memory" in message
