"""Confidence intervals and paired tests, checked by simulation and against known values."""

import numpy as np
import pytest

from nilmbench.evaluation import metrics, uncertainty
from nilmbench.evaluation.uncertainty import Estimate


def compute_metric_samples(name, y_true, y_pred):
    sums = metrics.ErrorSums.from_predictions(y_true, y_pred, on_watts=1)
    return metrics.POWER_METRICS[name].compute_from_sums(sums)


def estimate_mae(*errors_by_seed):
    """Return the estimate from each seed's absolute errors by row."""
    row_count = len(errors_by_seed[0])
    blocks = uncertainty.assign_blocks(row_count)
    samples = np.array([uncertainty.compute_bootstrap_sums(blocks, errors) / row_count for errors in errors_by_seed])
    return Estimate.from_bootstrap(samples[:, 0], samples[:, 1:])


def test_repeated_rows_do_not_narrow_interval():
    errors = np.random.default_rng(0).random(100)
    low, high = estimate_mae(errors).compute_interval()
    assert low < errors.mean() < high
    assert estimate_mae(np.repeat(errors, 50)).compute_interval() == pytest.approx((low, high))


def test_paired_p_detects_only_consistent_gain():
    y_true = np.random.default_rng(0).random(1000) * 100 + 1
    noise = np.random.default_rng(1).normal(size=1000) / 9
    baseline = compute_metric_samples("mae", y_true, np.zeros(1000))[1:]
    improved = compute_metric_samples("mae", y_true, np.full(1000, 0.1))[1:]
    noisy = compute_metric_samples("mae", y_true, noise - noise.mean())[1:]
    assert uncertainty.paired_p(baseline, improved) < 0.01
    assert uncertainty.paired_p(baseline, noisy) > 0.5
    assert uncertainty.paired_p(baseline, baseline) == 1


def estimate_from_seed_maes(*maes):
    relative_errors = np.random.default_rng(0).gamma(50, 1 / 50, 200)
    return estimate_mae(*(mae * relative_errors for mae in maes))


def test_seed_variance_removes_significance():
    assert estimate_from_seed_maes(29.9, 66.9, 32.0).compute_p_value(estimate_from_seed_maes(38.5, 41.9, 35.6)) > 0.5


def test_wide_mae_interval_stays_positive():
    low, high = estimate_from_seed_maes(29.9, 66.9, 32.0).compute_interval(metrics.METRICS["mae"].bounds)
    assert 0 < low < 29.9
    assert high > 66.9


@pytest.mark.parametrize("unit", ["blocks", "houses"])
@pytest.mark.parametrize(("seed_count", "seed_deviation"), [(1, 0), (3, 0), (3, 0.05), (3, 0.2)])
def test_coverage_and_false_positive_rate(unit, seed_count, seed_deviation):
    rng = np.random.default_rng(seed_count)
    trial_count = 2000
    unit_count = 20 if unit == "blocks" else 6
    houses = np.arange(unit_count).astype(str)

    def simulate_model(data_errors):
        """Simulate errors with a mean of 1, from components of the test data, the model and the seed."""
        errors = 0.7 * data_errors + 0.3 * rng.gamma(6, 1 / 6, unit_count)
        errors = errors * rng.normal(1, seed_deviation, (seed_count, 1))
        errors = errors * rng.normal(1, 0.05, errors.shape)
        return estimate_mae(*errors) if unit == "blocks" else Estimate.from_houses(errors, houses)

    covered_count = rejected_count = 0
    for _ in range(trial_count):
        data_errors = rng.gamma(6, 1 / 6, unit_count)
        first = simulate_model(data_errors)
        second = simulate_model(data_errors)
        low, high = first.compute_interval((0, np.inf))
        covered_count += low < 1 < high
        rejected_count += first.compute_p_value(second) < 0.05
    print(unit, seed_count, seed_deviation, covered_count / trial_count, rejected_count / trial_count)
    assert 0.93 <= covered_count / trial_count <= 0.97
    assert 0.03 <= rejected_count / trial_count <= 0.065


def test_skill_interval_is_bounded_for_single_activation():
    y_true = np.r_[np.full(30, 2000.0), np.full(1970, 0.01)]
    samples = compute_metric_samples("skill", y_true, np.full(2000, 100.0))
    low, high = Estimate.from_bootstrap(samples[:1], [samples[1:]]).compute_interval(metrics.METRICS["skill"].bounds)
    assert -50 < low < samples[0] < high < 1


def test_linearised_bootstrap_is_exact_for_mean():
    errors = np.random.default_rng(0).random(400)
    blocks = uncertainty.assign_blocks(400)
    samples = uncertainty.compute_linearised_bootstrap(blocks, lambda row_mask: errors[row_mask].mean())
    assert samples == pytest.approx(uncertainty.compute_bootstrap_sums(blocks, errors) / 400)


def test_wilson_interval():
    assert uncertainty.compute_wilson_interval(76, 80) == pytest.approx((0.878, 0.980), abs=1e-3)


def test_mcnemar_p():
    is_correct = np.array([True] * 6 + [False])
    assert uncertainty.compute_mcnemar_p(is_correct, np.zeros(7, bool)) == pytest.approx(2 / 2**6)
    assert uncertainty.compute_mcnemar_p(is_correct, is_correct) == 1
