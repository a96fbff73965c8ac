"""The JSON metadata that the disaggregation study stores with a sweep. The keys are a stored format."""

from typing import NotRequired, TypedDict


class PublishedScoreRecord(TypedDict):
    """One published score of one model."""

    board: str  # the task's name
    period: float  # seconds, of the computed results that it is compared with
    appliance: str  # the appliance type
    model: str
    metric: str
    value: float
    source: str
    scope: str  # "full", "smoke" or "historical". Absent from sweeps of format 2.


class DisaggregateMetadata(TypedDict):
    """The study metadata of a sweep."""

    spans: list[str]  # a description of each segment
    left_out: list[str]  # a sentence for each appliance that could not be tested
    mains_differ: list[str]  # warnings about mains of different AC types
    # Absent from older sweeps:
    skipped: NotRequired[dict[str, str]]  # the reason for each skipped task
    published: NotRequired[list[PublishedScoreRecord]]
    prediction_warnings: NotRequired[list[str]]
