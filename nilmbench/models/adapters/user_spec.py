"""Build the `ModelSpec` of an entry that is not a built-in model. This runs in the driver process."""

import functools
import re
import shutil
import sys
from typing import cast

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json, hash_module_code
from nilmbench.models.adapters import prediction_file, user_model
from nilmbench.models.adapters.user_model import (
    UserModelConfig,
    build_disaggregator,
    build_user_model,
    get_parameter_defaults,
)
from nilmbench.models.config import PROTOCOL_VALUES, ModelEntry
from nilmbench.models.neural.factory import is_torch_module
from nilmbench.models.spec import DEFAULT_OPTIONS_KEY, InputType, ModelSpec, iter_paths
from nilmbench.models.training_config import TRAINING_KEYS, WINDOW_KEYS, Params
from nilmbench.plugins.import_graph import collect_imported_sources
from nilmbench.plugins.loader import PackedObject, load_user_object, locate_object, wrap_user_errors

DEFAULT_INPUT_TYPES = {"watts": "windows", "states": "rows", "images": "features"}  # by the study's target


def build_user_spec(entry: ModelEntry, target: str, settings: Params) -> ModelSpec:
    """Return the spec of a predictions file, a NILMTK Disaggregator, an estimator or a network.

    Args:
        entry: The item of `models`.
        target: What the study's models predict: "watts", "states" or "images".
        settings: The study's `window_rows` and `training`, where it has them.

    Raises:
        NilmbenchError: If the model cannot be loaded, or does not fit `target` or the entry's keys.
    """
    if entry.predictions:
        return _require_power_target(prediction_file.build_spec(entry), target)
    if entry.python:
        return _require_power_target(_build_disaggregator_spec(entry, _pack_subprocess_model(entry)), target)
    user_object, user_code = load_user_object(entry.use, "model")
    name = entry.name or getattr(user_object, "__name__", type(user_object).__name__)
    entry = entry.model_copy(update={"name": name} | _read_protocol_attributes(entry, user_object))
    if hasattr(user_object, "partial_fit") and hasattr(user_object, "disaggregate_chunk"):
        if not isinstance(user_object, type):
            entry.reject_keys("a disaggregator instance", "params", "grid", "search")
        return _require_power_target(_build_disaggregator_spec(entry, user_code), target)
    is_keras_model = hasattr(user_object, "compile")
    is_estimator_or_factory = callable(user_object) or hasattr(user_object, "fit")
    if not is_torch_module(user_object) and (is_keras_model or not is_estimator_or_factory):
        raise NilmbenchError(f"Model '{name}' must be an estimator, its class, or a function that returns a model.")
    return _build_estimator_spec(entry, user_object, user_code, target, settings)


def _read_protocol_attributes(entry: ModelEntry, user_object: object) -> dict[str, str]:
    """Return the `takes`, `gives` and `appliances` that the object declares and the entry does not set."""
    declared = {}
    for key, allowed_values in PROTOCOL_VALUES.items():
        if getattr(entry, key) is None:
            value = getattr(user_object, key, None)
            if isinstance(value, str) and value in allowed_values:
                declared[key] = value
    return declared


def _build_estimator_spec(
    entry: ModelEntry, user_object: object, user_code: PackedObject, target: str, settings: Params
) -> ModelSpec:
    """Return the spec of an estimator or a network."""
    assert entry.name
    frameworks = _detect_frameworks(user_object, user_code)
    is_network = bool(frameworks)
    takes = _resolve_input_type(entry, target, is_network)
    parameter_defaults = get_parameter_defaults(user_object)
    option_names = tuple(name for name in _list_options(target, takes, is_network) if name not in parameter_defaults)
    default_options = _merge_training(entry, settings) if is_network else {}
    if takes == "windows" and "window_rows" in settings:
        default_options["window_rows"] = settings["window_rows"]
    appliances = entry.appliances or ("all" if takes == "series" else "each")
    config = UserModelConfig(user_code, target, takes, entry.gives, frameworks, option_names)
    adapter_hash = hash_module_code(user_model.__name__)
    return ModelSpec(
        entry.name,
        functools.partial(build_user_model, config),
        takes=takes,
        is_per_appliance=target == "watts" and appliances == "each",
        is_streaming=takes == "windows",
        is_network=is_network,
        framework=frameworks[0] if frameworks else "",
        estimated_seconds=20,
        settings={DEFAULT_OPTIONS_KEY: default_options},
        accepts=option_names,
        code=hash_json(user_code.key, takes, entry.gives, frameworks, option_names, adapter_hash),
        user_code=user_code,
        default_paths=_find_default_paths(entry, user_object, parameter_defaults),
    )


def _resolve_input_type(entry: ModelEntry, target: str, is_network: bool) -> InputType:
    default_type = DEFAULT_INPUT_TYPES[target]
    takes = entry.takes or default_type
    if target != "watts" and (takes != default_type or entry.gives):
        raise NilmbenchError(
            f"In this study, '{entry.name}' can only take {default_type}, with one prediction for each. "
            "Remove `takes` and `gives`."
        )
    if takes == "series" and (is_network or entry.gives):
        raise NilmbenchError(f"'{entry.name}' has takes=series, so it must define fit and predict, and no `gives`.")
    return cast(InputType, takes)


def _list_options(target: str, takes: str, is_network: bool) -> list[str]:
    """Return the fields of `ModelOptions` that apply to such a model."""
    option_names: list[str] = []
    if is_network:
        option_names += TRAINING_KEYS
    if target == "watts" and takes == "windows":
        option_names += WINDOW_KEYS
    if target == "watts" and takes != "series" and not is_network:
        option_names.append("max_rows")
    return option_names


def _find_default_paths(entry: ModelEntry, user_object: object, parameter_defaults: Params) -> tuple[str, ...]:
    is_instance = hasattr(user_object, "__dict__") and not isinstance(user_object, type)
    defaults = {**vars(user_object), **parameter_defaults} if is_instance else parameter_defaults
    overridden_names = {*entry.params, *entry.grid}
    return tuple(iter_paths([value for name, value in defaults.items() if name not in overridden_names]))


def _merge_training(entry: ModelEntry, settings: Params) -> dict[str, object]:
    """Return the study's `training`, overridden by the keys that the entry sets, as for a built-in network."""
    overrides = entry.training.model_dump(exclude_unset=True) if entry.training else {}
    return {**settings.get("training", {}), **overrides}


def _detect_frameworks(user_object: object, user_code: PackedObject) -> tuple[str, ...]:
    """Return the frameworks that a network may use, or () for an estimator, which trains itself."""
    if hasattr(user_object, "fit"):
        return ()
    if is_torch_module(user_object):
        return ("torch",)
    if "input_shape" not in get_parameter_defaults(user_object):
        return ()
    libraries = user_code.sources.libraries.keys()
    imports_keras = bool(libraries & {"keras", "tensorflow"})
    if "torch" in libraries:
        return ("keras", "torch") if imports_keras else ("torch",)
    if not imports_keras and "torch" in sys.modules:  # an installed package may have imported it
        return ("keras", "torch")
    return ("keras",)


def _require_power_target(spec: ModelSpec, target: str) -> ModelSpec:
    if target != "watts":
        raise NilmbenchError(f"'{spec.name}' predicts watts, so it can run only in `disaggregate` and its suites.")
    return spec


def _build_disaggregator_spec(entry: ModelEntry, user_code: PackedObject) -> ModelSpec:
    entry.reject_keys("a NILMTK Disaggregator, whose settings go under `params`", "training", "takes", "gives")
    framework = ""
    if entry.python:
        framework = "subprocess"
    elif "torch" in sys.modules:
        framework = "torch"
    return ModelSpec(
        entry.name or re.split("[.:]", user_code.reference)[-1],
        functools.partial(build_disaggregator, user_code, entry.python),
        is_per_appliance=entry.appliances == "each",
        is_network=bool(framework),
        framework=framework,
        estimated_seconds=60,
        code=hash_json(user_code.key, hash_module_code(user_model.__name__)),
        user_code=user_code,
    )


def _pack_subprocess_model(entry: ModelEntry) -> PackedObject:
    """Hash the model in its own interpreter. It is not imported here, where its libraries may conflict with ours."""
    from nilmbench.models.adapters.nilmtk import SubprocessDriver, SubprocessModelError

    assert entry.python
    if not isinstance(entry.use, str):
        raise NilmbenchError("With `python`, `use` must name the class as package.Class or file.py:Class.")
    if not shutil.which(entry.python):
        raise NilmbenchError(f"There is no Python at {entry.python}. Set `python` to an environment's bin/python.")
    with wrap_user_errors(f"the model {entry.use}"):
        reference, module_names, import_roots = locate_object(entry.use)
        sources = collect_imported_sources(module_names, import_roots, roots_only=True)
    driver = SubprocessDriver(entry.python, reference, sources)
    try:
        environment_hash = driver.send_request("describe")["environment"]
    except SubprocessModelError as error:
        raise NilmbenchError(f"Cannot load the model {entry.use} in {entry.python}: {error}") from None
    finally:
        driver.close()
    return PackedObject(entry.use, hash_json(reference, sources.key, environment_hash), sources, reference)
