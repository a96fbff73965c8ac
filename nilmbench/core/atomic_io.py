"""Atomic file writes, and temporary directories that are cleaned up even after their process is killed."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from nilmbench.core.workspace import name_path_if_disk_full

_LOCK_FILE_PATTERN = re.compile(r"\.nilmbench-scratch-[0-9a-f]{32}\.lock")


@contextlib.contextmanager
def create_temp_directory(parent: Path) -> Iterator[Path]:
    """Yield a new private directory in `parent`, and delete it on exit.

    Temporary directories that killed processes left in `parent` are deleted first.
    """
    parent.mkdir(parents=True, exist_ok=True)
    _delete_stale_directories(parent)
    lock_path = parent / f".nilmbench-scratch-{uuid.uuid4().hex}.lock"
    temp_directory = lock_path.with_suffix("")
    with name_path_if_disk_full(parent), filelock.FileLock(lock_path):
        try:
            temp_directory.mkdir(mode=0o700)
            yield temp_directory
        finally:
            _delete_temp_directory(lock_path)


def _delete_stale_directories(parent: Path) -> None:
    for lock_path in parent.glob(".nilmbench-scratch-*.lock"):
        if _LOCK_FILE_PATTERN.fullmatch(lock_path.name):
            # A held lock belongs to a running process, and one that cannot be opened belongs to another user.
            with contextlib.suppress(OSError), filelock.FileLock(lock_path, blocking=False):
                _delete_temp_directory(lock_path)


def _delete_temp_directory(lock_path: Path) -> None:
    shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)
    lock_path.unlink(missing_ok=True)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".draft-{uuid.uuid4().hex[:12]}{''.join(path.suffixes[-2:])}")
    try:
        with name_path_if_disk_full(path):
            yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically, creating its parent directories. Text is encoded as UTF-8."""
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(to_bytes(content))


def to_bytes(content: str | bytes) -> bytes:
    """Encode text as UTF-8, and return bytes unchanged."""
    return content.encode() if isinstance(content, str) else content
