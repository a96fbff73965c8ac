"""What each feature is timed against: `baselines.py NAME ARGUMENT...`. NILMTK's run in its own Python."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pandas as pd

THRESHOLDS = "0,5,10,15,20,25,30,35,40,45,50"


def _iter_variants(table: pd.DataFrame, mains: int, windows: dict[int, list[float]], thresholds: str):
    """Variant by variant, each labelled from the start. The columns are channel numbers."""
    for window, threshold in itertools.product((False, True), map(int, thresholds.split(","))):
        code = pd.Series(0, table.index)
        for bit, (number, watts) in enumerate(table.iloc[:, mains:].items()):
            if not window:
                is_on = watts > 0
            elif number in windows:
                is_on = watts.between(*windows[number], inclusive="neither")
            else:
                is_on = watts >= 20
            code += is_on * 2**bit
        yield window, threshold, code[code.map(code.value_counts()) >= threshold]


def _load_redd(directory: str, with_time: bool):
    from nilmbench.core.yaml_io import load_builtin_config

    files = {int(path.stem[8:]): path for path in Path(directory).glob("channel_*.dat")}
    channels = {n: pd.read_table(files[n], sep=" ", names=["t", "w"]).groupby("t")["w"].first() for n in sorted(files)}
    table, mains = pd.DataFrame(channels).dropna(), len({1, 2} & set(files))
    features = table.iloc[:, :mains].assign(**{"time": table.index - table.index[0]} if with_time else {})
    return (
        table,
        mains,
        load_builtin_config("published/redd-opm")["windows"] if directory.endswith("house_1") else {},
        features,
    )


def run_opm(directory: str, output_path: str, *options: str) -> None:
    """The OPM study with pandas, and scikit-learn on all cores. Options: --time, --thresholds LIST."""
    from sklearn.metrics import f1_score
    from sklearn.model_selection import train_test_split

    *data, features = _load_redd(directory, "--time" in options)
    rows = []
    for window, threshold, y in _iter_variants(*data, options[-1] if "--thresholds" in options else THRESHOLDS):
        train, test, y_train, y_test = train_test_split(features.loc[y.index].values, y, test_size=0.2, random_state=0)
        for name in ("CART", "ET", "KNN", "KNN-CB", "LDA", "NB", "RF"):
            model = _build_classifier(name)
            model.set_params(**{"n_jobs": -1} if hasattr(model, "n_jobs") else {})
            f1 = f1_score(y_test, model.fit(train, y_train).predict(test), average="macro")
            rows.append((name, window, threshold, y.nunique(), len(train), len(test), f1))
    columns = ["model", "window", "threshold", "classes", "train_rows", "test_rows", "macro_f1"]
    pd.DataFrame(rows, columns=columns).to_csv(output_path, index=False)


def _build_classifier(name: str):
    """The bare estimator, without our shortcuts for equal rows."""
    from nilmbench.models import registry
    from nilmbench.models.spec import BuildContext

    return (
        registry.get_builtin_spec("states", name, {"forest": "sklearn"}).build(BuildContext(0, 0)).classifier.estimator
    )


def run_bare_pyarrow(file: str, output_path: str) -> None:
    """From CSV to Parquet on all cores, without any check."""
    from pyarrow import csv, parquet

    parquet.write_table(csv.read_csv(file), output_path, compression="zstd")


def run_label_with_pandas(workspace: str, name: str) -> None:
    import nilmbench

    table = nilmbench.load(name, workspace=workspace).dropna()
    print([(len(y), y.nunique()) for *_, y in _iter_variants(table, 1, {}, THRESHOLDS)])


def run_label_with_dask(workspace: str, name: str) -> None:
    """Our side of the same work, which no command does on its own."""
    from nilmbench.core import timestamps
    from nilmbench.data import alignment, labelling
    from nilmbench.data.store.parquet_store import Store

    house = Store(f"{workspace}/store").get_house(name)
    selection, _ = alignment.join_channels(house, house.get_mains(), None, *timestamps.UNBOUNDED_TIME_RANGE, None)
    count = len(selection.channels) - len(house.get_mains())
    labelled = labelling.label_rows(selection, [[labelling.ABOVE_ZERO] * count, [(20, None)] * count])
    sizes = (labels.count_classes() for labels in labelled.labels)
    retained = [counts[counts >= max(1, int(threshold))] for counts in sizes for threshold in THRESHOLDS.split(",")]
    print([(int(counts.sum()), len(counts)) for counts in retained])


def run_cnn(images: str) -> None:
    """Cache each backbone's features and call `model.fit` for each of the 24 configurations.

    The backbones are Keras's own with random weights, which take as long as real ones.
    """
    import keras
    import yaml
    from PIL import Image

    from nilmbench.models.vision import heads
    from nilmbench.studies.registry import read_study_template

    files = sorted(Path(images, "train").glob("*/*.png")), sorted(Path(images, "test").glob("*/*.png"))
    train, test = (np.array([Image.open(file) for file in part], np.float32) for part in files)
    y, order = (
        np.array([int(file.parent.name[0]) for file in files[0]]),
        np.random.default_rng(0).permutation(len(train)),
    )
    train, y = train[order], y[order]
    layers = yaml.safe_load(read_study_template("cnn-grid"))["head_layers"]
    for application in (keras.applications.MobileNetV2, keras.applications.VGG16):
        backbone = application(include_top=False, weights=None, input_shape=train.shape[1:])
        backbone.trainable = False
        features, test_features = (backbone.predict(part, batch_size=8, verbose=0) for part in (train, test))
        for head, optimizer, epochs in itertools.product(
            layers.values(), (keras.optimizers.Adam, keras.optimizers.SGD), (5, 50, 100)
        ):
            model = heads.build_head(head, features.shape[1:], y.max() + 1, "classes")
            model.compile(optimizer(0.0005), "sparse_categorical_crossentropy", metrics=["accuracy"])
            model.fit(features, y, 32, epochs, verbose=0, validation_split=0.1)
            model.predict(test_features, verbose=0)


def run_nilmtk_convert(directory: str, output_path: str) -> None:
    from nilmtk.dataset_converters import convert_redd

    convert_redd(directory, output_path)


def run_nilmtk_load(file: str) -> None:
    import nilmtk

    elec = nilmtk.DataSet(file).buildings[1].elec
    meters = elec.all_meters()
    print(pd.concat([pd.concat(meter.power_series(sample_period=6)) for meter in meters], axis=1).shape)


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
