"""The summary, tables and plot that `nilmbench datasets` prints for one house."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json
from nilmbench.core.names import make_slug
from nilmbench.core.output_directory import OutputDirectory
from nilmbench.core.timestamps import SECOND, UNBOUNDED_TIME_RANGE
from nilmbench.core.workspace import Workspace
from nilmbench.data.alignment import ChannelSelection, join_channels
from nilmbench.data.house import Channel, House
from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.reporting.dataset_summary import build_channel_rows, format_house_summary
from nilmbench.reporting.elements import Figure, Table
from nilmbench.reporting.figures import add_legend, render_figure
from nilmbench.studies.redd_opm.submeter_statistics import TABLE1_NOTE, build_table1_frame, describe_submeters
from nilmbench.version import __version__

if TYPE_CHECKING:
    import matplotlib.figure
    from matplotlib.axes import Axes

PLOT_BIN_COUNT = 800
MAX_PLOTTED_CHANNELS = 100


@dataclasses.dataclass(frozen=True)
class HouseDescription:
    """A house's one-line summary, its tables, and the path of its plot."""

    summary: str
    tables: list[Table]
    plot: Path


def describe_house(house: House, workspace: Workspace) -> HouseDescription:
    """Describe a stored house. The statistics and the plot are cached by its content hash.

    Args:
        house: The house.
        workspace: Holds the cache, and receives the plot of power and coverage under quality/.

    Returns:
        The summary, the table of channels, the OPM paper's Table 1, and the plot's path.
    """
    cache = ResultCache(workspace.ensure_directory("cache"))
    cache_key = hash_json("describe", TABLE1_NOTE, __version__, house.hash)
    result = cache.get(cache_key) or cache.put(cache_key, _compute_description(house))

    png = result.arrays["plot"].tobytes()
    plot_directory = OutputDirectory(workspace.root / "quality", "datasets")
    plot_name = plot_directory.find_free_name(f"{make_slug(str(house))}.png", png)
    plot_directory.write_files({plot_name: png})

    is_paper_house = (house.origin.family, house.origin.house) == ("redd", 1)
    table1_frame = build_table1_frame(result.metadata["table1"], is_paper_house)
    title_suffix = " (simulated data)" if house.origin.simulated else ""
    tables = [
        Table("channels", f"Channels{title_suffix}", pd.DataFrame(build_channel_rows(house))),
        Table("table1", f"Table 1. Appliance parameters{title_suffix}", table1_frame, result.metadata["note"]),
    ]
    return HouseDescription(format_house_summary(house), tables, plot_directory.path / plot_name)


def _compute_description(house: House) -> TrialResult:
    try:
        mains = house.get_mains()
        selection, excluded_names = join_channels(house, mains, None, *UNBOUNDED_TIME_RANGE, None)
        table = describe_submeters(selection, len(mains))
        rows = f"on a grid of {selection.period / SECOND:g} s" if selection.period else "that all channels share"
        note = f"Over the rows {rows}. {TABLE1_NOTE}"
        if excluded_names:
            note += f" Left out for covering too little of the mains: {', '.join(excluded_names)}."
    except NilmbenchError as error:
        table = {}
        note = str(error)
    height = 3 + 0.16 * min(len(house.channels), MAX_PLOTTED_CHANNELS)
    figure = Figure("quality", "", functools.partial(_plot_house, house), height)
    png = render_figure(figure, house.origin.simulated, ["png"])["png"]
    return TrialResult({"table1": table, "note": note}, {"plot": np.frombuffer(png, np.uint8)})


def _plot_house(house: House, figure: matplotlib.figure.Figure) -> None:
    channels = house.channels[:MAX_PLOTTED_CHANNELS]
    start, end = house.time_range
    period = ((end - start) // PLOT_BIN_COUNT // SECOND + 1) * SECOND
    selection = ChannelSelection(house, channels, *UNBOUNDED_TIME_RANGE, period)
    time_chunks, watt_chunks = zip(*selection.map_partitions(ChannelSelection.load_rows), strict=True)
    times = np.concatenate(time_chunks)
    watts = np.concatenate(watt_chunks, axis=-1)  # (channels, bins)
    edge_days = np.append(times, times[-1] + period) / (86400 * SECOND)
    power_axes, coverage_axes = figure.subplots(2, sharex=True, height_ratios=[2, 0.5 + 0.16 * len(channels)])
    _plot_totals(power_axes, channels, edge_days, watts)
    power_axes.set(ylabel=f"W, mean over {period // SECOND:,} s", title=str(house.origin))
    _plot_coverage(coverage_axes, channels, edge_days, watts)
    add_legend(figure, power_axes)


def _plot_totals(axes: Axes, channels: Sequence[Channel], edge_days: np.ndarray, watts: np.ndarray) -> None:
    is_enabled = np.array([not channel.disabled for channel in channels])
    is_mains = np.array([channel.is_mains for channel in channels])
    for label, group in (("mains", watts[is_mains & is_enabled]), ("sum of submeters", watts[~is_mains & is_enabled])):
        if len(group):
            total = np.where(np.isnan(group).all(axis=0), np.nan, np.nansum(group, axis=0))
            axes.plot(edge_days[:-1], total, linewidth=0.8, label=label)


def _plot_coverage(axes: Axes, channels: Sequence[Channel], edge_days: np.ndarray, watts: np.ndarray) -> None:
    from matplotlib import dates

    extent = (edge_days[0], edge_days[-1], len(channels), 0)
    axes.imshow(~np.isnan(watts), "Blues", aspect="auto", vmin=0, vmax=1.4, interpolation="none", extent=extent)
    axes.set_yticks(np.arange(len(channels)) + 0.5, [channel.name for channel in channels], fontsize=7)
    axes.hlines(range(1, len(channels)), edge_days[0], edge_days[-1], "white", linewidth=1.5)
    axes.set(title="Coverage by channel", xlabel="UTC")
    locator = dates.AutoDateLocator()
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
