"""A transformer network from a window of mains, with its timestamps, to an appliance's watts in every row of it.

After Petralia et al. (2025). Each window is standardised. Its mean and standard deviation are appended as a token,
which also sets the offset and scale of the output.
"""

import functools
from typing import TYPE_CHECKING

from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.neural.network_spec import build_network_spec
from nilmbench.models.neural.regressor import WindowNetwork

if TYPE_CHECKING:
    from keras import KerasTensor, Model

DILATIONS = (1, 2, 4, 8)


def build_nilmformer(
    input_shape: tuple[int, int], outputs: int, width: int = 96, depth: int = 3, heads: int = 8, dropout: float = 0.2
) -> Model:
    """Build `depth` encoder blocks of `width` channels and `heads` attention heads."""
    keras = import_tensorflow()[1]
    layers, ops = keras.layers, keras.ops
    if width % 4 or width % heads:
        raise ValueError(f"nilmformer's width={width} must be divisible by 4 and by heads={heads}.")
    window = keras.Input(input_shape)
    mains, time_features = window[:, :, :1], window[:, :, 1:]
    mean = ops.mean(mains, 1, keepdims=True)
    std = ops.sqrt(ops.var(mains, 1, keepdims=True) + 1e-6)
    token = layers.Dense(width)(ops.concatenate([mean, std], -1))
    mains_embedding = _embed_mains((mains - mean) / std, width * 3 // 4)
    row_tokens = ops.concatenate([mains_embedding, layers.Dense(width // 4)(time_features)], -1)
    hidden = ops.concatenate([row_tokens, token], 1)
    for _ in range(depth):
        hidden = _apply_encoder_block(hidden, heads, dropout)
    unscaled_watts = layers.Conv1D(outputs, 3, padding="same")(layers.LayerNormalization(epsilon=1e-5)(hidden)[:, :-1])
    return keras.Model(window, unscaled_watts * layers.Dense(1)(token) + layers.Dense(1)(token))


def _embed_mains(hidden: KerasTensor, filters: int) -> KerasTensor:
    layers = import_tensorflow()[1].layers
    for dilation in DILATIONS:
        convolved = layers.Conv1D(filters, 3, padding="same", dilation_rate=dilation, activation="gelu")(hidden)
        # With Keras's default momentum the statistics converge in hundreds of steps, more than a short run has.
        hidden = hidden + layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(convolved)
    return hidden


def _apply_encoder_block(hidden: KerasTensor, heads: int, dropout: float) -> KerasTensor:
    from nilmbench.models.neural.layers import AttentionToOthers

    layers, width = import_tensorflow()[1].layers, hidden.shape[-1]
    hidden = layers.LayerNormalization(epsilon=1e-5)(hidden)
    hidden = hidden + layers.Dropout(dropout)(AttentionToOthers(heads)(hidden))
    hidden = layers.LayerNormalization(epsilon=1e-5)(hidden)
    return hidden + layers.Dropout(dropout)(layers.Dense(width)(layers.Dense(4 * width, "gelu")(hidden)))


MODEL = build_network_spec(
    "nilmformer", build_nilmformer, seconds=600, wrapper=functools.partial(WindowNetwork, clock=True)
)
