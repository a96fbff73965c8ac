"""Train/test splits of each protocol. Rows are indexed in time order, house after house."""

import functools
from dataclasses import dataclass

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import SECOND

# The values of `Timeline.parts`.
TRAIN = 0
SAME_HOUSE_TEST = 1
TRANSFER_TEST = 2

TEST_FRACTION = 0.2
MAX_IGNORED_GAP = 30 * SECOND  # high-frequency meters often miss a few readings, which models should not treat as a gap


@dataclass(frozen=True)
class Timeline:
    """The time, part and house of each row, as arrays of shape (rows,)."""

    times: np.ndarray  # nanoseconds
    parts: np.ndarray  # TRAIN, SAME_HOUSE_TEST or TRANSFER_TEST
    houses: np.ndarray  # house indices


@dataclass(frozen=True)
class Fold:
    """The row indices of one training set and its test set."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class BlockedConfig:
    """The parameters of blocked cross-validation (the protocol `blocked`)."""

    count: int
    gap: int  # nanoseconds excluded from training on either side of a test block


def count_training_rows(row_count: int) -> int:
    """Return the size of the training part (80%) of `row_count` rows."""
    return row_count - int(np.ceil(row_count * TEST_FRACTION))


def split_shuffled(rows: np.ndarray, seed: int) -> Fold:
    """Split row indices as scikit-learn's `train_test_split(test_size=0.2, random_state=seed)`, test rows sorted."""
    positions = _shuffle_positions(len(rows), seed)
    return Fold(rows.take(positions.train), rows.take(positions.test))


@functools.lru_cache(maxsize=24)  # every model of a variant requests the same split
def _shuffle_positions(row_count: int, seed: int) -> Fold:
    order = np.random.RandomState(seed).permutation(row_count).astype(np.min_scalar_type(row_count))
    test_count = row_count - count_training_rows(row_count)
    return Fold(order[test_count:], np.sort(order[:test_count]))


def build_folds(protocol: str, timeline: Timeline, blocks: BlockedConfig | None = None) -> list[Fold]:
    """Return the folds of a protocol.

    Args:
        protocol: `transfer` tests on the TRANSFER_TEST rows, and any other on the SAME_HOUSE_TEST rows, in one fold.
        timeline: The rows to split.
        blocks: If set, each block of the TRAIN rows is the test set of one fold, which trains on the other blocks.

    Raises:
        NilmbenchError: If a fold has no training rows or no test rows.
    """
    train_rows = np.flatnonzero(timeline.parts == TRAIN)
    if blocks:
        folds = _build_blocked_folds(timeline, train_rows, blocks)
        hint = (
            f"row_count={len(train_rows):,} cannot be split into folds={blocks.count} with "
            f"gap={blocks.gap / SECOND:g}s. Use more data, or reduce `folds` or `gap`."
        )
    else:
        test_rows = np.flatnonzero(timeline.parts == (TRANSFER_TEST if protocol == "transfer" else SAME_HOUSE_TEST))
        folds = [Fold(train_rows, test_rows)]
        hint = f"there are {len(train_rows):,} training rows and {len(test_rows):,} test rows. Use more data."
    if not all(len(fold.train) and len(fold.test) for fold in folds):
        raise NilmbenchError(f"There is too little data for the protocol `{protocol}`: {hint}")
    return folds


def _build_blocked_folds(timeline: Timeline, train_rows: np.ndarray, blocks: BlockedConfig) -> list[Fold]:
    train_times = timeline.times[train_rows]
    train_houses = timeline.houses[train_rows]
    folds = []
    for test_rows in np.array_split(train_rows, blocks.count):
        is_excluded = np.zeros(len(train_rows), bool)
        for house in np.unique(timeline.houses[test_rows]):
            test_times = timeline.times[test_rows[timeline.houses[test_rows] == house]]
            is_near = (train_times >= test_times[0] - blocks.gap) & (train_times <= test_times[-1] + blocks.gap)
            is_excluded |= is_near & (train_houses == house)
        folds.append(Fold(train_rows[~is_excluded], test_rows))
    return folds


def split_validation(rows: np.ndarray, fraction: float = 1.0) -> Fold:
    """Split training rows for tuning: the last 20% validate, and the last `fraction` of the others train."""
    split_index = count_training_rows(len(rows))
    train_count = max(1, round(split_index * fraction))
    return Fold(rows[split_index - train_count : split_index], rows[split_index:])


def label_sections(times: np.ndarray, period: int, breaks: np.ndarray | bool = False) -> np.ndarray:
    """Return the index of each row's contiguous section, of shape (rows,). No model window crosses sections.

    Args:
        times: Nanoseconds, of shape (rows,). A section ends at each gap, and wherever the time does not increase.
        period: Nanoseconds per row.
        breaks: Additional boundaries between consecutive rows, as a mask of shape (rows - 1,).
    """
    steps = np.diff(times)
    is_boundary = (steps > max(1.5 * period, MAX_IGNORED_GAP)) | (steps <= 0) | breaks
    return np.cumsum(np.r_[False, is_boundary][: len(times)])


def find_clock_windows(times: np.ndarray, period: int, length: int) -> np.ndarray:
    """Return the [start, stop) row indices, of shape (windows, 2), of each clock-aligned window without a gap.

    Args:
        times: Sorted nanoseconds, of shape (rows,).
        period: Nanoseconds per row.
        length: Nanoseconds per window. Windows start at multiples of it.
    """
    window_indices, first_rows, row_counts = np.unique(times // length, return_index=True, return_counts=True)
    last_rows = first_rows + row_counts - 1
    sections = label_sections(times, period)
    tolerance = max(period, MAX_IGNORED_GAP)
    covers_start = times[first_rows] - window_indices * length < tolerance
    covers_end = (window_indices + 1) * length - times[last_rows] <= tolerance
    is_complete = covers_start & covers_end & (sections[first_rows] == sections[last_rows])
    return np.column_stack([first_rows, last_rows + 1])[is_complete]
