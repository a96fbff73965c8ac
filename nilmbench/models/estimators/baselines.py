"""Baseline estimators of watts.

`X` is (rows, 2): a section id, then the mains. Targets are watts (rows, appliances), NaN where missing.
"""

from typing import Literal, Self

import numpy as np
from sklearn.base import BaseEstimator

from nilmbench.models.estimators.histograms import HouseIterator, collect_readings_above

ON_WATTS = 10
MIN_CLUSTERED_READINGS = 20


class ConstantRegressor(BaseEstimator):
    """Predicts 0 W if `level` is "zero", or each appliance's training mean if it is "mean"."""

    def __init__(self, level: Literal["zero", "mean"] = "zero") -> None:
        self.level = level

    def fit_houses(self, houses: HouseIterator) -> Self:
        sums, counts = [], []
        for _, targets in houses():
            sums.append(np.nansum(targets, axis=0, dtype=float))
            counts.append((~np.isnan(targets)).sum(axis=0))
        self.watts_ = np.divide(sum(sums), sum(counts))
        if self.level != "mean":
            self.watts_ *= 0  # an appliance without readings stays NaN
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.tile(self.watts_, (len(X), 1))


class CombinatorialOptimization(BaseEstimator):
    """Hart's combinatorial optimization: predicts the appliance states whose sum is nearest the mains.

    As in NILMTK, an appliance's states are 0 W and the k-means centers of its readings above `ON_WATTS`: two centers,
    or one if there are more than 12 appliances.
    """

    def __init__(self, random_state: int = 0) -> None:
        self.random_state = random_state

    def fit_houses(self, houses: HouseIterator) -> Self:
        readings_by_appliance = collect_readings_above(ON_WATTS, houses)
        max_clusters = 2 if len(readings_by_appliance) <= 12 else 1
        combinations = np.zeros((1, 0))
        for on_readings in readings_by_appliance:
            levels = self._find_levels(on_readings, max_clusters)
            extended = np.column_stack(
                [np.repeat(combinations, len(levels), axis=0), np.tile(levels, len(combinations))]
            )
            # Integer watts have few distinct sums, so one combination per sum keeps this linear in the appliances.
            combinations = extended[np.unique(extended.sum(axis=1), return_index=True)[1]]
        self.combinations_ = combinations
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        sums = self.combinations_.sum(axis=1)
        return self.combinations_[np.searchsorted((sums[1:] + sums[:-1]) / 2, X[:, 1])]

    def _find_levels(self, on_readings: np.ndarray, max_clusters: int) -> list[float]:
        from sklearn.cluster import KMeans

        if len(on_readings) < MIN_CLUSTERED_READINGS:
            return [0.0]
        cluster_count = min(max_clusters, len(np.unique(on_readings)))
        kmeans = KMeans(cluster_count, n_init=3, random_state=self.random_state).fit(on_readings[:, None])
        return sorted([0.0, *kmeans.cluster_centers_[:, 0].round()])
