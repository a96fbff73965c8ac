"""Record the files and environment variables that a model uses in the interpreter that `python:` names.

That interpreter can be as old as 3.8, which has no `sys.monitoring`, and it runs nothing but the model. So this module
wraps functions, unlike `execution.access_monitor`, and imports nothing of nilmbench.
"""

import functools
import importlib.machinery
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType

WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND
_STDLIB_DIRECTORY = os.path.dirname(os.__file__)  # noqa: PTH120
_accesses: dict = {}  # (access_type, name) in the order of their first occurrence


def pop_accesses() -> list:
    """Return the `(access_type, name)` pairs since the last call. The type is "write" or an `AccessType`."""
    accesses = list(_accesses)
    _accesses.clear()
    return accesses


def install_hooks() -> None:
    """Start recording accesses, for the rest of the process's life."""
    sys.addaudithook(_handle_audit_event)
    _wrap_method(importlib.machinery.SourceFileLoader, "exec_module", _wrap_hdf5)
    _wrap_method(os, "stat", lambda path, **options: _add_access("existence", path))
    _wrap_method(type(os.environ), "__getitem__", lambda environment, key: _add_access("variable", key))


def _wrap_hdf5(loader: object, module: ModuleType) -> None:
    def add_file(self: object, name: object, mode: object = "r", *arguments: object, **options: object) -> None:
        _add_access("write" if mode in ("w", "w-", "x") else "content", name)

    if module.__name__ == "h5py" and hasattr(module, "File"):
        _wrap_method(module.File, "__init__", add_file)


def _wrap_method(owner: object, attribute: str, observe: Callable) -> None:
    """Call `observe` with the arguments of each call, after it has returned or raised."""
    function = getattr(owner, attribute)

    @functools.wraps(function)
    def call_and_observe(*arguments: object, **options: object) -> object:
        try:
            return function(*arguments, **options)
        finally:
            observe(*arguments, **options)

    setattr(owner, attribute, call_and_observe)


def _handle_audit_event(event: str, arguments: tuple) -> None:
    if event == "open":
        _add_access("write" if arguments[2] & WRITE_FLAGS else "content", arguments[0])
    elif event in ("os.listdir", "os.scandir"):
        _add_access("listing", arguments[0] or ".")


def _add_access(access_type: str, name: object) -> None:
    if not isinstance(name, (str, bytes, os.PathLike)):
        return
    frame = inspect.currentframe()
    while frame:
        file_name = frame.f_code.co_filename
        if "importlib" in file_name or file_name.endswith("linecache.py"):
            return
        is_library = "-packages" in file_name
        if is_library and access_type == "variable":
            return
        if not (is_library or file_name == __file__ or file_name.startswith((_STDLIB_DIRECTORY, "<frozen"))):
            break
        frame = frame.f_back
    _accesses[access_type, os.fsdecode(name)] = None
