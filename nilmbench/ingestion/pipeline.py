"""Runs the readers and validation on a source, and reports all unresolved issues in one error."""

import dataclasses
import os
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nilmbench.core.errors import NilmbenchError
from nilmbench.data.house import House
from nilmbench.data.store.parquet_store import Store
from nilmbench.ingestion.diagnostics import AmbiguousInputError, Placeholder, ValidationIssue
from nilmbench.ingestion.options import format_arguments, to_explicit_keywords
from nilmbench.ingestion.readers import discover_houses
from nilmbench.ingestion.source import DetectedHouse, HeaderChangedError, ReaderConfig
from nilmbench.ingestion.store_writer import Conversion, store_houses


@dataclass(frozen=True)
class UserCommand:
    """The user's command without its sources and reader options, for the template that ends an error message."""

    name: str
    leading_arguments: Sequence[object] = ()  # the arguments before the sources
    options: Mapping[str, object] = field(default_factory=dict)


def read_sources[T](
    sources: Sequence[object],
    options: ReaderConfig,
    temp_directory: Path,
    command: UserCommand,
    process_houses: Callable[[list[DetectedHouse], ReaderConfig], T],
) -> T:
    """Detect the houses in `sources`, and return `process_houses(houses, options)`.

    Args:
        sources: Paths, DataFrames or NILMTK DataSets.
        options: The reader's options.
        temp_directory: Holds extracted archives and other intermediate files.
        command: The user's command, for the error message.
        process_houses: Reads the houses. It is called again if a file turns out to have several headers.

    Raises:
        NilmbenchError: If a source is invalid or ambiguous. In the latter case the message ends with `command` as a
            template that has a placeholder for each missing option.
    """
    try:
        try:
            return process_houses(discover_houses(sources, options, temp_directory), options)
        except HeaderChangedError:
            return process_houses(
                discover_houses(sources, dataclasses.replace(options, find_headers=True), temp_directory), options
            )
    except AmbiguousInputError as error:
        raise NilmbenchError(_format_issues(error.issues, sources, options, command)) from None


def convert_to_temp_store(
    houses: Sequence[DetectedHouse], options: ReaderConfig, temp_directory: Path, name: str = "trial"
) -> Conversion:
    """Convert and validate `houses` as the dataset `name`, in a temporary store under `temp_directory`."""
    return store_houses(houses, name, options, Store(tempfile.mkdtemp(dir=temp_directory)), temp_directory)


def read_mains(
    sources: Sequence[object], options: ReaderConfig, temp_directory: Path, command: UserCommand
) -> tuple[House, list[Path]]:
    """Convert the mains of the one house in `sources` into a temporary store under `temp_directory`.

    Returns:
        The house, and the files that it was read from.

    Raises:
        NilmbenchError: As `read_sources` does.
    """

    def store_mains(houses: list[DetectedHouse], options: ReaderConfig) -> tuple[House, list[Path]]:
        files = [file for stream in houses[0].streams for file in stream.files]
        return convert_to_temp_store(houses, options, temp_directory, "mains").houses[0], files

    return read_sources(sources, dataclasses.replace(options, mains_only=True), temp_directory, command, store_mains)


def _format_issues(
    issues: Sequence[ValidationIssue], sources: Sequence[object], options: ReaderConfig, command: UserCommand
) -> str:
    lines = [issue.text for issue in issues]
    placeholders = list(dict.fromkeys(placeholder for issue in issues for placeholder in issue.placeholders))
    if not placeholders:
        return "\n".join(lines)
    keywords = dict(to_explicit_keywords(options))
    for placeholder in placeholders:  # the answer replaces the rejected value
        value = keywords.get(placeholder.option)
        if isinstance(value, str) and not placeholder.meter:
            del keywords[placeholder.option]
    keywords |= {name: value for name, value in command.options.items() if value}
    if all(isinstance(source, str | os.PathLike) for source in sources):
        template = _format_command(command, sources, keywords, placeholders)
    else:
        template = _format_python_call(command, keywords, placeholders)
    return "\n".join([*lines, "Replace each <PLACEHOLDER> with your answer, and run:", f"  {template}"])


def _format_command(
    command: UserCommand, sources: Sequence[object], keywords: Mapping[str, object], placeholders: Sequence[Placeholder]
) -> str:
    words = ["nilmbench", command.name, *command.leading_arguments, *sources, *format_arguments(keywords)]
    arguments = [shlex.quote(str(word)) for word in words]
    for option, value, meter in placeholders:
        if option:
            arguments.append(f"--{option.replace('_', '-')}")
        arguments.append(f"{shlex.quote(meter)}=<{value}>" if meter else f"<{value}>")
    return " ".join(arguments)


def _format_python_call(
    command: UserCommand, keywords: Mapping[str, object], placeholders: Sequence[Placeholder]
) -> str:
    arguments = [*(repr(str(word)) for word in command.leading_arguments), "source"]
    unresolved_options = list(dict.fromkeys(placeholder.option for placeholder in placeholders))
    for name, value in keywords.items():
        if name not in unresolved_options:
            arguments.append(f"{name}={os.fspath(value) if isinstance(value, os.PathLike) else value!r}")
    for name in unresolved_options:
        matches = [placeholder for placeholder in placeholders if placeholder.option == name]
        entries = [f"{placeholder.meter!r}: <{placeholder.value}>" for placeholder in matches if placeholder.meter]
        if isinstance(previous := keywords.get(name), Mapping) and entries:
            entries = [*(f"{meter!r}: {setting!r}" for meter, setting in previous.items()), *entries]
        text = "{" + ", ".join(entries) + "}" if entries else f"<{matches[0].value}>"
        arguments.append(f"{name}={text}" if name else text)
    return f"nilmbench.{command.name}({', '.join(arguments)})"
