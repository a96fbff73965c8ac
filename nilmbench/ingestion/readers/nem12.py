"""NEM12, the Australian interval meter format: a house for each NMI, with its import channels as the mains."""

import csv
import functools
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import format_list
from nilmbench.core.timestamps import SECOND
from nilmbench.data.house import HouseOrigin, Meter
from nilmbench.ingestion.readers.file_discovery import iter_text_blocks
from nilmbench.ingestion.readers.tabular.header_parser import parse_unit
from nilmbench.ingestion.readers.tabular.path_parser import assign_house_numbers
from nilmbench.ingestion.source import Block, DetectedHouse, MeterStream, ReaderConfig, ReaderLog

# Some retailers omit the 100 record, and start with a 200 record.
FIRST_RECORD = re.compile(rb"\W*(100,NEM1[23]|200,\w+,[A-Z]\w+,[^,\n]*,[A-Z]\w,)")
MARKET_TIME_ZONE = "Australia/Brisbane"  # UTC+10 all year, which the format uses in every state
MARKET_TIME_EPOCH = datetime(1970, 1, 1, 10)
IMPORT_PREFIX = "E"  # of the NMI suffix
EXPORT_PREFIX = "B"
NULL_QUALITY = "N"


@dataclass
class _Nem12Channel:
    seconds: array[int] = field(default_factory=lambda: array("q"))
    watt_hours: array[float] = field(default_factory=lambda: array("d"))
    interval_minutes: set[int] = field(default_factory=set)
    files: dict[Path, None] = field(default_factory=dict)


@dataclass
class _Nem12Records:
    """Iterates over a file's records, and tracks the line number for error messages."""

    path: Path
    line_number: int = 0

    def __iter__(self) -> Iterator[list[str]]:
        for first_line, block in iter_text_blocks(self.path):
            for self.line_number, record in enumerate(csv.reader(block.decode().split("\n")), first_line):
                if record[:1] == ["300"]:
                    yield _mark_empty_values(record)
                elif record[:1] != ["900"]:  # the library stops there, but exports are often concatenated
                    yield record


def _mark_empty_values(record: list[str]) -> list[str]:
    """The library parses an empty value as 0. The values end at the quality flag, which starts with a letter."""
    end = next((index for index, text in enumerate(record) if text[:1].isalpha()), len(record))
    return [*(text or "nan" for text in record[:end]), *record[end : end + 1]]


def is_nem12(path: Path) -> bool:
    """Return whether the file starts with a NEM12 or NEM13 record."""
    with path.open("rb") as file:
        return bool(FIRST_RECORD.match(file.read(200).replace(b'"', b"")))


def detect_houses(files: Sequence[Path], options: ReaderConfig, temp_directory: Path) -> list[DetectedHouse]:
    """Parse NEM12 `files`, and return a house for each NMI."""
    channels: dict[str, dict[str, _Nem12Channel]] = defaultdict(lambda: defaultdict(_Nem12Channel))  # by NMI and suffix
    for path in files:
        records = _Nem12Records(path)
        try:
            _parse_file(records, channels)
        except (ValueError, csv.Error) as error:
            raise NilmbenchError(f"{path}, line {records.line_number}: not valid NEM12: {error}.") from None
    if not channels:
        raise NilmbenchError(f"{files[0]} has no NEM12 interval data (300 records). NEM13 is not supported.")
    house_ids = assign_house_numbers(channels.keys())
    return [
        _build_house(nmi, house_ids[nmi].number or 1, channels[nmi], files[0])
        for nmi in sorted(channels, key=lambda nmi: house_ids[nmi].number or 1)
    ]


def _parse_file(records: _Nem12Records, channels: dict[str, dict[str, _Nem12Channel]]) -> None:
    import aemo_mdff_reader

    null_intervals = {
        (event.nmi, event.meter_serial_number, event.register_id, event.interval_date, index)
        for event in aemo_mdff_reader.parse_events(iter(records))
        if event.quality_method.startswith(NULL_QUALITY)
        for index in range(event.start_interval, min(event.end_interval, 1440) + 1)
    }
    get_unit = functools.cache(parse_unit)
    for reading in aemo_mdff_reader.parse(iter(records)):
        channel = channels[reading.nmi][reading.nmi_suffix]
        if not reading.nmi_suffix.startswith(IMPORT_PREFIX):
            continue
        unit = get_unit(reading.uom.replace("mwh", "MWh"))
        if unit is None or not unit.is_energy:
            raise ValueError(f"channel {reading.nmi_suffix} has the unit '{reading.uom}', expected Wh, kWh or MWh")
        if reading.quality_method[:1].isdigit():
            raise ValueError(f"more values than one day has intervals of {reading.interval_length} minutes")
        key = reading.nmi, reading.meter_serial_number, reading.register_id, reading.interval_date
        is_null = reading.quality_method.startswith(NULL_QUALITY) or (*key, reading.interval_index) in null_intervals
        channel.seconds.append((reading.interval_start - MARKET_TIME_EPOCH) // timedelta(seconds=1))
        channel.watt_hours.append(np.nan if is_null else reading.value * unit.scale)
        channel.interval_minutes.add(reading.interval_length)
        channel.files[records.path] = None


def _build_house(nmi: str, number: int, channels: dict[str, _Nem12Channel], location: Path) -> DetectedHouse:
    streams: list[MeterStream] = []
    for suffix, channel in channels.items():
        if channel.seconds:
            meter = Meter(len(streams) + 1, suffix, is_mains=True, ac_type="active", unit="Wh")
            interval = 60 * SECOND * min(channel.interval_minutes) if len(channel.interval_minutes) == 1 else None
            read = functools.partial(_read_channel, meter.number, channel)
            streams.append(MeterStream((meter,), tuple(channel.files), read, interval=interval))
    notes = []
    export_suffixes = [suffix for suffix in channels if suffix.startswith(EXPORT_PREFIX)]
    if export_suffixes:
        notes.append(
            f"Export to the grid is not stored ({format_list(export_suffixes)}). "
            "The mains is net of on-site generation."
        )
    if other_suffixes := [
        suffix for suffix, channel in channels.items() if not channel.seconds and suffix not in export_suffixes
    ]:
        notes.append(f"Not stored, because they are not imported active energy: {format_list(other_suffixes)}.")
    return DetectedHouse(
        number,
        HouseOrigin("nem12", timezone=MARKET_TIME_ZONE, name=nmi),
        location,
        tuple(streams),
        tuple(notes),
        layout=(f"Source: NEM12 data of NMI {nmi}, in market time (UTC+10).",),
        source_names=tuple(channels),
    )


def _read_channel(meter_number: int, channel: _Nem12Channel, log: ReaderLog) -> Iterator[Block]:
    yield np.array(channel.seconds, np.int64) * SECOND, {meter_number: np.array(channel.watt_hours)}
