"""The commands that download, convert, describe and export datasets."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import nilmbench
from nilmbench.cli.options import (
    AddressOption,
    HouseOption,
    OptionalText,
    StoreOption,
    WorkspaceOption,
    build_argument,
    build_option,
)
from nilmbench.cli.output import print_next_command, show_table
from nilmbench.cli.reader_options import add_reader_options
from nilmbench.core.workspace import Workspace
from nilmbench.reporting.terminal import print_message, print_table

if TYPE_CHECKING:
    from nilmbench.api.convert import DryRun
    from nilmbench.api.house_description import HouseDescription
    from nilmbench.data.house import House
    from nilmbench.ingestion.store_writer import Conversion

MAX_NOTES = 6  # in the summary of a converted house, which must fit one screen


@add_reader_options()
def run_convert(
    sources: Annotated[list[Path], build_argument("SOURCE...", "Files, directories or archives.")],
    name: Annotated[
        OptionalText, build_option("--name", "NAME", "The dataset's name. Default: from the source.")
    ] = None,
    dry_run: Annotated[
        bool, build_option("--dry-run", None, "Validate, print the layout as YAML, store nothing.")
    ] = False,
    replace: Annotated[
        bool, build_option("--replace", None, "Replace a stored house that has different data.")
    ] = False,
    address: AddressOption = None,
    store: StoreOption = None,
    workspace: WorkspaceOption = None,
    **reader_options: Any,
) -> None:
    """Convert REDD, UK-DALE, REFIT, NILMTK, NEM12, CSV or Parquet files into the Parquet store.

    If the files are ambiguous, nothing is stored, and the error names the options to give. Options that take a METER,
    and --missing and --ignore, can be repeated.

    \b
    nilmbench convert low_freq.tar.bz2
    nilmbench convert meter.csv --name home --timezone Europe/Berlin --mains Total
    nilmbench convert usage.csv --unit kWh --time-at end --dry-run > layout.yaml
    nilmbench convert usage.csv --layout layout.yaml
    """
    from nilmbench.api.convert import DryRun

    result = nilmbench.convert(
        sources,
        name=name,
        dry_run=dry_run,
        replace=replace,
        address=address,
        store=store,
        workspace=workspace,
        **reader_options,
    )
    if isinstance(result, DryRun):
        _print_layout(result)
    else:
        _print_conversion(result)
        print_next_command("datasets", result.name, workspace=workspace, store=store)


def run_datasets(
    name: Annotated[
        OptionalText, build_argument("[NAME]", "Describe this dataset: data quality, Table 1 and a plot.")
    ] = None,
    house: HouseOption = None,
    store: StoreOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """List the stored datasets, or describe one."""
    from nilmbench.data.store.parquet_store import Store

    paths = Workspace.from_paths(workspace, store)
    dataset_store = Store(paths.store)
    if name is None:
        names = dataset_store.list_datasets()
        _print_houses(stored for dataset in names for stored in dataset_store.get_houses(dataset).values())
        next_arguments = ("datasets", names[0]) if names else ("convert", "SOURCE")
        print_next_command(*next_arguments, workspace=workspace, store=store)
        return
    from nilmbench.api.house_description import describe_house

    houses = (
        list(dataset_store.find_dataset(name).values()) if house is None else [dataset_store.get_house(name, house)]
    )
    for stored_house in houses:
        _print_description(stored_house, describe_house(stored_house, paths))
    last_house = houses[-1]
    study = "redd-opm" if last_house.origin.family == "redd" else "disaggregate"
    print_next_command(
        "sweep", study=study, dataset=last_house.dataset, house=last_house.number, workspace=workspace, store=store
    )


def _print_conversion(result: Conversion) -> None:
    from nilmbench.data.outages import describe_outages
    from nilmbench.reporting.dataset_summary import format_house_summary, format_meter_lines

    for house in result.houses:
        status = "Unchanged" if house.number in result.unchanged else "Stored"
        title = f"{status} {house}: {format_house_summary(house)}"
        notes = list(house.notes[:MAX_NOTES])
        if len(house.notes) > MAX_NOTES:
            notes.append(f"{len(house.notes) - MAX_NOTES:,} more notes: see `nilmbench datasets {result.name}`.")
        lines = [title, *house.layout, *format_meter_lines(house), describe_outages(house), *notes]
        print_message("\n  ".join(filter(None, lines)))


def _print_layout(result: DryRun) -> None:
    """The summary is printed as comments, so that the whole output is a valid --layout file."""
    from nilmbench.reporting.dataset_summary import build_meter_rows, format_house_summary

    lines = []
    for house in result.houses:
        details = [*house.layout, result.outage_notes.get(house.number), *house.notes]
        lines.append("\n  ".join([f"{house}: {format_house_summary(house)}", *filter(None, details)]))
        meters = build_meter_rows(house)
        rows = [list(meters[0]), *(list(meter.values()) for meter in meters)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  " + "  ".join(map(str.ljust, row, widths, strict=True)) for row in rows), ""]
    lines.append("Nothing was stored. To reuse this layout, save the output to a file and give --layout FILE.")
    print_message("\n".join(f"# {line}".rstrip() for line in "\n".join(lines).splitlines()))
    print_message(result.layout.rstrip())


def _print_houses(houses: Iterable[House]) -> None:
    from nilmbench.core.timestamps import format_timestamp

    header = ["Dataset", "House", "Recognised as", "Channels", "Readings", "From (UTC)", "To", "Hash"]
    rows = []
    for house in houses:
        reading_count = sum(channel.row_count for channel in house.channels)
        rows.append(
            [
                house.dataset,
                str(house.number),
                str(house.origin),
                str(len(house.channels)),
                f"{reading_count:,}",
                *map(format_timestamp, house.time_range),
                house.hash[:8],
            ]
        )
    print_table("Stored datasets", header, rows, [column in ("House", "Channels", "Readings") for column in header])


def _print_description(house: House, description: HouseDescription) -> None:
    from nilmbench.data.outages import describe_outages

    print_message("\n  ".join(filter(None, [f"{house}: {description.summary}", describe_outages(house), *house.notes])))
    for table in description.tables:
        show_table(table, table.title)
    print_message(f"\nPlot of coverage and power: {description.plot}\n")


def run_download(
    dataset: Annotated[str, build_argument("ukdale|refit|plegma", "UK-DALE is 3.6 GB, REFIT 0.5 GB, Plegma 0.3 GB.")],
    house: Annotated[list[int] | None, build_option("--house", "N", "Store only this house. Repeatable.")] = None,
    name: Annotated[OptionalText, build_option("--name", "NAME", "The stored name. Default: the dataset's.")] = None,
    mirror: Annotated[
        OptionalText, build_option("--mirror", "URL", "The archive's URL, or its directory's URL with a trailing /.")
    ] = None,
    checksum: Annotated[
        OptionalText, build_option("--checksum", "HEX", "The expected SHA-256 or MD5, instead of the built-in one.")
    ] = None,
    replace: Annotated[
        bool, build_option("--replace", None, "Replace a stored house that has different data.")
    ] = False,
    store: StoreOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Download a public dataset from its publisher, and convert it. Rerun the command to resume.

    \b
    nilmbench download refit
    nilmbench download ukdale --house 1 --house 2
    """
    from nilmbench.data.public_datasets import get_public_dataset

    public_dataset = get_public_dataset(dataset)
    print_message(
        f"{public_dataset.title} is licensed under {public_dataset.licence}. In publications, cite:\n"
        f"  {public_dataset.citation}"
    )
    result = nilmbench.download(
        dataset,
        house=house,
        name=name,
        mirror=mirror,
        checksum=checksum,
        replace=replace,
        store=store,
        workspace=workspace,
    )
    _print_conversion(result)
    print_message(f"{result.archive} is kept for converting other houses. You may delete it.")
    print_next_command("datasets", result.name, workspace=workspace, store=store)


def run_export(
    name: Annotated[str, build_argument("NAME", "A stored dataset.")],
    file: Annotated[Path, build_argument("FILE.h5", "The HDF5 file to write.")],
    house: HouseOption = None,
    replace: Annotated[bool, build_option("--replace", None, "Replace the file if it exists.")] = False,
    store: StoreOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Export a stored dataset to NILMTK's HDF5 format."""
    path = nilmbench.export(name, file, house=house, replace=replace, store=store, workspace=workspace)
    print(f"Wrote {path}. Next, in Python: nilmtk.DataSet({str(path)!r})")
