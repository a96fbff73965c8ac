"""One model's scores under each protocol in turn: the steps from the published score to the one on unseen data."""

import math
from dataclasses import dataclass

import pandas as pd

from nilmbench.reporting.elements import FAILED, Table
from nilmbench.reporting.result_tables import compute_mean_score, filter_rows
from nilmbench.studies.redd_opm.config import format_window_setting
from nilmbench.studies.redd_opm.result_view import get_published_macro_f1

PUBLISHED_MODEL = "KNN-CB"  # the paper's best
STEP_DESCRIPTIONS = {  # in the order of the steps
    "paper": "under the paper's protocol",
    "paper-no-time": "without the timestamp",
    "shuffled": "with the rare test rows kept",
    "chronological": "on the last fifth of the data",
    "blocked": "on held-out blocks of time",
    "transfer": "in another house",
}


@dataclass(frozen=True)
class Step:
    """The means over the seeds under one protocol. A score is NaN where it is undefined or a seed failed."""

    protocol: str
    features: str
    macro_f1: float
    appliance_f1: float
    has_failed: bool

    @property
    def description(self) -> str:
        return STEP_DESCRIPTIONS[self.protocol]


@dataclass(frozen=True)
class StepSummary:
    """The steps of one model on one variant, with the published score that they start from."""

    model: str
    variant: str
    published_model: str
    published_macro_f1: float
    steps: list[Step]

    @property
    def scored_steps(self) -> list[Step]:
        return [step for step in self.steps if not step.has_failed]


def _get_mean(rows: pd.DataFrame, column: str) -> float:
    mean = compute_mean_score(rows, column)
    return math.nan if isinstance(mean, str) else mean


def _select_model(results: pd.DataFrame, protocol: str) -> str:
    """Return the paper's best model if it succeeded under `protocol`, else the one with the highest macro F1."""
    scores = {}
    for model, rows in filter_rows(results, protocol=protocol, chosen=True).groupby("model", sort=False):
        if not math.isnan(macro_f1 := _get_mean(rows, "macro_f1")):
            scores[str(model)] = macro_f1
    if PUBLISHED_MODEL in scores:
        return PUBLISHED_MODEL
    return max(scores, key=scores.__getitem__, default=results["model"].iloc[0])


def compute_steps(results: pd.DataFrame, window: bool, threshold: int) -> StepSummary:
    """Select one model and collect its scores.

    Args:
        results: The rows of results.parquet for the classifiers of single rows on one variant. It must not be empty.
        window: Whether that variant has power windows.
        threshold: Its threshold, in rows.
    """
    protocols = [protocol for protocol in STEP_DESCRIPTIONS if (results["protocol"] == protocol).any()]
    model = _select_model(results, protocols[0])
    steps = []
    for protocol in protocols:
        rows = filter_rows(results, model=model, protocol=protocol)
        if len(rows):
            scores = _get_mean(rows, "macro_f1"), _get_mean(rows, "appliance_f1")
            steps.append(Step(protocol, rows["features"].iloc[0], *scores, bool(rows["error"].notna().any())))
    published_model = PUBLISHED_MODEL if math.isnan(get_published_macro_f1(model, False)) else model
    variant = f"{format_window_setting(window)} and threshold {threshold}"
    return StepSummary(model, variant, published_model, get_published_macro_f1(published_model, window), steps)


def build_steps_table(summary: StepSummary) -> Table:
    """Return the report's headline table, with a row for each step."""
    rows: list[dict[str, str | float]] = [
        {"Step": f"As published, for {summary.published_model}", "Published macro F1": summary.published_macro_f1}
    ]
    for step in summary.steps:
        rows.append(
            {
                "Step": step.description.capitalize(),
                "Macro F1": FAILED if step.has_failed else step.macro_f1,
                "Appliance F1": FAILED if step.has_failed else step.appliance_f1,
                "Protocol": step.protocol,
                "Features": step.features,
            }
        )
    frame = pd.DataFrame(rows)[["Step", "Published macro F1", "Macro F1", "Appliance F1", "Protocol", "Features"]]
    return Table("steps", f"From the published score to unseen data: {summary.model}, {summary.variant}", frame)


def format_for_mlflow(summary: StepSummary) -> tuple[dict[str, float | list[float]], str]:
    """Return the parent run's metrics and its Markdown description. `steps/*` has a value for each step."""
    metrics: dict[str, float | list[float]] = {
        "published/macro_f1": summary.published_macro_f1,
        "steps/macro_f1": [step.macro_f1 for step in summary.steps],
    }
    lines = [f"Macro F1 with {summary.variant}, published as {summary.published_macro_f1:.2f}. Here:", ""]
    for step in summary.scored_steps:
        metrics[f"{step.protocol}/macro_f1"] = step.macro_f1
        metrics[f"{step.protocol}/appliance_f1"] = step.appliance_f1
        lines.append(f"- {step.macro_f1:.2f} {step.description} (`{step.protocol}`)")
    lines += ["", f"Model: `{summary.model.replace('`', '')}`"]
    return metrics, "\n".join(lines)
