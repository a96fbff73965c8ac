"""The options that several commands share, and helpers that declare options."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer


def build_option(name: str, metavar: str | None, help_text: str, **settings: Any) -> object:
    """Declare an option for `Annotated`. `help_text` states the default, so Typer does not print it."""
    return typer.Option(name, help=help_text, metavar=metavar, show_default=False, **settings)


def build_argument(metavar: str, help_text: str, autocompletion: Callable[[], list[str]] | None = None) -> object:
    """Declare a positional argument for `Annotated`."""
    return typer.Argument(help=help_text, metavar=metavar, show_default=False, autocompletion=autocompletion)


OptionalText = str | None
OptionalTexts = list[str] | None
OptionalPath = Path | None
WorkspaceOption = Annotated[
    OptionalPath,
    build_option("--workspace", "DIR", "The workspace. Default: $NILMBENCH_WORKSPACE, or ./nilmbench-workspace."),
]
StoreOption = Annotated[
    OptionalText,
    build_option(
        "--store", "URL", "The dataset store: a directory or s3:// URL. Default: $NILMBENCH_STORE, or the workspace's."
    ),
]
AddressOption = Annotated[
    OptionalText, build_option("--address", "ADDRESS", "Run on an existing Ray cluster: HOST:PORT, or auto.")
]
HouseOption = Annotated[int | None, build_option("--house", "N", "The house number.", min=0)]
ReplaceOption = Annotated[
    bool, build_option("--replace", None, "Also overwrite files that nilmbench did not write, or that were edited.")
]
