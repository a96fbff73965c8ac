"""Tables with a column, file, directory or set of rows per meter, and with several houses."""

import os
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import run_cli
from exports import (
    assert_readings_equal,
    convert_with_required_options,
    get_error_message,
    load_stored,
    make_house,
    split_by_meter,
    to_long_format,
    write_files,
)

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core import output_directory
from nilmbench.ingestion import pipeline
from nilmbench.ingestion.readers import file_discovery
from nilmbench.ingestion.readers.tabular import partitioning
from nilmbench.ingestion.source import ReaderConfig

HOUSE, OTHER_HOUSE = make_house(), make_house(1)
BOTH_HOUSES = pd.concat([HOUSE.assign(who=1), OTHER_HOUSE.assign(who=2)])
SENSORS = HOUSE.rename(columns={"mains": "house"})


def shift_times(frame, seconds):
    return frame.set_axis(frame.index + pd.Timedelta(seconds=seconds))


def assert_layout_round_trip(source, directory, options):
    """The layout of a dry run must describe the data that is stored already: other data would be rejected."""
    (directory / "layout.yaml").write_text(nilmbench.convert(source, dry_run=True, **options).layout)
    conversion = nilmbench.convert(source, name="d", layout=directory / "layout.yaml")
    assert len(conversion.unchanged) == len(conversion.houses)


# The files, and the options that the error must name, if they are ambiguous.
ONE_HOUSE = {
    "file per meter": (split_by_meter(HOUSE, "{}.csv", "W", VAR=30, VA=999, V=230, A=1.5, PF=0.9), {}),
    "file per meter, with a mains-like header": (split_by_meter(HOUSE, "{}.csv", "total"), {}),
    "file per meter, with an energy counter": (split_by_meter(HOUSE, "{}.csv", "Power", Total=12.5, energy=3), {}),
    "directory per meter": (
        split_by_meter(HOUSE[:50], "{}/2024-03-14.csv") | split_by_meter(HOUSE[50:], "{}/2024-03-15.csv"),
        {},
    ),
    "numbered Parquet": (
        split_by_meter(HOUSE, "03/20240314/07_{}.parquet.gzip", "active_power", reactive_power=-20),
        {},
    ),
    "uninformative file names": (
        {f"p{index}.csv": HOUSE[name].rename("x") for index, name in enumerate(HOUSE)},
        {"meters_in": "file", "mains": "p0"},
    ),
    "months that overlap": ({"jan.csv": HOUSE[:70], "feb.csv": HOUSE[60:]}, {}),
    "rows by sensor": (
        {"a.csv": to_long_format(SENSORS.rename(columns="sensor.{}_power".format), "entity_id", "state")},
        {},
    ),
    "rows by time": ({"a.parquet": to_long_format(HOUSE).sort_index(kind="stable").astype({"sensor": "category"})}, {}),
    "rows under an unknown header": ({"a.csv": to_long_format(HOUSE, "was", "W")}, {"meters_in": "was"}),
    "rows with other quantities": (
        {
            "a.csv": pd.concat(
                [
                    to_long_format(HOUSE, "device").assign(field="power"),
                    to_long_format(HOUSE * 0 + 230, "device").assign(field="voltage"),
                ]
            )
        },
        {},
    ),
    "a unit in each row": (
        {
            "a.csv": pd.concat(
                [
                    to_long_format(HOUSE[:60] / 1000).assign(unit="kW"),
                    to_long_format(HOUSE[60:]).assign(unit="W"),
                    to_long_format(HOUSE[["fridge"]].add_suffix("_air")).assign(unit="°C"),
                ]
            )
        },
        {},
    ),
    "a unit for a whole row": ({"a.csv": (HOUSE / 60).assign(unit="Wh")}, {}),
    "a unit in each cell": (
        {"a.csv": HOUSE.map(lambda watts: f"{watts / 1000} kW" if watts > 999 else f"{watts} W")},
        {},
    ),
    "a device's prefix": ({"a.csv": (HOUSE / 1000).rename(columns="Hut-{} (kWatts)".format).assign(Spare="No CT")}, {}),
    "a query's bounds": (
        {"a.csv": HOUSE.reset_index(names="_time").assign(_start=HOUSE.index[0]).set_index("_start")},
        {},
    ),
    "a zone in the header": (
        {"a.csv": HOUSE.tz_convert("Asia/Tokyo").tz_localize(None).rename_axis("Time (Asia/Tokyo)")},
        {},
    ),
    "an offset in the header": ({"a.csv": shift_times(HOUSE, 3600).tz_localize(None).rename_axis("Time (UTC+1)")}, {}),
    "a zone abbreviation": (
        {"a.csv": HOUSE.tz_convert("America/Denver").to_csv(date_format="%F %T %Z")},
        {"timezone": "America/Denver"},
    ),
    "three header rows": (
        {"a.csv": HOUSE.to_csv().replace("\n", "\nquantity,power,power,power\ntype,active,active,active\n", 1)},
        {},
    ),
    "no header": ({f"{name}.csv": HOUSE[name].to_csv(header=False) for name in HOUSE}, {"header": "time,power"}),
    "a tariff": ({"a.csv": HOUSE.assign(tariff=np.where(HOUSE.index.minute < 20, "low", "high"))}, {}),
    "consumption and grid": ({"a.csv": HOUSE.rename(columns={"mains": "use"}).assign(grid=HOUSE["mains"] - 400)}, {}),
    "phases and their total": ({"a.csv": HOUSE.assign(power_l1=100, power_l2=HOUSE["mains"] - 100)}, {}),
}


@pytest.mark.parametrize("case", ONE_HOUSE)
def test_single_house_layout(empty_workspace, tmp_path, case):
    files, required_options = ONE_HOUSE[case]
    source = write_files(tmp_path / "in", files)
    if case == "uninformative file names":  # the mains is required only once the meters are separated
        assert "--meters-in file" in get_error_message(source)
        nilmbench.convert(source, name="d", **required_options)
    else:
        convert_with_required_options(source, **required_options)
    assert_layout_round_trip(source, tmp_path, required_options)
    assert_readings_equal(load_stored().rename(columns={"p1": "fridge", "p2": "kettle"}), HOUSE)


TWO_HOUSES = {
    "a column": ({"a.csv": BOTH_HOUSES.rename(columns={"who": "house_id"})}, {}),
    "a column of unknown numbers": ({"a.csv": BOTH_HOUSES}, {"houses_in": "who"}),
    "a column of names, by time": (
        {"a.csv": BOTH_HOUSES.assign(who=BOTH_HOUSES["who"].map({1: "ann", 2: "bob"})).sort_index(kind="stable")},
        {"houses_in": "who"},
    ),
    "long": (
        {"a.csv": pd.concat([to_long_format(HOUSE).assign(house=1), to_long_format(OTHER_HOUSE).assign(house=2)])},
        {},
    ),
    "files": ({"home1.csv": HOUSE, "home2.csv": OTHER_HOUSE}, {}),
    "directories": ({"flatA/2024.csv": HOUSE, "flatB/2024.csv": OTHER_HOUSE}, {}),
    "files of any name": ({"ann.csv": HOUSE, "bob.csv": OTHER_HOUSE}, {"houses_in": "file"}),
    "directories of meters": (
        split_by_meter(HOUSE, "ann/{}.csv") | split_by_meter(OTHER_HOUSE, "bob/{}.csv"),
        {"houses_in": "folder"},
    ),
    "partitions": (
        split_by_meter(HOUSE, "house=1/meter={}/part-0.parquet")
        | split_by_meter(OTHER_HOUSE, "house=2/meter={}/part-0.parquet"),
        {},
    ),
}


@pytest.mark.parametrize("case", TWO_HOUSES)
def test_two_house_layout(empty_workspace, tmp_path, case):
    files, required_options = TWO_HOUSES[case]
    source = write_files(tmp_path / "in", files)
    convert_with_required_options(source, **required_options)
    assert_layout_round_trip(source, tmp_path, required_options)
    assert_readings_equal(load_stored(1), HOUSE)
    assert_readings_equal(load_stored(2), OTHER_HOUSE)


def test_files_with_offset_timestamps_stay_separate(empty_workspace, tmp_path):
    convert_with_required_options(
        write_files(tmp_path / "files", {"ann.csv": HOUSE, "bob.csv": shift_times(OTHER_HOUSE, 13)}), houses_in="file"
    )
    assert_readings_equal(load_stored(2), shift_times(OTHER_HOUSE, 13))


def test_rows_with_offset_timestamps_stay_separate(empty_workspace, tmp_path):
    rows = pd.concat(
        [to_long_format(HOUSE[["mains"]], "was"), to_long_format(shift_times(HOUSE[["fridge"]][::10], 7), "was")]
    ).sort_index()
    convert_with_required_options(write_files(tmp_path / "rows", {"a.csv": rows}), meters_in="was")
    assert load_stored(1).count().to_dict() == {"mains": 120, "fridge": 12}


def test_house_option_selects_by_key(empty_workspace, tmp_path):
    write_files(
        tmp_path, {"a.csv": BOTH_HOUSES.rename(columns={"who": "dataid"}).replace({"dataid": {1: 417, 2: 5822}})}
    )
    nilmbench.convert(tmp_path / "a.csv", name="d", house=5822)
    assert_readings_equal(load_stored(5822), OTHER_HOUSE)


def test_house_option_does_not_renumber_key(empty_workspace, tmp_path):
    write_files(tmp_path, {"one.csv": HOUSE.assign(dataid=417)})
    with pytest.raises(NilmbenchError, match="Available: 417"):
        nilmbench.convert(tmp_path / "one.csv", name="d", house=5822)


@pytest.mark.parametrize("row_count", [20, 500])  # within the sample, and beyond it
def test_header_change_keeps_readings(empty_workspace, tmp_path, monkeypatch, row_count):
    monkeypatch.setattr(file_discovery, "BLOCK_BYTES", 2000)
    frame = make_house(rows=3 * row_count)
    frame.iloc[: 2 * row_count, 2] = np.nan
    parts = frame.iloc[:row_count, :2], frame.iloc[row_count : 2 * row_count, [1, 0]], frame[2 * row_count :]
    write_files(tmp_path, {"a.csv": "".join(part.to_csv() for part in parts)})
    for options in ({}, {"unit": {"kettle": "W"}}):
        assert nilmbench.convert(tmp_path / "a.csv", name="d", replace=True, **options).houses[0].skipped_count == 0
        assert_readings_equal(load_stored(), frame)


def test_long_format_across_blocks_and_daylight_saving(empty_workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(file_discovery, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(partitioning, "MAX_BUFFERED_FIELDS", 500)
    houses = {number: make_house(number, 300, start="2023-10-28 23:00") for number in (1, 2, 3)}
    rows = pd.concat(to_long_format(frame).assign(home=number) for number, frame in houses.items()).sort_index(
        kind="stable"
    )
    write_files(tmp_path, {"a.csv": rows.tz_convert("Europe/Berlin").tz_localize(None)})
    nilmbench.convert(tmp_path / "a.csv", name="d", timezone="Europe/Berlin")
    for number, frame in houses.items():
        assert_readings_equal(load_stored(number), frame)


def test_fully_explicit_layout(empty_workspace, tmp_path):
    rows = pd.concat(
        [to_long_format(HOUSE / 1000).assign(at=7), to_long_format(OTHER_HOUSE / 1000).assign(at=8)]
    ).reset_index()
    rows = rows.assign(sensor=rows["sensor"].map({"mains": "k1", "fridge": "k2", "kettle": "k3"}), noise=5)
    rows.insert(0, "sent", rows["time"] + pd.Timedelta("3s"))
    write_files(tmp_path, {"a.csv": rows.to_csv(header=False, index=False)})
    nilmbench.convert(
        tmp_path / "a.csv", name="d", header="a,b,c,d,e,f", time="b", meters_in="c", values="d", houses_in="e",
        unit="kw", mains="k1", rename={"k2": "fridge", "k3": "kettle"},
    )  # fmt: skip
    assert_readings_equal(load_stored(8), OTHER_HOUSE)
    with pytest.raises(NilmbenchError, match=r"Unknown column of .* 'z'"):
        nilmbench.convert(tmp_path / "a.csv", header="a,b,c,d,e,f", time="z")


KILOWATTS = (HOUSE[:50] / 1000).rename(columns={"mains": "Zähler 1"}).tz_localize(None)


@pytest.fixture
def ambiguous_file(tmp_path):
    """A file whose date order, unit and mains are all ambiguous."""
    text = KILOWATTS.set_axis(KILOWATTS.index - pd.Timedelta(days=10)).to_csv(date_format="%d/%m/%Y %R")
    return write_files(tmp_path, {"my data.csv": text}) / "my data.csv"


def test_date_order_error_lists_date_ranges(empty_workspace, ambiguous_file):
    assert "as mdy, the dates run from 2024-04-03" in get_error_message(ambiguous_file)


def test_unit_error_lists_daily_energy(empty_workspace, ambiguous_file):
    message = get_error_message(ambiguous_file, date_order="dmy")
    assert message.endswith("--date-order dmy --name d --mains <METER> --unit <UNIT>")
    assert f"as kW (power): {24 * KILOWATTS['Zähler 1'].mean():.3g} kWh a day" in message
    assert f"as kWh (energy per row): {1440 * KILOWATTS['Zähler 1'].mean():,.0f} kWh a day" in message


def test_dry_run_prints_layout(empty_workspace, ambiguous_file):
    options = "--date-order", "dmy", "--unit", "kW", "--mains", "Zähler 1", "--workspace", empty_workspace
    output = run_cli("convert", ambiguous_file, "--dry-run", *options).stdout
    assert "Zähler 1 mains kW missing 60 50" in " ".join(output.split())
    assert yaml.safe_load(output) == {"time": "time", "date_order": "dmy", "unit": "kW", "mains": ["Zähler 1"]}
    assert not list(empty_workspace.glob("store/**/*.parquet"))


def test_no_mains_stores_submeters(empty_workspace, tmp_path):
    convert_with_required_options(write_files(tmp_path / "in", {"a.csv": HOUSE[["fridge", "kettle"]]}), no_mains=True)
    assert_readings_equal(load_stored(), HOUSE[["fridge", "kettle"]])


ESTIMATES = HOUSE[["fridge", "kettle"]] * 0.9


def test_copied_estimates_conflict_with_readings(empty_workspace, tmp_path):
    with pytest.raises(NilmbenchError, match=r"estimates\.csv and .*meter\.csv"):
        nilmbench.convert(write_files(tmp_path / "copied", {"meter.csv": HOUSE, "estimates.csv": ESTIMATES}))


@pytest.fixture
def directory_with_estimates(tmp_path):
    directory = write_files(tmp_path / "home", {"meter.csv": HOUSE[["mains"]]})
    output_directory.OutputDirectory(directory, "predict").write_files({"estimates.csv": ESTIMATES.to_csv()})
    return directory


def test_convert_rejects_tracked_estimates(empty_workspace, directory_with_estimates):
    with pytest.raises(NilmbenchError, match="estimates that `nilmbench predict` wrote"):
        nilmbench.convert(directory_with_estimates)


def test_predict_skips_tracked_estimates(empty_workspace, tmp_path, directory_with_estimates):
    command = pipeline.UserCommand("predict")
    _, files = pipeline.read_mains([directory_with_estimates], ReaderConfig(), tmp_path, command)
    assert files == [directory_with_estimates / "meter.csv"]


SHORT_HOUSE = make_house(rows=40, start="2024-07-14 21:40")  # includes midnight in Berlin


class ExportFormat(NamedTuple):
    layout: str
    unit: str
    is_unit_stated: bool
    separator: str
    decimal: str
    title: str
    time_notation: str
    time_at: str
    scale: float
    is_sparse: bool  # a random half of the rows is missing
    use_layout_file: bool


FORMAT_CHOICES = ExportFormat(
    ["columns", "rows", "files", "directories", "houses", "header"],
    ["W", "kW", "Wh", "kWh", "Wh-counter", "kWh-counter"],
    [True, False],
    [",", ";", "\t"],
    [".", ","],
    ["", "Meter export\nAccount,00123\n\n"],
    ["offset", "epoch", "milliseconds", "local", "day first", "custom", "range"],
    ["start", "end"],
    [1, 1, 1e-7],
    [False, False, True],
    [True, False],
)
EXPORT_COUNT = int(os.getenv("NILMBENCH_EXPORT_COUNT", 80))
CUSTOM_FORMAT = "D%j/%Y %Hh%M"


def sample_export_format(seed):
    rng = np.random.default_rng(seed)
    export = ExportFormat(*(values[rng.integers(len(values))] for values in FORMAT_CHOICES))
    if "counter" in export.unit:  # its readings are instants, and all are needed
        export = export._replace(time_at="start", is_sparse=False)
    if export.time_notation == "range":
        export = export._replace(time_at="start")
    return export


def build_files(export, watts):
    frame = watts / (60 if "h" in export.unit else 1) / (1000 if "k" in export.unit else 1)
    if "counter" in export.unit:
        frame = frame.reindex(frame.index.union(frame.index.shift(1))).cumsum().shift(fill_value=0) + 7
    minute = pd.Timedelta("1min")
    local = (frame.index + minute if export.time_at == "end" else frame.index).tz_convert("Europe/Berlin")
    timestamps = {
        "offset": local.strftime("%FT%T%z"),
        "epoch": local.as_unit("s").asi8,
        "milliseconds": local.as_unit("ms").asi8,
        "local": local.strftime("%F %T"),
        "day first": local.strftime("%d/%m/%Y %R"),
        "custom": local.strftime(CUSTOM_FORMAT),
        "range": local.strftime("%F %R to ") + (local + minute).strftime("%F %R"),
    }
    frame = frame.set_axis(pd.Index(timestamps[export.time_notation], name="time")) / export.scale
    suffix = f" ({export.unit.removesuffix('-counter')})" if export.is_unit_stated else ""
    houses = [frame.add_suffix(suffix).assign(house_id=1), (frame * 2).add_suffix(suffix).assign(house_id=2)]
    tables = {
        "columns": {"a.csv": frame.add_suffix(suffix)},
        "rows": {"a.csv": to_long_format(frame, value=f"value{suffix}")},
        "files": split_by_meter(frame, "{}.csv", f"reading{suffix}"),
        "directories": split_by_meter(frame, "{}/2024-07.csv", f"reading{suffix}"),
        "houses": {"a.csv": pd.concat(houses)},
        "header": {"a.csv": frame.add_suffix(suffix).T.rename_axis("sensor")},
    }[export.layout]
    style = {"sep": export.separator, "decimal": export.decimal, "float_format": "%.12f"}
    return {name: export.title.replace(",", export.separator) + table.to_csv(**style) for name, table in tables.items()}


@pytest.mark.parametrize("seed", range(EXPORT_COUNT))
def test_random_export_round_trips(empty_workspace, tmp_path, seed):
    export = sample_export_format(seed)
    expected = (
        SHORT_HOUSE[np.random.default_rng(seed).random(len(SHORT_HOUSE)) < 0.5] if export.is_sparse else SHORT_HOUSE
    )
    source = write_files(tmp_path / "in", build_files(export, expected))
    # The files cannot reveal these, so the user has to know them.
    options = {"time_at": "end"} if export.time_at == "end" else {}
    if export.time_notation in ("local", "day first", "custom", "range"):
        options["timezone"] = "Europe/Berlin"
    if export.is_sparse:
        options |= {"interval": "1min", "gaps": dict.fromkeys(SHORT_HOUSE, "missing")}
    required_options = {}
    if export.layout == "header":
        required_options["times_in"] = "header"
    if export.time_notation == "custom":
        required_options["time_format"] = CUSTOM_FORMAT
    if "counter" in export.unit or not (export.is_unit_stated or export.unit == "W"):
        required_options["unit"] = export.unit
    if export.scale != 1:
        required_options["scale"] = export.scale
    for name in required_options:
        other_options = {key: value for key, value in required_options.items() if key != name}
        assert f"--{name.replace('_', '-')}" in get_error_message(source, **options, **other_options), export
    options |= required_options
    if export.use_layout_file:
        (tmp_path / "layout.yaml").write_text(yaml.safe_dump(options))
        options = {"layout": tmp_path / "layout.yaml"}
    nilmbench.convert(source, name="d", **options)
    assert_readings_equal(load_stored(1), expected)
