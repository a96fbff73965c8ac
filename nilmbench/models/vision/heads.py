"""Classification heads on cached features. One compiled training run serves every epoch count."""

# TensorFlow evaluates the annotations of the functions that it wraps, and `Tensor` is imported for typing only.
from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nilmbench.models.inputs import ImageFeatures
from nilmbench.models.neural.keras_runtime import CLASSIFICATION_LOSSES, import_tensorflow, serialize_keras_model
from nilmbench.models.vision.sparse_conv import build_sparse_conv, can_use_sparse_conv

if TYPE_CHECKING:
    import keras
    from tensorflow import Tensor

LayerConfigs = Sequence[Mapping[str, Mapping[str, object]]]  # [{a class of keras.layers: its arguments}]
HISTORY_METRICS = ("loss", "accuracy", "val_loss", "val_accuracy")
PRECOMPUTED_LAYER_TYPES = ("Pool", "Flatten")  # these have no weights, so leading ones are applied once, not per epoch
INFERENCE_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class HeadCheckpoint:
    """A head after `epochs` epochs. `model` is not a copy: it changes when training continues."""

    epochs: int
    model: keras.Model  # from feature maps to probabilities
    history: list[dict[str, float]]


def build_head(layers: LayerConfigs, input_shape: tuple[int, ...], output_count: int, task: str) -> keras.Model:
    """Return `layers` followed by a dense output layer: softmax if `task` is "classes", and sigmoid if "states"."""
    keras = import_tensorflow()[1]
    hidden_layers = [
        getattr(keras.layers, name)(**arguments or {}) for layer in layers for name, arguments in layer.items()
    ]
    if not hidden_layers or len(keras.Sequential([keras.Input(input_shape), *hidden_layers]).output_shape) > 2:
        hidden_layers.append(keras.layers.Flatten())
    output_layer = keras.layers.Dense(output_count, "softmax" if task == "classes" else "sigmoid")
    return keras.Sequential([keras.Input(input_shape), *hidden_layers, output_layer])


def predict_probabilities(model: keras.Model, features: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the probabilities (len(indices), outputs) for the images `features[indices]`."""
    batches = (indices[start : start + INFERENCE_BATCH_SIZE] for start in range(0, len(indices), INFERENCE_BATCH_SIZE))
    return np.concatenate([model(features[batch], training=False).numpy() for batch in batches])


def train_head(
    layers: LayerConfigs,
    features: np.ndarray,
    y: np.ndarray,
    split: tuple[np.ndarray, np.ndarray],
    optimizer: str,
    learning_rate: float,
    epochs: Sequence[int],
    batch_size: int,
    seed: int,
) -> Iterator[HeadCheckpoint]:
    """Train a head, and yield a checkpoint after each epoch count in `epochs`.

    Args:
        layers: The hidden layers.
        features: Feature maps of shape (images, rows, columns, channels).
        y: Classes of shape (images,), or states of shape (images, appliances).
        split: The indices of the training images, and of the validation images.
        optimizer: The name of a Keras optimizer.
        learning_rate: Its learning rate.
        epochs: The epoch counts of the checkpoints.
        batch_size: The images per training step.
        seed: Seeds the initial weights, dropout and the order of the images.
    """
    tf, keras = import_tensorflow()
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    train_indices, validation_indices = split
    if y.ndim == 1:
        task, output_count = "classes", int(y[train_indices].max()) + 1
    else:
        task, output_count = "states", y.shape[1]
    model = build_head(layers, features.shape[1:], output_count, task)
    evaluate_batch = _build_batch_evaluator(model, features, y, train_indices, task)
    keras_optimizer = keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": learning_rate}})
    keras_optimizer.build(model.trainable_variables)

    @tf.function(autograph=False)
    def run_epoch(order: Tensor) -> Tensor:
        def run_step(start: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
            batch = order[start : start + batch_size]
            with tf.GradientTape() as tape:
                loss, accuracy = evaluate_batch(batch, True)
                regularized_loss = sum(model.losses, loss)
            keras_optimizer.apply(tape.gradient(regularized_loss, model.trainable_variables), model.trainable_variables)
            return start + batch_size, sums + tf.stack([loss, accuracy]) * tf.cast(tf.size(batch), tf.float32)

        image_count = len(train_indices)
        _, sums = tf.while_loop(lambda start, _: start < image_count, run_step, (0, tf.zeros(2)), parallel_iterations=1)
        return tf.concat([sums / image_count, evaluate_batch(tf.constant(validation_indices), False)], 0)

    rng = np.random.default_rng(seed)
    history = []
    for epoch in range(1, max(epochs) + 1):
        scores = run_epoch(tf.constant(rng.permutation(train_indices))).numpy().tolist()
        history.append({"epoch": epoch} | dict(zip(HISTORY_METRICS, scores, strict=True)))
        if epoch in epochs:
            yield HeadCheckpoint(epoch, model, list(history))


class Head:
    """A head as a staged model of `ImageFeatures`.

    Args:
        settings: The arguments of `train_head`, except the data. Its `epochs` are the stages.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        import_tensorflow()  # now, so that the import is not timed as training

    def stages(self, train: ImageFeatures, validation: ImageFeatures) -> Iterator[int]:
        """Train, and yield each epoch count when `predict` uses its checkpoint."""
        y = np.zeros((len(train.features), *train.targets.shape[1:]), train.targets.dtype)
        y[train.indices] = train.targets
        y[validation.indices] = validation.targets
        split = train.indices, validation.indices
        for checkpoint in train_head(features=train.features, y=y, split=split, **self.settings):
            self.model_ = checkpoint.model
            self.history_ = checkpoint.history
            yield checkpoint.epochs

    def predict(self, images: ImageFeatures) -> np.ndarray:
        """Return probabilities of shape (images, classes or appliances)."""
        return predict_probabilities(self.model_, images.features, images.indices)

    def dump(self) -> bytes:
        """Return the content of a .keras file."""
        return serialize_keras_model(self.model_)


def _build_batch_evaluator(
    model: keras.Model, features: np.ndarray, y: np.ndarray, train_indices: np.ndarray, task: str
) -> Callable[[Tensor, bool], tuple[Tensor, Tensor]]:
    """Return a function from image indices and the training flag to the mean loss and the accuracy."""
    tf, keras = import_tensorflow()
    apply_leading_layers, remaining_layers = _split_leading_layers(model, features, train_indices)
    cross_entropy = keras.losses.get(CLASSIFICATION_LOSSES[task])
    targets = tf.constant(y, tf.float32)

    def evaluate_batch(indices: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        probabilities = _apply_layers(remaining_layers, apply_leading_layers(indices), training)
        y_true = tf.gather(targets, indices)
        if task == "classes":
            is_correct = tf.argmax(probabilities, 1) == tf.cast(y_true, tf.int64)
        else:
            is_correct = (probabilities > 0.5) == (y_true > 0.5)
        return tf.reduce_mean(cross_entropy(y_true, probabilities)), tf.reduce_mean(tf.cast(is_correct, tf.float32))

    return evaluate_batch


def _apply_layers(layers: Sequence[keras.Layer], inputs: Tensor | np.ndarray, training: bool = False) -> Tensor:
    for layer in layers:
        inputs = layer(inputs, training=training)
    return inputs


def _split_leading_layers(
    model: keras.Model, features: np.ndarray, train_indices: np.ndarray
) -> tuple[Callable[[Tensor], Tensor], list[keras.Layer]]:
    """Return a fast function from image indices to the output of the model's first layers, and the other layers."""
    tf = import_tensorflow()[0]
    if can_use_sparse_conv(model.layers[0], features[train_indices[:32]]):
        return build_sparse_conv(model.layers[0], features), model.layers[1:]
    layer_count = next(index for index, layer in enumerate(model.layers) if not _can_precompute(layer))
    chunks = [
        _apply_layers(model.layers[:layer_count], features[start : start + INFERENCE_BATCH_SIZE])
        for start in range(0, len(features), INFERENCE_BATCH_SIZE)
    ]
    return functools.partial(tf.gather, tf.concat(chunks, 0)), model.layers[layer_count:]


def _can_precompute(layer: keras.Layer) -> bool:
    return any(layer_type in type(layer).__name__ for layer_type in PRECOMPUTED_LAYER_TYPES)
