"""Scorers hold the true power, states or classes of a test set, and score a model's predictions against them."""

import abc
import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict

import numpy as np
import pyarrow as pa

from nilmbench.core.timestamps import SECOND
from nilmbench.data.labelling import StateLabels
from nilmbench.evaluation.metrics import (
    MAX_ON_FRACTION,
    METRICS,
    MIN_ON_ROWS,
    POWER_METRICS,
    ErrorSums,
    Metric,
    compute_class_confusion,
    compute_class_scores,
    compute_nan_mean,
    compute_on_f1,
    compute_state_scores,
    smooth_states,
)
from nilmbench.evaluation.uncertainty import (
    Estimate,
    assign_blocks,
    compute_bootstrap_sums,
    compute_linearised_bootstrap,
    compute_wilson_interval,
)

PredictionsByPart = Mapping[str, Any]  # an array or StateLabels for each test part, by the part's name
ResultColumns = dict[str, Any]  # values by column of a results table
PredictionColumns = dict[str, np.ndarray | pa.Array]
BOOTSTRAPPED_POWER_METRICS = ("mae", "skill", "f1")  # those for which tables give confidence intervals
STANDBY_FRACTION = 0.25  # of the rows
STANDBY_TOLERANCE = 0.15  # relative to the standby power
MAX_STANDBY_WATTS = 60.0
STANDBY_MARGIN_WATTS = 10.0


@dataclasses.dataclass(frozen=True)
class UserMetric:
    """A metric from a study's `metrics`."""

    metric: Metric
    function: Callable[[np.ndarray, np.ndarray], np.ndarray | float]  # (y_true, y_pred) to a scalar or per-row values
    code: str  # the hash of the function's source


@dataclasses.dataclass(frozen=True)
class EvaluationCase:
    """Identifies what a result was measured on. The field names are columns of results.parquet."""

    task: str
    protocol: str
    dataset: str
    house: int
    period: float  # seconds
    test_set: str  # a hash of the test data: results with the same hash are comparable
    file: str  # the name of its predictions file


@dataclasses.dataclass(frozen=True)
class Score:
    """The scores of one model on one evaluation case."""

    values: ResultColumns
    bootstrap_samples: dict[str, np.ndarray]  # by metric name, each of shape (samples,)
    details: list[ResultColumns] = dataclasses.field(default_factory=list)  # per-appliance rows
    user_scores: dict[str, float] = dataclasses.field(default_factory=dict)  # by name of a `UserMetric`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scorer[Prediction](abc.ABC):
    """The ground truth of one evaluation case.

    Attributes:
        metric: The name of the metric that ranks its results.
        parts: The names of the test parts whose predictions are concatenated, in order.
        extra_columns: Columns that are added to each of its results.
    """

    metric: ClassVar[str]
    case: EvaluationCase
    parts: tuple[str, ...]
    extra_columns: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @abc.abstractmethod
    def join_predictions(self, predictions: PredictionsByPart) -> Prediction:
        """Concatenate a model's predictions for `parts`."""

    @abc.abstractmethod
    def build_prediction_columns(self, predictions_by_model: Mapping[str, Prediction]) -> PredictionColumns:
        """Return the columns of the predictions file, from each model's result of `join_predictions`."""

    @abc.abstractmethod
    def _compute_builtin_scores(self, prediction: Prediction) -> Score: ...

    @abc.abstractmethod
    def _get_metric_inputs(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """Return `y_true` and `y_pred` as a user's metric receives them."""

    def compute_validation_score(self, predictions: PredictionsByPart) -> float:
        """Return the objective of hyperparameter selection. Higher is better."""
        # Unlike `score`, this computes no interval, so a worker does not import SciPy.
        value = self._compute_builtin_scores(self.join_predictions(predictions)).values[self.metric]
        return -value if METRICS[self.metric].lower_is_better else value

    def score(self, predictions: PredictionsByPart, user_metrics: Sequence[UserMetric] = ()) -> Score:
        """Return the built-in and user's scores, with the 95% interval of `metric` in `low` and `high`.

        An exception in a user's metric is not raised: its message becomes the value `error`.
        """
        prediction = self.join_predictions(predictions)
        builtin_score = self._compute_builtin_scores(prediction)
        values = dict(builtin_score.values)
        bootstrap_samples = dict(builtin_score.bootstrap_samples)
        if "low" not in values:
            estimate = Estimate.from_bootstrap([values[self.metric]], [bootstrap_samples[self.metric]])
            values["low"], values["high"] = estimate.compute_interval(METRICS[self.metric].bounds)
        user_scores = {}
        for user_metric in user_metrics:
            name = user_metric.metric.name
            try:
                samples = _evaluate_user_metric(user_metric, *self._get_metric_inputs(prediction))
            except Exception as error:  # the user's code may raise anything
                values["error"] = f"The metric {name} failed: {type(error).__name__}: {error}"
            else:
                user_scores[name] = float(samples[0])
                bootstrap_samples[name] = samples[1:]
        return Score(values, bootstrap_samples, builtin_score.details, user_scores)


def _evaluate_user_metric(user_metric: UserMetric, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    def compute_mean(row_mask: np.ndarray) -> float:
        return float(np.mean(user_metric.function(y_true[row_mask], y_pred[row_mask])))

    return compute_linearised_bootstrap(assign_blocks(len(y_true)), compute_mean)


def _to_timestamp_array(nanoseconds: np.ndarray) -> pa.Array:
    return pa.array(nanoseconds, pa.timestamp("ns", "UTC"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PowerScorer(Scorer[np.ndarray]):
    """Scores the power of one appliance in one house. Rows without a submeter reading are predicted but not scored.

    Attributes:
        column_index: The appliance's column in predictions of shape (rows, appliances).
        read: Returns the times and true watts, each of shape (rows,). They are not retained: a suite has many scorers.
        runs: `bridge` and `drop` of `smooth_states`, in nanoseconds. None disables smoothing.
    """

    metric = "mae"
    appliance: str
    column_index: int
    on_watts: float
    read: Callable[[], tuple[np.ndarray, np.ndarray]]
    runs: tuple[int, int] | None = None

    def join_predictions(self, predictions: PredictionsByPart) -> np.ndarray:
        chunks = [predictions[part][:, self.column_index] for part in self.parts]
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def build_prediction_columns(self, predictions_by_model: Mapping[str, np.ndarray]) -> PredictionColumns:
        times, true_watts = self.read()
        columns = {"time": _to_timestamp_array(times)}
        for name, watts in {"truth": true_watts, **predictions_by_model}.items():
            columns[f"{name}: {self.appliance}"] = watts
        return columns

    def _get_metric_inputs(self, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, true_watts = self.read()
        is_scored = ~np.isnan(true_watts)
        return true_watts[is_scored].astype(float), prediction[is_scored].astype(float)

    def _compute_builtin_scores(self, prediction: np.ndarray) -> Score:
        sums = ErrorSums.from_predictions(*self._get_metric_inputs(prediction), self.on_watts, self._smooth_states)
        samples = {
            name: metric.compute_from_sums(sums) for name, metric in POWER_METRICS.items() if metric.compute_from_sums
        }
        values = {name: float(metric_samples[0]) for name, metric_samples in samples.items()}
        return Score(values, {name: samples[name][1:] for name in BOOTSTRAPPED_POWER_METRICS})

    def _smooth_states(self, is_on: np.ndarray) -> np.ndarray:
        if not self.runs:
            return is_on
        times, true_watts = self.read()
        return smooth_states(is_on, times[~np.isnan(true_watts)], round(self.case.period * SECOND), *self.runs)


def raise_above_standby(watts: np.ndarray, on_watts: float) -> float:
    """Return the threshold in watts: `on_watts`, or a higher one if the appliance's standby power would reach it.

    `watts` are the true readings, of shape (rows,), with NaN for missing ones. Standby is their lower quartile, if
    that is a low level at which the appliance stays for at least a quarter of the rows.
    """
    readings = watts[~np.isnan(watts)]
    if not len(readings):
        return on_watts
    standby_watts = float(np.quantile(readings, STANDBY_FRACTION, method="lower"))
    tolerance_watts = STANDBY_TOLERANCE * standby_watts
    if not on_watts - tolerance_watts <= standby_watts <= MAX_STANDBY_WATTS:
        return on_watts
    if np.mean(np.abs(readings - standby_watts) <= tolerance_watts) < STANDBY_FRACTION:
        return on_watts
    return float(round(standby_watts + STANDBY_MARGIN_WATTS))


class RowCounts(TypedDict):
    """The result columns that depend only on the ground truth."""

    rows: int
    on_rows: int
    remark: str | None  # why some metrics are undefined


def count_scored_rows(watts: np.ndarray, on_watts: float) -> RowCounts:
    """Count the scored rows and the on-rows of true `watts`, of shape (rows,), with NaN for missing readings."""
    row_count = int(np.isfinite(watts).sum())
    on_count = int((watts >= on_watts).sum())
    remark = None
    if not np.nansum(np.abs(watts)):
        remark = "It used nothing in the test rows (0 W throughout), so only the errors in watts are defined."
    elif not on_count:
        remark = f"It peaks at {np.nanmax(watts):,.0f} W, below on_watts={on_watts:g}, so F1 is undefined."
    elif on_count == row_count:
        remark = f"It is always on at on_watts={on_watts:g}, so MCC is undefined."
    return RowCounts(rows=row_count, on_rows=on_count, remark=remark)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateScorer(Scorer[StateLabels]):
    """Scores whether each appliance is on in a row, or was used in a window.

    Attributes:
        counted: A mask of the appliances in `appliance_f1`. It is independent of the model and of the OPM threshold.
    """

    metric = "appliance_f1"
    appliances: Sequence[str]
    times: np.ndarray
    labels: StateLabels
    counted: np.ndarray

    def join_predictions(self, predictions: PredictionsByPart) -> StateLabels:
        chunks = []
        for part in self.parts:
            chunk = predictions[part]
            chunks.append(chunk if isinstance(chunk, StateLabels) else StateLabels.from_states(chunk > 0.5))
        return chunks[0] if len(chunks) == 1 else StateLabels.concatenate(chunks)

    def build_prediction_columns(self, predictions_by_model: Mapping[str, StateLabels]) -> PredictionColumns:
        columns = {"time": _to_timestamp_array(self.times)}
        for name, labels in {"truth": self.labels, **predictions_by_model}.items():
            is_on = labels.states[labels.classes]
            for index, appliance in enumerate(self.appliances):
                columns[f"{name}: {appliance}"] = is_on[:, index]
        return columns

    def _get_metric_inputs(self, prediction: StateLabels) -> tuple[np.ndarray, np.ndarray]:
        return self.labels.states[self.labels.classes], prediction.states[prediction.classes]

    def _compute_builtin_scores(self, prediction: StateLabels) -> Score:
        (y_true, y_pred), states = _align_classes([self.labels, prediction])
        confusion_counts = compute_class_confusion(y_true, y_pred, states)
        appliance_scores = compute_state_scores(confusion_counts[0])
        f1_samples = compute_nan_mean(compute_on_f1(confusion_counts)[:, self.counted])
        is_never_on = self.counted & (appliance_scores["on_share"] == 0)
        remark = None
        if is_never_on.any():
            f1_samples = f1_samples * np.nan  # a mean over the other appliances would be biased towards the threshold
            names = ", ".join(itertools.compress(self.appliances, is_never_on))
            remark = f"The threshold removes every test row with {names} on, so appliance F1 is undefined."
        elif not self.counted.any():
            remark = f"No appliance is on in {MIN_ON_ROWS} training and test rows, so appliance F1 is undefined."
        values: ResultColumns = {
            **self._compute_overall_scores(y_true, y_pred, appliance_scores),
            "appliance_f1": float(f1_samples[0]),
            "remark": remark,
        }
        details = []
        for index, appliance in enumerate(self.appliances):
            scores = {name: float(column[index]) for name, column in appliance_scores.items()}
            details.append({"appliance": appliance, "counted": float(self.counted[index]), **scores})
        return Score(values, {"appliance_f1": f1_samples[1:]}, details)

    def _compute_overall_scores(
        self, y_true: np.ndarray, y_pred: np.ndarray, appliance_scores: dict[str, np.ndarray]
    ) -> dict[str, float]:
        return {"accuracy": float(appliance_scores["accuracy"].mean())}

    def compute_validation_score(self, predictions: PredictionsByPart) -> float:
        """Return appliance F1 or, where that is undefined, macro F1 or accuracy."""
        values = self._compute_builtin_scores(self.join_predictions(predictions)).values
        if np.isnan(values[self.metric]):
            return values["macro_f1" if "macro_f1" in values else "accuracy"]
        return values[self.metric]


def mask_scored_appliances(train_on_counts: np.ndarray, test_on_counts: np.ndarray, test_row_count: int) -> np.ndarray:
    """Return a mask of the appliances in `appliance_f1`, from their on-row counts, each of shape (appliances,)."""
    is_frequent = (train_on_counts >= MIN_ON_ROWS) & (test_on_counts >= MIN_ON_ROWS)
    return is_frequent & (test_on_counts < MAX_ON_FRACTION * test_row_count)


def _align_classes(label_sets: Sequence[StateLabels]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each label set's class indices under one shared numbering, and the states of the shared classes."""
    merged = StateLabels.from_states(np.concatenate([labels.states for labels in label_sets]))
    class_maps = np.split(merged.classes, np.cumsum([len(labels.states) for labels in label_sets[:-1]]))
    classes = [class_map[labels.classes] for class_map, labels in zip(class_maps, label_sets, strict=True)]
    return classes, merged.states


@dataclasses.dataclass(frozen=True, kw_only=True)
class CombinationScorer(StateScorer):
    """Also scores the states as classes, where a class is a set of appliances that are on together."""

    def _compute_overall_scores(
        self, y_true: np.ndarray, y_pred: np.ndarray, appliance_scores: dict[str, np.ndarray]
    ) -> dict[str, float]:
        return compute_class_scores(y_true, y_pred)

    def build_prediction_columns(self, predictions_by_model: Mapping[str, StateLabels]) -> PredictionColumns:
        """Return one column for each model, whose values name the appliances that are on."""
        class_arrays, states = _align_classes([self.labels, *predictions_by_model.values()])
        class_names = pa.array(
            [" + ".join(itertools.compress(self.appliances, is_on)) or "(none)" for is_on in states.tolist()]
        )
        columns = {"time": _to_timestamp_array(self.times)}
        for name, classes in zip(["truth", *predictions_by_model], class_arrays, strict=True):
            columns[name] = pa.DictionaryArray.from_arrays(classes.astype(np.int32), class_names)
        return columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassScorer(Scorer[np.ndarray]):
    """Scores the appliance class of each image. Predictions are probabilities of shape (images, appliances)."""

    metric = "accuracy"
    appliances: Sequence[str]
    classes: np.ndarray

    def join_predictions(self, predictions: PredictionsByPart) -> np.ndarray:
        return np.concatenate([predictions[part] for part in self.parts]).argmax(axis=1)

    def build_prediction_columns(self, predictions_by_model: Mapping[str, np.ndarray]) -> PredictionColumns:
        class_arrays = {"truth": self.classes, **predictions_by_model}
        return {name: np.take(self.appliances, classes) for name, classes in class_arrays.items()}

    def _get_metric_inputs(self, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.classes, prediction

    def mask_correct(self, predictions: PredictionsByPart) -> np.ndarray:
        """Return a mask of the correctly classified images."""
        return self.join_predictions(predictions) == self.classes

    def compute_loss(self, predictions: PredictionsByPart) -> float:
        """Return the mean cross-entropy."""
        probabilities = np.concatenate([predictions[part] for part in self.parts])
        return float(-np.log(probabilities[np.arange(len(probabilities)), self.classes].clip(1e-7)).mean())

    def _compute_builtin_scores(self, prediction: np.ndarray) -> Score:
        is_correct = prediction == self.classes
        image_count = len(is_correct)
        low, high = compute_wilson_interval(int(is_correct.sum()), image_count)
        # Images are not a time series, so each is its own block.
        samples = compute_bootstrap_sums(np.arange(image_count), is_correct)[1:] / image_count
        pair_counts = collections.Counter(zip(self.classes, prediction, strict=True))
        confusion = [
            {"appliance": self.appliances[true_class], "predicted": self.appliances[predicted_class], "images": count}
            for (true_class, predicted_class), count in pair_counts.items()
        ]
        return Score({"accuracy": float(is_correct.mean()), "low": low, "high": high}, {"accuracy": samples}, confusion)
