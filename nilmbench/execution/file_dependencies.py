"""The files and environment variables that a result depends on, and whether they have changed.

A dependency is stored as `{"<kind> <name>": fingerprint}`. The fingerprint is None for a missing file or variable.
"""

import dataclasses
import enum
import functools
import glob
import hashlib
import os
import secrets
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from nilmbench.core.hashing import hash_file, hash_json

Fingerprints = Mapping[str, str | None]

MAX_DIRECTORY_FILES = 10_000  # a larger directory is not hashed, and counts as changed
DEFAULT_WORKSPACE = "nilmbench-workspace"
SWEEP_MANIFEST = ".nilmbench-files.json"
PBKDF2_ITERATIONS = 20_000
_SALT = secrets.token_hex(8)


class AccessType(enum.StrEnum):
    """The property of a path or variable that the code has used."""

    CONTENT = "content"  # a file's bytes, or those of every file under a directory
    PARAMETER = "parameter"  # as CONTENT, for a parameter's value, which may also name an output
    EXISTENCE = "existence"  # the file type, and a symlink's target
    METADATA = "metadata"  # size and modification time
    LISTING = "listing"  # the names in a directory
    GLOB = "glob"  # the matches of a pattern
    VARIABLE = "variable"  # an environment variable's value


@dataclasses.dataclass
class FileDependencies:
    """Collects accesses, and separates the code's inputs from its logs, checkpoints and temporary files."""

    _fingerprints: dict[tuple[AccessType, str], str | None] = dataclasses.field(default_factory=dict)
    _variables: dict[str, str | None] = dataclasses.field(default_factory=dict)  # values, kept in memory only
    _expired_fingerprints: dict[str, str | None] = dataclasses.field(default_factory=dict)
    _written_paths: set[str] = dataclasses.field(default_factory=set)  # absolute

    def add_access(self, kind: AccessType, path: str, fingerprint: str | None = None) -> None:
        """Record the first access to `path`, unless the code has just written it. `fingerprint` defaults to now."""
        if (kind, path) in self._fingerprints:
            return
        # A file that is created only when it is missing, such as downloaded weights, is an input of later runs.
        was_missing = self._fingerprints.get((AccessType.EXISTENCE, path), "") is None
        if was_missing or _make_absolute(path) not in self._written_paths:
            self._fingerprints[kind, path] = fingerprint or compute_fingerprint(kind, path)

    def add_write(self, path: str) -> None:
        self._written_paths.add(_make_absolute(path))

    def add_variable(self, name: str) -> None:
        self._variables.setdefault(name, os.environ.get(name))

    def collect_fingerprints(self) -> dict[str, str | None]:
        """Return every dependency so far. Paths that the code created count in the state in which it left them."""
        modified_paths = set(self._written_paths)
        for path in self._written_paths:
            modified_paths.update(map(str, Path(path).parents))
        for (kind, name), fingerprint in list(self._fingerprints.items()):
            is_modified = _make_absolute(name) in modified_paths
            exists = os.path.lexists(name)
            if kind is AccessType.PARAMETER and fingerprint is None and exists:
                is_modified = True  # created by native code or a subprocess
            if is_modified and (kind in (AccessType.PARAMETER, AccessType.METADATA) or not exists):
                del self._fingerprints[kind, name]
            elif kind is AccessType.GLOB:
                if not modified_paths.isdisjoint(map(_make_absolute, _find_matches(name))):
                    self._fingerprints[kind, name] = compute_fingerprint(kind, name)
            elif is_modified and (fingerprint is None or kind is AccessType.LISTING):
                self._fingerprints[kind, name] = compute_fingerprint(kind, name)
            elif not exists:  # a temporary file that native code or a subprocess wrote
                self._fingerprints[kind, name] = None
        self._written_paths.clear()
        fingerprints = {f"{kind} {name}": fingerprint for (kind, name), fingerprint in self._fingerprints.items()}
        for name, value in self._variables.items():
            fingerprints[f"{AccessType.VARIABLE} {name}"] = _hash_variable(value, _SALT)
        return self._expired_fingerprints | fingerprints

    def expire_fingerprints(self) -> None:
        """Fingerprint each dependency again at its next access. Until then, the code may still hold its old value."""
        self._expired_fingerprints = self.collect_fingerprints()
        self._fingerprints, self._variables = {}, {}


def is_unchanged(fingerprints: Fingerprints) -> bool:
    """Return whether every dependency from `FileDependencies.collect_fingerprints` still has its fingerprint."""
    for dependency, expected in fingerprints.items():
        kind, _, name = dependency.partition(" ")
        if kind == AccessType.VARIABLE:
            salt = (expected or "").partition(":")[0]
            actual = _hash_variable(os.environ.get(name), salt)
        elif kind in AccessType:
            actual = compute_fingerprint(AccessType(kind), name)
        else:
            return False
        if actual != expected:
            return False
    return True


def compute_fingerprint(kind: AccessType, name: str) -> str | None:
    """Return the current fingerprint of a path or glob pattern, or None if the path is missing or unreadable."""
    try:
        match kind:
            case AccessType.CONTENT | AccessType.PARAMETER:
                return _hash_directory(Path(name)) if Path(name).is_dir() else _hash_file(Path(name))
            case AccessType.EXISTENCE:
                return _describe_file_type(Path(name))
            case AccessType.METADATA:
                status = Path(name).stat()
                return f"{status.st_size} {status.st_mtime_ns}"
            case AccessType.LISTING:
                return _hash_names(Path(name).iterdir())
            case _:
                return _hash_names(map(Path, _find_matches(name)))
    except OSError, ValueError:
        return None


def _make_absolute(path: str) -> str:
    return os.path.normpath(Path(path).absolute())


def _find_matches(pattern: str) -> list[str]:
    return glob.glob(pattern, recursive=True, include_hidden=True)  # noqa: PTH207 (the pattern may be absolute)


def _describe_file_type(path: Path) -> str:
    if path.is_symlink():
        return f"symlink {path.readlink()} {path.exists()}"
    return stat.filemode(path.stat().st_mode)[0]


def _is_generated(path: Path) -> bool:
    """Bytecode, the workspace and sweep directories change beside a model's files without any change to the model."""
    return "__pycache__" in path.parts or path.name == DEFAULT_WORKSPACE or (path / SWEEP_MANIFEST).exists()


def _hash_names(paths: Iterable[Path]) -> str:
    return hash_json(sorted(str(path) for path in paths if not _is_generated(path)))


def _hash_directory(directory: Path) -> str:
    files: list[Path] = []
    visited_directories: set[Path] = set()
    pending_paths = [directory]
    while pending_paths:
        path = pending_paths.pop()
        if not path.is_dir():
            files.append(path)
        elif path.resolve() not in visited_directories and os.access(path, os.R_OK):  # symlinks can form cycles
            visited_directories.add(path.resolve())
            pending_paths += sorted(child for child in path.iterdir() if not _is_generated(child))
        if len(files) + len(visited_directories) > MAX_DIRECTORY_FILES:
            return secrets.token_hex()
    return hash_json({str(file): compute_fingerprint(AccessType.CONTENT, str(file)) for file in files})


def _hash_file(path: Path) -> str:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device could block
        return "special file"
    return _hash_file_version(path, status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size)


@functools.lru_cache(maxsize=4 * MAX_DIRECTORY_FILES)
def _hash_file_version(path: Path, *version: int) -> str:
    return hash_file(path)


@functools.lru_cache(maxsize=1024)
def _hash_variable(value: str | None, salt: str) -> str | None:
    """Salted and slow, as for a password, because the value may be one."""
    if value is None:
        return None
    return f"{salt}:{hashlib.pbkdf2_hmac('sha256', os.fsencode(value), salt.encode(), PBKDF2_ITERATIONS).hex()}"
