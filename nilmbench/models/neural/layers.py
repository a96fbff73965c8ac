"""Custom Keras layers. Import this module only after `keras_runtime.import_tensorflow()`.

Saved models store the class names and the constructor's parameter names, so neither may change.
"""

import keras
from keras import KerasTensor, ops


@keras.saving.register_keras_serializable("nilmbench")
class AttentionToOthers(keras.layers.Layer):
    """Multi-head self-attention with NILMFormer's diagonal mask: no time step attends to itself."""

    def __init__(self, heads: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.heads = heads

    def build(self, shape: tuple[int, ...]) -> None:
        width = shape[-1]
        self.query = self.add_weight((width, width))
        self.key = self.add_weight((width, width))
        self.value = self.add_weight((width, width))
        self.output_kernel = self.add_weight((width, width))

    def call(self, inputs: KerasTensor) -> KerasTensor:
        _, length, width = inputs.shape
        head_size = width // self.heads

        def split_heads(kernel: KerasTensor) -> KerasTensor:
            projected = ops.reshape(ops.matmul(inputs, kernel), (-1, length, self.heads, head_size))
            return ops.transpose(projected, (0, 2, 1, 3))

        scores = ops.matmul(split_heads(self.query * head_size**-0.5), ops.swapaxes(split_heads(self.key), 2, 3))
        attended = ops.matmul(ops.softmax(scores - 1e9 * ops.eye(length)), split_heads(self.value))
        return ops.matmul(ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), (-1, length, width)), self.output_kernel)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


@keras.saving.register_keras_serializable("nilmbench")
class DilatedConvolution(keras.layers.Layer):
    """A centred, dilated convolution of kernel size `taps` with weight normalisation, as in a TCN.

    It skips the kernel positions that only cover padding. For a large dilation, TensorFlow's implementation pads the
    window to many times its length.
    """

    def __init__(self, filters: int, taps: int, dilation: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.taps = taps
        self.dilation = dilation

    def build(self, shape: tuple[int, ...]) -> None:
        self.direction = self.add_weight((self.taps, shape[-1], self.filters))
        self.length = self.add_weight((self.filters,), keras.initializers.Constant(0.5))
        self.bias = self.add_weight((self.filters,), "zeros")

    def call(self, inputs: KerasTensor) -> KerasTensor:
        row_count = inputs.shape[1]
        centre = self.taps // 2
        kernel = self.direction * (self.length * ops.rsqrt(ops.sum(ops.square(self.direction), (0, 1))))
        radius = min(centre, (row_count - 1) // self.dilation)
        # Reshape to an image in which rows that are one dilation apart are vertical neighbours.
        width = self.dilation if radius else 1
        height = -(-row_count // width)
        padded = ops.pad(inputs, ((0, 0), (0, height * width - row_count), (0, 0)))
        image = ops.reshape(padded, (-1, height, width, inputs.shape[2]))
        outputs = ops.conv(image, kernel[centre - radius : centre + radius + 1, None], padding="same")
        return ops.reshape(outputs, (-1, height * width, self.filters))[:, :row_count] + self.bias

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.filters)
