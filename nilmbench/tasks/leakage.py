"""Detects test data that is also training data, even under another name, time shift or scale.

Candidate pairs are found through indexes over all segments, so only likely copies are compared row by row.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import format_time_range
from nilmbench.data.house import House

MIN_COMPARED_ROWS = 30  # two segments with fewer shared rows are not compared by value
MIN_EQUAL_FRACTION = 0.9
RUN_LENGTH = 32  # consecutive changes of a meter that are hashed together
RUN_SAMPLING_RATIO = 16  # one run in this many is compared, selected by its hash
MIN_SHARED_RUNS = 4
MIN_SHARED_RUN_FRACTION = 0.25  # of the segment with fewer runs
# With fewer distinct levels, the directions of the changes describe a schedule that two houses may share.
MIN_LEVEL_COUNT = 16
# Idle submeters alternate between a few levels, so runs with fewer distinct levels coincide by chance.
MIN_SUBMETER_RUN_LEVELS = 8
WINDOW_COUNT = 256  # long segments are compared in this many evenly spaced windows
WINDOW_ROWS = 256
EDGE_PROBE_COUNT = 8
SPREAD_PROBE_COUNT = 32
MIN_EQUAL_PROBES = 4
HASH_MULTIPLIER = 0x9E3779B97F4A7C15
MIN_CORRELATION = 0.999  # between a mains and its scaled copy
# Names of arrays from `build_leakage_arrays`.
LEVEL_RUNS = "runs"
DIRECTION_RUNS = "direction runs"
DIRECTION_TIMES = "direction times"
SUBMETER_RUNS = "submeter runs"

Pair = tuple[int, int]  # indices of two segments, the lower first


@dataclasses.dataclass(frozen=True, eq=False)
class HouseRows:
    """Rows of one house, in time order."""

    house: House
    role: str  # "training", "validation" or "test"
    arrays: Mapping[str, np.ndarray]  # from `build_leakage_arrays`. They are read lazily and not retained


def build_leakage_arrays(
    times: np.ndarray, mains: np.ndarray, submeters: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Return the arrays of a `HouseRows`: the times, the mains and their fingerprints.

    Args:
        times: Sorted nanoseconds, of shape (rows,).
        mains: Watts, of shape (rows, 1).
        submeters: Watts, of shape (rows, appliances), with NaN for missing readings.
    """
    direction_hashes, direction_rows = _hash_directions(mains[:, 0])
    fingerprints = {
        LEVEL_RUNS: _hash_levels(mains[:, 0]),
        DIRECTION_RUNS: direction_hashes,
        DIRECTION_TIMES: times[direction_rows],
    }
    if submeters is not None:
        for column, watts in enumerate(submeters.T):
            fingerprints[f"{SUBMETER_RUNS} {column}"] = _hash_levels(watts[~np.isnan(watts)], MIN_SUBMETER_RUN_LEVELS)
    return {"times": times, "mains": mains, **fingerprints}


def _hash_levels(watts: np.ndarray, min_level_count: int = 1) -> np.ndarray:
    """Hash the runs with at least `min_level_count` distinct levels, invariant to time shifts and rounding to 1 W."""
    levels = watts.round().astype(np.int64)
    is_change = np.r_[True, levels[1:] != levels[:-1]][: len(levels)]
    levels = levels[is_change]
    hashes, run_starts = _hash_unique_runs(levels)
    if min_level_count <= 1:
        return hashes
    sorted_runs = np.sort(levels[run_starts[:, None] + np.arange(RUN_LENGTH)], axis=1)
    level_counts = 1 + np.count_nonzero(np.diff(sorted_runs, axis=1), axis=1)
    return hashes[level_counts >= min_level_count]


def _hash_directions(watts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return hashes of the changes' signs and spacing, which no scale factor or offset alters, and their first rows."""
    if len(np.unique(watts)) < MIN_LEVEL_COUNT:
        return np.empty(0, np.uint64), np.empty(0, int)
    changes = np.diff(watts)
    change_rows = np.flatnonzero(changes)
    symbols = np.diff(change_rows) * np.sign(changes[change_rows[1:]]).astype(np.int64)
    # A symbol may carry only one bit, so a run has twice the default length.
    hashes, indices = _hash_unique_runs(symbols, 2 * RUN_LENGTH)
    return hashes, change_rows[indices]


def _hash_unique_runs(symbols: np.ndarray, run_length: int = RUN_LENGTH) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of the hashes of the runs that occur once, and their indices. `run_length` is a power of two."""
    hashes = symbols.view(np.uint64) * np.uint64(HASH_MULTIPLIER)
    for step in range(run_length.bit_length() - 1):  # each step combines two runs into one of twice the length
        length = 1 << step
        hashes = hashes[:-length] * np.uint64(pow(HASH_MULTIPLIER, length, 2**64)) + hashes[length:]
    sampled_indices = np.flatnonzero(hashes < np.uint64(2**64 // RUN_SAMPLING_RATIO))
    hashes, first_indices, counts = np.unique(hashes[sampled_indices], return_index=True, return_counts=True)
    return hashes[counts == 1], sampled_indices[first_indices[counts == 1]]


def reject_overlaps(pairs: Iterable[tuple[HouseRows, HouseRows]]) -> None:
    """Raise NilmbenchError if the two segments of any pair hold the same readings."""
    pairs = list(pairs)
    indices = {segment: index for index, segment in enumerate(dict.fromkeys(itertools.chain(*pairs)))}
    causes = find_overlaps(list(indices))
    for first, second in pairs:
        if cause := causes.get(_make_pair(indices[first], indices[second])):
            raise make_overlap_error(first, second, cause)


def make_overlap_error(first: HouseRows, second: HouseRows, cause: str) -> NilmbenchError:
    """Return the error for two segments that share readings. `cause` is a value from `find_overlaps`."""
    return NilmbenchError(
        f"The {second.role} data of {second.house} and the {first.role} data of {first.house} overlap: "
        f"{cause}. Choose other houses or dates."
    )


def is_same_house(first: House, second: House) -> bool:
    """Return whether two stored houses have the same readings, or are copies of one public house."""
    return first.hash == second.hash or _get_identity(first) == _get_identity(second)


def _get_identity(house: House) -> Hashable:
    origin = house.origin
    return house.hash if origin.family is None or origin.simulated else (origin.family, origin.house)


def find_overlaps(segments: Sequence[HouseRows]) -> dict[Pair, str]:
    """Return each pair of indices whose segments share readings, with the cause. No segment may be empty."""
    time_ranges = [segment.arrays["times"][[0, -1]].tolist() for segment in segments]

    def get_shared_range(pair: Pair) -> tuple[int, int]:
        starts, ends = zip(time_ranges[pair[0]], time_ranges[pair[1]], strict=True)
        return max(starts), min(ends)

    def is_one_stored_house(pair: Pair) -> bool:
        return segments[pair[0]].house.hash == segments[pair[1]].house.hash

    causes: dict[Pair, str] = {}
    indices_by_identity = collections.defaultdict(list)
    for index, segment in enumerate(segments):
        indices_by_identity[_get_identity(segment.house)].append(index)
    for indices in indices_by_identity.values():
        for pair in itertools.combinations(indices, 2):
            start, end = get_shared_range(pair)
            if start <= end and is_one_stored_house(pair):
                causes[pair] = f"they are the same readings from {format_time_range(start, end)}"
            elif start <= end:
                causes[pair] = f"both are {segments[pair[0]].house.origin} from {format_time_range(start, end)}"
    if len({segment.house.hash for segment in segments}) < 2:
        return causes

    for pair in _find_equal_probes(segments):
        start, end = get_shared_range(pair)
        if pair not in causes and _has_equal_readings(segments[pair[0]], segments[pair[1]], start, end):
            causes[pair] = f"they are the same readings from {format_time_range(start, end)}"
    for pair in _find_shared_runs(segments, LEVEL_RUNS):
        causes.setdefault(pair, "they are the same readings, on different clocks")
    for pair in _find_shared_runs(segments, DIRECTION_RUNS):
        if pair not in causes and _is_scaled_copy(segments[pair[0]], segments[pair[1]]):
            causes[pair] = "their mains are the same readings, apart from a scale factor or an offset"
    for pair in _find_shared_runs(segments, SUBMETER_RUNS):
        causes.setdefault(pair, "they have the same readings of a submeter")
    return causes


def _is_scaled_copy(first: HouseRows, second: HouseRows) -> bool:
    """Correlate the mains, aligned by their shared runs: simulated houses with equal noise share runs too."""
    _, first_indices, second_indices = np.intersect1d(
        first.arrays[DIRECTION_RUNS], second.arrays[DIRECTION_RUNS], assume_unique=True, return_indices=True
    )
    offsets = first.arrays[DIRECTION_TIMES][first_indices] - second.arrays[DIRECTION_TIMES][second_indices]
    shifted_times = second.arrays["times"] + np.sort(offsets)[len(offsets) // 2]
    _, first_rows, second_rows = np.intersect1d(
        first.arrays["times"], shifted_times, assume_unique=True, return_indices=True
    )
    correlations = np.corrcoef(first.arrays["mains"][first_rows, 0], second.arrays["mains"][second_rows, 0])
    return bool(correlations[0, 1] >= MIN_CORRELATION)


def _make_pair(first_index: int, second_index: int) -> Pair:
    return min(first_index, second_index), max(first_index, second_index)


def _find_shared_runs(segments: Sequence[HouseRows], array_prefix: str) -> Iterator[Pair]:
    """Yield the pairs of different stored houses that share many hashes in the arrays named `array_prefix`*."""
    from scipy import sparse

    segment_indices = []
    hash_sets = []
    for index, segment in enumerate(segments):
        for name in segment.arrays:
            if name.startswith(array_prefix):
                segment_indices.append(index)
                hash_sets.append(np.array(segment.arrays[name]))  # a copy, so that no file stays mapped
    sizes = np.array([len(hashes) for hashes in hash_sets])
    if not sizes.sum():
        return
    _, hash_indices = np.unique(np.concatenate(hash_sets), return_inverse=True)
    incidence = sparse.csr_array((np.ones(len(hash_indices), np.int32), hash_indices, np.r_[0, sizes.cumsum()]))
    shared = sparse.triu(incidence @ incidence.T, k=1).tocoo()
    min_counts = np.maximum(MIN_SHARED_RUNS, MIN_SHARED_RUN_FRACTION * np.minimum(sizes[shared.row], sizes[shared.col]))
    is_copy = shared.data >= min_counts
    for row, column in zip(shared.row[is_copy], shared.col[is_copy], strict=True):
        if segments[segment_indices[row]].house.hash != segments[segment_indices[column]].house.hash:
            yield _make_pair(segment_indices[row], segment_indices[column])


def _select_probes(segment: HouseRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the times of some changes of the mains, and the watts before and after each, of shape (probes, 2).

    Two time ranges that overlap share an end of one of them, so both ends are probed densely.
    """
    mains = segment.arrays["mains"][:, 0]
    rows = np.flatnonzero(np.abs(np.diff(mains)) > 1)
    spread_rows = rows[:: 1 + len(rows) // SPREAD_PROBE_COUNT]
    rows = np.unique(np.r_[rows[:EDGE_PROBE_COUNT], spread_rows, rows[-EDGE_PROBE_COUNT:]])
    return segment.arrays["times"][rows], np.column_stack([mains[rows], mains[rows + 1]])


def _find_equal_probes(segments: Sequence[HouseRows]) -> list[Pair]:
    """Return the pairs in which one segment has most of the other's probes that fall on its rows."""
    times_by_segment, watts_by_segment = zip(*map(_select_probes, segments), strict=True)
    segment_indices = np.repeat(np.arange(len(segments)), [len(probe_times) for probe_times in times_by_segment])
    probe_times = np.concatenate(times_by_segment)
    probe_watts = np.concatenate(watts_by_segment)
    pairs = set()
    for index, segment in enumerate(segments):
        times = segment.arrays["times"]
        mains = segment.arrays["mains"][:, 0]
        if len(times) <= MIN_COMPARED_ROWS:
            continue
        rows = np.searchsorted(times, probe_times).clip(max=len(times) - 2)
        is_present = (times[rows] == probe_times) & (segment_indices != index)
        differences = np.maximum(np.abs(mains[rows] - probe_watts[:, 0]), np.abs(mains[rows + 1] - probe_watts[:, 1]))
        present_counts = np.bincount(segment_indices[is_present], minlength=len(segments))
        equal_counts = np.bincount(segment_indices[is_present & (differences <= 0.5)], minlength=len(segments))
        for other_index in np.flatnonzero(equal_counts >= np.maximum(MIN_EQUAL_PROBES, 0.75 * present_counts)):
            pairs.add(_make_pair(index, int(other_index)))
    return sorted(pairs)


def _has_equal_readings(first: HouseRows, second: HouseRows, start: int, end: int) -> bool:
    """Compare the mains at shared timestamps, only where it changes: any two houses may agree on a constant value."""
    first_times = first.arrays["times"]
    second_times = second.arrays["times"]
    start_row, stop_row = np.searchsorted(second_times, [start, end + 1])
    window_starts = np.linspace(start_row, stop_row, WINDOW_COUNT, endpoint=False, dtype=int)
    second_rows = np.unique(np.add.outer(window_starts, np.arange(WINDOW_ROWS)))
    second_rows = second_rows[second_rows < stop_row]
    first_rows = np.searchsorted(first_times, second_times[second_rows]).clip(max=len(first_times) - 1)
    is_shared = first_times[first_rows] == second_times[second_rows]
    first_watts = first.arrays["mains"][first_rows[is_shared], 0]
    second_watts = second.arrays["mains"][second_rows[is_shared], 0]
    change_rows = np.flatnonzero((np.abs(np.diff(first_watts)) > 1) | (np.abs(np.diff(second_watts)) > 1))
    if len(change_rows) < MIN_COMPARED_ROWS:
        return False
    is_equal = np.abs(first_watts - second_watts) <= 0.5
    return bool((is_equal[change_rows] & is_equal[change_rows + 1]).mean() >= MIN_EQUAL_FRACTION)
