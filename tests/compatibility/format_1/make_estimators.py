"""Run as make.py is, it writes estimators.tar.xz: models of the kinds that scikit-learn has changed since 1.9."""

import tarfile
from pathlib import Path

from sklearn import ensemble, linear_model

import nilmbench

if __name__ == "__main__":
    here = {"workspace": "workspace"}
    nilmbench.convert(nilmbench.simulate("raw", "ukdale", 2, house=1, channels=14), name="small", **here)
    nilmbench.load("small", channels="aggregate", end="2013-01-01 06:00", period="60s", **here).to_csv("mains.csv")
    models = [
        ensemble.RandomForestRegressor(3, max_depth=5),
        ensemble.GradientBoostingRegressor(n_estimators=3),
        ensemble.BaggingRegressor(ensemble.ExtraTreesRegressor(2, max_depth=4), 2),
        ensemble.HistGradientBoostingRegressor(max_iter=3),
        linear_model.PassiveAggressiveRegressor(),
    ]
    settings = {"appliances": "fridge", "window_rows": 5, "period": "60s", "protocols": "chronological"}
    nilmbench.sweep("disaggregate", dataset="small", out="estimators", models=models, **settings, **here)
    with tarfile.open("estimators.tar.xz", "w:xz") as archive:
        archive.add("mains.csv")
        for model in Path("estimators").glob("models/*Regressor"):
            nilmbench.predict(model, "mains.csv", expected := Path("expected", f"estimators-{model.name}.csv"), **here)
            archive.add(model)
            archive.add(expected)
