"""A subtask gated_power network: one network's watts, times another's probability that the appliance is on.

After Shin et al. (2019).
"""

from typing import TYPE_CHECKING

from nilmbench.models.neural.conv_stack import ZHANG_LAYERS, build_conv_stack
from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.neural.network_spec import build_network_spec
from nilmbench.models.neural.regressor import Standardizer
from nilmbench.models.training_config import TrainingConfig

if TYPE_CHECKING:
    from keras import KerasTensor, Model

CONV_SHAPES = (*ZHANG_LAYERS, (50, 5))


def build_sgn(
    input_shape: tuple[int],
    outputs: int,
    watts_scale: Standardizer,
    recipe: TrainingConfig,
    units: int = 1024,
    on_watts: float = 15,
) -> Model:
    """Build and compile the network. Its second output is the logit that the appliance draws more than `on_watts`."""
    keras = import_tensorflow()[1]
    window = keras.Input(input_shape)
    power, gate_logits = (
        keras.layers.Dense(outputs)(build_conv_stack(window, CONV_SHAPES, units, start="he_normal")) for _ in range(2)
    )
    # The watts are standardised, so a closed gate must output the standardised value of 0 W.
    scaled_zero, scaled_threshold = (float(watts_scale.apply(watts)[0]) for watts in (0, on_watts))
    gated_power = keras.ops.sigmoid(gate_logits) * (power - scaled_zero) + scaled_zero

    def gate_loss(watts: KerasTensor, logits: KerasTensor) -> KerasTensor:
        is_on = keras.ops.cast(watts > scaled_threshold, "float32")
        return keras.losses.binary_crossentropy(is_on, logits, from_logits=True)

    model = keras.Model(window, [gated_power, gate_logits])
    model.compile(keras.optimizers.Adam(recipe.learning_rate or 1e-4), [recipe.loss, gate_loss])
    return model


MODEL = build_network_spec("sgn", build_sgn, seconds=600)
