"""A wrapper that classifies each distinct row once, for the built-in classifiers of single rows."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from nilmbench.models.adapters.sklearn import ClassAdapter
from nilmbench.models.estimators.distinct_rows import find_distinct_rows


def build_deduplicating_classifier(classifier: BaseEstimator, merge: bool = False) -> ClassAdapter:
    """Adapt a scikit-learn classifier to appliance states. `merge` is as in `DeduplicatingClassifier`."""
    return ClassAdapter(DeduplicatingClassifier(classifier, merge), integers=None)


def wrap_compiled_classifier(classifier: BaseEstimator) -> ClassAdapter:
    """Adapt one of the Numba classifiers, and load its compiled code now so that no trial's time includes it."""
    rows = np.arange(16.0)[:, None]
    clone(classifier).fit(rows, np.arange(16) % 2).predict(rows)
    return ClassAdapter(DeduplicatingClassifier(classifier, batch_size=None), integers=None)


class DeduplicatingClassifier(BaseEstimator):
    """Predicts each distinct row once.

    Args:
        estimator: The classifier.
        merge: Whether equal training rows become one with a weight, which is exact for a single tree.
        batch_size: The maximum rows per call of its `predict`, because scikit-learn holds a score for each row and
            class. None for a classifier that bounds its own memory.
    """

    batch_size: int | None = 16384  # for models saved without the attribute

    def __init__(self, estimator: BaseEstimator, merge: bool = False, batch_size: int | None = batch_size) -> None:
        self.estimator = estimator
        self.merge = merge
        self.batch_size = batch_size

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        if self.merge:
            representatives, groups = find_distinct_rows(*X.T, y)
            self.estimator.fit(X[representatives], y[representatives], sample_weight=np.bincount(groups))
        else:
            self.estimator.fit(X, y)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        representatives, groups = find_distinct_rows(*X.T)
        batch_count = len(representatives) // self.batch_size + 1 if self.batch_size else 1
        batches = np.array_split(X.take(representatives, axis=0), batch_count)
        return np.concatenate([self.estimator.predict(batch) for batch in batches])[groups]
