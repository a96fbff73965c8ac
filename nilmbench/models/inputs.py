"""The inputs of `fit` and `predict`, and validation of predicted power. Inputs of `predict` have no `targets`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nilmbench.evaluation.splits import label_sections


@dataclasses.dataclass(frozen=True)
class MainsSeries:
    """Mains rows of one or more houses, grouped by house, and in time order unless a protocol shuffles them."""

    times: np.ndarray  # (rows,), nanoseconds since 1970, UTC
    mains: np.ndarray  # (rows, legs), watts
    houses: np.ndarray  # (rows,), indices into `house_names`
    house_names: tuple[str, ...]
    period: int  # nanoseconds
    appliances: tuple[str, ...]
    # Watts of shape (rows, appliances), NaN where a submeter has no reading; or `StateLabels` in a study of states.
    targets: Any = None
    # Whether the task trained the model on the house to predict. `nilmbench predict` always assumes another house.
    is_training_house: bool = False

    def __len__(self) -> int:
        return len(self.times)

    @functools.cached_property
    def sections(self) -> np.ndarray:
        """The section index of each row. It increases at each gap and house boundary, which no window may cross."""
        return label_sections(self.times, self.period, np.diff(self.houses) != 0)

    def take(self, rows: np.ndarray | slice) -> MainsSeries:
        """Return the rows that an index array, a boolean mask or a slice selects."""
        targets = None if self.targets is None else self.targets[rows]
        arrays = self.times, self.mains, self.houses
        if isinstance(rows, np.ndarray) and rows.dtype != bool:
            times, mains, houses = (array.take(rows, axis=0) for array in arrays)  # twice as fast as indexing
        else:
            times, mains, houses = (array[rows] for array in arrays)
        return dataclasses.replace(self, times=times, mains=mains, houses=houses, targets=targets)

    @classmethod
    def concatenate(cls, chunks: Sequence[MainsSeries]) -> MainsSeries:
        """Join series that have power targets for the same appliances, merging their house names."""
        if len(chunks) == 1:
            return chunks[0]
        house_names = tuple(dict.fromkeys(name for chunk in chunks for name in chunk.house_names))
        house_indices = []
        for chunk in chunks:
            merged_indices = np.array([house_names.index(name) for name in chunk.house_names], np.int16)
            house_indices.append(merged_indices[chunk.houses])
        return dataclasses.replace(
            chunks[0],
            times=np.concatenate([chunk.times for chunk in chunks]),
            mains=np.concatenate([chunk.mains for chunk in chunks]),
            houses=np.concatenate(house_indices),
            house_names=house_names,
            targets=np.concatenate([chunk.targets for chunk in chunks]),
        )


@dataclasses.dataclass(frozen=True)
class ImageFeatures:
    """A subset of a task's images. The feature array is large, so all subsets share it."""

    features: np.ndarray  # of all images of the task
    indices: np.ndarray  # the subset's rows of `features`
    outputs: int  # the number of classes or appliances
    targets: Any = None  # classes of shape (images,), or states of shape (images, appliances)

    def __len__(self) -> int:
        return len(self.indices)


ModelInput = MainsSeries | ImageFeatures


def to_watts_array(predictions: object, row_count: int, appliance_count: int) -> np.ndarray:
    """Convert a model's output to float32 watts of shape (row_count, appliance_count), clipped at 0 W.

    Raises:
        ValueError: If the output has another shape, or contains NaN or infinite values.
    """
    with np.errstate(over="ignore"):
        watts = np.asarray(predictions, np.float32)
    expected_shape = (row_count, appliance_count)
    if watts.shape != expected_shape and not (appliance_count == 1 and watts.shape == (row_count,)):
        raise ValueError(f"The model returned the shape {watts.shape}; expected (rows, appliances) = {expected_shape}.")
    if not np.isfinite(watts).all():
        raise ValueError("The model predicted NaN or infinite watts.")
    return watts.reshape(expected_shape).clip(min=0)
