"""What Ray Tune is given and reports, and its retries."""

import contextlib
import functools
import os
import signal
import sys

import pytest
import ray
from ray import cloudpickle, tune

from nilmbench.execution import ray_resources
from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.execution.runner import TrialRunner
from nilmbench.execution.successive_halving import select_best_point
from nilmbench.execution.trial import Resources, SearchTrial, Trial

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests
pytestmark = pytest.mark.usefixtures("run_ray_sweep")  # for its cluster
GIB = 2**30


@pytest.fixture
def tune_results(monkeypatch):
    """The entries of every ResultGrid that Tune returns during the test."""
    results, fit = [], tune.Tuner.fit
    monkeypatch.setattr(tune.Tuner, "fit", lambda tuner: results.extend(fit(tuner)))
    return results


def run_trials(cache_directory, trials):
    with TrialRunner(ResultCache(cache_directory), contextlib.nullcontext, lambda *args: None) as runner:
        runner.run_trials(trials)
    return runner.completed_trials


def test_result_grid_has_the_study_parameters_and_scores(run_ray_sweep, populated_workspace, tmp_path, tune_results):
    settings = {"protocols": "chronological", "window": [False, True], "thresholds": 0}
    models = ["CART", "NB", {"use": "sklearn.tree.DecisionTreeClassifier", "name": "stump", "params": {"max_depth": 1}}]
    results = run_ray_sweep(
        "redd-opm", "home", 1, models=models, store=populated_workspace / "store", workspace=tmp_path, **settings
    ).results
    expected = {(row.model, row.window): row.appliance_f1 for row in results.itertuples()}
    actual = {}
    for result in tune_results:
        config, scores = result.config, result.metrics["scores"].values()
        assert (config["threshold"], config["seed"]) == (0, 0) and config["task"].startswith("chronological")
        assert config["max_depth"] == (1 if config["model"] == "stump" else None)
        assert result.metrics["score"] == max(scores)
        for model, score in zip(config["model"].split(", "), scores, strict=True):
            actual[model, config["window"]] = score
    assert actual == expected and len(set(expected.values())) > 1
    assert len(tune_results) < len(expected)  # short built-in models share a Tune trial


def score_point(point, fraction):
    return TrialResult(score=fraction * point["x"])


def test_result_grid_has_the_points_and_validation_scores_of_a_search(tmp_path, tune_results):
    search = SearchTrial("search", "search", score_point, (), seconds=9, space={"x": ("choice", [1, 2, 3])}, samples=3)
    assert select_best_point(run_trials(tmp_path, [search])["search"].search_points).parameters == {"x": 3}
    points = sorted((result.config["data_fraction"], result.config["x"]) for result in tune_results)
    assert points == [(1 / 9, 1), (1 / 9, 2), (1 / 9, 3), (1 / 3, 3), (1, 3)]
    assert all(
        result.metrics["score"] == result.config["data_fraction"] * result.config["x"] for result in tune_results
    )


def record_attempt(path, fatal_attempt_count=0):
    with path.open("a") as file:
        file.write("x")
    if len(path.read_text()) <= fatal_attempt_count:
        os.kill(os.getpid(), signal.SIGKILL)
    return TrialResult({"aws_key": os.environ.get("AWS_SECRET_ACCESS_KEY")})


@pytest.fixture(scope="module")
def attempt_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("attempts")


@pytest.fixture(scope="module")
def retry_results(run_ray_sweep, attempt_directory):
    fatal_attempt_counts = {"before": 0, "always killed": 9, "after": 0}
    trials = [
        Trial(name, name, functools.partial(record_attempt, attempt_directory / name, count), (), seconds=0.1)
        for name, count in fatal_attempt_counts.items()
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "driver-only")
        return run_trials(attempt_directory, trials)


def test_only_the_killed_trial_of_a_group_is_retried(retry_results, attempt_directory):
    attempt_counts = [len((attempt_directory / name).read_text()) for name in ("before", "always killed", "after")]
    assert attempt_counts == [1, 3, 1]
    assert retry_results["always killed"].error == "The worker died: its process exited, or was killed."


def test_workers_do_not_receive_the_drivers_aws_keys(retry_results):
    assert all(retry_results[name].metadata["aws_key"] != "driver-only" for name in ("before", "after"))


def report_memory_request():
    [bundle] = ray.util.get_current_placement_group().bundle_specs
    return TrialResult({"memory": bundle["memory"], "pid": os.getpid()})


def test_trials_with_different_memory_estimates_reuse_one_actor(tmp_path):
    sizes = [2**20, 2**21, 2**22]
    trials = [
        Trial(str(size), str(size), report_memory_request, (), resources=Resources(memory=size)) for size in sizes
    ]
    results = run_trials(tmp_path, trials).values()
    assert {result.metadata["memory"] for result in results} == {max(sizes)}
    assert len({result.metadata["pid"] for result in results}) == 1


def test_memory_is_not_rounded_up_at_the_cost_of_a_slot():
    nodes = {"node": {"CPU": 4, "memory": 16 * GIB}}
    requests = [Resources(memory=size * GIB) for size in (1, 4, 8, 64)]
    bundles = ray_resources.create_bundles(requests, nodes)
    assert [bundles[request]["memory"] / GIB for request in requests] == [4, 4, 8, 16]
