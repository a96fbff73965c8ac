"""`datasets`: list the stored houses."""

import pandas as pd

from nilmbench.core.timestamps import SECOND
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.data.house import House
from nilmbench.data.store.parquet_store import Store

COLUMNS = [
    "dataset",
    "house",
    "origin",
    "simulated",
    "start",
    "end",
    "period",
    "readings",
    "mains",
    "appliances",
    "hash",
]


def datasets(
    name: str | None = None, *, workspace: PathLike | None = None, store: PathLike | None = None
) -> pd.DataFrame:
    """List the stored houses.

    Args:
        name: The one dataset to list. Default: all.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.
        store: The store's directory or S3 URL. Default: $NILMBENCH_STORE, else the workspace's store.

    Returns:
        A row for each house, with the columns `dataset`, `house`, `origin`, `simulated`, `start` and `end` (UTC),
        `period` (the longest sampling period of its meters, in seconds), `readings` (their count), `mains` and
        `appliances` (lists of channel names) and `hash` (of its content).

    Raises:
        NilmbenchError: If the store cannot be read, or has no dataset `name`.
    """
    dataset_store = Store(Workspace.from_paths(workspace, store).store)
    houses_by_dataset = (
        [dataset_store.find_dataset(name)] if name else map(dataset_store.get_houses, dataset_store.list_datasets())
    )
    return pd.DataFrame(
        [_build_row(house) for houses in houses_by_dataset for house in houses.values()], columns=COLUMNS
    )


def _build_row(house: House) -> dict[str, object]:
    start, end = (pd.Timestamp(time, tz="UTC") for time in house.time_range)
    return {
        "dataset": house.dataset,
        "house": house.number,
        "origin": str(house.origin),
        "simulated": house.origin.simulated,
        "start": start,
        "end": end,
        "period": max(channel.period for channel in house.channels) / SECOND,
        "readings": sum(channel.row_count for channel in house.channels),
        "mains": [channel.name for channel in house.channels if channel.is_mains and not channel.disabled],
        "appliances": [channel.name for channel in house.submeters],
        "hash": house.hash,
    }
