"""The Keras implementation of `TrainableNetwork`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nilmbench.models.neural.keras_runtime import (
    CLASSIFICATION_LOSSES,
    deserialize_keras_model,
    import_tensorflow,
    serialize_keras_model,
)

if TYPE_CHECKING:
    import keras

Tensor = Any  # not imported from TensorFlow: it evaluates the annotations of traced functions at run time
TensorFunction = Callable[[Tensor, Tensor], Tensor]


def set_keras_seed(seed: int) -> None:
    """Reset Keras's global state, and seed it."""
    keras = import_tensorflow()[1]
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)


class KerasNetwork:
    """A Keras model. One that is already compiled keeps its optimizer and loss.

    If it has several outputs, the first is the prediction, and each has its own loss against the same targets.
    """

    ON_THRESHOLD = 0.5

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def configure_training(self, loss_name: str, learning_rate: float) -> None:
        """Compile the training and evaluation loops. `learning_rate` applies only if the model is not compiled."""
        keras = import_tensorflow()[1]
        model = self.model
        output_count = len(getattr(model, "outputs", None) or ())
        is_multi_output = output_count > 1
        if is_multi_output and not model.compiled:
            raise ValueError(f"The network has {output_count} outputs. Give it one output, or compile it with losses.")
        optimizer = model.optimizer if model.compiled else keras.optimizers.Adam(learning_rate)
        configured_loss = (model.compiled and model.loss) or CLASSIFICATION_LOSSES.get(loss_name, loss_name)
        losses = configured_loss if isinstance(configured_loss, list | tuple) else [configured_loss]
        if loss_name not in CLASSIFICATION_LOSSES:  # regression
            losses = [_mask_missing_targets(keras.losses.get(loss)) for loss in losses]
        model.compile(optimizer, losses if is_multi_output else losses[0], jit_compile=False)
        model.optimizer.build(model.trainable_variables)  # variables cannot be created inside a compiled loop
        self._train_loop = _compile_batch_loop(model.train_step, output_count)
        self._evaluation_loop = _compile_batch_loop(model.test_step, output_count)

    def train_batches(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        self.model.reset_metrics()
        return float(self._train_loop(inputs, targets))

    def evaluate_batches(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        self.model.reset_metrics()
        return float(self._evaluation_loop(inputs, targets))

    def copy_weights(self) -> object:
        return self.model.get_weights()

    def finish_training(self, weights: object) -> None:
        keras = import_tensorflow()[1]
        self.model.set_weights(weights)
        if isinstance(self.model, keras.Sequential | keras.src.Functional):
            # The same layers without the optimizer, whose state is twice the size of the weights.
            self.model = keras.Model(self.model.inputs[0], self.model.outputs[0])
        for name in ("_train_loop", "_evaluation_loop", "_forward_function"):
            vars(self).pop(name, None)

    @functools.cached_property
    def _forward_function(self) -> Callable[[np.ndarray], Tensor]:
        tf = import_tensorflow()[0]
        model = self.model
        return tf.function(lambda inputs: tf.nest.flatten(model(inputs, training=False))[0], autograph=False)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self._forward_function(inputs).numpy()

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        dummy_batch = np.zeros((2, *input_shape), np.float32)
        outputs = getattr(self.model, "outputs", None) or self.model(dummy_batch)
        static_shape = tuple(import_tensorflow()[0].nest.flatten(outputs)[0].shape[1:])
        return self(dummy_batch).shape[1:] if None in static_shape else static_shape

    def __getstate__(self) -> dict[str, bytes]:
        """Return the bytes of a .keras file, which does not need the code that built the model."""
        return {"model": serialize_keras_model(self.model)}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        import_tensorflow()
        from nilmbench.models.neural import layers  # noqa: F401 (the import registers the custom layers)

        self.model = deserialize_keras_model(state["model"])


def _mask_missing_targets(loss: TensorFunction) -> TensorFunction:
    """Wrap `loss` to replace each NaN target with the prediction, which gives no gradient."""
    ops = import_tensorflow()[1].ops

    def compute_masked_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
        return loss(ops.where(ops.isnan(y_true), ops.stop_gradient(y_pred), y_true), y_pred)

    return compute_masked_loss


def _compile_batch_loop(step: Callable[[object], dict[str, Tensor]], output_count: int) -> TensorFunction:
    """Return a function that runs `step` on many batches in one graph call.

    Its result is the last step's loss, which Keras averages over all steps since the metrics were reset.
    """
    tf = import_tensorflow()[0]
    step = tf.autograph.experimental.do_not_convert(step)

    def run_batches(inputs: Tensor, targets: Tensor) -> Tensor:
        def run_batch(index: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
            y_true = [targets[index]] * output_count if output_count > 1 else targets[index]
            return index + 1, step((inputs[index], y_true))["loss"]

        batch_count = tf.shape(inputs)[0]
        return tf.while_loop(lambda index, loss: index < batch_count, run_batch, (0, 0.0), parallel_iterations=1)[1]

    @functools.cache
    def compile_graph(*batch_shapes: tuple[int, ...]) -> TensorFunction:
        return tf.function(run_batches, [tf.TensorSpec((None, *shape)) for shape in batch_shapes], autograph=False)

    return lambda inputs, targets: compile_graph(inputs.shape[1:], targets.shape[1:])(inputs, targets)
