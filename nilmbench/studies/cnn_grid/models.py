"""The CNN study's built-in models: a head on a backbone's features, and two baselines."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from nilmbench.core.hashing import hash_module_code
from nilmbench.models.inputs import ImageFeatures
from nilmbench.models.spec import BuildContext, Model, ModelSpec

STATISTICS_MODEL = "summary statistics"


@dataclasses.dataclass(frozen=True)
class GridPoint:
    """One training run of the paper's grid, which is evaluated at every epoch count."""

    backbone: str
    head: int
    optimizer: str
    learning_rate: float


def build_head_spec(
    point: GridPoint, layers: Sequence[Mapping[str, object]], epochs: Sequence[int], batch_size: int
) -> ModelSpec:
    """Return a head of Keras `layers` that predicts after each count of `epochs`."""
    settings = {
        "layers": layers,
        "epochs": sorted(epochs),
        "batch_size": batch_size,
        "optimizer": point.optimizer,
        "learning_rate": point.learning_rate,
    }
    return dataclasses.replace(_build_spec("cnn", _create_head), settings=settings, is_network=True)


def build_statistics_spec() -> ModelSpec:
    """Return the baseline that fits a random forest to each run's summary statistics."""
    return _build_spec(STATISTICS_MODEL, _create_forest)


def build_trivial_spec(name: str) -> ModelSpec:
    """Return the baseline that ignores its input, named `name`."""
    return _build_spec(name, _ConstantClassifier)


def _build_spec(name: str, factory: Callable[..., Model]) -> ModelSpec:
    return ModelSpec(name, factory, "features", code=f"{factory.__name__} {hash_module_code(__name__)}", builtin=name)


def _create_head(context: BuildContext, **settings: object) -> Model:
    from nilmbench.models.vision.heads import Head

    return Head(settings | {"seed": context.seed})  # type: ignore[return-value]


def _create_forest(context: BuildContext) -> Model:
    from sklearn.ensemble import RandomForestClassifier

    from nilmbench.models.adapters.sklearn import ImageFeatureAdapter

    return ImageFeatureAdapter(lambda outputs: RandomForestClassifier(random_state=context.seed))


class _ConstantClassifier:
    """Predicts uniform class probabilities, so the first class wins; for multi-label targets, every appliance on."""

    def __init__(self, context: BuildContext) -> None:
        pass

    def fit(self, train: ImageFeatures, validation: ImageFeatures | None) -> Self:
        self.probability = 1 / train.outputs if train.targets.ndim == 1 else 1.0
        return self

    def predict(self, images: ImageFeatures) -> np.ndarray:
        return np.full((len(images), images.outputs), self.probability)
