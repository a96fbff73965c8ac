"""Loads the metrics that a study lists under `metrics`."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.evaluation.metrics import METRICS, Metric
from nilmbench.evaluation.scorers import UserMetric
from nilmbench.evaluation.uncertainty import UNBOUNDED
from nilmbench.plugins.loader import load_user_object
from nilmbench.plugins.source_importer import SourceBundle
from nilmbench.tasks.config import MetricEntry


def resolve_user_metrics(entries: Sequence[MetricEntry]) -> list[UserMetric]:
    """Import the function of each entry.

    Raises:
        NilmbenchError: If an entry cannot be loaded or is not callable, or if its name is invalid or already used.
    """
    user_metrics: dict[str, UserMetric] = {}
    for entry in entries:
        function, code = load_user_object(entry.use, "metric")
        name = entry.name or getattr(function, "__name__", "")
        if not callable(function):
            raise NilmbenchError(f"The metric '{name or entry.use}' must be a function of (y_true, y_pred).")
        if not re.fullmatch(r"\w{1,100}", name):
            raise NilmbenchError(f"Invalid metric name '{name}'. Set `name` to at most 100 letters, digits and '_'.")
        if name in METRICS or name in user_metrics:
            raise build_name_conflict_error(name)
        lower_is_better = entry.better == "lower" if entry.better else None
        metric = Metric(name, name, entry.unit, lower_is_better, UNBOUNDED)
        user_metrics[name] = UserMetric(metric, functools.partial(_call_with_sources, code.sources, function), code.key)
    return list(user_metrics.values())


def _call_with_sources(
    sources: SourceBundle, function: Callable[..., np.ndarray | float], y_true: np.ndarray, y_pred: np.ndarray
) -> np.ndarray | float:
    """Call `function` with its source files importable, for the imports in its body."""
    with sources.install_importer():
        return function(y_true, y_pred)


def build_name_conflict_error(name: str) -> NilmbenchError:
    """Return the error for a metric whose name is already a column of the results."""
    return NilmbenchError(f"The results have a column '{name}' already. Give your metric another `name`.")
