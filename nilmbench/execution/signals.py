"""Signal handlers scoped to a `with` block."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def set_handler(signal_number: int, handler: Callable[..., object] | None = None) -> Iterator[bool]:
    """Install `handler` (None: keep the current one), and restore the previous handler on exit.

    Yields False, and does nothing, outside the main thread or if the current handler was not installed from Python.
    """
    previous = signal.getsignal(signal_number)
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield False
        return
    signal.signal(signal_number, handler or previous)
    try:
        yield True
    finally:
        signal.signal(signal_number, previous)
