"""Build a model from the user's packed code. This runs in the worker process."""

import copy
import dataclasses
import functools
import inspect
import random
import sys
from annotationlib import Format
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from nilmbench.models.neural.factory import NetworkFactory
from nilmbench.models.spec import DEFAULT_OPTIONS_KEY, BuildContext, Model
from nilmbench.models.training_config import ModelOptions, Params, split_options
from nilmbench.plugins.loader import PackedObject

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


@dataclasses.dataclass(frozen=True)
class UserModelConfig:
    """What the driver has determined about a user's estimator or network."""

    user_code: PackedObject
    target: str  # "watts", "states" or "images"
    takes: str
    gives: str | None
    frameworks: tuple[str, ...]  # empty unless it is a network
    option_names: tuple[str, ...]  # the `params` that are `ModelOptions`, and are not passed to the user's code


def build_user_model(config: UserModelConfig, context: BuildContext, /, **params: object) -> Model:
    """Return the user's estimator or network in the adapter for its study. `params` includes DEFAULT_OPTIONS_KEY."""
    default_options = cast(Params, params.pop(DEFAULT_OPTIONS_KEY))
    options, model_params = split_options(params, config.option_names, default_options)
    if config.frameworks:
        return _wrap_network(config, context, options, model_params)
    return _wrap_estimator(config, context, options, model_params)


def _wrap_network(config: UserModelConfig, context: BuildContext, options: ModelOptions, params: Params) -> Model:
    from nilmbench.models.adapters.sklearn import ClassAdapter, ImageFeatureAdapter
    from nilmbench.models.neural.classifier import ArrayNetwork
    from nilmbench.models.neural.regressor import WindowNetwork

    constructor = config.user_code.load()
    if hasattr(constructor, "state_dict") and not isinstance(constructor, type):
        constructor = functools.partial(copy.deepcopy, constructor)  # each training starts from the module's weights
    factory = NetworkFactory(constructor, params, config.frameworks)
    if config.target == "watts":
        return WindowNetwork(factory, options, context, config.gives)
    create_classifier = functools.partial(ArrayNetwork, factory, options, context.seed)
    if config.target == "states":
        return ClassAdapter(create_classifier("classes"))
    return ImageFeatureAdapter(create_classifier, use_feature_maps=True)


def _wrap_estimator(config: UserModelConfig, context: BuildContext, options: ModelOptions, params: Params) -> Model:
    from nilmbench.models.adapters.regression import SeriesAdapter, WindowAdapter
    from nilmbench.models.adapters.sklearn import ClassAdapter, ImageFeatureAdapter

    create_estimator = functools.partial(_create_estimator, config.user_code, context.seed, params)
    if config.target == "states":
        return ClassAdapter(create_estimator())
    if config.target == "images":
        return ImageFeatureAdapter(lambda task: create_estimator())
    if config.takes == "series":
        return SeriesAdapter(create_estimator())
    window_rows = options.get_window_rows(context.period)
    return WindowAdapter(create_estimator, window_rows, config.gives or "point", options.max_rows, context.seed)


def _create_estimator(user_code: PackedObject, seed: int, params: Params) -> BaseEstimator:
    """Return a new, seeded estimator from the user's instance, class or factory function."""
    from sklearn.base import clone

    user_object = user_code.load()
    params = copy.deepcopy(params)
    _set_global_seeds(user_code, seed)
    if hasattr(user_object, "fit") and not isinstance(user_object, type):
        estimator = clone(user_object, safe=False)
        if params:
            estimator.set_params(**params)
    else:
        estimator = user_object(**{**_build_seed_arguments(user_object, seed), **params})
    if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
        raise TypeError(
            f"{type(estimator).__name__} has no fit and predict methods. A function that builds a network must have "
            "the parameter `input_shape`."
        )
    estimator_params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    unseeded = [name for name, value in estimator_params.items() if name.endswith("random_state") and value is None]
    if unseeded:
        estimator.set_params(**dict.fromkeys(unseeded, seed))
    return estimator


def _set_global_seeds(user_code: PackedObject, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules or "torch" in user_code.sources.libraries:
        from nilmbench.models.neural.torch_backend import set_torch_seed

        set_torch_seed(seed)


def _build_seed_arguments(constructor: Callable[..., object], seed: int) -> dict[str, int]:
    """Return `seed` for the constructor's seed parameters that are required or default to None."""
    defaults = get_parameter_defaults(constructor)
    return {
        name: seed
        for name in ("seed", "random_state")
        if name in defaults and defaults[name] in (None, inspect.Parameter.empty)
    }


def get_parameter_defaults(user_object: object) -> Params:
    """Return an estimator's parameters, or a callable's defaults (`inspect.Parameter.empty` where it has none)."""
    if hasattr(user_object, "get_params") and not isinstance(user_object, type):
        return user_object.get_params()
    if not callable(user_object):
        return {}
    try:
        # The annotations are not evaluated, because they may use names that are imported only for type checking.
        signature = inspect.signature(user_object, annotation_format=Format.STRING)
    except TypeError, ValueError:  # an extension type without a signature
        return {}
    return {name: parameter.default for name, parameter in signature.parameters.items()}


def build_disaggregator(
    user_code: PackedObject, python: str | None, context: BuildContext, /, **params: object
) -> Model:
    """Return a NILMTK Disaggregator as a model: in the interpreter `python`, or in this process if that is None."""
    from nilmbench.models.adapters.nilmtk import DisaggregatorAdapter, SubprocessDriver
    from nilmbench.models.adapters.nilmtk_subprocess import DisaggregatorDriver

    if python:
        subprocess_driver = SubprocessDriver(python, user_code.reference, user_code.sources)
        subprocess_driver.send_request("load")
        return DisaggregatorAdapter(subprocess_driver, params, context.seed)
    user_object = user_code.load()
    constructor = user_object if isinstance(user_object, type) else lambda params: copy.deepcopy(user_object)
    return DisaggregatorAdapter(DisaggregatorDriver(constructor), params, context.seed)
