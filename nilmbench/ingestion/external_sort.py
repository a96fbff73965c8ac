"""External sort of one meter's readings by time, in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nilmbench.core.timestamps import HOUR

BUCKET_BITS = 49  # a bucket spans 2^49 ns, 6.5 days, and is sorted independently


@dataclass
class SortStats:
    """Statistics from sorting one meter. Validation uses them to distinguish a few duplicates from two sources.

    A conflict is a repeated timestamp with a different value.
    """

    unsorted_count: int = 0
    duplicate_count: int = 0
    conflicts_by_hour: Counter[int] = field(default_factory=Counter)
    first_conflict_time: int = 0
    cross_file_conflict_count: int = 0
    file_switch_count: int = 0  # readings from a different file than their predecessor, where files overlap
    overlapping_file_indices: tuple[int, ...] = ()  # one pair, as indices into the stream's files


class _BufferedChunk(NamedTuple):
    times: np.ndarray
    values: np.ndarray
    file_index: int

    @property
    def row_count(self) -> int:
        return len(self.times)


class _SpilledChunk(NamedTuple):
    times_offset: int  # in bytes, in the spill file
    values_offset: int
    row_count: int
    file_index: int


class SpillFile:
    """The temporary file for a stream's readings. Meters that share a timestamp array share one copy of it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def flush_buffers(self, sorters: Sequence[ExternalSorter]) -> None:
        """Move the buffered chunks of `sorters` to the file."""
        offsets: dict[tuple[int, int], int] = {}  # by address and size, which are unique while the chunks are buffered
        with self.path.open("ab") as file:

            def write_array(array: np.ndarray) -> int:
                key = array.ctypes.data, len(array)
                if key not in offsets:
                    offsets[key] = file.tell()
                    file.write(np.ascontiguousarray(array).data)
                return offsets[key]

            for sorter in sorters:
                for bucket, chunks in sorter.buffered.items():
                    sorter.spilled[bucket] += [
                        _SpilledChunk(write_array(times), write_array(values), len(times), file_index)
                        for times, values, file_index in chunks
                    ]
        for sorter in sorters:
            sorter.buffered.clear()

    def read_chunks(self, chunks: Sequence[_SpilledChunk | _BufferedChunk]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated times and values of `chunks`."""
        ends = np.cumsum([chunk.row_count for chunk in chunks])
        times = np.empty(ends[-1], np.int64)
        values = np.empty(ends[-1])
        with self.path.open("a+b", buffering=0) as file:
            for chunk, end in zip(chunks, ends, strict=True):
                rows = slice(end - chunk.row_count, end)
                if isinstance(chunk, _BufferedChunk):
                    times[rows] = chunk.times
                    values[rows] = chunk.values
                else:
                    for offset, target in ((chunk.times_offset, times[rows]), (chunk.values_offset, values[rows])):
                        file.seek(offset)
                        file.readinto(target.data)
        return times, values


class ExternalSorter:
    """Collects one meter's readings in time buckets, and yields them sorted and deduplicated."""

    def __init__(self, spill_file: SpillFile) -> None:
        self.spill_file = spill_file
        self.buffered: dict[int, list[_BufferedChunk]] = defaultdict(list)
        self.spilled: dict[int, list[_SpilledChunk]] = defaultdict(list)
        self.last_time = 0
        self.stats = SortStats()

    def add_readings(self, times: np.ndarray, values: np.ndarray, file_index: int) -> None:
        """Buffer readings in any order. `times` are in ns, and `file_index` identifies their source file."""
        if not len(times):
            return
        inversion_count = int(np.count_nonzero(times[1:] < times[:-1]))
        self.stats.unsorted_count += inversion_count + int(times[0] < self.last_time)
        self.last_time = times[-1]
        if inversion_count:
            order = np.argsort(times, kind="stable")  # stable, so that the first of two equal times stays first
            times, values = times[order], values[order]
        buckets = np.arange(times[0] >> BUCKET_BITS, (times[-1] >> BUCKET_BITS) + 2)
        edges = np.searchsorted(times, buckets << BUCKET_BITS)
        for index in np.flatnonzero(np.diff(edges)):
            rows = slice(edges[index], edges[index + 1])
            self.buffered[int(buckets[index])].append(_BufferedChunk(times[rows], values[rows], file_index))

    def iter_sorted(self, min_rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield strictly increasing times and their values, in whole buckets that total at least `min_rows` rows."""
        chunks: list[_SpilledChunk | _BufferedChunk] = []
        buckets = sorted({*self.buffered, *self.spilled})
        row_count = 0
        for bucket in buckets:
            first_new = len(chunks)
            chunks += self.spilled.pop(bucket, [])
            chunks += self.buffered.pop(bucket, [])
            row_count += sum(chunk.row_count for chunk in chunks[first_new:])
            if bucket == buckets[-1] or row_count >= min_rows:
                times, values = self.spill_file.read_chunks(chunks)
                if (times[1:] <= times[:-1]).any():
                    file_indices = np.array([chunk.file_index for chunk in chunks], np.int32)
                    file_indices = np.repeat(file_indices, [chunk.row_count for chunk in chunks])
                    times, values = self._deduplicate_rows(times, values, file_indices)
                chunks = []
                row_count = 0
                yield times, values

    def _deduplicate_rows(
        self, times: np.ndarray, values: np.ndarray, file_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sort the rows, keep the first non-NaN value of each timestamp, and update `stats`."""
        is_missing = np.isnan(values)
        order = np.lexsort((is_missing, times)) if is_missing.any() else np.argsort(times, kind="stable")
        times, values, file_indices = times[order], values[order], file_indices[order]
        is_first = np.r_[True, times[1:] != times[:-1]]
        stats = self.stats
        stats.duplicate_count += int((~is_first).sum())

        conflicts = np.flatnonzero(~is_first[1:] & (values[1:] != values[:-1]) & ~np.isnan(values[1:]))
        hours, counts = np.unique(times[conflicts] // HOUR, return_counts=True)
        stats.conflicts_by_hour.update(dict(zip(hours.tolist(), counts.tolist(), strict=True)))
        if len(conflicts) and not stats.first_conflict_time:
            stats.first_conflict_time = int(times[conflicts[0]])
        cross_file_conflicts = conflicts[file_indices[conflicts] != file_indices[conflicts + 1]]
        stats.cross_file_conflict_count += len(cross_file_conflicts)

        retained_files = file_indices[is_first]
        switches = np.flatnonzero(retained_files[1:] != retained_files[:-1])
        stats.file_switch_count += len(switches)
        if len(cross_file_conflicts):
            row = cross_file_conflicts[len(cross_file_conflicts) // 2]
            stats.overlapping_file_indices = tuple(file_indices[row : row + 2].tolist())
        elif len(switches) > 1 and not stats.cross_file_conflict_count:
            row = switches[len(switches) // 2]
            stats.overlapping_file_indices = tuple(sorted(retained_files[row : row + 2].tolist()))
        return times[is_first], values[is_first]
