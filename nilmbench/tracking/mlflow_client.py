"""Opens the MLflow client, and keeps each experiment's artifacts in the workspace that logs them."""

import os

from mlflow import MlflowClient
from mlflow.entities import Experiment, Param, Run

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.workspace import Workspace
from nilmbench.tracking.local_database import get_artifact_root, get_write_lock, prepare_database
from nilmbench.tracking.mlflow_runs import PARENT_TAG

EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
ORIGINAL_RUN_TAG = "nilmbench.original_run"


def open_client(workspace: Workspace) -> MlflowClient:
    """Return a client for MLFLOW_TRACKING_URI if that is set, else for the workspace's database."""
    if tracking_uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return MlflowClient(tracking_uri)
    return open_local_client(workspace)


def open_local_client(workspace: Workspace) -> MlflowClient:
    """Return a client for the workspace's database, after updating it if the workspace was moved or copied."""
    client = MlflowClient(prepare_database(workspace))
    with get_write_lock(workspace):
        for experiment in client.search_experiments():
            if _is_in_other_workspace(experiment, workspace):
                _move_experiment(client, experiment, workspace)
    return client


def get_or_create_experiment(client: MlflowClient, name: str, workspace: Workspace) -> str:
    """Return the id of the experiment `name`. Raise NilmbenchError if its artifacts go to another workspace."""
    experiment = client.get_experiment_by_name(name)
    is_server = client.tracking_uri.startswith(("http", "databricks"))  # a server has its own artifact root
    is_shared = bool(os.environ.get("MLFLOW_TRACKING_URI"))
    if experiment is None:
        if is_server:
            return client.create_experiment(name, tags=EXPERIMENT_TAGS)
        location = os.environ.get("MLFLOW_DEFAULT_ARTIFACT_ROOT") if is_shared else None
        return client.create_experiment(name, location or get_artifact_root(workspace).as_uri(), EXPERIMENT_TAGS)
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    if is_server or not _is_in_other_workspace(experiment, workspace):
        return experiment.experiment_id
    if not is_shared:  # it was deleted when the workspace was moved
        return _move_experiment(client, experiment, workspace)
    raise NilmbenchError(
        f"experiment '{name}' stores its artifacts in another workspace, {experiment.artifact_location}. To share "
        "MLFLOW_TRACKING_URI, rename that experiment and set MLFLOW_DEFAULT_ARTIFACT_ROOT to a shared location"
    )


def search_all_runs(client: MlflowClient, experiment_id: str, filter_string: str = "") -> list[Run]:
    """Return the matching runs from every page of results."""
    page = client.search_runs([experiment_id], filter_string)
    runs = list(page)
    while page.token:
        page = client.search_runs([experiment_id], filter_string, page_token=page.token)
        runs += page
    return runs


def _is_in_other_workspace(experiment: Experiment, workspace: Workspace) -> bool:
    location = experiment.artifact_location
    is_workspace = location.startswith("file:") and location.endswith("/mlflow/artifacts")
    return is_workspace and location != get_artifact_root(workspace).as_uri()


def _move_experiment(client: MlflowClient, source: Experiment, workspace: Workspace) -> str:
    """Replace `source` with a copy, and return its id: artifact locations are absolute and immutable. Resumable."""
    artifact_root, suffix = get_artifact_root(workspace), f" (moved, {source.experiment_id})"
    name = source.name.removesuffix(suffix)
    client.rename_experiment(source.experiment_id, name + suffix)
    target_id = get_or_create_experiment(client, name, workspace)
    for key, value in source.tags.items():
        client.set_experiment_tag(target_id, key, value)
    new_ids = {run.data.tags.get(ORIGINAL_RUN_TAG): run.info.run_id for run in search_all_runs(client, target_id)}
    for run in sorted(search_all_runs(client, source.experiment_id), key=lambda run: PARENT_TAG in run.data.tags):
        old_id, tags = run.info.run_id, run.data.tags | {ORIGINAL_RUN_TAG: run.info.run_id}
        if PARENT_TAG in tags and tags[PARENT_TAG] in new_ids:
            tags[PARENT_TAG] = new_ids[tags[PARENT_TAG]]
        if old_id not in new_ids:
            new_ids[old_id] = client.create_run(target_id, run.info.start_time, tags).info.run_id
        metrics = [point for key in run.data.metrics for point in client.get_metric_history(old_id, key)]
        client.log_batch(new_ids[old_id], metrics, [Param(*item) for item in run.data.params.items()])
        client.log_inputs(new_ids[old_id], client.get_run(old_id).inputs.dataset_inputs)
        client.set_terminated(new_ids[old_id], run.info.status, run.info.end_time)
        if (artifact_root / old_id).exists():
            (artifact_root / old_id).rename(artifact_root / new_ids[old_id])
    client.delete_experiment(source.experiment_id)
    return target_id
