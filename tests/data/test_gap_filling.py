"""Energy meters, meters that write on change and plugs that are switched off, resampled and checked by arithmetic."""

import numpy as np
import pandas as pd
import pytest
from exports import assert_readings_equal, convert_with_required_options, load_stored, make_house, write_files
from hypothesis import given
from hypothesis import strategies as st

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core.timestamps import SECOND, UNBOUNDED_TIME_RANGE
from nilmbench.data import alignment, labelling
from nilmbench.ingestion import channel_writer

START = pd.Timestamp("2024-03-14", tz="UTC")


def build_series(minutes, values):
    return pd.Series(values, (START + pd.to_timedelta(minutes, "min")).rename("time"), float)


def drop_repeats(series):
    return series[series.diff() != 0]


def join_default_channels(house):
    return alignment.join_channels(house, house.get_mains(), None, *UNBOUNDED_TIME_RANGE, None)[0]


@pytest.mark.parametrize("period", ["30s", "1min", "10min", "1h"])
def test_energy_is_conserved_when_interval_changes(empty_workspace, period):
    minutes = np.r_[np.arange(0, 120, 10), np.arange(120, 180)]
    watt_hours = np.random.default_rng(0).uniform(3, 40, len(minutes))
    nilmbench.convert(build_series(minutes, watt_hours).rename("mains (Wh)"), name="d")
    assert load_stored()["mains"].to_numpy() == pytest.approx(watt_hours * 60 / np.diff(minutes, append=180))
    period_hours = pd.Timedelta(period) / pd.Timedelta("1h")
    assert load_stored(period=period)["mains"].sum() * period_hours == pytest.approx(watt_hours.sum())


def test_end_stamped_energy_keeps_missing_interval(empty_workspace):
    energy = build_series([30, 60, 90, 150, 180], [0.1, 0.3, 0.2, 0.5, 0.1]).rename("mains (kWh)")
    nilmbench.convert(energy.rename_axis("Interval end"), name="d")
    index = pd.date_range(START, periods=6, freq="30min", name="time").as_unit("ns")
    assert_readings_equal(
        load_stored(period="30min"), pd.DataFrame({"mains": [200, 600, 400, np.nan, 1000, 200]}, index)
    )


def test_counter_discontinuities_are_gaps(empty_workspace):
    """The counter has a reset at minute 3, a dropout at minute 7, and no reading from minute 9 to 30."""
    counts = {0: 50, 1: 53, 2: 57, 3: 0, 4: 5, 6: 11, 7: 0, 8: 20, 9: 22, 30: 99, 31: 100, 32: 104}
    counter = build_series(list(counts), list(counts.values())).rename("mains")
    [house] = nilmbench.convert(counter, name="d", unit="Wh-counter").houses
    watts = load_stored(period="1min")["mains"].reset_index(drop=True).dropna()
    assert watts.to_dict() == {0: 180, 1: 240, 3: 300, 4: 180, 5: 180, 8: 120, 30: 60, 31: 240}
    assert house.channels[0].gap_count == 3


@pytest.mark.parametrize("unit", ["kWh", "kWh-counter"])
def test_energy_is_independent_of_part_boundaries(empty_workspace, monkeypatch, unit):
    monkeypatch.setattr(channel_writer, "PART_ROWS", 10)
    frame = make_house(rows=500, period="1h")[["mains"]]
    energy = frame.cumsum().shift(fill_value=0) if "counter" in unit else frame
    [house] = nilmbench.convert(energy / 1000, name="d", unit=unit).houses
    assert len(house.channels[0].parts) > 2
    assert house.channels[0].gap_count == 0
    assert_readings_equal(load_stored(period="1h")[:499], frame[:499])


@given(seed=st.integers(0, 999), period=st.sampled_from([1, 7, 60]), max_task_values=st.integers(40, 2000))
def test_held_readings_are_time_weighted(tmp_path_factory, seed, period, max_task_values):
    rng = np.random.default_rng(seed)
    index = pd.date_range(START, periods=420, freq="1s", name="time")
    plug = pd.Series(rng.choice([0.0, 80, 2000], 420), index).where(rng.random(420) < 0.05).ffill().fillna(5)
    plug_changes = plug.where((plug.diff() != 0) | (index == index[-1]))
    frame = pd.DataFrame({"mains": plug + 200 + rng.integers(9, size=420), "plug": plug_changes})
    [house] = nilmbench.convert(frame, name="d", gaps="hold", workspace=tmp_path_factory.mktemp("hold")).houses
    groups = [[house.get_channel("plug")]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alignment, "MAX_TASK_VALUES", max_task_values)
        _, watts = alignment.load_summed_groups(house, groups, *UNBOUNDED_TIME_RANGE, period * SECOND)
    assert watts[:, 0] == pytest.approx(plug.to_numpy().reshape(-1, period).mean(axis=1))


def test_held_meter_has_gap_while_unavailable(empty_workspace, tmp_path):
    frame = make_house()
    kettle = pd.concat([drop_repeats(frame["kettle"]), build_series([40, 45, 119], [np.nan, 0, 2400])]).sort_index()
    files = {"mains.csv": frame["mains"].rename("W"), "kettle.csv": kettle.rename("W").to_csv(na_rep="unavailable")}
    assert "--gaps kettle=<KIND>" in convert_with_required_options(
        write_files(tmp_path / "in", files), gaps={"kettle": "hold"}
    )
    minutes = np.arange(120)
    expected = frame["kettle"].mask((minutes >= 40) & (minutes < 45)).mask(minutes == 119, 2400)
    assert_readings_equal(load_stored(period="1min")[["kettle"]], expected.to_frame())


def test_thinned_public_house_requires_gap_kind(empty_workspace, tmp_path):
    directory = nilmbench.simulate(tmp_path / "in", "ukdale", 0.5, house=2, channels=14)
    nilmbench.convert(directory, name="full")
    fridge = pd.read_csv(directory / "channel_14.dat", sep=" ", header=None, index_col=0)[1]
    drop_repeats(fridge).to_csv(directory / "channel_14.dat", sep=" ", header=False)
    assert "--gaps fridge=<KIND>" in convert_with_required_options(directory, gaps={"fridge": "hold"})
    full, thinned = (nilmbench.load(name, channels="fridge", period="5min")["fridge"] for name in ("full", "d"))
    assert thinned.reindex_like(full).fillna(0).mean() == pytest.approx(full.mean(), rel=0.02)


@pytest.fixture
def frame_with_outage():
    """A house whose logger fails from minute 60 to 75."""
    frame = make_house(rows=150)
    frame.iloc[60:75] = np.nan
    return frame


@pytest.fixture
def switched_plug_source(frame_with_outage, tmp_path):
    """Its files, with a kettle that logs only around its activations."""
    mains, kettle = frame_with_outage["mains"], frame_with_outage["kettle"]
    is_logged = (kettle.rolling(3, center=True, min_periods=1).max() > 0) | (np.arange(150) % 149 == 0)
    files = {"mains.csv": mains.dropna().rename("W"), "kettle.csv": kettle[is_logged].dropna().rename("W")}
    return write_files(tmp_path / "in", files)


def test_switched_off_plug_is_zero_while_house_logs(empty_workspace, frame_with_outage, switched_plug_source):
    assert "--gaps kettle=<KIND>" in convert_with_required_options(switched_plug_source, gaps={"kettle": "zero"})
    frame = frame_with_outage[["mains", "kettle"]]
    expected = frame.copy()
    expected.iloc[59, 1] = np.nan  # a single minute before an outage is unknown
    assert_readings_equal(load_stored(period="1min"), expected)
    assert_readings_equal(load_stored(period="15min")[:3], frame.resample("15min").mean()[:3])


@pytest.fixture
def houses_by_gap_kind(empty_workspace, switched_plug_source):
    return {
        gap_kind: nilmbench.convert(switched_plug_source, name=gap_kind, gaps=gap_kind).houses[0]
        for gap_kind in ("missing", "zero", "hold")
    }


def test_gap_kind_changes_only_house_hash(houses_by_gap_kind):
    assert len({house.hash for house in houses_by_gap_kind.values()}) == 3
    assert len({house.get_channel("kettle").hash for house in houses_by_gap_kind.values()}) == 1


def test_gap_kind_determines_coverage(houses_by_gap_kind):
    with pytest.raises(NilmbenchError, match="No submeter"):
        join_default_channels(houses_by_gap_kind["missing"])
    for gap_kind in ("zero", "hold"):
        selection = join_default_channels(houses_by_gap_kind[gap_kind])
        assert len(labelling.label_rows(selection, [[labelling.ABOVE_ZERO]]).times) >= 134


def test_multi_year_grid_has_last_bin(empty_workspace):
    frame = make_house(rows=1500, period="12h")
    nilmbench.convert(frame, name="d", gaps={"fridge": "zero", "kettle": "hold"})
    assert_readings_equal(load_stored(period="12h"), frame)


@pytest.fixture
def house_with_stray_row(empty_workspace):
    frame = make_house(rows=1440)
    stray_row = frame[:1].set_axis([pd.Timestamp("2000-01-01", tz="UTC")])
    return nilmbench.convert(pd.concat([stray_row, frame]), name="d").houses[0]


def test_nearly_empty_grid_is_rejected(house_with_stray_row):
    with pytest.raises(NilmbenchError, match="A stray row"):
        nilmbench.load("d", period="6s")
    assert len(nilmbench.load("d", start="2024", period="6s").dropna()) == 14391


def test_too_fine_grid_is_rejected(house_with_stray_row):
    house = house_with_stray_row
    with pytest.raises(NilmbenchError, match="only every 60 s"):
        nilmbench.load("d", start="2024", period="1ms")
    with pytest.raises(NilmbenchError, match="only every 60 s"):
        alignment.ChannelSelection(house, house.channels, *UNBOUNDED_TIME_RANGE, 10**6).split_time_range()
