"""The gradient-boosted trees of one appliance. Their input is a feature matrix whose row order is irrelevant."""

from typing import NamedTuple, Self

import numpy as np
from numba import njit
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

SCREEN_ROWS = 3_000  # training rows of each class
SCREEN_LOGIT = -3.0
MAX_DEPTH = 7
BLOCK_ROWS = 32  # traverse a tree together
BOOSTING_PARAMS = {
    "max_depth": MAX_DEPTH,
    "max_leaf_nodes": 15,
    "max_bins": 127,
    "max_features": 0.08,  # a house has few activations, and any one feature can separate them by chance
    "l2_regularization": 10.0,
    "early_stopping": False,  # its shuffled validation rows would be near duplicates of training rows
}


class ClassSample(NamedTuple):
    """A random sample of the rows of one class."""

    rows: np.ndarray  # shuffled indices into the feature matrix
    population_size: int  # the number of rows of the class before sampling


class BoostedTrees(BaseEstimator):
    """Gradient-boosted trees for the logit of a bool target, or the median of a float target.

    scikit-learn grows them. They are stored as plain arrays, which load without trusting its tree type, and which
    `_sum_leaf_values` evaluates several times faster than its predictor.
    """

    def __init__(self, tree_count: int, learning_rate: float, random_state: int) -> None:
        self.tree_count = tree_count
        self.learning_rate = learning_rate
        self.random_state = random_state

    def fit(self, features: np.ndarray, target: np.ndarray) -> Self:
        """Fit `target` (rows,) on `features` (rows, columns)."""
        params = dict(
            BOOSTING_PARAMS, max_iter=self.tree_count, learning_rate=self.learning_rate, random_state=self.random_state
        )
        if target.dtype == bool:
            model = HistGradientBoostingClassifier(**params).fit(features, target)
        else:
            model = HistGradientBoostingRegressor(loss="absolute_error", **params).fit(features, target)
        trees = [predictor.nodes for (predictor,) in model._predictors]
        node_counts = [len(tree) for tree in trees]
        nodes = np.concatenate(trees)
        self.baseline_ = model._baseline_prediction.item()
        self.roots_ = np.cumsum([0, *node_counts[:-1]])
        self.columns_ = nodes["feature_idx"].copy()
        self.thresholds_ = nodes["num_threshold"].copy()
        self.values_ = nodes["value"].copy()
        # A leaf is its own child, so that every traversal can take the same number of steps.
        children = np.stack([nodes["left"], nodes["right"]]) + np.repeat(self.roots_, node_counts)
        self.children_ = np.where(nodes["is_leaf"], np.arange(len(nodes)), children).T.copy()
        return self

    def predict(self, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the logit or the median for each row of `features[rows]`."""
        indices = (np.asarray(array, np.uint32) for array in (rows, self.roots_, self.columns_, self.children_))
        return self.baseline_ + _sum_leaf_values(features, self.thresholds_, self.values_, *indices)


class ActivityDetector(BaseEstimator):
    """A two-stage cascade for the logit that an appliance is active.

    A small screening model rejects the easy negatives. The classifier is trained mostly on the remaining rows, and
    evaluated only on them.

    Args:
        tree_count: The number of trees of the classifier.
        max_rows: The maximum number of its training rows of each class.
        max_screen_logit: Rows whose class-balanced logit exceeds this always pass the screen.
        random_state: Seeds the trees.
    """

    def __init__(self, tree_count: int, max_rows: int, max_screen_logit: float, random_state: int) -> None:
        self.tree_count = tree_count
        self.max_rows = max_rows
        self.max_screen_logit = max_screen_logit
        self.random_state = random_state

    def fit(self, features: np.ndarray, positive: ClassSample, negative: ClassSample) -> Self:
        """Train both stages. If a class has no rows, the logit is a constant."""
        self.constant_logit_ = None
        if len(positive.rows) == 0 or len(negative.rows) == 0:
            self.constant_logit_ = np.inf if positive.population_size > negative.population_size else -np.inf
            return self
        self._fit_screen(features, positive, negative)
        is_hard = self.screen_.predict(features, negative.rows) > self.screen_threshold_
        positives = positive.rows[: self.max_rows]
        hard_negatives = negative.rows[is_hard][: self.max_rows]
        easy_negatives = negative.rows[~is_hard][: self.max_rows // 6]
        negatives = np.r_[hard_negatives, easy_negatives]
        self.classifier_ = self._fit_trees(features, positives, negatives, self.tree_count, learning_rate=0.15)
        # Correct the logit for the sampling rate of each class.
        negative_weight = negative.population_size / len(is_hard) * max(is_hard.sum() / self.max_rows, 1)
        self.logit_offset_ = np.log(positive.population_size / len(positives) / negative_weight)
        return self

    def predict_logits(self, features: np.ndarray) -> np.ndarray:
        """Return the logits (rows,). They are infinite for rows that the screen rejects, and for a constant."""
        if self.constant_logit_ is not None:
            return np.full(len(features), self.constant_logit_)
        logits = np.full(len(features), -np.inf)
        candidates = np.flatnonzero(self.screen_.predict(features, np.arange(len(features))) > self.screen_threshold_)
        logits[candidates] = self.classifier_.predict(features, candidates) + self.logit_offset_
        return logits

    def _fit_screen(self, features: np.ndarray, positive: ClassSample, negative: ClassSample) -> None:
        positives, negatives = positive.rows[:SCREEN_ROWS], negative.rows[:SCREEN_ROWS]
        self.screen_ = self._fit_trees(features, positives, negatives, tree_count=12, learning_rate=0.3)
        prior_logit = np.log(positive.population_size / negative.population_size)
        balanced_threshold = min(SCREEN_LOGIT - prior_logit, self.max_screen_logit)
        self.screen_threshold_ = balanced_threshold + np.log(len(positives) / len(negatives))

    def _fit_trees(
        self, features: np.ndarray, positives: np.ndarray, negatives: np.ndarray, tree_count: int, learning_rate: float
    ) -> BoostedTrees:
        rows = np.r_[positives, negatives]
        is_positive = np.arange(len(rows)) < len(positives)
        return BoostedTrees(tree_count, learning_rate, self.random_state).fit(features[rows], is_positive)


@njit(cache=True, boundscheck=True)  # the indices may come from a file
def _sum_leaf_values(
    features: np.ndarray,
    thresholds: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    roots: np.ndarray,
    columns: np.ndarray,
    children: np.ndarray,
) -> np.ndarray:
    sums = np.zeros(len(rows))
    nodes = np.empty(BLOCK_ROWS, np.uint32)
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        for root in roots:
            nodes[:] = root
            for _ in range(MAX_DEPTH):
                for index in range(len(block)):
                    node = nodes[index]
                    nodes[index] = children[node, np.uint8(features[block[index], columns[node]] > thresholds[node])]
            for index in range(len(block)):
                sums[start + index] += values[nodes[index]]
    return sums
