"""The state and the progress of a set of trials, independent of the executor."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import cast

from nilmbench.execution.cache import TrialResult
from nilmbench.execution.successive_halving import advance_search
from nilmbench.execution.trial import ProgressCallback, SearchTrial, Trial

MAX_DISPLAYED_TRIALS = 3


class TrialBatch:
    """An executor runs `get_ready_trials()` and passes each result to `finish_trial`. A search adds further rounds."""

    def __init__(
        self, trials: Sequence[Trial], store: Callable[[Trial, TrialResult], None], progress: ProgressCallback
    ) -> None:
        self.unfinished = {trial.key: trial for trial in trials}
        self.ready: dict[str, Trial] = {}  # with each search replaced by the trials of its current round
        self.start_times: dict[str, float] = {}  # of the running trials, by key
        self.interrupted_logs: dict[str, str] = {}  # by key
        self._search_keys: dict[str, str] = {}  # by the key of each unfinished trial of a search
        self._point_results: dict[str, TrialResult] = {}
        self._store, self._progress = store, progress
        self._trial_count = len(self.unfinished)
        self._completed_seconds, self._total_seconds = 0.0, sum(trial.seconds for trial in trials)
        for trial in trials:
            if isinstance(trial, SearchTrial):
                self._advance_search(trial)
            else:
                self.ready[trial.key] = trial

    def _advance_search(self, search: SearchTrial) -> None:
        next_step = advance_search(search, self._point_results)
        if isinstance(next_step, TrialResult):
            self.finish_trial(search, next_step)
            return
        for trial in next_step:
            self.ready[trial.key], self._search_keys[trial.key] = trial, search.key

    def get_ready_trials(self) -> list[Trial]:
        """Return them in start order: built-in models first, since a user's may hang, and then longest first."""
        return sorted(self.ready.values(), key=lambda trial: (bool(trial.user_model), -trial.seconds))

    def mark_running(self, trial: Trial) -> None:
        self.start_times[trial.key] = time.monotonic()
        self.report_progress()

    def finish_trial(self, trial: Trial, result: TrialResult) -> None:
        """Store `result`. For the last trial of a search's round, advance the search."""
        self.ready.pop(trial.key, None)
        self.start_times.pop(trial.key, None)
        if search_key := self._search_keys.pop(trial.key, None):
            self._point_results[trial.key] = dataclasses.replace(result, arrays={})
            if search_key not in self._search_keys.values():
                self._advance_search(cast(SearchTrial, self.unfinished[search_key]))
            return
        self._store(trial, result)
        del self.unfinished[trial.key]
        self._completed_seconds += trial.seconds
        self.report_progress()

    def report_progress(self) -> None:
        lines = [f"Trials {self._trial_count - len(self.unfinished)}/{self._trial_count}"]
        for key, start_time in itertools.islice(self.start_times.items(), MAX_DISPLAYED_TRIALS):
            lines.append(f"{self.ready[key].name} ({time.monotonic() - start_time:.0f} s)")
        if len(self.start_times) > MAX_DISPLAYED_TRIALS:
            lines.append(f"and {len(self.start_times) - MAX_DISPLAYED_TRIALS} more")
        self._progress("\n".join(lines), self._completed_seconds, self._total_seconds)
