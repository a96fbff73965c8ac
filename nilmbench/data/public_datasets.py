"""The public datasets that can be downloaded, from conf/downloads.yaml. This module uses no network."""

from collections.abc import Iterable
from dataclasses import dataclass

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import normalize_name
from nilmbench.core.yaml_io import load_builtin_config


@dataclass(frozen=True)
class PublicDataset:
    """A downloadable archive, and the houses in it."""

    name: str
    file: str
    url: str
    size: int | None  # bytes
    checksum: str  # ALGORITHM:HEX
    licence: str
    citation: str
    title: str
    houses: list[int]
    layout: str | None = None  # the built-in layout that reads it, unless `convert` recognises it


def list_public_datasets() -> list[str]:
    """Return the normalized names of the downloadable datasets."""
    return list(load_builtin_config("downloads"))


def get_public_dataset(name: str) -> PublicDataset:
    """Return the dataset `name`, ignoring letter case and separators. Raise NilmbenchError if it has no download."""
    key = normalize_name(name)
    if key == "redd":
        raise NilmbenchError(
            "REDD cannot be downloaded: its site is down, and no licence for it is known. If you have a copy, run "
            "`nilmbench convert low_freq.tar.bz2` or `nilmbench convert redd.h5`."
        )
    if key not in list_public_datasets():
        raise build_unknown_name_error("dataset to download", name, list_public_datasets())
    entry = load_builtin_config("datasets").get(key, {}) | load_builtin_config("downloads")[key]
    fields = {field: entry[field] for field in ("file", "url", "size", "checksum", "licence", "citation", "title")}
    return PublicDataset(key, **fields, houses=list(entry["houses"]), layout=entry.get("layout"))


def is_downloadable(dataset: str, houses: Iterable[int] = ()) -> bool:
    """Return whether `dataset` has a download that contains all of `houses`."""
    return normalize_name(dataset) in list_public_datasets() and set(houses) <= set(get_public_dataset(dataset).houses)


def format_download_command(dataset: str, houses: Iterable[int] = ()) -> str:
    """Return the command that stores `houses` of `dataset`, or all of it: `download` if possible, else `convert`."""
    if not is_downloadable(dataset):
        return f"nilmbench convert SOURCE --name {dataset}"
    house_options = "".join(f" --house {number}" for number in sorted(houses))
    return f"nilmbench download {normalize_name(dataset)}{house_options}"
