"""The interface between the readers and the writer. Readers only parse: the writer sorts and deduplicates."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import SECOND
from nilmbench.data.house import HouseOrigin, Meter
from nilmbench.ingestion.diagnostics import ValidationIssue

if TYPE_CHECKING:
    import pyarrow as pa


Block = tuple[np.ndarray, dict[int, np.ndarray]]  # times, and watts by meter number with NaN for missing
MIN_TIME, MAX_TIME = 631_152_000 * SECOND, 4_102_444_800 * SECOND  # 1990 and 2100
MAX_EXAMPLES = 5
SPACING = "spacing"  # the value of --interval for rows that each last until the next
FRAME_LOADERS = {"JSON": "pandas.read_json", "XML or HTML": "pandas.read_xml", "spreadsheet": "pandas.read_excel"}
NANOSECONDS_PER_UNIT = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}


@dataclass(frozen=True)
class ReaderConfig:
    """The parsed reader options. The field names are part of each house's source hash."""

    format: str | None = None
    house: int | None = None
    timezone: str | None = None
    mains: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    date_order: str | None = None
    decimal: str | None = None
    unit: Mapping[str, str] = field(default_factory=dict)  # by meter. "" stands for those that state none
    time: str | None = None
    meters_in: str | None = None  # a column, "file", "folder" or "none"
    values: str | None = None
    houses_in: str | None = None
    header: Sequence[str] = ()
    missing: Sequence[str] = ()
    gaps: Mapping[str, str] = field(default_factory=dict)  # by meter. "" stands for every submeter
    no_mains: bool = False
    time_format: str | None = None  # for strptime
    time_at: str | None = None  # "start" or "end"
    interval: str | None = None  # a duration, or SPACING
    times_in: str | None = None  # "column" or "header"
    scale: Mapping[str, float] = field(default_factory=dict)  # by meter. "" stands for every meter
    files: str | None = None  # a regular expression for the paths to read
    layout: str | None = None  # a YAML file of options, or the name of a built-in one
    # Internal options:
    optional_names: Sequence[str] = ()  # the meter names of a built-in layout, which a source may lack
    allow_estimates: bool = False  # read the output of `predict` like any other table
    transform_table: Callable[[Any], Any] | None = None  # maps each TableSource before its layout is inferred
    mains_only: bool = False  # read only the mains, for `predict`. A single meter is then the mains
    find_headers: bool = False  # scan each whole file for further headers, after a HeaderChangedError


class HeaderChangedError(NilmbenchError):
    """A file has another header far below its first, and must be read again with `find_headers`."""


@dataclass
class ReaderLog:
    """The notes and counts that a reader reports while it reads one stream."""

    notes: list[str] = field(default_factory=list)
    skipped_count: int = 0
    file_index: int = 0  # of the current file in `MeterStream.files`
    key_candidates: list[str] = field(
        default_factory=list
    )  # candidate key columns: they change where the times restart


@dataclass
class ParseErrorCounter:
    """Counts the readable and unreadable lines of one file, and keeps the first errors as examples."""

    file: object
    valid_count: int = 0
    invalid_count: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)

    def skip_lines(self, lines: Sequence[int] | np.ndarray, texts: Sequence[object] | np.ndarray | pa.Array) -> None:
        """Count the line numbers `lines` as unreadable. `texts` holds the content of each."""
        self.invalid_count += len(lines)
        examples = [(int(line), repr(str(texts[index])[:60])) for index, line in enumerate(lines[:MAX_EXAMPLES])]
        self.examples = sorted(self.examples + examples)[:MAX_EXAMPLES]

    def add(self, other: ParseErrorCounter) -> None:
        """Add the counts and examples of `other`."""
        self.valid_count += other.valid_count
        self.invalid_count += other.invalid_count
        self.examples = sorted(self.examples + other.examples)[:MAX_EXAMPLES]

    def report_errors(self, log: ReaderLog, noun: str = "line") -> None:
        """Add the count and a note to `log`, if there are errors. `noun` is the singular of what was counted."""
        if not self.invalid_count:
            return
        log.skipped_count += self.invalid_count
        examples = "; ".join(f"line {line}: {text}" for line, text in self.examples)
        if self.invalid_count > 1:
            noun += "s"
        log.notes.append(f"{self.file}: skipped {self.invalid_count:,} unreadable {noun} ({examples}).")

    def close(self, log: ReaderLog, expected: str, hint: str = "") -> None:
        """Report the errors to `log`. If most lines are unreadable, raise NilmbenchError with the `expected` format."""
        if self.invalid_count > self.valid_count:
            line, text = self.examples[0]
            line_count = self.invalid_count + self.valid_count
            raise NilmbenchError(
                f"{self.file}, line {line}: cannot read {text} ({self.invalid_count:,} of {line_count:,} lines are "
                f"unreadable). Expected {expected}, with a year from 1990 to 2099. {hint}".rstrip()
            )
        self.report_errors(log)


@dataclass(frozen=True)
class MeterStream:
    """Meters that are parsed together. Streams are converted in parallel."""

    meters: tuple[Meter, ...]
    files: tuple[Path, ...]
    read: Callable[[ReaderLog], Iterator[Block]]
    missing: tuple[float, ...] | None = None  # missing-value markers. None if --missing was not given
    stamped_at_end: bool = False  # each row's time is the end of its interval
    interval: int | None = None  # each row's duration in ns. 0: until the next row. None: inferred from the spacing
    scales: Mapping[int, float] = field(default_factory=dict)  # by meter number, applied before the unit


def _build_default_conflict_issue(
    meter: Meter, files: Sequence[Path], key_candidates: Sequence[str]
) -> ValidationIssue:
    return ValidationIssue("Separate them, and convert each on its own.")


@dataclass(frozen=True)
class DetectedHouse:
    """One house in a source."""

    number: int
    origin: HouseOrigin
    location: Path
    streams: tuple[MeterStream, ...]
    notes: tuple[str, ...] = ()
    headers: Mapping[int, Sequence[str]] = field(default_factory=dict)  # each meter's names in the source
    columns: Mapping[int, str] = field(default_factory=dict)  # each meter's column, which meters may share
    layout: tuple[str, ...] = ()  # for the summary: where the times, houses, meters and values are
    source_names: tuple[str, ...] = ()  # every column or meter name in the source, including unused ones
    inferred_options: Mapping[str, str] = field(default_factory=dict)  # for the layout that --dry-run prints
    # For validation:
    mains_issue: ValidationIssue | None = None  # if the detected mains cannot be legs of one measurement
    title_unit: str | None = None  # a line above the header that mentions a unit other than W
    is_times_in_explicit: bool = False
    needs_mains: bool = False
    is_mains_explicit: bool = False
    explicit_unit_meters: frozenset[int] = frozenset()  # the meters whose unit the user gave by name
    is_one_source: bool = False  # the options declare that files which overlap in time belong together
    meters_in: str | None = None  # the column or "file" that was taken to name the meters
    # Suggests how to separate two sources in one meter, given two of its files and the candidate key columns.
    build_conflict_issue: Callable[[Meter, Sequence[Path], Sequence[str]], ValidationIssue] = (
        _build_default_conflict_issue
    )

    @property
    def meters(self) -> list[Meter]:
        """The meters of all streams."""
        return [meter for stream in self.streams for meter in stream.meters]


def build_unsupported_format_error(path: Path, format_name: str) -> NilmbenchError:
    """Return the error for a file whose `format_name`, a key of FRAME_LOADERS, has no reader."""
    hint = (
        f"Export CSV instead, or load it with {FRAME_LOADERS[format_name]} and pass the DataFrame to nilmbench.convert."
    )
    return NilmbenchError(f"{path}: {format_name} files are not supported. {hint}")


def parse_house_number(name: str) -> int | None:
    """Return the number in a name such as "house_2" or "building2", or None."""
    match = re.search(r"(?i)(?:house|building)[ _=-]?(\d{1,3})(?!\d)", name)
    return int(match[1]) if match else None


def mask_plausible_times(times: np.ndarray) -> np.ndarray:
    """Return a mask of the `times`, in ns since the epoch, that are in the years 1990 to 2099."""
    return (times >= MIN_TIME) & (times < MAX_TIME)


def from_epoch(values: np.ndarray, unit: str | None = None) -> np.ndarray:
    """Convert Unix times to int64 ns since the epoch.

    Args:
        values: Integers or floats, with shape (rows,).
        unit: "s", "ms", "us" or "ns". None infers it for each value: only one unit gives a plausible year.

    Returns:
        The times, with 0 for each value outside the years 1990 to 2099.
    """
    times = None
    for tick in [NANOSECONDS_PER_UNIT[unit]] if unit else NANOSECONDS_PER_UNIT.values():
        is_plausible = (values >= MIN_TIME // tick) & (values < MAX_TIME // tick)
        is_all_plausible = is_plausible.all()
        selected = values if is_all_plausible else values[is_plausible]
        if values.dtype.kind == "f" and tick > 1000:  # a float holds today's times to a microsecond
            nanoseconds = np.rint(selected * (tick // 1000)).astype(np.int64) * 1000
        else:
            nanoseconds = selected.astype(np.int64, copy=False) * tick
        if is_all_plausible:
            return nanoseconds
        times = np.zeros(len(values), np.int64) if times is None else times
        times[is_plausible] = nanoseconds
    assert times is not None
    return times
