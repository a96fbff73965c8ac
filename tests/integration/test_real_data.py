"""Tests on real readings, which are skipped if the data is absent."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv

import nilmbench
from nilmbench.core.yaml_io import load_builtin_config


@pytest.fixture(scope="module")
def unpacked(real_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    subprocess.run(
        [sys.executable, real_data_directory / "unpack.py", directory, "redd-h5-legs", "redd-h5-raw"], check=True
    )
    return directory


def test_original_channel_files_load_as_pandas_reads_them(real_data_directory, unpacked, empty_workspace):
    for name, directory in (
        ("redd", unpacked / "redd-h5-raw"),
        ("ukdale", real_data_directory / "ukdale" / "house1_hour"),
    ):
        [house] = nilmbench.convert(directory).houses
        assert house.origin.family == house.dataset == name
        for channel in house.channels:
            source = (
                pd.read_csv(next(directory.rglob(f"channel_{channel.number}.dat")), sep=" ", header=None)
                .groupby(0)[1]
                .first()
            )
            loaded = nilmbench.load(name, channels=channel.number).iloc[:, 0]
            assert np.array_equal(loaded.index.as_unit("s").asi8, source.index)
            assert np.array_equal(loaded, source)


@pytest.mark.parametrize("directory", ["ukdale/house2_30s", "refit/house2_30s", "refit/first_rows"])
def test_csv_files_load_as_pandas_reads_them(real_data_directory, empty_workspace, directory):
    for house in nilmbench.convert(real_data_directory / directory, name="d").houses:
        files = sorted(
            (real_data_directory / directory).glob(f"House_{house.number}.csv" if "first" in directory else "*")
        )
        source = pd.concat(pd.read_csv(file) for file in files)
        source.index = pd.to_datetime(source["Unix"], unit="s") if "Unix" in source else pd.to_datetime(source["Time"])
        source = source.filter(regex="^(?!Time|Unix|.*_status)").groupby(level=0).first().dropna(how="all")
        loaded = nilmbench.load("d", house.number)
        assert (loaded.index.tz_localize(None) == source.index).all()
        assert np.array_equal(loaded, source, equal_nan=True)


def test_results_match_independent_script(real_data_directory, unpacked, run_ray_sweep, tmp_path):
    nilmbench.convert(unpacked / "redd-h5-legs", workspace=tmp_path)
    results = run_ray_sweep(
        "redd-opm", protocols="paper", features="mains", thresholds=[0, 50], workspace=tmp_path
    ).results
    expected = pd.read_csv(real_data_directory.parent / "reference" / "redd-h5-legs.csv")
    merged = results.merge(expected, on=["model", "window", "threshold", "classes", "train_rows", "test_rows"])
    assert len(merged) == 28
    differences = (merged["macro_f1_x"] - merged["macro_f1_y"]).abs()
    # The compiled trees draw other random numbers than scikit-learn's, which computed the reference.
    is_random_tree = merged["model"].isin(["CART", "ET"])
    assert differences[is_random_tree].max() < 0.02
    assert differences[~is_random_tree].max() < 0.015


@pytest.fixture(scope="module")
def redd_house_1(real_data_directory, tmp_path_factory):
    """A workspace with the original REDD House 1."""
    workspace = tmp_path_factory.mktemp("redd_house_1")
    source = workspace / "low_freq" / "house_1"
    source.mkdir(parents=True)
    shutil.copyfile(real_data_directory / "redd" / "labels" / "house_1.dat", source / "labels.dat")
    readings = pd.read_parquet(real_data_directory / "redd" / "original" / "house_1.parquet")
    readings = readings.assign(time=readings["time_step"].astype(np.int64).cumsum(), watts=readings["centiwatts"] / 100)
    options = csv.WriteOptions(include_header=False, delimiter=" ")
    for channel, rows in readings.groupby("channel"):
        csv.write_csv(
            pa.table({"time": rows["time"], "watts": rows["watts"]}), source / f"channel_{channel}.dat", options
        )
    nilmbench.convert(source.parent, workspace=workspace)
    return workspace


def test_house_1_reproduces_tables_1_and_4(redd_house_1, run_serial_sweep):
    sweep = run_serial_sweep("redd-opm", protocols="paper", thresholds=50, workspace=redd_house_1)
    published = load_builtin_config("published/redd-opm")

    table1 = pd.read_csv(sweep.folder / "tables" / "table1.csv", index_col="Channel")
    statistics = table1[["Maximum (W)", "Minimum (W)", "Mean (W)", "Std. dev. (W)", "On states", "Off states"]]
    assert statistics.T.to_dict("list") == published["table1"]

    table4 = pd.read_csv(sweep.folder / "tables" / "table4.csv").query("Algorithm != 'majority'")
    assert len(table4) == 14
    assert table4[["Training rows", "Test rows"]].drop_duplicates().to_numpy().tolist() == published["table4_rows"]
    assert (table4["Macro F1"] - table4["Published F1"]).abs().mean() <= 0.025
    assert table4.set_index(["Algorithm", "Power window"])["Macro F1"]["KNN-CB", True] >= 0.97


def test_house_1_matches_independent_script_on_all_variants(real_data_directory, redd_house_1, run_serial_sweep):
    results = run_serial_sweep("redd-opm", models="LDA", protocols="paper", workspace=redd_house_1).results
    expected = pd.read_csv(real_data_directory.parent / "reference" / "redd-house1-time.csv")
    merged = results.merge(expected, on=["model", "window", "threshold", "classes", "train_rows", "test_rows"])
    assert len(merged) == 22
    assert (merged["macro_f1_x"] - merged["macro_f1_y"]).abs().max() < 0.001
