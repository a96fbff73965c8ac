"""The TensorFlow operations that backbones are built from, on weights in PyTorch's layout."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.vision.winograd_conv import apply_winograd_conv, can_use_winograd

if TYPE_CHECKING:
    from tensorflow import Tensor

BackboneWeights = dict[str, np.ndarray]  # timm's tensors by name; or a Keras weights file's bytes, keyed by its suffix
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of RGB in 0..1
BATCH_NORM_EPSILON = 1e-5


class BackboneOps:
    """Operations on tensors (images, rows, columns, channels) of dtype `precision`, with one backbone's `weights`."""

    def __init__(self, weights: BackboneWeights, precision: str) -> None:
        self.tf = import_tensorflow()[0]
        self.nn = self.tf.nn
        self.weights = weights
        self.precision = precision

    def normalize_images(self, images: Tensor | np.ndarray) -> Tensor:
        """Standardize RGB values of 0..255. A lookup table makes the result bit-identical on every device."""
        table = ((np.arange(256)[:, None] / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
        indices = 3 * self.tf.cast(images, "int32") + [0, 1, 2]
        return self.tf.cast(self.tf.gather(table.ravel(), indices), self.precision)

    def make_blank_image(self, shape: Sequence[int]) -> Tensor:
        """Return a normalized white image, computed outside the graph."""
        with self.tf.init_scope():
            return self.normalize_images(np.full(shape, 255))

    def apply_conv(self, inputs: Tensor, conv_name: str, norm_name: str | None = None, stride: int = 1) -> Tensor:
        """Apply the convolution `conv_name`, fused with the batch normalization `norm_name` that follows it."""
        tf = self.tf
        kernel, bias = self._compute_fused_weights(conv_name, norm_name)
        padding = "SAME"
        if stride > 1:  # PyTorch pads both sides, and TensorFlow's SAME only one
            pad_widths = [kernel.shape[2] // 2] * 2
            inputs = tf.pad(inputs, [[0, 0], pad_widths, pad_widths, [0, 0]])
            padding = "VALID"
        is_depthwise = kernel.shape[1] == 1
        kernel = kernel.transpose((2, 3, 0, 1) if is_depthwise else (2, 3, 1, 0))
        with tf.init_scope():  # outside the graph, whose optimizer would keep several copies
            kernel, bias = (tf.constant(array.astype(inputs.dtype.as_numpy_dtype)) for array in (kernel, bias))
        if stride == 1 and not is_depthwise and can_use_winograd(inputs, kernel):
            return tf.nn.bias_add(apply_winograd_conv(inputs, kernel), bias)
        convolve = tf.nn.depthwise_conv2d if is_depthwise else tf.nn.conv2d
        return tf.nn.bias_add(convolve(inputs, kernel, [1, stride, stride, 1], padding), bias)

    def _compute_fused_weights(self, conv_name: str, norm_name: str | None) -> tuple[np.ndarray, np.ndarray]:
        weights = self.weights
        kernel = weights[f"{conv_name}.weight"]
        if norm_name is None:
            return kernel, weights[f"{conv_name}.bias"]
        scale = weights[f"{norm_name}.weight"] / np.sqrt(weights[f"{norm_name}.running_var"] + BATCH_NORM_EPSILON)
        bias = weights[f"{norm_name}.bias"] - weights[f"{norm_name}.running_mean"] * scale
        return kernel * scale[:, None, None, None], bias
