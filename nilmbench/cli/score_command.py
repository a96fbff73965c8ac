"""The command that scores predictions from outside a sweep."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nilmbench
from nilmbench.cli.options import (
    OptionalText,
    OptionalTexts,
    ReplaceOption,
    StoreOption,
    WorkspaceOption,
    build_argument,
    build_option,
)
from nilmbench.cli.output import show_table
from nilmbench.cli.reader_options import add_reader_options
from nilmbench.core.errors import NilmbenchError
from nilmbench.reporting.terminal import print_message

if TYPE_CHECKING:
    import pandas as pd


@add_reader_options("no_mains")
def run_score(
    truth: Annotated[str, build_argument("TRUTH", "A stored dataset, or submeters in any format that convert reads.")],
    predictions: Annotated[
        Path, build_argument("PREDICTIONS", "A file of timestamps and watts, with a column for each appliance.")
    ],
    model: Annotated[
        OptionalText, build_option("--model", "NAME", "Score one model of a sweep's predictions file. Default: all.")
    ] = None,
    period: Annotated[
        OptionalText,
        build_option(
            "--period", "PERIOD", "The duration of a scored row. Default: the coarser of the two sampling periods."
        ),
    ] = None,
    on_watts: Annotated[
        OptionalTexts,
        build_option("--on-watts", "[APPLIANCE=]WATTS", "The on-threshold of all appliances, or of one. Repeatable."),
    ] = None,
    metric: Annotated[
        OptionalTexts, build_option("--metric", "FILE.py:FUNCTION", "Add a custom metric. Repeatable.")
    ] = None,
    allow_missing: Annotated[
        bool, build_option("--allow-missing", None, "Accept TRUTH rows without a prediction, and report their count.")
    ] = False,
    truth_layout: Annotated[
        OptionalText, build_option("--truth-layout", "FILE|NAME", "The reader's options for TRUTH, as in --layout.")
    ] = None,
    out: Annotated[Path | None, build_option("--out", "FILE", "Write all the scores to this .csv file.")] = None,
    replace: ReplaceOption = False,
    workspace: WorkspaceOption = None,
    store: StoreOption = None,
    **reader_options: Any,
) -> None:
    """Score predicted power against the submeters, with the metrics of a sweep.

    The reader's options describe PREDICTIONS. --house, --timezone and --date-order apply to TRUTH too.

    \b
    nilmbench score ukdale watts.csv --house 2
    nilmbench score plugs.csv theirs.csv --unit kW --period 15min
    """
    from nilmbench.core.output_directory import write_tracked_file

    if out and out.suffix.lower() != ".csv":
        raise typer.BadParameter(f"'{out}' must end in .csv.", param_hint="--out")
    scores = nilmbench.score(
        truth,
        predictions,
        model=model,
        period=period,
        on_watts=_parse_thresholds(on_watts or []),
        metrics=metric or (),
        allow_missing=allow_missing,
        truth_options={"layout": truth_layout} if truth_layout else None,
        workspace=workspace,
        store=store,
        **reader_options,
    )
    _print_scores(scores)
    if out:
        from nilmbench.reporting.table_formats import escape_formula

        with write_tracked_file(out.expanduser(), "score", replace) as temp_path:
            scores.reset_index().map(escape_formula).to_csv(temp_path, index=False)
        print_message(f"Wrote {out}.")


def _parse_thresholds(arguments: list[str]) -> float | dict[str, float] | None:
    thresholds = {}
    for argument in arguments:
        appliance, _, watts = argument.rpartition("=")
        try:
            thresholds[appliance] = float(watts)
        except ValueError:
            raise NilmbenchError(f"--on-watts takes WATTS or APPLIANCE=WATTS, not '{argument}'.") from None
    if "" in thresholds and len(thresholds) > 1:
        raise NilmbenchError("--on-watts takes either one number for all appliances, or APPLIANCE=WATTS for each.")
    return thresholds.get("", thresholds or None)


def _print_scores(scores: pd.DataFrame) -> None:
    from nilmbench.evaluation.metrics import POWER_METRICS
    from nilmbench.reporting.elements import Table

    columns = list(scores.columns)
    custom_metrics = columns[columns.index("high") + 1 : columns.index("on_watts")]
    titles = {name: name.title() for name in scores.index.names}
    titles |= {name: POWER_METRICS[name].title for name in ("mae", "skill", "sae", "f1")}
    titles |= {name: name for name in custom_metrics}
    titles |= {"on_watts": "On from (W)", "period": "Period (s)", "rows": "Rows", "missing_rows": "Missing rows"}
    frame = scores.reset_index()
    table = frame.loc[frame["rows"] > 0, list(titles)].rename(columns=titles)
    show_table(Table("scores", "Scores", table), "Scores")
    lines = []
    for _, row in frame[frame["remark"].notna()].iterrows():
        label = ", ".join(str(row[name]) for name in scores.index.names)
        lines.append(f"{label}: {row['remark']}")
    lines += scores.attrs["notes"]
    if lines:
        print_message("\n".join(["", *lines]))
