"""Features of the mains around a row. None depends on another section, or on rows beyond `compute_reach`."""

from collections.abc import Iterator

import numpy as np
from numba import njit

HORIZON_SECONDS = 3 * 3600  # longer than a dishwasher's program
CHUNK_ROWS = 16_384
DEPTHS = (15, 40, 100, 250, 600, 1200, 2000)  # watts below the current level
BANDS = (12, 35, 90, 220, 550, 1300, 2300)  # the lower bounds, in watts, of the size classes of edges
WINDOW_COUNT = 8
LAG_COUNT = 3
SIDE_FEATURE_COUNT = LAG_COUNT + 4 * WINDOW_COUNT + 3 * len(DEPTHS) + 3 * len(BANDS)  # of the past, and of the future
LEG_FEATURE_COUNT = 1 + 2 * SIDE_FEATURE_COUNT + WINDOW_COUNT + len(DEPTHS) + 2 * len(BANDS)


def compute_reach(period: float) -> int:
    """Return the number of rows to either side that can affect a row's features, at `period` seconds per row."""
    return _compute_horizon(period) + 4


def iter_features(
    X: np.ndarray, period: float, selected_rows: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Compute features in chunks of at most `CHUNK_ROWS` rows.

    Args:
        X: Of shape (rows, 1 + mains columns): a section id, then watts.
        period: The sampling period, in seconds.
        selected_rows: Ascending row indices, or None for all rows.

    Yields:
        A chunk's row indices and their float32 features, `LEG_FEATURE_COUNT` for each mains column.
    """
    reach = compute_reach(period)
    window_sizes = np.geomspace(3, _compute_horizon(period), WINDOW_COUNT).round().astype(np.int64)
    for chunk_start in range(0, len(X), CHUNK_ROWS):
        chunk_stop = min(chunk_start + CHUNK_ROWS, len(X))
        if selected_rows is None:
            rows = np.arange(chunk_start, chunk_stop)
        else:
            rows = selected_rows[slice(*np.searchsorted(selected_rows, (chunk_start, chunk_stop)))]
        if len(rows) == 0:
            continue
        start = max(rows[0] - reach, 0)
        chunk = X[start : rows[-1] + reach + 1]
        section_bounds = np.flatnonzero(np.r_[True, chunk[1:, 0] != chunk[:-1, 0], True])
        # Sums of integer watts are exact, so the features do not depend on where a chunk starts.
        legs = np.ascontiguousarray(chunk[:, 1:].T).round()
        yield rows, _compute_chunk_features(legs, section_bounds, rows - start, window_sizes)


def _compute_horizon(period: float) -> int:
    if not period > 0:
        raise ValueError(f"period must be a positive number of seconds, not {period!r}.")
    return max(round(HORIZON_SECONDS / period), 8)


@njit(cache=True)
def _compute_chunk_features(
    legs: np.ndarray, section_bounds: np.ndarray, rows: np.ndarray, window_sizes: np.ndarray
) -> np.ndarray:
    features = np.zeros((len(rows), len(legs) * LEG_FEATURE_COUNT), np.float32)
    output_bounds = np.searchsorted(rows, section_bounds)
    for section in range(len(section_bounds) - 1):
        start, stop = section_bounds[section], section_bounds[section + 1]
        output_start, output_stop = output_bounds[section], output_bounds[section + 1]
        if output_start == output_stop:
            continue
        for leg in range(len(legs)):
            out = features[output_start:output_stop, leg * LEG_FEATURE_COUNT : (leg + 1) * LEG_FEATURE_COUNT]
            _fill_leg_features(legs[leg, start:stop], rows[output_start:output_stop] - start, window_sizes, out)
    return features


@njit(cache=True)
def _fill_leg_features(watts: np.ndarray, rows: np.ndarray, window_sizes: np.ndarray, out: np.ndarray) -> None:
    past = out[:, :SIDE_FEATURE_COUNT]
    future = out[:, SIDE_FEATURE_COUNT : 2 * SIDE_FEATURE_COUNT]
    two_sided = out[:, 2 * SIDE_FEATURE_COUNT :]
    _fill_past_features(watts, rows, window_sizes, past)
    _fill_past_features(watts[::-1].copy(), len(watts) - 1 - rows[::-1], window_sizes, future[::-1])
    edge_pairs = _match_edge_pairs(watts, window_sizes[-1])
    for index, row in enumerate(rows):
        two_sided[index, 0] = watts[row]
        for column in range(WINDOW_COUNT):  # the height above the higher of the two sides' minima
            two_sided[index, 1 + column] = min(past[index, column], future[index, column])
        for column in range(WINDOW_COUNT, WINDOW_COUNT + len(DEPTHS)):  # the duration of the pulse at each depth
            two_sided[index, 1 + column] = past[index, column] + future[index, column]
        for column in range(2 * len(BANDS)):
            two_sided[index, 1 + WINDOW_COUNT + len(DEPTHS) + column] = edge_pairs[row, column]


@njit(cache=True)
def _fill_past_features(watts: np.ndarray, rows: np.ndarray, window_sizes: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (rows, SIDE_FEATURE_COUNT). Its first columns are the heights by window, then the ages by depth."""
    horizon = window_sizes[-1]
    minima = _build_minimum_table(watts, horizon)
    negated_maxima = _build_minimum_table(-watts, horizon)
    energy = np.cumsum(watts)
    variation = np.zeros(len(watts))  # cumulative, and clipped so that it measures a motor's ripple, not one large step
    variation[1:] = np.cumsum(np.minimum(np.abs(watts[1:] - watts[:-1]), 100.0))
    edges = _detect_edges(watts)
    last_edges = np.full((2, len(BANDS)), -horizon - 1)  # the rows of the last rising and falling edge in each band
    next_edge_row = 0
    for index, row in enumerate(rows):
        column = WINDOW_COUNT + len(DEPTHS)
        for lag in range(LAG_COUNT):
            out[index, column + lag] = watts[row] - watts[max(row - lag - 1, 0)]
        column += LAG_COUNT

        # The range, mean and variation in each window.
        start = row
        for window in range(WINDOW_COUNT):
            previous_start = start
            start = max(row - window_sizes[window], 0)
            level = 0
            while 2 << level <= row - start + 1:
                level += 1
            block_end = start + (1 << level) - 1
            out[index, window] = watts[row] - min(minima[level, row], minima[level, block_end])
            out[index, column] = -min(negated_maxima[level, row], negated_maxima[level, block_end]) - watts[row]
            # Means cover only the rows that the window adds to the previous one, because a tree cannot subtract.
            added_rows = previous_start - start
            mean_watts = (energy[previous_start] - energy[start] + watts[start]) / (added_rows + 1)
            out[index, column + 1] = watts[row] - mean_watts
            out[index, column + 2] = (variation[previous_start] - variation[start]) / max(added_rows, 1)
            column += 3

        # The last row that is lower by each depth, and the step that follows it.
        first_row = max(row - horizon, 0)
        lower_row = row
        for depth_index, depth in enumerate(DEPTHS):
            if lower_row >= first_row and watts[lower_row] > watts[row] - depth:
                for level in range(len(minima) - 1, -1, -1):
                    if lower_row >= first_row and minima[level, lower_row] > watts[row] - depth:
                        lower_row -= 1 << level
            if lower_row >= first_row:
                out[index, WINDOW_COUNT + depth_index] = row - lower_row
                out[index, column] = _compute_step(watts, lower_row + 1)
                out[index, column + 1] = watts[row] - min(watts[lower_row], watts[max(lower_row - 1, 0)])
            else:
                out[index, WINDOW_COUNT + depth_index] = horizon + 1
            column += 2

        # The age of the last edges in each band, and the size of a rise that no fall has followed.
        while next_edge_row <= row:
            edge = edges[next_edge_row]
            if edge != 0:
                last_edges[int(edge < 0), _find_band(abs(edge))] = next_edge_row
            next_edge_row += 1
        for band in range(len(BANDS)):
            rise_row, fall_row = last_edges[0, band], last_edges[1, band]
            out[index, column] = min(row - rise_row, horizon)
            out[index, column + 1] = min(row - fall_row, horizon)
            if row - rise_row < horizon and rise_row > fall_row:
                out[index, column + 2] = edges[rise_row]
            column += 3


@njit(cache=True)
def _build_minimum_table(values: np.ndarray, horizon: int) -> np.ndarray:
    """Return a sparse table whose [level, row] is the minimum of the 2**level values that end at that row."""
    table = np.empty((int(np.log2(min(horizon + 1, len(values)))) + 1, len(values)))
    table[0] = values
    for level in range(1, len(table)):
        for row in range(len(values)):
            table[level, row] = min(table[level - 1, row], table[level - 1, max(row - (1 << level - 1), 0)])
    return table


@njit(cache=True)
def _compute_step(watts: np.ndarray, row: int) -> float:
    """Return the change into `row`, plus adjacent changes of the same sign: a switch often occurs within a reading."""
    before, after = watts[max(row - 2, 0)], watts[min(row + 1, len(watts) - 1)]
    if watts[row] > watts[row - 1]:
        return max(watts[row], after) - min(watts[row - 1], before)
    return min(watts[row], after) - max(watts[row - 1], before)


@njit(cache=True)
def _detect_edges(watts: np.ndarray) -> np.ndarray:
    """Return the signed size in watts of each step at its steepest row, and 0 in the other rows."""
    edges = np.zeros(len(watts))
    for row in range(1, len(watts)):
        sign = np.sign(watts[row] - watts[row - 1])
        change = abs(watts[row] - watts[row - 1])
        previous_change = watts[row - 1] - watts[max(row - 2, 0)]
        next_change = watts[min(row + 1, len(watts) - 1)] - watts[row]
        if change > sign * previous_change and change >= sign * next_change:
            step = _compute_step(watts, row)
            if abs(step) >= BANDS[0]:
                edges[row] = step
    return edges


@njit(cache=True)
def _find_band(edge_size: float) -> int:
    band = 0
    while band + 1 < len(BANDS) and edge_size >= BANDS[band + 1]:
        band += 1
    return band


@njit(cache=True)
def _match_edge_pairs(watts: np.ndarray, horizon: int) -> np.ndarray:
    """Match each falling edge with the last rising edge of its size, as in Hart's method.

    Returns:
        For each row and band, the watts and the duration of the pair that spans the row.
    """
    pairs = np.zeros((len(watts), 2 * len(BANDS)), np.float32)
    edges = _detect_edges(watts)
    edge_rows = np.flatnonzero(edges)
    for fall_index in range(len(edge_rows) - 1, 0, -1):
        fall_row = edge_rows[fall_index]
        size = -edges[fall_row]
        if not size > 0:
            continue
        for rise_index in range(fall_index - 1, -1, -1):
            rise_row = edge_rows[rise_index]
            if fall_row - rise_row > horizon:
                break
            if abs(edges[rise_row] - size) <= 5 + 0.12 * size:
                pairs[rise_row:fall_row, 2 * _find_band(size)] = size
                pairs[rise_row:fall_row, 2 * _find_band(size) + 1] = fall_row - rise_row
                break
            if watts[rise_row - 1] < size:
                break
    return pairs
