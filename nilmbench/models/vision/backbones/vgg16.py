"""VGG16 (Simonyan and Zisserman, 2015), up to its last pooling."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorflow import Tensor

    from nilmbench.models.vision.tensor_ops import BackboneOps

REPOSITORY, REVISION = "timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
TENSOR_PREFIXES = ("features.",)
KERAS_APPLICATION = "vgg16", "VGG16"
BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # the layer indices of each block's convolutions


def forward(ops: BackboneOps, images: Tensor) -> Tensor:
    """Return the feature maps of normalized `images`, with 512 channels.

    A plot is blank above its line. Rows whose receptive field is blank are copied from the features of a blank image.
    """
    tf = ops.tf
    blank_features = ops.make_blank_image(images.shape)
    has_content = tf.reduce_any(images != blank_features, axis=(0, 2, 3))
    # Rounding leaves few distinct sizes, each of which needs its own kernel setup.
    blank_rows = tf.argmax(has_content, output_type=tf.int32) // 16 * 16
    features = images
    for block in BLOCKS:
        start = tf.maximum(blank_rows - len(block), 0) // 2 * 2
        margin = tf.minimum(start, len(block))  # rows that the zero padding at the crop invalidates
        lower_features = _apply_block(ops, block, features[:, start - margin :])[:, margin:]
        with tf.init_scope():  # once, not for each image
            blank_features = ops.nn.max_pool2d(_apply_block(ops, block, blank_features), 2, 2, "VALID")
        blank_rows = start // 2
        features = tf.concat([blank_features[:, :blank_rows], ops.nn.max_pool2d(lower_features, 2, 2, "VALID")], axis=1)
    return features


def _apply_block(ops: BackboneOps, block: tuple[int, ...], features: Tensor) -> Tensor:
    for layer in block:
        features = ops.nn.relu(ops.apply_conv(features, f"features.{layer}"))
    return features
