"""Collect the user's source files that some modules can import, at module level or inside a function."""

import ast
import importlib.machinery
import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_file_cached
from nilmbench.plugins.module_origins import find_module_paths, hash_library, is_runtime_module, is_user_file
from nilmbench.plugins.source_importer import SourceBundle, SourceModule

MAX_MODULE_COUNT = 5000
MAX_LITERAL_LENGTH = 200
DYNAMIC_IMPORT_PATTERN = re.compile(rb"import_module|__import__|resolve_name")


def collect_imported_sources(names: Iterable[str], roots: Sequence[Path], roots_only: bool = False) -> SourceBundle:
    """Return the modules `names` and their transitive imports, by static analysis.

    Args:
        names: Qualified module names. A name that is no module is ignored.
        roots: Directories to search before `sys.path`.
        roots_only: Whether to search nothing but `roots`.

    Raises:
        NilmbenchError: There are more than MAX_MODULE_COUNT user modules.
    """
    modules: dict[str, SourceModule] = {}
    library_hashes: dict[str, str] = {}
    package_paths: dict[str, list[Path]] = {}
    pending_names = list(names)
    visited_names = set()
    while pending_names:
        name = pending_names.pop()
        if name in visited_names or is_runtime_module(name) or not _is_module_name(name):
            continue
        visited_names.add(name)
        package, *submodules = name.split(".")
        if package not in package_paths:
            package_paths[package] = find_module_paths(package, roots, roots_only)
            if package_paths[package] and not is_user_file(package_paths[package][0]):
                library_hashes[package] = hash_library(package)
        path = None if package in library_hashes else _find_module_file(package_paths[package], submodules)
        if path and (path.is_dir() or path.suffix == ".py"):
            modules[name] = SourceModule(path, None if path.is_dir() else path.read_bytes())
            pending_names += [name.rpartition(".")[0], *_iter_imports(name, modules[name])]
            library_hashes |= _hash_named_scripts(modules[name])
        elif path:  # a compiled extension
            library_hashes[name] = hash_file_cached(path)
        if len(modules) > MAX_MODULE_COUNT:
            raise NilmbenchError(
                f"The model imports over the limit of {MAX_MODULE_COUNT:,} files. Install them as a package."
            )
    return SourceBundle(modules, library_hashes)


def resolve_relative_import(name: str, package: str) -> str:
    """Return the absolute name of the module `name` as imported from `package`, or "" if there is none."""
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return ""


def _is_module_name(name: str) -> bool:
    return all(part and part.isprintable() for part in name.split("."))


def _find_module_file(package_paths: Sequence[Path], submodules: Sequence[str]) -> Path | None:
    suffixes = (*importlib.machinery.EXTENSION_SUFFIXES, ".py")
    for package_path in package_paths:
        path = package_path.joinpath(*submodules)
        for candidate in (path / "__init__.py", *(path.with_name(path.name + suffix) for suffix in suffixes)):
            if candidate.is_file():
                return candidate
        if path.is_dir() or (not submodules and path.is_file()):
            return path
    return None


def _iter_nodes(source: SourceModule) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(source.text or b""))
    except SyntaxError, ValueError:  # reported with its line number if the module is ever imported
        return iter(())


def _iter_string_literals(source: SourceModule) -> Iterator[str]:
    for node in _iter_nodes(source):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < MAX_LITERAL_LENGTH:
            yield node.value


def _iter_imports(name: str, source: SourceModule) -> Iterator[str]:
    package = name if source.is_package else name.rpartition(".")[0]
    for node in _iter_nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_relative_import("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
    if source.text and DYNAMIC_IMPORT_PATTERN.search(source.text):
        yield from _iter_dynamic_import_candidates(package, source)
    if source.is_package and source.text and b"__all__" in source.text:  # `import *` may load submodules
        yield from (f"{name}.{literal}" for literal in _iter_string_literals(source) if literal.isidentifier())


def _iter_dynamic_import_candidates(package: str, source: SourceModule) -> Iterator[str]:
    for literal in _iter_string_literals(source):
        if re.fullmatch(r"\.*\w[\w.]*", literal):
            yield resolve_relative_import(literal, package)
    if package:  # a registry may compute the name of any module in its package
        for path in source.file.parent.rglob("*.py"):
            parts = path.relative_to(source.file.parent).with_suffix("").parts
            yield ".".join([package, *parts]).removesuffix(".__init__")


def _hash_named_scripts(source: SourceModule) -> dict[str, str]:
    """Hash the Python files that `source` names by a relative path, because it may run them."""
    hashes = {}
    for literal in _iter_string_literals(source):
        if literal.endswith(".py") and literal.isprintable() and (source.file.parent / literal).is_file():
            hashes[literal] = hash_file_cached(source.file.parent / literal)
    return hashes
