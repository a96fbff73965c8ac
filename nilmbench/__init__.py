"""Distributed benchmarks for non-intrusive load monitoring. docs/python.md describes these calls."""

import importlib
from typing import TYPE_CHECKING

from nilmbench.core.errors import NilmbenchError, check_platform
from nilmbench.core.user_cache import redirect_library_caches
from nilmbench.version import __version__

if TYPE_CHECKING:
    from nilmbench.api.convert import convert
    from nilmbench.api.datasets import datasets
    from nilmbench.api.download import download
    from nilmbench.api.export import export
    from nilmbench.api.load import load
    from nilmbench.api.load_model import load_model
    from nilmbench.api.plot import plot
    from nilmbench.api.predict import predict
    from nilmbench.api.report import report
    from nilmbench.api.score import score
    from nilmbench.api.sweep import sweep
    from nilmbench.data.simulation import simulate

redirect_library_caches()

__all__ = [
    "NilmbenchError",
    "__version__",
    "convert",
    "datasets",
    "download",
    "export",
    "load",
    "load_model",
    "plot",
    "predict",
    "report",
    "score",
    "simulate",
    "sweep",
]
_MODULES = {
    "convert": "api.convert",
    "datasets": "api.datasets",
    "download": "api.download",
    "export": "api.export",
    "load": "api.load",
    "load_model": "api.load_model",
    "plot": "api.plot",
    "predict": "api.predict",
    "report": "api.report",
    "score": "api.score",
    "simulate": "data.simulation",
    "sweep": "api.sweep",
}


def __getattr__(name: str) -> object:
    """Import each function on first use, so that `--help` starts quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'nilmbench' has no attribute '{name}'")
    check_platform()
    return getattr(importlib.import_module(f"nilmbench.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
