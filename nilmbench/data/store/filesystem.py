"""Paths in a local directory or on S3, with the two operations that a shared store needs: atomic writes and a lock."""

import contextlib
import functools
import os
import random
import time
import uuid
from collections.abc import Buffer, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import pyarrow as pa
from pyarrow import fs

from nilmbench.core.atomic_io import write_file
from nilmbench.core.errors import NilmbenchError

LEASE_SECONDS = 60.0  # after which a lock on S3 expires, because its writer is presumed dead

type FencedWrite = Callable[[StoragePath, bytes], None]


@functools.cache
def _open_filesystem(url: str) -> tuple[fs.FileSystem, str]:
    if "://" not in url:
        return fs.LocalFileSystem(), url
    # Otherwise the AWS SDK queries the cloud's metadata address for a region and credentials.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    try:
        filesystem, root = fs.FileSystem.from_uri(url)
    except pa.ArrowInvalid as error:
        raise NilmbenchError(f"The store must be a directory or an s3:// URL: {error}") from None
    return filesystem, root.rstrip("/")


@dataclass(frozen=True)
class StoragePath:
    """A path on a pyarrow file system. `/` appends to it."""

    filesystem: fs.FileSystem
    path: str

    @classmethod
    def from_url(cls, url: str) -> StoragePath:
        """Parse an absolute local path or an S3 URL. Raise NilmbenchError if `url` is invalid."""
        return cls(*_open_filesystem(url))

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(self.filesystem, f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return self.filesystem.type_name == "local"

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound

    def list_entries(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """Return the files and subdirectories by relative path. The result is empty if this is no directory."""
        try:
            selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
            entries = self.filesystem.get_file_info(selector)
        except NotADirectoryError:
            return {}
        return {entry.path.removeprefix(f"{self.path}/"): entry for entry in entries}

    def read_bytes(self) -> bytes | None:
        """Return the file's content, or None if it does not exist."""
        try:
            with self.filesystem.open_input_file(self.path) as file:
                return file.read()
        except FileNotFoundError, NotADirectoryError:
            return None

    def create_file(self, content: Buffer) -> None:
        """Write a file that nothing refers to yet. An interrupt may leave it empty or truncated."""
        if self.is_local:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)

    def write_atomically(self, content: bytes) -> None:
        """Replace the file, so that a reader gets the old or the new content even if the writer is killed."""
        if self.is_local:
            write_file(Path(self.path), content)
            return
        # pyarrow completes an upload when its stream is destroyed, even an empty one, but a copy is atomic.
        temp_path = StoragePath(self.filesystem, f"{self.path}.draft-{uuid.uuid4().hex[:12]}")
        try:
            temp_path.create_file(content)
            self.filesystem.copy_file(temp_path.path, self.path)
        finally:
            temp_path.delete_file()

    def delete_file(self) -> None:
        """Delete the file, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def delete_directory(self) -> None:
        """Delete the directory recursively, if it exists."""
        if self.exists():
            self.filesystem.delete_dir(self.path)


@contextlib.contextmanager
def lock_directory(directory: StoragePath, writer_id: str) -> Iterator[FencedWrite]:
    """Hold the lock in `directory` for the unique `writer_id`. Yield a function that replaces a file atomically.

    That function raises NilmbenchError, and writes nothing, if the lock has expired and passed to another writer.
    """
    if directory.is_local:
        with filelock.FileLock(f"{directory.path}/lock"):
            yield StoragePath.write_atomically
        return
    # S3 has no locks, but a listing shows every completed write. So if two writers each create a ticket and then list
    # the directory, at least one sees the other's ticket and backs off.
    ticket_name = f"{writer_id}.ticket"
    ticket = directory / ticket_name
    try:
        while True:
            ticket.create_file(b"")
            if not _has_competing_ticket(directory, ticket_name):
                break
            ticket.delete_file()
            time.sleep(random.SystemRandom().uniform(0.05, 0.5))
        for name in directory.list_entries():
            if name.endswith(".staged"):  # of a writer whose lock expired
                (directory / name).delete_file()
        yield functools.partial(_write_fenced, ticket, directory / f"{writer_id}.staged")
    finally:
        ticket.delete_file()


def _write_fenced(ticket: StoragePath, staged: StoragePath, target: StoragePath, content: bytes) -> None:
    """Copy `content` to `target` from `staged`, unless another writer has taken the lock.

    That writer deletes `ticket` and then `staged` before it reads anything. So however long this writer stalls between
    two requests, either the check or the copy fails.
    """
    try:
        staged.create_file(content)
        if ticket.exists():
            try:
                staged.filesystem.copy_file(staged.path, target.path)
                return
            except OSError:
                if ticket.exists():
                    raise
        raise NilmbenchError(
            f"The lock on {target.path} expired after {LEASE_SECONDS:g} s and passed to another writer. Nothing was "
            "changed. Run the command again."
        )
    finally:
        staged.delete_file()


def _has_competing_ticket(directory: StoragePath, ticket_name: str) -> bool:
    """Also delete expired tickets. Ages use only the server's clock, because the writers' clocks may differ."""
    entries = directory.list_entries()
    mtimes = {name: entry.mtime.timestamp() for name, entry in entries.items() if name.endswith(".ticket")}
    if ticket_name not in mtimes:
        raise NilmbenchError(f"{directory.path} does not list a file that was just written, so it cannot be a store.")
    now = mtimes.pop(ticket_name)
    for name, mtime in mtimes.items():
        if now - mtime > LEASE_SECONDS:
            (directory / name).delete_file()
    return any(now - mtime <= LEASE_SECONDS for mtime in mtimes.values())
