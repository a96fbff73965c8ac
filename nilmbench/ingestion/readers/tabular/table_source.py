"""A common interface to CSV files, Parquet files and DataFrames: a header, and blocks of columns."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nilmbench.core.errors import NilmbenchError

if TYPE_CHECKING:
    import pandas as pd

MAX_COLUMNS = 2000
MAX_INTERVAL_COLUMNS = 40_000  # with --times-in header: a year of 15-minute intervals
SAMPLE_LINES = 300
FIELDS_PER_BLOCK = 1 << 21
PARQUET_SUFFIX = re.compile(r"(?i)\.(parquet|pq)(\.(gzip|gz|snappy|zstd?))?$")


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read. A CSV block that does not parse with the requested types is returned as text.

    Attributes:
        types: The expected Arrow type, by column index.
        decimal: The decimal mark.
        missing: Field values that denote a missing reading, in addition to the common ones.
    """

    types: dict[int, pa.DataType]
    decimal: str = "."
    missing: Sequence[str] = ()


@dataclass(frozen=True)
class FieldBlock:
    """Consecutive rows of a table.

    Attributes:
        line_numbers: The 1-based line number of each row, shape (rows,).
        columns: The fields by column index, each of length `rows`.
        ragged_lines: The text of the lines with the wrong field count, by line number.
    """

    line_numbers: np.ndarray
    columns: dict[int, pa.Array]
    ragged_lines: dict[int, str] = field(default_factory=dict)


type BlockLoader = Callable[[], FieldBlock]  # parses its block when called, on any thread


@dataclass(frozen=True)
class TableSource:
    """The rows of one file that share a header.

    Attributes:
        path: The file.
        header: The column names.
        sample: The first rows, as text.
        blocks: Yields a loader for each block of the requested columns.
        separator: The field separator.
        title_rows: The rows above the header.
    """

    path: Path
    header: list[str]
    sample: list[list[str]]
    blocks: Callable[[ColumnRequest], Iterator[BlockLoader]]
    separator: str = ","
    title_rows: Sequence[list[str]] = ()

    def get_sample_column(self, index: int) -> list[str]:
        """Return the text of column `index` in the sample rows."""
        return [row[index] for row in self.sample]


def check_column_count(path: Path, column_count: int, times_in_header: bool = False) -> None:
    """Raise NilmbenchError if `column_count` exceeds the limit."""
    limit = MAX_INTERVAL_COLUMNS if times_in_header else MAX_COLUMNS
    if column_count > limit:
        hint = "" if times_in_header else " If its column headers are times, give --times-in header."
        raise NilmbenchError(f"{path} has {column_count:,} columns, over the limit of {limit:,}.{hint}")


def save_dataframe(frame: pd.DataFrame | pd.Series, temp_directory: Path) -> Path:
    """Write `frame` to a temporary Parquet file, so that it is read like one. A time index becomes a column."""
    import pandas as pd

    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    if not pd.api.types.is_integer_dtype(frame.index) or (len(frame) and frame.index.min() > 10**8):
        frame = frame.reset_index(names=[name or "time" for name in frame.index.names], allow_duplicates=True)
    columns = [column.astype("string") if column.dtype == object else column for _, column in frame.items()]
    path = Path(tempfile.mkdtemp(dir=temp_directory), "dataframe.parquet")
    pq.write_table(pa.Table.from_arrays([pa.array(column) for column in columns], list(map(str, frame.columns))), path)
    return path


def open_parquet(path: Path, times_in_header: bool = False) -> TableSource:
    """Open a Parquet file. Raise NilmbenchError if it is unreadable or has a nested column."""
    first_batch = next(_iter_batches(path, None, times_in_header), None)
    header = pq.read_schema(path).names
    columns = [] if first_batch is None else first_batch.columns
    sample_columns = []
    for name, column in zip(header, columns, strict=False):
        if pa.types.is_nested(column.type):
            raise NilmbenchError(f"{path}: column '{name}' holds lists or records. Expected one reading per row.")
        sample_columns.append(["" if value is None else str(value) for value in column[:SAMPLE_LINES].to_pylist()])
    sample = [list(row) for row in zip(*sample_columns, strict=True)]
    return TableSource(path, header, sample, functools.partial(_iter_blocks, path))


def _iter_blocks(path: Path, request: ColumnRequest) -> Iterator[BlockLoader]:
    first_line = 1
    for batch in _iter_batches(path, FIELDS_PER_BLOCK, times_in_header=True):
        columns = {index: batch.column(index) for index in request.types}
        yield functools.partial(FieldBlock, np.arange(first_line, first_line + len(batch)), columns)
        first_line += len(batch)


def _iter_batches(path: Path, fields_per_batch: int | None, times_in_header: bool) -> Iterator[pa.RecordBatch]:
    try:
        with pq.ParquetFile(path) as file:
            column_count = file.metadata.num_columns
            check_column_count(path, column_count, times_in_header)
            yield from file.iter_batches(fields_per_batch // max(1, column_count) if fields_per_batch else SAMPLE_LINES)
    except (OSError, pa.ArrowException) as error:
        raise NilmbenchError(f"Cannot read {path} as Parquet: {error}") from None
