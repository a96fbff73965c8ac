"""Synchronous successive halving, as rounds of ordinary trials.

The points depend only on the seed, and a round is ranked once all its trials have completed. The winner is therefore
independent of the worker count and of the completion order, which Tune's asynchronous schedulers do not guarantee.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nilmbench.execution.cache import SearchPoint, TrialResult
from nilmbench.execution.trial import SearchTrial, Trial

DATA_FRACTIONS = (1 / 9, 1 / 3, 1.0)  # of the training data, by round
REDUCTION_FACTOR = 3
Point = dict[str, object]


def sample_points(search: SearchTrial) -> list[Point]:
    """Return `search.samples` distinct points, or fewer if the space is smaller."""
    rng, points = np.random.default_rng(search.seed), {}
    for _ in range(20 * search.samples):
        point = {name: _sample_value(rng, *search.space[name]) for name in sorted(search.space)}
        points[json.dumps(point, default=repr)] = point
        if len(points) == search.samples:
            break
    return list(points.values())


def _sample_value(rng: np.random.Generator, distribution: str, values: list[Any]) -> object:
    """The distributions have Ray Tune's names and semantics: the upper bound is exclusive."""
    if distribution == "choice":
        return values[rng.integers(len(values))]
    low, high = values
    if distribution.startswith("log"):
        value = max(low, math.exp(rng.uniform(math.log(low), math.log(high))))
    else:
        value = rng.uniform(low, high)
    return min(math.floor(value), high - 1) if distribution.endswith("int") else float(value)


def advance_search(search: SearchTrial, results: Mapping[str, TrialResult]) -> list[Trial] | TrialResult:
    """Return the trials of the first round that is not in `results` (by trial key), or else the search's result."""
    survivors = dict(enumerate(sample_points(search)))
    history: dict[int, SearchPoint] = {}  # each point's last round
    dependencies: dict[str, str | None] = {}
    for round_index, fraction in enumerate(DATA_FRACTIONS):
        trials = {index: _create_trial(search, round_index, index, point) for index, point in survivors.items()}
        if any(trial.key not in results for trial in trials.values()):
            return list(trials.values())
        scores = {}
        for index, trial in trials.items():
            result = results[trial.key]
            dependencies.update(result.dependencies)
            history.pop(index, None)
            if result.score is not None:  # a failure has none
                history[index] = SearchPoint(search.name, survivors[index], fraction, result.score)
                scores[index] = np.nan_to_num(result.score, nan=-np.inf)
        if not history:
            return results[next(iter(trials.values())).key]
        ranking = sorted(scores, key=lambda index: -scores[index])  # stable, so ties are deterministic
        survivors = {index: survivors[index] for index in ranking[: math.ceil(len(survivors) / REDUCTION_FACTOR)]}
    return TrialResult(search_points=[history[index] for index in sorted(history)], dependencies=dependencies)


def select_best_point(points: Sequence[SearchPoint]) -> SearchPoint:
    """Return the point with the highest score among those that reached the last round."""
    return max(points, key=lambda point: (point.data_fraction, np.nan_to_num(point.score, nan=-np.inf)))


def _create_trial(search: SearchTrial, round_index: int, point_index: int, point: Point) -> Trial:
    fraction = DATA_FRACTIONS[round_index]
    return dataclasses.replace(
        search,
        name=f"{search.name}, point {point_index + 1}, round {round_index + 1}",
        key=f"{search.key}-{round_index}-{point_index}",
        run=functools.partial(search.run, point, fraction),
        seconds=search.seconds * fraction,
        parameters={**point, **search.parameters, "data_fraction": fraction},
    )
