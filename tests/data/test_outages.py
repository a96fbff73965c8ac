"""A constant mains is an outage in every reader of the store, and real constant readings stay."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from conftest import make_house_frame
from hypothesis import given
from hypothesis import strategies as st

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core.timestamps import SECOND
from nilmbench.core.workspace import Workspace
from nilmbench.data.outages import find_outages
from nilmbench.data.store.parquet_store import Store, read_channel
from nilmbench.sweeps import pipeline

SERIAL = {"serial": True, "progress": False}


@pytest.fixture(autouse=True)
def skip_publishing(monkeypatch):
    monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])


def fill_forward(frame, first_row, stop_row, columns=("mains", "fridge", "kettle")):
    """The run's level occurs nowhere else, so its rows are exactly [first_row, stop_row)."""
    frame = frame.copy()
    for column in columns:
        frame.iloc[first_row:stop_row, frame.columns.get_loc(column)] = {"mains": 333.0, "fridge": 120.0}.get(column, 0)
    return frame


def count_missing_rows(frame, **options):
    nilmbench.convert(frame, name="home", **options)
    return nilmbench.load("home", period="60s").isna().sum().to_dict()


def test_filled_outage_is_masked_only_on_reading(empty_workspace):
    frame = fill_forward(make_house_frame(), 1000, 1600)
    assert count_missing_rows(frame) == {"mains": 600, "fridge": 600, "kettle": 600}
    np.testing.assert_array_equal(nilmbench.load("home").to_numpy(), frame.to_numpy())


def test_submeter_step_reveals_short_outage(empty_workspace):
    frame = fill_forward(make_house_frame(), 1000, 1090, columns=["mains"])
    assert count_missing_rows(frame) == {"mains": 90, "fridge": 0, "kettle": 0}


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda frame: fill_forward(frame, 1000, 1300), {}),
        (lambda frame: fill_forward(frame, 1000, 2800).round(-2), {}),
        (lambda frame: fill_forward(frame, 1000, 2800), {"gaps": "mains=hold"}),
        (lambda frame: frame.assign(mains=frame["mains"].mask(frame.index.hour.isin(range(9, 17)), 0)), {}),
    ],
    ids=["quiet night", "coarse meter", "meter that writes on change", "import meter under solar power"],
)
def test_real_constant_readings_stay(empty_workspace, transform, options):
    assert count_missing_rows(transform(make_house_frame()), **options)["mains"] == 0


def test_one_constant_leg_is_no_outage(empty_workspace):
    frame = make_house_frame().rename(columns={"mains": "mains_1"}).assign(mains_2=12.0)
    assert not any(count_missing_rows(frame).values())


@pytest.mark.parametrize(("settings", "expected_rows"), [({}, 4320 - 600), ({"outages": "keep"}, 4320)])
def test_outages_setting_controls_sweep_rows(empty_workspace, settings, expected_rows):
    for house in (1, 2):
        nilmbench.convert(fill_forward(make_house_frame(seed=house), 1000, 1600), name="home", house=house)
    sweep = nilmbench.sweep("disaggregate", house=1, test_house=2, models="mean", **SERIAL, **settings)
    assert set(sweep.results["rows"]) == set(sweep.results["train_rows"]) == {expected_rows}
    assert "Outages of 10.0 hours" in (sweep.folder / "provenance.json").read_text()


@pytest.fixture(scope="module")
def partitioned_house(tmp_path_factory):
    """Its mains is split into parts of 250 rows, so that each outage spans several."""
    workspace = tmp_path_factory.mktemp("outages")
    frame = fill_forward(fill_forward(make_house_frame(), 900, 1700), 2980, 3050, columns=["mains"])
    nilmbench.convert(frame, name="home", workspace=workspace)
    store = Store(Workspace.from_paths(workspace).store)
    house = store.get_house("home")
    mains, *submeters = house.channels
    times, watts = read_channel(house, mains, mains.start, mains.end + 1)
    parts = tuple(
        store.write_part(
            f"home/{house.directory}", f"split-{row}.parquet", times[row : row + 250], watts[row : row + 250]
        )
        for row in range(0, len(times), 250)
    )
    return dataclasses.replace(house, channels=(dataclasses.replace(mains, parts=parts), *submeters))


@given(st.integers(0, 4320), st.integers(1, 2000))
def test_outages_do_not_depend_on_the_requested_range(partitioned_house, first_row, row_count):
    origin, minute = partitioned_house.time_range[0], 60 * SECOND
    outages = find_outages(partitioned_house, origin + first_row * minute, origin + (first_row + row_count) * minute)
    actual = (np.column_stack([outages.mains.starts, outages.mains.ends]) - origin) // minute
    expected = [run for run in ([900, 1700], [2980, 3050]) if run[0] < first_row + row_count and run[1] > first_row]
    assert actual.tolist() == expected


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A model of 60 s whose training data has an outage of 20 hours."""
    workspace = tmp_path_factory.mktemp("model")
    nilmbench.convert(fill_forward(make_house_frame(), 1000, 2200), name="home", workspace=workspace)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])
        return nilmbench.sweep("disaggregate", models="co", workspace=workspace, **SERIAL).folder / "models" / "co"


def test_training_outage_does_not_affect_predict(empty_workspace, model_directory):
    assert len(nilmbench.predict(model_directory, fill_forward(make_house_frame(), 1000, 1600)["mains"])) == 4320 - 600


def test_predict_skips_coarse_rows(empty_workspace, model_directory):
    mains = make_house_frame(10)["mains"]
    fine, coarse = mains[:5040], mains[5040:].resample("3min").mean()
    estimates = nilmbench.predict(model_directory, pd.concat([fine, coarse]))
    assert estimates.index[: len(fine)].equals(fine.index) and len(estimates) <= len(fine) + 1
    assert estimates.attrs["prediction"]["coverage"] == pytest.approx(0.35, abs=0.01)
    assert "155.9 hours the readings are further apart" in " ".join(estimates.attrs["prediction"]["notes"])


def test_predict_rejects_coarse_source(empty_workspace, model_directory):
    with pytest.raises(NilmbenchError, match="a reading every 90 s"):
        nilmbench.predict(model_directory, make_house_frame(period="90s")["mains"])


def test_predict_tolerates_irregular_readings(empty_workspace, model_directory):
    mains, rng = make_house_frame()["mains"], np.random.default_rng(0)
    mains.index += pd.to_timedelta(rng.integers(0, 10, len(mains)), "s")
    assert len(nilmbench.predict(model_directory, mains[rng.random(len(mains)) > 0.03])) >= 4310
