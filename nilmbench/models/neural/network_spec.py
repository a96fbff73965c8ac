"""Build the spec of a built-in power model from a function that constructs a Keras network."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable

from nilmbench.models.neural.factory import NetworkFactory
from nilmbench.models.neural.regressor import WindowNetwork
from nilmbench.models.spec import BuildContext, Model, ModelSpec
from nilmbench.models.training_config import TRAINING_KEYS, WINDOW_KEYS, ModelOptions, Params, split_options

OPTION_KEYS = (*WINDOW_KEYS, *TRAINING_KEYS)
NetworkWrapper = Callable[[NetworkFactory, ModelOptions, BuildContext], Model]


def build_network_spec(
    name: str, architecture: Callable[..., object], seconds: float, wrapper: NetworkWrapper = WindowNetwork
) -> ModelSpec:
    """Return the spec of a network that is trained on windows, once for each appliance.

    Args:
        name: The model's name in the registry.
        architecture: Returns a Keras model. Its parameters that have defaults are the model's `params`.
        seconds: A rough estimate of one training's duration, for scheduling.
        wrapper: The model class that trains the network and predicts with it.
    """
    parameters = inspect.signature(architecture, annotation_format=Format.STRING).parameters.values()
    parameter_names = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    return ModelSpec(
        name,
        functools.partial(_build_model, architecture, wrapper),
        "windows",
        is_per_appliance=True,
        is_streaming=True,
        is_network=True,
        estimated_seconds=seconds,
        accepts=(*parameter_names, *OPTION_KEYS),
    )


def _build_model(
    architecture: Callable[..., object],
    wrapper: NetworkWrapper,
    context: BuildContext,
    window_rows: int,
    training: Params,
    **params: object,
) -> Model:
    options, architecture_params = split_options(params, OPTION_KEYS, {**training, "window_rows": window_rows})
    return wrapper(NetworkFactory(architecture, architecture_params), options, context)
