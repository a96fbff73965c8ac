"""The commands that run studies and report on them."""

import contextlib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import nilmbench
from nilmbench.cli.options import (
    AddressOption,
    HouseOption,
    OptionalPath,
    OptionalText,
    OptionalTexts,
    ReplaceOption,
    StoreOption,
    WorkspaceOption,
    build_argument,
    build_option,
)
from nilmbench.cli.output import print_next_command, show_table
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.workspace import Workspace
from nilmbench.reporting.terminal import print_message
from nilmbench.studies import registry

if TYPE_CHECKING:
    from nilmbench.reporting.elements import Report
    from nilmbench.results.sweep_directory import SweepDirectory
    from nilmbench.sweeps.pipeline import Sweep
    from nilmbench.tasks.config import BaseStudyConfig

MAX_PRINTED_MODELS = 6
MAX_PRINTED_ERRORS = 5


def run_demo(
    cnn: Annotated[bool, typer.Option(help="Also run a small CNN grid, which downloads 14 MB of weights.")] = True,
    replace: ReplaceOption = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Run convert, sweep and report on a simulated house."""
    from nilmbench.api import demo

    for sweep in demo.run_demo(workspace, cnn, replace):
        _print_sweep(sweep, include_tables=False)
    print_next_command("convert", "YOUR_DATA", workspace=workspace)


def list_studies(
    name: Annotated[
        OptionalText, build_argument("[NAME]", "Print this study as YAML.", autocompletion=registry.list_studies)
    ] = None,
) -> None:
    """List the studies, their models and the suites, or print one to edit.

    \b
    nilmbench studies redd-opm > mine.yaml
    """
    from nilmbench.core.config_types import match_choice

    if name:
        print(registry.read_study_template(match_choice("study", registry.list_studies(), name)), end="")
    else:
        _print_studies()
        print_next_command("studies", "NAME")


def run_sweep(
    study: Annotated[
        str,
        build_option(
            "--study",
            "NAME|FILE.yaml",
            "A built-in study (see `nilmbench studies`) or a study file.",
            autocompletion=registry.list_studies,
        ),
    ],
    dataset: Annotated[
        OptionalText, build_option("--dataset", "NAME", "The stored dataset. Default: the study's, or the only one.")
    ] = None,
    house: HouseOption = None,
    set: Annotated[
        OptionalTexts, build_option("--set", "KEY=VALUE", "Override a key of the study. VALUE is YAML. Repeatable.")
    ] = None,
    out: Annotated[
        OptionalPath, build_option("--out", "DIR", "The output directory. Default: one in the workspace.")
    ] = None,
    dry_run: Annotated[
        bool, build_option("--dry-run", None, "Check the config and the data, and list the trials.")
    ] = False,
    replace: ReplaceOption = False,
    rerun: Annotated[
        OptionalTexts, build_option("--rerun", "MODEL", "Ignore this model's cache entries. Repeatable.")
    ] = None,
    serial: Annotated[bool, build_option("--serial", None, "Run the trials in this process, for a debugger.")] = False,
    cpus: Annotated[
        int | None, build_option("--cpus", "N", "The number of CPUs of the local cluster. Default: all.", min=1)
    ] = None,
    address: AddressOption = None,
    store: StoreOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Run a study. Finished trials come from the cache, so rerunning the command resumes it.

    \b
    nilmbench sweep --study redd-opm --set 'models=[KNN,RF]'
    nilmbench sweep --study disaggregate --set 'models=[context,mine.py:Model]'
    """
    from nilmbench.sweeps.config_loader import load_config, parse_settings

    settings = parse_settings(set or ())
    if not dry_run:  # a dry run prints the coverage below its list of trials
        selection = {key: value for key, value in (("dataset", dataset), ("house", house)) if value is not None}
        _, config = load_config(study, settings | selection)
        _print_coverage(config, Workspace.from_paths(workspace, store))
    try:
        sweep = nilmbench.sweep(
            study,
            dataset=dataset,
            house=house,
            set=settings,
            out=out,
            dry_run=dry_run,
            replace=replace,
            rerun=rerun,
            serial=serial,
            cpus=cpus,
            address=address,
            store=store,
            workspace=workspace,
        )
    except KeyboardInterrupt as interrupt:
        if partial_sweep := getattr(interrupt, "sweep", None):
            with contextlib.suppress(NilmbenchError):  # results failed, but the exit status must be the interrupt's
                _print_sweep(partial_sweep)
        raise
    if dry_run:
        _print_trials(sweep)
    else:
        _print_sweep(sweep)
        print_next_command("ui", workspace=workspace)


def run_report(
    directories: Annotated[list[Path], build_argument("DIR...", "One sweep directory, or several to compare.")],
    out: Annotated[
        OptionalPath,
        build_option("--out", "DIR", "The output directory. Default: the sweep's, or a new one for a comparison."),
    ] = None,
    replace: ReplaceOption = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Regenerate a sweep's report and log it to MLflow, or compare several sweeps."""
    result = nilmbench.report(directories, out=out, replace=replace, workspace=workspace)
    _print_report(result.content, include_tables=True)
    print_message(f"\nReport: {result.html}")
    _print_warnings(result.warnings)
    print_next_command("ui", workspace=workspace)


def _print_studies() -> None:
    for name in registry.STUDY_PACKAGES:
        model_names = ", ".join(registry.import_study_module(name, "config").list_model_names())
        print_message(f"{name}\n  {registry.get_study_description(name)}\n  Models: {model_names}, or your own")
    print_message("\nSuites on the public datasets, for the models of disaggregate:", "bold")
    for name in registry.list_suites():
        print_message(f"{name}\n  {registry.get_study_description(name)}")


def _print_coverage(config: BaseStudyConfig, workspace: Workspace) -> None:
    if getattr(config, "tasks", None):
        from nilmbench.sweeps.pipeline import describe_coverage

        for line in describe_coverage(config, workspace):
            print_message(line)


def _print_report(report: Report, include_tables: bool) -> None:
    """Print the headline table and the findings, after the other terminal tables if `include_tables` is true."""
    tables = [table for table in report.tables if table.show_in_terminal] if include_tables else []
    for table in (*tables, report.headline):
        if table and len(table.frame):
            show_table(table, report.format_caption(table))
    print_message("\nSIMULATED DATA: these scores say nothing about real homes." if report.simulated else "")
    print_message("\n".join(report.findings))


def _print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        print_message(f"Warning: {warning}", error=True)


def _print_trials(sweep: Sweep) -> None:
    trials = [f"{row.trial} (cached)" if row.cached else row.trial for row in sweep.results.itertuples()]
    print_message("\n".join(trials))
    for line in sweep.coverage:
        print_message(line)
    print_message(f"{len(trials)} trials, {sweep.cached} of them cached. Next: the same command without --dry-run.")


def _print_sweep(sweep: Sweep, include_tables: bool = True) -> None:
    """Print a finished sweep, and then raise NilmbenchError if any result failed."""
    assert sweep.folder and sweep.directory and sweep.report
    _print_report(sweep.report, include_tables)
    report_path = sweep.folder / "report.html"
    print_message(f"\nTrials: {sweep.computed} computed, {sweep.cached} cached. Report: {report_path}")
    if sweep.cached_user_models:
        model_names = ", ".join(sweep.cached_user_models)
        print_message(f"Your models with results from the cache: {model_names}. --rerun MODEL trains one again.")
    _print_saved_models(sweep.directory)
    _print_warnings(sweep.warnings)
    if sweep.failed:
        failures = sweep.results.dropna(subset="error").drop_duplicates("error")[:MAX_PRINTED_ERRORS]
        details = "".join(f"\n  {row.name} ({row.task}): {row.error}" for row in failures.itertuples())
        raise NilmbenchError(
            f"{sweep.failed} of {len(sweep.results)} results failed. The same command retries them.{details}"
        )


def _print_saved_models(directory: SweepDirectory) -> None:
    results = directory.results
    zero_models = set(results.loc[results["model"] == "zero", "artifact"])
    if current_models := _format_model_names(directory.provenance.files, zero_models):
        print_message(f"Models for `nilmbench predict`, in {directory.path / 'models'}: {current_models}")
    if earlier_models := _format_model_names(directory.provenance.earlier_model_files, zero_models):
        print_message(f"Kept there from an earlier sweep, because this one had failures: {earlier_models}")


def _format_model_names(files: Iterable[str], excluded_directories: Container[str]) -> str:
    """Return the names of the saved models among `files`, whose paths are relative to the sweep directory."""
    names = [file.split("/")[1] for file in files if file.endswith("/model.json")]
    names = [name for name in names if f"models/{name}" not in excluded_directories]
    text = ", ".join(names[:MAX_PRINTED_MODELS])
    if len(names) > MAX_PRINTED_MODELS:
        text += f" and {len(names) - MAX_PRINTED_MODELS} more"
    return text
