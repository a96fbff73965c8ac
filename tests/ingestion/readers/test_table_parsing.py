"""Users' CSV, Parquet and DataFrames, and REFIT's files, in the notations that occur in practice."""

import gzip

import numpy as np
import pandas as pd
import pytest

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.ingestion.readers import file_discovery

INDEX = pd.date_range("2024-01-12 23:59:00", periods=6, freq="20s", tz="UTC", name="time").as_unit("ns")
FRAME = pd.DataFrame({"mains": [1234.5, 250, 3000, -20, 80.25, 7], "fridge": [0, 90.5, np.nan, 91, 0, 0]}, INDEX)
NAIVE = FRAME.tz_localize(None)
CLEAN_CSV = NAIVE.to_csv()


def convert_text(tmp_path, content, file="meter.csv", **options):
    (tmp_path / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    [house] = nilmbench.convert(tmp_path / file, name="d", **options).houses
    return house, nilmbench.load("d")


def format_csv_dates(date_format):
    return NAIVE.to_csv(date_format=date_format)


EQUIVALENT_FILES = {
    "semicolons and decimal commas": NAIVE.to_csv(sep=";", decimal=","),
    "quoted decimal commas": NAIVE.to_csv(decimal=","),
    "tabs": NAIVE.to_csv(sep="\t"),
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "UTF-16": NAIVE.to_csv(sep="\t").encode("utf-16"),
    "blank rows": "\n" + CLEAN_CSV.replace("\n", "\n\n,,\n"),
    "a title": "Meter export, flat 2\nCreated,2024-02-01,\n\n" + CLEAN_CSV,
    "Excel's sep line": "sep=;\n" + NAIVE.to_csv(sep=";"),
    "upper case": CLEAN_CSV.upper(),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "all quoted": NAIVE.to_csv(quoting=1),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "pandas' row numbers": NAIVE.reset_index().to_csv(),
    "time last": NAIVE.reset_index()[["mains", "fridge", "time"]].to_csv(index=False),
    "NULL": NAIVE.to_csv(na_rep="NULL"),
    "NaN": NAIVE.to_csv(na_rep="NaN"),
    "thousands": CLEAN_CSV.replace("1234.5", '"1,234.5"').replace("3000.0", '"3,000"'),
    "German thousands": NAIVE.to_csv(sep=";", decimal=",").replace("1234,5", "1.234,5").replace("3000,0", "3.000"),
    "newest first": NAIVE[::-1].to_csv(),
    "offsets": FRAME.tz_convert("Asia/Kolkata").to_csv(),
    "Z": format_csv_dates("%Y-%m-%dT%H:%M:%SZ"),
    "day first": format_csv_dates("%d/%m/%Y %H:%M:%S"),
    "month first": format_csv_dates("%m/%d/%Y %I:%M:%S %p"),
    "dots and short years": format_csv_dates("%d.%m.%y %H:%M:%S"),
    "slashes": format_csv_dates("%Y/%m/%d %H:%M:%S"),
    "month names": format_csv_dates("%d %b %Y %H:%M:%S"),
    "packed": format_csv_dates("%Y%m%d%H%M%S"),
    "date and time apart": CLEAN_CSV.replace("time,", "Date,Time,").replace(" ", ","),
    "a spreadsheet's days": NAIVE.set_axis(pd.Index(INDEX.asi8 / 864e11 + 25569, name="time")).to_csv(),
    **{
        f"epoch in {unit}": FRAME.set_axis(pd.Index(INDEX.as_unit(unit).asi8, name="ts")).to_csv()
        for unit in ("s", "ms", "us", "ns")
    },
    "kW": (NAIVE / 1000).add_suffix(" (kW)").to_csv(),
    "a row of units": (NAIVE / 1000).to_csv().replace("\n", "\n,kW,kW\n", 1),
    "other quantities": NAIVE.assign(**{"Voltage (V)": 230, "fridge_status": 1}).to_csv(),
}


@pytest.mark.parametrize("case", EQUIVALENT_FILES)
def test_csv_variant_equals_clean_file(empty_workspace, tmp_path, case):
    house, frame = convert_text(tmp_path, EQUIVALENT_FILES[case])
    pd.testing.assert_frame_equal(frame.rename(columns=str.lower), FRAME, check_freq=False)
    assert house.skipped_count == 0


def test_leading_outage_keeps_readings(empty_workspace, tmp_path):
    outage = NAIVE.reindex(pd.date_range("2024-01-01", periods=1000, freq="20s", name="time"))
    assert np.array_equal(convert_text(tmp_path, pd.concat([outage, NAIVE]).to_csv())[1], FRAME, equal_nan=True)


def test_thousands_in_sample_are_not_decimals(empty_workspace, tmp_path):
    rows = [f"{1705103940 + index};{'1.234' if index < 400 else '250,5'}" for index in range(420)]
    assert set(convert_text(tmp_path, "\n".join(["time;mains", *rows]))[1]["mains"]) == {1234, 250.5}


def test_cp1252_header_is_decoded(empty_workspace, tmp_path):
    _, frame = convert_text(tmp_path, CLEAN_CSV.replace("fridge", "Kühlschrank").encode("cp1252"))
    assert list(frame) == ["mains", "Kühlschrank"]


@pytest.mark.parametrize("container", ["frame", "column", "gzip", "parquet", "months", "meters"])
def test_container_round_trips(empty_workspace, tmp_path, container):
    directory = tmp_path / "in"
    directory.mkdir()
    if container == "gzip":
        (directory / "a.csv.gz").write_bytes(gzip.compress(CLEAN_CSV.encode()))
    elif container == "parquet":
        FRAME.to_parquet(directory / "a.parquet")
    elif container == "months":  # the date order of the first file is ambiguous by itself
        NAIVE[:3].to_csv(directory / "b.csv", date_format="%d/%m/%Y %H:%M:%S")
        NAIVE[2:].rename(columns=str.title).to_csv(directory / "a.csv", date_format="%d/%m/%Y %H:%M:%S")
    elif container == "meters":
        for name in FRAME:
            FRAME[name].rename("power").to_csv(directory / f"{name}.csv")
    nilmbench.convert({"frame": FRAME, "column": FRAME.reset_index()}.get(container, directory), name="d")
    pd.testing.assert_frame_equal(
        nilmbench.load("d", channels=list(FRAME)).rename(columns=str.lower), FRAME, check_freq=False
    )


@pytest.mark.parametrize(
    "line",
    [
        "time,mains,fridge",
        "2024-01-1",
        "\0\0\0",
        "2024-13-45 00:00:00,1,1",
        '2024-01-13 05:00:00,"1,2',
        "1913-01-01 00:00:00,1,1",
    ],
)
def test_invalid_line_is_reported_with_number(empty_workspace, tmp_path, line):
    lines = CLEAN_CSV.splitlines()
    house, frame = convert_text(tmp_path, "\n".join([*lines[:3], "", line, *lines[3:]]))
    pd.testing.assert_frame_equal(frame.dropna(how="all"), FRAME, check_freq=False)
    assert house.skipped_count and any("meter.csv" in note and "line 5" in note for note in house.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NAIVE[:3].to_csv(date_format="%d/%m/%Y %H:%M:%S"), "line 2.*--date-order"),
        (CLEAN_CSV.replace("mains", "meter"), "(?s)--mains.*meter: -20 to 3,000.*fridge: 0 to 91"),
        (CLEAN_CSV.replace("fridge", "total"), "Several columns.*--mains"),
        (CLEAN_CSV.replace("2024", "1970"), "line 2.*year from 1990"),
        ("time,mains\n0,5\n6,5\n12,5\n", "line 2.*year from 1990"),
        ("time,mains\n1.7051E+09,5\n1.7051E+09,6\n", "line 2"),
        (CLEAN_CSV.partition("\n")[2], "no header"),
        ("time;mains\n1705103940;1.234\n1705103950;250\n", "line 2.*--decimal"),
        ("time,mains\n", "no readings"),
        ("", "no readings"),
        ("time," + "a," * 3000, "limit of 2,000"),
    ],
)
def test_invalid_file_error_names_cause(empty_workspace, tmp_path, content, message):
    with pytest.raises(NilmbenchError, match=message):
        convert_text(tmp_path, content)


def test_options_resolve_ambiguities(empty_workspace, tmp_path):
    content = "when;Zähler;A;E (kWh)\n01/02/2024 10:00;1.234;5;1\n01/02/2024 10:01;250;6;1\n"
    house, frame = convert_text(
        tmp_path, content, date_order="mdy", decimal=",", mains="zähler", rename={"A": "kettle"}, ignore="E (kWh)"
    )
    assert frame.to_dict("list") == {"Zähler": [1234, 250], "kettle": [5, 6]}
    assert frame.index[0] == pd.Timestamp("2024-01-02 10:00Z")
    assert house.get_mains()[0].name == "Zähler"


@pytest.mark.parametrize("day", ["2023-10-29", "2023-03-26"])
@pytest.mark.parametrize("order", ["forward", "backward", "by local time", "hourly"])
def test_daylight_saving_loses_no_row(empty_workspace, tmp_path, monkeypatch, day, order):
    monkeypatch.setattr(file_discovery, "BLOCK_BYTES", 700)
    index = pd.date_range(
        pd.Timestamp(day) - pd.Timedelta("3h"), periods=3000, freq="1h" if order == "hourly" else "10s", tz="UTC"
    )
    local = pd.DataFrame(
        {"mains": np.arange(3000.0)}, index.tz_convert("Europe/Berlin").tz_localize(None).rename("time")
    )
    local = {"backward": local[::-1], "by local time": local.sort_index(kind="stable")}.get(order, local)
    frame = convert_text(tmp_path, local.to_csv(), timezone="europe/berlin", unit={"mains": "W"})[1]
    assert frame.index.equals(index) and frame["mains"].tolist() == list(range(3000))


def test_missing_timezone_is_reported(empty_workspace, tmp_path):
    assert any("read as UTC" in note for note in convert_text(tmp_path, CLEAN_CSV)[0].notes)


@pytest.mark.parametrize("has_issues_column", [True, False])
def test_refit_gets_published_number_and_labels(empty_workspace, tmp_path, has_issues_column):
    header_suffix, row_suffix = (",Issues", ",1") if has_issues_column else ("", "")
    header = "Time,Unix,Aggregate," + ",".join(f"Appliance{index}" for index in range(1, 10)) + header_suffix
    rows = [f"2014-06-01 10:00:0{index},{1401616800 + index},500,1,2,3,4,5,6,7,8,9" + row_suffix for index in range(3)]
    house, frame = convert_text(
        tmp_path, "\n".join([header, *rows]), "CLEAN_House15.csv", rename={"Appliance8": "stereo"}
    )
    assert (house.number, house.origin.family, len(frame.columns)) == (15, "refit", 10)
    assert frame.iloc[0][["Aggregate", "fridge_freezer", "dishwasher", "stereo"]].tolist() == [500, 1, 4, 8]
    assert frame.index[0].timestamp() == 1401616800
