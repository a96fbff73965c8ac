"""Writes written.tar.xz when it is run with nilmbench 0.1.0 (b18fa97) in an empty folder. All its data is simulated."""

import shutil
import tarfile
from pathlib import Path

import nilmbench


def network(input_shape, outputs):
    import keras

    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(4, "relu"), keras.layers.Dense(outputs)])


if __name__ == "__main__":
    here = {"workspace": "workspace", "store": "store"}
    nilmbench.convert(nilmbench.simulate("raw", "ukdale", 0.5, house=2, channels=14), name="small", **here)
    mains = nilmbench.load("small", channels="aggregate", end="2013-01-01 06:00", period="60s", **here).dropna()
    mains.to_csv("mains.csv")
    for house in (1, 2):  # these stay out of the archive
        raw = nilmbench.simulate(f"raw{house}", "ukdale", 3, house=house, channels=14)
        nilmbench.convert(raw, name="ukdale", workspace="workspace")
    shared = {"dataset": "ukdale", "house": 1, "workspace": "workspace", "period": "60s"}
    own = {"use": network, "training": {"epochs": 2}}
    watts = {"appliances": "fridge", "window_rows": 5, "test_house": 2, "protocols": "chronological", "seeds": [0, 1]}
    nilmbench.sweep("disaggregate", out="watts", models=["mean", "co", "context", own], **watts, **shared)
    states = {"channels": ["fridge", "htpc"], "thresholds": [0, 50], "window": True, "protocols": "paper,chronological"}
    nilmbench.sweep("redd-opm", out="states", models=["CART", "NB", "RF"], **states, **shared)
    images = {"appliances": ["fridge", "kettle"], "backbones": "mobilenet_v2", "heads": 1, "epochs": [1, 2]}
    images |= {"images": [4, 2], "train": [None, "2013-01-03"], "test": None, "protocols": "paper"}
    nilmbench.sweep("cnn-grid", out="images", **images, **shared)
    for sweep in ("watts", "states", "images"):
        for name in ("figures", "heads", "models/context-seed1", "models/network-seed1"):
            shutil.rmtree(Path(sweep, name), ignore_errors=True)
        for path in (Path(sweep, "report.html"), *Path(sweep).glob("tables/*.md"), *Path(sweep).glob("tables/*.tex")):
            path.unlink()
        for model in Path(sweep).glob("models/*"):
            nilmbench.predict(model, "mains.csv", Path("expected", f"{sweep}-{model.name}.csv"), workspace="workspace")
    with tarfile.open("written.tar.xz", "w:xz") as archive:
        for name in ("store", "watts", "states", "images", "mains.csv", "expected"):
            archive.add(name)
