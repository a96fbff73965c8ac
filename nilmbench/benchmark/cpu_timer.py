"""CPU time without one-time loading, so that the first trial of a process costs the same as the others."""

import functools
import importlib.machinery
import sys
import threading
import time
from types import CodeType

TOOL_ID = 3  # of `sys.monitoring`; `access_monitor` has 4
_IMPORT_FUNCTIONS = (
    importlib.machinery.SourceFileLoader.exec_module,
    importlib.machinery.ExtensionFileLoader.create_module,
    importlib.machinery.ExtensionFileLoader.exec_module,
)


class _LoadingTimer(threading.local):
    """The calling thread's time in loading. Each end counts from its own start, so nested loads count once."""

    def __init__(self) -> None:
        self.loading_seconds = 0.0
        self._start_seconds: dict[int, float] = {}

    def start_loading(self, token: int) -> None:
        self._start_seconds[token] = time.thread_time() - self.loading_seconds

    def stop_loading(self, token: int) -> None:
        if token in self._start_seconds:
            self.loading_seconds = time.thread_time() - self._start_seconds.pop(token)


_timer = _LoadingTimer()


def get_cpu_seconds() -> float:
    """Return this process's CPU seconds, less those in imports and in Numba's compiler since the first call."""
    _exclude_imports()
    return time.process_time() - _timer.loading_seconds


@functools.cache
def _exclude_imports() -> None:
    def handle_start(code: CodeType, offset: int) -> None:
        _timer.start_loading(id(sys._getframe(1)))

    def handle_return(code: CodeType, offset: int, result: object) -> None:
        frame = sys._getframe(1)
        if getattr(frame.f_locals["self"], "name", None) == "numba":
            _exclude_numba_compilation()
        _timer.stop_loading(id(frame))

    events = sys.monitoring.events
    sys.monitoring.use_tool_id(TOOL_ID, __name__)
    sys.monitoring.register_callback(TOOL_ID, events.PY_START, handle_start)
    sys.monitoring.register_callback(TOOL_ID, events.PY_RETURN, handle_return)
    for function in _IMPORT_FUNCTIONS:
        sys.monitoring.set_local_events(TOOL_ID, function.__code__, events.PY_START | events.PY_RETURN)
    if "numba" in sys.modules:
        _exclude_numba_compilation()


@functools.cache
def _exclude_numba_compilation() -> None:
    """Numba holds its compiler lock while it compiles a function or loads it from its cache."""
    event = sys.modules["numba.core.event"]

    class CompilerLockListener(event.Listener):  # type: ignore[name-defined]
        depth = 0

        def on_start(self, lock_event: object) -> None:
            self.depth += 1
            _timer.start_loading(-self.depth)

        def on_end(self, lock_event: object) -> None:
            _timer.stop_loading(-self.depth)
            self.depth -= 1

    event.register("numba:compiler_lock", CompilerLockListener())
