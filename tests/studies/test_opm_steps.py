"""The default features, Table 3's exclusive bounds, and the steps from the published score to unseen data."""

import json

import numpy as np
import pandas as pd
import pytest

import nilmbench
from nilmbench.core.workspace import Workspace
from nilmbench.studies.redd_opm.submeter_statistics import build_table1_frame
from nilmbench.tracking.mlflow_client import open_client

PROTOCOLS = ["paper", "paper-no-time", "shuffled", "chronological"]
SETTINGS = {"models": ["NB", "KNN-CB"], "window": True, "thresholds": 50}


@pytest.fixture(scope="module")
def default_sweep(run_serial_sweep):
    return run_serial_sweep("redd-opm", **SETTINGS)


def test_only_paper_protocol_uses_timestamp_by_default(default_sweep):
    features = default_sweep.results.groupby("protocol")["features"].agg(set).to_dict()
    assert features == {protocol: {"mains"} for protocol in PROTOCOLS} | {"paper": {"mains+time"}}


def test_paper_no_time_equals_paper_with_explicit_mains(default_sweep, run_serial_sweep):
    explicit = run_serial_sweep("redd-opm", features="mains", **SETTINGS).results
    assert set(explicit["features"]) == {"mains"}
    assert "paper-no-time" not in set(explicit["protocol"])
    columns = ["model", "classes", "train_rows", "test_rows", "macro_f1"]
    actual = default_sweep.results.query("protocol == 'paper-no-time'")[columns]
    assert actual.to_numpy().tolist() == explicit.query("protocol == 'paper'")[columns].to_numpy().tolist()


def test_explicit_timestamp_applies_to_every_protocol(run_serial_sweep):
    results = run_serial_sweep("redd-opm", features="mains+time", **SETTINGS).results
    assert set(results["features"]) == {"mains+time"}
    assert set(results["protocol"]) == {"paper", "shuffled", "chronological"}


def get_step_scores(sweep):
    return sweep.results.query("model == 'KNN-CB'").set_index("protocol")["macro_f1"][PROTOCOLS].tolist()


def test_report_shows_each_step(default_sweep, populated_workspace):
    expected = get_step_scores(default_sweep)
    table = pd.read_csv(default_sweep.folder / "tables" / "steps.csv")
    assert table["Published macro F1"][0] == 0.98
    assert table["Protocol"][1:].tolist() == PROTOCOLS
    assert table["Macro F1"][1:].tolist() == pytest.approx(expected)
    assert f"{expected[1]:.2f} without the timestamp" in (default_sweep.folder / "report.html").read_text()


def test_mlflow_shows_each_step(default_sweep, populated_workspace):
    expected = get_step_scores(default_sweep)
    client = open_client(Workspace.from_paths(populated_workspace))
    sweep_id = json.loads((default_sweep.folder / "provenance.json").read_text())["id"]
    query = f"tags.`nilmbench.sweep` = '{sweep_id}' and tags.`nilmbench.result` = 'sweep'"
    [parent] = client.search_runs([client.get_experiment_by_name("redd-opm").experiment_id], query)
    assert [parent.data.metrics[f"{protocol}/macro_f1"] for protocol in PROTOCOLS] == pytest.approx(expected)
    assert "without the timestamp" in parent.data.tags["mlflow.note.content"]


def test_only_published_bounds_are_exclusive(run_serial_sweep, tmp_path):
    source = nilmbench.simulate(tmp_path / "redd", "redd", 0.05, channels=5)
    fridge = np.loadtxt(source / "channel_5.dat")
    fridge[:, 1] = np.resize([175, 176, 499, 500, 0], len(fridge))  # Table 3 has 175 to 500
    np.savetxt(source / "channel_5.dat", fridge, "%d")
    nilmbench.convert(source, name="redd", workspace=tmp_path)
    settings = {"models": "NB", "protocols": "chronological", "window": True, "thresholds": 0, "workspace": tmp_path}

    def get_on_watts(sweep):
        truth = pd.read_parquet(sweep.folder / "predictions" / "chronological-windows-seed0.parquet")
        watts = nilmbench.load("redd", channels=5, workspace=tmp_path).iloc[:, 0]
        return set(watts[truth["time"][truth["truth"].str.contains("refrigerator")]])

    published = run_serial_sweep("redd-opm", **settings)
    assert get_on_watts(published) == {176, 499}
    assert pd.read_csv(published.folder / "tables" / "table3.csv").iloc[-1].tolist()[2:5] == [175, 500, "excluded"]
    assert get_on_watts(run_serial_sweep(published.folder / "windows.yaml", **settings)) == {176, 499}
    assert get_on_watts(run_serial_sweep("redd-opm", windows={"fridge": [175, 500]}, **settings)) == {
        175,
        176,
        499,
        500,
    }


def test_table1_rounds_halves_up():
    columns = {"Channel": [3, 4, 5], "Appliance": list("abc"), "Mean (W)": [2.5, 2.49, np.nan]}
    assert build_table1_frame(columns, False)["Mean (W)"].tolist() == [3, 2, pd.NA]
