"""Small simulated houses, and one real cluster that most sweeps share."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

import nilmbench
from nilmbench.execution import ray_cluster

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
for name in ("NILMBENCH_WORKSPACE", "NILMBENCH_STORE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job would ignore it

ROOT = Path(__file__).parents[1]
ODD_NAMES = ["<script>", "=1+1", "50%_a&b", "Kühlschrank"]
SMALL_CNN = {
    "appliances": ["kettle", "dishwasher", "fridge"],
    "backbones": ["mobilenet_v2"],
    "heads": [1],
    "epochs": [2, 4],
    "images": [10, 4],
    "train": ["2013-01-01", "2013-01-07"],
    "test": ["2013-01-07", "2013-01-10"],
    "protocols": ["paper"],
    "blind_window": "1h",
    "blind_windows": [24, 12],
}


def run_cli(*args, cwd=None, env=None, check=True):
    """The command line in a process of its own."""
    process = subprocess.run(
        build_command(*args), capture_output=True, text=True, cwd=cwd, env=env or BASE_ENVIRONMENT, timeout=300
    )
    assert "Traceback" not in process.stderr, process.stderr
    assert not check or process.returncode == 0, process.stderr
    return process


def build_command(*args):
    return [sys.executable, "-m", "nilmbench", *map(str, args)]


BASE_ENVIRONMENT = dict(os.environ)  # before any cluster of this process has left its settings there


def make_house_frame(days=3, period="60s", seed=0, start="2024-03-01"):
    """Mains and two appliances with clear signatures."""
    rng = np.random.default_rng(seed)
    index = pd.date_range(
        start, periods=int(pd.Timedelta(days=days) / pd.Timedelta(period)), freq=period, tz="UTC", name="time"
    )
    fridge = 120.0 * ((np.arange(len(index)) + rng.integers(40)) % 47 < 18)
    kettle = 2400.0 * (np.convolve(rng.random(len(index)) < 0.02, np.ones(3), "same") > 0)
    return pd.DataFrame(
        {"mains": fridge + kettle + rng.integers(60, 70, len(index)), "fridge": fridge, "kettle": kettle}, index
    )


@pytest.fixture
def empty_workspace(tmp_path, monkeypatch):
    """An empty workspace, which the API finds by default."""
    monkeypatch.setenv("NILMBENCH_WORKSPACE", str(tmp_path / "workspace"))
    return tmp_path / "workspace"


@pytest.fixture(scope="session")
def populated_workspace(tmp_path_factory):
    """A workspace with `redd` and `ukdale` (simulated), and `home` with houses 1 and 2."""
    directory = tmp_path_factory.mktemp("populated")
    workspace = directory / "workspace"
    nilmbench.convert(nilmbench.simulate(directory / "redd", "redd", 1, channels=9), name="redd", workspace=workspace)
    nilmbench.convert(
        nilmbench.simulate(directory / "ukdale", "ukdale", 9, channels=12), name="ukdale", workspace=workspace
    )
    for house in (1, 2):
        nilmbench.convert(make_house_frame(seed=house), name="home", house=house, workspace=workspace)
    return workspace


@pytest.fixture(scope="session")
def run_ray_sweep(populated_workspace):
    """`nilmbench.sweep` on that workspace, on a cluster that stays up."""
    with ray_cluster.connect_ray(
        None, cpus=1
    ):  # each worker's imports cost more than these trials; test_cluster.py has two
        yield lambda *args, **settings: nilmbench.sweep(
            *args, **{"workspace": populated_workspace, "progress": False} | settings
        )


@pytest.fixture(scope="session")
def run_serial_sweep(populated_workspace):
    """The same in this process, where a test is not about the cluster."""
    defaults = {"workspace": populated_workspace, "progress": False, "serial": True}
    return lambda *args, **settings: nilmbench.sweep(*args, **defaults | settings)


@pytest.fixture(scope="session")
def real_data_directory():
    """The folder of real readings, where there is one."""
    directory = Path(os.environ.get("NILMBENCH_REAL_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("no real readings here")
    return directory


def pytest_collection_modifyitems(items):
    """Start with the slow integration tests, so that the parallel workers finish together."""
    items.sort(key=lambda item: item.path.parent.name != "integration")
