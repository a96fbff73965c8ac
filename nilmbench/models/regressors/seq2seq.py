"""A convolutional network from a window of mains to an appliance's watts in every row of it.

After Zhang et al. (2018). The first two convolutions have a `stride` of 2, as in nilmtk-contrib; the paper's is 1.
"""

from typing import TYPE_CHECKING

from nilmbench.models.neural.conv_stack import ZHANG_LAYERS, build_conv_stack
from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.neural.network_spec import build_network_spec

if TYPE_CHECKING:
    from keras import Model


def build_seq2seq(input_shape: tuple[int], outputs: int, units: int = 1024, stride: int = 2) -> Model:
    """Build the network, with `units` in its dense layer."""
    keras = import_tensorflow()[1]
    window = keras.Input(input_shape)
    (row_count,) = input_shape
    hidden = build_conv_stack(window, ZHANG_LAYERS, units, strides=(stride, stride))
    flat_watts = keras.layers.Dense(row_count * outputs)(hidden)
    return keras.Model(window, keras.layers.Reshape((row_count, outputs))(flat_watts))


MODEL = build_network_spec("seq2seq", build_seq2seq, seconds=40)
