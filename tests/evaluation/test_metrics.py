"""Metrics, compared with scikit-learn and with independent implementations."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from nilmbench.evaluation import metrics, scorers

SEEDS = st.integers(0, 9999)


def generate_classes(seed):
    """Return true classes, predicted classes, and the states of four appliances in each class."""
    rng = np.random.default_rng(seed)
    y_true = rng.integers(9, size=400)
    states = rng.random((12, 4)) < 0.4
    y_pred = np.where(rng.random(400) < 0.6, y_true, rng.integers(2, 12, size=400))
    return y_true, y_pred, states


@given(SEEDS)
def test_class_scores_match_sklearn(seed):
    y_true, y_pred, _ = generate_classes(seed)
    scores = metrics.compute_class_scores(y_true, y_pred)
    for average in ("macro", "weighted"):
        expected = sklearn_metrics.precision_recall_fscore_support(y_true, y_pred, average=average, zero_division=0)
        assert [scores[f"{average}_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])


@given(SEEDS)
def test_state_scores_match_sklearn(seed):
    y_true, y_pred, states = generate_classes(seed)
    scores = metrics.compute_state_scores(metrics.compute_class_confusion(y_true, y_pred, states)[0])
    for index, (true_on, predicted_on) in enumerate(zip(states[y_true].T, states[y_pred].T, strict=True)):
        expected = {
            "f1": sklearn_metrics.f1_score(true_on, predicted_on) if true_on.any() else np.nan,
            "macro_precision": sklearn_metrics.precision_score(true_on, predicted_on, average="macro", zero_division=0),
            "weighted_f1": sklearn_metrics.f1_score(true_on, predicted_on, average="weighted", zero_division=0),
        }
        assert {name: scores[name][index] for name in expected} == pytest.approx(expected, nan_ok=True)


def test_appliance_f1_excludes_rare_and_always_on():
    mask = scorers.mask_scored_appliances(np.array([30, 99, 99, 29, 99]), np.array([30, 29, 990, 100, 500]), 1000)
    assert mask.tolist() == [True, False, False, False, True]


@given(SEEDS)
def test_power_scores_match_sklearn(seed):
    y_true, y_pred = np.random.default_rng(seed).integers(0, 100, (2, 200)).astype(float)
    sums = metrics.ErrorSums.from_predictions(y_true, y_pred, on_watts=50)
    scores = {name: metric.compute_from_sums(sums)[0] for name, metric in metrics.POWER_METRICS.items()}
    states = y_true >= 50, y_pred >= 50
    assert scores == pytest.approx(
        {
            "mae": sklearn_metrics.mean_absolute_error(y_true, y_pred),
            "skill": 1 - sklearn_metrics.mean_absolute_error(y_true, y_pred) / y_true.mean(),
            "rmse": sklearn_metrics.root_mean_squared_error(y_true, y_pred),
            "sae": abs(y_pred.sum() / y_true.sum() - 1),
            "nde": np.linalg.norm(y_pred - y_true) / np.linalg.norm(y_true),
            "precision": sklearn_metrics.precision_score(*states),
            "recall": sklearn_metrics.recall_score(*states),
            "f1": sklearn_metrics.f1_score(*states),
            "mcc": sklearn_metrics.matthews_corrcoef(*states),
        }
    )


@given(st.lists(st.sampled_from("01 "), min_size=1, max_size=60), st.integers(0, 4), st.integers(0, 4))
def test_smoothing_bridges_pauses_before_dropping_runs(symbols, bridge, drop):
    """Each symbol is a row: off, on, or a space for a gap."""
    text = "".join(symbols).replace(" ", "0")
    bridged = re.sub(rf"(?<=1)0{{0,{bridge}}}(?=1)", lambda match: "1" * len(match[0]), text)
    expected = re.sub("1+", lambda match: match[0] if len(match[0]) > drop else "0" * len(match[0]), bridged)
    rows = np.flatnonzero(np.array(symbols) != " ")
    period = 7
    is_on = np.array(symbols)[rows] == "1"
    smoothed = metrics.smooth_states(is_on, rows * period, period, bridge * period, drop * period)
    assert smoothed.tolist() == [expected[row] == "1" for row in rows]
