"""Converts a sweep directory to the contents of MLflow runs: one parent, and one child for each result."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param

from nilmbench.core.hashing import hash_json
from nilmbench.execution.trial import INTERRUPTED_ERROR
from nilmbench.results.provenance import HouseProvenance
from nilmbench.results.sweep_directory import ResultRow, SweepDirectory

PARENT_TAG, NOTE_TAG = "mlflow.parentRunId", "mlflow.note.content"
SWEEP_TAG, RESULT_TAG, CONTENT_TAG = "nilmbench.sweep", "nilmbench.result", "nilmbench.content"
IDENTITY_COLUMNS = ("task", "appliance", "dataset", "house", "period")
COST_COLUMN = re.compile(r"(.*_)?(seconds|ms|bytes|rows)(_.*)?")  # comparable between protocols
MAX_VALUE_LENGTH = 6000  # MLflow's limit for a parameter


@dataclass(frozen=True)
class RunData:
    """The contents of one MLflow run."""

    name: str
    status: str
    seconds: float
    content_hash: str  # a run whose CONTENT_TAG has this value is up to date
    tags: dict[str, str]
    params: list[Param]
    metrics: list[Metric]
    datasets: list[DatasetInput]
    model_path: Path | None = None


def build_parent_run(sweep: SweepDirectory) -> RunData:
    """`study_metadata` may have `parent_metrics` (a number, or a list of steps, by name) and a `parent_note`."""
    provenance, metadata = sweep.provenance, sweep.study_metadata
    houses = [house for row in sweep.results.to_dict("records") if (house := _get_test_house(row))]
    houses = list(dict.fromkeys(houses or [house.name for house in provenance.houses]))
    name = f"{provenance.study} on {', '.join(houses[:3])}"
    if len(houses) > 3:
        name += f" and {len(houses) - 3} more"
    status = "FAILED" if sweep.results["error"].notna().any() else "FINISHED"
    if interruption := sweep.describe_interruption():
        status, metadata = "KILLED", {"parent_note": interruption}
    note = "To repeat the sweep, run `nilmbench sweep --study config.yaml` in its directory."
    tags = {NOTE_TAG: f"{metadata.get('parent_note', '')}\n\n{note}".strip(), "nilmbench.command": provenance.command}
    points = []
    for key, values in metadata.get("parent_metrics", {}).items():
        points += [(key, value, step) for step, value in enumerate(values if isinstance(values, list) else [values])]
    config = {key: json.dumps(value, ensure_ascii=False) for key, value in sweep.config.items()}
    return RunData(
        name=_format_run_name(sweep, name),
        status=status,
        seconds=provenance.seconds or sweep.results.filter(["seconds"]).sum().sum(),
        content_hash=hash_json(sweep.results.to_json()),
        tags=_build_tags(sweep, "sweep", tags),
        params=[Param(key, value[:MAX_VALUE_LENGTH]) for key, value in config.items()],
        metrics=_build_metrics(sweep, points),
        datasets=[_build_dataset(house, house.role) for house in provenance.houses],
    )


def iter_child_runs(sweep: SweepDirectory) -> Iterator[RunData]:
    """Yield a run for each result that finished or failed. An interrupted one has nothing to log."""
    parameter_columns = {*sweep.provenance.parameter_columns, *IDENTITY_COLUMNS}
    curves: dict[str, list[tuple[str, object, int]]] = {}
    for point in sweep.read_detail("curves").to_dict("records"):
        result_id, epoch = point.pop("id"), point.pop("epoch")
        curves.setdefault(result_id, []).extend((f"epoch_{key}", value, epoch) for key, value in point.items())
    for row in json.loads(sweep.results.to_json(orient="records", double_precision=15)):
        if row["error"] == INTERRUPTED_ERROR:
            continue
        scores = [
            (_format_metric_key(row, column), row[column], 0) for column in row if column not in parameter_columns
        ]
        houses = sweep.provenance.houses
        test_datasets = [_build_dataset(house, "test") for house in houses if house.name == _get_test_house(row)]
        yield RunData(
            name=_format_run_name(sweep, f"{row['name']} | {_describe_task(row)} | seed {row['seed']}"),
            status="FAILED" if row["error"] else "FINISHED",
            seconds=row.get("seconds") or 0,
            content_hash=hash_json(row),
            tags=_build_tags(sweep, row["id"], {"error": row["error"]} if row["error"] else {}),
            params=_build_params(row, parameter_columns),
            metrics=_build_metrics(sweep, scores + curves.get(row["id"], [])),
            datasets=test_datasets[:1] or [_build_dataset(house, house.role) for house in houses],
            model_path=sweep.path / row["artifact"] if row.get("artifact") else None,
        )


def _get_test_house(row: ResultRow) -> str | None:
    """Format 1 has no such columns."""
    return f"{row['dataset']} house {row['house']:.0f}" if row.get("dataset") and row.get("house") is not None else None


def _describe_task(row: ResultRow) -> str:
    details = row.get("appliance"), _get_test_house(row), row.get("period") and f"{row['period']:g} s"
    name_parts = re.split(", | on ", row["task"])
    return ", ".join([row["task"], *(detail for detail in details if detail and detail not in name_parts)])


def _format_run_name(sweep: SweepDirectory, name: str) -> str:
    return name[:230] + (" (simulated)" if sweep.provenance.is_simulated else "")


def _format_metric_key(row: ResultRow, column: str) -> str:
    """A score is prefixed with its protocol, as in `blind/accuracy`, since protocols are not comparable."""
    if COST_COLUMN.fullmatch(column) or not row.get("protocol"):
        return _normalize_key(column)
    return f"{_normalize_key(row['protocol'])}/{_normalize_key(column)}"


def _normalize_key(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:120]


def _build_tags(sweep: SweepDirectory, result_id: str, tags: dict[str, str]) -> dict[str, str]:
    simulated = str(sweep.provenance.is_simulated).lower()
    tags = tags | {SWEEP_TAG: sweep.provenance.id, RESULT_TAG: result_id, "nilmbench.simulated": simulated}
    return {key: value[:MAX_VALUE_LENGTH] for key, value in tags.items()}


def _build_params(row: ResultRow, parameter_columns: set[str]) -> list[Param]:
    values = {f"own.{_normalize_key(key)}": value for key, value in json.loads(row["parameters"] or "{}").items()}
    for column in parameter_columns:
        if (value := row.get(column)) is not None:  # an integer column with nulls is stored as floats
            values[column] = int(value) if isinstance(value, float) and value.is_integer() else value
    return [Param(key, str(value)[:MAX_VALUE_LENGTH]) for key, value in values.items()]


def _build_metrics(sweep: SweepDirectory, points: list[tuple[str, object, int]]) -> list[Metric]:
    """Of (key, value, step), keep the numbers other than NaN. With a fixed timestamp, a retry adds no points."""
    timestamp = int(1000 * datetime.fromisoformat(sweep.provenance.created).timestamp())
    numbers = [(key, value, step) for key, value, step in points if type(value) in (int, float) and value == value]
    return [Metric(key, value, timestamp, step) for key, value, step in numbers]


def _build_dataset(house: HouseProvenance, role: str) -> DatasetInput:
    dataset = Dataset(house.name, house.hash, "local", json.dumps({"uri": house.store}))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", role)])
