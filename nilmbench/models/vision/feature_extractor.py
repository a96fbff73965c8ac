"""Feature maps of images from a frozen backbone."""

# TensorFlow evaluates the annotations of the functions that it wraps, and `Tensor` is imported for typing only.
from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.vision.backbones import get_backbone
from nilmbench.models.vision.tensor_ops import BackboneOps, BackboneWeights

if TYPE_CHECKING:
    from tensorflow import Tensor


def build_feature_extractor(
    name: str, weights: BackboneWeights, precision: str = "float32"
) -> Callable[[Iterable[np.ndarray]], np.ndarray]:
    """Build the forward pass of a backbone.

    Args:
        name: One of `list_backbones()`.
        weights: The result of `PretrainedWeights.load`.
        precision: The dtype of the computation. A Keras weights file always runs in float32.

    Returns:
        A function from uint8 RGB images (height, width, 3) to float32 feature maps (images, rows, columns, channels).
    """
    tf = import_tensorflow()[0]
    is_keras_file = len(weights) == 1
    forward = _build_keras_forward(name, weights) if is_keras_file else _build_timm_forward(name, weights, precision)
    compiled_forward = tf.function(forward, autograph=False)
    # One image at a time fits the CPU cache.
    return lambda images: np.stack([compiled_forward(image).numpy() for image in images])


def _build_timm_forward(name: str, weights: BackboneWeights, precision: str) -> Callable[[Tensor], Tensor]:
    backbone, ops = get_backbone(name), BackboneOps(weights, precision)

    def forward(image: Tensor) -> Tensor:
        return ops.tf.cast(backbone.forward(ops, ops.normalize_images(image[None]))[0], "float32")

    return forward


def _build_keras_forward(name: str, weights: BackboneWeights) -> Callable[[Tensor], Tensor]:
    tf, keras = import_tensorflow()
    [(suffix, content)] = weights.items()
    module_name, class_name = get_backbone(name).KERAS_APPLICATION
    application = getattr(keras.applications, module_name)
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, f"weights{suffix}")
        path.write_bytes(content.tobytes())
        model = getattr(application, class_name)(include_top=False, weights=str(path))

    def forward(image: Tensor) -> Tensor:
        return model(application.preprocess_input(tf.cast(image[None], tf.float32)), training=False)[0]

    return forward
