"""A factorial hidden Markov model: the mains is the sum of independent Markov chains with Gaussian emissions."""

import dataclasses
import functools
import itertools
from typing import Self

import numba
import numpy as np

from nilmbench.models.estimators.histograms import (
    Histogram,
    HouseIterator,
    collect_readings_above,
    compute_target_histograms,
)
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.training_set import LazyTrainingSet

GROUP_SIZE = 4  # appliances that are decoded jointly; the cost is exponential in their number
BLOCK_ROWS = 4096  # decoded at a time
MARGIN_ROWS = 256  # of context on either side of a block
MIN_VARIANCE = 25.0  # square watts
ON_WATTS = 10
MAX_CLUSTERED_READINGS = 50_000


@dataclasses.dataclass(frozen=True)
class MarkovChain:
    """The parameters of one chain, by state."""

    levels: np.ndarray  # the mean watts
    variances: np.ndarray
    shares: np.ndarray  # the initial probabilities
    steps: np.ndarray  # the transition probabilities, indexed by [from, to]

    @classmethod
    def from_counts(cls, histogram: Histogram, boundaries: np.ndarray, transition_counts: np.ndarray) -> MarkovChain:
        """Estimate a chain whose states are separated at `boundaries` watts. A state without rows is dropped."""
        used_states, states = np.unique(np.searchsorted(boundaries, histogram.values), return_inverse=True)
        row_counts = np.bincount(states, histogram.counts)
        levels = np.bincount(states, histogram.values * histogram.counts) / row_counts
        squared_errors = np.bincount(states, (histogram.values - levels[states]) ** 2 * histogram.counts)
        smoothed_counts = transition_counts[np.ix_(used_states, used_states)] + 0.5
        return cls(
            levels,
            squared_errors / row_counts + MIN_VARIANCE,
            row_counts / row_counts.sum(),
            smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True),
        )


def _fit_chains(houses: HouseIterator, state_counts: list[int], seed: int) -> list[MarkovChain]:
    """Fit a chain to each column of watts by counting, as the states are observed. The inputs are section ids."""
    histograms, _ = compute_target_histograms(houses)
    on_readings = collect_readings_above(ON_WATTS, houses)
    boundaries_by_chain = [
        _find_state_boundaries(readings, histogram, state_count, seed)
        for readings, histogram, state_count in zip(on_readings, histograms, state_counts, strict=True)
    ]
    counts_by_chain = [np.zeros((len(boundaries) + 1, len(boundaries) + 1)) for boundaries in boundaries_by_chain]
    for sections, targets in houses():
        for watts, boundaries, counts in zip(targets.T, boundaries_by_chain, counts_by_chain, strict=True):
            states = np.searchsorted(boundaries, watts)
            is_valid = ~np.isnan(watts)
            is_consecutive = is_valid[:-1] & is_valid[1:] & (sections[:-1] == sections[1:])
            transitions = (states[:-1] * len(counts) + states[1:])[is_consecutive]
            counts += np.bincount(transitions, minlength=counts.size).reshape(counts.shape)
    return list(map(MarkovChain.from_counts, histograms, boundaries_by_chain, counts_by_chain, strict=True))


def _find_state_boundaries(on_readings: np.ndarray, histogram: Histogram, state_count: int, seed: int) -> np.ndarray:
    """Return the midpoints between 0 W and the k-means centers of `on_readings`.

    Clustering all readings would give no state to an appliance that is rarely on.
    """
    from sklearn.cluster import KMeans

    if len(on_readings) > MAX_CLUSTERED_READINGS:
        on_readings = np.random.default_rng(seed).choice(on_readings, MAX_CLUSTERED_READINGS)
    on_state_count = state_count - 1 if len(on_readings) < histogram.row_count else state_count
    cluster_count = min(on_state_count, len(np.unique(on_readings)))
    if cluster_count == 0:
        return np.empty(0)
    kmeans = KMeans(cluster_count, n_init=3, random_state=seed).fit(on_readings[:, None])
    levels = np.sort(np.r_[0.0, kmeans.cluster_centers_[:, 0]])
    return (levels[1:] + levels[:-1]) / 2


class FactorialHmm:
    """Decodes groups of up to `GROUP_SIZE` appliances jointly.

    Args:
        states: The number of states per appliance, from 2 to 5.
        rest_states: The number of states, up to 16, of each group's chain for the rest of the mains. 0 omits it.
        seed: Seeds the clustering.

    Raises:
        ValueError: `states` or `rest_states` is out of range.
    """

    reach = BLOCK_ROWS + MARGIN_ROWS

    def __init__(self, states: int, rest_states: int, seed: int) -> None:
        if not (2 <= states <= 5 and 0 <= rest_states <= 16):
            raise ValueError(
                f"fhmm needs 2 to 5 `states` and 0 to 16 `rest_states`, not states={states}, rest_states={rest_states}."
            )
        self.states = states
        self.rest_states = rest_states
        self.seed = seed
        # Load the compiled code now, so that it is not timed as prediction.
        ones = np.ones(1)
        decode_viterbi([MarkovChain(ones, ones, ones, np.ones((1, 1)))], ones)

    def fit(self, train: MainsSeries | LazyTrainingSet, validation: object) -> Self:
        """Estimate the chains from the submeters of `train`. `validation` is unused."""
        training_set = LazyTrainingSet.from_series(train)
        starts = range(0, len(train.appliances), GROUP_SIZE)
        self.groups_ = [self._fit_group(training_set, slice(start, start + GROUP_SIZE)) for start in starts]
        return self

    def _fit_group(self, training_set: LazyTrainingSet, columns: slice) -> list[MarkovChain]:
        def get_chain_targets(house: MainsSeries) -> tuple[np.ndarray, np.ndarray]:
            watts = house.targets[:, columns]
            if self.rest_states:
                watts = np.column_stack([watts, house.mains[:, 0] - np.nansum(watts, axis=1)])
            return house.sections, watts

        state_counts = [self.states] * len(training_set.appliances[columns])
        if self.rest_states:
            state_counts.append(self.rest_states)
        return _fit_chains(lambda: map(get_chain_targets, training_set), state_counts, self.seed)

    def predict(self, series: MainsSeries) -> np.ndarray:
        """Return watts of shape (rows, appliances)."""
        sections = series.sections
        watts = np.empty((len(series), len(series.appliances)))
        # Blocks are aligned to the timestamps, so the predictions do not depend on where a long series is split.
        block_starts = np.flatnonzero(np.diff(sections) | np.diff(series.times // (series.period * BLOCK_ROWS))) + 1
        for start, stop in itertools.pairwise([0, *block_starts, len(series)]):
            section_start, section_stop = np.searchsorted(sections, sections[start] + np.arange(2))
            context_start = max(section_start, start - MARGIN_ROWS)
            context_stop = min(section_stop, stop + MARGIN_ROWS)
            for group, chains in enumerate(self.groups_):
                decoded = decode_viterbi(chains, series.mains[context_start:context_stop, 0])
                group_watts = watts[start:stop, group * GROUP_SIZE : (group + 1) * GROUP_SIZE]
                group_watts[:] = decoded[start - context_start : stop - context_start, : group_watts.shape[1]]
        return watts


def decode_viterbi(chains: list[MarkovChain], mains: np.ndarray) -> np.ndarray:
    """Return each chain's watts (rows, chains) on the most likely joint path for `mains` (rows,)."""
    state_counts = np.array([len(chain.levels) for chain in chains])
    log_transitions = np.zeros((len(chains), state_counts.max(), state_counts.max()))
    for index, (chain, state_count) in enumerate(zip(chains, state_counts, strict=True)):
        log_transitions[index, :state_count, :state_count] = np.log(chain.steps)
    joint_path = _find_joint_path(
        mains.astype(float),
        _sum_over_chains([chain.levels for chain in chains]),
        _sum_over_chains([chain.variances for chain in chains]),
        _sum_over_chains([np.log(chain.shares) for chain in chains]),
        log_transitions,
        state_counts,
    )
    paths = np.unravel_index(joint_path, state_counts)
    return np.column_stack([chain.levels[path] for chain, path in zip(chains, paths, strict=True)])


def _sum_over_chains(values_by_chain: list[np.ndarray]) -> np.ndarray:
    """Return the sum of the chains' values for each joint state."""
    return functools.reduce(np.add.outer, values_by_chain).ravel()


@numba.njit(cache=True)
def _find_joint_path(
    mains: np.ndarray,
    levels: np.ndarray,
    variances: np.ndarray,
    log_initial: np.ndarray,
    log_transitions: np.ndarray,
    state_counts: np.ndarray,
) -> np.ndarray:
    """Run exact Viterbi. Transitions are applied one chain at a time, at the sum of `state_counts`, not the product."""
    joint_count = len(levels)
    log_normalizers = -0.5 * np.log(variances)
    backpointers = np.empty((len(mains), joint_count), np.int16)
    scores, next_scores = log_initial.copy(), np.empty(joint_count)
    origins, next_origins = np.empty(joint_count, np.int16), np.empty(joint_count, np.int16)
    for row in range(len(mains)):
        for state in range(joint_count):
            origins[state] = state
        stride = joint_count
        for chain in range(len(state_counts) if row else 0):  # no transition leads into the first row
            state_count = state_counts[chain]
            stride //= state_count
            for outer in range(0, joint_count, state_count * stride):
                for base in range(outer, outer + stride):
                    for to_state in range(state_count):
                        best_score, best_source = -np.inf, base
                        for from_state in range(state_count):
                            score = scores[base + from_state * stride] + log_transitions[chain, from_state, to_state]
                            if score > best_score:
                                best_score, best_source = score, base + from_state * stride
                        best_origin = origins[best_source]
                        next_scores[base + to_state * stride] = best_score
                        next_origins[base + to_state * stride] = best_origin
            scores, next_scores = next_scores, scores
            origins, next_origins = next_origins, origins
        for state in range(joint_count):
            backpointers[row, state] = origins[state]
            scores[state] += log_normalizers[state] - 0.5 * (mains[row] - levels[state]) ** 2 / variances[state]
    path = np.empty(len(mains), np.int64)
    path[-1] = scores.argmax()
    for row in range(len(mains) - 1, 0, -1):
        path[row - 1] = backpointers[row, path[row]]
    return path
