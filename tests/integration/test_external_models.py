"""Sweeps of external models: PyTorch modules, series models, NILMTK disaggregators and prediction files."""

import re
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, make_house_frame

import nilmbench
from nilmbench import NilmbenchError

SWEEP_ARGS = "disaggregate", "home", 1
LEAVE_ONE_OUT_TASKS = [{"name": "both", "leave_one_out": {"dataset": "home"}}]
DISAGGREGATOR_SOURCE = """
import importlib.util, os, time
import pandas as pd

class MeanDisaggregator:
    def __init__(self, params):
        self.params = params

    def partial_fit(self, train_main, train_appliances):
        print("fitting", self.params["seed"])
        if self.params.get("crashes"):
            os._exit(3)
        assert self.params["is_isolated"] == (importlib.util.find_spec("nilmbench") is None)
        assert all(frame.notna().all(axis=None) and frame.index.tz for frame in train_main)
        self.means = {name: pd.concat(frames).to_numpy().mean() for name, frames in train_appliances}
        end = time.process_time() + 0.2
        while time.process_time() < end:
            pass

    def disaggregate_chunk(self, mains):
        return [pd.DataFrame(self.means, range(len(frame) + 7)) for frame in mains]
"""


@pytest.fixture
def examples_directory(tmp_path, monkeypatch, empty_workspace):
    """The working directory, with the example files of the manual."""
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(
        r"(?s)```\w+\n# (\w+\.\w+)\n(.*?)```", (ROOT / "docs/own-model.md").read_text("utf-8")
    ):
        (tmp_path / name).write_text(text)
    return tmp_path


def test_documented_pytorch_model_sweeps_and_predicts(run_serial_sweep, examples_directory):
    pytest.importorskip("torch")
    assert (
        sum(len((examples_directory / name).read_text().splitlines()) for name in ("sequence.py", "sequence.yaml")) < 25
    )
    nilmbench.convert(make_house_frame(1))
    result = run_serial_sweep("sequence.yaml", workspace=None)
    leaderboard = pd.read_csv(result.folder / "tables" / "leaderboard.csv")
    assert result.computed == 2 and leaderboard["Model"][0] == "Net" and leaderboard["Skill"][0] > 0.6
    scored = pd.read_parquet(result.folder / "predictions" / "chronological-seed0.parquet")
    predictions = nilmbench.predict(result.folder / "models" / "Net", make_house_frame(1)[-288:], trust="sequence.py")
    assert np.array_equal(predictions[["fridge", "kettle"]], scored[["Net: fridge", "Net: kettle"]])


TRAINING = {"epochs": 5, "batch_size": 64, "learning_rate": 0.05}


def test_pytorch_classifier(run_serial_sweep):
    torch = pytest.importorskip("torch")

    def build_classifier(input_shape, outputs):
        return torch.nn.Sequential(torch.nn.Linear(*input_shape, 16), torch.nn.ReLU(), torch.nn.Linear(16, outputs))

    settings = {"protocols": "chronological", "window": True, "thresholds": 0}
    result = run_serial_sweep(
        "redd-opm", "home", 1, models=[{"use": build_classifier, "training": TRAINING}], **settings
    )
    assert result.results["appliance_f1"][0] > 0.45


def test_pytorch_instance_and_wrapped_module(run_serial_sweep):
    torch = pytest.importorskip("torch")

    class TorchModuleHolder:
        def fit(self, X, y):
            self.module = torch.nn.Linear(1, 1)
            self.mean = y.mean()

        def predict(self, X):
            return np.full(len(X), self.mean)

    linear = {"use": torch.nn.Linear(3, 1), "training": TRAINING}
    result = run_serial_sweep(
        *SWEEP_ARGS, appliances="kettle", window_rows=3, models=["mean", TorchModuleHolder, linear]
    )
    results = result.results.set_index("model")
    assert (
        results["mae"]["TorchModuleHolder"] == pytest.approx(results["mae"]["mean"]) and results["mae"]["Linear"] < 100
    )
    assert results["artifact"].isna().tolist() == [False, False, True, True]


def test_series_model_inputs(run_serial_sweep, examples_directory):
    class AssertingModel:
        takes = "series"

        def fit(self, train, validation):
            assert (train.house_names, validation.house_names) == (("home house 1",),) * 2
            assert train.times[-1] < validation.times[0] and not train.mains.flags.writeable

        def predict(self, series):
            assert series.targets is None and series.house_names == ("home house 2",)
            return pd.DataFrame({"kettle": 0, "fridge": np.full(len(series), 7)})

    house_1 = {"dataset": "home", "house": 1}
    task = {"train": house_1 | {"dates": [None, "2024-03-03"]}, "validate": house_1 | {"dates": ["2024-03-03", None]}}
    result = run_serial_sweep(
        "disaggregate", tasks=[task | {"test": house_1 | {"house": 2}}], models=["hourly.py:ByHour", AssertingModel]
    )
    mae = result.results.set_index(["model", "appliance"])["mae"]
    assert result.failed == 0 and result.results["error"].isna().all()
    assert mae["AssertingModel", "fridge"] == pytest.approx((make_house_frame(seed=2)["fridge"] - 7).abs().mean())


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """An environment with NumPy and pandas, and without nilmbench."""
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, symlinks=True)
    [packages] = directory.glob("lib/*/site-packages")
    for pattern in ("numpy", "numpy.libs", "pandas", "dateutil", "six.py"):
        for path in Path(np.__file__).parents[1].glob(pattern):
            (packages / path.name).symlink_to(path)
    subprocess.run([directory / "bin/python", "-E", "-c", "import pandas"], check=True)
    return str(directory / "bin/python")


@pytest.fixture
def disaggregator(tmp_path):
    (tmp_path / "disaggregator.py").write_text(DISAGGREGATOR_SOURCE)
    return f"{tmp_path}/disaggregator.py:MeanDisaggregator"


def test_nilmtk_disaggregator_inline_and_in_subprocess(run_serial_sweep, other_python, disaggregator):
    models = [
        "mean",
        {"use": disaggregator, "name": "inline", "params": {"is_isolated": False}},
        {"use": disaggregator, "name": "subprocess", "python": other_python, "params": {"is_isolated": True}},
        {"use": disaggregator, "name": "crashes", "python": other_python, "params": {"crashes": True}},
    ]
    results = run_serial_sweep(*SWEEP_ARGS, models=models).results
    mae = results.pivot(index="appliance", columns="model", values="mae")
    assert mae["inline"].tolist() == mae["subprocess"].tolist() == pytest.approx(mae["mean"].tolist())
    assert results.groupby("model")["train_seconds"].sum()["subprocess"] >= 0.2
    assert results.query("model == 'crashes'")["error"].str.contains("ended with status 3").all()


def test_subprocess_import_error_is_reported(run_serial_sweep, other_python):
    with pytest.raises(NilmbenchError, match=r"in .*python: ModuleNotFoundError: No module named 'absent'"):
        run_serial_sweep(*SWEEP_ARGS, models=[{"use": "absent.Model", "python": other_python}])


def test_missing_python_is_rejected(run_serial_sweep, disaggregator):
    with pytest.raises(NilmbenchError, match="There is no Python at"):
        run_serial_sweep(*SWEEP_ARGS, models=[{"use": disaggregator, "python": f"{sys.executable}-absent"}])


@pytest.fixture(scope="module")
def external_predictions():
    """The ground truth of both houses, plus an error equal to the house number."""
    frames = [(make_house_frame(seed=number)[["fridge", "kettle"]] + number).assign(house=number) for number in (1, 2)]
    return pd.concat(frames).reset_index()


def run_prediction_sweep(serial, path, **options):
    return serial(
        "disaggregate", tasks=LEAVE_ONE_OUT_TASKS, models=[{"name": "external", "predictions": path}], **options
    )


def test_predictions_are_matched_by_time_and_house(run_serial_sweep, external_predictions, tmp_path):
    external_predictions.sample(frac=1, random_state=0).to_csv(tmp_path / "a.csv", index=False)
    results = run_prediction_sweep(run_serial_sweep, tmp_path / "a.csv").results.query("model == 'external'")
    assert results["mae"].tolist() == results["house"].tolist()
    assert len(results) == 4


def test_prediction_cache_key_is_content(run_serial_sweep, external_predictions, tmp_path):
    external_predictions.sample(frac=1, random_state=0).to_csv(tmp_path / "a.csv", index=False)
    run_prediction_sweep(run_serial_sweep, tmp_path / "a.csv")
    external_predictions.to_parquet(tmp_path / "b.parquet")
    assert run_prediction_sweep(run_serial_sweep, tmp_path / "b.parquet", dry_run=True).results["cached"].all()
    external_predictions.assign(fridge=0).to_parquet(tmp_path / "b.parquet")
    assert run_prediction_sweep(run_serial_sweep, tmp_path / "b.parquet", dry_run=True).cached == 2


@pytest.mark.parametrize(
    ("corrupt_frame", "message"),
    [
        (
            lambda frame: frame.drop(index=100),
            "kettle of home house 1 has no prediction for 1 of its 4,320 rows .* the first at 2024-03-01 01:40",
        ),
        (lambda frame: frame.drop(columns="kettle"), "no column for kettle"),
        (lambda frame: frame[:4320], "no rows for home house 2"),
        (lambda frame: frame[:4320].drop(columns="house"), "needs a column `house`"),
        (lambda frame: frame.drop(columns="house"), "already has another value, first at 2024-03-01 00:00"),
        (lambda frame: frame.assign(kettle="lots"), "no column for kettle with numbers"),
    ],
)
def test_incomplete_predictions_are_rejected(run_serial_sweep, external_predictions, tmp_path, corrupt_frame, message):
    corrupt_frame(external_predictions).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(NilmbenchError, match=message):
        run_prediction_sweep(run_serial_sweep, tmp_path / "a.csv")


def test_rows_without_submeter_need_no_prediction(run_serial_sweep, empty_workspace, tmp_path):
    frame = make_house_frame(1)
    frame.iloc[1300:1400, 1] = np.nan
    nilmbench.convert(frame)
    (frame[["fridge"]].dropna() + 4).assign(remarks="checked").to_csv(tmp_path / "a.csv")
    result = run_serial_sweep(
        "disaggregate", appliances="fridge", models=[{"predictions": tmp_path / "a.csv"}], workspace=None
    )
    assert result.results.set_index("model")["mae"]["a"] == 4
