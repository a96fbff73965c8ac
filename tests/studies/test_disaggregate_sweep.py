"""The disaggregation study end to end, and `predict` and `plot` on its output."""

import shutil

import numpy as np
import pandas as pd
import pytest
import skops.io
from conftest import BASE_ENVIRONMENT, make_house_frame, run_cli

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.inference import predictor


@pytest.fixture(scope="module")
def power_sweep(run_ray_sweep):
    return run_ray_sweep("disaggregate", "home", 1, window_rows=15, training={"epochs": 4, "batch_size": 64})


def test_models_beat_baselines(power_sweep):
    mae = power_sweep.results.groupby("model")["mae"].mean()
    assert power_sweep.failed == 0
    assert mae["context"] < 2
    assert max(mae["seq2point"], mae["co"]) < mae["zero"] / 2 < mae["mean"] / 2


def test_default_on_thresholds(power_sweep):
    assert power_sweep.results.groupby("appliance")["on_watts"].first().to_dict() == {"fridge": 50, "kettle": 500}


def test_zero_mae_is_mean_power(power_sweep):
    mae = power_sweep.results.groupby("model")["mae"].mean()
    y_true = make_house_frame(seed=1)[-864:]
    assert mae["zero"] == pytest.approx(y_true[["fridge", "kettle"]].to_numpy().mean())


@pytest.mark.parametrize("model", ["context", "seq2point", "co"])
def test_predict_command_reproduces_sweep(power_sweep, tmp_path, model):
    make_house_frame(seed=1)[-864:]["mains"].rename("Leistung").to_csv(tmp_path / "mains.csv")
    one_thread = BASE_ENVIRONMENT | {
        "TF_NUM_INTRAOP_THREADS": "1"
    }  # as in the trial: more threads add up in another order
    result = run_cli(
        "predict",
        power_sweep.folder / "models" / model,
        "mains.csv",
        "--out",
        "watts.csv",
        cwd=tmp_path,
        env=one_thread,
    )
    predictions = pd.read_csv(tmp_path / "watts.csv", index_col="time", parse_dates=True).astype(np.float32)
    saved = pd.read_parquet(power_sweep.folder / "predictions" / "chronological-seed0.parquet").set_index("time")
    assert (predictions.index == saved.index).all()
    assert np.array_equal(predictions, saved[[f"{model}: {name}" for name in predictions]])
    assert f"{predictions['kettle'].sum() / 60_000:.2f}" in result.stdout


def test_chunk_size_does_not_change_predictions(power_sweep, empty_workspace, tmp_path, monkeypatch):
    mains = make_house_frame(2, "20s")["mains"]
    mains = mains.drop(mains.index[3000:3600])
    nilmbench.predict(power_sweep.folder / "models" / "context", mains, tmp_path / "whole.parquet")
    monkeypatch.setattr(predictor, "CHUNK_ROWS", 300)
    assert (
        nilmbench.predict(power_sweep.folder / "models" / "context", mains, tmp_path / "chunked.parquet").rows
        == 2880 - 200
    )
    assert pd.read_parquet(tmp_path / "whole.parquet").equals(pd.read_parquet(tmp_path / "chunked.parquet"))


def test_predict_rejects_coarser_period(power_sweep, empty_workspace, tmp_path):
    with pytest.raises(NilmbenchError, match=r"every 900 s.*every 60 s"):
        nilmbench.predict(power_sweep.folder / "models" / "co", make_house_frame(1, "15min"), tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_predict_rejects_sweep_directory(power_sweep, empty_workspace, tmp_path):
    with pytest.raises(NilmbenchError, match=r"Choose one of.*context"):
        nilmbench.predict(power_sweep.folder, make_house_frame(1), tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_predict_rejects_untrusted_model(power_sweep, empty_workspace, tmp_path):
    skops.io.dump(
        [shutil.rmtree], shutil.copytree(power_sweep.folder / "models" / "co", tmp_path / "co") / "part-0.skops"
    )
    with pytest.raises(NilmbenchError, match=r"shutil\.rmtree.*--trust"):
        nilmbench.predict(tmp_path / "co", make_house_frame(1), tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_sweeps_on_one_test_set_are_compared(run_serial_sweep, power_sweep, populated_workspace):
    same = run_serial_sweep("disaggregate", "home", 1, models="mean")
    table = nilmbench.report(power_sweep.folder, same.folder, workspace=populated_workspace).content.tables[0].frame
    assert len(table) == 2 * 7
    assert table["MAE (W)"][:7].is_monotonic_increasing
    assert table["p"][6] < 0.05


def test_sweeps_on_different_test_sets_are_rejected(run_serial_sweep, power_sweep, populated_workspace):
    transfer_sweep = run_serial_sweep("disaggregate", "home", 1, models="mean", test_dataset="ukdale")
    assert set(transfer_sweep.results["protocol"]) == {"transfer"}
    with pytest.raises(NilmbenchError, match="data, labels or protocols differ"):
        nilmbench.report(power_sweep.folder, transfer_sweep.folder, workspace=populated_workspace)


def test_predict_summarises_energy(power_sweep, empty_workspace, tmp_path):
    mains = make_house_frame(4, seed=7)["mains"]
    mains = mains[mains.index.day % 2 == 0].combine_first(mains[:1])  # half the days
    (tmp_path / "out.png").write_text("the user's")
    result = nilmbench.predict(power_sweep.folder / "models" / "context", mains, tmp_path / "out.csv")
    assert result.span[1] - result.span[0] == pd.Timedelta(days=4)
    assert result.coverage == pytest.approx(0.5, abs=0.001)
    assert result.mains_kwh == pytest.approx(mains.sum() / 60_000)
    assert result.unexplained_kwh == pytest.approx(0.0645 * 48, rel=0.1)
    kettle = result.table.frame.iloc[0]
    expected_mae = power_sweep.results.query("model == 'context' and appliance == 'kettle'")["mae"].item()
    assert (kettle["Test MAE (W)"], kettle["Tested in"]) == (pytest.approx(expected_mae), "its own house")
    assert "for 50% of those 4.0 days" in result.table.title
    assert "expect much larger" in result.table.note
    assert result.plot.read_bytes()[1:4] == b"PNG"
    assert (tmp_path / "out.png").read_text() == "the user's"


@pytest.mark.parametrize(
    ("model", "transform", "message"),
    [
        ("context", lambda mains: mains / 1000, "kW"),
        ("context", lambda mains: mains * 100, "against [0-9]+ W in the model's training"),
        ("context", lambda mains: -mains, "current clamp is reversed"),
        ("context", lambda mains: -mains[:300], "reversed"),
        ("context", lambda mains: 0 * mains + 2500, "stuck"),
        ("mean", lambda mains: mains / 5, "the mains to only"),
    ],
)
def test_predict_rejects_implausible_mains(power_sweep, empty_workspace, tmp_path, model, transform, message):
    with pytest.raises(NilmbenchError, match=message):
        nilmbench.predict(
            power_sweep.folder / "models" / model, transform(make_house_frame(2)["mains"]), tmp_path / "out" / "a.csv"
        )
    assert not list(tmp_path.glob("out/*"))


def test_predict_skips_stuck_or_negative_rows(power_sweep, empty_workspace):
    mains = make_house_frame(3)["mains"].copy()
    mains.iloc[1000:1600], mains.iloc[3000:3200] = 2466, -mains.iloc[3000:3200]
    predictions = nilmbench.predict(power_sweep.folder / "models" / "co", mains)
    assert len(predictions) == 4320 - 800
    assert "stuck for 10.0 hours" in " ".join(predictions.attrs["prediction"]["notes"])
    assert len(nilmbench.predict(power_sweep.folder / "models" / "co", mains, check=False)) == 4320


def test_plot_accepts_model_and_day(power_sweep, tmp_path):
    assert (
        nilmbench.plot(power_sweep.folder, tmp_path / "a.pdf", model="CO", day="2024-03-03").read_bytes()[:4] == b"%PDF"
    )


def test_plot_rejects_day_outside_test_part(power_sweep, tmp_path):
    with pytest.raises(NilmbenchError, match="They span 2024-03-03 09:36"):
        nilmbench.plot(power_sweep.folder, tmp_path / "a.png", day="2024-03-01")
