"""Resolve a study's `models` to specs. A built-in model is a module with a `MODEL`, in regressors/ or classifiers/."""

import dataclasses
import functools
import importlib
import inspect
import itertools
import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import ValidationError

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.hashing import hash_module_code
from nilmbench.models.config import ModelEntry, is_builtin, is_primitive
from nilmbench.models.spec import ModelSpec
from nilmbench.models.training_config import ModelOptions, Params, split_options
from nilmbench.plugins.loader import is_pickled, load_user_object, pack_object

ModelTarget = Literal["watts", "states", "images"]
BUILTIN_PACKAGES = {"watts": "regressors", "states": "classifiers"}  # "images" has no built-in model that users name
PREDICTION_COLUMNS = ("truth", "time")


class _BuiltinModel(NamedTuple):
    spec: ModelSpec
    module_name: str


@functools.cache
def _discover_builtin_models(target: ModelTarget) -> dict[str, _BuiltinModel]:
    """Import every model's module. They import no heavy library until a model is built."""
    if target not in BUILTIN_PACKAGES:
        return {}
    package = BUILTIN_PACKAGES[target]
    module_infos = pkgutil.iter_modules([str(Path(__file__).with_name(package))], f"nilmbench.models.{package}.")
    modules = [importlib.import_module(module_info.name) for module_info in module_infos]
    return {module.MODEL.name: _BuiltinModel(module.MODEL, module.__name__) for module in modules}


def list_builtin_models(target: ModelTarget) -> list[str]:
    """Return the names of the built-in models that predict `target`."""
    return list(_discover_builtin_models(target))


def get_builtin_spec(target: ModelTarget, name: str, settings: Params) -> ModelSpec:
    """Return a built-in model's spec.

    It holds only the `settings` that its `make` declares, so that no other setting invalidates its cache entries.
    """
    spec, module_name = _discover_builtin_models(target)[name]
    declared = inspect.signature(spec.make).parameters
    used_settings = {key: value for key, value in settings.items() if key in declared}
    return dataclasses.replace(spec, settings=used_settings, code=hash_module_code(module_name), builtin=name)


def resolve_models(
    entries: Sequence[str | ModelEntry], target: ModelTarget, settings: Params, reserved: Sequence[str] = ()
) -> list[ModelSpec]:
    """Return one spec for each entry, or for each point of an entry's grid.

    Args:
        entries: The study's `models`.
        target: What the study's models predict.
        settings: The study's settings that models may use, such as `window_rows` and `training`.
        reserved: Names that no user model may have, in addition to those of the built-in models.

    Raises:
        NilmbenchError: If a model cannot be loaded, has an invalid parameter, or has a reserved or duplicate name.
    """
    specs: list[ModelSpec] = []
    for item in entries:
        entry = ModelEntry(use=item) if isinstance(item, str) else _pack_entry(item)
        if is_builtin(entry.use):
            spec = _resolve_builtin_model(entry, target, settings)
        else:
            spec = _resolve_user_model(entry, target, settings)
        _reject_reserved_name(spec, [*list_builtin_models(target), *reserved])
        if entry.test_data_access:
            spec = dataclasses.replace(spec, test_data_access=entry.test_data_access)
        specs += _expand_grid(spec, entry)
    for spec in specs:
        _validate_options(spec)
    names = [spec.name for spec in specs]
    if duplicates := {name for name in names if names.count(name) > 1}:
        raise NilmbenchError(f"Two models are called '{min(duplicates)}'. Set a different `name` for each.")
    return specs


def _reject_reserved_name(spec: ModelSpec, builtin_names: Sequence[str]) -> None:
    if spec.name != spec.builtin and spec.name in builtin_names:
        raise NilmbenchError(f"'{spec.name}' is a built-in model. Set another `name` for your model.")
    if spec.name in PREDICTION_COLUMNS:
        raise NilmbenchError(
            f"The model name '{spec.name}' is reserved for a column of the predictions files. Set another `name`."
        )


def _resolve_builtin_model(entry: ModelEntry, target: ModelTarget, settings: Params) -> ModelSpec:
    if entry.training:
        if not _discover_builtin_models(target)[entry.use].spec.is_network:
            entry.reject_keys(f"{entry.use}, which is not a neural network", "training")
        training = {**settings.get("training", {}), **entry.training.model_dump(exclude_unset=True)}
        settings = {**settings, "training": training}
    spec = get_builtin_spec(target, entry.use, settings)
    _reject_unknown_params(spec, entry)
    # The name shows the overridden parameters, so that no table presents a variant as the built-in model.
    return dataclasses.replace(spec, name=entry.name or _format_model_name(spec.name, entry.params))


def _reject_unknown_params(spec: ModelSpec, entry: ModelEntry) -> None:
    _, *parameters = inspect.signature(spec.make).parameters.values()  # the first is the `BuildContext`
    declared_names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    if len(declared_names) < len(parameters) and not spec.accepts:  # it forwards any keyword to its estimator
        return
    allowed_names = [*declared_names, *spec.accepts]
    search_names = entry.search.space if entry.search else ()
    for name in (*entry.params, *entry.grid, *search_names):
        if name not in allowed_names:
            raise build_unknown_name_error(f"parameter of {spec.name}", name, allowed_names)


def _resolve_user_model(entry: ModelEntry, target: ModelTarget, settings: Params) -> ModelSpec:
    from nilmbench.models.adapters.user_spec import build_user_spec

    spec = build_user_spec(entry, target, settings)
    displayed_params = {}
    if "max_rows" in entry.params and "max_rows" in spec.accepts:  # the tables must show that rows were subsampled
        displayed_params["max_rows"] = entry.params["max_rows"]
    return dataclasses.replace(spec, name=entry.name or _format_model_name(spec.name, displayed_params))


def _pack_entry(entry: ModelEntry) -> ModelEntry:
    params = {name: _pack_parameter(value) for name, value in entry.params.items()}
    grid = {name: list(map(_pack_parameter, values)) for name, values in entry.grid.items()}
    return entry.model_copy(update={"params": params, "grid": grid})


def _pack_parameter(value: object) -> object:
    """Pack an estimator or an array, which must be hashed and shipped to the workers like the model itself."""
    if isinstance(value, dict) and is_pickled(value):
        return load_user_object(value["use"], "parameter")[1]
    if isinstance(value, np.generic):
        value = value.item()
    return value if is_primitive(value) else pack_object(value)


def _validate_options(spec: ModelSpec) -> None:
    try:
        split_options(spec.params, [name for name in spec.accepts if name in ModelOptions.model_fields], {})
    except ValidationError as error:
        detail = error.errors()[0]
        raise NilmbenchError(f"{spec.name}: {detail['loc'][0]}: {detail['msg']} (given: {detail['input']}).") from None


def _expand_grid(spec: ModelSpec, entry: ModelEntry) -> Iterator[ModelSpec]:
    for values in itertools.product(*entry.grid.values()):
        point = dict(zip(entry.grid, values, strict=True))
        yield dataclasses.replace(
            spec,
            name=_format_model_name(spec.name, point),
            params=entry.params | point,
            grid=spec.name if point else "",
            search=entry.search,
        )


def _format_model_name(name: str, params: Params) -> str:
    if not params:
        return name
    assignments = ", ".join(f"{key}={value}" for key, value in params.items())
    return f"{name} ({assignments})"
