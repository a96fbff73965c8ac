"""The built-in suites, on simulated copies of the public houses, on partial copies, and on real readings."""

import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli
from suite_helpers import (
    HOUR_SECONDS,
    SMOKE_REASON,
    make_burst_timestamps,
    read_report,
    run_suite,
    sum_channel_watts,
    write_public_house,
)

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.studies import registry
from nilmbench.sweeps import config_loader, pipeline

UKDALE_DATES = {
    1: ("2012-11-09", "2017-04-27"),
    2: ("2013-02-17", "2013-10-11"),
    3: ("2013-02-27", "2013-04-09"),
    4: ("2013-03-09", "2013-10-02"),
    5: ("2014-06-29", "2014-11-14"),
}
EXPECTED_CASE_COUNTS = {
    "nilmbench-board": 1,
    "nilmbench-2026": 2 * (5 * 4 + 3 * 3),
    "unseen-ukdale-2": 5 + 3,
    "refit-seq2point": 5,
    "leave-one-out-redd": 5 + 4 + 6 + 6,
    "leave-one-out-ukdale": 3 * 5 + 1 + 2,
    "leave-one-out-refit": 16 + 18 + 16 + 15 + 19,
}


@pytest.fixture(scope="module", autouse=True)
def skip_publishing():
    """Figures and MLflow take longer than these sweeps, and are tested separately."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])
        yield


def load_suite_config(suite):
    return config_loader.load_config(suite, {})[1]


@pytest.fixture(scope="module")
def complete_workspace(tmp_path_factory):
    """Every public house over its real dates, in datasets named `a`, `b` and `c`."""
    directory = tmp_path_factory.mktemp("complete")
    redd_timestamps = make_burst_timestamps("2011-04-17", "2011-06-14", 12 * HOUR_SECONDS)
    for house in range(1, 7):
        write_public_house(directory / "a", "redd", house, redd_timestamps)
    for house, dates in UKDALE_DATES.items():
        interval_seconds = (48 if house == 1 else 12) * HOUR_SECONDS
        write_public_house(directory / "b", "ukdale", house, make_burst_timestamps(*dates, interval_seconds))
    refit_timestamps = np.r_[
        make_burst_timestamps("2014-03-30", "2014-06-01", 12 * HOUR_SECONDS, period_seconds=8),
        make_burst_timestamps("2015-06-01", "2015-06-02", 12 * HOUR_SECONDS, period_seconds=8),
    ]
    for house in load_builtin_config("datasets")["refit"]["houses"]:
        write_public_house(directory / "c", "refit", house, refit_timestamps)
    for name in "abc":
        nilmbench.convert(directory / name, name=name, workspace=directory / "workspace")
    return directory / "workspace"


@pytest.mark.parametrize("suite", EXPECTED_CASE_COUNTS)
def test_every_task_runs_on_complete_datasets(complete_workspace, suite):
    config = load_suite_config(suite)
    allowed_reasons = {
        "the data is simulated",
        SMOKE_REASON,
        "the published figures are from an earlier form of the task",
        *(reason for task in config.tasks for reason in task.differs.values()),
    }
    settings = {}
    if "refit" in suite:  # aligning 20 houses over 14 months is slow at the suite's period
        settings["period"] = "15min"
        allowed_reasons.add("900 s is not a period of the suite")
    sweep = run_suite(suite, complete_workspace, models="zero", **settings)
    assert not sweep.failed
    assert set(sweep.results["board"]) == set(config.named_tasks)
    assert len(sweep.results) == EXPECTED_CASE_COUNTS[suite]
    assert not sweep.results["comparable"].any()
    reasons = {reason for text in sweep.results["not_comparable"] for reason in text.split("; ")}
    # These copies have few rows, and their 15-minute means are constant.
    assert {reason for reason in reasons if "are required" not in reason and "standby" not in reason} <= allowed_reasons


def test_all_builtin_suites_are_tested():
    assert set(registry.list_suites()) == {*EXPECTED_CASE_COUNTS, "leave-one-out"}


def test_leave_one_out_combines_dataset_suites():
    def list_segments(*suites):
        tasks = [task for suite in suites for task in load_suite_config(suite).tasks]
        return [segment for task in tasks for segment in task.leave_one_out]

    expected = list_segments("leave-one-out-ukdale", "leave-one-out-refit", "leave-one-out-redd")
    assert list_segments("leave-one-out") == expected


def test_meters_match_suite_source(complete_workspace):
    sweep = run_suite("nilmbench-2026", complete_workspace, models="zero", period="60s")
    peak_watts = {}
    for path in (sweep.folder / "predictions").iterdir():
        task_name = path.name.split("_house")[0][:-2]  # without the dataset's one-letter name
        for column, watts in pd.read_parquet(path).filter(like="truth").max().items():
            peak_watts[task_name, column.removeprefix("truth: ")] = watts
    assert peak_watts["T1_REDD", "washing_machine"] == sum_channel_watts(10, 19, 20)
    assert peak_watts["T1_REFIT", "fridge"] == sum_channel_watts(2, 3, 4)
    assert peak_watts["T2_REFIT", "washing_machine"] == sum_channel_watts(5, 6)
    assert peak_watts["T2_UK-DALE", "microwave"] == peak_watts["T2_UK-DALE", "washing_machine"] == sum_channel_watts(6)
    report, _ = read_report(sweep)
    data_notes = "\n".join(report.notes["Data"])
    assert "(mains_1+mains_2; apparent" in data_notes
    assert "fridge (freezer)" in data_notes
    assert data_notes.count("(mains; active") == 4
    assert data_notes.count("(aggregate; apparent") == 1


@pytest.fixture(scope="module")
def partial_workspace(tmp_path_factory):
    """Copies not marked as simulated: REDD 1 in part and in full, and UK-DALE 1 on other dates. `demo` is marked."""
    directory = tmp_path_factory.mktemp("partial")
    timestamps = make_burst_timestamps("2011-04-18", "2011-05-01", HOUR_SECONDS)
    write_public_house(directory / "redd", "redd", 1, timestamps, simulated=False)
    timestamps = make_burst_timestamps("2011-04-18", "2011-05-25", HOUR_SECONDS, rows=55)
    write_public_house(directory / "full", "redd", 1, timestamps, simulated=False)
    timestamps = make_burst_timestamps("2015-01-01", "2015-01-15", HOUR_SECONDS)
    write_public_house(directory / "uk", "ukdale", 1, timestamps, simulated=False, omitted_channels=[13])
    timestamps = make_burst_timestamps("2011-04-18", "2011-05-25", 12 * HOUR_SECONDS)
    write_public_house(directory / "demo", "redd", 2, timestamps)
    for name in ("redd", "full", "uk", "demo"):
        nilmbench.convert(directory / name, name=name, workspace=directory / "workspace")
    return directory / "workspace"


def test_board_selects_covering_copy(partial_workspace):
    sweep = run_suite("nilmbench-board", partial_workspace)
    assert set(sweep.results["dataset"]) == {"full"}
    assert set(sweep.results["not_comparable"]) == {SMOKE_REASON}
    assert set(sweep.results["train_rows"]) == set(sweep.results["rows"]) == {3960}
    report, _ = read_report(sweep)
    assert report.notes["Data"][0].startswith("Training: full house 1, 2011-04-18 14:00 to")


def test_board_report_has_published_scores(partial_workspace):
    sweep = run_suite("nilmbench-board", partial_workspace)
    report, tables = read_report(sweep)
    mean_row = report.headline.frame.set_index("Model").loc["mean"]
    assert (mean_row["MAE (W)"], mean_row["Published MAE (W)"]) == (sweep.results["mae"][1], 77.21)
    assert tables["published"]["Published MAE (W)"].count() == 27
    assert "--study nilmbench-board" in report.command
    assert "tasks" not in report.command


@pytest.mark.parametrize(
    ("settings", "expected_reason"),
    [
        ({"dataset": "redd"}, "redd house 1 has other dates"),
        ({"period": "5min"}, "300 s is not a period of the suite"),
        ({"period": "10s"}, "the readings allow only 60 s, not 10 s"),
        ({"on_watts": {"fridge": 20}}, "`on_watts` is not the suite's"),
    ],
)
def test_changed_setting_is_not_comparable(partial_workspace, settings, expected_reason):
    sweep = run_suite("nilmbench-board", partial_workspace, **settings)
    [reasons] = set(sweep.results["not_comparable"])
    assert reasons.startswith(expected_reason)
    assert expected_reason in sweep.coverage[1]
    report, tables = read_report(sweep)
    assert "NOT COMPARABLE" in report.findings[1]
    assert tables["coverage"]["Why not"].tolist() == [reasons]


def test_edited_task_is_not_comparable(partial_workspace, tmp_path):
    config_path = tmp_path / "edited.yaml"
    config_path.write_text(registry.read_study_template("nilmbench-board").replace("first: 66h", "first: 99h"))
    reasons = set(run_suite(config_path, partial_workspace).results["not_comparable"])
    assert reasons == {f"the task is not the built-in one; {SMOKE_REASON}"}


def test_stored_config_repeats_builtin_task(partial_workspace):
    sweep = run_suite("nilmbench-board", partial_workspace, period="15min")
    repeated_sweep = run_suite(sweep.folder / "config.yaml", partial_workspace)
    assert set(repeated_sweep.results["not_comparable"]) == {SMOKE_REASON}
    report, _ = read_report(sweep)
    assert report.headline.frame.set_index("Model")["Published MAE (W)"]["mean"] == 65.41


def test_dry_run_prints_coverage(partial_workspace):
    arguments = ["--study", "nilmbench-2026", "--set", "models=mean", "--dry-run", "--workspace", partial_workspace]
    output = run_cli("sweep", *arguments).stdout
    assert "The stored data covers 2 of 8 tasks.\n  T1 REDD: runs on full.\n" in output
    assert "T2 REFIT: skipped" in output
    assert "`nilmbench download refit --house 2 --house 3 --house 4`" in output


def test_partial_data_runs_covered_tasks(partial_workspace):
    sweep = run_suite("nilmbench-2026", partial_workspace, period="60s")
    comparable_flags = sweep.results.query("model == 'mean'").groupby("board")["comparable"].agg(list)
    assert comparable_flags.to_dict() == {"T1 REDD": [True] * 4, "T1 UK-DALE": [False] * 3}
    report, tables = read_report(sweep)
    assert not report.simulated
    assert not tables["beside-mae"]["Comparable"].any()
    assert len(tables["coverage"]) == 4 + 6
    assert not any("published" in finding for finding in report.findings)
    assert "microwave: no house of “T1 UK-DALE” has one." in report.notes["Left out"]


@pytest.mark.parametrize("suite", registry.list_suites())
def test_empty_store_error_gives_command(empty_workspace, suite):
    with pytest.raises(NilmbenchError, match=r"covers no task.*Run `nilmbench (download|convert)") as error:
        run_suite(suite, empty_workspace)
    command = shlex.split(str(error.value).split("`")[1])
    assert command[1] == "convert" or command[2] in ("ukdale", "refit")


@pytest.mark.parametrize(
    ("suite", "settings", "message"),
    [
        ("nilmbench-board", {"copies": "demo"}, "REDD house 1 is not stored"),
        ("nilmbench-board", {"copies": "ful"}, "Did you mean 'full'"),
        ("nilmbench-2026", {"only": "T1 RED"}, "Did you mean 'T1 REDD'"),
        ("nilmbench-2026", {"appliances": "fridge"}, "each task names its own"),
        ("nilmbench-2026", {"if_missing": "stop"}, "nilmbench download refit"),
    ],
)
def test_unsatisfiable_setting_is_rejected(partial_workspace, suite, settings, message):
    with pytest.raises(NilmbenchError, match=message):
        run_suite(suite, partial_workspace, **settings)


def test_mean_model_reproduces_published_scores(real_data_directory, empty_workspace, tmp_path):
    subprocess.run(
        [sys.executable, real_data_directory / "unpack.py", tmp_path, "redd-60s"], check=True, capture_output=True
    )
    nilmbench.convert(tmp_path / "redd-60s")
    result = run_suite("nilmbench-board", empty_workspace).results.iloc[1]
    assert (result["rows"], result["train_rows"], result["not_comparable"]) == (2448, 3960, SMOKE_REASON)
    assert result["mae"] == pytest.approx(77.21, abs=0.1)
    assert result["f1"] == pytest.approx(0.480, abs=0.001)
