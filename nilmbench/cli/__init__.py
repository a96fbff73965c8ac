"""The command line: parse arguments, call the API, and print the result.

Commands import heavy modules inside their bodies, so that --help is fast.
"""

import gc
import os
import sys
from typing import Annotated

import typer

import nilmbench
from nilmbench.cli import dataset_commands, model_commands, score_command, sweep_commands, workspace_commands
from nilmbench.cli.options import WorkspaceOption, build_option
from nilmbench.core.errors import NilmbenchError
from nilmbench.reporting.terminal import print_message

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(sweep_commands.run_demo)
app.command("download")(dataset_commands.run_download)
app.command("convert")(dataset_commands.run_convert)
app.command("datasets")(dataset_commands.run_datasets)
app.command("studies")(sweep_commands.list_studies)
app.command("sweep")(sweep_commands.run_sweep)
app.command("report")(sweep_commands.run_report)
app.command("plot")(model_commands.run_plot)
app.command("predict")(model_commands.run_predict)
app.command("score")(score_command.run_score)
app.command("export")(dataset_commands.run_export)
app.command("cache")(workspace_commands.run_cache)
app.command("ui")(workspace_commands.run_ui)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"nilmbench {nilmbench.__version__}")
        raise typer.Exit


VersionOption = Annotated[
    bool, build_option("--version", None, "Print the version.", callback=_print_version, is_eager=True)
]


@app.callback()
def _apply_global_options(version: VersionOption = False, workspace: WorkspaceOption = None) -> None:
    """Benchmark NILM models on unseen houses, and compare the scores with published results.

    \b
    nilmbench demo                       run the pipeline on a simulated house
    nilmbench convert low_freq           convert REDD into the Parquet store
    nilmbench sweep --study redd-opm     regenerate the OPM paper's tables
    """
    if workspace:
        os.environ["NILMBENCH_WORKSPACE"] = str(workspace)


def main() -> None:
    """Run the command in `sys.argv`. An expected error prints one message and exits with status 1."""
    gc.set_threshold(50_000)  # at the default, importing the libraries triggers hundreds of collections
    try:
        app(prog_name="nilmbench")
    except (NilmbenchError, OSError) as error:
        print_message(f"Error: {error}", error=True)
        sys.exit(1)
