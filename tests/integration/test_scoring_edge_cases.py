"""Scores of unused, sparse and idle appliances, invalid predictions, and failed trials."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_house_frame
from sklearn.base import BaseEstimator
from sklearn.tree import DecisionTreeRegressor
from suite_helpers import read_report, run_suite

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.sweeps import pipeline


@pytest.fixture(scope="module", autouse=True)
def skip_publishing():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])
        yield


def store_houses(workspace, *frames):
    for house, frame in enumerate(frames, 1):
        nilmbench.convert(frame, name="home", house=house, workspace=workspace)


def select_model_results(sweep, model):
    return sweep.results[sweep.results["model"] == model].set_index("appliance")


@pytest.fixture(scope="module")
def sparse_sweep(tmp_path_factory):
    """In the test rows, the microwave and the dishwasher read 0 W and most fridge readings are missing."""
    frame = make_house_frame()
    frame = frame.assign(microwave=frame["kettle"] / 2, dishwasher=frame["kettle"] / 3)
    frame.loc[frame.index[-900:], ["microwave", "dishwasher"]] = 0
    frame.loc[frame.index[-654:], "fridge"] = np.nan
    workspace = tmp_path_factory.mktemp("sparse")
    store_houses(workspace, frame)
    return run_suite("disaggregate", workspace)


def test_unused_appliances_have_distinct_test_sets(sparse_sweep):
    _, tables = read_report(sparse_sweep)
    assert select_model_results(sparse_sweep, "mean")["test_set"].nunique() == 4
    assert len(tables["ranking"]) == 8


def test_rows_are_counted_per_appliance(sparse_sweep):
    row_counts = select_model_results(sparse_sweep, "mean")["rows"]
    assert row_counts.to_dict() == {"kettle": 864, "microwave": 864, "fridge": 210, "dishwasher": 864}


def test_unused_appliance_has_undefined_scores(sparse_sweep):
    microwave = select_model_results(sparse_sweep, "mean").loc["microwave"]
    assert microwave[["skill", "f1"]].isna().all()
    assert "used nothing" in microwave["remark"]


def run_low_power_kettle(workspace, **settings):
    frame = make_house_frame()
    store_houses(workspace, frame.assign(kettle=frame["kettle"] * 1500 / 2400))
    tree = {"use": DecisionTreeRegressor, "name": "tree"}
    return run_suite("disaggregate", workspace, appliances="kettle", models=tree, window_rows=1, **settings)


def test_appliance_below_threshold_has_undefined_f1(empty_workspace):
    sweep = run_low_power_kettle(empty_workspace, on_watts={"kettle": 2000})
    _, tables = read_report(sweep)
    assert sweep.results["mae"][1] == 0
    assert sweep.results[["f1", "precision", "mcc"]].isna().all(axis=None)
    assert "peaks at 1,500 W" in tables["scores"]["Why blank"][0]


def test_auto_threshold_depends_on_period(empty_workspace):
    results = select_model_results(run_low_power_kettle(empty_workspace, period=["60s", "30min"]), "tree")
    assert results["on_watts"].tolist() == [500, 17]
    assert (results["f1"] > 0.8).all()


@pytest.fixture(scope="module")
def standby_sweep(tmp_path_factory):
    """The tumble dryer has a standby power of 23 W, and runs only in the training house."""
    frames = [make_house_frame(seed=house).assign(tumble_dryer=23.0) for house in (1, 2)]
    frames[0].iloc[500:600, -1] = 2000.0
    workspace = tmp_path_factory.mktemp("standby")
    store_houses(workspace, *(frame.assign(mains=frame["mains"] + frame["tumble_dryer"]) for frame in frames))
    appliances = ["fridge", "kettle", "tumble_dryer"]
    return run_suite("disaggregate", workspace, house=1, test_house=2, appliances=appliances, models=["mean", "co"])


def test_threshold_is_raised_above_standby(standby_sweep):
    dryer_results = standby_sweep.results.query("appliance == 'tumble_dryer'")
    assert set(dryer_results["on_rows"]) == {0}
    assert set(dryer_results["on_watts"]) == {33}
    assert dryer_results["f1"].isna().all()
    report, _ = read_report(standby_sweep)
    assert "counts as on from 33 W" in report.notes["Thresholds raised above standby"][0]


def test_leaderboard_excludes_standby_appliance(standby_sweep):
    _, tables = read_report(standby_sweep)
    leaderboard = tables["leaderboard"].set_index("Model")
    assert set(leaderboard["Cells"]) == {"2 of 2"}
    counted_results = standby_sweep.results.query("appliance != 'tumble_dryer'")
    maes = counted_results.pivot(index="appliance", columns="model", values="mae")
    for model, rows in counted_results.groupby("model"):
        assert leaderboard["Median skill"][model] == pytest.approx(rows["skill"].median())
        assert leaderboard["Win rate"][model] == maes.drop(columns=model).gt(maes[model], axis=0).mean(axis=None)


class FailsForKettle:
    takes = "series"
    appliances = "each"

    def fit(self, train, validation=None):
        if train.appliances == ("kettle",):
            raise ValueError("no kettle model")

    def predict(self, series):
        return 120.0 * (series.mains[:, 0] > 150)


def test_failure_in_uncounted_cell_fails_mean(empty_workspace):
    frame = make_house_frame(seed=2)
    store_houses(
        empty_workspace, make_house_frame(seed=1), frame.assign(mains=frame["mains"] - frame["kettle"], kettle=0.0)
    )
    _, tables = read_report(
        run_suite("disaggregate", empty_workspace, house=1, test_house=2, models=["mean", FailsForKettle])
    )
    last_row = tables["leaderboard"].iloc[-1]
    assert (last_row["Model"], last_row["Skill"]) == ("FailsForKettle", "failed")


class FixedWattsRegressor(BaseEstimator):
    def __init__(self, watts=0):
        self.watts = watts

    def fit(self, X, y):
        self.row_count_ = len(X)

    def predict(self, X):
        return np.full(len(X), self.watts)


@pytest.fixture(scope="module")
def constant_results(run_serial_sweep):
    """The results of `zero`, and of constant predictions of -500, -inf and NaN."""
    models = {"use": FixedWattsRegressor, "grid": {"watts": [-500, -np.inf, np.nan]}}
    return run_serial_sweep("disaggregate", "home", 1, appliances="fridge", protocols="blocked", models=models).results


def test_negative_predictions_are_clipped(constant_results):
    assert constant_results["mae"][1] == constant_results["mae"][0]


def test_non_finite_predictions_fail(constant_results):
    assert constant_results["error"][2:].str.contains("NaN or infinite").all()


def test_smoothing_changes_f1_but_not_mae(empty_workspace):
    store_houses(empty_workspace, make_house_frame(1, seed=1), make_house_frame(1, seed=2))
    task = {"appliances": "fridge", "train": {"dataset": "home", "house": 1}, "test": {"dataset": "home", "house": 2}}
    tasks = [task, task | {"runs": {"refrigerator": {"bridge": "29min"}}}]
    sweep = run_suite("disaggregate", empty_workspace, tasks=tasks, on_watts={"fridge": 10})
    unsmoothed, smoothed = select_model_results(sweep, "mean").itertuples()
    assert unsmoothed.mae == smoothed.mae
    assert unsmoothed.f1 == pytest.approx(2 * 18 / (18 + 47), abs=0.01)
    assert smoothed.f1 > 0.98


def test_opm_threshold_does_not_select_scored_appliances(run_serial_sweep, empty_workspace):
    frame = make_house_frame(1).drop(columns="kettle").assign(oven=0.0)
    frame.iloc[np.r_[100:145, 1300:1335], 2] = (
        900  # below the OPM threshold in training, but on in enough rows to count
    )
    nilmbench.convert(frame.assign(mains=frame["mains"] + frame["oven"]))
    settings = {"models": "CART", "window": True, "thresholds": [0, 50], "protocols": "chronological"}
    f1_scores = run_serial_sweep("redd-opm", workspace=empty_workspace, **settings).results.query("model == 'CART'")[
        "appliance_f1"
    ]
    assert f1_scores.iloc[0] > 0.95
    assert f1_scores.iloc[1] <= 0.5


@pytest.fixture(scope="module")
def co_sweep(run_serial_sweep):
    return run_serial_sweep("disaggregate", "home", 1, models="co")


@pytest.fixture(scope="module")
def co_model(co_sweep):
    return nilmbench.load_model(co_sweep.folder / "models" / "co")


@pytest.fixture(scope="module")
def truth_and_predictions(co_model, populated_workspace):
    truth = make_house_frame(seed=1)[-864:]
    return truth, co_model.predict(truth["mains"], workspace=populated_workspace)


def test_saved_model_describes_its_task(co_model):
    assert co_model.appliances == ["kettle", "fridge"]
    assert co_model.period == 60
    assert co_model.about["trained_on"] == ["home house 1"]


def test_score_matches_sweep(co_sweep, truth_and_predictions, populated_workspace):
    truth, predictions = truth_and_predictions
    columns = ["mae", "low", "high", "skill", "f1", "rows", "on_watts"]
    expected = select_model_results(co_sweep, "co")[columns]
    frame_scores = nilmbench.score(truth, predictions)
    store_scores = nilmbench.score("home", predictions[::-1], house=1, workspace=populated_workspace)
    for scores in (frame_scores, store_scores):
        pd.testing.assert_frame_equal(scores[columns], expected, check_dtype=False)


def test_score_rejects_missing_rows(truth_and_predictions):
    truth, predictions = truth_and_predictions
    with pytest.raises(NilmbenchError, match="no prediction for 3 of its 864 rows"):
        nilmbench.score(truth, predictions.drop(predictions.index[5:8]))


def test_datasets_lists_appliances(populated_workspace):
    houses = nilmbench.datasets(workspace=populated_workspace).query("dataset == 'home'")
    assert houses["appliances"].tolist() == [["fridge", "kettle"]] * 2
