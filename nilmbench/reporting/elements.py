"""The elements of a report, independent of the output format."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from nilmbench.reporting.trace_viewer import HouseTraces

if TYPE_CHECKING:
    import matplotlib.figure

FAILED = "failed"  # the cell of a result whose trial failed
ROW_NAME_COLUMNS = ("Model", "Algorithm", "Base network")
ONE_DECIMAL_UNITS = ("(W)", "(%)", "(s)", "(kWh)", "(kB)")
TWO_DECIMAL_PREFIXES = ("kWh", "hours", "Rank")


@dataclass(frozen=True)
class MeanWithDeviation:
    """A table cell that is formatted as mean ± deviation."""

    mean: float
    deviation: float | None = None
    best: bool = False  # formatted in bold


@dataclass(frozen=True)
class Table:
    """A table of a report.

    Attributes:
        name: The stem of its file names, and its HTML id.
        frame: Its cells, of any type that `format_cell` takes.
        show_in_terminal: Whether a sweep prints it.
        summary_table: A shorter table that is printed in its place.
    """

    name: str
    title: str
    frame: pd.DataFrame
    note: str = ""
    show_in_terminal: bool = True
    summary_table: Table | None = None

    def format_cells(self) -> list[list[str]]:
        """Return the text of each cell, by row."""
        rows = []
        for row in self.frame.to_dict("records"):
            rows.append([format_cell(value, str(column)) for column, value in row.items()])
        return rows

    def find_row_name_column(self) -> int:
        """Return the index of the column that names the rows, which stays visible when the HTML table scrolls."""
        return next((index for index, name in enumerate(self.frame.columns) if name in ROW_NAME_COLUMNS), 0)

    def count_group_columns(self) -> int:
        """Return how many leading columns become group headers in HTML: those before the row names, if they repeat."""
        column_count = self.find_row_name_column()
        if any(self.get_numeric_mask()[:column_count]):
            return 0
        group_count = sum(1 for _ in itertools.groupby(row[:column_count] for row in self.format_cells()))
        return column_count if 2 * group_count <= len(self.frame) else 0

    def get_bold_mask(self) -> list[list[bool]]:
        """Return whether each cell is bold, by row."""
        return [list(map(_is_best, row)) for row in self.frame.to_numpy(object)]

    def get_numeric_mask(self) -> list[bool]:
        """Return whether each column has a number, and is therefore right-aligned."""
        return [any(map(_is_numeric, column.tolist())) for _, column in self.frame.items()]


def _is_best(value: object) -> bool:
    return isinstance(value, MeanWithDeviation) and value.best


def _is_numeric(value: object) -> bool:
    return isinstance(value, int | float | tuple | MeanWithDeviation) and pd.notna(value)


@dataclass(frozen=True)
class Figure:
    """A figure of a report. `draw` is called with an empty Matplotlib figure when it is rendered."""

    name: str
    title: str
    draw: Callable[[matplotlib.figure.Figure], None]
    height: float = 3.4  # inches. All figures have the same width
    note: str = ""


@dataclass(frozen=True)
class Report:
    """The content of a report.

    Attributes:
        findings: The summary paragraphs at the top.
        headline: The table that follows the findings.
        notes: Paragraphs by section heading.
        terms: The definitions of the terms in the findings and the headline.
        traces: The data of the interactive viewer.
        command: The command that reproduces the results.
        simulated: Whether any of the data is simulated.
    """

    title: str
    findings: list[str]
    headline: Table | None = None
    tables: list[Table] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)
    traces: list[HouseTraces] = field(default_factory=list)
    subtitle: str = ""
    command: str = ""
    simulated: bool = False

    @property
    def all_tables(self) -> list[Table]:
        """The headline and the other tables, except empty ones."""
        return [table for table in (self.headline, *self.tables) if table and len(table.frame)]

    def format_caption(self, element: Table | Figure) -> str:
        """Return the element's title, marked if the data is simulated."""
        return f"{element.title} (simulated data)" if self.simulated else element.title


def format_cell(value: object, column: str = "") -> str:
    """Return the text of a table cell.

    Args:
        value: A scalar, a `MeanWithDeviation`, or a (low, high) interval. A missing value gives "".
        column: The column's header, which determines the number of decimals.
    """
    if isinstance(value, MeanWithDeviation):
        return " ± ".join(filter(None, (format_cell(value.mean, column), format_cell(value.deviation, column))))
    if isinstance(value, tuple):
        return "" if pd.isna(value[0]) else f"{format_cell(value[0], column)} to {format_cell(value[1], column)}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value is pd.NA:
        return ""
    if isinstance(value, float):
        return _format_float(value, column)
    return f"{value:,}" if isinstance(value, int) else str(value)


def _format_float(value: float, column: str) -> str:
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    is_p_value = column.split()[:1] == ["p"]
    if is_p_value and value < 0.001:
        return "<0.001"
    if any(unit in column for unit in ONE_DECIMAL_UNITS):
        return f"{value:,.1f}"
    if column.startswith(TWO_DECIMAL_PREFIXES):
        return f"{value:,.2f}"
    return f"{value:,.3f}"
