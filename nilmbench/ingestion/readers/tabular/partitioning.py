"""Splitting of a table by its key columns. A long-format table is split into houses and meters in one pass."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.ingestion.readers.tabular.row_parser import KeyedRows, read_rows
from nilmbench.ingestion.readers.tabular.schema_inference import TableLayout
from nilmbench.ingestion.readers.tabular.timezones import ParsedRows
from nilmbench.ingestion.source import ReaderConfig, ReaderLog

MAX_BUFFERED_FIELDS = 1 << 22
MAX_KEYS = 100_000


@dataclass(frozen=True)
class Partition:
    """The rows of a table that have the same values in its key columns."""

    layout: TableLayout
    read: Callable[[ReaderLog], Iterator[ParsedRows]]
    house_key: str | None = None
    units: Mapping[int, str] = field(default_factory=dict)  # by unit column index
    meter_key: tuple[str, ...] = ()
    spill_path: Path | None = None  # the temporary file with its rows, if the table was split


class _SpillChunk(NamedTuple):
    offset: int  # in bytes
    row_count: int
    is_local: bool


def split_into_partitions(layout: TableLayout, options: ReaderConfig, temp_directory: Path) -> list[Partition]:
    """Return the partitions of a table. One with key columns is parsed now, and spilled to `temp_directory`."""
    if not layout.key_columns or not layout.value_columns:
        return [Partition(layout, functools.partial(_read_all_rows, layout, options))]
    spill = _SpillFiles(layout, Path(tempfile.mkdtemp(dir=temp_directory)))
    log = spill.parse_log
    for keyed_rows in read_rows(layout, options, log):
        spill.append_rows(keyed_rows)
    spill.flush_buffer()
    partitions = []
    seen_houses = set()
    for key, key_id in spill.key_ids.items():
        fields = dict(zip(layout.key_columns, key, strict=True))
        house_key = None if layout.house_key_column is None else fields[layout.house_key_column]
        meter_key = tuple(fields[index] for index in layout.meter_key_columns)
        if house_key == "" or (meter_key and not any(meter_key)):
            row_count = sum(chunk.row_count for chunk in spill.chunks[key_id])
            log.skipped_count += row_count
            log.notes.append(f"{layout.source.path}: skipped {row_count:,} rows without a house or meter name.")
            continue
        if meter_key and key_id not in spill.ids_with_readings:
            log.notes.append(f"'{' '.join(meter_key)}' holds no numbers, and is not stored.")
            continue
        read = functools.partial(spill.read_partition, key, house_key not in seen_houses)
        units = {index: fields[index] for index in layout.unit_columns}
        partitions.append(Partition(layout, read, house_key, units, meter_key, spill.get_path(key)))
        seen_houses.add(house_key)
    return partitions


def _read_all_rows(layout: TableLayout, options: ReaderConfig, log: ReaderLog) -> Iterator[ParsedRows]:
    return (keyed_rows.rows for keyed_rows in read_rows(layout, options, log))


@dataclass
class _SpillFiles:
    """One temporary file of raw arrays per house, with a contiguous chunk per key and flush."""

    layout: TableLayout
    directory: Path
    parse_log: ReaderLog = field(default_factory=ReaderLog)
    key_ids: dict[tuple[str, ...], int] = field(default_factory=dict)
    chunks: dict[int, list[_SpillChunk]] = field(default_factory=dict)  # by key ID
    paths: dict[str, Path] = field(default_factory=dict)  # by house key
    ids_with_readings: set[int] = field(default_factory=set)
    buffer: list[tuple[np.ndarray, ParsedRows]] = field(default_factory=list)  # (2 * key ID + is_local, rows)

    @property
    def has_line_numbers(self) -> bool:
        """Line numbers are stored only where a nonexistent local time may have to be reported."""
        return self.layout.time_columns.timezone not in (None, "UTC")

    def get_path(self, key: tuple[str, ...]) -> Path:
        house_key = "" if self.layout.house_key_column is None else key[0]
        return self.paths.setdefault(house_key, self.directory / str(len(self.paths)))

    def append_rows(self, keyed_rows: KeyedRows) -> None:
        key_ids = np.array([self.key_ids.setdefault(key, len(self.key_ids)) for key in keyed_rows.keys], np.int32)
        if len(self.key_ids) > MAX_KEYS:
            headers = ", ".join(self.layout.source.header[index] for index in self.layout.key_columns)
            raise NilmbenchError(
                f"{self.layout.source.path} has more than the limit of {MAX_KEYS:,} houses and meters in {headers}."
            )
        self.buffer.append((2 * key_ids[keyed_rows.codes] + keyed_rows.rows.is_local, keyed_rows.rows))
        row_count = sum(len(codes) for codes, _ in self.buffer)
        if row_count * (len(self.layout.value_columns) + 1) >= MAX_BUFFERED_FIELDS:
            self.flush_buffer()

    def flush_buffer(self) -> None:
        if not self.buffer:
            return
        codes = np.concatenate([codes for codes, _ in self.buffer])
        order = np.argsort(codes.astype(np.min_scalar_type(2 * len(self.key_ids))), kind="stable")
        blocks = (self._list_arrays(rows) for _, rows in self.buffer)
        columns = [np.concatenate(arrays)[order] for arrays in zip(*blocks, strict=True)]
        self.buffer = []
        keys = list(self.key_ids)
        counts = np.bincount(codes)
        start = 0
        for code in np.flatnonzero(counts).tolist():
            key_id, is_local = divmod(code, 2)
            end = start + int(counts[code])
            if key_id not in self.ids_with_readings and np.isfinite(columns[1][start:end]).any():
                self.ids_with_readings.add(key_id)
            with self.get_path(keys[key_id]).open("ab") as file:
                self.chunks.setdefault(key_id, []).append(_SpillChunk(file.tell(), end - start, bool(is_local)))
                for column in columns:
                    file.write(column[start:end].data)
            start = end

    def _list_arrays(self, rows: ParsedRows) -> list[np.ndarray]:
        arrays = [rows.times, *rows.values]
        if self.has_line_numbers:
            arrays.append(rows.line_numbers)
        return arrays

    def read_partition(self, key: tuple[str, ...], is_first_of_house: bool, log: ReaderLog) -> Iterator[ParsedRows]:
        """Yield the rows of `key`. Only the first partition of a house adds the table's skipped lines to `log`."""
        log.notes += self.parse_log.notes
        log.key_candidates += self.parse_log.key_candidates
        if is_first_of_house:
            log.skipped_count += self.parse_log.skipped_count
        path = self.get_path(key)
        value_count = len(self.layout.value_columns)
        array_count = value_count + (2 if self.has_line_numbers else 1)
        for offset, row_count, is_local in self.chunks[self.key_ids[key]]:
            columns = np.fromfile(path, np.int64, array_count * row_count, offset=offset).reshape(-1, row_count)
            line_numbers = columns[-1] if self.has_line_numbers else np.broadcast_to(0, row_count)
            values = list(columns[1 : 1 + value_count].view(np.float64))
            yield ParsedRows(line_numbers, columns[0], np.broadcast_to(is_local, row_count), values)
