"""Alignment and labelling, checked against pandas."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core.timestamps import SECOND, UNBOUNDED_TIME_RANGE
from nilmbench.data import alignment, labelling
from nilmbench.ingestion import channel_writer

START = pd.Timestamp("2024-01-01", tz="UTC")


def store_house(workspace=None, **columns):
    """Each column maps seconds to watts. The units are explicit, because the values would fail the unit checks."""
    frame = pd.DataFrame({name: pd.Series(values) for name, values in columns.items()}).sort_index()
    frame = frame.set_axis(START + pd.to_timedelta(frame.index, "s"))
    return nilmbench.convert(frame, name="d", workspace=workspace, unit=dict.fromkeys(columns, "W")).houses[0]


def select_all_channels(house, period=None):
    return alignment.ChannelSelection(house, house.channels, *UNBOUNDED_TIME_RANGE, period)


def join_default_channels(house):
    return alignment.join_channels(house, house.get_mains(), None, *UNBOUNDED_TIME_RANGE, None)


def list_column_names(plug_count):
    return ["mains", *(f"plug{index}" for index in range(plug_count))]


def test_grid_values(empty_workspace):
    """Bin 1 is a mean, bin 5 is forward-filled, and bins 10 to 19 are a gap."""
    store_house(mains={0: 10, 6: 20, 11: 40, 18: 1, 24: 2, 37: 3, 43: 4, 49: 5, 120: 6, 126: 7})
    watts = nilmbench.load("d", period="6s")["mains"]
    assert np.array_equal(watts, [10, 30, 40, 1, 2, 2, 3, 4, 5, 5, *[np.nan] * 10, 6, 7], equal_nan=True)
    assert watts.index[0] == START
    assert (np.diff(watts.index) == pd.Timedelta("6s")).all()


@given(
    seed=st.integers(0, 999),
    plug_count=st.sampled_from([1, 3, 70]),
    max_task_values=st.integers(200, 5000),
    period=st.sampled_from([None, 7]),
)
def test_labels_match_pandas_for_any_task_size(tmp_path_factory, seed, plug_count, max_task_values, period):
    rng = np.random.default_rng(seed)
    workspace = tmp_path_factory.mktemp("labels")
    watts = rng.choice([0, 5, 20, 100, 101, np.nan], (300, plug_count + 1), p=[0.8, 0.05, 0.05, 0.05, 0.045, 0.005])
    house = store_house(workspace, **pd.DataFrame(watts, range(0, 900, 3), list_column_names(plug_count)).to_dict())
    frame = nilmbench.load("d", period=period, workspace=workspace)
    complete_rows = frame.dropna()
    window_sets = [[labelling.ABOVE_ZERO] * plug_count, [(20, 100)] * plug_count]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alignment, "MAX_TASK_VALUES", max_task_values * (1 + plug_count // 10))
        labelled = labelling.label_rows(select_all_channels(house, period and period * SECOND), window_sets)

    assert np.array_equal(labelled.times, complete_rows.index.asi8)
    assert np.array_equal(labelled.mains[:, 0], complete_rows["mains"])
    assert labelled.dropped_count == frame["mains"].count() - len(complete_rows)
    plugs = complete_rows.iloc[:, 1:]
    for labels, is_on in zip(labelled.labels, (plugs > 0, (plugs >= 20) & (plugs <= 100)), strict=True):
        assert np.array_equal(labels.states[labels.classes], is_on)
        assert len(labels.states) == len(is_on.drop_duplicates())
        class_keys = pd.Series([row.tobytes().hex() for row in is_on.to_numpy()])
        expected_rows = np.flatnonzero(class_keys.map(class_keys.value_counts()) >= 5)
        assert np.array_equal(labels.filter_rare_classes(np.arange(len(is_on)), 5), expected_rows)


@pytest.mark.parametrize("period", [None, pd.Timedelta("1D").value])
def test_shared_timestamps_across_parts(empty_workspace, tmp_path, monkeypatch, period):
    """The kettle has the same timestamps too, but its duplicate lines give it other part boundaries."""
    monkeypatch.setattr(channel_writer, "PART_ROWS", 10)
    days = np.arange(60)
    watts = {"mains": days + 100, "fridge": days % 3, "kettle": days % 5}
    (tmp_path / "labels.dat").write_text("1 mains\n2 fridge\n3 kettle\n")
    for number, (name, values) in enumerate(watts.items(), 1):
        lines = np.column_stack([START.timestamp() + days * 86400, values])
        np.savetxt(tmp_path / f"channel_{number}.dat", lines.repeat(2 if name == "kettle" else 1, axis=0), "%d")
    [house] = nilmbench.convert(tmp_path, name="d", unit={"mains": "W"}).houses
    mains, fridge, kettle = house.channels
    assert mains.timestamp_hash == fridge.timestamp_hash != kettle.timestamp_hash
    assert 1 < len(mains.parts) < len(kettle.parts)
    start, end = ((START + pd.Timedelta(days=day)).value for day in (5, 47))
    _, loaded_watts = select_all_channels(house, period).load_rows(start, end)
    assert np.array_equal(loaded_watts, np.array(list(watts.values()))[:, 5:47])


def test_labelled_rows_retain_no_submeter_watts(empty_workspace):
    house = store_house(**dict.fromkeys(list_column_names(30), np.ones(20_000)))
    selection = select_all_channels(house)
    tracemalloc.start()
    [labelled] = selection.map_partitions(labelling._label_partition, 1, np.tile([0.0, 9.0], (1, 30, 1)))
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(labelled.times) == 20_000
    assert retained_bytes < 20_000 * 30 * 8 / 2


def test_bursty_readings_have_no_gaps(empty_workspace):
    house = store_house(mains=dict.fromkeys(np.cumsum([1, 2, 15] * 50), 9))
    assert house.channels[0].gap_count == 0
    assert nilmbench.load("d", period="6s")["mains"].notna().all()


def test_shared_timestamps_need_no_grid(empty_workspace):
    house = store_house(mains=dict.fromkeys(range(600), 9), fridge=dict.fromkeys(range(0, 600, 3), 1))
    selection, _ = join_default_channels(house)
    assert selection.period is None


@pytest.fixture
def unsynchronized_house(empty_workspace):
    seconds = {"mains": range(600), "fridge": range(1, 600, 6), "kettle": range(4, 600, 6), "lamp": range(2, 300, 6)}
    return store_house(**{name: dict.fromkeys(times, 1) for name, times in seconds.items()})


def test_disjoint_timestamps_are_resampled(unsynchronized_house):
    selection, _ = join_default_channels(unsynchronized_house)
    assert selection.period == 6e9
    assert len(labelling.label_rows(selection, [[labelling.ABOVE_ZERO] * 2]).times) == 100


def test_low_coverage_submeter_is_excluded(unsynchronized_house):
    _, excluded = join_default_channels(unsynchronized_house)
    assert excluded == {"lamp": pytest.approx(0.5)}


def test_empty_join_reports_time_ranges(empty_workspace):
    house = store_house(mains=dict.fromkeys(range(100), 9), fridge=dict.fromkeys(range(4000, 4100), 1))
    with pytest.raises(NilmbenchError, match="fridge 2024-01-01 01:06"):
        labelling.label_rows(select_all_channels(house), [[labelling.ABOVE_ZERO]])


FRIDGE_WATTS = np.array([0] * 5 + [4] * 55 + [200] * 40)


@pytest.fixture
def fridge_selection(empty_workspace):
    return select_all_channels(store_house(mains=FRIDGE_WATTS + 50, fridge=FRIDGE_WATTS))


def test_power_statistics(fridge_selection):
    statistics = [column[0] for column in labelling.compute_power_statistics(fridge_selection, 1).values()]
    assert statistics == pytest.approx([200, 4, FRIDGE_WATTS[5:].mean(), FRIDGE_WATTS[5:].std(), 95, 5])


def test_derived_windows(fridge_selection):
    assert labelling.derive_windows(fridge_selection, 1) == [(100, 250)]


@pytest.mark.parametrize(("watts", "expected"), [([1, 1, 3, 2000, np.nan], 6), ([0, 0, 3, 2000], 0), ([50, 2000], 0)])
def test_on_threshold(watts, expected):
    assert labelling.estimate_on_threshold(np.array(watts)) == expected
