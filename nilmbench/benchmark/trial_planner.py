"""Converts runs to trials, and trial results back to runs. Parameters are selected here, on validation rows only."""

import collections
import dataclasses
import functools
import importlib.metadata
import math
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nilmbench.benchmark import fit_predict
from nilmbench.benchmark.fit_predict import StagePrediction, build_input_getter, get_model_array_name
from nilmbench.core.config_types import match_choice
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json, hash_module_code
from nilmbench.evaluation.scorers import Scorer
from nilmbench.execution import successive_halving
from nilmbench.execution.cache import TrialResult
from nilmbench.execution.trial import Resources, SearchTrial, Trial
from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.spec import ModelSpec
from nilmbench.tasks.base import SCORING_MODULES, Task
from nilmbench.tasks.config import BaseStudyConfig

CompletedTrials = Mapping[str, TrialResult]  # by trial key
GIB = 2**30


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """One model on one task with one seed."""

    task: Task
    model: ModelSpec
    seed: int
    memory: float  # estimated bytes
    seconds: float | None = None  # estimated duration. None: the model's estimate
    stage: int = 0
    name: str = ""  # of its results. Default: the model's name
    trial: str = ""  # the name of its trial. Default: see `title`
    artifact: str | None = None  # the fitted model's path in the sweep directory. None: it is not saved
    split_seed: int | None = None  # the sweep's seed whose split it shares, if it trains with another seed
    extra_columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # study-specific result columns

    @property
    def title(self) -> str:
        """The name of its training trial."""
        return self.trial or f"{self.name or self.model.name}, {self.task.name}, seed {self.seed}"


@dataclasses.dataclass(frozen=True)
class CompletedRun:
    """A run with the result of its training trial, or of the trial that failed before it."""

    run: RunSpec  # its model has the parameters that a search selected
    result: TrialResult
    validation_score: float | None = None  # set if parameters were selected. Higher is better.
    is_selected: bool = True  # False for the points of a grid that did not validate best

    @property
    def error(self) -> str | None:
        """The cause of the failure, or None."""
        return self.result.error

    @property
    def prediction(self) -> StagePrediction:
        """The run's stage of `result`."""
        return StagePrediction(self.result, self.run.stage)


@functools.cache
def has_gpus(framework: str) -> bool:
    """Return whether the installed build of `framework` can use a GPU. That of another environment is assumed to."""
    # The backends use CUDA only. Ray also reports Apple silicon's GPU, and TensorFlow for ARM is built without CUDA.
    if platform.system() != "Linux" or (framework == "keras" and platform.machine() != "x86_64"):
        return False
    if framework == "subprocess":
        return True
    distributions = importlib.metadata.distributions(name="torch" if framework == "torch" else "tensorflow")
    return any(not distribution.version.endswith("+cpu") for distribution in distributions)


@dataclasses.dataclass(frozen=True)
class TrialPlanner:
    """Builds a run's trials: its training, preceded by a search or by the validation of a grid point."""

    config: BaseStudyConfig
    rerun_models: frozenset[str] = frozenset()  # names of the models whose cache entries are ignored and replaced

    def get_network_gpus(self, framework: str = "keras") -> float | None:
        """Return the GPU count of a network's trial. None means one if the cluster has any."""
        requested_gpus = self.config.resources.gpus
        # With a CPU build of the framework, requesting a GPU would only make the trials queue for it.
        return 0 if requested_gpus is None and not has_gpus(framework) else requested_gpus

    def get_model_gpus(self, model: ModelSpec) -> float | None:
        """Return the GPU count of a trial of `model`. None means one if the cluster has any."""
        if model.is_network:
            return self.get_network_gpus(model.framework)
        return 0 if model.builtin else self.config.resources.gpus or 0  # a user's model may have a training loop

    def iter_trials(self, run: RunSpec, completed_trials: CompletedTrials) -> Iterator[Trial]:
        """Yield the run's trials. The training that follows a search is known only once the search has succeeded."""
        if run.model.search:
            search_trial = self._build_search_trial(run)
            yield search_trial
            result = completed_trials.get(search_trial.key)
            if result and not result.error:
                yield self._build_training_trial(_apply_search_result(run, result))
            return
        if _is_tuned_grid_point(run):
            yield self._build_validation_trial(run)
        yield self._build_training_trial(run)

    def get_completed_run(self, run: RunSpec, completed_trials: CompletedTrials) -> CompletedRun | None:
        """Return the run with its result, or None if one of its trials is not in `completed_trials`."""
        keys = [trial.key for trial in self.iter_trials(run, completed_trials)]
        if not all(key in completed_trials for key in keys):
            return None
        first_result, training_result = completed_trials[keys[0]], completed_trials[keys[-1]]
        if first_result.error:
            return CompletedRun(run, first_result)
        if run.model.search:
            _, score = max((point.data_fraction, point.score) for point in first_result.search_points)
            return CompletedRun(_apply_search_result(run, first_result), training_result, score)
        return CompletedRun(run, training_result, first_result.score)

    def _build_resources(self, run: RunSpec) -> Resources:
        requested = self.config.resources
        # Rounded up to a power of two, because a worker is reused only for equal resources.
        gigabytes = requested.memory_gb or 2 ** int(run.memory // GIB).bit_length()
        return Resources(requested.cpus, int(gigabytes * GIB), not requested.memory_gb, self.get_model_gpus(run.model))

    def _build_trial(
        self, run: RunSpec, task: Task, name: str, function: Callable[..., TrialResult], *key_parts: object
    ) -> Trial:
        model = run.model
        code_hash = hash_module_code(fit_predict.__name__, without=SCORING_MODULES)
        return Trial(
            name=name,
            key=hash_json(code_hash, task.key, model.key, run.seed, *key_parts),
            run=function,
            inputs=task.inputs,
            seconds=run.seconds or model.estimated_seconds,
            resources=self._build_resources(run),
            user_model=None if model.builtin else model.grid or model.name,
            rerun=model.name in self.rerun_models,
            timeout=self.config.timeout_seconds,
            parameters={**run.extra_columns, **model.params, "task": task.name, "model": model.name, "seed": run.seed},
            variant=task.name,
            preload=functools.partial(_import_framework, model.framework) if model.is_network else None,
        )

    def _build_training_trial(self, run: RunSpec) -> Trial:
        should_save = run.artifact is not None  # it changes no prediction, and so is not in the key
        function = functools.partial(fit_predict.fit_predict, run.task, run.model, run.seed, should_save)
        return dataclasses.replace(
            self._build_trial(run, run.task, run.title, function),
            required_array=get_model_array_name(run.stage) if should_save else None,
            score=functools.partial(_score_for_tune, run.task, run.stage),
        )

    def _build_validation_trial(self, run: RunSpec) -> Trial:
        function = functools.partial(_validate_parameters, run.task, run.model, run.seed, {}, 1.0)
        name = f"validating {run.title}"
        return self._build_trial(run, run.task.to_tuning_task(), name, function, hash_module_code(__name__))

    def _build_search_trial(self, run: RunSpec) -> SearchTrial:
        search = run.model.search
        assert search
        seed = self.config.seeds[0]
        space = {name: next(iter(distribution.items())) for name, distribution in search.space.items()}
        function = functools.partial(_validate_parameters, run.task, run.model, run.seed)
        code_hashes = hash_module_code(__name__), hash_module_code(successive_halving.__name__)
        key_parts = (*code_hashes, repr(space), search.samples, seed)
        trial = self._build_trial(run, run.task.to_tuning_task(), f"search for {run.title}", function, *key_parts)
        return SearchTrial(**vars(trial), space=space, samples=search.samples, seed=seed)


def select_rerun_models(models: Sequence[ModelSpec], requested_names: Sequence[str]) -> frozenset[str]:
    """Resolve `--rerun` to model names. A grid's name selects all its points.

    Raises:
        NilmbenchError: If a name is not that of a model or grid of the study.
    """
    known_names = dict.fromkeys(name for model in models for name in (model.grid, model.name) if name)
    names = {
        name if name in known_names else match_choice("model for --rerun", known_names, name)
        for name in requested_names
    }
    keys = {model.key for model in models if names & {model.name, model.grid}}
    return frozenset(model.name for model in models if model.key in keys)  # equal models share their trials


def check_model_directories(runs: Iterable[RunSpec]) -> None:
    """Raise NilmbenchError if two different runs would save their models in one directory, in any letter case."""
    owners: dict[str, tuple[str, str, int]] = {}
    for run in runs:
        if run.artifact is None:
            continue
        owner = run.name or run.model.name, run.task.name, run.seed
        first_owner = owners.setdefault(run.artifact.casefold(), owner)
        if first_owner != owner:
            first, second = (f"'{name}' ({task}, seed {seed})" for name, task, seed in (first_owner, owner))
            raise NilmbenchError(f"{first} and {second} would both be saved in {run.artifact}. Change one `name`.")


def select_grid_winners(completed_runs: Sequence[CompletedRun]) -> list[CompletedRun]:
    """Set `is_selected`: for each grid and task, the point with the best total score over appliances and seeds."""
    totals: dict[tuple[str, str], dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for completed in completed_runs:
        run, score = completed.run, completed.validation_score
        if _is_tuned_grid_point(run):
            if score is None or math.isnan(score):
                score = -math.inf
            totals[run.task.name, run.model.grid][run.model.name] += score

    def is_selected(run: RunSpec) -> bool:
        scores = totals.get((run.task.name, run.model.grid))
        return not scores or max(scores, key=scores.__getitem__) == run.model.name

    return [dataclasses.replace(completed, is_selected=is_selected(completed.run)) for completed in completed_runs]


def _is_tuned_grid_point(run: RunSpec) -> bool:
    return bool(run.model.grid) and run.task.can_tune


def _apply_search_result(run: RunSpec, result: TrialResult) -> RunSpec:
    best_point = successive_halving.select_best_point(result.search_points)
    return dataclasses.replace(run, model=run.model.replace_params(best_point.parameters))


def _validate_parameters(
    task: Task, model: ModelSpec, seed: int, parameters: dict[str, object], data_fraction: float, *inputs: TrialResult
) -> TrialResult:
    tuning_task = task.to_tuning_task(data_fraction)
    result = fit_predict.fit_predict(tuning_task, model.replace_params(parameters), seed, False, *inputs)
    scorers = tuning_task.build_scorers(build_input_getter(tuning_task, inputs))
    return TrialResult(score=_compute_mean_score(scorers, StagePrediction(result)), dependencies=result.dependencies)


# Filled only in a Ray worker, which lives for one Tune experiment. Holding the task keeps its `id` unique.
_scorers_by_task_id: dict[int, tuple[Task, list[Scorer]]] = {}


def _score_for_tune(task: Task, stage: int, result: TrialResult, *inputs: TrialResult) -> float:
    """A task's scorers are built once, because that costs more than scoring one of its trials."""
    if id(task) not in _scorers_by_task_id:
        _scorers_by_task_id[id(task)] = task, task.build_scorers(build_input_getter(task, inputs))
    _, scorers = _scorers_by_task_id[id(task)]
    return _compute_mean_score(scorers, StagePrediction(result, stage))


def _compute_mean_score(scorers: Sequence[Scorer], prediction: StagePrediction) -> float:
    """Return the mean of the scorers' ranking metric, negated if lower is better."""
    scores = [scorer.compute_validation_score(prediction.get_predictions(scorer.parts)) for scorer in scorers]
    return sum(scores) / len(scores)


def _import_framework(framework: str) -> None:
    if framework == "keras":
        import_tensorflow()
    elif framework == "torch":
        importlib.import_module("torch")
