"""The per-user cache of compiled code, fonts and weights, with a fallback for a read-only home directory."""

import functools
import os
import stat
import sys
from pathlib import Path


def get_user_cache_directory() -> Path:
    """Return the directory for files that all workspaces share. It may not exist yet."""
    cache_home = _get_cache_home()
    return cache_home / "nilmbench" if _is_writable(cache_home) else _create_fallback_directory()


def redirect_library_caches() -> None:
    """Point library caches at a writable directory if the home directory is read-only, as in many containers.

    Call it before importing them. Otherwise Numba fails, and Matplotlib warns and lists the fonts in each process.
    """
    cache_home = _get_cache_home()
    if _is_writable(cache_home):
        return
    cache_directory = get_user_cache_directory()
    os.environ.setdefault("MPLCONFIGDIR", str(cache_directory / "matplotlib"))
    if not os.path.lexists(cache_home / "huggingface"):
        os.environ.setdefault("HF_HOME", str(cache_directory / "huggingface"))
    if not _is_writable(Path(__file__).parents[1]):
        os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_directory / "numba"))
        if "numba" in sys.modules:
            sys.modules["numba"].core.config.reload_config()


def _get_cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (Path's may raise)


def _is_writable(path: Path) -> bool:
    ancestor = next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))
    return path.is_absolute() and os.access(ancestor, os.W_OK) and ancestor.is_dir()


@functools.cache
def _create_fallback_directory() -> Path:
    """It must be private to the user, because Numba executes the files in it."""
    import tempfile

    path = Path(tempfile.gettempdir(), f"nilmbench-{os.getuid()}")
    if not os.path.lexists(path):
        path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    is_private = status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700
    return path if is_private else Path(tempfile.mkdtemp(prefix="nilmbench-"))
