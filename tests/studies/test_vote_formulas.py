"""The CNN study's voting rules, on cases computed from their formulas."""

import numpy as np
import pytest

from nilmbench.studies.cnn_grid.voting import compute_average_vote, compute_wecv_vote

TWO_MODELS = np.array([[0.9, 0.1], [0.4, 0.6]])  # at distances 0.4 and 0.1 from 1/2, so with weights 0.8 and 0.2


def test_average_vote_is_mean():
    assert compute_average_vote(TWO_MODELS) == pytest.approx([0.65, 0.35])


def test_wecv_weights_by_distance_from_centre():
    assert compute_wecv_vote(TWO_MODELS) == pytest.approx([0.8, 0.2])


def test_wecv_accepts_custom_centre():
    expected = [(0.7 * 0.9 + 0.2 * 0.4) / 0.9, (0.1 * 0.1 + 0.4 * 0.6) / 0.5]
    assert compute_wecv_vote(TWO_MODELS, 0.2) == pytest.approx(expected)


def test_wecv_weights_are_equal_at_centre():
    assert compute_wecv_vote(np.array([[0.5, 0.3, 0.2], [0.5, 0.1, 0.4]]))[0] == 0.5


def test_wecv_favors_confident_model():
    probabilities = np.array([[0.97, 0.03], [0.3, 0.7], [0.3, 0.7], [0.3, 0.7]])
    assert compute_average_vote(probabilities).argmax() == 1
    assert compute_wecv_vote(probabilities).argmax() == 0
