"""Write into a user's directory without losing the user's files.

Without `--replace`, a file is replaced or deleted only if the same command wrote it and it is unmodified. Each
directory has a checksum manifest with the hash of every written file, by command, so `predict` cannot replace a
sweep's file either. Names are relative, so the directory can be moved. docs/formats.md describes the format.
"""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash

from nilmbench.core.atomic_io import create_temp_directory, to_bytes, write_file
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_file
from nilmbench.core.names import format_list
from nilmbench.core.workspace import check_format_version

FORMAT = 1
CHECKSUM_MANIFEST = ".nilmbench-files.json"
BACKUP_DIRECTORY = "earlier"  # for files that an earlier release wrote, and that the user may have edited since

FileContent = str | bytes | Callable[[Path], object]  # a callable writes the file at the path that it receives
FileHashes = dict[str, list[str]]  # by file name: one hash, or the old and the new while the file is being replaced


@dataclass(frozen=True)
class OutputDirectory:
    """A directory as one command may modify it. File names are relative to `path`, with '/' as the separator.

    Attributes:
        path: The directory, which need not exist yet.
        command: The command under which files are tracked, such as "sweep".
        replace: Whether untracked and modified files may be overwritten.
    """

    path: Path
    command: str
    replace: bool = False

    def list_tracked_files(self) -> list[str]:
        """Return the names that this command has written here, including since modified or deleted files."""
        return list(self._read_hashes())

    def is_unmodified(self, name: str) -> bool:
        """Return whether `name` is tracked and still has the content that was written."""
        return self._has_tracked_hash(name, self._read_hashes())

    def list_modified_files(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that are tracked, exist, and no longer have the content that was written."""
        hashes = self._read_hashes()
        existing_names = [name for name in names if name in hashes and self._has_entry(name)]
        return [name for name in existing_names if not self._has_tracked_hash(name, hashes)]

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise NilmbenchError if `write_files` would reject any of `names`. Call it before expensive work."""
        if self.path.exists() and not self.path.is_dir():
            raise _build_not_a_directory_error(self.path)
        hashes = self._read_manifest(strict=not self.replace).get(self.command, {})
        conflicts = []
        for name in names:
            self._check_path(name)
            if self._has_entry(name) and not self.replace and not self._has_tracked_hash(name, hashes):
                conflicts.append(name)
        if not conflicts:
            return
        first_name, *other_names = conflicts
        if first_name in hashes:
            reason = "has changed since it was written"
        else:
            reason = f"is not from `nilmbench {self.command}`"
        others = f" Other conflicting files: {format_list(other_names, 5)}." if other_names else ""
        raise NilmbenchError(
            f"{self.path / first_name} exists already, and {reason}.{others} Nothing was changed. Choose another "
            "output path, or pass --replace."
        )

    def find_free_name(self, name: str, content: str | bytes) -> str:
        """Return the first of `name`, NAME.2.EXT, NAME.3.EXT and so on that is absent, unmodified or has `content`."""
        path = PurePosixPath(name)
        hashes = self._read_hashes()
        content_hash = xxhash.xxh3_128_hexdigest(to_bytes(content))
        numbered_names = (str(path.with_suffix(f".{number}{path.suffix}")) for number in itertools.count(2))
        return next(
            candidate
            for candidate in itertools.chain([name], numbered_names)
            if not self._has_entry(candidate)
            or self._hash_entry(candidate) in (content_hash, *hashes.get(candidate, ()))
        )

    def write_files(
        self, files: Mapping[str, FileContent], drop: Collection[str] = (), legacy_files: Collection[str] = ()
    ) -> None:
        """Write and track `files`, in order.

        Args:
            files: The content of each file, by name.
            drop: Files to delete first, if they are tracked and unmodified.
            legacy_files: Files that an earlier release wrote without a hash. They are moved to BACKUP_DIRECTORY instead
                of being overwritten or deleted.

        Raises:
            NilmbenchError: A user's file would be overwritten. Nothing is changed.
        """
        self.check_writable(())
        with create_temp_directory(self.path) as temp_directory:
            temp_paths = {}
            for index, (name, content) in enumerate(files.items()):
                temp_paths[name] = temp_directory / f"{index}{PurePosixPath(name).suffix}"
                if callable(content):
                    content(temp_paths[name])
                else:
                    temp_paths[name].write_bytes(to_bytes(content))
            self.move_files_in(temp_paths, drop, legacy_files)

    def move_files_in(
        self, temp_paths: Mapping[str, Path], drop: Collection[str] = (), legacy_files: Collection[str] = ()
    ) -> None:
        """Like `write_files`, but rename the complete files `temp_paths`, which are on the same file system."""
        new_hashes = {name: hash_file(temp_path) for name, temp_path in temp_paths.items()}
        with _lock_directory(self.path):
            old_hashes = self._read_hashes()
            # A file that already has the new content is no conflict.
            changed_names = [name for name in new_hashes if self._hash_entry(name) != new_hashes[name]]
            obsolete_names = [name for name in drop if name not in new_hashes]
            outgoing_names = dict.fromkeys([*obsolete_names, *changed_names])
            backup_names = [
                name
                for name in outgoing_names
                if name in legacy_files and name not in old_hashes and self._hash_entry(name)
            ]
            self.check_writable(name for name in changed_names if name not in backup_names)
            deleted_names = [
                name for name in drop if name in outgoing_names and self._has_tracked_hash(name, old_hashes)
            ]

            # With both hashes in the manifest, every file stays tracked if the process is killed during the renames.
            both_hashes = {name: [*old_hashes.get(name, ()), new_hash] for name, new_hash in new_hashes.items()}
            self._write_hashes(old_hashes | both_hashes)
            self._move_to_backup(backup_names)
            for name in deleted_names:
                (self.path / name).unlink()
            for name in changed_names:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                temp_paths[name].replace(self.path / name)
            self._remove_empty_parents([*backup_names, *deleted_names])

            retained = {
                name: hashes for name, hashes in old_hashes.items() if name not in drop and self._has_entry(name)
            }
            self._write_hashes(retained | {name: [new_hash] for name, new_hash in new_hashes.items()})

    def _has_entry(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def _hash_entry(self, name: str) -> str | None:
        """Return None unless `name` is a regular file inside the directory: nilmbench writes nothing else."""
        path = self.path / name
        if path.is_file() and not path.is_symlink() and not _is_outside_directory(name):
            return hash_file(path)
        return None

    def _has_tracked_hash(self, name: str, hashes: FileHashes) -> bool:
        return name in hashes and self._hash_entry(name) in hashes[name]

    def _check_path(self, name: str) -> None:
        """Reject the paths that `--replace` does not allow either."""
        if _is_outside_directory(name):
            raise NilmbenchError(f"'{name}' would be written outside {self.path}.")
        if (self.path / name).is_dir():
            raise NilmbenchError(f"Cannot write the file {self.path / name}: it is a directory. Choose another path.")
        for parent in map(str, PurePosixPath(name).parents):
            if self._has_entry(parent) and not (self.path / parent).is_dir():
                raise _build_not_a_directory_error(self.path / parent)

    def _move_to_backup(self, names: list[str]) -> None:
        numbered_names = (f"{BACKUP_DIRECTORY}-{number}" for number in itertools.count(2))
        candidates = itertools.chain([BACKUP_DIRECTORY], numbered_names)
        backup_directory = self.path / next(candidate for candidate in candidates if not self._has_entry(candidate))
        for name in names:
            (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(backup_directory / name)

    def _remove_empty_parents(self, names: list[str]) -> None:
        parents = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):
                (self.path / parent).rmdir()

    def _read_hashes(self) -> FileHashes:
        return self._read_manifest().get(self.command, {})

    def _read_manifest(self, strict: bool = False) -> dict[str, FileHashes]:
        """Return the hashes by command. A corrupt manifest tracks no file, or raises if `strict`."""
        path = self.path / CHECKSUM_MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            check_format_version(path, manifest["format"], FORMAT)
            hashes_by_command = {}
            for command, files in manifest["by"].items():
                hashes_by_command[command] = {name: list(hashes) for name, hashes in files.items()}
            return hashes_by_command
        except FileNotFoundError, NotADirectoryError:
            return {}
        except ValueError, KeyError, TypeError, AttributeError:
            if strict:
                raise NilmbenchError(f"The checksum manifest {path} is damaged. Delete it.") from None
            return {}

    def _write_hashes(self, hashes: FileHashes) -> None:
        manifest = {"format": FORMAT, "by": self._read_manifest() | {self.command: hashes}}
        write_file(self.path / CHECKSUM_MANIFEST, json.dumps(manifest, indent=1))


@contextlib.contextmanager
def write_tracked_file(path: Path, command: str, replace: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` and tracked under `command` unless the block raises.

    Raises:
        NilmbenchError: `path` is an untracked or modified file and `replace` is false. Checked on entry and on exit.
    """
    output_directory = OutputDirectory(path.parent, command, replace)
    output_directory.check_writable([path.name])
    with create_temp_directory(path.parent) as temp_directory:
        yield temp_directory / path.name
        output_directory.move_files_in({path.name: temp_directory / path.name})


@contextlib.contextmanager
def write_untracked_file(path: Path, replace: bool = False) -> Iterator[Path]:
    """Like `write_tracked_file`, but never overwrite it implicitly later: it may be the last copy of some readings.

    Raises:
        NilmbenchError: `path` is a directory, or exists and `replace` is false. Checked on entry and on exit.
    """
    _check_untracked_path(path, replace)
    with create_temp_directory(path.parent) as temp_directory:
        yield temp_directory / path.name
        _check_untracked_path(path, replace)
        (temp_directory / path.name).replace(path)


def _check_untracked_path(path: Path, replace: bool) -> None:
    if path.is_dir():
        raise NilmbenchError(f"Cannot write the file {path}: it is a directory. Choose another path.")
    if os.path.lexists(path) and not replace:
        raise NilmbenchError(f"{path} exists already. Choose another path, or pass --replace.")


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock the directory itself, so that no lock file is left among the user's files."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # on a file system without locks, a race can only untrack a file
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_outside_directory(name: str) -> bool:
    return name.startswith("/") or ".." in PurePosixPath(name).parts


def _build_not_a_directory_error(path: Path) -> NilmbenchError:
    return NilmbenchError(f"{path} is a file, where a directory is needed. Choose another path.")
