"""Viterbi decoding in the factorial hidden Markov model."""

import dataclasses
import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import build_model, make_series

from nilmbench.models.estimators import fhmm

STATE_COUNTS = (2, 3)


@given(seed=st.integers(0, 999))
def test_viterbi_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    chain_parameters = [
        (rng.uniform(0, 9, size), rng.uniform(1, 4, size), rng.dirichlet([1] * size), rng.dirichlet([1] * size, size))
        for size in STATE_COUNTS
    ]
    levels, variances, priors, transitions = zip(*chain_parameters, strict=True)
    mains = rng.uniform(0, 18, 3)

    def select_states(chain_values, paths):
        return np.column_stack([values[path] for values, path in zip(chain_values, paths, strict=True)])

    def compute_log_likelihood(paths):
        mean = select_states(levels, paths).sum(axis=1)
        variance = select_states(variances, paths).sum(axis=1)
        path_probabilities = [
            prior[path[0]] * transition[path[:-1], path[1:]].prod()
            for prior, transition, path in zip(priors, transitions, paths, strict=True)
        ]
        return np.log(path_probabilities).sum() - ((mains - mean) ** 2 / variance + np.log(variance)).sum() / 2

    chain_paths = [map(list, itertools.product(range(size), repeat=len(mains))) for size in STATE_COUNTS]
    best_paths = max(itertools.product(*chain_paths), key=compute_log_likelihood)
    chains = [fhmm.MarkovChain(*parameters) for parameters in chain_parameters]
    assert np.array_equal(fhmm.decode_viterbi(chains, mains), select_states(levels, best_paths))


def test_separates_more_appliances_than_one_joint_decoding():
    rows = np.arange(9000)[:, None]
    watts = np.array([100, 230, 480, 1000, 2100]) * (rows % [23, 37, 51, 67, 83] < 11)
    train = make_series(watts.sum(axis=1) + 50, watts)
    model = build_model("fhmm", params={"rest_states": 16}).fit(train, None)
    y_pred = model.predict(dataclasses.replace(train, targets=None))
    assert np.abs(y_pred - watts).mean() < 2
