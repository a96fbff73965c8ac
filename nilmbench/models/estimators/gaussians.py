"""scikit-learn's naive Bayes and LDA at their defaults, fitted from sums by class.

scikit-learn's `fit` makes one pass over all rows for each class, and a house has hundreds of classes.
"""

from typing import NamedTuple, Self

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB


class _ClassStatistics(NamedTuple):
    priors: np.ndarray  # (classes,)
    means: np.ndarray  # (classes, features)
    residuals: np.ndarray  # (rows, features): each row minus the mean of its class


def _compute_class_statistics(X: np.ndarray, y: np.ndarray) -> _ClassStatistics:
    means = _compute_class_means(X, y)
    return _ClassStatistics(np.bincount(y) / len(y), means, X - means.take(y, axis=0))


def _compute_class_means(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(y, column) for column in X.T]) / np.bincount(y)[:, None]


def _predict_linear(X: np.ndarray, coefficients: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
    """Return the class with the highest linear score in each row, in batches whose scores fit the CPU cache."""
    inputs = np.column_stack([X, np.ones(len(X))])
    weights = np.vstack([coefficients.T, intercepts])
    batch_size = max(64, 2**15 // len(intercepts))
    batches = (inputs[start : start + batch_size] for start in range(0, len(X), batch_size))
    return np.concatenate([(batch @ weights).argmax(axis=1) for batch in batches])


class NaiveBayes(GaussianNB):
    """`GaussianNB` for integer classes, where `y` contains every class from 0 to its maximum."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.class_prior_, self.theta_, residuals = _compute_class_statistics(X, y)
        self.var_ = _compute_class_means(residuals**2, y) + self.var_smoothing * X.var(axis=0).max()
        self.classes_ = np.arange(len(self.theta_))
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        # The log-likelihood is linear in X and its square. Centering limits the cancellation between those terms.
        center = self.class_prior_ @ self.theta_
        means, centered = self.theta_ - center, X - center
        coefficients = np.hstack([means / self.var_, -0.5 / self.var_])
        intercepts = np.log(self.class_prior_) - 0.5 * (np.log(self.var_) + means**2 / self.var_).sum(axis=1)
        return _predict_linear(np.hstack([centered, centered**2]), coefficients, intercepts)


class LinearDiscriminant(LinearDiscriminantAnalysis):
    """`LinearDiscriminantAnalysis` for integer classes, where `y` contains every class from 0 to its maximum."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        priors, means, residuals = _compute_class_statistics(X, y)
        covariance = residuals.T @ residuals / len(X)
        deviations = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
        scale = np.outer(deviations, deviations)
        precision = np.linalg.pinv(covariance / scale, self.tol**2, hermitian=True) / scale
        center = priors @ means
        self.coef_ = (means - center) @ precision
        self.intercept_ = np.log(priors) - ((means + center) / 2 * self.coef_).sum(axis=1)
        self.classes_ = np.arange(len(means))
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return _predict_linear(X, self.coef_, self.intercept_)
