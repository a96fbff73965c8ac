"""The wall time of a whole process, and the peak memory and CPU time of it and all that it starts."""

import contextlib
import dataclasses
import subprocess
import tempfile
import threading
import time

import psutil


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float
    output: str
    cpu_seconds: float = 0.0


def _sample_memory(root: psutil.Process, cpu_seconds_by_pid: dict[int, float]) -> int:
    """Proportional set size, so that shared pages count once. Notes each process's CPU seconds on the way."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                cpu_seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])
                info = process.memory_full_info()
                total += getattr(info, "pss", info.uss)
    return total


def measure_process(*command: object, env: dict[str, str] | None = None) -> Measurement:
    """CPU time is sampled, so each process's last second may be missing."""
    cpu_seconds_by_pid: dict[int, float] = {}
    samples, has_ended = [0], threading.Event()

    def sample_until_exit(root: psutil.Process) -> None:
        while not has_ended.wait(0.2 if len(samples) < 20 else 1):  # reading the page tables of gigabytes is not free
            samples.append(_sample_memory(root, cpu_seconds_by_pid))

    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
        )
        threading.Thread(target=sample_until_exit, args=[psutil.Process(process.pid)]).start()
        process.wait()
        seconds = time.perf_counter() - start
        has_ended.set()
        output.seek(0)
        text = output.read()
    if process.returncode and "Error: Unknown key" not in text:
        raise RuntimeError(f"{command} failed:\n{text[-2000:]}")
    return Measurement(seconds, max(samples) / 1e9, text, sum(cpu_seconds_by_pid.values()))
