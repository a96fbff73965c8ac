"""Resolves the houses and dates of a study that has no `tasks`, from keys such as `house` and `test_house`."""

import dataclasses
from collections.abc import Sequence

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import UNBOUNDED_TIME_RANGE, format_time_range, parse_time_range
from nilmbench.data.house import Channel, House
from nilmbench.data.store.parquet_store import Store
from nilmbench.tasks.config import BaseStudyConfig
from nilmbench.tasks.leakage import is_same_house
from nilmbench.tasks.meter_selection import select_matching_mains
from nilmbench.tasks.segments import Portion, TimeRange

DateRange = Sequence[str | None]  # a start and an end from a config. None is unbounded


@dataclasses.dataclass(frozen=True)
class StudyHouses:
    """A study's training houses, and the test house of the protocol `transfer`."""

    train: list[House]
    transfer_house: House | None

    @classmethod
    def from_config(cls, config: BaseStudyConfig, store: Store, family: str | None = None) -> StudyHouses:
        """Look up the houses that `config` names.

        Args:
            config: The study's config.
            store: The store to search.
            family: The public dataset of the study's paper, which is preferred if `config` names no dataset.

        Raises:
            NilmbenchError: If a house is not stored, the dataset is ambiguous, or the test house is a training house.
        """
        dataset = config.dataset or _choose_default_dataset(store, family, config.test_dataset)
        numbers: Sequence[int | None] = config.train_houses
        train = [
            store.get_house(dataset, number, default_number=1) for number in dict.fromkeys(numbers or [config.house])
        ]
        transfer_house = None
        if config.has_transfer_house:
            transfer_house = store.get_house(config.test_dataset or dataset, config.test_house, default_number=1)
            _reject_training_house(transfer_house, train)
        return cls(train, transfer_house)

    @property
    def first(self) -> House:
        """The first training house."""
        return self.train[0]

    @property
    def roles(self) -> dict[House, str]:
        """Each house's role: "training" or "test"."""
        roles = dict.fromkeys(self.train, "training")
        if self.transfer_house:
            roles[self.transfer_house] = "test"
        return roles

    def get_mains(self, names: Sequence[str] | None) -> dict[House, list[Channel]]:
        """Return each house's mains channels. `names` selects those of the training houses only."""
        requests = [(house, None if house is self.transfer_house else names) for house in self.roles]
        return dict(zip(self.roles, select_matching_mains(requests), strict=True))


def _reject_training_house(test_house: House, training_houses: Sequence[House]) -> None:
    if test_house in training_houses:
        raise NilmbenchError(f"{test_house} is trained on, so it cannot be the test house. Choose another test_house.")
    for house in training_houses:
        if is_same_house(house, test_house):
            cause = f"both are {house.origin}"
            if house.hash == test_house.hash:
                cause = f"they are the same readings from {format_time_range(*house.time_range)}"
            raise NilmbenchError(
                f"The test house {test_house} and the training house {house} overlap: {cause}, so `transfer` would "
                "not test an unseen house. Choose another test_house, or use `chronological`."
            )


def _choose_default_dataset(store: Store, family: str | None, test_dataset: str | None) -> str:
    """Prefer real to simulated data; then the dataset named `family`, one recognised as `family`, or the only one."""
    origins = {}
    for name in store.list_datasets(required=True):
        origins[name] = [house.origin for house in store.get_houses(name).values()]
    names = [name for name in origins if name != test_dataset] or list(origins)
    names = [name for name in names if name == family or not origins[name][0].simulated] or names
    recognised_names = [name for name in names if family and any(origin.family == family for origin in origins[name])]
    exact_names = [name for name in recognised_names if name == family]
    for candidates in (exact_names, recognised_names, names):
        if len(candidates) == 1:
            return candidates[0]
    raise NilmbenchError(f"Several datasets are stored: {', '.join(origins)}. Choose one with --dataset.")


@dataclasses.dataclass(frozen=True)
class HousePeriod:
    """A time range of a house."""

    house: House
    time_range: TimeRange
    portion: Portion = "all"
    max_duration: int | None = None  # nanoseconds of readings, excluding gaps: `SegmentEntry.first`
    min_coverage: float = 0.0  # see `SegmentEntry`


@dataclasses.dataclass(frozen=True)
class StudyPeriods:
    """The time ranges that a study trains and tests on."""

    train: list[HousePeriod]
    test: HousePeriod | None  # in the training house
    transfer: HousePeriod | None

    @classmethod
    def from_config(
        cls, houses: StudyHouses, config: BaseStudyConfig, train_dates: DateRange | None, test_dates: DateRange | None
    ) -> StudyPeriods:
        """Resolve the config's `train` and `test` dates. Without either, the last 20% of the rows are the test set.

        Raises:
            NilmbenchError: If the two date ranges overlap in one house.
        """
        protocols = set(config.all_protocols)
        is_transfer_only = protocols == {"transfer"}
        transfer = None
        if houses.transfer_house:
            transfer_dates = config.transfer_dates or (test_dates if is_transfer_only else None)
            transfer = HousePeriod(houses.transfer_house, parse_date_range(transfer_dates))
        if is_transfer_only:
            return cls([HousePeriod(house, parse_date_range(train_dates)) for house in houses.train], None, transfer)
        if train_dates or test_dates:
            train_range, test_range = _resolve_disjoint_ranges(train_dates, test_dates)
            train = HousePeriod(houses.first, train_range)
            test = HousePeriod(houses.first, test_range)
        else:
            train = HousePeriod(houses.first, UNBOUNDED_TIME_RANGE, "first")
            test = HousePeriod(houses.first, UNBOUNDED_TIME_RANGE, "last")
        has_same_house_test = bool(protocols - {"transfer", "blocked"})
        return cls([train], test if has_same_house_test else None, transfer)


def parse_date_range(dates: DateRange | None) -> TimeRange:
    """Return `dates` in nanoseconds. None is the unbounded range."""
    return parse_time_range(*dates or (None, None))


def _resolve_disjoint_ranges(
    train_dates: DateRange | None, test_dates: DateRange | None
) -> tuple[TimeRange, TimeRange]:
    """Without `train_dates`, training ends where the test starts. Without `test_dates`, the reverse."""
    train_range = parse_date_range(train_dates)
    test_range = parse_date_range(test_dates)
    if not train_dates:
        train_range = UNBOUNDED_TIME_RANGE[0], test_range[0]
    if not test_dates:
        test_range = train_range[1], UNBOUNDED_TIME_RANGE[1]
    if max(train_range[0], test_range[0]) < min(train_range[1], test_range[1]):
        raise NilmbenchError(f"The dates of `train` {train_dates} and `test` {test_dates} overlap.")
    return train_range, test_range
