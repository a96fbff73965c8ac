"""Adapters from estimators with scikit-learn's `fit(X, y)` and `predict(X)` to the model protocol."""

from collections.abc import Callable
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from nilmbench.data.labelling import StateLabels
from nilmbench.models.inputs import ImageFeatures, MainsSeries
from nilmbench.models.training_set import LazyTrainingSet


class SectionAdapter(BaseEstimator):
    """Adapts an estimator that uses neighbouring rows. Its `X` has the section index, then the mains columns.

    An estimator that has `fit_houses` receives a function that returns a new iterator over each house's `(X, y)`.
    """

    def __init__(self, estimator: BaseEstimator) -> None:
        self.estimator = estimator

    @property
    def reach(self) -> int:
        return getattr(self.estimator, "reach", 0)

    def fit(self, train: MainsSeries | LazyTrainingSet, validation: object) -> Self:
        training_set = LazyTrainingSet.from_series(train)
        if hasattr(self.estimator, "fit_houses"):
            self.estimator.fit_houses(lambda: map(_build_training_arrays, training_set))
        else:
            self.estimator.fit(*_build_training_arrays(training_set.load_all()))
        return self

    def predict(self, series: MainsSeries) -> np.ndarray:
        return self.estimator.predict(_build_section_matrix(series))


def _build_section_matrix(series: MainsSeries) -> np.ndarray:
    return np.column_stack([series.sections, series.mains]).astype(np.float64, copy=False)


def _build_training_arrays(series: MainsSeries) -> tuple[np.ndarray, np.ndarray]:
    targets = series.targets
    if isinstance(targets, StateLabels):
        targets = targets.states[targets.classes]
    return _build_section_matrix(series), targets


class ClassAdapter(BaseEstimator):
    """Adapts a classifier of single rows, whose classes are combinations of appliance states.

    `integers` is the dtype of the class indices. None keeps the labels' narrow dtype, which sorts fastest.
    """

    def __init__(self, classifier: BaseEstimator, integers: type | None = np.int64) -> None:
        self.classifier = classifier
        self.integers = None if integers is None else np.dtype(integers).name

    def fit(self, train: MainsSeries, validation: MainsSeries | None) -> Self:
        labels = train.targets
        # The classes are renumbered 0..k-1, so that the indices reveal nothing about the classes of the test rows.
        is_present = np.bincount(labels.classes, minlength=len(labels.states)) > 0
        class_indices = (np.cumsum(is_present) - 1).astype(self.integers or labels.classes.dtype)
        self.states_ = labels.states[is_present]
        self.classifier.fit(train.mains, class_indices.take(labels.classes))
        return self

    def predict(self, series: MainsSeries) -> StateLabels:
        y_pred = np.asarray(self.classifier.predict(series.mains)).reshape(len(series))
        class_count = len(self.states_)
        is_in_range = y_pred.min() >= 0 and y_pred.max() < class_count
        if not (is_in_range and (y_pred.dtype.kind in "iub" or (y_pred % 1 == 0).all())):
            raise ValueError(
                f"The model predicted values that are not among the classes 0 to {class_count - 1} of its training. "
                "Is it a classifier?"
            )
        return StateLabels(y_pred.astype(np.min_scalar_type(class_count)), self.states_)


class ImageFeatureAdapter:
    """Adapts a classifier of image features. It predicts one-hot classes, or 0 or 1 for each appliance.

    Args:
        create_estimator: Returns a new estimator for the task "classes" or "states".
        use_feature_maps: If true, one estimator predicts all states from the unpooled feature maps. Otherwise the
            maps are average-pooled, and there is one estimator for each appliance.
    """

    def __init__(self, create_estimator: Callable[[str], BaseEstimator], use_feature_maps: bool = False) -> None:
        self.create_estimator = create_estimator
        self.use_feature_maps = use_feature_maps
        create_estimator("classes")  # so that its imports are not counted as training time

    def _select_features(self, images: ImageFeatures) -> np.ndarray:
        features = images.features
        if features.ndim != 2 and not self.use_feature_maps:
            features = features.mean(axis=(1, 2))
        return features[images.indices]

    def fit(self, train: ImageFeatures, validation: ImageFeatures | None) -> Self:
        from sklearn.dummy import DummyClassifier

        self.task = "classes" if train.targets.ndim == 1 else "states"
        targets = [train.targets] if self.task == "classes" or self.use_feature_maps else list(train.targets.T)
        # An appliance that is on in all windows, or in none, has one class, which most classifiers reject.
        self.estimators = [
            DummyClassifier() if len(np.unique(y)) == 1 else self.create_estimator(self.task) for y in targets
        ]
        features = self._select_features(train)
        for estimator, y in zip(self.estimators, targets, strict=True):
            estimator.fit(features, y)
        return self

    def predict(self, images: ImageFeatures) -> np.ndarray:
        features = self._select_features(images)
        y_pred = np.column_stack([estimator.predict(features) for estimator in self.estimators])
        return np.eye(images.outputs)[y_pred[:, 0]] if self.task == "classes" else y_pred
