"""Hash any Python value, including its code, to a digest that is the same in every process.

`repr` omits content, and a pickle contains paths, memory addresses and sets in an arbitrary order.
"""

import annotationlib
import dis
import operator
import sys
import types
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from nilmbench.plugins.import_graph import resolve_relative_import
from nilmbench.plugins.module_origins import MAIN_MODULES, is_runtime_module, is_user_file

PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, type(...))
# Bookkeeping that Python and libraries add to a class or a module, which does not affect its behaviour.
IGNORED_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "_abc_impl", "__firstlineno__"),
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__", "__warningregistry__"),
    *("__annotate_func__", "__annotations_cache__"),  # a class's annotations are hashed as source text
}


class ObjectHasher:
    """Traverses a value on construction.

    Attributes:
        key: The hex digest.
        modules: The modules that define the value's code, or that this code imports.
        main_definitions: The traversed classes and functions of the running script, by qualified name.
    """

    def __init__(self, value: object, visited: dict[int, tuple[int, object]] | None = None) -> None:
        self.modules: set[str] = set()
        self.main_definitions: dict[str, object] = {}
        self._digest = xxhash.xxh3_128()
        self._visited = dict(visited or {})  # by id: the visit index, and the value, so that its id is not reused
        self._add_value(value)
        self.key = self._digest.hexdigest()

    def _update_digest(self, *tokens: object) -> None:
        self._digest.update(ascii(tokens).encode())

    def _add_value(self, value: Any) -> None:
        value_type = type(value)
        if value_type in PRIMITIVE_TYPES:
            self._update_digest(value)
        elif value_type in (bytes, bytearray):
            self._update_digest(value_type.__name__, xxhash.xxh3_128_hexdigest(value))
        elif value_type is tuple:  # not tracked by id: whether equal tuples are identical differs between runs
            self._update_digest("tuple", len(value))
            for item in value:
                self._add_value(item)
        elif value_type in (set, frozenset):
            hashers = [ObjectHasher(item, None if type(item) in PRIMITIVE_TYPES else self._visited) for item in value]
            self.modules.update(*(hasher.modules for hasher in hashers))
            self._update_digest("set", sorted(hasher.key for hasher in hashers))
        elif id(value) in self._visited:
            self._update_digest("again", self._visited[id(value)][0])
        else:
            self._visited[id(value)] = len(self._visited), value
            self._add_value(self._get_components(value))

    def _get_components(self, value: Any) -> object:
        value_type = type(value)
        if value_type is list:
            return "list", *value
        if value_type is dict:
            return "dict", *value.items()
        if value_type is np.ndarray:
            content = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
            return "array", str(value.dtype), value.shape, content
        if value_type is types.CodeType:
            signature = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_varnames
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, value.co_flags, signature
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            return value.__name__, _get_members(value) if is_user_module(value.__name__) else None
        if isinstance(value, type | types.FunctionType):
            return self._get_definition_components(value)
        if value_type.__module__.startswith("torch") and hasattr(value, "untyped_storage"):
            # A tensor's pickle contains its memory address.
            return "tensor", str(value.dtype), value.requires_grad, value.detach().cpu().double().numpy()
        is_numba_function = value_type.__module__.startswith("numba") and hasattr(value, "py_func")
        if is_numba_function or value_type.__name__ == "_lru_cache_wrapper":
            return value_type, value.__wrapped__
        return self._get_pickle_state(value)

    def _get_definition_components(self, definition: type | types.FunctionType) -> object:
        module = definition.__module__ or ""
        name = definition.__qualname__
        self.modules.add(module)
        if module == "__main__" and name.isidentifier():
            self.main_definitions[f"{module}.{name}"] = definition
        if not isinstance(definition, type):
            return self._get_function_components(definition, module)
        if not is_user_module(module) and "<locals>" not in name:
            return module, name
        annotations = annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)
        return name, definition.__bases__, _get_members(definition), annotations

    def _get_function_components(self, function: types.FunctionType, module: str) -> object:
        code = function.__code__
        namespace = function.__globals__
        closure = tuple(_get_cell_contents(cell) for cell in function.__closure__ or ())
        if not is_user_module(namespace.get("__name__", "__main__")):
            # A library's nested function may wrap the user's code.
            captured_values = (closure, function.__defaults__) if "<locals>" in code.co_qualname else None
            return module, function.__qualname__, captured_values
        loaded_names = self._scan_bytecode(code, namespace.get("__package__") or "")
        global_names = sorted((loaded_names & namespace.keys()) - IGNORED_ATTRIBUTES)
        global_values = tuple((name, namespace[name]) for name in global_names)
        return code, function.__defaults__, function.__kwdefaults__, closure, global_values, _get_members(function)

    def _scan_bytecode(self, code: types.CodeType, package: str) -> set[str]:
        """Return the global names that `code` and its nested code read, and add their imports to `modules`."""
        global_names: set[str] = set()
        constants: list[Any] = [None, None]
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(instruction.argval)
            elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                constants.append(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                level, from_list = constants[-2:]
                module = resolve_relative_import("." * (level or 0) + instruction.argval, package)
                self.modules.update([module, *(f"{module}.{name}" for name in from_list or ())])
        has_dynamic_import = "import_module" in code.co_names or "__import__" in code.co_names
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                global_names |= self._scan_bytecode(constant, package)
            elif has_dynamic_import and isinstance(constant, str) and constant[:1].isalpha():
                self.modules.add(constant)
        return global_names

    def _get_pickle_state(self, value: object) -> object:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # such as a lock: an unpicklable value cannot reach a trial either
            return type(value)
        if isinstance(reduced, str):
            module = getattr(value, "__module__", None) or ""
            self.modules.add(module)
            return type(value), module, reduced
        constructor, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
        if type(state) is dict:
            state = tuple(state.items())
        return type(value), constructor, arguments, state, tuple(list_items or ()), tuple(dict_items or ())


def is_user_module(module: str) -> bool:
    """Return whether `module` is the user's, the running script, or no longer imported."""
    if module in MAIN_MODULES:
        return True
    if is_runtime_module(module):
        return False
    if module not in sys.modules:
        package = module.partition(".")[0]
        return package not in sys.modules or is_user_module(package)
    namespace = getattr(sys.modules[module], "__dict__", {})
    return is_user_file(namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None))


def _get_members(owner: object) -> tuple[tuple[str, object], ...]:
    members = [(name, member) for name, member in vars(owner).items() if name not in IGNORED_ATTRIBUTES]
    return tuple(sorted(members, key=operator.itemgetter(0)))


def _get_cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
