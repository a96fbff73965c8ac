"""Models that stream their training houses learn the same as from one series in memory."""

import functools
import weakref

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import MINUTE

from nilmbench.models import registry, training_set
from nilmbench.models.config import ModelEntry
from nilmbench.models.estimators import histograms
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.neural.regressor import Standardizer
from nilmbench.models.persistence.mains_profile import MainsProfile
from nilmbench.models.spec import BuildContext
from nilmbench.models.training_set import LazyTrainingSet

APPLIANCES = ("kettle", "fridge")
SMALL_PARAMS = {
    "mean": {},
    "co": {},
    "fhmm": {},
    "context": {"trees": 4},
    "anyhome": {"steps": 3, "without": ["adapting"]},
    "sklearn.linear_model.Ridge": {"window_rows": 9, "max_rows": 500},
    "dae": {"window_rows": 16, "training": {"epochs": 2, "epoch_rows": 64}},
}
SHARD_VALUES = st.lists(st.lists(st.sampled_from([np.nan, -3, 0, 0.5, 12, 2000]), max_size=9), min_size=1, max_size=4)


def simulate_house(number, days, kettle_watts=2400):
    """A kettle, a fridge with 2 W of standby, and an unmetered shower."""
    rng = np.random.default_rng(number)
    minutes = np.arange(int(days * 1440))

    def simulate_activations(probability, duration):
        return np.convolve(rng.random(len(minutes)) < probability, np.ones(duration), "same") > 0

    kettle = kettle_watts * simulate_activations(0.006, 3)
    fridge = 2 + 100 * (minutes % (50 + 7 * number) < 20)
    mains = kettle + fridge + 7000 * simulate_activations(0.002, 6) + 60 * number + rng.integers(50, 56, len(minutes))
    return MainsSeries(
        times=pd.Timestamp("2024-03-01").value + minutes * MINUTE,
        mains=mains[:, None].astype(np.float32),
        houses=np.zeros(len(minutes), np.int16),
        house_names=(str(number),),
        period=MINUTE,
        appliances=APPLIANCES,
        targets=np.column_stack([kettle, fridge]).astype(np.float32),
    )


def make_training_set(house_count, live_counts=None):
    """The houses differ in length, and the second has no kettle. `live_counts` logs how many are in memory."""
    references = []

    def read_house(number):
        series = simulate_house(number, days=1 + number / 4, kettle_watts=2000 + 100 * number)
        if number == 1:
            series.targets[:, 0] = np.nan
        references.append(weakref.ref(series.targets))
        if live_counts is not None:
            live_counts.append(sum(reference() is not None for reference in references))
        return series

    readers = [functools.partial(read_house, number) for number in range(house_count)]
    return LazyTrainingSet(readers, sum(len(read()) for read in readers), APPLIANCES)


def resolve_spec(name):
    [spec] = registry.resolve_models([ModelEntry(use=name)], "watts", {})
    return spec.replace_params(SMALL_PARAMS[name])


def build_small_model(name):
    return resolve_spec(name).build(BuildContext(0, MINUTE))


@pytest.mark.parametrize("name", SMALL_PARAMS)
def test_streaming_model_requests_bounded_memory(name):
    spec = resolve_spec(name)
    assert spec.is_streaming
    assert spec.estimate_memory(10**8, 10**6, MINUTE) < 10**9


@pytest.mark.parametrize("name", SMALL_PARAMS)
def test_streaming_matches_in_memory_training(name):
    train = make_training_set(3)
    test = simulate_house(7, days=1)
    actual = build_small_model(name).fit(train, None).predict(test)
    expected = build_small_model(name).fit(train.load_all(), None).predict(test)
    assert actual.any()
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("name", SMALL_PARAMS)
def test_model_never_holds_all_houses(name, monkeypatch):
    monkeypatch.setattr(training_set, "SHARD_ROWS", 4000)
    live_counts = []
    build_small_model(name).fit(make_training_set(6, live_counts), None)
    assert len(live_counts) >= 12
    assert max(live_counts) <= 3


def test_streamed_profile_matches_in_memory_profile():
    train = make_training_set(3)
    expected = MainsProfile.from_training_set(train.load_all())
    assert vars(MainsProfile.from_training_set(train)) == pytest.approx(vars(expected))


def load_shards(train, shard_rows, margin_rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training_set, "SHARD_ROWS", shard_rows)
        patch.setattr(training_set, "BLOCK_ROWS", 50)
        return [train.load_shard(index, margin_rows) for index in range(train.shard_count)]


@given(st.integers(200, 9000), st.integers(0, 40))
def test_shards_partition_every_house(shard_rows, margin_rows):
    train = make_training_set(3)
    shards = load_shards(train, shard_rows, margin_rows)
    assert all(set(shard.houses) == {0, 1, 2} for shard in shards)
    merged = MainsSeries.concatenate([shard.take(~np.isnan(shard.targets[:, 1])) for shard in shards])
    np.testing.assert_array_equal(merged.targets[np.lexsort((merged.times, merged.houses))], train.load_all().targets)


@given(st.integers(200, 9000), st.integers(0, 40))
def test_shards_keep_complete_windows(shard_rows, margin_rows):
    def count_context_rows(series):
        """Sum, over the metered rows, the rows of the same section on either side, up to the margin."""
        rows = np.flatnonzero(~np.isnan(series.targets[:, 1]))
        starts = np.searchsorted(series.sections, series.sections[rows], "left")
        stops = np.searchsorted(series.sections, series.sections[rows], "right")
        return np.minimum([rows - starts, stops - 1 - rows], margin_rows).sum()

    train = make_training_set(3)
    shards = load_shards(train, shard_rows, margin_rows)
    assert sum(map(count_context_rows, shards)) == count_context_rows(train.load_all())


def make_columns(shard_values):
    """Return a column for each shard, with at least one reading, and their concatenation."""
    columns = [np.array([*values, 7], np.float32)[:, None] for values in shard_values]
    return columns, np.concatenate(columns).astype(float)


@given(SHARD_VALUES)
def test_pooled_histogram_matches_numpy(shard_values):
    columns, values = make_columns(shard_values)
    [histogram], row_count = histograms.compute_target_histograms(lambda: [(None, column) for column in columns])
    assert (row_count, histogram.median()) == (len(values), np.nanmedian(values))
    assert histogram.mean() == pytest.approx(np.nanmean(values))


@given(SHARD_VALUES)
def test_pooled_moments_match_numpy(shard_values):
    columns, values = make_columns(shard_values)
    scaler = Standardizer.from_moments(map(Standardizer.compute_moments, columns))
    expected = [np.nanmean(values), np.nanstd(values)]
    assert [*scaler.mean, *scaler.deviation] == pytest.approx(expected, rel=1e-5, abs=1e-4)


def test_on_readings_are_subsampled_evenly(monkeypatch):
    monkeypatch.setattr(histograms, "MAX_READING_COUNT", 100)
    watts = np.column_stack([np.arange(1000.0), np.arange(1000) == 500]) * 20
    frequent, rare = histograms.collect_readings_above(10, lambda: [(None, watts[:600]), (None, watts[600:])])
    assert len(frequent) == 100
    assert frequent.max() > 19_000
    assert rare.tolist() == [20]


def test_empty_histogram_has_zero_median():
    assert histograms.Histogram.from_values(np.array([np.nan])).median() == 0
