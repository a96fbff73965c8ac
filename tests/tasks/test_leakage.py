"""Copies of the training data are rejected as test data, and different houses are accepted."""

import itertools
import time

import numpy as np
import pytest
from conftest import make_house_frame
from suite_helpers import run_suite

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core.timestamps import SECOND
from nilmbench.data.house import House, HouseOrigin
from nilmbench.sweeps import pipeline
from nilmbench.tasks import leakage


@pytest.fixture(autouse=True)
def skip_publishing(monkeypatch):
    monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])


def make_house_rows(number, mains, submeters=None):
    house = House("home", number, HouseOrigin("csv"), (), "", str(number), "", None, 0, ())
    times = np.arange(len(mains)) * 60 * SECOND
    return leakage.HouseRows(house, "test", leakage.build_leakage_arrays(times, mains, submeters))


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda frame: frame, "the same readings from 2024-03-01"),
        (lambda frame: frame[2000:].round(), "the same readings from 2024-03-02"),
        (lambda frame: frame.rename(columns={"kettle": "Kettle"}).shift(1, "400D"), "on different clocks"),
    ],
    ids=["identical", "truncated", "shifted"],
)
def test_every_study_rejects_copy(empty_workspace, transform, cause):
    nilmbench.convert(make_house_frame(), name="a")
    nilmbench.convert(transform(make_house_frame()), name="b")
    common_settings = {"test_dataset": "b", "protocols": "transfer", "dry_run": True, "serial": True, "progress": False}
    cnn_settings = {"appliances": ["fridge", "kettle"], "train": None, "test": None}
    for study, settings in (("disaggregate", {}), ("redd-opm", {}), ("cnn-grid", cnn_settings)):
        with pytest.raises(NilmbenchError, match=f"overlap: .*{cause}"):
            nilmbench.sweep(study, "a", workspace=empty_workspace, **common_settings, **settings)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda mains, noise: mains * 1.01, "apart from a scale factor"),
        (lambda mains, noise: (mains * 1.2 + 30).round(), "apart from a scale factor"),
        (lambda mains, noise: mains + noise, "same readings of a submeter"),
    ],
    ids=["scaled", "scaled-and-offset", "noisy-mains"],
)
def test_altered_copy_is_rejected(empty_workspace, transform, cause):
    frame = make_house_frame()
    rng = np.random.default_rng(1)
    frame["fridge"] += rng.integers(0, 12, len(frame))
    altered_frame = frame.assign(mains=transform(frame["mains"], rng.integers(0, 20, len(frame))))
    nilmbench.convert(frame, name="home", house=1)
    nilmbench.convert(altered_frame, name="home", house=2)
    with pytest.raises(NilmbenchError, match=f"overlap: .*{cause}"):
        run_suite("disaggregate", empty_workspace, house=1, test_house=2)


@pytest.fixture(scope="module")
def public_copies_workspace(tmp_path_factory):
    """Datasets `a` and `b` are both UK-DALE house 3, with different readings, as after resampling."""
    directory = tmp_path_factory.mktemp("public_copies")
    for name, seed in (("a", 0), ("b", 1)):
        source = nilmbench.simulate(directory / name, "ukdale", 2, house=3, seed=seed)
        next(path for path in source.iterdir() if "simulated" in path.name.lower()).unlink()
        nilmbench.convert(source, name=name, workspace=directory / "workspace")
    return directory / "workspace"


def run_across_copies(workspace, train_dates, test_dates):
    task = {"train": [{"dataset": "a", "dates": train_dates}], "test": [{"dataset": "b", "dates": test_dates}]}
    return run_suite("disaggregate", workspace, tasks=[task])


def test_public_house_is_matched_under_any_name(public_copies_workspace):
    with pytest.raises(NilmbenchError, match="both are UK-DALE House 3 from 2013-01-02"):
        run_across_copies(public_copies_workspace, None, ["2013-01-02", None])


def test_disjoint_dates_of_public_house_are_chronological(public_copies_workspace):
    sweep = run_across_copies(public_copies_workspace, [None, "2013-01-02"], ["2013-01-02", None])
    assert set(sweep.results["protocol"]) == {"chronological"}


@pytest.mark.parametrize("layout", ["redd", "ukdale", "refit"])
def test_simulated_houses_with_equal_noise_are_accepted(empty_workspace, tmp_path, layout):
    for house in (2, 3):
        nilmbench.convert(nilmbench.simulate(tmp_path / str(house), layout, 0.3, house=house, channels=10), name="home")
    task = {"leave_one_out": {"dataset": "home"}, "period": "8s"}
    assert set(run_suite("disaggregate", empty_workspace, tasks=[task], models="zero").results["house"]) == {2, 3}


def test_idle_submeter_noise_is_accepted():
    """Both submeters alternate between 2 and 3 W with rare spikes, so the runs around each spike are equal."""
    segments = []
    for number in (1, 2):
        rng = np.random.default_rng(number)
        mains = rng.integers(60, 3000, (4000, 1)).astype(float)
        idle_watts = np.resize([2.0, 3.0], (4000, 1))
        idle_watts[rng.choice(np.arange(100, 4000, 100), 5, replace=False), 0] = [4, 5, 6, 7, 8]
        segments.append(make_house_rows(number, mains, idle_watts))
    assert leakage.find_overlaps(segments) == {}


def test_copy_among_400_houses_is_detected_quickly():
    mains = np.random.default_rng(0).integers(60, 70, (400, 600, 1)) + 120.0 * (np.arange(600) % 47 < 18)[:, None]
    mains[399] = mains[398]
    segments = [make_house_rows(number, house_mains) for number, house_mains in enumerate(mains)]
    start_time = time.process_time()
    with pytest.raises(NilmbenchError, match="home house 399 and the test data of home house 398 overlap"):
        leakage.reject_overlaps(itertools.combinations(segments, 2))
    assert time.process_time() - start_time < 5
