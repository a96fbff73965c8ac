"""The commands that apply a saved model, and plot a sweep's predictions."""

from pathlib import Path
from typing import Annotated, Any

import typer

import nilmbench
from nilmbench.cli.options import (
    HouseOption,
    OptionalText,
    OptionalTexts,
    ReplaceOption,
    WorkspaceOption,
    build_argument,
    build_option,
)
from nilmbench.cli.output import show_table
from nilmbench.cli.reader_options import add_reader_options
from nilmbench.reporting.terminal import print_message


@add_reader_options("no_mains")
def run_predict(
    model: Annotated[Path, build_argument("MODEL", "A saved model: a directory under a sweep's models/.")],
    source: Annotated[list[Path], build_argument("SOURCE...", "Mains readings, in any format that convert reads.")],
    out: Annotated[Path, build_option("--out", "FILE", "The output: a .csv or .parquet file.")],
    trust: Annotated[
        OptionalTexts,
        build_option("--trust", "FILE.py", "Allow the model to run this Python file or package. Repeatable."),
    ] = None,
    check: Annotated[
        bool, typer.Option(help="Reject or skip mains readings that are stuck, too coarse, reversed or wrongly scaled.")
    ] = True,
    replace: ReplaceOption = False,
    workspace: WorkspaceOption = None,
    **reader_options: Any,
) -> None:
    """Apply a saved model to a house that has only a mains meter.

    \b
    nilmbench predict results/models/context mains.csv --out watts.csv
    """
    prediction = nilmbench.predict(
        model, source, out, trust=trust, check=check, replace=replace, workspace=workspace, **reader_options
    )
    title = prediction.table.title
    if prediction.simulated:
        title += " (the model or the readings are simulated)"
    show_table(prediction.table, title)
    summary = f"Wrote {prediction.rows:,} rows to {prediction.file}, and the breakdown to {prediction.plot}."
    print_message("\n".join(["", *prediction.notes, summary]))


def run_plot(
    directory: Annotated[Path, build_argument("DIR", "The directory of a sweep that predicts power.")],
    out: Annotated[Path, build_option("--out", "FILE", "The output: a .png or .pdf file.")],
    model: Annotated[
        OptionalTexts, build_option("--model", "NAME", "A model to plot. Repeatable. Default: the best two.")
    ] = None,
    day: Annotated[
        OptionalText, build_option("--day", "DATE", "A UTC date. Default: the day of highest consumption.")
    ] = None,
    dataset: Annotated[OptionalText, build_option("--dataset", "NAME", "The test house's dataset.")] = None,
    house: HouseOption = None,
    task: Annotated[OptionalText, build_option("--task", "NAME", "A suite's task, or a protocol.")] = None,
    period: Annotated[
        OptionalText, build_option("--period", "PERIOD", "The sampling period, if the sweep has several.")
    ] = None,
    seed: Annotated[int | None, build_option("--seed", "N", "The seed. Default: the first.")] = None,
    replace: ReplaceOption = False,
    workspace: Annotated[
        Path | None, build_option("--workspace", "DIR", "Ignored. Every command accepts it.", hidden=True)
    ] = None,
) -> None:
    """Plot predicted against true power, for one test house and day.

    \b
    nilmbench plot results --model context --house 2 --day 2013-09-14 --out day.pdf
    """
    path = nilmbench.plot(
        directory,
        out=out,
        model=model,
        day=day,
        dataset=dataset,
        house=house,
        task=task,
        period=period,
        seed=seed,
        replace=replace,
    )
    print_message(f"Wrote {path}.")
