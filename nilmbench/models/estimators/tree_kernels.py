"""Numba kernels that grow and evaluate Gini trees with many classes and few features.

Each feature has a list of the samples in ascending order, which every split partitions stably. Cuts are scored per run
(consecutive samples of one class), because Gini impurity is concave along a run. No step depends on the class count.

Indices in the inner loops are unsigned, so that Numba omits its test for negative indices. The kernels share one file
because Numba invalidates its cache by file.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from numba import njit

# Numba's int() keeps an unsigned value unsigned, and mixing signed with unsigned integers gives a float.
to_int64 = cast(Callable[[object], int], np.int64)

# A sample is one uint64: its row in bits 32 to 63, its class in bits 8 to 31 and its weight in bits 0 to 7.
ROW_SHIFT = np.uint64(32)
CLASS_SHIFT = np.uint64(8)
CLASS_MASK = np.uint64(0xFFFFFF00)
WEIGHT_MASK = np.uint64(0xFF)
LOW_MASK = np.uint64(0xFFFFFFFF)
ONE = np.uint64(1)
MAX_CLASS_COUNT = 1 << 24
# The number of equal rows that one sample stands for. Its bootstrap weight exceeds 255 with a probability under 1e-22.
MAX_MULTIPLICITY = 128

PURE_LEAF, MIXED_LEAF = -1, -2  # stored as a leaf's feature
MAX_LEVEL_COUNT = 34  # only the smaller child of a split goes one level up the stack

# One run of a node's samples. `start` packs the run's offset (high 32 bits) and the weight before it (low 32 bits).
# The squares are sums of squared class weights, and `score` is that of a cut at the run's start.
RUN = np.dtype(
    [
        ("label", np.uint32),
        ("weight", np.uint32),
        ("class_weight_before", np.uint32),
        ("class_weight_after", np.uint32),
        ("left_squares", np.int64),
        ("right_squares", np.int64),
        ("score", np.float64),
    ]
)


class TreeArrays(NamedTuple):
    """The nodes of one tree, and the (class, fraction) pairs of its mixed leaves. Class -1 ends a leaf's pairs."""

    feature: np.ndarray  # int16: a column, PURE_LEAF or MIXED_LEAF
    threshold: np.ndarray  # float32: rows above it go right
    link: np.ndarray  # int32: the left child (the right one follows it), a pure leaf's class, or a first pair
    pair_class: np.ndarray  # int32
    pair_fraction: np.ndarray  # float32


class Cut(NamedTuple):
    """A split of a node on one feature."""

    score: float  # sum over both sides of squared class weights / weight; higher is purer, negative is no cut
    offset: int  # the number of samples on the left
    is_left_pure: bool
    is_right_pure: bool


@njit(cache=True)
def _draw_bits(state: np.ndarray) -> np.uint64:
    """Return the next output of SplitMix64. NumPy's generators cost several times more in compiled code."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@njit(cache=True, nogil=True)
def draw_bootstrap(state: np.ndarray, draw_counts: np.ndarray) -> None:
    """Add len(draw_counts) uniform draws with replacement to `draw_counts`, a zeroed uint8 array."""
    row_count = np.uint64(len(draw_counts))
    for _ in range(len(draw_counts) // 2):
        bits = _draw_bits(state)
        draw_counts[((bits >> ROW_SHIFT) * row_count) >> ROW_SHIFT] += 1
        draw_counts[((bits & LOW_MASK) * row_count) >> ROW_SHIFT] += 1
    if len(draw_counts) % 2:
        draw_counts[((_draw_bits(state) & LOW_MASK) * row_count) >> ROW_SHIFT] += 1


@njit(cache=True, nogil=True)
def select_samples(sorted_samples: np.ndarray, weights: np.ndarray, lists: np.ndarray) -> int:
    """Copy the samples of nonzero weight to `lists`, with their weights. Return their number."""
    count = np.uint64(0)
    for feature in range(len(sorted_samples)):
        source, target = sorted_samples[feature], lists[feature]
        count = np.uint64(0)
        for index in range(len(source)):
            weight = np.uint64(weights[source[index] >> ROW_SHIFT])
            target[count] = source[index] | weight
            count += np.uint64(weight > 0)
    return to_int64(count)


@njit(cache=True, error_model="numpy", forceinline=True)
def _get_label(sample: np.uint64) -> np.uint64:
    return (sample & CLASS_MASK) >> CLASS_SHIFT


@njit(cache=True, error_model="numpy", forceinline=True)
def _get_value(values: np.ndarray, samples: np.ndarray, offset: int) -> float:
    return values[samples[np.uint64(offset)] >> ROW_SHIFT]


@njit(cache=True, error_model="numpy", forceinline=True)
def _find_runs(samples: np.ndarray, starts: np.ndarray) -> int:
    """Write each run's start, and the end of the last one, to `starts`. Return the number of runs."""
    count, position, previous = ONE, np.uint64(0), samples[0]
    starts[0] = 0
    for index in range(len(samples)):
        sample = samples[index]
        starts[count] = position
        count += np.uint64(((sample ^ previous) & CLASS_MASK) != 0)
        position += (sample & WEIGHT_MASK) + (ONE << ROW_SHIFT)
        previous = sample
    starts[count] = position
    return to_int64(count)


@njit(cache=True, error_model="numpy", forceinline=True)
def _compute_score(left_squares: int, left_weight: int, right_squares: int, right_weight: int) -> float:
    left, right = float(left_weight), float(right_weight)
    return (left_squares * right + right_squares * left) / (left * right)


@njit(cache=True, error_model="numpy", forceinline=True)
def _score_runs(samples: np.ndarray, starts: np.ndarray, runs: np.ndarray, run_count: int, totals: np.ndarray) -> int:
    """Fill in `runs`, and return the run at whose start the score is highest. `totals` is zero before and after."""
    squares = 0
    for index in range(run_count - 1, -1, -1):
        run, start = runs[np.uint64(index)], starts[np.uint64(index)]
        label = _get_label(samples[start >> ROW_SHIFT])
        weight = to_int64((starts[np.uint64(index + 1)] - start) & LOW_MASK)
        after = totals[label]
        totals[label] = after + weight
        squares += weight * (2 * after + weight)
        run.label, run.weight, run.class_weight_after, run.right_squares = label, weight, after, squares
    total_weight = to_int64(starts[run_count] & LOW_MASK)
    runs[0].score = runs[run_count].score = squares / total_weight
    runs[run_count].right_squares = 0
    best_score, best_index, squares, left_weight = 0.0, 1, 0, 0
    for index in range(run_count):
        run = runs[index]
        if index:
            run.score = _compute_score(squares, left_weight, run.right_squares, total_weight - left_weight)
            best_index = index if run.score > best_score else best_index
            best_score = max(best_score, run.score)
        weight = to_int64(run.weight)
        before = totals[run.label] - to_int64(run.class_weight_after) - weight
        run.class_weight_before, run.left_squares = before, squares
        squares += weight * (2 * before + weight)
        left_weight += weight
    for index in range(run_count):
        totals[runs[index].label] = 0
    return best_index


@njit(cache=True, error_model="numpy", forceinline=True)
def _score_cut(starts: np.ndarray, runs: np.ndarray, run_count: int, index: int, offset: int, moved: int) -> Cut:
    """Return the cut at `offset`, which leaves a weight of `moved` from run `index` on the left."""
    run = runs[index]
    remaining = to_int64(run.weight) - moved
    left_squares = run.left_squares + moved * (2 * to_int64(run.class_weight_before) + moved)
    right_squares = runs[index + 1].right_squares + remaining * (2 * to_int64(run.class_weight_after) + remaining)
    left_weight = to_int64(starts[index] & LOW_MASK) + moved
    right_weight = to_int64(starts[run_count] & LOW_MASK) - left_weight
    score = _compute_score(left_squares, left_weight, right_squares, right_weight)
    return Cut(score, offset, left_squares == left_weight * left_weight, right_squares == right_weight * right_weight)


@njit(cache=True, error_model="numpy", forceinline=True)
def _is_boundary(values: np.ndarray, samples: np.ndarray, offset: int) -> bool:
    """Return whether a cut at `offset` separates two different values."""
    if offset == 0 or offset == len(samples):
        return False
    return _get_value(values, samples, offset - 1) < _get_value(values, samples, offset)


@njit(cache=True, error_model="numpy", forceinline=True)
def _find_best_cut(
    values: np.ndarray, samples: np.ndarray, starts: np.ndarray, runs: np.ndarray, run_count: int, peak: int
) -> Cut:
    """Return the cut at the start of run `peak`, unless that lies between equal values.

    In that case the best cut is the first or the last boundary within some run, and scores no more than one of that
    run's ends.
    """
    offset = to_int64(starts[peak] >> ROW_SHIFT)
    if _is_boundary(values, samples, offset):
        return _score_cut(starts, runs, run_count, peak, offset, 0)
    best = Cut(-1.0, 0, False, False)
    for step in range(run_count):
        index = peak + step if peak + step < run_count else run_count - 1 - step  # outwards from the peak
        if max(runs[index].score, runs[index + 1].score) <= best.score:
            continue
        first, last = to_int64(starts[index] >> ROW_SHIFT), to_int64(starts[index + 1] >> ROW_SHIFT)
        moved = 0
        while first < last and not _is_boundary(values, samples, first):
            moved += to_int64(samples[first] & WEIGHT_MASK)
            first += 1
        if not _is_boundary(values, samples, first):
            continue
        cut = _score_cut(starts, runs, run_count, index, first, moved)
        if cut.score > best.score:
            best = cut
        moved = to_int64(runs[index].weight)
        while not _is_boundary(values, samples, last):
            last -= 1
            moved -= to_int64(samples[last] & WEIGHT_MASK)
        cut = _score_cut(starts, runs, run_count, index, last, moved)
        if cut.score > best.score:
            best = cut
    return best


@njit(cache=True, error_model="numpy", forceinline=True)
def _find_cut_at(
    values: np.ndarray, samples: np.ndarray, starts: np.ndarray, runs: np.ndarray, run_count: int, threshold: float
) -> Cut:
    """Return the cut at `threshold`, which is at least the first sample's value and below the last one's."""
    index = 0
    while index + 1 < run_count and _get_value(values, samples, to_int64(starts[index + 1] >> ROW_SHIFT)) <= threshold:
        index += 1
    offset, moved = to_int64(starts[index] >> ROW_SHIFT), 0
    while _get_value(values, samples, offset) <= threshold:
        moved += to_int64(samples[offset] & WEIGHT_MASK)
        offset += 1
    return _score_cut(starts, runs, run_count, index, offset, moved)


@njit(cache=True, error_model="numpy", forceinline=True)
def _partition_samples(samples: np.ndarray, is_marked: np.ndarray, buffer: np.ndarray) -> None:
    """Move the samples of marked rows behind the others, stably. Writing both targets avoids a branch."""
    kept_count, moved_count = np.uint64(0), np.uint64(0)
    for index in range(len(samples)):
        sample = samples[index]
        is_moved = np.uint64(is_marked[sample >> ROW_SHIFT])
        buffer[moved_count] = sample
        samples[kept_count] = sample
        kept_count += is_moved ^ ONE
        moved_count += is_moved
    for index in range(moved_count):
        samples[kept_count + index] = buffer[index]


@njit(cache=True, nogil=True, error_model="numpy")
def grow_tree(
    columns: np.ndarray,
    lists: np.ndarray,
    sample_count: int,
    class_count: int,
    max_features: int,
    is_random: bool,
    state: np.ndarray,
    starts: np.ndarray,
    runs: np.ndarray,
    tree: TreeArrays,
) -> tuple[int, int]:
    """Grow one tree until no leaf can be split, and return its numbers of nodes and pairs.

    Args:
        columns: float32 values, of shape (features, rows).
        lists: The output of `select_samples`, which is reordered.
        sample_count: The number of samples in each list.
        class_count: An upper bound on the samples' classes.
        max_features: The number of features tried per split. More are tried while all were constant.
        is_random: Whether each feature's threshold is drawn uniformly instead of optimized.
        state: The random generator's state, one uint64.
        starts: A uint64 buffer of `sample_count` + 1 entries.
        runs: A RUN buffer of `sample_count` + 1 entries.
        tree: The output, with 2 * `sample_count` entries in each array.
    """
    feature_count = len(columns)
    feature_order = np.arange(feature_count)
    totals = np.zeros(class_count, np.int64)
    is_marked = np.zeros(columns.shape[1], np.uint8)  # during a split, the rows of the smaller child
    # The stack of nodes to split. A split leaves its larger child at the same level, and pushes the smaller one.
    stack_nodes = np.zeros(MAX_LEVEL_COUNT, np.int64)
    stack_sizes = np.zeros(MAX_LEVEL_COUNT, np.int64)
    stack_starts = np.zeros((MAX_LEVEL_COUNT, feature_count), np.int64)
    stack_sizes[0] = sample_count
    level, node_count, pair_count = 0, 1, 0
    while level >= 0:
        node, size = stack_nodes[level], stack_sizes[level]
        if size == 0:
            level -= 1
            continue

        best, best_feature, threshold, run_count = Cut(-1.0, 0, False, False), -1, np.float32(0), 0
        for attempt in range(feature_count):
            untried_count = np.uint64(feature_count - attempt)
            choice = attempt + to_int64(((_draw_bits(state) & LOW_MASK) * untried_count) >> ROW_SHIFT)
            feature = feature_order[choice]
            feature_order[choice], feature_order[attempt] = feature_order[attempt], feature
            start = stack_starts[level, feature]
            values, samples = columns[feature], lists[feature, start : start + size]
            run_count = _find_runs(samples, starts)
            peak = _score_runs(samples, starts, runs, run_count, totals)
            if run_count == 1:
                break
            if is_random:
                low, high = float(_get_value(values, samples, 0)), float(_get_value(values, samples, size - 1))
                if low < high:
                    candidate = np.float32(low + (high - low) * (to_int64(_draw_bits(state) & LOW_MASK) / 2**32))
                    candidate = candidate if candidate < high else np.float32(low)
                    cut = _find_cut_at(values, samples, starts, runs, run_count, candidate)
                    if cut.score > best.score:
                        best, best_feature, threshold = cut, feature, candidate
            else:
                cut = _find_best_cut(values, samples, starts, runs, run_count, peak)
                if cut.score > best.score:
                    low, high = _get_value(values, samples, cut.offset - 1), _get_value(values, samples, cut.offset)
                    candidate = np.float32(low / 2 + high / 2)
                    best, best_feature, threshold = cut, feature, candidate if candidate < high else np.float32(low)
            if attempt + 1 >= max_features and best_feature >= 0:
                break

        tree.threshold[node] = threshold
        if best_feature < 0:  # equal rows, or a root of one class
            tree.feature[node], tree.link[node] = MIXED_LEAF, pair_count
            for index in range(run_count):
                tree.pair_class[pair_count] = runs[index].label
                tree.pair_fraction[pair_count] = runs[index].weight / to_int64(starts[run_count] & LOW_MASK)
                pair_count += 1
            tree.pair_class[pair_count], tree.pair_fraction[pair_count] = -1, 0
            pair_count += 1
            stack_sizes[level] = 0
            continue

        tree.feature[node], tree.link[node] = best_feature, node_count
        is_left_smaller = 2 * best.offset < size
        smaller_size = min(best.offset, size - best.offset)
        start = stack_starts[level, best_feature]
        for side in range(2):
            child, child_level = node_count + side, level + (is_left_smaller != side)
            child_start = start + side * best.offset
            child_size = size - best.offset if side else best.offset
            is_pure = best.is_right_pure if side else best.is_left_pure
            # An impure child overwrites these when it is split.
            tree.feature[child], tree.threshold[child] = PURE_LEAF, 0
            tree.link[child] = _get_label(lists[best_feature, child_start])
            stack_nodes[child_level], stack_sizes[child_level] = child, 0 if is_pure else child_size
            stack_starts[child_level, best_feature] = child_start
        node_count += 2
        if best.is_left_pure and best.is_right_pure:
            continue
        start = stack_starts[level + 1, best_feature]
        for index in range(np.uint64(start), np.uint64(start + smaller_size)):
            is_marked[lists[best_feature, index] >> ROW_SHIFT] = 1
        for feature in range(feature_count):
            if feature != best_feature:
                start = stack_starts[level, feature]
                _partition_samples(lists[feature, start : start + size], is_marked, starts)
                stack_starts[level + 1, feature] = start + size - smaller_size
        start = stack_starts[level + 1, best_feature]
        for index in range(np.uint64(start), np.uint64(start + smaller_size)):
            is_marked[lists[best_feature, index] >> ROW_SHIFT] = 0
        level += 1
    return node_count, pair_count


@njit(cache=True, nogil=True)
def is_valid_tree(tree: TreeArrays, feature_count: int, class_count: int) -> bool:
    """Return whether all indices are in range and each child follows its parent, so that every traversal ends."""
    node_count, pair_count = len(tree.feature), len(tree.pair_class)
    is_valid = pair_count == 0 or tree.pair_class[pair_count - 1] == -1
    for pair in range(pair_count):
        is_valid &= tree.pair_class[pair] < class_count
    for node in range(node_count):
        feature, link = tree.feature[node], tree.link[node]
        is_split = (feature >= 0) & (feature < feature_count) & (link > node) & (link < node_count - 1)
        is_pure_leaf = (feature == PURE_LEAF) & (link >= 0) & (link < class_count)
        is_mixed_leaf = (feature == MIXED_LEAF) & (link >= 0) & (link < pair_count)
        is_valid &= is_split | is_pure_leaf | is_mixed_leaf
    return is_valid


@njit(cache=True, nogil=True)
def add_votes(tree: TreeArrays, columns: np.ndarray, votes: np.ndarray) -> None:
    """Add one valid tree's class fractions to `votes`. Each node partitions its rows, which needs no branch per row.

    Args:
        tree: The tree.
        columns: float32 values, of shape (features, rows).
        votes: float32, of shape (classes, rows).
    """
    features, thresholds, links, pair_classes, pair_fractions = tree
    row_count = columns.shape[1]
    # A split leaves its left rows in place, and writes its right rows to the same range of the other buffer.
    buffers = np.empty((2, row_count), np.uint32)
    for index in range(row_count):
        buffers[0, index] = index
    stack = np.empty((row_count + 1, 4), np.uint32)
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = 0, 0, row_count, 0
    stack_size = 1
    while stack_size:
        stack_size -= 1
        node, start, end, side = stack[stack_size, 0], stack[stack_size, 1], stack[stack_size, 2], stack[stack_size, 3]
        other_side = np.uint32(1 - side)
        while features[node] >= 0 and start < end:
            feature, threshold = np.uint16(features[node]), thresholds[node]
            left_end, right_start = np.uint64(start), np.uint64(end)
            for index in range(np.uint64(start), np.uint64(end)):
                row = buffers[side, index]
                is_right = np.uint64(columns[feature, row] > threshold)
                buffers[side, left_end] = row
                buffers[other_side, right_start - ONE] = row
                left_end += ONE - is_right
                right_start -= is_right
            stack[stack_size, 0], stack[stack_size, 1] = links[node] + 1, right_start
            stack[stack_size, 2], stack[stack_size, 3] = end, other_side
            stack_size += right_start < end
            node, end = np.uint32(links[node]), np.uint32(left_end)
        link = np.uint32(links[node])
        if features[node] == PURE_LEAF:
            for index in range(np.uint64(start), np.uint64(end)):
                votes[link, buffers[side, index]] += np.float32(1)
        elif features[node] == MIXED_LEAF:
            pair = to_int64(link)
            while pair_classes[pair] >= 0:
                for index in range(np.uint64(start), np.uint64(end)):
                    votes[pair_classes[pair], buffers[side, index]] += pair_fractions[pair]
                pair += 1
