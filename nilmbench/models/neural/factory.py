"""Deferred, seeded construction of a Keras or PyTorch network."""

import dataclasses
import inspect
import random
from annotationlib import Format
from collections.abc import Callable

import numpy as np

from nilmbench.models.neural.trainer import TrainableNetwork
from nilmbench.models.training_config import Params


def is_torch_module(value: object) -> bool:
    """Return whether `value` is an instance or a subclass of `torch.nn.Module`, without importing PyTorch."""
    base_classes = (value if isinstance(value, type) else type(value)).__mro__
    return any(base.__module__ == "torch.nn.modules.module" for base in base_classes)


@dataclasses.dataclass(frozen=True)
class NetworkFactory:
    """A function or class that constructs a network, and the user's parameters for it."""

    constructor: Callable[..., object]
    params: Params
    frameworks: tuple[str, ...] = ("keras",)  # those that `constructor` may use, which are seeded before the call

    def import_frameworks(self) -> None:
        """Import the frameworks now, so that their import is not counted as training time."""
        self._set_seeds(0)

    def _set_seeds(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in self.frameworks:
            from nilmbench.models.neural.torch_backend import set_torch_seed

            set_torch_seed(seed)
        if "keras" in self.frameworks:
            from nilmbench.models.neural.keras_backend import set_keras_seed

            set_keras_seed(seed)

    def build(self, seed: int, **optional_arguments: object) -> TrainableNetwork:
        """Construct the network with the `optional_arguments` that the constructor declares, such as `input_shape`.

        Raises:
            TypeError: If the constructor returns neither a Keras model nor a PyTorch module.
        """
        self._set_seeds(seed)
        arguments = {**self._select_arguments(optional_arguments), **self.params}
        network = self.constructor(**arguments)
        if is_torch_module(network):
            from nilmbench.models.neural.torch_backend import TorchNetwork

            return TorchNetwork(network, self.constructor, arguments)
        if not hasattr(network, "train_step"):
            raise TypeError(f"A function of `input_shape` must return a Keras or PyTorch network, not {network!r:.80}.")
        from nilmbench.models.neural.keras_backend import KerasNetwork

        return KerasNetwork(network)

    def _select_arguments(self, optional_arguments: Params) -> Params:
        parameters = inspect.signature(self.constructor, annotation_format=Format.STRING).parameters
        accepted_names = set(parameters)
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if has_var_keyword and "input_shape" in parameters:
            accepted_names.add("outputs")
        return {name: value for name, value in optional_arguments.items() if name in accepted_names}
