"""The Numba trees and nearest neighbors, against brute force and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from nilmbench.models import registry
from nilmbench.models.estimators.neighbors import FastNeighborsClassifier
from nilmbench.models.estimators.tree_kernels import TreeArrays
from nilmbench.models.forest import FastForestClassifier, FastTreeClassifier
from nilmbench.models.spec import BuildContext


def make_clusters(row_count, feature_count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.geometric(0.15, row_count) % 20
    return rng.uniform(-200, 200, (20, feature_count))[y] + rng.normal(0, 30, (row_count, feature_count)), y


def compute_gini(y, is_right):
    sides = (np.bincount(y[is_right]), np.bincount(y[~is_right]))
    return sum(counts.sum() - (counts**2).sum() / counts.sum() for counts in sides)


def iter_nodes(model, X):
    """Yield each node's feature and threshold, with the rows of `X` that reach it."""
    tree = TreeArrays(*model.trees_[0])
    stack = [(0, np.arange(len(X)))]
    while stack:
        node, rows = stack.pop()
        yield tree.feature[node], tree.threshold[node], rows
        if tree.feature[node] >= 0:
            is_right = X[rows, tree.feature[node]] > tree.threshold[node]
            stack += [(tree.link[node], rows[~is_right]), (tree.link[node] + 1, rows[is_right])]


@pytest.mark.parametrize("estimator", [FastTreeClassifier(), FastTreeClassifier("random"), FastNeighborsClassifier()])
def test_estimator_passes_scikit_learn_checks(estimator):
    checks = check_estimator(estimator, on_fail=None, on_skip=None)
    assert [check["check_name"] for check in checks if check["status"] == "failed"] == []


@settings(max_examples=60)
@given(st.integers(0, 9999), st.integers(1, 3), st.integers(1, 12), st.sampled_from([2, 40, 400]))
def test_every_cart_split_minimizes_gini(seed, feature_count, value_count, row_count):
    rng = np.random.default_rng(seed)
    X = rng.integers(value_count, size=(row_count, feature_count)) - 3.0
    y = np.where(rng.random(row_count) < rng.random(), rng.integers(4, size=row_count), X[:, 0] > 0)
    for feature, threshold, rows in iter_nodes(FastTreeClassifier(random_state=seed).fit(X, y), X):
        cuts = [column > value for column in X[rows].T for value in np.unique(column)[:-1]]
        assert (feature >= 0) == (len(set(y[rows])) > 1 and len(cuts) > 0)
        if feature >= 0:
            column = X[rows, feature]
            expected = min(compute_gini(y[rows], cut) for cut in cuts)
            assert compute_gini(y[rows], column > threshold) == pytest.approx(expected)
            assert threshold == (column[column <= threshold].max() + column[column > threshold].min()) / 2


@pytest.mark.parametrize("splitter", ["best", "random"])
def test_leaves_hold_class_fractions_of_equal_rows(splitter):
    rng = np.random.default_rng(0)
    X, y = rng.integers(3, size=(9000, 2)), rng.integers(3, size=9000)  # over 255 copies of each row
    actual = FastTreeClassifier(splitter, 0).fit(X, y).predict_proba(X)
    assert actual == pytest.approx(DecisionTreeClassifier().fit(X, y).predict_proba(X), abs=1e-6)


@pytest.mark.parametrize("feature_count", [3, 5])
def test_extra_tree_matches_scikit_learn_in_size_and_accuracy(feature_count):
    X, y = make_clusters(4000, feature_count)
    actual = [FastTreeClassifier("random", seed).fit(X[:3000], y[:3000]) for seed in range(30)]
    expected = [ExtraTreeClassifier(random_state=seed).fit(X[:3000], y[:3000]) for seed in range(30)]
    expected_size = np.mean([model.tree_.node_count for model in expected])
    assert np.mean([len(model.trees_[0][0]) for model in actual]) == pytest.approx(expected_size, rel=0.05)
    accuracies = [np.mean([model.score(X[3000:], y[3000:]) for model in models]) for models in (actual, expected)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.01)


@pytest.mark.parametrize("feature_count", [1, 3])
@pytest.mark.parametrize(
    "params", [{"n_neighbors": 5}, {"n_neighbors": 10, "weights": "distance", "metric": "cityblock"}]
)
def test_neighbors_predict_as_scikit_learn(feature_count, params):
    X, y = make_clusters(5000, feature_count)
    actual = FastNeighborsClassifier(**params).fit(X[:4000], y[:4000]).predict(X[3500:])  # some at distance 0
    assert np.array_equal(actual, KNeighborsClassifier(**params).fit(X[:4000], y[:4000]).predict(X[3500:]))


def test_neighbors_handle_many_equal_rows():
    X = np.repeat([[0.0], [10.0], [11.0]], [5000, 2, 5000], axis=0)
    y = np.repeat([0, 1, 2], [5000, 2, 5000])
    assert FastNeighborsClassifier().fit(X, y).predict([[1], [10], [12]]).tolist() == [0, 2, 2]
    assert FastNeighborsClassifier(10, "distance").fit(X, y).predict([[1], [10], [12]]).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("link", 0, 10**6),
        ("link", 0, 0),  # a cycle
        ("link", 0, -1),
        ("link", -1, 10**6),  # the last node is a leaf
        ("feature", 0, 2),
        ("feature", 0, -3),
        ("pair_class", 0, 99),
        ("pair_class", -1, 0),  # no terminator
    ],
)
def test_edited_index_is_rejected(field, index, value):
    X, y = make_clusters(500, 2)
    model = FastForestClassifier(2, 0).fit(X // 50, y)
    model.validate_structure()
    getattr(TreeArrays(*model.trees_[1]), field)[index] = value
    with pytest.raises(ValueError, match=r"Tree 1 .* out of range"):
        model.validate_structure()
    with pytest.raises(ValueError, match="out of range"):
        model.predict(X)


def test_truncated_array_is_rejected():
    model = FastTreeClassifier().fit(*make_clusters(100, 2))
    tree = TreeArrays(*model.trees_[0])
    model.trees_[0] = tuple(tree._replace(threshold=tree.threshold[:1]))
    with pytest.raises(ValueError, match="wrong type or length"):
        model.validate_structure()


@pytest.mark.parametrize("name", ["CART", "ET", "KNN", "KNN-CB", "LDA", "NB", "RF"])
@pytest.mark.parametrize("forest", ["nilmbench", "sklearn"])
def test_forest_setting_selects_implementation(name, forest):
    estimator = (
        registry.get_builtin_spec("states", name, {"forest": forest}).build(BuildContext(0, 0)).classifier.estimator
    )
    assert type(estimator).__module__.startswith(forest)
