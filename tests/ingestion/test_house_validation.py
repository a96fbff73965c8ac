"""Validation rejects values that cannot be a house's watts, in any format, and accepts realistic ones."""

import numpy as np
import pandas as pd
import pytest
from exports import assert_readings_equal, convert_with_required_options, load_stored, make_house, write_files

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.ingestion import pipeline
from nilmbench.ingestion.source import ReaderConfig

WATTS = make_house()
IS_FIFTH_ROW = np.arange(len(WATTS)) % 5 == 0


def to_channel_files(frame):
    seconds = frame.set_axis(frame.index.as_unit("s").asi8)
    files = {
        f"channel_{number}.dat": seconds[name].to_csv(sep=" ", header=False) for number, name in enumerate(frame, 1)
    }
    return files | {"labels.dat": "".join(f"{number} {name}\n" for number, name in enumerate(frame, 1))}


def replace_every_fifth_mains(values):
    return WATTS.assign(mains=WATTS["mains"].mask(IS_FIFTH_ROW, values))


# The readings, the options that the error must name, and the expected stored readings.
INVALID_CASES = {
    "kilowatts": (WATTS / 1000, {"unit": "kW"}, WATTS),
    "a mains in kilowatts": (WATTS.assign(mains=WATTS["mains"] / 1000), {"unit": "mains=kW"}, WATTS),
    "a plug in kilowatts": (WATTS.assign(kettle=WATTS["kettle"] / 1000), {"unit": "kettle=kW"}, WATTS),
    "a plug in energy": (WATTS.assign(kettle=WATTS["kettle"] / 60), {"unit": "kettle=Wh"}, WATTS),
    "counters": (WATTS.cumsum().shift(fill_value=0) / 60 + 5e6, {"unit": "Wh-counter"}, WATTS[:-1]),
    "-1": (replace_every_fifth_mains(-1), {"missing": -1}, replace_every_fifth_mains(np.nan)),
    "overflows": (replace_every_fifth_mains(4294967295), {"missing": 4294967295}, replace_every_fifth_mains(np.nan)),
}


@pytest.mark.parametrize("layout", ["table", "channels"])
@pytest.mark.parametrize("case", INVALID_CASES)
def test_non_watt_values_require_an_option(empty_workspace, tmp_path, case, layout):
    frame, options, expected = INVALID_CASES[case]
    source = write_files(tmp_path / "in", {"a.csv": frame} if layout == "table" else to_channel_files(frame))
    convert_with_required_options(source, **options)
    assert_readings_equal(load_stored(), expected)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (WATTS.assign(mains=1), {}, "median of 1 W"),
        (WATTS.assign(mains=0), {}, "reads 0 throughout"),
        (WATTS.add_suffix(" (kW)"), {}, "too much for a house"),
        (WATTS, {"unit": "kWh-counter"}, "unlike a counter"),
        (WATTS.rename(columns={"mains": "ct", "fridge": "mains"}), {}, "times the energy of the mains"),
        (WATTS[["mains"]].rename(columns={"mains": "energy"}), {"mains": "energy"}, "named as energy"),
        (-make_house(rows=60, period="1h"), {}, "clamp is reversed"),
        (pd.concat([WATTS, make_house(1)]), {}, "already has another value"),
        (WATTS, {"unit": "hp"}, "Unknown unit"),
        (WATTS, {"gaps": {"frige": "hold"}}, "Did you mean 'fridge'"),
    ],
)
def test_invalid_house_is_rejected_with_cause(empty_workspace, frame, options, message):
    with pytest.raises(NilmbenchError, match=message):
        nilmbench.convert(frame, name="d", **options)
    assert not list(empty_workspace.glob("store/**/*.parquet"))


REALISTIC_CASES = {
    "a mains that is net of solar": WATTS.assign(mains=WATTS["mains"] - 450, solar=np.arange(390.0, 510)),
    "a spike": WATTS.assign(mains=WATTS["mains"].mask(np.arange(120) == 9, 65535)),
    "noise around 0 W": WATTS.assign(kettle=WATTS["kettle"] + np.arange(120) % 3 - 1),
    "an idle plug": WATTS.assign(kettle=0.8),
    "a plug with lost readings": WATTS.assign(fridge=WATTS["fridge"].mask(np.arange(120) % 20 > 14)),
}


@pytest.mark.parametrize("case", REALISTIC_CASES)
def test_realistic_readings_need_no_option(empty_workspace, case):
    nilmbench.convert(REALISTIC_CASES[case], name="d")
    assert_readings_equal(load_stored(), REALISTIC_CASES[case])


@pytest.fixture
def house_with_anomalies(empty_workspace):
    """A house with one overflow in row 9 and four conflicting duplicates."""
    overflowed = WATTS.assign(mains=WATTS["mains"].mask(np.arange(120) == 9, 2**32 - 1))
    return nilmbench.convert(pd.concat([overflowed, WATTS[20:60:10] + 1]), name="d").houses[0]


def test_isolated_anomalies_are_dropped(house_with_anomalies):
    assert_readings_equal(load_stored(), WATTS.assign(mains=WATTS["mains"].mask(np.arange(120) == 9)))


def test_isolated_anomalies_are_reported(house_with_anomalies):
    assert house_with_anomalies.channels[0].duplicate_count == 4
    assert any("4,294,967,295 W" in note for note in house_with_anomalies.notes)


def test_repeated_dst_hour_is_only_noted(empty_workspace):
    frame = make_house(rows=300, start="2023-10-28 23:00").tz_convert("Europe/Berlin").tz_localize(None)
    assert any("If daylight saving ended" in note for note in nilmbench.convert(frame).houses[0].notes)


def test_unit_given_by_meter_name_is_trusted(empty_workspace):
    nilmbench.convert(WATTS / 1000, name="d", unit={"mains": "W"})
    assert_readings_equal(load_stored(), WATTS / 1000)


def test_prediction_source_is_validated(tmp_path):
    source = write_files(tmp_path / "in", {"a.csv": (WATTS["mains"] / 1000).rename("meter")})
    command = pipeline.UserCommand("predict", ["model"], {"out": "w.csv"})
    with pytest.raises(NilmbenchError, match=f"nilmbench predict model {source} --out w.csv --unit <UNIT>$"):
        pipeline.read_mains([source], ReaderConfig(), tmp_path, command)
    house, _ = pipeline.read_mains([source], ReaderConfig(unit={"": "kW"}), tmp_path, command)
    assert house.get_mains()[0].row_count == 120
