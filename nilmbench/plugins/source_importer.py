"""Import the user's modules from source text that is sent with each trial.

The code that runs on any node is therefore the code that was hashed, even if the files have changed since.
"""

import contextlib
import dataclasses
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json
from nilmbench.execution.access_monitor import record_accesses
from nilmbench.execution.file_dependencies import FileDependencies, is_unchanged
from nilmbench.plugins.module_origins import VERSIONED_LIBRARIES

# They cache no file content between calls. A script's definitions are unpickled for each trial.
STATELESS_LIBRARIES = {*VERSIONED_LIBRARIES, "h5py", "joblib", "pyarrow", "safetensors", "yaml", "__main__"}


@dataclasses.dataclass(frozen=True)
class SourceModule:
    """The source text of one user module."""

    file: Path  # where it was read, for tracebacks and `__file__`
    text: bytes | None  # None for a namespace package

    @property
    def is_package(self) -> bool:
        return self.text is None or self.file.name == "__init__.py"


@dataclasses.dataclass(frozen=True)
class SourceBundle:
    """The user's modules by qualified name, and hashes of the libraries that they import. `|` merges bundles."""

    modules: Mapping[str, SourceModule] = dataclasses.field(default_factory=dict)
    libraries: Mapping[str, str] = dataclasses.field(default_factory=dict)  # hashes of code that is not bundled
    user_packages: frozenset[str] = frozenset()  # installed packages that define the model

    def __or__(self, other: SourceBundle) -> SourceBundle:
        for name in self.modules.keys() & other.modules.keys():
            first, second = self.modules[name], other.modules[name]
            if first.text != second.text:
                raise NilmbenchError(f"One model needs two modules called {name}: {first.file} and {second.file}.")
        modules = {**self.modules, **other.modules}
        libraries = {**self.libraries, **other.libraries}
        return SourceBundle(modules, libraries, self.user_packages | other.user_packages)

    def get_module_path(self, name: str) -> str:
        """Return the path of the module `name`, relative to its import root."""
        return name.replace(".", "/") + ("/__init__.py" if self.modules[name].is_package else ".py")

    @property
    def files(self) -> dict[str, bytes]:
        """The source text of each module, by its path relative to the import root."""
        return {self.get_module_path(name): source.text or b"" for name, source in sorted(self.modules.items())}

    @property
    def hashes(self) -> dict[str, str]:
        """A hash of each of `files` that ignores line endings, which Git may convert on checkout."""
        return {path: xxhash.xxh3_128_hexdigest(text.replace(b"\r\n", b"\n")) for path, text in self.files.items()}

    @functools.cached_property
    def key(self) -> str:
        """A hash of all modules and libraries."""
        return hash_json(self.hashes, self.libraries)

    @property
    def _finder(self) -> _BundleFinder:
        return _get_finder(self.key, tuple(str(source.file) for source in self.modules.values()))

    @contextlib.contextmanager
    def record_dependencies(self, model_key: str | None = None) -> Iterator[FileDependencies]:
        """Like `install_importer`, and record the files and environment variables that the code uses.

        A module may cache what it has read, so the dependencies accumulate for as long as the modules stay loaded. They
        are loaded again when a dependency has changed, and for another `model_key`, whose inputs may differ.
        """
        finder = self._finder
        if finder in sys.meta_path:
            yield finder.dependencies
            return
        if not (self.modules or self.libraries):  # it runs in another Python, or uses the standard library alone
            dependencies = FileDependencies()
            with record_accesses(dependencies):
                yield dependencies
            return
        fingerprints = finder.dependencies.collect_fingerprints()
        is_other_model = bool(fingerprints) and model_key != finder.model_key
        if finder.ran_unrecorded or is_other_model or not is_unchanged(fingerprints):
            finder.loaded_modules = {}
            if self._has_stateful_libraries():
                finder.dependencies.expire_fingerprints()
            else:
                finder.dependencies = FileDependencies()
        finder.model_key = model_key
        try:
            with self.install_importer(), record_accesses(finder.dependencies, self.user_packages):
                yield finder.dependencies
        finally:
            finder.ran_unrecorded = False

    def _has_stateful_libraries(self) -> bool:
        """Installed packages are never reloaded, so a later trial can use a file without reading it again."""
        return any(name.partition(".")[0] not in STATELESS_LIBRARIES for name in self.libraries)

    @contextlib.contextmanager
    def install_importer(self) -> Iterator[None]:
        """Import these modules from their text inside the block. Modules of the same names are restored on exit."""
        finder = self._finder
        if not (self.modules or self.libraries) or finder in sys.meta_path:
            yield
            return
        finder.modules = self.modules
        finder.ran_unrecorded = True
        shadowed_modules = {name: sys.modules.pop(name) for name in self.modules if name in sys.modules}
        sys.modules.update(finder.loaded_modules)
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            finder.loaded_modules = {name: sys.modules.pop(name) for name in self.modules if name in sys.modules}
            sys.modules.update(shadowed_modules)


class _BundleFinder(importlib.abc.MetaPathFinder):
    """Finds one bundle's modules, and caches them between imports."""

    is_bundle_finder = True  # `find_module_paths` skips it

    def __init__(self) -> None:
        self.modules: Mapping[str, SourceModule] = {}
        self.loaded_modules: dict[str, types.ModuleType] = {}
        self.dependencies = FileDependencies()
        self.model_key: str | None = None  # of the last recording
        self.ran_unrecorded = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        source = self.modules.get(name)
        if source is None:
            self._reject_unbundled_sibling(name, path)
            return None
        file = source.file / "__init__.py" if source.text is None else source.file
        locations = [str(file.parent)] if source.is_package else None
        loader = _SourceTextLoader(name, str(file), source.text or b"")
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=locations)

    def _reject_unbundled_sibling(self, name: str, path: Sequence[str] | None) -> None:
        """It would run without being part of the cache key, so an edit to it would return stale scores."""
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.origin and spec.origin.endswith(".py")):
            return
        roots = {
            get_import_root(module, source.file) for module, source in self.modules.items() if source.text is not None
        }
        if get_import_root(name, Path(spec.origin)) in roots:
            raise ImportError(f"{spec.origin} is imported under a computed name. Add `import {name}` to the model.")


class _SourceTextLoader(importlib.machinery.SourceFileLoader):
    """Bypasses the bytecode cache, which misses an edit that preserves a file's size and mtime in seconds."""

    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self.text = text

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.text, self.path)


@functools.lru_cache(maxsize=32)
def _get_finder(key: str, files: tuple[str, ...]) -> _BundleFinder:
    """Cached, so that each version of the code is executed once per process, like any module."""
    return _BundleFinder()


def get_import_root(module: str, file: Path) -> Path:
    """Return the `sys.path` entry from which `file` is imported as `module`."""
    depth = module.count(".")
    if file.name == "__init__.py":
        depth += 1
    return file.parents[min(depth, len(file.parents) - 1)]
