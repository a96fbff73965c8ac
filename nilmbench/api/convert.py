"""`convert`: validate raw readings and write them to the store."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import yaml

from nilmbench.core.config_types import ensure_list
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import make_slug, normalize_name
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.data.archives import ARCHIVE_SUFFIX
from nilmbench.data.house import House
from nilmbench.data.outages import describe_outages
from nilmbench.data.store.parquet_store import Store, validate_dataset_name
from nilmbench.ingestion.options import ReaderOptions, parse_reader_options, to_keywords
from nilmbench.ingestion.pipeline import UserCommand, convert_to_temp_store, read_sources
from nilmbench.ingestion.source import DetectedHouse, ReaderConfig
from nilmbench.ingestion.store_writer import Conversion, create_conversion_directory, store_houses


@dataclasses.dataclass(frozen=True)
class DryRun(Conversion):
    """The result of `convert(dry_run=True)`."""

    layout: str  # the reader's options as YAML, for `layout=`
    outage_notes: dict[int, str]  # by house number


def convert(
    source: object,
    *more_sources: object,
    name: str | None = None,
    replace: bool = False,
    dry_run: bool = False,
    workspace: PathLike | None = None,
    store: PathLike | None = None,
    address: str | None = None,
    **reader_options: Unpack[ReaderOptions],
) -> Conversion:
    """Validate readings, convert them to watts, and store them as a dataset. The update is atomic.

    Args:
        source: The path of a file, directory or archive, a DataFrame, a `nilmtk.DataSet`, or a list of these.
        *more_sources: Further sources for the same dataset.
        name: The dataset's name. Default: the name of a recognized public dataset, else that of the first source.
        replace: Overwrite stored houses that have the same number and other data.
        dry_run: Validate everything and store nothing.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.
        store: The store's directory or S3 URL. Default: $NILMBENCH_STORE, else the workspace's store.
        address: A Ray cluster to convert on. It is used only if all its nodes can read the source files.
        **reader_options: The command's options that describe the source: see `ReaderOptions` and docs/own-data.md.
            `unit`, `gaps` and `scale` take one value, or a dict by meter.

    Returns:
        The dataset's `name`, its converted `houses`, and in `unchanged` the numbers of those that were stored already.
        After a dry run the houses cannot be loaded, and `layout` holds the reader's options as YAML.

    Raises:
        NilmbenchError: If a source is invalid, is ambiguous without a further option, or conflicts with a stored house
            and `replace` is false. The dataset is then unchanged.
    """
    sources = [*ensure_list(source), *more_sources]
    resolved_workspace = Workspace.from_paths(workspace, store)
    command_options = {
        "name": name,
        "replace": replace,
        "dry_run": dry_run,
        "workspace": workspace,
        "store": store,
        "address": address,
    }
    command = UserCommand("convert", (), command_options)
    with create_conversion_directory(resolved_workspace) as temp_directory:

        def convert_houses(houses: list[DetectedHouse], options: ReaderConfig) -> Conversion:
            dataset = validate_dataset_name(name or _infer_dataset_name(houses, sources[0]))
            _check_unique_numbers(houses)
            if dry_run:
                return _run_dry_conversion(houses, dataset, options, temp_directory)
            target_store = Store(resolved_workspace.store)
            return store_houses(houses, dataset, options, target_store, temp_directory, replace, address)

        return read_sources(sources, parse_reader_options(reader_options), temp_directory, command, convert_houses)


def _run_dry_conversion(
    detected_houses: Sequence[DetectedHouse], dataset: str, options: ReaderConfig, temp_directory: Path
) -> DryRun:
    houses = convert_to_temp_store(detected_houses, options, temp_directory, dataset).houses
    outage_notes = {house.number: note for house in houses if (note := describe_outages(house))}
    return DryRun(dataset, houses, [], _format_layout(detected_houses, houses, options), outage_notes)


def _format_layout(detected_houses: Sequence[DetectedHouse], houses: Sequence[House], options: ReaderConfig) -> str:
    """Return `options` as YAML, with the inferred options that hold for every house.

    Units that the files state are omitted, so that the layout never overrides the header of another file.
    """
    keywords: dict[str, object] = {}
    for name, value in detected_houses[0].inferred_options.items():
        is_common = all(house.inferred_options.get(name) == value for house in detected_houses)
        if is_common and not (name == "time" and options.times_in == "header"):
            keywords[name] = value
    mains = {
        tuple(channel.name for channel in house.channels if channel.is_mains and not channel.disabled)
        for house in houses
    }
    if len(mains) == 1 and (mains_names := mains.pop()):
        keywords["mains"] = list(mains_names)
    keywords |= to_keywords(options)
    keywords.pop("layout", None)
    # Unlike a built-in layout, a user's file may name only meters that exist.
    source_names = {normalize_name(name) for house in detected_houses for name in house.source_names}
    absent_names = {name for name in options.optional_names if normalize_name(name) not in source_names}
    keywords["ignore"] = [name for name in options.ignore if name not in absent_names]
    keywords["rename"] = {old: new for old, new in options.rename.items() if old not in absent_names}
    ordered = {
        name: keywords[name] for name in ReaderOptions.__annotations__ if keywords.get(name) not in (None, [], {})
    }
    return yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True, width=1000)


def _infer_dataset_name(houses: Sequence[DetectedHouse], source: object) -> str:
    families = {house.origin.family for house in houses}
    if len(families) == 1 and (family := families.pop()):
        return f"{family}-simulated" if houses[0].origin.simulated else family
    if not isinstance(source, str | Path):
        return "data"
    return make_slug(ARCHIVE_SUFFIX.sub("", Path(source).resolve().name).split(".")[0])


def _check_unique_numbers(houses: Sequence[DetectedHouse]) -> None:
    locations_by_number = defaultdict(list)
    for house in houses:
        locations_by_number[house.number].append(house.location)
    for number, locations in locations_by_number.items():
        if len(locations) > 1:
            raise NilmbenchError(
                f"{locations[0]} and {locations[1]} are both house {number}. Convert them one at a time, with --name "
                "or --house."
            )
