"""The convolutional encoder that seq2point, seq2seq and SGN share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nilmbench.models.neural.keras_runtime import import_tensorflow

if TYPE_CHECKING:
    import keras

ZHANG_LAYERS = ((30, 10), (30, 8), (40, 6), (50, 5), (50, 5))  # the (filters, kernel size) of Zhang et al.'s layers
MIN_UNPADDED_LENGTH = 5


def build_conv_stack(
    window: keras.KerasTensor,
    shapes: Sequence[tuple[int, int]],
    units: int,
    strides: Sequence[int] = (),
    start: str = "glorot_uniform",
) -> keras.KerasTensor:
    """Apply 1-D convolutions and a dense layer, all with ReLU, and return a tensor of shape (batch, units).

    The convolutions are padded only if their output would otherwise be shorter than MIN_UNPADDED_LENGTH.

    Args:
        window: The input, of shape (batch, window_rows).
        shapes: The (filters, kernel size) of each convolution.
        units: The width of the dense layer.
        strides: The strides of the first convolutions. The others have stride 1.
        start: The name of the kernel initializer.
    """
    layers = import_tensorflow()[1].layers
    all_strides = [*strides, *[1] * (len(shapes) - len(strides))]
    output_length = window.shape[1]
    for (_, kernel_size), stride in zip(shapes, all_strides, strict=True):
        output_length = (output_length - kernel_size) // stride + 1
    padding = "valid" if output_length >= MIN_UNPADDED_LENGTH else "same"
    hidden = layers.Reshape((window.shape[1], 1))(window)
    for (filters, kernel_size), stride in zip(shapes, all_strides, strict=True):
        convolution = layers.Conv1D(filters, kernel_size, stride, padding, activation="relu", kernel_initializer=start)
        hidden = convolution(hidden)
    return layers.Dense(units, "relu", kernel_initializer=start)(layers.Flatten()(hidden))
