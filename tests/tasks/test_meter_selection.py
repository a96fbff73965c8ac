"""The meters, mains and on-thresholds that a sweep selects."""

import pytest
from conftest import make_house_frame
from suite_helpers import read_report, run_suite

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.sweeps import pipeline


@pytest.fixture(autouse=True)
def skip_publishing(monkeypatch):
    monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])


def test_threshold_is_matched_by_appliance_type(run_serial_sweep):
    sweep = run_serial_sweep("disaggregate", "home", 1, models="mean", set={"on_watts.refrigerator": 30})
    thresholds = sweep.results.query("model == 'mean'").set_index("appliance")["on_watts"]
    assert thresholds.to_dict() == {"kettle": 500, "fridge": 30}


def test_misspelled_threshold_is_rejected(run_serial_sweep):
    with pytest.raises(NilmbenchError, match=r"'frige'\. Did you mean 'fridge'"):
        run_serial_sweep("disaggregate", "home", 1, on_watts={"frige": 500})


def test_default_appliances_include_multi_circuit_washer(empty_workspace, tmp_path):
    nilmbench.convert(nilmbench.simulate(tmp_path / "source", "redd", 0.5))
    sweep = run_suite("disaggregate", empty_workspace)
    report, _ = read_report(sweep)
    assert "washing_machine" in set(sweep.results["appliance"])
    assert "washing_machine (washer_dryer_10+washer_dryer_19+washer_dryer_20)" in report.notes["Data"][0]


@pytest.fixture(scope="module")
def mixed_mains_workspace(tmp_path_factory):
    """Three houses with apparent power. Houses 1 and 2 also have active power."""
    directory = tmp_path_factory.mktemp("mixed_mains")
    for house, active_start in ((1, "2013-01-01"), (2, "2013-01-01"), (3, None)):
        source = nilmbench.simulate(
            directory / "ukdale", "ukdale", 0.3, house=house, channels=10, mains_from=active_start
        )
        nilmbench.convert(source, workspace=directory / "workspace")
    return directory / "workspace"


@pytest.mark.parametrize(
    ("settings", "expected_types", "expects_warning"),
    [
        ({"test_house": 2}, ["active", "active"], False),
        ({"test_house": 2, "mains": "aggregate"}, ["apparent", "apparent"], False),
        ({"test_house": 3}, ["apparent", "apparent"], False),
        ({"test_house": 3, "mains": "mains"}, ["active", "apparent"], True),
    ],
)
def test_mains_share_ac_type_where_possible(mixed_mains_workspace, settings, expected_types, expects_warning):
    report, _ = read_report(run_suite("disaggregate", mixed_mains_workspace, house=1, appliances="kettle", **settings))
    assert [line.split("; ")[1].split()[0] for line in report.notes["Data"][:2]] == expected_types
    assert any("differ in AC type" in finding for finding in report.findings) == expects_warning


def test_channel_numbers_are_ignored_in_unrecognised_house(empty_workspace):
    for house in (1, 2):
        nilmbench.convert(make_house_frame(1, seed=house), name="refit", house=house)
    task = {
        "appliances": "kettle",
        "train": {"dataset": "refit", "house": 1},
        "test": {"dataset": "REFIT", "house": 2, "channels": {"kettle": 2}},
    }
    results = run_suite("disaggregate", empty_workspace, tasks=[task], if_missing="adapt").results
    assert results["mae"][0] == pytest.approx(make_house_frame(1, seed=2)["kettle"].mean())
    assert "not in the publisher's layout" in results["not_comparable"][0]
