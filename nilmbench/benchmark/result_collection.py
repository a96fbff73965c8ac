"""Scores completed runs, and collects a sweep's result rows, prediction files and saved models."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from nilmbench.benchmark.trial_planner import CompletedRun, RunSpec
from nilmbench.core.hashing import hash_json
from nilmbench.evaluation.scorers import Score, Scorer, UserMetric
from nilmbench.models.persistence.saved_model import ModelMetadata
from nilmbench.results.sweep_directory import ResultRow, SweepArtifacts
from nilmbench.tasks.base import InputGetter
from nilmbench.tasks.user_metrics import build_name_conflict_error

# Returns a saved model's files by path, given the serialized part from each of its trials.
type ModelPackager = Callable[[RunSpec, ModelMetadata, list[bytes]], Mapping[str, object]]


@dataclasses.dataclass(frozen=True)
class ScoredRun:
    """A completed run under one of its task's scorers: one row of results.parquet."""

    completed_run: CompletedRun
    scorer: Scorer
    score: Score | None  # None if the run failed

    @property
    def run(self) -> RunSpec:
        """The model, task and seed."""
        return self.completed_run.run

    @property
    def name(self) -> str:
        """The model's name in the results."""
        return self.run.name or self.run.model.name

    @functools.cached_property
    def id(self) -> str:
        """The row's key in the detail tables and in MLflow."""
        case = self.scorer.case
        test_set = self.run.extra_columns.get("test_set", case.test_set)
        return hash_json(self.name, case.task, self.run.seed, test_set)[:12]

    @property
    def predictions_file(self) -> str:
        """The path of its predictions, relative to the sweep directory."""
        seed = self.run.seed if self.run.split_seed is None else self.run.split_seed
        return f"predictions/{self.scorer.case.file}-seed{seed}.parquet"

    def read_predictions(self) -> object:
        """Return the predictions for all of the scorer's test parts, joined."""
        return self.scorer.join_predictions(self.completed_run.prediction.get_predictions(self.scorer.parts))

    def build_row(self, model_directory: str | None) -> ResultRow:
        """Return its row of results.parquet. The keys and their order are the stored format.

        Raises:
            NilmbenchError: If a user metric has the name of another column.
        """
        row = self._build_identity_columns()
        row |= {"metric": self.scorer.metric, self.scorer.metric: np.nan, "low": np.nan, "high": np.nan, "remark": None}
        row.update(self.scorer.extra_columns)
        row.update(self.run.extra_columns)
        row |= {"trained": self.run.task.name, "artifact": model_directory}
        row |= self._build_model_columns()
        if self.run.model.max_rows and row.get("train_rows"):
            row["train_rows"] = min(row["train_rows"], self.run.model.max_rows)
        result = self.completed_run.result
        row |= {"hardware": result.hardware, "node": result.node, "error": result.error}
        if not self.score:
            return row
        row |= self.score.values | self._build_cost_columns()
        row["draws"] = self.score.bootstrap_samples[self.scorer.metric].astype(np.float32)
        if diverged_epoch := _find_diverged_epoch(self.completed_run.prediction.stats.history):
            row["diverged_epoch"] = diverged_epoch
        if conflicting_names := self.score.user_scores.keys() & row.keys():
            raise build_name_conflict_error(min(conflicting_names))
        return row | self.score.user_scores

    def list_test_scores(self) -> list[dict[str, object]]:
        """Return the `tests` entries of a saved model's model.json: one for each appliance."""
        assert self.score
        case = self.scorer.case
        entries = []
        for scores in self.score.details or [{**self.scorer.extra_columns, **self.score.values}]:
            entry = {
                "appliance": scores["appliance"],
                "house": f"{case.dataset} house {case.house}",
                "unseen_house": case.protocol == "transfer",
            }
            entry |= {name: scores[name] for name in ("mae", "sae", "f1") if np.isfinite(scores.get(name, np.nan))}
            entries.append(entry)
        return entries

    def _build_identity_columns(self) -> ResultRow:
        case = self.scorer.case
        return {
            "id": self.id,
            "model": self.run.model.name,
            "name": self.name,
            "task": case.task,
            "protocol": case.protocol,
            "dataset": case.dataset,
            "house": case.house,
            "period": case.period,
            "test_set": case.test_set,
            "predictions": self.predictions_file,
            "seed": self.run.seed,
        }

    def _build_model_columns(self) -> ResultRow:
        model = self.run.model
        validation_score = self.completed_run.validation_score
        return {
            "parameters": model.parameters if model.params else None,
            "grid": model.grid if model.grid and self.run.task.can_tune else None,
            "chosen": self.completed_run.is_selected,
            "validation": np.nan if validation_score is None else abs(validation_score),
            "test_data_access": model.test_data_access if self.scorer.case.protocol == "transfer" else "submeters",
        }

    def _build_cost_columns(self) -> dict[str, float]:
        """A model's time is divided equally among its outputs, each of which has a row."""
        stats = self.completed_run.prediction.stats
        output_count = self.run.task.output_count
        train_seconds = stats.train_seconds / output_count
        predict_seconds = sum(stats.predict_seconds.get(part, 0) for part in self.scorer.parts) / output_count
        return {
            "train_seconds": train_seconds,
            "predict_seconds": predict_seconds,
            "seconds": train_seconds + predict_seconds,
            "model_bytes": stats.model_bytes or np.nan,
        }


def _find_diverged_epoch(history: Sequence[dict[str, float]]) -> int | None:
    """Return the first epoch whose training or validation loss is NaN or infinite."""
    for point in history:
        if not np.isfinite([point.get("loss", 0), point.get("val_loss", 0)]).all():
            return int(point["epoch"])
    return None


def score_runs(
    completed_runs: Sequence[CompletedRun], get_input: InputGetter, metrics: Sequence[UserMetric]
) -> list[ScoredRun]:
    """Return one ScoredRun for each run and each scorer of its task, with the user's `metrics` added."""
    scorers_by_task: dict[int, list[Scorer]] = {}  # shared by all models and seeds of a task
    scored_runs = []
    for completed_run in completed_runs:
        task = completed_run.run.task
        if id(task) not in scorers_by_task:
            scorers_by_task[id(task)] = task.build_scorers(get_input)
        for scorer in scorers_by_task[id(task)]:
            score = None
            if not completed_run.error:
                score = scorer.score(completed_run.prediction.get_predictions(scorer.parts), metrics)
            scored_runs.append(ScoredRun(completed_run, scorer, score))
    return scored_runs


def collect_artifacts(
    scored_runs: Sequence[ScoredRun], get_input: InputGetter, package_model: ModelPackager
) -> SweepArtifacts:
    """Return the rows, detail tables, saved models and prediction files that every study writes."""
    models = dict(_iter_saved_models(scored_runs, get_input, package_model))
    rows = [scored.build_row(scored.run.artifact if scored.run.artifact in models else None) for scored in scored_runs]
    files: dict[str, object] = {}
    for model_files in models.values():
        files.update(model_files)
    files.update(_iter_prediction_files(scored_runs))
    save_errors = {}
    for scored in scored_runs:
        if scored.score and (save_error := scored.completed_run.prediction.stats.save_error):
            save_errors[scored.name] = save_error
    return SweepArtifacts(rows, _build_detail_tables(scored_runs), files, {"unsaved": save_errors})


def _build_detail_tables(scored_runs: Sequence[ScoredRun]) -> dict[str, pd.DataFrame]:
    appliance_rows, curve_rows = [], []
    samples_by_table: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for scored in scored_runs:
        if not scored.score:
            continue
        appliance_rows += [{"id": scored.id} | detail for detail in scored.score.details]
        curve_rows += [point | {"id": scored.id} for point in scored.completed_run.prediction.stats.history]
        for metric, samples in scored.score.bootstrap_samples.items():
            if metric != scored.scorer.metric:
                samples_by_table[f"draws-{metric}"][scored.id] = samples.astype(np.float32)
    tables = {"appliances": appliance_rows, "curves": curve_rows, **samples_by_table}
    return {name: pd.DataFrame(table) for name, table in tables.items()}


def _iter_saved_models(
    scored_runs: Sequence[ScoredRun], get_input: InputGetter, package_model: ModelPackager
) -> Iterator[tuple[str, Mapping[str, object]]]:
    """A single-appliance model has one part from each of its trials, and is saved only if it has them all."""
    runs_by_directory: dict[str, list[ScoredRun]] = collections.defaultdict(list)
    for scored in scored_runs:
        if scored.run.artifact:
            runs_by_directory[scored.run.artifact].append(scored)
    for directory, model_runs in runs_by_directory.items():
        completed_runs = list({id(scored.completed_run): scored.completed_run for scored in model_runs}.values())
        parts = [b"" if completed.error else completed.prediction.read_model() for completed in completed_runs]
        if not all(parts):
            continue
        part_metadata = [completed.run.task.build_model_metadata(get_input) for completed in completed_runs]
        metadata = ModelMetadata.merge_appliances(part_metadata)
        evaluation = {
            "mains": completed_runs[0].prediction.stats.mains_profile,
            "tests": [entry for scored in model_runs for entry in scored.list_test_scores()],
        }
        metadata = dataclasses.replace(metadata, about=metadata.about | evaluation)
        yield directory, package_model(completed_runs[0].run, metadata, parts)


def _iter_prediction_files(scored_runs: Sequence[ScoredRun]) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each file's columns are read when it is written, so that one house is in memory at a time."""
    runs_by_file: dict[str, dict[str, list[ScoredRun]]] = collections.defaultdict(dict)
    for scored in scored_runs:
        runs_by_file[scored.predictions_file].setdefault(scored.scorer.case.test_set, []).append(scored)
    for name, runs_by_test_set in runs_by_file.items():
        yield name, functools.partial(_build_prediction_columns, runs_by_test_set)


def _build_prediction_columns(runs_by_test_set: Mapping[str, Sequence[ScoredRun]]) -> dict[str, object]:
    columns: dict[str, object] = {}
    for scored_runs in runs_by_test_set.values():
        predictions = {scored.name: scored.read_predictions() for scored in scored_runs if scored.score}
        columns |= scored_runs[0].scorer.build_prediction_columns(predictions)
    return columns
