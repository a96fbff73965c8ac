"""The `context` estimators of appliance states and watts.

`X` is float (rows, 1 + mains columns) in time order. Column 0 is a section id: consecutive rows with the same id are
`period` seconds apart. The other columns are watts.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from nilmbench.models.context.boosted_trees import SCREEN_LOGIT, ActivityDetector, BoostedTrees, ClassSample
from nilmbench.models.context.features import compute_reach, iter_features
from nilmbench.models.estimators.histograms import Histogram, HouseIterator, compute_target_histograms

UNIFORM_SAMPLE_ROWS = 100_000  # training rows that are sampled uniformly, for all appliances
RARE_SAMPLE_ROWS = 200_000  # additional rows of rare classes, divided among the appliances
ACTIVE_WATTS = 5.0  # an appliance is active when it is further than this from its median

MaskFunction = Callable[[np.ndarray], list[np.ndarray]]  # from an appliance's targets to a mask for each class


class _ContextEstimator(BaseEstimator):
    period: float
    random_state: int
    max_rows: int

    @property
    def reach(self) -> int:
        """The number of rows to either side that can affect a prediction."""
        return compute_reach(self.period)

    def _validate_training_data(self, X: np.ndarray, targets: np.ndarray) -> HouseIterator:
        X = validate_data(self, X, dtype=np.float64, ensure_min_features=2)
        if targets.ndim != 2 or len(targets) != len(X) or not targets.size:
            raise ValueError(f"The targets must have shape ({len(X)}, appliances), not {targets.shape}.")
        return lambda: [(X, targets)]

    def _iter_features(self, X: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        X = validate_data(self, X, dtype=np.float64, reset=False, ensure_min_samples=0)
        return iter_features(X, self.period)

    def _sample_training_set(
        self,
        houses: HouseIterator,
        row_count: int,
        histograms: Sequence[Histogram],
        mask_functions: Sequence[MaskFunction],
    ) -> _StratifiedSample:
        """Draw a bounded sample of the `row_count` rows of `houses`, oversampling each appliance's rare classes."""
        rng = np.random.default_rng(self.random_state)
        rare_rows = min(self.max_rows, RARE_SAMPLE_ROWS / len(histograms))
        samplers = [
            _ClassSampler(histogram, mask_function, UNIFORM_SAMPLE_ROWS / row_count, rare_rows)
            for histogram, mask_function in zip(histograms, mask_functions, strict=True)
        ]
        feature_chunks, target_chunks, draw_chunks = [], [], []
        for X, house_targets in houses():
            draws = rng.random(len(X), dtype=np.float32)  # one per row, so that the appliances share most sampled rows
            is_sampled = np.zeros(len(X), bool)
            for sampler, target in zip(samplers, house_targets.T, strict=True):
                is_sampled |= np.any(sampler.select_rows(target, draws), axis=0)
            rows = np.flatnonzero(is_sampled)
            feature_chunks += [features for _, features in iter_features(X, self.period, rows)]
            target_chunks.append(house_targets[rows])
            draw_chunks.append(draws[rows])
            self.n_features_in_ = X.shape[1]
        targets, draws = np.concatenate(target_chunks, dtype=float), np.concatenate(draw_chunks)
        class_samples = [
            sampler.build_samples(target, draws, rng) for sampler, target in zip(samplers, targets.T, strict=True)
        ]
        return _StratifiedSample(np.concatenate(feature_chunks), targets, class_samples)


class ContextClassifier(_ContextEstimator):
    """Predicts which appliances are on, from the mains around each row.

    Args:
        period: The sampling period, in seconds.
        random_state: Seeds the sampling and the trees.
        trees: The number of trees per appliance.
        max_rows: The maximum number of training rows per appliance and state.
    """

    def __init__(self, period: float = 3.0, random_state: int = 0, trees: int = 120, max_rows: int = 6_000) -> None:
        self.period = period
        self.random_state = random_state
        self.trees = trees
        self.max_rows = max_rows

    def fit(self, X: np.ndarray, states: np.ndarray) -> Self:
        """Train on `states`, bool (rows, appliances)."""
        houses = self._validate_training_data(X, np.asarray(states, dtype=bool))
        histograms, row_count = compute_target_histograms(houses)
        sample = self._sample_training_set(houses, row_count, histograms, [_compute_state_masks] * len(histograms))
        self.detectors_ = [
            ActivityDetector(self.trees, self.max_rows, SCREEN_LOGIT, self.random_state).fit(sample.features, on, off)
            for on, off in sample.class_samples
        ]
        # The odds must exceed the square root of the on fraction: trees underrate a rare appliance's new activations.
        self.thresholds_ = 0.5 * np.log([max(on.population_size, 1) / row_count for on, _ in sample.class_samples])
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return bool (rows, appliances)."""
        check_is_fitted(self)
        states = np.empty((len(X), len(self.detectors_)), dtype=bool)
        for rows, features in self._iter_features(X):
            for appliance, detector in enumerate(self.detectors_):
                states[rows, appliance] = detector.predict_logits(features) > self.thresholds_[appliance]
        return states


class ContextRegressor(_ContextEstimator):
    """Estimates each appliance's watts, from the mains around each row.

    The estimate is the appliance's median power unless a detector finds it in its low or its high mode (a washer's
    motor or its heater). A median regressor for that mode then gives the watts.

    Args:
        period: The sampling period, in seconds.
        random_state: Seeds the sampling and the trees.
        trees: The number of trees per detector. A regressor has half as many.
        max_rows: The maximum number of training rows per detector and class.
    """

    def __init__(self, period: float = 60.0, random_state: int = 0, trees: int = 150, max_rows: int = 20_000) -> None:
        self.period = period
        self.random_state = random_state
        self.trees = trees
        self.max_rows = max_rows

    def fit(self, X: np.ndarray, watts: np.ndarray) -> Self:
        """Train on `watts`, float (rows, appliances), NaN where a submeter has no reading."""
        return self.fit_houses(self._validate_training_data(X, np.asarray(watts, dtype=np.float64)))

    def fit_houses(self, houses: HouseIterator) -> Self:
        """Train as `fit` does on the concatenated houses, in two passes that hold one house in memory at a time."""
        histograms, row_count = compute_target_histograms(houses)
        self.median_watts_ = np.array([histogram.median() for histogram in histograms])
        sample = self._sample_training_set(houses, row_count, histograms, list(map(_build_mode_function, histograms)))
        self.modes_ = []
        for appliance, class_samples in enumerate(sample.class_samples):
            for positive, negative in (class_samples[:2], class_samples[2:]):
                if len(positive.rows) == 0:
                    continue
                rows = positive.rows[: self.max_rows // 2]
                regressor = BoostedTrees((self.trees + 1) // 2, 0.15, self.random_state)
                regressor.fit(sample.features[rows], sample.targets[rows, appliance])
                detector = ActivityDetector(self.trees, self.max_rows, 0.0, self.random_state)
                detector.fit(sample.features, positive, negative)
                self.modes_.append((appliance, detector, regressor))
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return non-negative watts (rows, appliances)."""
        check_is_fitted(self)
        watts = np.tile(self.median_watts_, (len(X), 1))
        for rows, features in self._iter_features(X):
            for appliance, detector, regressor in self.modes_:  # the high mode is last, so it overwrites the low mode
                detections = np.flatnonzero(detector.predict_logits(features) > 0)
                watts[rows[detections], appliance] = regressor.predict(features, detections)
        return np.maximum(watts, 0, out=watts)


class _StratifiedSample(NamedTuple):
    features: np.ndarray
    targets: np.ndarray
    class_samples: list[list[ClassSample]]  # by appliance and class


class _ClassSampler:
    """Samples each class of one appliance at `min_rate`, or at the higher rate that gives `min_rows` on average."""

    def __init__(self, histogram: Histogram, mask_function: MaskFunction, min_rate: float, min_rows: float) -> None:
        self.mask_function = mask_function
        self.class_sizes = [histogram.select_values(mask).row_count for mask in mask_function(histogram.values)]
        self.rates = [max(min_rate, min_rows / max(size, 1)) for size in self.class_sizes]

    def select_rows(self, target: np.ndarray, draws: np.ndarray) -> list[np.ndarray]:
        """Return a mask of the sampled rows for each class, given a uniform draw for each row."""
        masks = self.mask_function(target.astype(float))
        return [mask & (draws < rate) for mask, rate in zip(masks, self.rates, strict=True)]

    def build_samples(self, target: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> list[ClassSample]:
        return [
            ClassSample(rng.permutation(np.flatnonzero(mask)), size)
            for mask, size in zip(self.select_rows(target, draws), self.class_sizes, strict=True)
        ]


def _compute_state_masks(states: np.ndarray) -> list[np.ndarray]:
    return [states != 0, states == 0]


def _build_mode_function(histogram: Histogram) -> MaskFunction:
    median_watts = histogram.median()
    mean_active_watts = histogram.select_values(np.abs(histogram.values - median_watts) > ACTIVE_WATTS).mean()
    return functools.partial(_compute_mode_masks, median_watts, mean_active_watts)


def _compute_mode_masks(median_watts: float, mean_active_watts: float, watts: np.ndarray) -> list[np.ndarray]:
    """Return the positives and negatives of the low mode, which excludes high rows, and then of the high mode."""
    is_active = np.abs(watts - median_watts) > ACTIVE_WATTS
    is_high = is_active & (watts > mean_active_watts)
    is_metered = ~np.isnan(watts)
    return [is_active & ~is_high, is_metered & ~is_active, is_high, is_metered & ~is_high]
