"""The JSON metadata that the CNN study stores with a sweep. The keys are a stored format."""

from typing import NotRequired, TypedDict

from nilmbench.studies.data_differences import PaperStudyMetadata


class SegmentCoverage(TypedDict):
    """The readings that a training or test segment contains."""

    role: str  # "Training", "Test" or "Transfer test"
    span: list[int]  # the first and last timestamp, in nanoseconds
    ac_type: str | None  # of its mains


class CnnMetadata(PaperStudyMetadata):
    """The study metadata of a sweep."""

    spans: list[str]  # a description of each segment
    weights: dict[str, str]  # the identity of each backbone's weights
    period: int  # nanoseconds
    kinds: list[list[str]]  # the appliance types of each studied appliance
    # Absent from sweeps of formats 1 and 2:
    coverage: NotRequired[list[SegmentCoverage]]
    missing_appliances: NotRequired[dict[str, str]]  # the reason for each
