"""A cached result is reused exactly as long as the files and variables that its model used are unchanged."""

import dataclasses
import os
import sqlite3
import sys
import zipfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import safetensors.numpy

SECRET = "correct-horse-battery-staple"
OLD_WATTS, NEW_WATTS = 31, 959
MODEL_SOURCE = """
import concurrent.futures, functools, glob, importlib.util, os, runpy, sqlite3, subprocess, tempfile
from pathlib import Path
import h5py, numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.dataset, pyarrow.feather, pyarrow.fs, pyarrow.parquet
import safetensors.numpy
from safetensors import safe_open

HERE = Path(__file__).parent


def read_number(path):
    return float(Path(path).read_text())


def import_path(path):
    spec = importlib.util.spec_from_file_location("settings", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def read_optional_hdf5(path):
    try:
        return h5py.File(path)["watts"][0]
    except OSError:
        return 31


class Model:
    def __init__(self, parameter=None):
        self.parameter = parameter

    def fit(self, X, y):
        {statement}
        self.watts = float(watts)

    def predict(self, X):
        return np.full(len(X), self.watts)
"""


def write_text(path, watts):
    path.write_text(str(watts))


def write_python(path, watts):
    path.write_text(f"WATTS = {watts}")


def write_npy(path, watts):
    np.save(path, [watts])


def write_hdf5(path, watts):
    with h5py.File(path, "w") as file:
        file["watts"] = [watts]


def write_safetensors(path, watts):
    safetensors.numpy.save_file({"watts": np.array([watts])}, path)


def write_parquet(path, watts):
    pyarrow.parquet.write_table(pa.table({"watts": [watts]}), path)


def write_feather(path, watts):
    pyarrow.feather.write_feather(pa.table({"watts": [watts]}), path)


def write_csv(path, watts):
    path.write_text(f"watts\n{watts}\n")


def write_sqlite(path, watts):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"pragma user_version = {watts}")


def write_only_new(write):
    return lambda path, watts: write(path, watts) if watts == NEW_WATTS else None


def write_next_version(path, watts):
    write_text(path.with_stem(f"{path.stem}-{watts}"), watts)


def write_symlink(path, watts):
    write_text(target := path.with_name(f"target-{watts}.txt"), watts)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def set_newest_version(path, watts):
    for version in (OLD_WATTS, NEW_WATTS):
        if watts == OLD_WATTS:
            write_next_version(path, version)
        os.utime(path.with_stem(f"{path.stem}-{version}"), (1, 2 if version == watts else 1))


@dataclasses.dataclass(frozen=True)
class ReadCase:
    expression: str  # gives the watts; `path` is the file's Path, and `name` is its string
    file_name: str = "watts.txt"
    write: Callable = write_text


READ_CASES = {
    "home_cache": ReadCase("read_number(path)", "home/.cache/watts.txt"),
    "site_packages": ReadCase("read_number(path)", "site-packages/weights/watts.txt"),
    "os_open": ReadCase("os.read(os.open(path, os.O_RDONLY), 9)"),
    "thread": ReadCase("concurrent.futures.ThreadPoolExecutor().submit(np.load, path).result()[0]", "w.npy", write_npy),
    "writable_mmap": ReadCase("np.load(path, mmap_mode='r+')[0]", "w.npy", write_npy),
    "h5py": ReadCase("h5py.File(name)['watts'][0]", "w.h5", write_hdf5),
    "h5py_update": ReadCase("h5py.File(path, 'r+')['watts'][0]", "w.h5", write_hdf5),
    "safetensors": ReadCase("safetensors.numpy.load_file(path)['watts'][0]", "w.safetensors", write_safetensors),
    "safe_open": ReadCase("safe_open(name, 'np').get_tensor('watts')[0]", "w.safetensors", write_safetensors),
    "parquet": ReadCase("pa.parquet.read_table(name)[0][0].as_py()", "w.parquet", write_parquet),
    "parquet_file": ReadCase("pa.parquet.ParquetFile(path).read()[0][0].as_py()", "w.parquet", write_parquet),
    "dataset": ReadCase("pa.dataset.dataset(path.parent).to_table()[0][0].as_py()", "data/w.parquet", write_parquet),
    "feather": ReadCase("pa.feather.read_table(name)[0][0].as_py()", "w.feather", write_feather),
    "arrow_csv": ReadCase("pa.csv.read_csv(name)[0][0].as_py()", "w.csv", write_csv),
    "arrow_mmap": ReadCase("pa.memory_map(name).read()"),
    "arrow_filesystem": ReadCase("pa.fs.LocalFileSystem().open_input_file(name).read()"),
    "sqlite": ReadCase("sqlite3.connect(path).execute('pragma user_version').fetchone()[0]", "w.db", write_sqlite),
    "run_path": ReadCase("runpy.run_path(name)['WATTS']", "scripts/settings.py", write_python),
    "import_path": ReadCase("import_path(path).WATTS", "scripts/settings.py", write_python),
    "optional_file": ReadCase("read_number(path) if path.exists() else 31", write=write_only_new(write_text)),
    "optional_hdf5": ReadCase("read_optional_hdf5(path)", "w.h5", write_only_new(write_hdf5)),
    "glob": ReadCase("read_number(max(glob.glob(f'{HERE}/watts-*.txt')))", write=write_next_version),
    "path_glob": ReadCase("read_number(max(HERE.rglob('watts-*.txt')))", "runs/watts.txt", write_next_version),
    "listdir": ReadCase(
        "read_number(path.parent / max(os.listdir(path.parent)))", "runs/watts.txt", write_next_version
    ),
    "newest_file": ReadCase(
        "read_number(max(HERE.glob('watts-*.txt'), key=os.path.getmtime))", write=set_newest_version
    ),
    "symlink": ReadCase("read_number(path.resolve())", write=write_symlink),
    "subprocess": ReadCase("subprocess.check_output(['cat', name])"),
    "parameter": ReadCase("subprocess.check_output(['sh'], input=f'cat {self.parameter[0]}', text=True)"),
    "variable": ReadCase("os.environ['TEST_WATTS']"),
    "unset_variable": ReadCase("os.getenv('TEST_NEW_WATTS', 31)"),
}
# Each writes files or reads variables that are no inputs, so it must stay cached.
STABLE_STATEMENTS = {
    "log": "open(HERE / 'log.txt', 'a').write(str(os.urandom(4)))",
    "checkpoint": "h5py.File(HERE / 'c.h5', 'w')['a'] = list(os.urandom(4)); h5py.File(HERE / 'c.h5')['a'][0]",
    "temporary_file": "d = tempfile.TemporaryDirectory(); np.save(f'{d.name}/a', 1); np.load(f'{d.name}/a.npy')",
    "download": "(HERE / 'w.npy').exists() or np.save(HERE / 'w.npy', 1); np.load(HERE / 'w.npy')",
    "output_parameter": "tempfile.mkstemp(dir=Path(self.parameter[0]).parent)",
    "other_glob": "list(HERE.glob('*.npy'))",
    "variables": "os.environ['TEST_TOKEN'], os.getenv('OMP_NUM_THREADS'), os.environ.setdefault('TEST_DEFAULT', '1')",
}


def write_model(directory, statement):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "user_model.py").write_text(MODEL_SOURCE.format(statement=statement))
    return {"use": f"{directory}/user_model.py:Model", "name": directory.name}


def read_predicted_watts(sweep):
    predictions = pd.read_parquet(sweep.folder / "predictions" / "chronological-seed0.parquet")
    return {column.removesuffix(": fridge"): predictions[column].iloc[0] for column in predictions}


def list_cached_models(dry_run):
    return {row.trial.split(",")[0] for row in dry_run.results.itertuples() if row.cached} - {"zero"}


@pytest.fixture(scope="module")
def run_sweep(run_serial_sweep):
    defaults = {"dataset": "home", "house": 1, "appliances": "fridge", "window_rows": 1}
    return lambda models, **settings: run_serial_sweep("disaggregate", models=models, **defaults | settings)


@dataclasses.dataclass(frozen=True)
class Observations:
    cached_before_change: set[str]
    cached_after_change: set[str]
    watts_before_change: dict[str, float]
    watts_after_change: dict[str, float]


@pytest.fixture(scope="module")
def observations(run_sweep, tmp_path_factory):
    """All cases share two sweeps, because a sweep costs far more than their trials."""
    root, models = tmp_path_factory.mktemp("dependencies"), []
    for name, case in READ_CASES.items():
        (root / name / case.file_name).parent.mkdir(parents=True)
        # In two literals, so that no constant in the source names the file.
        path = f"HERE / ({case.file_name[:-1]!r} + str({case.file_name[-1]!r}))"
        models.append(write_model(root / name, f"path = {path}; name = str(path); watts = {case.expression}"))
        if name == "parameter":
            models[-1]["params"] = {"parameter": [str(root / name / case.file_name)]}
    for name, statement in STABLE_STATEMENTS.items():
        models.append(write_model(root / name, f"{statement}; watts = 7"))
        if name == "output_parameter":
            models[-1]["params"] = {"parameter": [str(root / name / "log.txt"), str(root / name)]}

    def write_inputs(watts):
        for name, case in READ_CASES.items():
            case.write(root / name / case.file_name, watts)
        monkeypatch.setenv("TEST_WATTS", str(watts))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HOME", str(root / "home_cache" / "home"))
        monkeypatch.setenv("TEST_TOKEN", SECRET)
        write_inputs(OLD_WATTS)
        first = run_sweep(models, out=root / "first")
        assert not first.failed, first.results["error"].dropna().tolist()
        cached_before_change = list_cached_models(run_sweep(models, dry_run=True))
        for name in ("h5py", "h5py_update"):  # the models have left them open
            (root / name / "w.h5").unlink()
        write_inputs(NEW_WATTS)
        monkeypatch.setenv("TEST_NEW_WATTS", str(NEW_WATTS))
        monkeypatch.setenv("TEST_UNREAD", "1")
        (root / "other_glob" / "notes.txt").touch()
        cached_after_change = list_cached_models(run_sweep(models, dry_run=True))
        second = run_sweep(models, out=root / "second")
    return Observations(cached_before_change, cached_after_change, *map(read_predicted_watts, (first, second)))


@pytest.mark.parametrize("name", READ_CASES)
def test_changed_input_is_recomputed(observations, name):
    assert name in observations.cached_before_change
    assert (observations.watts_before_change[name], observations.watts_after_change[name]) == (OLD_WATTS, NEW_WATTS)


@pytest.mark.parametrize("name", STABLE_STATEMENTS)
def test_outputs_and_unread_inputs_keep_the_cache_entry(observations, name):
    assert name in observations.cached_before_change & observations.cached_after_change


def test_variable_values_are_not_stored(observations, populated_workspace):
    headers = [zipfile.ZipFile(path).read("facts.npy") for path in (populated_workspace / "cache").glob("*.npz")]
    assert any(b"TEST_TOKEN" in header for header in headers)
    assert not any(SECRET.encode() in header for header in headers)


def test_models_of_one_file_depend_only_on_their_own_weights(run_sweep, tmp_path):
    entry = write_model(tmp_path, "watts = read_cached(HERE / f'{self.parameter}.txt')")
    with (tmp_path / "user_model.py").open("a") as file:
        file.write("read_cached = functools.cache(read_number)\n")
    models = [entry | {"name": name, "params": {"parameter": name}} for name in "abc"]
    models.append(entry | {"name": "a_again", "params": {"parameter": "a", "window_rows": 3}})
    for name in "abc":
        write_text(tmp_path / f"{name}.txt", OLD_WATTS)
    run_sweep(models)
    write_text(tmp_path / "a.txt", NEW_WATTS)
    assert list_cached_models(run_sweep(models, dry_run=True)) == {"b", "c"}


DISAGGREGATOR_SOURCE = """
import os
import h5py, pandas as pd

class Disaggregator:
    def __init__(self, params):
        self.directory = os.environ["TEST_DIRECTORY"]

    def partial_fit(self, mains, submeters):
        open(f"{self.directory}/log.txt", "a").write("fit")
        self.watts = h5py.File(f"{self.directory}/w.h5")["watts"][0] + os.path.exists(f"{self.directory}/optional")

    def disaggregate_chunk(self, mains):
        return [pd.DataFrame({"fridge": self.watts}, frame.index) for frame in mains]
"""


def test_model_in_another_python_records_dependencies(run_sweep, tmp_path, monkeypatch):
    (tmp_path / "other_python.py").write_text(DISAGGREGATOR_SOURCE)
    write_hdf5(tmp_path / "w.h5", OLD_WATTS)
    monkeypatch.setenv("TEST_DIRECTORY", str(tmp_path))
    models = [{"use": f"{tmp_path}/other_python.py:Disaggregator", "python": sys.executable}]
    assert not run_sweep(models).failed
    assert list_cached_models(run_sweep(models, dry_run=True)) == {"Disaggregator"}
    write_hdf5(tmp_path / "w.h5", NEW_WATTS)
    assert list_cached_models(run_sweep(models, dry_run=True)) == set()


def test_worker_records_dependencies(run_ray_sweep, tmp_path):
    statement = "watts = h5py.File(HERE / 'w.h5')['watts'][0]; os.getenv('HOME'), os.getenv('CUDA_VISIBLE_DEVICES')"
    settings = {"models": [write_model(tmp_path / "hdf5", statement)], "appliances": "fridge", "window_rows": 1}
    write_hdf5(path := Path(tmp_path, "hdf5", "w.h5"), OLD_WATTS)
    assert not run_ray_sweep("disaggregate", "home", 1, **settings).failed
    assert list_cached_models(run_ray_sweep("disaggregate", "home", 1, dry_run=True, **settings)) == {"hdf5"}
    path.unlink()
    write_hdf5(path, NEW_WATTS)
    assert list_cached_models(run_ray_sweep("disaggregate", "home", 1, dry_run=True, **settings)) == set()


def test_worker_only_variables_keep_the_cache_entry(run_ray_sweep, tmp_path):
    names = ["TUNE_ORIG_WORKING_DIR", "SPT_NOENV", "PYTHONBREAKPOINT", "NEURON_RT_VISIBLE_CORES", "RBLN_DEVICES"]
    model = write_model(tmp_path / "variables", f"watts = len([os.getenv(name) for name in {names}])")
    settings = {"models": [model], "appliances": "fridge", "window_rows": 1}
    assert not run_ray_sweep("disaggregate", "home", 1, **settings).failed
    assert list_cached_models(run_ray_sweep("disaggregate", "home", 1, dry_run=True, **settings)) == {"variables"}
