"""A study's `predictions:` goes through the same reader, alignment and checks as `score`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import make_house_frame

import nilmbench
from nilmbench import NilmbenchError

APPLIANCES = ["fridge", "kettle"]


@pytest.fixture(scope="module")
def watts():
    """The submeters of `home` house 1."""
    return make_house_frame(seed=1)[APPLIANCES]


@pytest.fixture
def run_sweep(run_serial_sweep):
    def run_models(*models, **settings):
        return run_serial_sweep("disaggregate", "home", 1, models=list(models), **settings)

    return run_models


def get_mae(sweep, model):
    return sweep.results.query("model == @model")["mae"].tolist()


def test_headers_and_reader_options_apply(run_sweep, watts, tmp_path):
    frame = ((watts + 3) / 1000).shift(freq="60s").tz_convert("Europe/Berlin").tz_localize(None)
    frame.add_suffix(" (kW)").rename_axis("end_time (Europe/Berlin)").to_csv(tmp_path / "headers.csv")
    frame.to_csv(tmp_path / "options.csv")
    (tmp_path / "layout.yaml").write_text("timezone: Europe/Berlin\ntime_at: end\n")
    reader = {"unit": "kW", "layout": tmp_path / "layout.yaml"}
    sweep = run_sweep(
        {"predictions": tmp_path / "headers.csv"},
        {"predictions": tmp_path / "options.csv", "reader": reader},
        period="5min",
    )
    assert get_mae(sweep, "headers") + get_mae(sweep, "options") == pytest.approx([3] * 4, abs=1e-3)
    assert len(list((sweep.folder / "code").glob("*/layout.yaml"))) == 1


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: frame / 1000, r"(?s)--unit.*reader: \{unit: kW\}"),
        (lambda frame: (frame > 0).astype(int), "only 0 and 1"),
        (lambda frame: frame.shift(freq="1h").tz_localize(None), "3600 s earlier"),
        (lambda frame: frame.resample("5min").mean(), "coarser than the period of 60 s"),
        (lambda frame: frame.shift(freq="30s"), "offset from UTC by 30 s"),
    ],
)
def test_misread_file_is_rejected_before_any_trial(run_sweep, watts, tmp_path, transform, message):
    transform(watts).to_csv(tmp_path / "predictions.csv")
    with pytest.raises(NilmbenchError, match=message):
        run_sweep({"predictions": tmp_path / "predictions.csv"}, dry_run=True)


def test_copy_of_the_truth_is_scored_but_not_ranked(run_sweep, watts, tmp_path):
    watts.to_csv(tmp_path / "oracle.csv")
    sweep = run_sweep({"predictions": tmp_path / "oracle.csv"}, "mean")
    assert get_mae(sweep, "oracle") == [0, 0]
    assert set(pd.read_csv(sweep.folder / "tables" / "leaderboard.csv")["Model"]) == {"zero", "mean"}
    assert "oracle is scored but not ranked" in (sweep.folder / "report.html").read_text("utf-8")


def test_file_gives_one_result_unless_it_has_a_seed_column(run_sweep, watts, tmp_path):
    (watts + 2).to_csv(tmp_path / "single.csv")
    pd.concat([(watts + seed).assign(seed=seed) for seed in (4, 8)]).to_csv(tmp_path / "seeded.csv")
    sweep = run_sweep(
        {"predictions": tmp_path / "single.csv"}, {"predictions": tmp_path / "seeded.csv"}, seeds=[0, 1, 2]
    )
    fridge = sweep.results.query("appliance == 'fridge' and model != 'zero'")
    assert fridge[["model", "seed", "mae"]].to_numpy().tolist() == [
        ["single", 0, 2],
        ["seeded", 4, 4],
        ["seeded", 8, 8],
    ]
    manuscript = (sweep.folder / "tables" / "manuscript.md").read_text("utf-8")
    assert "6.0 ± 2.8" in manuscript
    assert "2.0 ± 0.0" not in manuscript


def test_nilmbench_outputs_are_accepted(run_sweep, run_serial_sweep, tmp_path):
    trained = run_sweep("co", "mean", out=tmp_path / "trained")
    sweep_file = trained.folder / trained.results["predictions"].iloc[0]
    with pytest.raises(NilmbenchError, match=r"holds the models co, mean\. Choose one with `from_model`"):
        run_sweep({"predictions": sweep_file}, dry_run=True)
    house = make_house_frame(seed=1)
    mains = house["mains"].drop(house.index[-100:-50])
    predict_file = nilmbench.predict(trained.folder / "models" / "co", mains, tmp_path / "estimates.csv").file
    sweep = run_sweep(
        {"name": "reused", "predictions": sweep_file, "from_model": "co"},
        {"predictions": predict_file},
        out=tmp_path / "scored",
    )
    assert get_mae(sweep, "reused") == get_mae(trained, "co")

    # Declined rows are scored as 0 W, so that every model has the same test rows.
    results = sweep.results.query("model == 'estimates'").set_index("appliance")
    assert results[["rows", "missing_rows"]].to_numpy().tolist() == [[864, 50]] * 2
    y_pred = pd.read_csv(predict_file, index_col=0, parse_dates=True).reindex(house.index[-864:], fill_value=0)
    expected = np.abs(y_pred["fridge"] - house["fridge"][-864:]).mean()
    assert results.loc["fridge", "mae"] == pytest.approx(expected, abs=1e-3)

    shutil.copytree(sweep.folder, tmp_path / "copy")
    repeated = run_serial_sweep(tmp_path / "copy" / "config.yaml", dry_run=True)
    assert repeated.results["cached"].all()
