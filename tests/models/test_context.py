"""The `context` model's features, trees and estimators, on simulated mains."""

import numpy as np
import pytest
import skops.io
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from nilmbench.models.context import estimators, features
from nilmbench.models.context.boosted_trees import BOOSTING_PARAMS, ActivityDetector, BoostedTrees
from nilmbench.models.context.estimators import ContextClassifier, ContextRegressor
from nilmbench.models.context.features import compute_reach, iter_features

PERIOD = 120.0


def simulate_house(seed, row_count=4000):
    """Return X and the watts of two 1 kW appliances that differ only in how long they run."""
    rng = np.random.default_rng(seed)
    watts = np.full((row_count, 2), 2.0)
    for start in range(10, row_count - 40, 40):
        appliance = rng.integers(2)
        watts[start : start + (4, 20)[appliance], appliance] = 1000
    return np.column_stack([np.zeros(row_count), watts.sum(axis=1) + rng.normal(200, 3, row_count)]), watts


def simulate_random_walk(seed, row_count=1500):
    """Return X with two legs that step by all sizes, and sections of 1 to 700 rows."""
    rng = np.random.default_rng(seed)
    steps = rng.normal(size=(row_count, 2)) * rng.choice([1, 30, 700], (row_count, 2), p=[0.9, 0.07, 0.03])
    sections = np.searchsorted([1, 2, 4, 700, 800], np.arange(row_count), "right")
    return np.column_stack([sections, abs(steps.cumsum(axis=0))])


def compute_features(X, selected_rows=None):
    return np.concatenate([chunk for _, chunk in iter_features(X, PERIOD, selected_rows)])


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def classifier():
    X, watts = simulate_house(0)
    return ContextClassifier(PERIOD, trees=30).fit(X, watts > 500)


@pytest.fixture(scope="module")
def regressor():
    return ContextRegressor(PERIOD, trees=30).fit(*simulate_house(0))


def test_no_feature_crosses_a_section():
    X = simulate_random_walk(0)
    section_features = [compute_features(X[X[:, 0] == section]) for section in np.unique(X[:, 0])]
    np.testing.assert_array_equal(compute_features(X), np.concatenate(section_features))


def test_chunk_size_preserves_features(monkeypatch):
    X = simulate_random_walk(1)
    expected = compute_features(X)
    monkeypatch.setattr(features, "CHUNK_ROWS", 37)
    np.testing.assert_array_equal(compute_features(X), expected)


def test_row_selection_preserves_features(monkeypatch):
    X = simulate_random_walk(1)
    expected = compute_features(X)
    monkeypatch.setattr(features, "CHUNK_ROWS", 37)
    selected_rows = np.arange(3, len(X), 50)
    np.testing.assert_array_equal(compute_features(X, selected_rows), expected[selected_rows])


@pytest.mark.parametrize("seed", range(3))
def test_features_are_limited_to_reach(seed, monkeypatch):
    X, reach = simulate_random_walk(seed), compute_reach(PERIOD)
    monkeypatch.setattr(features, "compute_reach", lambda period: len(X))
    for row, expected in enumerate(compute_features(X)):
        start = max(row - reach, 0)
        np.testing.assert_array_equal(
            compute_features(X[start : row + reach + 1], np.array([row - start]))[0], expected
        )


def test_boosted_trees_match_scikit_learn():
    X = simulate_random_walk(0)
    X_features, target = compute_features(X), X[:, 1] - X[:, 2]
    reference = HistGradientBoostingRegressor(loss="absolute_error", max_iter=10, random_state=0, **BOOSTING_PARAMS)
    predictions = (
        BoostedTrees(10, reference.learning_rate, 0).fit(X_features, target).predict(X_features, np.arange(len(X)))
    )
    np.testing.assert_allclose(predictions, reference.fit(X_features, target).predict(X_features))


def test_classifier_separates_pulses_by_duration(classifier):
    X, watts = simulate_house(1)
    assert (classifier.predict(X) == (watts > 500)).mean() > 0.995


def test_regressor_separates_pulses_by_duration(regressor):
    X, watts = simulate_house(1)
    assert np.abs(regressor.predict(X) - watts).mean() < 3


def test_sampling_retains_rare_appliance(monkeypatch):
    monkeypatch.setattr(estimators, "UNIFORM_SAMPLE_ROWS", 500)
    X, _ = simulate_house(0, row_count=40_000)
    on = np.arange(len(X)) % 4000 < 8
    X[on, 1] += 2500
    predictions = ContextClassifier(PERIOD, trees=30, max_rows=500).fit(X, on[:, None]).predict(X)[:, 0]
    assert predictions[on].all()
    assert predictions[~on].mean() < 0.002


def test_classifier_handles_degenerate_targets():
    X = simulate_random_walk(0)
    on = np.zeros((len(X), 4), dtype=bool)
    on[:, 0] = on[100:102, 2] = on[2:, 3] = True
    predictions = ContextClassifier(PERIOD, trees=10).fit(X, on).predict(X)
    assert predictions.dtype == bool
    np.testing.assert_array_equal(predictions[:, :2], on[:, :2])
    assert (predictions == on).mean(axis=0).min() > 0.95


def test_regressor_handles_degenerate_targets():
    X, watts = simulate_house(0)
    watts = np.column_stack([np.tile([7.0, -1, 0, 0, np.nan], (len(X), 1)), watts[:, 1]])
    watts[100:102, 2] = watts[100, 3] = 2000
    partial_watts = watts.copy()
    partial_watts[:2500, 5] = np.nan
    predictions = ContextRegressor(PERIOD, trees=30).fit(X, partial_watts).predict(X)
    assert (predictions[:, [0, 1, 4]] == [7, 0, 0]).all()
    assert np.abs(predictions - watts)[:, [2, 3, 5]].mean(axis=0).max() < 5


def test_thread_count_preserves_predictions(regressor):
    with threadpool_limits(2):
        refitted = ContextRegressor(PERIOD, trees=30).fit(*simulate_house(0))
    X = simulate_random_walk(0)[:, :2]
    np.testing.assert_array_equal(refitted.predict(X), regressor.predict(X))


def test_skops_round_trip(classifier, regressor):
    X, _ = simulate_house(1)
    for model in (classifier, regressor):
        loaded = skops.io.loads(skops.io.dumps(model), trusted=[type(model), ActivityDetector, BoostedTrees])
        np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


def test_wrong_column_count_is_rejected(classifier):
    with pytest.raises(ValueError, match="expecting 2 features"):
        classifier.predict(simulate_random_walk(0))


def test_wrong_target_shape_is_rejected():
    X, watts = simulate_house(0)
    with pytest.raises(ValueError, match=r"shape \(4000, appliances\)"):
        ContextRegressor().fit(X, watts[1:])
