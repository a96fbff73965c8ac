"""Reads and writes a sweep directory, the source of its report and its MLflow runs. See docs/formats.md."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.output_directory import FileContent, OutputDirectory
from nilmbench.core.workspace import check_format_version, check_writable
from nilmbench.core.yaml_io import to_yaml
from nilmbench.execution.cache import JsonObject
from nilmbench.execution.trial import INTERRUPTED_ERROR
from nilmbench.results.provenance import FORMAT, Provenance

PROVENANCE_FILE = "provenance.json"
RESULTS_FILE = "results.parquet"
BOOTSTRAP_SAMPLES_FILE = "details/draws.parquet"
# Users may edit this file. An edited one is retained, and the new one gets a number in its name.
EDITABLE_FILE = re.compile(r"windows(\.\d+)?\.yaml")
MODEL_DIRECTORIES = ("models", "heads")
RESERVED_FILES = (PROVENANCE_FILE, RESULTS_FILE, "config.yaml", "report.html", "failures.txt")
RESERVED_DIRECTORIES = (*MODEL_DIRECTORIES, "code", "details", "figures", "images", "logs", "predictions", "tables")

type ResultRow = dict[str, Any]  # a row of results.parquet, whose columns depend on the study


@dataclasses.dataclass(frozen=True)
class SweepArtifacts:
    """What a study produces from its completed trials.

    Attributes:
        rows: The rows of results.parquet. A row's `draws` (bootstrap samples) go to BOOTSTRAP_SAMPLES_FILE.
        details: Further tables, each written to `details/<name>.parquet`.
        files: By relative path: bytes, text, Parquet columns, or a function that returns Parquet columns.
        study_metadata: JSON values for the study's report, stored in provenance.json.
    """

    rows: list[ResultRow]
    details: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    files: dict[str, Any] = dataclasses.field(default_factory=dict)
    study_metadata: JsonObject = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class SweepDirectory:
    """A finished or interrupted sweep. Its other tables are read on request."""

    path: Path
    provenance: Provenance
    results: pd.DataFrame

    @property
    def config(self) -> JsonObject:
        """The contents of config.yaml."""
        return self.provenance.config

    @property
    def study_metadata(self) -> JsonObject:
        """The stored `SweepArtifacts.study_metadata`."""
        return self.provenance.study_metadata

    def describe_interruption(self) -> str | None:
        """Return a sentence with the number of finished results, or None if the sweep ran to its end."""
        finished_count = int((self.results["error"] != INTERRUPTED_ERROR).sum())
        if finished_count == len(self.results):
            return None
        return f"Interrupted: {finished_count:,} of {len(self.results):,} finished."

    def read_detail(self, name: str) -> pd.DataFrame:
        """Return `details/<name>.parquet` as `read_table` does, or an empty frame if the sweep has no such table."""
        file = f"details/{name}.parquet"
        return self.read_table(file) if file in self.provenance.files else pd.DataFrame()

    def read_table(self, file: str) -> pd.DataFrame:
        """Return the Parquet file at this relative path. Raise NilmbenchError if it is missing, damaged or modified."""
        return _read_parquet(self.path, file)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the sweep as stored. `migration.read_sweep` also converts an earlier format.

        Raises:
            NilmbenchError: If `directory` holds no sweep, a damaged one, or one of a later format.
        """
        return cls(directory, _read_provenance(directory), _read_parquet(directory, RESULTS_FILE))

    @classmethod
    def write(cls, directory: Path, provenance: Provenance, artifacts: SweepArtifacts, replace: bool = False) -> Self:
        """Replace the sweep in `directory`, and return the new one as `read` would.

        provenance.json is removed first and written last, so a directory that has one is consistent.

        Args:
            directory: Created if it is missing.
            provenance: Its `study_metadata`, `earlier_model_files` and `files` are set here.
            artifacts: The contents.
            replace: Also overwrite files that the user has created or modified.

        Raises:
            NilmbenchError: If such a file would be overwritten and `replace` is false.
        """
        output = _open_output(directory, replace)
        files = {}
        for name, content in _collect_files(provenance, artifacts).items():
            files[output.find_free_name(name, content) if EDITABLE_FILE.fullmatch(name) else name] = content
        declared_files = [name for name in _list_declared_files(directory) if not EDITABLE_FILE.fullmatch(name)]
        earlier_files = list(dict.fromkeys([PROVENANCE_FILE, *output.list_tracked_files(), *declared_files]))
        has_failures = any(row.get("error") for row in artifacts.rows)
        retained_files = _list_unreplaced_model_files(earlier_files, files) if has_failures else []
        provenance = dataclasses.replace(
            provenance,
            format=FORMAT,
            study_metadata=artifacts.study_metadata,
            earlier_model_files=retained_files,
            files=list(files),
        )
        obsolete_files = [name for name in earlier_files if name not in retained_files]
        output.write_files(_build_contents(files, provenance.to_dict()), obsolete_files, declared_files)
        return cls.read(directory)

    def add_files(self, files: Mapping[str, object], replace: bool = False) -> Self:
        """Write `files` as `write` does, add them to provenance.json, and return the updated sweep."""
        # Edited as JSON, so that an earlier format stays as it was stored: `self` may have been migrated in memory.
        declared_files = _list_declared_files(self.path)
        document = _read_provenance_document(self.path)
        file_names = list(dict.fromkeys([*document["files"], *files]))
        contents = _build_contents(files, document | {"files": file_names})
        _open_output(self.path, replace).write_files(contents, legacy_files=declared_files)
        return dataclasses.replace(self, provenance=dataclasses.replace(self.provenance, files=file_names))

    def is_complete(self) -> bool:
        """Return whether it has its report, and every file is as it was written."""
        files = self.provenance.files
        if "report.html" not in files or not all((self.path / name).exists() for name in files):
            return False
        output = _open_output(self.path)
        try:
            for name in set(files) - set(output.list_tracked_files()):
                if name.startswith("details/"):  # without a checksum, only reading detects damage
                    self.read_table(name)
        except NilmbenchError:
            return False
        return not output.list_modified_files(name for name in files if not EDITABLE_FILE.fullmatch(name))


def check_output_directory(directory: Path, replace: bool = False) -> None:
    """Raise NilmbenchError if `directory` is read-only, or if a sweep would overwrite a user's file in it."""
    output = _open_output(directory, replace)
    declared_files = _list_declared_files(directory)
    tracked_files = output.list_tracked_files()
    names = [*tracked_files, *(name for name in RESERVED_FILES if name not in declared_files)]
    subdirectories = [directory / name for name in RESERVED_DIRECTORIES]
    if not tracked_files and not declared_files:
        # A sweep's file names are known only at its end. Next to an earlier sweep's files, the user's may stay.
        for subdirectory in subdirectories:
            paths = sorted(path for path in subdirectory.rglob("*") if not path.is_dir())
            names += [path.relative_to(directory).as_posix() for path in paths]
        names += [f"{name}/any" for name in RESERVED_DIRECTORIES]  # rejected if a file has the directory's name
    output.check_writable(name for name in dict.fromkeys(names) if not EDITABLE_FILE.fullmatch(name))
    for path in (directory, *filter(Path.is_dir, subdirectories)):
        check_writable(path)


def _open_output(directory: Path, replace: bool = False) -> OutputDirectory:
    return OutputDirectory(directory, "sweep", replace)


def _read_provenance_document(directory: Path) -> JsonObject:
    try:
        document = json.loads((directory / PROVENANCE_FILE).read_bytes())
        check_format_version(directory, document["format"], FORMAT)
        Provenance.from_dict(document)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise NilmbenchError(f"{directory} is not the directory of a finished sweep: {error}") from None
    return document


def _read_provenance(directory: Path) -> Provenance:
    return Provenance.from_dict(_read_provenance_document(directory))


def _list_declared_files(directory: Path) -> list[str]:
    """Return the files that provenance.json lists. Format 1 has no checksum manifest, only this list."""
    try:
        provenance = _read_provenance(directory)
    except NilmbenchError:
        return []
    return [PROVENANCE_FILE, *provenance.files, *provenance.earlier_model_files]


def _list_unreplaced_model_files(earlier_files: Sequence[str], files: Mapping[str, object]) -> list[str]:
    """Return the files of the earlier models that have no successor in `files`."""
    new_directories = {tuple(name.split("/")[:2]) for name in files}
    model_files = [name for name in earlier_files if name.split("/")[0] in MODEL_DIRECTORIES]
    return [name for name in model_files if tuple(name.split("/")[:2]) not in new_directories]


def _collect_files(provenance: Provenance, artifacts: SweepArtifacts) -> dict[str, Any]:
    return {
        BOOTSTRAP_SAMPLES_FILE: {row["id"]: row["draws"] for row in artifacts.rows if "draws" in row},
        RESULTS_FILE: pd.DataFrame(artifacts.rows).drop(columns="draws", errors="ignore"),
        "config.yaml": to_yaml(provenance.config),
        **{f"details/{name}.parquet": table for name, table in artifacts.details.items()},
        **artifacts.files,
    }


def _build_contents(files: Mapping[str, object], provenance_document: Mapping[str, object]) -> dict[str, FileContent]:
    contents: dict[str, FileContent] = {
        name: content if isinstance(content, str | bytes) else functools.partial(_write_parquet, content)
        for name, content in files.items()
    }
    return contents | {PROVENANCE_FILE: json.dumps(provenance_document, indent=1)}


def _read_parquet(directory: Path, name: str) -> pd.DataFrame:
    try:
        if not _open_output(directory).list_modified_files([name]):
            return pd.read_parquet(directory / name)
        problem = "has changed since the sweep wrote it"
    except FileNotFoundError:
        problem = "is missing"
    except OSError, ValueError, pa.ArrowException:
        problem = "is damaged"
    raise NilmbenchError(
        f"{directory / name} {problem}. Run the sweep again with --replace: its finished trials come from the cache."
    )


def _write_parquet(content: object, path: Path) -> None:
    columns = content() if callable(content) else content
    if isinstance(columns, pd.DataFrame):
        table = pa.Table.from_pandas(columns, preserve_index=False)
    else:
        table = pa.table(columns)
    time_columns = [column.name for column in table.schema if pa.types.is_timestamp(column.type)]
    pq.write_table(
        table,
        path,
        compression="zstd",
        use_dictionary=[name for name in table.column_names if name not in time_columns],
        column_encoding=dict.fromkeys(time_columns, "DELTA_BINARY_PACKED"),
    )
