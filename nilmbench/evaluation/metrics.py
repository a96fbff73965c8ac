"""The implementation of every metric. See docs/metrics.md. A score that is undefined for the ground truth is NaN."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import numpy as np

from nilmbench.evaluation.uncertainty import Bounds, assign_blocks, compute_bootstrap_sums

MIN_ON_ROWS = 30  # an appliance with fewer on-rows is excluded from means over appliances
MAX_ON_FRACTION = 0.99
UNIT_INTERVAL: Bounds = (0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class Metric:
    """The definition of a metric."""

    name: str  # its column in the results
    label: str
    unit: str = ""
    lower_is_better: bool | None = False  # None: a user's metric without `better`
    bounds: Bounds = (0.0, math.inf)
    compute_from_sums: Callable[[ErrorSums], np.ndarray] | None = None  # set for the metrics of predicted power

    @property
    def title(self) -> str:
        """The column header in tables."""
        return f"{self.label} ({self.unit})" if self.unit else self.label


def _divide_or_default(numerator: np.ndarray, denominator: np.ndarray, default: float = 0.0) -> np.ndarray:
    quotient = np.full(np.broadcast(numerator, denominator).shape, default)
    return np.divide(numerator, denominator, out=quotient, where=np.asarray(denominator) != 0)


def compute_nan_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the mean along `axis`, ignoring NaN. Unlike `np.nanmean`, it does not warn if all values are NaN."""
    return _divide_or_default(np.nansum(values, axis), np.isfinite(values).sum(axis), np.nan)


def compute_class_scores(y_true: np.ndarray, y_pred: np.ndarray) -> dict[str, float]:
    """Return accuracy, and macro and weighted precision, recall and F1, of class indices of shape (rows,).

    As in scikit-learn, the averages are over the classes that occur in either array.
    """
    class_count = max(int(y_true.max()), int(y_pred.max())) + 1
    correct_counts = np.bincount(y_true[y_true == y_pred], minlength=class_count)
    true_counts = np.bincount(y_true, minlength=class_count)
    predicted_counts = np.bincount(y_pred, minlength=class_count)
    class_scores = {
        "precision": _divide_or_default(correct_counts, predicted_counts),
        "recall": _divide_or_default(correct_counts, true_counts),
        "f1": _divide_or_default(2 * correct_counts, true_counts + predicted_counts),
    }
    is_present = true_counts + predicted_counts > 0
    return {
        **{f"macro_{name}": float(scores[is_present].mean()) for name, scores in class_scores.items()},
        **{f"weighted_{name}": float(scores @ true_counts / len(y_true)) for name, scores in class_scores.items()},
        "accuracy": float(correct_counts.sum() / len(y_true)),
    }


def _build_confusion_masks(y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Return masks of TP, FP, FN and TN on a new last axis, for boolean states of any shape."""
    return np.stack([y_true & y_pred, ~y_true & y_pred, y_true & ~y_pred, ~y_true & ~y_pred], axis=-1)


def smooth_states(is_on: np.ndarray, times: np.ndarray, period: int, bridge: int, drop: int) -> np.ndarray:
    """Fill short pauses, then remove short activations. A gap in the data counts as a pause.

    Args:
        is_on: Boolean states, of shape (rows,).
        times: Sorted nanoseconds, of shape (rows,).
        period: Nanoseconds per row.
        bridge: The longest pause that is set to on, in nanoseconds.
        drop: The longest activation that is set to off, in nanoseconds.
    """
    on_times = times[is_on]
    if not len(on_times):
        return is_on
    is_long_pause = np.diff(on_times) - period > bridge
    starts = on_times[np.r_[True, is_long_pause]]
    ends = on_times[np.r_[is_long_pause, True]] + period
    edges = np.column_stack([starts, ends])[ends - starts > drop].ravel()
    return np.searchsorted(edges, times, side="right") % 2 == 1


def compute_class_confusion(y_true: np.ndarray, y_pred: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return each appliance's bootstrapped TP, FP, FN and TN counts, of shape (1 + samples, appliances, 4).

    Args:
        y_true: Class indices, of shape (rows,).
        y_pred: Class indices, of shape (rows,).
        states: The appliances that are on in each class, of shape (classes, appliances).
    """
    class_count = len(states)
    # Identical rows within a block are decoded once.
    row_codes = (assign_blocks(len(y_true)) * class_count + y_true) * class_count + y_pred
    codes, row_counts = np.unique(row_codes, return_counts=True)
    masks = _build_confusion_masks(states[codes // class_count % class_count], states[codes % class_count])
    return compute_bootstrap_sums(codes // class_count**2, masks * row_counts[:, None, None].astype(np.int32))


def compute_on_f1(confusion_counts: np.ndarray) -> np.ndarray:
    """Return the F1 of the on state, from TP, FP, FN and TN counts of shape (..., 4)."""
    tp, fp, fn, _ = np.moveaxis(confusion_counts, -1, 0)
    return np.where(tp + fn > 0, _divide_or_default(2 * tp, 2 * tp + fp + fn), np.nan)


def compute_state_scores(confusion_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return classification scores by name, from TP, FP, FN and TN counts of shape (..., 4).

    `precision`, `recall` and `f1` are those of the on state.
    """
    tp, fp, fn, tn = np.moveaxis(confusion_counts.astype(float), -1, 0)
    on_count = tp + fn
    off_count = tn + fp
    row_count = on_count + off_count
    on_precision = _divide_or_default(tp, tp + fp)
    off_precision = _divide_or_default(tn, tn + fn)
    on_f1 = compute_on_f1(confusion_counts)
    off_f1 = _divide_or_default(2 * tn, 2 * tn + fp + fn)
    correlation = _divide_or_default(tp * tn - fp * fn, np.sqrt((tp + fp) * on_count * off_count * (tn + fn)))
    present_state_count = (tn < row_count).astype(int) + (tp < row_count)
    return {
        "accuracy": _divide_or_default(tp + tn, row_count),
        "precision": np.where(on_count > 0, on_precision, np.nan),
        "recall": _divide_or_default(tp, on_count, np.nan),
        "f1": on_f1,
        "mcc": np.where((on_count > 0) & (off_count > 0), correlation, np.nan),
        "macro_precision": _divide_or_default(on_precision + off_precision, present_state_count),
        "weighted_f1": _divide_or_default(np.nan_to_num(on_f1) * on_count + off_f1 * off_count, row_count),
        "on_share": _divide_or_default(on_count, row_count),
    }


@dataclasses.dataclass(frozen=True)
class ErrorSums:
    """Sufficient statistics of one appliance's predicted power.

    Each array has shape (1 + samples,): the value for the original rows, then one for each bootstrap sample.
    """

    rows: np.ndarray
    error: np.ndarray
    absolute_error: np.ndarray
    squared_error: np.ndarray
    truth: np.ndarray
    absolute_truth: np.ndarray
    squared_truth: np.ndarray
    states: dict[str, np.ndarray]  # from `compute_state_scores`

    @classmethod
    def from_predictions(
        cls,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        on_watts: float,
        postprocess_states: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> ErrorSums:
        """Compute the sums from watts of shape (rows,). `postprocess_states` applies to true and predicted states."""
        blocks = assign_blocks(len(y_true))
        y_true = y_true.astype(float)
        error = y_pred - y_true
        masks = _build_confusion_masks(postprocess_states(y_true >= on_watts), postprocess_states(y_pred >= on_watts))
        return cls(
            rows=compute_bootstrap_sums(blocks, np.ones_like(y_true)),
            error=compute_bootstrap_sums(blocks, error),
            absolute_error=compute_bootstrap_sums(blocks, np.abs(error)),
            squared_error=compute_bootstrap_sums(blocks, error**2),
            truth=compute_bootstrap_sums(blocks, y_true),
            absolute_truth=compute_bootstrap_sums(blocks, np.abs(y_true)),
            squared_truth=compute_bootstrap_sums(blocks, y_true**2),
            states=compute_state_scores(compute_bootstrap_sums(blocks, masks)),
        )


def compute_skill(error: np.ndarray, baseline_error: np.ndarray) -> np.ndarray:
    """Return 1 - `error` / `baseline_error`, for the original rows (index 0) and each bootstrap sample.

    The ratio is linearised, because a sample that omits an appliance's few activations has a denominator near 0.

    Args:
        error: The model's absolute error, of shape (1 + samples,).
        baseline_error: The absolute error of predicting 0 W, of the same shape.
    """
    error_ratio = _divide_or_default(error[0], baseline_error[0], np.nan)
    residuals = error - error[0] - error_ratio * (baseline_error - baseline_error[0])
    return 1 - error_ratio - _divide_or_default(residuals, baseline_error[0], np.nan)


def _compute_sae(sums: ErrorSums) -> np.ndarray:
    return _divide_or_default(abs(sums.error), abs(sums.truth), np.nan)


def _compute_nde(sums: ErrorSums) -> np.ndarray:
    return np.sqrt(_divide_or_default(sums.squared_error, sums.squared_truth, np.nan))


def _make_error_metric(name: str, label: str, compute: Callable[[ErrorSums], np.ndarray], unit: str = "") -> Metric:
    return Metric(name, label, unit, lower_is_better=True, compute_from_sums=compute)


def _make_state_metric(name: str, label: str, bounds: Bounds = UNIT_INTERVAL) -> Metric:
    return Metric(name, label, bounds=bounds, compute_from_sums=lambda sums: sums.states[name])


def _map_by_name(metrics: Iterable[Metric]) -> dict[str, Metric]:
    return {metric.name: metric for metric in metrics}


POWER_METRICS = _map_by_name(
    [
        _make_error_metric("mae", "MAE", lambda sums: sums.absolute_error / sums.rows, "W"),
        Metric(
            "skill",
            "Skill",
            bounds=(-math.inf, 1.0),
            compute_from_sums=lambda sums: compute_skill(sums.absolute_error, sums.absolute_truth),
        ),
        _make_error_metric("rmse", "RMSE", lambda sums: np.sqrt(sums.squared_error / sums.rows), "W"),
        _make_error_metric("sae", "SAE", _compute_sae),
        _make_error_metric("nde", "NDE", _compute_nde),
        _make_state_metric("precision", "Precision"),
        _make_state_metric("recall", "Recall"),
        _make_state_metric("f1", "F1"),
        _make_state_metric("mcc", "MCC", (-1.0, 1.0)),
    ]
)
METRICS = POWER_METRICS | _map_by_name(
    [Metric("appliance_f1", "Appliance F1", bounds=UNIT_INTERVAL), Metric("accuracy", "Accuracy", bounds=UNIT_INTERVAL)]
)
