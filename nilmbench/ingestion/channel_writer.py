"""The stages after every reader: sorting, unit conversion, statistics, writing and validation."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json
from nilmbench.core.parallel import map_in_threads
from nilmbench.core.timestamps import HOUR, SECOND
from nilmbench.data.house import (
    MAX_GAP_PERIODS,
    Channel,
    House,
    Meter,
    ParquetPart,
    hash_house_content,
    make_unique_names,
)
from nilmbench.data.intervals import Intervals
from nilmbench.data.publisher_corrections import get_publisher_notes
from nilmbench.data.store.parquet_store import Store
from nilmbench.ingestion.channel_stats import ChannelStats, HourlyMeans, WrittenChannel, compute_submetered_fraction
from nilmbench.ingestion.external_sort import ExternalSorter, SpillFile
from nilmbench.ingestion.meter_names import is_generation
from nilmbench.ingestion.source import DetectedHouse, MeterStream, ReaderLog
from nilmbench.ingestion.unit_conversion import PowerChunk, is_counter, is_energy, scale_values, to_power
from nilmbench.ingestion.validation.house_checks import validate_house

PART_ROWS = 1 << 20
MAX_BUFFERED_ROWS = 1 << 23  # the most readings of a stream that are buffered in memory before they spill to disk


@dataclasses.dataclass(frozen=True)
class WrittenStream:
    """The channels that were written from one stream, and its reader's log."""

    channels: list[WrittenChannel]
    log: ReaderLog


def write_stream(stream: MeterStream, store: Store, house_directory: str, temp_directory: Path | None) -> WrittenStream:
    """Read `stream` to its end, and write its meters' Parquet parts.

    Args:
        stream: The meters and their reader.
        store: The store to write to.
        house_directory: The parts' directory, relative to the store.
        temp_directory: The parent directory of the spill file. None uses the system's default.

    Raises:
        NilmbenchError: If the reader rejects the source.
    """
    log = ReaderLog()
    channels = []
    with tempfile.TemporaryDirectory(dir=temp_directory) as spill_directory:
        spill_file = SpillFile(Path(spill_directory, "readings"))
        writers = {meter.number: _ChannelWriter(meter, stream, ExternalSorter(spill_file)) for meter in stream.meters}
        buffered_count = 0
        for times, columns in stream.read(log):
            for number in writers.keys() & columns.keys():
                writers[number].add_readings(times, columns[number], log.file_index, is_only_column=len(columns) == 1)
                buffered_count += len(times)
            if buffered_count > MAX_BUFFERED_ROWS:
                buffered_count = 0
                spill_file.flush_buffers([writer.sorter for writer in writers.values()])
        for writer in writers.values():
            if channel := writer.write_channel(store, house_directory):
                channels.append(channel)
            else:
                log.notes.append(writer.describe_empty_meter())
    return WrittenStream(channels, log)


@dataclasses.dataclass(frozen=True)
class _WrittenPart:
    """One Parquet part, and its contribution to the channel's statistics."""

    part: ParquetPart
    steps: np.ndarray  # the distinct spacings between its rows, in ns
    step_counts: np.ndarray
    hourly: HourlyMeans
    covered_intervals: Intervals | None  # None for instantaneous readings
    max_hold_duration: int  # in ns. 0 for instantaneous readings


class _ChannelWriter:
    """Accepts one meter's values in any order, and writes them as a channel."""

    def __init__(self, meter: Meter, stream: MeterStream, sorter: ExternalSorter) -> None:
        self.meter = meter
        self.stream = stream
        self.sorter = sorter
        self.stats = ChannelStats(meter.unit)
        self.missing_count = 0
        self.times_hasher = xxhash.xxh3_128()
        self.watts_hasher = xxhash.xxh3_128()

    def add_readings(self, times: np.ndarray, values: np.ndarray, file_index: int, is_only_column: bool) -> None:
        is_valid = np.isfinite(values)
        if self.stream.missing:
            is_valid &= ~np.isin(values, self.stream.missing)
        if not is_valid.all():
            self.missing_count += int((~is_valid).sum())
            if self._should_keep_empty_rows(is_only_column):
                values = np.where(is_valid, values, np.nan)
            else:
                times, values = times[is_valid], values[is_valid]
        self.sorter.add_readings(times, scale_values(values, self.stream.scales.get(self.meter.number, 1)), file_index)

    def _should_keep_empty_rows(self, is_only_column: bool) -> bool:
        """An empty row ends a held reading or an interval. In a table of several meters it only means "no change"."""
        if not is_only_column or is_counter(self.meter.unit):
            return False
        return self.meter.gap_kind == "hold" or is_energy(self.meter.unit)

    def describe_empty_meter(self) -> str:
        note = f"'{self.meter.label}' (channel {self.meter.number}) has no readings and is not stored."
        if self.stats.raw_count == 1:
            note += " Energy needs two rows, or --interval, to give a power."
        return note

    def write_channel(self, store: Store, house_directory: str) -> WrittenChannel | None:
        """Write the parts. Return None if the meter has no readings."""

        def write_part(indexed_chunk: tuple[int, PowerChunk]) -> _WrittenPart:
            index, power = indexed_chunk
            path = f"channel={self.meter.number}/part-{index}.parquet"
            return _summarize_part(store.write_part(house_directory, path, power.times, power.watts), power)

        written_parts = list(map_in_threads(write_part, enumerate(self._iter_power())))
        if not written_parts:
            return None
        channel = self._build_channel(written_parts)
        nanoseconds_per_weight = 1 if channel.max_hold_duration else channel.covered_duration / channel.row_count
        return WrittenChannel(
            channel=channel,
            hourly=HourlyMeans.merge_parts([written.hourly for written in written_parts], nanoseconds_per_weight),
            stats=self.stats,
            sort_stats=self.sorter.stats,
            file_count=len(self.stream.files),
            overlapping_files=tuple(self.stream.files[index] for index in self.sorter.stats.overlapping_file_indices),
        )

    def _iter_power(self) -> Iterator[PowerChunk]:
        raw_chunks = map(self.stats.record_raw, self.sorter.iter_sorted(PART_ROWS))
        for power in to_power(raw_chunks, self.meter, self.stream.stamped_at_end, self.stream.interval):
            power = self.stats.record_power(power)
            if len(power.times):
                self.times_hasher.update(power.times.data)
                self.watts_hasher.update(power.watts.data)
                yield power

    def _build_channel(self, written_parts: list[_WrittenPart]) -> Channel:
        parts = tuple(written.part for written in written_parts)
        boundary_steps = np.array([right.start - left.end for left, right in itertools.pairwise(parts)], np.float32)
        steps = np.concatenate([boundary_steps, *(written.steps for written in written_parts)])
        counts = np.concatenate([np.ones(len(parts) - 1, int), *(written.step_counts for written in written_parts)])
        max_hold_duration = max(written.max_hold_duration for written in written_parts)
        period = _estimate_period(steps, counts, self.meter) if len(steps) else max(max_hold_duration, SECOND)
        if self.stream.interval and not is_counter(self.meter.unit):
            period = self.stream.interval
        is_gap = steps > np.float32(MAX_GAP_PERIODS * period)
        channel = Channel(
            **vars(self.meter),
            name=self.meter.label,
            parts=parts,
            hash=hash_json([self.times_hasher.hexdigest(), self.watts_hasher.hexdigest()]),
            timestamp_hash=hash_json(self.times_hasher.hexdigest(), [part.row_count for part in parts]),
            period=period,
            covered_duration=int(np.where(is_gap, period, steps.astype(float)) @ counts) + period,
            gap_count=int(counts[is_gap].sum()),
            unsorted_count=self.sorter.stats.unsorted_count,
            duplicate_count=self.sorter.stats.duplicate_count,
            missing_count=self.missing_count + self.stats.out_of_range_count,
        )
        if not max_hold_duration:
            return channel
        part_intervals = [written.covered_intervals for written in written_parts if written.covered_intervals]
        starts = np.concatenate([intervals.starts for intervals in part_intervals])
        ends = np.concatenate([intervals.ends for intervals in part_intervals])
        covered = Intervals(starts, ends).merge_adjacent()
        return dataclasses.replace(
            channel,
            covered_duration=int(covered.lengths.sum()),
            gap_count=len(covered.ends) - 1,
            max_hold_duration=max_hold_duration,
            hold_end_times=tuple(covered.ends[:-1].tolist()),
            last_hold_time=int(covered.ends[-1]) - 1,
        )


def _summarize_part(part: ParquetPart, power: PowerChunk) -> _WrittenPart:
    # Rounded to float32, because a 32-bit sort is the fastest way to count the distinct steps.
    sorted_steps = np.sort(np.diff(power.times).astype(np.float32))
    first_indices = np.flatnonzero(np.r_[True, sorted_steps[1:] != sorted_steps[:-1]][: len(sorted_steps)])
    steps = sorted_steps[first_indices]
    counts = np.diff(first_indices, append=len(sorted_steps))
    if power.end_times is None:
        return _WrittenPart(part, steps, counts, HourlyMeans.from_readings(power.times, power.watts), None, 0)
    intervals = Intervals(power.times, power.end_times)
    hourly = HourlyMeans.from_intervals(intervals, power.watts)
    return _WrittenPart(part, steps, counts, hourly, intervals.merge_adjacent(), int(intervals.lengths.max()))


def _estimate_period(steps: np.ndarray, counts: np.ndarray, meter: Meter) -> int:
    """Return the sampling period in ns: the median spacing.

    REFIT's readings come in bursts, 1 s and then 14 s apart, so for such meters it is the mean spacing. A meter that
    reports on change reveals its sampling period only in its shortest steps.
    """
    short_step, period, long_step = np.quantile(steps, [0.1, 0.5, 0.8], weights=counts, method="inverted_cdf")
    if meter.gap_kind == "hold":
        period = short_step
    elif long_step > MAX_GAP_PERIODS * period and counts.sum() >= 100 and not is_energy(meter.unit):
        is_typical = steps <= 2 * long_step
        period = max(np.average(steps[is_typical], weights=counts[is_typical]), long_step / 2)
    return max(1, int(float(f"{period:.6g}")))


def build_house(
    detected: DetectedHouse,
    streams: Sequence[WrittenStream],
    *,
    dataset: str,
    directory: str,
    source_hash: str,
    store_url: str,
) -> House:
    """Validate a house whose streams are written, and return its manifest entry.

    Args:
        detected: The house as the reader described it.
        streams: The result of `write_stream` for each of its streams.
        dataset: The name of its dataset.
        directory: The directory of its parts, relative to the dataset.
        source_hash: The hash of its source files and reader options.
        store_url: The URL of the store.

    Raises:
        NilmbenchError: If it has no readings.
        AmbiguousInputError: If validation needs a further option from the user.
    """
    meters = sorted((meter for stream in streams for meter in stream.channels), key=lambda meter: meter.channel.number)
    reader_notes = [note for stream in streams for note in stream.log.notes]
    if not meters:
        raise NilmbenchError(" ".join([f"{detected.location} holds no readings.", *reader_notes]))
    channels = _extend_held_channels([meter.channel for meter in meters])
    names = make_unique_names(channels)
    channels = [dataclasses.replace(channel, name=name) for channel, name in zip(channels, names, strict=True)]
    meters = [dataclasses.replace(meter, channel=channel) for meter, channel in zip(meters, channels, strict=True)]
    key_candidates = [column for stream in streams for column in stream.log.key_candidates]
    notes = [*detected.notes, *reader_notes, *validate_house(detected, meters, key_candidates)]
    notes += get_publisher_notes(detected.origin, channels)
    submetered_fraction = None  # meaningless if the mains may be net of generation
    if detected.origin.family or not any(is_generation(channel.label) for channel in channels):
        submetered_fraction = compute_submetered_fraction([meter for meter in meters if not meter.channel.disabled])
    return House(
        dataset=dataset,
        number=detected.number,
        origin=detected.origin,
        channels=tuple(channels),
        hash=hash_house_content(channels, detected.origin),
        submetered_fraction=submetered_fraction,
        skipped_count=sum(stream.log.skipped_count for stream in streams),
        notes=tuple(dict.fromkeys(notes)),
        layout=detected.layout,
        directory=directory,
        source_hash=source_hash,
        store=store_url,
    )


def _extend_held_channels(channels: list[Channel]) -> list[Channel]:
    """Adjust the period and the end of each meter that reports on change.

    Its period is at most that of the mains. Its last reading is held until the house's end, but for no longer than an
    earlier reading was: a longer gap means that the meter was removed.
    """
    mains_period = min((channel.period for channel in channels if channel.is_mains), default=366 * 24 * HOUR)
    house_end = max(
        channel.end if channel.max_hold_duration else channel.end + channel.period - 1 for channel in channels
    )

    def extend_channel(channel: Channel) -> Channel:
        last_time = channel.parts[-1].end
        last_hold_time = channel.last_hold_time
        if last_hold_time == last_time:  # no later empty row ends the reading
            last_hold_time = max(last_time, min(house_end, last_time + channel.max_hold_duration - 1))
        return dataclasses.replace(
            channel,
            period=min(channel.period, mains_period),
            last_hold_time=last_hold_time,
            covered_duration=channel.covered_duration + last_hold_time - channel.last_hold_time,
        )

    return [extend_channel(channel) if channel.gap_kind == "hold" else channel for channel in channels]
