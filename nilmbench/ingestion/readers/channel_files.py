"""The reader of REDD's and UK-DALE's layout: a directory per house, with labels.dat and a file per channel."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import format_list, normalize_name
from nilmbench.core.yaml_io import load_builtin_config, read_text
from nilmbench.data.house import SIMULATED_MARKER_FILE, HouseOrigin, Meter, get_appliance_type
from nilmbench.data.store.parquet_store import to_numpy_view
from nilmbench.ingestion.readers.file_discovery import iter_text_blocks
from nilmbench.ingestion.source import (
    Block,
    DetectedHouse,
    MeterStream,
    ParseErrorCounter,
    ReaderConfig,
    ReaderLog,
    from_epoch,
    parse_house_number,
)

CHANNEL_FILE_NAME = re.compile(r"(?i)(?:channel_(\d+)|mains)\.dat(?:\.gz)?")
MAINS_FILE_NUMBER = 0  # of mains.dat, UK-DALE's 1 s meter


def detect_houses(files: Sequence[Path], options: ReaderConfig, temp_directory: Path) -> list[DetectedHouse]:
    """Return a house for each directory of channel `files`."""
    houses = []
    for directory in dict.fromkeys(file.parent for file in files):
        houses.append(_build_house(directory, [file for file in files if file.parent == directory], options))
    if len({(house.origin.family, house.number) for house in houses}) < len(houses):
        # Several directories match one published house, so their names decide the numbers.
        return [
            dataclasses.replace(house, number=parse_house_number(house.location.name) or house.number)
            for house in houses
        ]
    return houses


def _build_house(directory: Path, files: Sequence[Path], options: ReaderConfig) -> DetectedHouse:
    entries = {path.name.lower(): path for path in directory.iterdir()}
    labels = _read_labels(entries["labels.dat"]) if "labels.dat" in entries else {}
    directory_number = parse_house_number(directory.name)
    family, published_number = _match_published_house(labels, directory_number, options.format)
    if options.format in ("redd", "ukdale") and not family:
        family = options.format
        published_number = options.house or directory_number or 1
    metadata = load_builtin_config("datasets").get(family, {})
    if not labels and published_number in metadata.get("houses", {}):
        labels = dict(enumerate(metadata["houses"][published_number], 1))

    channel_files = _map_channel_files(directory, files)
    notes = []
    streams = []
    for number, file in channel_files.items():
        if number == MAINS_FILE_NUMBER:
            meter = Meter(max(*labels, *channel_files, 0) + 1, "mains", is_mains=True, ac_type="active")
            notes.append(f"{file.name}: its active power is stored as 'mains', and is the mains that studies use.")
        else:
            label = labels.get(number, f"channel_{number}")
            is_mains = get_appliance_type(label) == "mains"
            is_clamp = is_mains or number in metadata.get("clamps", {}).get(published_number, ())
            ac_type = metadata.get("mains_ac_type" if is_clamp else "submeter_ac_type")
            meter = Meter(number, label, is_mains, ac_type, disabled=is_mains and MAINS_FILE_NUMBER in channel_files)
            if number not in labels:
                notes.append(f"{file.name} has no label, and is stored as '{label}'.")
        field_count = 4 if number == MAINS_FILE_NUMBER else 2
        streams.append(
            MeterStream((meter,), (file,), functools.partial(_read_channel, file, meter.number, field_count))
        )
    if unmatched_labels := [f"{number} {label}" for number, label in labels.items() if number not in channel_files]:
        notes.append(f"Labels without a file: {format_list(unmatched_labels, 6)}.")
    timezone = options.timezone or metadata.get("timezone", "UTC")
    origin = HouseOrigin("channels", family, published_number, timezone, SIMULATED_MARKER_FILE.lower() in entries)
    label_source = ", named by labels.dat" if "labels.dat" in entries else ""
    layout = (f"Meters: one per file, with Unix times and values{label_source}.",)
    house_number = published_number or directory_number or 1
    return DetectedHouse(house_number, origin, directory, tuple(streams), tuple(notes), layout=layout)


def _map_channel_files(directory: Path, files: Sequence[Path]) -> dict[int, Path]:
    channel_files: dict[int, Path] = {}
    for file in files:
        if match := CHANNEL_FILE_NAME.fullmatch(file.name):
            number = int(match[1] or MAINS_FILE_NUMBER)
            if number in channel_files:
                raise NilmbenchError(
                    f"{directory} has two files for channel {number}. Remove one, such as {channel_files[number].name}."
                )
            channel_files[number] = file
    return channel_files


def _read_labels(path: Path) -> dict[int, str]:
    labels: dict[int, str] = {}
    for line_number, text in enumerate(read_text(path).splitlines(), 1):
        if match := re.fullmatch(r'"?(\d+)"?[\s,;]+"?([^\s",;].*?)"?[,;]*', text.strip()):
            if labels.setdefault(int(match[1]), match[2]) != match[2]:
                raise NilmbenchError(f"{path}, line {line_number}: channel {match[1]} has two labels.")
        elif labels and text.strip(" \t,;\x1a") and not text.startswith("#"):  # a title may precede the labels
            raise NilmbenchError(
                f"{path}, line {line_number}: expected a channel number and a label, not {text[:60]!r}."
            )
    return labels


def _match_published_house(
    labels: dict[int, str], directory_number: int | None, format_name: str | None
) -> tuple[str | None, int | None]:
    """Return the dataset and house that `labels` match, allowing for missing, extra and a few changed labels."""
    candidates = []
    for family in ("redd", "ukdale") if format_name is None else {format_name} - {"channels"}:
        for house, published in load_builtin_config("datasets")[family]["houses"].items():
            shared = [number for number in labels if 1 <= number <= len(published)]
            matches = [
                number for number in shared if normalize_name(labels[number]) == normalize_name(published[number - 1])
            ]
            has_submeter_match = any(get_appliance_type(labels[number]) != "mains" for number in matches)
            min_match_count = max(2 if house == directory_number else 3, 0.85 * len(shared), 0.5 * len(labels))
            if has_submeter_match and len(matches) >= min_match_count:
                candidates.append((len(matches), house == directory_number, family, house))
    return max(candidates)[2:] if candidates else (None, None)


def _read_channel(path: Path, meter_number: int, field_count: int, log: ReaderLog) -> Iterator[Block]:
    errors = ParseErrorCounter(path)
    for first_line, block in iter_text_blocks(path):
        times, watts = _parse_strict(block, field_count) or _parse_lenient(block, field_count, first_line, errors)
        errors.valid_count += len(times)
        yield times, {meter_number: watts}
    errors.close(log, "a Unix time and watts on each line")


def _parse_strict(block: bytes, field_count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Parse a block in the exact published format, or return None. Ten times as fast as `_parse_lenient`."""
    has_integer_times = b"." not in block[: block.find(b" ")]
    column_names = ["time", "watts", "apparent_power", "voltage"][:field_count]
    try:
        table = csv.read_csv(
            pa.py_buffer(block),
            csv.ReadOptions(column_names=column_names, use_threads=False, block_size=len(block) + 1),
            csv.ParseOptions(delimiter=" ", quote_char=False),
            csv.ConvertOptions(
                column_types={"time": pa.int64() if has_integer_times else pa.float64(), "watts": pa.float64()},
                include_columns=["time", "watts"],
                null_values=[],
            ),
        ).combine_chunks()
    except pa.ArrowInvalid:
        return None
    if not len(table):
        return None
    times = from_epoch(to_numpy_view(table[0].chunk(0), np.int64 if has_integer_times else np.float64))
    return (times, to_numpy_view(table[1].chunk(0), np.float64)) if times.all() else None


def _parse_lenient(
    block: bytes, field_count: int, first_line: int, errors: ParseErrorCounter
) -> tuple[np.ndarray, np.ndarray]:
    """Parse a block with any separator or decimal mark, and add its invalid lines to `errors`."""
    import pyarrow.compute as pc

    lines = pc.split_pattern(pa.array([block.decode()], pa.large_string()), "\n").flatten()
    lines = pc.utf8_trim(pc.replace_substring(lines, '"', ""), " \t,;\x1a\xa0")
    number = r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?"
    separator = r"(?:[ \t]*[,;][ \t]*|[ \t\xa0]+)"
    pattern = (
        rf"(?i)^(?P<time>\d{{9,19}}(?:[.,]\d+)??|\d\.\d{{9,}}e\+?\d+){separator}"
        rf"(?:(?P<watts>{number})|nan|null|none|#?n/?a)(?:{separator}\S+){{{field_count - 2}}}$"
    )
    fields = pc.extract_regex(lines, pattern)
    time_texts, watt_texts = (
        pc.replace_substring(pc.fill_null(pc.struct_field(fields, name), ""), ",", ".") for name in ("time", "watts")
    )
    is_int64 = pc.and_(pc.utf8_is_digit(time_texts), pc.less(pc.utf8_lpad(time_texts, 19, "0"), "9"))
    integer_times = pc.if_else(is_int64, time_texts, "0").cast(pa.int64()).to_numpy()
    float_times = pc.if_else(pc.or_(is_int64, pc.equal(time_texts, "")), "0", time_texts).cast(pa.float64()).to_numpy()
    times = from_epoch(integer_times) + from_epoch(float_times)
    watts = pc.if_else(pc.equal(watt_texts, ""), "nan", watt_texts).cast(pa.float64()).to_numpy()
    invalid_rows = np.flatnonzero((times == 0) & (pc.binary_length(lines).to_numpy() > 0))
    errors.skip_lines(invalid_rows + first_line, lines.take(invalid_rows))
    return times[times > 0], watts[times > 0]
