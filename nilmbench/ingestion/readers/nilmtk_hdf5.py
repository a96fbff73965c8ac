"""The reader of NILMTK's HDF5 files. It uses h5py because pandas would execute the pickles that hold their metadata."""

import dataclasses
import functools
import io
import itertools
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (registers the blosc filter)
import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import normalize_name
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.archives import check_expansion
from nilmbench.data.house import GAP_KINDS, Appliance, HouseOrigin, Meter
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

BLOCK_ROWS = 1 << 20

type NilmtkMetadata = dict[str, Any]  # an unpickled entry of the NILM Metadata schema


class _PowerColumn(NamedTuple):
    ac_type: str
    field: str  # of the HDF5 table
    position: int  # within that field


class _InertObject:
    """Replaces any class or function that a pickle references, such as the dates in UK-DALE's metadata."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.split(".")[0] in ("datetime", "numpy", "pandas", "pytz", "_codecs"):
            return _InertObject
        raise pickle.UnpicklingError(f"it holds a pickle that would run {module}.{name}")


def _read_attribute(node: h5py.HLObject, name: str) -> Any:
    """Unpickle an attribute from its raw bytes: h5py truncates a string at a NUL, which older pickles contain."""
    if name not in node.attrs:
        return None
    attribute = node.attrs.get_id(name)
    stored_type = attribute.get_type()
    if attribute.shape != () or attribute.dtype.kind != "S":
        raise ValueError(f"the '{name}' of {node.name} is not a pickle")
    raw = np.zeros((), f"V{stored_type.get_size()}")
    attribute.read(raw, mtype=stored_type)
    return _RestrictedUnpickler(io.BytesIO(raw.tobytes()), encoding="latin1").load()


def detect_houses(files: Sequence[Path], options: ReaderConfig, temp_directory: Path) -> list[DetectedHouse]:
    """Return a house for each building in `files`. Raise NilmbenchError if one is not a NILMTK file."""
    houses = []
    for path in files:
        try:
            with h5py.File(path, "r") as file:
                buildings = sorted(
                    (name for name in file if f"{name}/elec" in file), key=lambda name: parse_house_number(name) or 0
                )
                houses += [_build_house(path, file, name) for name in buildings]
        except (OSError, pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise NilmbenchError(f"Cannot read {path} as a NILMTK file: {error}.") from None
        if not buildings:
            raise NilmbenchError(f"{path} is not a NILMTK file: it has no /building<N>/elec.")
    return houses


def _build_house(path: Path, file: h5py.File, name: str) -> DetectedHouse:
    dataset = _read_attribute(file, "metadata") or {}
    building = _read_attribute(file[name], "metadata") or {}
    dataset_name = str(dataset.get("name", ""))
    original_name = building.get("original_name")
    family = normalize_name(dataset_name) if normalize_name(dataset_name) in load_builtin_config("datasets") else None
    # NILMTK renumbers REFIT's houses because there is no house 14.
    number = (family and parse_house_number(str(original_name))) or parse_house_number(name) or 1
    unit = load_builtin_config("nilmtk")["units"].get(normalize_name(dataset_name))
    notes = [f"NILMTK's converter leaves {dataset_name} in {unit}, though its metadata says watts."] if unit else []
    meter_metadata = building.get("elec_meters", {})
    appliances = _group_appliances_by_meter(building)
    stored_instances = {int(key[5:]) for key in file[name]["elec"] if key.startswith("meter") and key[5:].isdigit()}
    streams = []
    for instance in sorted({*meter_metadata, *stored_instances}):
        key = f"{name}/elec/meter{instance}/table"
        power = _find_power_column(file[key]) if key in file else None
        if power is None:
            notes.append(f"Meter {instance} has no table of active or apparent power, and is not stored.")
            continue
        check_expansion(path, file[key].nbytes // 10)
        meter = _build_meter(instance, meter_metadata.get(instance, {}), appliances[instance], family)
        meter = dataclasses.replace(meter, ac_type=power.ac_type, unit=unit)
        streams.append(MeterStream((meter,), (path,), functools.partial(_read_meter, path, key, instance, power)))
    has_name = isinstance(original_name, str | int) and not family and parse_house_number(str(original_name)) != number
    origin = HouseOrigin(
        "nilmtk",
        family,
        house=number if family else None,
        timezone=str(dataset.get("timezone", "UTC")),
        simulated=bool(building.get("simulated")),
        name=str(original_name) if has_name else None,
    )
    return DetectedHouse(number, origin, path, tuple(streams), tuple(notes))


@dataclasses.dataclass(frozen=True)
class _NamedAppliance:
    appliance: Appliance
    name: str  # its name in the original dataset


def _group_appliances_by_meter(building: NilmtkMetadata) -> dict[int, list[_NamedAppliance]]:
    """Each meter's dominant appliance is first. An appliance on two legs is listed under both meters."""
    by_meter: dict[int, list[_NamedAppliance]] = defaultdict(list)
    assigned: set[Appliance] = set()
    for entry in sorted(building.get("appliances", []), key=lambda entry: not entry.get("dominant_appliance")):
        appliance_type = str(entry.get("type", "unknown"))
        instance = entry.get("instance")
        # Two entries with the same type and instance would later be treated as the legs of one appliance.
        instances = itertools.count(instance if isinstance(instance, int) else 1)
        candidates = (Appliance(appliance_type, number) for number in instances)
        appliance = next(candidate for candidate in candidates if candidate not in assigned)
        assigned.add(appliance)
        for meter in entry.get("meters", []):
            by_meter[meter].append(
                _NamedAppliance(appliance, str(entry.get("original_name") or entry.get("type") or ""))
            )
    return by_meter


def _build_meter(number: int, metadata: NilmtkMetadata, appliances: list[_NamedAppliance], family: str | None) -> Meter:
    is_mains = bool(metadata.get("site_meter"))
    upstream_meter = metadata.get("submeter_of")
    gap_kind = metadata.get("nilmbench_gaps")
    label = ""
    if is_mains:  # as in UK-DALE's original files, where the 1 s meter is the one named mains
        label = "aggregate" if (family, number) == ("ukdale", 1) else "mains"
    elif appliances:  # REFIT's original names are free text
        label = appliances[0].appliance.type.replace(" ", "_") if family == "refit" else appliances[0].name
    return Meter(
        number,
        str(metadata.get("nilmbench_label") or label or f"meter_{number}"),
        is_mains,
        disabled=bool(metadata.get("disabled")),
        appliances=tuple(entry.appliance for entry in appliances),
        submeter_of=upstream_meter if isinstance(upstream_meter, int) else None,
        gap_kind=gap_kind if gap_kind in GAP_KINDS else None,
    )


def _find_power_column(table: h5py.Dataset) -> _PowerColumn | None:
    """Return the column of active power, or else that of apparent power."""
    for ac_type in ("active", "apparent"):
        for field in table.dtype.names[1:]:
            columns = _read_attribute(table, f"{field}_kind") or []
            if ("power", ac_type) in columns:
                return _PowerColumn(ac_type, field, columns.index(("power", ac_type)))
    return None


def _read_meter(path: Path, key: str, number: int, column: _PowerColumn, log: ReaderLog) -> Iterator[Block]:
    errors = ParseErrorCounter(f"{path}, {key}")
    try:
        with h5py.File(path, "r") as file:
            unit = re.search(rb"\[(s|ms|us|ns)\b", bytes(file[key].attrs.get("index_kind", b"")))
            for start in range(0, len(file[key]), BLOCK_ROWS):
                rows = file[key][start : start + BLOCK_ROWS]
                times = from_epoch(rows["index"], unit[1].decode() if unit else "ns")
                invalid_rows = np.flatnonzero(times == 0)
                errors.skip_lines(invalid_rows + start + 1, rows["index"][invalid_rows])
                errors.valid_count += len(times) - len(invalid_rows)
                watts = rows[column.field].reshape(len(rows), -1)[:, column.position].astype(np.float64)
                yield times[times > 0], {number: watts[times > 0]}
    except OSError as error:
        raise NilmbenchError(f"Cannot read {key} in {path}: {error}") from None
    errors.close(log, "a Unix time")
