"""Sweeps in MLflow: the contents of the runs, failed uploads, and moved, shared, outdated or damaged databases."""

import os
import shutil
import sqlite3
import tarfile
import time
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import sqlalchemy
from alembic import command
from alembic.config import Config
from conftest import ROOT, run_cli

from nilmbench.core.workspace import Workspace
from nilmbench.results.provenance import HouseProvenance, Provenance
from nilmbench.results.sweep_directory import SweepArtifacts, SweepDirectory
from nilmbench.tracking.mlflow_client import open_client
from nilmbench.tracking.mlflow_runs import NOTE_TAG, PARENT_TAG, RESULT_TAG, SWEEP_TAG
from nilmbench.tracking.tracker import Tracker

HOUSES = [HouseProvenance(f"home house {number}", "training", f"h{number}", "/s") for number in (1, 2, 3)]
LONG_COMMAND = "nilmbench sweep --set " + "x" * 500


def write_sweep(directory, errors=(None, None), sweep_id="one"):
    shared = {"name": "net", "seed": 0, "dataset": "home", "period": 60.0, "parameters": '{"depth?": 4}'}
    rows = [
        shared | {"id": f"r{house}", "task": "unseen", "appliance": "kettle", "house": house, "protocol": protocol}
        | {"accuracy": house / 4, "seconds": 2.0, "artifact": "models/net", "error": error}
        for house, protocol, error in zip((2, 3), ("paper", "blind"), errors, strict=True)
    ]  # fmt: skip
    provenance = Provenance(
        id=sweep_id,
        study="study",
        config={"seeds": [0]},
        command=LONG_COMMAND,
        houses=HOUSES,
        parameter_columns=["seed", "protocol"],
        is_simulated=True,
        seconds=90,
        created="2024-03-01T12:00Z",
    )
    curves = pd.DataFrame({"id": "r2", "epoch": [1, 2], "loss": [0.5, 0.25]})
    files = {"models/net/model.json": "{}", "models/net/more/weights": b"123", "tables/a.csv": "a"}
    metadata = {"parent_metrics": {"steps/f1": [0.9, None, 0.3], "gap": 0.6}, "parent_note": "Three steps."}
    return SweepDirectory.write(directory, provenance, SweepArtifacts(rows, {"curves": curves}, files, metadata)).path


def log_sweep(directory, workspace):
    with Tracker(workspace) as tracker:
        return tracker.log_sweep(directory)


def read_runs(workspace, sweep_id="one"):
    client = open_client(workspace)
    experiment_id = client.get_experiment_by_name("study").experiment_id
    runs = client.search_runs([experiment_id], f"tags.`{SWEEP_TAG}` = '{sweep_id}'")
    runs_by_result = {run.data.tags[RESULT_TAG]: run for run in runs}
    assert len(runs_by_result) == len(runs)
    return client, runs_by_result


def get_statuses(workspace):
    return {key: run.info.status for key, run in read_runs(workspace)[1].items()}


def get_history(client, run, key):
    return [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)]


def get_artifact_path(client, run, name):
    return Path(client.download_artifacts(run.info.run_id, name))


@pytest.fixture
def workspace(tmp_path):
    return Workspace.from_paths(tmp_path / "workspace")


@pytest.fixture
def sweep_directory(tmp_path):
    return write_sweep(tmp_path / "sweep")


def test_child_run_has_parameters_metrics_and_model(workspace, sweep_directory):
    environment = dict(os.environ)
    assert log_sweep(sweep_directory, workspace) is None and dict(os.environ) == environment
    client, runs = read_runs(workspace)
    run = runs["r3"]
    assert run.info.run_name == "net | unseen, kettle, home house 3, 60 s | seed 0 (simulated)"
    assert run.data.params.items() >= {"dataset": "home", "house": "3", "period": "60", "own.depth_": "4"}.items()
    assert run.data.metrics == {"blind/accuracy": 0.75, "seconds": 2}
    assert run.info.end_time - run.info.start_time == 2000
    assert get_history(client, runs["r2"], "epoch_loss") == [(1, 0.5), (2, 0.25)]
    assert [(item.dataset.name, item.tags[0].value) for item in run.inputs.dataset_inputs] == [("home house 3", "test")]
    first, second = workspace.root.rglob("weights")
    assert get_artifact_path(client, run, "model/more/weights").read_bytes() == b"123" and first.samefile(second)


def test_shared_model_is_referenced_without_hard_links(workspace, sweep_directory, monkeypatch):
    link = os.link

    def create_link_except_for_artifacts(source, target, **options):
        if "artifacts" in Path(target).parts:
            raise PermissionError
        link(source, target, **options)

    monkeypatch.setattr(os, "link", create_link_except_for_artifacts)
    assert log_sweep(sweep_directory, workspace) is None
    runs = read_runs(workspace)[1]
    assert runs["r3"].data.tags["model"] == f"runs:/{runs['r2'].info.run_id}/model"
    assert len(list(workspace.root.rglob("weights"))) == 1


def test_parent_run_has_test_houses_duration_and_study_metrics(workspace, sweep_directory):
    (sweep_directory / "tables" / "private.csv").write_text("the user's")
    assert log_sweep(sweep_directory, workspace) is None
    client, runs = read_runs(workspace)
    parent = runs["sweep"]
    assert parent.info.run_name == "study on home house 2, home house 3 (simulated)"
    assert parent.info.end_time - parent.info.start_time == 90_000
    assert parent.data.tags[NOTE_TAG].startswith("Three steps.") and len(parent.data.tags[NOTE_TAG]) < 120
    assert parent.data.tags["nilmbench.command"] == LONG_COMMAND
    assert get_history(client, parent, "steps/f1") == [(0, 0.9), (2, 0.3)] and parent.data.metrics["gap"] == 0.6
    assert [item.path for item in client.list_artifacts(parent.info.run_id, "tables")] == ["tables/a.csv"]


def test_statuses_follow_interruption_failure_and_resumption(workspace, tmp_path):
    finished_run_ids = set()
    for error, expected in (
        ("interrupted", {"sweep": "KILLED", "r2": "FINISHED"}),
        ("broken", {"sweep": "FAILED", "r2": "FINISHED", "r3": "FAILED"}),
        (None, dict.fromkeys(["sweep", "r2", "r3"], "FINISHED")),
    ):
        assert log_sweep(write_sweep(tmp_path / "sweep", (None, error)), workspace) is None
        assert get_statuses(workspace) == expected
        runs = read_runs(workspace)[1]
        finished_run_ids.add(runs["r2"].info.run_id)
        is_interrupted = error == "interrupted"
        assert runs["sweep"].data.tags[NOTE_TAG].startswith("Interrupted: 1 of 2 finished") == is_interrupted
        assert ("gap" in runs["sweep"].data.metrics) != is_interrupted
    assert len(finished_run_ids) == 1 and "error" not in runs["r3"].data.tags


def test_failed_upload_keeps_metrics_and_is_retried(workspace, sweep_directory):
    (blocker := workspace.ensure_directory("mlflow") / "artifacts").touch()
    assert "all metrics are there" in log_sweep(sweep_directory, workspace)
    assert get_statuses(workspace) == dict.fromkeys(["sweep", "r2", "r3"], "FINISHED")
    assert read_runs(workspace)[1]["r3"].data.metrics["blind/accuracy"] == 0.75
    blocker.unlink()
    assert log_sweep(sweep_directory, workspace) is None
    client, runs = read_runs(workspace)
    assert get_artifact_path(client, runs["r3"], "model/model.json").read_text() == "{}"
    assert get_artifact_path(client, runs["sweep"], "tables/a.csv").read_text() == "a"
    assert get_history(client, runs["sweep"], "gap") == [(0, 0.6)]


@pytest.mark.parametrize("has_root", [False, True])
def test_shared_tracking_uri_requires_artifact_root(workspace, sweep_directory, tmp_path, monkeypatch, has_root):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", open_client(Workspace.from_paths(tmp_path / "database")).tracking_uri)
    if has_root:
        monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(tmp_path / "shared"))
    assert log_sweep(sweep_directory, workspace) is None
    files_before = set(workspace.root.rglob("*"))
    cause = log_sweep(write_sweep(tmp_path / "later", sweep_id="two"), Workspace.from_paths(tmp_path / "second"))
    assert set(workspace.root.rglob("*")) == files_before
    if has_root:
        assert cause is None and len(list((tmp_path / "shared").rglob("a.csv"))) == 2
    else:
        assert "MLFLOW_DEFAULT_ARTIFACT_ROOT" in cause and not read_runs(workspace, "two")[1]


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_artifacts_follow_moved_or_copied_workspace(workspace, sweep_directory, tmp_path, transfer):
    new_workspace = Workspace.from_paths(tmp_path / "why? 100%20é #1")
    log_sweep(sweep_directory, workspace)
    client, old_runs = read_runs(workspace)
    client.set_tag(old_runs["r2"].info.run_id, "remark", "the user's")
    transfer(workspace.root, new_workspace.root)
    old_files = set(workspace.root.rglob("*"))
    assert log_sweep(write_sweep(tmp_path / "later", sweep_id="two"), new_workspace) is None
    assert set(workspace.root.rglob("*")) == old_files and workspace.root.exists() == (transfer is shutil.copytree)
    shutil.rmtree(workspace.root, ignore_errors=True)
    client, runs = read_runs(new_workspace)
    assert {experiment.name for experiment in client.search_experiments()} == {"Default", "study"}
    for key, old in old_runs.items():
        new = runs[key]
        assert (new.data.params, new.data.metrics) == (old.data.params, old.data.metrics)
        assert (new.info.run_name, new.info.end_time) == (old.info.run_name, old.info.end_time)
        assert len(new.inputs.dataset_inputs) == len(old.inputs.dataset_inputs)
    assert runs["r2"].data.tags.items() >= {"remark": "the user's", PARENT_TAG: runs["sweep"].info.run_id}.items()
    assert get_history(client, runs["r2"], "epoch_loss") == [(1, 0.5), (2, 0.25)]
    assert get_artifact_path(client, runs["r3"], "model/model.json").read_text() == "{}"


def test_deleted_experiment_of_moved_workspace_is_restored(workspace, sweep_directory, tmp_path):
    log_sweep(sweep_directory, old_workspace := Workspace.from_paths(tmp_path / "old"))
    client, runs = read_runs(old_workspace)
    client.delete_experiment(runs["sweep"].info.experiment_id)
    shutil.move(old_workspace.root, workspace.root)
    assert log_sweep(sweep_directory, workspace) is None
    client, runs = read_runs(workspace)
    assert get_artifact_path(client, runs["sweep"], "tables/a.csv").read_text() == "a"


def test_database_of_the_previous_release_opens_and_is_up_to_date(workspace, sweep_directory):
    """The archive holds the sweep of `write_sweep`, as the previous release logged it with SQL in another directory."""
    with tarfile.open(ROOT / "tests" / "compatibility" / "mlflow_workspace.tar.xz") as archive:
        archive.extractall(workspace.root)
    client, runs = read_runs(workspace)
    assert runs["r3"].data.metrics == {"blind/accuracy": 0.75, "seconds": 2}
    assert get_artifact_path(client, runs["r3"], "model/more/weights").read_bytes() == b"123"
    run_infos = {key: run.info for key, run in runs.items()}
    assert log_sweep(sweep_directory, workspace) is None
    assert {key: run.info for key, run in read_runs(workspace)[1].items()} == run_infos


def test_outdated_schema_is_backed_up_and_migrated(workspace, sweep_directory, tmp_path):
    log_sweep(sweep_directory, old_workspace := Workspace.from_paths(tmp_path / "old"))
    shutil.move(old_workspace.root, workspace.root)  # MLflow checks a URI's schema once in a process
    path = workspace.root / "mlflow" / "mlflow.db"
    config = Config()
    config.set_main_option("script_location", str(Path(mlflow.__file__).parent / "store" / "db_migrations"))
    with sqlalchemy.create_engine(f"sqlite:///{path}", poolclass=sqlalchemy.NullPool).begin() as connection:
        config.attributes["connection"] = connection
        command.downgrade(config, "-1")
    outdated_bytes = path.read_bytes()
    assert len(read_runs(workspace)[1]) == 3
    assert [backup.read_bytes() for backup in path.parent.glob("*.backup")] == [outdated_bytes]


@pytest.mark.parametrize("damage", ["truncated", "text", "another database"])
def test_damaged_database_is_named_and_left_unchanged(workspace, sweep_directory, tmp_path, damage):
    open_client(Workspace.from_paths(tmp_path / "intact"))
    path = workspace.ensure_directory("mlflow") / "mlflow.db"
    intact_bytes = (tmp_path / "intact/mlflow/mlflow.db").read_bytes()
    path.write_bytes({"truncated": intact_bytes[:300_000], "text": b"notes" * 100}.get(damage, b""))
    if damage == "another database":
        sqlite3.connect(path, isolation_level=None).execute("CREATE TABLE mine (a)").connection.close()
    damaged_bytes = path.read_bytes()
    assert f"{path} is damaged" in log_sweep(sweep_directory, workspace) and path.read_bytes() == damaged_bytes
    if damage == "truncated":
        assert "Move it away" in run_cli("ui", "--port", 1, "--workspace", workspace.root, check=False).stderr
    path.unlink()
    assert log_sweep(sweep_directory, workspace) is None and len(read_runs(workspace)[1]) == 3


def test_deleted_workspace_is_recreated_in_the_same_process(workspace, sweep_directory):
    for _ in range(2):
        assert log_sweep(sweep_directory, workspace) is None
        assert len(list(workspace.root.rglob("a.csv"))) == 1
        shutil.rmtree(workspace.root)
        time.sleep(1.1)  # MLFLOW_SQLALCHEMYSTORE_POOL_RECYCLE
