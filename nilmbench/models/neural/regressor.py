"""A neural regressor from mains windows to appliance power: sequence-to-point or sequence-to-sequence."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from nilmbench.models.inputs import MainsSeries
from nilmbench.models.neural.factory import NetworkFactory
from nilmbench.models.neural.trainer import (
    DEFAULT_LEARNING_RATE,
    BatchSchedule,
    ExampleSet,
    InputsAndTargets,
    ShardLoader,
    mask_validation_examples,
    predict_in_batches,
    train_network,
)
from nilmbench.models.spec import BuildContext
from nilmbench.models.training_config import ModelOptions
from nilmbench.models.training_set import LazyTrainingSet
from nilmbench.models.windowing import WindowIndexer, find_metered_rows, get_receptive_field

MINUTE = 60 * 10**9
TIME_FEATURE_COUNT = 8


@dataclasses.dataclass(frozen=True)
class Standardizer:
    """The mean and standard deviation of each column, in watts."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def from_moments(cls, shard_moments: Iterable[np.ndarray]) -> Standardizer:
        """Pool the results of `compute_moments` on each shard."""
        counts, means, deviations = np.moveaxis(np.array(list(shard_moments)), -1, 0)
        weights = counts / np.maximum(counts.sum(axis=0), 1)
        mean = (weights * means).sum(axis=0)
        deviation = np.sqrt((weights * (deviations**2 + (means - mean) ** 2)).sum(axis=0))
        return cls(mean.astype(np.float32), deviation.astype(np.float32) + 1e-6)

    @staticmethod
    def compute_moments(values: np.ndarray) -> np.ndarray:
        """Return the count, mean and standard deviation of each column, ignoring NaN, with shape (columns, 3)."""
        moments = []
        for column in values.T:
            readings = column[~np.isnan(column)]
            moments.append((len(readings), readings.mean(dtype=float), readings.std()) if len(readings) else (0, 0, 0))
        return np.array(moments)

    def apply(self, watts: np.ndarray | float) -> np.ndarray:
        """Return the float32 z-scores of `watts`."""
        return ((watts - self.mean) / self.deviation).astype(np.float32, copy=False)

    def restore_scale(self, z_scores: np.ndarray) -> np.ndarray:
        """Convert z-scores to watts."""
        return z_scores * self.deviation + self.mean


@dataclasses.dataclass(frozen=True)
class OutputLayout:
    """The meaning of the axes of a network's output for one window."""

    gives: str  # "point" or "window"
    shape: tuple[int, ...]
    appliances_first: bool = False

    @classmethod
    def from_shape(
        cls, shape: tuple[int, ...], window_rows: int, appliance_count: int, gives: str | None
    ) -> OutputLayout:
        """Infer the layout from an output shape. Raise ValueError if none matches it and the declared `gives`."""
        point_shapes: list[tuple[int, ...]] = [(appliance_count,), (1, appliance_count)]
        window_shapes: list[tuple[int, ...]] = [(window_rows, appliance_count), (appliance_count, window_rows)]
        if appliance_count == 1:
            point_shapes.append(())
            window_shapes.append((window_rows,))
        if shape in point_shapes and gives != "window":
            return cls("point", shape)
        if shape in window_shapes and gives != "point":
            return cls("window", shape, appliances_first=appliance_count != 1 and shape != window_shapes[0])
        expected = {"point": f"{point_shapes[0]} for its centre", "window": f"{window_shapes[0]} for all its rows"}
        raise ValueError(
            f"The network returns the shape {shape} for a window of {window_rows} rows and {appliance_count} "
            f"appliances. It must give {expected[gives] if gives else ', or '.join(expected.values())}."
        )

    def to_network(self, targets: np.ndarray) -> np.ndarray:
        """Reshape (windows, appliances) or (windows, window_rows, appliances) to the network's layout."""
        if self.appliances_first:
            targets = targets.swapaxes(1, 2)
        return targets.reshape(len(targets), *self.shape)

    def from_network(self, outputs: np.ndarray, appliance_count: int) -> np.ndarray:
        """Invert `to_network`."""
        if self.gives == "point":
            return outputs.reshape(len(outputs), appliance_count)
        if self.appliances_first:
            return outputs.swapaxes(1, 2)
        return outputs.reshape(len(outputs), -1, appliance_count)


class _ShardStats(NamedTuple):
    mains_moments: np.ndarray
    target_moments: np.ndarray
    metered_count: int  # rows with at least one target

    @classmethod
    def from_shard(cls, shard: MainsSeries) -> _ShardStats:
        return cls(
            Standardizer.compute_moments(shard.mains[:, :1]),
            Standardizer.compute_moments(shard.targets),
            len(find_metered_rows(shard)),
        )


class WindowNetwork:
    """A model that trains a network on standardised mains windows and targets.

    The network's input has the shape (window_rows,). With `clock`, each row also has cyclic time features, and the
    shape is (window_rows, 9).
    """

    def __init__(
        self,
        factory: NetworkFactory,
        options: ModelOptions,
        context: BuildContext,
        gives: str | None = None,
        clock: bool = False,
    ) -> None:
        self._fit_arguments = factory, options, context.seed, gives
        self.window_rows = options.get_window_rows(context.period)
        self.has_time_features = clock
        factory.import_frameworks()

    @property
    def reach(self) -> int:
        return get_receptive_field(self.window_rows, self.layout_.gives)

    def fit(self, train: MainsSeries | LazyTrainingSet, validation: MainsSeries | LazyTrainingSet | None) -> Self:
        factory, options, seed, gives = vars(self).pop("_fit_arguments")  # removed, so that they are not saved
        training_set = LazyTrainingSet.from_series(train)
        stats = [_ShardStats.from_shard(training_set.load_shard(index, 0)) for index in range(training_set.shard_count)]
        self.mains_scaler_ = Standardizer.from_moments(shard.mains_moments for shard in stats)
        self.target_scaler_ = Standardizer.from_moments(shard.target_moments for shard in stats)

        appliance_count = len(train.appliances)
        input_shape = (self.window_rows, 1 + TIME_FEATURE_COUNT) if self.has_time_features else (self.window_rows,)
        self.network_ = factory.build(
            seed, input_shape=input_shape, outputs=appliance_count, watts_scale=self.target_scaler_, recipe=options
        )
        output_shape = self.network_.get_output_shape(input_shape)
        self.layout_ = OutputLayout.from_shape(output_shape, self.window_rows, appliance_count, gives)

        metered_counts = [shard.metered_count for shard in stats]
        shard_loaders, validation_set, train_count = self._split_examples(training_set, metered_counts, validation)
        target_rows = self.window_rows if self.layout_.gives == "window" else 1
        self.network_.configure_training(options.loss, options.learning_rate or DEFAULT_LEARNING_RATE)
        schedule = BatchSchedule.from_config(options, train_count, len(validation_set), target_rows)
        self.history_ = train_network(self.network_, shard_loaders, validation_set, schedule, options, seed)
        self.batch_size_ = schedule.batch_size
        return self

    def _split_examples(
        self, train: LazyTrainingSet, metered_counts: Sequence[int], validation: MainsSeries | LazyTrainingSet | None
    ) -> tuple[list[ShardLoader], ExampleSet, int]:
        """Return a loader for each shard that has targets, the validation set, and the number of training examples.

        If `validation` has no targets, the validation set is held out from the first shard.
        """
        first_index, *other_indices = np.flatnonzero(metered_counts).tolist() or [0]
        train_count = sum(metered_counts)
        validation_set = None
        if validation is not None:
            validation_set = self._load_examples(LazyTrainingSet.from_series(validation), 0)
        if validation_set is not None and len(validation_set):
            first_shard = self._load_examples(train, first_index)
        else:
            series = train.load_shard(first_index, self.window_rows)
            metered_rows = find_metered_rows(series)
            is_validation = np.zeros(len(series), bool)
            is_validation[metered_rows] = mask_validation_examples(len(metered_rows))
            first_shard = self._select_examples(series, ~is_validation)
            validation_set = self._select_examples(series, is_validation)
            train_count -= len(validation_set)
        other_loaders = [functools.partial(self._load_examples, train, index) for index in other_indices]
        return [lambda: first_shard, *other_loaders], validation_set, train_count

    def _load_examples(self, training_set: LazyTrainingSet, shard_index: int) -> ExampleSet:
        series = training_set.load_shard(shard_index, self.window_rows)
        return self._select_examples(series, np.ones(len(series), bool))

    def _select_examples(self, series: MainsSeries, is_selected: np.ndarray) -> ExampleSet:
        metered_rows = find_metered_rows(series)
        gather_examples = functools.partial(self._gather_examples, WindowIndexer(series, self.window_rows), is_selected)
        return ExampleSet(metered_rows[is_selected[metered_rows]], gather_examples)

    def _gather_examples(
        self, indexer: WindowIndexer, is_selected: np.ndarray, centres: np.ndarray
    ) -> InputsAndTargets:
        """Targets outside `is_selected` are NaN, so that none leaks between training and validation windows."""
        indices, is_in_section = indexer.get_indices(centres)
        if self.layout_.gives == "point":
            watts = indexer.series.targets[centres]
        else:
            has_target = is_in_section & is_selected[indices]
            watts = np.where(has_target[..., None], indexer.series.targets[indices], np.nan)
        return self._gather_inputs(indexer, indices), self.layout_.to_network(self.target_scaler_.apply(watts))

    def _gather_inputs(self, indexer: WindowIndexer, indices: np.ndarray) -> np.ndarray:
        mains = self.mains_scaler_.apply(indexer.get_mains(indices))
        if not self.has_time_features:
            return mains
        return np.concatenate([mains[..., None], _compute_time_features(indexer.series.times[indices])], -1)

    def predict(self, series: MainsSeries) -> np.ndarray:
        indexer = WindowIndexer(series, self.window_rows)
        appliance_count = len(series.appliances)

        def predict_windows(indices: np.ndarray) -> np.ndarray:
            outputs = predict_in_batches(self.network_, self._gather_inputs(indexer, indices), self.batch_size_)
            return self.target_scaler_.restore_scale(self.layout_.from_network(outputs, appliance_count))

        if self.layout_.gives == "point":
            return indexer.predict_points(predict_windows)
        return indexer.predict_blended(predict_windows, appliance_count)


def _compute_time_features(times: np.ndarray) -> np.ndarray:
    """Return the sine and cosine of the minute, hour, weekday and month in UTC, along a new last axis."""
    minutes = times // MINUTE
    months = times.astype("datetime64[ns]").astype("datetime64[M]").astype(np.int64)
    phases = [minutes % 60 / 60, minutes // 60 % 24 / 24, minutes // 1440 % 7 / 7, months % 12 / 12]
    angles = (2 * np.pi * np.stack(phases, -1)).astype(np.float32)
    return np.concatenate([np.sin(angles), np.cos(angles)], -1)
