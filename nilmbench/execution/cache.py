"""Results by key, on disk. Resuming, repeating and extending a sweep all rely on it."""

import dataclasses
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nilmbench.core.atomic_io import write_atomically
from nilmbench.execution.file_dependencies import Fingerprints, is_unchanged
from nilmbench.execution.mmap_npz import MappedArrays, write_npz

_HEADER_MEMBER = "facts"  # as in every release, so that `clear` recognises old entries
_READ_ERRORS = (OSError, ValueError, EOFError, KeyError, TypeError, RuntimeError, SyntaxError, zipfile.BadZipFile)

type JsonObject = dict[str, Any]


class SearchPoint(NamedTuple):
    """A sampled point, with its validation score in the last round that it reached."""

    search_name: str
    parameters: dict[str, object]
    data_fraction: float
    score: float


@dataclasses.dataclass(frozen=True)
class TrialResult:
    """The output of a trial or a shared input: JSON values and arrays, so that reading it runs no code."""

    metadata: JsonObject = dataclasses.field(default_factory=dict)  # the producer's payload
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    error: str | None = None  # a result with an error is never cached
    traceback: str = ""
    log: str = ""  # a worker's stdout and stderr
    hardware: str | None = None
    node: str | None = None
    dependencies: Fingerprints = dataclasses.field(default_factory=dict)  # what user code has read
    score: float | None = None  # of a validation trial: higher is better
    search_points: Sequence[SearchPoint] = ()  # of a SearchTrial

    def to_dict(self) -> dict[str, object]:
        """Return every field but `arrays`, as JSON values."""
        return {name: value for name, value in vars(self).items() if name != "arrays"}


@dataclasses.dataclass(frozen=True)
class ResultCache:
    """One `<key>.npz` file in `directory` for each result."""

    directory: Path

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.npz"

    def get(self, key: str) -> TrialResult | None:
        """Return the result, whose arrays are read-only and read on use.

        Returns None if the entry is absent, fails its checksums, or depends on a file or variable that has changed.
        """
        header = _read_header(self._get_path(key), verify=True)
        try:
            result = _parse_header(header, self._get_path(key))
        except KeyError, TypeError:  # absent, or written by another release
            return None
        return result if is_unchanged(result.dependencies) else None

    def put(self, key: str, result: TrialResult, replace: bool = False) -> TrialResult:
        """Store `result`, and return it as `get` would, so that computed and cached results cannot differ.

        Unless `replace` is true, a valid entry is kept, because the sweep that wrote it may still be reading it.
        """
        existing = None if replace else self.get(key)
        if existing and set(existing.arrays) >= set(result.arrays):
            return existing
        text = json.dumps({"key": key, "arrays": [*result.arrays], "fields": result.to_dict()}, default=np.generic.item)
        with write_atomically(self._get_path(key)) as temp_path:
            write_npz(temp_path, dict(**{_HEADER_MEMBER: np.frombuffer(text.encode(), np.uint8)}, **result.arrays))
        return _parse_header(json.loads(text), self._get_path(key))

    def get_size(self) -> tuple[int, int]:
        """Return the number of entries and their total size in bytes."""
        sizes = [path.stat().st_size for path in self._list_entries()]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Delete every entry, and no other file."""
        for path in self._list_entries():
            path.unlink(missing_ok=True)

    def _list_entries(self) -> list[Path]:
        """The directory may also hold the user's files. An entry's header has its file name as the key."""
        return [path for path in self.directory.glob("*.npz") if _read_header(path, verify=False)]


def _read_header(path: Path, verify: bool) -> JsonObject:
    """Return an empty dict unless `path` is a complete entry for the key in its name."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{_HEADER_MEMBER}.npy") as stream:
            header = json.loads(np.lib.format.read_array(stream, allow_pickle=False).tobytes())
            is_complete = archive.namelist() == [f"{name}.npy" for name in (_HEADER_MEMBER, *header["arrays"])]
            return header if is_complete and header["key"] == path.stem and not (verify and archive.testzip()) else {}
    except _READ_ERRORS:
        return {}


def _parse_header(header: JsonObject, path: Path) -> TrialResult:
    fields = header["fields"] | {"search_points": [SearchPoint(*point) for point in header["fields"]["search_points"]]}
    return TrialResult(arrays=MappedArrays(path, tuple(header["arrays"])), **fields)
