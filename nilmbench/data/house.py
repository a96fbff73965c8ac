"""The metadata of a stored house, and the lookup of its channels by name. Times and durations are nanoseconds."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.hashing import hash_json
from nilmbench.core.names import normalize_name
from nilmbench.core.yaml_io import load_builtin_config

MAX_GAP_PERIODS = 3  # readings further apart than this many of the meter's periods have a gap between them
GAP_KINDS = ("missing", "hold", "zero")  # during a gap, the power is unknown, the last reading, or 0 W
SIMULATED_MARKER_FILE = "SIMULATED"  # a file of this name marks the data in its directory as simulated


@dataclass(frozen=True)
class Appliance:
    """What a meter measures, in NILM Metadata's vocabulary: "dish washer", instance 1."""

    type: str
    instance: int = 1


@dataclass(frozen=True)
class Meter:
    """A channel as its source describes it."""

    number: int
    label: str
    is_mains: bool = False
    ac_type: str | None = None  # "active" or "apparent", if the source states it
    disabled: bool = False  # stored, but used only when requested by name
    appliances: tuple[Appliance, ...] = ()  # if the source states them; the dominant one first
    submeter_of: int | None = None  # the number of the upstream meter; 0 is the mains
    gap_kind: str | None = None  # one of GAP_KINDS. None: unspecified, and treated as "missing"
    unit: str | None = None  # of the source's values, which are stored as watts. None: unspecified, and treated as W

    @property
    def fills_gaps(self) -> bool:
        """Whether it has a value during its gaps."""
        return self.gap_kind in ("hold", "zero")

    @property
    def appliance(self) -> str:
        """The type of its label if that is a known type, and otherwise that of its dominant appliance."""
        label_type = get_appliance_type(self.label)
        if is_known_type(label_type) or self.is_mains or not self.appliances or self.appliances[0].type == "unknown":
            return label_type
        return get_appliance_type(self.appliances[0].type)


@dataclass(frozen=True)
class ParquetPart:
    """One Parquet file. `start` and `end` are its first and last timestamps."""

    file: str
    row_count: int
    start: int
    end: int
    hash: str = ""  # of the file's bytes; release 0.1 stored none


@dataclass(frozen=True, kw_only=True)
class Channel(Meter):
    """A stored meter: its Parquet parts in time order, and statistics of its readings."""

    name: str  # unique in the house
    parts: tuple[ParquetPart, ...]
    hash: str
    timestamp_hash: str  # of its timestamps and part sizes: channels that share it have identical row positions
    period: int  # the typical spacing of its readings
    covered_duration: int  # time outside gaps
    gap_count: int
    unsorted_count: int
    duplicate_count: int
    missing_count: int
    # Only for a meter whose readings are held until the next: one that writes on change, or measures energy.
    max_hold_duration: int = 0  # the longest time for which a reading is held
    hold_end_times: tuple[int, ...] = ()  # the times at which a reading expires before the next one
    last_hold_time: int = 0  # the last moment at which the last reading is valid

    @property
    def row_count(self) -> int:
        return sum(part.row_count for part in self.parts)

    @property
    def start(self) -> int:
        """The time of its first reading."""
        return self.parts[0].start

    @property
    def end(self) -> int:
        """The last time at which it has a value, inclusive."""
        return max(self.parts[-1].end, self.last_hold_time)

    @property
    def coverage(self) -> float:
        """The fraction of its time range that is outside gaps."""
        return min(1.0, self.covered_duration / (self.end - self.start + self.period))


@dataclass(frozen=True)
class HouseOrigin:
    """The source's format, and the public dataset that the reader recognised in it."""

    format: str
    family: str | None = None  # "redd", "ukdale" or "refit"
    house: int | None = None  # its number in that dataset
    timezone: str = "UTC"
    simulated: bool = False
    name: str | None = None  # the source's name for the house, if that is not its number

    def __str__(self) -> str:
        title = "your own house"
        if self.family:
            title = f"{load_builtin_config('datasets')[self.family]['title']} House {self.house}"
        return f"SIMULATED data in the layout of {title}" if self.simulated else title


@dataclass(frozen=True)
class House:
    """One house of a stored dataset, as its manifest describes it."""

    dataset: str
    number: int
    origin: HouseOrigin
    channels: tuple[Channel, ...]
    directory: str  # of its parts, relative to the dataset's directory
    hash: str  # of the readings, names and roles
    source_hash: str  # of the files and options that it was converted from
    submetered_fraction: float | None  # of the mains' energy
    skipped_count: int  # lines and fields that could not be parsed
    notes: tuple[str, ...]
    layout: tuple[str, ...] = ()  # where the reader detected the times, houses, meters and values
    store: str = field(default="", compare=False)  # the store's directory or URL; not in the manifest

    def __str__(self) -> str:
        return f"{self.dataset} house {self.number}"

    def __hash__(self) -> int:
        """The generated method would hash every part of every channel."""
        return hash((self.dataset, self.number, self.hash))

    @property
    def time_range(self) -> tuple[int, int]:
        """The times of its first and last readings."""
        return min(channel.start for channel in self.channels), max(channel.end for channel in self.channels)

    @property
    def submeters(self) -> list[Channel]:
        """The enabled channels other than the mains."""
        return [channel for channel in self.channels if not channel.is_mains and not channel.disabled]

    def get_mains(self, names: Sequence[str | int] | None = None) -> list[Channel]:
        """Return the site meters `names`, or by default all enabled ones, whose sum is the whole house.

        Raises:
            NilmbenchError: A name is unknown, ambiguous or a submeter's, or the house has no mains.
        """
        if names:
            mains = [self.get_channel(name) for name in names]
        else:
            mains = [channel for channel in self.channels if channel.is_mains and not channel.disabled]
        if not mains:
            raise NilmbenchError(f"{self} has no mains channel. Convert it again with --mains and --replace.")
        for channel in mains:
            if not channel.is_mains:
                raise NilmbenchError(f"'{channel.name}' is a submeter of {self}, and cannot serve as mains.")
        return mains

    def find_channels(self, query: str | int) -> list[Channel]:
        """Return the channels that match `query` by the first of: name, number, label, appliance type."""
        text = str(query)
        normalized = normalize_name(text)
        appliance_type = get_appliance_type(text)
        predicates = (
            lambda channel: channel.name == text,
            lambda channel: str(channel.number) == text,
            lambda channel: normalized in (normalize_name(channel.name), normalize_name(channel.label)),
            lambda channel: channel.appliance == appliance_type,
            lambda channel: _get_dominant_type(channel) == appliance_type,
        )
        for predicate in predicates:
            if matches := list(filter(predicate, self.channels)):
                return matches
        return []

    def get_channel(self, query: str | int) -> Channel:
        """Return the only match of `find_channels`. Raise NilmbenchError if there are none or several."""
        matches = self.find_channels(query)
        if not matches:
            raise build_unknown_name_error(f"channel of {self}", query, (channel.name for channel in self.channels))
        if len(matches) > 1:
            names = [channel.name for channel in matches]
            raise NilmbenchError(
                f"'{query}' is ambiguous in {self}: {', '.join(names)}. Name one of them, or in a study add them up "
                f"as '{'+'.join(names[:2])}' or 'sum({query})'."
            )
        return matches[0]

    def get_appliance_types(self, query: str) -> list[str]:
        """Return the appliance types that `query` counts as, the closest first: a fridge-freezer is also a fridge."""
        channel_type = self.get_appliance_channels(query)[0].appliance
        replaced_types = [name for name, substitute in _get_substitute_types().items() if substitute == channel_type]
        return [get_appliance_type(query), channel_type, *replaced_types]

    def get_appliance_channels(self, query: str | int) -> list[Channel]:
        """Return the submeters whose sum is `query`: a channel, `a+b`, or `sum(type)`.

        Raises:
            NilmbenchError: `query` is unknown, is ambiguous, or names the mains.
        """
        text = str(query).strip()
        substitute = _get_substitute_types().get(get_appliance_type(text))
        if self.find_channels(text):
            channels = self._get_appliance_legs(text)
        elif substitute and self.find_channels(substitute):
            channels = self._get_appliance_legs(substitute)
        elif match := re.fullmatch(r"(?i)sum\((.+)\)", text):
            label = match[1].strip()
            channels = self._find_submeters_by_type(label) or [self.get_channel(label)]
        else:
            channels = [self.get_channel(name.strip()) for name in text.split("+")]
        if any(channel.is_mains for channel in channels):
            raise NilmbenchError(f"'{query}' is the mains of {self}, not an appliance.")
        return channels

    def _get_appliance_legs(self, query: str) -> list[Channel]:
        """Return one channel, or several that the source assigns to one appliance, like a 240 V dryer's two legs."""
        appliance_type = get_appliance_type(query)
        legs = [channel for channel in self.find_channels(query) if _get_dominant_type(channel) == appliance_type]
        if len(legs) > 1 and len({leg.appliances[0] for leg in legs}) == 1:
            return legs
        return [self.get_channel(query)]

    def _find_submeters_by_type(self, label: str) -> list[Channel]:
        """Fall back to the submeters of the substitute type."""
        appliance_type = get_appliance_type(label)
        matches = [channel for channel in self.submeters if channel.appliance == appliance_type]
        substitute = _get_substitute_types().get(appliance_type)
        return matches or [channel for channel in self.submeters if channel.appliance == substitute]


def hash_house_content(channels: Sequence[Channel], origin: HouseOrigin) -> str:
    """Return a hash of everything that determines a house's channel names, roles and aligned values."""
    entries = []
    for channel in channels:
        entry = [channel.number, channel.name, channel.is_mains, channel.disabled, channel.hash]
        if channel.fills_gaps or channel.max_hold_duration:
            entry += [channel.gap_kind or "missing", channel.hold_end_times, channel.last_hold_time]
        entries.append(entry)
    return hash_json(entries, origin.family, origin.house, origin.simulated)


def format_group_name(group: Sequence[Channel]) -> str:
    """Return the name of a sum of channels, such as "oven_3+oven_4"."""
    return "+".join(channel.name for channel in group)


def is_known_type(label: str) -> bool:
    """Return whether `label` is an appliance type, or a synonym of one, in conf/appliances.yaml."""
    return normalize_name(label) in _get_types_by_synonym()


def get_appliance_type(label: str) -> str:
    """Return the canonical appliance type of `label`. An unknown label is its own type, in snake case."""
    return _get_types_by_synonym().get(normalize_name(label), re.sub(r"[\s_-]+", "_", label.casefold()))


def make_unique_names(meters: Sequence[Meter]) -> list[str]:
    """Return each meter's label, with its number appended if the normalized label is not unique."""
    names = [meter.label for meter in meters]
    while duplicates := {name for name, count in Counter(map(normalize_name, names)).items() if count > 1}:
        names = [
            f"{name}_{meter.number}" if normalize_name(name) in duplicates else name
            for name, meter in zip(names, meters, strict=True)
        ]
    return names


def _get_dominant_type(meter: Meter) -> str | None:
    """Only the dominant appliance names a meter, since the readings are mostly that appliance's."""
    return get_appliance_type(meter.appliances[0].type) if meter.appliances else None


def _get_substitute_types() -> dict[str, str]:
    """Return, by appliance type, the type to use in a house that lacks it."""
    return load_builtin_config("appliances")["stand_ins"]


@functools.cache
def _get_types_by_synonym() -> dict[str, str]:
    config = load_builtin_config("appliances")
    synonyms_by_type = {appliance_type: [] for appliance_type in config["types"]} | config["synonyms"]
    types_by_synonym = {}
    for appliance_type, synonyms in synonyms_by_type.items():
        for name in (appliance_type, *synonyms):
            types_by_synonym[normalize_name(name)] = appliance_type
    return types_by_synonym
