"""The mean scores, confidence intervals and tables that all studies derive from a sweep's results."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nilmbench.evaluation.metrics import METRICS, Metric, compute_nan_mean
from nilmbench.evaluation.uncertainty import UNBOUNDED, Bounds, Estimate
from nilmbench.reporting.elements import FAILED, Table
from nilmbench.results.sweep_directory import SweepDirectory

RANKING_NOTE = (
    "The 95% confidence intervals account for the seeds and for the test rows (block bootstrap). p is the p-value of a "
    "paired test against the first row of the same task, without correction for multiple comparisons."
)
CHOICES_NOTE = "Selected on validation rows, which are never test rows. Only the selected point of a grid is ranked."

TableRow = dict[str, object]  # cells by column header


def compute_mean_score(rows: pd.DataFrame, column: str) -> Any:
    """Return the mean of `column` as a float, FAILED if any row has an error, or NaN if no row has a value."""
    if pd.notna(rows["error"].to_numpy()).any():
        return FAILED
    return float(compute_nan_mean(rows[column].to_numpy(float))) if column in rows else np.nan


def filter_rows(rows: pd.DataFrame, **values: object) -> pd.DataFrame:
    """Return the rows in which each named column equals its value."""
    return rows[np.logical_and.reduce([rows[name].to_numpy() == value for name, value in values.items()])]


def list_user_metrics(sweep: SweepDirectory) -> list[Metric]:
    """Return the definitions of the user's metrics in a stored sweep."""
    return [
        Metric(name, name, unit, lower_is_better, UNBOUNDED)
        for name, unit, lower_is_better in sweep.study_metadata["metrics"]
    ]


def select_ranked_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return the results that may be ranked: of each grid, only the point with the best validation score.

    If the selected point differs between tasks, its `name` becomes the grid's name.
    """
    selected = results[results["chosen"]]
    varies_by_task = selected.groupby("grid")["model"].transform("nunique") > 1
    columns = selected["name"], selected["model"], selected["grid"], varies_by_task
    names = [
        name.replace(model, grid, 1) if varies else name for name, model, grid, varies in zip(*columns, strict=True)
    ]
    return selected.assign(name=names)


def _build_estimate(rows: pd.DataFrame, bootstrap_samples: pd.DataFrame, metric_name: str) -> Estimate:
    """Combine one model's results on one test set. `rows` has one row for each seed."""
    samples = [bootstrap_samples[result_id].to_numpy() for result_id in rows["id"]]
    return Estimate.from_bootstrap(rows[metric_name], samples)


def compute_interval(rows: pd.DataFrame, bootstrap_samples: pd.DataFrame) -> Bounds:
    """Return the 95% interval of the ranking metric, or NaNs if `rows` is empty or has an error.

    Args:
        rows: One model's results on one test set, with one row for each seed.
        bootstrap_samples: One column for each result id.
    """
    if rows.empty or rows["error"].notna().any():
        return np.nan, np.nan
    stored_low = float(rows["low"].mean())
    stored_high = float(rows["high"].mean())
    metric = METRICS[rows["metric"].iloc[0]]
    if len(rows) == 1:
        return stored_low, stored_high
    low, high = _build_estimate(rows, bootstrap_samples, metric.name).compute_interval(metric.bounds)
    if metric.name == "accuracy":
        # At 100% the bootstrap interval has no width, unlike the stored Wilson interval.
        return min(low, stored_low), max(high, stored_high)
    return low, high


def build_ranking_table(
    name: str,
    title: str,
    results: pd.DataFrame,
    bootstrap_samples: pd.DataFrame,
    terminal: bool = True,
    by: Sequence[str] = (),
) -> Table:
    """Rank the models within each test set, best first. Test sets are never ranked against each other.

    Args:
        name: The table's name.
        title: The table's title.
        results: Rows of results.parquet.
        bootstrap_samples: One column for each result id.
        terminal: Whether a sweep prints the table.
        by: Further columns of `results` whose values are ranked separately.
    """
    table_rows: list[TableRow] = []
    for _, test_set_results in select_ranked_results(results).groupby(["test_set", *by], sort=False):
        table_rows += _iter_ranking_rows(test_set_results, bootstrap_samples)
    frame = pd.DataFrame(table_rows)
    metric_titles = [metric.title for metric in METRICS.values()]
    columns = sorted(frame, key=lambda column: (column not in ("Task", "Model"), column not in metric_titles))
    return Table(name, title, frame[columns], RANKING_NOTE, terminal)


def _iter_ranking_rows(results: pd.DataFrame, bootstrap_samples: pd.DataFrame) -> Iterator[TableRow]:
    """Yield a row for each model on one test set. Models without a score come last."""
    metric = METRICS[results["metric"].iloc[0]]
    task_title = format_task_title(results.iloc[0])
    results_by_model = dict(iter(results.groupby("name", sort=False)))
    scores = {model: compute_mean_score(rows, metric.name) for model, rows in results_by_model.items()}
    ranked_models = [model for model, score in scores.items() if score != FAILED and not np.isnan(score)]
    ranked_models.sort(key=scores.__getitem__, reverse=not metric.lower_is_better)
    unranked_models = [model for model in scores if model not in ranked_models]
    estimates = {
        model: _build_estimate(results_by_model[model], bootstrap_samples, metric.name) for model in ranked_models
    }
    for model in [*ranked_models, *unranked_models]:
        row: TableRow = {"Task": task_title, "Model": model, metric.title: scores[model]}
        row[format_interval_title(metric)] = compute_interval(results_by_model[model], bootstrap_samples)
        if model in ranked_models[1:]:
            row["p"] = estimates[model].compute_p_value(estimates[ranked_models[0]])
        yield row


def format_interval_title(metric: Metric) -> str:
    """Return the header of the column with the confidence interval of `metric`."""
    return f"95% interval ({metric.unit})" if metric.unit else "95% interval"


def format_task_title(result: pd.Series) -> str:
    """Return the title of a result's evaluation case. A suite's task has many, so its name alone is ambiguous."""
    task = result["task"]
    if result.get("board") != task:
        return task
    return f"{task}: {result['appliance']}, {result['dataset']} house {result['house']}, {result['period']:g} s"


def build_choices_table(results: pd.DataFrame) -> Table:
    """Return the validation score of each grid point and search result, and whether it was selected."""
    validated_results = results[results["validation"].notna()]
    groups = validated_results.groupby(["trained", "model", "parameters", "chosen"], sort=False)
    table_rows = []
    for (task, model, parameters, is_selected), rows in groups:
        metric = METRICS[rows["metric"].iloc[0]]
        row = {"Task": task, "Model": model, "Parameters": parameters}
        if "appliance" in rows and rows["grid"].isna().all():  # a search covers one appliance, or all
            row["Appliances"] = ", ".join(rows["appliance"].unique())
        row[f"Validation {metric.title}"] = rows["validation"].mean()
        row["Chosen"] = bool(is_selected)
        table_rows.append(row)
    return Table("choices", "Selected hyperparameters", pd.DataFrame(table_rows), CHOICES_NOTE)


def build_user_metrics_table(sweep: SweepDirectory) -> Table:
    """Return each of the user's metrics, with its 95% interval, by evaluation case and model."""
    table_rows: dict[Hashable, TableRow] = {}
    for metric in list_user_metrics(sweep):
        bootstrap_samples = sweep.read_detail(f"draws-{metric.name}")
        for key, rows in sweep.results.groupby(["test_set", "task", "name"], sort=False):
            row = table_rows.setdefault(key, {"Task": format_task_title(rows.iloc[0]), "Model": rows["name"].iloc[0]})
            row[metric.title] = compute_mean_score(rows, metric.name)
            if row[metric.title] != FAILED:
                estimate = _build_estimate(rows, bootstrap_samples, metric.name)
                row[f"{metric.label}, {format_interval_title(metric)}"] = estimate.compute_interval()
    return Table("metrics", "Custom metrics", pd.DataFrame(list(table_rows.values())), show_in_terminal=False)
