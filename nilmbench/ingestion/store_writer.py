"""Writes detected houses to the store in one atomic transaction."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask.system

from nilmbench.core.atomic_io import create_temp_directory
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_file, hash_json
from nilmbench.core.workspace import Workspace
from nilmbench.data.alignment import compute_with_dask
from nilmbench.data.house import House
from nilmbench.data.store.manifest import FORMAT
from nilmbench.data.store.parquet_store import Store, is_channel_intact
from nilmbench.data.store.transaction import StoreTransaction, should_repair
from nilmbench.ingestion.channel_writer import WrittenStream, build_house, write_stream
from nilmbench.ingestion.source import DetectedHouse, MeterStream, ReaderConfig
from nilmbench.version import __version__


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The result of `convert`.

    Attributes:
        name: The dataset's name.
        houses: The houses of the source, as stored.
        unchanged: The numbers of the houses that were stored already.
    """

    name: str
    houses: list[House]
    unchanged: list[int]


@dataclasses.dataclass(frozen=True)
class _Scheduler:
    compute: Callable[[Sequence[tuple[object, ...]]], list[Any]]
    spill_directory: Path | None  # None on a cluster, where each worker uses its default temporary directory


@contextlib.contextmanager
def create_conversion_directory(workspace: Workspace) -> Iterator[Path]:
    """Yield a temporary directory in `workspace`. An OSError inside the block is raised as NilmbenchError."""
    try:
        with create_temp_directory(workspace.root / "tmp") as directory:
            yield directory
    except OSError as error:
        raise NilmbenchError(f"The conversion stopped, and what was stored before is unchanged: {error}") from None


def store_houses(
    houses: Sequence[DetectedHouse],
    name: str,
    options: ReaderConfig,
    store: Store,
    temp_directory: Path,
    replace: bool = False,
    address: str | None = None,
) -> Conversion:
    """Convert, validate and store `houses`. Other processes may write to the dataset concurrently.

    Args:
        houses: The houses that a reader detected. One whose source hash is stored already is not read again.
        name: The dataset's name.
        options: The reader's options, which are part of the source hash.
        store: The store to write to.
        temp_directory: Holds the spill files.
        replace: Overwrite stored houses that have the same number and other data.
        address: The Ray cluster to convert on. None uses local threads.

    Raises:
        NilmbenchError: If a house fails validation, or conflicts with a stored one. The dataset is then unchanged.
    """
    listing = store.read_listing(name)
    stored: dict[int, House] = {}
    if not replace:
        stored = {house.number: listing.houses[house.number] for house in houses if house.number in listing.houses}
    use_counts = collections.Counter(file for house in houses for file in _list_files(house))
    # Hash now the files that decide whether a house is skipped, and those of several streams. The tasks hash the rest.
    early_files: set[Path] = set()
    for house in houses:
        early_files.update(file for file in _list_files(house) if house.number in stored or use_counts[file] > 1)
    file_hashes = dict(zip(early_files, compute_with_dask([(hash_file, file) for file in early_files]), strict=True))
    damaged_directories = _find_damaged_directories(stored.values())
    unchanged = {
        house.number: old_house
        for house in houses
        if (old_house := stored.get(house.number))
        and old_house.directory not in damaged_directories
        and old_house.source_hash == _hash_source(house, options, file_hashes)
    }
    pending = [house for house in houses if house.number not in unchanged]
    written: dict[int, House] = {}
    if pending or should_repair(store, name, listing):
        with StoreTransaction(store, name, [house.number for house in pending]).start_transaction() as transaction:
            with _start_scheduler(address if pending else None, list(use_counts), store, temp_directory) as scheduler:
                written = _write_houses(pending, name, options, store, transaction.directories, file_hashes, scheduler)
            with transaction.lock_dataset() as current_listing:
                if not replace:
                    reused = _select_reusable_houses(written, current_listing.houses, damaged_directories)
                    written |= reused
                    unchanged |= reused
                if written or not current_listing.is_intact:
                    transaction.commit_houses(current_listing, written)
    all_houses = unchanged | written
    return Conversion(name, [all_houses[house.number] for house in houses], sorted(unchanged))


def _find_damaged_directories(houses: Iterable[House]) -> set[str]:
    """Return the directories of the houses that have a missing or altered part."""
    channels = [(house, channel) for house in houses for channel in house.channels]
    intact_flags = compute_with_dask([(is_channel_intact, *pair) for pair in channels])
    return {house.directory for (house, _), is_intact in zip(channels, intact_flags, strict=True) if not is_intact}


def _hash_source(house: DetectedHouse, options: ReaderConfig, file_hashes: dict[Path, str]) -> str:
    return hash_json(
        __version__, FORMAT, dataclasses.asdict(options), dataclasses.asdict(house.origin),
        [dataclasses.asdict(meter) for meter in house.meters], [file_hashes[file] for file in _list_files(house)],
    )  # fmt: skip


def _write_houses(
    houses: Sequence[DetectedHouse],
    name: str,
    options: ReaderConfig,
    store: Store,
    directories: dict[int, str],
    file_hashes: dict[Path, str],
    scheduler: _Scheduler,
) -> dict[int, House]:
    """Write the parts of `houses`, and return their manifest entries by house number."""
    # The largest first, so that the last to finish is a small one.
    streams = sorted(
        ((house, stream) for house in houses for stream in house.streams),
        key=lambda pair: -sum(file.stat().st_size for file in pair[1].files),
    )
    tasks = []
    for house, stream in streams:
        unhashed_files = set(stream.files) - file_hashes.keys()
        directory = f"{name}/{directories[house.number]}"
        tasks.append((_hash_and_write_stream, stream, unhashed_files, store, directory, scheduler.spill_directory))
    file_hashes = dict(file_hashes)
    results = collections.defaultdict(list)
    for (house, _), (new_hashes, written_stream) in zip(streams, scheduler.compute(tasks), strict=True):
        file_hashes |= new_hashes
        results[house.number].append(written_stream)
    return {
        house.number: build_house(
            house,
            results[house.number],
            dataset=name,
            directory=directories[house.number],
            source_hash=_hash_source(house, options, file_hashes),
            store_url=store.url,
        )
        for house in houses
    }


def _select_reusable_houses(
    written: dict[int, House], stored: dict[int, House], damaged_directories: set[str]
) -> dict[int, House]:
    """Return the written houses that are stored intact already, pointing at the stored parts: a sweep may be reading.

    Raises:
        NilmbenchError: If a stored house has the same number and other data.
    """
    reusable = {}
    for number in sorted(written.keys() & stored.keys()):
        new_house, old_house = written[number], stored[number]
        if old_house.hash != new_house.hash:
            raise NilmbenchError(
                f"{new_house} is stored already, with other data or names. Nothing was changed. Give another --name or "
                "--house, or --replace it."
            )
        if old_house.directory not in damaged_directories:
            channels = tuple(
                dataclasses.replace(new_channel, parts=old_channel.parts, timestamp_hash=old_channel.timestamp_hash)
                for new_channel, old_channel in zip(new_house.channels, old_house.channels, strict=True)
            )
            reusable[number] = dataclasses.replace(new_house, directory=old_house.directory, channels=channels)
    return reusable


def _list_files(house: DetectedHouse) -> list[Path]:
    return [file for stream in house.streams for file in stream.files]


def _hash_and_write_stream(
    stream: MeterStream, unhashed_files: set[Path], store: Store, directory: str, spill_directory: Path | None
) -> tuple[dict[Path, str], WrittenStream]:
    """Hash just before parsing, so that a source larger than the page cache is read from the disk once."""
    return {file: hash_file(file) for file in unhashed_files}, write_stream(stream, store, directory, spill_directory)


def _get_file_sizes(files: Sequence[Path]) -> list[int]:
    return [file.stat().st_size if file.exists() else -1 for file in files]


@contextlib.contextmanager
def _start_scheduler(
    address: str | None, files: Sequence[Path], store: Store, temp_directory: Path
) -> Iterator[_Scheduler]:
    """Yield the cluster at `address` if all its nodes can read `files`, else a local thread pool."""
    if address is not None:
        from nilmbench.data.cluster_access import connect_to_cluster
        from nilmbench.execution.ray_cluster import run_on_each_node, use_dask_on_ray

        # If the workers cannot see the source, to send it would take longer than to convert it here.
        with connect_to_cluster(address, None, store, writes_store=True):
            sizes_by_node = run_on_each_node(functools.partial(_get_file_sizes, files))
            if all(sizes == _get_file_sizes(files) for sizes in sizes_by_node.values()):
                with use_dask_on_ray():
                    yield _Scheduler(compute_with_dask, None)
                return
    # Dask raises at the first failure. Leaving this block waits for the other writers, so that cleanup is complete.
    # The pool is passed, not put in Dask's config, which a conversion in another thread would share.
    with ThreadPoolExecutor(dask.system.CPU_COUNT) as pool:
        yield _Scheduler(functools.partial(compute_with_dask, scheduler="threads", pool=pool), temp_directory)
