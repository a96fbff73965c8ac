"""Adapters from users' estimators of appliance power to the model protocol."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np
import psutil

from nilmbench.models.inputs import MainsSeries
from nilmbench.models.spec import Model
from nilmbench.models.training_set import LazyTrainingSet
from nilmbench.models.windowing import WindowIndexer, get_receptive_field, group_metered_appliances

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


class WindowAdapter:
    """Adapts a regressor whose `X` is (windows, window_rows), and whose `y` is each window's centre or all its rows.

    `X` is a copy of every window, unlike the input of a network or of a model with `takes: series`. One estimator is
    fitted for each group of appliances that are metered in the same houses.
    """

    def __init__(
        self,
        create_estimator: Callable[[], BaseEstimator],
        window_rows: int,
        gives: str,
        max_rows: int | None,
        seed: int,
    ) -> None:
        self._create_estimator = create_estimator
        self.window_rows = window_rows
        self.gives = gives
        self.max_rows = max_rows
        self.seed = seed
        self.estimators = [create_estimator()]  # now, so that its imports are not counted as training time

    @property
    def reach(self) -> int:
        return get_receptive_field(self.window_rows, self.gives)

    @property
    def history_(self) -> list[dict[str, float]]:
        return _read_history(self.estimators[0])

    def fit(self, train: MainsSeries | LazyTrainingSet, validation: object) -> Self:
        create_estimator = vars(self).pop("_create_estimator")  # removed, so that it is not saved
        self.groups_ = group_metered_appliances(train)
        self.estimators += [create_estimator() for _ in self.groups_[1:]]
        for estimator, columns in zip(self.estimators, self.groups_, strict=True):
            windows, watts = self._gather_examples(LazyTrainingSet.from_series(train), columns)
            estimator.fit(windows, watts[:, 0] if watts.shape[1] == 1 else watts)
        return self

    def _gather_examples(self, training_set: LazyTrainingSet, columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return `X` and `y`. One pass over the houses counts the usable windows; a second gathers those selected."""
        counts = [len(self._find_centres(WindowIndexer(house, self.window_rows), columns)) for house in training_set]
        house_offsets = np.cumsum([0, *counts])
        selected = self._select_windows(sum(counts), len(columns))
        target_rows = 1 if self.gives == "point" else self.window_rows
        windows = np.empty((len(selected), self.window_rows), np.float32)
        watts = np.empty((len(selected), len(columns) * target_rows), np.float32)
        for house, (start, stop) in zip(training_set, itertools.pairwise(house_offsets), strict=True):
            indexer = WindowIndexer(house, self.window_rows)
            targets = house.targets[:, columns]
            house_centres = self._find_centres(indexer, columns)
            # In chunks, because a window's int64 indices need more memory than its float32 values.
            for positions in indexer.iter_chunks(np.arange(*np.searchsorted(selected, [start, stop]))):
                centres = house_centres[selected[positions] - start]
                indices, _ = indexer.get_indices(centres)
                windows[positions] = indexer.get_mains(indices)
                watts[positions] = targets[centres if self.gives == "point" else indices].reshape(len(positions), -1)
        return windows, watts

    def _find_centres(self, indexer: WindowIndexer, columns: list[int]) -> np.ndarray:
        """Return the centres of the windows that have no NaN target in `columns`."""
        has_targets = ~np.isnan(indexer.series.targets[:, columns]).any(axis=1)
        centres = np.flatnonzero(has_targets)
        if self.gives == "point" or not len(centres):
            return centres
        complete_centres = []
        for chunk in indexer.iter_chunks(centres):
            indices, _ = indexer.get_indices(chunk)
            complete_centres.append(chunk[has_targets[indices].all(axis=1)])
        return np.concatenate(complete_centres)

    def _select_windows(self, window_count: int, appliance_count: int) -> np.ndarray:
        """Return the sorted indices of the training windows: all, or a random sample of `max_rows`."""
        if not window_count:
            raise ValueError("No training window has readings of all its submeters. Try `appliances: each`.")
        self._check_memory(min(window_count, self.max_rows or window_count), appliance_count)
        if self.max_rows and window_count > self.max_rows:
            return np.sort(np.random.default_rng(self.seed).choice(window_count, self.max_rows, replace=False))
        return np.arange(window_count)

    def _check_memory(self, window_count: int, appliance_count: int) -> None:
        channel_count = 1 + appliance_count if self.gives == "window" else 1
        window_bytes = 4 * self.window_rows * channel_count
        total_bytes = window_count * window_bytes
        max_bytes = psutil.virtual_memory().available // 2  # estimators copy their input
        if total_bytes > max_bytes:
            raise MemoryError(
                f"{window_count:,} windows of {self.window_rows} rows take {total_bytes / 2**30:,.1f} GB, over half of "
                f"the free memory. Train on a sample with `params: {{max_rows: {max_bytes // window_bytes // 2}}}`, or "
                "use a shorter window."
            )

    def predict(self, series: MainsSeries) -> np.ndarray:
        indexer = WindowIndexer(series, self.window_rows)
        watts = np.empty((len(series), len(series.appliances)))
        for estimator, columns in zip(self.estimators, self.groups_, strict=True):
            predict_windows = functools.partial(self._predict_windows, estimator, indexer, len(columns))
            if self.gives == "point":
                watts[:, columns] = indexer.predict_points(predict_windows)
            else:
                watts[:, columns] = indexer.predict_blended(predict_windows, len(columns))
        return watts

    def _predict_windows(
        self, estimator: BaseEstimator, indexer: WindowIndexer, appliance_count: int, indices: np.ndarray
    ) -> np.ndarray:
        """Return the predictions in the indexer's shape. The estimator may flatten it, or add axes of size 1."""
        y_pred = np.asarray(estimator.predict(indexer.get_mains(indices)))
        window_count = len(indices)
        window_shape = (appliance_count,) if self.gives == "point" else (self.window_rows, appliance_count)
        expected_shape = (window_count, *window_shape)
        flat_shape = (window_count, math.prod(window_shape))
        if _drop_unit_axes(y_pred.shape) not in (_drop_unit_axes(expected_shape), _drop_unit_axes(flat_shape)):
            message = f"The model returned the shape {y_pred.shape} for {window_count:,} windows, not {expected_shape}."
            if self.gives == "point":
                message += " If it predicts whole windows, set `gives: window`."
            raise ValueError(message)
        return y_pred.reshape(expected_shape)


def _drop_unit_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class SeriesAdapter:
    """Adapts a model with `takes: series`. It receives read-only arrays, because other trials share them."""

    def __init__(self, estimator: Model) -> None:
        self.estimator = estimator

    @property
    def reach(self) -> int:
        return getattr(self.estimator, "reach", 0)

    @property
    def history_(self) -> list[dict[str, float]]:
        return _read_history(self.estimator)

    def fit(self, train: MainsSeries, validation: MainsSeries | None) -> Self:
        self.estimator.fit(_make_read_only(train), None if validation is None else _make_read_only(validation))
        return self

    def predict(self, series: MainsSeries) -> object:
        """Return the estimator's predictions. A DataFrame's columns are selected by appliance name."""
        y_pred = self.estimator.predict(_make_read_only(series))
        if set(series.appliances) <= set(getattr(y_pred, "columns", ())):
            return y_pred[list(series.appliances)]
        return y_pred


def _make_read_only(series: MainsSeries) -> MainsSeries:
    targets = _create_read_only_view(series.targets) if isinstance(series.targets, np.ndarray) else series.targets
    return dataclasses.replace(
        series,
        times=_create_read_only_view(series.times),
        mains=_create_read_only_view(series.mains),
        houses=_create_read_only_view(series.houses),
        targets=targets,
    )


def _create_read_only_view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _read_history(estimator: object) -> list[dict[str, float]]:
    """Return the estimator's `history_` if it is a list of epochs. Other libraries use that name for other types."""
    history = getattr(estimator, "history_", None)
    if not (isinstance(history, list) and all(isinstance(point, dict) and "epoch" in point for point in history)):
        return []
    return [_convert_history_point(point) for point in history]


def _convert_history_point(point: dict[str, float]) -> dict[str, float]:
    return {name: int(value) if name == "epoch" else float(value) for name, value in point.items()}
