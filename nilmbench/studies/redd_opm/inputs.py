"""Builds the labelled rows that all variants and models share."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import format_time_range, parse_duration, parse_time_range
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.alignment import ChannelSelection, build_no_rows_error, get_grid_period, has_overlap, join_channels
from nilmbench.data.house import Channel, House, format_group_name
from nilmbench.data.labelling import (
    ABOVE_ZERO,
    LabelledRows,
    PowerWindow,
    StateLabels,
    concatenate_labelled_rows,
    derive_windows,
    label_rows,
    load_complete_rows,
)
from nilmbench.evaluation.splits import SAME_HOUSE_TEST, TRAIN, TRANSFER_TEST, Timeline, count_training_rows
from nilmbench.execution.cache import TrialResult
from nilmbench.studies.redd_opm.config import OpmConfig
from nilmbench.studies.redd_opm.metadata import HouseLabelMetadata
from nilmbench.studies.redd_opm.submeter_statistics import describe_submeters

MIN_ROW_COUNT = 10
TRACE_ROW_COUNT = 4000
TRACE_CHANNEL_COUNT = 4
EXCLUSIVE_MARGIN = 1e-6  # watts. Windows include their bounds, so an exclusive bound moves inwards by this much.


@dataclasses.dataclass(frozen=True)
class OpmRows:
    """A typed view of the result of `label_one_house` or `label_across_houses`."""

    timeline: Timeline
    mains: np.ndarray  # watts, shape (rows, legs)
    labels: dict[bool, StateLabels]  # by whether power windows apply
    appliances: list[str]
    period: int  # nanoseconds

    @classmethod
    def from_result(cls, result: TrialResult) -> OpmRows:
        arrays = result.arrays
        timeline = Timeline(arrays["times"], arrays["parts"], arrays["houses"])
        labels = {bool(index): StateLabels(arrays[f"classes{index}"], arrays[f"states{index}"]) for index in (0, 1)}
        return cls(timeline, arrays["mains"], labels, result.metadata["appliances"], result.metadata["period"])


@dataclasses.dataclass(frozen=True)
class LabellingSource:
    """The channels, time range and power windows to label in one house, resolved from its manifest."""

    house: House
    mains: list[Channel]
    submeters: list[tuple[Channel, ...]] | None  # each group is summed. None: select by coverage
    time_range: tuple[int, int]
    period: int | None
    windows: dict[str, PowerWindow] | None  # by appliance name. None: derive them from the readings
    default_window: PowerWindow
    exclusive_windows: tuple[str, ...]  # the appliances whose windows are from Table 3

    @classmethod
    def from_house(
        cls, house: House, mains: list[Channel], config: OpmConfig, is_main_house: bool = True
    ) -> LabellingSource:
        """Resolve `config` for `house`. The channel names in `config` refer to the main house."""
        published_windows = _get_published_windows(house)
        windows = published_windows | _resolve_user_windows(house, config, is_main_house)
        submeters = None
        if config.channels and is_main_house:
            groups = dict.fromkeys(tuple(house.get_appliance_channels(name)) for name in config.channels)
            submeters = sorted(groups, key=lambda group: group[0].number)
        if not house.submeters and not submeters:
            raise NilmbenchError(f"{house} has no submeters, so its rows cannot be labelled.")
        is_derived = config.windows == "auto"
        exclusive_windows = tuple(name for name, window in published_windows.items() if windows[name] == window)
        return cls(
            house,
            mains,
            submeters,
            parse_time_range(*config.dates or (None, None)),
            parse_duration(config.period) if config.period else None,
            None if is_derived else windows,
            _to_power_window(config.default_window),
            () if is_derived else exclusive_windows,
        )

    def check_manifest(self) -> None:
        """Raise NilmbenchError, before a cluster starts, if the channels do not overlap or the grid is too large."""
        explicit_channels = [channel for group in self.submeters or () for channel in group]
        candidates = [explicit_channels] if explicit_channels else [[channel] for channel in self.house.submeters]
        all_channels = [*self.mains, *(explicit_channels or self.house.submeters)]
        if not any(has_overlap([*self.mains, *channels], *self.time_range) for channels in candidates):
            raise build_no_rows_error(self.house, all_channels, *self.time_range)
        if self.period:
            ChannelSelection(self.house, tuple(all_channels), *self.time_range, self.period).split_time_range()

    @property
    def cache_key_fields(self) -> list[object]:
        names = [format_group_name(group) for group in (self.mains, *(self.submeters or ()))]
        return [self.house.hash, names, self.time_range, self.period, self.windows, self.default_window]

    def select_channels(self) -> tuple[ChannelSelection, dict[str, float]]:
        """Return the joined channels, and the coverage of each submeter that was excluded."""
        return join_channels(self.house, self.mains, self.submeters, *self.time_range, self.period)

    def get_appliance_groups(self, selection: ChannelSelection) -> list[tuple[Channel, ...]]:
        return selection.groups[len(self.mains) :]

    def resolve_windows(self, selection: ChannelSelection, derive_from: ChannelSelection | None) -> list[PowerWindow]:
        """Return each appliance's window: configured, derived from `derive_from` under `auto`, or else the default."""
        if self.windows is None and derive_from:
            return derive_windows(derive_from, len(self.mains))
        windows = self.windows or {}
        groups = self.get_appliance_groups(selection)
        return [windows.get(format_group_name(group), self.default_window) for group in groups]


def _to_power_window(bounds: Sequence[float | None]) -> PowerWindow:
    lower, upper = bounds
    assert lower is not None
    return lower, upper


def _get_published_windows(house: House) -> dict[str, PowerWindow]:
    if (house.origin.family, house.origin.house) != ("redd", 1):
        return {}
    published = load_builtin_config("published/redd-opm")["windows"]
    windows: dict[str, PowerWindow] = {}
    for channel in house.channels:
        if channel.number in published:
            lower, upper = published[channel.number]
            windows[channel.name] = (lower + EXCLUSIVE_MARGIN, upper - EXCLUSIVE_MARGIN)
    return windows


def _resolve_user_windows(house: House, config: OpmConfig, is_main_house: bool) -> dict[str, PowerWindow]:
    if not isinstance(config.windows, dict):
        return {}
    windows = {}
    for name, bounds in config.windows.items():
        groups: list[Sequence[Channel]] = [[channel] for channel in house.find_channels(name)]
        if not groups and is_main_house:
            groups = [house.get_appliance_channels(name)]
        for group in groups:
            windows[format_group_name(group)] = _to_power_window(bounds)
    return windows


def _label_both_variants(selection: ChannelSelection, windows: Sequence[PowerWindow]) -> LabelledRows:
    return label_rows(selection, [[ABOVE_ZERO] * len(windows), windows])


def _pack_arrays(labelled: LabelledRows, parts: np.ndarray, houses: np.ndarray) -> Mapping[str, np.ndarray]:
    arrays = {
        "times": labelled.times,
        "mains": labelled.mains,
        "parts": parts.astype(np.int8),
        "houses": houses.astype(np.int16),
    }
    for index, labels in enumerate(labelled.labels):
        arrays[f"classes{index}"] = labels.classes
        arrays[f"states{index}"] = labels.states
    return arrays


def label_one_house(source: LabellingSource) -> TrialResult:
    """Label `source` without and with windows. The result has `HouseLabelMetadata` and the arrays of `OpmRows`."""
    selection, excluded_coverage = source.select_channels()
    groups = source.get_appliance_groups(selection)
    names = [format_group_name(group) for group in groups]
    windows = source.resolve_windows(selection, None)
    labelled = _label_both_variants(selection, windows)
    row_count = len(labelled.times)
    if row_count < MIN_ROW_COUNT:
        raise NilmbenchError(
            f"The channels of {source.house} share only {row_count} rows, and at least {MIN_ROW_COUNT} are required. "
            "Set `period`, or list fewer `channels`."
        )
    training_count = count_training_rows(row_count)
    if source.windows is None:
        training_selection = dataclasses.replace(selection, end=int(labelled.times[training_count]))
        windows = source.resolve_windows(selection, training_selection)
        labelled = _label_both_variants(selection, windows)
    metadata = HouseLabelMetadata(
        appliances=names,
        types=[group[0].appliance for group in groups],
        numbers=[group[0].number for group in groups],
        windows=windows,
        exclusive_windows=list(source.exclusive_windows),
        table1=describe_submeters(selection, len(source.mains)),
        without_window=[name for name in names if source.windows is not None and name not in source.windows],
        mains=[channel.name for channel in source.mains],
        left_out=excluded_coverage,
        grid=selection.period,
        period=selection.period or int(np.median(np.diff(labelled.times[:training_count]))),
        span=format_time_range(*labelled.times[[0, -1]]),
        rows=len(labelled.times),
        dropped=labelled.dropped_count,
    )
    parts = np.repeat(np.array([TRAIN, SAME_HOUSE_TEST], np.int8), [training_count, row_count - training_count])
    trace_arrays = _select_trace(selection, labelled, metadata["period"])
    return TrialResult(dict(metadata), {**trace_arrays, **_pack_arrays(labelled, parts, np.zeros_like(parts))})


def _select_trace(selection: ChannelSelection, labelled: LabelledRows, period: int) -> dict[str, np.ndarray]:
    """Select for Figure 1 the chunk with the most state changes, and the channels that change most often in it."""
    labels = labelled.labels[1]
    chunk_indices = (labelled.times - labelled.times[0]) // (TRACE_ROW_COUNT * period)
    changes_by_chunk = np.bincount(chunk_indices[1:], labels.classes[1:] != labels.classes[:-1])
    rows = np.flatnonzero(chunk_indices == changes_by_chunk.argmax())
    is_on = labels.states[labels.classes[rows]]
    changes_by_column = (is_on[1:] != is_on[:-1]).sum(axis=0).clip(max=8)
    columns = np.sort(np.argsort(-changes_by_column, kind="stable")[:TRACE_CHANNEL_COUNT])
    first_time, last_time = labelled.times[rows[[0, -1]]]
    watts = load_complete_rows(selection, first_time, last_time + (selection.period or 1))
    return {"trace_rows": rows, "trace_columns": columns, "trace_watts": watts[labelled.mains.shape[1] + columns]}


def _find_shared_types(sources: Sequence[LabellingSource], types_by_house: list[list[str]]) -> list[str]:
    shared_types = [name for name in dict.fromkeys(types_by_house[0]) if all(name in types for types in types_by_house)]
    if not shared_types:
        available = "; ".join(
            f"{source.house}: {', '.join(dict.fromkeys(types))}"
            for source, types in zip(sources, types_by_house, strict=True)
        )
        raise NilmbenchError(
            f"The houses have no appliance type in common ({available}). Align the names with `convert --rename`."
        )
    return shared_types


def label_across_houses(sources: Sequence[LabellingSource]) -> TrialResult:
    """Label the houses of the protocol `transfer`: the last source is the test house, and the others train.

    All houses are resampled to one grid, with the legs of the mains summed. There is a state for each appliance type
    that all houses have, which is on when any channel of that type is.
    """
    selections = [source.select_channels()[0] for source in sources]
    types_by_house = []
    for source, selection in zip(sources, selections, strict=True):
        types_by_house.append([group[0].appliance for group in source.get_appliance_groups(selection)])
    shared_types = _find_shared_types(sources, types_by_house)
    period = max(selection.period or get_grid_period(selection.channels) for selection in selections)
    chunks = []
    windows_by_type: dict[str, PowerWindow] = {}
    for source, full_selection, all_types in zip(sources, selections, types_by_house, strict=True):
        groups = [group for group in full_selection.groups if group[0].is_mains or group[0].appliance in shared_types]
        selection = ChannelSelection.from_groups(source.house, groups, *source.time_range, period)
        types = [name for name in all_types if name in shared_types]
        windows = source.resolve_windows(selection, selection)
        if source is sources[-1] and source.windows is None:  # no window is derived from the test house
            windows = [windows_by_type[name] for name in types]
        windows_by_type = dict(zip(types, windows, strict=True)) | windows_by_type
        labelled = _label_both_variants(selection, windows)
        is_of_type = np.array(types)[:, None] == np.array(shared_types)
        labels = [StateLabels(variant.classes, variant.states @ is_of_type) for variant in labelled.labels]
        summed_mains = labelled.mains.sum(axis=1, keepdims=True)
        chunks.append(LabelledRows(labelled.times, summed_mains, labels, labelled.dropped_count))
    houses = np.repeat(np.arange(len(chunks)), [len(chunk.times) for chunk in chunks])
    parts = np.where(houses == len(chunks) - 1, TRANSFER_TEST, TRAIN)
    labelled = concatenate_labelled_rows(chunks)
    metadata = {"appliances": shared_types, "period": period, "rows": len(houses), "dropped": labelled.dropped_count}
    return TrialResult(metadata, _pack_arrays(labelled, parts, houses))
