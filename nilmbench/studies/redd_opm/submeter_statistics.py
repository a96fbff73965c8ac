"""The paper's Table 1: each submeter's power and its counts of rows on and off."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.alignment import ChannelSelection
from nilmbench.data.house import format_group_name
from nilmbench.data.labelling import compute_power_statistics

TABLE1_NOTE = "Minimum, mean and population deviation are over the rows above 0 W. Power is rounded to whole watts."


def describe_submeters(selection: ChannelSelection, mains_count: int) -> dict[str, list[str | float]]:
    """Return the columns of Table 1 as JSON values, for the groups of `selection` after its first `mains_count`."""
    groups = selection.groups[mains_count:]
    columns: dict[str, list[str | float]] = {
        "Channel": [group[0].number for group in groups],
        "Appliance": [format_group_name(group) for group in groups],
    }
    for name, values in compute_power_statistics(selection, mains_count).items():
        title = f"{name} (W)" if values.dtype.kind == "f" else name
        columns[title] = values.tolist()
    return columns


def build_table1_frame(columns: Mapping[str, Sequence[str | float]], is_published_house: bool) -> pd.DataFrame:
    """Round the result of `describe_submeters` as the paper does, with halves going up.

    With `is_published_house`, each statistic is followed by its published value.
    """
    frame = pd.DataFrame(columns)
    statistics = frame.columns[2:].tolist()
    for name in statistics:
        frame[name] = np.floor(frame[name].astype(float) + 0.5).astype("Int64")
    if is_published_house and len(frame):
        published = (
            pd.DataFrame(load_builtin_config("published/redd-opm")["table1"])
            .T.reindex(frame["Channel"])
            .astype("Int64")
        )
        for index, name in enumerate(statistics):
            frame.insert(3 + 2 * index, f"Published {name.removesuffix(' (W)').lower()}", published[index].array)
    return frame
