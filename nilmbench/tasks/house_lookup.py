"""Finds the stored houses for a suite's `dataset` and `houses`. A public house is matched under any dataset name."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from nilmbench.core.names import normalize_name
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import House
from nilmbench.data.public_datasets import format_download_command, get_public_dataset, is_downloadable
from nilmbench.data.store.parquet_store import Store

HouseKey = tuple[str, int]  # a dataset's family or name, and a house number


def get_dataset_family(dataset: str) -> str | None:
    """Return the public dataset that the name `dataset` denotes, or None."""
    family = normalize_name(dataset)
    return family if family in load_builtin_config("datasets") else None


def format_houses_title(dataset: str, numbers: Sequence[int]) -> str:
    """Return a title such as "UK-DALE houses 1, 2"."""
    family = get_dataset_family(dataset)
    title = load_builtin_config("datasets")[family]["title"] if family else dataset
    noun = "houses" if len(numbers) > 1 else "house"
    return f"{title} {noun} {', '.join(map(str, numbers))}"


def format_download_hint(missing_houses: Iterable[HouseKey]) -> str:
    """Return a sentence with the commands that store `missing_houses`, or "" if there are none."""
    numbers_by_dataset = collections.defaultdict(set)
    for dataset, number in missing_houses:
        numbers_by_dataset[dataset].add(number)
    commands = []
    for dataset, numbers in numbers_by_dataset.items():
        is_majority = is_downloadable(dataset) and len(numbers) > len(get_public_dataset(dataset).houses) / 2
        commands.append(f"`{format_download_command(dataset, () if is_majority else numbers)}`")
    return f"Run {' and '.join(commands)}." if commands else ""


@dataclasses.dataclass(frozen=True)
class HouseLookup:
    """An index of the stored copies of the houses that a suite requests.

    Attributes:
        requested_datasets: The datasets that the suite names.
        candidate_datasets: The stored datasets that are searched for copies of public houses. None: all.
    """

    store: Store
    requested_datasets: frozenset[str]
    candidate_datasets: Sequence[str] | None

    @functools.cached_property
    def _stored_datasets(self) -> list[str]:
        return self.store.list_datasets()

    @functools.cached_property
    def _public_copies(self) -> dict[HouseKey, list[House]]:
        families = {get_dataset_family(dataset) for dataset in self.requested_datasets} - {None}
        matches = []
        for dataset in self.candidate_datasets or (self._stored_datasets if families else ()):
            for house in self.store.find_dataset(dataset).values():
                # The family of an unrecognised house is inferred from the name that it is stored under.
                family = house.origin.family or get_dataset_family(dataset)
                has_mains = any(channel.is_mains and not channel.disabled for channel in house.channels)
                if family and family in families and has_mains:
                    matches.append(((family, house.origin.house or house.number), house))
        # One simulated house, such as the demo's, would mark the whole sweep as simulated.
        real_matches = [(key, house) for key, house in matches if not house.origin.simulated]
        copies: dict[HouseKey, list[House]] = {}
        for key, house in real_matches or matches:
            copies.setdefault(key, []).append(house)
        return copies

    @functools.cached_property
    def find_houses(self) -> Callable[[str], dict[int, House]]:
        """`Store.find_dataset`, cached: it decodes the whole manifest, and is called once for each house."""
        return functools.cache(self.store.find_dataset)

    def is_stored(self, dataset: str) -> bool:
        """Return whether a dataset of that name is stored, ignoring case."""
        return dataset.casefold() in map(str.casefold, self._stored_datasets)

    def list_house_numbers(self, dataset: str) -> list[int]:
        """Return all house numbers of `dataset`. For a public dataset, this includes houses that are not stored."""
        family = get_dataset_family(dataset)
        return list(load_builtin_config("datasets")[family]["houses"] if family else self.find_houses(dataset))

    def find_copies(self, dataset: str, number: int) -> list[House]:
        """Return the stored copies of one house."""
        if family := get_dataset_family(dataset):
            return self._public_copies.get((family, number), [])
        house = self.find_houses(dataset).get(number)
        return [house] if house else []
