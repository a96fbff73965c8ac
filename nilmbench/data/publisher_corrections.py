"""Corrections and notes from the publishers of the public datasets, applied regardless of the source's format."""

import dataclasses
from collections.abc import Sequence

from nilmbench.core.timestamps import parse_timestamp
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import (
    Channel,
    House,
    HouseOrigin,
    Meter,
    get_appliance_type,
    hash_house_content,
    make_unique_names,
)

REFIT_METER_COUNT = 10  # the aggregate and nine appliances


def apply_corrections[M: Meter](meter: M, origin: HouseOrigin) -> M:
    """Return `meter` with the publisher's label if its own is known to be wrong, and with its documented `gap_kind`."""
    dataset_config = load_builtin_config("datasets").get(origin.family, {})
    if meter.number in dataset_config.get("switched_off", {}).get(origin.house, ()) and meter.gap_kind is None:
        meter = dataclasses.replace(meter, gap_kind="zero")
    column = meter.number - 1  # REFIT's meter 1 is the aggregate
    if get_appliance_type(meter.label) in _get_wrong_labels(origin).get(column, ()):
        meter = dataclasses.replace(meter, label=dataset_config["houses"][origin.house][column - 1], appliances=())
    return meter


def get_publisher_notes(origin: HouseOrigin, channels: Sequence[Channel]) -> list[str]:
    """Return the publisher's caveats that apply to this house and its time range. A simulated house has none."""
    if origin.simulated:
        return []
    dataset_config = load_builtin_config("datasets").get(origin.family, {})
    notes = []
    if house_note := dataset_config.get("notes", {}).get(origin.house):
        notes.append(house_note)
    clock_error = dataset_config.get("clock")
    if clock_error and max(channel.end for channel in channels) >= parse_timestamp(clock_error["from"]):
        notes.append(clock_error["note"])
    return notes


def migrate_format_1_house(house: House) -> House:
    """Give a house stored by release 0.1 the labels and notes of a new conversion. Its readings are unchanged."""
    wrong_labels = {label for labels in _get_wrong_labels(house.origin).values() for label in labels}
    # If a table lacked some of REFIT's columns, that release numbered the others by their position.
    has_unreliable_numbers = (
        bool(wrong_labels) and house.origin.format == "table" and house.channels[-1].number < REFIT_METER_COUNT
    )
    channels = list(house.channels)
    if not has_unreliable_numbers:
        channels = [apply_corrections(channel, house.origin) for channel in channels]
    if (house.origin.format, house.origin.family) == ("nilmtk", "ukdale"):
        channels = [_rename_ukdale_aggregate(channel) for channel in channels]

    notes = get_publisher_notes(house.origin, channels)
    relabelled = [(old, new) for old, new in zip(house.channels, channels, strict=True) if old.label != new.label]
    changes = [
        f"channel {new.number} is a {new.label}, not a {old.label}" for old, new in relabelled if not new.is_mains
    ]
    if changes:
        notes.append(f"Labels corrected from the publisher's README: {'; '.join(changes)}. Run its sweeps again.")
    if relabelled:
        names = make_unique_names(channels)
        channels = [dataclasses.replace(channel, name=name) for channel, name in zip(channels, names, strict=True)]
    if has_unreliable_numbers and any(channel.appliance in wrong_labels for channel in channels):
        notes.append(
            f"Some labels that an earlier release gave to {house.origin} are wrong, and this one lacks columns, so "
            "they cannot be corrected. Convert it again with --replace."
        )
    if house.origin.format == "nilmtk" and any(channel.label.endswith("[kW]") for channel in channels):
        notes.append("An earlier release stored this house's kilowatts as watts. Convert it again with --replace.")
    if channels != list(house.channels):
        house = dataclasses.replace(house, channels=tuple(channels), hash=hash_house_content(channels, house.origin))
    return dataclasses.replace(house, notes=(*house.notes, *notes))


def _rename_ukdale_aggregate(channel: Channel) -> Channel:
    """Release 0.1 labelled both of UK-DALE's site meters "mains"."""
    return dataclasses.replace(channel, label="aggregate") if channel.number == 1 and channel.is_mains else channel


def _get_wrong_labels(origin: HouseOrigin) -> dict[int, list[str]]:
    """Return the labels that are known to be wrong, by appliance column."""
    return load_builtin_config("datasets").get(origin.family, {}).get("mislabelled", {}).get(origin.house, {})
