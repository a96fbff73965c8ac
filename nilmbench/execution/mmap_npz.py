"""NumPy's .npz files, read an array at a time and without a copy."""

import functools
import math
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from nilmbench.core.errors import NilmbenchError

MIN_MAPPED_BYTES = 2**18  # a smaller array is read: a process can hold a limited number of maps
_HEADER = struct.Struct("<26xHH")  # a member's local header, which ends with the lengths of its name and extra field
_ZIP64_BYTES = 20  # bytes that zipfile adds to that field


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As `np.savez`, but each array starts on a 64-byte boundary, so that a map of it is aligned."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            padding = -(file.tell() + _HEADER.size + len(member.filename.encode()) + _ZIP64_BYTES + 4) % npy.ARRAY_ALIGN
            member.extra = struct.pack(f"<HH{padding}x", 0xFFFF, padding)  # a field that readers do not know, and skip
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, np.asanyarray(array), allow_pickle=False)


@dataclass(frozen=True, eq=False)
class MappedArrays(Mapping[str, np.ndarray]):
    """Read-only arrays that take memory only while they are used, and share it between processes."""

    path: Path
    names: tuple[str, ...]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise KeyError(name)
        try:
            return _read_array(self.path, name)
        except FileNotFoundError:
            raise NilmbenchError("The cache was cleared during the sweep. Run the same command again.") from None


class _ArrayLayout(NamedTuple):
    start: int
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def _read_layouts(file: BinaryIO) -> dict[str, _ArrayLayout]:
    layouts = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            file.seek(member.header_offset)
            file.seek(sum(_HEADER.unpack(file.read(_HEADER.size))), os.SEEK_CUR)
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            header = read_header(file)
            layouts[member.filename.removesuffix(".npy")] = _ArrayLayout(file.tell(), *header)
    return layouts


@functools.lru_cache(maxsize=1024)
def _get_layout_memo(*version: object) -> dict[str, _ArrayLayout]:
    """Return the mutable memo for one version of a file: parsing its layouts costs more than reading a small array."""
    return {}


def _read_array(path: Path, name: str) -> np.ndarray:
    # All reads use one descriptor, because another sweep may replace the file at any moment.
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        layouts = _get_layout_memo(path, status.st_ino, status.st_mtime_ns, status.st_size)
        if not layouts:
            layouts.update(_read_layouts(file))
        start, shape, is_fortran, dtype = layouts[name]
        if dtype.hasobject:
            raise NilmbenchError(f"{path} holds Python objects, so it is not a cache entry. Delete it.")
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_MAPPED_BYTES:
            data = os.pread(file.fileno(), size, start)
        else:
            import pyarrow as pa  # unlike Python's maps, Arrow's keep no file open

            with pa.memory_map(f"/dev/fd/{file.fileno()}") as mapped:
                data = mapped.read_buffer().slice(start, size)
    return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")
