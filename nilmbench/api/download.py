"""`download`: fetch a public dataset from its publisher and convert it into the store."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from nilmbench.api.convert import convert
from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.output_directory import OutputDirectory
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.data.archives import extract_archive
from nilmbench.data.http_download import download_file, has_checksum
from nilmbench.data.public_datasets import PublicDataset, get_public_dataset
from nilmbench.data.store.parquet_store import validate_dataset_name
from nilmbench.ingestion.source import parse_house_number
from nilmbench.ingestion.store_writer import Conversion, create_conversion_directory
from nilmbench.reporting.terminal import show_progress

ALGORITHM_BY_DIGIT_COUNT = {32: "md5", 64: "sha256"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Download(Conversion):
    """The result of `download`: the conversion, with the archive that was kept and the dataset's terms of use."""

    archive: Path
    licence: str
    citation: str


def download(
    dataset: str,
    *,
    house: int | Sequence[int] | None = None,
    name: str | None = None,
    mirror: str | None = None,
    checksum: str | None = None,
    replace: bool = False,
    progress: bool = True,
    workspace: PathLike | None = None,
    store: PathLike | None = None,
) -> Download:
    """Download a public dataset, verify it, and store it as `convert` would. The same call resumes a download.

    Args:
        dataset: "ukdale", "refit" or "plegma".
        house: The house numbers to store. Default: all.
        name: The stored dataset's name. Default: `dataset`.
        mirror: Another URL of the archive, or of its directory if it ends in "/".
        checksum: An MD5 or SHA-256 digest that replaces the known checksum and size.
        replace: Replace other data stored under the same name and house.
        progress: Show progress on the terminal.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.
        store: The store's directory or S3 URL. Default: $NILMBENCH_STORE, else the workspace's store.

    Returns:
        The `name`, `houses` and `unchanged` of `convert`, the path of the retained `archive`, and the dataset's
        `licence` and `citation`.

    Raises:
        NilmbenchError: If an argument is invalid, or the download, extraction or conversion fails. Nothing is stored.
    """
    source = _apply_overrides(get_public_dataset(dataset), mirror, checksum)
    house_numbers = {house} if isinstance(house, int) else set(house or ())
    if unknown_numbers := house_numbers - set(source.houses):
        raise build_unknown_name_error(f"house of {source.title}", min(unknown_numbers), source.houses)
    name = name and validate_dataset_name(name)
    resolved_workspace = Workspace.from_paths(workspace, store)
    with show_progress(progress) as report_progress:
        download_directory = OutputDirectory(resolved_workspace.ensure_directory("downloads"), "download", replace)
        archive = _fetch_archive(source, download_directory, report_progress)
        with create_conversion_directory(resolved_workspace) as temp_directory:
            report_progress(f"Unpacking {source.file}", 0, 0)
            extracted_directory = temp_directory / source.name
            _extract_houses(archive, house_numbers, extracted_directory)
            report_progress(f"Converting {source.title}", 0, 0)
            conversion = convert(
                extracted_directory,
                name=name,
                layout=source.layout,
                replace=replace,
                workspace=resolved_workspace.root,
                store=resolved_workspace.store,
            )
    return Download(**vars(conversion), archive=archive, licence=source.licence, citation=source.citation)


def _apply_overrides(source: PublicDataset, mirror: str | None, checksum: str | None) -> PublicDataset:
    if mirror:
        if not re.match(r"(?i)https?://", mirror):
            raise NilmbenchError("--mirror takes an http:// or https:// address. `nilmbench convert` takes a file.")
        source = dataclasses.replace(source, url=mirror + source.file if mirror.endswith("/") else mirror)
    if checksum:
        digits = checksum.strip().lower().rpartition(":")[2]
        if len(digits) not in ALGORITHM_BY_DIGIT_COUNT or not re.fullmatch("[0-9a-f]+", digits):
            raise NilmbenchError(f"--checksum '{checksum}' is not the output of sha256sum or md5sum.")
        source = dataclasses.replace(source, checksum=f"{ALGORITHM_BY_DIGIT_COUNT[len(digits)]}:{digits}", size=None)
    return source


def _fetch_archive(
    source: PublicDataset, directory: OutputDirectory, report_progress: Callable[[str, float, float], None]
) -> Path:
    """Return the verified archive. An existing file with the right checksum is used as it is."""
    path = directory.path / source.file
    # Named by its checksum, so that it resumes from any mirror and never as the start of another file.
    partial_path = directory.path / f".{source.file}.{source.checksum[-16:]}.part"
    has_started = False

    def report_bytes(downloaded_bytes: int, total_bytes: int | None) -> None:
        nonlocal has_started
        total = f" of {total_bytes / 1e6:,.0f}" if total_bytes else ""
        text = f"Downloading {source.file}: {downloaded_bytes / 1e6:,.0f}{total} MB"
        if not has_started:
            report_progress(text, 0, total_bytes or 0)
            has_started = True
        report_progress(text, downloaded_bytes, total_bytes or 0)

    with filelock.FileLock(partial_path.with_suffix(".lock")):
        if path.is_file():
            report_progress(f"Checking {path}", 0, 0)
            if has_checksum(path, source.checksum):
                return path
        directory.check_writable([source.file])
        download_file(source, partial_path, report_bytes)
        directory.move_files_in({source.file: partial_path})
    return path


def _extract_houses(archive: Path, house_numbers: set[int], output_directory: Path) -> None:
    """Extract only these houses (all if empty) and the shared files: UK-DALE is many times the size of its zip."""
    extract_archive(
        archive, output_directory, lambda name: not house_numbers or parse_house_number(name) in (None, *house_numbers)
    )
    extracted_numbers = {
        parse_house_number(str(path.relative_to(output_directory))) for path in output_directory.rglob("*")
    }
    if missing_numbers := house_numbers - extracted_numbers:
        raise NilmbenchError(f"{archive} holds no house {min(missing_numbers)}. Nothing was stored.")
