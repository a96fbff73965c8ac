"""The saved form of a trained `blind` model: from windows of mains to the appliances used in each."""

import numpy as np
from sklearn.base import BaseEstimator

from nilmbench.models.neural.keras_runtime import deserialize_keras_model
from nilmbench.models.vision.feature_extractor import build_feature_extractor
from nilmbench.models.vision.heads import predict_probabilities
from nilmbench.models.vision.rasterization import render_images
from nilmbench.models.vision.tensor_ops import BackboneWeights


class WindowClassifier(BaseEstimator):
    """Rasterization, a backbone and a head.

    Args:
        backbone: The backbone's name.
        weights: Its weights, which are saved so that prediction downloads nothing.
        precision: The dtype of the backbone's computation.
        top: The watts at the top edge of an image.
        head: The content of a .keras file.
    """

    def __init__(self, backbone: str, weights: BackboneWeights, precision: str, top: float, head: bytes) -> None:
        self.backbone = backbone
        self.weights = weights
        self.precision = precision
        self.top = top
        self.head = head

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return bool (sections, appliances) for `X` (rows, 2), whose columns are a section id and the mains."""
        windows = np.split(X[:, 1].astype(np.float32), np.flatnonzero(np.diff(X[:, 0])) + 1)
        extract_features = build_feature_extractor(self.backbone, self.weights, self.precision)
        features = extract_features(render_images(windows, self.top))
        return predict_probabilities(deserialize_keras_model(self.head), features, np.arange(len(windows))) > 0.5
