"""Times, units, generation, layouts and formats: each source is read correctly, or rejected with its cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli
from exports import (
    assert_readings_equal,
    convert_with_required_options,
    get_error_message,
    load_stored,
    make_house,
    write_files,
)

import nilmbench
from nilmbench import NilmbenchError

HOUSE = make_house()
MAINS = HOUSE[["mains"]]
HOURLY = make_house(rows=72, period="1h")[["mains"]]
HOUR = pd.Timedelta("1h")


def to_hour_24(timestamps):
    """Format the end of each hour, as 01:00 to 24:00 on the day of its start."""
    return [f"{timestamp:%F} {timestamp.hour + 1:02}:00" for timestamp in timestamps]


def replace_times(frame, texts, header="time"):
    return frame.set_axis(pd.Index(texts, name=header))


def to_daily_rows(headers):
    days = HOURLY.index[::24].strftime("%F")
    frame = pd.DataFrame(HOURLY["mains"].to_numpy().reshape(3, 24), pd.Index(days, name="Date"), list(headers))
    return frame.assign(Total=frame.sum(axis=1))


STARTS, ENDS = HOURLY.index, HOURLY.index + HOUR
TIME_CASES = {
    "power at the interval end": (replace_times(HOURLY, ENDS, "End Time"), {}),
    "hour 24": (replace_times(HOURLY, to_hour_24(STARTS)), {}),
    "range": (replace_times(HOURLY, STARTS.strftime("%F %R to ") + ENDS.strftime("%F %R"), "From - To"), {}),
    "range that resembles an offset": (replace_times(HOURLY, STARTS.strftime("%F %R-") + ENDS.strftime("%R")), {}),
    "Unix time and local time": (
        replace_times(HOURLY, (STARTS + 2 * HOUR).strftime("%F %T"), "local").assign(t=STARTS.as_unit("s").asi8),
        {},
    ),
    "date and hour columns": (
        replace_times(HOURLY, STARTS.strftime("%F"), "date").assign(hour=STARTS.hour + 1)[["hour", "mains"]],
        {"time_format": "%Y-%m-%d %H"},
    ),
    "daily rows by start": (to_daily_rows(STARTS[:24].strftime("%R")), {"times_in": "header"}),
    "daily rows by end": (to_daily_rows(ENDS[:24].strftime("%R")), {"times_in": "header"}),
    "daily rows by number": (to_daily_rows(f"h_{number}" for number in range(24)), {"times_in": "header"}),
}


@pytest.mark.parametrize("case", TIME_CASES)
def test_timestamps_give_interval_starts(empty_workspace, tmp_path, case):
    frame, required_options = TIME_CASES[case]
    convert_with_required_options(write_files(tmp_path / "in", {"mains.csv": frame}), **required_options)
    assert_readings_equal(load_stored(), HOURLY)


def test_hour_24_beyond_the_sample_requires_time_at(empty_workspace, tmp_path):
    frame = make_house(rows=1500)[["mains"]]
    texts = (frame.index + pd.Timedelta("1min")).strftime("%F %R").str.replace("03-15 00:00", "03-14 24:00")
    convert_with_required_options(write_files(tmp_path / "in", {"a.csv": replace_times(frame, texts)}), time_at="end")
    assert_readings_equal(load_stored(), frame)


def test_long_identifier_is_not_a_unix_time(empty_workspace, tmp_path):
    daily = make_house(rows=20, period="1D")[["mains"]]
    frame = replace_times(daily, daily.index.strftime("%F"), "date").assign(code=871600000000000001)
    nilmbench.convert(write_files(tmp_path / "in", {"a.csv": frame}), name="d")
    assert_readings_equal(load_stored(), daily)


def test_irregular_energy_rows_require_interval(empty_workspace, tmp_path):
    expected = make_house(rows=400)[["mains"]].sample(100, random_state=0).sort_index()
    source = write_files(tmp_path / "in", {"a.csv": (expected / 60).add_suffix(" (Wh)")})
    assert f"{expected['mains'].mean():,.0f} W if each row lasts 60 s" in convert_with_required_options(
        source, interval="1min"
    )
    assert_readings_equal(load_stored(), expected)
    assert "would overlap" in get_error_message(source, interval="1h")


def test_rows_in_the_skipped_hour(empty_workspace):
    frame = make_house(rows=12, period="15min", start="2024-03-31")[["mains"]]
    local = frame.tz_convert("Europe/Berlin").tz_localize(None)
    extra = pd.DataFrame({"mains": [900.0, 910]}, pd.DatetimeIndex(["2024-03-31 02:00", "2024-03-31 02:15"]))
    options = {"name": "d", "timezone": "Europe/Berlin"}
    [house] = nilmbench.convert(pd.concat([local, extra[:1]]).sort_index(), **options).houses
    assert house.skipped_count == 1 and any("daylight saving" in note for note in house.notes)
    assert_readings_equal(load_stored(), frame)
    assert nilmbench.convert(local.rename({pd.Timestamp("2024-03-31 03:00"): extra.index[0]}), **options).unchanged
    assert "fixed offset" in get_error_message(pd.concat([local, extra]).sort_index(), timezone="Europe/Berlin")


KWH = MAINS["mains"] / 60_000
UNIT_CASES = {
    "start of the header": (KWH.rename("kWhUsed").to_csv(), "kWhUsed"),
    "inside brackets": (KWH.rename("Value (kWh, net)").to_csv(), "Value (kWh, net)"),
    "title": ("Customer,Example\nUnit,kWh\n" + KWH.rename("Value").to_csv(), "Value"),
    "quoted line break": (KWH.rename("Value\n(kWh)").to_csv(), "Value"),
    "description": (
        pd.concat(
            [
                KWH.rename("Value").to_frame().assign(Type="Import per interval (kWh)"),
                (KWH / 3).rename("Value").to_frame().assign(Type="Export per interval (kWh)"),
            ]
        ).to_csv(),
        "Value",
    ),
    "one column for each value": (
        pd.concat(
            [KWH[::4].rename("Other"), KWH[::4].map(lambda _: "Wh").rename("Unit"), KWH.rename("Value")],
            axis=1,
            sort=True,
        )
        .assign(Units="kWh")
        .to_csv(na_rep="-"),
        "Value",
    ),
}


@pytest.mark.parametrize("case", UNIT_CASES)
def test_stated_unit_is_read(empty_workspace, tmp_path, case):
    content, column = UNIT_CASES[case]
    message = convert_with_required_options(write_files(tmp_path / "in", {"a.csv": content}), mains=column)
    assert f"mean {KWH.mean():.3g}, kWh" in message
    assert_readings_equal(load_stored()[["mains"]], MAINS)


def test_unit_in_title_text_requires_unit(empty_workspace, tmp_path):
    source = write_files(tmp_path / "in", {"a.csv": "Consumption in Wh\n\n" + (HOURLY / 2).to_csv()})
    assert "Consumption in Wh" in convert_with_required_options(source, unit="Wh")


def test_counter_jump_is_missing_and_reported(empty_workspace):
    counters = HOUSE.cumsum().shift(fill_value=0) / 60
    counters.loc[HOUSE.index[50] :, "fridge"] += 5000
    [house] = nilmbench.convert(counters, name="d", unit="Wh-counter").houses
    assert_readings_equal(load_stored(), HOUSE.assign(fridge=HOUSE["fridge"].mask(np.arange(120) == 49))[:-1])
    assert any("out-of-range" in note for note in house.notes)


def test_periodic_mains_is_not_aliased(empty_workspace):
    frame = make_house(rows=2000)[["mains"]].assign(mains=np.tile([0.0, 200, 1000, 1200], 500))
    nilmbench.convert(frame, name="d")
    assert_readings_equal(load_stored(), frame)


@pytest.mark.parametrize("other", ["mains (var)", "mains (VA)", "mains export (W)", "mains solar (W)"])
@pytest.mark.parametrize("mains", [None, "mains"])
def test_mains_gains_no_second_leg(empty_workspace, other, mains):
    [house] = nilmbench.convert(
        MAINS.add_suffix(" (W)").assign(**{other: HOUSE["fridge"]}), name="d", mains=mains
    ).houses
    assert_readings_equal(
        nilmbench.load("d", channels=[channel.name for channel in house.get_mains()]).set_axis(["mains"], axis=1), MAINS
    )


def test_export_and_generation_are_reported(empty_workspace):
    frame = (MAINS / 60).add_suffix(" (Wh)").assign(**{"Einspeisung (Wh)": 1.5, "PV (W)": HOUSE["kettle"] / 10})
    notes = " ".join(nilmbench.convert(frame, name="d").houses[0].notes)
    assert "Export to the grid is not stored (Einspeisung (Wh))" in notes and "separate channels: PV" in notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mains": "solar"}, "generation or export"),
        ({"mains": "reactive_power"}, "reactive power"),
        ({"mains": "Line (V)"}, "is in V"),
        ({"ignore": "ketle"}, "Did you mean 'kettle'"),
        ({"scale": "x"}, "--scale must be a non-zero number"),
        ({"scale": {"frige": 2}}, "Did you mean 'fridge'"),
        ({"interval": "soon"}, "--interval must be a duration"),
        ({"time_at": "middle"}, "--time-at"),
        ({"time_format": "%H:%M"}, "must include the year"),
        ({"time_format": "%d.%m.%Y"}, "no column matches"),
        ({"times_in": "header"}, "expects times"),
        ({"missing": "<VALUE>"}, "placeholder"),
        ({"files": "("}, "not a regular expression"),
        ({"layout": "plegm"}, "ampds2, ideal, plegma"),
    ],
)
def test_invalid_option_is_rejected(empty_workspace, options, message):
    assert message in get_error_message(HOUSE.assign(solar=300, reactive_power=40, **{"Line (V)": 230}), **options)


def test_differently_named_files_with_a_gap_are_not_joined(empty_workspace, tmp_path):
    later = make_house(1, start="2025-03-14")
    convert_with_required_options(write_files(tmp_path / "in", {"ann.csv": HOUSE, "bob.csv": later}), houses_in="file")
    assert_readings_equal(load_stored(2), later)


def test_dated_files_with_a_gap_are_joined(empty_workspace, tmp_path):
    later = make_house(1, start="2025-03-14")
    assert len(nilmbench.convert(write_files(tmp_path / "years", {"2024.csv": HOUSE, "2025.csv": later})).houses) == 1


def test_quoted_line_break_keeps_its_row(empty_workspace, tmp_path):
    frame = MAINS.assign(note=np.where(np.arange(120) == 5, "first,\nsecond", "ok"))
    assert nilmbench.convert(write_files(tmp_path / "in", {"a.csv": frame}), name="d").houses[0].skipped_count == 0
    assert_readings_equal(load_stored(), MAINS)


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a.json", "[]", "JSON"),
        ("a.csv", '{\n"data": []\n}', "JSON"),
        ("a.xml", "<feed/>", "XML"),
        ("a.xlsx", "PK\x03\x04", "spreadsheet"),
        ("a.csv", "PK\x03\x04", "spreadsheet"),
    ],
)
def test_unsupported_format_is_rejected(empty_workspace, tmp_path, name, content, format_name):
    directory = write_files(tmp_path / "in", {name: content})
    for source in (directory, directory / name):
        message = get_error_message(source)
        assert format_name in message
        assert "Export CSV" in message


NEM12_VALUES = ",".join(["0.25"] * 47)
NEM12_RECORDS = [
    "100,NEM12,202403170000,A,B",
    "200,NMI0000001,E1B1,1,E1,N1,7,kWh,30,",
    f"300,20240314,,{NEM12_VALUES},A,,,20240315000000,",
    f"300,20240315,0.5,{NEM12_VALUES},V,,,20240316000000,",
    "400,1,46,A,,",
    "400,47,48,N,,",
    "900",
    "200,NMI0000001,E1B1,2,B1,N2,7,kWh,30,",
    f"300,20240314,0.1,{NEM12_VALUES},A,,,20240315000000,",
    "900",
]


def test_nem12_import_channel_is_mains(empty_workspace, tmp_path):
    [house] = nilmbench.convert(write_files(tmp_path / "in", {"a.csv": "\n".join(NEM12_RECORDS)}), name="d").houses
    mains = load_stored()["mains"]
    assert mains.index[0] == pd.Timestamp("2024-03-14 00:30+10:00")
    assert mains.tolist() == [*[500] * 47, 1000, *[500] * 45]
    assert "(B1)" in house.notes[0]


def test_nem12_truncated_record_is_rejected(empty_workspace, tmp_path):
    records = list(NEM12_RECORDS)
    records[3] = records[3][:50]
    assert "a.csv, line 4" in get_error_message(write_files(tmp_path / "truncated", {"a.csv": "\n".join(records)}))


def test_layout_file_supplies_defaults(empty_workspace, tmp_path):
    write_files(
        tmp_path, {"a.csv": HOUSE.rename(columns={"mains": "M"}) / 10, "l.yaml": "mains: M\nscale: 3\nignore: kettle"}
    )
    nilmbench.convert(tmp_path / "a.csv", name="d", layout=tmp_path / "l.yaml", scale=10)
    assert_readings_equal(load_stored(), HOUSE[["mains", "fridge"]])


def test_unknown_layout_key_is_rejected(empty_workspace, tmp_path):
    write_files(tmp_path, {"a.csv": HOUSE, "l.yaml": "unti: kW"})
    assert "l.yaml: Unknown option 'unti'" in get_error_message(tmp_path / "a.csv", layout=tmp_path / "l.yaml")


def test_plegma_layout(empty_workspace, tmp_path):
    files = {}
    for number in (1, 6):
        frame = make_house(number).rename(columns={"mains": "P_agg"}).assign(V=230, A=1.5, issues=0)
        frame = replace_times(frame, (frame.index + 3 * HOUR).strftime("%F %T"), "timestamp")
        directory = f"Clean_Dataset/House_{number:02}"
        files |= {
            f"{directory}/Electric_data/2024-03.csv": frame[:60],
            f"{directory}/Electric_data/2024-04.csv": frame[60:],
            f"{directory}/Electric_data/appliances_metadata.csv": "appliance,wattage [W]\nfridge,200\n",
            f"{directory}/Environmental_data/2024-03.csv": frame[["V"]].rename(columns={"V": "outside"}),
        }
    nilmbench.convert(write_files(tmp_path / "in", files), name="d", layout="plegma")
    assert_readings_equal(load_stored(1), make_house(1))
    assert_readings_equal(load_stored(6), make_house(6))
    assert nilmbench.convert(tmp_path / "in" / directory / "Electric_data", layout="plegma").houses[0].number == 6


def test_ideal_layout(empty_workspace, tmp_path):
    sensors = {
        "hall1_sensor1c2_electric-mains_electric-combined": HOUSE["mains"],
        "kitchen2_sensor3_electric-appliance_fridge": HOUSE["fridge"],
        "garage3_sensor4_electric-appliance_fridge": make_house(1)["fridge"],
        "utility4_sensor5_electric-subcircuit_mains": HOUSE["mains"],
        "hall1_sensor6_room_temperature": HOUSE["kettle"],
    }
    (tmp_path / "in").mkdir()
    for name, series in sensors.items():
        content = gzip.compress(series.tz_localize(None).to_csv(header=False).encode())
        for number in (62, 106):
            (tmp_path / "in" / f"home{number}_{name}.csv.gz").write_bytes(content)
    houses = nilmbench.convert(tmp_path / "in", name="d", layout="ideal").houses
    assert [house.number for house in houses] == [62, 106]
    assert sorted(channel.appliance for channel in houses[0].channels) == ["fridge", "fridge", "mains"]
    assert_readings_equal(load_stored(62)[["mains"]], MAINS)


def test_ampds2_layout(empty_workspace, tmp_path):
    frame = HOUSE.rename(columns={"mains": "WHE", "fridge": "FGE", "kettle": "WOE"}).assign(MHE=HOUSE["mains"])
    texts = [f"+{second}" if second % 420 == 0 else str(second) for second in HOUSE.index.as_unit("s").asi8]
    files = {"Electricity_P.csv": replace_times(frame, texts, "UNIX_TS"), "Electricity_Q.csv": frame / 2}
    nilmbench.convert(write_files(tmp_path / "in", files), name="d", layout="ampds2")
    assert_readings_equal(load_stored(), HOUSE.rename(columns={"kettle": "oven"}))


def test_summary_fits_one_screen(empty_workspace, tmp_path):
    source = nilmbench.simulate(tmp_path / "in", "ukdale", 0.01, channels=53)
    lines = run_cli("convert", source, "--workspace", empty_workspace).stdout.splitlines()
    assert sum(1 + len(line) // 100 for line in lines) <= 24


def test_summary_reports_outages(empty_workspace, tmp_path):
    frame = make_house(rows=3000)
    frame.iloc[500:2000] = frame.iloc[500]
    assert (
        "Outages"
        in run_cli("convert", write_files(tmp_path / "in", {"a.csv": frame}), "--workspace", empty_workspace).stdout
    )


def test_real_plegma_sums_match_pandas(empty_workspace, real_data_directory):
    nilmbench.convert(real_data_directory / "plegma", name="d", layout="plegma")
    [path] = (real_data_directory / "plegma").rglob("2023-03.csv.gz")
    expected = pd.read_csv(path, index_col=0).drop(columns="issues").sum()
    assert nilmbench.load("d", 6).sum().to_dict() == pytest.approx(expected.to_dict())


def test_dataframe_error_suggests_python_call(empty_workspace):
    with pytest.raises(NilmbenchError) as error:
        nilmbench.convert(HOUSE / 1000)
    assert str(error.value).endswith("nilmbench.convert(source, unit=<UNIT>)")
