"""Ranks disaggregation models over evaluation cases.

A case, which reports call a cell, is one appliance in one test house, at one period, under one task.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from nilmbench.evaluation.metrics import METRICS, MIN_ON_ROWS, Metric, compute_nan_mean
from nilmbench.evaluation.uncertainty import BOOTSTRAP_SAMPLE_COUNT, Estimate
from nilmbench.reporting.elements import FAILED, MeanWithDeviation
from nilmbench.reporting.result_tables import format_interval_title, select_ranked_results

CASE_COLUMNS = ["board", "dataset", "house", "appliance", "period"]
# Given a metric's name, returns its bootstrap samples with a column for each result's id.
BootstrapReader = Callable[[str], pd.DataFrame]


@dataclasses.dataclass(frozen=True)
class Leaderboard:
    """Results that are ranked together.

    A model that lacks a score for any case or seed gets no mean, so that a failure cannot improve its rank.
    """

    title: str
    results: pd.DataFrame  # with the added columns `case_index` and `house_name`
    read_bootstrap_samples: BootstrapReader
    failed_in_uncounted: frozenset[str] = frozenset()  # models that failed in a case that `select_counted` removed

    @classmethod
    def from_results(cls, results: pd.DataFrame, read_bootstrap_samples: BootstrapReader, title: str) -> Leaderboard:
        ranked = select_ranked_results(results)
        ranked = ranked.assign(
            case_index=ranked.groupby(CASE_COLUMNS, sort=False).ngroup(),
            house_name=ranked["dataset"] + " house " + ranked["house"].astype(str),
        )
        return cls(title, ranked, read_bootstrap_samples)

    @property
    def case_count(self) -> int:
        return self.results["case_index"].nunique()

    @property
    def house_count(self) -> int:
        return self.results["house_name"].nunique()

    @property
    def cases(self) -> pd.DataFrame:
        """The first result of each case."""
        return self.results.drop_duplicates("case_index")

    def split_by(self, *columns: str) -> Iterator[tuple[tuple[Any, ...], Leaderboard]]:
        """Yield each combination of values of `columns`, with the leaderboard of its results."""
        for values, results in self.results.groupby(list(columns), sort=False):
            yield values, dataclasses.replace(self, results=results, failed_in_uncounted=frozenset())

    def select_counted(self) -> Leaderboard:
        """Return the leaderboard of the cases in which the appliance is on in at least `MIN_ON_ROWS` rows."""
        is_counted = self.results["on_rows"] >= MIN_ON_ROWS
        failed_names = self.failed_in_uncounted.union(self.results["name"][~is_counted & self.results["error"].notna()])
        return dataclasses.replace(self, results=self.results[is_counted], failed_in_uncounted=failed_names)

    def group_by_model(self) -> dict[str, pd.DataFrame]:
        """Return each model's results, sorted by seed and case, as the methods that take `results` require."""
        return dict(iter(self.results.sort_values(["seed", "case_index"]).groupby("name", sort=False)))

    @staticmethod
    def _count_complete_cases(results: pd.DataFrame) -> int:
        """Count the cases in which a model has a score for each of its seeds."""
        successful = results[results["error"].isna()]
        return int((successful.groupby("case_index").size() == results["seed"].nunique()).sum())

    def _get_score_matrix(self, results: pd.DataFrame, metric: str) -> np.ndarray | None:
        """Return a model's scores with the shape (seeds, cases), or None if any is missing."""
        has_all_cases = self._count_complete_cases(results) == self.case_count
        if not has_all_cases or not self.failed_in_uncounted.isdisjoint(results["name"]):
            return None
        return results[metric].to_numpy(float).reshape(-1, self.case_count)

    def compute_mean(self, results: pd.DataFrame, metric: str) -> float | str:
        """Return a model's mean over seeds and cases, or FAILED."""
        scores = self._get_score_matrix(results, metric)
        return FAILED if scores is None else float(scores.mean())

    def compute_median(self, results: pd.DataFrame, metric: str) -> float | str:
        """Return the median over cases of a model's means over seeds, or FAILED."""
        scores = self._get_score_matrix(results, metric)
        return FAILED if scores is None else float(np.median(scores.mean(axis=0)))

    def compute_mean_and_deviation(self, results: pd.DataFrame, metric: str) -> MeanWithDeviation | str:
        """Return a model's mean with its standard deviation over seeds, or FAILED."""
        scores = self._get_score_matrix(results, metric)
        if scores is None:
            return FAILED
        deviation = float(scores.mean(axis=1).std(ddof=1)) if len(scores) > 1 else None
        return MeanWithDeviation(float(scores.mean()), deviation)

    def _estimate_mean(self, results: pd.DataFrame, metric: str) -> Estimate | None:
        scores = self._get_score_matrix(results, metric)
        if scores is None:
            return None
        if self.house_count > 1:
            return Estimate.from_houses(scores, list(results["house_name"][: self.case_count]))
        # The appliances share their time blocks, so the mean of their bootstrap samples is a sample of their mean.
        frame = self.read_bootstrap_samples(metric).reindex(index=range(BOOTSTRAP_SAMPLE_COUNT), columns=results["id"])
        samples = frame.to_numpy(float).T.reshape(*scores.shape, BOOTSTRAP_SAMPLE_COUNT)
        # Where a resample leaves one case's score undefined, that case keeps its point estimate.
        is_undefined = np.isnan(samples) & np.isfinite(samples).any(axis=2, keepdims=True)
        samples = np.where(is_undefined, scores[..., None], samples)
        return Estimate.from_bootstrap(scores.mean(axis=1), samples.mean(axis=1))

    def _compute_mean_ranks(self) -> pd.Series:
        """Return each model's mean rank by MAE over the cases. A failure ranks last."""
        errors = self.results["mae"].where(self.results["error"].isna(), np.inf)
        table = errors.groupby([self.results["case_index"], self.results["name"]]).mean().unstack().fillna(np.inf)
        return table.rank(axis=1).mask(np.isinf(table), table.shape[1]).mean()

    def rank_models(self, metric: Metric) -> dict[str, dict[str, object]]:
        """Return a table row for each model, best first, with its mean, interval and paired test against the best."""
        models = self.group_by_model()
        estimates = {}
        for name, results in models.items():
            if estimate := self._estimate_mean(results, metric.name):
                estimates[name] = estimate
        order = sorted(estimates, key=lambda name: estimates[name].value, reverse=not metric.lower_is_better)
        rows: dict[str, dict[str, object]] = {}
        for name in dict.fromkeys([*order, *models]):
            estimate = estimates.get(name)
            rows[name] = {
                "Task": self.title,
                "Model": name,
                metric.title: self.compute_mean(models[name], metric.name),
                format_interval_title(metric): estimate.compute_interval(metric.bounds) if estimate else None,
                "p": estimate.compute_p_value(estimates[order[0]]) if estimate and name != order[0] else np.nan,
            }
        return rows

    def build_rows(self, user_metrics: list[Metric]) -> list[dict[str, object]]:
        """Return the rows of the leaderboard table, by descending mean skill."""
        models = self.group_by_model()
        ranks = self._compute_mean_ranks()
        rows = self.rank_models(METRICS["skill"])
        for name, row in rows.items():
            results = models[name]
            row["Median skill"] = self.compute_median(results, "skill")
            # A model of rank r has a lower MAE than len(ranks) - r of the others, with a tie counted as half.
            row["Win rate"] = (len(ranks) - ranks[name]) / (len(ranks) - 1) if len(ranks) > 1 else np.nan
            row["F1"] = self.compute_mean(results, "f1")
            row["Rank"] = ranks[name]
            row |= {metric.title: self.compute_mean(results, metric.name) for metric in user_metrics}
            completeness = f"{self._count_complete_cases(results)} of {self.case_count}"
            if name in self.failed_in_uncounted:
                completeness += "; failed in an uncounted one"
            row["Cells"] = completeness
            if "test_data_access" in results:  # sweeps of formats 1 and 2 did not record it
                row["Test data access"] = ", ".join(sorted(results["test_data_access"].dropna().unique()))
            costs = results.reindex(columns=["train_seconds", "predict_seconds", "model_bytes"]).to_numpy(float)
            train_seconds, predict_seconds, model_bytes = compute_nan_mean(costs, axis=0)
            row |= {"Training (s)": train_seconds, "Prediction (s)": predict_seconds, "Size (kB)": model_bytes / 1000}
        return list(rows.values())
