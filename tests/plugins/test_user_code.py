"""A result is tied to the user code that produced it: in the cache, in a saved model and in a copied sweep."""

import functools
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import BASE_ENVIRONMENT, make_house_frame
from sklearn.linear_model import Ridge

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core import hashing
from nilmbench.models import registry
from nilmbench.models.config import ModelEntry
from nilmbench.plugins import loader

FRIDGE = {"dataset": "home", "house": 1, "appliances": "fridge", "window_rows": 3}
LEVEL = "def level():\n    return 1000\n"
MODEL = """
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
{top}

class Mine(RegressorMixin, BaseEstimator):
    def __init__(self, extra=0):
        self.extra = extra

    def fit(self, X, y):
        self.fitted_ = "kettle" in {{"kettle", "fridge", "washer", "oven"}}
        return self

    def predict(self, X):
        {inside}
        return np.full(len(X), level() + self.extra)
"""
SCRIPT = """
import functools, importlib, sys
import nilmbench
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

models = []
for name in ("edited", "unchanged"):
    Mine = importlib.import_module(f"{name}.nets.top").Mine
    entries = {
        "pipeline": {"use": make_pipeline(StandardScaler(), Mine())},
        "partial": {"use": functools.partial(Mine, extra=0)},
        "params": {"use": TransformedTargetRegressor, "params": {"regressor": Mine()}},
        "object, inside": {"use": importlib.import_module(f"{name}.nets.inside").Mine},
        **{file: {"use": f"{name}/nets/{file}.py:Mine"} for file in ("top", "inside", "by_name")},
    }
    models += [entry | {"name": f"{name} {form}"} for form, entry in entries.items()]
result = nilmbench.sweep(
    "disaggregate", "home", 1, appliances="fridge", window_rows=3, models=models, serial=True, progress=False,
    out="out", workspace=sys.argv[1],
)
print(result.computed)
"""
ANNOTATED_MODEL = """
from typing import TYPE_CHECKING
import numpy as np
if TYPE_CHECKING:
    from numpy.typing import NDArray

class Mine:
    level_: NDArray

    def __init__(self, scale: NDArray | float = 1.0):
        self.scale = scale

    def fit(self, X: NDArray, y: NDArray) -> Mine:
        self.level_ = np.array([7.0])
        return self

    def predict(self, X: NDArray) -> NDArray:
        return self.level_.repeat(len(X)) * self.scale
"""
FILE_READING_MODEL = """
from pathlib import Path
import numpy as np

DIRECTORY = Path(__file__).parent
BASE_WATTS = float((DIRECTORY / "base.txt").read_text())

class Level:
    def __init__(self, offset=0):
        self.offset = offset

    def fit(self, X, y):
        with (DIRECTORY / "log.txt").open("a") as log:
            log.write("fit")
        (DIRECTORY / "log.txt").read_text()  # its own output, which is no dependency
        self.watts = BASE_WATTS + np.load(DIRECTORY / "weights.npy")[0] + self.offset

    def predict(self, X):
        return np.full(len(X), self.watts)
"""
STUDY = """extends: disaggregate
metrics: [worst.py:worst]
models:
  - {use: "lab/nets/inside.py:Mine", params: {extra: 5}}
  - {name: external, predictions: external.csv}
"""
METRIC = "def worst(truth, predicted):\n    from sizes import size\n    return size(truth - predicted).max()\n"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def build_package(name):
    """Return the files of a package whose models import their prediction from another subpackage, in three ways."""
    dynamic_import = f"import importlib; level = importlib.import_module('{name}.tools.levels').level"
    return {f"{name}/{directory}/__init__.py": "" for directory in (".", "nets", "tools")} | {
        f"{name}/tools/levels.py": LEVEL,
        f"{name}/nets/top.py": MODEL.format(top=f"from {name}.tools.levels import level", inside=""),
        f"{name}/nets/inside.py": MODEL.format(top="", inside="from ..tools.levels import level"),
        f"{name}/nets/by_name.py": MODEL.format(top="", inside=dynamic_import),
    }


def get_model_key(use, **entry):
    return registry.resolve_models([ModelEntry(use=use, **entry)], "watts", {})[0].key


def test_edit_invalidates_only_dependent_models(populated_workspace, tmp_path):
    write_files(tmp_path, build_package("edited") | build_package("unchanged") | {"run.py": SCRIPT})

    def run_script(hash_seed):
        environment = BASE_ENVIRONMENT | {"PYTHONHASHSEED": str(hash_seed)}
        arguments = [sys.executable, "run.py", populated_workspace]
        process = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return int(process.stdout), pd.read_parquet(tmp_path / "out" / "results.parquet").set_index("model")["mae"]

    _, original_mae = run_script(hash_seed=1)
    write_files(tmp_path, {"edited/tools/levels.py": LEVEL.replace("1000", "5000")})
    computed_count, new_mae = run_script(hash_seed=2)
    mae_change = (new_mae - original_mae).drop("zero")
    assert mae_change.filter(like="edited").tolist() == pytest.approx([4000] * 7)
    assert mae_change.filter(like="unchanged").tolist() == [0] * 7
    assert computed_count == 7


@pytest.fixture(scope="module")
def copied_sweeps(run_serial_sweep, tmp_path_factory):
    """The directory of the copies of two sweeps whose original files are deleted, and their results by name."""
    root = tmp_path_factory.mktemp("copied")
    original, copy = root / "original", root / "copy"
    write_files(original, build_package("lab") | {"study.yaml": STUDY, "worst.py": METRIC, "sizes.py": "size = abs\n"})
    (make_house_frame(seed=1)["fridge"] + 3).to_csv(original / "external.csv")
    array_entry = {"use": "sklearn.dummy.DummyRegressor", "params": {"strategy": "constant", "constant": np.ones(1)}}
    results = {
        "files": run_serial_sweep(original / "study.yaml", **FRIDGE, out=original / "files").results,
        "objects": run_serial_sweep(
            "disaggregate", **FRIDGE, models=[Ridge(2), array_entry], out=original / "objects"
        ).results,
    }
    for name in results:
        shutil.copytree(original / name, copy / name)
    shutil.rmtree(original)
    return copy, results


@pytest.mark.parametrize("name", ["files", "objects"])
def test_sweep_config_has_no_absolute_paths(copied_sweeps, name):
    directory, _ = copied_sweeps
    assert str(directory.parent) not in (directory / name / "config.yaml").read_text()


@pytest.mark.parametrize(("name", "columns"), [("files", ["model", "mae", "worst"]), ("objects", ["model", "mae"])])
def test_copied_sweep_is_reproducible(run_serial_sweep, copied_sweeps, tmp_path, name, columns):
    directory, original_results = copied_sweeps
    nilmbench.convert(make_house_frame(seed=1), name="home", workspace=tmp_path)
    repeated = run_serial_sweep(directory / name / "config.yaml", workspace=tmp_path)
    assert repeated.computed >= 2
    assert repeated.cached == 0
    assert not repeated.failed
    assert repeated.results[columns].equals(original_results[name][columns])


def test_copied_sweep_rejects_other_readings(run_serial_sweep, copied_sweeps, tmp_path):
    directory, _ = copied_sweeps
    nilmbench.convert(make_house_frame(seed=7), name="home", workspace=tmp_path)
    with pytest.raises(NilmbenchError, match="home house 1 are not those that this sweep ran on"):
        run_serial_sweep(directory / "files" / "config.yaml", workspace=tmp_path)


def test_saved_model_runs_only_trusted_unchanged_code(run_serial_sweep, empty_workspace, tmp_path):
    write_files(tmp_path, {"mine.py": MODEL.format(top="", inside="from levels import level"), "levels.py": LEVEL})
    model_directory = (
        run_serial_sweep("disaggregate", **FRIDGE, models=f"{tmp_path}/mine.py:Mine").folder / "models" / "Mine"
    )
    predict = functools.partial(nilmbench.predict, model_directory, make_house_frame(1), check=False)
    with pytest.raises(NilmbenchError, match=r"mine\.Mine.*--trust"):
        predict()
    assert (predict(trust=str(tmp_path / "mine.py")) == 1000).all(axis=None)
    write_files(tmp_path, {"levels.py": LEVEL.replace("1000", "5000")})
    with pytest.raises(NilmbenchError, match=r"levels\.py has changed since"):
        predict(trust=str(tmp_path / "mine.py"))
    assert (predict(trust=str(model_directory / "code" / "mine.py")) == 1000).all(axis=None)
    assert not {"mine", "levels"} & sys.modules.keys()


def test_arrays_with_equal_repr_have_different_keys():
    first, second = np.zeros(5000), np.zeros(5000)
    second[2500] = 1
    assert repr(first) == repr(second)
    assert get_model_key(Ridge, params={"alpha": first}) == get_model_key(Ridge, params={"alpha": first.copy()})
    assert get_model_key(Ridge, params={"alpha": first}) != get_model_key(Ridge, params={"alpha": second})
    assert get_model_key(Ridge(first)) != get_model_key(Ridge(second))


def test_wrapper_is_part_of_key():
    first, second = (functools.update_wrapper(functools.partial(Ridge, alpha), Ridge, updated=()) for alpha in (1, 2))
    assert get_model_key(first) != get_model_key(second)


def test_cached_property_survives_packing():
    class CachedLevel:
        @functools.cached_property
        def level(self):
            return 7

    loaded_class = loader.pack_object(CachedLevel).load()
    assert loaded_class().level == 7
    assert loaded_class is not CachedLevel


@pytest.mark.parametrize("source_type", ["file", "object"])
def test_type_checking_only_annotations(run_serial_sweep, tmp_path, source_type):
    write_files(tmp_path, {"annotated.py": ANNOTATED_MODEL})
    namespace = {"__name__": "__main__"}
    exec(ANNOTATED_MODEL, namespace)
    use = f"{tmp_path}/annotated.py:Mine" if source_type == "file" else namespace["Mine"]
    result = run_serial_sweep("disaggregate", **FRIDGE, models=[{"use": use, "params": {"scale": 2}}])
    predictions = pd.read_parquet(result.folder / "predictions" / "chronological-seed0.parquet")["Mine: fridge"]
    assert set(predictions) == {14}


def test_search_key_depends_on_seed(run_serial_sweep):
    model = {"use": Ridge, "search": {"samples": 2, "space": {"alpha": {"uniform": [1, 9]}}}}
    run_serial_sweep("disaggregate", **FRIDGE, models=[model], seeds=[4])
    plan = run_serial_sweep("disaggregate", **FRIDGE, models=[model], seeds=[5, 4], dry_run=True).results
    assert plan["cached"][plan["trial"].str.startswith("search")].tolist() == [False, False]


def test_tensorflow_upgrade_invalidates_only_networks(monkeypatch, tmp_path):
    write_files(tmp_path, {"net.py": "def net(input_shape, outputs):\n    import keras\n"})
    get_library_version = hashing.get_library_version

    def get_upgraded_version(library):
        return "99" if "tensorflow" in library else get_library_version(library)

    def compute_keys():
        hashing.hash_module_code.cache_clear()
        return np.array([get_model_key(use) for use in ("tcn", f"{tmp_path}/net.py:net", "co")])

    original_keys = compute_keys()
    with monkeypatch.context() as patch:
        patch.setattr(hashing, "get_library_version", get_upgraded_version)
        assert (compute_keys() != original_keys).tolist() == [True, True, False]
    assert (compute_keys() == original_keys).all()


def test_key_covers_code_on_sys_path(tmp_path, monkeypatch):
    imports = f"import sys; sys.path.insert(0, {str(tmp_path / 'lib')!r})\nimport installed"
    files = {"lib/levels.py": LEVEL, "site-packages/installed/__init__.py": "", "site-packages/installed/a.py": ""}
    write_files(tmp_path, files | {"mine.py": MODEL.format(top=imports, inside="from levels import level")})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    keys = [get_model_key(f"{tmp_path}/mine.py:Mine")]
    for name in ("lib/levels.py", "site-packages/installed/a.py", "unused.py"):
        write_files(tmp_path, {name: "level = 1\n"})
        keys.append(get_model_key(f"{tmp_path}/mine.py:Mine"))
    assert len(set(keys[:3])) == 3
    assert keys[3] == keys[2]


def test_computed_import_is_rejected(tmp_path, monkeypatch):
    write_files(tmp_path, {"mine.py": "def mine():\n    return __import__('lev' + 'els')\n", "levels.py": LEVEL})
    monkeypatch.syspath_prepend(tmp_path)
    function, packed = loader.load_user_object(f"{tmp_path}/mine.py:mine", "model")
    with packed.sources.install_importer(), pytest.raises(ImportError, match="Add `import levels`"):
        function()


def test_import_error_names_file_and_line(tmp_path):
    write_files(tmp_path, {"mine.py": "import levels\n", "levels.py": "\n1 / 0\n"})
    with pytest.raises(NilmbenchError, match=r"levels\.py, line 2\): ZeroDivisionError"):
        get_model_key(f"{tmp_path}/mine.py:Mine")


@pytest.mark.parametrize(
    ("entry", "trial_count"), [({}, 1), ({"search": {"samples": 2, "space": {"offset": {"choice": [0, 1]}}}}, 2)]
)
def test_edited_data_file_invalidates_results(run_serial_sweep, tmp_path, entry, trial_count):
    (tmp_path / "level.py").write_text(FILE_READING_MODEL)

    def run_sweep(base_watts, weight):
        (tmp_path / "base.txt").write_text(str(base_watts))
        np.save(tmp_path / "weights.npy", [weight])
        result = run_serial_sweep(
            "disaggregate", models=[{"use": f"{tmp_path}/level.py:Level"} | entry], appliances="kettle"
        )
        return result.computed, result.results.set_index("model")["mae"]["Level"]

    _, original_mae = run_sweep(10_000, 1000)
    assert run_sweep(10_000, 1000) == (0, original_mae)
    assert run_sweep(10_000, 3000) == (trial_count, pytest.approx(original_mae + 2000))
    assert run_sweep(20_000, 3000) == (trial_count, pytest.approx(original_mae + 12_000))
