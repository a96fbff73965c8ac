"""Conversion of local times to UTC across daylight saving transitions."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import SECOND
from nilmbench.ingestion.source import ReaderLog

DAY = 86400 * SECOND


@dataclass
class ParsedRows:
    """Parsed rows of one file. Every array has shape (rows,)."""

    line_numbers: np.ndarray
    times: np.ndarray  # int64 ns
    is_local: np.ndarray  # the timestamp has no UTC offset
    values: list[np.ndarray]  # one array per value column

    def __getitem__(self, rows: slice | np.ndarray) -> ParsedRows:
        values = [column[rows] for column in self.values]
        return ParsedRows(self.line_numbers[rows], self.times[rows], self.is_local[rows], values)

    def __add__(self, other: ParsedRows) -> ParsedRows:
        return ParsedRows(
            np.r_[self.line_numbers, other.line_numbers],
            np.r_[self.times, other.times],
            np.r_[self.is_local, other.is_local],
            [np.r_[head, tail] for head, tail in zip(self.values, other.values, strict=True)],
        )


def convert_to_utc(blocks: Iterable[ParsedRows], timezone: str, path: Path, log: ReaderLog) -> Iterator[ParsedRows]:
    """Convert the local times in `blocks` from `timezone` to UTC.

    Rows in a repeated or skipped hour at the end of a block are buffered until that hour is complete.
    """
    buffered: ParsedRows | None = None
    direction = 0  # negative if the file is in descending order
    previous_time = 0
    for block in itertools.chain(blocks, [None]):  # None flushes the buffer
        rows = buffered + block if buffered and block else block or buffered
        if rows is None:
            continue
        if not rows.is_local.any():
            buffered = None
            yield rows
            continue
        earlier, later, is_nonexistent = _compute_utc_candidates(rows, timezone)
        is_ambiguous = (earlier != later) & rows.is_local
        direction += int(np.sign(np.diff(rows.times)).sum())
        ready_count = len(rows.times)
        if block is not None:
            ready_count = int(np.flatnonzero(np.r_[True, ~is_ambiguous & ~is_nonexistent])[-1])
        local_times = rows.times[:ready_count]
        times = np.where(rows.is_local, earlier, rows.times)
        for indices in _iter_second_pass_indices(local_times, is_ambiguous[:ready_count], direction < 0):
            times[indices] = later[indices]
        buffered = rows[ready_count:]
        converted = ParsedRows(rows.line_numbers, times, rows.is_local, rows.values)[:ready_count]
        if is_nonexistent[:ready_count].any():
            converted = _resolve_skipped_hour(
                converted, local_times, is_nonexistent[:ready_count], previous_time, timezone, path, log
            )
        if len(converted.times):
            previous_time = int(converted.times[-1])
        yield converted


def _compute_utc_candidates(rows: ParsedRows, timezone: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the earlier and the later UTC time of each row, and a mask of the nonexistent local times."""
    index = pd.DatetimeIndex(rows.times)
    daylight = index.tz_localize(timezone, ambiguous=np.full(len(index), True), nonexistent="NaT")
    standard = index.tz_localize(timezone, ambiguous=np.full(len(index), False), nonexistent="NaT")
    earlier = np.minimum(daylight.asi8, standard.asi8)
    later = np.maximum(daylight.asi8, standard.asi8)
    return earlier, later, daylight.isna() & rows.is_local


def _iter_second_pass_indices(
    local_times: np.ndarray, is_ambiguous: np.ndarray, is_descending: bool
) -> Iterator[np.ndarray]:
    """Yield, for each repeated hour, the indices of the rows after the transition.

    File order decides if the time steps back exactly once. Otherwise the second occurrence of a time is the later one.
    """
    for month in np.unique(local_times[is_ambiguous] // (30 * DAY)):
        indices = np.flatnonzero(is_ambiguous & (local_times // (30 * DAY) == month))
        if is_descending:
            indices = indices[::-1]
        backward_steps = np.flatnonzero(np.diff(local_times[indices]) < 0)
        if len(backward_steps) == 1:
            yield indices[backward_steps[0] + 1 :]
        else:
            yield indices[pd.Index(local_times[indices]).duplicated()]


def _resolve_skipped_hour(
    rows: ParsedRows,
    local_times: np.ndarray,
    is_nonexistent: np.ndarray,
    previous_time: int,
    timezone: str,
    path: Path,
    log: ReaderLog,
) -> ParsedRows:
    """Drop and report the rows whose local time does not exist, or raise if they show that `timezone` is wrong.

    A row at the exact start of the skipped hour denotes the transition, and is kept unless another row has that time.
    """
    indices = np.flatnonzero(is_nonexistent)
    has_reading = np.any([np.nan_to_num(column[indices]) != 0 for column in rows.values], axis=0)
    reading_times = np.unique(local_times[indices][has_reading])
    if len(reading_times) > len(np.unique(reading_times // DAY)):
        raise NilmbenchError(
            f"{path}, line {rows.line_numbers[indices[0]]}: {pd.Timestamp(local_times[indices[0]])} does not exist in "
            f"{timezone}, and the file has several readings in that hour. Its clock therefore ignores daylight saving. "
            "Give a --timezone with a fixed offset, such as UTC, Etc/GMT-1 (UTC+1) or Etc/GMT+6 (UTC-6)."
        )
    just_before = pd.DatetimeIndex(local_times[indices] - 1).tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
    is_kept = just_before.notna() & ~np.isin(just_before.asi8 + 1, np.r_[previous_time, rows.times[~is_nonexistent]])
    rows.times[indices[is_kept]] = just_before.asi8[is_kept] + 1
    dropped = indices[~is_kept]
    if len(dropped):
        log.skipped_count += len(dropped)
        log.notes.append(
            f"{path}, line {rows.line_numbers[dropped[0]]}: skipped {len(dropped):,} row(s) from "
            f"{pd.Timestamp(local_times[dropped[0]])}, a time that daylight saving omits in {timezone}."
        )
    return rows[np.delete(np.arange(len(rows.times)), dropped)]
