"""The classes that models of format 1 contain. They only predict, and their attribute names are stored."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from sklearn.base import BaseEstimator

from nilmbench.models.neural.keras_runtime import deserialize_keras_model

CHUNK_ROWS = 1 << 15


class LegacyClassifier(BaseEstimator):
    """A row classifier. `X` has the section index, then the mains; the result has each appliance's state."""

    def __init__(self, classifier: BaseEstimator, states: np.ndarray) -> None:
        self.classifier = classifier
        self.states = states

    def predict(self, X: np.ndarray) -> np.ndarray:
        classes = np.asarray(self.classifier.predict(X[:, 1:])).reshape(len(X)).astype(int)
        return self.states[classes]


class LegacyWindowRegressor(BaseEstimator):
    """A regressor of one appliance from the window of `rows` readings that is centred on each row."""

    def __init__(self, regressor: BaseEstimator, rows: int = 99) -> None:
        self.regressor = regressor
        self.rows = rows

    @property
    def reach(self) -> int:
        return self.rows // 2

    def _iter_windows(self, X: np.ndarray) -> Iterator[np.ndarray]:
        section_edges = np.flatnonzero(np.r_[True, X[1:, 0] != X[:-1, 0], True])
        mains = X[:, 1].astype(np.float32)
        for start in range(0, len(X), CHUNK_ROWS):
            centres = np.arange(start, min(start + CHUNK_ROWS, len(X)))[:, None]
            end_edges = np.searchsorted(section_edges, centres, side="right")
            indices = centres + np.arange(self.rows) - self.reach
            yield mains[np.clip(indices, section_edges[end_edges - 1], section_edges[end_edges] - 1)]

    def predict(self, X: np.ndarray) -> np.ndarray:
        chunks = [np.reshape(self.regressor.predict(windows), (len(windows), 1)) for windows in self._iter_windows(X)]
        return np.concatenate(chunks)


class LegacyNetwork:
    """A fitted Keras network with standardised inputs."""

    task: str  # "classes", "states" or "watts"
    batch_size: int
    input_: tuple[np.ndarray, np.ndarray]  # the mean and the standard deviation
    output_: tuple[float, float]

    def _scale_inputs(self, X: np.ndarray) -> np.ndarray:
        mean, deviation = self.input_
        return ((X - mean) / deviation).astype(np.float32)

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return the network's outputs. Batches are padded to one size, so that no output depends on the batching."""
        batch_size = min(self.batch_size, 2**22 // X[0].size + 1)
        outputs = []
        for start in range(0, len(X), batch_size):
            batch = self._scale_inputs(X[start : start + batch_size])
            outputs.append(self.model_.predict_on_batch(np.resize(batch, (batch_size, *X.shape[1:])))[: len(batch)])
        return np.concatenate(outputs)

    def predict(self, X: np.ndarray) -> np.ndarray:
        outputs = self.predict_proba(X)
        if self.task == "watts":
            mean, deviation = self.output_
            return outputs[:, 0] * deviation + mean
        return outputs.argmax(axis=1) if self.task == "classes" else outputs > 0.5

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.model_ = deserialize_keras_model(cast(bytes, state["model_"]))
