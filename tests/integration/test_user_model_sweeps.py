"""Users' models in each study, and the handling of their failures."""

import pandas as pd
import pytest
from conftest import SMALL_CNN, make_house_frame, run_cli
from sklearn.linear_model import LogisticRegression

import nilmbench
from nilmbench import NilmbenchError

SINGLE_TASK = {"dataset": "home", "house": 1, "protocols": "chronological", "window": True, "thresholds": 0}
MODEL_SOURCE = """
from sklearn.tree import DecisionTreeClassifier
from helper import shift_inputs

class Mine(DecisionTreeClassifier):
    def predict(self, X):
        return super().predict(shift_inputs(X))
"""
STUDY = """
extends: redd-opm
dataset: home
house: 1
protocols: chronological
window: true
thresholds: 0
models:
  - use: mine.py:Mine
    grid: {max_depth: [1, 4]}
"""


def build_network(input_shape, outputs, units=8, activation=None):
    import keras

    layers = [keras.layers.Flatten(), keras.layers.Dense(units, "relu"), keras.layers.Dense(outputs, activation)]
    return keras.Sequential([keras.Input(input_shape), *layers])


KERAS_REGRESSOR = {"use": build_network, "training": {"epochs": 3, "batch_size": 16}}
KERAS_CLASSIFIER = KERAS_REGRESSOR | {"params": {"activation": "softmax"}}


def write_project(directory):
    (directory / "mine.py").write_text(MODEL_SOURCE)
    (directory / "helper.py").write_text("def shift_inputs(X):\n    return X\n")
    (directory / "study.yaml").write_text(STUDY)
    return directory


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def grid_sweep(run_ray_sweep, project):
    return run_ray_sweep(project / "study.yaml", out=project / "results")


def test_grid_runs_each_point(grid_sweep):
    scores = grid_sweep.results.set_index("model")["appliance_f1"]
    assert scores["Mine (max_depth=1)"] < scores["Mine (max_depth=4)"] == 1


@pytest.mark.usefixtures("grid_sweep")
def test_cache_key_is_stable_across_processes(project, populated_workspace):
    process = run_cli("sweep", "--study", project / "study.yaml", "--workspace", populated_workspace, "--dry-run")
    assert "5 of them cached" in process.stdout


def test_saved_model_requires_trust(grid_sweep, populated_workspace, tmp_path):
    model = grid_sweep.folder / grid_sweep.results["artifact"][1]
    with pytest.raises(NilmbenchError, match="--trust"):
        nilmbench.predict(model, make_house_frame(1), tmp_path / "on.csv", workspace=populated_workspace)


def test_trusted_model_predicts(grid_sweep, project, populated_workspace, tmp_path):
    model = grid_sweep.folder / grid_sweep.results["artifact"][1]
    trust = [str(project / "mine.py")]
    hours = nilmbench.predict(
        model, make_house_frame(1), tmp_path / "on.csv", trust=trust, workspace=populated_workspace
    ).totals
    assert hours["fridge"] == pytest.approx((make_house_frame(1)["fridge"] > 0).sum() / 60)


@pytest.mark.usefixtures("grid_sweep")
def test_source_edits_invalidate_cache(run_ray_sweep, tmp_path):
    study = write_project(tmp_path) / "study.yaml"
    assert run_ray_sweep(study, dry_run=True).cached == 5
    (tmp_path / "helper.py").write_text("def shift_inputs(X):\n    return X + 500\n")
    edited = run_ray_sweep(study)
    assert edited.computed == 4
    assert edited.results["appliance_f1"][1] < 0.9
    (tmp_path / "mine.py").write_text(MODEL_SOURCE + "# a comment\n")
    assert run_ray_sweep(study, dry_run=True).cached == 1


@pytest.fixture(scope="module")
def search_sweep(run_serial_sweep):
    distributions = {"max_depth": {"choice": [1, 6]}, "min_impurity_decrease": {"loguniform": ["1e-6", "1e-4"]}}
    entry = {"use": "sklearn.tree.DecisionTreeRegressor", "search": {"samples": 8, "space": distributions}}
    return run_serial_sweep("disaggregate", "home", 1, appliances="fridge", window_rows=1, models=entry)


def test_search_selects_best_parameters(search_sweep):
    assert '"max_depth": 6' in search_sweep.results["parameters"][1]
    assert search_sweep.results["mae"][1] < 1


def test_search_stops_poor_trials_early(search_sweep):
    trials = pd.read_parquet(search_sweep.folder / "details" / "searches.parquet")
    assert len(trials) == 8
    assert trials["share"].min() < 1 == trials["share"].max()


def test_keras_factory_predicts_states(run_serial_sweep):
    result = run_serial_sweep("redd-opm", models=[KERAS_CLASSIFIER], **SINGLE_TASK)
    assert result.failed == 0
    assert result.results["appliance_f1"][0] > 0.4


def test_keras_factory_predicts_watts(run_serial_sweep):
    result = run_serial_sweep("disaggregate", "home", 1, appliances="kettle", window_rows=5, models=[KERAS_REGRESSOR])
    assert result.failed == 0
    assert result.results["mae"][1] < result.results["mae"][0]


def test_user_models_classify_images(run_serial_sweep):
    models = [LogisticRegression(max_iter=500), KERAS_CLASSIFIER]
    result = run_serial_sweep("cnn-grid", **SMALL_CNN | {"optimizers": "adam", "models": models})
    assert result.failed == 0
    assert result.results.set_index("model")["accuracy"]["LogisticRegression"] > 0.6
    assert "build_network" in (result.folder / "tables" / "table2.csv").read_text()


FAILURE_MODES = ("raises", "dies", "dies_once")
# Not a class of this module: a worker that imports conftest reads every environment variable, so the cached result
# would depend on PYTEST_CURRENT_TEST.
FAILING_MODEL_SOURCE = """
import os
from pathlib import Path
from sklearn.dummy import DummyClassifier

class FailingClassifier(DummyClassifier):
    def fit(self, X, y):
        mode = self.constant
        attempts_file = Path({attempts_directory!r}, mode)
        with attempts_file.open("a") as stream:
            stream.write("x")
        if mode == "raises":
            raise MemoryError("out of memory")
        if mode == "dies" or attempts_file.read_text() == "x":
            os._exit(1)
        return super().fit(X, y)
"""


@pytest.fixture(scope="module")
def attempts_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("attempts")


@pytest.fixture(scope="module")
def failing_models(attempts_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "failing_model.py"
    path.write_text(FAILING_MODEL_SOURCE.format(attempts_directory=str(attempts_directory)))
    use = f"{path}:FailingClassifier"
    return ["NB", *({"use": use, "name": mode, "params": {"constant": mode}} for mode in FAILURE_MODES)]


@pytest.fixture(scope="module")
def failed_sweep(run_ray_sweep, failing_models, tmp_path_factory):
    return run_ray_sweep("redd-opm", models=failing_models, out=tmp_path_factory.mktemp("failed"), **SINGLE_TASK)


def test_failures_are_recorded(failed_sweep):
    errors = failed_sweep.results["error"].fillna("").tolist()
    assert errors[1] == "MemoryError: out of memory"
    assert errors[2].startswith("The worker died")
    assert failed_sweep.failed == 2
    assert pd.read_csv(failed_sweep.folder / "tables" / "table4.csv")["Macro F1"].tolist().count("failed") == 2


@pytest.mark.usefixtures("failed_sweep")
def test_only_worker_deaths_are_retried(attempts_directory):
    assert [len((attempts_directory / mode).read_text()) for mode in FAILURE_MODES] == [1, 3, 2]


@pytest.mark.usefixtures("failed_sweep")
def test_only_successes_are_cached(run_ray_sweep, failing_models):
    dry_run = run_ray_sweep("redd-opm", models=failing_models, dry_run=True, **SINGLE_TASK)
    assert dry_run.results["cached"].tolist() == [True, False, False, True, True]


def test_unschedulable_trial_fails(run_ray_sweep):
    result = run_ray_sweep("disaggregate", "home", 2, models="mean", resources={"memory_gb": 10**6})
    assert result.results["error"].str.contains("No node").all()
