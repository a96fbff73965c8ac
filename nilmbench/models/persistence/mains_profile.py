"""Statistics of the training mains, which are saved with a model and compared with the input of `predict`."""

import dataclasses

import numpy as np

from nilmbench.models.inputs import MainsSeries
from nilmbench.models.training_set import LazyTrainingSet


@dataclasses.dataclass(frozen=True)
class MainsProfile:
    """Statistics of the sum of all legs. The field names are stored in model.json."""

    mean: float  # watts
    negative: float  # the fraction of rows below 0 W

    @classmethod
    def from_training_set(cls, train: MainsSeries | LazyTrainingSet) -> MainsProfile:
        """Compute the profile, reading one house at a time."""
        watts_sum = 0.0
        negative_count = 0
        for house in LazyTrainingSet.from_series(train):
            watts = house.mains.sum(axis=1, dtype=float)
            watts_sum += float(watts.sum())
            negative_count += int(np.count_nonzero(watts < 0))
        return cls(watts_sum / len(train), negative_count / len(train))
