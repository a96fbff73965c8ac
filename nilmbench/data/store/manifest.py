"""Serialize a dataset's manifest. docs/formats.md describes the format."""

import json
from collections.abc import Mapping
from typing import Any

from nilmbench.core.workspace import check_format_version
from nilmbench.data.house import Appliance, Channel, House, HouseOrigin, ParquetPart
from nilmbench.data.publisher_corrections import migrate_format_1_house

FORMAT = 2  # format 1 lacks the keys whose fields have defaults

JsonObject = dict[str, Any]

# For each dataclass, the stored key and the field that holds it. The keys are the format: never change one.
_HOUSE_FIELDS = {
    "number": "number",
    "folder": "directory",
    "hash": "hash",
    "source_hash": "source_hash",
    "submetered": "submetered_fraction",
    "skipped": "skipped_count",
    "notes": "notes",
    "layout": "layout",
}
_ORIGIN_FIELDS = {
    "format": "format",
    "family": "family",
    "house": "house",
    "timezone": "timezone",
    "simulated": "simulated",
    "name": "name",
}
_CHANNEL_FIELDS = {
    "number": "number",
    "label": "label",
    "name": "name",
    "mains": "is_mains",
    "ac_type": "ac_type",
    "disabled": "disabled",
    "submeter_of": "submeter_of",
    "gap_kind": "gap_kind",
    "unit": "unit",
    "hash": "hash",
    "clock": "timestamp_hash",
    "period": "period",
    "covered": "covered_duration",
    "gaps": "gap_count",
    "unsorted": "unsorted_count",
    "duplicates": "duplicate_count",
    "missing": "missing_count",
    "longest": "max_hold_duration",
    "breaks": "hold_end_times",
    "held_to": "last_hold_time",
}
_PART_FIELDS = {"file": "file", "rows": "row_count", "start": "start", "end": "end", "hash": "hash"}
_APPLIANCE_FIELDS = {"type": "type", "instance": "instance"}


def encode_manifest(houses: dict[int, House]) -> bytes:
    """Return the content of manifest.json for `houses`, which are keyed by number."""
    entries = [_serialize_house(houses[number]) for number in sorted(houses)]
    return json.dumps({"format": FORMAT, "houses": entries}, indent=1).encode()


def decode_manifest(content: bytes, path: str, dataset: str, store: str) -> dict[int, House]:
    """Return the houses of a manifest by number, migrated to the current format.

    Args:
        content: The bytes of manifest.json.
        path: Its location, for error messages.
        dataset: The name of its dataset.
        store: The directory or URL of its store.

    Raises:
        ValueError, KeyError, TypeError: The manifest is corrupt.
        NilmbenchError: Its format is newer than this release.
    """
    manifest = json.loads(content)
    check_format_version(path, manifest["format"], FORMAT)
    houses = [_deserialize_house(entry, dataset, store) for entry in manifest["houses"]]
    return {house.number: migrate_format_1_house(house) if manifest["format"] == 1 else house for house in houses}


def _serialize_house(house: House) -> JsonObject:
    return _get_stored_values(house, _HOUSE_FIELDS) | {
        "origin": _get_stored_values(house.origin, _ORIGIN_FIELDS),
        "channels": [_serialize_channel(channel) for channel in house.channels],
    }


def _serialize_channel(channel: Channel) -> JsonObject:
    return _get_stored_values(channel, _CHANNEL_FIELDS) | {
        "appliances": [_get_stored_values(appliance, _APPLIANCE_FIELDS) for appliance in channel.appliances],
        "parts": [_get_stored_values(part, _PART_FIELDS) for part in channel.parts],
    }


def _deserialize_house(entry: JsonObject, dataset: str, store: str) -> House:
    return House(
        **_get_field_values(entry, _HOUSE_FIELDS),
        origin=HouseOrigin(**_get_field_values(entry["origin"], _ORIGIN_FIELDS)),
        channels=tuple(_deserialize_channel(channel) for channel in entry["channels"]),
        dataset=dataset,
        store=store,
    )


def _deserialize_channel(entry: JsonObject) -> Channel:
    parts = tuple(ParquetPart(**_get_field_values(part, _PART_FIELDS)) for part in entry["parts"])
    appliances = tuple(
        Appliance(**_get_field_values(appliance, _APPLIANCE_FIELDS)) for appliance in entry.get("appliances", ())
    )
    return Channel(**_get_field_values(entry, _CHANNEL_FIELDS), parts=parts, appliances=appliances)


def _get_stored_values(instance: object, fields: Mapping[str, str]) -> JsonObject:
    return {key: getattr(instance, field) for key, field in fields.items()}


def _get_field_values(entry: JsonObject, fields: Mapping[str, str]) -> JsonObject:
    values = {field: entry[key] for key, field in fields.items() if key in entry}
    return {field: tuple(value) if isinstance(value, list) else value for field, value in values.items()}
