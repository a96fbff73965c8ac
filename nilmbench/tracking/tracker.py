"""The entry point for logging sweeps. It defers the import of MLflow, which takes seconds."""

import contextlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from nilmbench.core.workspace import Workspace
from nilmbench.execution.trial import ProgressCallback
from nilmbench.results.sweep_directory import SweepDirectory

DEFAULT_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # it would print a traceback for each database error that it raises
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # an unreachable server must not delay the results
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SQLALCHEMYSTORE_POOL_RECYCLE": "1",  # seconds: a pooled connection may refer to a deleted database file
}


class Tracker(contextlib.ExitStack):
    """A context in which sweeps can be logged. It restores the caller's MLflow settings on exit."""

    def __init__(self, workspace: Workspace, progress: ProgressCallback = lambda *args: None) -> None:
        super().__init__()
        self._workspace, self._progress = workspace, progress
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="mlflow")

    def __enter__(self) -> Self:
        for name in DEFAULT_ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = DEFAULT_ENVIRONMENT[name]
            self.callback(os.environ.pop, name, None)
        logger = logging.getLogger("mlflow")  # MLFLOW_LOGGING_LEVEL is read only on import
        self.callback(logger.setLevel, logger.level)
        logger.setLevel(os.environ["MLFLOW_LOGGING_LEVEL"].upper())
        self.enter_context(self._executor)
        return self

    def prepare_client(self) -> None:
        """Import MLflow and prepare the database in a thread. An error there recurs in `log_sweep`."""
        self._executor.submit(self._open_client)

    def _open_client(self) -> object:
        from nilmbench.tracking.mlflow_client import open_client

        return open_client(self._workspace)

    def log_sweep(self, directory: Path) -> str | None:
        """Log whatever MLflow lacks of the sweep in `directory`. Return the cause if that fails, else None."""
        self._executor.shutdown()  # waits for `prepare_client`
        from nilmbench.tracking.sweep_logger import log_sweep

        try:
            log_sweep(self._open_client(), self._workspace, SweepDirectory.read(directory), self._progress)
        except Exception as error:  # database drivers and artifact stores raise their own types
            return " ".join(str(error).split())[:800] or type(error).__name__
        return None
