"""TrialRunner with both executors, on trials that do not involve electricity data."""

import contextlib
import ctypes
import functools
import importlib
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import dask
import numpy as np
import pytest
from conftest import BASE_ENVIRONMENT
from hypothesis import given
from hypothesis import strategies as st
from ray import cloudpickle

from nilmbench.execution import ray_worker
from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.execution.runner import TrialRunner
from nilmbench.execution.successive_halving import sample_points, select_best_point
from nilmbench.execution.trial import Resources, SearchTrial, SharedInput, Trial

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests
NUMBERS = SharedInput("numbers", "numbers", lambda: TrialResult({"count": 4}, {"x": np.arange(4.0)}))
SEARCH_SPACE = {"a": ("uniform", [-1.0, 1.0]), "n": ("lograndint", [1, 9]), "kind": ("choice", ["p", "q"])}
requires_cluster = pytest.mark.usefixtures("run_ray_sweep")


def create_trial(name, function, *args, **fields):
    return Trial(name, name, functools.partial(function, *args), (NUMBERS,), **fields)


def create_search(samples, seed=0):
    return SearchTrial("search", "search", score_parabola, (NUMBERS,), space=SEARCH_SPACE, samples=samples, seed=seed)


def create_runner(cache_directory, use_ray, progress=lambda *args: None, **options):
    return TrialRunner(ResultCache(cache_directory), contextlib.nullcontext if use_ray else None, progress, **options)


def run_trials(cache_directory, trials, use_ray, **options):
    with create_runner(cache_directory, use_ray, **options) as runner:
        runner.run_trials(trials)
    return runner.completed_trials


def scale_input(factor, numbers):
    return TrialResult({"threads": os.environ["OMP_NUM_THREADS"]}, {"y": factor * numbers.arrays["x"]})


def write_to_input(numbers):
    numbers.arrays["x"][0] = 9


def score_parabola(point, data_fraction, numbers):
    if point["n"] == 2:
        raise ValueError("n must not be 2")
    return TrialResult(score=np.nan if point["n"] == 3 else -data_fraction * (point["a"] - 0.3) ** 2)


SEARCH = create_search(samples=12, seed=3)
BASIC_TRIALS = [create_trial("overwrite", write_to_input), create_trial("double", scale_input, 2), SEARCH]


@pytest.fixture(scope="module")
def results_by_executor(run_ray_sweep, tmp_path_factory):
    return {
        executor: run_trials(tmp_path_factory.mktemp(executor), BASIC_TRIALS, use_ray=executor == "ray")
        for executor in ("serial", "ray")
    }


@pytest.mark.parametrize("executor", ["serial", "ray"])
def test_inputs_are_read_only(results_by_executor, executor):
    assert "read-only" in results_by_executor[executor]["overwrite"].error


@pytest.mark.parametrize("executor", ["serial", "ray"])
def test_trial_runs_with_its_thread_limit(results_by_executor, executor):
    result = results_by_executor[executor]["double"]
    assert result.arrays["y"].tolist() == [0, 2, 4, 6]
    assert result.metadata["threads"] == "1"


def test_search_is_independent_of_the_executor(results_by_executor):
    serial_result, ray_result = (results_by_executor[executor]["search"] for executor in ("serial", "ray"))
    np.testing.assert_equal(ray_result.to_dict(), serial_result.to_dict())


def test_search_selects_the_best_valid_point(results_by_executor):
    valid_points = [point for point in sample_points(SEARCH) if point["n"] not in (2, 3)]
    best_point = select_best_point(results_by_executor["serial"]["search"].search_points)
    assert best_point.parameters == min(valid_points, key=lambda point: abs(point["a"] - 0.3))


def test_search_promotes_a_third_of_each_round(results_by_executor):
    fractions = [point.data_fraction for point in results_by_executor["serial"]["search"].search_points]
    assert (fractions.count(1), fractions.count(1 / 3)) == (2, 2)


@given(st.integers(0, 2**32), st.integers(1, 40))
def test_search_samples_distinct_points_within_bounds(seed, samples):
    points = sample_points(create_search(samples, seed))
    assert len({tuple(point.values()) for point in points}) == samples
    assert all(-1 <= point["a"] < 1 and point["n"] in range(1, 9) and point["kind"] in "pq" for point in points)


def test_serial_execution_restores_the_environment(tmp_path):
    environment = dict(os.environ)
    run_trials(tmp_path, BASIC_TRIALS, use_ray=False)
    assert dict(os.environ) == environment


@requires_cluster
@pytest.mark.parametrize(
    ("fields", "expects_ray"),
    [
        ({}, False),
        ({"seconds": 5}, True),
        ({"user_model": "custom"}, True),
        ({"timeout": 60}, True),
        ({"resources": Resources(memory=2**31)}, True),
    ],
)
def test_only_short_builtin_trials_run_inline(tmp_path, fields, expects_ray):
    with create_runner(tmp_path, use_ray=True, allow_inline=True) as runner:
        runner.run_trials([create_trial("double", scale_input, 2, **{"resources": Resources(memory=2**30)} | fields)])
    result = runner.completed_trials["double"]
    assert result.arrays["y"].tolist() == [0, 2, 4, 6]
    assert (runner.started, result.node != "serial") == (expects_ray, expects_ray)


@requires_cluster
def test_dask_graph_starts_the_cluster(tmp_path):
    process_input = SharedInput("pid", "pid", lambda: TrialResult({"pid": dask.delayed(os.getpid)().compute()}))
    with create_runner(tmp_path, use_ray=True, allow_inline=True) as runner:
        runner.get_input(NUMBERS)
        assert not runner.started
        assert runner.get_input(process_input).metadata["pid"] != os.getpid()
        assert runner.started


def test_dependent_trial_runs_in_the_same_call(tmp_path):
    def get_best_factor(completed_trials):
        return select_best_point(completed_trials["search"].search_points).parameters["n"]

    def plan_trials(completed_trials):
        trials = [create_search(samples=6)]
        if "search" in completed_trials:
            trials.append(create_trial("winner", scale_input, get_best_factor(completed_trials)))
        return trials

    with create_runner(tmp_path, use_ray=False) as runner:
        runner.run_trials(plan_trials({}), plan_trials)
    assert runner.computed_count == 2
    assert runner.completed_trials["winner"].arrays["y"][1] == get_best_factor(runner.completed_trials)
    assert [trial.key for trial in runner.planned_trials] == ["search", "winner"]


def print_then_fail(fault, numbers):
    print("from Python")
    ctypes.CDLL(None).puts(b"from C")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "hang":
        ctypes.PyDLL(None).sleep(10**6)  # in C, and holding the GIL
    if fault == "verbose":
        print("x" * 10**7, "the end", file=sys.stderr)
    return TrialResult()


@pytest.fixture(scope="module")
def progress_messages():
    return []


@pytest.fixture(scope="module")
def fault_results(run_ray_sweep, tmp_path_factory, progress_messages):
    trials = [
        create_trial("hang", print_then_fail, "hang", timeout=1, seconds=0.5, user_model="hang"),
        create_trial("segfault", print_then_fail, "segfault", seconds=8, user_model="segfault"),
        create_trial("verbose", print_then_fail, "verbose", user_model="verbose"),
        create_trial("quiet", scale_input, 1),
    ]
    cache_directory = tmp_path_factory.mktemp("faults")
    return run_trials(cache_directory, trials, use_ray=True, progress=lambda text, *_: progress_messages.append(text))


def test_completion_order(fault_results):
    assert list(fault_results) == ["quiet", "verbose", "hang", "segfault"]  # built-in, longest first, Tune's retry


def test_hang_in_native_code_times_out(fault_results):
    assert fault_results["hang"].error.startswith("Timed out")
    assert "in print_then_fail" in fault_results["hang"].traceback


def test_segfault_is_diagnosed(fault_results):
    assert "Segmentation fault" in fault_results["segfault"].error
    assert "memory" not in fault_results["segfault"].error


def test_faults_fail_only_their_trials(fault_results):
    assert fault_results["verbose"].error is None
    assert fault_results["quiet"].error is None


def test_each_trial_has_its_log(fault_results):
    for name in ("hang", "segfault", "verbose"):
        assert fault_results[name].log.startswith("from Python\nfrom C\n")
    assert fault_results["quiet"].log == ""


def test_long_log_is_truncated(fault_results):
    log = fault_results["verbose"].log
    assert log.endswith("the end\n")
    assert len(log) < 2 * ray_worker.LOG_TAIL_BYTES


def test_progress_names_the_running_trial(fault_results, progress_messages):
    assert any(text.startswith("Trials 2/4\nhang (") for text in progress_messages)


def send_signal(driver_pid, signal_number, numbers):
    print("partial output")
    os.kill(driver_pid, signal_number)
    time.sleep(100)


def get_signal_handlers():
    return {signal_number: signal.getsignal(signal_number) for signal_number in signal.valid_signals()}


@requires_cluster
@pytest.mark.parametrize(
    ("use_ray", "signal_number"), [(False, signal.SIGINT), (False, signal.SIGTERM), (True, signal.SIGTERM)]
)
def test_signal_interrupts_only_unfinished_trials(tmp_path, use_ray, signal_number):
    trials = [
        create_trial("first", scale_input, 1, seconds=3),
        create_trial("running", send_signal, os.getpid(), signal_number, seconds=2),
        create_trial("pending", scale_input, 2),
    ]
    handlers = get_signal_handlers()
    with create_runner(tmp_path, use_ray) as runner:
        runner.run_trials(trials)
        runner.run_trials([create_trial("later", scale_input, 3)])
    errors = {key: result.error for key, result in runner.completed_trials.items()}
    assert runner.interrupted
    assert errors == {"first": None} | dict.fromkeys(["running", "pending", "later"], "interrupted")
    if use_ray:
        assert runner.completed_trials["running"].log == "partial output\n"
    assert handlers == get_signal_handlers()
    assert handlers[signal.SIGTERM] == signal.SIG_DFL  # although this process has started Ray


def import_slow_module(sleep_seconds, numbers):
    import slow_to_import  # noqa: F401

    del sys.modules["slow_to_import"]
    time.sleep(sleep_seconds)
    return TrialResult()


def test_serial_timeout_excludes_preloaded_imports(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time; time.sleep(0.6)")
    monkeypatch.syspath_prepend(tmp_path)
    fields = {"timeout": 0.5, "preload": functools.partial(importlib.import_module, "slow_to_import")}
    trials = [
        create_trial("slow", import_slow_module, 100, **fields),
        create_trial("fast", import_slow_module, 0, **fields),
    ]
    results = run_trials(tmp_path, trials, use_ray=False)
    assert results["slow"].error.startswith("Timed out")
    assert results["fast"].error is None


def test_driver_retains_no_arrays(tmp_path):
    def build_input():
        return TrialResult({"rows": 9}, {"x": np.ones(10**6)})

    inputs = [SharedInput("house", f"house{index}", build_input) for index in range(8)]
    trials = [Trial("copy", f"copy{house.key}", functools.partial(scale_input, 2), (house,)) for house in inputs]
    tracemalloc.start()
    with create_runner(tmp_path, use_ray=False) as runner:
        runner.run_trials(trials)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 8 * 10**6
    assert all(result.arrays["y"].sum() == 2 * 10**6 for result in runner.completed_trials.values())
    assert TrialRunner(ResultCache(tmp_path), None, None).get_input(inputs[0]).metadata == {"rows": 9}


BREAKPOINT_SCRIPT = """
import pathlib, sys
from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.execution.runner import TrialRunner
from nilmbench.execution.trial import Trial

def run_model():
    local_value = 41
    breakpoint()
    print("printed by the model")
    return TrialResult()

with TrialRunner(ResultCache(pathlib.Path(sys.argv[1])), None, lambda *args: None) as runner:
    runner.run_trials([Trial("model", "model", run_model, ())])
assert runner.completed_trials["model"].error is None and "ray" not in sys.modules
"""


def test_serial_trial_can_be_debugged_without_ray(tmp_path):
    arguments = [sys.executable, "-c", BREAKPOINT_SCRIPT, tmp_path]
    process = subprocess.run(
        arguments, input="p local_value + 1\nc\n", env=BASE_ENVIRONMENT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "(Pdb) 42" in process.stdout
    assert "printed by the model" in process.stdout
