"""Writes a sweep's report and logs the sweep to MLflow."""

import shlex
from collections.abc import Callable

from nilmbench.reporting.elements import Report
from nilmbench.reporting.html import render_report
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.sweeps.report_builder import build_sweep_report
from nilmbench.tracking.tracker import Tracker


def publish_sweep(
    sweep: SweepDirectory,
    tracker: Tracker,
    should_render: bool,
    replace: bool,
    get_report: Callable[[], Report] | None = None,
) -> list[str]:
    """Write the report into the sweep directory, and log the sweep to MLflow.

    Args:
        sweep: The sweep to publish.
        tracker: An entered Tracker.
        should_render: Write report.html, the tables and the figures. Otherwise only log.
        replace: Overwrite report files that the user has modified.
        get_report: Returns the sweep's report, for a caller that needs it too. Default: it is built here.

    Returns:
        Warnings. A failure of MLflow is not an error, because the directory holds all the results.
    """
    if should_render:
        report = get_report() if get_report else build_sweep_report(sweep)
        sweep.add_files(render_report(report), replace)
    if cause := tracker.log_sweep(sweep.path):
        command = shlex.join(["nilmbench", "report", str(sweep.path)])
        return [f"Logging to MLflow failed: {cause.rstrip('.')}. The results are saved. To retry, run: {command}"]
    return []
