"""A study's `predictions:` entry: a file that the study aligns with its test rows, and a model that looks them up."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Self, cast

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_arrays, hash_file, hash_json, hash_module_code
from nilmbench.evaluation.power_signal import look_up_values
from nilmbench.ingestion.options import ReaderOptions, parse_reader_options
from nilmbench.ingestion.power_source import is_predict_output
from nilmbench.ingestion.source import ReaderConfig
from nilmbench.models.config import ModelEntry
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.spec import BuildContext, ModelSpec
from nilmbench.models.training_config import Params


@dataclasses.dataclass(frozen=True)
class PredictionFile:
    """The file of a `predictions:` entry, and how to read it."""

    path: Path
    options: ReaderConfig
    from_model: str | None  # the model to select, in a sweep's predictions file
    allow_missing: bool


@dataclasses.dataclass(frozen=True)
class AlignedPredictions:
    """One appliance's watts at the scored rows of one test segment. Both arrays have the shape (rows,)."""

    house: str
    appliance: str
    times: np.ndarray
    watts: np.ndarray


@dataclasses.dataclass(frozen=True)
class PredictionLookup:
    """A model that returns aligned predictions, and NaN for the rows that are not scored."""

    segments: Sequence[AlignedPredictions]

    def fit(self, train: MainsSeries, validation: MainsSeries | None) -> Self:
        return self

    def predict(self, series: MainsSeries) -> np.ndarray:
        y_pred = np.full((len(series), len(series.appliances)), np.nan, np.float32)
        for segment in self.segments:
            if segment.house in series.house_names and segment.appliance in series.appliances:
                watts = look_up_values(segment.times, segment.watts, series.times)
                matches = ~np.isnan(watts) & (series.houses == series.house_names.index(segment.house))
                y_pred[matches, series.appliances.index(segment.appliance)] = watts[matches]
        return y_pred


def build_spec(entry: ModelEntry) -> ModelSpec:
    """Return the spec of a `predictions:` entry. It predicts nothing until `bind_predictions` gives it the rows.

    Raises:
        NilmbenchError: If the file does not exist, or `reader` has an unknown option.
    """
    assert entry.predictions
    path = Path(entry.predictions)
    if not path.is_file():
        raise NilmbenchError(f"The predictions file {path} does not exist, or is not a file.")
    keys = resolve_entry_keys(entry)
    options = parse_reader_options(cast(ReaderOptions, keys["reader"]))
    return ModelSpec(
        entry.name or path.stem,
        functools.partial(_build_lookup, ()),
        estimated_seconds=0.05,
        code=hash_json(hash_file(path), keys, entry.from_model),
        prediction_file=PredictionFile(path, options, entry.from_model, keys["allow_missing"]),
    )


def resolve_entry_keys(entry: ModelEntry) -> Params:
    """Return `reader` and `allow_missing` with the values that an output of `predict` implies made explicit.

    A copy of the file in a sweep directory is then read in the same way.
    """
    if is_predict_output(entry.predictions):
        return {"reader": {"unit": "W", "time_at": "start"} | entry.reader, "allow_missing": True}
    return {"reader": entry.reader, "allow_missing": entry.allow_missing}


def bind_predictions(spec: ModelSpec, segments: Sequence[AlignedPredictions]) -> ModelSpec:
    """Return the spec that predicts `segments`. Its cache key depends on their values, not on the file's format."""
    hashes = [[segment.house, segment.appliance, *hash_arrays(segment.times, segment.watts)] for segment in segments]
    return dataclasses.replace(
        spec, make=functools.partial(_build_lookup, segments), code=hash_json(hashes, hash_module_code(__name__))
    )


def _build_lookup(segments: Sequence[AlignedPredictions], context: BuildContext) -> PredictionLookup:
    return PredictionLookup(segments)
