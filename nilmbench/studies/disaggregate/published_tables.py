"""The part of a suite's report that compares computed scores with published ones, and flags incomparable results."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nilmbench.core.names import normalize_name
from nilmbench.data.house import get_appliance_type
from nilmbench.evaluation.metrics import METRICS, Metric
from nilmbench.reporting.elements import Table
from nilmbench.reporting.result_tables import compute_mean_score, filter_rows
from nilmbench.studies.disaggregate.leaderboard import Leaderboard
from nilmbench.studies.disaggregate.metadata import DisaggregateMetadata

MAE = METRICS["mae"]
COMPARED_METRICS = (MAE, METRICS["f1"])
TOP_MODEL_COUNT = 3  # published models per metric in the short table of a single case
SCOPE_NOTES = {
    "smoke": "Smoke runs are shortened runs that test the code: they support no claim about any model.",
    "historical": "Historical figures are from an earlier form of the task, so they are not comparable with ours.",
}
# By source, for sweeps of format 2, which stored no scope.
FORMAT_2_SCOPES = {
    "NILMBench2026's live board, the mean of three seeds": "smoke",
    "NILMBench2026's paper": "historical",
}


@dataclasses.dataclass(frozen=True)
class PublishedComparison:
    """The computed and the published scores for one appliance of one task at one period."""

    task: str
    appliance: str
    results: pd.DataFrame
    published: pd.DataFrame  # rows of `PublishedScoreRecord`

    @property
    def is_comparable(self) -> bool:
        return bool(self.results["comparable"].all() and (self.published["scope"] == "full").all())

    @property
    def scope(self) -> str:
        return ", ".join(self.published["scope"].unique())

    def compute_scores(self, metric: Metric) -> dict[str, float | str]:
        """Return each model's mean over seeds, or FAILED."""
        models = self.results.groupby("name", sort=False)
        return {str(name): compute_mean_score(results, metric.name) for name, results in models}

    def compute_successful_maes(self) -> dict[str, float]:
        return {name: mae for name, mae in self.compute_scores(MAE).items() if not isinstance(mae, str)}

    def get_published_scores(self, metric: Metric) -> pd.Series:
        """Return the scores by model, best first."""
        values = filter_rows(self.published, metric=metric.name).set_index("model")["value"]
        return values.sort_values(ascending=bool(metric.lower_is_better), kind="stable")

    def count_no_better_than_zero(self) -> int | None:
        """Count the published MAEs at or above that of `zero`, or return None if they are on other rows."""
        zero_mae = self.compute_successful_maes().get("zero")
        if zero_mae is None or not self.is_comparable:
            return None
        return int((self.get_published_scores(MAE) >= zero_mae).sum())

    def build_rows(self) -> list[dict[str, object]]:
        """Return a row for each model, by ascending MAE. Computed and published models of one name share a row."""
        rows: dict[str, dict[str, object]] = {}
        for metric in COMPARED_METRICS:
            for name, score in self.compute_scores(metric).items():
                rows.setdefault(name, {"Model": name})[metric.title] = score
        computed_names = {normalize_name(name): name for name in rows}
        for metric in COMPARED_METRICS:
            for published_name, score in self.get_published_scores(metric).items():
                name = computed_names.get(normalize_name(str(published_name)), str(published_name))
                rows.setdefault(name, {"Model": name})[f"Published {metric.title}"] = score
        status = {"Published scope": self.scope, "Comparable": self.is_comparable}
        return [
            {"Task": self.task, "Appliance": self.appliance, **row, **status}
            for row in sorted(rows.values(), key=_get_sort_key)
        ]


def _get_sort_key(row: dict[str, object]) -> float:
    mae = row.get(MAE.title, row.get(f"Published {MAE.title}"))
    return mae if isinstance(mae, int | float) else np.inf


def list_published_comparisons(
    metadata: DisaggregateMetadata, leaderboards: Sequence[Leaderboard]
) -> list[PublishedComparison]:
    """Return a comparison for each task, period and appliance of `leaderboards` that has published scores."""
    published = pd.DataFrame(metadata.get("published", []))
    if published.empty:
        return []
    if "scope" not in published:
        published["scope"] = published["source"].map(FORMAT_2_SCOPES).fillna("full")
    comparisons = []
    for leaderboard in leaderboards:
        for (task, period, appliance), subset in leaderboard.split_by("board", "period", "appliance"):
            scores = filter_rows(published, board=task, period=period, appliance=get_appliance_type(appliance))
            if len(scores):
                comparisons.append(PublishedComparison(leaderboard.title, appliance, subset.results, scores))
    return comparisons


def build_comparison_tables(comparisons: Sequence[PublishedComparison]) -> list[Table]:
    """Return the summary tables, followed by one table with every model."""
    if not comparisons:
        return []
    frame = pd.DataFrame([row for comparison in comparisons for row in comparison.build_rows()])
    titles = [f"{prefix}{metric.title}" for metric in COMPARED_METRICS for prefix in ("", "Published ")]
    score_columns = [title for title in titles if title in frame]
    frame = frame[["Task", "Appliance", "Model", *score_columns, "Published scope", "Comparable"]]
    note = f"{_describe_sources(comparisons)} A blank is a model that one side did not run, or a score that it omits."
    full_table = Table("published", "All published and computed scores", frame, note, show_in_terminal=False)
    if len(comparisons) > 1:
        return [*_iter_metric_tables(comparisons), full_table]
    return [_build_single_case_table(comparisons[0], frame, note), full_table]


def _build_single_case_table(comparison: PublishedComparison, frame: pd.DataFrame, note: str) -> Table:
    top_models: list[str] = []
    for metric in COMPARED_METRICS:
        top_models.extend(comparison.get_published_scores(metric).index[:TOP_MODEL_COUNT])
    frame = frame[frame[MAE.title].notna() | frame["Model"].isin(top_models)].drop(columns=["Task", "Appliance"])
    if comparison.is_comparable:
        frame = frame.drop(columns=["Published scope", "Comparable"])
    title = f"{comparison.task}, {comparison.appliance}: this sweep and the best published"
    if comparison.scope != "full":
        title += f" {comparison.scope} runs"
    return Table("beside", title, frame.reset_index(drop=True), note)


def _describe_sources(comparisons: Sequence[PublishedComparison]) -> str:
    published = pd.concat([comparison.published for comparison in comparisons])
    sentences = [f"Published figures were not computed here. Their source: {'; '.join(published['source'].unique())}."]
    sentences += [note for scope, note in SCOPE_NOTES.items() if scope in set(published["scope"])]
    return " ".join([*sentences, "Computed scores are means over seeds."])


def _iter_metric_tables(comparisons: Sequence[PublishedComparison]) -> Iterator[Table]:
    for metric in COMPARED_METRICS:
        available = [comparison for comparison in comparisons if len(comparison.get_published_scores(metric))]
        if available:
            frame = pd.DataFrame([_build_metric_row(comparison, metric) for comparison in available])
            title = f"{metric.label}: this sweep and the best published"
            yield Table(f"beside-{metric.name}", title, frame, _describe_sources(available))


def _build_metric_row(comparison: PublishedComparison, metric: Metric) -> dict[str, object]:
    suffix = f"({metric.unit})" if metric.unit else metric.label
    published_scores = comparison.get_published_scores(metric)
    row = {
        "Task": comparison.task,
        "Appliance": comparison.appliance,
        **{f"{name} {suffix}": score for name, score in comparison.compute_scores(metric).items()},
        f"Best published {suffix}": published_scores.iloc[0],
        "Published model": published_scores.index[0],
        "Published scope": comparison.scope,
        "Comparable": comparison.is_comparable,
    }
    if metric is MAE and (count := comparison.count_no_better_than_zero()) is not None:
        row["Published, no better than zero"] = f"{count} of {len(published_scores)}"
    return row


def describe_comparisons(comparisons: Sequence[PublishedComparison]) -> list[str]:
    """Return findings on the computed against the published MAE, using only the comparable results."""
    comparable = [case for case in comparisons if case.is_comparable and len(case.get_published_scores(MAE))]
    findings = []
    if len(comparable) == 1 and (maes := comparable[0].compute_successful_maes()):
        [case] = comparable
        published_maes = case.get_published_scores(MAE)
        best_model = min(maes, key=maes.__getitem__)
        findings.append(
            f"On the {case.appliance} of “{case.task}”, the lowest MAE here is {maes[best_model]:.1f} W "
            f"({best_model}), and the lowest published is {published_maes.iloc[0]:.1f} W ({published_maes.index[0]})."
        )
    elif len(comparable) > 1:
        win_count = sum(
            min(case.compute_successful_maes().values(), default=np.inf) < case.get_published_scores(MAE).iloc[0]
            for case in comparable
        )
        findings.append(
            f"The lowest MAE here is below the lowest published in {win_count} of {len(comparable)} comparable cases."
        )
    trivial_count = sum(case.count_no_better_than_zero() or 0 for case in comparable)
    if trivial_count:
        total = sum(len(case.get_published_scores(MAE)) for case in comparable)
        findings.append(
            f"Of {total} comparable published MAEs, {trivial_count} are no better than that of predicting 0 W here."
        )
    return findings


def build_coverage_table(metadata: DisaggregateMetadata, leaderboard: Leaderboard) -> Table:
    """Return the table that says whether each task ran as the suite defines it, and if not, why."""
    rows = []
    if "comparable" in leaderboard.results:
        results = leaderboard.results.dropna(subset="comparable")
        for (task, reasons), group in results.groupby(["board", results["not_comparable"].fillna("")], sort=False):
            row = {
                "Task": task,
                "Appliances": ", ".join(group["appliance"].unique()),
                "Periods": ", ".join(f"{period:g} s" for period in group["period"].unique()),
                "Comparable": not reasons,
            }
            if reasons:
                row["Why not"] = reasons
            rows.append(row)
    for task, reason in metadata.get("skipped", {}).items():
        rows.append({"Task": task, "Appliances": "none: skipped", "Comparable": False, "Why not": reason})
    note = (
        "A result is comparable if it has the houses, dates, meters, rows, period and training budget that the suite "
        "defines, and any published figures for it are full runs of that task."
    )
    return Table("coverage", "What the stored data covers", pd.DataFrame(rows), note, show_in_terminal=False)


def list_comparability_warnings(metadata: DisaggregateMetadata, leaderboard: Leaderboard) -> list[str]:
    """Return a warning if any case is not comparable or any task was skipped."""
    cases = leaderboard.results.reindex(columns=["case_index", "comparable"]).dropna().groupby("case_index").all()
    incomparable_count = int((~cases["comparable"].astype(bool)).sum())
    sentences = []
    if incomparable_count:
        scope = f"{incomparable_count} of the {leaderboard.case_count} cells"
        if incomparable_count == leaderboard.case_count:
            scope = "These results"
        sentences.append(f"{scope} are NOT COMPARABLE with others' on this suite.")
    if skipped := metadata.get("skipped"):
        sentences.append(f"Skipped for lack of data: {', '.join(skipped)}.")
    if not sentences:
        return []
    return [f"{' '.join(sentences)} The report gives the reasons under “What the stored data covers”."]
