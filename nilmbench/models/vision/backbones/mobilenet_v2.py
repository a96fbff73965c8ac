"""MobileNetV2 (Sandler et al., 2018), up to its last convolution."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorflow import Tensor

    from nilmbench.models.vision.tensor_ops import BackboneOps

REPOSITORY, REVISION = "timm/mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481"
TENSOR_PREFIXES = ("conv_", "bn", "blocks.")
KERAS_APPLICATION = "mobilenet_v2", "MobileNetV2"
STAGES = ((2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1))  # the block count, and the stride of the first block


def forward(ops: BackboneOps, images: Tensor) -> Tensor:
    """Return the feature maps of normalized `images`, with 1,280 channels."""
    relu6 = ops.nn.relu6
    features = relu6(ops.apply_conv(images, "conv_stem", "bn1", 2))
    features = relu6(ops.apply_conv(features, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
    features = ops.apply_conv(features, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, (block_count, stride) in enumerate(STAGES, 1):
        for block in range(block_count):
            prefix = f"blocks.{stage}.{block}"
            branch = relu6(ops.apply_conv(features, f"{prefix}.conv_pw", f"{prefix}.bn1"))
            branch = relu6(ops.apply_conv(branch, f"{prefix}.conv_dw", f"{prefix}.bn2", stride if block == 0 else 1))
            branch = ops.apply_conv(branch, f"{prefix}.conv_pwl", f"{prefix}.bn3")
            features = branch if block == 0 else features + branch
    return relu6(ops.apply_conv(features, "conv_head", "bn2"))
