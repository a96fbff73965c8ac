"""A neural classifier of mains rows or image features."""

from typing import Self

import numpy as np

from nilmbench.models.neural.factory import NetworkFactory
from nilmbench.models.neural.trainer import (
    DEFAULT_LEARNING_RATE,
    BatchSchedule,
    ExampleSet,
    InputsAndTargets,
    mask_validation_examples,
    predict_in_batches,
    train_network,
)
from nilmbench.models.training_config import TrainingConfig


class ArrayNetwork:
    """A network with scikit-learn's interface, on standardised inputs.

    `task` is "classes" (`y` holds 0..k-1) or "states" (`y` is boolean, of shape (examples, k)).
    """

    def __init__(self, factory: NetworkFactory, training: TrainingConfig, seed: int, task: str) -> None:
        self._fit_arguments = factory, training, seed
        self.task = task
        factory.import_frameworks()

    def _scale_inputs(self, X: np.ndarray) -> np.ndarray:
        return ((X - self.mean_) / self.deviation_).astype(np.float32)

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        factory, training, seed = vars(self).pop("_fit_arguments")  # removed, so that they are not saved
        axis = 0 if X.ndim == 2 else None  # a feature map has one scale for all its values
        self.mean_ = X.mean(axis, dtype=float)
        self.deviation_ = X.std(axis, dtype=float) + 1e-6
        output_count = int(y.max()) + 1 if self.task == "classes" else y.shape[1]
        self.network_ = factory.build(seed, input_shape=X.shape[1:], outputs=output_count)
        output_shape = self.network_.get_output_shape(X.shape[1:])
        if output_shape != (output_count,):
            raise ValueError(f"The network returns the shape {output_shape} per example; expected ({output_count},).")

        def gather_examples(indices: np.ndarray) -> InputsAndTargets:
            return self._scale_inputs(X[indices]), y[indices].astype(np.float32)

        is_validation = mask_validation_examples(len(X))
        train_set = ExampleSet(np.flatnonzero(~is_validation), gather_examples)
        validation_set = ExampleSet(np.flatnonzero(is_validation), gather_examples)
        self.network_.configure_training(self.task, training.learning_rate or DEFAULT_LEARNING_RATE)
        schedule = BatchSchedule.from_config(training, len(train_set), len(validation_set))
        self.history_ = train_network(self.network_, [lambda: train_set], validation_set, schedule, training, seed)
        self.batch_size_ = schedule.batch_size
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        predictions = []
        for start in range(0, len(X), self.batch_size_):
            batch = self._scale_inputs(X[start : start + self.batch_size_])
            outputs = predict_in_batches(self.network_, batch, self.batch_size_)
            if self.task == "classes":
                predictions.append(outputs.argmax(axis=1))
            else:
                predictions.append(outputs > self.network_.ON_THRESHOLD)
        return np.concatenate(predictions)
