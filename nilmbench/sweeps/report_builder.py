"""Builds a sweep's report from its study's report and the sections that all studies share."""

import dataclasses
from collections.abc import Sequence

import pandas as pd

from nilmbench.evaluation.metrics import METRICS
from nilmbench.execution.trial import INTERRUPTED_ERROR
from nilmbench.models.registry import ModelTarget
from nilmbench.reporting.elements import Report, Table
from nilmbench.reporting.result_tables import build_choices_table, build_user_metrics_table, format_task_title
from nilmbench.results.provenance import HouseProvenance, Provenance
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.disaggregate.figures import build_traces
from nilmbench.studies.registry import import_study_module
from nilmbench.sweeps.glossary import add_definitions

MODEL_TARGETS: dict[str, ModelTarget] = {"cnn-grid": "images", "redd-opm": "states"}  # all others predict watts


def build_sweep_report(sweep: SweepDirectory) -> Report:
    """Return the study's report, with the selected parameters, failures, data quality and provenance added.

    Raises:
        NilmbenchError: If a file that the report needs is missing, damaged or modified.
    """
    provenance, results = sweep.provenance, sweep.results
    interruption = sweep.describe_interruption()
    shared_tables = []
    if interruption:
        study_report = _build_interrupted_report(sweep, interruption)
    else:
        study_report = import_study_module(provenance.study, "report").build_report(sweep)
        shared_tables += [build_choices_table(results), build_user_metrics_table(sweep)]
    failures = results[results["error"].notna() & (results["error"] != INTERRUPTED_ERROR)]
    shared_tables.append(_build_failures_table(failures))
    shared_tables.append(
        Table("quality", "The channels as stored", sweep.read_detail("quality"), show_in_terminal=False)
    )
    notes = {
        "Data": study_report.notes["Data"] + _list_data_notes(provenance.houses),
        "Provenance": _list_provenance_notes(provenance),
    }
    target = MODEL_TARGETS.get(provenance.study, "watts")
    report = dataclasses.replace(
        study_report,
        subtitle=f"{provenance.study} on {_format_houses(provenance.houses)}. {provenance.created[:10]}.",
        findings=study_report.findings + _list_warnings(sweep, len(failures)),
        tables=study_report.tables + shared_tables,
        notes=study_report.notes | notes,
        command=provenance.command,
        simulated=provenance.is_simulated,
        traces=build_traces(sweep) if target == "watts" and not interruption else [],
    )
    return add_definitions(report, target, results["model"])


def _build_failures_table(failures: pd.DataFrame) -> Table:
    frame = failures[["name", "task", "seed", "error"]].set_axis(["Model", "Task", "Seed", "Cause"], axis=1)
    frame["Task"] = [format_task_title(row) for _, row in failures.iterrows()]
    note = "Failures are not cached: the same command retries them."
    return Table("failures", "Failed results", frame, note, show_in_terminal=False)


def _list_warnings(sweep: SweepDirectory, failure_count: int) -> list[str]:
    warnings = []
    if failure_count:
        warnings.append(f"{failure_count} of {len(sweep.results)} results failed, and are marked as failed.")
    for name, cause in sweep.study_metadata["unsaved"].items():
        warnings.append(f"{name} is scored, but could not be saved: {cause}")
    return warnings + _describe_divergence(sweep.results)


def _describe_divergence(results: pd.DataFrame) -> list[str]:
    if "diverged_epoch" not in results:
        return []
    epochs_by_model = results.dropna(subset="diverged_epoch").groupby("name")["diverged_epoch"]
    return [
        f"{name} diverged in {len(epochs)} of its results: the loss was NaN or infinite in epoch {epochs.min():.0f}. "
        "Its score is not that of a finished training. Try a lower `learning_rate`."
        for name, epochs in epochs_by_model
    ]


def _list_data_notes(houses: Sequence[HouseProvenance]) -> list[str]:
    notes = []
    for house in houses:
        notes += [f"{house.name}: {house.summary}", *house.notes]
    return notes


def _list_provenance_notes(provenance: Provenance) -> list[str]:
    seeds = ", ".join(map(str, provenance.config["seeds"]))
    versions = ", ".join(f"{library} {version}" for library, version in provenance.versions.items())
    return [
        *(f"{house.name} has the content hash {house.hash}." for house in provenance.houses),
        f"Seeds: {seeds}. Processors: {', '.join(provenance.hardware)}.",
        f"Versions: {versions}.",
    ]


def _build_interrupted_report(sweep: SweepDirectory, interruption: str) -> Report:
    """List the finished results in the order of the plan. A ranking of them would favour the fast models."""
    rows = [
        {"Task": format_task_title(row), "Model": row["name"], "Seed": row["seed"]}
        | {METRICS[row["metric"]].title: row[row["metric"]]}
        for _, row in sweep.results[sweep.results["error"].isna()].iterrows()
    ]
    return Report(
        "Interrupted sweep",
        [f"{interruption} No model is ranked until all trials have finished. The same command resumes."],
        tables=[Table("finished", "Finished results, unranked", pd.DataFrame(rows), show_in_terminal=False)],
        notes={"Data": []},
    )


def _format_houses(houses: Sequence[HouseProvenance]) -> str:
    """One or two houses are given with their origins. More are grouped by dataset."""
    descriptions = []
    if len(houses) <= 2:
        for house in houses:
            prefix = "tested on " if house.role == "test" else ""
            descriptions.append(f"{prefix}{house.name} ({house.origin})")
        return "; ".join(descriptions)
    numbers_by_dataset: dict[str, list[str]] = {}
    for house in houses:
        dataset, _, number = house.name.rpartition(" house ")
        numbers_by_dataset.setdefault(dataset, []).append(number)
    for dataset, numbers in numbers_by_dataset.items():
        noun = "houses" if len(numbers) > 1 else "house"
        descriptions.append(f"{dataset} {noun} {', '.join(sorted(numbers, key=int))}")
    return "; ".join(descriptions)
