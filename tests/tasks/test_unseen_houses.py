"""A task tells a model whether a test house is a training house, and records it in the results."""

import json

import pandas as pd
import pytest
from conftest import make_house_frame
from suite_helpers import run_suite

import nilmbench
from nilmbench.sweeps import pipeline

IDLE_WATTS = 7


@pytest.fixture(scope="module", autouse=True)
def skip_publishing():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])
        yield


@pytest.fixture(scope="module")
def anyhome_sweep(tmp_path_factory):
    """Only anyhome's network for the training house adds that house's idle power."""
    workspace = tmp_path_factory.mktemp("unseen_houses")
    for house in (1, 2):
        frame = make_house_frame(8, "15min", seed=house)
        frame[["mains", "fridge"]] += IDLE_WATTS
        nilmbench.convert(frame, name="home", house=house, workspace=workspace)
    models = [{"use": "anyhome", "name": "quick", "params": {"steps": 2, "width": 8}}, "mean"]
    settings = {"house": 1, "test_house": 2, "protocols": ["chronological", "transfer"], "period": "15min"}
    return run_suite("disaggregate", workspace, models=models, appliances="fridge", **settings)


def read_min_prediction(sweep, protocol):
    return pd.read_parquet(sweep.folder / f"predictions/{protocol}-seed0.parquet")["quick: fridge"].min()


def test_anyhome_selects_network_by_protocol(anyhome_sweep):
    assert read_min_prediction(anyhome_sweep, "chronological") >= IDLE_WATTS
    assert read_min_prediction(anyhome_sweep, "transfer") < IDLE_WATTS


def test_predict_uses_unseen_house_network(anyhome_sweep, empty_workspace):
    mains = make_house_frame(8, "15min", seed=1)["mains"]
    assert nilmbench.predict(anyhome_sweep.folder / "models" / "quick", mains, check=False)["fridge"].min() < IDLE_WATTS


def test_results_record_test_data_access(anyhome_sweep):
    access = anyhome_sweep.results.set_index(["protocol", "model"])["test_data_access"]
    assert set(access["chronological"]) == {"submeters"}
    assert access["transfer"].to_dict() == {"zero": "none", "quick": "mains", "mean": "none"}


def test_validation_house_is_not_unseen(empty_workspace):
    for house in (1, 2):
        nilmbench.convert(make_house_frame(seed=house), name="home", house=house)
    task = {
        "train": {"dataset": "home", "house": 1},
        "validate": {"dataset": "home", "house": 2, "dates": [None, "2024-03-02 12:00"]},
        "test": {"dataset": "home", "house": 2, "dates": ["2024-03-02 12:00", None]},
    }
    sweep = run_suite("disaggregate", empty_workspace, tasks=[task])
    assert set(sweep.results["protocol"]) == {"chronological"}
    assert set(sweep.results["test_data_access"]) == {"submeters"}
    tests = json.loads((sweep.folder / "models/mean/model.json").read_text())["about"]["tests"]
    assert [test["unseen_house"] for test in tests] == [False, False]
