"""Classify a module by its origin: the runtime (Python or nilmbench), an installed library, or the user's code."""

import importlib.machinery
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from nilmbench.core.hashing import LIBRARIES, PACKAGE_DIRECTORY, get_library_version, hash_file_cached, hash_json

STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib"))
# Hashed by version: they are too large to read on every sweep, and are not edited in place.
VERSIONED_LIBRARIES = LIBRARIES | {name: (name,) for name in ("torch", "pandas")}
CODE_SUFFIXES = {".py", *(f".{suffix.rpartition('.')[2]}" for suffix in importlib.machinery.EXTENSION_SUFFIXES)}
MAIN_MODULES = ("__main__", "__mp_main__")


def is_user_file(file: object) -> bool:
    """Return whether `file` is an absolute path outside the standard library, nilmbench and installed packages."""
    if not isinstance(file, str | Path):
        return False
    path = Path(file)
    if not path.is_absolute() or "site-packages" in path.parts or "dist-packages" in path.parts:
        return False
    return not (path.is_relative_to(STDLIB_DIRECTORY) or path.is_relative_to(PACKAGE_DIRECTORY))


def is_runtime_module(module: str) -> bool:
    """Return whether `module` is Python's, nilmbench's or the running script. These are never resolved to files."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package == PACKAGE_DIRECTORY.name or package in MAIN_MODULES


def find_module_paths(module: str, roots: Sequence[Path] = (), roots_only: bool = False) -> list[Path]:
    """Return the file or the package directories that `import module` would read, without running any code.

    Args:
        module: A top-level module name.
        roots: Directories to search before `sys.path`.
        roots_only: Whether to search nothing but `roots`.
    """
    for root in roots:
        if (root / module / "__init__.py").is_file():
            return [root / module]
        if (root / f"{module}.py").is_file():
            return [root / f"{module}.py"]
    spec = None if roots_only else _find_module_spec(module)
    if spec and spec.has_location and spec.origin and not spec.submodule_search_locations:
        return [Path(spec.origin).absolute()]
    directories = []
    if not (spec and spec.has_location):  # a namespace package
        directories += [root / module for root in roots if (root / module).is_dir()]
    if spec:
        directories += [Path(location).absolute() for location in spec.submodule_search_locations or ()]
    return list(dict.fromkeys(directories))


def _find_module_spec(module: str) -> importlib.machinery.ModuleSpec | None:
    for finder in sys.meta_path:
        if not getattr(finder, "is_bundle_finder", False) and (spec := finder.find_spec(module, None)):
            return spec
    return None


def hash_library(module: str) -> str:
    """Hash an installed top-level module by its files, or by its version if it is in VERSIONED_LIBRARIES.

    Users often reinstall their own package under the same version number.
    """
    if module in VERSIONED_LIBRARIES:
        return hash_json([get_library_version(name) for name in VERSIONED_LIBRARIES[module]])
    code_paths = []
    for module_path in find_module_paths(module):
        code_paths += [path for path in (module_path, *module_path.rglob("*")) if path.suffix in CODE_SUFFIXES]
    return hash_json([hash_file_cached(path) for path in sorted(code_paths) if path.is_file()])
