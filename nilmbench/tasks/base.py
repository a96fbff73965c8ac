"""The interface of a task, which provides a model's inputs and keeps the test set's ground truth from the model."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from nilmbench.core.hashing import hash_json, hash_module_code
from nilmbench.evaluation.scorers import Scorer
from nilmbench.execution.cache import TrialResult
from nilmbench.execution.trial import SharedInput
from nilmbench.models.inputs import ModelInput
from nilmbench.models.persistence.saved_model import ModelMetadata
from nilmbench.models.training_set import LazyTrainingSet

InputGetter = Callable[[SharedInput], TrialResult]
# These modules affect scores but not predictions, so they are excluded from the predictions' cache keys.
SCORING_MODULES = ("nilmbench.evaluation.scorers", "nilmbench.evaluation.metrics", "nilmbench.evaluation.uncertainty")


@dataclasses.dataclass(frozen=True)
class Split:
    """The data of one model fit: training and validation sets, and the test inputs by the name of their part."""

    train: ModelInput | LazyTrainingSet
    validation: ModelInput | LazyTrainingSet | None
    tests: Mapping[str, ModelInput]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """The data splits that a model is run on, and the scorers of its predictions.

    Attributes:
        name: A grid selects one point for all tasks with the same name.
        tuning: In the result of `to_tuning_task`, the fraction of the training rows that is used. Otherwise None.
    """

    name: str
    tuning: float | None = None

    @property
    @abc.abstractmethod
    def inputs(self) -> tuple[SharedInput, ...]:
        """The shared inputs that the splits and scorers read."""

    @property
    @abc.abstractmethod
    def period(self) -> int:
        """Nanoseconds per row."""

    @property
    @abc.abstractmethod
    def cache_key_fields(self) -> object:
        """The JSON values that determine the splits, in addition to `inputs`. They are part of `key`."""

    @abc.abstractmethod
    def iter_splits(self, get: InputGetter) -> Iterator[Split]:
        """Yield one split for each model fit. Test inputs have no targets."""

    @abc.abstractmethod
    def build_scorers(self, get: InputGetter) -> list[Scorer]:
        """Return one scorer for each evaluation case."""

    @abc.abstractmethod
    def validate_prediction(self, predicted: Any, examples: Any) -> Any:
        """Convert a model's output for the test input `examples` to the form that the scorers take.

        Raises:
            ValueError: If the output has an invalid shape or invalid values.
        """

    @abc.abstractmethod
    def build_model_metadata(self, get: InputGetter) -> ModelMetadata:
        """Return the metadata that is saved with a model trained on this task."""

    @property
    def output_count(self) -> int:
        """The number of results among which a model's time and size are divided."""
        return 1

    @property
    def can_tune(self) -> bool:
        """False if the validation rows would also be test rows."""
        return True

    def to_tuning_task(self, fraction: float = 1.0) -> Self:
        """Return the task that trains on `fraction` of the training rows and tests on the validation rows."""
        return dataclasses.replace(self, tuning=fraction)

    @functools.cached_property
    def key(self) -> str:
        """The cache key of the task's code, data and splits."""
        code_hash = hash_module_code(type(self).__module__, without=SCORING_MODULES)
        return hash_json(
            code_hash, [shared_input.key for shared_input in self.inputs], self.cache_key_fields, self.tuning
        )


def make_input(
    name: str, depends_on: object, build: functools.partial[TrialResult], *inputs: SharedInput, gpu: bool = False
) -> SharedInput:
    """Define data that is built once and shared by trials.

    Args:
        name: The label in progress output.
        depends_on: The JSON values that determine the data. They are part of its cache key.
        build: Called with the results of `inputs`. The code of its function's module is part of the cache key.
        *inputs: The shared inputs that it is built from.
        gpu: Whether `build` uses a GPU if there is one.
    """
    code_hash = hash_module_code(build.func.__module__, without=SCORING_MODULES)
    key = hash_json(code_hash, build.func.__name__, depends_on, [shared_input.key for shared_input in inputs])
    return SharedInput(name, key, build, inputs, gpu)


def make_single_house_indices(row_count: int) -> np.ndarray:
    """Return the house indices, of shape (row_count,), of rows that all belong to one house."""
    return np.zeros(row_count, np.int16)
