"""Observes which files and environment variables the user's code uses, without patching any function.

Audit events report what Python opens and lists. `sys.monitoring` reports the rest: `os.stat`, `os.environ`, and the
paths that are passed to libraries whose native code opens them. A call site that takes no path is disabled at its
first call, so training loops run at full speed.
"""

import builtins
import contextlib
import dataclasses
import enum
import functools
import glob
import importlib.machinery
import inspect
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import psutil

from nilmbench.execution.file_dependencies import AccessType, FileDependencies, compute_fingerprint

PACKAGE = Path(__file__).parents[1]
TOOL_ID = 4  # `sys.monitoring` reserves 0, 1, 2 and 5 for debuggers, coverage tools, profilers and optimizers
READER_NAME = re.compile(r"(^|_)(load|read|imread|dataset)(_|$)")
# Set for each trial by nilmbench or Ray, so the driver's values differ from the worker's.
RUNTIME_VARIABLE = re.compile(
    r"_?RAY_\w+|\w+_VISIBLE_DEVICES|\w+_NUM_THREADS|KERAS_BACKEND"
    r"|TF_(NUM_\w+_THREADS|CPP_MIN_LOG_LEVEL|FORCE_GPU_ALLOW_GROWTH)|KMP_(INIT_AT_FORK|DUPLICATE_LIB_OK)"
    r"|TUNE_ORIG_WORKING_DIR|SPT_NOENV|PYTHONBREAKPOINT|\w+_VISIBLE_(CORES|MODULES)|(FURIOSA|RBLN)_DEVICES"
)
# Kernel interfaces, and caches of compiled code.
IGNORED_PATH = re.compile(r"^/(proc|sys|dev(?!/shm/))(/|$)|(^|/)__pycache__(/|$)|\.nb[ic]$")
CODE_FILE = re.compile(r"\.(py|pyc|so|dylib)(\.\d+)*$")
# These search `sys.path` or read source code, which is in the model's key.
INTROSPECTION_MODULE = re.compile(r"importlib\.(_bootstrap|metadata)|_frozen_importlib|(linecache|inspect|zipimport)$")
LOOKUP_FUNCTION_IDS = frozenset(map(id, (os.stat, os.lstat, os.access, os.readlink, os.DirEntry.stat)))
METADATA_CALLERS = ("stat", "lstat", "getsize", "getmtime", "getctime")
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
_GET_VARIABLE_CODE = type(os.environ).__getitem__.__code__
_LOAD_SOURCE_CODE = importlib.machinery.SourceFileLoader.get_code.__code__


class FrameOrigin(enum.Enum):
    """On whose behalf a stack frame accesses a file."""

    USER = enum.auto()  # the user's code, directly or through the standard library
    LIBRARY = enum.auto()  # an installed library that the user's code or model called
    INTERNAL = enum.auto()  # nilmbench, the import system, or a library while it is imported


@dataclasses.dataclass(frozen=True)
class _Recording:
    dependencies: FileDependencies
    user_packages: Collection[str]
    working_directory: Path


@dataclasses.dataclass(frozen=True)
class _FileState:
    path: str
    size: int | None
    fingerprint: str | None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_handling_event = False
        self.states_before_call: dict[int, _FileState] = {}  # by the calling frame's id, as native calls can nest
        self.files_before_call: frozenset[str] = frozenset()


_recordings: list[_Recording] = []
_thread_state = _ThreadState()


@contextlib.contextmanager
def record_accesses(dependencies: FileDependencies, user_packages: Collection[str] = ()) -> Iterator[None]:
    """Add the accesses of all threads to `dependencies` for the duration of the block.

    Args:
        dependencies: Receives the accesses. In nested blocks, only the innermost one does.
        user_packages: Installed top-level packages that count as the user's code.
    """
    _install_hooks()
    events = sys.monitoring.events
    _recordings.append(_Recording(dependencies, user_packages, Path.cwd()))
    sys.monitoring.set_events(TOOL_ID, events.CALL | events.PY_START)
    try:
        yield
    finally:
        _recordings.pop()
        if not _recordings:
            sys.monitoring.set_events(TOOL_ID, events.NO_EVENTS)


def add_access(kind: str, name: str) -> None:
    """Add an access to the current recording, if any, whichever process made it. `kind` is a `Kind` or "write"."""
    if not _recordings:
        return
    dependencies = _recordings[-1].dependencies
    if kind == AccessType.VARIABLE:
        if not RUNTIME_VARIABLE.fullmatch(name):
            dependencies.add_variable(name)
    elif path := _normalize_path(name):
        if kind == "write":
            dependencies.add_write(path)
        elif kind != AccessType.CONTENT or not Path(path).is_dir():
            dependencies.add_access(AccessType(kind), path)


@functools.cache
def _install_hooks() -> None:
    """An audit hook cannot be removed, so it is added at the first recording rather than on import."""
    sys.addaudithook(_handle_audit_event)
    events = sys.monitoring.events
    sys.monitoring.use_tool_id(TOOL_ID, PACKAGE.name)
    sys.monitoring.register_callback(TOOL_ID, events.PY_START, _handle_function_start)
    sys.monitoring.register_callback(TOOL_ID, events.CALL, _handle_call)
    sys.monitoring.register_callback(TOOL_ID, events.C_RETURN, functools.partial(_handle_native_return, False))
    sys.monitoring.register_callback(TOOL_ID, events.C_RAISE, functools.partial(_handle_native_return, True))


def _call_handler(handler: Callable[..., None], *arguments: object) -> None:
    """Call `handler(frame, *arguments)` with the frame that caused the event. Its own file accesses are no events."""
    if not _recordings or _thread_state.is_handling_event:
        return
    _thread_state.is_handling_event = True
    try:
        frame = inspect.currentframe()
        while frame and frame.f_globals is globals():
            frame = frame.f_back
        if frame:
            handler(frame, *arguments)
    finally:
        _thread_state.is_handling_event = False


def _handle_audit_event(event: str, arguments: tuple[object, ...]) -> None:
    if _recordings and event in AUDIT_HANDLERS:
        _call_handler(AUDIT_HANDLERS[event], *arguments)


def _handle_function_start(code: CodeType, offset: int) -> object:
    if code is _GET_VARIABLE_CODE:
        _call_handler(_record_variable)
    elif code is _LOAD_SOURCE_CODE:
        _call_handler(_record_source_file)
    elif READER_NAME.search(code.co_name) and code.co_argcount and _is_installed(code.co_filename):
        _call_handler(_record_reader_argument)
    else:
        return sys.monitoring.DISABLE
    return None


def _handle_call(code: CodeType, offset: int, callee: object, first_argument: object) -> object:
    if id(callee) in LOOKUP_FUNCTION_IDS:
        _call_handler(_record_lookup, callee, first_argument)
    elif _is_arrow_filesystem_read(callee, first_argument):
        _call_handler(_save_open_files)
    elif not _is_path(first_argument) or _get_package(callee) in ("builtins", ""):
        return sys.monitoring.DISABLE
    elif _is_native_library_call(callee):
        _call_handler(_save_file_state, first_argument)
    elif _get_package(callee) in sys.stdlib_module_names and not _is_user_file(code.co_filename):
        return sys.monitoring.DISABLE
    return None


def _handle_native_return(
    has_raised: bool, code: CodeType, offset: int, callee: object, first_argument: object
) -> None:
    if _is_arrow_filesystem_read(callee, first_argument):
        _call_handler(_record_new_open_files)
    elif _is_path(first_argument) and _is_native_library_call(callee):
        _call_handler(_record_native_access, has_raised)


def _is_path(value: object) -> bool:
    # Not `isinstance`, which would run the `__class__` property of a lazy proxy.
    return issubclass(type(value), str | os.PathLike)


def _get_package(callee: object) -> str:
    module = getattr(callee, "__module__", None)
    if module == "builtins" and isinstance(callee, type) and getattr(builtins, callee.__name__, None) is not callee:
        return callee.__name__  # a Rust class, such as `safe_open`, has this module by default
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_native_library_call(callee: object) -> bool:
    """A library's class or compiled function, such as `h5py.File`, `safe_open` or `pyarrow.memory_map`."""
    package = _get_package(callee)
    return type(callee) is not FunctionType and package not in ("", PACKAGE.name) and not _is_stdlib(package)


def _is_arrow_filesystem_read(callee: object, first_argument: object) -> bool:
    """The path is this method's second argument, which `sys.monitoring` does not report."""
    if type(first_argument).__name__ not in ("LocalFileSystem", "SubTreeFileSystem"):
        return False
    return getattr(callee, "__name__", "").startswith("open_input")


def _is_stdlib(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def _is_user_file(path: str) -> bool:
    return not (_is_installed(path) or path.startswith((_STDLIB_DIRECTORY, f"{PACKAGE}/", "<frozen")))


def _iter_frames(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    while frame:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def _find_origin(innermost_frame: FrameType) -> FrameOrigin:
    is_in_library = False
    for module, frame in _iter_frames(innermost_frame):
        package = module.partition(".")[0]
        if INTROSPECTION_MODULE.match(module):
            return FrameOrigin.INTERNAL
        if package == PACKAGE.name:
            return FrameOrigin.LIBRARY if is_in_library else FrameOrigin.INTERNAL
        if _is_stdlib(module):
            continue
        if package in _recordings[-1].user_packages or not _is_installed(frame.f_code.co_filename):
            return FrameOrigin.LIBRARY if is_in_library else FrameOrigin.USER
        is_in_library = True
    return FrameOrigin.LIBRARY  # a thread pool that runs a library's function


def _is_inside_glob(innermost_frame: FrameType) -> bool:
    """A glob depends on its matches, not on the other files of the directories that it lists."""
    for module, _ in _iter_frames(innermost_frame):
        if module == "glob" or not _is_stdlib(module):
            return module == "glob"
    return False


def _normalize_path(value: Any) -> str | None:
    """Return the path as the driver can check it, or None if `value` is no path or cannot be a dependency."""
    try:
        path = os.fsdecode(value)
    except TypeError:  # a file descriptor or a file object
        return None
    if not path or "://" in path or "\n" in path or "\0" in path or IGNORED_PATH.search(path):
        return None
    if CODE_FILE.search(path) and not _is_user_file(path):
        return None
    return path if Path.cwd() == _recordings[-1].working_directory else str(Path(path).absolute())


def _record_access(frame: FrameType, kind: AccessType, value: object) -> None:
    if (path := _normalize_path(value)) and _find_origin(frame) is not FrameOrigin.INTERNAL:
        _recordings[-1].dependencies.add_access(kind, path)


def _record_write(frame: FrameType, value: object, *ignored: object) -> None:
    if path := _normalize_path(value):
        _recordings[-1].dependencies.add_write(path)


def _record_rename(frame: FrameType, source: object, destination: object, *directory_descriptors: int) -> None:
    _record_write(frame, source)
    _record_write(frame, destination)


def _record_open(frame: FrameType, value: object, mode: str | None, flags: int) -> None:
    if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND):
        _record_write(frame, value)
    elif (path := _normalize_path(value)) and not os.path.isdir(path):  # noqa: PTH112
        _record_access(frame, AccessType.CONTENT, path)
        if flags & os.O_CREAT:
            _record_write(frame, path)


def _record_lookup(frame: FrameType, function: object, value: object) -> None:
    if _is_inside_glob(frame):
        return
    _record_access(frame, AccessType.EXISTENCE, value)
    # `exists` and `isfile` discard the size and the times; these callers return them.
    returns_status = frame.f_code.co_name in METADATA_CALLERS or _is_user_file(frame.f_code.co_filename)
    if returns_status and function not in (os.access, os.readlink) and _find_origin(frame) is FrameOrigin.USER:
        _record_access(frame, AccessType.METADATA, value)


def _record_listing(frame: FrameType, value: object) -> None:
    if not _is_inside_glob(frame):
        _record_access(frame, AccessType.LISTING, "." if value is None else value)


def _record_glob(frame: FrameType, pattern: str, recursive: bool, root_directory: str | None, *ignored: object) -> None:
    _record_path_glob(frame, root_directory or "", pattern)


def _record_path_glob(frame: FrameType, directory: str, pattern: str) -> None:
    _record_access(frame, AccessType.GLOB, Path(glob.escape(os.fsdecode(directory)), os.fsdecode(pattern)))


def _record_existing_file(frame: FrameType, value: object) -> None:
    if (path := _normalize_path(value)) and os.path.isfile(path):  # noqa: PTH113
        _record_access(frame, AccessType.CONTENT, path)


def _record_command(frame: FrameType, executable: object, arguments: list[str], *ignored: object) -> None:
    """A subprocess is not observed, but the files on its command line are."""
    if _find_origin(frame) is FrameOrigin.USER:
        for argument in map(os.fsdecode, arguments):
            for word in (argument, *re.split(r"[\s=<'\"]+", argument)):
                _record_existing_file(frame, word)


def _record_variable(frame: FrameType) -> None:
    key = frame.f_locals["key"]
    if isinstance(key, str | bytes) and _find_origin(frame) is FrameOrigin.USER:
        add_access(AccessType.VARIABLE, os.fsdecode(key))


def _record_source_file(frame: FrameType) -> None:
    """A module that is loaded by its path. With valid bytecode, Python would not open the file."""
    if path := _normalize_path(getattr(frame.f_locals["self"], "path", None)):
        _recordings[-1].dependencies.add_access(AccessType.CONTENT, path)


def _record_reader_argument(frame: FrameType) -> None:
    """The first argument of a library function such as `read_table`, `load_model` or `dataset`."""
    code = frame.f_code
    names = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
    argument: Any = frame.f_locals.get(names[0]) if names else None
    for value in argument if type(argument) in (list, tuple) else [argument]:
        if not _is_path(value):
            return
        if (path := _normalize_path(value)) and path.strip("./") and (os.path.lexists(path) or _has_path_syntax(path)):
            _record_access(frame, AccessType.CONTENT, path)


def _has_path_syntax(text: str) -> bool:
    return "/" in text or re.search(r"\w\.\w+$", text) is not None


def _get_size(path: str) -> int | None:
    try:
        return Path(path).stat().st_size
    except OSError:
        return None


def _save_file_state(frame: FrameType, value: object) -> None:
    """Hash the file before the call, because HDF5 marks a file that is open for updating."""
    if (path := _normalize_path(value)) and _find_origin(frame) is not FrameOrigin.INTERNAL:
        fingerprint = compute_fingerprint(AccessType.CONTENT, path) if os.path.isfile(path) else None  # noqa: PTH113
        _thread_state.states_before_call[id(frame)] = _FileState(path, _get_size(path), fingerprint)


def _record_native_access(frame: FrameType, has_raised: bool) -> None:
    """The mode is not reported, but opening a file for writing creates or truncates it."""
    if not (before := _thread_state.states_before_call.pop(id(frame), None)):
        return
    dependencies = _recordings[-1].dependencies
    if _get_size(before.path) != before.size:
        dependencies.add_write(before.path)
    elif before.fingerprint or (before.size is None and has_raised):
        dependencies.add_access(AccessType.CONTENT, before.path, before.fingerprint)


def _list_open_files() -> frozenset[str]:
    return frozenset(file.path for file in psutil.Process().open_files())


def _save_open_files(frame: FrameType) -> None:
    _thread_state.files_before_call = _list_open_files()


def _record_new_open_files(frame: FrameType) -> None:
    for path in _list_open_files() - _thread_state.files_before_call:
        _record_access(frame, AccessType.CONTENT, path)


AUDIT_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _record_open,
    "os.listdir": _record_listing,
    "os.scandir": _record_listing,
    "glob.glob/2": _record_glob,
    "pathlib.Path.glob": _record_path_glob,
    "os.remove": _record_write,
    "os.rename": _record_rename,
    "tempfile.mkdtemp": _record_write,
    "sqlite3.connect": _record_existing_file,
    "ctypes.dlopen": _record_existing_file,
    "subprocess.Popen": _record_command,
}
