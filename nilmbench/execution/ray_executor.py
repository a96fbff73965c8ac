"""Execution on Ray Tune. Trial results return to the driver with Tune's results, so workers need no shared disk."""

import contextlib
import dataclasses
import gc
import io
import re
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import BasicVariantGenerator

from nilmbench.core.errors import NilmbenchError
from nilmbench.execution.cache import TrialResult
from nilmbench.execution.ray_cluster import OUT_OF_MEMORY, create_ray_directory, is_out_of_memory, submit_to_node
from nilmbench.execution.ray_patches import withhold_driver_environment
from nilmbench.execution.ray_resources import WHOLE_NODE, Bundle, count_slots, create_bundles, get_nodes
from nilmbench.execution.ray_worker import (
    CrashReport,
    ObjectStoreArrays,
    StudyTrainable,
    WorkerMessage,
    collect_crash_report,
)
from nilmbench.execution.signals import set_handler
from nilmbench.execution.trial import SharedInput, Trial, build_failure, describe_timeout
from nilmbench.execution.trial_batch import TrialBatch
from nilmbench.execution.trial_execution import override_environment

MAX_FAILURES = 2  # Tune's retries after a worker's death
SHORT_TRIAL_SECONDS, MAX_GROUP_SECONDS = 1.0, 3.0
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "100000",  # a sweep resumes from the cache, not from Tune's state
}


def execute_batch(
    batch: TrialBatch, get_input: Callable[[SharedInput], TrialResult], uploaded: dict[str, TrialResult]
) -> None:
    """Run the batch's ready trials as one Tune experiment. The caller repeats this while any is unfinished.

    `uploaded` holds the inputs in Ray's object store between calls. Raises NilmbenchError if no worker can start.
    """
    nodes = get_nodes()
    bundles = create_bundles({trial.resources for trial in batch.ready.values()}, nodes)
    trials = []
    for trial in batch.get_ready_trials():
        if count_slots(bundle := bundles[trial.resources], nodes):
            trials.append(trial)
        else:
            batch.finish_trial(
                trial, build_failure(f"No node of the cluster has the resources that this trial needs: {bundle}.")
            )
    if not trials:
        return
    groups = _group_short_trials(trials)
    group_bundles = [bundles[group[0].resources] for group in groups]

    # Workers on the driver's node map the cache's files. The others read from the object store.
    driver_node_id = ray.get_runtime_context().get_node_id()
    inputs = {shared.key: get_input(shared) for trial in trials for shared in trial.inputs}
    placement: dict[str, object] = {}
    if nodes.keys() == {driver_node_id}:
        placement["bundle_label_selector"] = [{"ray.io/node-id": driver_node_id}]  # a late node would lack the inputs
    else:
        for key in inputs.keys() - uploaded.keys():
            references = {name: ray.put(array) for name, array in inputs[key].arrays.items()}
            uploaded[key] = TrialResult(inputs[key].metadata, ObjectStoreArrays(references))
    trainable = tune.with_parameters(
        StudyTrainable, groups=groups, driver_node_id=driver_node_id, mapped_inputs=inputs, object_store_inputs=uploaded
    )
    trainable = tune.with_resources(
        trainable, lambda config: tune.PlacementGroupFactory([group_bundles[config["group_index"]]], **placement)
    )
    callback = BatchCallback(batch, groups, group_bundles)
    scheduler = ActorReuseScheduler([count_slots(bundle, nodes) for bundle in group_bundles])
    try:
        _fit_tuner(trainable, _create_configs(groups), scheduler, callback)
        return
    except KeyboardInterrupt:
        pass  # leaving this block drops the traceback's references to Tune's controller
    # In a thread, because the signal may also have terminated Ray, and a call to it then blocks for a minute.
    cleanup_thread = threading.Thread(target=callback.stop_running_trials, daemon=True)
    cleanup_thread.start()
    cleanup_thread.join(3)
    raise KeyboardInterrupt


def _fit_tuner(
    trainable: type, configs: list[dict[str, object]], scheduler: ActorReuseScheduler, callback: BatchCallback
) -> None:
    # The grid is sparse, since the cache has some points and models differ in their variants, so its points are listed.
    param_space = {name: tune.choice(list(dict.fromkeys(config[name] for config in configs))) for name in configs[0]}
    max_pending_trials = 2 * max(scheduler.slot_counts) + 4  # each one has a placement group
    with (
        create_ray_directory() as storage_path,
        override_environment(TUNE_ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(max_pending_trials)}),
        withhold_driver_environment(),
        set_handler(signal.SIGUSR1),  # Tune does not restore it
        contextlib.redirect_stdout(io.StringIO()),
    ):
        tune.Tuner(
            trainable,
            param_space=param_space,
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                search_alg=BasicVariantGenerator(points_to_evaluate=configs),
                num_samples=len(configs),
                scheduler=scheduler,
                reuse_actors=True,
                trial_dirname_creator=lambda tune_trial: tune_trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=storage_path,
                failure_config=tune.FailureConfig(max_failures=MAX_FAILURES),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[callback],
                stop=callback,
                verbose=0,
            ),
        ).fit()


def _group_short_trials(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Return each Tune trial's trials, in start order. A user's model, of unknown duration, is not grouped."""
    groups: list[list[Trial]] = []
    open_groups: dict[object, list[Trial]] = {}
    for trial in trials:
        is_short = trial.seconds < SHORT_TRIAL_SECONDS and not trial.user_model
        group_key = (trial.variant, trial.resources) if is_short else trial.key
        group = open_groups.get(group_key)
        if not group or _sum_seconds([*group, trial]) > MAX_GROUP_SECONDS:
            group = open_groups[group_key] = []
            groups.append(group)
        group.append(trial)
    return sorted(groups, key=lambda group: (bool(group[0].user_model), -_sum_seconds(group)))


def _sum_seconds(trials: Sequence[Trial]) -> float:
    return sum(trial.seconds for trial in trials)


def _create_configs(groups: Sequence[Sequence[Trial]]) -> list[dict[str, object]]:
    """Return each group's Tune config. The values of a parameter that varies within a group are joined by commas."""
    names = dict.fromkeys(name for group in groups for trial in group for name in trial.parameters)
    configs = []
    for group_index, group in enumerate(groups):
        config: dict[str, object] = {}
        for name in names:
            values = {str(trial.parameters.get(name))[:200]: trial.parameters.get(name) for trial in group}
            value, *other_values = values.values()
            is_scalar = not other_values and isinstance(value, int | float | None)
            config[name] = value if is_scalar else ", ".join(values)
        configs.append(config | {"group_index": group_index, "start_index": 0})
    return configs


class ActorReuseScheduler(FIFOScheduler):
    """FIFO, except that an idle actor skips the trials whose own actors are starting.

    Tune would terminate the starting actor. With trials shorter than an actor's start-up, it would never be replaced.
    """

    def __init__(self, slot_counts: Sequence[int]) -> None:
        super().__init__()
        self.slot_counts = slot_counts  # by group index

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        pending = [tune_trial for tune_trial in tune_controller.get_trials() if tune_trial.status == "PENDING"]
        if not pending:
            return None
        running_count = sum(tune_trial.status == "RUNNING" for tune_trial in tune_controller.get_live_trials())
        starting_count = max(self.slot_counts[pending[0].config["group_index"]] - running_count - 1, 0)
        return pending[min(starting_count, len(pending) - 1)]


class BatchCallback(tune.Callback, tune.Stopper):
    """Passes trial results to the batch, and diagnoses the deaths of workers."""

    def __init__(self, batch: TrialBatch, groups: Sequence[Sequence[Trial]], bundles: Sequence[Bundle]) -> None:
        self.batch, self.groups, self.bundles = batch, groups, bundles
        self.next_indices = [0] * len(groups)  # of each group's running or next trial
        self.workers: dict[int, WorkerMessage] = {}  # the last message of each running group, by its index
        self.pending_results: list[tuple[Trial, TrialResult]] = []
        self.has_started_worker = self.is_unschedulable = False
        self.start_error = ""
        self.last_poll_time = time.monotonic()

    def __getstate__(self) -> dict[str, object]:
        return {}  # Tune pickles its callbacks for `Tuner.restore`, which is not used

    def _get_current_trial(self, group_index: int) -> Trial:
        return self.groups[group_index][self.next_indices[group_index]]

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: dict[str, Any], **info: object
    ) -> None:
        group_index, message = trial.config["group_index"], result.pop("message")
        self.has_started_worker = True
        if message.trial_result:
            self.pending_results.append((self._get_current_trial(group_index), message.trial_result))
            self.next_indices[group_index] += 1
        if result["done"]:
            self.workers.pop(group_index, None)
        else:
            self.workers[group_index] = dataclasses.replace(message, trial_result=None)
            self.batch.mark_running(self._get_current_trial(group_index))

    def on_trial_recover(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: object) -> None:
        self._handle_worker_death(trial, is_last_attempt=False)
        trial.set_config(trial.config | {"start_index": self.next_indices[trial.config["group_index"]]})

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: object) -> None:
        if not self.has_started_worker:
            self.start_error = Path(trial.error_file).read_text().strip()[-300:]
        self._handle_worker_death(trial, is_last_attempt=True)

    def _handle_worker_death(self, tune_trial: TuneTrial, is_last_attempt: bool) -> None:
        """Advance the group past its current trial, unless Tune's retry could succeed."""
        group_index = tune_trial.config["group_index"]
        if not (worker := self.workers.pop(group_index, None)):
            return
        trial, report = self._get_current_trial(group_index), _fetch_crash_report(worker)
        self.batch.start_times.pop(trial.key)
        ray_error = Path(tune_trial.error_file).read_text().rpartition("Failure #")[2]
        if report.traceback.startswith("Timeout"):
            cause, is_final = describe_timeout(trial), True
        elif fault := re.match("Fatal Python error: (.*)", report.traceback):
            # In a reused actor, an earlier trial may have corrupted the process.
            cause, is_final = f"The worker died: {fault[1]} in native code.", not worker.is_reused
        elif is_out_of_memory(ray_error) or report.oom_kill_count > worker.oom_kill_count:
            cause, is_final = OUT_OF_MEMORY, True
            if trial.resources.memory != WHOLE_NODE:  # the next experiment runs it alone on a node
                resources = dataclasses.replace(trial.resources, memory=WHOLE_NODE, is_memory_estimated=True)
                self.batch.ready[trial.key] = dataclasses.replace(trial, resources=resources)
                self.next_indices[group_index] += 1
                return
        elif worker.node_id in get_nodes():
            cause, is_final = "The worker died: its process exited, or was killed.", False
        else:
            cause, is_final = "The worker died: its node left the cluster.", False
        if is_final or is_last_attempt:
            self.pending_results.append((trial, build_failure(cause, report.traceback, report.log)))
            self.next_indices[group_index] += 1

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: object) -> None:
        """Store the results here: the workers already have their next steps, and Tune does not wrap an exception."""
        try:
            while self.pending_results:
                self.batch.finish_trial(*self.pending_results.pop(0))
            if self.start_error:
                raise NilmbenchError(f"The cluster cannot start a worker: {self.start_error}")
        except Exception:
            self.stop_running_trials()
            raise
        if time.monotonic() - self.last_poll_time > 1:
            self.last_poll_time, nodes = time.monotonic(), get_nodes()
            self.batch.report_progress()
            # Tune would wait indefinitely for the resources of a lost node.
            active = [trial.config["group_index"] for trial in trials if trial.status in ("PENDING", "RUNNING")]
            is_schedulable = any(count_slots(self.bundles[index], nodes) for index in active)
            self.is_unschedulable = bool(active) and not is_schedulable

    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.is_unschedulable

    def stop_running_trials(self) -> None:
        """Save the running trials' logs, and release their workers."""
        with contextlib.suppress(ray.exceptions.RayError):
            for group_index, worker in self.workers.items():
                self.batch.interrupted_logs[self._get_current_trial(group_index).key] = _fetch_crash_report(worker).log
            for worker in self.workers.values():
                ray.kill(worker.actor)
            gc.collect()  # an interrupted Tuner removes its placement groups only when it is collected


def _fetch_crash_report(worker: WorkerMessage) -> CrashReport:
    with contextlib.suppress(OSError, ray.exceptions.RayError):
        if worker.log_directory.exists():  # on the driver's node
            return collect_crash_report(worker.log_directory)
        if worker.node_id in get_nodes():
            reference = submit_to_node(worker.node_id, collect_crash_report, worker.log_directory)
            return ray.get(reference, timeout=60)
    return CrashReport()
