"""Which trials a sweep plans, under which names, and which costs each reports."""

import numpy as np
import pytest
from conftest import make_house_frame
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from typer.testing import CliRunner

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.models import registry
from nilmbench.models.config import ModelEntry
from nilmbench.models.spec import DEFAULT_OPTIONS_KEY

FRIDGE = {"dataset": "home", "house": 1, "appliances": "fridge", "window_rows": 3}
RANDOM_MODEL = """
import os
import numpy as np

class Random:
    def __init__(self, offset=0):
        self.offset = offset

    def fit(self, X, y):
        self.watts = int.from_bytes(os.urandom(2)) + self.offset

    def predict(self, X):
        return np.full(len(X), self.watts)
"""
LAZY_MODEL = """
import numpy as np

class Lazy:
    def fit(self, X, y):
        import slow_module

    def predict(self, X):
        return np.zeros(len(X))
"""
SLOW_MODULE = "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end:\n    pass\n"


def get_mae(sweep):
    return sweep.results.set_index("model")["mae"]


def test_rerun_replaces_only_the_named_models_entries(run_serial_sweep, tmp_path):
    (tmp_path / "random_model.py").write_text(RANDOM_MODEL)
    use = f"{tmp_path}/random_model.py:Random"
    models = [{"use": use, "name": "grid", "grid": {"offset": [1, 2]}}, {"use": use, "name": "other"}]
    first = run_serial_sweep("disaggregate", **FRIDGE, models=models)
    rerun = run_serial_sweep("disaggregate", **FRIDGE, models=models, rerun="grid")
    assert rerun.cached_user_models == ["other"]
    assert get_mae(rerun)["other"] == get_mae(first)["other"]
    assert not get_mae(rerun).filter(like="grid").equals(get_mae(first).filter(like="grid"))
    again = run_serial_sweep("disaggregate", **FRIDGE, models=models)
    assert again.computed == 0 and get_mae(again).equals(get_mae(rerun))


def test_unknown_rerun_name_is_rejected(run_serial_sweep):
    models = [{"use": DummyRegressor, "name": "other"}]
    with pytest.raises(NilmbenchError, match=r"Unknown model for --rerun 'othr'\. Did you mean 'other'"):
        run_serial_sweep("disaggregate", **FRIDGE, models=models, rerun=["othr"])


def test_summary_names_cached_user_models_and_saved_models(populated_workspace):
    from nilmbench.cli import app

    arguments = ["sweep", "--study", "disaggregate", "--dataset", "home", "--house", "1", "--serial"]
    arguments += ["--workspace", str(populated_workspace), "--set", "appliances=kettle"]
    arguments += ["--set", "models=[{use: sklearn.dummy.DummyRegressor, name: zero_inflated}]"]
    rerun, cached = (CliRunner().invoke(app, arguments + flags).output for flags in (["--rerun", "zero_inflated"], []))
    assert "from the cache" not in rerun
    assert "Your models with results from the cache: zero_inflated." in " ".join(cached.split())
    assert " ".join(cached.split()).count("models: zero_inflated") == 1


def test_cpu_result_is_not_reused_for_a_gpu(run_serial_sweep):
    settings = FRIDGE | {"models": [Ridge(3)]}
    run_serial_sweep("disaggregate", **settings)
    for gpu_count, is_cached in ((0, True), (1, False)):
        trials = run_serial_sweep("disaggregate", **settings, resources={"gpus": gpu_count}, dry_run=True).results
        assert trials["cached"][trials["trial"].str.startswith("Ridge")].tolist() == [is_cached]


def test_user_network_gets_the_studys_training():
    def build_network(input_shape, outputs):
        raise AssertionError("Resolving a model must not build it.")

    settings = {"training": {"epochs": 3, "batch_size": 128}}
    entries = [ModelEntry(use=build_network), ModelEntry(use=build_network, name="longer", training={"epochs": 9})]
    trainings = [model.settings[DEFAULT_OPTIONS_KEY] for model in registry.resolve_models(entries, "watts", settings)]
    assert [(training.get("epochs"), training.get("batch_size")) for training in trainings] == [(3, 128), (9, 128)]


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["truth"], {}, "'truth' is reserved"),
        (["a", "a-seed1"], {"seeds": [0, 1]}, "both be saved in models/a-seed1"),
        (["a b", "a_b"], {"period": ["60s", "120s"]}, "both be saved in models/a_b"),
        (["a", "A"], {}, "both be saved in models/A"),
    ],
)
def test_colliding_model_names_are_rejected(run_serial_sweep, names, settings, message):
    models = [{"use": DummyRegressor, "name": name} for name in names]
    with pytest.raises(NilmbenchError, match=message):
        run_serial_sweep("disaggregate", **FRIDGE, models=models, dry_run=True, **settings)


def test_appliance_in_one_block_leaves_the_others_scored(empty_workspace):
    frame = make_house_frame()
    frame.loc[frame.index[600] :, "kettle"] = np.nan
    nilmbench.convert(frame, name="partial")
    sweep = nilmbench.sweep("disaggregate", protocols="blocked", models=["mean", Ridge()], serial=True, progress=False)
    assert not sweep.failed
    scored = sweep.results.dropna(subset="mae")
    assert sorted(zip(scored["appliance"], scored["model"], strict=True)) == [
        ("fridge", name) for name in ("Ridge", "mean", "zero")
    ]
    assert "all its readings are in one block" in (sweep.folder / "report.html").read_text()


def test_costs_exclude_imports_and_give_the_whole_models_size(run_serial_sweep, tmp_path):
    (tmp_path / "lazy_model.py").write_text(LAZY_MODEL)
    (tmp_path / "slow_module.py").write_text(SLOW_MODULE)
    models = [f"{tmp_path}/lazy_model.py:Lazy", "mean"]
    sweep = run_serial_sweep("disaggregate", "home", 1, window_rows=3, models=models)
    results = sweep.results.set_index("model")
    assert results.loc["Lazy", "train_seconds"].max() < 0.2
    model_bytes = (sweep.folder / "models" / "mean" / "part-0.skops").stat().st_size
    assert results.loc["mean", "model_bytes"].tolist() == [model_bytes] * 2


def test_diverged_loss_is_reported(run_serial_sweep):
    class Diverging(DummyRegressor):
        def fit(self, X, y):
            self.history_ = [{"epoch": 1, "loss": 1.0}, {"epoch": 2, "loss": np.nan}]
            return super().fit(X, y)

    sweep = run_serial_sweep("disaggregate", **FRIDGE, models=[Diverging])
    assert sweep.results.set_index("model")["diverged_epoch"].dropna().to_dict() == {"Diverging": 2}
    report = (sweep.folder / "report.html").read_text()
    assert "Diverging diverged in 1 of its results" in report and ">in epoch 2<" in report


def test_oversized_sweep_is_rejected_before_any_data_is_read(empty_workspace):
    periods = [f"{60 + seconds}s" for seconds in range(200)]
    with pytest.raises(NilmbenchError, match=r"1,000 seeds x 200 periods.*limit of 100,000"):
        nilmbench.sweep("disaggregate", seeds=list(range(1000)), period=periods, dry_run=True)
    assert not empty_workspace.exists()
