"""Hashes of files, arrays, JSON values and nilmbench's source code, from which cache keys are built."""

import ast
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The distributions whose version can change a result, by import name.
LIBRARIES = {
    "numpy": ("numpy",),
    "sklearn": ("scikit-learn",),
    "numba": ("numba",),
    "keras": ("keras",),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "matplotlib": ("matplotlib",),
    "scipy": ("scipy",),
}


def hash_json(*values: object) -> str:
    """Return a hash of JSON-serializable values that does not depend on the order of dict keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def hash_arrays(*arrays: np.ndarray) -> list[str]:
    """Return a hash of each array's bytes. Shapes and dtypes are not hashed."""
    return [xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).data) for array in arrays]


def hash_file(path: Path) -> str:
    """Return the XXH3-128 hex digest of the file's content, in bounded memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_file_cached(path: Path) -> str:
    """Return `hash_file(path)`, rereading the file only if its size or ctime has changed."""
    status = path.stat()
    return _hash_file_version(path, status.st_size, status.st_ctime_ns)


@functools.cache
def _hash_file_version(path: Path, size: int, ctime_ns: int) -> str:
    return hash_file(path)


@functools.cache
def hash_module_code(module: str, without: tuple[str, ...] = ()) -> str:
    """Return a hash of a nilmbench module, its transitive imports, and the versions of the LIBRARIES among them.

    Editing or adding a model therefore invalidates no other model's cache entries.

    Args:
        module: The module's qualified name.
        without: Modules that are neither hashed nor searched for imports.
    """
    source_files: dict[str, Path] = {}
    libraries: set[str] = set()
    pending_names = [module]
    while pending_names:
        name = pending_names.pop()
        source_file = _find_source_file(name)
        if source_file is None:
            libraries.update(LIBRARIES.get(name.partition(".")[0], ()))
        elif name not in source_files and name not in without:
            source_files[name] = source_file
            pending_names += _list_imports(source_file)
    file_hashes = {name: _hash_source_file(path) for name, path in source_files.items()}
    return hash_json(file_hashes, {name: get_library_version(name) for name in libraries})


@functools.cache
def hash_package_code() -> str:
    """Return a hash of all of nilmbench's source files and of the versions of LIBRARIES."""
    file_hashes = [_hash_source_file(path) for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))]
    versions = [get_library_version(name) for names in LIBRARIES.values() for name in names]
    return hash_json(file_hashes, versions)


@functools.cache
def get_library_version(library: str) -> str | None:
    """Return the installed version of the distribution `library`, or None if it is not installed."""
    return next((distribution.version for distribution in importlib.metadata.distributions(name=library)), None)


@functools.cache
def _hash_source_file(path: Path) -> str:
    """Read once per process, like the imported module: a later edit does not change the running code."""
    return hash_file(path)


def _find_source_file(module: str) -> Path | None:
    package, *submodules = module.split(".")
    if package != PACKAGE_DIRECTORY.name or not submodules:
        return None
    base_path = PACKAGE_DIRECTORY.joinpath(*submodules)
    return next((path for path in (base_path.with_suffix(".py"), base_path / "__init__.py") if path.is_file()), None)


@functools.cache
def _list_imports(source_file: Path) -> list[str]:
    return list(_iter_imports(ast.parse(source_file.read_bytes())))


def _iter_imports(node: ast.AST) -> Iterator[str]:
    """Include the imports inside functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield node.module
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from _iter_imports(child)
