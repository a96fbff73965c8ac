"""The segments that the images are cut from."""

import dataclasses
import itertools

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import format_time_range, parse_duration
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.alignment import get_grid_period, has_overlap
from nilmbench.data.house import Channel, House
from nilmbench.evaluation.splits import SAME_HOUSE_TEST, TRAIN, TRANSFER_TEST
from nilmbench.studies.cnn_grid.config import CnnGridConfig
from nilmbench.studies.cnn_grid.metadata import SegmentCoverage
from nilmbench.tasks.base import InputGetter
from nilmbench.tasks.house_selection import StudyHouses, StudyPeriods
from nilmbench.tasks.leakage import reject_overlaps
from nilmbench.tasks.segments import Segment

ROLE_TITLES = {TRAIN: "Training", SAME_HOUSE_TEST: "Test", TRANSFER_TEST: "Transfer test"}


def find_missing_appliances(houses: StudyHouses, config: CnnGridConfig) -> dict[str, str]:
    """Return the paper's appliances that `houses` lack, or do not meter in the dates of `config`, with the reason."""
    parts = StudyPeriods.from_config(houses, config, config.train, config.test)
    missing = {}
    for name in load_builtin_config("published/cnn-grid")["appliances"]:
        for part in filter(None, (*parts.train, parts.test, parts.transfer)):
            channels = _find_submeters(part.house, name)
            if not channels:
                missing[name] = f"{part.house} has no such submeter"
            elif not any(has_overlap([channel], *part.time_range) for channel in channels):
                missing[name] = f"{part.house} has no reading of it from {format_time_range(*part.time_range)}"
    return missing


def _find_submeters(house: House, appliance_type: str) -> list[Channel]:
    fallback_type = load_builtin_config("appliances")["stand_ins"].get(appliance_type, appliance_type)
    return house.find_channels(appliance_type) or house.find_channels(fallback_type)


def select_default_appliances(missing: dict[str, str]) -> list[str]:
    """Return the paper's appliances that are not `missing`. Raise NilmbenchError if fewer than two remain."""
    appliances = [name for name in load_builtin_config("published/cnn-grid")["appliances"] if name not in missing]
    if len(appliances) < 2:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in missing.items())
        raise NilmbenchError(
            f"appliances=null requires at least two of the paper's five appliances, and found {len(appliances)} "
            f"({reasons}). Set `appliances`, or the dates `train` and `test` (both null: the first 80% and the last "
            "20%). `nilmbench datasets NAME` lists the stored channels and their dates."
        )
    return appliances


@dataclasses.dataclass(frozen=True)
class StudySegments:
    """The training and test segments with their roles, on one grid. Every house must have every appliance."""

    segments: list[Segment]
    roles: list[int]
    period: int

    @classmethod
    def from_config(cls, houses: StudyHouses, config: CnnGridConfig, appliances: list[str]) -> StudySegments:
        meters = {house: {name: house.get_appliance_channels(name) for name in appliances} for house in houses.roles}
        channels = []
        for house_meters in meters.values():
            for appliance_channels in house_meters.values():
                channels += appliance_channels
        period = parse_duration(config.period) if config.period else get_grid_period(channels)
        periods = StudyPeriods.from_config(houses, config, config.train, config.test)
        mains = houses.get_mains(config.mains)
        parts = [(part, TRAIN) for part in periods.train]
        if periods.test:
            parts.append((periods.test, SAME_HOUSE_TEST))
        if periods.transfer:
            parts.append((periods.transfer, TRANSFER_TEST))
        segments = [
            Segment(part.house, part.time_range, mains[part.house], meters[part.house], period, part.portion)
            for part, _ in parts
        ]
        for segment in segments:
            for name, group in segment.meters.items():
                if not has_overlap([*segment.mains, *group], *segment.time_range):
                    raise segment.build_no_rows_error(name)
        return cls(segments, [role for _, role in parts], period)

    def check_readings(self, get: InputGetter) -> None:
        """Raise NilmbenchError if an appliance has no rows in a segment, or if training and test rows overlap."""
        training_rows, test_rows = [], []
        for segment, role in zip(self.segments, self.roles, strict=True):
            readings = segment.read(get)
            for name in segment.meters:
                if not readings.count_metered_rows(name):
                    raise segment.build_no_rows_error(name)
            if role == TRAIN:
                training_rows.append(readings.get_house_rows("training"))
            else:
                test_rows.append(readings.get_house_rows("test"))
        reject_overlaps(itertools.product(training_rows, test_rows))

    def list_coverage(self, get: InputGetter) -> list[SegmentCoverage]:
        return [
            SegmentCoverage(
                role=ROLE_TITLES[role], span=get(segment.input).metadata["span"], ac_type=segment.mains[0].ac_type
            )
            for segment, role in zip(self.segments, self.roles, strict=True)
        ]

    def describe_segments(self, get: InputGetter) -> list[str]:
        return [
            segment.read(get).format_description(ROLE_TITLES[role])
            for segment, role in zip(self.segments, self.roles, strict=True)
        ]
