"""Sweeps with synthetic predictions in place of trained models."""

import dataclasses

import numpy as np

from nilmbench.benchmark import fit_predict
from nilmbench.data.labelling import StateLabels
from nilmbench.data.store.parquet_store import Store
from nilmbench.evaluation.scorers import ClassScorer, PowerScorer
from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.execution.runner import TrialRunner
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.registry import import_study_module
from nilmbench.sweeps.code_bundle import CodeBundle
from nilmbench.sweeps.config_loader import load_config
from nilmbench.sweeps.provenance import build_provenance
from nilmbench.sweeps.report_builder import build_sweep_report


def prepare_study(workspace, study_name, settings):
    _, config = load_config(study_name, settings)
    study = import_study_module(study_name, "study").STUDY_CLASS(config, Store(str(workspace / "store")))
    study.prepare_inputs(TrialRunner(ResultCache(workspace / "cache"), None, lambda *args: None).get_input)
    return study


def build_perfect_predictions(study, task):
    """Return the ground truth of each test part, in the shape of a model's predictions."""
    if hasattr(task, "features"):  # skips the backbone
        extra_sets = tuple(dataclasses.replace(image_set, features=None) for image_set in task.extra_sets)
        task = dataclasses.replace(task, features=None, extra_sets=extra_sets)
    row_counts = {}
    for split in task.iter_splits(study.get_input):
        row_counts |= {part: len(examples) for part, examples in split.tests.items()}
    scorers = list(task.build_scorers(study.get_input))
    if "validation" in row_counts:
        scorers += task.to_tuning_task().build_scorers(study.get_input)
    if "matched" in row_counts:
        scorers += dataclasses.replace(task, protocol="matched").build_scorers(study.get_input)
    predictions = {}
    for scorer in scorers:
        ends = np.cumsum([row_counts[part] for part in scorer.parts])
        for part, rows in zip(scorer.parts, np.split(np.arange(ends[-1]), ends[:-1]), strict=True):
            if isinstance(scorer, PowerScorer):
                _, true_watts = scorer.read()
                watts = predictions.setdefault(part, np.zeros((len(rows), task.output_count)))
                watts[:, scorer.column_index] = true_watts[rows]
            elif isinstance(scorer, ClassScorer):
                predictions[part] = np.eye(len(scorer.appliances))[scorer.classes[rows]]
            else:
                predictions[part] = StateLabels(scorer.labels.classes[rows], scorer.labels.states)
    return predictions


def add_noise(values, rng):
    if isinstance(values, StateLabels):
        return StateLabels(np.where(rng.random(len(values.classes)) < 0.2, 0, values.classes), values.states)
    return values * rng.random(values.shape) + rng.random(values.shape)


def add_stage(result, stage, predictions):
    new_result = fit_predict.build_derived_result(predictions)
    stats = new_result.metadata["stages"]["0"] | {"train_seconds": 1}
    arrays = {name.replace(" 0 ", f" {stage} ", 1): array for name, array in new_result.arrays.items()}
    return TrialResult({"stages": result.metadata["stages"] | {str(stage): stats}}, {**result.arrays, **arrays})


def simulate_sweep(workspace, output_directory, study_name, settings, rng=None):
    """Return the results and the report's tables, for perfect predictions or, with `rng`, for noisy ones."""
    study = prepare_study(workspace, study_name, settings)
    completed = {}
    while runs := [run for run in study.iter_runs(completed) if not study.planner.get_completed_run(run, completed)]:
        for run in runs:
            predictions = build_perfect_predictions(study, run.task)
            if rng:
                predictions = {part: add_noise(values, rng) for part, values in predictions.items()}
            [trial] = study.planner.iter_trials(run, completed)
            completed[trial.key] = add_stage(
                completed.get(trial.key, TrialResult({"stages": {}})), run.stage, predictions
            )
    provenance = build_provenance(study_name, study, CodeBundle.from_config(study.config))
    sweep = SweepDirectory.write(output_directory, provenance, study.collect_results(completed))
    return sweep.results, {table.name: table.frame for table in build_sweep_report(sweep).all_tables}
