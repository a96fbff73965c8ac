"""Sequential execution in the driver, where a debugger works and output goes to the terminal."""

import bdb
import contextlib
import signal
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from nilmbench.execution.cache import TrialResult
from nilmbench.execution.signals import set_handler
from nilmbench.execution.trial import SharedInput, build_failure, describe_timeout
from nilmbench.execution.trial_batch import TrialBatch
from nilmbench.execution.trial_execution import execute_trial


class _TrialTimeout(BaseException):
    """Not an Exception, which the model might catch."""


def execute_batch(batch: TrialBatch, get_input: Callable[[SharedInput], TrialResult]) -> None:
    """Run the batch's ready trials in this process. The caller repeats this while any is unfinished."""
    for trial in batch.get_ready_trials():
        inputs = [get_input(shared_input) for shared_input in trial.inputs]
        batch.mark_running(trial)
        try:
            result = execute_trial(trial, inputs, "serial", _set_timeout)
        except _TrialTimeout:
            result = build_failure(describe_timeout(trial), traceback.format_exc())
        batch.finish_trial(trial, result)


@contextlib.contextmanager
def _set_timeout(seconds: float) -> Iterator[None]:
    """Raise _TrialTimeout when the trial next executes Python code: a signal cannot interrupt a call into C."""
    with set_handler(signal.SIGALRM, _raise_timeout) as is_installed, contextlib.ExitStack() as stack:
        if is_installed:
            previous_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
            stack.callback(signal.setitimer, signal.ITIMER_REAL, *previous_timer)
        yield


def _raise_timeout(signal_number: int, frame: FrameType | None) -> None:
    is_debugging = any(caller.f_code.co_filename == bdb.__file__ for caller, _ in traceback.walk_stack(frame))
    if not is_debugging:
        raise _TrialTimeout
