"""Decision trees and a random forest for many classes and few features.

scikit-learn's trees visit every class at every candidate split, and store every class in every node. These grow the
same trees, up to ties and random draws, with the kernels in `tree_kernels`.
"""

from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from nilmbench.models.estimators.tree_kernels import (
    CLASS_SHIFT,
    MAX_CLASS_COUNT,
    MAX_MULTIPLICITY,
    ROW_SHIFT,
    RUN,
    TreeArrays,
    add_votes,
    draw_bootstrap,
    grow_tree,
    is_valid_tree,
    select_samples,
)

RandomSeed = int | np.random.RandomState | None
TREE_DTYPES = (np.int16, np.float32, np.int32, np.int32, np.float32)  # of the fields of `TreeArrays`
MAX_VOTE_COUNT = 1 << 20  # rows x classes in one batch of a prediction


def _sort_indices_stably(values: np.ndarray) -> np.ndarray:
    """Return the stable argsort of float32 `values`. Sorting (value, index) as one integer is several times faster."""
    bits = (values + np.float32(0)).view(np.int32)  # the addition turns -0.0 into 0.0
    keys = np.left_shift(bits ^ ((bits >> 31) & 0x7FFFFFFF), 32, dtype=np.int64)
    keys |= np.arange(len(values), dtype=np.uint32)
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys


def _merge_equal_rows(X: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the samples' columns and labels, and the index of each sample's first row among the sorted rows.

    Samples are in the order of the last feature, so that those of one node are close in memory.
    """
    rows = _sort_indices_stably(X[:, -1])
    if np.diff(X[:, -1].take(rows)).all():  # no ties, as with a timestamp
        return X.take(rows, axis=0).T.copy(), labels.take(rows), np.arange(len(X))
    rows = np.argsort(labels, kind="stable")
    for column in X.T:
        rows = rows.take(_sort_indices_stably(column.take(rows)))
    columns, labels = X.take(rows, axis=0).T.copy(), labels.take(rows)
    is_first = np.ones(len(X), bool)
    is_first[1:] = (columns[:, 1:] != columns[:, :-1]).any(axis=0) | (labels[1:] != labels[:-1])
    is_first[::MAX_MULTIPLICITY] = True
    first_rows = np.flatnonzero(is_first)
    return columns.take(first_rows, axis=1), labels.take(first_rows), first_rows


class _TreeBuilder:
    """One training set with equal rows merged and each feature sorted, and the buffers that its trees share."""

    def __init__(self, X: np.ndarray, labels: np.ndarray, class_count: int) -> None:
        self.class_count, self.row_count = class_count, len(X)
        self.columns, labels, self.first_rows = _merge_equal_rows(X, labels)
        sample_count = len(labels)
        samples = np.arange(sample_count, dtype=np.uint64) << ROW_SHIFT
        samples |= labels.astype(np.uint64) << CLASS_SHIFT
        by_label = np.argsort(labels, kind="stable")  # equal values then form few runs
        samples = samples.take(by_label)
        self.sorted_samples = np.empty(self.columns.shape, np.uint64)
        for feature, column in enumerate(self.columns):
            self.sorted_samples[feature] = samples.take(_sort_indices_stably(column.take(by_label)))
        self.lists = np.empty((len(self.columns), sample_count + 1), np.uint64)
        self.run_starts = np.empty(sample_count + 1, np.uint64)
        self.runs = np.empty(sample_count + 1, RUN)
        self.tree = TreeArrays(*(np.empty(2 * sample_count, dtype) for dtype in TREE_DTYPES))

    def grow_tree(self, seed: int, max_features: int, *, bootstrap: bool, is_random: bool) -> tuple[np.ndarray, ...]:
        """Return the fields of a `TreeArrays`, as the plain tuple that saved models hold."""
        state = np.array([seed], np.uint64)
        if bootstrap:
            weights = np.zeros(self.row_count, np.uint8)
            draw_bootstrap(state, weights)
        else:
            weights = np.ones(self.row_count, np.uint8)
        if len(self.first_rows) < self.row_count:
            weights = np.add.reduceat(weights, self.first_rows, dtype=np.uint8)
        sample_count = select_samples(self.sorted_samples, weights, self.lists)
        node_count, pair_count = grow_tree(
            self.columns,
            self.lists,
            sample_count,
            self.class_count,
            max_features,
            is_random,
            state,
            self.run_starts,
            self.runs,
            self.tree,
        )
        lengths = (node_count, node_count, node_count, pair_count, pair_count)
        return tuple(array[:length].copy() for array, length in zip(self.tree, lengths, strict=True))


def _has_tree_layout(arrays: object) -> bool:
    if not isinstance(arrays, tuple | list) or len(arrays) != len(TREE_DTYPES):
        return False
    for array, dtype in zip(arrays, TREE_DTYPES, strict=True):
        if not isinstance(array, np.ndarray) or array.ndim != 1 or array.dtype != dtype:
            return False
    tree = TreeArrays(*arrays)
    has_equal_lengths = len(tree.feature) == len(tree.threshold) == len(tree.link)
    return has_equal_lengths and len(tree.feature) > 0 and len(tree.pair_class) == len(tree.pair_fraction)


class _TreeEnsemble(ClassifierMixin, BaseEstimator):
    """Training and prediction for one or more trees."""

    random_state: RandomSeed

    def _fit_trees(
        self, X: ArrayLike, y: ArrayLike, tree_count: int, *, use_all_features: bool, bootstrap: bool, is_random: bool
    ) -> Self:
        features, y = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(y)
        labels, self.classes_ = pd.factorize(y, sort=True)
        class_count = len(self.classes_)
        if class_count > MAX_CLASS_COUNT:
            raise ValueError(f"y has {class_count:,} classes; the limit is {MAX_CLASS_COUNT:,}.")
        builder = _TreeBuilder(features, labels.astype(np.min_scalar_type(class_count)), class_count)
        max_features = features.shape[1] if use_all_features else int(np.sqrt(features.shape[1]))
        seeds = check_random_state(self.random_state).randint(1, 2**31, tree_count)
        self.trees_ = [
            builder.grow_tree(seed, max_features, bootstrap=bootstrap, is_random=is_random) for seed in seeds
        ]
        return self

    def validate_structure(self) -> None:
        """Check the fitted trees, which may come from a file. The compiled code does not check bounds.

        Raises:
            ValueError: An array has the wrong type or length, or a child, feature or class index is out of range.
        """
        trees, classes = getattr(self, "trees_", None), getattr(self, "classes_", None)
        feature_count = getattr(self, "n_features_in_", None)
        if not (isinstance(trees, list) and trees and isinstance(classes, np.ndarray) and classes.ndim == 1):
            raise ValueError(f"{type(self).__name__} needs a non-empty list trees_ and a 1-D array classes_.")
        if not isinstance(feature_count, int) or not 0 < feature_count < 2**15:
            raise ValueError(f"{type(self).__name__} has an invalid n_features_in_={feature_count!r}.")
        for index, arrays in enumerate(trees):
            if not _has_tree_layout(arrays):
                raise ValueError(f"Tree {index} of {type(self).__name__} has arrays of the wrong type or length.")
            if not is_valid_tree(TreeArrays(*arrays), feature_count, len(classes)):
                raise ValueError(
                    f"Tree {index} of {type(self).__name__} has a child, feature or class index out of range "
                    f"(node_count={len(arrays[0])}, feature_count={feature_count}, class_count={len(classes)})."
                )

    def _iter_votes(self, X: ArrayLike) -> Iterator[np.ndarray]:
        """Yield the sums of the trees' class fractions, of shape (rows, classes), for consecutive batches of rows."""
        check_is_fitted(self)
        self.validate_structure()
        features = validate_data(self, X, dtype=np.float32, reset=False)
        trees = [TreeArrays(*arrays) for arrays in self.trees_]
        class_count = len(self.classes_)
        batch_size = max(1, MAX_VOTE_COUNT // class_count)
        for start in range(0, len(features), batch_size):
            columns = features[start : start + batch_size].T.copy()
            votes = np.zeros((class_count, columns.shape[1]), np.float32)
            for tree in trees:
                add_votes(tree, columns, votes)
            yield votes.T

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the trees' mean class fractions, of shape (rows, classes), for `X` of shape (rows, features)."""
        votes = np.concatenate(list(self._iter_votes(X)), dtype=np.float64)
        return votes / votes.sum(axis=1, keepdims=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the class with the most votes for each row of `X`, of shape (rows, features)."""
        labels = np.concatenate([votes.argmax(axis=1) for votes in self._iter_votes(X)])
        return self.classes_[labels]


class FastForestClassifier(_TreeEnsemble):
    """`RandomForestClassifier` at its defaults: Gini, bootstrap, sqrt(features) per split, grown until pure.

    Args:
        n_estimators: The number of trees.
        random_state: Seeds the bootstrap and the choice of features.
    """

    def __init__(self, n_estimators: int = 100, random_state: RandomSeed = None) -> None:
        self.n_estimators = n_estimators
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Grow the trees on `X` of shape (rows, features) and the classes `y` of shape (rows,)."""
        if not isinstance(self.n_estimators, int | np.integer) or self.n_estimators < 1:
            raise ValueError(f"n_estimators must be a positive integer, not {self.n_estimators!r}.")
        return self._fit_trees(X, y, self.n_estimators, use_all_features=False, bootstrap=True, is_random=False)


class FastTreeClassifier(_TreeEnsemble):
    """One Gini tree, grown until pure.

    Args:
        splitter: "best" is `DecisionTreeClassifier` at its defaults, which tries every threshold of every feature.
            "random" is `ExtraTreeClassifier` at its defaults, which draws one threshold for each of sqrt(features).
        random_state: Seeds the order of the features, which breaks ties, and the random thresholds.
    """

    def __init__(self, splitter: Literal["best", "random"] = "best", random_state: RandomSeed = None) -> None:
        self.splitter = splitter
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Grow the tree on `X` of shape (rows, features) and the classes `y` of shape (rows,)."""
        if self.splitter not in ("best", "random"):
            raise ValueError(f"splitter must be 'best' or 'random', not {self.splitter!r}.")
        is_random = self.splitter == "random"
        return self._fit_trees(X, y, 1, use_all_features=not is_random, bootstrap=False, is_random=is_random)
