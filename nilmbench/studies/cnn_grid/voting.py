"""Ensemble votes. Each takes probabilities of shape (models, ..., classes) and gives a score for each class."""

import numpy as np


def compute_average_vote(probabilities: np.ndarray) -> np.ndarray:
    """Return the mean of `probabilities` over the models."""
    return np.mean(probabilities, axis=0)


def compute_wecv_vote(probabilities: np.ndarray, centre: float | None = None) -> np.ndarray:
    """Return the weighted average confidence vote: for each class, a model's weight is its distance from `centre`.

    The default centre is 1 / models, as printed in the paper. If all distances are 0, the weights are equal.
    """
    probabilities = np.asarray(probabilities, float)
    distance = np.abs((1 / len(probabilities) if centre is None else centre) - probabilities)
    weights = np.where(distance.sum(axis=0) > 0, distance, 1.0)
    return (weights * probabilities).sum(axis=0) / weights.sum(axis=0)
