"""PyTorch networks on a real GPU. All tests but the first are skipped without one."""

import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import BASE_ENVIRONMENT, make_house_frame, run_cli

import nilmbench

MODELS = """
import numpy as np
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, outputs):
        super().__init__(
            nn.Conv1d(1, 64, 9, padding="same"), nn.ReLU(), nn.Dropout(0.1),
            nn.Conv1d(64, 64, 9, padding="same"), nn.ReLU(), nn.Conv1d(64, outputs, 1),
        )

    def forward(self, mains):
        return super().forward(mains[:, None])

class CustomLoop:
    def fit(self, X, y):
        self.mean = float(torch.tensor(y, device="cuda" if torch.cuda.is_available() else "cpu").mean())

    def predict(self, X):
        return np.full(len(X), self.mean)
"""
STUDY = """
extends: disaggregate
appliances: [kettle]
models:
  - {use: "models.py:Net", params: {window_rows: 31, epochs: 5}}
  - models.py:CustomLoop
  - mean
"""


def test_user_model_requests_configured_gpus(run_ray_sweep):
    from sklearn.dummy import DummyRegressor

    models = ["mean", DummyRegressor(strategy="quantile", quantile=0.3)]
    result = run_ray_sweep("disaggregate", "home", 1, models=models, appliances="kettle", resources={"gpus": 99})
    errors = result.results.set_index("model")["error"].dropna()
    assert list(errors.index) == ["DummyRegressor"]
    assert "'GPU': 99" in errors.iloc[0]


@pytest.fixture(scope="module")
def run_sweep(tmp_path_factory):
    """A function that runs a sweep with an empty cache, and returns its directory and the models that used a GPU."""
    if not shutil.which("nvidia-smi") or not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU is available")
    directory = tmp_path_factory.mktemp("gpu")
    (directory / "models.py").write_text(MODELS)
    (directory / "study.yaml").write_text(STUDY)
    nilmbench.convert(make_house_frame(1), workspace=directory)

    def run_in_new_workspace(name, *options):
        workspace = directory / name
        output_directory = workspace / "out"
        path_options = ["--store", directory / "store", "--workspace", workspace, "--out", output_directory]
        run_cli("sweep", "--study", "study.yaml", *path_options, *options, cwd=directory)
        results = pd.read_parquet(output_directory / "results.parquet")
        return output_directory, set(results["model"][results["hardware"].str.contains(" with NVIDIA")])

    return run_in_new_workspace


@pytest.fixture(scope="module")
def default_sweep(run_sweep):
    return run_sweep("default")


def read_kettle_watts(output_directory):
    return pd.read_parquet(output_directory / "predictions" / "chronological-seed0.parquet")["Net: kettle"].to_numpy()


def test_only_network_uses_gpu(default_sweep):
    _, gpu_models = default_sweep
    assert gpu_models == {"Net"}


def test_network_learns_on_gpu(default_sweep):
    output_directory, _ = default_sweep
    assert pd.read_parquet(output_directory / "results.parquet").set_index("model")["skill"]["Net"] > 0.6


@pytest.mark.parametrize(
    ("options", "expected"), [(["--serial"], {"Net"}), (["--set", "resources.gpus=0.5"], {"Net", "CustomLoop"})]
)
def test_gpu_training_is_deterministic(run_sweep, default_sweep, options, expected):
    output_directory, gpu_models = run_sweep(options[-1].strip("-"), *options)
    assert gpu_models == expected
    assert np.array_equal(read_kettle_watts(output_directory), read_kettle_watts(default_sweep[0]))


def test_zero_gpus_disables_gpu(run_sweep):
    assert run_sweep("without", "--set", "resources.gpus=0")[1] == set()


def test_gpu_model_predicts_same_on_cpu(default_sweep, tmp_path):
    output_directory, _ = default_sweep
    make_house_frame(1)[["mains"]][-288:].to_csv(tmp_path / "mains.csv")
    source_file = output_directory.parents[1] / "models.py"
    arguments = [output_directory / "models" / "Net", "mains.csv", "--out", "watts.csv", "--trust", source_file]
    run_cli("predict", *arguments, cwd=tmp_path, env=BASE_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""})
    actual = pd.read_csv(tmp_path / "watts.csv")["kettle"].to_numpy()
    assert actual == pytest.approx(read_kettle_watts(output_directory), abs=0.05)
