"""Reads inputs and results from the cache, and starts a cluster only to compute the missing ones."""

import contextlib
import functools
import signal
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Self

import dask

from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.execution.ray_cluster import has_gpu, use_dask_on_ray
from nilmbench.execution.serial_executor import execute_batch
from nilmbench.execution.signals import set_handler
from nilmbench.execution.trial import (
    INTERRUPTED_ERROR,
    ProgressCallback,
    Resources,
    SearchTrial,
    SharedInput,
    Trial,
    build_failure,
)
from nilmbench.execution.trial_batch import TrialBatch

Planner = Callable[[dict[str, TrialResult]], Sequence[Trial]]  # all trials that can be planned from the completed ones
MAX_INLINE_SECONDS = 4.0  # about the start-up time of a cluster and its workers


class TrialRunner(contextlib.ExitStack):
    """Executes trials. The arrays of inputs and results stay in the cache's files until they are used.

    Args:
        start: Returns the cluster's context manager. None: run everything in this process, without importing Ray.
        allow_inline: Run work that is shorter than a cluster's start-up in this process.
        is_remote: `start` joins an existing cluster, whose GPUs may differ from this machine's.
    """

    def __init__(
        self,
        cache: ResultCache,
        start: Callable[[], contextlib.AbstractContextManager[object]] | None,
        progress: ProgressCallback,
        allow_inline: bool = False,
        is_remote: bool = False,
    ) -> None:
        super().__init__()
        self.cache, self.start, self.progress = cache, start, progress
        self.allow_inline, self.is_remote = allow_inline, is_remote
        self.started = self.interrupted = False
        self.completed_trials: dict[str, TrialResult] = {}  # by trial key
        self.planned_trials: Sequence[Trial] = ()  # the last output of a Planner
        self.computed_count = self.cached_count = 0
        self.cached_user_models: set[str] = set()
        self._inputs: dict[str, TrialResult] = {}
        self._object_store_inputs: dict[str, TrialResult] = {}

    def __enter__(self) -> Self:
        # A job scheduler's SIGTERM acts as Ctrl-C, unless the program has its own handler.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self.enter_context(set_handler(signal.SIGTERM, signal.default_int_handler))
        return self

    def _start_cluster(self) -> None:
        if self.start and not self.started:
            self.progress("Starting Ray", 0, 0)
            self.enter_context(self.start())
            self.callback(setattr, self, "start", None)  # inputs requested after exit are built in this process
            self.started = True

    def get_input(self, shared_input: SharedInput) -> TrialResult:
        """Return the input's result, building it on a cache miss."""
        if shared_input.key not in self._inputs:
            cached_result = self.cache.get(self._get_input_key(shared_input))
            self._inputs[shared_input.key] = cached_result or self._build_input(shared_input)
        return self._inputs[shared_input.key]

    def _build_input(self, shared_input: SharedInput) -> TrialResult:
        inputs = [self.get_input(dependency) for dependency in shared_input.inputs]
        if not self.allow_inline:
            self._start_cluster()
        self.progress(shared_input.name, 0, 0)
        scheduler = functools.partial(self._compute_dask_graph, shared_input)
        with dask.config.set(scheduler=scheduler) if self.start else contextlib.nullcontext():
            return self.cache.put(self._get_input_key(shared_input), shared_input.build(*inputs))

    def _compute_dask_graph(self, shared_input: SharedInput, *args: object, **options: object) -> object:
        """Dask's scheduler while `shared_input` is built. A small input submits no graph, and so starts no cluster."""
        if not self.started:
            self._start_cluster()
            self.progress(shared_input.name, 0, 0)
        with use_dask_on_ray(shared_input.gpu):
            return dask.base.get_scheduler()(*args, **options)

    @functools.cached_property
    def _has_gpu(self) -> bool:
        if self.is_remote:
            self._start_cluster()
        return has_gpu()

    def _get_input_key(self, shared_input: SharedInput) -> str:
        return f"{shared_input.key}-gpu" if shared_input.gpu and self._has_gpu else shared_input.key

    def _get_cache_key(self, trial: Trial) -> str:
        uses_gpu = self._has_gpu if trial.resources.gpus is None else trial.resources.gpus > 0
        return f"{trial.key}-gpu" if uses_gpu else trial.key

    def get_cached(self, trial: Trial) -> TrialResult | None:
        """Return the trial's cached result for the device kind that it would be assigned, or None."""
        result = None if trial.rerun else self.cache.get(self._get_cache_key(trial))
        if result and trial.required_array and trial.required_array not in result.arrays:
            return None
        return result

    def select_new(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return one trial for each key that is not completed, preferring one with a `required_array`."""
        candidates = [*trials, *(trial for trial in trials if trial.required_array)]
        return list({trial.key: trial for trial in candidates if trial.key not in self.completed_trials}.values())

    def run_trials(self, trials: Sequence[Trial], plan: Planner | None = None) -> None:
        """Add the results of `trials` to `completed_trials`, and then those of `plan` until it adds no trial.

        A failure is a result with an `error`. Ctrl-C or SIGTERM sets `interrupted` and fails all unfinished trials,
        also in later calls. KeyboardInterrupt is raised only if no trial has succeeded.
        """
        while trials:
            batch = TrialBatch(self._load_cached(trials), self._store_result, self.progress)
            try:
                if batch.unfinished and not self.interrupted:
                    self._execute_batch(batch)
            except KeyboardInterrupt:
                self.interrupted, self.start = True, None
                if all(result.error for result in self.completed_trials.values()):
                    raise
            for key in batch.unfinished:
                self.completed_trials[key] = build_failure(INTERRUPTED_ERROR, log=batch.interrupted_logs.get(key, ""))
            self.planned_trials = plan(self.completed_trials) if plan else ()
            trials = self.select_new(self.planned_trials)

    def _load_cached(self, trials: Sequence[Trial]) -> list[Trial]:
        """Put the cache hits into `completed_trials`, and return the misses."""
        misses = []
        for trial in trials:
            if result := self.get_cached(trial):
                self.completed_trials[trial.key] = result
                self.cached_count += 1
                if trial.user_model:
                    self.cached_user_models.add(trial.user_model)
            else:
                misses.append(trial)
        return misses

    def _execute_batch(self, batch: TrialBatch) -> None:
        is_inline = self.allow_inline and _can_run_inline(batch.unfinished.values())
        if not is_inline:
            self._start_cluster()
        for trial in batch.unfinished.values():
            for shared_input in trial.inputs:
                self.get_input(shared_input)
        batch.report_progress()
        while batch.unfinished:
            if is_inline:
                with warnings.catch_warnings(action="ignore"):  # a worker's would not reach the terminal either
                    execute_batch(batch, self.get_input)
            elif self.start:
                from nilmbench.execution import ray_executor

                ray_executor.execute_batch(batch, self.get_input, self._object_store_inputs)
            else:
                execute_batch(batch, self.get_input)

    def _store_result(self, trial: Trial, result: TrialResult) -> None:
        if not result.error:
            result = self.cache.put(self._get_cache_key(trial), result, replace=trial.rerun)
        self.completed_trials[trial.key] = result
        self.computed_count += 1


def _can_run_inline(trials: Collection[Trial]) -> bool:
    """Whether the trials would finish before a cluster is up, and none needs a worker's resources or isolation."""
    for trial in trials:
        if (
            trial.user_model
            or trial.timeout
            or isinstance(trial, SearchTrial)
            or trial.resources != Resources(memory=2**30)
        ):
            return False
    return sum(trial.seconds for trial in trials) <= MAX_INLINE_SECONDS
