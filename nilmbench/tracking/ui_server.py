"""Serves the MLflow UI for the workspace's database."""

import os
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.workspace import Workspace
from nilmbench.tracking.tracker import Tracker

SERVER_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_MODEL_CATALOG_URI": "",  # else it downloads a price list of language models
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # else it starts eight idle processes
}


def serve_ui(workspace: Workspace, port: int, show_url: Callable[[str, str], None]) -> NoReturn:
    """Call `show_url(name, url)` for each experiment, then replace this process with `mlflow server` on loopback."""
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise NilmbenchError(f"Port {port} is in use. Choose another with --port.")
    with Tracker(workspace):
        from nilmbench.tracking.local_database import get_artifact_root
        from nilmbench.tracking.mlflow_client import open_local_client

        client = open_local_client(workspace)
    for experiment in client.search_experiments(filter_string="name != 'Default'"):
        route = f"experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"  # else the GenAI view
        show_url(experiment.name, f"http://127.0.0.1:{port}/#/{route}")
    command = [sys.executable, "-P", "-m", "mlflow", "server", f"--backend-store-uri={client.tracking_uri}"]
    command += ["--no-serve-artifacts", f"--default-artifact-root={get_artifact_root(workspace).as_uri()}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
    # Its lifespan handler only serves MLflow's assistant, and prints a traceback on Ctrl-C.
    command += ["--uvicorn-opts=--log-level warning --lifespan off"]
    os.execve(sys.executable, command, SERVER_ENVIRONMENT | dict(os.environ))
