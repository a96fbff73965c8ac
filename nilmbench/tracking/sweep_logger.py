"""Logs a sweep through MlflowClient: all metrics first, then the artifacts. Logging it again adds what is missing."""

import contextlib
import os
import shutil
from pathlib import Path, PurePosixPath

from mlflow import MlflowClient
from mlflow.entities import Run, RunInfo, RunTag

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.workspace import Workspace
from nilmbench.execution.trial import ProgressCallback
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.tracking.local_database import get_write_lock
from nilmbench.tracking.mlflow_client import get_or_create_experiment, search_all_runs
from nilmbench.tracking.mlflow_runs import (
    CONTENT_TAG,
    NOTE_TAG,
    PARENT_TAG,
    RESULT_TAG,
    SWEEP_TAG,
    RunData,
    build_parent_run,
    iter_child_runs,
)

ARTIFACTS = ("report.html", "results.parquet", "config.yaml", "provenance.json", "failures.txt", "tables", "figures")


def log_sweep(client: MlflowClient, workspace: Workspace, sweep: SweepDirectory, progress: ProgressCallback) -> None:
    """Log `sweep` as a parent run with children, in the experiment named after its study."""
    with get_write_lock(workspace):
        experiment_id = get_or_create_experiment(client, sweep.provenance.study, workspace)
        runs = search_all_runs(client, experiment_id, f"tags.`{SWEEP_TAG}` = '{sweep.provenance.id}'")
        existing_runs = {run.data.tags[RESULT_TAG]: run for run in runs}
        parent_data, parent = build_parent_run(sweep), existing_runs.pop("sweep", None)
        if parent and _is_up_to_date(parent, parent_data):
            return
        parent = parent or client.create_run(experiment_id, tags=parent_data.tags, run_name=parent_data.name)
        status = "KILLED"
        try:
            _log_run_data(client, parent.info, parent_data, parent_data.tags | {CONTENT_TAG: ""})
            models = _log_children(client, parent.info, sweep, existing_runs, progress)
            status = parent_data.status
        finally:
            _finish_run(client, parent.info, status, parent_data.seconds)
        try:
            _log_files(client, parent.info, sweep)
            for model_path, model_runs in models.items():
                _log_model(client, model_path, model_runs)
        except Exception as error:  # each artifact store raises its own types
            raise NilmbenchError(
                f"the artifacts could not be uploaded, though all metrics are there: {error}"
            ) from None
        client.set_tag(parent.info.run_id, CONTENT_TAG, parent_data.content_hash)


def _is_up_to_date(run: Run, data: RunData) -> bool:
    return run.data.tags.get(CONTENT_TAG) == data.content_hash and run.info.status == data.status


def _log_children(
    client: MlflowClient,
    parent: RunInfo,
    sweep: SweepDirectory,
    existing_runs: dict[str, Run],
    progress: ProgressCallback,
) -> dict[Path, list[RunInfo]]:
    """Return the children of each saved model. An outdated child is replaced, since parameters are immutable."""
    children = list(iter_child_runs(sweep))
    models: dict[Path, list[RunInfo]] = {}
    for index, data in enumerate(children):
        if len(children) >= 30:  # fewer take under a second
            progress("Logging to MLflow", index, len(children))
        run = existing_runs.get(data.tags[RESULT_TAG])
        if run and _is_up_to_date(run, data):
            del existing_runs[data.tags[RESULT_TAG]]
        else:
            tags = data.tags | {PARENT_TAG: parent.run_id, CONTENT_TAG: data.content_hash}
            run = client.create_run(parent.experiment_id, tags=tags, run_name=data.name)
            _log_run_data(client, run.info, data, {})
            _finish_run(client, run.info, data.status, data.seconds)
        if data.model_path and data.model_path.exists():
            models.setdefault(data.model_path, []).append(run.info)
    for outdated_run in existing_runs.values():
        client.delete_run(outdated_run.info.run_id)
    return models


def _log_run_data(client: MlflowClient, run: RunInfo, data: RunData, tags: dict[str, str]) -> None:
    client.log_batch(run.run_id, data.metrics, data.params, [RunTag(*item) for item in tags.items()], synchronous=True)
    client.log_inputs(run.run_id, data.datasets)


def _finish_run(client: MlflowClient, run: RunInfo, status: str, seconds: float) -> None:
    """The UI's Duration column then shows the time of the work, not that of logging it."""
    client.set_terminated(run.run_id, status, run.start_time + round(1000 * seconds))


def _log_files(client: MlflowClient, run: RunInfo, sweep: SweepDirectory) -> None:
    for name in map(PurePosixPath, ["provenance.json", *sweep.provenance.files]):  # never the user's own files
        if name.parts[0] in ARTIFACTS and (sweep.path / name).is_file():
            client.log_artifact(run.run_id, str(sweep.path / name), "/".join(name.parts[:-1]) or None)


def _log_model(client: MlflowClient, path: Path, runs: list[RunInfo]) -> None:
    """Upload the model to the first run. The others get hard links in a local artifact store, else a reference."""
    owner, *other_runs = runs
    upload = client.log_artifacts if path.is_dir() else client.log_artifact
    upload(owner.run_id, str(path), "model")
    for run in other_runs:
        with contextlib.suppress(ValueError, OSError):  # not a file URI, or no support for hard links
            source, target = Path.from_uri(owner.artifact_uri) / "model", Path.from_uri(run.artifact_uri) / "model"
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target, copy_function=os.link)
            continue
        url = f"#/experiments/{owner.experiment_id}/runs/{owner.run_id}/artifacts/model"
        note = RunTag(NOTE_TAG, f"[The model]({url}) is shared with another result.")
        client.log_batch(run.run_id, tags=[RunTag("model", f"runs:/{owner.run_id}/model"), note], synchronous=True)
