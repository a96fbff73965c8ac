"""The Parquet store, in a directory or on S3. docs/formats.md describes the layout.

A dataset consists of what its manifest lists, and only a `StoreTransaction` modifies it. Times are nanoseconds.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.data.house import Channel, House, ParquetPart
from nilmbench.data.public_datasets import format_download_command, is_downloadable
from nilmbench.data.store.filesystem import StoragePath
from nilmbench.data.store.manifest import decode_manifest

ROW_GROUP_SIZE = 1 << 17
MILLISECOND = 10**6
MANIFEST_FILE = "manifest.json"
# A copy of a house's manifest entry, next to its parts. Readers of Parquet directories skip names that start with '_'.
HOUSE_ENTRY_FILE = "_house.json"
HOUSE_DIRECTORY_PATTERN = re.compile(r"house=(\d+)/version=[0-9a-f]{12}")

_EMPTY_STORE_HINT = (
    "Run `nilmbench convert SOURCE` first, or `nilmbench download ukdale` or `nilmbench download refit`."
)


def validate_dataset_name(name: str) -> str:
    """Return `name`. Raise NilmbenchError if it is not safe as a directory name."""
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name):
        raise NilmbenchError(f"'{name}' cannot name a dataset. Use letters, digits, '-', '_' and '.'.")
    return name


@dataclasses.dataclass(frozen=True)
class DatasetListing:
    """A dataset's houses: from its manifest, or recovered from the house entries if that is missing or corrupt."""

    houses: dict[int, House]
    is_intact: bool = True  # whether `houses` came from the manifest, or nothing is stored
    corrupt_manifest: bytes | None = None  # its content, if it exists but cannot be decoded
    orphaned_houses: tuple[int, ...] = ()  # without a manifest: the houses that have parts but no entry


@dataclasses.dataclass(frozen=True)
class Store:
    """Reads dataset metadata from, and writes parts to, the store at `url`: an absolute path or an S3 URL."""

    url: str

    def get_path(self, name: str) -> StoragePath:
        """Return the path `name`, relative to the store's root."""
        return StoragePath.from_url(self.url) / name

    def list_datasets(self, required: bool = False) -> list[str]:
        """Return the sorted dataset names. Raise NilmbenchError if there are none and `required` is true."""
        entries = StoragePath.from_url(self.url).list_entries()
        names = sorted(name for name, entry in entries.items() if not entry.is_file and self._is_dataset(name))
        if required and not names:
            raise NilmbenchError(f"No dataset is stored in {self.url}. {_EMPTY_STORE_HINT}")
        return names

    def get_houses(self, dataset: str) -> dict[int, House]:
        """Return the houses of `dataset` by number, or {} if it is not stored.

        Raises:
            NilmbenchError: The manifest is corrupt, and a house cannot be recovered.
        """
        listing = self.read_listing(dataset)
        if listing.corrupt_manifest is not None and listing.orphaned_houses:
            raise NilmbenchError(
                f"{self.get_path(dataset).path}/{MANIFEST_FILE} is damaged, and nothing else describes house "
                f"{', '.join(map(str, listing.orphaned_houses))}. Restore it from a copy, or convert the dataset again."
            )
        return listing.houses

    def find_dataset(self, dataset: str) -> dict[int, House]:
        """Like `get_houses`, but ignore letter case, and raise NilmbenchError if `dataset` is not stored."""
        names = self.list_datasets(required=not is_downloadable(dataset))
        matches = [dataset] if dataset in names else [name for name in names if name.casefold() == dataset.casefold()]
        if not matches:
            error = build_unknown_name_error("dataset", dataset, names)
            raise NilmbenchError(f"{error}{_format_download_hint(dataset)}")
        return self.get_houses(matches[0])

    def get_house(self, dataset: str, number: int | None = None, default_number: int | None = None) -> House:
        """Return house `number` of `dataset`. If it is None, return the only house, or else house `default_number`.

        Raises:
            NilmbenchError: There is no such dataset or house.
        """
        houses = self.find_dataset(dataset)
        if number is None:
            number = next(iter(houses)) if len(houses) == 1 else default_number
            if number not in houses:
                raise NilmbenchError(f"{dataset} has houses {', '.join(map(str, houses))}. Choose one with --house.")
        if number not in houses:
            error = build_unknown_name_error(f"house of {dataset}", number, houses)
            raise NilmbenchError(f"{error}{_format_download_hint(dataset, number)}")
        return houses[number]

    def read_listing(self, dataset: str) -> DatasetListing:
        """Read the manifest of `dataset`, or recover its houses from their entries.

        Raises:
            NilmbenchError: The name is invalid, the format is too new, or manifest.json belongs to something else.
        """
        manifest_path = self.get_path(validate_dataset_name(dataset)) / MANIFEST_FILE
        for _ in range(2):  # on S3, one read can get the size of the old manifest and the bytes of the new
            content = manifest_path.read_bytes()
            if content is None:
                return self._read_house_entries(dataset)
            houses = self._decode_houses(content, manifest_path, dataset)
            if houses is not None:
                return DatasetListing(houses)
        recovered = self._read_house_entries(dataset)
        if not recovered.houses and not recovered.orphaned_houses:
            raise NilmbenchError(f"{manifest_path.path} is not a dataset's manifest. Choose another --name or --store.")
        return dataclasses.replace(recovered, is_intact=False, corrupt_manifest=content)

    def write_part(self, directory: str, file: str, times: np.ndarray, watts: np.ndarray) -> ParquetPart:
        """Write one Parquet part, and return its manifest entry.

        Args:
            directory: The house's directory, relative to the store's root.
            file: The part's path, relative to `directory`.
            times: Sorted int64 nanoseconds, not empty.
            watts: float64, of the same length.
        """
        milliseconds = times // MILLISECOND  # smaller deltas pack into fewer bits
        if np.array_equal(milliseconds * MILLISECOND, times):
            time_column = _to_arrow_view(milliseconds, pa.timestamp("ms", "UTC"))
        else:
            time_column = _to_arrow_view(times, pa.timestamp("ns", "UTC"))
        sink = pa.BufferOutputStream()
        pq.write_table(
            pa.Table.from_arrays([time_column, _to_arrow_view(watts, pa.float64())], ["time", "watts"]),
            sink,
            compression="zstd",
            row_group_size=ROW_GROUP_SIZE,
            use_dictionary=["watts"],
            column_encoding={"time": "DELTA_BINARY_PACKED"},
            write_statistics=["time"],
            write_page_checksum=True,
        )
        content = sink.getvalue()
        (self.get_path(directory) / file).create_file(content)
        return ParquetPart(file, len(times), int(times[0]), int(times[-1]), xxhash.xxh3_128_hexdigest(content))

    def _is_dataset(self, name: str) -> bool:
        entries = self.get_path(name).list_entries()
        has_houses = any(entry_name.startswith("house=") for entry_name in entries)
        return has_houses and (MANIFEST_FILE in entries or bool(self._read_house_entries(name).houses))

    def _read_house_entries(self, dataset: str) -> DatasetListing:
        root = self.get_path(dataset)
        entries = root.list_entries(recursive=True)
        stored_numbers = set()
        entry_files = []
        for name in entries:
            if match := HOUSE_DIRECTORY_PATTERN.fullmatch(name):
                stored_numbers.add(int(match[1]))
                if f"{name}/{HOUSE_ENTRY_FILE}" in entries:
                    entry_files.append(f"{name}/{HOUSE_ENTRY_FILE}")
        houses: dict[int, House] = {}
        for name in sorted(entry_files, key=lambda name: entries[name].mtime_ns):  # the latest version wins
            houses |= self._decode_houses((root / name).read_bytes() or b"", root / name, dataset) or {}
        orphaned_houses = tuple(sorted(stored_numbers - houses.keys()))
        return DatasetListing(dict(sorted(houses.items())), is_intact=not houses, orphaned_houses=orphaned_houses)

    def _decode_houses(self, content: bytes, path: StoragePath, dataset: str) -> dict[int, House] | None:
        try:
            return decode_manifest(content, path.path, dataset, self.url)
        except ValueError, KeyError, TypeError:
            return None


class _PartSlice(NamedTuple):
    part_index: int
    row_groups: list[int]
    rows: slice  # within the concatenation of `row_groups`


class ChannelSlice:
    """A channel's readings in [start, end), read from only the row groups that contain them.

    Times cost more to decode than watts, so one slice serves every channel with the same `timestamp_hash`.

    Attributes:
        times: int64 nanoseconds.

    Raises:
        NilmbenchError: A part is missing or corrupt.
    """

    def __init__(self, house: House, channel: Channel, start: int, end: int) -> None:
        self.house = house
        self._part_slices = []
        chunks = []
        for part_index, part in enumerate(channel.parts):
            if part.end < start or part.start >= end:
                continue
            with self._open_part(part) as file:
                time_unit = MILLISECOND if file.schema_arrow.field("time").type.unit == "ms" else 1
                row_groups = _select_row_groups(file, time_unit, start, end)
                times = _read_column(file, row_groups, "time", np.int64) * time_unit
            rows = slice(*np.searchsorted(times, [start, end]))
            self._part_slices.append(_PartSlice(part_index, row_groups, rows))
            chunks.append(times[rows])
        self.times = _concatenate_chunks(chunks, np.int64)

    def read_watts(self, channel: Channel) -> np.ndarray:
        """Return the float64 watts of `channel` at `times`. It must have the slice's `timestamp_hash`."""
        chunks = []
        for part_index, row_groups, rows in self._part_slices:
            with self._open_part(channel.parts[part_index]) as file:
                chunks.append(_read_column(file, row_groups, "watts", np.float64)[rows])
        return _concatenate_chunks(chunks, np.float64)

    @contextlib.contextmanager
    def _open_part(self, part: ParquetPart) -> Iterator[pq.ParquetFile]:
        path = _get_part_path(self.house, part)
        try:
            _verify_part_once(self.house.store, path.path, part)
            with pq.ParquetFile(path.filesystem.open_input_file(path.path), page_checksum_verification=True) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise NilmbenchError(
                f"Cannot read {path.path} ({error}). Convert {self.house} again with --replace."
            ) from None


def read_channel(house: House, channel: Channel, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 times and float64 watts in [start, end). Raise NilmbenchError if a part is unreadable."""
    channel_slice = ChannelSlice(house, channel, start, end)
    return channel_slice.times, channel_slice.read_watts(channel)


def is_channel_intact(house: House, channel: Channel) -> bool:
    """Return whether every part of `channel` exists and is unmodified."""
    for part in channel.parts:
        content = _get_part_path(house, part).read_bytes()
        if content is None or not _is_part_intact(content, part):
            return False
    return True


# pyarrow's own conversions import pandas, which takes as long as converting a house.
def to_numpy_view(array: pa.Array, dtype: type) -> np.ndarray:
    """Return a zero-copy view of an Arrow array of 8-byte values without nulls."""
    return np.frombuffer(array.buffers()[1], dtype, len(array), 8 * array.offset)


def _to_arrow_view(values: np.ndarray, arrow_type: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(arrow_type, len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


def _format_download_hint(dataset: str, *houses: int) -> str:
    if not is_downloadable(dataset, houses):
        return ""
    return f" To store it, run `{format_download_command(dataset, houses)}`."


def _is_part_intact(content: bytes, part: ParquetPart) -> bool:
    if part.hash:
        return xxhash.xxh3_128_hexdigest(content) == part.hash
    try:  # format 1 stored no hash, but each page has a checksum
        with pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True) as file:
            return file.read(["time", "watts"], use_threads=False).shape == (part.row_count, 2)
    except OSError, ValueError, pa.ArrowException:
        return False


@functools.lru_cache(maxsize=1 << 16)
def _verify_part_once(store_url: str, path: str, part: ParquetPart) -> None:
    """Pages have checksums, but a flipped byte between pages can hide rows, or make pyarrow abort the process."""
    if not part.hash:
        return
    content = StoragePath(StoragePath.from_url(store_url).filesystem, path).read_bytes()
    if not _is_part_intact(content or b"", part):
        raise OSError("it is missing, or has changed since it was written")


def _get_part_path(house: House, part: ParquetPart) -> StoragePath:
    return StoragePath.from_url(house.store) / house.dataset / house.directory / part.file


def _select_row_groups(file: pq.ParquetFile, time_unit: int, start: int, end: int) -> list[int]:
    row_groups = []
    for index in range(file.num_row_groups):
        statistics = file.metadata.row_group(index).column(0).statistics
        if statistics.max_raw * time_unit >= start and statistics.min_raw * time_unit < end:
            row_groups.append(index)
    return row_groups


def _read_column(file: pq.ParquetFile, row_groups: list[int], name: str, dtype: type) -> np.ndarray:
    chunks = file.read_row_groups(row_groups, [name], use_threads=False).column(0).chunks
    return _concatenate_chunks([to_numpy_view(chunk, dtype) for chunk in chunks if len(chunk)], dtype)


def _concatenate_chunks(chunks: list[np.ndarray], dtype: type) -> np.ndarray:
    return chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0, dtype), *chunks])
