"""A temporal convolutional network: dilated convolutions from a window of mains to the watts in every row of it.

After Bai et al. (2018). Its convolutions are centred, not causal: the rest of an activation identifies its start.
"""

from typing import TYPE_CHECKING

from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.neural.network_spec import build_network_spec

if TYPE_CHECKING:
    from keras import Model


def build_tcn(
    input_shape: tuple[int], outputs: int, levels: int = 8, filters: int = 25, taps: int = 7, dropout: float = 0.2
) -> Model:
    """Build `levels` residual blocks of `filters` channels. `taps` is the kernel size, which must be odd."""
    keras = import_tensorflow()[1]
    from nilmbench.models.neural.layers import DilatedConvolution

    if taps % 2 == 0:
        raise ValueError(f"tcn's kernel size `taps` must be odd, not {taps}.")
    layers = keras.layers
    window = keras.Input(input_shape)
    hidden = layers.Reshape((*input_shape, 1))(window)
    for level in range(levels):
        branch = hidden
        for _ in range(2):
            branch = keras.ops.relu(DilatedConvolution(filters, taps, 2**level)(branch))
            branch = layers.SpatialDropout1D(dropout)(branch)
        shortcut = layers.Dense(filters)(hidden) if level == 0 else hidden
        hidden = keras.ops.relu(branch + shortcut)
    return keras.Model(window, layers.Dense(outputs)(hidden))


MODEL = build_network_spec("tcn", build_tcn, seconds=150)
