"""The forest, the deduplication of equal rows, the Gaussian classifiers and combinatorial optimization."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.estimator_checks import check_estimator

from nilmbench.models import registry
from nilmbench.models.estimators.baselines import CombinatorialOptimization
from nilmbench.models.estimators.distinct_rows import find_distinct_rows
from nilmbench.models.estimators.gaussians import LinearDiscriminant, NaiveBayes
from nilmbench.models.forest import FastForestClassifier
from nilmbench.models.spec import BuildContext


def make_noisy_classes(row_count, feature_count):
    rng = np.random.default_rng(0)
    y = rng.geometric(0.12, row_count) % 30
    return np.round(rng.uniform(0, 400, (30, feature_count))[y] + rng.normal(0, 9, (row_count, feature_count))), y


def test_forest_passes_scikit_learn_checks():
    assert all(check["status"] != "failed" for check in check_estimator(FastForestClassifier(10), on_fail=None))


@pytest.fixture(scope="module", params=[1, 2, 5], ids="{}-features".format)
def forests(request):
    """The Numba forest, scikit-learn's with two seeds, and a test set."""
    X, y = make_noisy_classes(5000, request.param)
    forest = FastForestClassifier(random_state=0).fit(X[:4000], y[:4000])
    references = [RandomForestClassifier(random_state=seed).fit(X[:4000], y[:4000]) for seed in (0, 1)]
    return forest, references, X[4000:], y[4000:]


def test_forest_f1_matches_scikit_learn(forests):
    forest, references, X, y = forests
    expected = f1_score(y, references[0].predict(X), average="macro")
    assert f1_score(y, forest.predict(X), average="macro") == pytest.approx(expected, abs=0.02)


def test_forest_probabilities_are_within_seed_variation(forests):
    forest, references, X, _ = forests
    expected = references[0].predict_proba(X)
    seed_distance = np.abs(references[1].predict_proba(X) - expected).mean()
    assert np.abs(forest.predict_proba(X) - expected).mean() < 1.2 * seed_distance


def test_forest_node_count_matches_scikit_learn(forests):
    forest, references, _, _ = forests
    expected = np.mean([tree.tree_.node_count for tree in references[0]])
    assert np.mean([len(tree[0]) for tree in forest.trees_]) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("name", ["CART", "ET", "KNN", "KNN-CB", "LDA", "NB", "RF"])
def test_deduplication_preserves_predictions(name):
    X, y = make_noisy_classes(6000, 1)
    classifier = registry.get_builtin_spec("states", name, {}).build(BuildContext(0, 0)).classifier
    expected = clone(classifier.estimator).fit(X[:5000], y[:5000]).predict(X[5000:])
    assert np.array_equal(classifier.fit(X[:5000], y[:5000]).predict(X[5000:]), expected)


def test_combinatorial_optimization_finds_nearest_sum():
    rng = np.random.default_rng(0)
    levels_by_appliance = [[0, 100, 130], [0, 900, 2000], [0, 45]]
    watts = np.column_stack([rng.choice(levels, 500) for levels in levels_by_appliance]).astype(float)
    model = CombinatorialOptimization().fit_houses(lambda: [(None, watts)])
    mains = rng.uniform(-50, 2500, 200)
    combinations = np.array(list(itertools.product(*levels_by_appliance)))
    expected = combinations[np.abs(combinations.sum(axis=1) - mains[:, None]).argmin(axis=1)]
    assert np.array_equal(model.predict(np.column_stack([np.zeros_like(mains), mains])), expected)


@pytest.mark.parametrize(
    ("estimator_class", "reference_class"), [(NaiveBayes, GaussianNB), (LinearDiscriminant, LinearDiscriminantAnalysis)]
)
@pytest.mark.parametrize(("class_count", "feature_count"), [(2, 1), (40, 1), (40, 3)])
def test_gaussian_classifier_matches_scikit_learn(estimator_class, reference_class, class_count, feature_count):
    rng = np.random.default_rng(class_count + feature_count)
    # The last class has one row.
    y = np.r_[np.arange(class_count), rng.integers(class_count - 1, size=3000)].astype(np.uint8)
    X = (rng.uniform(0, 3000, (class_count, feature_count))[y] + rng.normal(0, 200, (len(y), feature_count))).round()
    X[:, 2:] = 7  # a constant leg
    X_test = np.r_[X, rng.uniform(0, 3000, (500, feature_count))]
    assert np.array_equal(estimator_class().fit(X, y).predict(X_test), reference_class().fit(X, y).predict(X_test))


@given(st.lists(st.tuples(*[st.sampled_from([0, 3, 2**24 - 1, -1, 0.5, np.nan])] * 4), min_size=1, max_size=30))
def test_only_equal_rows_are_grouped(rows):
    representatives, groups = find_distinct_rows(*np.array(rows, float).T)
    row_strings = list(map(str, np.array(rows, float)))
    assert [row_strings[row] for row in representatives[groups]] == row_strings
    assert len(representatives) == len(set(row_strings))
