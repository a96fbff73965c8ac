"""Predictions and ground truth from files or DataFrames, through `convert`'s reader into a temporary store."""

import dataclasses
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import format_list, normalize_name
from nilmbench.core.output_directory import OutputDirectory
from nilmbench.data.house import Channel, House, get_appliance_type
from nilmbench.data.store.parquet_store import Store
from nilmbench.ingestion.channel_writer import build_house, write_stream
from nilmbench.ingestion.prediction_columns import KEY_FIELDS, KEY_SEPARATOR, TRUTH_MODEL, ColumnMapper, PartitionKey
from nilmbench.ingestion.readers import discover_houses
from nilmbench.ingestion.source import DetectedHouse, HeaderChangedError, ReaderConfig


@dataclasses.dataclass(frozen=True)
class PowerSource:
    """One house of a source, for one model and seed. It is readable while its temporary directory exists.

    Attributes:
        name: The path, or the name of the parameter, for messages.
        house: The readings in watts.
        key: The dataset, house and seed, where the source names them.
        model: The model, if the source is a sweep's predictions file.
        has_unit: Whether the source or the options state each channel's unit, by channel number.
        has_timezone: Whether they state the time zone.
        has_time_convention: Whether they state that a time is the start or the end of its interval.
    """

    name: str
    house: House
    key: PartitionKey
    model: str | None
    has_unit: dict[int, bool]
    has_timezone: bool
    has_time_convention: bool

    def get_channel(self, appliance: str) -> Channel:
        """Return the channel with this name, else of this type. Raise NilmbenchError unless there is exactly one."""
        channels = self.house.submeters
        matches = [channel for channel in channels if normalize_name(appliance) == normalize_name(channel.label)]
        if not matches:
            matches = [channel for channel in channels if get_appliance_type(appliance) == channel.appliance]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise NilmbenchError(f"{self.name} has {len(matches)} columns for {appliance}. Rename or add them up.")
        names = format_list([channel.name for channel in channels]) or "none"
        raise NilmbenchError(
            f"{self.name} has no column for {appliance} with numbers in it. It has: {names}.{self.format_notes()}"
        )

    def format_notes(self) -> str:
        """Return the reader's notes, such as unreadable lines, as a suffix for an error message."""
        return "".join(f" {note}" for note in self.house.notes)


def is_predict_output(source: object) -> bool:
    """Return whether `source` is a file or DataFrame from `predict` that still has all its rows."""
    if isinstance(source, pd.DataFrame | pd.Series):
        return source.attrs.get("prediction", {}).get("rows") == len(source)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return path.is_file() and OutputDirectory(path.parent, "predict").is_unmodified(path.name)
    return False


def read_predictions(
    source: object, options: ReaderConfig, temp_directory: Path, model: str | None = None
) -> list[PowerSource]:
    """Read predicted watts: one PowerSource for each combination of model, dataset, house and seed.

    Args:
        source: A path or DataFrame that `convert` reads, the output of `predict`, or a sweep's predictions file.
        options: The reader's options. `house` is ignored: select by `PowerSource.key`.
        temp_directory: Holds the readings for as long as they are used.
        model: The one model to read from a sweep's predictions file. None reads all.

    Raises:
        NilmbenchError: If the reader or its checks reject the source, or a time is repeated.
    """
    key_headers = {field: field for field in KEY_FIELDS}
    if options.houses_in not in (None, "file", "folder", "none"):
        key_headers["house"] = str(options.houses_in)
        options = dataclasses.replace(options, houses_in=None)
    # A missing prediction is never inferred from the spacing of the rows.
    options = dataclasses.replace(options, house=None, allow_estimates=True, gaps={"": "missing", **options.gaps})
    mapper = ColumnMapper(model, key_headers)
    sources = _read_source(source, "predictions", options, mapper, temp_directory)
    if model is None:
        for name in mapper.model_names[1:]:
            sources += _read_source(source, "predictions", options, ColumnMapper(name, key_headers), temp_directory)
    elif not mapper.model_names:
        raise NilmbenchError(f"Cannot select the model '{model}': {sources[0].name} is not a sweep's predictions file.")
    for predictions in sources:
        _reject_duplicates(predictions, "Several houses or seeds need a column `house` or `seed`.")
    return sources


def read_truth(source: object, options: ReaderConfig, temp_directory: Path) -> PowerSource:
    """Read one house's measured watts from what `convert` reads, or from a sweep's predictions file.

    Raises:
        NilmbenchError: If the reader or its checks reject the source, or it holds several houses.
    """
    sources = _read_source(source, "truth", options, ColumnMapper(TRUTH_MODEL, {}), temp_directory)
    if len(sources) > 1:
        numbers = format_list([str(truth.house.number) for truth in sources])
        raise NilmbenchError(f"{sources[0].name} holds houses {numbers}. Choose one with --house.")
    return sources[0]


def _read_source(
    source: object, role: str, options: ReaderConfig, mapper: ColumnMapper, temp_directory: Path
) -> list[PowerSource]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"`{role}`"
    is_in_watts = is_predict_output(source)
    if isinstance(source, pd.DataFrame | pd.Series):
        is_in_watts = "prediction" in source.attrs
        source = _prepare_frame(source, name)
    elif not isinstance(source, str | os.PathLike) and not hasattr(source, "buildings"):  # a nilmtk.DataSet
        raise NilmbenchError(f"{name} must be a path, or a DataFrame indexed by time, not {type(source).__name__}.")
    options = dataclasses.replace(options, transform_table=mapper.transform)

    def read_houses(options: ReaderConfig) -> list[PowerSource]:
        houses = discover_houses([source], options, temp_directory)
        model = (mapper.model or mapper.model_names[0]) if mapper.model_names else None
        is_canonical = is_in_watts or model is not None
        return [
            _store_house(house, name, model, options, is_canonical, len(houses) > 1, temp_directory) for house in houses
        ]

    try:
        try:
            return read_houses(options)
        except HeaderChangedError:
            return read_houses(dataclasses.replace(options, find_headers=True))
    except NilmbenchError as error:
        cause = _replace_temp_path(str(error), temp_directory, name)
        raise NilmbenchError(cause if name in cause else f"{name}: {cause}") from None


def _replace_temp_path(message: str, temp_directory: Path, name: str) -> str:
    """The reader saves a DataFrame as a file, whose path means nothing to the user."""
    return re.sub(rf"{re.escape(str(temp_directory))}\S*dataframe\.parquet", lambda match: name, message)


def _prepare_frame(values: pd.DataFrame | pd.Series, name: str) -> pd.DataFrame:
    """Flatten multi-level columns, such as NILMTK's. Reject infinities, which the reader would take as missing."""
    frame = values.to_frame() if isinstance(values, pd.Series) else values
    if frame.empty:
        raise NilmbenchError(f"{name} is empty. It needs times as its index, and a column for each appliance.")
    headers = ["/".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in frame.columns]
    frame = frame.set_axis(headers, axis=1)
    for header, column in frame.select_dtypes("floating").items():
        is_infinite = np.isinf(column.to_numpy(float, na_value=np.nan))
        if is_infinite.any():
            raise NilmbenchError(f"{name} is infinite in column '{header}', first at {column.index[is_infinite][0]}.")
    return frame


def _store_house(
    detected: DetectedHouse,
    name: str,
    model: str | None,
    options: ReaderConfig,
    is_canonical: bool,
    is_one_of_several: bool,
    temp_directory: Path,
) -> PowerSource:
    """Convert and check one house. `is_canonical`: nilmbench wrote it, so it holds watts at UTC start times."""
    has_unit = {meter.number: is_canonical or bool(meter.unit or options.scale) for meter in detected.meters}
    trusted_meters = detected.explicit_unit_meters
    if is_canonical or options.unit.get("") == "W":
        trusted_meters = frozenset(has_unit)
    detected = dataclasses.replace(detected, needs_mains=False, explicit_unit_meters=trusted_meters)
    store = Store(tempfile.mkdtemp(dir=temp_directory))
    streams = [write_stream(stream, store, "source/house", temp_directory) for stream in detected.streams]
    house = build_house(detected, streams, dataset="source", directory="house", source_hash="", store_url=store.url)
    notes = [_replace_temp_path(note, temp_directory, name) for note in house.notes]
    house_name = detected.origin.name or ""
    if KEY_SEPARATOR in house_name:
        key = PartitionKey.from_string(house_name)
    else:
        key = PartitionKey(house=detected.number if is_one_of_several else None)
    is_stamped_at_end = all(stream.stamped_at_end for stream in detected.streams)
    return PowerSource(
        name=name,
        house=dataclasses.replace(house, notes=tuple(notes)),
        key=key,
        model=model,
        has_unit=has_unit,
        has_timezone=not any("no zone" in note for note in notes),
        has_time_convention=is_canonical or is_stamped_at_end or options.time_at is not None,
    )


def _reject_duplicates(source: PowerSource, hint: str) -> None:
    for channel in source.house.submeters:
        if channel.duplicate_count:
            raise NilmbenchError(
                f"{source.name} has {channel.duplicate_count:,} rows of {channel.name} that repeat an earlier time. "
                f"{hint} If the times are local and the clocks went back, give --timezone."
            )
