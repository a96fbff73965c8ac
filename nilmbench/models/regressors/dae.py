"""A denoising autoencoder: a network that treats the mains as one appliance's watts plus noise.

After Kelly and Knottenbelt (2015).
"""

from typing import TYPE_CHECKING

from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.neural.network_spec import build_network_spec

if TYPE_CHECKING:
    from keras import Model


def build_dae(input_shape: tuple[int], outputs: int, filters: int = 8, code: int = 128) -> Model:
    """Build the network, with `filters` channels and a bottleneck of `code` units.

    The convolutions are padded, so that every row has an output. The first has a ReLU, which validates better.
    """
    keras = import_tensorflow()[1]
    layers = keras.layers
    (row_count,) = input_shape
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Reshape((row_count, 1)),
            layers.Conv1D(filters, 4, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(row_count * filters, "relu"),
            layers.Dense(code, "relu"),
            layers.Dense(row_count * filters, "relu"),
            layers.Reshape((row_count, filters)),
            layers.Conv1D(outputs, 4, padding="same"),
        ]
    )


MODEL = build_network_spec("dae", build_dae, seconds=30)
