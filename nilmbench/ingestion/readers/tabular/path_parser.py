"""Extraction of house and meter names from file and directory names."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.ingestion.meter_names import is_meter_name
from nilmbench.ingestion.readers.file_discovery import make_natural_sort_key
from nilmbench.ingestion.source import parse_house_number

TABLE_SUFFIX = re.compile(r"(?i)(\.(csv|tsv|txt|dat|parquet|pq|gz|gzip|bz2|zstd?|snappy))+$")
YEAR_PATTERN = r"(?:19|20)\d\d"


@dataclass(frozen=True)
class ParsedPath:
    """A file's stem and its directories below the common root of all files, with dates removed."""

    path: Path
    stem: str
    directories: tuple[str, ...]
    captures: tuple[tuple[str, str], ...] = ()  # the named groups of --files: house, meter and instance

    def get_capture(self, name: str) -> str:
        return dict(self.captures).get(name, "")

    @property
    def full_stem(self) -> str:
        return TABLE_SUFFIX.sub("", self.path.name)


@dataclass(frozen=True)
class HouseId:
    """A house's number, and its name in the source if that differs."""

    number: int | None
    name: str | None = None


def parse_paths(paths: Sequence[Path], pattern: str | None = None) -> dict[Path, ParsedPath]:
    """Parse `paths` relative to their common directory. `pattern` is the regular expression of --files."""
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return {path: _parse_path(path, root, pattern) for path in paths}


def _parse_path(path: Path, root: Path, pattern: str | None) -> ParsedPath:
    is_below_year = bool(re.fullmatch(YEAR_PATTERN, root.name))
    directories = []
    for name in path.parent.relative_to(root).parts:
        if undated_name := _remove_dates(name, is_below_year):
            directories.append(re.sub(r"(?i)^(meter|sensor|appliance|device|name)=", "", undated_name))
        is_below_year = is_below_year or bool(re.fullmatch(YEAR_PATTERN, name))
    stem = _remove_dates(TABLE_SUFFIX.sub("", path.name), is_below_year)
    match = re.search(pattern, path.as_posix(), re.IGNORECASE) if pattern else None
    captures = tuple(match.groupdict("").items()) if match else ()
    return ParsedPath(path, stem, tuple(directories), captures)


def _remove_dates(name: str, is_below_year: bool) -> str:
    if is_below_year and re.fullmatch(r"\d\d?", name):  # the month or day in 2024/03/17
        return ""
    months = "|".join(load_builtin_config("spellings")["time_words"])
    for pattern in (
        rf"(?<!\d)\d\d?[._-]\d\d?[._-]{YEAR_PATTERN}(?!\d)",
        rf"(?<![a-z])(?:\d\d?[ _-]?)?(?:{months})(?![a-z])(?:[ _-]?\d\d?(?!\d))?",
        rf"(?<!\d){YEAR_PATTERN}(?:[\d_.:-]|[TWQ](?=\d)|(?<=\d)Z)*",
        r"(?<!\d)1\d{9}(?:\d{3})?(?!\d)",
        r"(?<![a-z])(?:part|chunk|week|day|month|year|date)[ _=-]?(?:\d[\da-f-]*|$)",
        r"\(\d+\)$",  # the suffix that a browser gives to a repeated download
    ):
        name = re.sub(rf"(?i)[\s_-]*{pattern}", "_", name)
    return re.sub("_+", "_", name).strip("_- .=")


def _find_house_name(parsed: ParsedPath) -> str | None:
    words = "|".join(load_builtin_config("spellings")["house_names"])
    pattern = rf"(?<![A-Za-z])(?i:{words})(?:[ _=-]?\d+|[ _=-][A-Za-z](?![A-Za-z])|[A-Z](?![a-z]))"
    for name in (parsed.stem, *reversed(parsed.directories)):
        if match := re.search(pattern, name):
            return match[0]
    return None


def _find_house_number(parsed: ParsedPath) -> int | None:
    numbers = map(parse_house_number, (parsed.path.name, parsed.path.parent.name, *parsed.directories))
    return next((number for number in numbers if number is not None), None)


def assign_houses(parsed_paths: Collection[ParsedPath], houses_in: str | None) -> dict[Path, HouseId]:
    """Return the house of each file. `houses_in` is "file", "folder" or "none", or None to infer it."""
    if houses_in == "none":
        return {parsed.path: HouseId(None) for parsed in parsed_paths}
    if not houses_in and all(parsed.get_capture("house") for parsed in parsed_paths):
        names = {parsed.path: re.sub(r"^0+(?=\d)", "", parsed.get_capture("house")) for parsed in parsed_paths}
    elif houses_in == "file":
        names = _get_distinct_stems(parsed_paths)
    elif houses_in == "folder":
        names = {parsed.path: (parsed.directories or [parsed.path.parent.name])[0] for parsed in parsed_paths}
    else:
        numbers = {parsed.path: _find_house_number(parsed) for parsed in parsed_paths}
        detected_names = {parsed.path: _find_house_name(parsed) for parsed in parsed_paths}
        distinct_names = set(detected_names.values())
        # Only "house" and "building" number a single house: home2.csv by itself is not house 2.
        if None not in numbers.values() or None in distinct_names or len(distinct_names) < 2:
            return {path: HouseId(number) for path, number in numbers.items()}
        names = {path: str(name) for path, name in detected_names.items()}
    house_ids = assign_house_numbers(set(names.values()))
    return {path: house_ids[name] for path, name in names.items()}


def assign_house_numbers(names: Collection[str]) -> dict[str, HouseId]:
    """Use the last number in each name if these are unique. Otherwise number the houses from 1, in natural order."""
    numbers = {}
    for name in names:
        digit_runs = re.findall(r"\d+", name)
        if digit_runs and len(digit_runs[-1].lstrip("0")) < 16:
            numbers[name] = int(digit_runs[-1])
    if len(set(numbers.values())) < len(names) or (len(names) == 1 and not all(map(str.isdigit, names))):
        numbers = {name: number for number, name in enumerate(sorted(names, key=make_natural_sort_key), 1)}
    return {name: HouseId(number, None if name == str(number) else name) for name, number in numbers.items()}


def _get_distinct_stems(parsed_paths: Collection[ParsedPath]) -> dict[Path, str]:
    """Return the file stems. They keep their dates if nothing else distinguishes them."""
    if len({parsed.stem for parsed in parsed_paths}) == 1:
        return {parsed.path: parsed.full_stem for parsed in parsed_paths}
    return {parsed.path: parsed.stem or parsed.full_stem for parsed in parsed_paths}


def get_meter_names(parsed_paths: Collection[ParsedPath], meters_in: str | None) -> dict[Path, str]:
    """Return the meter name that each path of one house implies, or "" if it implies none."""
    if meters_in == "file":
        return _get_distinct_stems(parsed_paths)
    stems_differ = len({parsed.stem for parsed in parsed_paths}) > 1
    directories_differ = len({parsed.directories for parsed in parsed_paths}) > 1

    def get_name(parsed: ParsedPath) -> str:
        if parsed.get_capture("meter"):
            return parsed.get_capture("meter")
        directory_name = "_".join(parsed.directories) if directories_differ else ""
        if meters_in == "folder":
            stem = parsed.stem if is_meter_name(parsed.stem) else ""
            return "_".join(filter(None, (directory_name, stem))) or parsed.path.parent.name
        candidates = (parsed.stem, *reversed(parsed.directories), "" if parsed.stem else parsed.path.parent.name)
        recognised_name = next(filter(is_meter_name, candidates), "")
        return recognised_name or (parsed.stem if stems_differ else "") or directory_name or parsed.stem

    return {parsed.path: get_name(parsed) for parsed in parsed_paths}
