"""Ctrl-C during a sweep of each study: the terminal, the report and MLflow."""

import os
import shutil
import signal

import pandas as pd
import pytest
import typer
from conftest import SMALL_CNN

import nilmbench
from nilmbench import cli
from nilmbench.core.workspace import Workspace
from nilmbench.core.yaml_io import to_yaml
from nilmbench.execution.cache import ResultCache
from nilmbench.tracking.mlflow_client import open_client

STUDIES = {
    "disaggregate": {"dataset": "home", "house": 1, "models": ["mean", "co"]},
    "redd-opm": {"dataset": "home", "house": 1, "models": ["NB", "CART"], "thresholds": [0], "protocols": ["paper"]},
    "cnn-grid": SMALL_CNN | {"dataset": "ukdale", "heads": [1, 2], "save_images": False},
}


def schedule_interrupt(monkeypatch, trial_count):
    """Send SIGINT to this process when the result of trial number `trial_count` + 1 is about to be cached."""
    put, trial_keys = ResultCache.put, []

    def store_or_interrupt(cache, key, result, replace=False):
        if result.hardware:  # a trial's result, not an input
            trial_keys.append(key)
            if len(trial_keys) > trial_count:
                os.kill(os.getpid(), signal.SIGINT)
        return put(cache, key, result, replace)

    monkeypatch.setattr(ResultCache, "put", store_or_interrupt)


@pytest.mark.parametrize("study", STUDIES)
def test_interrupted_sweep_is_reported_first_and_unranked(study, populated_workspace, tmp_path, monkeypatch, capsys):
    (config := tmp_path / "study.yaml").write_text(to_yaml({"extends": study} | STUDIES[study]))
    output_directory, workspace = tmp_path / "out", Workspace.from_paths(tmp_path / "workspace")
    arguments = [
        "sweep",
        "--study",
        config,
        "--serial",
        "--out",
        output_directory,
        "--store",
        populated_workspace / "store",
    ]
    arguments += ["--workspace", workspace.root]
    schedule_interrupt(monkeypatch, 3 if study == "cnn-grid" else 2)
    assert typer.main.get_command(cli.app).main(list(map(str, arguments)), standalone_mode=False) == 130

    results = pd.read_parquet(output_directory / "results.parquet")
    assert set(results["error"].dropna()) == {"interrupted"}
    assert results["error"][results["model"] == "ensemble"].notna().all()
    finished_count = results["error"].isna().sum()
    expected = f"Interrupted: {finished_count} of {len(results)} finished."
    printed, html = capsys.readouterr().out, (output_directory / "report.html").read_text()
    first_line = next(line for line in printed.splitlines() if line and not line.startswith("SIMULATED"))
    assert finished_count and first_line.startswith(expected) and f'<div class="finding"><p>{expected}' in html
    assert "failed" not in printed and ">failed<" not in html
    assert {path.stem for path in (output_directory / "tables").iterdir()} == {"finished", "quality"}
    assert len(pd.read_csv(output_directory / "tables" / "finished.csv")) == finished_count

    client = open_client(workspace)
    runs = client.search_runs([client.get_experiment_by_name(study).experiment_id])
    assert sorted(run.info.status for run in runs) == ["FINISHED"] * finished_count + ["KILLED"]
    copy = shutil.copytree(output_directory, tmp_path / "copy")
    with pytest.raises(nilmbench.NilmbenchError, match=f"Cannot rank .*{expected}"):
        nilmbench.report(output_directory, copy, workspace=workspace.root)
