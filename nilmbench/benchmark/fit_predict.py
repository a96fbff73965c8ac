"""Fits a model and predicts with it, for every study. It runs on a worker, and returns predictions, never scores."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nilmbench.benchmark.cpu_timer import get_cpu_seconds
from nilmbench.data.labelling import StateLabels
from nilmbench.execution.cache import TrialResult
from nilmbench.execution.file_dependencies import AccessType
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.persistence.mains_profile import MainsProfile
from nilmbench.models.persistence.saved_model import serialize_part
from nilmbench.models.spec import BuildContext, ModelSpec
from nilmbench.models.training_set import LazyTrainingSet
from nilmbench.tasks.base import InputGetter, Task

type Predictions = np.ndarray | StateLabels


@dataclasses.dataclass
class FitStats:
    """The costs and training history of one stage of a model, over all folds. Times are CPU seconds."""

    train_seconds: float = 0.0
    predict_seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # by test part
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)  # one entry for each epoch
    model_bytes: int = 0
    mains_profile: dict[str, float] | None = None  # the MainsProfile of a saved model's training data
    save_error: str | None = None  # why the fitted model could not be saved


@dataclasses.dataclass(frozen=True)
class StagePrediction:
    """One stage of a trial's result, such as a network after a given number of epochs. Arrays are read on use."""

    result: TrialResult
    stage: int = 0

    @property
    def stats(self) -> FitStats:
        """The stage's costs and training history."""
        return FitStats(**self.result.metadata["stages"][str(self.stage)])

    def get_predictions(self, parts: tuple[str, ...]) -> dict[str, Any]:
        """Return the Predictions for each of the test `parts`. Their type and shape depend on the task."""
        arrays = self.result.arrays
        predictions: dict[str, Predictions] = {}
        for part in parts:
            values_name, states_name = _get_array_names(self.stage, part)
            if states_name in arrays:
                predictions[part] = StateLabels(arrays[values_name], arrays[states_name])
            else:
                predictions[part] = arrays[values_name]
        return predictions

    def read_model(self) -> bytes:
        """Return the serialized model, or no bytes if it was not saved."""
        name = get_model_array_name(self.stage)
        return self.result.arrays[name].tobytes() if name in self.result.arrays else b""


def get_model_array_name(stage: int) -> str:
    """Return the name of the result's array that holds the serialized model of `stage`."""
    return f"model {stage}"


def build_input_getter(task: Task, inputs: Sequence[TrialResult]) -> InputGetter:
    """Return a lookup of `inputs`, which are the results of `task.inputs` in that order."""
    results_by_key = {shared_input.key: result for shared_input, result in zip(task.inputs, inputs, strict=True)}
    return lambda shared_input: results_by_key[shared_input.key]


def fit_predict(task: Task, spec: ModelSpec, seed: int, should_save: bool, *inputs: TrialResult) -> TrialResult:
    """Fit a new model on each split of `task`, and predict the split's test parts.

    Args:
        task: The splits.
        spec: Builds the model.
        seed: The model's random seed.
        should_save: Include the serialized model in the result.
        *inputs: The results of `task.inputs`.

    Returns:
        A result to read with StagePrediction. Its `dependencies` are the files and variables that user code read.
    """
    get_input = build_input_getter(task, inputs)
    has_user_code = spec.user_code is not None or spec.sources.modules or spec.sources.libraries
    if not has_user_code:
        return _fit_splits(task, spec, seed, should_save, get_input)
    with spec.sources.record_dependencies(spec.key) as dependencies:
        for path in spec.list_path_parameters():
            dependencies.add_access(AccessType.PARAMETER, path)
        result = _fit_splits(task, spec, seed, should_save, get_input)
    return dataclasses.replace(result, dependencies=dependencies.collect_fingerprints())


def build_derived_result(predictions: Mapping[str, Predictions]) -> TrialResult:
    """Return a result for `predictions` (by test part) that were computed from other models' predictions."""
    arrays: dict[str, np.ndarray] = {}
    for part, values in predictions.items():
        arrays |= _to_arrays(values, 0, part)
    return _build_result({0: FitStats(train_seconds=np.nan)}, arrays)


def _fit_splits(task: Task, spec: ModelSpec, seed: int, should_save: bool, get_input: InputGetter) -> TrialResult:
    stats_by_stage: dict[int, FitStats] = {}
    arrays: dict[str, np.ndarray] = {}
    for split in task.iter_splits(get_input):
        model = spec.build(BuildContext(seed, task.period))
        fit_arguments: list[object] = [split.train, split.validation]
        if not spec.is_streaming:
            fit_arguments = [_load_examples(examples) for examples in fit_arguments]
        for stage, seconds in _iter_stages(model, fit_arguments):
            stats = stats_by_stage.setdefault(stage, FitStats())
            stats.train_seconds += np.nan if spec.prediction_file else seconds
            stats.history = list(getattr(model, "history_", ()))
            for part, examples in split.tests.items():
                start_seconds = _get_model_cpu_seconds(model)
                predictions = model.predict(examples)
                if spec.prediction_file:  # a prediction file may lack unscored rows, and the study has validated it
                    stats.predict_seconds[part] = np.nan
                else:
                    stats.predict_seconds[part] = _get_model_cpu_seconds(model) - start_seconds
                    predictions = task.validate_prediction(predictions, examples)
                arrays |= _to_arrays(predictions, stage, part)
            if should_save:
                content, stats.save_error = _serialize_model(model, check=not spec.builtin)
                if isinstance(split.train, MainsSeries | LazyTrainingSet):
                    stats.mains_profile = dataclasses.asdict(MainsProfile.from_training_set(split.train))
                stats.model_bytes = len(content)
                arrays[get_model_array_name(stage)] = np.frombuffer(content, np.uint8)
    return _build_result(stats_by_stage, arrays)


def _build_result(stats_by_stage: Mapping[int, FitStats], arrays: Mapping[str, np.ndarray]) -> TrialResult:
    stages = {str(stage): dataclasses.asdict(stats) for stage, stats in stats_by_stage.items()}
    return TrialResult({"stages": stages}, arrays)


def _iter_stages(model: Any, fit_arguments: Sequence[object]) -> Iterator[tuple[int, float]]:
    """Train `model`. Yield each stage at which it can predict, with the CPU seconds of its training so far."""
    seconds = 0.0
    start_seconds = _get_model_cpu_seconds(model)
    if hasattr(model, "stages"):
        stages = model.stages(*fit_arguments)
    else:
        model.fit(*fit_arguments)
        stages = [0]
    for stage in stages:
        seconds += _get_model_cpu_seconds(model) - start_seconds
        yield stage, seconds
        start_seconds = _get_model_cpu_seconds(model)


def _load_examples(examples: object) -> object:
    return examples.load_all() if isinstance(examples, LazyTrainingSet) else examples


def _get_model_cpu_seconds(model: object) -> float:
    """Includes the time of a model that runs in a subprocess."""
    return get_cpu_seconds() + getattr(model, "subprocess_cpu_seconds", 0.0)


def _get_array_names(stage: int, part: str) -> tuple[str, str]:
    return f"values {stage} {part}", f"states {stage} {part}"


def _to_arrays(predictions: Predictions, stage: int, part: str) -> dict[str, np.ndarray]:
    values_name, states_name = _get_array_names(stage, part)
    if isinstance(predictions, StateLabels):
        return {values_name: predictions.classes, states_name: predictions.states}
    return {values_name: predictions}


def _serialize_model(model: object, check: bool) -> tuple[bytes, str | None]:
    """Return the content, or no bytes and the error: a model that cannot be saved is still scored."""
    try:
        return model.dump() if hasattr(model, "dump") else serialize_part(model, check=check), None
    except Exception as error:  # a user's model may hold any object
        return b"", f"{type(error).__name__}: {error}"[:300]
