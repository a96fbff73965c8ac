"""Extract zip, 7z and tar archives, within limits on their expansion, file count and member paths."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from pathlib import Path

from nilmbench.core.errors import NilmbenchError

ARCHIVE_SUFFIX = re.compile(r"(?i)\.(zip|7z|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))$")
MAX_FILE_COUNT = 100_000
MAX_EXPANSION_RATIO = 200  # the public datasets' archives expand 5 to 30 times
ALWAYS_ALLOWED_BYTES = 1 << 28  # the ratio applies only above this size

_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    EOFError,
    OSError,
    RuntimeError,
)

MemberFilter = Callable[[str], bool]


def check_expansion(path: Path, expanded_bytes: int) -> None:
    """Raise NilmbenchError if `expanded_bytes` exceeds the expansion limit for the compressed file `path`."""
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO * path.stat().st_size):
        raise NilmbenchError(
            f"{path} expands past the limit of {MAX_EXPANSION_RATIO} times its size. If you trust it, unpack it "
            "yourself and convert the result."
        )


def check_free_space(directory: Path, required_bytes: int, operation: str) -> None:
    """Raise NilmbenchError, naming `operation`, if the disk of `directory` has less than `required_bytes` free."""
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise NilmbenchError(
            f"{operation} needs {required_bytes / 1e6:,.0f} MB, and the disk of {directory} has "
            f"{free_bytes / 1e6:,.0f} MB free. Nothing was stored. Free some space, or give a --workspace on another "
            "disk."
        )


def extract_archive(archive: Path, output_directory: Path, include: MemberFilter = lambda name: True) -> None:
    """Extract the members of `archive` whose path satisfies `include` into the new directory `output_directory`.

    Raises:
        NilmbenchError: The archive is corrupt, exceeds a limit, has a member path outside `output_directory`, or
            does not fit on the disk.
    """
    output_directory.mkdir()
    extract = {".zip": _extract_zip, ".7z": _extract_7z}.get(archive.suffix.lower(), _extract_tar)
    try:
        extract(archive, output_directory, include)
    except _ARCHIVE_ERRORS as error:
        raise NilmbenchError(f"Cannot unpack {archive}: {error}") from None


def _extract_zip(archive: Path, output_directory: Path, include: MemberFilter) -> None:
    with zipfile.ZipFile(archive) as reader:
        members = [(member.filename, member.file_size) for member in reader.infolist()]
        reader.extractall(output_directory, _select_members(archive, members, output_directory, include))


def _extract_7z(archive: Path, output_directory: Path, include: MemberFilter) -> None:
    import py7zr

    try:
        with py7zr.SevenZipFile(archive) as reader:
            members = [(member.filename, member.uncompressed) for member in reader.list()]
            reader.extract(output_directory, _select_members(archive, members, output_directory, include))
    except (py7zr.exceptions.ArchiveError, py7zr.exceptions.PasswordRequired) as error:
        raise NilmbenchError(f"Cannot unpack {archive}: {error}") from None


def _extract_tar(archive: Path, output_directory: Path, include: MemberFilter) -> None:
    # Validated member by member, because listing the archive first would decompress it twice.
    with tarfile.open(archive) as reader:
        validated = _iter_valid_members(archive, ((member.name, member.size) for member in reader))
        for member, (name, _) in zip(reader, validated, strict=True):
            if member.isfile() and include(name):
                reader.extract(member, output_directory, set_attrs=False, filter="data")


def _select_members(
    archive: Path, members: Iterable[tuple[str, int]], output_directory: Path, include: MemberFilter
) -> list[str]:
    selected = [(name, size) for name, size in _iter_valid_members(archive, members) if include(name)]
    check_free_space(output_directory, sum(size for _, size in selected), f"Unpacking {archive.name}")
    return [name for name, _ in selected]


def _iter_valid_members(archive: Path, members: Iterable[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    total_bytes = 0
    for file_count, (name, size) in enumerate(members, start=1):
        total_bytes += size
        check_expansion(archive, total_bytes)
        if file_count > MAX_FILE_COUNT:
            raise NilmbenchError(f"{archive} holds more than the limit of {MAX_FILE_COUNT:,} files.")
        if name.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", name):
            raise NilmbenchError(f"{archive} has a member that points outside it: '{name}'.")
        yield name, size
