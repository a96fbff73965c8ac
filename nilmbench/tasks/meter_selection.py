"""Selects a house's mains and appliance meters, and each appliance's on-threshold."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.timestamps import SECOND
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import Channel, House, get_appliance_type

# A row is a mean, which dilutes a short activation. So the `auto` threshold is the lower of the appliance's threshold
# for single readings and the mean power of a row with this energy: 15 s at 2 kW.
SHORT_ACTIVATION_JOULES = 30_000
SINGLE_READING_ON_WATTS = {"kettle": 2000.0, "microwave": 200.0}
MIN_AUTO_ON_WATTS = 10.0


def get_substitute_types() -> Mapping[str, str]:
    """Return, by appliance type, the type that replaces it in a house that lacks it: a fridge-freezer for a fridge."""
    return load_builtin_config("appliances")["stand_ins"]


def get_appliance_meters(house: House, appliance: str, sum_channels: bool) -> list[Channel]:
    """Return the channels whose sum is the power of `appliance`.

    Args:
        house: The house to search.
        appliance: An appliance type, or channel names or numbers.
        sum_channels: Whether several channels of one type are summed, like a washer's circuits, or are an error.

    Raises:
        NilmbenchError: If the house has no such appliance, or the name is ambiguous.
    """
    try:
        return house.get_appliance_channels(appliance)
    except NilmbenchError:
        substitute = get_substitute_types().get(get_appliance_type(appliance), appliance)
        channels = house.find_channels(appliance) or house.find_channels(substitute)
        if channels and sum_channels and not any(channel.is_mains for channel in channels):
            return channels
        raise


def has_appliance(house: House, appliance: str) -> bool:
    """Return whether `house` has one or more submeters of `appliance`."""
    try:
        return bool(get_appliance_meters(house, appliance, sum_channels=True))
    except NilmbenchError:
        return False


def deduplicate_appliances(names: Iterable[str]) -> list[str]:
    """Return the first name of each appliance type."""
    names_by_type: dict[str, str] = {}
    for name in names:
        names_by_type.setdefault(get_appliance_type(name), name)
    return list(names_by_type.values())


@dataclasses.dataclass(frozen=True)
class OnThresholds:
    """The configured on-thresholds, in watts."""

    by_name: Mapping[str, float | None]  # None: `auto`. Of two aliases of one appliance, the later applies.
    default: float

    def check_names(self, houses: Sequence[House], appliances: Sequence[str]) -> None:
        """Raise NilmbenchError for a key that matches no appliance, since its threshold would be silently ignored."""
        submeters = [channel for house in houses for channel in house.submeters]
        default_names = load_builtin_config("studies/disaggregate")["on_watts"]
        allowed_names = [*default_names, *appliances, *(channel.name for channel in submeters)]
        allowed_types = {*map(get_appliance_type, allowed_names), *(channel.appliance for channel in submeters)}
        for name in self.by_name:
            if get_appliance_type(name) not in allowed_types:
                raise build_unknown_name_error("appliance in `on_watts`", name, allowed_names)

    def get_threshold(self, appliance: str, meters: Sequence[Channel], period: int) -> float:
        """Return the on-threshold in watts for rows of `period` nanoseconds.

        It is looked up by `appliance`, then by the name and type of its first meter, then by the types that this meter
        substitutes for: a fridge-freezer is also a fridge.
        """
        watts_by_type = {get_appliance_type(name): watts for name, watts in self.by_name.items()}
        meter_name = meters[0].name if meters else appliance
        meter_type = meters[0].appliance if meters else get_appliance_type(appliance)
        candidate_types = [get_appliance_type(appliance), get_appliance_type(meter_name), meter_type]
        candidate_types += [name for name, substitute in get_substitute_types().items() if substitute == meter_type]
        for appliance_type in candidate_types:
            if appliance_type in watts_by_type:
                return watts_by_type[appliance_type] or self._compute_auto_threshold(appliance_type, period)
        return self.default

    def _compute_auto_threshold(self, appliance_type: str, period: int) -> float:
        diluted_watts = max(round(SHORT_ACTIVATION_JOULES * SECOND / period), MIN_AUTO_ON_WATTS)
        return min(SINGLE_READING_ON_WATTS.get(appliance_type, self.default), diluted_watts)


def select_matching_mains(requests: Sequence[tuple[House, Sequence[str] | None]]) -> list[list[Channel]]:
    """Return each house's mains channels, of the same AC type where possible.

    A model trained on apparent power is biased on active power, and some houses measure both.

    Args:
        requests: Each house, with the names of its mains channels, or None to select them.
    """
    house_options = [[house.get_mains(names)] if names else _list_mains_options(house) for house, names in requests]
    house_ac_types = [{legs[0].ac_type for legs in options} for options in house_options]
    # The AC type that most houses have. A tie goes to the first house's default.
    ac_types = [legs[0].ac_type for options in house_options for legs in options]
    common_type = max(ac_types, key=lambda ac_type: sum(ac_type in available for available in house_ac_types))
    selected_mains = []
    for options in house_options:
        matches = [legs for legs in options if legs[0].ac_type == common_type]
        selected_mains.append(matches[0] if matches else options[0])
    return selected_mains


def _list_mains_options(house: House) -> list[list[Channel]]:
    """Return the default mains and, if that is a single channel, one mains channel of each other AC type."""
    default_legs = house.get_mains()
    if len(default_legs) != 1:
        return [default_legs]
    alternatives: dict[str | None, list[Channel]] = {}
    for channel in house.channels:
        if channel.is_mains and channel.ac_type not in (None, default_legs[0].ac_type):
            alternatives.setdefault(channel.ac_type, [channel])
    return [default_legs, *alternatives.values()]


def describe_mains_differences(selected_mains: Iterable[tuple[House, Sequence[Channel]]]) -> list[str]:
    """Return a one-sentence warning for the report if the houses' mains differ in AC type, else an empty list."""
    houses_by_type: dict[str, list[str]] = {}
    for house, legs in selected_mains:
        if legs[0].ac_type:
            houses_by_type.setdefault(legs[0].ac_type, []).append(str(house))
    if len(houses_by_type) <= 1:
        return []
    groups = [f"{ac_type} power in {', '.join(dict.fromkeys(houses))}" for ac_type, houses in houses_by_type.items()]
    return [f"The mains differ in AC type, which may reduce the models' accuracy: {'; '.join(groups)}."]
