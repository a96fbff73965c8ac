"""Models and their predictions are independent of the test set's submeter readings."""

import io
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
from conftest import make_house_frame

import nilmbench

SPLIT_DATE = "2024-03-05"
ALTERED_COLUMNS = {
    "original": [],
    "altered_submeters": ["fridge", "kettle"],
    "altered_all": ["mains", "fridge", "kettle"],
}
OPM_SETTINGS = {"models": ["KNN", "RF", "context"], "windows": "auto", "thresholds": 20, "window": True}
CNN_SETTINGS = {
    "appliances": ["fridge", "kettle"],
    "backbones": "mobilenet_v2",
    "heads": 1,
    "epochs": [1, 2, 3],
    "images": [10, 3],
    "train": [None, SPLIT_DATE],
    "test": [SPLIT_DATE, None],
}
BLIND_SETTINGS = {"epochs": 2, "optimizers": "adam", "blind_window": "1h", "blind_windows": [20, 8]}


@pytest.fixture(scope="module")
def altered_workspace(tmp_path_factory):
    """A dataset for each key of ALTERED_COLUMNS. Those columns differ in house 2 and on the last day of house 1."""
    workspace = tmp_path_factory.mktemp("altered")
    spikes = 30 * (np.arange(1440) % 7 == 0)[:, None]
    for name, columns in ALTERED_COLUMNS.items():
        for house, frame, start in ((1, make_house_frame(5), SPLIT_DATE), (2, make_house_frame(1, seed=5), "2024")):
            frame.loc[start:, columns] = frame.loc[start:, columns].to_numpy()[::-1] * 1.5 + spikes
            nilmbench.convert(frame, name=name, house=house, workspace=workspace)
    return workspace


@pytest.mark.parametrize(
    ("study", "settings"),
    [
        ("redd-opm", OPM_SETTINGS | {"protocols": ["chronological", "blocked"], "test_house": None}),
        ("redd-opm", OPM_SETTINGS | {"protocols": ["transfer"], "dates": [None, SPLIT_DATE]}),
        ("disaggregate", {"models": ["mean", "co", "context"], "protocols": ["chronological", "blocked"]}),
        ("cnn-grid", CNN_SETTINGS | BLIND_SETTINGS | {"protocols": ["blind", "blocked"]}),
    ],
    ids=["opm", "opm-transfer", "disaggregate", "cnn"],
)
def test_predictions_ignore_test_submeters(run_serial_sweep, altered_workspace, study, settings):
    settings = {"test_house": 2, "folds": 2} | settings
    original_sweep = run_serial_sweep(study, "original", 1, workspace=altered_workspace, **settings)
    altered_sweep = run_serial_sweep(study, "altered_submeters", 1, workspace=altered_workspace, **settings)
    assert original_sweep.failed == altered_sweep.failed == 0
    assert set(original_sweep.results["protocol"]) >= set(settings["protocols"])
    for path in (original_sweep.folder / "predictions").iterdir():
        original = pd.read_parquet(path).astype(str)
        altered = pd.read_parquet(altered_sweep.folder / "predictions" / path.name).astype(str)
        is_truth = original.columns.str.startswith("truth")
        # `blocked` scores the training part, which is not altered.
        assert original.loc[:, is_truth].equals(altered.loc[:, is_truth]) == path.name.startswith("blocked")
        assert (~is_truth).sum() > 2
        assert original.loc[:, ~is_truth].equals(altered.loc[:, ~is_truth])


def read_weights(path):
    arrays = []
    with h5py.File(io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5"))) as file:
        file.visititems(lambda name, node: arrays.append(node[()].ravel()) if isinstance(node, h5py.Dataset) else None)
    return np.concatenate(arrays)


@pytest.fixture(scope="module")
def cnn_sweeps(run_serial_sweep, altered_workspace):
    settings = CNN_SETTINGS | {"protocols": ["paper", "equal"]}
    return [
        run_serial_sweep("cnn-grid", name, 1, workspace=altered_workspace, **settings)
        for name in ("original", "altered_all")
    ]


def test_cnn_weights_ignore_test_period(cnn_sweeps):
    original_sweep, altered_sweep = cnn_sweeps
    assert altered_sweep.computed > 0
    assert set(original_sweep.results["test_set"]) != set(altered_sweep.results["test_set"])
    head_paths = sorted((original_sweep.folder / "heads").iterdir())
    assert len(head_paths) == 7
    for path in head_paths:
        assert np.array_equal(read_weights(path), read_weights(altered_sweep.folder / "heads" / path.name))


def test_ensemble_members_ignore_test_period(cnn_sweeps):
    original_members, altered_members = (sweep.results["members"] for sweep in cnn_sweeps)
    assert original_members.count() == 4
    assert original_members.equals(altered_members)
