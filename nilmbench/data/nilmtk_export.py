"""Export stored houses to NILMTK's HDF5 format with NILM Metadata. conf/nilmtk.yaml maps labels to its vocabulary."""

import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from nilmbench.core.names import normalize_name
from nilmbench.core.output_directory import write_untracked_file
from nilmbench.core.timestamps import SECOND
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import MAX_GAP_PERIODS, Appliance, Channel, House
from nilmbench.data.store.parquet_store import read_channel

NilmMetadata = dict[str, object]  # NILM Metadata's schema defines the keys


def write_nilmtk(houses: Sequence[House], path: Path, replace: bool = False) -> None:
    """Write `houses` of one dataset to the HDF5 file `path`, atomically.

    Raises:
        NilmbenchError: `path` exists and `replace` is false, or a Parquet part is unreadable.
    """
    with (
        warnings.catch_warnings(action="ignore"),  # PyTables warns about the pickles that this format requires
        write_untracked_file(path, replace) as temp_path,
        pd.HDFStore(temp_path, "w", complevel=5, complib="blosc") as file,
    ):
        for house in houses:
            for channel in house.channels:
                _write_readings(file, house, channel)
            file.get_node(f"/building{house.number}")._v_attrs.metadata = _build_building_metadata(house)
        file.root._v_attrs.metadata = _build_dataset_metadata(houses)


def _write_readings(file: pd.HDFStore, house: House, channel: Channel) -> None:
    key = _get_meter_key(house, channel)
    timezone = house.origin.timezone
    columns = pd.MultiIndex.from_tuples([("power", channel.ac_type or "active")], names=["physical_quantity", "type"])
    for part in channel.parts:
        times, watts = read_channel(house, channel, part.start, part.end + 1)
        frame = pd.DataFrame(watts, pd.DatetimeIndex(times, tz="UTC").tz_convert(timezone), columns)
        file.append(key, frame, format="table", index=False, expectedrows=channel.row_count)
    # Earlier pandas versions cannot read the table attributes of pandas 3, or cannot select times with them.
    node = file.get_node(key)
    attributes = node._v_attrs
    attributes.pandas_version = "0.15.2"
    attributes.nan_rep = "nan"
    attributes.info = attributes.info | {"index": attributes.info["index"] | {"tz": timezone}}
    node.table.attrs.index_kind = "datetime64"


def _get_meter_key(house: House, channel: Channel) -> str:
    return f"/building{house.number}/elec/meter{channel.number}"


def _build_dataset_metadata(houses: Sequence[House]) -> NilmMetadata:
    origin = houses[0].origin
    # The name identifies a public dataset when the file is converted again, so a user's data must not have one.
    if origin.family and all(house.origin.family == origin.family for house in houses):
        name = load_builtin_config("datasets")[origin.family]["title"]
    else:
        name = f"{houses[0].dataset} (nilmbench)"
    devices = (_build_device_metadata(channel) for house in houses for channel in house.channels)
    return {"name": name, "timezone": origin.timezone, "meter_devices": {device["model"]: device for device in devices}}


def _build_building_metadata(house: House) -> NilmMetadata:
    return {
        "instance": house.number,
        "original_name": house.origin.name or f"house_{house.origin.house or house.number}",
        "elec_meters": {channel.number: _build_meter_metadata(house, channel) for channel in house.channels},
        "appliances": _build_appliance_metadata(house),
        "simulated": house.origin.simulated,
    }


def _build_device_metadata(channel: Channel) -> NilmMetadata:
    ac_type = channel.ac_type or "active"
    period_seconds = channel.period / SECOND
    max_period_seconds = max(MAX_GAP_PERIODS * channel.period, channel.max_hold_duration) / SECOND
    model = f"{ac_type} power at {period_seconds:g} s"
    if channel.max_hold_duration:
        model += f", held for {max_period_seconds:g} s"
    return {
        "model": model,
        "sample_period": int(period_seconds) if period_seconds.is_integer() else period_seconds,
        "max_sample_period": max_period_seconds,
        "measurements": [{"physical_quantity": "power", "type": ac_type}],
    }


def _build_meter_metadata(house: House, channel: Channel) -> NilmMetadata:
    metadata = {
        "device_model": _build_device_metadata(channel)["model"],
        "data_location": _get_meter_key(house, channel),
        "disabled": channel.disabled,
        "nilmbench_label": channel.label,
    }
    if channel.gap_kind:
        metadata["nilmbench_gaps"] = channel.gap_kind
    upstream_number = channel.submeter_of or _get_house_config(house).get("submeter_of", {}).get(channel.number)
    if any(other.number == upstream_number for other in house.channels):
        metadata["submeter_of"] = upstream_number
    elif not channel.is_mains:
        metadata["submeter_of"] = 0
    if channel.is_mains:
        metadata["site_meter"] = True
    return metadata


def _build_appliance_metadata(house: House) -> list[NilmMetadata]:
    appliances_by_meter = _assign_appliances(house)
    channels_by_appliance: dict[Appliance, list[Channel]] = defaultdict(list)
    for channel in house.channels:
        for appliance in appliances_by_meter[channel.number]:
            channels_by_appliance[appliance].append(channel)
    entries = []
    for appliance, channels in channels_by_appliance.items():
        entry: NilmMetadata = {
            "type": appliance.type,
            "instance": appliance.instance,
            "original_name": channels[0].label,
            "meters": [channel.number for channel in channels],
        }
        dominant_appliance, *other_appliances = appliances_by_meter[channels[0].number]
        if other_appliances and appliance == dominant_appliance:
            entry["dominant_appliance"] = True
        entries.append(entry)
    return entries


def _assign_appliances(house: House) -> dict[int, tuple[Appliance, ...]]:
    """Return the appliances by meter number: the source's, or else new instances of the label's types."""
    appliances_by_meter = {channel.number: channel.appliances for channel in house.channels}
    assigned = set(itertools.chain(*appliances_by_meter.values()))
    first_legs = {second_leg: first_leg for first_leg, second_leg in _get_house_config(house).get("legs", ())}

    def create_instance(appliance_type: str) -> Appliance:
        candidates = (Appliance(appliance_type, instance) for instance in itertools.count(1))
        appliance = next(candidate for candidate in candidates if candidate not in assigned)
        assigned.add(appliance)
        return appliance

    for channel in house.channels:
        if channel.appliances or channel.is_mains:
            continue
        appliance_types = _get_nilmtk_types(house, channel)
        first_leg_appliances = appliances_by_meter.get(first_legs.get(channel.number, -1), ())
        if [appliance.type for appliance in first_leg_appliances] == appliance_types:
            appliances_by_meter[channel.number] = first_leg_appliances
        else:
            appliances_by_meter[channel.number] = tuple(map(create_instance, appliance_types))
    return appliances_by_meter


def _get_nilmtk_types(house: House, channel: Channel) -> list[str]:
    specific_type = _get_house_config(house).get("types", {}).get(channel.number)
    if specific_type and channel.label == _get_published_label(house, channel):  # otherwise the user has renamed it
        return [specific_type]
    types_by_label = _get_types_by_label()
    label_types = types_by_label.get(normalize_name(channel.label))
    return label_types or types_by_label.get(normalize_name(channel.appliance), ["unknown"])


def _get_published_label(house: House, channel: Channel) -> str:
    return load_builtin_config("datasets")[house.origin.family]["houses"][house.origin.house][channel.number - 1]


def _get_house_config(house: House) -> dict[str, Any]:
    return load_builtin_config("nilmtk")["houses"].get(house.origin.family, {}).get(house.origin.house, {})


@functools.cache
def _get_types_by_label() -> dict[str, list[str]]:
    config = load_builtin_config("nilmtk")
    types_by_label = {}
    for appliance_type, synonyms in config["types"].items():
        for label in (appliance_type, *synonyms):
            types_by_label[normalize_name(label)] = [appliance_type]
    for label, appliance_types in config["shared"].items():
        types_by_label[normalize_name(label)] = appliance_types
    return types_by_label
