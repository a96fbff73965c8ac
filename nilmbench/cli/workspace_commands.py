"""The commands on a workspace's cache and its MLflow runs."""

from typing import Annotated

import typer

from nilmbench.cli.options import WorkspaceOption, build_option
from nilmbench.cli.output import print_next_command
from nilmbench.core.workspace import Workspace


def run_cache(
    clear: Annotated[
        bool, build_option("--clear", None, "Delete the cache. Datasets and sweep directories are kept.")
    ] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Print the size of the cache of finished trials, or clear it."""
    from nilmbench.execution.cache import ResultCache

    cache = ResultCache(Workspace.from_paths(workspace).root / "cache")
    entry_count, byte_count = cache.get_size()
    summary = f"{entry_count:,} entries, {byte_count / 1e6:,.1f} MB, in {cache.directory}"
    if clear:
        cache.clear()
        print(f"Deleted {summary}")
        print_next_command("sweep", "--study", "NAME", workspace=workspace)
    else:
        print(f"Cached: {summary}")
        print_next_command("cache", "--clear", workspace=workspace)


def run_ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    workspace: WorkspaceOption = None,
) -> None:
    """Serve the MLflow UI for the workspace's runs, on the loopback interface."""
    from nilmbench.tracking.ui_server import serve_ui

    print(f"Starting MLflow at http://127.0.0.1:{port}. Stop it with Ctrl-C.", flush=True)
    serve_ui(Workspace.from_paths(workspace), port, lambda name, url: print(f"  {name}: {url}", flush=True))
