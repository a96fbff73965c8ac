"""Files of format 1 still open, report and predict. The scripts in format_1/ wrote them from simulated data."""

import tarfile

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from sklearn.ensemble import RandomForestRegressor
from test_format_2 import RENAMED_LABELS

import nilmbench
from nilmbench.models.persistence import migration, saved_model

# By sweep and table, the columns that must not change. None: all of them.
# The methods of the p-values and of the intervals over several seeds have changed since.
STABLE_COLUMNS = {
    "watts": {
        "summary": ["Task", "Model", "MAE (W)"],
        "ranking": ["Task", "Model", "MAE (W)"],
        "scores": ["Protocol", "Appliance", "Model", "MAE (W)", "RMSE (W)", "SAE", "NDE", "F1", "Training (s)"],
    },
    "states": {"ranking": ["Task", "Model", "Appliance F1", "95% interval"]}
    | dict.fromkeys(("summary", "table3", "table4", "table5", "table6", "table8", "table9")),
    "images": dict.fromkeys(("summary", "table2", "table3", "table4", "table5", "runs")),
}


def extract_archive(name, directory):
    with tarfile.open(ROOT / "tests" / "compatibility" / "format_1" / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def stored_files(tmp_path_factory):
    return extract_archive("written", tmp_path_factory.mktemp("format_1"))


def test_dataset_keeps_its_metadata(stored_files):
    [house] = nilmbench.datasets(store=stored_files / "store").itertuples()
    assert (house.dataset, house.house, house.simulated, len(house.appliances)) == ("small", 2, True, 13)
    assert house.hash in (stored_files / "store" / "small" / "manifest.json").read_text()


def test_dataset_keeps_its_readings(stored_files):
    mains = nilmbench.load(
        "small", channels="aggregate", end="2013-01-01 06:00", period="60s", store=stored_files / "store"
    )
    assert mains.dropna()["aggregate"].tolist() == pytest.approx(pd.read_csv(stored_files / "mains.csv")["aggregate"])


@pytest.mark.parametrize("sweep", STABLE_COLUMNS)
def test_sweep_reports_same_numbers(stored_files, tmp_path, sweep):
    tables = stored_files / sweep / "tables"
    expected_tables = {name: pd.read_csv(tables / f"{name}.csv") for name in STABLE_COLUMNS[sweep]}
    assert not nilmbench.report(stored_files / sweep, workspace=tmp_path).warnings
    for name, stored_table in expected_tables.items():
        expected = stored_table.replace(RENAMED_LABELS).rename(columns=RENAMED_LABELS)
        columns = STABLE_COLUMNS[sweep][name] or list(expected)
        pd.testing.assert_frame_equal(pd.read_csv(tables / f"{name}.csv")[columns], expected[columns])
    assert "Simulated data" in (stored_files / sweep / "report.html").read_text()


def test_sweep_gains_leaderboard(stored_files, tmp_path):
    leaderboard = nilmbench.report(
        stored_files / "watts", out=tmp_path / "out", workspace=tmp_path
    ).content.headline.frame
    mae = pd.read_parquet(stored_files / "watts" / "results.parquet").groupby(["protocol", "model"])["mae"].mean()
    skill = leaderboard.set_index(["Task", "Model"])["Skill"]
    assert skill["transfer", "context"] == pytest.approx(1 - mae["transfer", "context"] / mae["transfer", "zero"])


@pytest.mark.parametrize(("archive", "model_count"), [("written", 8), ("estimators", 5)])
def test_models_predict_same_values(archive, model_count, tmp_path):
    stored_files = extract_archive(archive, tmp_path / archive)
    expected_paths = sorted((stored_files / "expected").glob("*.csv"))
    assert len(expected_paths) >= model_count
    for path in expected_paths:
        sweep, model = path.stem.split("-", 1)
        actual = nilmbench.predict(
            stored_files / sweep / "models" / model, stored_files / "mains.csv", workspace=tmp_path
        )
        expected = pd.read_csv(path, index_col="time", parse_dates=True)
        assert (actual.index == expected.index).all(), path.stem
        assert np.allclose(actual, expected, rtol=1e-4, atol=1e-3), path.stem


def test_current_part_is_not_migrated():
    part = saved_model.serialize_part(
        RandomForestRegressor(2, categorical_features=[0]).fit(np.arange(3)[:, None], [3, 1, 2])
    )
    assert migration.migrate_part(part) is part
