"""The OPM study, end to end on a real cluster."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import make_house_frame
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core.workspace import Workspace
from nilmbench.tracking.mlflow_client import open_client


@pytest.fixture(scope="module")
def default_sweep(run_ray_sweep):
    return run_ray_sweep("redd-opm", thresholds=[0, 50], features="mains")


def test_default_sweep_runs_all_variants(default_sweep):
    counts = default_sweep.results.query("model != 'majority'").groupby("protocol").size().to_dict()
    assert counts == {"paper": 28, "shuffled": 14, "chronological": 29}
    assert default_sweep.failed == 0
    assert default_sweep.results["simulated"].all()
    assert not default_sweep.warnings


def test_context_is_best_on_unseen_rows(default_sweep):
    scores = default_sweep.results.query("protocol == 'chronological' and window and threshold == 0").set_index(
        "model"
    )["appliance_f1"]
    assert scores.idxmax() == "context"


def test_all_tables_and_figures_are_written(default_sweep):
    names = {path.name for path in default_sweep.folder.rglob("*")}
    assert {f"table{number}.{extension}" for number in range(4, 10) for extension in ("csv", "md", "tex")} <= names
    assert {f"figure{number}.{extension}" for number in range(1, 8) for extension in ("png", "pdf")} <= names


def test_report_flags_simulated_data(default_sweep):
    report = (default_sweep.folder / "report.html").read_text()
    assert "Simulated data" in report
    assert "differs from the paper" in report


def test_table7_names_implementations(default_sweep):
    assert set(pd.read_csv(default_sweep.folder / "tables" / "table7.csv")["Implementation"]) == {
        "nilmbench",
        "scikit-learn",
    }


def test_result_matches_sklearn_script(default_sweep, populated_workspace):
    table = nilmbench.load("redd", workspace=populated_workspace).dropna()
    labels = np.unique(table.iloc[:, 2:] > 0, axis=0, return_inverse=True)[1]
    is_retained = np.bincount(labels)[labels] >= 50
    train, test, y_train, y_test = train_test_split(
        table.iloc[:, :2].to_numpy()[is_retained], labels[is_retained], test_size=0.2, random_state=0
    )
    y_pred = KNeighborsClassifier(10, weights="distance", metric="cityblock").fit(train, y_train).predict(test)
    [row] = default_sweep.results.query(
        "model == 'KNN-CB' and protocol == 'paper' and not window and threshold == 50"
    ).itertuples()
    assert (row.classes, row.train_rows, row.test_rows) == (len(set(labels[is_retained])), len(train), len(test))
    assert row.macro_f1 == pytest.approx(f1_score(y_test, y_pred, average="macro"), abs=1e-3)
    saved = pd.read_parquet(default_sweep.folder / "predictions" / "paper-no_windows-threshold_50-seed0.parquet")
    assert row.macro_f1 == pytest.approx(f1_score(saved["truth"], saved["KNN-CB"], average="macro"))


def test_strict_protocols_keep_all_test_rows(default_sweep):
    assert default_sweep.results.query("protocol != 'paper'")["test_rows"].nunique() == 1


def test_tables_4_and_5_match_results(default_sweep):
    f1 = default_sweep.results.query("model == 'RF' and protocol == 'paper'").set_index(["window", "threshold"])[
        "macro_f1"
    ]
    table4, table5 = (
        pd.read_csv(default_sweep.folder / "tables" / f"table{number}.csv").query("Algorithm == 'RF'")
        for number in (4, 5)
    )
    assert table4["Macro F1"].tolist() == pytest.approx([f1[False, 50], f1[True, 50]])
    assert table4["Published F1"].tolist() == [0.69, 0.97]
    assert table5["Macro F1 (%)"].tolist() == pytest.approx(
        [100 * (f1[True, 50] / f1[False, threshold] - 1) for threshold in (0, 50)]
    )


def test_mlflow_logging_is_idempotent(default_sweep, populated_workspace):
    nilmbench.report(default_sweep.folder, workspace=populated_workspace)
    client = open_client(Workspace.from_paths(populated_workspace))
    sweep_id = json.loads((default_sweep.folder / "provenance.json").read_text())["id"]
    runs = client.search_runs(
        [client.get_experiment_by_name("redd-opm").experiment_id], f"tags.`nilmbench.sweep` = '{sweep_id}'"
    )
    assert len(runs) == len(default_sweep.results) + 1
    runs = {run.data.tags["nilmbench.result"]: run for run in runs}
    assert {"report.html", "tables", "figures"} <= {
        artifact.path for artifact in client.list_artifacts(runs["sweep"].info.run_id)
    }
    for row in default_sweep.results.itertuples():
        run = runs[row.id]
        assert run.data.tags["mlflow.parentRunId"] == runs["sweep"].info.run_id
        assert run.info.status == "FINISHED"
        assert (run.data.params["model"], run.data.metrics[f"{row.protocol}/macro_f1"]) == (
            row.model,
            pytest.approx(row.macro_f1),
        )
        assert run.inputs.dataset_inputs[0].dataset.name == "redd house 1"


def test_only_uncached_or_corrupt_trials_are_computed(run_serial_sweep, tmp_path):
    nilmbench.convert(make_house_frame(), name="d", workspace=tmp_path)
    settings = {"workspace": tmp_path, "protocols": "paper", "window": True, "thresholds": [0]}
    first = run_serial_sweep("redd-opm", models="NB", **settings)
    assert (first.computed, run_serial_sweep("redd-opm", models="NB", **settings).computed) == (2, 0)
    assert run_serial_sweep("redd-opm", models="NB,ET", dry_run=True, **settings).results["cached"].tolist() == [
        True,
        False,
        True,
    ]
    assert (
        run_serial_sweep("redd-opm", models="NB,ET", **settings | {"thresholds": [0, 1, 2]}).computed == 1
    )  # 1 and 2 drop no class
    for entry in (tmp_path / "cache").iterdir():
        content = bytearray(entry.read_bytes())
        content[200] ^= 1
        entry.write_bytes(content)
    repeated = run_serial_sweep("redd-opm", models="NB", **settings)
    assert repeated.computed == 2
    assert repeated.results["macro_f1"].equals(first.results["macro_f1"])


@pytest.fixture(scope="module")
def auto_sweep(run_serial_sweep):
    return run_serial_sweep(
        "redd-opm",
        "home",
        1,
        models="CART",
        thresholds=["5000 opm"],
        seeds=[0, 1, 2],
        windows="auto",
        protocols="paper",
        window=True,
    )


def test_opm_threshold_is_converted_to_rows(auto_sweep):
    assert set(auto_sweep.results["threshold"]) == {22}


def test_several_seeds_give_intervals(auto_sweep):
    assert pd.read_csv(auto_sweep.folder / "tables" / "ranking.csv")["95% interval"].str.contains(" to ").all()


def test_auto_windows_are_derived(auto_sweep):
    assert pd.read_csv(auto_sweep.folder / "tables" / "table3.csv")["Lower (W)"].tolist() == [60, 1200]


def test_windows_file_reproduces_scores(auto_sweep, run_serial_sweep):
    repeated = run_serial_sweep(
        auto_sweep.folder / "windows.yaml", models="CART", thresholds=22, protocols="paper", window=True
    )
    assert repeated.results["macro_f1"][0] == auto_sweep.results["macro_f1"][0]


def test_saved_classifier_reproduces_predictions(default_sweep, populated_workspace, tmp_path):
    saved = pd.read_parquet(default_sweep.folder / "predictions" / "chronological-windows-seed0.parquet").set_index(
        "time"
    )
    mains = nilmbench.load("redd", channels=[1, 2], workspace=populated_workspace).loc[saved.index]
    # One reading in each bin of the model's grid, so that the rows are the sweep's.
    mains = mains.set_axis(pd.date_range("2020-01-01", periods=len(mains), freq="3s", tz="UTC"))
    for name in ("KNN", "RF", "CART"):
        nilmbench.predict(default_sweep.folder / "models" / name, mains, tmp_path / "out.parquet", workspace=tmp_path)
        states = pd.read_parquet(tmp_path / "out.parquet")
        assert (
            states["refrigerator"].astype(bool).tolist()
            == saved[f"{name}, threshold 50"].str.contains("refrigerator").tolist()
        )


def test_saved_model_requires_both_mains_legs(default_sweep, populated_workspace, tmp_path):
    mains = nilmbench.load("redd", channels=[1, 2], workspace=populated_workspace).dropna()
    mains = mains.set_axis(pd.date_range("2020-01-01", periods=len(mains), freq="3s", tz="UTC"))
    with pytest.raises(NilmbenchError, match="needs 2 mains channels"):
        nilmbench.predict(
            default_sweep.folder / "models" / "context", mains["mains_1"], tmp_path / "out.csv", workspace=tmp_path
        )


def test_summed_channels_are_one_appliance(run_serial_sweep, populated_workspace):
    settings = {"models": "NB", "protocols": "chronological", "window": True, "thresholds": 0}
    result = run_serial_sweep(
        "redd-opm", channels=["sum(oven)", "fridge"], windows={"sum(oven)": [1000, None]}, **settings
    )
    y_true = pd.read_parquet(result.folder / "predictions" / "chronological-windows-seed0.parquet").set_index("time")[
        "truth"
    ]
    watts = nilmbench.load("redd", workspace=populated_workspace).loc[y_true.index]
    assert (
        y_true.str.contains("oven_3+oven_4", regex=False).tolist()
        == (watts["oven_3"] + watts["oven_4"] >= 1000).tolist()
    )
    assert pd.read_csv(result.folder / "tables" / "table3.csv")["Lower (W)"].tolist() == [1000, 175]


def test_ambiguous_dataset_raises(empty_workspace):
    for name in "ab":
        nilmbench.convert(make_house_frame(0.1), name=name)
    with pytest.raises(NilmbenchError, match=r"a, b\. Choose one with --dataset"):
        nilmbench.sweep("redd-opm")


def test_threshold_above_every_class_raises(run_serial_sweep):
    with pytest.raises(NilmbenchError, match="leaves no class"):
        run_serial_sweep("redd-opm", thresholds=[0, 25000], dry_run=True)
