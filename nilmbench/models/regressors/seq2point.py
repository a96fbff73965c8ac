"""A convolutional network from a window of mains to an appliance's watts at its centre.

After Zhang et al. (2018).
"""

from typing import TYPE_CHECKING

from nilmbench.models.neural.conv_stack import ZHANG_LAYERS, build_conv_stack
from nilmbench.models.neural.fft_inference import SlidingNetwork
from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.neural.network_spec import build_network_spec

if TYPE_CHECKING:
    from keras import Model


def build_seq2point(input_shape: tuple[int], outputs: int, units: int = 1024) -> Model:
    """Build the network, with `units` in its dense layer."""
    keras = import_tensorflow()[1]
    window = keras.Input(input_shape)
    return keras.Model(window, keras.layers.Dense(outputs)(build_conv_stack(window, ZHANG_LAYERS, units)))


MODEL = build_network_spec("seq2point", build_seq2point, seconds=300, wrapper=SlidingNetwork)
