"""A one-dimensional U-Net and its gradients, on float32 arrays of shape (windows, rows, channels).

It uses plain matrix products: a network this small trains in the time that a framework takes to load and trace it.
`forward` caches what `backward` needs, and `backward` maps the gradient of the output to that of the input.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nilmbench.models.anyhome.time_grid import TimeScales


class _UnetLevel(NamedTuple):
    width_factor: float  # relative to the level of one minute
    encoder_block_count: int
    decoder_block_count: int


LEVELS = (_UnetLevel(1, 1, 1), _UnetLevel(4 / 3, 2, 1), _UnetLevel(2, 2, 1), _UnetLevel(2, 2, 0))  # from one minute up
FINE_LEVEL = _UnetLevel(2 / 3, 0, 1)  # below a minute there are many rows, and only edges to locate


class LinearLayer:
    """An affine map of `input_size` values at a time, so it merges consecutive rows that have fewer channels."""

    def __init__(self, input_size: int, output_size: int, gain: float, rng: np.random.Generator) -> None:
        self.weights = rng.normal(0, gain / np.sqrt(input_size), (input_size, output_size)).astype(np.float32)
        self.bias = np.zeros(output_size, np.float32)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        self.flat_inputs = inputs.reshape(-1, len(self.weights))
        outputs = self.flat_inputs @ self.weights
        outputs += self.bias
        return outputs.reshape(len(inputs), -1, len(self.bias))

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        flat_gradient = gradient.reshape(-1, len(self.bias))
        self.weights_gradient = self.flat_inputs.T @ flat_gradient
        # A matrix product is several times faster than `sum`.
        self.bias_gradient = np.ones(len(flat_gradient), flat_gradient.dtype) @ flat_gradient
        return (flat_gradient @ self.weights.T).reshape(len(gradient), -1, len(self.weights))


class ReluLayer(LinearLayer):
    """An affine map followed by a ReLU."""

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        outputs = super().forward(inputs)
        self.is_positive = outputs > 0
        outputs *= self.is_positive
        return outputs

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        return super().backward(gradient * self.is_positive)


class ResidualBlock(ReluLayer):
    """Adds to its input a zero-padded convolution of kernel size 3, followed by a ReLU."""

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        super().__init__(3 * width, width, 0.7, rng)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        patches = np.empty((*inputs.shape[:2], 3, inputs.shape[2]), inputs.dtype)
        patches[:, 0, 0] = patches[:, -1, 2] = 0
        patches[:, 1:, 0] = inputs[:, :-1]
        patches[:, :, 1] = inputs
        patches[:, :-1, 2] = inputs[:, 1:]
        outputs = super().forward(patches)
        outputs += inputs
        return outputs

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        patch_gradient = super().backward(gradient).reshape(*gradient.shape[:2], 3, -1)
        input_gradient = gradient + patch_gradient[:, :, 1]
        input_gradient[:, :-1] += patch_gradient[:, 1:, 0]
        input_gradient[:, 1:] += patch_gradient[:, :-1, 2]
        return input_gradient


class LayerSequence:
    """Layers and nested sequences, applied in order."""

    def __init__(self, modules: Sequence[LinearLayer | LayerSequence]) -> None:
        self.modules = modules

    @property
    def layers(self) -> list[LinearLayer]:
        """All layers, including the nested ones, in order."""
        layers = []
        for module in self.modules:
            layers += module.layers if isinstance(module, LayerSequence) else [module]
        return layers

    def get_weights(self) -> list[np.ndarray]:
        """Return copies of each layer's weights and bias, alternating."""
        return [array.copy() for layer in self.layers for array in (layer.weights, layer.bias)]

    def set_weights(self, arrays: Sequence[np.ndarray]) -> None:
        """Copy the result of `get_weights` into the layers."""
        for layer, weights, bias in zip(self.layers, arrays[::2], arrays[1::2], strict=True):
            layer.weights = weights.copy()
            layer.bias = bias.copy()

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        for module in self.modules:
            inputs = module.forward(inputs)
        return inputs

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        for module in reversed(self.modules):
            gradient = module.backward(gradient)
        return gradient


class SkipConnection(LayerSequence):
    """Adds to its input the output of its modules, which form the coarser levels."""

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return inputs + super().forward(inputs).reshape(inputs.shape)

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        return gradient + super().backward(gradient).reshape(gradient.shape)


def build_unet(
    input_size: int, output_size: int, width: int, scales: TimeScales, rng: np.random.Generator
) -> LayerSequence:
    """Return a randomly initialized network with `width` channels at the level of one minute.

    The length of its input must be a multiple of `scales.total_stride`.
    """
    levels = (FINE_LEVEL, *LEVELS) if scales.fine_stride > 1 else LEVELS
    widths = [max(8 * round(level.width_factor * width / 8), 8) for level in levels]

    def build_level(depth: int) -> list[LinearLayer | LayerSequence]:
        level = levels[depth]
        modules: list[LinearLayer | LayerSequence] = []
        modules += [ResidualBlock(widths[depth], rng) for _ in range(level.encoder_block_count)]
        if depth < len(scales.strides):
            merged_size = widths[depth] * scales.strides[depth]
            downsampling = LinearLayer(merged_size, widths[depth + 1], 1.0, rng)
            upsampling = LinearLayer(widths[depth + 1], merged_size, 0.3, rng)
            modules.append(SkipConnection([downsampling, *build_level(depth + 1), upsampling]))
        modules += [ResidualBlock(widths[depth], rng) for _ in range(level.decoder_block_count)]
        return modules

    input_layer = ReluLayer(input_size, widths[0], 1.4, rng)
    return LayerSequence([input_layer, *build_level(0), LinearLayer(widths[0], output_size, 0.1, rng)])
