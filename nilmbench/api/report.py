"""`report`: regenerate a sweep's report and MLflow runs from its directory, or compare several sweeps."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from nilmbench.core.config_types import ensure_list
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json
from nilmbench.core.output_directory import OutputDirectory
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.reporting.elements import Report
from nilmbench.reporting.html import render_report
from nilmbench.reporting.result_tables import build_ranking_table, select_ranked_results
from nilmbench.results.migration import read_sweep
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.sweeps.publishing import publish_sweep
from nilmbench.sweeps.report_builder import build_sweep_report
from nilmbench.tracking.tracker import Tracker


@dataclasses.dataclass(frozen=True)
class ReportResult:
    """The result of `report`: the HTML file's path, the report's content, and warnings from publishing it."""

    html: Path
    content: Report = dataclasses.field(repr=False)
    warnings: list[str]


def report(
    folder: PathLike | Sequence[PathLike],
    *more_folders: PathLike,
    out: PathLike | None = None,
    replace: bool = False,
    workspace: PathLike | None = None,
) -> ReportResult:
    """Regenerate a sweep's report, or compare several sweeps. Runs that MLflow lacks are logged to it.

    Args:
        folder: A sweep's directory, or a list of them.
        *more_folders: The directories of further sweeps to compare.
        out: The output directory. Default: the sweep's directory, or for a comparison results/comparison-HASH in the
            workspace.
        replace: Overwrite files in the output directory that nilmbench did not write.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.

    Returns:
        The path of report.html in `html`, and any `warnings`.

    Raises:
        NilmbenchError: If a directory holds no readable sweep, a compared sweep is unfinished or shares no test set
            with the others, or `out` holds a sweep or cannot be written.
    """
    resolved_workspace = Workspace.from_paths(workspace)
    paths = [*ensure_list(folder), *more_folders]
    directories = list(dict.fromkeys(Path(path).expanduser().resolve() for path in paths))
    sweeps = [read_sweep(directory) for directory in directories]
    content = _build_comparison(sweeps) if len(sweeps) > 1 else build_sweep_report(sweeps[0])
    output_directory = directories[0]
    if len(sweeps) > 1 or out:
        if out:
            output_directory = Path(out).expanduser().resolve()
        else:
            comparison_hash = hash_json(list(map(str, directories)))[:8]
            output_directory = resolved_workspace.root / "results" / f"comparison-{comparison_hash}"
        if (output_directory / "provenance.json").exists():
            raise NilmbenchError(
                f"{output_directory} holds a sweep, whose report this would replace. Choose another --out."
            )
        OutputDirectory(output_directory, "report", replace).write_files(render_report(content))
    get_report = (lambda: content) if len(sweeps) == 1 else None
    warnings = []
    with Tracker(resolved_workspace) as tracker:
        for sweep in sweeps:
            should_write_report = output_directory == sweep.path or "report.html" not in sweep.provenance.files
            warnings += publish_sweep(sweep, tracker, should_write_report, replace, get_report)
    return ReportResult(output_directory / "report.html", content, warnings)


def _describe_sweep(sweep: SweepDirectory) -> str:
    houses = " and ".join(f"{house.name} ({house.hash[:8]})" for house in sweep.provenance.houses)
    return f"{sweep.provenance.study} on {houses} under {', '.join(sweep.results['protocol'].unique())}"


def _label_results(results: pd.DataFrame, label: str) -> pd.DataFrame:
    """Tag the ranked results with the sweep's `label`, and in a suite with their task: tasks may share a test set."""
    ranked = select_ranked_results(results)
    is_in_suite = ranked["task"] == ranked.get("board")
    source = (f"{label}: " + ranked["task"]).where(is_in_suite, label)
    return ranked.assign(sweep=label, name=ranked["name"] + " [" + source + "]", id=label + ranked["id"], grid=None)


def _build_comparison(sweeps: Sequence[SweepDirectory]) -> Report:
    for sweep in sweeps:
        if interruption := sweep.describe_interruption():
            raise NilmbenchError(f"Cannot rank {sweep.path}. {interruption} Run its sweep again to resume it.")
    sweeps_by_label = {sweep.path.name: sweep for sweep in sweeps}
    if len(sweeps_by_label) < len(sweeps):
        sweeps_by_label = {str(sweep.path): sweep for sweep in sweeps}
    results = pd.concat(
        [_label_results(sweep.results, label) for label, sweep in sweeps_by_label.items()], ignore_index=True
    )
    bootstrap_samples = pd.concat(
        [sweep.read_detail("draws").add_prefix(label) for label, sweep in sweeps_by_label.items()], axis=1
    )
    is_shared = results.groupby("test_set")["sweep"].transform("nunique") > 1
    comparable_labels = set(results["sweep"][is_shared])
    incomparable_labels = [label for label in sweeps_by_label if label not in comparable_labels]
    if incomparable_labels:
        descriptions = "; ".join(f"{label}: {_describe_sweep(sweep)}" for label, sweep in sweeps_by_label.items())
        raise NilmbenchError(
            f"Cannot rank {incomparable_labels[0]} with the others: their data, labels or protocols differ. "
            f"{descriptions}."
        )
    unshared = results[~is_shared].drop_duplicates(["sweep", "task"])
    return Report(
        "Sweeps compared",
        ["Results are ranked together only where they were scored on the same test data, labels and protocol."],
        tables=[
            build_ranking_table("comparison", "Results on shared test sets", results[is_shared], bootstrap_samples)
        ],
        notes={"Not compared": [f"{row.sweep}: {row.task}" for row in unshared.itertuples()]} if len(unshared) else {},
        subtitle=", ".join(sweeps_by_label),
        command=shlex.join(["nilmbench", "report", *(str(sweep.path) for sweep in sweeps)]),
        simulated=any(sweep.provenance.is_simulated for sweep in sweeps),
    )
