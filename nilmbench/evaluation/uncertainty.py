"""Confidence intervals and paired tests over seeds, test rows and test houses. See docs/metrics.md.

Neighbouring rows of a time series are strongly correlated, so the bootstrap resamples blocks of rows. Every result is
resampled with the same weights, which pairs the bootstrap samples of any two results on one test set.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nilmbench.core.errors import NilmbenchError

BLOCK_COUNT = 20
BOOTSTRAP_SAMPLE_COUNT = 1000
MAX_INTERVAL_FACTOR = 1000  # an interval limit above this multiple of the score is reported as infinite
Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)


def assign_blocks(row_count: int) -> np.ndarray:
    """Return the block index of each of `row_count` consecutive rows."""
    return np.arange(row_count) * min(BLOCK_COUNT, row_count) // max(row_count, 1)


@functools.cache
def _get_bootstrap_weights(block_count: int) -> np.ndarray:
    """Return how often each block is sampled, of shape (1 + samples, blocks). Row 0 is the original data."""
    probabilities = np.full(block_count, 1 / block_count)
    sample_counts = np.random.RandomState(0).multinomial(block_count, probabilities, BOOTSTRAP_SAMPLE_COUNT)
    return np.vstack([np.ones(block_count), sample_counts])


def compute_bootstrap_sums(block_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum `values` over the original rows and over each bootstrap sample of their blocks.

    Args:
        block_indices: The block of each row, of shape (rows,), non-decreasing.
        values: An array of shape (rows, ...).

    Returns:
        Sums of shape (1 + BOOTSTRAP_SAMPLE_COUNT, ...). Index 0 is the sum of the original rows.
    """
    block_starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
    block_sums = np.add.reduceat(values, block_starts, axis=0, dtype=np.float64)
    return np.tensordot(_get_bootstrap_weights(len(block_sums)), block_sums, 1)


def compute_linearised_bootstrap(block_indices: np.ndarray, statistic: Callable[[np.ndarray], float]) -> np.ndarray:
    """Approximate the bootstrap of an arbitrary statistic from its leave-one-block-out values.

    Args:
        block_indices: The block of each row, of shape (rows,), non-decreasing.
        statistic: A function of a boolean row mask.

    Returns:
        Values of shape (1 + BOOTSTRAP_SAMPLE_COUNT,). Index 0 is the statistic of all rows.
    """
    full_value = statistic(np.ones(len(block_indices), bool))
    block_count = int(block_indices[-1]) + 1
    if block_count > 1:
        jackknife_values = np.array([statistic(block_indices != omitted) for omitted in range(block_count)])
    else:
        jackknife_values = np.array([np.nan])
    influence = (jackknife_values.mean() - jackknife_values) * (block_count - 1) / block_count
    return np.r_[full_value, full_value + (_get_bootstrap_weights(block_count)[1:] - 1) @ influence]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A score for each seed, and its sampling variation over the test data.

    Attributes:
        seed_scores: Of shape (seeds,).
        deviations: Of shape (seeds, resamples), scaled so that their mean square is the score's variance.
        unit_count: The number of blocks or houses that were resampled.
    """

    seed_scores: np.ndarray
    deviations: np.ndarray
    unit_count: int

    @classmethod
    def from_bootstrap(cls, seed_scores: ArrayLike, bootstrap_samples: ArrayLike) -> Estimate:
        """Build the estimate within one house.

        Args:
            seed_scores: Of shape (seeds,).
            bootstrap_samples: Of shape (seeds, samples), NaN where a sample leaves the score undefined.
        """
        samples = np.asarray(bootstrap_samples, float)
        is_defined = np.isfinite(samples)
        defined_counts = is_defined.sum(axis=1, keepdims=True)
        with np.errstate(invalid="ignore", divide="ignore"):
            means = np.where(is_defined, samples, 0).sum(axis=1, keepdims=True) / defined_counts
            centred = np.where(is_defined, samples - means, 0)
            # The bootstrap of n blocks underestimates a variance by the factor (n - 1) / n.
            deviations = centred * np.sqrt(BLOCK_COUNT / (BLOCK_COUNT - 1) * samples.shape[1] / defined_counts)
        return cls(np.asarray(seed_scores, float), deviations, BLOCK_COUNT)

    @classmethod
    def from_houses(cls, scores: np.ndarray, houses: Sequence[str]) -> Estimate:
        """Build the estimate of a mean over evaluation cases, by the jackknife over houses.

        The variation between houses includes the variation between their rows.

        Args:
            scores: Of shape (seeds, cases).
            houses: The house of each case.
        """
        house_names, house_indices = np.unique(houses, return_inverse=True)
        house_count = len(house_names)
        jackknife_means = np.column_stack(
            [scores[:, house_indices != omitted].mean(axis=1) for omitted in range(house_count)]
        )
        deviations = (jackknife_means - jackknife_means.mean(axis=1, keepdims=True)) * math.sqrt(house_count - 1)
        return cls(scores.mean(axis=1), deviations, house_count)

    @property
    def value(self) -> float:
        """The mean over seeds."""
        return float(self.seed_scores.mean())

    @property
    def _seed_variance(self) -> float:
        """The seeds' contribution to the variance of the mean.

        Their row-level noise is already in `deviations` and is subtracted, so the result can be negative by chance.
        """
        seed_count = len(self.seed_scores)
        if seed_count <= 1:
            return 0.0
        return float(self.seed_scores.var(ddof=1) - self.deviations.var(axis=0, ddof=1).mean()) / seed_count

    def compute_interval(self, bounds: Bounds = UNBOUNDED) -> Bounds:
        """Return the 95% confidence interval, within the metric's `bounds`."""
        from scipy.special import stdtrit

        standard_error, degrees_of_freedom = _compute_standard_error([self], self.deviations.mean(axis=0))
        if not standard_error > 0:  # 0 or NaN
            limit = self.value + standard_error
            return limit, limit
        return _build_interval(self.value, stdtrit(degrees_of_freedom, 0.975) * standard_error, bounds)

    def compute_p_value(self, other: Estimate) -> float:
        """Return the two-sided p-value of Student's t-test against `other`, paired by resample on one test set."""
        from scipy.special import stdtr

        paired_deviations = self.deviations.mean(axis=0) - other.deviations.mean(axis=0)
        standard_error, degrees_of_freedom = _compute_standard_error([self, other], paired_deviations)
        difference = abs(self.value - other.value)
        if standard_error == 0:
            return 1.0 if difference == 0 else 0.0
        return float(2 * stdtr(degrees_of_freedom, -difference / standard_error))


def _compute_standard_error(estimates: Sequence[Estimate], deviations: np.ndarray) -> tuple[float, float]:
    """Return the standard error and degrees of freedom of one estimate, or of the difference of two."""
    seed_variance = max(sum(estimate._seed_variance for estimate in estimates), 0.0)
    variance = seed_variance + float(np.mean(deviations**2))
    if not variance > 0:
        return variance, math.nan
    seed_degrees = max(1, sum(len(estimate.seed_scores) - 1 for estimate in estimates))
    unit_degrees = estimates[0].unit_count - 1
    seed_fraction = seed_variance / variance
    # With Satterthwaite's exponent of 2, coverage is only 92% where three seeds cause most of the variance.
    return math.sqrt(variance), 1 / (seed_fraction**1.5 / seed_degrees + (1 - seed_fraction) ** 1.5 / unit_degrees)


def _build_interval(value: float, half_width: float, bounds: Bounds) -> Bounds:
    """Return an interval that is symmetric on the log or logit scale, since a score is skewed away from `bounds`."""
    from scipy.special import expit, logit

    low, high = bounds
    if not low < value < high or bounds == UNBOUNDED:
        return max(value - half_width, low), min(value + half_width, high)
    offsets = np.array([-half_width, half_width])
    if math.isinf(high):
        limits = low + (value - low) * _to_factors(offsets / (value - low))
    elif math.isinf(low):
        limits = high - (high - value) * _to_factors(-offsets / (high - value))
    else:
        fraction = (value - low) / (high - low)
        limits = low + (high - low) * expit(logit(fraction) + offsets / (high - low) / (fraction * (1 - fraction)))
    return float(limits[0]), float(limits[1])


def _to_factors(log_factors: np.ndarray) -> np.ndarray:
    return np.exp(np.where(log_factors > math.log(MAX_INTERVAL_FACTOR), np.inf, log_factors))


def paired_p(first: ArrayLike, second: ArrayLike) -> float:
    """Return the two-sided p-value of the null hypothesis that two results on one test set are equal.

    Args:
        first: One result's bootstrap samples, of shape (samples,): a column of a sweep's details/draws.parquet.
        second: The other result's.

    Raises:
        NilmbenchError: If either holds several results. Their columns could be appliances, houses or seeds, and the
            tables combine each of those differently.
    """
    first_samples = np.squeeze(np.asarray(first, float))
    second_samples = np.squeeze(np.asarray(second, float))
    if first_samples.ndim != 1 or first_samples.shape != second_samples.shape:
        raise NilmbenchError(
            "paired_p compares two single results, and got draws of the shapes "
            f"{first_samples.shape} and {second_samples.shape}. "
            "Select one appliance, house and seed. The sweep's tables/summary.csv has the test of the mean over all."
        )
    differences = first_samples - second_samples
    differences = differences[np.isfinite(differences)]
    if not len(differences):
        return math.nan
    null_estimate = Estimate.from_bootstrap([0], [np.zeros_like(differences)])
    return Estimate.from_bootstrap([differences.mean()], [differences]).compute_p_value(null_estimate)


def compute_wilson_interval(correct_count: int, total_count: int) -> Bounds:
    """Return the 95% Wilson interval of a proportion. Unlike a bootstrap interval, it has a non-zero width at 100%."""
    from scipy.stats import binomtest

    low, high = binomtest(correct_count, total_count).proportion_ci(method="wilson")
    return float(low), float(high)


def compute_mcnemar_p(first: np.ndarray, second: np.ndarray) -> float:
    """Return McNemar's exact two-sided p-value, from two boolean masks of the correctly classified items."""
    from scipy.stats import binomtest

    disagreement_count = int((first != second).sum())
    if not disagreement_count:
        return 1.0
    win_count = int((first & ~second).sum())
    return float(binomtest(win_count, disagreement_count).pvalue)
