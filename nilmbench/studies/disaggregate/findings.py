"""The text of a disaggregation report: findings, warnings and notes."""

import pandas as pd

from nilmbench.evaluation.metrics import MIN_ON_ROWS
from nilmbench.reporting.elements import FAILED
from nilmbench.reporting.result_tables import filter_rows
from nilmbench.studies.disaggregate.config import SuiteMetadata
from nilmbench.studies.disaggregate.leaderboard import Leaderboard
from nilmbench.studies.disaggregate.metadata import DisaggregateMetadata

ALL_TASKS = "all tasks"
MAX_RUNNERS_UP = 4
SIGNIFICANCE_LEVEL = 0.05
TEST_SET_DESCRIPTIONS = {
    "chronological": "another period of the same house",
    "blocked": "blocks of the training part",
    "transfer": "another house",
    ALL_TASKS: ALL_TASKS,
}
ASSUMPTIONS = [
    "A row is the mean of the readings in one period. Rows without a submeter reading are not scored.",
    "No model receives rows from across the split, and no window crosses a gap in the mains.",
    "An appliance is on when its true or predicted power is at least the threshold in the table.",
    "Negative predictions are clipped to 0 W.",
]


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def describe_ranking(leaderboard: Leaderboard, skill_table: pd.DataFrame, mae_table: pd.DataFrame) -> str:
    """Return a paragraph on the best models of `leaderboard`: by skill, or by MAE if no case is counted."""
    test_set = TEST_SET_DESCRIPTIONS.get(leaderboard.title, f"“{leaderboard.title}”")
    counted = leaderboard.select_counted()
    if counted.case_count:
        table, column, template = skill_table, "Skill", "{:.2f}"
        extent = f"{_format_count(counted.case_count, 'cell')} in {_format_count(counted.house_count, 'house')}"
        criterion = f"the highest mean skill over {extent}"
    else:
        table, column, template = mae_table, "MAE (W)", "{:.1f} W"
        criterion = "the lowest mean MAE"
    rows = filter_rows(table, Task=leaderboard.title)
    rows = rows[rows[column] != FAILED]
    if rows.empty:
        return f"On {test_set}, no model finished."
    best = rows.iloc[0]
    sentences = [f"On {test_set}, {best['Model']} has {criterion}: {template.format(best[column])}."]
    runners_up = rows.iloc[1 : 1 + MAX_RUNNERS_UP].to_dict("records")
    if runners_up:
        scores = ", ".join(f"{row['Model']} {template.format(row[column])}" for row in runners_up)
        sentences.append(f"Next: {scores}.")
        if runners_up[0]["p"] >= SIGNIFICANCE_LEVEL:
            sentences.append(f"The lead may be chance (p = {runners_up[0]['p']:.2f}).")
    if counted.case_count and rows["Win rate"].max() > best["Win rate"]:
        winner = rows.loc[rows["Win rate"].idxmax()]
        sentences.append(
            f"But {winner['Model']} has the highest win rate: {winner['Win rate']:.0%}, against {best['Win rate']:.0%}."
        )
    return " ".join(sentences)


def _select_uncounted_cases(leaderboard: Leaderboard) -> pd.DataFrame:
    cases = leaderboard.cases
    return cases[cases["on_rows"] < MIN_ON_ROWS]


def list_warnings(metadata: DisaggregateMetadata, leaderboard: Leaderboard) -> list[str]:
    """Return the warnings about prediction files, the mains, and the appliances that are untested or uncounted."""
    warnings = [*metadata.get("prediction_warnings", ()), *metadata["mains_differ"]]
    clauses = []
    if metadata["left_out"]:
        clauses.append(f"{_format_count(len(metadata['left_out']), 'appliance')} could not be tested")
    if uncounted_count := len(_select_uncounted_cases(leaderboard)):
        verb = "is" if uncounted_count == 1 else "are"
        cases = _format_count(uncounted_count, "cell")
        clauses.append(f"{cases} with under {MIN_ON_ROWS} rows on {verb} not in the leaderboard")
    if clauses:
        warnings.append(f"{'; '.join(clauses)}. The report lists them under “Left out”.")
    return warnings


def build_notes(
    metadata: DisaggregateMetadata, leaderboard: Leaderboard, suite: SuiteMetadata | None
) -> dict[str, list[str]]:
    """Return the report's closing paragraphs by heading."""
    notes = {}
    if suite:
        source = f" It follows {suite.source}." if suite.source else ""
        notes["The suite's rules"] = [f"This is version {suite.version} of the suite.{source}", *suite.notes]
    notes["Assumptions"] = ASSUMPTIONS
    notes["Data"] = metadata["spans"]
    if raised_thresholds := _describe_raised_thresholds(leaderboard.cases):
        notes["Thresholds raised above standby"] = raised_thresholds
    if exclusions := [*metadata["left_out"], *_describe_uncounted_cases(leaderboard)]:
        notes["Left out"] = exclusions
    return notes


def _describe_raised_thresholds(cases: pd.DataFrame) -> list[str]:
    configured_on_watts = cases.get("configured_on_watts", cases["on_watts"])  # absent from formats 1 and 2
    return [
        f"{case.appliance} in {case.house_name} (“{case.board}”, {case.period:g} s) reaches "
        f"{case.configured_on_watts:g} W in standby, so it counts as on from {case.on_watts:g} W."
        for case in cases[cases["on_watts"] > configured_on_watts].itertuples()
    ]


def _describe_uncounted_cases(leaderboard: Leaderboard) -> list[str]:
    return [
        f"{case.appliance} in {case.house_name} (“{case.board}”, {case.period:g} s) is on from {case.on_watts:g} W in "
        f"{case.on_rows} of its {case.rows:,} rows, so it is scored but not in the leaderboard."
        for case in _select_uncounted_cases(leaderboard).itertuples()
    ]
