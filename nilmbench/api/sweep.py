"""`sweep`: run a study and write its results directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.sweeps.config_loader import load_config

if TYPE_CHECKING:
    from nilmbench.sweeps.pipeline import Sweep


def sweep(
    study: PathLike,
    dataset: str | None = None,
    house: int | None = None,
    *,
    set: Mapping[str, object] | None = None,
    out: PathLike | None = None,
    address: str | None = None,
    cpus: int | None = None,
    serial: bool = False,
    dry_run: bool = False,
    replace: bool = False,
    rerun: str | Sequence[str] | None = None,
    progress: bool = True,
    workspace: PathLike | None = None,
    store: PathLike | None = None,
    **overrides: object,
) -> "Sweep":  # noqa: UP037 (else `inspect.signature` fails on a name that is imported late)
    """Run a study. Cached trials are reused. A failed trial does not raise: its rows have an `error`.

    Args:
        study: The name of a built-in study, or the path of a study's YAML file.
        dataset: The stored dataset to use, in place of the study's.
        house: The house number, in place of the study's.
        set: Overrides of the study's keys, as a mapping.
        out: The output directory. Default: a directory under the workspace's results/.
        address: The Ray cluster to run on. Default: the one that this process has joined, else a new local one.
        cpus: The CPU count of the local cluster. Default: all.
        serial: Run the trials in this process, without Ray. It excludes `address` and `cpus`.
        dry_run: List the trials and which of them are cached, and run nothing.
        replace: Overwrite files in the output directory that nilmbench did not write, or that were edited.
        rerun: The names of the models or grids whose cache entries are ignored and replaced.
        progress: Show progress on the terminal.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.
        store: The store's directory or S3 URL. Default: $NILMBENCH_STORE, else the workspace's store.
        **overrides: Overrides of the study's keys, such as `models=["KNN", my_model]`. They take precedence over `set`.

    Returns:
        The output directory in `folder`, the `results` DataFrame, the trial counts `computed`, `cached` and `failed`,
        `cached_user_models` and `warnings`. After a dry run, `folder` is None and `results` lists the trials.

    Raises:
        NilmbenchError: If the config is invalid, its data is not stored, or the cluster or `out` cannot be used.
        KeyboardInterrupt: On Ctrl-C, after the finished results are written. Its `sweep` attribute holds them.
    """
    house_selection = {key: value for key, value in (("dataset", dataset), ("house", house)) if value is not None}
    if serial and (address or cpus):
        raise NilmbenchError("--serial runs in this process, so it cannot go with --address or --cpus.")
    name, config = load_config(study, {**(set or {}), **overrides, **house_selection})

    # These imports are slow, so they follow the validation of the config.
    from nilmbench.reporting.terminal import show_progress
    from nilmbench.sweeps.pipeline import ExecutionOptions, list_planned_trials, run_sweep

    rerun_names = [rerun] if isinstance(rerun, str) else list(rerun or ())
    resolved_workspace = Workspace.from_paths(workspace, store)
    with show_progress(progress, live=not serial) as report_progress:
        if dry_run:
            return list_planned_trials(name, config, resolved_workspace, report_progress, rerun_names)
        output_directory = Path(out).expanduser().resolve() if out else None
        return run_sweep(
            name,
            config,
            resolved_workspace,
            report_progress,
            ExecutionOptions(output_directory, replace, address, cpus, serial, rerun_names),
        )
