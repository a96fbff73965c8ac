"""The locations of the workspace and the store, and checks on writability and format versions."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nilmbench.core.errors import NilmbenchError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Workspace:
    """The directory of caches and sweeps, and the location of the Parquet store."""

    root: Path
    store: str  # an absolute path or an S3 URL

    @classmethod
    def from_paths(cls, root: PathLike | None = None, store: PathLike | None = None) -> Workspace:
        """Resolve both locations. Nothing is created.

        Args:
            root: Defaults to $NILMBENCH_WORKSPACE, then to ./nilmbench-workspace.
            store: Defaults to $NILMBENCH_STORE, then to `root`/store.
        """
        root_path = Path(root or os.environ.get("NILMBENCH_WORKSPACE") or "nilmbench-workspace").expanduser().resolve()
        store_url = str(store or os.environ.get("NILMBENCH_STORE") or root_path / "store")
        if "://" not in store_url:
            store_url = str(Path(store_url).expanduser().resolve())
        return cls(root_path, store_url)

    def ensure_directory(self, name: str) -> Path:
        """Return the subdirectory `name`, creating it if necessary."""
        directory = self.root / name
        directory.mkdir(parents=True, exist_ok=True)
        return directory


def check_writable(directory: Path) -> None:
    """Raise NilmbenchError unless a file can be written in `directory`, or in its nearest existing ancestor."""
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=ancestor, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        raise NilmbenchError(f"Cannot write to {directory}: {error.strerror}.") from None


@contextmanager
def name_path_if_disk_full(path: Path) -> Iterator[None]:
    """Add `path` to the error of a full disk or quota, which `write` raises without a file name."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename is None:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


def check_format_version(source: object, version: int, max_version: int) -> None:
    """Raise NilmbenchError, naming `source`, if its format `version` is newer than `max_version`."""
    if version > max_version:
        raise NilmbenchError(
            f"{source} has format {version}, and this nilmbench reads up to {max_version}. Upgrade nilmbench."
        )
