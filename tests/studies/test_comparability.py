"""`comparable` depends on the scored rows, the stored houses, the training budget and the published figures' scope."""

import numpy as np
import pytest
from conftest import make_house_frame
from suite_helpers import HOUR_SECONDS, SMOKE_REASON, make_burst_timestamps, read_report, run_suite, write_public_house

import nilmbench
from nilmbench.sweeps import pipeline


@pytest.fixture(autouse=True)
def skip_publishing(monkeypatch):
    monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])


def store_redd(directory, houses, timestamps):
    for house in houses:
        write_public_house(directory / "redd", "redd", house, timestamps, simulated=False)
    nilmbench.convert(directory / "redd", name="redd")


def test_incomplete_copy_is_not_comparable(empty_workspace, tmp_path):
    training_times = make_burst_timestamps("2011-04-18", "2011-05-17", HOUR_SECONDS, rows=55)
    store_redd(
        tmp_path,
        [1],
        np.r_[training_times, make_burst_timestamps("2011-05-17", "2011-05-25", 12 * HOUR_SECONDS, rows=12)],
    )
    for suite, settings in (("nilmbench-board", {}), ("nilmbench-2026", {"only": "T1 REDD", "period": "60s"})):
        results = run_suite(suite, empty_workspace, **settings).results.query("appliance == 'fridge'")
        assert not results["comparable"].any()
        assert results["not_comparable"].str.contains("redd house 1 has 168 rows of the fridge where").all()


def test_missing_house_is_not_comparable(empty_workspace, tmp_path):
    store_redd(tmp_path, [1, 2, 3, 5, 6], make_burst_timestamps("2011-04-18", "2011-05-10", 3 * HOUR_SECONDS))
    results = run_suite("leave-one-out-redd", empty_workspace, if_missing="stop", models="zero").results
    assert set(results["not_comparable"]) == {"REDD house 4 is not stored"}


def test_longer_training_is_not_comparable(empty_workspace, tmp_path):
    store_redd(tmp_path, [1], make_burst_timestamps("2011-04-18", "2011-05-25", HOUR_SECONDS, rows=55))
    sweep = run_suite("nilmbench-board", empty_workspace, training={"epochs": 50})
    assert set(sweep.results["not_comparable"]) == {
        f"the study trains with epochs=50, and the suite allows 3; {SMOKE_REASON}"
    }


def test_smoke_runs_are_not_comparable(empty_workspace, tmp_path):
    store_redd(tmp_path, [1], make_burst_timestamps("2011-04-18", "2011-05-25", HOUR_SECONDS, rows=55))
    report, tables = read_report(run_suite("nilmbench-board", empty_workspace))
    assert tables["coverage"]["Why not"].tolist() == [SMOKE_REASON]
    assert set(tables["published"]["Published scope"]) == {"smoke"}
    assert "smoke runs" in report.headline.title
    assert not any("lowest published" in finding or "no better" in finding for finding in report.findings)


def test_budget_applies_per_network(empty_workspace):
    for house in (1, 2):
        nilmbench.convert(make_house_frame(0.5, seed=house), name="home", house=house)
    task = {"appliances": "fridge", "train": {"dataset": "home", "house": 1}, "test": {"dataset": "home", "house": 2}}
    models = ["mean", {"use": "dae", "name": "long", "training": {"epochs": 2}}]
    budget = {"epochs": 1, "epoch_rows": 32}
    sweep = run_suite(
        "disaggregate", empty_workspace, tasks=[task], if_missing="adapt", training=budget, window_rows=9, models=models
    )
    assert sweep.results.set_index("model")["not_comparable"].fillna("").to_dict() == {
        "zero": "",
        "mean": "",
        "long": "long trains with epochs=2, and the suite allows 1",
    }


def test_historical_scores_are_not_comparable(empty_workspace, tmp_path):
    write_public_house(
        tmp_path / "uk",
        "ukdale",
        1,
        make_burst_timestamps("2013-03-31", "2013-05-28", HOUR_SECONDS, rows=40),
        simulated=False,
    )
    nilmbench.convert(tmp_path / "uk", name="ukdale")
    sweep = run_suite("nilmbench-2026", empty_workspace, only="T1 UK-DALE", period="60s", models="zero")
    assert set(sweep.results["not_comparable"]) == {"the published figures are from an earlier form of the task"}
    assert set(read_report(sweep)[1]["published"]["Published scope"]) == {"historical"}


def test_findings_use_published_full_runs(empty_workspace):
    for house in (1, 2):
        nilmbench.convert(make_house_frame(0.5, seed=house), name="home", house=house)
    table = {"source": "a paper", "period": "60s", "metric": "mae", "appliances": "fridge"}
    task = {"appliances": "fridge", "train": {"dataset": "home", "house": 1}, "test": {"dataset": "home", "house": 2}}
    task["published"] = [table | {"models": {"good": 1, "bad": 500}}]
    findings = read_report(run_suite("disaggregate", empty_workspace, tasks=[task]))[0].findings
    assert "Of 2 comparable published MAEs, 1 are no better" in " ".join(findings)
