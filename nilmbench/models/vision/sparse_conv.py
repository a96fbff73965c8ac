"""A head's first convolution on sparse features.

A backbone's features of a line plot are over 90% zeros, and this convolution is nearly all of a head's training time.
Visiting only the nonzero values gives the same sums, several times faster.
"""

# TensorFlow evaluates the annotations of the functions that it wraps, and `Tensor` is imported for typing only.
from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numba import njit

from nilmbench.models.neural.keras_runtime import import_tensorflow

if TYPE_CHECKING:
    import keras
    from tensorflow import Tensor

MAX_DENSITY = 0.15


def can_use_sparse_conv(layer: keras.Layer, features: np.ndarray) -> bool:
    """Return whether `layer` is a default Conv2D on a CPU, and the sample `features` is sparse enough."""
    tf, keras = import_tensorflow()
    if type(layer) is not keras.layers.Conv2D or tf.config.list_physical_devices("GPU"):
        return False
    has_defaults = (layer.strides, layer.dilation_rate, layer.groups, layer.padding) == ((1, 1), (1, 1), 1, "valid")
    return has_defaults and layer.activity_regularizer is None and float(np.mean(features != 0)) < MAX_DENSITY


def build_sparse_conv(layer: keras.Layer, features: np.ndarray) -> Callable[[Tensor], Tensor]:
    """Return a differentiable function from image indices to `layer(features[indices])`."""
    tf = import_tensorflow()[0]
    image_count, height, width, depth = features.shape
    pixels = features.reshape(image_count, -1, depth)
    nonzero_count = np.count_nonzero(features)
    forward = functools.partial(_compute_output, *_encode_sparse(pixels, nonzero_count), height, width)
    backward = functools.partial(
        _compute_kernel_gradient, *_encode_sparse(pixels.swapaxes(1, 2), nonzero_count), height, width
    )
    kernel_height, kernel_width, _, filter_count = layer.kernel.shape
    output_shape = (-1, height - kernel_height + 1, width - kernel_width + 1, filter_count)

    def apply_layer(batch: Tensor) -> Tensor:
        # `kernel` has the shape (depth, rows, columns, filters).
        @tf.custom_gradient
        def apply_kernel(kernel: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            def compute_gradient(upstream: Tensor) -> Tensor:
                return tf.reshape(tf.numpy_function(backward, [batch, upstream], tf.float32), kernel.shape)

            return tf.reshape(tf.numpy_function(forward, [batch, kernel], tf.float32), output_shape), compute_gradient

        sums = apply_kernel(tf.transpose(layer.kernel, (2, 0, 1, 3)))
        return layer.activation(sums + layer.bias if layer.use_bias else sums)

    return apply_layer


@njit(cache=True)
def _encode_sparse(array: np.ndarray, nonzero_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Compress the last axis of a 3-D array, as in CSR: `array[image, row]` has the entries from its start to its end.

    Returns:
        The starts and the ends, and each entry's index along the last axis and its value.
    """
    starts, ends = np.empty(array.shape[:2], np.int64), np.empty(array.shape[:2], np.int64)
    indices, values = np.empty(nonzero_count + 1, np.uint32), np.empty(nonzero_count + 1, array.dtype)
    entry = 0
    for image, row in np.ndindex(*array.shape[:2]):
        starts[image, row] = entry
        for index in range(array.shape[2]):  # the next value overwrites a zero, which is faster than a branch
            indices[entry], values[entry] = index, array[image, row, index]
            entry += values[entry] != 0
        ends[image, row] = entry
    return starts, ends, indices, values


@njit(cache=True)
def _compute_output(
    starts: np.ndarray,
    ends: np.ndarray,
    channels: np.ndarray,
    values: np.ndarray,
    height: int,
    width: int,
    batch: np.ndarray,
    kernel: np.ndarray,
) -> np.ndarray:
    """Convolve the images `batch`, whose entries are grouped by pixel."""
    depth, kernel_height, kernel_width, filter_count = kernel.shape
    output = np.zeros((len(batch), height - kernel_height + 1, width - kernel_width + 1, filter_count), np.float32)
    weights = kernel.reshape(depth, -1)
    sums = _make_aligned_zeros(1, kernel_height * kernel_width * filter_count)
    for index, y, x in np.ndindex(len(batch), height, width):
        sums[:] = 0
        pixel = batch[index], y * width + x
        _add_weighted_rows(sums, 0, weights, channels, values, starts[pixel], ends[pixel])
        for kernel_y in range(max(0, y - output.shape[1] + 1), min(kernel_height, y + 1)):
            for kernel_x in range(max(0, x - output.shape[2] + 1), min(kernel_width, x + 1)):
                offset = (kernel_y * kernel_width + kernel_x) * filter_count
                _add_vector(output[index, y - kernel_y, x - kernel_x], sums[0, offset:])
    return output


@njit(cache=True)
def _compute_kernel_gradient(
    starts: np.ndarray,
    ends: np.ndarray,
    pixels: np.ndarray,
    values: np.ndarray,
    height: int,
    width: int,
    batch: np.ndarray,
    upstream: np.ndarray,
) -> np.ndarray:
    """Sum the gradient over `batch`. Entries are grouped by channel, so a channel's gradient stays in the CPU cache."""
    depth = starts.shape[1]
    _, output_height, output_width, filter_count = upstream.shape
    kernel_height, kernel_width = height - output_height + 1, width - output_width + 1
    patch_size = kernel_height * kernel_width * filter_count
    gradient = _make_aligned_zeros(depth, patch_size)
    patches = _make_aligned_zeros(height * width, patch_size)  # by pixel, the upstream gradient of its outputs
    for index, image in enumerate(batch):
        patches[:] = 0
        for y, x, kernel_y, kernel_x in np.ndindex(output_height, output_width, kernel_height, kernel_width):
            pixel = (y + kernel_y) * width + x + kernel_x
            offset = (kernel_y * kernel_width + kernel_x) * filter_count
            _add_vector(patches[pixel, offset : offset + filter_count], upstream[index, y, x])
        for channel in range(depth):
            _add_weighted_rows(gradient, channel, patches, pixels, values, starts[image, channel], ends[image, channel])
    return gradient


@njit(cache=True, fastmath={"contract"})
def _add_weighted_rows(
    sums: np.ndarray, sum_row: int, matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray, start: int, end: int
) -> None:
    """Add `weights[start:end] @ matrix[rows[start:end]]` to `sums[sum_row]`. Unrolling by 4 saves loads and stores."""
    target, column_count = np.uint64(sum_row), np.uint64(sums.shape[1])
    unrolled_end = end - (end - start) % 4
    for entry in range(start, unrolled_end, 4):
        row0, row1, row2, row3 = rows[entry], rows[entry + 1], rows[entry + 2], rows[entry + 3]
        weight0, weight1, weight2, weight3 = weights[entry], weights[entry + 1], weights[entry + 2], weights[entry + 3]
        for column in range(column_count):
            sums[target, column] = (
                sums[target, column]
                + weight0 * matrix[row0, column]
                + weight1 * matrix[row1, column]
                + weight2 * matrix[row2, column]
                + weight3 * matrix[row3, column]
            )
    for entry in range(unrolled_end, end):
        row, weight = rows[entry], weights[entry]
        for column in range(column_count):
            sums[target, column] += weight * matrix[row, column]


@njit(cache=True)
def _make_aligned_zeros(row_count: int, column_count: int) -> np.ndarray:
    """Allocate on a 64-byte boundary, which Numba does not guarantee. SIMD accesses across one take twice the time."""
    buffer = np.zeros(row_count * column_count + 16, np.float32)
    offset = (64 - np.int64(buffer.ctypes.data) % 64) // 4
    return buffer[offset:][: row_count * column_count].reshape(row_count, column_count)


@njit(cache=True, inline="always")
def _add_vector(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] += source[index]
