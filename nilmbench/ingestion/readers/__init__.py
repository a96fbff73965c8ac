"""Detection of the format of each source, and dispatch to its reader.

A reader is a module with `detect_houses(files, options, temp_directory)`, listed in `READERS`. It only parses: sorting,
deduplication and validation follow in `nilmbench.ingestion`.
"""

import dataclasses
import importlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import format_list
from nilmbench.core.output_directory import OutputDirectory
from nilmbench.data.archives import ARCHIVE_SUFFIX
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.meter_names import is_only_supply
from nilmbench.ingestion.options import (
    apply_options,
    apply_published_labels,
    find_unknown_meter_error,
    validate_options,
)
from nilmbench.ingestion.readers.file_discovery import list_files
from nilmbench.ingestion.readers.nem12 import is_nem12
from nilmbench.ingestion.source import DetectedHouse, ReaderConfig, build_unsupported_format_error


class ReaderSpec(NamedTuple):
    """The values of --format and the file names that select a reader."""

    formats: tuple[str, ...]
    file_pattern: str


TABULAR_READER = "tabular.reader"
# By module name. In a directory with files of several formats, the first matching reader is used.
READERS = {
    "channel_files": ReaderSpec(("redd", "ukdale", "channels"), r"(channel_\d+|mains)\.dat(\.gz)?"),
    "nilmtk_hdf5": ReaderSpec(("nilmtk",), r".*\.(h5|hdf5?)"),
    "nem12": ReaderSpec(("nem12",), r".*\.nem12(\.gz)?"),
    TABULAR_READER: ReaderSpec(("refit", "csv", "parquet"), r".*\.(parquet|pq|csv|tsv)(\.(gz|gzip|bz2|zstd?|snappy))?"),
}
FORMATS = [name for spec in READERS.values() for name in spec.formats]
UNSUPPORTED_FILES = {
    "JSON": r".*\.(nd)?jsonl?(\.gz)?",
    "XML or HTML": r".*\.(xml|html?)(\.gz)?",
    "spreadsheet": r".*\.(xls[xmb]?|ods|numbers)",
}
SPREADSHEET_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
TEXT_FILE_PATTERN = r"(?!.*(read[ _]?me|licen[cs]e|notes)).*\.txt(\.(gz|bz2|zst))?"  # read only if nothing else matches


def discover_houses(sources: Sequence[object], options: ReaderConfig, temp_directory: Path) -> list[DetectedHouse]:
    """Detect the houses in `sources`, and apply `options` to their meters.

    Args:
        sources: Paths of files, directories or archives; pandas DataFrames; or `nilmtk.DataSet` objects.
        options: The user's description of the sources.
        temp_directory: An existing directory for extracted archives and spill files. The caller keeps it until every
            stream has been read.

    Returns:
        The houses, whose streams parse the readings on demand. With `options.mains_only`, a single house that has only
        its mains.

    Raises:
        AmbiguousInputError: A source has several interpretations. The error names the options that select one.
        HeaderChangedError: A CSV file has a later header. Retry with `options.find_headers`.
        NilmbenchError: An option is invalid, or a source is missing, unsupported or has no readings.
    """
    options = validate_options(options, FORMATS)
    if not sources:
        raise NilmbenchError("No source was given. Give a path, a DataFrame or a nilmtk.DataSet.")
    paths = [_resolve_source_path(source, temp_directory) for source in sources]
    files_by_reader: dict[str, list[Path]] = {}
    for path in paths:
        reader, files = _detect_reader(path, options, temp_directory)
        if reader == TABULAR_READER:
            reader = _detect_reader_by_content(files[0], options.format)
        files_by_reader.setdefault(reader, []).extend(_exclude_estimates(files, options))
    houses: list[DetectedHouse] = []
    for reader, files in files_by_reader.items():
        module = importlib.import_module(f"{__name__}.{reader}")
        houses += map(apply_published_labels, module.detect_houses(list(dict.fromkeys(files)), options, temp_directory))
    if options.house is not None:
        houses = _select_house(houses, options.house, paths)
    if error := find_unknown_meter_error(houses, options):
        if TABULAR_READER in files_by_reader and not options.find_headers:  # a later header may have that column
            return discover_houses(sources, dataclasses.replace(options, find_headers=True), temp_directory)
        raise error
    houses = [apply_options(house, options) for house in houses]
    return [_select_mains(houses)] if options.mains_only else houses


def _select_house(houses: list[DetectedHouse], number: int, source_paths: Sequence[Path]) -> list[DetectedHouse]:
    """Apply --house, which renumbers a single house and otherwise selects one."""
    if len(houses) == 1 and (not houses[0].origin.family or houses[0].location in source_paths):
        return [dataclasses.replace(houses[0], number=number)]
    selected = [house for house in houses if house.number == number]
    if not selected:
        raise build_unknown_name_error("house in the source", number, [house.number for house in houses])
    return selected


def _exclude_estimates(files: list[Path], options: ReaderConfig) -> list[Path]:
    """Reject or skip the output of `predict`, which has the same layout as meter readings."""
    if options.allow_estimates:
        return files
    directories = {parent: OutputDirectory(parent, "predict") for parent in {file.parent for file in files}}
    tracked = {parent / name for parent, directory in directories.items() for name in directory.list_tracked_files()}
    estimates = [file for file in files if file in tracked and directories[file.parent].is_unmodified(file.name)]
    if estimates and (not options.mains_only or estimates == files):
        raise NilmbenchError(
            f"{estimates[0]} holds estimates that `nilmbench predict` wrote, not readings. Move it out of the "
            "source, or name the other files."
        )
    return [file for file in files if file not in estimates]


def _select_mains(houses: Sequence[DetectedHouse]) -> DetectedHouse:
    if len(houses) > 1:
        numbers = format_list([str(house.number) for house in houses])
        raise AmbiguousInputError(
            ValidationIssue(f"The source holds houses {numbers}. Choose one with --house.", [Placeholder("house", "N")])
        )
    meters = houses[0].meters
    mains_numbers = {meter.number for meter in meters if meter.is_mains and not meter.disabled}
    if len(meters) == 1 and not is_only_supply(meters[0].label):
        mains_numbers = {meters[0].number}
    if not mains_numbers:
        names = format_list([meter.label for meter in meters], 30)
        raise AmbiguousInputError(
            ValidationIssue(f"Found no mains among: {names}. Name it with --mains.", [Placeholder("mains", "METER")])
        )
    streams = []
    for stream in houses[0].streams:
        mains = tuple(
            dataclasses.replace(meter, is_mains=True, disabled=False)
            for meter in stream.meters
            if meter.number in mains_numbers
        )
        if mains:
            streams.append(dataclasses.replace(stream, meters=mains))
    return dataclasses.replace(houses[0], streams=tuple(streams))


def _resolve_source_path(source: Any, temp_directory: Path) -> Path:
    if isinstance(source, str | os.PathLike):
        return Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100  (a symlink keeps its name)
    if hasattr(source, "buildings"):  # a nilmtk.DataSet is read from its HDF5 file
        return Path(source.store.store.filename)
    if hasattr(source, "reset_index"):
        from nilmbench.ingestion.readers.tabular.table_source import save_dataframe

        return save_dataframe(source, temp_directory)
    raise NilmbenchError(f"Cannot convert a {type(source).__name__}. Give a path, a DataFrame or a nilmtk.DataSet.")


def _filter_by_name(files: Sequence[Path], pattern: str) -> list[Path]:
    return [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]


def _detect_reader(path: Path, options: ReaderConfig, temp_directory: Path) -> tuple[str, list[Path]]:
    """Return the reader for `path`, by file names, and the files that it should read."""
    if path.name.lower() in ("labels.dat", "metadata") and path.exists():  # these denote their parent directory
        path = path.parent
    files = list_files(path, temp_directory)
    archives = [file for file in files if ARCHIVE_SUFFIX.search(file.name)]
    is_explicit = files == [path]  # a file that the user selects is read regardless of its name
    if options.files and not is_explicit:
        files = [file for file in files if re.search(options.files, file.as_posix(), re.IGNORECASE)]
        if not files and len(archives) != 1:
            raise NilmbenchError(f"No file in {path} matches the pattern of --files or --layout: {options.files}")
        is_explicit = bool(files)
    format_name = "csv" if options.format == "nem12" else options.format  # NEM12 files are usually named .csv
    readers = [reader for reader, spec in READERS.items() if format_name is None or format_name in spec.formats]
    for reader in readers:
        if matches := _filter_by_name(files, READERS[reader].file_pattern):
            return reader, matches
    if path.is_dir() and len(archives) == 1 and not is_explicit:
        return _detect_reader(archives[0], options, temp_directory)
    if TABULAR_READER in readers and (matches := _filter_by_name(files, TEXT_FILE_PATTERN)):
        return TABULAR_READER, matches
    for unsupported_format, pattern in UNSUPPORTED_FILES.items():
        if (matches := _filter_by_name(files, pattern)) and not (is_explicit and options.format):
            raise build_unsupported_format_error(matches[0], unsupported_format)
    if is_explicit and readers[-1] != "channel_files":
        return readers[-1], files
    file_names = ", ".join(file.name for file in files[:5]) or "no files"
    raise NilmbenchError(
        f"Found no meter readings in {path} (it holds {file_names}). Expected channel_N.dat files with labels.dat, a "
        "NILMTK .h5 file, or CSV or Parquet files."
    )


def _detect_reader_by_content(path: Path, format_name: str | None) -> str:
    """A file that is named like a table may be NEM12 or a spreadsheet."""
    with path.open("rb") as file:
        if file.read(4) in SPREADSHEET_SIGNATURES:
            raise build_unsupported_format_error(path, "spreadsheet")
    return "nem12" if format_name == "nem12" or (not format_name and is_nem12(path)) else TABULAR_READER
