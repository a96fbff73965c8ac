"""The report of a disaggregation study or suite: its leaderboard and the underlying scores."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import cast

import pandas as pd

from nilmbench.evaluation.metrics import METRICS, MIN_ON_ROWS, POWER_METRICS, Metric
from nilmbench.reporting.elements import MeanWithDeviation, Report, Table
from nilmbench.reporting.result_tables import build_ranking_table, compute_mean_score, list_user_metrics
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.disaggregate.config import SuiteMetadata
from nilmbench.studies.disaggregate.figures import build_power_figures
from nilmbench.studies.disaggregate.findings import ALL_TASKS, build_notes, describe_ranking, list_warnings
from nilmbench.studies.disaggregate.leaderboard import CASE_COLUMNS, Leaderboard
from nilmbench.studies.disaggregate.metadata import DisaggregateMetadata
from nilmbench.studies.disaggregate.published_tables import (
    build_comparison_tables,
    build_coverage_table,
    describe_comparisons,
    list_comparability_warnings,
    list_published_comparisons,
)

MAX_DESCRIBED_TASKS = 3  # up to this many tasks each get a finding; more get a table
MAX_TERMINAL_ROWS = 12  # a longer table of details appears only in the report
INTERVAL_NOTE = (
    "Intervals are 95% confidence intervals over the seeds and the test houses, or over the seeds and the test rows if "
    "there is one house. p is from a paired test against the first row of its task, not corrected for multiple "
    "comparisons."
)
CASE_NOTE = (
    f"Means over cells: one appliance in one test house at one period, if it is on in at least {MIN_ON_ROWS} rows."
)
LEADERBOARD_NOTE = (
    f"Over the cells that are on in at least {MIN_ON_ROWS} rows. Skill and F1 are means. One cell can dominate a mean, "
    "but not the median or the win rate: the fraction of pairwise comparisons within a cell that a model wins by MAE. "
    "Rank is the mean rank by MAE. A model that failed in any cell, counted or not, gets no mean, and ranks last in "
    "that cell. Test data access is the data of the test house that the model learnt from. Times are CPU seconds, "
    f"excluding GPU time. Times and sizes are per appliance. {INTERVAL_NOTE}"
)


def build_report(sweep: SweepDirectory) -> Report:
    """Build the report of a stored sweep of `disaggregate` or of a suite."""

    @functools.cache
    def read_bootstrap_samples(metric: str) -> pd.DataFrame:
        return sweep.read_detail("draws" if metric == "mae" else f"draws-{metric}")

    metadata = cast(DisaggregateMetadata, sweep.study_metadata)
    user_metrics = list_user_metrics(sweep)
    has_tasks = bool(sweep.config.get("tasks"))
    combined = Leaderboard.from_results(sweep.results, read_bootstrap_samples, ALL_TASKS)
    by_task = list(_split_by_task(combined))
    # Without `tasks` the leaderboards are different protocols, whose mean would be meaningless.
    has_overall = has_tasks and len(by_task) > 1
    leaderboards = [combined, *by_task] if has_overall else by_task
    counted = [board for board in map(Leaderboard.select_counted, leaderboards) if board.case_count]
    skill_frame = pd.DataFrame([row for board in counted for row in board.build_rows(user_metrics)])
    mae_frame = pd.DataFrame([row for board in by_task for row in board.rank_models(METRICS["mae"]).values()])

    comparisons = list_published_comparisons(metadata, by_task)
    leaderboard_tables = _build_leaderboard_tables(skill_frame)
    comparison_tables = build_comparison_tables(comparisons)
    if len(comparisons) == combined.case_count == 1:  # a suite of one published case leads with that comparison
        main_tables = [comparison_tables[0], *leaderboard_tables, *comparison_tables[1:]]
    else:
        main_tables = [*leaderboard_tables[:1], *comparison_tables, *leaderboard_tables[1:]]
    summary_title = "Mean MAE over all appliances and test houses"
    main_tables.append(Table("summary", summary_title, mae_frame, INTERVAL_NOTE, show_in_terminal=not has_tasks))
    ranking_title = "MAE in each cell, with paired tests"
    tables = [
        build_coverage_table(metadata, combined),
        *main_tables[1:],
        *_iter_skill_tables([board for board in counted if board.title != ALL_TASKS], can_print=not comparisons),
        _build_manuscript_table(by_task, user_metrics),
        _build_scores_table(sweep.results, user_metrics),
        build_ranking_table("ranking", ranking_title, sweep.results, read_bootstrap_samples("mae"), False, ["board"]),
    ]

    described = [combined] if has_overall and len(by_task) > MAX_DESCRIBED_TASKS else leaderboards
    findings = [
        *describe_comparisons(comparisons),
        *(describe_ranking(board, skill_frame, mae_frame) for board in described),
        *list_comparability_warnings(metadata, combined),
        *list_warnings(metadata, combined),
    ]
    suite = SuiteMetadata.model_construct(**sweep.config["suite"]) if sweep.config.get("suite") else None
    title = suite.title if suite else "Watts for each appliance, from the mains alone"
    notes = build_notes(metadata, combined, suite)
    return Report(title, findings, main_tables[0], tables, build_power_figures(sweep), notes)


def _split_by_task(combined: Leaderboard) -> Iterator[Leaderboard]:
    has_several_periods = combined.results["period"].nunique() > 1
    for (task, period), leaderboard in combined.split_by("board", "period"):
        yield dataclasses.replace(leaderboard, title=f"{task}, {period:g} s" if has_several_periods else task)


def _build_leaderboard_tables(frame: pd.DataFrame) -> list[Table]:
    """Return the main table, and one by task if there are many. The terminal shows only the mean over all tasks."""
    if frame.empty:
        return []
    overall = frame[frame["Task"] == ALL_TASKS]
    detail_columns = ["Rank", "Test data access", "Prediction (s)", "Size (kB)"]
    summary_frame = (overall if len(overall) else frame).drop(columns=detail_columns, errors="ignore")
    summary_table = Table("leaderboard", "Leaderboard", summary_frame, CASE_NOTE)
    if overall.empty or frame["Task"].nunique() <= 1 + MAX_DESCRIBED_TASKS:
        return [Table("leaderboard", "Leaderboard", frame, LEADERBOARD_NOTE, summary_table=summary_table)]
    return [
        Table("overall", "Leaderboard", overall, LEADERBOARD_NOTE, summary_table=summary_table),
        Table("leaderboard", "Leaderboard of each task", frame, show_in_terminal=False),
    ]


def _compute_mean_skills(leaderboard: Leaderboard) -> dict[str, object]:
    row: dict[str, object] = {"Cells": leaderboard.case_count}
    for model, results in leaderboard.group_by_model().items():
        if model != "zero":
            # A user's model may have the name of one of the other columns.
            column = f"{model} (model)" if model in ("Task", "Appliance", "House", "Cells") else model
            row[column] = leaderboard.compute_mean(results, "skill")
    return row


def _iter_skill_tables(leaderboards: list[Leaderboard], can_print: bool) -> Iterator[Table]:
    """Yield the mean skill by task, appliance and house. The terminal shows the last two only if `can_print`."""
    rows = []
    if len(leaderboards) > 1:
        rows = [{"Task": leaderboard.title, **_compute_mean_skills(leaderboard)} for leaderboard in leaderboards]
    has_many_tasks = len(leaderboards) > MAX_DESCRIBED_TASKS
    yield Table("by-task", "Mean skill by task", pd.DataFrame(rows), show_in_terminal=has_many_tasks)
    for column, noun in (("appliance", "appliance"), ("house_name", "house")):
        rows = []
        for leaderboard in leaderboards:
            for (value,), subset in leaderboard.split_by(column):
                rows.append({"Task": leaderboard.title, noun.title(): value, **_compute_mean_skills(subset)})
        is_printed = can_print and len(leaderboards) < len(rows) <= MAX_TERMINAL_ROWS
        yield Table(f"by-{noun}", f"Mean skill by {noun}", pd.DataFrame(rows), show_in_terminal=is_printed)


def _build_manuscript_table(leaderboards: list[Leaderboard], user_metrics: list[Metric]) -> Table:
    rows: list[dict[str, object]] = []
    for leaderboard in leaderboards:
        for (appliance,), subset in leaderboard.split_by("appliance"):
            rows_by_model = {
                model: {"Task": leaderboard.title, "Appliance": appliance, "Model": model}
                for model in subset.group_by_model()
            }
            for metric in (METRICS["mae"], METRICS["skill"], METRICS["f1"], *user_metrics):
                # Unlike skill and F1, an error in watts is meaningful however rarely the appliance is on.
                scored = subset.select_counted() if metric.name in ("skill", "f1") else subset
                for model, score in _compute_marked_scores(scored, metric).items():
                    rows_by_model[model][metric.title] = score
            rows += rows_by_model.values()
    note = "Means over the test houses, ± the standard deviation over seeds if there are several. The best is in bold."
    return Table("manuscript", "Scores by appliance", pd.DataFrame(rows), note, show_in_terminal=False)


def _compute_marked_scores(leaderboard: Leaderboard, metric: Metric) -> dict[str, MeanWithDeviation | str]:
    """Return each model's score, with the best marked if `metric` has a direction."""
    scores = {
        model: leaderboard.compute_mean_and_deviation(results, metric.name)
        for model, results in leaderboard.group_by_model().items()
    }
    if metric.lower_is_better is None:
        return scores
    successful = {model: score for model, score in scores.items() if isinstance(score, MeanWithDeviation)}
    means = pd.Series([score.mean for score in successful.values()], dtype=float)
    best_mean = means.min() if metric.lower_is_better else means.max()
    for model, score in successful.items():
        scores[model] = dataclasses.replace(score, best=score.mean == best_mean)
    return scores


def _build_scores_table(results: pd.DataFrame, user_metrics: list[Metric]) -> Table:
    columns = {metric.title: metric.name for metric in (*POWER_METRICS.values(), *user_metrics)}
    columns |= {"Training (s)": "train_seconds", "Prediction (s)": "predict_seconds"}
    rows = []
    for (task, dataset, house, appliance, period), case_results in results.groupby(CASE_COLUMNS, sort=False):
        first = case_results.iloc[0]
        case_columns = {"Task": task} if task != first["protocol"] else {}
        case_columns |= {"Protocol": first["protocol"], "House": f"{dataset} house {house}", "Period": f"{period:g} s"}
        for model, model_results in case_results.groupby("model", sort=False):
            row = case_columns | {"Appliance": appliance, "Model": model, "On from (W)": first["on_watts"]}
            row |= {title: compute_mean_score(model_results, column) for title, column in columns.items()}
            if "diverged_epoch" in model_results:
                epoch = model_results["diverged_epoch"].min()
                row["Diverged"] = None if pd.isna(epoch) else f"in epoch {epoch:.0f}"
            rows.append(row | {"Rows": int(first["rows"]), "Why blank": first["remark"]})
    frame = pd.DataFrame(rows)
    if frame["Why blank"].isna().all():
        frame = frame.drop(columns="Why blank")
    note = "Times are CPU seconds, excluding GPU time. A joint model's time is divided equally among its appliances."
    return Table("scores", "Scores in each cell", frame, note, show_in_terminal=False)
