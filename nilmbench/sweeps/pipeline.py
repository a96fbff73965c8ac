"""Runs a validated config: plans its trials, executes them, writes the sweep directory and publishes it."""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import filelock
import pandas as pd

from nilmbench.benchmark.study import Study
from nilmbench.benchmark.trial_planner import select_rerun_models
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json
from nilmbench.core.names import make_file_name, make_slug
from nilmbench.core.workspace import Workspace, check_writable
from nilmbench.data.cluster_access import connect_to_cluster
from nilmbench.data.store.parquet_store import Store
from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.execution.ray_cluster import is_joined
from nilmbench.execution.runner import TrialRunner
from nilmbench.execution.trial import INTERRUPTED_ERROR, ProgressCallback, Trial
from nilmbench.reporting.dataset_summary import build_channel_rows
from nilmbench.reporting.elements import Report
from nilmbench.results.provenance import Provenance
from nilmbench.results.sweep_directory import SweepArtifacts, SweepDirectory, check_output_directory
from nilmbench.studies.disaggregate.comparability import compute_suite_coverage, describe_suite_coverage
from nilmbench.studies.disaggregate.config import DisaggregateConfig
from nilmbench.studies.registry import import_study_module
from nilmbench.sweeps.code_bundle import CodeBundle
from nilmbench.sweeps.provenance import build_provenance, check_data_hashes
from nilmbench.sweeps.publishing import publish_sweep
from nilmbench.sweeps.report_builder import build_sweep_report
from nilmbench.tasks.config import BaseStudyConfig
from nilmbench.tracking.tracker import Tracker


@dataclasses.dataclass(frozen=True)
class ExecutionOptions:
    """Where a sweep runs and is written: the options of `nilmbench.sweep` that change no result."""

    out: Path | None
    replace: bool
    address: str | None
    cpus: int | None
    serial: bool
    rerun: Sequence[str] = ()  # names of the models whose cache entries are replaced


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The result of `nilmbench.sweep`.

    Attributes:
        folder: The path of the sweep directory. None after a dry run.
        results: The contents of results.parquet. After a dry run: the columns `trial` and `cached`.
        computed: The number of trials that were executed.
        cached: The number of trials that were read from the cache.
        failed: The number of results with an error, other than an interruption.
        warnings: Problems that lost no result.
        coverage: For a suite, which of its tasks the stored data covers.
        cached_user_models: The names of the user's models that have a result from the cache.
        directory: The contents of `folder`, before its report was added. None after a dry run.
    """

    folder: Path | None
    results: pd.DataFrame = dataclasses.field(repr=False)
    computed: int
    cached: int
    failed: int
    warnings: list[str]
    coverage: list[str]
    cached_user_models: list[str] = dataclasses.field(default_factory=list)
    directory: SweepDirectory | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def report(self) -> Report:
        """The contents of report.html. Raises NilmbenchError after a dry run."""
        if self.directory is None:
            raise NilmbenchError("A sweep with dry_run=True has no report.")
        return build_sweep_report(self.directory)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "report"}  # its figures hold closures


class SweepInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised once the finished results are written."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(f"The finished results are in {sweep.folder}. The same call resumes.")
        self.sweep = sweep


def describe_coverage(config: BaseStudyConfig, workspace: Workspace) -> list[str]:
    """Return lines that say which of a suite's tasks the stored data covers. Only manifests are read."""
    if not isinstance(config, DisaggregateConfig):
        return []
    return describe_suite_coverage(config, compute_suite_coverage(config, Store(workspace.store)))


def list_planned_trials(
    study_name: str, config: BaseStudyConfig, workspace: Workspace, progress: ProgressCallback, rerun: Sequence[str]
) -> Sweep:
    """Perform a dry run: build the shared inputs in this process, and list the trials that depend on no other."""
    study = _create_study(study_name, config, workspace, rerun)
    runner = TrialRunner(ResultCache(workspace.ensure_directory("cache")), None, progress)
    trials = _plan_initial_trials(study, runner)
    table = pd.DataFrame({"trial": trial.name, "cached": bool(runner.get_cached(trial))} for trial in trials)
    cached_count = int(table["cached"].sum())
    coverage = describe_coverage(config, workspace)
    return Sweep(None, table, computed=0, cached=cached_count, failed=0, warnings=[], coverage=coverage)


def run_sweep(
    study_name: str,
    config: BaseStudyConfig,
    workspace: Workspace,
    progress: ProgressCallback,
    options: ExecutionOptions,
) -> Sweep:
    """Execute the trials that the cache lacks, write the sweep directory and its report, and log to MLflow.

    Args:
        study_name: The built-in study or suite, as `load_config` returns it.
        config: Its validated config.
        workspace: Holds the store, the cache and MLflow's database.
        progress: Receives the current stage and the completed work.
        options: The cluster and the output directory.

    Raises:
        NilmbenchError: If the config does not fit the stored data, or the output cannot be written.
        SweepInterrupted: After Ctrl-C or SIGTERM, if any trial had succeeded.
    """
    start_time = time.monotonic()
    study = _create_study(study_name, config, workspace, options.rerun)
    code_bundle = CodeBundle.from_config(config)
    provenance = build_provenance(study_name, study, code_bundle)
    output_directory = options.out or _get_default_directory(workspace, study, provenance)
    check_output_directory(output_directory, options.replace)
    for directory_name in ("cache", "tmp"):
        check_writable(workspace.root / directory_name)
    with Tracker(workspace, progress) as tracker:
        with _create_runner(workspace, progress, options, tracker) as runner:
            runner.run_trials(_plan_initial_trials(study, runner), study.list_trials)
        provenance = dataclasses.replace(
            provenance, seconds=round(time.monotonic() - start_time, 3), trial_results_hash=_hash_results(runner)
        )
        progress("Writing the report", 0, 0)
        with filelock.FileLock(workspace.ensure_directory("tmp") / f"{hash_json(str(output_directory))}.lock"):
            directory = _read_if_current(output_directory, provenance)
            should_render = directory is None
            if directory is None:
                artifacts = _collect_artifacts(study, runner, code_bundle, provenance.is_simulated)
                directory = _write_directory(output_directory, provenance, artifacts, options.replace)
            sweep = _summarize_sweep(directory, runner, describe_coverage(config, workspace))
            warnings = publish_sweep(directory, tracker, should_render, options.replace, lambda: sweep.report)
            sweep.warnings.extend(warnings)
    if runner.interrupted:
        raise SweepInterrupted(sweep)
    return sweep


def _create_study(study_name: str, config: BaseStudyConfig, workspace: Workspace, rerun: Sequence[str]) -> Study:
    study = import_study_module(study_name, "study").STUDY_CLASS(config, Store(workspace.store))
    check_data_hashes(study)
    study.planner = dataclasses.replace(study.planner, rerun_models=select_rerun_models(study.models, rerun))
    return study


def _get_default_directory(workspace: Workspace, study: Study, provenance: Provenance) -> Path:
    prefix = provenance.study
    if study.resolved_settings:
        prefix += f"-{make_slug(provenance.houses[0].name)}"
    return workspace.root / "results" / f"{prefix}-{provenance.id[:8]}"


def _create_runner(
    workspace: Workspace, progress: ProgressCallback, options: ExecutionOptions, tracker: Tracker
) -> TrialRunner:
    def start_cluster() -> contextlib.AbstractContextManager[None]:
        tracker.prepare_client()  # only with a cluster: it would inflate the measured times of in-process trials
        return connect_to_cluster(options.address, options.cpus, Store(workspace.store))

    has_explicit_executor = options.serial or options.address or options.cpus or is_joined()
    return TrialRunner(
        ResultCache(workspace.ensure_directory("cache")),
        None if options.serial else start_cluster,
        progress,
        allow_inline=not has_explicit_executor,
        is_remote=bool(options.address),
    )


def _plan_initial_trials(study: Study, runner: TrialRunner) -> list[Trial]:
    study.prepare_inputs(runner.get_input)
    return runner.select_new(study.list_trials({}))


def _list_results(runner: TrialRunner) -> list[TrialResult]:
    """In key order, which does not depend on the order of completion."""
    return [runner.completed_trials[key] for key in sorted(runner.completed_trials)]


def _hash_results(runner: TrialRunner) -> str:
    return hash_json([dataclasses.replace(result, log="").to_dict() for result in _list_results(runner)])


def _read_if_current(output_directory: Path, provenance: Provenance) -> SweepDirectory | None:
    """Return the stored sweep if it is complete, and has the same config, data, code and trial results."""
    with contextlib.suppress(NilmbenchError):
        directory = SweepDirectory.read(output_directory)
        stored = directory.provenance
        is_same = stored.id == provenance.id and stored.trial_results_hash == provenance.trial_results_hash
        if is_same and directory.is_complete():
            return directory
    return None


def _collect_artifacts(
    study: Study, runner: TrialRunner, code_bundle: CodeBundle, is_simulated: bool
) -> SweepArtifacts:
    """Return the study's artifacts, with the user's code, the data quality, searches, tracebacks and logs added."""
    artifacts = study.collect_results(runner.completed_trials)
    artifacts.files.update(code_bundle.files)
    for row in artifacts.rows:
        row["simulated"] = is_simulated
    channel_rows = [{"House": str(house)} | row for house in study.houses for row in build_channel_rows(house)]
    artifacts.details["quality"] = pd.DataFrame(channel_rows)
    results = _list_results(runner)
    if search_rows := _build_search_rows(results):
        artifacts.details["searches"] = pd.DataFrame(search_rows)
    if tracebacks := {result.traceback for result in results if result.traceback}:
        artifacts.files["failures.txt"] = "\n".join(sorted(tracebacks))
    for trial in runner.planned_trials:
        if log := runner.completed_trials[trial.key].log:
            artifacts.files[f"logs/{make_file_name(trial.name)}.txt"] = log
    return artifacts


def _build_search_rows(results: Sequence[TrialResult]) -> list[dict[str, object]]:
    """Return the rows of details/searches.parquet."""
    return [
        {
            "search": point.search_name,
            "parameters": json.dumps(point.parameters),
            "share": point.data_fraction,
            "score": point.score,
        }
        for result in results
        for point in result.search_points
    ]


def _write_directory(
    output_directory: Path, provenance: Provenance, artifacts: SweepArtifacts, replace: bool
) -> SweepDirectory:
    hardware = sorted({row["hardware"] for row in artifacts.rows if row["hardware"]})
    created = datetime.now(UTC).isoformat(timespec="seconds")
    provenance = dataclasses.replace(provenance, hardware=hardware, created=created)
    return SweepDirectory.write(output_directory, provenance, artifacts, replace)


def _summarize_sweep(directory: SweepDirectory, runner: TrialRunner, coverage: list[str]) -> Sweep:
    return Sweep(
        folder=directory.path,
        results=directory.results.copy(),  # the caller's edits must not reach the report
        computed=runner.computed_count,
        cached=runner.cached_count,
        failed=int((directory.results["error"].dropna() != INTERRUPTED_ERROR).sum()),
        warnings=[],
        coverage=coverage,
        cached_user_models=sorted(runner.cached_user_models),
        directory=directory,
    )
