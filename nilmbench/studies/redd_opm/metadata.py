"""The JSON metadata that the OPM study stores with its cached inputs and with a sweep. The keys are a stored format."""

from typing import NotRequired, TypedDict

from nilmbench.data.labelling import PowerWindow
from nilmbench.studies.data_differences import PaperStudyMetadata


class LabelMetadata(TypedDict):
    """Describes the columns and rows of any set of labels."""

    appliances: list[str]
    period: int  # nanoseconds between rows


class HouseLabelMetadata(LabelMetadata):
    """Describes the labelled rows of one house. `types`, `numbers` and `windows` are in the order of `appliances`."""

    rows: int
    dropped: int  # rows that have mains but lack a submeter reading
    span: str  # the formatted time range
    grid: int | None  # nanoseconds. None: the rows are the timestamps that all channels share
    mains: list[str]  # channel names
    types: list[str]
    numbers: list[int]  # channel numbers
    windows: list[PowerWindow]
    without_window: list[str]  # the appliances that use `default_window`
    left_out: dict[str, float]  # for each excluded submeter, the fraction of the mains that it covers
    # Absent from sweeps of formats 1 and 2:
    exclusive_windows: NotRequired[list[str]]  # the appliances whose bounds are excluded
    table1: NotRequired[dict[str, list[str | float]]]


class Separability(TypedDict):
    """How well a single mains reading can identify the class."""

    readings: int  # the number of distinct readings
    macro_f1: float  # of the most frequent class of each reading, scored on the same rows


class OpmMetadata(HouseLabelMetadata, PaperStudyMetadata):
    """The study metadata of a sweep."""

    headline: int  # the threshold of the main tables, in rows
    separation: NotRequired[Separability]
    contextual: NotRequired[list[str]]  # the models that read neighbouring rows
    transfer: NotRequired[LabelMetadata]
    parent_metrics: NotRequired[dict[str, float | list[float]]]  # for the MLflow parent run
    parent_note: NotRequired[str]
