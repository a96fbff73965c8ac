"""The base class of studies. A study says which models run on which tasks; everything else is shared."""

import abc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from nilmbench.benchmark.limits import MAX_TRIALS, check_trial_count, count_models
from nilmbench.benchmark.result_collection import ScoredRun, collect_artifacts, score_runs
from nilmbench.benchmark.trial_planner import (
    CompletedRun,
    CompletedTrials,
    RunSpec,
    TrialPlanner,
    check_model_directories,
    select_grid_winners,
)
from nilmbench.core.hashing import hash_json
from nilmbench.core.names import make_slug
from nilmbench.data.house import House
from nilmbench.data.store.parquet_store import Store
from nilmbench.execution.trial import INTERRUPTED_ERROR, Trial, build_failure
from nilmbench.models.persistence.saved_model import ModelMetadata, build_model_files
from nilmbench.models.spec import ModelSpec
from nilmbench.results.sweep_directory import SweepArtifacts
from nilmbench.tasks.base import InputGetter
from nilmbench.tasks.user_metrics import resolve_user_metrics


class Study(abc.ABC):
    """Constructed from a config and the store's manifests alone, so that most errors precede the cluster's start.

    A sweep calls `prepare_inputs`, then `list_trials` until no trial is new, then `collect_results`.

    Raises:
        NilmbenchError: If the config exceeds MAX_TRIALS, or one of its metrics cannot be loaded.
    """

    parameters: ClassVar[tuple[str, ...]] = ()  # the result columns that MLflow gets as parameters
    houses: dict[House, str]  # each house's role
    models: list[ModelSpec]
    get_input: InputGetter

    def __init__(self, config: Any, store: Store) -> None:
        check_trial_count(seeds=len(config.seeds), models=count_models(config.models))
        self.config = config
        self.planner = TrialPlanner(config)
        self.metrics = resolve_user_metrics(config.metrics)

    @property
    def resolved_settings(self) -> dict[str, object]:
        """The values that it chose for unset config keys. They are stored, so that the sweep can be repeated."""
        first_house = next(iter(self.houses))
        return {"dataset": first_house.dataset, "house": first_house.number}

    def prepare_inputs(self, get_input: InputGetter, /) -> None:
        """Build the shared inputs that planning needs. Raise NilmbenchError if the data is insufficient."""
        self.get_input = get_input

    @abc.abstractmethod
    def iter_runs(self, completed_trials: CompletedTrials, /) -> Iterator[RunSpec]:
        """Yield every run that is known given `completed_trials`, including the runs that have completed."""

    def add_derived_runs(self, completed_runs: list[CompletedRun], /) -> list[CompletedRun]:
        """Return `completed_runs` and any runs, such as ensembles, that are computed from their predictions."""
        return completed_runs

    def package_model(self, run: RunSpec, metadata: ModelMetadata, parts: list[bytes], /) -> Mapping[str, object]:
        """Return the files of the model saved at `run.artifact`, by path relative to the sweep directory."""
        assert run.artifact
        return build_model_files(run.artifact, metadata, parts, run.model.sources)

    @abc.abstractmethod
    def collect_study_artifacts(self, scored_runs: Sequence[ScoredRun], /) -> SweepArtifacts:
        """Return the detail tables, files and metadata that the study's report needs. Its `rows` are ignored."""

    def list_trials(self, completed_trials: CompletedTrials) -> list[Trial]:
        """Return the trials of every run that is known given `completed_trials`. Keys may repeat.

        Raises:
            NilmbenchError: If there are over MAX_TRIALS runs, or two runs have the same model directory.
        """
        runs = list(itertools.islice(self.iter_runs(completed_trials), MAX_TRIALS + 1))
        check_trial_count(runs=len(runs))
        check_model_directories(runs)
        return [trial for run in runs for trial in self.planner.iter_trials(run, completed_trials)]

    def collect_results(self, completed_trials: CompletedTrials) -> SweepArtifacts:
        """Score every completed run, and return the contents of the sweep directory."""
        scored_runs = score_runs(self._list_completed_runs(completed_trials), self.get_input, self.metrics)
        common = collect_artifacts(scored_runs, self.get_input, self.package_model)
        specific = self.collect_study_artifacts(scored_runs)
        definitions = [user_metric.metric for user_metric in self.metrics]
        metrics = [[metric.name, metric.unit, metric.lower_is_better] for metric in definitions]
        return SweepArtifacts(
            common.rows,
            common.details | specific.details,
            common.files | specific.files,
            common.study_metadata | specific.study_metadata | {"metrics": metrics},
        )

    def _list_completed_runs(self, completed_trials: CompletedTrials) -> list[CompletedRun]:
        candidates = (self.planner.get_completed_run(run, completed_trials) for run in self.iter_runs(completed_trials))
        trained_runs = [completed for completed in candidates if completed]
        all_runs = self.add_derived_runs(select_grid_winners(trained_runs))
        if not any(completed.error == INTERRUPTED_ERROR for completed in trained_runs):
            return all_runs
        # An ensemble of the best models is not known until all of them have finished.
        trained_models = {completed.run.model.name for completed in trained_runs}
        interruption = build_failure(INTERRUPTED_ERROR)
        return [
            completed if completed.run.model.name in trained_models else CompletedRun(completed.run, interruption)
            for completed in all_runs
        ]

    def get_model_directory(self, name: str, seed: int) -> str:
        """Return a model's path in the sweep directory. Names that differ only in punctuation get different paths."""
        directory = make_slug(name)
        if directory != name:
            directory += f"-{hash_json(name)[:6]}"
        if seed != self.config.seeds[0]:
            directory += f"-seed{seed}"
        return f"models/{directory}"
