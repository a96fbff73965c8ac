"""Load, hash and serialize the user's models and metrics, so that a worker needs none of the user's files."""

import annotationlib
import contextlib
import dataclasses
import importlib
import io
import operator
import pickle
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json
from nilmbench.plugins.import_graph import collect_imported_sources
from nilmbench.plugins.module_origins import MAIN_MODULES, VERSIONED_LIBRARIES, is_runtime_module, is_user_file
from nilmbench.plugins.object_hash import ObjectHasher, is_user_module
from nilmbench.plugins.source_importer import SourceBundle, get_import_root

PICKLE_SUFFIX = ".pickle"
MAX_LABEL_LENGTH = 200


@dataclasses.dataclass(frozen=True, repr=False)
class PackedObject:
    """A class, a function or any other value, with the source files that it needs."""

    label: str
    key: str  # a hash of all of its code and data
    sources: SourceBundle
    reference: str = ""  # `module:name`, if it is importable
    payload: bytes = b""  # its pickle otherwise

    def __repr__(self) -> str:
        return self.label

    def load(self) -> Any:
        """Import or unpickle the value. Call this, and use the result, inside `sources.install_importer()`."""
        if not self.reference:
            return pickle.loads(self.payload)
        module, colon, attribute = self.reference.partition(":")
        if not colon:
            return pkgutil.resolve_name(module)
        return operator.attrgetter(attribute)(importlib.import_module(module))


def load_user_object(use: object, description: str) -> tuple[Any, PackedObject]:
    """Return a user's object and its packed form.

    Args:
        use: `file.py:name`, `package.Name`, the path of a pickle, or the object itself.
        description: "model" or "metric", for error messages.

    Raises:
        NilmbenchError: It cannot be imported or pickled.
    """
    if not isinstance(use, str):
        return use, pack_object(use)
    if use.endswith(".py"):
        raise NilmbenchError(
            f"'{use}' names a file but no {description} in it. Append its name, as in "
            f"{Path(use).name}:My{description.title()}."
        )
    with wrap_user_errors(f"the {description} {use}"):
        return _load_pickle(Path(use)) if use.endswith(PICKLE_SUFFIX) else _load_by_reference(use)


@contextlib.contextmanager
def wrap_user_errors(description: str) -> Iterator[None]:
    """Convert any exception to the NilmbenchError "Cannot load `description`", with the user's file and line."""
    try:
        yield
    except NilmbenchError:
        raise
    except (Exception, SystemExit) as error:  # the user's file may raise anything
        user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
        location = f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})" if user_frames else ""
        raise NilmbenchError(f"Cannot load {description}{location}: {type(error).__name__}: {error}") from None


def get_module_name(file: Path) -> tuple[str, Path]:
    """Return the qualified module name of `file`, and the directory from which that name is imported.

    Raises:
        OSError: `file` does not exist.
        NilmbenchError: Its name has a dot, or shadows a module of Python or nilmbench.
    """
    file.stat()
    root = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
    name = _to_module_name(file, root)
    if is_runtime_module(name) or "." in file.stem:
        raise NilmbenchError(
            f"{file} cannot be imported as {name}. Rename it: the name must have no dot, and must not shadow a module "
            "of Python or nilmbench."
        )
    return name, root


def locate_object(use: str) -> tuple[str, list[str], list[Path]]:
    """Return the import reference of `use`, the modules that may define it, and the directories to search first."""
    file, _, attribute = use.rpartition(":")
    if file.endswith(".py"):
        module, root = get_module_name(Path(file))
        return f"{module}:{attribute}", [module], [root]
    parts = use.partition(":")[0].split(".")
    return use, [".".join(parts[: index + 1]) for index in range(len(parts))], []


def collect_importable_sources(names: Sequence[str], roots: Sequence[Path]) -> SourceBundle:
    """Like `collect_imported_sources`, but import the user's modules, and also search what they add to `sys.path`."""
    sources = collect_imported_sources(names, roots)
    original_path = list(sys.path)
    original_modules = set(sys.modules)
    try:
        with sources.record_dependencies():
            for name in names:
                if name in sources.modules:
                    importlib.import_module(name)
            if sys.path == original_path:
                return sources
            added_roots = [Path(entry).resolve() for entry in sys.path if entry not in original_path]
            extended_sources = collect_imported_sources(names, [*roots, *added_roots])
    finally:
        sys.path[:] = original_path
    for name in extended_sources.modules.keys() - original_modules:
        sys.modules.pop(name, None)
    return extended_sources


def is_pickled(value: object) -> bool:
    """Return whether `value` is `{use: FILE.pickle}`, which a sweep's config.yaml has for a non-YAML parameter."""
    return isinstance(value, dict) and list(value) == ["use"] and str(value["use"]).endswith(PICKLE_SUFFIX)


def pack_object(value: object, roots: Sequence[Path] = ()) -> PackedObject:
    """Pickle `value` with its code as it is in memory, since its files may have been edited after the import.

    The files are bundled too, for the imports inside its functions. `roots` are searched for them first.

    Raises:
        NilmbenchError: `value` cannot be pickled.
    """
    label = _format_label(value)
    try:
        hasher = ObjectHasher(value)
        user_modules = [sys.modules[name] for name in hasher.modules if name in sys.modules and is_user_module(name)]
        payload = _serialize_by_value(value, [module for module in user_modules if module.__name__ not in MAIN_MODULES])
    except Exception as error:
        raise NilmbenchError(f"{label} cannot be sent to the workers: {error}. Name it as file.py:name.") from None
    import_roots = list(roots)
    for module in user_modules:
        file = getattr(module, "__file__", None)
        if file and not is_runtime_module(module.__name__):
            import_roots.append(get_import_root(module.__name__, Path(file)))
    sources = collect_imported_sources(hasher.modules, list(dict.fromkeys(import_roots)))
    main_hashes = {name: ObjectHasher(definition).key for name, definition in hasher.main_definitions.items()}
    sources |= SourceBundle(libraries=main_hashes)
    sources = _add_user_package(sources, getattr(value, "__module__", None) or "")
    key = hash_json(hasher.key, sources.key)
    return PackedObject(label, key, sources, payload=_replace_class_ids(payload, key))


def _format_label(value: object) -> str:
    single_line = " ".join(str(getattr(value, "__name__", None) or value).split())
    return re.sub(r" at 0x\w+", "", single_line)[:MAX_LABEL_LENGTH]


def _to_module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _load_by_reference(use: str) -> tuple[object, PackedObject]:
    reference, names, roots = locate_object(use)
    sources = _add_user_package(collect_importable_sources(names, roots), names[0])
    packed = PackedObject(use, hash_json(reference, sources.key), sources, reference)
    with sources.record_dependencies():
        value = packed.load()
    if sources.modules:
        return value, packed
    # It belongs to a library or the running script, so no source file determines its content.
    hasher = ObjectHasher(value)
    if "__main__" in hasher.modules:
        return value, pack_object(value)
    return value, dataclasses.replace(packed, key=hash_json(packed.key, hasher.key))


def _load_pickle(file: Path) -> tuple[object, PackedObject]:
    """A sweep directory stores a pickle next to the source files that it needs."""
    root = file.parent
    sources = collect_imported_sources([_to_module_name(path, root) for path in root.rglob("*.py")], [root])
    with sources.record_dependencies():
        value = pickle.loads(file.read_bytes())
        return value, pack_object(value, [root])


def _add_user_package(sources: SourceBundle, module: str) -> SourceBundle:
    """Count the installed package that defines a model as the user's code, unless it is a framework."""
    package = module.partition(".")[0]
    if package not in sources.libraries or package in VERSIONED_LIBRARIES:
        return sources
    return sources | SourceBundle(user_packages=frozenset([package]))


def _serialize_by_value(value: object, modules: Sequence[ModuleType]) -> bytes:
    registered_names = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in registered_names:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        buffer = io.BytesIO()
        _LazyAnnotationPickler(buffer).dump(value)
        return buffer.getvalue()


class _LazyAnnotationPickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        try:
            return super().reducer_override(value)
        except NameError:  # cloudpickle evaluates annotations, which may name what only a type checker imports
            value.__annotations__ = annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
            return super().reducer_override(value)


def _replace_class_ids(payload: bytes, key: str) -> bytes:
    """Derive the ids of pickled classes from `key`, so that each version of the code loads as a distinct class.

    cloudpickle gives each class a random id, and on loading overwrites the class with that id. In a serial sweep that
    would be the user's original class.
    """
    tracked_ids = [class_id.encode() for class_id in list(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID)]
    pickled_ids = sorted((class_id for class_id in tracked_ids if class_id in payload), key=payload.index)
    for index, class_id in enumerate(pickled_ids):
        payload = payload.replace(class_id, hash_json(key, index).encode())
    return payload
