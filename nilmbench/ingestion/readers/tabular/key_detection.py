"""Detection of undeclared key columns, which identify the meter or house of each row.

A status or tariff column changes while the timestamps advance regularly. A key column changes where the timestamps
restart, or from row to row.
"""

import shlex
from dataclasses import dataclass, field

import numpy as np

from nilmbench.core.names import format_list
from nilmbench.ingestion.diagnostics import ANY_OPTION, AmbiguousInputError, ValidationIssue
from nilmbench.ingestion.meter_names import is_meter_name
from nilmbench.ingestion.readers.tabular.schema_inference import TableLayout
from nilmbench.ingestion.readers.tabular.timezones import ParsedRows
from nilmbench.ingestion.source import ReaderLog


@dataclass(frozen=True)
class _StepCounts:
    """Counts over the steps between adjacent rows, for one column."""

    steps: int = 0
    changes: int = 0  # the column's value changes
    restarts: int = 0  # the time does not advance
    changes_at_restart: int = 0
    changes_at_irregular_step: int = 0
    distinct_values: int = 0  # summed over blocks

    def __add__(self, other: _StepCounts) -> _StepCounts:
        return _StepCounts(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def is_key_pattern(self, has_one_meter: bool) -> bool:
        is_grouped = self.changes_at_restart >= 0.9 * self.changes
        changes_every_row = self.changes >= 0.9 * self.steps
        explains_restarts = self.restarts - self.changes_at_restart < 0.05 * self.steps
        is_interleaved = self.changes >= 0.3 * self.steps and self.changes_at_irregular_step >= 0.3 * self.changes
        has_offset_sources = has_one_meter and self.changes_at_irregular_step >= 0.5 * self.changes
        return is_grouped or changes_every_row or (explains_restarts and (is_interleaved or has_offset_sources))


@dataclass
class KeyColumnStats:
    """How each candidate key column changes relative to the timestamps."""

    by_column: dict[int, _StepCounts] = field(default_factory=dict)

    def add_stats(self, other: KeyColumnStats) -> None:
        for index, counts in other.by_column.items():
            self.by_column[index] = self.by_column.get(index, _StepCounts()) + counts


def compute_key_stats(
    layout: TableLayout, rows: ParsedRows, key_codes: np.ndarray, label_codes: dict[int, np.ndarray]
) -> KeyColumnStats:
    """Compute the statistics of one block. Only adjacent rows with equal `key_codes` are compared."""
    stats = KeyColumnStats()
    if len(rows.times) < 2 or (len(key_codes) and not label_codes and len(layout.value_columns) == 1):
        return stats
    same_key = np.flatnonzero(key_codes[1:] == key_codes[:-1]) if len(key_codes) else slice(None)
    steps = np.diff(rows.times)[same_key]
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):  # descending order
        steps = -steps
    is_restart = steps <= 0
    if not label_codes and not is_restart.any():
        return stats
    median_step = 0 if is_restart.all() else np.median(steps[~is_restart][:1000])
    is_irregular = (steps < 0.8 * median_step) | (steps > 1.25 * median_step) | is_restart
    candidates = _find_integer_columns(layout, rows) if is_restart.any() else {}
    for index, codes in (candidates | label_codes).items():
        is_change = (codes[1:] != codes[:-1])[same_key]
        stats.by_column[index] = _StepCounts(
            steps=len(steps),
            changes=int(np.count_nonzero(is_change)),
            restarts=int(np.count_nonzero(is_restart)),
            changes_at_restart=int(np.count_nonzero(is_change & is_restart)),
            changes_at_irregular_step=int(np.count_nonzero(is_change & is_irregular)),
            distinct_values=len(np.unique(codes)),
        )
    return stats


def _find_integer_columns(layout: TableLayout, rows: ParsedRows) -> dict[int, np.ndarray]:
    """Return the value columns that may be numeric IDs under an unrecognised header."""
    columns = {}
    for column, values in zip(layout.value_columns, rows.values, strict=True):
        header = column.header
        if header.meter_tokens and not header.unit and not is_meter_name(header.label) and not (values % 1).any():
            columns[column.index] = np.nan_to_num(values)
    return columns


def check_key_columns(layout: TableLayout, stats: KeyColumnStats, log: ReaderLog) -> None:
    """Raise AmbiguousInputError if a label column behaves like a key.

    Other columns that change at restarts are added to `log`, and reported only if readings conflict.
    """
    has_one_meter = len(layout.value_columns) == 1 and not layout.meter_key_columns
    # Sorted by index first, so that ties in distinct_values are in column order.
    for index in sorted(sorted(stats.by_column), key=lambda index: stats.by_column[index].distinct_values):
        counts = stats.by_column[index]
        if not counts.changes or counts.distinct_values > counts.steps / 2 + 1:
            continue
        header = layout.source.header[index]
        if index in layout.label_columns and counts.is_key_pattern(has_one_meter):
            examples = format_list(list(dict.fromkeys(layout.source.get_sample_column(index))), 4)
            argument = shlex.quote(header)
            message = (
                f"{layout.source.path}: the column '{header}' ({examples}) seems to identify the source of each row. "
                f"Give --meters-in {argument} if it identifies meters, --houses-in {argument} "
                f"if it identifies houses, or --ignore {argument} if neither."
            )
            raise AmbiguousInputError(ValidationIssue(message, [ANY_OPTION]))
        if counts.changes_at_restart >= 0.9 * counts.restarts > 0:
            log.key_candidates.append(header)
