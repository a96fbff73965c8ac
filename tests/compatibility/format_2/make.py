"""Write written.tar.xz when run with nilmbench 0.2.0 (026e5c4) in an empty directory. All its data is simulated.

The archive holds a store, one sweep of each study, a saved model of every class, and what that release predicted.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd

import nilmbench
from nilmbench.models import saved

USER_CODE = """
import numpy as np
from torch import nn


class TorchRegressor(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.dense = nn.Linear(input_shape[0], outputs)

    def forward(self, mains):
        return self.dense(mains)


class MainsFraction:
    takes = "series"

    def fit(self, train, validation):
        self.fractions = np.nanmean(train.targets, axis=0) / train.mains.mean()

    def predict(self, series):
        return series.mains * self.fractions
"""
LOCATIONS = {"workspace": "workspace", "store": "store"}
SHARED_SETTINGS = {"dataset": "ukdale", "house": 1, "workspace": "workspace", "period": "60s", "serial": True}


def keras_classifier(input_shape, outputs):
    import keras

    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(outputs, "softmax")])


def write_store():
    nilmbench.convert(nilmbench.simulate("raw", "ukdale", 0.5, house=2, channels=14), name="small", **LOCATIONS)
    times = pd.date_range("2024-03-01", periods=96, freq="15min", tz="UTC", name="time")
    energy = pd.DataFrame(
        {"mains (kWh)": 0.05 + np.arange(96) % 7 / 100, "fridge (kWh)": np.arange(96) % 3 / 100}, times
    )
    nilmbench.convert(energy.drop(times[40:50]), name="energy", **LOCATIONS)
    mains = nilmbench.load("small", channels="aggregate", end="2013-01-01 06:00", period="60s", **LOCATIONS)
    mains.dropna().to_csv("mains.csv")
    nilmbench.load("energy", period="5min", **LOCATIONS).to_csv("energy.csv")


def run_sweeps():
    for house in (1, 2):  # these stay out of the archive
        raw = nilmbench.simulate(f"raw{house}", "ukdale", 3, house=house, channels=14)
        nilmbench.convert(raw, name="ukdale", workspace="workspace")
    Path("user_models.py").write_text(USER_CODE)
    watts_models = [
        "mean",
        "co",
        "fhmm",
        {"use": "context", "params": {"trees": 5}},
        {"use": "anyhome", "params": {"steps": 60, "width": 8}},
        {"use": "seq2point", "params": {"units": 2, "window_rows": 35}},
        {"use": "tcn", "params": {"levels": 2, "filters": 4}},
        {"use": "nilmformer", "params": {"width": 16, "depth": 1, "heads": 2}},
        {"use": "sklearn.linear_model.Ridge", "grid": {"alpha": [1, 100]}},
        {"use": "sklearn.ensemble.HistGradientBoostingRegressor", "params": {"max_iter": 3}},
        {"use": "user_models.py:TorchRegressor", "training": {"epochs": 1}},
        "user_models.py:MainsFraction",
    ]
    watts = {"appliances": "fridge", "window_rows": 9, "test_house": 2, "training": {"epochs": 1, "epoch_rows": 512}}
    nilmbench.sweep("disaggregate", out="watts", models=watts_models, **watts, **SHARED_SETTINGS)
    states_models = [
        "CART",
        "ET",
        "KNN",
        "KNN-CB",
        "LDA",
        "NB",
        {"use": "RF", "params": {"n_estimators": 3}},
        "context",
    ]
    states_models.append({"use": keras_classifier, "training": {"epochs": 1}})
    states = {"channels": ["fridge", "htpc"], "thresholds": [0, 50], "window": True, "protocols": "paper,chronological"}
    nilmbench.sweep("redd-opm", out="states", models=states_models, **states, **SHARED_SETTINGS)
    images = {"appliances": ["fridge", "kettle"], "backbones": "mobilenet_v2", "heads": 1, "epochs": [1, 2]}
    images |= {"images": [4, 2], "train": [None, "2013-01-03"], "test": None, "blind_window": "1h"}
    nilmbench.sweep("cnn-grid", out="images", blind_windows=[8, 4], **images, **SHARED_SETTINGS)


def shrink_backbone(model_directory):
    """Replace the backbone's 9 MB of weights with a repeating pattern, which compresses."""
    [model] = saved.load(model_directory).parts
    classifier = getattr(model, "estimator", model)
    pattern = np.random.default_rng(0).uniform(0.01, 0.1, 61).astype(np.float32)
    classifier.weights = {name: np.resize(pattern, array.shape) for name, array in classifier.weights.items()}
    (model_directory / "part-0.skops").write_bytes(saved.dump(model, compress=False))


def write_expected_predictions(sweep):
    for model in Path(sweep).glob("models/*"):
        if sweep == "images":
            shrink_backbone(model)
        trust = [str(path) for path in model.glob("code/user_models.py")]
        output = Path("expected", f"{sweep}-{model.name}.csv")
        nilmbench.predict(model, "mains.csv", output, trust=trust, workspace="workspace")


if __name__ == "__main__":
    write_store()
    run_sweeps()
    for sweep in ("watts", "states", "images"):
        for name in ("figures", "heads"):
            shutil.rmtree(Path(sweep, name), ignore_errors=True)
        for path in (Path(sweep, "report.html"), *Path(sweep).glob("tables/*.md"), *Path(sweep).glob("tables/*.tex")):
            path.unlink()
        write_expected_predictions(sweep)
    with tarfile.open("written.tar.xz", "w:xz") as archive:
        for name in ("store", "watts", "states", "images", "mains.csv", "energy.csv", "expected"):
            archive.add(name)
