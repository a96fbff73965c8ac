"""Label each row with the combination of appliances that are on. One pass serves every power window and threshold."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nilmbench.data.alignment import ChannelSelection, build_no_rows_error, compute_with_dask

PowerWindow = tuple[float, float | None]  # inclusive bounds in watts. None: no upper bound
ABOVE_ZERO: PowerWindow = (float(np.nextafter(0, 1)), None)
MAX_HISTOGRAM_WATTS = 30_000
STANDBY_WATTS = 10


@dataclass(frozen=True)
class StateLabels:
    """A class is a tuple of on/off states. Classes are numbered in the order of that tuple read as a binary number."""

    classes: np.ndarray  # (rows,)
    states: np.ndarray  # (classes, appliances), bool

    @classmethod
    def from_states(cls, is_on: np.ndarray) -> StateLabels:
        """Assign a class to each row of the boolean array `is_on`, of shape (rows, appliances)."""
        run_starts, run_lengths = _find_equal_runs(is_on)
        packed = np.ascontiguousarray(np.packbits(is_on[run_starts, ::-1], axis=1))
        run_keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first_runs, run_classes = np.unique(run_keys, return_index=True, return_inverse=True)
        classes = np.repeat(run_classes.astype(np.min_scalar_type(len(first_runs))), run_lengths)
        return cls(classes, is_on[run_starts[first_runs]])

    @classmethod
    def concatenate(cls, chunks: Sequence[StateLabels]) -> StateLabels:
        """Concatenate the rows of `chunks`, renumbering the union of their classes."""
        merged = cls.from_states(np.concatenate([chunk.states for chunk in chunks]))
        class_mappings = np.split(merged.classes, np.cumsum([len(chunk.states) for chunk in chunks[:-1]]))
        run_classes, run_lengths = [], []
        for chunk, class_mapping in zip(chunks, class_mappings, strict=True):
            starts, lengths = _find_equal_runs(chunk.classes[:, None])
            run_classes.append(class_mapping[chunk.classes[starts]])
            run_lengths.append(lengths)
        return cls(np.repeat(np.concatenate(run_classes), np.concatenate(run_lengths)), merged.states)

    def count_classes(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return how many of `rows` each class has, with shape (classes,)."""
        classes = self.classes[rows]
        run_starts, run_lengths = _find_equal_runs(classes[:, None])
        return np.bincount(classes[run_starts], run_lengths, len(self.states)).astype(int)

    def filter_rare_classes(self, rows: np.ndarray, threshold: int) -> np.ndarray:
        """Apply the OPM threshold: return those of the indices `rows` whose class has at least `threshold` of them."""
        if threshold <= 1:
            return rows
        subset = StateLabels(self.classes.take(rows), self.states)
        return rows[(subset.count_classes() >= threshold).take(subset.classes)]


@dataclass(frozen=True)
class LabelledRows:
    """The rows in which the mains and every submeter have a reading."""

    times: np.ndarray  # (rows,), nanoseconds
    mains: np.ndarray  # (rows, mains channels), watts
    labels: list[StateLabels]  # one for each set of windows
    dropped_count: int  # rows that have the mains but lack some submeter


def label_rows(selection: ChannelSelection, window_sets: Sequence[Sequence[PowerWindow]]) -> LabelledRows:
    """Label the rows of `selection`. A submeter is on while its power is inside its window.

    Args:
        selection: The mains columns, followed by the submeters.
        window_sets: Alternative sets of windows, each with one window per submeter.

    Raises:
        NilmbenchError: No row has a reading of every channel.
    """
    mains_count = len(selection.groups) - len(window_sets[0])
    bounds = np.nan_to_num(np.array(window_sets, float), nan=np.inf)
    if selection.split_time_range():
        labelled = concatenate_labelled_rows(selection.map_partitions(_label_partition, mains_count, bounds))
        if len(labelled.times):
            return labelled
    raise build_no_rows_error(selection.house, selection.channels, selection.start, selection.end)


def concatenate_labelled_rows(chunks: Sequence[LabelledRows]) -> LabelledRows:
    """Concatenate `chunks`, which have the same columns and the same number of window sets."""
    labels_by_window_set = zip(*(chunk.labels for chunk in chunks), strict=True)
    calls = [
        (np.concatenate, [chunk.times for chunk in chunks]),
        (np.concatenate, [chunk.mains for chunk in chunks]),
        *((StateLabels.concatenate, labels) for labels in labels_by_window_set),
    ]
    times, mains, *labels = compute_with_dask(calls, scheduler="threads")
    return LabelledRows(times, mains, labels, sum(chunk.dropped_count for chunk in chunks))


def load_complete_rows(selection: ChannelSelection, start: int, end: int) -> np.ndarray:
    """Return watts of shape (columns, rows), for the rows of [start, end) in which every channel has a reading."""
    _, watts = selection.load_rows(start, end)
    return watts.compress(~np.isnan(watts).any(axis=0), axis=1)


def compute_power_statistics(selection: ChannelSelection, mains_count: int) -> dict[str, np.ndarray]:
    """Return the columns of the OPM paper's Table 1 by header, with one value per column after the first `mains_count`.

    Power statistics are in watts, over the rows above 0 W. The standard deviation is the population's.
    """
    moments = np.array(selection.map_partitions(_compute_moments, mains_count))
    row_counts, on_counts, sums, square_sums = moments[..., :4].sum(axis=0).T
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "Maximum": moments[..., 5].max(axis=0),
            "Minimum": np.where(on_counts > 0, moments[..., 4].min(axis=0), np.nan),
            "Mean": sums / on_counts,
            "Std. dev.": np.sqrt(np.maximum(square_sums - sums**2 / on_counts, 0) / on_counts),
            "On states": on_counts.astype(int),
            "Off states": (row_counts - on_counts).astype(int),
        }


def derive_windows(selection: ChannelSelection, mains_count: int) -> list[PowerWindow]:
    """Return a window for each column after the first `mains_count`, from its power histogram.

    It ranges from halfway between the idle power and the median active power, to 25% above the 99.5th percentile.
    """
    histograms = sum(selection.map_partitions(_compute_histograms, mains_count), np.zeros((1, 1), np.int64))
    return [_derive_window(counts) for counts in histograms]


def estimate_on_threshold(watts: np.ndarray) -> float:
    """Return the watts above which an appliance is on: 5 W over its idle power, or 0 if it idles at 0 W."""
    standby_watts = watts[watts < STANDBY_WATTS]
    idle_watts = float(np.median(standby_watts)) if len(standby_watts) else 0.0
    return idle_watts + 5 if idle_watts > 0 else 0.0


def _find_equal_runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and lengths of runs of equal rows. States persist, so there are far fewer runs than rows."""
    starts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(axis=1)][: len(rows)])
    return starts, np.diff(starts, append=len(rows))


def _label_partition(
    selection: ChannelSelection, start: int, end: int, mains_count: int, bounds: np.ndarray
) -> LabelledRows:
    """Process one column at a time, while it is in the CPU cache. `bounds` has shape (window sets, submeters, 2).

    A missing reading drops its row: it never counts as "off".
    """
    times, columns = selection.iter_columns(start, end)
    mains = np.column_stack(list(itertools.islice(columns, mains_count)))
    is_missing = np.isnan(mains).any(axis=1)
    missing_mains_count = np.count_nonzero(is_missing)
    is_on = np.empty((*bounds.shape[:2], len(times)), bool)
    for column, watts in enumerate(columns):
        is_missing |= np.isnan(watts)
        for states, (min_watts, max_watts) in zip(is_on[:, column], bounds[:, column], strict=True):
            np.greater_equal(watts, min_watts, out=states)
            if max_watts < np.inf:
                states &= watts <= max_watts
    if is_missing.any():
        times = times[~is_missing]
        mains = mains[~is_missing]
        is_on = is_on.compress(~is_missing, axis=2)
    labels = [StateLabels.from_states(states.T) for states in is_on]
    return LabelledRows(times, mains, labels, int(np.count_nonzero(is_missing) - missing_mains_count))


def _compute_moments(selection: ChannelSelection, start: int, end: int, mains_count: int) -> np.ndarray:
    """Return, per submeter, the row count, and the count, sum, sum of squares, minimum and maximum above 0 W."""
    moments = []
    for watts in load_complete_rows(selection, start, end)[mains_count:]:
        on_watts = watts[watts > 0]
        extremes = on_watts.min(initial=np.inf), on_watts.max(initial=0)
        moments.append([len(watts), len(on_watts), on_watts.sum(), on_watts @ on_watts, *extremes])
    return np.array(moments)


def _compute_histograms(selection: ChannelSelection, start: int, end: int, mains_count: int) -> np.ndarray:
    histograms = [
        np.bincount(watts.clip(0, MAX_HISTOGRAM_WATTS).astype(int), minlength=MAX_HISTOGRAM_WATTS + 1)
        for watts in load_complete_rows(selection, start, end)[mains_count:]
    ]
    return np.array(histograms, np.int32)


def _derive_window(counts: np.ndarray) -> PowerWindow:
    watts = np.arange(len(counts))
    idle_watts = np.quantile(watts, 0.05, weights=counts, method="inverted_cdf") if counts.any() else 0
    active_counts = np.where(watts > idle_watts + STANDBY_WATTS, counts, 0)
    if not active_counts.any():
        return float(idle_watts + STANDBY_WATTS), None
    median_watts, peak_watts = np.quantile(watts, [0.5, 0.995], weights=active_counts, method="inverted_cdf")
    min_watts = max(idle_watts + STANDBY_WATTS, (idle_watts + median_watts) // 2)
    return float(min_watts), float(np.ceil(1.25 * peak_watts))
