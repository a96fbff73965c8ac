"""Classification of meter names: mains, appliance type, generation or export."""

import functools
import itertools
import re
from collections.abc import Sequence

from nilmbench.core.names import normalize_name
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import get_appliance_type, is_known_type

LEG_SUFFIX = re.compile(r"(?i)[\s_-]*(power)?([\s_-]*(l|leg|phase)?[\s_-]*\d|[\s_-]+[abc])?([\s_-]*power)?$")


@functools.cache
def get_keywords(category: str) -> frozenset[str]:
    """Return the normalized keywords of `category` in the built-in spellings config."""
    return frozenset(normalize_name(str(word)) for word in load_builtin_config("spellings")[category])


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words and numbers: "sensor.FridgePower2" gives sensor, fridge, power, 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).casefold())


def get_meter_tokens(name: str) -> list[str]:
    """Return the words of `name` that identify the meter, without generic words such as "power"."""
    return [word for word in split_words(name) if word not in get_keywords("generic")]


def is_leg(word: str) -> bool:
    """Return whether `word` can label a leg or a phase."""
    return word.isdigit() or word in ("a", "b", "c", "l", "leg", "phase")


def is_bare_leg(name: str) -> bool:
    """Return whether `name`, like "power_L1", is only a phase or tariff register, and so a part of the mains."""
    tokens = get_meter_tokens(name)
    is_phase_letter = tokens in (["a"], ["b"], ["c"]) and len(split_words(name)) > 1  # "A" alone may be anything
    return is_phase_letter or bool(re.fullmatch(r"(leg|phase)[abc]|(l|leg|phase|t|tariff)[1-3]", "".join(tokens)))


def infer_appliance_type(name: str) -> str | None:
    """Return the appliance type that `name` ends with, or None. In "garage freezer 2" the last noun is the head."""
    for tokens in (split_words(name), get_meter_tokens(name)):
        tokens = [word for word in tokens if not word.isdigit()]
        for start in range(len(tokens)):
            if is_known_type(suffix := "".join(tokens[start:])) and get_appliance_type(suffix) != "mains":
                return get_appliance_type(suffix)
    return None


def is_plain_mains(name: str) -> bool:
    """Return whether `name` is an alias of the mains, with an optional leg suffix."""
    return get_appliance_type(LEG_SUFFIX.sub("", name)) == "mains"


def count_shared_words(names: Sequence[str]) -> int:
    """Return the token count of the prefix that all `names` share, such as a device name. 0 for a single name."""
    if len(names) < 2:
        return 0
    tokens_by_position = zip(*map(get_meter_tokens, names), strict=False)
    return len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, tokens_by_position)))


def is_mains_name(name: str, prefix_length: int = 0) -> bool:
    """Return whether `name`, without its first `prefix_length` tokens, denotes the mains by a keyword."""
    tokens = get_meter_tokens(name)
    tokens = tokens[min(prefix_length, len(tokens) - 1) :]
    if is_generation(" ".join(tokens)) or (is_export(" ".join(tokens)) and is_export(name)):
        return False
    stem = "".join(word for word in tokens if not is_leg(word))
    has_mains_keyword = get_keywords("surely_mains") & set(tokens) and not infer_appliance_type(name)
    return bool(has_mains_keyword) or get_appliance_type(stem) == "mains" or stem in get_keywords("also_mains")


def is_meter_name(name: str) -> bool:
    """Return whether `name` denotes an appliance or the mains."""
    return bool(infer_appliance_type(name)) or is_plain_mains(name) or is_mains_name(name)


def is_generation(name: str) -> bool:
    """Return whether `name` has a keyword for generation, such as "solar"."""
    return bool(get_keywords("generation") & set(split_words(name)))


def is_export(name: str) -> bool:
    """Whether `name` denotes energy sent to the grid. "Import/export" is a net meter, and does not."""
    name_words = split_words(name)
    word_pairs = map("".join, itertools.pairwise(name_words))  # "feed-in"
    return bool(get_keywords("export") & {*name_words, *word_pairs}) and not is_consumption_name(name)


def is_supply(name: str) -> bool:
    """Whether `name` denotes generation or export, and not an appliance behind a device such as "solar_hub"."""
    return (is_export(name) or is_generation(name)) and not infer_appliance_type(name)


def is_only_supply(name: str) -> bool:
    """Whether `name` denotes generation or export and nothing else, unlike the device prefix in "solar_edge_load"."""
    if is_consumption_name(name) or {"load", "demand", "net"} & set(split_words(name)):
        return False
    qualifiers = get_keywords("generation") | get_keywords("running")
    return is_export(name) or (
        is_generation(name) and all(is_leg(token) or token in qualifiers for token in get_meter_tokens(name))
    )


def is_energy_name(name: str) -> bool:
    """Return whether `name` has a keyword for energy, and not the word "power"."""
    return bool(get_keywords("energy") & set(split_words(name))) and "power" not in split_words(name)


def is_consumption_name(name: str) -> bool:
    """Return whether `name` has a keyword for consumption."""
    return bool(get_keywords("use") & set(split_words(name)))
