"""Files of release 0.2.0 still open, report and predict. format_2/make.py wrote them from simulated data."""

import json
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import nilmbench
from nilmbench.data.store import manifest
from nilmbench.models.persistence.saved_classes import LEGACY_PACKAGE, SAVED_CLASSES
from nilmbench.models.persistence.saved_model import open_saved_model

# By sweep and table, the columns that must not change. None: all of them.
STABLE_COLUMNS = {
    "watts": {"scores": ["Appliance", "Model", "MAE (W)", "RMSE (W)", "SAE", "NDE", "F1"]},
    "states": dict.fromkeys(("table3", "table4", "table5", "table6", "table8", "table9")),
    "images": dict.fromkeys(("table2", "table3", "table4", "table5", "runs")),
}
# Labels of the CNN study's tables that later releases changed.
RENAMED_LABELS = {"best single model": "selected single model", "p against best single": "p against selected"}


@pytest.fixture(scope="module")
def stored_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_2")
    with tarfile.open(ROOT / "tests" / "compatibility" / "format_2" / "written.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def test_power_dataset_loads(stored_files):
    mains = nilmbench.load(
        "small", channels="aggregate", end="2013-01-01 06:00", period="60s", store=stored_files / "store"
    )
    expected = pd.read_csv(stored_files / "mains.csv")["aggregate"]
    assert mains.dropna()["aggregate"].tolist() == pytest.approx(expected)


def test_energy_dataset_loads_with_gaps(stored_files):
    actual = nilmbench.load("energy", period="5min", store=stored_files / "store")
    expected = pd.read_csv(stored_files / "energy.csv", index_col="time")
    assert expected.isna().any(axis=None)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("dataset", ["small", "energy"])
def test_manifest_round_trip_keeps_every_key(stored_files, dataset):
    content = (stored_files / "store" / dataset / "manifest.json").read_bytes()
    houses = manifest.decode_manifest(content, "", dataset, "")
    assert json.loads(manifest.encode_manifest(houses)) == json.loads(content)


@pytest.mark.parametrize("sweep", STABLE_COLUMNS)
def test_sweep_reports_same_numbers(stored_files, tmp_path, sweep):
    tables = stored_files / sweep / "tables"
    expected_tables = {name: pd.read_csv(tables / f"{name}.csv") for name in STABLE_COLUMNS[sweep]}
    assert not nilmbench.report(stored_files / sweep, workspace=tmp_path).warnings
    for name, stored_table in expected_tables.items():
        expected = stored_table.replace(RENAMED_LABELS).rename(columns=RENAMED_LABELS)
        columns = STABLE_COLUMNS[sweep][name] or list(expected)
        pd.testing.assert_frame_equal(pd.read_csv(tables / f"{name}.csv")[columns], expected[columns])


@pytest.mark.parametrize(("sweep", "model_count"), [("watts", 14), ("states", 9), ("images", 1)])
def test_models_predict_same_values(stored_files, tmp_path, sweep, model_count):
    models = sorted((stored_files / sweep / "models").iterdir())
    assert len(models) == model_count
    for model in models:
        if model.name == "TorchRegressor":
            pytest.importorskip("torch")
        trust = [str(path) for path in model.glob("code/user_models.py")]
        loaded_model = model
        if model.name.startswith("anyhome"):
            # The release recognised this mains as its training house. `predict` now assumes another house.
            loaded_model = open_saved_model(model, trust)
            del loaded_model.parts[0].networks_["other"]
        actual = nilmbench.predict(loaded_model, stored_files / "mains.csv", trust=trust, workspace=tmp_path)
        expected = pd.read_csv(stored_files / "expected" / f"{sweep}-{model.name}.csv", index_col=0, parse_dates=True)
        assert (actual.index == expected.index).all()
        assert np.allclose(actual, expected, rtol=1e-4, atol=1e-2), model.name


def test_fixtures_cover_every_format_2_class(stored_files):
    class_paths = set()
    for part in stored_files.glob("*/models/*/*.skops"):
        with zipfile.ZipFile(part) as archive:
            json.loads(
                archive.read("schema.json"),
                object_hook=lambda node: class_paths.add(f"{node.get('__module__')}.{node.get('__class__')}"),
            )
    expected = {
        f"{LEGACY_PACKAGE}.{entry.legacy_path}"
        for entry in SAVED_CLASSES
        if entry.legacy_path and not entry.stored_name.startswith("format_1")
    }
    assert {path for path in class_paths if path.startswith("nilmbench")} == expected
