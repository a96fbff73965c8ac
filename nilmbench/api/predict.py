"""`predict`: apply a saved model to mains readings."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from nilmbench.core.config_types import ensure_list
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.output_directory import OutputDirectory, write_tracked_file
from nilmbench.core.timestamps import SECOND
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.inference.energy_summary import EnergyAccumulator, EnergySummary
from nilmbench.inference.input_validation import (
    RowFilter,
    build_row_filter,
    check_compatibility,
    check_totals_within_mains,
)
from nilmbench.inference.predictor import PredictionChunk, iter_predictions
from nilmbench.ingestion.options import ReaderOptions, parse_reader_options
from nilmbench.ingestion.pipeline import UserCommand, read_mains
from nilmbench.ingestion.store_writer import create_conversion_directory
from nilmbench.models.persistence.saved_model import ModelMetadata, SavedModel, open_saved_model
from nilmbench.reporting.elements import Table
from nilmbench.reporting.figures import render_figure
from nilmbench.reporting.table_formats import escape_formula


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The summary that `predict` returns.

    Attributes:
        file: The file of predictions. None without `out`.
        plot: The figure of the energy breakdown. None without `out`.
        rows: The number of predicted rows.
        unit: The unit of `totals`: "kWh" for a model of watts, "hours on" for a model of states.
        totals: The total of each appliance.
        span: The source's start and end, in UTC.
        coverage: The fraction of `span` that has predictions. The totals cover only that fraction.
        mains_kwh: The energy of the mains.
        unexplained_kwh: The mains energy that is not attributed to an appliance. None for a model of states.
        tests: The model's errors on its test data, for each appliance and house.
        simulated: Whether the model or the readings come from simulated data.
        notes: What the reader and the input checks skipped or assumed.
        table: The table that the command prints.
    """

    file: Path | None
    plot: Path | None
    rows: int
    unit: str
    totals: dict[str, float]
    span: tuple[pd.Timestamp, pd.Timestamp]
    coverage: float
    mains_kwh: float
    unexplained_kwh: float | None
    tests: list[dict[str, Any]]
    simulated: bool
    notes: tuple[str, ...]
    table: Table = dataclasses.field(repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """The result of `load_model`.

    Attributes:
        appliances: The appliances that it predicts.
        output: "watts" or "states".
        period: Its sampling period in seconds.
        about: Its training data and library versions.
    """

    appliances: list[str]
    output: str
    period: float
    about: dict[str, Any]
    _saved_model: SavedModel = dataclasses.field(repr=False)

    def predict(self, source: object, **options: Any) -> pd.DataFrame:
        """Predict from `source` without loading the model again.

        Args:
            source: Mains readings, in any form that `convert` reads.
            **options: The keywords of `nilmbench.predict`, except `out`.

        Returns:
            Watts or states, with a UTC index and a column for each appliance. `attrs["prediction"]` has the summary.

        Raises:
            NilmbenchError: As `nilmbench.predict` does.
        """
        return predict(self, source, None, **options)


def predict(
    model: PathLike | SavedModel | LoadedModel,
    source: object,
    out: PathLike | None = None,
    *,
    trust: str | Sequence[str] | None = None,
    check: bool = True,
    replace: bool = False,
    workspace: PathLike | None = None,
    **reader_options: Unpack[ReaderOptions],
) -> Any:
    """Predict each appliance's power or state from the mains of one house.

    Args:
        model: A saved model's directory, or the result of `load_model`.
        source: Mains readings, in any form that `convert` reads.
        out: The output path, which ends in .csv or .parquet. None returns the predictions as a DataFrame.
        trust: The Python files or packages that define a custom model's classes. Loading executes their code.
        check: Compare the source with the model's training data and skip unusable rows. False skips these checks.
        replace: Overwrite a file at `out` that nilmbench did not write.
        workspace: The workspace directory, for temporary files. With `out`, they are written next to it instead.
        **reader_options: The options that describe the source, as for `convert`.

    Returns:
        With `out`, a `Prediction`. Without it, a DataFrame of watts or states with a UTC index and a column for each
        appliance. Its `attrs["prediction"]` has the `Prediction` as a dict, with `span` as two ISO 8601 strings.

    Raises:
        NilmbenchError: If the model or the source cannot be read, the source is incompatible with the model or fails
            a check, or `out` cannot be written.
    """
    path = Path(out).expanduser() if out else None
    if path and path.suffix.lower() not in (".csv", ".parquet"):
        raise NilmbenchError(f"Cannot write {path}. End its name with .csv or .parquet.")
    saved_model = _open_model(model, trust)
    metadata = saved_model.metadata
    command_options = {"out": out, "trust": trust, "replace": replace, "workspace": workspace}
    command = UserCommand("predict", [model if isinstance(model, str | os.PathLike) else "MODEL"], command_options)
    with contextlib.ExitStack() as stack:
        temp_path = stack.enter_context(write_tracked_file(path, "predict", replace)) if path else None
        temp_workspace = Workspace.from_paths(temp_path.parent if temp_path else workspace)
        temp_directory = stack.enter_context(create_conversion_directory(temp_workspace))
        # The mains goes through a temporary store, so that order, duplicates and gaps are handled as in training.
        house, files = read_mains(ensure_list(source), parse_reader_options(reader_options), temp_directory, command)
        if path and path.resolve() in map(Path.resolve, files):
            raise NilmbenchError(f"{path} is the source. Choose another --out.")
        check_compatibility(metadata, house)
        row_filter = build_row_filter(metadata, house) if check else RowFilter()
        accumulator = EnergyAccumulator(metadata, house)
        chunks = iter_predictions(saved_model, house, row_filter.mask_unusable, keep_outages=not check)
        chunks = accumulator.add_chunks(chunks)
        if temp_path:
            _write_predictions(temp_path, metadata, chunks)
        else:
            frame = _build_frame(metadata, list(chunks))
        summary = accumulator.build_summary()
        if check:
            check_totals_within_mains(summary)
    is_simulated = metadata.about["simulated"] or house.origin.simulated
    prediction = _build_prediction(summary, path, is_simulated, house.notes + row_filter.notes)
    if path:
        return dataclasses.replace(prediction, plot=_write_plot(summary, path, is_simulated))
    frame.attrs["prediction"] = _to_attrs(prediction)
    return frame


def _open_model(model: object, trust: str | Sequence[str] | None) -> SavedModel:
    if isinstance(model, LoadedModel):
        return model._saved_model
    if isinstance(model, SavedModel):
        return model
    if isinstance(model, str | os.PathLike):
        return open_saved_model(Path(model).expanduser(), ensure_list(trust))
    raise NilmbenchError(
        f"`model` must be a saved model's directory or the result of `load_model`, not {type(model).__name__}."
    )


def _build_prediction(
    summary: EnergySummary, path: Path | None, is_simulated: bool, notes: tuple[str, ...]
) -> Prediction:
    start, end = (pd.Timestamp(time, tz="UTC") for time in summary.time_range)
    return Prediction(
        file=path,
        plot=None,
        rows=summary.row_count,
        unit=summary.unit,
        totals=summary.by_appliance,
        span=(start, end),
        coverage=summary.coverage,
        mains_kwh=summary.mains,
        unexplained_kwh=summary.unexplained,
        tests=summary.metadata.about.get("tests", []),
        simulated=is_simulated,
        notes=notes,
        table=summary.build_table(),
    )


def _write_plot(summary: EnergySummary, predictions_path: Path, is_simulated: bool) -> Path:
    """Write the breakdown next to `predictions_path`, under a name that does not overwrite a user's file."""
    png = render_figure(summary.build_figure(), is_simulated, ["png"])["png"]
    directory = OutputDirectory(predictions_path.parent, "predict")
    name = directory.find_free_name(f"{predictions_path.stem}.png", png)
    directory.write_files({name: png})
    return predictions_path.parent / name


def _build_frame(metadata: ModelMetadata, chunks: Sequence[PredictionChunk]) -> pd.DataFrame:
    times = np.concatenate([chunk.times for chunk in chunks])
    values = np.concatenate([chunk.values for chunk in chunks])
    index = pd.DatetimeIndex(times.view("datetime64[ns]"), tz="UTC", name="time")
    return pd.DataFrame(values, index, metadata.appliances)


def _to_attrs(prediction: Prediction) -> dict[str, object]:
    """Return `prediction` for `DataFrame.attrs`. `to_parquet` writes those as JSON, which has no timestamps."""
    attrs = {name: value for name, value in vars(prediction).items() if name != "table"}
    attrs["span"] = tuple(time.isoformat() for time in prediction.span)
    return attrs


def _write_predictions(path: Path, metadata: ModelMetadata, chunks: Iterable[PredictionChunk]) -> None:
    is_csv = path.suffix.lower() == ".csv"
    value_type = pa.float32() if metadata.output == "watts" else pa.int8()
    time_type = pa.timestamp("s" if is_csv and metadata.period % SECOND == 0 else "ns", "UTC")
    headers = map(escape_formula, metadata.appliances) if is_csv else metadata.appliances
    schema = pa.schema([("time", time_type), *((header, value_type) for header in headers)])
    with csv.CSVWriter(str(path), schema) if is_csv else pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for chunk in chunks:
            times = pa.array(chunk.times, pa.timestamp("ns", "UTC")).cast(time_type)
            writer.write_table(pa.table([times, *chunk.values.T], schema=schema))
