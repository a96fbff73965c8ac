"""`score` reads its inputs with `convert`'s reader, aligns them, and rejects what it would misread."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from conftest import make_house_frame, run_cli

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.evaluation.uncertainty import paired_p

APPLIANCES = ["fridge", "kettle"]
pytestmark = pytest.mark.usefixtures("empty_workspace")


@pytest.fixture(scope="module")
def watts():
    return make_house_frame(1, start="2024-07-01")[APPLIANCES]


@pytest.fixture(scope="module")
def trained_sweep(run_serial_sweep, tmp_path_factory):
    return run_serial_sweep("disaggregate", "home", 1, models=["co", "mean"], out=tmp_path_factory.mktemp("trained"))


def assert_perfect(scores, period_seconds):
    assert scores["mae"].tolist() == pytest.approx([0] * len(scores), abs=1e-3)
    assert scores["period"].tolist() == [period_seconds] * len(scores)


@pytest.mark.parametrize("period", [None, "15min"])
def test_finer_predictions_are_averaged(watts, period):
    assert_perfect(nilmbench.score(watts.resample("15min").mean(), watts, period=period), 900)


def test_finer_truth_is_averaged(watts):
    assert_perfect(nilmbench.score(watts, watts.resample("15min").mean()), 900)


def test_unaligned_periods_use_common_multiple(watts):
    assert_perfect(nilmbench.score(watts.resample("2min").mean(), watts.resample("3min").mean()), 360)


def test_stray_row_changes_neither_period_nor_threshold(watts):
    stray_row = watts.iloc[[100]].shift(freq="1s")
    scores = nilmbench.score(watts, pd.concat([watts, stray_row]))
    assert_perfect(scores, 60)
    assert scores.loc["kettle", "on_watts"] == 500


def test_averaging_skips_times_without_truth(watts):
    truth = watts.drop(watts.index[3::7])
    assert_perfect(nilmbench.score(truth, watts, period="15min"), 900)


def test_gap_inside_an_averaged_row_is_rejected(watts):
    with pytest.raises(NilmbenchError, match=r"no prediction for 1 of its 96 rows .* 2024-07-01 00:15 UTC"):
        nilmbench.score(watts.resample("15min").mean(), watts.drop(watts.index[20]))


def test_irregular_readings_are_averaged_like_truth():
    rng = np.random.default_rng(0)
    readings = make_house_frame(0.2, "6s")
    readings = readings.set_axis(readings.index + pd.to_timedelta(rng.integers(0, 4, len(readings)), "s"))
    readings = readings[rng.random(len(readings)) > 0.1]
    nilmbench.convert(readings, name="logger")
    assert_perfect(nilmbench.score("logger", readings[APPLIANCES], period="5min"), 300)
    minute_means = nilmbench.load("logger", channels=APPLIANCES, period="60s")
    assert_perfect(nilmbench.score("logger", minute_means, period="5min"), 300)


def test_hours_in_a_half_hour_zone_keep_their_grid():
    readings = make_house_frame(1).tz_localize(None).tz_localize("Asia/Kolkata")
    nilmbench.convert(readings, name="india")
    scores = nilmbench.score("india", readings[APPLIANCES].resample("1h").mean())
    assert_perfect(scores, 3600)
    assert scores["rows"].tolist() == [24, 24]


def test_offset_hourly_grids_are_rejected(watts):
    local_hours = watts.tz_convert("Asia/Kolkata").resample("1h").mean()
    with pytest.raises(NilmbenchError, match="offset from UTC by 1800 s"):
        nilmbench.score(watts.resample("1h").mean(), local_hours)


def test_notation_is_read_from_headers(watts, tmp_path):
    frame = (watts / 1000).add_suffix(" (kW)").shift(freq="60s").tz_convert("Europe/London").tz_localize(None)
    frame.rename_axis("end_time (Europe/London)").to_csv(tmp_path / "predictions.csv")
    assert_perfect(nilmbench.score(watts, tmp_path / "predictions.csv"), 60)


@pytest.mark.parametrize(
    ("transform", "message", "options"),
    [
        (lambda frame: frame / 1000, "--unit", {"unit": "kW"}),
        (lambda frame: frame.assign(fridge=frame["fridge"] / 1000), "read as kW", {"unit": {"fridge": "kW"}}),
        (lambda frame: frame.shift(freq="1h").tz_localize(None), "3600 s earlier", {"timezone": "Europe/London"}),
        (lambda frame: frame.shift(freq="60s"), "60 s earlier", {"time_at": "end"}),
        (lambda frame: (frame > 0).astype(int), "only 0 and 1", {"scale": {"fridge": 120, "kettle": 2400}}),
    ],
)
def test_unstated_notation_requires_an_option(watts, transform, message, options):
    with pytest.raises(NilmbenchError, match=message):
        nilmbench.score(watts, transform(watts))
    assert_perfect(nilmbench.score(watts, transform(watts), **options), 60)


def test_inaccurate_kilowatts_require_a_unit(watts):
    predictions = watts.assign(kettle=np.random.default_rng(0).permutation(watts["kettle"]) / 1000)
    with pytest.raises(NilmbenchError, match=r"peaks at 2\.4 W, and the appliance operates at 2,400 W"):
        nilmbench.score(watts, predictions)
    assert nilmbench.score(watts, predictions, unit="W").loc["kettle", "skill"] == pytest.approx(0, abs=0.01)


def test_inaccurate_predictions_pass_the_checks(watts):
    rng = np.random.default_rng(0)
    for predictions in (watts * 0, watts * 0 + watts.mean(), watts * 0.5, watts + rng.normal(0, 200, watts.shape)):
        expected = (predictions.clip(lower=0) - watts).abs().mean()
        assert nilmbench.score(watts, predictions.tz_localize(None))["mae"].tolist() == pytest.approx(expected.tolist())


def test_one_threshold_applies_to_all_appliances(watts):
    scores = nilmbench.score(watts, watts, on_watts=10)
    assert scores["on_watts"].tolist() == [10, 10]
    assert scores["f1"].tolist() == [1, 1]


def test_two_level_columns(watts):
    frame = watts[["kettle"]].set_axis(pd.MultiIndex.from_tuples([("power", "active")]), axis=1)
    assert_perfect(nilmbench.score(frame, frame), 60)


@pytest.mark.parametrize("role", ["truth", "predicted"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame[["kettle", "kettle"]], "2 columns named 'kettle'"),
        (lambda frame: frame.assign(fridge="off", kettle="on"), "holds no readings"),
        (lambda frame: frame.replace(2400, np.inf), "infinite in column 'kettle', first at 2024-07-01"),
        (lambda frame: frame.reset_index(drop=True), "no time column"),
        (lambda frame: frame[:0], "is empty"),
        (lambda frame: frame.to_numpy(), "not ndarray"),
    ],
)
def test_invalid_frame_is_rejected_with_the_cause(watts, role, corrupt, message):
    with pytest.raises(NilmbenchError, match=message):
        nilmbench.score(**{"truth": watts, "predicted": watts} | {role: corrupt(watts)})


def test_missing_rows_are_rejected(watts):
    with pytest.raises(NilmbenchError, match="no prediction for 1 of its 1,440 rows"):
        nilmbench.score(watts, watts.drop(watts.index[5]))


def test_allow_missing_counts_missing_rows(watts):
    scores = nilmbench.score(watts, watts.drop(watts.index[5]), allow_missing=True)
    assert scores[["rows", "missing_rows"]].to_numpy().tolist() == [[1439, 1]] * 2


def test_column_without_submeter_is_not_scored(watts):
    scores = nilmbench.score(watts, watts.assign(other=70.0))
    assert scores["rows"].tolist() == [1440, 1440, 0]
    assert "no submeter" in scores.loc["other", "remark"]


@pytest.fixture(scope="module")
def keyed_predictions(watts):
    """Two houses and two seeds, each with an error of 10 * house + seed watts."""
    keys = itertools.product((1, 2), (0, 7))
    return pd.concat([(watts + 10 * house + seed).assign(house=house, seed=seed) for house, seed in keys])


def test_several_houses_require_a_selection(watts, keyed_predictions):
    with pytest.raises(NilmbenchError, match="holds houses 1, 2"):
        nilmbench.score(watts, keyed_predictions)


def test_empty_house_column_is_rejected(watts):
    with pytest.raises(NilmbenchError, match="the column 'house' is empty"):
        nilmbench.score(watts, watts.assign(house=None))


def test_each_seed_is_scored(watts, keyed_predictions):
    mae = nilmbench.score(watts, keyed_predictions, house=2)["mae"]
    assert mae.to_dict() == {(0, "fridge"): 20, (0, "kettle"): 20, (7, "fridge"): 27, (7, "kettle"): 27}


@pytest.mark.parametrize(
    "text",
    [
        "Our results\n\nTime;Fridge;House\n13.03.2024 00:00;91,5;1\n;;\n13.03.2024 00:01;2;1\n\n",
        "\ufeffhouse\tFRIDGE\ttimestamp\r\nHouse 1\t91.5\t2024-03-13T01:00+01:00\r\nhouse_1\t2\t2024-03-13T00:01Z\r\n",
        "time,house,fridge\n1710288060,1.0,2\n1710288000,1.0,91.5\n",
    ],
)
def test_csv_dialects(tmp_path, text):
    (tmp_path / "predictions.csv").write_text(text, encoding="utf-8")
    truth = pd.DataFrame({"fridge": [91.5, 2]}, pd.date_range("2024-03-13", periods=2, freq="60s", tz="UTC"))
    assert_perfect(nilmbench.score(truth, tmp_path / "predictions.csv", house=1), 60)


def test_sweep_predictions_reproduce_results(trained_sweep, populated_workspace):
    path = trained_sweep.folder / trained_sweep.results["predictions"].iloc[0]
    columns = ["mae", "low", "high", "skill", "f1", "rows", "on_watts"]
    expected = trained_sweep.results.set_index(["model", "appliance"])[columns].sort_index()
    for scores in (nilmbench.score(path, path), nilmbench.score("home", path, house=1, workspace=populated_workspace)):
        pd.testing.assert_frame_equal(scores[columns].sort_index(), expected, check_dtype=False)
    assert nilmbench.score(path, path, model="co")["mae"].to_dict() == expected.loc["co", "mae"].to_dict()


def test_rows_that_predict_declined_are_counted(trained_sweep, tmp_path):
    house = make_house_frame(seed=1)
    mains = house["mains"].copy()
    mains.iloc[1000:1600] = 333.0  # a stuck meter
    model = nilmbench.load_model(trained_sweep.folder / "models" / "co")
    frame = nilmbench.predict(model, mains)
    declined_count = len(house) - len(frame)
    assert declined_count >= 600
    for predictions in (frame, nilmbench.predict(model, mains, tmp_path / "watts.csv").file):
        scores = nilmbench.score(house[APPLIANCES], predictions)
        assert scores[["rows", "missing_rows"]].to_numpy().tolist() == [[len(frame), declined_count]] * 2


def test_outages_of_the_truth_are_not_scored():
    house = make_house_frame()
    predictions = house[APPLIANCES].copy()
    house.iloc[1000:1600] = house.iloc[999].to_numpy()  # a publisher's forward fill
    nilmbench.convert(house, name="filled")
    for truth in (house, "filled"):
        scores = nilmbench.score(truth, predictions)
        assert_perfect(scores, 60)
        assert scores["rows"].tolist() == [len(house) - 601] * 2


def test_prediction_span_survives_parquet(trained_sweep):
    frame = nilmbench.predict(trained_sweep.folder / "models" / "co", make_house_frame(1)["mains"])
    restored = pd.read_parquet(io.BytesIO(frame.to_parquet()))
    expected = [pd.Timestamp("2024-03-01", tz="UTC"), pd.Timestamp("2024-03-02", tz="UTC")]
    assert list(map(pd.Timestamp, restored.attrs["prediction"]["span"])) == expected


def test_convert_rejects_an_empty_list_of_sources():
    with pytest.raises(NilmbenchError, match=r"(?i)no source"):
        nilmbench.convert([])


def test_paired_p_rejects_several_appliances(trained_sweep):
    draws = pd.read_parquet(trained_sweep.folder / "details" / "draws.parquet")
    ids = trained_sweep.results.set_index("model")["id"]
    with pytest.raises(NilmbenchError, match=r"shapes \(1000, 2\) and \(1000, 2\)"):
        paired_p(draws[ids["co"]], draws[ids["mean"]])


def test_command_prints_and_writes_scores(watts, tmp_path):
    watts.to_csv(tmp_path / "truth.csv")
    ((watts + 5) / 1000).to_csv(tmp_path / "predictions.csv")
    options = ["--unit", "kW", "--period", "5min", "--on-watts", "fridge=60", "--out", "scores.csv"]
    result = run_cli("score", "truth.csv", "predictions.csv", *options, cwd=tmp_path)
    assert result.stdout.split("fridge")[1].split()[0] == "5.0"
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="appliance")
    assert scores.loc["fridge", ["mae", "period", "on_watts"]].tolist() == pytest.approx([5, 300, 60])
