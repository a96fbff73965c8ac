"""Listing of the files in directories and archives, and reading of text files in blocks of complete lines."""

import codecs
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.yaml_io import detect_encoding
from nilmbench.data.archives import ARCHIVE_SUFFIX, MAX_FILE_COUNT, check_expansion, extract_archive

BLOCK_BYTES = 1 << 22
MAX_LINE_BYTES = 1 << 20
ENCODING_SAMPLE_BYTES = 1 << 14
COMPRESSION_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zstd": "zstd", ".bz2": "bz2", ".zst": "zstd"}


def list_files(source: Path, temp_directory: Path) -> list[Path]:
    """Return the files in `source`, in natural order. An archive is extracted into `temp_directory`."""
    if not source.exists():
        raise NilmbenchError(f"{source} does not exist.")
    if source.is_file():
        return (
            list_files(_extract_to_temp_directory(source, temp_directory), temp_directory)
            if ARCHIVE_SUFFIX.search(source.name)
            else [source]
        )
    files: list[Path] = []
    directories = [source]
    visited = set()
    while directories:
        directory = directories.pop()
        if directory.resolve() in visited or (
            directory != source and _is_workspace_directory(directory.resolve(), temp_directory)
        ):
            continue
        visited.add(directory.resolve())
        for entry in directory.iterdir():
            if entry.name.startswith((".", "~$", "__MACOSX")):
                continue
            if entry.is_dir():
                directories.append(entry)
            else:
                files.append(entry)
        if len(files) + len(visited) > MAX_FILE_COUNT:
            raise NilmbenchError(
                f"{source} holds more than the limit of {MAX_FILE_COUNT:,} files. Give one of its subdirectories."
            )
    return sorted(files, key=make_natural_sort_key)


def make_natural_sort_key(name: object) -> str:
    """Return a key that sorts house2 before house10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def _is_workspace_directory(directory: Path, temp_directory: Path) -> bool:
    """A workspace inside the source holds nilmbench's own tables, which are not meter readings."""
    workspace = next((parent.parent for parent in temp_directory.parents if parent.name == "tmp"), None)
    return directory.parent == workspace and directory.name in ("store", "results", "cache", "mlflow", "quality", "tmp")


def _extract_to_temp_directory(archive: Path, temp_directory: Path) -> Path:
    output_directory = Path(tempfile.mkdtemp(dir=temp_directory), archive.name)
    extract_archive(archive, output_directory)
    return output_directory


def iter_text_blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield a text file, compressed or not, as blocks of UTF-8 lines ending in LF, each with its first line number."""
    line_number = 1
    byte_count = 0
    partial_line = b""
    try:
        with pa.input_stream(path, compression=COMPRESSION_CODECS.get(path.suffix.lower())) as stream:
            head = stream.read(ENCODING_SAMPLE_BYTES)
            # A truncated sample is cut after a line break, at an even offset for UTF-16.
            is_truncated = len(head) == ENCODING_SAMPLE_BYTES
            encoding = detect_encoding(head[: head.rfind(b"\n") // 2 * 2 + 2] if is_truncated else head)
            decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
            chunk = head.removeprefix(codecs.BOM_UTF8) + stream.read(BLOCK_BYTES)
            while chunk:
                byte_count += len(chunk)
                check_expansion(path, byte_count)
                block = partial_line + (
                    chunk if chunk.isascii() and encoding == "utf_8" else decoder.decode(chunk).encode()
                )
                chunk = stream.read(BLOCK_BYTES)
                # A CR at the very end may be half of a CRLF.
                end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1 if chunk else len(block)
                block, partial_line = block[:end], block[end:]
                if b"\r" in block:
                    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                _check_line_lengths(
                    path, line_number, block + partial_line if len(partial_line) > MAX_LINE_BYTES else block
                )
                if block:
                    yield line_number, block
                    line_number += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
    except OSError as error:
        raise NilmbenchError(f"Cannot read {path}: {error}") from None


def _check_line_lengths(path: Path, first_line: int, block: bytes) -> None:
    start = 0
    while len(block) - start > MAX_LINE_BYTES:
        end = block.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            line_number = first_line + block.count(b"\n", 0, start)
            raise NilmbenchError(f"{path}, line {line_number}: longer than the limit of {MAX_LINE_BYTES:,} bytes.")
        start = end + 1
